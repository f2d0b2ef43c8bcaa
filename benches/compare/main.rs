//! sluice beside the real kube-proxy, timed by packets: `cargo bench --bench compare -- --help`.
//!
//! The proxies run one after another against one API server, each on a new node. Progress goes to
//! standard error and the tables to standard output. A measurement that fails ends the run with a
//! panic.

mod chart;
mod churn;
mod cluster;
mod connections;
mod listing;
mod prober;
mod report;
mod server_load;
mod trial;

use std::{fs, path::Path, time::Duration};

use clap::{Parser, value_parser};
use sluice_lab::Population;
use sluice_lab::measure::{progress, samples, usage};

use crate::{cluster::Cluster, progress::progress, report::Comparison, trial::ProxyVariant};

const CHART: &str = "docs/benchmark.svg";

/// Measures sluice beside kube-proxy in nftables mode.
#[derive(Parser)]
struct Options {
    /// The numbers of Services [default: 1000,5000; under `cargo test`, 20]
    #[arg(long, value_delimiter = ',', value_parser = value_parser!(u32).range(20..=50_000))]
    services: Vec<u32>,
    /// The endpoints of each Service
    #[arg(long, default_value_t = 10, value_parser = value_parser!(u32).range(1..=1000))]
    endpoints: u32,
    /// The seconds of churn [default: 30; under `cargo test`, 2]
    #[arg(long, value_parser = value_parser!(u64).range(1..=3600))]
    window: Option<u64>,
    /// The proxies to measure
    #[arg(long, value_delimiter = ',', default_value = "sluice,kube-proxy,kube-proxy-eager")]
    proxies: Vec<ProxyVariant>,
    /// Draw the largest size in docs/benchmark.svg
    #[arg(long)]
    chart: bool,
    /// `cargo bench` passes this, and `cargo test` does not.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() {
    let options = Options::parse();
    let (default_sizes, default_window) =
        if options.bench { (vec![1000, 5000], 30) } else { (vec![20], 2) };
    let window = Duration::from_secs(options.window.unwrap_or(default_window));
    let mut sizes = if options.services.is_empty() { default_sizes } else { options.services };
    sizes.sort_unstable();

    progress("starting the API server");
    let mut cluster = Cluster::start(options.endpoints);
    let mut largest = None;
    for services in sizes {
        let population = Population::new(services, options.endpoints);
        progress(&format!("{population}: creating the objects"));
        cluster.grow_to(services);
        let listings = listing::measure(&cluster.control_plane);
        let trials = options.proxies.iter().map(|&proxy| trial::run(&mut cluster, proxy, window));
        let mut trials = Vec::from_iter(trials);
        progress(&format!("{population}: new connections"));
        let datapaths = Vec::from_iter(trials.iter().map(|trial| &trial.datapath));
        let measured =
            connections::measure(&datapaths, (window / 15).max(Duration::from_millis(200)));
        trials.iter_mut().zip(measured).for_each(|(trial, it)| trial.connections = it);
        let comparison = Comparison { population, window, listings, trials };
        println!("\n{comparison}");
        largest = Some(comparison);
    }
    if let Some(comparison) = largest.filter(|_| options.chart) {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(CHART);
        fs::write(path, chart::draw(&comparison)).expect("write the chart");
        progress(&format!("wrote {CHART}"));
    }
    progress("done");
}
