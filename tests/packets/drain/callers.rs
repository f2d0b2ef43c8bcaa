//! The ways to call the gate other than a hook to the pod's own address.

use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::thread::{self, JoinHandle};

use sluice_lab::Family::{V4, V6};
use sluice_lab::addresses::LAN;
use sluice_lab::{
    DRAIN_PORT, Endpoint, Family, Host, Protocol, Response, Signal, Source, wait_for, wait_for_eq,
};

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

    // With a named `targetPort`, one Service can list two pods at one address.
    let slice = |name, port, pod| service(5, port).slice(name, V4, &[pod]);
    let (ending, staying) = (on_host(7).terminating(), on_host(8));
    rig.api().apply(&[
        service(5, 9003).object(),
        slice("shared-a", 9003, staying),
        slice("shared-b", 9004, ending),
    ]);
    rig.lab().settle(rig.api(), [node]);
    assert_outcome(call(node, loopback(V4), "port=9004&timeout=5s"), "drained");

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

#[test]
fn a_pod_is_known_by_its_source_address_and_may_ask_only_about_itself() {
    let rig = Rig::<1>::new();
    let (node, web) = (rig.node(), rig.service(0));
    let (caller, other) = (node.pod("caller"), node.pod("other"));
    let [listed, staying] = [rig.pod(0, 2), rig.pod(0, 3)];
    assert_eq!([listed.ips, staying.ips], [caller.ips(), other.ips()]);
    let _old = rig.start();
    let [v4, v6] = Family::ALL.map(|family| node.at(family, DRAIN_PORT));
    for to in [v4, v6] {
        assert_outcome(call(&caller, to, "settle=0"), "unconfirmed");
    }

    // The slices name the pod, which ties its two families together.
    rig.apply(&web, &[listed.clone(), staying.clone()]);
    let calls = [v4, v6].map(|to| call(&caller, to, "settle=1m"));
    wait_for_value(node, "sluice_drain_held", 2);
    let new = rig.sluice(0).arg("-v=3").spawn();
    new.wait_for_log("holding a preStop hook");
    rig.api().apply(&web.slices(&[listed.terminating(), staying.clone()])[..1]);
    rig.lab().settle(rig.api(), [node]);
    rig.wait_until_held_by(&listed, "not marked terminating");
    assert!(!calls.iter().any(JoinHandle::is_finished));
    rig.apply(&web, &[listed.terminating(), staying]);
    for call in calls {
        assert_outcome(call, "drained");
    }

    let ip = caller.ip(V4);
    assert_outcome(call(&caller, v4, &format!("address={ip}")), "drained");
    assert_outcome(call(&other, v4, "settle=0&port=8080"), "unconfirmed");
    for (query, status) in [
        (format!("address={ip}"), 403),
        ("address=127.0.0.1&port=8080".into(), 403),
        (format!("known=1,default/{},{ip}:8080", web.name()), 403),
        ("passed=3".into(), 403),
        ("timeout=30".into(), 400),
    ] {
        assert_eq!(call(&other, v4, &query).join().unwrap().status, status, "{query}");
    }
    for to in [v4, v6] {
        let refusal = call(&rig.lab().client, to, &format!("address={ip}")).join().unwrap();
        assert!(refusal.status == 403 && refusal.body.contains("status.hostIP"), "{refusal:?}");
    }
}

#[test]
fn a_pod_outside_the_pod_cidrs_may_call_while_a_slice_lists_it_on_this_node() {
    let rig = Rig::<1>::new();
    let _proxies = rig.start();
    let (outside, gate) = (&rig.lab().client, rig.node().at(V4, DRAIN_PORT));
    let status = || call(outside, gate, "settle=0").join().unwrap().status;
    let (web, admin) = (rig.service(0), rig.service(1));
    let elsewhere = [Endpoint::new(outside.ips(), "elsewhere")];
    let here = [Endpoint::new(outside.ips(), rig.node().name())];
    for (service, endpoints, expected) in [
        (&web, &elsewhere, 403),
        (&web, &here, 200),
        (&admin, &here, 200),
        (&web, &elsewhere, 200),
        (&admin, &elsewhere, 403),
    ] {
        rig.apply(service, endpoints);
        wait_for_eq("the gate's reply", status, expected);
    }
}

#[test]
fn a_pod_can_hold_only_a_few_calls() {
    let rig = Rig::<1>::new();
    let (node, gate) = (rig.node(), rig.node().at(V4, DRAIN_PORT));
    let (greedy, modest) = (node.pod("greedy"), node.pod("modest"));
    let _proxies = rig.start();
    let hold = |_| {
        let mut stream = greedy.netns().run(|| TcpStream::connect(gate)).unwrap();
        stream.write_all(b"GET /drain?settle=1h HTTP/1.1\r\nHost: node\r\n\r\n").unwrap();
        stream
    };
    let held = Vec::from_iter((0..40).map(hold));
    wait_for_value(node, "sluice_drain_held", 16);
    let ask = || call(&greedy, gate, "settle=0").join().unwrap();
    assert_eq!(ask().status, 429);
    assert_outcome(call(&modest, gate, "settle=0"), "unconfirmed");
    assert_outcome(rig.hook(&greedy.ready(), "settle=0"), "unconfirmed");

    drop(held);
    wait_for("room for a call", ask, |it| it.status == 200);
    wait_for_value(node, "sluice_drain_held", 0);
}
