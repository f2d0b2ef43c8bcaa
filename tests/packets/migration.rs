//! From the real kube-proxy to sluice and back, under traffic.

use std::{net::SocketAddr, thread};

use sluice_lab::{
    ControlPlane, Family, Lab, Node, Outcome, Protocol, Service, Source, tool, wait_for,
    wait_for_eq,
};

use crate::doctor::assert_finds;
use crate::support::patient;

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Nftables,
    Iptables,
}

#[test]
fn there_and_back_loses_no_connection() {
    let lab = &Lab::new();
    let cluster = &ControlPlane::start(lab);
    thread::scope(|scope| {
        scope.spawn(|| there_and_back(lab, cluster, &lab.nodes[0], Mode::Nftables));
        scope.spawn(|| there_and_back(lab, cluster, &lab.nodes[1], Mode::Iptables));
    });
}

fn there_and_back(lab: &Lab, cluster: &ControlPlane, node: &Node, mode: Mode) {
    let (name, first) = if mode == Mode::Nftables { ("nftables", 10) } else { ("iptables", 20) };
    let service = |it: u16| Service::new(&format!("{name}-{it}"), first + it).exposed();
    let [web, moved, emptied, filled, deleted, late] = [0, 1, 2, 3, 4, 5].map(service);
    let [old, new, client] = ["old", "new", "client"].map(|it| node.pod(it));
    let kube_proxy = || {
        let flags = [&format!("--proxy-mode={name}"), "--iptables-localhost-nodeports=false"];
        node.kube_proxy(cluster).args(flags).spawn()
    };
    let ask = |to: SocketAddr| client.probe(Protocol::Tcp, to);

    cluster.apply_service(&filled, &[]);
    for service in [&moved, &emptied, &deleted, &web] {
        cluster.apply_service(service, &[old.ready()]);
    }
    let before = kube_proxy();
    wait_for_their_rules(node, mode, &web);

    let node_port = |service: &Service, family| node.at(family, service.node_port());
    let ways = Family::ALL.map(|it| {
        let cluster_ip = web.cluster_ip(it);
        [(&**node, cluster_ip), (&*client, cluster_ip), (&lab.client, node_port(&web, it))]
    });
    let ways = ways.as_flattened();
    let traffic =
        Vec::from_iter(ways.iter().map(|(from, to)| from.traffic(patient(Protocol::Tcp, *to))));
    let mut open = Vec::new();
    // At each stage, all earlier connections must still work, and some more are opened.
    let mut check = |stage: &str| {
        open.extend(ways.iter().map(|(from, to)| from.connect(Protocol::Tcp, *to).expect(stage)));
        for connection in &mut open {
            assert_eq!(connection.exchange().pod(), Some("old"), "{name}, {stage}");
        }
        for traffic in &traffic {
            traffic.wait_for_more(5);
            assert_eq!(traffic.tally().failures(), 0, "{name}, {stage}: {:?}", traffic.tally());
        }
    };
    check("kube-proxy alone");

    let sluice = node.sluice(cluster).spawn();
    sluice.wait_for_log("kube-proxy is still running");
    check("both");
    assert_finds(node, cluster, &[], "leftovers", &["kube-proxy is still running"]);
    assert_finds(node, cluster, &[], "firewall", &["ok: "]);
    assert!(has_their_rules(node, mode, &web));

    drop(before);
    sluice.wait_for_log("kube-proxy has stopped");
    wait_for_eq("kube-proxy's tables", || node.nft("list tables").matches("kube-proxy").count(), 0);
    sluice.wait_until_healthy();
    check("sluice alone");

    // The iptables rules are still there, and from now on they are wrong.
    cluster.set_endpoints(&moved, &[new.ready()]);
    cluster.set_endpoints(&emptied, &[]);
    cluster.set_endpoints(&filled, &[new.ready()]);
    cluster.delete_service(&deleted);
    lab.settle(cluster, [node]);
    for family in Family::ALL {
        let frontends = |it: &Service| [it.cluster_ip(family), node_port(it, family)];
        for to in [&moved, &filled].into_iter().flat_map(frontends) {
            assert_eq!(ask(to).pod(), Some("new"), "{name}, {to}");
        }
        for to in frontends(&emptied) {
            assert_eq!(ask(to), Outcome::Refused, "{name}, {to}");
        }
        assert_eq!(ask(deleted.cluster_ip(family)), Outcome::Silent, "{name}");
        // Nothing tells sluice that this port was once a Service's. The guide has the clean-up.
        let stale = (mode == Mode::Iptables).then_some("old");
        assert_eq!(ask(node_port(&deleted, family)).pod(), stale, "{name}");
    }
    if mode == Mode::Iptables {
        let mut cleanup = tool("kube-proxy");
        cleanup.args(["--cleanup", "--conntrack-max-per-core=0"]);
        // Its status also covers IPVS, which a kernel may lack, so the packets judge.
        node.run(cleanup, "");
        for family in Family::ALL {
            assert_eq!(ask(node_port(&deleted, family)), Outcome::Refused);
        }
        check("kube-proxy's clean-up");
    }
    assert_finds(node, cluster, &[], "leftovers", &["ok: "]);

    // The way back, with a restart of sluice in the middle. This kube-proxy gets no port.
    cluster.apply_service(&late, &[new.ready()]);
    let _after = kube_proxy();
    wait_for_their_rules(node, mode, &late);
    check("both again");
    let sluice = {
        let successor = node.sluice(cluster).spawn();
        successor.wait_for_log("another instance runs");
        drop(sluice);
        successor
    };
    sluice.wait_for_log("the rules are in force");
    if mode == Mode::Nftables {
        // Unless kube-proxy has got its port between the two.
        let has_decided = |log: &String| {
            log.contains("ip6 kube-proxy is newer") || log.contains("kube-proxy is still running")
        };
        wait_for("sluice to leave the tables", || sluice.log(), has_decided);
    }
    drop(sluice);
    assert!(has_their_rules(node, mode, &late));
    check("sluice's frozen tables");

    node.sluice_without_source().arg("--cleanup").run("").success();
    assert!(!node.nft("list tables").contains("sluice"));
    check("kube-proxy alone again");
    for family in Family::ALL {
        assert_eq!(ask(late.cluster_ip(family)).pod(), Some("new"), "{name}");
    }
}

/// Whether kube-proxy's rules name a Service, in both families.
fn has_their_rules(node: &Node, mode: Mode, service: &Service) -> bool {
    Family::ALL.into_iter().all(|family| {
        let (program, arguments) = match mode {
            Mode::Nftables => {
                ("nft", vec!["list", "table", family.pick("ip", "ip6"), "kube-proxy"])
            }
            Mode::Iptables => (family.pick("iptables-save", "ip6tables-save"), vec!["-t", "nat"]),
        };
        let mut list = tool(program);
        list.args(arguments);
        let endpoint_chain = format!("/{}", service.name());
        let rules = node.run(list, "").stdout;
        let is_translation = |line: &str| line.contains("chain endpoint-") || line.contains("DNAT");
        rules.lines().any(|line| is_translation(line) && line.contains(&endpoint_chain))
    })
}

#[track_caller]
fn wait_for_their_rules(node: &Node, mode: Mode, service: &Service) {
    wait_for_eq("kube-proxy's rules", || has_their_rules(node, mode, service), true);
}
