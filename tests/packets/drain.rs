//! The drain gate, against a real API server and with kube-proxy's role.

mod answers;
mod callers;
mod cost;
mod examples;
mod peers;
mod rig;

use std::io::{ErrorKind, Write};
use std::net::{SocketAddr, TcpStream};

use jiff::Timestamp;
use serde_json::json;
use sluice_lab::Family::{V4, V6};
use sluice_lab::addresses::{LAN, PODS};
use sluice_lab::{
    DRAIN_PORT, Endpoint, Family, Probe, Protocol, Service, Signal, Source, wait_for, wait_for_eq,
};

use self::rig::{Rig, assert_outcome};
use crate::inspect::{ask, sluice};
use crate::metrics::{Scrape, wait_for_value};
use crate::repair::{CRAMPED, TableLock};
use crate::support::{Site, Tables};

#[test]
fn only_the_nodes_own_connections_to_its_own_pods_reach_the_gate() {
    let site = Site::new();
    let (node, [listed, unlisted, far]) = (site.node(), &site.pods);
    // Some network plugins take no notice of the Node's pod CIDRs.
    let stray = Endpoint::new(PODS.pair(200), node.name());
    let endpoints = [listed.ready(), far.ready(), stray.clone()];
    site.manifests.apply_service(&Service::new("web", 1), &endpoints);
    let _backends = site.pods.each_ref().map(|pod| pod.serve(DRAIN_PORT));
    let flag = "--drain-peers=default/sluice";
    let _proxy = site.start(&[flag]);
    let json = site.sluice().args([flag, "--dry-run", "--output=json"]).run("").success();
    assert!(json.contains("redirect"));
    let tables = Tables::compiled(site.sluice().arg(flag));

    for (family, stray) in Family::ALL.into_iter().zip(stray.ips) {
        // The node's source address is that of `pod2`, of `pod3` and of `eth0`.
        for ip in [listed.ip(family), unlisted.ip(family), stray] {
            let ask = || node.get((ip, DRAIN_PORT).into(), "/drain?timeout=0").ok();
            let reply = wait_for("the gate", ask, Option::is_some).unwrap();
            let reason = if ip == unlisted.ip(family) { "no Service" } else { "default/web" };
            assert!(reply.body.contains(reason), "{ip}: {reply:?}");
        }
        for (from, to) in [(&**node, far), (unlisted, listed), (far, listed), (far, unlisted)] {
            let outcome = from.send(Probe::new(Protocol::Tcp, to.at(family, DRAIN_PORT)));
            assert_eq!(outcome.pod(), Some(to.name()), "from {}", from.name());
        }
        site.lab.client.route(node.pod_cidrs().net(family), node.ip(family));
        let outcome = site.lab.client.probe(Protocol::Tcp, listed.at(family, DRAIN_PORT));
        assert_eq!(outcome.pod(), Some("one"));
        for other in [&site.lab.client, far, &site.lab.nodes[1]] {
            assert_eq!(other.get(node.at(family, DRAIN_PORT), "/drain").unwrap().status, 403);
        }
    }
    let faulty = node.get(listed.at(V4, DRAIN_PORT), "/drain?timeout=30").unwrap();
    assert!(faulty.status == 400 && faulty.body.contains("unit"), "{faulty:?}");
    tables.assert_in_force(node);
}

