//! `sluice doctor`: each fault is named with its remedy, and nothing is changed.

use std::process::Command;

use serde_json::{Value, json};
use sluice_lab::addresses::SERVICES;
use sluice_lab::{
    ApiFault, Family, Finished, Lab, Manifests, Node, Protocol, Service, Source, StubApi,
    scratch_dir, sluice_binary, tool, unprivileged,
};

use crate::support::{Site, service_cidr};

fn command(node: &Node, source: &impl Source, flags: &[&str]) -> Command {
    let mut command = Command::new(sluice_binary());
    command.args(["doctor", "--hostname-override", node.name()]).args(source.flags()).args(flags);
    command
}

pub(crate) fn doctor(node: &Node, source: &impl Source, flags: &[&str]) -> Finished {
    node.run(command(node, source, flags), "")
}

/// The findings of one check, a line each: `STATUS: MESSAGE => REMEDY`.
#[track_caller]
fn findings(finished: &Finished, check: &str) -> String {
    let report: Value = serde_json::from_str(&finished.stdout).expect(&finished.stderr);
    let all = report["findings"].as_array().unwrap();
    let has_failed = all.iter().any(|it| it["status"] == "failure");
    assert_eq!(finished.status.code(), Some(has_failed.into()), "{report:#}");
    let line = |it: &Value| {
        let [status, message, remedy] =
            ["status", "message", "remedy"].map(|name| it[name].as_str().unwrap_or_default());
        assert_eq!(remedy.is_empty(), status == "ok", "{it}");
        format!("{status}: {message} => {remedy}\n")
    };
    all.iter().filter(|it| it["check"] == check).map(line).collect()
}

#[track_caller]
pub(crate) fn assert_finds(
    node: &Node,
    source: &impl Source,
    flags: &[&str],
    check: &str,
    words: &[&str],
) {
    let found = findings(&doctor(node, source, &[&["-o", "json"], flags].concat()), check);
    let is_it = |line: &str| words.iter().all(|it| line.contains(it));
    assert!(found.lines().any(is_it), "{words:?} are not in:\n{found}");
}

/// Runs some `iptables` once for each line.
#[track_caller]
fn iptables(node: &Node, program: &str, lines: &str) {
    let lock = scratch_dir();
    for line in lines.split(';') {
        let mut command = tool(program);
        command.env("XTABLES_LOCKFILE", lock.path().join("lock")).args(line.split_whitespace());
        node.run(command, "").success();
    }
}

#[test]
fn faults_are_named_and_left_as_they_are() {
    let site = Site::new();
    let node = site.node();
    let text = doctor(node, &site.manifests, &[]).success();
    assert!(
        text.contains("ok       leftovers   kube-proxy has left nothing on this node\n"),
        "{text}"
    );

    node.netns().sysctl(&[("ipv4/ip_forward", "0")]);
    node.nft(
        "add table ip kube-proxy; add table ip6 nat; add chain ip6 nat KUBE-NODE-PORT
         add table inet wall
         add chain inet wall through { type filter hook forward priority 0; policy drop; }",
    );
    let mut ip = tool("ip");
    ip.args(["-batch", "-"]);
    node.run(ip, "link add kube-ipvs0 type veth\naddress add 192.0.2.1 dev kube-ipvs0\n").success();
    let before = node.nft("list ruleset");

    let finished = doctor(node, &site.manifests, &["--output", "json"]);
    assert_eq!(finished.status.code(), Some(1));
    let report: Value = serde_json::from_str(&finished.stdout).unwrap();
    for (check, status, message, remedy) in [
        ("forwarding", "failure", "is 0", "sysctl -w net.ipv4.ip_forward=1"),
        ("firewall", "warning", "inet wall through", "ct status dnat accept"),
        ("leftovers", "warning", "ip kube-proxy", "nft delete table ip kube-proxy"),
        ("leftovers", "warning", "ip6tables-nft nat", "kube-proxy --cleanup"),
        ("leftovers", "warning", "kube-ipvs0 (1)", "kube-proxy --cleanup"),
    ] {
        let has = |text: &Value, part: &str| text.as_str().is_some_and(|it| it.contains(part));
        let is_it = |it: &Value| {
            (it["check"] == check && it["status"] == status)
                && (has(&it["message"], message) && has(&it["remedy"], remedy))
        };
        assert!(report["findings"].as_array().unwrap().iter().any(is_it), "{message}: {report:#}");
    }
    assert_eq!(node.nft("list ruleset"), before);
}

