//! sluice beside the real kube-proxy in many shapes of cluster, timed by packets:
//! `cargo bench --bench shapes -- --help`.
//!
//! Progress goes to standard error, and the tables to standard output. Objects come from a stub,
//! because loading them into a real API server would take most of the time.

mod check;
mod cluster;
mod report;
mod shape;
mod trial;
mod workload;

use std::{panic, process::ExitCode, time::Duration};

use clap::{Parser, builder::PossibleValuesParser, value_parser};
use sluice_lab::measure::progress::progress;

use crate::{
    cluster::Cluster,
    report::{Comparison, Figures},
    shape::{SHAPES, Shape},
    trial::ProxyKind,
};

/// What `cargo test` runs. `mix` has the Services of most other shapes.
const TESTED: [&str; 5] = ["ports", "ejection", "namespace", "mix", "large"];

/// Measures start, add, change, delete, restart and repair, in each shape at two sizes.
#[derive(Parser)]
struct Options {
    /// The shapes to measure [default: all]
    #[arg(long, value_delimiter = ',')]
    #[arg(value_parser = PossibleValuesParser::new(SHAPES.iter().map(|it| it.name)))]
    shapes: Vec<String>,
    /// The sizes, in each shape's own unit [default: the shape's size, and a tenth of it]
    #[arg(long, value_delimiter = ',', value_parser = value_parser!(u32).range(2..=50_000))]
    sizes: Vec<u32>,
    /// Shrinks the default sizes to this percentage
    #[arg(long, default_value_t = 100, conflicts_with = "sizes")]
    #[arg(value_parser = value_parser!(u32).range(1..=100))]
    percent: u32,
    /// The proxies to measure
    #[arg(long, value_delimiter = ',', default_value = "sluice,kube-proxy")]
    proxies: Vec<ProxyKind>,
    /// The seconds that sluice may take for one step
    #[arg(long, default_value_t = 30)]
    limit: u64,
    /// The seconds that kube-proxy may take for one step
    #[arg(long, default_value_t = 10)]
    peer_limit: u64,
    /// The most adds, changes and deletes of which the median is taken
    #[arg(long, default_value_t = 9, value_parser = value_parser!(u32).range(1..))]
    rounds: u32,
    /// `cargo bench` passes this, and `cargo test` does not.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> ExitCode {
    let mut options = Options::parse();
    if !options.bench {
        (options.sizes, options.rounds, options.peer_limit) = (vec![8], 1, options.limit);
        options.shapes.extend(TESTED.map(String::from));
    }
    options.sizes.sort_unstable();

    report::print_head(&options.proxies);
    let (mut all, mut failed) = (Vec::new(), Vec::new());
    let is_chosen = |name| options.shapes.is_empty() || options.shapes.iter().any(|it| it == name);
    for shape in SHAPES.iter().filter(|it| is_chosen(it.name)) {
        // A fault in one shape does not cost the figures of the others.
        match panic::catch_unwind(|| measure(shape, &options)) {
            Ok(figures) => {
                figures.print(&options.proxies);
                all.push(figures);
            }
            Err(_) => failed.push(shape.name),
        }
    }
    report::print_verdict(&all);
    progress("done");
    if failed.is_empty() {
        return ExitCode::SUCCESS;
    }
    println!("\nThese shapes failed, as standard error explains: {}", failed.join(", "));
    ExitCode::FAILURE
}

fn measure(shape: &'static Shape, options: &Options) -> Figures {
    let mut sizes = options.sizes.clone();
    if sizes.is_empty() {
        let small = (shape.size * options.percent / 1000).max(2);
        sizes = vec![small, small * 10];
    }
    let mut proxies = options.proxies.clone();
    if !options.bench && shape.name != "mix" {
        // One shape is enough to show that kube-proxy is still measured.
        proxies.retain(|&it| it == ProxyKind::Sluice);
    }
    let compare = |size| {
        let mut comparison = Comparison { size, ..Comparison::default() };
        let mut cluster = None;
        proxies.retain(|&kind| {
            progress(&format!("{}, {size} {}: {}", shape.name, shape.unit, kind.name()));
            let cluster = cluster.get_or_insert_with(|| Cluster::new(shape, size));
            let seconds = match kind {
                ProxyKind::Sluice => options.limit,
                ProxyKind::KubeProxy => options.peer_limit,
            };
            let row = trial::run(cluster, kind, Duration::from_secs(seconds), options.rounds);
            let goes_on = row.is_complete();
            assert!(goes_on || options.bench, "{} has exceeded its time limit", kind.name());
            comparison.rows[kind as usize] = row;
            goes_on
        });
        comparison
    };
    Figures { shape, sizes: sizes.into_iter().map(compare).collect() }
}
