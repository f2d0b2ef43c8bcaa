//! The ways to call the gate other than a hook to the pod's own address.

use std::net::SocketAddr;
use std::thread::{self, JoinHandle};

use sluice_lab::Family::{V4, V6};
use sluice_lab::addresses::LAN;
use sluice_lab::{DRAIN_PORT, Endpoint, Family, Host, Protocol, Response, Signal};

use super::rig::{Rig, assert_outcome};
use crate::metrics::wait_for_value;

fn call(from: &Host, to: SocketAddr, query: &str) -> JoinHandle<Response> {
    let (from, path) = (from.clone(), format!("/drain?{query}"));
    thread::spawn(move || from.get(to, &path).expect("an answer from the gate"))
}

fn loopback(family: Family) -> SocketAddr {
    SocketAddr::new(family.loopback(), DRAIN_PORT)
}

#[test]
fn a_port_at_loopback_names_the_host_network_pod_at_any_address_of_the_node() {
    let rig = Rig::<1>::new();
    let node = rig.node();
    let secondary = LAN.nth(V4, 201);
    node.add_address(secondary);
    let [old] = rig.start();
    let service =
        |index, port| rig.service(index).protocols(&[]).port("a", Protocol::Tcp, 80, port);
    let on_host = |number| Endpoint { ips: [secondary, node.ip(V6)], ..rig.pod(0, number) };
    let replacement = Endpoint::new(LAN.pair(200), "elsewhere");
    // These have the same ports and stay ready, so they would hold a hook that named them.
    rig.apply(&service(0, 9000), &[rig.pod(0, 2)]);
    rig.apply(&service(1, 9001), &[rig.pod(0, 3)]);
    rig.apply(&service(2, 9000).only(V4), &[on_host(4).terminating(), replacement.clone()]);
    rig.apply(&service(3, 9001).only(V6), &[on_host(5).terminating(), replacement.clone()]);

    // A host-network pod that calls by itself uses `status.hostIP`.
    for to in [loopback(V4), loopback(V6), node.at(V4, DRAIN_PORT), node.at(V6, DRAIN_PORT)] {
        assert_outcome(call(node, to, "port=9000&timeout=5s"), "drained");
        assert_outcome(call(node, to, "port=9001&timeout=5s"), "drained");
    }
    let refusal = call(node, loopback(V4), "").join().unwrap();
    assert!(refusal.status == 400 && refusal.body.contains("add port="), "{refusal:?}");

    let web = service(4, 9002);
    rig.apply(&web, &[on_host(6), replacement.clone()]);
    let hook = call(node, loopback(V4), "port=9002&settle=1m");
    wait_for_value(node, "sluice_drain_held", 1);
    let new = rig.sluice(0).arg("-v=3").spawn();
    new.wait_for_log("holding a preStop hook");
    old.signal(Signal::SIGTERM);
    old.wait_for_log("stopping");
    assert!(!hook.is_finished());
    rig.apply(&web, &[on_host(6).terminating(), replacement]);
    assert_outcome(hook, "drained");
    new.wait_for_log("-pod-6 is drained");
}