#[test]
fn an_early_hook_waits_for_every_service_and_family_of_its_pod() {
    let rig = Rig::<2>::new();
    let _proxies = rig.start();
    let (old, new) = (rig.pod(0, 2), rig.pod(1, 2));
    let (web, admin) = (rig.service(0), rig.service(1).only(V6));
    rig.apply(&web, &[old.clone(), new.clone()]);
    rig.apply(&admin, &[old.clone(), new.clone()]);
    let hook = rig.hold(&old, "");

    let ending = [old.terminating(), new];
    rig.api().apply(&web.slices(&ending)[..1]);
    rig.wait_until_held_by(
        &old,
        &format!("not marked terminating in Service default/{}", web.name()),
    );
    rig.api().set_endpoints(&web, &ending);
    let only = [format!("it is not marked terminating in Service default/{}", admin.name())];
    wait_for_eq("the blockers", || rig.blockers(&old), json!(only));
    assert!(!hook.is_finished());

    rig.api().set_endpoints(&admin, &ending);
    assert_outcome(hook, "drained");
    wait_for_value(rig.node(), r#"sluice_drain_duration_seconds_count{outcome="drained"}"#, 1);
    wait_for_value(rig.node(), r#"sluice_drain_duration_seconds_count{outcome="unconfirmed"}"#, 0);
    wait_for_value(rig.node(), "sluice_drain_held", 0);
}

#[test]
fn peers_confirm_the_drain_of_a_canary_that_has_port_ranges() {
    let rig = Rig::<2>::new();
    let _proxies = rig.start();
    let (old, new) = (rig.pod(0, 2), rig.pod(1, 2));
    // The group has all connections, and the pod that replaces it has none.
    let web = rig.service(0).annotated("sluice/split", &format!("{}-pod=100", rig.node().name()));
    let web = web.annotated("sluice/port-ranges", "9000-9099/UDP");
    rig.apply(&web, &[old.terminating()]);
    let hook = rig.hold(&old, "");
    rig.wait_until_held_by(&old, "still uses it");
    rig.apply(&web, &[old.terminating(), new]);
    assert_outcome(hook, "drained");
    for node in &rig.nodes {
        let slots = node.nft("list map ip sluice range-backends");
        assert!(slots.contains("elements") && !slots.contains(&old.ips[0].to_string()), "{slots}");
    }
}

#[test]
fn a_terminating_fallback_is_held_until_it_is_replaced_and_a_timeout_says_so() {
    let rig = Rig::<2>::new();
    let proxies = rig.start();
    let (web, old) = (rig.service(0), rig.pod(0, 2));
    rig.apply(&web, &[old.terminating()]);

    let reason = format!("Service default/{} still uses it", web.name());
    let reply = rig.hook(&old, "timeout=100ms").join().unwrap();
    assert!(reply.status == 504 && reply.body.contains(&reason), "{reply:?}");
    proxies[0].wait_for_log(&reason);
    let uid = old.extra["targetRef"]["uid"].as_str().unwrap();
    let path = format!("/api/v1/events?fieldSelector=involvedObject.uid={uid},reason=DrainTimeout");
    let list = || rig.api().api.get(&path)["items"][0].clone();
    let event = wait_for("the Event", list, |it| !it.is_null());
    assert!(event["message"].as_str().unwrap().contains(&reason), "{event}");
    assert_eq!([&event["type"], &event["involvedObject"]["kind"]], ["Warning", "Pod"]);
    wait_for_value(rig.node(), r#"sluice_drain_duration_seconds_count{outcome="timeout"}"#, 1);

    let (hook, new) = (rig.hold(&old, ""), rig.pod(1, 2));
    rig.apply(&web, &[old.terminating(), Endpoint { ready: false, ..new.clone() }]);
    rig.wait_until_held_by(&old, &reason);
    rig.apply(&web, &[old.terminating(), new]);
    assert_outcome(hook, "drained");

    let release = assert_outcome(rig.hook(&old, "min=300ms"), "drained");
    assert!(release["waitedSeconds"].as_f64() >= Some(0.3), "{release}");
}

#[test]
fn the_status_names_each_held_hook_until_it_is_released_or_its_caller_leaves() {
    let rig = Rig::<1>::new();
    let _proxies = rig.start();
    let (node, web, old, unlisted) = (rig.node(), rig.service(0), rig.pod(0, 2), rig.pod(0, 9));
    rig.apply(&web, &[old.terminating()]);
    let before = Timestamp::now();
    let hook = rig.hold(&old, "");
    let mut other = node.netns().run(|| TcpStream::connect((unlisted.ips[0], DRAIN_PORT))).unwrap();
    other.write_all(b"GET /drain?settle=1m HTTP/1.1\r\nHost: pod\r\n\r\n").unwrap();

    let daemon = || ask(node, &["status"])["daemon"].clone();
    let both = wait_for("two gates", daemon, |it| it["gates"][1]["heldBy"][0].is_string());
    assert_eq!(both["heldGates"], 2);
    wait_for_value(node, "sluice_drain_held", 2);
    let [first, second] = [&both["gates"][0], &both["gates"][1]];
    let pod = format!("default/{}", old.extra["targetRef"]["name"].as_str().unwrap());
    assert_eq!([&first["pod"], &first["address"]], [&json!(pod), &json!(old.ips[0])]);
    assert_eq!([&second["pod"], &second["address"]], [&json!(null), &json!(unlisted.ips[0])]);
    assert_eq!(first["heldBy"], rig.blockers(&old));
    let since: Timestamp = first["since"].as_str().unwrap().parse().unwrap();
    assert!((before..Timestamp::now()).contains(&since), "{first}");
    let text = sluice(node, &["status"]).success();
    assert!(text.contains(&pod) && text.contains("still uses it"), "{text}");

    rig.apply(&web, &[old.terminating(), rig.pod(0, 3)]);
    assert_outcome(hook, "drained");
    assert_eq!(daemon()["gates"], json!([second]));
    drop(other);
    wait_for_eq("the gates", || daemon()["gates"].clone(), json!([]));
    wait_for_value(node, "sluice_drain_held", 0);
}

#[test]
fn a_pod_that_stays_ready_while_it_terminates_is_held_under_either_policy() {
    let rig = Rig::<1>::new();
    let _proxies = rig.start();
    let pods = [Endpoint { terminating: true, ..rig.pod(0, 2) }, rig.pod(0, 3)];
    for web in [rig.service(0).internal_local(), rig.service(0)] {
        rig.apply(&web, &pods);
        rig.wait_until_held_by(&pods[0], "publishNotReadyAddresses");
    }
}

#[test]
fn a_pod_that_is_never_marked_is_released_unconfirmed_unless_the_watch_is_stale() {
    let rig = Rig::<1>::new();
    let _proxies = rig.start();
    let (web, pod) = (rig.service(0), rig.pod(0, 2));
    rig.apply(&web, std::slice::from_ref(&pod));
    for pod in [&pod, &rig.pod(0, 3)] {
        let release = assert_outcome(rig.hook(pod, "settle=200ms"), "unconfirmed");
        assert!(release["waitedSeconds"].as_f64() >= Some(0.2), "{release}");
    }

    rig.cut_off_api();
    // The acknowledgement of this change meets the reset.
    rig.api().set_endpoints(&web, &[pod.clone(), rig.pod(0, 4)]);
    let staleness = || Scrape::of(rig.node()).value("sluice_watch_stale_seconds");
    wait_for("a stale watch", staleness, |&it| it > Some(0.0));
    let reply = rig.hook(&pod, "settle=0&timeout=100ms").join().unwrap();
    assert!(reply.status == 504 && reply.body.contains("stale"), "{reply:?}");
    let hook = rig.hold(&pod, "settle=0");
    rig.restore_api();
    assert_outcome(hook, "unconfirmed");
}

#[test]
fn pods_on_the_hosts_network_are_told_apart_by_port() {
    let rig = Rig::<1>::new();
    let _proxies = rig.start();
    let on_host = |number| Endpoint { ips: rig.node().ips(), ..rig.pod(0, number) };
    let service =
        |index, port| rig.service(index).protocols(&[]).port("a", Protocol::Tcp, 80, port);
    let (ending, staying) = (on_host(2), on_host(3));
    let replacement = Endpoint::new(LAN.pair(200), "elsewhere");
    rig.apply(&service(0, 9000), &[staying]);
    rig.apply(&service(1, 9001), &[ending.terminating(), replacement]);

    assert_outcome(rig.hook(&ending, "port=9001"), "drained");
    assert_outcome(rig.hook(&ending, "port=9000&settle=0"), "unconfirmed");
    rig.wait_until_held_by(&ending, "not marked terminating");
}

#[test]
fn held_hooks_survive_a_hand_over_and_a_signal() {
    let rig = Rig::<2>::new();
    let [old, _peer] = rig.start();
    let (web, pods) = (rig.service(0), [rig.pod(0, 2), rig.pod(0, 3), rig.pod(1, 2)]);
    let [first, second, other] = &pods;
    rig.apply(&web, &pods);

    let hook = rig.hold(first, "");
    let new = rig.sluice(0).spawn();
    new.wait_for_log("the rules are in force");
    old.signal(Signal::SIGTERM);
    old.wait_for_log("stopping");
    rig.apply(&web, &[first.terminating(), second.clone(), other.clone()]);
    assert_outcome(hook, "drained");
    assert!(old.wait().success());

    let hook = rig.hold(second, "");
    new.signal(Signal::SIGTERM);
    new.wait_for_log("stopping");
    rig.wait_until_held_by(second, "not marked terminating");
    rig.api().set_endpoints(&web, &[second.terminating(), other.clone()]);
    assert_outcome(hook, "drained");
    assert!(new.wait().success());
    let refusal = rig.node().get(SocketAddr::new(second.ips[0], DRAIN_PORT), "/drain").unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused);
}

/// The same Service, in a version that a [`CRAMPED`] node refuses.
fn too_large(service: &Service) -> Service {
    service.clone().with(json!({"spec": {"loadBalancerSourceRanges": ["0.0.0.0/1", "::/1"]}}))
}

#[test]
fn a_pod_is_held_while_a_kernel_refuses_the_version_that_marks_it() {
    let rig = Rig::<2>::new();
    for node in &rig.nodes {
        node.nft(CRAMPED);
    }
    let [own, peer] = rig.start();
    let (web, [old, new]) = (rig.service(0).exposed(), [rig.pod(0, 2), rig.pod(1, 2)]);
    rig.apply(&web, &[old.clone(), new.clone()]);
    rig.lab().settle(rig.api(), &rig.nodes);
    rig.apply(&too_large(&web), &[old.clone(), new.clone()]);
    assert_outcome(rig.hook(&old, "settle=0"), "unconfirmed");

    let ending = [old.terminating(), new];
    rig.apply(&too_large(&web), &ending);
    let assert_held = || {
        let reply = rig.hook(&old, "settle=0&timeout=200ms").join().unwrap();
        assert!(reply.status == 504 && reply.body.contains("kernel refuses"), "{reply:?}");
    };
    assert_held();

    // After a restart the old rules still route, and nothing is known of them.
    drop((own, peer));
    let _proxies = rig.start();
    assert_held();
    let path = format!("/peer/v1/drained?q=1,default/{},{}:8080", web.name(), old.ips[0]);
    let answer = rig.node().get(rig.nodes[1].at(V4, DRAIN_PORT), &path).unwrap().json();
    assert_eq!(answer["confirmed"], json!([]));

    let hook = rig.hold(&old, "");
    rig.apply(&web, &ending);
    assert_outcome(hook, "drained");
}

#[test]
fn a_hook_whose_pod_has_left_its_slices_is_still_held_after_a_hand_over() {
    let rig = Rig::<2>::new();
    let old = rig.sluice(0).start();
    let (web, [leaving, staying]) = (rig.service(0), [rig.pod(0, 2), rig.pod(0, 3)]);
    rig.apply(&web, &[leaving.terminating(), staying.clone()]);
    let hook = rig.hook(&leaving, "settle=0");
    wait_for_value(rig.node(), "sluice_drain_held", 1);
    rig.apply(&web, &[staying]);

    let new = rig.sluice(0).arg("-v=3").spawn();
    new.wait_for_log("holding a preStop hook");
    let _peer = rig.sluice(1).start();
    assert_outcome(hook, "drained");
    new.wait_for_log("is drained");
    old.assert_running();
}

#[test]
fn an_instance_that_resumes_confirms_nothing_that_it_has_only_planned() {
    let rig = Rig::<1>::new();
    let (node, web, [leaving, staying]) =
        (rig.node(), rig.service(0), [rig.pod(0, 2), rig.pod(0, 3)]);
    let old = rig.sluice(0).start();
    rig.apply(&web, &[leaving.clone(), staying.clone()]);
    let new = rig.sluice(0).spawn();
    new.wait_for_log("the rules are in force");

    new.signal(Signal::SIGSTOP);
    rig.api().apply_service(&web, &[leaving.terminating(), staying]);
    let (name, pid) = (format!("default/{}", web.name()), format!("--pid={}", old.id()));
    wait_for(
        "the follower's plan",
        || sluice(node, &["explain", &name, &pid]).success(),
        |it| it.contains("terminating"),
    );
    let lock = TableLock::new(node);
    new.kill();
    old.wait_for_log("cannot write the rules");

    let path = format!("/peer/v1/drained?q=1,{name},{}:8080", leaving.ips[0]);
    let confirmed = || {
        Some(rig.lab().client.get(node.at(V4, DRAIN_PORT), &path).ok()?.json()["confirmed"].clone())
    };
    assert_eq!(wait_for("an answer", confirmed, Option::is_some), Some(json!([])));
    drop(lock);
    wait_for_eq("the answer", confirmed, Some(json!([0])));
}
