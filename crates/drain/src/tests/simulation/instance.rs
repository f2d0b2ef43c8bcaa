//! The life of a sluice process: its start, its watches, its commits and its end.

use super::api::peer_endpoints;
use super::*;

pub(super) struct Instance {
    pub(super) gate: DrainGate,
    pub(super) started: u64,
    pub(super) must_sync: bool,
    /// It has stopped writing, and its successor is about to.
    pub(super) is_yielding: bool,
    pub(super) callers: BTreeMap<RequestId, Caller>,
    /// The nodes that the witness had seen vanish when it started, and that have not come back.
    pub(super) reported: BTreeSet<usize>,
    /// The nodes that it has ever seen in the slices of the peers.
    listed: BTreeSet<usize>,
    planner: Planner,
    sequence: u64,
    received: usize,
    peer_writes: usize,
}

impl Instance {
    pub(super) fn can_know(&self, node: usize) -> bool {
        self.listed.contains(&node) || self.reported.contains(&node)
    }

    fn receive(&mut self, version: usize, now: Instant) {
        self.received = version;
        self.gate.handle_watch_progress(
            WatchProgress { received: version as u64, ..WatchProgress::default() },
            now,
        );
    }

    fn receive_peers(&mut self, slice: usize, nodes: &BTreeSet<usize>, now: Instant) {
        self.listed.extend(nodes);
        self.gate
            .handle_peer_update(PeerUpdate::Changed(slice.to_string(), peer_endpoints(nodes)), now);
    }

    fn commit(&mut self, api: &Api, node: usize, origin: Origin, now: Instant) {
        let changed = vec![(web(), api.snapshot(self.received, node))];
        let revisions =
            self.planner.update(&Routing::default(), None, &[], changed, &mut Vec::new());
        (self.sequence, self.must_sync) = (self.sequence + 1, false);
        let commit = Commit {
            sequence: self.sequence,
            origin,
            host: self.planner.host().clone(),
            changes: revisions.into_iter().map(Into::into).collect(),
            refused: BTreeMap::new(),
            versions: SliceVersions {
                lists: 0,
                reached: self.received as u64,
                changed: self.received as u64,
            },
            all_plans: None,
            removed_frontends: Vec::new(),
        };
        self.gate.handle_commit(&commit, now);
    }
}

impl Simulation {
    /// It lists the objects and plans them. It writes them with its first sync, which may lag.
    pub(super) fn start_instance(&mut self, node: usize) {
        let (now, api) = (self.now(), &self.api);
        let peer_writes = api.peer_writes.len();
        let is_witness_current =
            (self.nodes[WITNESS].instance.as_ref()).is_some_and(|it| it.peer_writes == peer_writes);
        let is_unlisted =
            |node: &usize| (0..2).all(|it| !api.peers(it, peer_writes).contains(node));
        let unprobed_wait = Duration::from_secs(15);
        // With a low limit, six nodes are a large cluster.
        let (node_name, max_peer_requests) = (node_name(node), self.rng.usize(1..=2 * NODES));
        let config = Config { node_name, peers: Some(web()), unprobed_wait, max_peer_requests };
        let mut instance = Instance {
            gate: DrainGate::new(config, now),
            started: self.tick,
            must_sync: true,
            is_yielding: false,
            callers: BTreeMap::new(),
            reported: (0..NODES).filter(|it| is_witness_current && is_unlisted(it)).collect(),
            listed: BTreeSet::new(),
            planner: Planner::new(&Routing::default()),
            sequence: 0,
            received: 0,
            peer_writes,
        };
        (0..2).for_each(|slice| instance.receive_peers(slice, api.peers(slice, peer_writes), now));
        instance.receive(api.version(), now);
        instance.commit(api, node, Origin::Planned, now);
        instance.must_sync = true;
        self.nodes[node].instance = Some(instance);
    }

    /// Its connections close. The kubelet does not send a hook again.
    pub(super) fn stop_instance(&mut self, node: usize) {
        for caller in
            self.nodes[node].instance.take().into_iter().flat_map(|it| it.callers.into_values())
        {
            self.schedule(1, Event::Answer(caller, None));
        }
        self.waiting.retain(|&pod| node_of(pod) != node);
    }

    /// The second half of a hand-over.
    pub(super) fn take_over(&mut self, node: usize) {
        let now = self.now();
        let Some(old) = self.nodes[node].instance.as_mut().filter(|it| it.is_yielding) else {
            return;
        };
        old.gate.handle_successor(true, now);
        let actions = Vec::from_iter(std::iter::from_fn(|| old.gate.poll_action()));
        let held = Vec::from_iter(self.waiting.iter().copied().filter(|&pod| node_of(pod) == node));
        self.stop_instance(node);
        self.start_instance(node);
        for action in actions {
            if let Action::Forward(RequestId(pod), remainder) = action {
                self.send_hook(pod as PodNumber, &remainder.query());
            }
        }
        assert!(
            held.iter().all(|it| self.waiting.contains(it)),
            "seed {}: a hook is lost",
            self.seed
        );
    }

    pub(super) fn follow_api(&mut self, index: usize) {
        let (now, api, node) = (self.now(), &self.api, &mut self.nodes[index]);
        let Some(instance) = &mut node.instance else { return };
        let is_watching = node.watch_lags <= self.tick;
        // The two writes of a move reach a watch in quick succession, however late.
        if instance.received < api.version()
            && (is_watching || api.gaps.contains(&instance.received))
        {
            instance.receive(instance.received + 1, now);
            instance.must_sync = true;
        }
        if let Some((slice, nodes)) =
            api.peer_writes.get(instance.peer_writes).filter(|_| is_watching)
        {
            instance.peer_writes += 1;
            instance.receive_peers(*slice, nodes, now);
        }
        if instance.must_sync && !instance.is_yielding && node.sync_lags <= self.tick {
            let origin = if instance.sequence == 1 { Origin::TookOver } else { Origin::Updated };
            instance.commit(api, index, origin, now);
            node.kernel = instance.received;
            if api.gaps.contains(&node.kernel) {
                node.sync_lags = self.tick + self.rng.u64(..2 * SECOND);
            }
        }
    }
}
