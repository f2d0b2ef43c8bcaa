//! Port 10249, with the real kube-proxy as the judge of what it reports.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{SocketAddr, TcpListener},
};

use serde_json::json;
use sluice_lab::{
    ControlPlane, Family, Host, Lab, Manifests, Response, Service, Source, wait_for, wait_for_eq,
};

const PORT: u16 = 10249;

fn get(node: &Host, path: &str) -> Option<Response> {
    node.get(SocketAddr::new(Family::V4.loopback(), PORT), path).ok()
}

/// One answer to `/metrics`.
#[derive(Debug, Default)]
pub(crate) struct Scrape {
    types: BTreeSet<String>,
    /// By name and labels, as written.
    samples: BTreeMap<String, f64>,
}

impl Scrape {
    pub(crate) fn of(node: &Host) -> Self {
        let mut scrape = Self::default();
        for line in get(node, "/metrics").map(|reply| reply.body).unwrap_or_default().lines() {
            if let Some(name_and_type) = line.strip_prefix("# TYPE ") {
                scrape.types.insert(name_and_type.into());
            } else if !line.starts_with('#') {
                let (series, value) = line.rsplit_once(' ').expect("a sample");
                scrape.samples.insert(series.into(), value.parse().expect("a number"));
            }
        }
        scrape
    }

    pub(crate) fn value(&self, series: &str) -> Option<f64> {
        self.samples.get(series).copied()
    }

    /// The types and series, buckets included, whose names have `prefix`.
    fn shape(&self, prefix: &str) -> BTreeSet<&String> {
        self.types.iter().chain(self.samples.keys()).filter(|it| it.starts_with(prefix)).collect()
    }
}

#[track_caller]
pub(crate) fn wait_for_value(node: &Host, series: &str, value: u32) {
    wait_for_eq(series, || Scrape::of(node).value(series), Some(value.into()));
}

