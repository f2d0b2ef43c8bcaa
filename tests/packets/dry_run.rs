//! `--dry-run`: the text of the rules, and that it is the daemon's ruleset.

use std::fs;
use std::net::SocketAddr;

use serde_json::{Value, json};
use sluice_lab::{
    Family, Frontend, Frontend::ClusterIp, Host, Lab, Manifests, Node, POD_PORT, Pod, Protocol,
    SERVICE_PORT, Service, Source,
};

use crate::support::{
    Cluster,
    Expect::{Direct, Masqueraded, Refused, Silent},
    Tables, assert_routes, patient,
};

/// A lab with one Service of each shape that the ruleset treats differently.
struct Scene {
    lab: Lab,
    manifests: Manifests,
    pods: [Pod; 3],
    services: [Service; 8],
}

impl Scene {
    fn new() -> Self {
        let lab = Lab::new();
        let [a, b] = &lab.nodes;
        let pods = [a.pod("one"), a.pod("two"), b.pod("far")];
        let ranged = |name, number| {
            Service::new(name, number).annotated("sluice/port-ranges", "70-8999,70-8999/UDP")
        };
        let admitted = lab.client.ips().map(ipnet::IpNet::from).map(|it| it.to_string());
        let restricted = json!({"spec": {"loadBalancerSourceRanges": admitted}});
        let services = [
            Service::new("wide", 1).exposed(),
            Service::new("local", 2).external_local(),
            Service::new("sticky", 3).exposed().affinity(600),
            Service::new("elsewhere", 4).internal_local(),
            Service::new("empty", 5).exposed(),
            (Service::new("hashed", 6).protocols(&[Protocol::Tcp]))
                .annotated("sluice/balance", "flow-hash"),
            ranged("ranged", 7).external_local().with(restricted),
            ranged("sticky-ranged", 8).affinity(600),
        ];
        let manifests = Manifests::new();
        manifests.apply(&[a.object()]);
        let all = pods.each_ref().map(Pod::ready);
        let endpoints = [&all[..], &all, &all[..1], &all[2..], &[], &all, &all, &all];
        for (service, endpoints) in services.iter().zip(endpoints) {
            manifests.apply_service(service, endpoints);
        }
        Self { lab, manifests, pods, services }
    }

    fn node(&self) -> &Node {
        &self.lab.nodes[0]
    }

    #[track_caller]
    fn dry_run(&self, flags: &[&str]) -> String {
        let sluice = self.node().sluice(&self.manifests).arg("--dry-run");
        sluice.args(flags.iter().copied()).unprivileged().run("").success()
    }

    #[track_caller]
    fn assert_routes(&self) {
        let (node, outside) = (self.node(), &self.lab.client);
        let [one, two, far] = &self.pods;
        let [wide, local, sticky, elsewhere, empty, hashed, ranged, sticky_ranged] = &self.services;
        assert_routes(
            node,
            wide,
            &[
                (outside, &Frontend::ALL, Masqueraded(&[one, two, far])),
                (one, &[ClusterIp], Direct(&[one, two, far])),
            ],
        );
        assert_routes(
            node,
            local,
            &[
                (outside, &Frontend::EXTERNAL, Direct(&[one, two])),
                (node, &Frontend::ALL, Masqueraded(&[one, two, far])),
            ],
        );
        assert_routes(node, sticky, &[(outside, &Frontend::ALL, Masqueraded(&[one]))]);
        assert_routes(node, elsewhere, &[(two, &[ClusterIp], Silent)]);
        assert_routes(node, empty, &[(outside, &Frontend::ALL, Refused)]);
        for family in Family::ALL {
            let met = |from: &Host, to: SocketAddr, port| {
                let tally = from.tally(patient(Protocol::Tcp, (to.ip(), port).into()), 60);
                assert_eq!(tally.failures(), 0, "{to}: {tally:?}");
                tally.pods().len()
            };
            assert_eq!(met(node, hashed.cluster_ip(family), SERVICE_PORT), 3);
            assert_eq!(met(outside, ranged.load_balancer(family), POD_PORT), 2);
            assert_eq!(met(node, sticky_ranged.cluster_ip(family), POD_PORT), 1);
        }
    }
}

