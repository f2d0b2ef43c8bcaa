//! Splits, weights and slow start, and the examples of the manual.

mod examples;
mod hashing;

use std::collections::BTreeMap;

use serde_json::{Value, json};
use sluice_lab::Family::{V4, V6};
use sluice_lab::addresses::PODS;
use sluice_lab::{Endpoint, Family, Pod, Protocol, Service, Source, Tally, wait_for};

use crate::events::{uid, wait_for_events};
use crate::inspect::ask;
use crate::support::{Cluster, Site, patient};

fn named(pods: &[Pod]) -> Vec<Endpoint> {
    pods.iter().map(|pod| pod.ready().of_pod(pod.name())).collect()
}

/// Asserts that only these pods have answered, each within five standard deviations of its
/// percentage. The unit tests hold the slots to the closer bound.
#[track_caller]
fn assert_shares(tally: &Tally, percents: &[(&str, f64)]) {
    let (counts, total) = (tally.by_pod(), tally.total() as f64);
    assert_eq!(tally.failures(), 0, "{tally:?}");
    assert_eq!(counts.len(), percents.len(), "{counts:?}");
    for (pod, percent) in percents {
        let (share, count) = (percent / 100.0, counts.get(pod).map_or(0.0, |&it| it as f64));
        let tolerance = 5.0 * (total * share * (1.0 - share)).sqrt();
        assert!(
            (count - total * share).abs() <= tolerance,
            "{pod} is not at {percent}%: {counts:?}"
        );
    }
}

/// The endpoints of the first route in an explanation, by address.
fn endpoints(answer: &Value) -> BTreeMap<String, Value> {
    let all = answer["frontends"][0]["routes"][0]["endpoints"].as_array().unwrap();
    all.iter().map(|it| (it["address"].as_str().unwrap().into(), it.clone())).collect()
}

#[test]
fn a_split_holds_under_each_policy_and_never_makes_a_service_fail() {
    let cluster = Cluster::shared();
    let (outside, [a, b]) = (&cluster.lab.client, &cluster.lab.nodes);
    let pods =
        [a.pod("web-1"), a.pod("web-canary-1"), b.pod("web-canary-2"), b.pod("web-canary-b")];
    let (web, all) = (cluster.service("split").external_local(), named(&pods));
    let inside = |count| a.tally(patient(Protocol::Udp, web.cluster_ip(V6)), count);
    let split = |value, endpoints: &[_]| {
        cluster.apply(&web.clone().annotated("sluice/split", value), endpoints)
    };

    split("web-canary-=10, web-canary-b=30", &all);
    let shares =
        [("web-1", 60.0), ("web-canary-1", 5.0), ("web-canary-2", 5.0), ("web-canary-b", 30.0)];
    assert_shares(&inside(2000), &shares);
    let local = outside.tally(patient(Protocol::Tcp, a.at(V4, web.node_port())), 1000);
    assert_shares(&local, &[("web-1", 85.7), ("web-canary-1", 14.3)]);

    split("web-canary-=0", &all);
    assert_shares(&inside(200), &[("web-1", 100.0)]);
    split("web-canary-=0", &[all[0].terminating(), all[1].clone(), all[2].clone()]);
    assert_shares(&inside(200), &[("web-canary-1", 50.0), ("web-canary-2", 50.0)]);
    split("web-canary-=20", &[all[0].terminating(), all[1].terminating()]);
    assert_shares(&inside(1000), &[("web-1", 80.0), ("web-canary-1", 20.0)]);
}

#[test]
fn a_split_divides_among_the_endpoints_that_topology_hints_prefer() {
    let site = Site::new();
    site.manifests.apply(&[site.node_in("east")]);
    let web = Service::new("web", 1).annotated("sluice/split", "two=20");
    let _proxy = site.sluice().start();
    let tally = |zones: [&str; 3]| {
        let hinted =
            |(it, zone): (Endpoint, _)| it.with(json!({"hints": {"forZones": [{"name": zone}]}}));
        let endpoints = Vec::from_iter(named(&site.pods).into_iter().zip(zones).map(hinted));
        site.apply(&web.objects(&endpoints));
        site.node().tally(patient(Protocol::Tcp, web.cluster_ip(V4)), 600)
    };
    assert_shares(&tally(["east", "east", "west"]), &[("one", 80.0), ("two", 20.0)]);
    assert_shares(&tally(["east", "west", "west"]), &[("one", 100.0)]);
    assert_shares(&tally(["west", "east", "west"]), &[("two", 100.0)]);
}

