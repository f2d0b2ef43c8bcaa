//! sluice against the real kube-proxy: one cluster, one node, the same probes. What they meet
//! is also what `sluice explain` must say. The node has stock kernel settings and a CNI's rules.

mod coinciding;
mod stock_node;

use std::{collections::BTreeSet, net::SocketAddr};

use serde_json::{Value, json};
use sluice_lab::{
    ControlPlane, Family, HEALTHZ_PORT, Lab, Outcome, Protocol, Proxy, ProxyCommand, Response,
    Source, wait_for,
};

use crate::inspect::foretell;
use crate::support::matrix::{self, Case, Matrix};

/// All that one proxy did.
struct Record {
    outcomes: Vec<BTreeSet<Outcome>>,
    replies: Vec<(String, Response)>,
}

#[test]
fn packets_and_health_replies_are_those_of_kube_proxy_and_of_explain() {
    let lab = Lab::new();
    let control_plane = ControlPlane::start(&lab);
    let matrix = Matrix::new(&lab);
    control_plane.apply(&matrix.objects());
    let (node, mut cases) = (matrix.node(), matrix.cases());
    // The kernel's limit turns most ICMP errors into silence, so the cases that need one come last,
    // and run without it. kube-proxy refuses TCP with such an error too.
    let is_refused = |case: &Case<'_>| case.expected.contains(&Outcome::Refused);
    let needs_icmp = |case: &Case<'_>| is_refused(case) && case.protocol != Protocol::Tcp;
    cases.sort_by_key(|case| (is_refused(case), needs_icmp(case)));

    let start = |proxy| start(proxy, &lab, &control_plane, &matrix);
    let record = |proxy, needs_icmp: &dyn Fn(&Case<'_>) -> bool| {
        let (limited, unlimited) = cases.split_at(cases.partition_point(|it| !needs_icmp(it)));
        stock_node::use_stock_sysctls(&lab);
        let mut outcomes = matrix::probe(limited);
        node.use_lab_sysctls();
        outcomes.extend(matrix::probe(unlimited));
        Record { outcomes, replies: ask_and_stop(proxy, &lab, &control_plane, &matrix) }
    };
    let theirs = record(start(node.kube_proxy(&control_plane)), &is_refused);
    let sluice = start(node.sluice(&control_plane));
    let foretold = foretell(&matrix, &cases);
    let ours = record(sluice, &needs_icmp);

    let mut faults = Vec::new();
    for ((case, theirs), ours) in cases.iter().zip(&theirs.outcomes).zip(&ours.outcomes) {
        if theirs != ours {
            faults.push(format!("{case}:\n  kube-proxy {theirs:?}\n  sluice     {ours:?}"));
        } else if *theirs != case.expected {
            faults.push(format!("{case}:\n  both   {theirs:?}\n  matrix {:?}", case.expected));
        }
    }
    for ((case, met), told) in cases.iter().zip(&ours.outcomes).zip(&foretold) {
        if met != told {
            faults.push(format!("{case}:\n  packets {met:?}\n  explain {told:?}"));
        }
    }
    for ((question, theirs), (_, ours)) in theirs.replies.iter().zip(&ours.replies) {
        if theirs != ours {
            faults.push(format!("{question}:\n  kube-proxy {theirs:?}\n  sluice     {ours:?}"));
        }
    }
    let first = faults[..faults.len().min(20)].join("\n");
    assert!(faults.is_empty(), "{} differences, of which the first are:\n{first}", faults.len());

    let statuses = BTreeSet::from_iter(theirs.replies.iter().map(|(_, reply)| reply.status));
    assert_eq!(statuses, [200, 404, 503].into());
}

fn start(
    proxy: ProxyCommand,
    lab: &Lab,
    control_plane: &ControlPlane,
    matrix: &Matrix<'_>,
) -> Proxy {
    stock_node::add_cni_rules(matrix.node());
    let proxy = proxy.arg("--iptables-min-sync-period=0").start();
    // Health ports follow the rules, so only a second sync shows that the first is over.
    for _ in 0..2 {
        lab.settle(control_plane, [matrix.node()]);
    }
    proxy
}

/// Asks a proxy's health ports, and then stops it and removes its rules.
fn ask_and_stop(
    proxy: Proxy,
    lab: &Lab,
    control_plane: &ControlPlane,
    matrix: &Matrix<'_>,
) -> Vec<(String, Response)> {
    let node = matrix.node();
    let mut replies = Vec::new();
    let on_node = node.at(Family::V4, HEALTHZ_PORT);
    let draining = json!([{"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"}]);
    for (taints, status) in [(draining, 503), (Value::Null, 200)] {
        control_plane.api.patch(&node.object(), &json!({"spec": {"taints": taints}}));
        proxy.wait_for_status("/healthz", status);
        let questions = (matrix.health_ports().map(|address| (address, "/any/path")))
            .chain(["/healthz", "/livez", "/"].map(|path| (on_node, path)));
        replies.extend(questions.map(|(address, path)| {
            (format!("{address}{path} with taints {taints}"), ask(lab, address, path))
        }));
    }

    drop(proxy);
    node.nft("flush ruleset");
    replies
}

/// The reply, byte for byte but for the times in it.
fn ask(lab: &Lab, address: SocketAddr, path: &str) -> Response {
    let what = format!("a reply from {address}");
    let mut reply = wait_for(&what, || lab.client.get(address, path), Result::is_ok).unwrap();
    assert_eq!(reply.headers.remove("content-length"), Some(reply.body.len().to_string()));
    reply.headers.entry("date".into()).and_modify(String::clear);
    let timeless = |text| if str::parse::<jiff::Timestamp>(text).is_ok() { "TIME" } else { text };
    reply.body = Vec::from_iter(reply.body.split('"').map(timeless)).join("\"");
    reply
}
