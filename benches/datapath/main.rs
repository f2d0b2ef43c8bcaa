//! What the rules cost packets, with and without failover and beside kube-proxy:
//! `cargo bench --bench datapath`. Under `cargo test` it runs briefly, and its figures mean nothing.
//!
//! The machine's speed drifts by more than the rules differ. So the proxies alternate in short
//! rounds, and each figure is compared with kube-proxy's of the same round.

mod workload;

use std::env;
use std::time::Duration;

use sluice_lab::{ControlPlane, Lab, Node, ProxyCommand};

use crate::workload::{Datapath, WORKLOADS};

const SLICE: Duration = Duration::from_millis(8);

type Command = fn(&Node, &ControlPlane) -> ProxyCommand;
const PROXIES: [(&str, Command); 3] = [
    ("kube-proxy", |node, cluster| node.kube_proxy(cluster)),
    ("sluice", |node, cluster| node.sluice(cluster)),
    ("sluice, `--failover=false`", |node, cluster| node.sluice(cluster).arg("--failover=false")),
];

fn main() {
    // Each proxy has several nodes, because one may be lucky in where its memory lies.
    let (rounds, nodes) = if env::args().any(|it| it == "--bench") { (601, 3) } else { (5, 1) };
    let lab = Lab::new();
    let cluster = ControlPlane::start(&lab);
    let mut numbers = 3..;
    let datapaths = Vec::from_iter((0..nodes).map(|_| {
        PROXIES.map(|(_, command)| {
            let number = numbers.next().expect("an endless range");
            Datapath::start(&lab, &cluster, number, |node| command(node, &cluster))
        })
    }));

    println!("Medians of {rounds} rounds. In brackets is the difference from kube-proxy, with its");
    println!("95% confidence interval.\n");
    println!("| | {} |\n|---|---|---|---|", PROXIES.map(|(name, _)| name).join(" | "));
    for (name, workload) in WORKLOADS {
        let mut values = PROXIES.map(|_| Vec::new());
        for round in 0..rounds {
            for proxy in (0..PROXIES.len()).map(|offset| (round + offset) % PROXIES.len()) {
                let datapath = &datapaths[round / PROXIES.len() % nodes][proxy];
                values[proxy].push(datapath.measure(workload, SLICE));
            }
        }
        let [baseline, others @ ..] = &values;
        let cells = others
            .each_ref()
            .map(|it| format!("{:.2} ({})", median(it.clone()), difference(it, baseline)));
        println!("| {name} | {:.2} | {} |", median(baseline.clone()), cells.join(" | "));
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_unstable_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The median of the rounds' differences. Of n values, those √n ranks to either side of the median
/// bound its 95% confidence interval, whatever their distribution.
fn difference(values: &[f64], baseline: &[f64]) -> String {
    let mut percents =
        Vec::from_iter(values.iter().zip(baseline).map(|(a, b)| 100.0 * (a / b - 1.0)));
    percents.sort_unstable_by(f64::total_cmp);
    let (middle, reach) = (percents.len() / 2, percents.len().isqrt());
    let [low, median, high] = [middle - reach, middle, middle + reach].map(|rank| percents[rank]);
    format!("{median:+.1}%, {low:+.1} to {high:+.1}")
}
