//! Where no endpoint can take a connection, the client still learns of it soon.

use std::net::SocketAddr;
use std::time::Duration;

use sluice_lab::{Family, Host, Outcome, Service, Source};

use super::super::{tcp, use_exponential_syn_timers};
use super::{Case, ICMP, RESET, side_by_side};
use crate::support::Site;

#[test]
fn a_single_endpoint_refuses_at_the_first_syn_and_a_single_local_one_at_the_second() {
    let site = Site::new();
    let (node, [one, _, far]) = (site.node(), &site.pods);
    let (_proxy, pod) = (site.start(&[]), node.pod("client"));
    for (number, refusal) in [(1, RESET), (3, ICMP)] {
        let single = Case::new(number, &[far]).with(Service::exposed);
        let local = Case::new(number + 1, &[one, far]).with(Service::external_local);
        site.apply(&[single.objects(), local.objects()].concat());
        single.filter(far, "input", refusal);
        local.filter(one, "input", refusal);
        for family in Family::ALL {
            for (client, to) in [
                (&*pod, single.service.cluster_ip(family)),
                (&site.lab.client, node.at(family, single.service.node_port())),
            ] {
                assert_eq!(refusal_and_syns(client, to), (Outcome::Refused, 1), "{to}: {refusal}");
            }
            // Pods have a choice at this frontend, and the rules cannot tell who sent a failed SYN.
            for to in
                [node.at(family, local.service.node_port()), local.service.load_balancer(family)]
            {
                let (outcome, syns) = refusal_and_syns(&site.lab.client, to);
                assert!(outcome == Outcome::Refused && syns <= 2, "{to}: {outcome:?} after {syns}");
            }
        }
    }
}

/// The outcome of one connection, and how many SYNs it took.
pub(super) fn refusal_and_syns(client: &Host, to: SocketAddr) -> (Outcome, u32) {
    client.nft("table inet syns { chain out { type filter hook output priority -300; tcp flags == syn counter; }; }");
    let outcome = client.send(tcp(to));
    let listing = client.nft("list table inet syns");
    client.nft("delete table inet syns");
    let count = listing.split_once("packets ").and_then(|(_, it)| it.split(' ').next());
    (outcome, count.unwrap().parse().unwrap())
}

#[test]
fn a_client_is_refused_in_time_when_all_endpoints_refuse_with_or_without_the_daemon() {
    let site = Site::new();
    let node = site.node();
    let pods = Vec::from_iter((0..10).map(|it| site.lab.nodes[it % 2].pod(&format!("pod-{it}"))));
    let (new, old) = (node.pod("new"), node.pod("old"));
    use_exponential_syn_timers(&old);
    let mut cases = Vec::new();
    // Each round has Services of its own, so that the second does not start with ejections.
    for _round in 0..2 {
        for (count, refusal) in [2, 3, 10].into_iter().flat_map(|it| [(it, RESET), (it, ICMP)]) {
            let case = Case::new(cases.len() as u16 + 1, &Vec::from_iter(&pods[..count]));
            pods[..count].iter().for_each(|pod| case.filter(pod, "input", refusal));
            site.manifests.apply(&case.objects());
            cases.push(case);
        }
    }
    let proxy = site.start(&[]);
    let check = |case: &Case| {
        // The next repeat of an old client's SYN would come after 3 s.
        let probe =
            |family| tcp(case.service.cluster_ip(family)).timeout(Duration::from_millis(2900));
        let loads = [&new, &old].map(|client| Family::ALL.map(|it| client.load(probe(it), 5)));
        loads[0][0].wait_for_more(10);
        for samples in loads.into_iter().flatten().map(|it| it.stop()) {
            let outcomes = Vec::from_iter(samples.tally().0.into_keys());
            assert_eq!(outcomes, [Outcome::Refused], "{}", case.service.name());
        }
    };
    side_by_side(&cases[..6], check);
    proxy.kill();
    side_by_side(&cases[6..], check);
}
