//! One API server for the whole topic. Each case has nodes and a Service of peers of its own.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU8, Ordering};
use std::thread::{self, JoinHandle};

use serde_json::Value;
use sluice_lab::{
    ControlPlane, DRAIN_PORT, Endpoint, Lab, Node, Proxy, ProxyCommand, Response, Service, Source,
    wait_for,
};

use crate::metrics::wait_for_value;

static SHARED: LazyLock<(Lab, ControlPlane)> = LazyLock::new(|| {
    let lab = Lab::new();
    let control_plane = ControlPlane::start(&lab);
    (lab, control_plane)
});

/// Hooks come on the first node.
pub(super) struct Rig<const N: usize> {
    pub(super) nodes: [Node; N],
    number: u8,
}

impl<const N: usize> Rig<N> {
    pub(super) fn new() -> Self {
        static NEXT_NODE: AtomicU8 = AtomicU8::new(3);
        let number = NEXT_NODE.fetch_add(N as u8, Ordering::Relaxed);
        let nodes = std::array::from_fn(|index| SHARED.0.extra_node(number + index as u8));
        let rig = Self { nodes, number };
        rig.nodes.iter().for_each(|node| rig.api().api.create(&node.object()));
        rig.list_peers(0..N);
        rig
    }

    pub(super) fn lab(&self) -> &'static Lab {
        &SHARED.0
    }

    pub(super) fn api(&self) -> &'static ControlPlane {
        &SHARED.1
    }

    pub(super) fn node(&self) -> &Node {
        &self.nodes[0]
    }

    pub(super) fn peers(&self) -> Service {
        Service::new(&format!("sluice-{}", self.number), 0)
    }

    /// Puts these nodes, and no others, in the slices of the peers.
    pub(super) fn list_peers(&self, indexes: impl IntoIterator<Item = usize>) {
        let nodes = indexes.into_iter().map(|index| &self.nodes[index]);
        self.api().apply(&self.peers().peer_slices(nodes));
    }

    pub(super) fn sluice(&self, index: usize) -> ProxyCommand {
        let flag = format!("--drain-peers=default/{}", self.peers().name());
        self.nodes[index].sluice(self.api()).arg(flag)
    }

    pub(super) fn start(&self) -> [Proxy; N] {
        let proxies = std::array::from_fn(|index| self.sluice(index).spawn());
        proxies.iter().for_each(Proxy::wait_until_healthy);
        proxies
    }

    pub(super) fn service(&self, index: u16) -> Service {
        // The lab has node ports only for numbers below 200, so a rig's first three Services get them.
        assert!(self.number < 64, "too many rigs for their Services to have distinct numbers");
        let number = 64 * index + u16::from(self.number);
        Service::new(&format!("web-{number}"), number)
    }

    /// A ready endpoint with a `targetRef`. A hook never gets as far as the pod, so there is none.
    pub(super) fn pod(&self, index: usize, number: u32) -> Endpoint {
        let node = &self.nodes[index];
        let name = format!("{}-pod-{number}", node.name());
        Endpoint::new(node.pod_cidrs().pair(number), node.name()).of_pod(&name)
    }

    /// Writes a Service and its slices, and waits until the first node has committed them.
    #[track_caller]
    pub(super) fn apply(&self, service: &Service, endpoints: &[Endpoint]) {
        self.api().apply_service(service, endpoints);
        self.lab().settle(self.api(), [self.node()]);
    }

    /// Resets each connection of the first node to the API server, as soon as it sends a packet.
    pub(super) fn cut_off_api(&self) {
        self.node().nft(&format!(
            "table inet cut {{ chain out {{ type filter hook output priority 0; \
             tcp dport {} reject with tcp reset; }}; }}",
            self.api().address().port()
        ));
    }

    pub(super) fn restore_api(&self) {
        self.node().nft("delete table inet cut");
    }

    /// Calls the hook as the kubelet does.
    pub(super) fn hook(&self, pod: &Endpoint, query: &str) -> JoinHandle<Response> {
        let (node, address) = ((**self.node()).clone(), (pod.ips[0], DRAIN_PORT).into());
        let path = format!("/drain?{query}");
        thread::spawn(move || node.get(address, &path).expect("an answer to the hook"))
    }

    /// Calls the hook, and waits until it is the one that is held.
    #[track_caller]
    pub(super) fn hold(&self, pod: &Endpoint, query: &str) -> JoinHandle<Response> {
        let hook = self.hook(pod, &format!("settle=1m&{query}"));
        wait_for_value(self.node(), "sluice_drain_held", 1);
        hook
    }

    /// What holds another hook, which lasts long enough for Nodes to be looked up.
    #[track_caller]
    pub(super) fn blockers(&self, pod: &Endpoint) -> Value {
        let reply = self.hook(pod, "timeout=400ms").join().unwrap();
        assert_eq!(reply.status, 504, "{reply:?}");
        reply.json()["heldBy"].clone()
    }

    /// Fails if the gate opens meanwhile.
    #[track_caller]
    pub(super) fn wait_until_held_by(&self, pod: &Endpoint, reason: &str) {
        wait_for(reason, || self.blockers(pod).to_string(), |it| it.contains(reason));
    }
}

/// Returns the body of the answer.
#[track_caller]
pub(super) fn assert_outcome(hook: JoinHandle<Response>, outcome: &str) -> Value {
    let reply = hook.join().unwrap();
    assert!(reply.status == 200 && reply.json()["outcome"] == outcome, "{reply:?}");
    reply.json()
}
