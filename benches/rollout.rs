//! Rollouts with the drain gate, beside kube-proxy with no sleep and with a safe one:
//! `cargo bench --bench rollout`. Under `cargo test` it runs one small rollout.

use std::{env, thread, time::Duration};

use sluice_lab::rollout::{
    Case,
    Policy::{Cluster, Local},
    Report, Round, Setup, Testbed,
};

/// Slow enough that the twelve clients leave the cores idle.
const PAUSE: Duration = Duration::from_millis(4);

/// A kind of cluster.
struct Row {
    nodes: &'static str,
    slow_node: bool,
    several: usize,
    /// The slowest sync and the balancer's two probes, rounded up to 5 s.
    safe_sleep: Duration,
}

const ROWS: [Row; 2] = [
    Row { nodes: "Defaults", slow_node: false, several: 3, safe_sleep: Duration::from_secs(5) },
    Row {
        nodes: "One syncs every 10 s",
        slow_node: true,
        several: 2,
        safe_sleep: Duration::from_secs(15),
    },
];

fn main() {
    if !env::args().any(|argument| argument == "--bench") {
        let case = Case { policy: Cluster, replicas: 1 };
        let reports = Testbed::start().run(round(Setup::Gate, &ROWS[0]), &[case], |it| it);
        return println!("{case}: {}", cell(&reports[0]));
    }
    let setups: [fn(&Row) -> Setup; 3] = [
        |_| Setup::Gate,
        |_| Setup::KubeProxy(Duration::ZERO),
        |row| Setup::KubeProxy(row.safe_sleep),
    ];
    // All three API servers are up before anything is timed.
    let testbeds = setups.map(|setup| (Testbed::start(), setup));
    println!("| Nodes | Service | sluice, gate | kube-proxy, no sleep | kube-proxy, safe sleep |");
    println!("|---|---|---|---|---|");
    for row in &ROWS {
        let cases = [(Cluster, 1), (Cluster, row.several), (Local, 1), (Local, row.several)]
            .map(|(policy, replicas)| Case { policy, replicas });
        let columns = thread::scope(|scope| {
            let running = testbeds.each_ref().map(|(testbed, setup)| {
                scope.spawn(move || testbed.run(round(setup(row), row), &cases, |it| it))
            });
            running.map(|thread| thread.join().expect("a round"))
        });
        for (index, case) in cases.iter().enumerate() {
            let cells = columns.each_ref().map(|reports| cell(&reports[index]));
            println!("| {} | {case} | {} |", row.nodes, cells.join(" | "));
        }
    }
}

fn round(setup: Setup, row: &Row) -> Round {
    Round { setup, slow_node: row.slow_node, clients: 1, pause: PAUSE, least_connections: 0 }
}

fn cell(Report { tally, took, .. }: &Report) -> String {
    format!("{} of {}, {:.1} s", tally.failures(), tally.total(), took.as_secs_f64())
}
