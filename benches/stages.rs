//! The stages between the API server's bytes and the kernel's, each alone: `cargo bench --bench
//! stages`.

use std::{convert::Infallible, hint::black_box};

use criterion::{BatchSize, Criterion, Throughput};
use serde_json::{Value, json};
use sluice_lab::{Population, StubApi};
use sluice_model::{
    Cluster, Content, Encoding, Family, Kind, ListDecoder, Name, Planner, Revision, Routing,
    Snapshot, Update, decode_object,
};
use sluice_netfilter::nft::{Batch, Operation, Table};
use sluice_rules::{KernelTable, Ruleset, Step};

const NODE: &str = "node-a";
const POPULATION: Population = Population { services: 1000, endpoints: 10 };
const ALL_ENDPOINTS: Throughput =
    Throughput::Elements((POPULATION.services * POPULATION.endpoints) as u64);
/// The sizes of the one Service that changes.
const SIZES: [u32; 2] = [10, 1000];

type Changed = Vec<(Name, Snapshot)>;

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    for stage in [decode, compile, diff, encode] {
        stage(&mut criterion);
    }
    criterion.final_summary();
}

/// Protobuf and JSON to lean objects.
fn decode(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("decode");
    let indexes = || 0..POPULATION.services;
    let services = Vec::from_iter(indexes().map(|index| POPULATION.service(index)));
    let slices = Vec::from_iter(indexes().map(|index| POPULATION.slice(index, 0)));
    for (name, kind, items) in [
        ("list of Services", Kind::Service, services),
        ("list of slices", Kind::EndpointSlice, slices),
    ] {
        let json = json!({"metadata": {"resourceVersion": "1"}, "items": items}).to_string();
        let protobuf = StubApi::protobuf_list(kind.plural(), &items);
        group.throughput(Throughput::Elements(items.len() as u64));
        for (encoding, list) in [(Encoding::Protobuf, protobuf), (Encoding::Json, json.into())] {
            group.bench_function(format!("{name}, {encoding:?}"), |bencher| {
                bencher.iter(|| {
                    let mut decoder = ListDecoder::new(kind, encoding, NODE);
                    let mut updates = Vec::new();
                    for chunk in list.chunks(16 << 10) {
                        decoder.push(chunk, &mut updates).expect("a valid list");
                    }
                    decoder.finish(&mut updates).expect("a whole list");
                    updates
                });
            });
        }
    }
}

/// Objects to plans, with the endpoints selected.
fn compile(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("compile");
    let everything = snapshots(POPULATION, 0);
    group.throughput(ALL_ENDPOINTS).bench_function("everything", |bencher| {
        bencher.iter_batched(|| everything.clone(), planned, BatchSize::LargeInput);
    });
    for size in SIZES {
        let mut planner = planned(everything.clone());
        let versions = [1, 2].map(|generation| snapshots(Population::new(1, size), generation));
        let mut versions = versions.iter().cycle().cloned();
        group.throughput(Throughput::Elements(1));
        group.bench_function(format!("one endpoint of {size}"), |bencher| {
            bencher.iter(|| replan(&mut planner, versions.next().expect("a cycle")));
        });
    }
}

/// Plans to operations.
fn diff(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("diff");
    let mut planner = planned(snapshots(POPULATION, 0));
    group.throughput(ALL_ENDPOINTS).bench_function("everything", |bencher| {
        bencher
            .iter_with_large_drop(|| Ruleset::new(&[Family::V4], planner.host(), planner.plans()));
    });
    for size in SIZES {
        let version = |generation| snapshots(Population::new(1, size), generation);
        replan(&mut planner, version(1));
        let mut ruleset = Ruleset::new(&[Family::V4], planner.host(), planner.plans());
        let there_and_back = [2, 1].map(|generation| replan(&mut planner, version(generation)));
        let mut revisions = there_and_back.iter().cycle();
        group.throughput(Throughput::Elements(1));
        group.bench_function(format!("one endpoint of {size}"), |bencher| {
            bencher.iter(|| {
                ruleset.update(planner.host(), revisions.next().expect("a cycle"), |step| {
                    black_box(step);
                    Ok::<_, Infallible>(())
                })
            });
        });
    }
}

/// Operations to netlink messages.
fn encode(criterion: &mut Criterion) {
    let planner = planned(snapshots(POPULATION, 0));
    let mut steps: Vec<Vec<(Table, Operation)>> = Vec::new();
    let keep = |step: &Step| {
        steps.push([&step.prepare[..], &step.change].concat());
        Ok::<_, Infallible>(())
    };
    let nothing = vec![KernelTable::absent(Family::V4)];
    let Ok(_) = Ruleset::take_over(nothing, planner.host(), planner.plans(), keep);

    let mut group = criterion.benchmark_group("encode");
    group.throughput(ALL_ENDPOINTS).bench_function("everything", |bencher| {
        bencher.iter(|| {
            let mut batch = Batch::new(16 << 20);
            assert!(steps.iter().all(|operations| batch.try_extend(operations)));
            batch
        });
    });
}

fn snapshots(population: Population, generation: u32) -> Changed {
    let mut cluster = Cluster::default();
    for index in 0..population.services {
        cluster.apply(decoded(Kind::Service, &population.service(index)));
        cluster.apply(decoded(Kind::EndpointSlice, &population.slice(index, generation)));
    }
    cluster.take_changes().services
}

fn decoded(kind: Kind, object: &Value) -> Update {
    let update = decode_object(kind, object.to_string().as_bytes(), NODE).update;
    assert!(matches!(update.content, Content::Present(_)), "{update:?}");
    update
}

fn planned(changed: Changed) -> Planner {
    let mut planner = Planner::new(&Routing::default());
    replan(&mut planner, changed);
    planner
}

fn replan(planner: &mut Planner, changed: Changed) -> Vec<Revision> {
    let revisions = planner.update(&Routing::default(), None, &[], changed, &mut Vec::new());
    assert!(!revisions.is_empty(), "a change that changes nothing measures nothing");
    revisions
}