#[track_caller]
fn assert_same_lines(left: &str, right: &str) {
    let mut pairs = left.lines().zip(right.lines());
    if let Some((left, right)) = pairs.find(|(left, right)| left != right) {
        panic!("the first difference is:\n{left}\n{right}");
    }
    assert_eq!(left, right);
}

#[test]
fn it_needs_no_privilege_changes_nothing_and_is_stable() {
    let scene = Scene::new();
    let node = scene.node();
    let text = scene.dry_run(&[]);
    for name in scene.services.iter().map(Service::name) {
        assert!(text.contains(&format!("default/{name}")), "{name} is not named in:\n{text}");
    }

    let privileged = node.sluice(&scene.manifests).arg("--dry-run").run("").success();
    assert_same_lines(&privileged, &text);
    assert_eq!(node.nft("list ruleset"), "");

    // The same objects in another order, from standard input.
    let mut list: Value =
        serde_json::from_slice(&fs::read(scene.manifests.path()).unwrap()).unwrap();
    let objects = list["items"].as_array_mut().unwrap();
    objects.reverse();
    for endpoints in objects.iter_mut().filter_map(|it| it.get_mut("endpoints")?.as_array_mut()) {
        endpoints.reverse();
    }
    let piped = node.sluice_without_source().args(["--dry-run", "-f", "-"]).run(&list.to_string());
    assert_same_lines(&piped.success(), &text);
}

#[test]
fn its_text_loads_and_routes() {
    let scene = Scene::new();
    let text = scene.dry_run(&[]);
    scene.node().nft(&text);
    let once = Tables::of(scene.node());
    scene.node().nft(&text);
    Tables::of(scene.node()).assert_same(&once);
    scene.assert_routes();
}

#[test]
fn the_daemon_writes_the_same_tables_and_their_listing_reloads() {
    let scene = Scene::new();
    let node = scene.node();
    for flags in [&[][..], &["--service-metrics"]] {
        node.nft(&scene.dry_run(flags));
        let from_text = Tables::of(node);
        node.nft("flush ruleset");

        drop(node.sluice(&scene.manifests).args(flags.iter().copied()).start());
        let mut tables = Vec::from_iter(node.nft("list tables").lines().map(str::to_owned));
        tables.sort();
        assert_eq!(tables, ["table ip sluice", "table ip6 sluice"]);
        Tables::of(node).assert_same(&from_text);

        let saved = node.nft("list ruleset");
        node.nft("flush ruleset");
        node.nft(&saved);
        Tables::of(node).assert_same(&from_text);
        scene.assert_routes();

        // The listing now has the pins of clients too.
        let saved = node.nft("list ruleset");
        node.nft("flush ruleset");
        node.nft(&saved);
        let diff = node.sluice(&scene.manifests).args(flags.iter().copied());
        let diff = diff.args(["--dry-run", "--diff"]).run("").success();
        // `nft` encodes some rules in its own way.
        assert_eq!(diff.lines().find(|it| it.starts_with(['+', '-'])), None);
    }
}

#[test]
fn its_json_has_the_same_tables_chains_and_maps_as_its_text() {
    let scene = Scene::new();
    let names = |document: &str| {
        let document: Value = serde_json::from_str(document).unwrap();
        let commands = document["nftables"].as_array().expect("libnftables JSON").iter();
        let objects = commands.map(|command| command.get("add").unwrap_or(command));
        let mut names = Vec::new();
        for object in objects {
            for kind in ["table", "chain", "set", "map"] {
                if let Some(it) = object.get(kind) {
                    names.push(format!("{kind} {} {}", it["family"], it["name"]));
                }
            }
        }
        names.sort();
        names.dedup();
        names
    };

    scene.node().nft(&scene.dry_run(&[]));
    let mut nft = sluice_lab::tool("nft");
    nft.args(["--json", "list", "ruleset"]);
    let json = scene.dry_run(&["--output", "json"]);
    assert_eq!(names(&json), names(&scene.node().run(nft, "").success()));
    for family in Family::ALL {
        assert!(json.contains(&format!("\"{}\"", scene.pods[2].ip(family))), "{json}");
    }
}

