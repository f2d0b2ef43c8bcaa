//! What happens to one client, or what it does, ejects nothing for the others.

use std::iter::repeat_n;
use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use sluice_lab::Family::V4;
use sluice_lab::{Host, Outcome, Pod, Probe, Protocol, Source, wait_for};

use super::super::{assert_none_failed, tcp};
use super::wire::{RST_ACK, RawSocket, SYN};
use super::{Case, ICMP, RESET, assert_none_ejected, observe, side_by_side, total};
use crate::support::Site;

const VERDICTS: [&str; 3] = ["drop", RESET, ICMP];

/// As a network plugin does it, on the pod's node. So a node always reaches its own pods.
fn deny(case: &Case, client: &Host, pod: &Pod, verdict: &str) {
    let rule = format!("ip saddr {} ip daddr {} {verdict}", client.ip(V4), pod.ip(V4));
    case.filter(pod.node(), "forward", &rule);
}

#[test]
fn a_policy_that_denies_one_client_ejects_nothing() {
    let site = Site::new();
    let (node, [one, _, far]) = (site.node(), &site.pods);
    let (other, denied) = (node.pod("other"), node.pod("denied"));
    let pods = [far, &site.lab.nodes[1].pod("farther"), one];
    let mut cases = Vec::new();
    for verdict in VERDICTS {
        for (denying, denies_probes, is_idle) in [
            (3, false, false),
            (3, false, true),
            (3, true, false),
            (3, true, true),
            (1, false, false),
            (1, false, true),
            (1, true, false),
        ] {
            let case = Case::new(cases.len() as u16 + 1, &pods);
            pods[..denying].iter().for_each(|pod| deny(&case, &denied, pod, verdict));
            pods.iter().filter(|_| denies_probes).for_each(|pod| deny(&case, node, pod, verdict));
            site.manifests.apply(&case.objects());
            cases.push((case, is_idle, denying == 1 && is_idle));
        }
    }
    let proxy = site.start(&[]);
    // These go on until the end: without them, some cases cannot be told from a crash.
    let in_use = cases.iter().filter(|(_, is_idle, _)| !is_idle);
    let busy =
        Vec::from_iter(in_use.map(|(case, ..)| other.load(tcp(case.service.cluster_ip(V4)), 20)));
    busy[0].wait_for_more(20);
    side_by_side(&cases, |(case, is_idle, is_ambiguous)| {
        let to = case.service.cluster_ip(V4);
        // UDP has no probes, so only another client can tell one endpoint's policy from its crash.
        let ask = |client: &Host, rate| client.load(Probe::new(Protocol::Udp, to), rate);
        let _datagrams =
            [(!is_idle).then(|| ask(&other, 15)), (!is_ambiguous).then(|| ask(&denied, 2))];
        observe(&denied.load(tcp(to).timeout(Duration::from_millis(2500)), 3));
    });
    assert_none_ejected(&proxy, node);
    busy.into_iter().for_each(|it| assert_none_failed(&it.stop()));
}

#[test]
fn a_crash_is_ejected_and_returns_although_a_policy_denies_the_nodes_probes() {
    let cases = [("drop", RESET), ("drop", "drop"), (RESET, RESET), (ICMP, RESET)];
    side_by_side(cases, |(verdict, crash)| {
        let site = Site::new();
        let (node, far) = (site.node(), &site.pods[2]);
        let pods = [far, &site.lab.nodes[1].pod("farther")];
        let case = Case::new(1, &pods);
        pods.iter().for_each(|pod| deny(&case, node, pod, verdict));
        site.manifests.apply(&case.objects());
        let _proxy = site.start(&[]);
        let load = site.pods[0].load(tcp(case.service.cluster_ip(V4)), 20);
        load.wait_for_more(10);

        case.filter(far, "input", crash);
        let what = format!("a crash ({crash}) behind a policy ({verdict})");
        wait_for(&what, || total(node, "ejected_endpoints"), |&it| it == 1.0);
        case.unfilter(far);
        wait_for(
            &format!("the end of {what}"),
            || total(node, "ejected_endpoints"),
            |&it| it == 0.0,
        );
        let now = Instant::now();
        wait_for("its share", || load.samples().since(now).tally(), |it| it.pods().len() == 2);
        assert_none_failed(&load.stop());
        assert_eq!(total(node, "ejections_total"), 1.0, "{what}");
    });
}

