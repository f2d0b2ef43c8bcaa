//! What a running daemon offers: HTTP routes, metrics and JSON.
//!
//! The old release runs on one node and this build on the other, in the same situation. Whatever
//! the old one shows, the new one must show too. The old manual says whether the situation is rich
//! enough, since each metric and JSON field that it lists must appear.

use std::{collections::BTreeSet, net::SocketAddr};

use serde_json::{Value, json};
use sluice_lab::{
    DRAIN_PORT, Endpoint, Family::V4, HEALTHZ_PORT, Node, Pod, Service, Source, addresses::CLIENTS,
    wait_for,
};

use crate::{
    cluster::{Cluster, HeldHook, endpoint},
    json::fields,
    manual::Manual,
    release::{
        Daemon,
        Release::{self, New, Old},
    },
};

const METRICS_PORT: u16 = 10249;

#[test]
#[ignore = "run by tests/compat/run"]
fn every_route_metric_and_json_field_is_still_there() {
    let (cluster, manual) = (Cluster::start(), Manual::of_old_release());
    let [a, b] = &cluster.lab.nodes;
    let pods = [a, b].map(|node| node.pod(&format!("web-on-{}", node.name())));
    let web = deploy_services(&cluster, &pods);
    let flags = ["--service-metrics", "--logging-format=json"];
    let daemons = [(Old, a), (New, b)].map(|(it, node)| cluster.start_daemon(it, node, &flags));
    cluster.settle();

    let mut outputs = [Outputs::default(), Outputs::default()];
    for (index, outputs) in outputs.iter_mut().enumerate() {
        outputs.add_drain(&cluster, &daemons[index], &cluster.lab.nodes[index], 10 + index as u16);
    }
    // A drain would make the nodes forget the peer, so this comes after the drains.
    remove_a_peer(&cluster);
    write_timed_change(&cluster, &web, &pods);
    for ((outputs, daemon), node) in outputs.iter_mut().zip(&daemons).zip(&cluster.lab.nodes) {
        outputs.add_commands(&cluster, daemon, node, &web);
        outputs.add_routes(&manual, node, &web);
        outputs.add_log(&manual, daemon);
        outputs.add_metrics(node);
    }

    let [old, new] = outputs;
    let (routes, metrics, fields) = (old.routes.len(), old.metrics.len(), old.fields.len());
    println!("{routes} facts about routes, {metrics} about metrics and {fields} about JSON");
    let pairs =
        [(&old.routes, &new.routes), (&old.metrics, &new.metrics), (&old.fields, &new.fields)];
    let lost = Vec::from_iter(pairs.into_iter().flat_map(|(old, new)| old.difference(new)));
    assert!(lost.is_empty(), "this build lacks: {lost:#?}");
    old.assert_covers(&manual);
}

/// Creates Services that fill the optional parts of the outputs, and returns the one to ask about.
fn deploy_services(cluster: &Cluster, pods: &[Pod; 2]) -> Service {
    let ranges = json!({"spec": {"loadBalancerSourceRanges": ["0.0.0.0/1", "::/1"]}});
    let web = Service::new("web", 1).external_local().affinity(60).with(ranges);
    cluster.api.apply_service(&web, &pods.each_ref().map(endpoint));
    let claim = json!({"spec": {"externalIPs": [web.external_ip(V4).ip()]}});
    cluster.api.apply_service(&Service::new("without-endpoints", 2).with(claim), &[]);
    cluster.api.apply_service(&Service::new("on-fallback", 3), &[endpoint(&pods[0]).terminating()]);
    web
}

/// Makes the peer route of both nodes name a peer in the field `vanished`.
fn remove_a_peer(cluster: &Cluster) {
    let ([a, b], leaving) = (&cluster.lab.nodes, cluster.lab.extra_node(3));
    cluster.set_peers([a, b, &leaving]);
    cluster.settle();
    cluster.set_peers([a, b]);
    for node in [a, b] {
        let ask = || node.get(node.at(V4, DRAIN_PORT), "/peer/v1/drained").expect("a reply");
        let what = format!("{} to report the vanished peer", node.name());
        wait_for(&what, ask, |reply| reply.body.contains(leaving.name()));
    }
}

/// Changes slices and says when, which gives the network programming metric its first sample.
fn write_timed_change(cluster: &Cluster, web: &Service, [a, b]: &[Pod; 2]) {
    let added = Endpoint::new(CLIENTS.pair(1), "elsewhere");
    let now = jiff::Timestamp::now().to_string();
    let mut slices = web.slices(&[endpoint(a), endpoint(b), added]);
    for slice in &mut slices {
        slice["metadata"]["annotations"] =
            json!({"endpoints.kubernetes.io/last-change-trigger-time": now});
    }
    cluster.api.apply(&slices);
    cluster.settle();
}

/// What one version shows, as one line of text for each fact.
#[derive(Default)]
struct Outputs {
    routes: BTreeSet<String>,
    metrics: BTreeSet<String>,
    fields: BTreeSet<String>,
}

impl Outputs {
    fn add_document(&mut self, source: &str, text: &str) {
        let document = serde_json::from_str(text)
            .unwrap_or_else(|error| panic!("{source} gave no JSON: {error} in {text:?}"));
        self.fields.extend(fields(&document).iter().map(|it| format!("{source}: {it}")));
    }

