//! One proxy stops and the other starts, as when a DaemonSet's image is changed and changed back.

use std::thread;

use nix::sys::signal::Signal;
use sluice_lab::{
    ControlPlane, Family, Lab, Node, Outcome, Protocol, Service, Source, scratch_dir, wait_for,
};

use super::{Mode, Rig};
use crate::support::{Site, patient};

#[test]
fn after_an_undo_kube_proxy_decides_and_a_second_swap_works_like_the_first() {
    let lab = &Lab::new();
    let cluster = &ControlPlane::start(lab);
    let third = &lab.extra_node(3);
    cluster.apply(&[third.object()]);
    let [a, b] = &lab.nodes;
    thread::scope(|scope| {
        scope.spawn(|| swap(lab, cluster, a, Mode::Nftables, 10, "--failover=true"));
        scope.spawn(|| swap(lab, cluster, b, Mode::Iptables("nft"), 20, "--failover=false"));
        scope.spawn(|| swap(lab, cluster, third, Mode::Iptables("legacy"), 30, "--failover=true"));
    });
}

fn swap(lab: &Lab, cluster: &ControlPlane, node: &Node, mode: Mode, first: u16, flag: &str) {
    let dir = scratch_dir();
    let rig = Rig::new(node, mode, dir.path());
    let service = |it: u16| Service::new(&format!("swap-{}", first + it), first + it).exposed();
    let [web, moved, emptied, filled, deleted, late] = [0, 1, 2, 3, 4, 5].map(service);
    let [old, new, client] = ["old", "new", "client"].map(|it| node.pod(it));
    let answers = |service: &Service| {
        let frontends =
            Family::ALL.map(|it| [service.cluster_ip(it), node.at(it, service.node_port())]);
        let ask = |&to| match client.probe(Protocol::Tcp, to) {
            Outcome::Answered(answer) => answer.pod,
            _ => "none".into(),
        };
        let mut answers = Vec::from_iter(frontends.as_flattened().iter().map(ask));
        answers.dedup();
        answers.join(", ")
    };
    cluster.apply_service(&filled, &[]);
    for service in [&moved, &emptied, &deleted, &web] {
        cluster.apply_service(service, &[old.ready()]);
    }
    let kube_proxy = rig.kube_proxy(cluster).spawn();
    rig.wait_for_their_rules(&web, true);
    let traffic = Family::ALL.map(|it| {
        let probes =
            [web.cluster_ip(it), node.at(it, web.node_port())].map(|to| patient(Protocol::Tcp, to));
        [client.traffic(probes[0]), lab.client.traffic(probes[1])]
    });
    let check = |stage: &str| {
        for traffic in traffic.as_flattened() {
            traffic.wait_for_more(5);
            assert_eq!(traffic.tally().failures(), 0, "{first}, {stage}: {:?}", traffic.tally());
        }
    };

    drop(kube_proxy);
    let sluice = rig.sluice(cluster).arg(flag).spawn();
    rig.wait_for_their_rules(&web, false);
    check("the swap");
    sluice.signal(Signal::SIGTERM);
    sluice.wait();
    check("no proxy");

    cluster.set_endpoints(&moved, &[new.ready()]);
    cluster.set_endpoints(&emptied, &[]);
    cluster.set_endpoints(&filled, &[new.ready()]);
    cluster.delete_service(&deleted);
    cluster.apply_service(&late, &[new.ready()]);
    let kube_proxy = rig.kube_proxy(cluster).spawn();
    rig.wait_for_their_rules(&late, true);
    check("the undo");
    assert_eq!([&moved, &filled, &late].map(answers), ["new"; 3], "{first}");
    assert_eq!([&emptied, &deleted].map(answers), ["none"; 2], "{first}");

    drop(kube_proxy);
    cluster.set_endpoints(&moved, &[old.ready()]);
    let sluice = rig.sluice(cluster).arg(flag).spawn();
    rig.wait_for_their_rules(&web, false);
    check("the second swap");
    sluice.signal(Signal::SIGTERM);
    sluice.wait();
    check("no proxy again");
    assert_eq!([&moved, &late].map(answers), ["old", "new"], "{first}");
}

/// Stands in for kube-proxy, and sends a port to `pod`.
fn translate(site: &Site, port: u16, pod: usize) {
    let to = site.pods[pod].at(Family::V4, sluice_lab::POD_PORT);
    site.node().nft(&format!(
        "table ip other {{ chain c {{ type nat hook prerouting priority -100; tcp dport {port} dnat to {to}; }}; }}"
    ));
}

#[test]
fn the_rules_of_a_daemon_stay_first_and_those_of_a_crashed_one_give_way() {
    let [running, crashed] = [Site::new(), Site::new()];
    let web = Service::new("web", 1);
    let [_proxy, doomed] = [&running, &crashed].map(|site| {
        site.manifests.apply_service(&web, &[site.pods[0].ready()]);
        site.sluice().start()
    });
    doomed.kill();
    [&running, &crashed].into_iter().for_each(|site| translate(site, 80, 2));
    let ask = |site: &Site| site.pods[1].send(patient(Protocol::Tcp, web.cluster_ip(Family::V4)));
    // The running daemon's first claim is the older one, so it has run out by then.
    wait_for("the other rules", || ask(&crashed), |it| it.pod() == Some("far"));
    assert_eq!(ask(&running).pod(), Some("one"));
}

#[test]
fn a_stopped_daemons_rules_outlast_a_host_port_and_a_transparent_proxy() {
    let site = Site::new();
    let (node, client, web) = (site.node(), &site.pods[1], Service::new("web", 1));
    site.manifests
        .apply_service(&web.clone().port("tls", Protocol::Tcp, 443, 8080), &[site.pods[0].ready()]);
    let proxy = site.sluice().start();
    proxy.signal(Signal::SIGTERM);
    proxy.wait();

    let _server = node.alias("proxy", node.ips()).serve(3128);
    translate(&site, 8000, 2);
    node.nft(&format!("add rule ip other c tcp dport 443 dnat to {}", node.at(Family::V4, 3128)));
    let (cluster_ip, host_port) = (web.cluster_ip(Family::V4), node.at(Family::V4, 8000));
    for (to, pod) in
        [(host_port, "far"), ((cluster_ip.ip(), 443).into(), "proxy"), (cluster_ip, "one")]
    {
        assert_eq!(client.send(patient(Protocol::Tcp, to)).pod(), Some(pod));
    }
}
