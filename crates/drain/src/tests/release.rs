//! The conditions of a hook that this node decides by itself.

use super::*;
use crate::Blocker::*;
use crate::Outcome::*;

#[test]
fn an_early_hook_waits_until_every_service_marks_its_pod() {
    let (mut rig, admin) = (Rig::new(), Name::new("default", "admin"));
    rig.commit(BOTH_READY);
    // Only the pod ties this endpoint to the hook, since its port is not the one in the query.
    let mut other = |pods| {
        let mut slice = slice(&admin, &rig.service.ports[0], pods);
        slice.ports =
            [sluice_model::SlicePort { port: NonZeroU16::MAX, ..slice.ports[0].clone() }].into();
        let cluster_ips = PerFamily { v4: Some([10, 96, 0, 2].into()), v6: None };
        let service = Some(Service { cluster_ips, ..rig.service.clone() }.into());
        vec![(admin.clone(), Snapshot { service, slices: [slice.into()].into() })]
    };
    let [before, after] = [BOTH_READY, REPLACED].map(&mut other);
    rig.commit_all(before);
    rig.hook("port=1");
    rig.commit(REPLACED);
    rig.wait(20_000);
    rig.assert_held(&[NotTerminating(admin.clone())]);
    rig.commit_all(after);
    rig.assert_released(Drained, 20_000);
}

#[test]
fn a_pod_that_is_never_marked_is_released_unconfirmed() {
    let mut rig = Rig::new();
    rig.commit(BOTH_READY);
    for (query, blocker) in [("", NotTerminating(web())), ("port=2", NotAnEndpoint)] {
        rig.hook(query);
        rig.assert_held(&[blocker]);
        rig.wait(10_000);
        rig.assert_released(Unconfirmed, 10_000);
    }
}

#[test]
fn unconfirmed_needs_a_current_watch_whose_changes_are_written() {
    let mut rig = Rig::new();
    rig.commit(BOTH_READY);
    rig.watch(1, true);
    rig.hook("settle=0");
    rig.assert_held(&[WatchStale]);
    rig.watch(2, false);
    rig.assert_held(&[ChangesNotWritten]);
    assert_eq!(rig.take_actions(), [Action::SyncSlices(2)]);
    // Later changes are not waited for, or a busy cluster would hold the hook for ever.
    rig.watch(3, false);
    rig.commit(BOTH_READY);
    rig.assert_released(Unconfirmed, 0);
}

#[test]
fn a_pod_that_is_still_chosen_is_held_and_a_timeout_says_why() {
    let mut rig = Rig::new();
    rig.commit(&[(1, Conditions { ready: true, ..ENDING }), (2, READY)]);
    rig.hook("");
    rig.assert_held(&[PublishedAsReady(web())]);
    rig.commit(&[(1, ENDING)]);
    rig.wait(25_000);
    rig.assert_released(Timeout, 25_000);
    assert_eq!(rig.releases[&HOOK].held_by, [NoReadyEndpoint(web()).to_string()]);
}

#[test]
fn a_pod_that_leaves_its_slices_is_drained_after_the_minimum() {
    let mut rig = Rig::new();
    rig.commit(BOTH_READY);
    rig.hook("min=3s");
    rig.commit(&[(2, READY)]);
    rig.assert_held(&[MayBeMoving(web()), Minimum]);
    rig.wait(3000);
    rig.assert_released(Drained, 3000);
}

#[test]
fn rules_that_this_instance_has_not_written_release_nothing() {
    let mut rig = Rig::new();
    rig.origin = Origin::Planned;
    rig.commit(REPLACED);
    rig.hook("");
    rig.assert_held(&[RulesNotWritten]);
    rig.origin = Origin::TookOver;
    rig.commit(REPLACED);
    rig.assert_released(Drained, 0);

    rig.input(|gate, now| gate.handle_writing_stopped(2, now));
    rig.hook("port=2&settle=0");
    rig.assert_held(&[RulesNotWritten]);
    rig.commit(REPLACED);
    rig.assert_released(Unconfirmed, 0);
}

#[test]
fn a_refused_service_holds_its_pod_even_if_it_was_never_committed() {
    let mut rig = Rig::new();
    rig.refuse(REPLACED);
    rig.hook("settle=0");
    rig.assert_held(&[RulesRefused(web())]);
    rig.commit(REPLACED);
    rig.assert_released(Drained, 0);
}

#[test]
fn udp_flows_must_have_moved_but_not_those_of_later_commits() {
    let mut rig = Rig::new();
    rig.service.ports[0].protocol = Protocol::Udp;
    rig.commit(BOTH_READY);
    rig.hook("");
    rig.commit(REPLACED);
    assert_eq!(rig.take_actions(), [Action::PrioritizeUdpCleanup(2)]);
    rig.commit(&[(1, ENDING), (3, READY)]);
    rig.input(|gate, now| gate.handle_udp_cleanup(1, now));
    rig.assert_held(&[UdpFlows(web())]);
    rig.input(|gate, now| gate.handle_udp_cleanup(2, now));
    rig.assert_released(Drained, 0);
}

