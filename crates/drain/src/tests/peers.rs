//! Which other nodes hold a hook, and how they are asked.

use super::*;
use crate::Outcome::Drained;
use crate::PeerProblem::*;

fn held(nodes: &[(&str, PeerProblem)]) -> [Blocker; 1] {
    [Blocker::Peers(nodes.iter().map(|&(node, problem)| (node.into(), problem)).collect())]
}

impl Rig {
    /// A hook that only these nodes hold, after the first round has begun.
    fn asking(nodes: &[&str]) -> Self {
        let mut rig = Self::with_peers(Some(web()));
        rig.list_peers(nodes);
        rig.commit(REPLACED);
        rig.hook("timeout=1m");
        rig.wait(10);
        rig
    }

    fn list_peers(&mut self, nodes: &[&str]) {
        let both = |node: &&str| [201, 202].map(|host| ((*node).into(), ip(host)));
        let update = PeerUpdate::Changed("a".into(), nodes.iter().flat_map(both).collect());
        self.input(|gate, now| gate.handle_peer_update(update, now));
    }

    /// Answers the request that is under way to `node`, and returns its address and questions.
    #[track_caller]
    fn answer(
        &mut self,
        node: &str,
        answer: Option<(&[usize], &[&str])>,
    ) -> (IpAddr, Vec<Question>) {
        let is_wanted = |it: &mut Action| matches!(it, Action::AskPeer(_, to, ..) if **to == *node);
        let Some(Action::AskPeer(id, node, address, path)) =
            self.actions.extract_if(.., is_wanted).next()
        else {
            panic!("{node} is not being asked");
        };
        let answer = answer.map(|(confirmed, vanished)| Answer {
            node,
            confirmed: confirmed.to_vec(),
            vanished: vanished.iter().map(|&it| it.into()).collect(),
        });
        self.input(|gate, now| gate.handle_peer_answer(id, answer.as_ref(), now));
        (address, questions_in(&path))
    }

    #[track_caller]
    fn confirm(&mut self, node: &str) -> Vec<Question> {
        self.answer(node, Some((&[0], &[]))).1
    }

    #[track_caller]
    fn look_up(&mut self, node: &str, status: NodeStatus) {
        let look_ups = self.actions.extract_if(.., |it| *it == Action::LookUpNode(node.into()));
        assert_eq!(look_ups.count(), 1, "{node}");
        self.input(|gate, now| gate.handle_node_status(node.into(), status, now));
    }
}

#[test]
fn every_other_node_must_confirm_even_one_that_joins_meanwhile() {
    let mut rig = Rig::asking(&["own", "a"]);
    rig.list_peers(&["own", "a", "b"]);
    assert_eq!(rig.confirm("a"), [question(1, 1)]);
    rig.assert_held(&held(&[("b", Lagging)]));
    rig.wait(10);
    rig.confirm("b");
    rig.assert_released(Drained, 20);
    assert_eq!(rig.actions, []);
}

#[test]
fn after_a_restore_every_peer_is_asked_again_with_a_version_that_it_can_reach() {
    for restored in [4, 300] {
        let mut rig = Rig::with_peers(Some(web()));
        rig.list_peers(&["a", "b"]);
        rig.versions.reached = 200;
        rig.commit(REPLACED);
        let mut request = DrainRequest::parse("timeout=1m", ip(1)).unwrap();
        request.known = vec![question(201, 1)];
        rig.input(|gate, now| gate.handle_drain_request(HOOK, request, now));
        rig.wait(10);
        assert_eq!(rig.confirm("a"), [question(201, 1)]);
        rig.lose_slices();
        rig.confirm("b");
        rig.assert_held(&[Blocker::WatchStale]);
        rig.relist(restored);
        rig.assert_held(&[Blocker::ChangesNotWritten]);

        rig.commit_all(Vec::new());
        rig.wait(10);
        for node in ["a", "b"] {
            assert_eq!(rig.confirm(node), [question(restored, 1)]);
        }
        rig.assert_released(Drained, 20);
    }
}

