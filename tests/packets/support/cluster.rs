//! One cluster for all tests that only add Services and pods of their own.

use std::{
    env,
    ops::Deref,
    sync::{
        LazyLock,
        atomic::{AtomicU16, Ordering},
    },
    thread,
};

use sluice_lab::{ControlPlane, Endpoint, Lab, Node, Proxy, ProxyCommand, Service, Source};

/// sluice, or with `PROXY=kube-proxy` the real kube-proxy, which checks the tests themselves.
pub(crate) fn proxy(node: &Node, control_plane: &ControlPlane) -> ProxyCommand {
    match env::var("PROXY").as_deref() {
        Ok("kube-proxy") => node.kube_proxy(control_plane),
        _ => node.sluice(control_plane),
    }
}

/// A real API server and two nodes, each with a proxy that syncs without delay.
///
/// An API server takes seconds of CPU to start. Tests that change a Node, need flags of their own
/// or break something make their own [`Lab`], with manifests where those will do.
pub(crate) struct Cluster {
    pub(crate) lab: Lab,
    pub(crate) control_plane: ControlPlane,
    proxies: [Proxy; 2],
    next_service: AtomicU16,
}

impl Cluster {
    pub(crate) fn shared() -> SharedCluster {
        static CLUSTER: LazyLock<Cluster> = LazyLock::new(Cluster::start);
        SharedCluster(&CLUSTER)
    }

    fn start() -> Self {
        let lab = Lab::new();
        let control_plane = ControlPlane::start(&lab);
        let proxies = (lab.nodes.each_ref())
            .map(|node| proxy(node, &control_plane).arg("--iptables-min-sync-period=0").start());
        Self { lab, control_plane, proxies, next_service: AtomicU16::new(1) }
    }

    /// A Service whose name and addresses no other test uses.
    pub(crate) fn service(&self, name: &str) -> Service {
        let number = self.next_service.fetch_add(1, Ordering::Relaxed);
        Service::new(&format!("{name}-{number}"), number)
    }

    /// Writes a Service and its slices, and waits until both nodes have committed them.
    #[track_caller]
    pub(crate) fn apply(&self, service: &Service, endpoints: &[Endpoint]) {
        self.control_plane.apply_service(service, endpoints);
        self.settle();
    }

    /// Writes a Service's slices, and waits until both nodes have committed them.
    #[track_caller]
    pub(crate) fn set_endpoints(&self, service: &Service, endpoints: &[Endpoint]) {
        self.control_plane.set_endpoints(service, endpoints);
        self.settle();
    }

    #[track_caller]
    pub(crate) fn settle(&self) {
        self.proxies.iter().for_each(|proxy| proxy.assert_running());
        self.lab.settle(&self.control_plane, &self.lab.nodes);
    }
}

/// Shows the proxies' logs to a test that fails.
pub(crate) struct SharedCluster(&'static Cluster);

impl Deref for SharedCluster {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        self.0
    }
}

impl Drop for SharedCluster {
    fn drop(&mut self) {
        if thread::panicking() {
            self.0.proxies.iter().for_each(|proxy| proxy.print_log());
        }
    }
}