#[test]
fn only_a_count_that_began_after_new_connections_stopped_is_final() {
    let mut rig = Rig::new();
    let count = |rig: &mut Rig, open| {
        assert_eq!(rig.take_actions(), [Action::CountConnections(HOOK, vec![backend(1).into()])]);
        rig.input(|gate, now| gate.handle_connection_count(HOOK, open, now));
    };
    rig.commit(BOTH_READY);
    rig.hook("flows=closed");
    assert_eq!(rig.actions, []);
    rig.commit(REPLACED);
    count(&mut rig, Some(2));
    rig.assert_held(&[OpenConnections(Some(2))]);

    rig.commit(&[(1, ENDING)]);
    rig.commit(REPLACED);
    for discarded_then_failed in [Some(0), None] {
        count(&mut rig, discarded_then_failed);
        rig.assert_held(&[OpenConnections(None)]);
    }
    count(&mut rig, Some(0));
    rig.assert_released(Drained, 0);
}

#[test]
fn an_endpoint_that_leaves_may_be_moving_to_another_slice() {
    let mut rig = Rig::new();
    rig.commit(BOTH_READY);
    rig.hook("");
    rig.commit(&[(2, READY)]);
    rig.watch(3, false);
    rig.wait(500);
    rig.assert_held(&[ChangesNotWritten]);
    rig.commit(BOTH_READY);
    rig.assert_held(&[NotTerminating(web())]);
    rig.commit(&[(2, READY)]);
    rig.wait(500);
    rig.assert_released(Drained, 1000);
}

#[test]
fn a_hook_is_forwarded_to_a_successor_with_what_is_known_of_its_pod() {
    let mut rig = Rig::new();
    rig.commit(BOTH_READY);
    rig.hook("min=4s");
    rig.commit(&[(2, READY)]);
    rig.wait(1000);
    rig.input(|gate, now| gate.handle_successor(true, now));
    let query = "passed=1&timeout=24s&settle=9s&min=3s&known=2,default/web,10.0.0.1:1";
    let remainder = DrainRequest::parse(query, ip(1)).unwrap();
    assert_eq!(rig.take_actions(), [Action::Forward(HOOK, remainder)]);
    rig.input(|gate, now| gate.handle_forward_failed(HOOK, now));
    rig.wait(25);
    assert!(matches!(rig.take_actions()[..], [Action::Forward(..)]));
    rig.wait(30_000);
    rig.assert_held(&[Forwarded]);

    // The successor never saw the pod, and lags behind its predecessor.
    let mut successor = Rig::new();
    successor.commit(&[(2, READY)]);
    successor.hook(query);
    successor.wait(3000);
    successor.assert_held(&[ChangesNotWritten]);
    successor.commit(&[(2, READY)]);
    successor.assert_released(Drained, 3000);
}

#[test]
fn a_hook_is_forwarded_only_so_often() {
    let mut rig = Rig::new();
    rig.input(|gate, now| gate.handle_successor(true, now));
    rig.hook("passed=3&timeout=1s");
    rig.wait(1000);
    rig.assert_released(Timeout, 1000);
}

#[test]
fn in_every_combination_of_parameters_a_pod_that_can_go_is_not_timed_out() {
    let times = [None, Some(0), Some(10), Some(25), Some(26), Some(90)];
    let combinations = times.into_iter().flat_map(|min| times.map(|settle| (min, settle)));
    for ((min, settle), variant) in
        combinations.flat_map(|it| (0..8).map(move |variant| (it, variant)))
    {
        let [flows, is_terminating, has_tight_timeout] = [1, 2, 4].map(|bit| variant & bit != 0);
        let needed = min.unwrap_or(0).max(if is_terminating { 0 } else { settle.unwrap_or(10) });
        let timeout = has_tight_timeout.then_some(needed.max(1));
        let given = [("min", min), ("settle", settle), ("timeout", timeout)].into_iter();
        let mut query =
            Vec::from_iter(given.filter_map(|(name, it)| Some(format!("{name}={}s", it?))));
        query.extend(flows.then(|| "flows=closed".to_owned()));

        let mut rig = Rig::new();
        rig.commit(if is_terminating { REPLACED } else { BOTH_READY });
        rig.hook(&query.join("&"));
        // A count takes a moment.
        rig.wait(200);
        if rig.take_actions().iter().any(|it| matches!(it, Action::CountConnections(..))) {
            rig.input(|gate, now| gate.handle_connection_count(HOOK, Some(0), now));
        }
        rig.wait(100_000);
        println!("{query:?}");
        let counted = if flows && is_terminating { 200 } else { 0 };
        rig.assert_released(
            if is_terminating { Drained } else { Unconfirmed },
            counted.max(needed * 1000),
        );
    }
}
