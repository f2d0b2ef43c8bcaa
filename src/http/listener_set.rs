//! Keeps a listener open on each wanted address. This is the one place that binds, retries and
//! reports failures, for the fixed ports, the health check ports and the loopback relay.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::future::ready;
use std::mem;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use sluice_model::Family;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::task::yield_now;
use tokio::time::{Instant, sleep_until};

use super::listener::{ListenError, Listener, OnAccept, Server, wildcard};
use super::sockets::Mode;
use super::{ConnectInfo, Handler};

/// How soon an address that could not be bound is tried again.
const RETRY: Duration = Duration::from_secs(1);

/// A set of listeners. Each wanted address has an `Owner`, such as a Service, for reports.
///
/// Edit [`Self::wanted`], call [`Self::sync`], and then wait for the next change or for
/// [`Self::retry_due`]. Dropping the set closes its listeners.
pub(crate) struct ListenerSet<Owner> {
    server: Server,
    on_accept: OnAccept,
    modes: watch::Receiver<Mode>,
    ports: HashMap<u16, Port<Owner>>,
    /// The ports whose wanted addresses may have changed since the last sync.
    changed: BTreeSet<u16>,
    /// The ports that need another attempt, at `retry_at`.
    unfinished: BTreeSet<u16>,
    retry_at: Instant,
}

/// What a sync has to report.
pub(crate) enum ListenerEvent<Owner> {
    Opened(SocketAddr),
    /// An address cannot be bound. This is reported once for an owner and a port, however long the
    /// failure lasts.
    Failed(Owner, ListenError),
    /// After a failure, all of the owner's addresses on this port are now bound.
    Recovered(Owner, u16),
}

struct Port<Owner> {
    wanted: BTreeMap<IpAddr, Owner>,
    open: BTreeMap<IpAddr, Listener>,
    /// The owners whose failure has been reported and still lasts.
    failing: BTreeSet<Owner>,
}

impl<Owner: Clone + Ord> ListenerSet<Owner> {
    /// Listeners that answer HTTP requests with `handler`.
    pub(crate) fn http(server: Server, handler: impl Handler) -> Self {
        let on_accept = server.serve_http(handler);
        Self::new(server, on_accept)
    }

    /// Listeners that give each connection to `on_accept`, which must not block.
    pub(crate) fn tcp(
        server: Server,
        on_accept: impl Fn(TcpStream, ConnectInfo) + Send + Sync + 'static,
    ) -> Self {
        let on_accept: OnAccept = Arc::new(move |stream, info, _, _| {
            on_accept(stream, info);
            Box::pin(ready(()))
        });
        Self::new(server, on_accept)
    }

    fn new(server: Server, on_accept: OnAccept) -> Self {
        let (modes, retry_at) = (server.sockets().modes(), Instant::now());
        let (ports, changed, unfinished) = Default::default();
        Self { server, on_accept, modes, ports, changed, unfinished, retry_at }
    }

    /// The addresses that should listen on `port`. An edit takes effect in the next sync.
    pub(crate) fn wanted(&mut self, port: u16) -> &mut BTreeMap<IpAddr, Owner> {
        self.changed.insert(port);
        let new =
            || Port { wanted: BTreeMap::new(), open: BTreeMap::new(), failing: BTreeSet::new() };
        &mut self.ports.entry(port).or_insert_with(new).wanted
    }

    /// Opens and closes listeners on the ports that have changed or are due for a retry.
    pub(crate) async fn sync(&mut self) -> Vec<ListenerEvent<Owner>> {
        let (mut due, mut events) = (mem::take(&mut self.changed), Vec::new());
        if self.unfinished.is_empty() || self.retry_at <= Instant::now() {
            due.append(&mut self.unfinished);
            self.retry_at = Instant::now() + RETRY;
        }
        for number in due {
            let Some(mut port) = self.ports.remove(&number) else { continue };
            for family in Family::BOTH {
                self.sync_family(number, &mut port, family, &mut events).await;
            }
            port.forget_failures(number, &mut events);
            if !port.wanted.is_empty() {
                self.ports.insert(number, port);
            }
            yield_now().await;
        }
        events
    }

    /// Returns when another sync is needed although the wanted addresses have not changed.
    pub(crate) async fn retry_due(&mut self) {
        let has_retry = !self.unfinished.is_empty() && self.server.may_listen();
        tokio::select! {
            // The server owns the sender, so this cannot fail.
            _ = self.modes.changed() => self.retry_at = Instant::now(),
            () = sleep_until(self.retry_at), if has_retry => {}
        }
    }

    /// Opens before it closes, so that an address that stays wanted never refuses a connection.
    async fn sync_family(
        &mut self,
        number: u16,
        port: &mut Port<Owner>,
        family: Family,
        events: &mut Vec<ListenerEvent<Owner>>,
    ) {
        let Port { wanted, open, failing } = port;
        let in_family = |ip: &IpAddr| Family::of(*ip) == family;
        let missing = wanted.iter().filter(|(ip, _)| in_family(ip) && !open.contains_key(ip));
        let missing = Vec::from_iter(missing);
        if !missing.is_empty() && !self.server.may_listen() {
            self.unfinished.insert(number);
            return;
        }
        let any = wildcard(family);
        for &(&ip, owner) in &missing {
            let overlapping =
                open.iter().filter(|&(it, _)| in_family(it) && (ip == any || *it == any));
            let overlapping = Vec::from_iter(overlapping.map(|(_, listener)| listener));
            let address = SocketAddr::new(ip, number);
            match self.server.listen(&overlapping, address, self.on_accept.clone()) {
                Ok(listener) => {
                    open.insert(ip, listener);
                    events.push(ListenerEvent::Opened(address));
                }
                Err(error) => {
                    self.unfinished.insert(number);
                    if failing.insert(owner.clone()) {
                        events.push(ListenerEvent::Failed(owner.clone(), error));
                    }
                }
            }
        }

        // Closing a listener resets the connections that it has not accepted yet. So listeners that
        // a new wildcard covers stay open, and a wildcard that is replaced stays until the retry.
        let keeps_wildcard = !missing.is_empty() && open.contains_key(&any);
        if keeps_wildcard && !wanted.contains_key(&any) {
            self.unfinished.insert(number);
        }
        let stays = |ip: &IpAddr| {
            wanted.contains_key(ip) || wanted.contains_key(&any) || *ip == any && keeps_wildcard
        };
        for (_, listener) in
            Vec::from_iter(open.extract_if(.., |ip, _| in_family(ip) && !stays(ip)))
        {
            listener.close().await;
        }
    }
}

impl<Owner: Ord> Port<Owner> {
    /// Ends the failures of the owners that now lack no listener.
    fn forget_failures(&mut self, number: u16, events: &mut Vec<ListenerEvent<Owner>>) {
        let Self { wanted, open, failing } = self;
        let is_served =
            |owner: &Owner| wanted.iter().all(|(ip, it)| it != owner || open.contains_key(ip));
        for owner in failing.extract_if(.., is_served) {
            if wanted.values().any(|it| *it == owner) {
                events.push(ListenerEvent::Recovered(owner, number));
            }
        }
    }
}