#[test]
fn a_forward_chain_is_named_just_if_it_stops_service_traffic() {
    let site = Site::new();
    let (node, web) = (site.node(), Service::new("web", 1));
    site.manifests.apply_service(&web, &[site.pods[0].ready()]);
    let _proxy = site.start(&[]);
    let assert_verdict = |rules: &str, family, stops: Option<&str>| {
        let outcome = site.lab.client.probe(Protocol::Tcp, web.cluster_ip(family));
        assert_eq!(outcome.pod().is_none(), stops.is_some(), "{rules}: {outcome:?}");
        let found = findings(&doctor(node, &site.manifests, &["-o", "json"]), "firewall");
        let start = stops.map_or("ok".into(), |it| {
            format!("warning: packets are dropped by default in {it} =>")
        });
        assert!(found.starts_with(&start), "{rules}: {found}");
    };

    for (rules, called, stops) in [
        ("tcp dport 22 accept; counter log drop", "", true),
        ("reject with icmpx admin-prohibited", "", true),
        ("jump called", "reject", true),
        ("goto called; accept", "reject", true),
        ("jump called; reject", "tcp dport 22 accept", true),
        ("ct status snat accept; reject", "", true),
        ("tcp dport 22 drop", "", false),
        ("accept; drop", "", false),
        ("jump called", "meta l4proto tcp return; drop", false),
        ("ct status dnat accept; reject", "", false),
        ("policy drop; jump called", "ct status dnat counter accept", false),
    ] {
        node.nft(&format!(
            "table inet wall {{
                chain called {{ {called}; }}
                chain through {{ type filter hook forward priority 0; {rules}; }}
            }}"
        ));
        assert_verdict(rules, Family::V4, stops.then_some("inet wall through"));
        node.nft("delete table inet wall");
    }

    for (program, family, chain) in [
        ("iptables-nft", Family::V4, "ip filter FORWARD"),
        ("iptables-legacy", Family::V4, "iptables-legacy FORWARD"),
        ("ip6tables-legacy", Family::V6, "ip6tables-legacy FORWARD"),
    ] {
        iptables(node, program, "-N called");
        for (rules, stops) in [
            ("-A FORWARD; -A FORWARD -m comment --comment last -j REJECT", true),
            ("-A FORWARD -j called; -A called -p udp -j ACCEPT; -A called -j DROP", true),
            ("-A FORWARD -j called; -A called -p tcp -j RETURN; -A called -j DROP", false),
            ("-A FORWARD -i other -j DROP; -A FORWARD -m mark --mark 1 -j REJECT", false),
            ("-A FORWARD -j RETURN; -A FORWARD -j DROP", false),
        ] {
            iptables(node, program, rules);
            assert_verdict(&format!("{program} {rules}"), family, stops.then_some(chain));
            iptables(node, program, "-F");
        }
    }
}

#[test]
fn bridges_ipv6_and_legacy_leftovers_are_checked_and_the_remedies_work() {
    let site = Site::new();
    let (node, source) = (site.node(), &site.manifests);
    source.apply(&[service_cidr("all", &SERVICES.to_string())]);
    let mut ip = tool("ip");
    ip.args(["link", "add", "cni0", "type", "bridge"]);
    node.run(ip, "").success();
    iptables(node, "ip6tables-legacy", "-t nat -N KUBE-NODEPORTS");
    assert_finds(node, source, &[], "leftovers", &["warning", "ip6tables-legacy nat"]);
    assert_finds(node, source, &[], "conntrack", &["ok", " entries"]);

    for (check, status, setting) in [
        ("forwarding", "failure", "ipv6/conf/all/forwarding"),
        ("bridges", "warning", "bridge/bridge-nf-call-ip6tables"),
    ] {
        node.netns().sysctl(&[(setting, "0")]);
        let remedy = format!("net.{}=1", setting.replace('/', "."));
        assert_finds(node, source, &[], check, &[status, &remedy]);
        node.netns().sysctl(&[(setting, "1"), ("bridge/bridge-nf-call-iptables", "1")]);
        let found = findings(&doctor(node, source, &["-o", "json"]), check);
        assert!(!found.is_empty() && found.lines().all(|it| it.starts_with("ok")), "{found}");
    }
}

#[test]
fn without_privileges_the_other_checks_still_run() {
    let site = Site::new();
    let mut command = command(site.node(), &site.manifests, &["-o", "json"]);
    unprivileged(&mut command);
    let finished = site.node().run(command, "");
    let found = findings(&finished, "privileges");
    assert!(found.starts_with("failure") && found.contains("NET_ADMIN"), "{found}");
    assert_eq!(findings(&finished, "kernel"), "");
    for check in ["forwarding", "bridges", "source"] {
        assert!(findings(&finished, check).starts_with("ok"), "{finished:?}");
    }
}

#[test]
fn each_fault_of_the_source_has_its_own_remedy() {
    let lab = Lab::new();
    let (node, api) = (&lab.nodes[0], StubApi::start(&lab));
    assert_finds(node, &api, &[], "source", &["failure", "no Node", "=> pass this node's name"]);
    api.apply(&[node.object()]);
    let mut faulty = Service::new("faulty", 1).object();
    faulty["spec"]["externalIPs"] = json!(["nonsense"]);
    api.apply(&[faulty]);
    assert_finds(node, &api, &[], "source", &["warning", "default/faulty", "externalIPs"]);
    let peers = ["--drain-peers=default/misspelt"];
    assert_finds(
        node,
        &api,
        &peers,
        "peers",
        &["failure", "no endpoints", "=> give --drain-peers"],
    );
    let closed = format!("--master=http://{}", lab.control.at(Family::V4, 9));
    assert_finds(node, &api, &[&closed], "source", &["failure", "=> check the server's address"]);
    let folder = scratch_dir();
    let missing = format!("-f={}", folder.path().join("missing.yaml").display());
    assert_finds(node, &Manifests::new(), &[&missing], "source", &["failure", "missing.yaml"]);
    api.set_fault(Some(ApiFault::Status(403)));
    assert_finds(node, &api, &[], "source", &["failure", "403", "=> grant"]);
}

#[test]
fn without_flags_it_and_the_diff_take_those_of_the_daemon() {
    let site = Site::new();
    let source = |flags: &[&str]| {
        let mut command = Command::new(sluice_binary());
        command.args(["doctor", "-o", "json"]).args(flags);
        findings(&site.node().run(command, ""), "source")
    };
    assert!(source(&[]).starts_with("failure"));
    let _daemon = site.start(&["--masquerade-all"]);
    assert!(source(&[]).starts_with("ok"), "{}", source(&[]));
    assert!(source(&["-f=missing.yaml"]).contains("missing.yaml"));

    let mut diff = Command::new(sluice_binary());
    diff.args(["--dry-run", "--diff"]);
    assert_eq!(site.node().run(diff, "").success(), "");
}