#[test]
fn a_peer_that_fails_is_asked_again_later_at_its_other_address() {
    let mut rig = Rig::asking(&["a"]);
    assert_eq!(rig.answer("a", None).0, ip(201));
    rig.assert_held(&held(&[("a", Unreachable)]));
    rig.wait(199);
    assert_eq!(rig.take_actions(), [Action::LookUpNode("a".into())]);
    rig.wait(1);
    assert_eq!(rig.answer("a", Some((&[], &[]))).0, ip(202));
    rig.assert_held(&held(&[("a", Lagging)]));
    rig.wait(200);
    rig.confirm("a");
    rig.assert_released(Drained, 410);
}

#[test]
fn confirmations_lapse_when_this_node_chooses_the_pod_again() {
    let mut rig = Rig::asking(&["a", "b"]);
    rig.confirm("a");
    rig.commit(&[(1, ENDING)]);
    assert_eq!(rig.take_actions().pop(), Some(Action::CancelPeerRequests));
    rig.commit(REPLACED);
    rig.assert_held(&held(&[("a", Lagging), ("b", Lagging)]));
    rig.wait(10);
    assert_eq!(rig.confirm("a"), [question(3, 1)]);
}

#[test]
fn only_a_node_that_is_deleted_or_not_ready_is_exempt() {
    let mut rig = Rig::asking(&["a", "b"]);
    rig.list_peers(&["a"]);
    rig.wait(190);
    rig.look_up("a", NodeStatus::Ready);
    rig.assert_held(&held(&[("a", Lagging), ("b", Vanished)]));
    rig.wait(2000);
    rig.look_up("a", NodeStatus::NotReady);
    rig.assert_held(&held(&[("b", Vanished)]));
    // The exemption ends, since the Node may have become Ready again.
    rig.wait(10_000);
    rig.assert_held(&held(&[("a", Lagging), ("b", Vanished)]));
    rig.look_up("b", NodeStatus::Deleted);
    rig.look_up("a", NodeStatus::NotReady);
    rig.assert_released(Drained, 12_200);
}

#[test]
fn a_node_that_a_peer_saw_vanish_holds_the_hook_but_is_not_passed_on() {
    let mut rig = Rig::asking(&["a", "b"]);
    rig.confirm("b");
    rig.list_peers(&["a"]);
    rig.answer("a", Some((&[0], &["own", "b", "earlier"])));
    rig.assert_held(&held(&[("earlier", Vanished)]));
    rig.input(|gate, now| gate.handle_peer_request(RequestId(1), Vec::new(), now));
    let answer = Answer { node: "own".into(), confirmed: Vec::new(), vanished: vec!["b".into()] };
    assert_eq!(rig.take_actions(), [Action::AnswerPeer(RequestId(1), answer)]);
}

#[test]
fn the_peers_must_be_known_and_their_watch_current() {
    let mut rig = Rig::asking(&[]);
    rig.assert_held(&[Blocker::PeersUnknown(web())]);
    rig.input(|gate, now| gate.handle_peer_update(PeerUpdate::Stale(true), now));
    rig.list_peers(&["own"]);
    rig.assert_held(&[Blocker::PeersStale]);
    rig.input(|gate, now| gate.handle_peer_update(PeerUpdate::Stale(false), now));
    rig.assert_released(Drained, 10);
}

impl Rig {
    /// Like [`Self::asking`], with the nodes 100 to 299.
    fn asking_many() -> Self {
        let names = Vec::from_iter((100..300).map(|it| it.to_string()));
        Self::asking(&Vec::from_iter(names.iter().map(String::as_str)))
    }

