//! A node, its pods and clients, and the objects of one shape at one size.

use std::{
    net::{IpAddr, UdpSocket},
    ops::Range,
};

use serde_json::{Value, json};
use sluice_lab::{
    Family::{V4, V6},
    Frontend, Lab, Node, Pod, Source, StubApi,
};

use crate::{
    check::Check,
    shape::{Change, Shape, ZONE},
    workload::{ALIASES, OUTSIDE, Workload, offset},
};

/// How many of the Services, and how many of the batch, are probed.
const PROBED: u32 = 8;
/// What [`Change::Class`] puts in the place of one endpoint.
const GROWN: u32 = 31;

pub(crate) struct Cluster {
    pub(crate) shape: &'static Shape,
    pub(crate) api: StubApi,
    /// Spread over the Services, the last first.
    pub(crate) probed: Vec<Probed>,
    pub(crate) batch: Batch,
    pub(crate) client: Pod,
    /// The last is the one that fails for [`Change::Ejection`].
    pub(crate) servers: [Pod; 3],
    size: u32,
    lab: Lab,
}

pub(crate) struct Probed {
    workload: Workload,
    /// Which of the server pods it leads to.
    server: usize,
}

/// The Services that are added and deleted.
#[derive(Default)]
pub(crate) struct Batch {
    pub(crate) services: Vec<Value>,
    pub(crate) slices: Vec<Value>,
    pub(crate) probed: Vec<Probed>,
}

impl Cluster {
    pub(crate) fn new(shape: &'static Shape, size: u32) -> Self {
        let lab = Lab::new();
        let (node, api) = (&lab.nodes[0], StubApi::start(&lab));
        let (client, servers) =
            (node.pod("client"), ["one", "two", "three"].map(|it| node.pod(it)));
        for (pod, aliases) in servers.iter().zip(ALIASES) {
            let ip = pod.ip(V4);
            node.iproute(&format!("route add {aliases}/16 via {ip}"));
            pod.nft(&format!(
                "table ip aliases {{ chain in {{ type nat hook prerouting priority 0; dnat to {ip}; }}; }}"
            ));
        }
        lab.client.route(OUTSIDE.parse().expect("a network"), node.ip(V4));
        let mut object = node.object();
        object["metadata"]["labels"] = json!({"topology.kubernetes.io/zone": ZONE});
        api.apply(&[object]);

        let (probed, batch) = (Vec::new(), Batch::default());
        let mut cluster = Self { shape, api, probed, batch, client, servers, size, lab };
        let services = cluster.services();
        cluster.probed = cluster.generate(0..services, |service, slices| {
            cluster.api.apply(&slices);
            cluster.api.apply(&[service]);
        });
        let mut batch = Batch::default();
        let indexes = services..services + (shape.batch)(size);
        batch.probed = cluster.generate(indexes, |service, slices| {
            batch.services.push(service);
            batch.slices.extend(slices);
        });
        cluster.batch = batch;
        cluster
    }

    pub(crate) fn node(&self) -> &Node {
        &self.lab.nodes[0]
    }

    pub(crate) fn workloads(&self) -> impl Iterator<Item = Workload> {
        (0..self.services()).map(|index| self.workload(index))
    }

    /// Gives the node the shape's conntrack entries. Those that it has from an earlier call stay.
    pub(crate) fn fill_conntrack(&self) {
        const PORTS: u32 = 50_000;
        let flows = self.shape.flows * self.services();
        if flows == 0 {
            return;
        }
        // The kernel tracks nothing until some rule asks for it.
        self.node().nft(
            "table ip cni { chain out { type filter hook output priority 0; ct state invalid; }; }",
        );
        self.node().netns().sysctl(&[("netfilter/nf_conntrack_udp_timeout", "3600")]);
        self.node().netns().run(|| {
            let socket = UdpSocket::bind(("127.0.0.1", 9)).expect("bind");
            for flow in 0..flows {
                let to = (offset([127, 0, 1, 0].into(), flow / PORTS), 1 + (flow % PORTS) as u16);
                socket.send_to(&[], to).expect("send");
            }
        });
    }

    /// The slices that move the first `count` probed Services to another server pod. The caller
    /// must apply them.
    pub(crate) fn switch(&mut self, count: usize, server: usize) -> Vec<Value> {
        self.probed[..count].iter_mut().for_each(|it| it.server = server);
        self.probed[..count].iter().flat_map(|it| self.pod_slices(it)).collect()
    }

    /// Moves all probed Services to another server pod.
    pub(crate) fn switch_all(&mut self, server: usize) {
        let slices = self.switch(self.probed.len(), server);
        self.api.apply(&slices);
    }

    /// The connections that show whether `probed` lead to their pods.
    pub(crate) fn checks(&self, probed: &[Probed]) -> Vec<Check<'_>> {
        let mut checks = Vec::new();
        for Probed { workload, server } in probed {
            let is_inside = workload.frontend == Frontend::ClusterIp;
            checks.extend(workload.probed_addresses(self.node()).into_iter().map(|to| Check {
                client: if is_inside { &self.client } else { &self.lab.client },
                protocol: workload.protocol,
                to,
                pod: self.servers[*server].name(),
                health: workload.health_port().map(|port| self.node().at(V4, port)),
            }));
        }
        checks
    }

    fn services(&self) -> u32 {
        (self.shape.services)(self.size)
    }

    fn workload(&self, index: u32) -> Workload {
        (self.shape.workload)(Workload::new(index), self.size)
    }

    /// Hands each Service and its slices to `take`, and returns the probed ones.
    fn generate(
        &self,
        indexes: Range<u32>,
        mut take: impl FnMut(Value, Vec<Value>),
    ) -> Vec<Probed> {
        let last = indexes.len() as u32 - 1;
        let chosen = Vec::from_iter((0..PROBED).map(|it| indexes.start + last * it / (PROBED - 1)));
        let mut probed = Vec::new();
        for index in indexes {
            let (mut workload, mut slices) = (self.workload(index), Vec::new());
            if chosen.contains(&index) {
                workload = workload.probed();
                probed.insert(0, Probed { workload: workload.clone(), server: 0 });
                slices = self.pod_slices(&probed[0]);
            }
            slices.extend(workload.slices(self.node()));
            take(workload.service(), slices);
        }
        probed
    }

    fn pod_slices(&self, Probed { workload, server }: &Probed) -> Vec<Value> {
        let pod = &self.servers[*server];
        let addresses: Vec<[IpAddr; 2]> = match (self.shape.change, server) {
            (Change::Class, 1) => {
                (1..=GROWN).map(|it| [offset(ALIASES[1], it), pod.ip(V6)]).collect()
            }
            _ => vec![pod.ips()],
        };
        workload.pod_slices(self.node(), &addresses)
    }
}
