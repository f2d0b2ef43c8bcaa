//! TCP NodePorts on loopback.
//!
//! The kernel translates loopback addresses only under `route_localnet`, which also lets neighbours
//! reach whatever listens on them (CVE-2020-8558), and in IPv6 not at all. So these are relayed.

mod connect;
mod pipe;
mod target;

use std::collections::{BTreeSet, HashMap};
use std::mem;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use sluice_model::Commit;
use tokio::net::TcpStream;
use tokio::sync::{Notify, Semaphore};
use tracing::{info, warn};

use self::connect::connect;
use self::target::Target;
use crate::http::{ConnectInfo, ListenerEvent, ListenerSet, Server, Sockets, Throttle};
use crate::state::committed::Subscriber;

/// Open connections, over all ports.
const CONNECTIONS: usize = 4096;

/// Written by the sync thread, read by the listeners.
pub(crate) struct Relay {
    state: Mutex<State>,
    changed: Notify,
    permits: Arc<Semaphore>,
    warnings: Throttle,
}

#[derive(Default)]
struct State {
    /// A port without endpoints is not here. Nothing listens on it, so it refuses as a NodePort does.
    targets: HashMap<SocketAddr, Target>,
    /// The addresses whose listener may have to open or close.
    unsettled: BTreeSet<SocketAddr>,
}

impl Relay {
    pub(crate) fn new() -> Arc<Self> {
        let permits = Semaphore::new(CONNECTIONS).into();
        Arc::new(Self {
            state: Mutex::default(),
            changed: Notify::new(),
            permits,
            warnings: Throttle::default(),
        })
    }

    /// Keeps a listener on each address that has a target; never returns.
    pub(crate) async fn serve(self: Arc<Self>, server: Server) {
        let (relay, sockets) = (self.clone(), server.sockets().clone());
        let mut listeners =
            ListenerSet::tcp(server, move |client, info| relay.admit(client, info, &sockets));
        loop {
            let changed = mem::take(&mut self.state.lock().unsettled);
            for address in changed {
                let wanted = listeners.wanted(address.port());
                match self.state.lock().targets.get(&address) {
                    Some(target) => wanted.insert(address.ip(), target.service.clone()),
                    None => wanted.remove(&address.ip()),
                };
            }
            for event in listeners.sync().await {
                match event {
                    ListenerEvent::Opened(_) => {}
                    ListenerEvent::Failed(service, error) => {
                        warn!("Service {service}: spec.ports[].nodePort: {error}; retrying");
                    }
                    ListenerEvent::Recovered(service, port) => {
                        info!("Service {service}: the NodePort {port} on loopback is served now");
                    }
                }
            }
            tokio::select! {
                () = self.changed.notified() => {}
                () = listeners.retry_due() => {}
            }
        }
    }

    fn admit(self: &Arc<Self>, client: TcpStream, info: ConnectInfo, sockets: &Sockets) {
        let (mut state, now) = (self.state.lock(), Instant::now());
        let Ok(permit) = self.permits.clone().try_acquire_owned() else {
            if self.warnings.admits() {
                warn!(
                    "{CONNECTIONS} connections to loopback NodePorts are open, so new ones are \
                     reset; use the node's own address, which has no such limit"
                );
            }
            return pipe::reset(&client);
        };
        let Some(target) = state.targets.get_mut(&info.local) else { return pipe::reset(&client) };
        let (service, first) = (target.service.clone(), target.choose(info.peer, now));
        let (relay, backends) = (self.clone(), target.backends.clone());
        let connecting = async move {
            let (accepted, server) = connect(first, &backends).await?;
            if accepted != first
                && let Some(target) = relay.state.lock().targets.get_mut(&info.local)
            {
                target.move_pin(first, accepted);
            }
            Ok((accepted, server))
        };
        sockets.spawn(async move {
            pipe::relay(client, info, &service, connecting).await;
            drop(permit);
        });
    }
}

impl Subscriber for Relay {
    /// New connections follow this commit from now on. Open ones keep their backend.
    fn on_commit(&self, commit: &Arc<Commit>) {
        let mut state = self.state.lock();
        let mut before = HashMap::new();
        for (name, plan) in
            commit.changes.iter().filter_map(|it| Some((&it.name, it.old.as_ref()?)))
        {
            for (address, _) in Target::all(name, plan) {
                before.extend(state.targets.remove_entry(&address));
            }
        }
        for (name, plan) in
            commit.changes.iter().filter_map(|it| Some((&it.name, it.new.as_ref()?)))
        {
            for (address, mut target) in Target::all(name, plan) {
                match before.remove(&address) {
                    Some(earlier) if earlier.service == *name => target.inherit(earlier),
                    _ => _ = state.unsettled.insert(address),
                }
                state.targets.insert(address, target);
            }
        }
        state.unsettled.extend(before.into_keys());
        if !state.unsettled.is_empty() {
            self.changed.notify_one();
        }
    }
}
