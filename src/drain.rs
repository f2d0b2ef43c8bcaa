//! The I/O of the drain gate. Its decisions are made by [`sluice_drain::DrainGate`].

mod datagrams;
mod driver;
mod input;
mod local_pods;
pub(crate) mod peers;
mod server;

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use anyhow::{Context, bail};
use sluice_drain::{Config, MAX_PEER_REQUESTS, PeerUpdate, Probe};
use sluice_model::{Commit, Family, Name};
use sluice_status::status::PendingDrain;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use self::driver::Driver;
pub(crate) use self::driver::Parts;
use self::input::{Input, Inputs};
use self::local_pods::LocalPods;
use self::server::Routes;
use crate::http::{FixedPort, Server};
use crate::source::ApiSource;
use crate::state::committed::Subscriber;
use crate::state::lease::WriteLease;

/// The handle to the gate's thread.
#[derive(Clone)]
pub(crate) struct Drain {
    inputs: Inputs,
    local_pods: LocalPods,
    pending: watch::Receiver<Vec<PendingDrain>>,
    addresses: watch::Receiver<BTreeSet<IpAddr>>,
    port: u16,
    lease: WriteLease,
    runtime: Handle,
}

impl Drain {
    /// The peers are the endpoints of `service`. Without an API server there are none.
    pub(crate) fn start(
        api: Option<&ApiSource>,
        service: Name,
        parts: Parts,
    ) -> anyhow::Result<Self> {
        let (inputs, receiver) = Inputs::channel();
        let (port, addresses, lease) = (parts.port, parts.addresses.clone(), parts.lease.clone());
        if let Some(api) = api {
            let (inputs, metrics) = (inputs.clone(), parts.metrics.clone());
            api.follow_peers(&service, move |update| {
                if let PeerUpdate::Stale(is_stale) = update {
                    metrics.set_peers_stale(is_stale);
                }
                inputs.send(Input::PeerUpdate(update));
            });
        }
        let config = Config {
            node_name: parts.node_name.clone(),
            peers: api.map(|_| service),
            unprobed_wait: parts.unprobed_wait,
            max_peer_requests: MAX_PEER_REQUESTS,
        };
        let (pending, runtime) = Driver::start(config, parts, api.map(ApiSource::client), receiver)
            .context("cannot start the drain gate")?;
        Ok(Self {
            inputs,
            local_pods: LocalPods::default(),
            pending,
            addresses,
            port,
            lease,
            runtime,
        })
    }

    /// Serves the gate's port on all addresses, until it is dropped. The connections are served on
    /// the gate's thread, so that no number of them delays an answer to a load balancer.
    pub(crate) async fn serve(
        self,
        server: Server,
        families: Vec<Family>,
    ) -> anyhow::Result<Infallible> {
        let address = Some((Ipv4Addr::UNSPECIFIED, self.port).into());
        let port =
            FixedPort { paths: "the drain gate", flag: "--drain-port", address, hard_fail: false };
        let routes = Routes::new(self.inputs.clone(), self.addresses, self.local_pods, self.port);
        let _datagrams = Vec::from_iter(families.iter().map(|&family| {
            let serving =
                datagrams::serve(family, self.port, self.inputs.clone(), self.lease.clone());
            AbortOnDropHandle::new(self.runtime.spawn(serving))
        }));
        let serving = async move { port.serve(&server, &families, routes).await };
        tokio::select! {
            biased;
            () = self.inputs.closed() => bail!("the drain gate's thread has crashed"),
            result = AbortOnDropHandle::new(self.runtime.spawn(serving)) => result?,
        }
    }

    pub(crate) fn record_probe(&self, probe: Probe) {
        self.inputs.send_probe(probe);
    }

    /// The hooks that are held, the oldest first.
    pub(crate) fn pending(&self) -> watch::Receiver<Vec<PendingDrain>> {
        self.pending.clone()
    }

    /// Returns when no hook is held.
    pub(crate) async fn idle(&self) {
        _ = self.pending().wait_for(Vec::is_empty).await;
    }
}

impl Subscriber for Drain {
    fn on_commit(&self, commit: &Arc<Commit>) {
        self.inputs.send(Input::Commit(commit.clone()));
        self.local_pods.apply(commit);
    }
}
