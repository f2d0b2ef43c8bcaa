//! What this node tells the kubelet and load balancers: `/healthz`, `/livez`, `/readyz` and each
//! Service's `healthCheckNodePort`. It speaks for the rules in the kernel, not for those wanted.

mod answers;
mod checks;
mod found;
mod ports;
mod readiness;
mod status;

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use sluice_drain::Probe;
use sluice_model::{Commit, Family, Host, Name, SelectedPlan};
use tokio::sync::{Notify, watch};

use crate::http::{FixedPort, Server};
use crate::state::committed::Subscriber;
use crate::telemetry::events::Events;
pub(crate) use answers::NodeProbes;
use checks::{Check, Checks};
use ports::{Failure, Ports};
pub(crate) use status::Status;

/// Written by the sync thread, read by the servers.
pub(crate) struct Health {
    families: Vec<Family>,
    status: Box<dyn Fn() -> Status + Send + Sync>,
    checks: Mutex<Checks>,
    ports_changed: Notify,
    on_probe: Box<dyn Fn(Probe) + Send + Sync>,
}

impl Health {
    /// `families` are those that the node routes. `on_probe` hears of each answer of a Service's
    /// health port.
    pub(crate) fn new(
        status: impl Fn() -> Status + Send + Sync + 'static,
        families: &[Family],
        on_probe: impl Fn(Probe) + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self {
            families: families.to_vec(),
            status: Box::new(status),
            checks: Mutex::default(),
            ports_changed: Notify::new(),
            on_probe: Box::new(on_probe),
        })
    }

    pub(crate) fn keeps_up(&self) -> bool {
        (self.status)().keeps_up(Instant::now())
    }

    /// The checks that changed in a commit; `None` removes the Service's port. Counts are in force
    /// on return, and ports open and close shortly after.
    fn commit(&self, host: &Host, checks: impl IntoIterator<Item = (Name, Option<Check>)>) {
        // The caller's iterator may be slow, and probes wait for the lock.
        let changes: Vec<_> = checks.into_iter().collect();
        if self.checks.lock().commit(host, changes) {
            self.ports_changed.notify_one();
        }
    }

    /// Runs the Services' health ports; never returns.
    pub(crate) async fn serve_services(
        self: Arc<Self>,
        server: Server,
        addresses: watch::Receiver<BTreeSet<IpAddr>>,
        events: Arc<Events>,
    ) {
        let report = |it: Failure| events.health_port_failed(&it.service, &it.to_string());
        Ports::new(self, server, report).run(addresses).await;
    }
}

impl Subscriber for Health {
    fn on_commit(&self, commit: &Arc<Commit>) {
        let check = |plan: &SelectedPlan| {
            let answer = plan.health_check()?;
            Some(Check { answer, balancer_ips: plan.service.load_balancer_ips.clone() })
        };
        let checks =
            commit.changes.iter().map(|it| (it.name.clone(), it.new.as_ref().and_then(check)));
        self.commit(&commit.host, checks);
    }
}

impl NodeProbes {
    /// Runs port 10256. It returns only if it must not retry a port that is taken.
    pub(crate) async fn serve(
        self,
        server: Server,
        address: Option<SocketAddr>,
        hard_fail: bool,
    ) -> anyhow::Result<Infallible> {
        let (paths, flag) = ("/healthz, /livez and /readyz", "--healthz-bind-address");
        let port = FixedPort { paths, flag, address, hard_fail };
        port.serve(&server, &self.health.families, self.clone()).await
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use sluice_lab::Family::{V4, V6};
    use sluice_lab::{Lab, wait_for_eq};
    use tokio::runtime::Builder;
    use tokio_util::sync::CancellationToken;

    use super::*;
    use crate::telemetry::metrics::Metrics;

    #[test]
    fn healthz_opens_in_both_families_as_soon_as_it_can() {
        let lab = Lab::new();
        let node = &lab.nodes[0];
        let status = |family, path| node.get(node.at(family, 10256), path).ok().map(|it| it.status);
        let address = SocketAddr::new(V4.unspecified(), 10256);
        let squatter = node.netns().run(|| TcpListener::bind(address)).unwrap();

        let (state, read) = watch::channel(Status { node_eligible: true, ..Status::default() });
        let health = Health::new(move || *read.borrow(), &Family::BOTH, drop);
        let (metrics, leaving) = (Metrics::new(&[]), CancellationToken::new());
        let probes = NodeProbes { health, metrics, leaving };
        let serving = probes.serve(Server::new(Arc::default()), Some(address), false);
        let stop = CancellationToken::new();
        let serving = stop.clone().run_until_cancelled_owned(serving);
        let _stop = stop.drop_guard();
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        node.netns().thread(move || runtime.block_on(serving));

        wait_for_eq("/livez", || status(V6, "/livez"), Some(200));
        drop(squatter);
        wait_for_eq("/healthz", || status(V4, "/healthz"), Some(503));
        let readyz = node.get(node.at(V4, 10256), "/readyz").unwrap();
        assert_eq!((readyz.status, readyz.body.matches("[-]").count()), (503, 2), "{readyz:?}");
        state.send_modify(|it| it.last_sync = Some(jiff::Timestamp::now()));
        assert_eq!(status(V4, "/readyz"), Some(200));
        assert_eq!(status(V4, "/healthz?verbose"), Some(200));
        assert_eq!(status(V4, "/healthz/"), Some(404));
    }
}
