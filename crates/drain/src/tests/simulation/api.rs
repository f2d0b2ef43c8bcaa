//! The API server's objects, with every version that they have had.

use sluice_model::Peer;

use super::*;

type Pods = BTreeMap<PodNumber, Conditions>;

pub(super) struct Api {
    /// Whether the Service has the external traffic policy Local.
    pub(super) is_local: bool,
    /// The two slices of the Service, by version.
    history: Vec<[Pods; 2]>,
    /// The versions in which a pod that moves is in neither slice.
    pub(super) gaps: BTreeSet<usize>,
    /// Each write to one of the two slices of the peers.
    pub(super) peer_writes: Vec<(usize, BTreeSet<usize>)>,
    /// Each Node's status, and the tick until which an earlier one may be cached.
    pub(super) statuses: [(NodeStatus, u64); NODES],
    /// The pods that run and have not been told to stop, except for pod 0, which always stays.
    pub(super) running: Vec<PodNumber>,
    moved: BTreeSet<PodNumber>,
    last_pod: PodNumber,
}

impl Api {
    pub(super) fn new(is_local: bool) -> Self {
        let last_pod = NODES as PodNumber;
        Self {
            is_local,
            history: vec![[(0..=last_pod).map(|pod| (pod, READY)).collect(), Pods::new()]],
            gaps: BTreeSet::new(),
            peer_writes: vec![(0, (0..NODES).collect()), (1, BTreeSet::new())],
            statuses: [(NodeStatus::Ready, 0); NODES],
            running: (1..=last_pod).collect(),
            moved: BTreeSet::new(),
            last_pod,
        }
    }

    pub(super) fn version(&self) -> usize {
        self.history.len() - 1
    }

    fn write(&mut self, edit: impl FnOnce(&mut [Pods; 2])) {
        let mut slices = self.history[self.version()].clone();
        edit(&mut slices);
        self.history.push(slices);
    }

    pub(super) fn start_pod(&mut self, rng: &mut Rng) {
        self.last_pod += rng.u8(1..=3);
        let pod = self.last_pod;
        self.running.push(pod);
        self.write(|slices| _ = slices[rng.usize(..2)].insert(pod, READY));
    }

    pub(super) fn mark_terminating(&mut self, pod: PodNumber) {
        self.write(|slices| {
            slices.iter_mut().filter_map(|it| it.get_mut(&pod)).for_each(|it| *it = ENDING)
        });
    }

    pub(super) fn remove(&mut self, pod: PodNumber) {
        self.write(|slices| slices.iter_mut().for_each(|it| _ = it.remove(&pod)));
    }

    /// Moves a pod to the other slice, with the two writes in either order. Each pod moves once,
    /// because a node that commits only the gaps of two moves cannot tell them from a removal.
    pub(super) fn move_pod(&mut self, pod: PodNumber, removes_first: bool) {
        if !self.moved.insert(pod) {
            return;
        }
        let slices = &self.history[self.version()];
        let Some(from) = slices.iter().position(|it| it.contains_key(&pod)) else { return };
        let conditions = slices[from][&pod];
        if removes_first {
            self.remove(pod);
            self.gaps.insert(self.version());
        }
        self.write(|slices| _ = slices[1 - from].insert(pod, conditions));
        self.write(|slices| _ = slices[from].remove(&pod));
    }

    /// Whether rules at this version choose the pod, or will on their way to the latest version.
    pub(super) fn may_choose(&self, version: usize, pod: PodNumber) -> bool {
        self.history[version..].iter().flatten().any(|it| it.get(&pod) == Some(&READY))
    }

    pub(super) fn has_ready_pod(&self, version: usize, node: usize) -> bool {
        self.history[version].iter().flatten().any(|(&pod, it)| node_of(pod) == node && it.ready)
    }

    pub(super) fn snapshot(&self, version: usize, node: usize) -> Snapshot {
        let port = ServicePort::new("", Protocol::Tcp, PORT);
        let slices = self.history[version].iter().map(|pods| {
            let mut slice = slice(&web(), &port, &Vec::from_iter(pods.clone()));
            for (endpoint, &pod) in slice.endpoints.iter_mut().zip(pods.keys()) {
                endpoint.node = if node_of(pod) == node { Place::Here } else { Place::Elsewhere };
            }
            Arc::new(Slice { local_pods: Box::default(), ..slice })
        });
        let slices = slices.collect();
        let mut service = Service {
            cluster_ips: PerFamily { v4: Some([10, 96, 0, 1].into()), v6: None },
            ports: [port].into(),
            ..Service::default()
        };
        if self.is_local {
            (service.external_policy, service.health_check_port) = (Policy::Local, Some(PORT));
            service.load_balancer_ips = [ip(250)].into();
        }
        Snapshot { service: Some(service.into()), slices }
    }

    /// The nodes in one slice of the peers, after this many writes.
    pub(super) fn peers(&self, slice: usize, writes: usize) -> &BTreeSet<usize> {
        &self.peer_writes[..writes].iter().rfind(|it| it.0 == slice).unwrap().1
    }

    pub(super) fn set_peer(&mut self, slice: usize, node: usize, is_listed: bool) {
        let mut nodes = self.peers(slice, self.peer_writes.len()).clone();
        if if is_listed { nodes.insert(node) } else { nodes.remove(&node) } {
            self.peer_writes.push((slice, nodes));
        }
    }
}

pub(super) fn peer_endpoints(nodes: &BTreeSet<usize>) -> Vec<Peer> {
    nodes.iter().map(|&node| (node_name(node), [192, 0, 2, node as u8].into())).collect()
}