#[test]
fn a_bad_annotation_gets_an_event_and_the_others_still_apply() {
    let cluster = Cluster::shared();
    let node = &cluster.lab.nodes[0];
    let pods = [node.pod("web-1"), node.pod("web-canary-1")];
    let web = cluster.service("typo").annotated("sluice/balance", "sticky");
    cluster.apply(&web.clone().annotated("sluice/split", "Web-Canary- = 20 %"), &named(&pods));

    let tally = node.tally(patient(Protocol::Tcp, web.cluster_ip(V4)), 1000);
    assert_shares(&tally, &[("web-1", 80.0), ("web-canary-1", 20.0)]);
    let api = &cluster.control_plane;
    let event = wait_for_events(api, &uid(api, &web), "InvalidField", 1).remove(0);
    let expected = r#"[sluice/balance] is skipped: "sticky" is unknown; use random, source-hash or flow-hash; for example sluice/balance: "source-hash""#;
    assert!(
        event["type"] == "Warning" && event["message"].as_str().unwrap().contains(expected),
        "{event}"
    );
}

#[test]
fn a_weight_comes_from_the_api_server_and_an_edit_of_it_alone_counts() {
    let cluster = Cluster::shared();
    let node = &cluster.lab.nodes[0];
    let ([small, large], web) =
        (["small", "large"].map(|it| node.pod(it)), cluster.service("weights"));
    cluster.apply(&web, &[small.ready()]);
    let mut slice = web.slice(&format!("{}-large", web.name()), V4, &[large.ready()]);
    for (weight, percent) in [("3", 75.0), ("9", 90.0)] {
        slice["metadata"]["annotations"] = json!({"sluice/weight": weight});
        cluster.control_plane.apply(std::slice::from_ref(&slice));
        cluster.settle();
        let tally = node.tally(patient(Protocol::Tcp, web.cluster_ip(V4)), 600);
        assert_shares(&tally, &[("small", 100.0 - percent), ("large", percent)]);
    }
}

#[test]
fn a_pin_outranks_a_share_until_the_share_is_zero() {
    let site = Site::new();
    let (node, web) = (site.node(), Service::new("web", 1).affinity(600));
    let split = |value| {
        site.apply(&web.clone().annotated("sluice/split", value).objects(&named(&site.pods[..2])))
    };
    let _proxy = site.sluice().start();
    let pods = || node.tally(patient(Protocol::Tcp, web.cluster_ip(V4)), 30).pods().concat();
    for (value, pod) in [("one=100", "one"), ("one=1", "one"), ("one=0", "two"), ("one=99", "two")]
    {
        split(value);
        assert_eq!(pods(), pod, "{value}");
    }
}

#[test]
fn an_endpoint_whose_share_is_too_small_for_a_slot_keeps_its_clients() {
    let site = Site::new();
    let (node, web) = (site.node(), Service::new("web", 1).only(V4).affinity(600));
    let web = web.protocols(&[Protocol::Tcp]).annotated("sluice/split", "one=1");
    let _proxy = site.sluice().start();
    let pods = || node.tally(patient(Protocol::Tcp, web.cluster_ip(V4)), 10).pods().concat();
    site.apply(&web.objects(&named(&site.pods[..1])));
    assert_eq!(pods(), "one");

    // With these, the group has more endpoints than its 41 slots.
    let absent = |number| Endpoint::new(PODS.pair(number), "far").of_pod("one");
    let mut endpoints = named(&site.pods[..2]);
    endpoints.extend((20_000..20_200).map(absent));
    site.apply(&web.objects(&endpoints));
    let slots = || node.nft("list map ip sluice address-backends");
    wait_for("its slot to go", slots, |it| !it.contains(&format!("{} ", site.pods[0].ip(V4))));
    assert_eq!(pods(), "one");
}

