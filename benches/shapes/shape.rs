//! The shapes of cluster.

use serde_json::json;
use sluice_lab::Protocol;

use crate::{
    report::{Column, Goal},
    workload::Workload,
};

pub(crate) struct Shape {
    pub(crate) name: &'static str,
    /// What the size counts.
    pub(crate) unit: &'static str,
    /// The larger of its two sizes.
    pub(crate) size: u32,
    /// How many Services there are at a size.
    pub(crate) services: fn(u32) -> u32,
    /// How many more are added, and then deleted, at once.
    pub(crate) batch: fn(u32) -> u32,
    /// Turns a plain Service into one of this shape, at a size.
    pub(crate) workload: fn(Workload, u32) -> Workload,
    pub(crate) change: Change,
    /// How many unrelated conntrack entries the node has for each Service.
    pub(crate) flows: u32,
    pub(crate) sluice_flags: &'static [&'static str],
    pub(crate) goals: &'static [Goal],
}

/// What the column "Change" times.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Change {
    /// One endpoint of a Service is replaced.
    Endpoint,
    /// A Service grows to four times its endpoints, or shrinks back.
    Class,
    /// The endpoints of [`Workload::with_failing_endpoint`] begin to refuse connections.
    Ejection,
}

const PLAIN: Shape = Shape {
    name: "plain",
    unit: "Services",
    size: 10_000,
    services: |size| size,
    batch: |_| 1,
    workload: |it, _| it,
    change: Change::Endpoint,
    flows: 0,
    sluice_flags: &[],
    goals: &[],
};

const ONE_SERVICE: Shape = Shape { services: |_| 1, ..PLAIN };

pub(crate) const SHAPES: &[Shape] = &[
    Shape {
        name: "affinity",
        workload: |it, _| affinity(it),
        goals: &[Goal::Growth(Column::Start)],
        ..PLAIN
    },
    Shape { name: "source-ranges", workload: |it, _| it.source_ranges(10), ..PLAIN },
    Shape {
        name: "source-ranges-tenth",
        size: 1000,
        services: |size| size - size.div_ceil(10),
        batch: |size| size.div_ceil(10),
        workload: |it, _| it.source_ranges(10),
        goals: &[Goal::Within(Column::Delete, 0.3)],
        ..PLAIN
    },
    // Each health check port takes two descriptors, and some machines allow only 20,000.
    Shape { name: "local", size: 5000, workload: |it, _| it.external_local(), ..PLAIN },
    Shape { name: "node-ports", workload: |it, _| it.node_port(), ..PLAIN },
    Shape { name: "dual-stack", workload: |it, _| it.dual_stack(), ..PLAIN },
    Shape { name: "udp", workload: |it, _| it.protocol(Protocol::Udp), flows: 25, ..PLAIN },
    Shape {
        name: "endpoints",
        unit: "endpoints",
        size: 5000,
        workload: Workload::endpoints,
        ..ONE_SERVICE
    },
    Shape { name: "ports", unit: "ports", size: 1000, workload: Workload::ports, ..ONE_SERVICE },
    Shape { name: "external-ips", workload: |it, _| it.external_ips(4).endpoints(4), ..PLAIN },
    Shape {
        name: "external-ips-of-one",
        unit: "addresses",
        size: 1000,
        workload: Workload::external_ips,
        ..ONE_SERVICE
    },
    Shape { name: "hints", workload: |it, _| hints(it), ..PLAIN },
    Shape { name: "service-metrics", sluice_flags: &["--service-metrics"], ..PLAIN },
    Shape {
        name: "ejection",
        unit: "pods",
        size: 100,
        workload: |it, _| it.with_failing_endpoint(),
        change: Change::Ejection,
        ..PLAIN
    },
    Shape { name: "namespace", size: 1000, batch: |size| size, workload: namespace, ..PLAIN },
    Shape { name: "split", workload: |it, _| split(it), ..PLAIN },
    Shape { name: "weights", workload: |it, _| it.second_slice_of_weight(3), ..PLAIN },
    Shape {
        name: "slow-start",
        workload: |it, _| annotated(it, "sluice/slow-start", "30s"),
        ..PLAIN
    },
    Shape { name: "source-hash", size: 1000, workload: |it, _| hashed(it), ..PLAIN },
    Shape {
        name: "source-hash-endpoints",
        unit: "endpoints",
        size: 5000,
        workload: |it, size| hashed(it.endpoints(size)),
        ..ONE_SERVICE
    },
    Shape {
        name: "port-ranges",
        workload: |it, _| annotated(it, "sluice/port-ranges", "10000-60000/UDP"),
        ..PLAIN
    },
    Shape { name: "mix", workload: |it, _| mix(it), flows: 5, ..PLAIN },
    Shape {
        name: "large",
        size: 50_000,
        change: Change::Class,
        goals: &[
            Goal::Within(Column::Add, 0.005),
            Goal::Within(Column::Change, 0.005),
            Goal::RestartOverStart(2.0),
        ],
        ..PLAIN
    },
];

/// The zone of the node.
pub(crate) const ZONE: &str = "region-1a";

fn affinity(workload: Workload) -> Workload {
    workload.patch_service(json!({"spec": {
        "sessionAffinity": "ClientIP",
        "sessionAffinityConfig": {"clientIP": {"timeoutSeconds": 10_800}},
    }}))
}

fn hints(workload: Workload) -> Workload {
    let service = json!({"spec": {"trafficDistribution": "PreferClose"}});
    workload.patch_service(service).patch_endpoints(|position| {
        let zone = [ZONE, "region-1b", "region-1c"][position as usize % 3];
        json!({"zone": zone, "hints": {"forZones": [{"name": zone}]}})
    })
}

fn annotated(workload: Workload, key: &str, value: &str) -> Workload {
    workload.patch_service(json!({"metadata": {"annotations": {key: value}}}))
}

fn hashed(workload: Workload) -> Workload {
    annotated(workload, "sluice/balance", "source-hash")
}

/// The real pod, which each change replaces, is the canary.
fn split(workload: Workload) -> Workload {
    annotated(workload, "sluice/split", "canary-=5").patch_endpoints(|position| {
        let name = if position == 0 { "canary-0".into() } else { format!("stable-{position}") };
        json!({"targetRef": {"name": name}})
    })
}

/// The batch has a namespace of its own.
fn namespace(workload: Workload, size: u32) -> Workload {
    if workload.index < size {
        return workload;
    }
    let patch = json!({"metadata": {"namespace": "staging"}});
    workload.patch_service(patch.clone()).patch_slices(patch)
}

/// Most Services are small and plain, and a few are large.
fn mix(workload: Workload) -> Workload {
    let endpoints = match workload.index % 100 {
        50 => 250,
        other => [2, 3, 1, 10, 2, 5, 20][other as usize % 7],
    };
    let workload = workload.endpoints(endpoints);
    match workload.index % 20 {
        1 => affinity(workload),
        2 => workload.source_ranges(3),
        3 => workload.external_local(),
        4 => workload.node_port(),
        5 | 6 => workload.dual_stack(),
        7 => workload.protocol(Protocol::Udp),
        8 => workload.external_ips(1),
        9 | 10 => hints(workload),
        11..=14 => workload.ports(3),
        _ => workload,
    }
}
