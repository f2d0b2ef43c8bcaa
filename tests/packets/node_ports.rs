//! The addresses on which NodePorts answer.

use std::net::IpAddr;

use sluice_lab::{
    Family, Host, Lab, Manifests, Outcome, Protocol, Service, Source, addresses::LAN, wait_for_eq,
};

fn web() -> Service {
    Service::new("web", 1).exposed()
}

#[track_caller]
fn wait_for_open(client: &Host, ips: [IpAddr; 2], open: bool) {
    for ip in ips {
        let state = || match client.probe(Protocol::Tcp, (ip, web().node_port()).into()) {
            Outcome::Answered(_) => Ok(true),
            Outcome::Refused => Ok(false),
            other => Err(other),
        };
        wait_for_eq(&format!("the NodePort on {ip} being open"), state, Ok(open));
    }
}

#[test]
fn by_default_they_are_the_nodes_primary_addresses() {
    let lab = Lab::new();
    let node = &lab.nodes[0];
    let pod = node.pod("web");
    let (primary, second) = (node.ips(), LAN.pair(100));
    second.into_iter().for_each(|ip| node.add_address(ip));
    let manifests = Manifests::new();
    manifests.apply(&[node.object(), lab.nodes[1].object()]);
    manifests.apply_service(&web(), &[pod.ready()]);
    let _proxy = node.sluice(&manifests).start();

    wait_for_open(&lab.client, primary, true);
    wait_for_open(&lab.client, second, false);
    wait_for_open(node, Family::ALL.map(Family::loopback), false);
    // The same port on another machine is not this node's business.
    wait_for_open(&pod, Family::ALL.map(|family| lab.nodes[1].ip(family)), false);
}

#[test]
fn without_a_node_object_they_are_all_local_addresses_but_loopback() {
    let lab = Lab::new();
    let node = &lab.nodes[0];
    let pod = node.pod("web");
    let manifests = Manifests::new();
    manifests.apply_service(&web(), &[pod.ready()]);
    let _proxy = node.sluice(&manifests).start();
    LAN.pair(100).into_iter().for_each(|ip| node.add_address(ip));

    wait_for_open(&lab.client, node.ips(), true);
    wait_for_open(&lab.client, LAN.pair(100), true);
    wait_for_open(node, Family::ALL.map(Family::loopback), false);
    wait_for_open(&pod, Family::ALL.map(|family| lab.nodes[1].ip(family)), false);
}

#[test]
fn the_flag_selects_among_the_addresses_that_the_node_has_now() {
    let lab = Lab::new();
    let node = &lab.nodes[0];
    let pod = node.pod("web");
    let manifests = Manifests::new();
    manifests.apply(&[node.object()]);
    manifests.apply_service(&web(), &[pod.ready()]);
    let [v4, v6] = LAN.pair(128);
    let flag = format!("--nodeport-addresses={v4}/25,{v6}/121");
    let _proxy = node.sluice(&manifests).arg(flag).start();
    wait_for_open(&lab.client, node.ips(), false);

    let floating = LAN.pair(130);
    floating.into_iter().for_each(|ip| node.add_address(ip));
    wait_for_open(&lab.client, floating, true);

    for ip in floating {
        node.remove_address(ip);
        lab.nodes[1].add_address(ip);
    }
    wait_for_open(&pod, floating, false);
}
