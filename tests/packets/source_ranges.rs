//! `loadBalancerSourceRanges`.

use std::{thread, time::Duration};

use serde_json::json;
use sluice_lab::{
    Family::{self, V4, V6},
    Frontend::*,
    Outcome, Probe, Protocol, Service, Source,
    addresses::{CLIENTS, LAN},
};

use crate::support::{
    Expect::{Masqueraded, Silent},
    Site, assert_routes, patient,
};

/// Clients on both sides of the ranges' edges, by their place in [`CLIENTS`].
const PLACES: [u32; 6] = [15, 16, 31, 32, 255, 256];

/// The range of `2^bits` clients around `place`. Its host bits are not cleared.
fn range(family: Family, place: u32, bits: u8) -> String {
    format!("{}/{}", CLIENTS.nth(family, place), family.pick(32, 128) - bits)
}

fn both(ranges: &[(u32, u8)]) -> Vec<String> {
    ranges.iter().flat_map(|&(place, bits)| Family::ALL.map(|it| range(it, place, bits))).collect()
}

fn guarded(number: u16, ranges: &[String]) -> Service {
    let service = Service::new(&format!("guarded-{number}"), number).exposed();
    service.with(json!({"spec": {"loadBalancerSourceRanges": ranges}}))
}

#[test]
fn they_admit_exactly_the_listed_sources_and_never_fail_open() {
    let site = Site::new();
    let (outside, pod) = (&site.lab.client, &site.pods[0]);
    let texts = |texts: &[&str]| Vec::from_iter(texts.iter().map(|&it| it.to_owned()));
    let padded = both(&[(16, 4)]).iter().map(|range| format!(" {range}  ")).collect::<Vec<_>>();
    let rows: [(_, _, [&[u32]; 2]); _] = [
        ("none", Vec::new(), [&PLACES; 2]),
        ("everything", texts(&["0.0.0.0/0", "::/0"]), [&PLACES; 2]),
        ("one", both(&[(16, 4)]), [&[16, 31]; 2]),
        ("single addresses", both(&[(15, 0), (256, 0)]), [&[15, 256]; 2]),
        ("nested", both(&[(16, 4), (0, 8), (32, 0)]), [&PLACES[..5]; 2]),
        ("overlapping", both(&[(16, 4), (20, 4), (31, 5)]), [&[15, 16, 31]; 2]),
        ("adjacent", both(&[(16, 4), (32, 4)]), [&[16, 31, 32]; 2]),
        ("padded", padded, [&[16, 31]; 2]),
        ("only IPv4", vec![range(V4, 16, 4)], [&[16, 31], &[]]),
        ("only IPv6", texts(&["::/0"]), [&[], &PLACES]),
        ("one unusable", [texts(&["office"]), both(&[(32, 0)])].concat(), [&[32]; 2]),
        ("all unusable", texts(&["office", "", "198.18.0.0/33"]), [&[]; 2]),
    ];
    for (number, (_, ranges, _)) in (1..).zip(&rows) {
        site.manifests.apply_service(&guarded(number, ranges), &[pod.ready()]);
    }
    let _proxy = site.start(&[]);

    let check = |service: &Service, family, place, protocol, admitted| {
        let to = service.load_balancer(family);
        let (probe, expected) = match admitted {
            true => {
                (patient(protocol, to), Outcome::answered("one", site.node().pod_gateway(family)))
            }
            false => (Probe::new(protocol, to), Outcome::Silent),
        };
        let probe = probe.from(CLIENTS.nth(family, place));
        assert_eq!(outside.send(probe), expected, "{probe}");
    };
    thread::scope(|scope| {
        for (number, (what, ranges, admitted)) in (1..).zip(&rows) {
            for (family, admitted) in [V4, V6].into_iter().zip(admitted) {
                for (place, protocol) in
                    PLACES.into_iter().flat_map(|it| Protocol::ALL.map(|p| (it, p)))
                {
                    let service = guarded(number, ranges);
                    let work =
                        move || check(&service, family, place, protocol, admitted.contains(&place));
                    thread::Builder::new().name((*what).into()).spawn_scoped(scope, work).unwrap();
                }
            }
        }
    });
}

#[test]
fn an_edit_neither_stops_a_listed_client_nor_lets_another_in() {
    let site = Site::new();
    let outside = &site.lab.client;
    let edits = [both(&[(16, 4)]), both(&[(0, 8)]), both(&[(20, 0), (64, 4)]), both(&[(0, 5)])];
    let web = guarded(1, &edits[0]);
    site.manifests.apply_service(&web, &[site.pods[0].ready()]);
    let _proxy = site.start(&[]);

    let listed = Family::ALL.map(|family| {
        outside.traffic(
            patient(Protocol::Tcp, web.load_balancer(family)).from(CLIENTS.nth(family, 20)),
        )
    });
    // A handshake needs no process, so one that is let through is over at once.
    let unlisted = Family::ALL.map(|family| {
        let probe = Probe::new(Protocol::Tcp, web.load_balancer(family)).timeout(Duration::ZERO);
        outside.traffic(probe.from(CLIENTS.nth(family, 256)))
    });
    for ranges in edits.iter().cycle().take(40) {
        site.apply(&[guarded(1, ranges).object()]);
        listed.iter().chain(&unlisted).for_each(|traffic| traffic.wait_for_more(2));
    }
    for tally in listed.map(|traffic| traffic.stop()) {
        assert_eq!(tally.failures(), 0, "{tally:?}");
    }
    for tally in unlisted.map(|traffic| traffic.stop()) {
        assert_eq!(Vec::from_iter(tally.0.keys()), [&Outcome::Silent], "{tally:?}");
    }
}

#[test]
fn a_node_that_holds_the_address_may_use_it_if_the_node_is_listed() {
    let site = Site::new();
    let (node, pod) = (site.node(), &site.pods[0]);
    let _proxy = site.start(&[]);
    for family in Family::ALL {
        node.add_address(guarded(1, &[]).load_balancer(family).ip());
    }
    let lan = Family::ALL.map(|family| LAN.net(family).to_string());
    let routed = Masqueraded(&[pod]);
    for (ranges, expect) in [(&lan[..], routed), (&both(&[(0, 8)]), Silent)] {
        let web = guarded(1, ranges);
        site.apply(&web.objects(&[pod.ready()]));
        assert_routes(
            node,
            &web,
            &[
                (node, &[LoadBalancer], expect),
                (&site.pods[1], &[LoadBalancer], Silent),
                (&site.pods[1], &[ExternalIp, NodePort], routed),
            ],
        );
    }
}

/// Some controllers publish the ClusterIP as the load balancer's address.
#[test]
fn they_guard_a_load_balancer_whose_address_is_the_cluster_ip() {
    let site = Site::new();
    let (outside, pod) = (&site.lab.client, &site.pods[0]);
    let web =
        guarded(1, &Family::ALL.map(|family| ipnet::IpNet::from(outside.ip(family)).to_string()));
    let ingress = Family::ALL.map(|family| json!({"ip": web.cluster_ip(family).ip()}));
    let web = web.with(json!({"status": {"loadBalancer": {"ingress": ingress}}}));
    site.manifests.apply_service(&web, &[pod.ready()]);
    let _proxy = site.start(&[]);
    assert_routes(
        site.node(),
        &web,
        &[(outside, &[ClusterIp], Masqueraded(&[pod])), (&site.pods[1], &[ClusterIp], Silent)],
    );
}
