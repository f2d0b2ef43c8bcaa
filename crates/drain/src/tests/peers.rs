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
        let Some(Action::AskPeer(id, node, address, questions)) =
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
        (address, questions.to_vec())
    }

    #[track_caller]
    fn confirm(&mut self, node: &str) -> Vec<Question> {
        self.answer(node, Some((&[0], &[]))).1
    }

    #[track_caller]
    fn look_up(&mut self, node: &str, status: NodeStatus) {
        let look_ups = self.actions.extract_if(.., |it| matches!(it, Action::LookUpNode(_)));
        assert_eq!(Vec::from_iter(look_ups), [Action::LookUpNode(node.into())]);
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

#[test]
fn requests_are_bounded_and_end_with_the_last_caller() {
    let names = Vec::from_iter((100..300).map(|it| it.to_string()));
    let mut rig = Rig::asking(&Vec::from_iter(names.iter().map(String::as_str)));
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
