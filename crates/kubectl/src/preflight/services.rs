//! Reads the Services and EndpointSlices as sluice would, and finds those that it would route otherwise.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::Service as ApiService;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::Resource;
use serde::Deserialize;
use serde_json::value::RawValue;
use sluice_config::{Mode, Settings};
use sluice_model::{
    Cluster, Content, Kind, Name, Object, Planner, Problem, Protocol, Reason, Routing, Service,
    Snapshot, decode_object,
};

use super::command_line::NODE_NAME;
use super::report::{Check, Finding, Severity};
use crate::api::{Api, Error};
use crate::words::{Predicate, count};

const CHECK: Check = Check::Services;
const HEADLESS: &str = "service.kubernetes.io/headless";
const PROXY_NAME: &str = "service.kubernetes.io/service-proxy-name";

/// How sluice would treat a Service otherwise. Services with the same difference share a finding.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Difference {
    Annotation(&'static str),
    HeadlessLabel,
    SliceOfAnotherProxy,
    LoopbackNodePort,
    Affinity,
}

#[derive(Default)]
struct Objects {
    cluster: Cluster,
    /// The Services that kube-proxy does not see, or sees only some slices of.
    hidden: BTreeSet<(Difference, Name)>,
}

pub(super) async fn check(api: &Api, settings: Option<&Settings>) -> Vec<Finding> {
    let (mut objects, mut findings) = (Objects::default(), Vec::new());
    let listed = objects.read::<ApiService>(api, Kind::Service).await;
    findings.extend(listed.as_ref().err().map(|it| CHECK.unreadable("the Services", it)));
    let slices = objects.read::<EndpointSlice>(api, Kind::EndpointSlice).await;
    findings.extend(slices.err().map(|it| CHECK.unreadable("the EndpointSlices", &it)));

    let Objects { mut cluster, hidden } = objects;
    let mut problems = Vec::from_iter(cluster.problems().cloned());
    let services = cluster.take_changes().services;
    let mut differences = BTreeMap::<Difference, BTreeSet<Name>>::new();
    let mut routed = BTreeSet::new();
    for (name, Snapshot { service, slices }) in &services {
        let Some(service) = service.as_ref().filter(|it| !it.delegated) else { continue };
        routed.insert(name.clone());
        let is_weighted = slices.iter().any(|it| it.weight != 1);
        for it in differences_of(service, is_weighted, settings) {
            differences.entry(it).or_default().insert(name.clone());
        }
    }
    for (it, name) in hidden.into_iter().filter(|(_, name)| routed.contains(name)) {
        differences.entry(it).or_default().insert(name);
    }
    let routing = settings.map_or_else(Routing::default, |it| it.routing.clone());
    Planner::new(&routing).update(&routing, None, &[], services, &mut problems);

    if listed.is_ok() {
        findings.push(CHECK.ok(format!("sluice would route {}", count(routed.len(), "Service"))));
    }
    let mut problems = Vec::from_iter(problems.iter().map(problem));
    problems.sort_by_key(|it| it.status != Severity::Failure);
    findings.extend(problems);
    findings.extend(differences.iter().map(|(it, services)| it.finding(services)));
    findings
}

impl Objects {
    async fn read<K: Resource<DynamicType = ()>>(
        &mut self,
        api: &Api,
        kind: Kind,
    ) -> Result<(), Error> {
        let add = |json: Box<RawValue>| {
            let update = decode_object(kind, json.get().as_bytes(), NODE_NAME).update;
            match &update.content {
                Content::Present(Object::Service(_)) if has_label(&json, HEADLESS) => {
                    self.hidden.insert((Difference::HeadlessLabel, update.key.name.clone()));
                }
                Content::Present(Object::Slice(slice)) if has_label(&json, PROXY_NAME) => {
                    self.hidden.insert((Difference::SliceOfAnotherProxy, slice.service.clone()));
                }
                _ => {}
            }
            self.cluster.apply(update);
        };
        api.for_each::<K, _>(None, None, add).await
    }
}

fn has_label(object: &RawValue, key: &str) -> bool {
    #[derive(Deserialize)]
    struct Labelled {
        metadata: Metadata,
    }
    #[derive(Deserialize)]
    struct Metadata {
        labels: BTreeMap<String, String>,
    }
    serde_json::from_str(object.get())
        .is_ok_and(|it: Labelled| it.metadata.labels.contains_key(key))
}

fn differences_of(
    service: &Service,
    is_weighted: bool,
    settings: Option<&Settings>,
) -> Vec<Difference> {
    let annotations = [
        ("sluice/split", !service.split().is_empty()),
        ("sluice/slow-start", service.slow_start().is_some()),
        ("sluice/balance", service.balancing.as_ref().is_some_and(|it| it.balance.is_some())),
        ("sluice/port-ranges", service.ports.iter().any(|it| it.last_port.is_some())),
        ("sluice/local-overflow", service.local_overflow),
        ("sluice/weight", is_weighted),
    ];
    let on_loopback = settings.is_some_and(|it| {
        let addresses = &it.routing.nodeport_addresses;
        let has_loopback = addresses.ranges.iter().any(|range| range.addr().is_loopback());
        it.mode == Mode::Iptables && (addresses.localhost || has_loopback)
    });
    let is_not_relayed =
        service.ports.iter().any(|it| it.node_port.is_some() && it.protocol != Protocol::Tcp);
    (annotations.into_iter().filter(|it| it.1).map(|it| Difference::Annotation(it.0)))
        .chain((on_loopback && is_not_relayed).then_some(Difference::LoopbackNodePort))
        .chain(service.affinity.map(|_| Difference::Affinity))
        .collect()
}

/// The model's messages already end with a remedy.
fn problem(problem: &Problem) -> Finding {
    let (status, effect) = match problem.reason {
        Reason::InvalidObject | Reason::RulesRefused => (Severity::Failure, "sluice would refuse"),
        Reason::NoUsableSourceRange => (Severity::Failure, "sluice would drop clients of"),
        Reason::InvalidField => (Severity::Warning, "sluice would skip a value of"),
        Reason::AddressConflict => (Severity::Warning, "sluice would not route an address of"),
    };
    let objects = vec![problem.object.name.to_string()];
    Finding { status, objects, ..CHECK.note(format!("{effect} {problem}")) }
}

impl Difference {
    fn finding(&self, services: &BTreeSet<Name>) -> Finding {
        let objects = Vec::from_iter(services.iter().map(ToString::to_string));
        let has = |what: &str| Predicate::has(what).of(&objects);
        let finding = match self {
            Self::Annotation(key) => CHECK.warning(
                has(&format!("the annotation {key}, which would begin to take effect")),
                "remove the annotation, unless you want that",
            ),
            Self::HeadlessLabel => CHECK.warning(
                has(&format!("a ClusterIP that only sluice routes, despite the label {HEADLESS}")),
                format!("to keep it unrouted, add the label {PROXY_NAME}"),
            ),
            Self::SliceOfAnotherProxy => CHECK.warning(
                has(&format!(
                    "EndpointSlices that only sluice uses, despite the label {PROXY_NAME}"
                )),
                "delete those slices, or put the label on the Service",
            ),
            Self::LoopbackNodePort => CHECK.warning(
                has("a UDP or SCTP NodePort, which sluice does not serve on 127.0.0.1"),
                "let clients on a node use the node's own address",
            ),
            Self::Affinity => CHECK.note(has(
                "session affinity, whose clients may move to another endpoint once, at the swap",
            )),
        };
        Finding { objects, ..finding }
    }
}