#[test]
fn it_reads_the_cluster_too() {
    let cluster = Cluster::shared();
    let node = &cluster.lab.nodes[0];
    // The rules are tried in a second lab, which has the same addresses and no daemon.
    let twin = Lab::new();
    let pod = twin.nodes[0].pod("web");
    let web = cluster.service("printed");
    cluster.apply(&web, &[pod.ready()]);

    let sluice = node.sluice(&cluster.control_plane).arg("--dry-run").unprivileged();
    let text = sluice.run("").success();
    assert!(text.contains(&format!("default/{}", web.name())), "{text}");

    twin.nodes[0].nft(&text);
    assert_routes(&twin.nodes[0], &web, &[(&twin.nodes[0], &[ClusterIp], Masqueraded(&[&pod]))]);
}

#[test]
fn the_diff_is_what_a_start_would_write() {
    let scene = Scene::new();
    let (node, manifests) = (scene.node(), &scene.manifests);
    let diff = || node.sluice(manifests).args(["--dry-run", "--diff"]).run("").success();
    let changes = || {
        let json = node.sluice(manifests).args(["--dry-run", "--diff", "--output=json"]).run("");
        let document: Value = serde_json::from_str(&json.success()).unwrap();
        let changes = document["changes"].as_array().unwrap().clone();
        // It tells the same as the text, line for line.
        let text = diff();
        let mut lines = text.lines();
        for it in &changes {
            let field = |name: &str| it[name].as_str().unwrap_or_default();
            let sign = match field("action") {
                "add" => '+',
                "remove" => '-',
                action => (action == "replace").then_some('~').expect(action),
            };
            let words = ["kind", "family", "table", "name"].map(field).join(" ");
            let line = lines.next().expect("a line for each change");
            assert!(line.starts_with(format!("{sign} {words}").trim_end()), "{line}: {it}");
            assert_eq!(it["element"].is_null(), it["kind"] != "element", "{it}");
            for _ in it["rules"].as_array().into_iter().flatten() {
                assert!(lines.next().is_some_and(|line| line.starts_with("    ")), "{it}");
            }
        }
        assert_eq!(lines.next(), None);
        changes
    };
    assert!(diff().starts_with("+ table ip sluice\n"));
    assert_eq!(changes()[0]["kind"], "table");
    assert_eq!(node.nft("list tables"), "");

    drop(node.sluice(manifests).start());
    assert_eq!((diff(), changes()), (String::new(), Vec::new()));

    let pod = &scene.pods[0];
    manifests.apply_service(&scene.services[4], &[pod.ready()]);
    node.nft("flush chain ip sluice sent-by-node");
    node.nft("add element ip sluice cluster-ips { 192.0.2.1 }");
    let changes = changes();
    let is_removed = |it: &Value| it["action"] == "remove" && it["element"] == "192.0.2.1";
    assert!(changes.iter().any(is_removed), "{changes:?}");
    let output = changes.iter().find(|it| it["name"] == "sent-by-node").unwrap();
    let look_up = json!([{"jump": {"target": "services"}}]);
    assert!(output["rules"].as_array().unwrap().contains(&look_up), "{output}");
    let text = diff();
    let backend = format!(" : {} . ", pod.ip(Family::V4));
    let is_added = |line: &str| line.starts_with("+ element ip sluice") && line.contains(&backend);
    assert!(text.lines().any(is_added), "{text}");
    assert!(text.contains("~ rules ip sluice sent-by-node\n    "), "{text}");

    drop(node.sluice(manifests).start());
    assert_eq!(diff(), "");
}
