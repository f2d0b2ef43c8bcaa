//! Answers that depend on the load balancer, on the parameters and on the caller.

use std::io::Write;
use std::net::TcpStream;
use std::thread;
use std::time::Duration;

use serde_json::json;
use sluice_lab::Family::{V4, V6};
use sluice_lab::addresses::PODS;
use sluice_lab::{
    DRAIN_PORT, Endpoint, Pod, Probe, Protocol, Service, Signal, Source, wait_for, wait_for_eq,
};

use super::rig::{Rig, assert_outcome};
use crate::metrics::{Scrape, wait_for_value};

fn annotated(service: Service, key: &str, value: &str) -> Service {
    service.with(json!({"metadata": {"annotations": {key: value}}}))
}

/// The reference ties its two families together.
fn named(pod: &Pod, endpoint: Endpoint) -> Endpoint {
    endpoint.with(json!({"targetRef": {"kind": "Pod", "namespace": "default", "name": pod.name()}}))
}

/// The balancer probes nothing, and sends to a node for as long as it has a serving endpoint.
#[test]
fn behind_a_balancer_that_follows_serving_only_local_overflow_saves_a_rollout() {
    let rig = Rig::<2>::new();
    let _proxies = [0, 1].map(|index| rig.sluice(index).arg("--drain-unprobed-wait=200ms").start());
    let (client, [first, second]) = (&rig.lab().client, &rig.nodes);
    for (family, (from, to)) in
        [V4, V6].into_iter().flat_map(|it| [(it, (first, second)), (it, (second, first))])
    {
        from.route(to.pod_cidrs().net(family), to.ip(family));
    }
    for (index, overflows) in [(0, false), (1, true)] {
        let web = annotated(
            rig.service(index).external_local(),
            "sluice/local-overflow",
            &overflows.to_string(),
        );
        let (old, new) = (first.pod(&format!("old-{index}")), second.pod(&format!("new-{index}")));
        rig.apply(&web, &[named(&old, old.ready()), new.ready()]);
        rig.lab().settle(rig.api(), [second]);
        rig.lab().send_service_traffic_to(&web, first);
        let probe = |family| {
            Probe::new(Protocol::Tcp, web.load_balancer(family)).timeout(Duration::from_secs(5))
        };
        assert_eq!(
            client.send(probe(V4)),
            sluice_lab::Outcome::answered(old.name(), client.ip(V4))
        );
        let start = || [V4, V6].map(|family| client.traffic(probe(family)));

        // Without overflow, steady traffic would hold the hook until its timeout.
        let early = overflows.then(start);
        let hook = rig.hook(&old.ready(), "");
        rig.apply(&web, &[named(&old, old.terminating()), new.ready()]);
        assert_outcome(hook, if overflows { "drained" } else { "unconfirmed" });
        let health = client.get(first.at(V4, web.health_port()), "/").unwrap();
        assert_eq!(health.status, 503);
        old.stop();
        let traffic = early.unwrap_or_else(start);
        traffic.iter().for_each(|it| it.wait_for_more(50));
        for tally in traffic.map(|it| it.stop()) {
            assert_eq!(tally.failures() == 0, overflows, "{tally:?}");
        }

        // The balancer moves on. That resets the connections that are open, so there are none.
        rig.apply(&web, &[new.ready()]);
        rig.lab().send_service_traffic_to(&web, second);
        for family in [V4, V6] {
            let answer = sluice_lab::Outcome::answered(new.name(), client.ip(family));
            assert_eq!(client.send(probe(family)), answer);
        }
    }
}