#[test]
fn a_scan_a_flood_and_forged_resets_eject_nothing() {
    let site = Site::new();
    let (node, [one, two, far]) = (site.node(), &site.pods);
    let (pods, rogue) = ([one, two, far], node.pod("rogue"));
    let [scanned, flooded, unanswered, forged] = [1, 2, 3, 4].map(|it| Case::new(it, &pods));
    for case in [&unanswered, &forged] {
        let rule = format!("ip saddr {} drop", rogue.ip(V4));
        pods.iter().for_each(|pod| case.filter(pod, "input", &rule));
    }
    // The flood's handshakes stay half open.
    let flooded_ip = flooded.service.cluster_ip(V4).ip();
    rogue.nft(&format!("table ip deaf {{ chain in {{ type filter hook input priority 0; ip saddr {flooded_ip} drop; }}; }}"));
    let cases = [&scanned, &flooded, &unanswered, &forged];
    site.manifests.apply(&cases.map(Case::objects).concat());
    let proxy = site.start(&[]);

    // A packet to its own address would not leave the pod.
    let forger = RawSocket::open(&node.pod("accomplice"));
    let (raw, from) = (RawSocket::open(&rogue), rogue.ip(V4));
    let address = |case: &Case| case.service.cluster_ip(V4);
    thread::scope(|scope| {
        let ports = (1..=200).cycle().take(3000);
        let scan = ports.map(|port| SocketAddr::new(address(&scanned).ip(), port));
        scope.spawn(|| raw.send_syns(from, scan, 500));
        for to in [address(&flooded), address(&unanswered)] {
            // The second round repeats the SYNs of the first.
            let raw = &raw;
            scope.spawn(move || (0..3).for_each(|_| raw.send_syns(from, repeat_n(to, 2000), 1000)));
        }
        for port in 2000..2300 {
            let client = SocketAddr::new(from, port);
            raw.send(client, address(&forged), SYN);
            pods.iter().for_each(|pod| forger.send(pod.at(V4, forged.port), client, RST_ACK));
            thread::sleep(Duration::from_millis(20));
        }
    });
    // The rules have believed the resets, and the daemon has not.
    let rescues = node.nft("list set ip sluice failover-rescues");
    assert!(rescues.contains("established"), "{rescues}");
    assert_none_ejected(&proxy, node);
    for case in cases {
        let tally = node.tally(tcp(address(case)), 60);
        assert_eq!((tally.failures(), tally.pods().len()), (0, 3), "{tally:?}");
    }
}

#[test]
fn a_client_that_reuses_one_source_port_is_balanced_pinned_and_rescued() {
    let site = Site::new();
    let (node, [one, two, far]) = (site.node(), &site.pods);
    let plain = Case::new(1, &[one, two, far]);
    let sticky = Case::new(2, &[one, two, far]).with(|it| it.affinity(600));
    site.manifests.apply(&[plain.objects(), sticky.objects()].concat());
    let (proxy, client) = (site.start(&[]), node.pod("client"));
    let tally = |case: &Case| client.tally(tcp(case.service.cluster_ip(V4)).from_port(4000), 60);
    assert_eq!((tally(&plain).pods().len(), tally(&sticky).pods().len()), (3, 1));
    assert_none_ejected(&proxy, node);

    // Without ejections, the refusing endpoint is met again and again.
    proxy.kill();
    plain.filter(one, "input", RESET);
    let rescued = tally(&plain);
    assert_eq!((rescued.failures(), rescued.pods()), (0, vec!["far", "two"]), "{rescued:?}");

    // An attempt that every endpoint has refused leaves records behind.
    [two, far].iter().for_each(|pod| plain.filter(pod, "input", RESET));
    let probe = tcp(plain.service.cluster_ip(V4)).from_port(4000);
    assert_eq!([(); 3].map(|()| client.send(probe)), [const { Outcome::Refused }; 3]);
    [one, two, far].iter().for_each(|pod| plain.unfilter(pod));
    let recovered = tally(&plain);
    assert_eq!((recovered.failures(), recovered.pods().len()), (0, 3), "{recovered:?}");
}