#[test]
fn the_loopback_relay_follows_the_split() {
    let site = Site::new();
    let web = Service::new("web", 1).exposed().annotated("sluice/split", "two=10");
    site.manifests.apply_service(&web, &named(&site.pods[..2]));
    let _proxy = site.start(&["--nodeport-addresses=localhost"]);
    let probe = patient(Protocol::Tcp, (V4.loopback(), web.node_port()).into());
    wait_for("the relay", || site.node().send(probe), |it| it.pod().is_some());
    assert_shares(&site.node().tally(probe, 600), &[("one", 90.0), ("two", 10.0)]);
}

#[test]
fn a_weight_of_zero_takes_connections_only_when_nothing_else_can() {
    let site = Site::new();
    let (node, [one, two, _], web) = (site.node(), &site.pods, Service::new("web", 1));
    let mut spare = web.slice("spare", V4, &[two.ready()]);
    spare["metadata"]["annotations"] = json!({"sluice/weight": "0"});
    site.manifests.apply(&[web.objects(&[one.ready()]), vec![spare]].concat());
    let _proxy = site.start(&[]);
    let tally = || node.tally(crate::failover::tcp(web.cluster_ip(V4)), 50);
    assert_shares(&tally(), &[("one", 100.0)]);
    let explained = endpoints(&ask(node, &["explain", &web.cluster_ip(V4).to_string()]));
    let spare = &explained[&two.at(V4, 8080).to_string()];
    assert_eq!((&spare["percent"], &spare["reason"]), (&json!(0.0), &json!("sluice/weight is 0")));

    one.stop();
    assert_shares(&tally(), &[("two", 100.0)]);
}

#[test]
fn a_ramp_ends_by_itself_and_fails_no_connection() {
    let site = Site::new();
    let (node, [one, two, _]) = (site.node(), &site.pods);
    let web = Service::new("web", 1).annotated("sluice/slow-start", "2s");
    site.manifests.apply_service(&web, &[one.ready(), two.unready()]);
    let _proxy = site.sluice().start();
    let traffic = Family::ALL.map(|it| node.traffic(patient(Protocol::Tcp, web.cluster_ip(it))));

    site.apply(&web.slices(&[one.ready(), two.ready()]));
    let share = || {
        let explained = endpoints(&ask(node, &["explain", &web.cluster_ip(V4).to_string()]));
        explained[&two.at(V4, 8080).to_string()]["percent"].clone()
    };
    wait_for("a full share", share, |it| it == 50.0);
    assert!(traffic.into_iter().all(|it| it.stop().failures() == 0));
    let tally = node.tally(patient(Protocol::Tcp, web.cluster_ip(V6)), 400);
    assert_shares(&tally, &[("one", 50.0), ("two", 50.0)]);
}

#[test]
fn a_hand_over_continues_a_ramp_and_a_restart_begins_none() {
    let site = Site::new();
    let (node, [one, two, _]) = (site.node(), &site.pods);
    let web = Service::new("web", 1).annotated("sluice/slow-start", "1h");
    site.manifests.apply_service(&web, &[one.ready()]);
    let old = site.sluice().start();
    let tally = || node.tally(patient(Protocol::Tcp, web.cluster_ip(V4)), 600);
    site.apply(&web.slices(&[one.ready(), two.ready()]));
    assert_shares(&tally(), &[("one", 90.9), ("two", 9.1)]);

    let new = site.sluice().spawn();
    let written = new.wait_for_log("the rules are in force");
    assert!(written.contains("operations=0 "), "{written}");
    assert_shares(&tally(), &[("one", 90.9), ("two", 9.1)]);

    drop((old, new));
    let _proxy = site.start(&[]);
    assert_shares(&tally(), &[("one", 50.0), ("two", 50.0)]);
}
