//! A lab of a test's own, whose first node follows manifests.

use serde_json::{Value, json};
use sluice_lab::{Lab, Manifests, Node, Pod, Proxy, ProxyCommand, Source};

use super::Tables;

pub(crate) struct Site {
    pub(crate) lab: Lab,
    pub(crate) manifests: Manifests,
    /// Two pods on the first node, behind its links `pod2` and `pod3`, and one on the second.
    pub(crate) pods: [Pod; 3],
}

impl Site {
    pub(crate) fn new() -> Self {
        let lab = Lab::new();
        let [a, b] = &lab.nodes;
        let pods = [a.pod("one"), a.pod("two"), b.pod("far")];
        let manifests = Manifests::new();
        manifests.apply(&[a.object()]);
        Self { lab, manifests, pods }
    }

    pub(crate) fn node(&self) -> &Node {
        &self.lab.nodes[0]
    }

    pub(crate) fn sluice(&self) -> ProxyCommand {
        self.node().sluice(&self.manifests)
    }

    /// Writes objects, and waits until the running proxy has committed them.
    #[track_caller]
    pub(crate) fn apply(&self, objects: &[Value]) {
        self.manifests.apply(objects);
        self.lab.settle(&self.manifests, [self.node()]);
    }

    /// Starts sluice, and asserts that its tables are those that `--dry-run` prints.
    #[track_caller]
    pub(crate) fn start(&self, flags: &[&str]) -> Proxy {
        let sluice = || self.sluice().args(flags.iter().copied());
        let proxy = sluice().start();
        Tables::compiled(sluice()).assert_in_force(self.node());
        proxy
    }

    /// Its Node object, in a zone.
    pub(crate) fn node_in(&self, zone: &str) -> Value {
        let mut node = self.node().object();
        node["metadata"]["labels"] = json!({"topology.kubernetes.io/zone": zone});
        node
    }
}

/// `cidrs` has commas between them.
pub(crate) fn service_cidr(name: &str, cidrs: &str) -> Value {
    json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "ServiceCIDR",
        "metadata": {"name": name},
        "spec": {"cidrs": Vec::from_iter(cidrs.split(','))},
    })
}