    /// The IDs and texts of all actions so far, which must be datagrams, by the order of their nodes.
    #[track_caller]
    fn take_datagrams(&mut self) -> Vec<(RequestId, Arc<str>)> {
        let datagram = |action| match action {
            Action::SendDatagram(id, _, query) => (id, query),
            other => panic!("{other:?}"),
        };
        self.take_actions().into_iter().rev().map(datagram).collect()
    }

    fn confirm_datagram(&mut self, id: RequestId, node: usize) {
        let answer = Answer { node: node.to_string().into(), confirmed: vec![0], vanished: vec![] };
        self.input(|gate, now| gate.handle_peer_answer(id, Some(&answer), now));
    }
}

#[test]
fn many_nodes_are_asked_by_datagram_and_those_that_remain_over_http() {
    let mut rig = Rig::asking_many();
    let datagrams = rig.take_datagrams();
    assert_eq!((datagrams.len(), questions_in(&datagrams[0].1)), (200, vec![question(1, 1)]));
    // The first is lost, and the second has reached another node.
    rig.confirm_datagram(datagrams[1].0, 299);
    (2..200).for_each(|index| rig.confirm_datagram(datagrams[index].0, 100 + index));
    rig.assert_held(&held(&[("100", Lagging), ("101", Unreachable)]));
    rig.wait(10);
    rig.confirm("100");
    assert_eq!(rig.actions, []);
    rig.wait(190);
    rig.confirm("101");
    rig.assert_released(Drained, 210);
}

#[test]
fn the_questions_of_many_hooks_are_sent_in_one_round_of_datagrams_after_the_last() {
    let mut rig = Rig::asking_many();
    rig.take_datagrams();
    for id in (1..=500).map(RequestId) {
        let request = DrainRequest::parse("", ip(1)).unwrap();
        rig.input(|gate, now| gate.handle_drain_request(id, request, now));
    }
    rig.wait(20);
    assert_eq!(rig.actions, []);
    rig.input(DrainGate::handle_datagrams_sent);
    let counts = Vec::from_iter(rig.take_datagrams().iter().map(|it| questions_in(&it.1).len()));
    assert_eq!(counts.iter().sum::<usize>(), 200 * 500);
    assert!(counts.len() <= 200 * 2, "{} datagrams", counts.len());
}

#[test]
fn many_departed_nodes_are_looked_up_side_by_side() {
    let mut rig = Rig::asking_many();
    rig.list_peers(&["own"]);
    rig.take_actions();
    rig.wait(190);
    let mut rounds = Vec::new();
    while let actions = rig.take_actions()
        && !rig.gate.is_idle()
    {
        rounds.push(actions.len());
        for action in actions {
            let Action::LookUpNode(node) = action else { panic!("{action:?}") };
            rig.input(|gate, now| gate.handle_node_status(node, NodeStatus::Deleted, now));
        }
    }
    assert_eq!(rounds, [&[1][..], &[16; 12], &[7]].concat());
}

#[test]
fn requests_are_bounded_and_end_with_the_last_caller() {
    let mut rig = Rig::asking_many();
    rig.take_datagrams();
    rig.wait(70);
    assert_eq!(rig.actions.len(), MAX_PEER_REQUESTS);
    rig.confirm("100");
    assert_eq!(rig.take_actions().len(), MAX_PEER_REQUESTS);

    rig.input(|gate, now| gate.handle_request_closed(HOOK, now));
    rig.wait(5000);
    assert_eq!(rig.actions, [Action::CancelPeerRequests]);
    assert!(rig.gate.is_idle() && rig.gate.poll_timeout().is_none());
}

#[test]
fn the_questions_of_many_hooks_share_requests() {
    let mut rig = Rig::asking(&["a"]);
    rig.confirm("a");
    for id in (1..=1030).map(RequestId) {
        let request = DrainRequest::parse("", ip(1)).unwrap();
        rig.input(|gate, now| gate.handle_drain_request(id, request, now));
    }
    rig.wait(20);
    assert_eq!([rig.confirm("a").len(), rig.confirm("a").len()], [1024, 6]);
}