fn stranded(family: &str, policy: &str) -> String {
    let labels = format!(r#"ip_family="{family}",traffic_policy="{policy}""#);
    format!("kubeproxy_sync_proxy_rules_no_local_endpoints_total{{{labels}}}")
}

#[test]
fn names_types_labels_and_buckets_are_those_of_kube_proxy() {
    let lab = Lab::new();
    let (control_plane, [a, b]) = (ControlPlane::start(&lab), &lab.nodes);
    let proxies = [a.sluice(&control_plane).start(), b.kube_proxy(&control_plane).start()];
    let web = Service::new("web", 1).internal_local().external_local();
    let far = sluice_lab::Endpoint::new(lab.client.ips(), "elsewhere");
    control_plane.apply_service(&web, &[]);
    lab.settle(&control_plane, &lab.nodes);
    for mut slice in web.slices(&[far]) {
        let now = jiff::Timestamp::now().to_string();
        slice["metadata"]["annotations"] =
            json!({"endpoints.kubernetes.io/last-change-trigger-time": now});
        control_plane.api.apply(&slice);
    }

    for (node, proxy) in lab.nodes.iter().zip(&proxies) {
        proxy.wait_for_status("/livez", 200);
        for family in ["IPv4", "IPv6"] {
            let timed = "kubeproxy_network_programming_duration_seconds_count";
            wait_for_value(node, &format!(r#"{timed}{{ip_family="{family}"}}"#), 1);
            wait_for_value(node, &stranded(family, "internal"), 3);
            wait_for_value(node, &stranded(family, "external"), 3);
        }
    }

    let differences = || {
        let (ours, theirs) = (Scrape::of(a), Scrape::of(b));
        let (ours, theirs) = (ours.shape("kubeproxy_"), theirs.shape("kubeproxy_"));
        // These appear with their first occurrence, which is a matter of chance or of failure.
        let is_due = |series: &str| {
            !["_failures_total", "deleted_entries_total", r#"{code="503"}"#]
                .iter()
                .any(|rare| series.contains(rare))
        };
        let missing = theirs.difference(&ours).filter(|it| !it.contains("503"));
        let extra = ours.difference(&theirs).filter(|it| is_due(it));
        let missing = missing.map(|it| format!("missing: {it}"));
        Vec::from_iter(missing.chain(extra.map(|it| format!("extra: {it}"))))
    };
    wait_for("the same series", differences, Vec::is_empty);

    let (ours, theirs) = (Scrape::of(a), Scrape::of(b));
    let host = control_plane.address();
    for series in [
        "process_cpu_seconds_total",
        "process_resident_memory_bytes",
        "process_virtual_memory_bytes",
        "process_start_time_seconds",
        "process_open_fds",
        "process_max_fds",
        &format!(r#"rest_client_requests_total{{code="200",host="{host}",method="GET"}}"#),
        &format!(r#"rest_client_request_duration_seconds_count{{host="{host}",verb="GET"}}"#),
    ] {
        let values = [&ours, &theirs].map(|scrape| scrape.value(series));
        assert!(values.iter().all(|&value| value > Some(0.0)), "{series}: {values:?}");
    }
    for path in ["/proxyMode", "/healthz"] {
        let [ours, theirs] = [a, b].map(|node| get(node, path).unwrap());
        assert_eq!((ours.status, &ours.body), (theirs.status, &theirs.body));
        assert_eq!(ours.header("Content-Type"), theirs.header("Content-Type"));
    }
    let config = get(a, "/configz").unwrap().json();
    assert_eq!(config["kubeproxy.config.k8s.io"]["metricsBindAddress"], "127.0.0.1:10249");
}

#[test]
fn gauges_fall_when_their_cause_is_gone() {
    let (lab, manifests) = (Lab::new(), Manifests::new());
    let [a, b] = &lab.nodes;
    let (near, far) = (a.pod("near"), b.pod("far"));
    let web = Service::new("web", 1).external_local();
    let address = web.cluster_ip(Family::V4).ip();
    let rival = Service::new("rival", 2).with(json!({"spec": {"externalIPs": [address, "typo"]}}));
    let with = |reason| format!(r#"sluice_objects_with_problems{{reason="{reason}"}}"#);
    manifests.apply_service(&web, &[far.ready()]);
    manifests.apply_service(&rival, &[]);
    let _proxy = a.sluice(&manifests).start();

    wait_for_value(a, &stranded("IPv4", "external"), 3);
    wait_for_value(a, &stranded("IPv4", "internal"), 0);
    wait_for_value(a, &with("AddressConflict"), 1);
    wait_for_value(a, &with("InvalidField"), 1);

    manifests.set_endpoints(&web, &[far.ready(), near.ready()]);
    manifests.delete_service(&rival);
    wait_for_value(a, &stranded("IPv4", "external"), 0);
    wait_for_value(a, &with("AddressConflict"), 0);
    wait_for_value(a, &with("InvalidField"), 0);
    wait_for_value(a, "kubeproxy_sync_proxy_rules_service_changes_total", 3);
}

#[test]
fn a_port_that_is_taken_is_retried_unless_that_is_to_be_fatal() {
    let (lab, manifests) = (Lab::new(), Manifests::new());
    let node = &lab.nodes[0];
    for (port, flag) in [(PORT, "--metrics-bind-address"), (10256, "--healthz-bind-address")] {
        let address = SocketAddr::new(Family::V4.loopback(), port);
        let squatter = node.netns().run(|| TcpListener::bind(address)).unwrap();

        let strict = node.sluice(&manifests).arg("--bind-address-hard-fail").spawn();
        assert_eq!(strict.wait().code(), Some(1));
        assert!(strict.log().contains(&format!("{flag}: cannot listen")), "{}", strict.log());

        let patient = node.sluice(&manifests).spawn();
        patient.wait_for_log(&format!("{flag}: cannot listen"));
        drop(squatter);
        let status = || node.get(address, "/healthz").ok().map(|reply| reply.status);
        wait_for_eq(flag, status, Some(200));
    }
}
