//! With the drain gate, a rollout behind a real HAProxy loses no connection.

use std::time::Duration;

use sluice_lab::rollout::{
    Case,
    Policy::{Cluster, Local},
    Report, Round, Setup, Testbed,
};

/// For each of the eight rollouts: 20,000 in all.
const CONNECTIONS: usize = 2500;

fn round(setup: Setup, slow_node: bool) -> Round {
    Round {
        setup,
        slow_node,
        clients: 6,
        pause: Duration::from_millis(8),
        least_connections: CONNECTIONS,
    }
}

#[test]
fn no_connection_fails_with_the_hook_and_some_do_without() {
    let testbed = Testbed::start();
    // Each replica takes 10 s beside the slow node, and two cover a pod on either side.
    for (slow_node, several) in [(false, 3), (true, 2)] {
        let cases = [(Cluster, 1), (Cluster, several), (Local, 1), (Local, several)]
            .map(|(policy, replicas)| Case { policy, replicas });
        testbed.run(round(Setup::Gate, slow_node), &cases, |reports| {
            reports.iter().for_each(|report| assert_lossless(report, slow_node));
        });
    }

    // The balancer needs two probes to drop the node, so this loss does not hang on a race.
    let unhooked = Round { least_connections: 0, ..round(Setup::NoHook, false) };
    testbed.run(unhooked, &[Case { policy: Local, replicas: 1 }], |reports| {
        println!("no hook: {} failed", reports[0].tally.failures());
        assert_ne!(reports[0].tally.failures(), 0, "the scenario cannot see a loss");
    });
}

fn assert_lossless(report: &Report, slow_node: bool) {
    let Report { case, tally, took, replies } = report;
    let what = format!("{case}, slow node: {slow_node}");
    println!("{what}: {} of {} failed in {took:.1?}", tally.failures(), tally.total());
    assert_eq!(tally.failures(), 0, "{what}: {report:#?}");
    assert!(tally.total() >= CONNECTIONS, "{what}: {tally:?}");
    // A hook that ran into its timeout would be no more than a sleep.
    let outcomes = Vec::from_iter(replies.iter().map(|reply| reply.json()["outcome"].clone()));
    assert_eq!(outcomes, vec!["drained"; case.replicas], "{what}: {replies:#?}");
}