    /// Adds the replies to hooks, and the status while one is held.
    fn add_drain(&mut self, cluster: &Cluster, daemon: &Daemon, node: &Node, number: u16) {
        let service = Service::new(&format!("draining-{number}"), number);
        let [leaving, staying] =
            ["leaving", "staying"].map(|it| node.pod(&format!("{it}-{number}")));
        cluster.api.apply_service(&service, &[endpoint(&leaving), endpoint(&staying)]);
        cluster.settle();
        for path in ["/drain?settle=0s", "/drain?timeout=10ms"] {
            let reply = leaving.pre_stop(path).expect("a reply to the hook");
            self.routes.insert(format!("{path} answers {}", reply.status));
            self.add_document(path, &reply.body);
        }
        let hook = HeldHook::send(&leaving, daemon);
        self.add_document("status", &daemon.exec(&["status", "--output=json"]).success());
        cluster
            .api
            .set_endpoints(&service, &[endpoint(&leaving).terminating(), endpoint(&staying)]);
        self.add_document("/drain", &hook.assert_drained().body);
    }

    fn add_commands(&mut self, cluster: &Cluster, daemon: &Daemon, node: &Node, web: &Service) {
        let wrong_port = SocketAddr::new(web.cluster_ip(V4).ip(), 1);
        for target in
            ["default/web".into(), web.external_ip(V4).to_string(), wrong_port.to_string()]
        {
            let output = daemon.exec(&["explain", &target, "--output=json"]).stdout;
            self.add_document(&format!("explain {target}"), &output);
        }

        let mut doctor = vec!["doctor".into(), "--output=json".into()];
        doctor.extend(
            cluster.api.flags().into_iter().chain([format!("--hostname-override={}", node.name())]),
        );
        let doctor = Vec::from_iter(doctor.iter().map(String::as_str));
        self.add_document("doctor", &daemon.release.run(node, &doctor).stdout);

        let dry_run =
            |release: Release| cluster.command(release, node).args(["--dry-run", "--output=json"]);
        self.add_document("--dry-run", &dry_run(daemon.release).run("").success());
        // These flags differ from the daemon's, so that rules and elements would change.
        let diff = dry_run(daemon.release).args(["--diff", "--masquerade-all", "--drain-port=9"]);
        self.add_document("--dry-run --diff", &diff.run("").success());
    }

    /// Tries each path of the manual on each port.
    fn add_routes(&mut self, manual: &Manual, node: &Node, web: &Service) {
        let ports = [HEALTHZ_PORT, DRAIN_PORT, web.health_port()].map(|port| node.at(V4, port));
        for address in ports.into_iter().chain([(V4.loopback(), METRICS_PORT).into()]) {
            for path in manual.paths() {
                // Without the parameter, `/drain` would wait for a pod to terminate.
                let reply = node.get(address, &format!("{path}?settle=0s"));
                let Some(reply) = reply.ok().filter(|it| it.status != 404) else { continue };
                let route = format!("{path} on port {}", address.port());
                self.routes.insert(format!("{route} answers {}", reply.status));
                self.routes.extend(reply.headers.keys().map(|it| format!("{route} sends {it}")));
                if reply.body.starts_with('{') {
                    self.add_document(&route, &reply.body);
                }
            }
        }
    }

    /// Adds the keys that the manual shows and every line has. The others vary with the message.
    fn add_log(&mut self, manual: &Manual, daemon: &Daemon) {
        let parse = |line| serde_json::from_str::<Value>(line).expect("a log line in JSON");
        let log = daemon.process.log();
        let lines =
            Vec::from_iter(log.split_inclusive('\n').filter(|it| it.ends_with('\n')).map(parse));
        let mut common = lines[0].as_object().expect("a JSON object").clone();
        common
            .retain(|key, _| manual.mentions(key) && lines.iter().all(|it| it.get(key).is_some()));
        self.add_document("the log", &Value::Object(common).to_string());
    }

    /// Adds each metric's type, label names and buckets.
    fn add_metrics(&mut self, node: &Node) {
        let scrape = node.get((V4.loopback(), METRICS_PORT).into(), "/metrics");
        for line in scrape.expect("the metrics").body.lines() {
            if let Some((name, kind)) =
                line.strip_prefix("# TYPE ").and_then(|it| it.split_once(' '))
            {
                self.metrics.insert(format!("{name} is a {kind}"));
            } else if let Some((name, labels)) =
                line.split_once('{').filter(|_| !line.starts_with('#'))
            {
                for (label, value) in labels.split("\",").filter_map(|it| it.split_once("=\"")) {
                    self.metrics.insert(format!("{name} has the label {label}"));
                    if let ("le", Some((bound, _))) = (label, value.split_once('"')) {
                        self.metrics.insert(format!("{name} has the bound {bound}"));
                    }
                }
            }
        }
    }

    /// Asserts that the comparison has left out nothing that the manual lists.
    fn assert_covers(&self, manual: &Manual) {
        let (metrics, keys) = (manual.metrics(), manual.json_keys());
        assert!(!metrics.is_empty() && !keys.is_empty(), "cannot read the manual's tables");
        assert!(!self.routes.is_empty(), "no path of the manual is served");
        let has_metric =
            |name: &str| self.metrics.iter().any(|it| it.contains(&format!("{name} is a ")));
        let has_key = |key: &str| self.fields.iter().any(|it| it.ends_with(&format!(".{key}")));
        let metrics = metrics.into_iter().filter(|name| !has_metric(name));
        let unseen = Vec::from_iter(metrics.chain(keys.into_iter().filter(|key| !has_key(key))));
        assert!(unseen.is_empty(), "extend this test so that the old release shows {unseen:?}");
    }
}
