//! The conditions for confirming a peer's question.

use super::*;

impl Rig {
    fn ask(&mut self, questions: &[Question]) {
        self.input(|gate, now| gate.handle_peer_request(RequestId(1), questions.to_vec(), now));
    }

    /// `None` while the request waits.
    fn confirmed(&mut self) -> Option<Vec<usize>> {
        self.take_actions().into_iter().find_map(|action| match action {
            Action::AnswerPeer(_, answer) => Some(answer.confirmed),
            _ => None,
        })
    }
}

#[test]
fn only_an_endpoint_that_is_not_chosen_as_of_the_version_is_confirmed() {
    let mut rig = Rig::new();
    rig.commit(REPLACED);
    let unknown = Question { service: Name::new("default", "gone"), ..question(1, 2) };
    rig.ask(&[question(1, 2), question(1, 1), question(2, 1), question(1, 9), unknown]);
    assert_eq!(rig.confirmed(), Some(vec![1, 3, 4]));
}

#[test]
fn a_request_waits_for_its_first_confirmation_or_two_seconds() {
    let mut rig = Rig::new();
    rig.commit(&[(1, ENDING)]);
    rig.ask(&[question(1, 1)]);
    rig.wait(1999);
    assert_eq!(rig.confirmed(), None);
    rig.wait(1);
    assert_eq!(rig.confirmed(), Some(vec![]));
    rig.ask(&[question(1, 1)]);
    rig.commit(REPLACED);
    assert_eq!(rig.confirmed(), Some(vec![0]));
    rig.ask(&[]);
    assert_eq!(rig.confirmed(), Some(vec![]));
}

#[test]
fn a_version_that_is_received_but_causes_no_sync_is_synced() {
    let mut rig = Rig::new();
    rig.commit(REPLACED);
    rig.ask(&[question(2, 1)]);
    assert_eq!(rig.actions, []);
    rig.watch(2, false);
    assert_eq!(rig.take_actions(), [Action::SyncSlices(2)]);
    rig.commit_all(Vec::new());
    assert_eq!(rig.confirmed(), Some(vec![0]));
}

#[test]
fn nothing_is_confirmed_from_rules_that_this_instance_has_not_written() {
    let mut rig = Rig::new();
    rig.ask(&[question(0, 1)]);
    rig.origin = Origin::Planned;
    rig.commit(REPLACED);
    assert_eq!(rig.confirmed(), None);
    rig.origin = Origin::TookOver;
    rig.commit_all(Vec::new());
    assert_eq!(rig.confirmed(), Some(vec![0]));

    // The end of writing also overrules a request that came just before it.
    rig.gate.handle_peer_request(RequestId(1), vec![question(0, 1)], rig.now);
    rig.input(|gate, now| gate.handle_writing_stopped(2, now));
    assert_eq!(rig.confirmed(), None);
    rig.commit_all(Vec::new());
    assert_eq!(rig.confirmed(), Some(vec![0]));

    // It does not overrule a later commit.
    rig.input(|gate, now| gate.handle_writing_stopped(2, now));
    rig.ask(&[question(0, 1)]);
    assert_eq!(rig.confirmed(), Some(vec![0]));
}

#[test]
fn nothing_is_confirmed_for_a_refused_service() {
    let mut rig = Rig::new();
    rig.refuse(REPLACED);
    rig.ask(&[question(1, 1)]);
    assert_eq!(rig.confirmed(), None);
    rig.commit(REPLACED);
    assert_eq!(rig.confirmed(), Some(vec![0]));
}

#[test]
fn udp_flows_must_have_moved_since_the_endpoint_was_last_chosen() {
    let mut rig = Rig::new();
    rig.service.ports[0].protocol = Protocol::Udp;
    rig.commit(REPLACED);
    rig.ask(&[question(1, 1)]);
    assert_eq!(rig.take_actions(), [Action::PrioritizeUdpCleanup(1)]);
    rig.commit(&[(1, ENDING)]);
    rig.commit(REPLACED);
    rig.input(|gate, now| gate.handle_udp_cleanup(2, now));
    assert_eq!(rig.confirmed(), None);
    rig.input(|gate, now| gate.handle_udp_cleanup(3, now));
    assert_eq!(rig.confirmed(), Some(vec![0]));
}

#[test]
fn only_so_many_requests_wait() {
    let mut rig = Rig::new();
    for id in (0..=256).map(RequestId) {
        rig.input(|gate, now| gate.handle_peer_request(id, vec![question(1, 1)], now));
    }
    assert!(matches!(rig.actions[..], [Action::AnswerPeer(RequestId(256), _)]));
}

#[test]
fn nothing_is_confirmed_from_a_version_that_may_be_from_before_a_restore() {
    let mut rig = Rig::new();
    rig.versions.reached = 200;
    rig.commit(REPLACED);
    rig.lose_slices();
    rig.ask(&[question(5, 1)]);
    assert_eq!(rig.confirmed(), None);
    rig.relist(4);
    assert_eq!(rig.confirmed(), None);
    rig.commit_all(Vec::new());
    assert_eq!(rig.confirmed(), None);
    rig.commit_all(Vec::new());
    assert_eq!(rig.confirmed(), Some(vec![0]));
}
