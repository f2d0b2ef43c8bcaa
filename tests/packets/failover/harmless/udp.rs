//! A UDP server that owes no answer is not ejected for giving none.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use sluice_lab::Family::V4;
use sluice_lab::{Connection, Host, Probe, Protocol, Source, wait_for};

use super::super::tcp;
use super::{Case, ICMP, OBSERVATION, assert_none_ejected, observe, side_by_side};
use crate::support::Site;

/// Makes the pods keep quiet about the datagrams that [`stream`] sends, which are the longer ones.
const ONE_WAY: &str = "udp length > 12";

fn open_flows(client: &Host, case: &Case) -> Vec<Connection> {
    Vec::from_iter(
        (0..40).map(|_| client.connect(Protocol::Udp, case.service.cluster_ip(V4)).unwrap()),
    )
}

fn stream(flows: &[Connection], time: Duration) {
    let began = Instant::now();
    while began.elapsed() < time {
        // A send reports the ICMP error that an earlier one has caused.
        flows.iter().for_each(|flow| _ = flow.socket().send(b"requests:1|c"));
        std::thread::sleep(Duration::from_millis(100));
    }
}

#[test]
fn one_way_traffic_keeps_all_its_endpoints() {
    let site = Site::new();
    let (node, [one, two, far]) = (site.node(), &site.pods);
    let (sender, asker) = (node.pod("sender"), node.pod("asker"));
    let cases = [1, 2, 3, 4].map(|number| Case::new(number, &[one, two, far]));
    let [_, closed, beside_asker, beside_tcp] = &cases;
    closed.filter(one, "input", &format!("{ONE_WAY} {ICMP}"));
    for case in &cases {
        site.pods.iter().for_each(|pod| case.filter(pod, "input", &format!("{ONE_WAY} drop")));
        site.manifests.apply(&case.objects());
    }
    let proxy = site.start(&[]);

    // A single flow is answered by one endpoint, while the others answer nobody.
    let mut answered = [beside_asker, beside_tcp].map(|case| open_flows(&asker, case).remove(0));
    let _connections = sender.load(tcp(beside_tcp.service.cluster_ip(V4)), 5);
    let flows = Vec::from_iter(cases.iter().flat_map(|case| open_flows(&sender, case)));
    let began = Instant::now();
    while began.elapsed() < OBSERVATION {
        stream(&flows, Duration::from_millis(200));
        answered.iter_mut().for_each(|flow| _ = flow.exchange());
    }
    assert_none_ejected(&proxy, node);
    side_by_side(&cases, |case| {
        let mut flows = open_flows(&sender, case);
        let pods = BTreeSet::from_iter(
            flows.iter_mut().filter_map(|it| it.exchange().pod().map(str::to_owned)),
        );
        assert_eq!(pods.len(), 3);
    });
}

/// As with media streams, or the keep-alives of a tunnel. Such a session breaks if it moves.
#[test]
fn a_session_that_is_answered_only_at_its_start_stays_with_its_endpoint() {
    let site = Site::new();
    let (node, [one, two, _]) = (site.node(), &site.pods);
    let (sender, asker) = (node.pod("sender"), node.pod("asker"));
    let case = Case::new(1, &[one, two]);
    [one, two].iter().for_each(|pod| case.filter(pod, "input", &format!("{ONE_WAY} drop")));
    site.manifests.apply(&case.objects());
    let proxy = site.start(&[]);

    let mut flows = open_flows(&sender, &case);
    let before = Vec::from_iter(flows.iter_mut().map(Connection::exchange));
    let served = || {
        stream(&flows, Duration::from_millis(500));
        node.nft("list set ip sluice failover-served")
    };
    wait_for("the handshakes to be forgotten", served, |it| !it.contains("elements"));
    // A suspicion lasts as long after its last report.
    stream(&flows, OBSERVATION);
    let probe = Probe::new(Protocol::Udp, case.service.cluster_ip(V4)).from_port(4000);
    let answered = asker.load(probe, 2);
    std::thread::scope(|scope| {
        scope.spawn(|| stream(&flows, OBSERVATION));
        observe(&answered);
    });
    assert_none_ejected(&proxy, node);
    assert_eq!(Vec::from_iter(flows.iter_mut().map(Connection::exchange)), before);
}