#[test]
fn on_a_cloud_the_wait_is_that_of_its_health_check_or_of_the_annotations() {
    let rig = Rig::<1>::new();
    let mut node = rig.node().object();
    node["spec"]["providerID"] = json!("aws:///eu-west-1a/i-0123456789abcdef0");
    rig.api().api.apply(&node);
    let _proxy = rig.sluice(0).arg("--drain-unprobed-wait=0s").start();
    let (pod, far) = (rig.pod(0, 2), Endpoint::new(rig.lab().client.ips(), "elsewhere"));
    let web = rig.service(0).external_local();
    rig.apply(&web, &[pod.terminating(), far.clone()]);
    // Its checkers share an address, and together probe far more often than any one of them.
    let hook_while_probed = |query: &str| {
        let hook = rig.hook(&pod, query);
        let probe = || {
            _ = rig.lab().client.get(rig.node().at(V4, web.health_port()), "/");
            hook.is_finished()
        };
        wait_for_eq("the hook's end", probe, true);
        hook.join().unwrap().json()
    };
    let release = hook_while_probed("timeout=2s");
    assert!(release["heldBy"].to_string().contains("load balancer needs 65s"), "{release}");

    let key = |name| format!("service.beta.kubernetes.io/aws-load-balancer-healthcheck-{name}");
    let settings =
        json!({key("interval"): "1", key("unhealthy-threshold"): "2", key("timeout"): "1"});
    rig.apply(
        &web.clone().with(json!({"metadata": {"annotations": settings}})),
        &[pod.terminating(), far],
    );
    let release = hook_while_probed("");
    assert!(
        release["outcome"] == "drained" && release["waitedSeconds"].as_f64() >= Some(3.0),
        "{release}"
    );
}

#[test]
fn a_hook_whose_caller_has_gone_is_dropped_and_delays_no_shutdown() {
    let rig = Rig::<1>::new();
    let proxy = rig.sluice(0).start();
    let pod = rig.pod(0, 2);
    rig.apply(&rig.service(0), &[pod.terminating()]);
    let mut caller =
        rig.node().netns().run(|| TcpStream::connect((pod.ips[0], DRAIN_PORT))).unwrap();
    caller.write_all(b"GET /drain?timeout=1h HTTP/1.1\r\nHost: pod\r\n\r\n").unwrap();
    wait_for_value(rig.node(), "sluice_drain_held", 1);
    proxy.signal(Signal::SIGTERM);
    drop(caller);
    assert!(proxy.wait().success());
}

#[test]
fn a_minimum_that_equals_the_timeout_leaves_time_to_count_connections() {
    let rig = Rig::<1>::new();
    let _proxy = rig.start();
    let pod = rig.pod(0, 2);
    rig.apply(&rig.service(0), &[pod.terminating(), rig.pod(0, 3)]);
    assert_outcome(rig.hook(&pod, "min=3s&timeout=3s&flows=closed"), "drained");
}

#[test]
fn a_stale_watch_of_the_peers_alone_shows_in_the_metric() {
    let rig = Rig::<1>::new();
    let api = sluice_lab::StubApi::start(rig.lab());
    api.apply(&[rig.node().object()]);
    let _proxy = rig
        .node()
        .sluice(&api)
        .arg(format!("--drain-peers=default/{}", rig.peers().name()))
        .start();
    let staleness = || Scrape::of(rig.node()).value("sluice_watch_stale_seconds");
    let mut slices = rig.peers().peer_slices([rig.node()]);
    api.apply(&slices);
    wait_for_eq("current watches", staleness, Some(0.0));
    let good = std::mem::replace(&mut slices[0]["endpoints"], json!("unreadable"));
    api.apply(&slices);
    wait_for("a stale watch", staleness, |&it| it > Some(0.0));
    slices[0]["endpoints"] = good;
    api.apply(&slices);
    wait_for_eq("current watches", staleness, Some(0.0));
}

/// Taken for a load balancer, the pod would be awaited for four of its intervals and a second more.
#[test]
fn a_pod_that_asks_a_health_port_twice_does_not_hold_a_drain_to_its_timeout() {
    let rig = Rig::<1>::new();
    let _proxy = rig.sluice(0).arg("--drain-unprobed-wait=3s").start();
    let (web, stray) = (rig.service(0).external_local(), rig.node().pod("stray"));
    let (old, new) = (rig.pod(0, 20), Endpoint::new(PODS.pair(200), "elsewhere"));
    rig.apply(&web, &[old.clone(), new.clone()]);

    let ask = || stray.get(rig.node().at(V4, web.health_port()), "/").ok().map(|it| it.status);
    wait_for_eq("the health port", ask, Some(200));
    // The gap between the two requests is the input of this test.
    thread::sleep(Duration::from_secs(2));
    assert_eq!(ask(), Some(200));

    rig.apply(&web, &[old.terminating(), new]);
    assert_outcome(rig.hook(&old, "timeout=5s"), "unconfirmed");
}
