//! What slow start costs in CPU time, and hashing in memory: `cargo bench --bench balancing`.
//!
//! `shapes` has the times that changes take under each annotation.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use serde_json::{Value, json};
use sluice_lab::measure::figures::size;
use sluice_lab::measure::usage;
use sluice_lab::{Lab, Population, Proxy, Source, StubApi, merge};

const RAMP: Duration = Duration::from_secs(30);
const QUIET: Duration = Duration::from_millis(200);
const LIMIT: Duration = Duration::from_secs(120);

fn main() {
    println!("| Ramps of {RAMP:?} | Share of a core |\n|---|--:|");
    for (label, population, ramping) in [
        ("1,000 of the 1,010 endpoints of one Service", Population::new(1, 1010), 1000),
        ("1 of the 10 endpoints of each of 1,000 Services", Population::new(1000, 10), 1),
    ] {
        println!("| {label} | {:.2}% |", 100.0 * ramps(population, ramping));
    }
    println!("\n| Hashing, for each Service | The daemon's memory | The kernel's |\n|---|--:|--:|");
    for population in [Population::new(500, 10), Population::new(50, 200)] {
        let [daemon, kernel] = hashing(population).map(size);
        println!("| {} endpoints | {daemon} | {kernel} |", population.endpoints);
    }
}

fn annotated(population: Population, key: &str, value: &str) -> Vec<Value> {
    let service = |index| {
        let mut service = population.service(index);
        merge(&mut service, &json!({"metadata": {"annotations": {key: value}}}));
        service
    };
    (0..population.services).map(service).collect()
}

/// The first endpoints of each are not ready.
fn slices(population: Population, unready: usize) -> Vec<Value> {
    let slice = |index| {
        let mut slice = population.slice(index, 0);
        let endpoints = slice["endpoints"].as_array_mut().expect("endpoints");
        endpoints[..unready].iter_mut().for_each(|it| it["conditions"]["ready"] = false.into());
        slice
    };
    (0..population.services).map(slice).collect()
}

fn start(lab: &Lab, objects: &[Vec<Value>]) -> (StubApi, Proxy) {
    let (node, api) = (&lab.nodes[0], StubApi::start(lab));
    api.apply(&[node.object()]);
    api.apply(&objects.concat());
    let proxy = node.sluice(&api).start();
    usage::wait_until_idle(&proxy, QUIET, LIMIT);
    (api, proxy)
}

/// From just before the endpoints become ready, until just after their ramps have ended.
fn ramps(population: Population, ramping: usize) -> f64 {
    let lab = Lab::new();
    let services = annotated(population, "sluice/slow-start", &format!("{RAMP:?}"));
    let (api, proxy) = start(&lab, &[services, slices(population, ramping)]);
    let (ready, before) = (slices(population, 0), proxy.cpu_time());
    api.apply(&ready);
    sleep(RAMP + Duration::from_secs(2));
    (proxy.cpu_time() - before).as_secs_f64() / RAMP.as_secs_f64()
}

/// The bytes that each Service gains with the annotation, in the daemon and in the kernel.
fn hashing(population: Population) -> [f64; 2] {
    let lab = Lab::new();
    let balanced = |value| annotated(population, "sluice/balance", value);
    let (api, proxy) = start(&lab, &[balanced("random"), slices(population, 0)]);
    let memory = || {
        // The kernel frees what a commit has replaced a moment later.
        sleep(Duration::from_secs(3));
        usage::wait_until_idle(&proxy, QUIET, LIMIT);
        [proxy.memory().resident as f64, kernel_memory()]
    };
    let before = memory();
    api.apply(&balanced("source-hash"));
    let after = memory();
    [0, 1].map(|it| (after[it] - before[it]) / f64::from(population.services))
}

/// The whole machine's, so nothing else should be running.
fn kernel_memory() -> f64 {
    let info = fs::read_to_string("/proc/meminfo").expect("read /proc/meminfo");
    let lines =
        info.lines().filter(|it| it.starts_with("SUnreclaim:") || it.starts_with("VmallocUsed:"));
    lines.filter_map(|it| it.split_whitespace().nth(1)?.parse::<f64>().ok()).sum::<f64>() * 1024.0
}
