//! Many endpoints, many Services and many attempts that fail at once.

use std::iter::repeat_n;
use std::time::Duration;

use sluice_lab::Family::V4;
use sluice_lab::addresses::PODS;
use sluice_lab::{DEADLINE, Endpoint, Protocol, Service, Source, wait_for, wait_within};

use super::super::{assert_none_failed, fail, mend, metric, tcp, wait_for_ejected};
use super::wire::RawSocket;
use super::{Case, RESET, ip, side_by_side, total};
use crate::support::Site;

#[test]
fn most_of_a_thousand_endpoints_fail() {
    side_by_side([RESET, "drop"], |fault| {
        let site = Site::new();
        let (node, far) = (site.node(), &site.pods[2]);
        // One pod answers for all of 10.244.128.0/22, of which the first 128 stay well.
        let mut case = Case::new(1, &[far]).with(|it| it.only(V4));
        let endpoint = |number: u32| Endpoint::new(PODS.pair(128 * 256 + number), "node-b");
        case.endpoints = (1..=1000).map(endpoint).collect();
        for (host, next) in [(&**node, far.node()), (far.node(), far)] {
            ip(
                host,
                &format!(
                    "route add 10.244.128.0/22 via {} dev {} onlink",
                    next.ip(V4),
                    if next.name() == "far" { "pod2" } else { "eth0" }
                ),
            );
        }
        far.nft(&format!(
            "table ip aliases {{ chain in {{ type nat hook prerouting priority 0; dnat to {}; }}; }}",
            far.ip(V4)
        ));
        site.manifests.apply(&case.objects());
        let _proxy = site.sluice().start();
        let load = site.pods[0]
            .load(tcp(case.service.cluster_ip(V4)).timeout(Duration::from_secs(10)), 50);
        load.wait_for_more(20);

        case.filter(far, "input", &format!("ct original ip daddr != 10.244.128.0/25 {fault}"));
        wait_for("many to be ejected", || total(node, "ejected_endpoints"), |&it| it >= 100.0);
        case.unfilter(far);
        wait_for("all to return", || total(node, "ejected_endpoints"), |&it| it == 0.0);
        assert_none_failed(&load.stop());
    });
}

#[test]
fn two_hundred_services_lose_an_endpoint_at_once() {
    let site = Site::new();
    let (node, [one, two, _]) = (site.node(), &site.pods);
    let service = |it| Service::new(&format!("web-{it}"), it).only(V4).protocols(&[Protocol::Tcp]);
    let services = Vec::from_iter((1..=200).map(service));
    let objects = services.iter().flat_map(|it| it.objects(&[one.ready(), two.ready()]));
    site.manifests.apply(&Vec::from_iter(objects));
    let (_proxy, client) = (site.sluice().start(), node.pod("client"));

    fail(one, RESET);
    let round = || {
        side_by_side(services.chunks(20), |services| {
            for service in services {
                assert_eq!(client.send(tcp(service.cluster_ip(V4))).pod(), Some("two"));
            }
        });
        metric(node, "ejected_endpoints", "refused")
    };
    wait_within(3 * DEADLINE, "every Service to eject it", round, |&it| it == 200.0);
    mend(one);
    wait_for_ejected(node, "refused", 0);
}

#[test]
fn syncs_and_other_services_go_on_during_a_flood_of_refused_attempts() {
    let site = Site::new();
    let (node, [one, two, far]) = (site.node(), &site.pods);
    let (refusing, other) = (Case::new(1, &[one, two]), Case::new(2, &[one, far]));
    [one, two].iter().for_each(|pod| refusing.filter(pod, "input", RESET));
    site.manifests.apply(&[refusing.objects(), other.objects()].concat());
    let (_proxy, flooder) = (site.start(&[]), node.pod("flooder"));
    let load = node.load(tcp(other.service.cluster_ip(V4)), 20);

    std::thread::scope(|scope| {
        let attempts = repeat_n(refusing.service.cluster_ip(V4), 30_000);
        scope.spawn(|| RawSocket::open(&flooder).send_syns(flooder.ip(V4), attempts, 10_000));
        wait_for_ejected(node, "refused", 2);
        other.filter(far, "input", RESET);
        wait_for_ejected(node, "refused", 3);
        for _ in 0..3 {
            site.apply(&[]);
        }
    });
    assert_none_failed(&load.stop());
}
