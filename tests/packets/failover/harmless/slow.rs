//! Endpoints that are slow or lose packets, and a node that loses its network.

use std::net::TcpStream;
use std::time::{Duration, Instant};

use sluice_lab::Family::V4;
use sluice_lab::{DEADLINE, Probe, Protocol, Source, wait_for};
use socket2::{Domain, Socket, Type};

use super::super::{assert_none_failed, tcp, use_exponential_syn_timers};
use super::wire::delay_syns;
use super::{Case, assert_none_ejected, observe, side_by_side};
use crate::support::Site;

#[test]
fn a_handshake_of_two_seconds_is_left_alone() {
    let site = Site::new();
    let (node, [one, two, far]) = (site.node(), &site.pods);
    let cases = [(1, 1), (2, 3)].map(|(number, slow)| {
        let case = Case::new(number, &[far, one, two]);
        let delay = Duration::from_secs(2);
        [far, one, two][..slow].iter().for_each(|pod| delay_syns(pod, case.port, delay));
        site.manifests.apply(&case.objects());
        case
    });
    let proxy = site.start(&[]);
    let (new, old) = (node.pod("new"), node.pod("old"));
    use_exponential_syn_timers(&old);
    side_by_side(&cases, |case| {
        // A client whose attempt was taken from its endpoint would need 3 s at least.
        let probe = tcp(case.service.cluster_ip(V4)).timeout(Duration::from_millis(2900));
        let loads = [&new, &old].map(|client| client.load(probe, 5));
        observe(&loads[0]);
        for samples in loads.map(|it| it.stop()) {
            assert_none_failed(&samples);
            assert!(!samples.slower_than(Duration::from_secs(2)).is_empty());
        }
    });
    assert_none_ejected(&proxy, node);
}

#[test]
fn a_full_accept_queue_fails_no_connection() {
    let site = Site::new();
    let (node, [one, two, _]) = (site.node(), &site.pods);
    let cases = [1, 2].map(|full| {
        let mut case = Case::new(full as u16, &[one, two][full..]);
        case.endpoints = vec![one.ready(), two.ready()];
        site.manifests.apply(&case.objects());
        (case, full)
    });
    let (_proxy, client) = (site.start(&[]), node.pod("client"));
    side_by_side(&cases, |(case, full)| {
        let listeners = Vec::from_iter([one, two][..*full].iter().map(|pod| {
            pod.netns().run(|| {
                let listener = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
                listener.bind(&pod.at(V4, case.port).into()).unwrap();
                listener.listen(0).unwrap();
                (listener, TcpStream::connect(pod.at(V4, case.port)).unwrap())
            })
        }));
        let to = case.service.cluster_ip(V4);
        let connect = move || TcpStream::connect_timeout(&to, DEADLINE).map(drop);
        let attempts = Vec::from_iter((0..20).map(|_| client.netns().thread(connect)));
        // The queues stay full for as long as it takes to give up on a silent endpoint.
        std::thread::sleep(Duration::from_millis(3500));
        listeners.iter().for_each(|(listener, _)| listener.listen(128).unwrap());
        attempts.into_iter().for_each(|it| it.join().unwrap().unwrap());
    });
}

#[test]
fn packet_loss_fails_no_connection_and_moves_no_pinned_client() {
    let site = Site::new();
    let (node, [one, two, far]) = (site.node(), &site.pods);
    let plain = Case::new(1, &[one, two, far]);
    let sticky = Case::new(2, &[one, two, far]).with(|it| it.affinity(600));
    for pod in &site.pods {
        let lose = "meta l4proto { tcp, udp } numgen random mod 20 0 drop";
        pod.nft(&format!(
            "table inet loss {{
                chain in {{ type filter hook input priority 0; {lose}; }}
                chain out {{ type filter hook output priority 0; {lose}; }}
            }}"
        ));
    }
    site.manifests.apply(&[plain.objects(), sticky.objects()].concat());
    let proxy = site.start(&[]);
    let clients = [1, 2, 3].map(|number| node.pod(&format!("client-{number}")));
    let patient = |case: &Case| tcp(case.service.cluster_ip(V4)).timeout(DEADLINE);
    // The first connection makes the pin.
    clients.iter().for_each(|client| _ = client.send(patient(&sticky)));
    let pinned = clients.each_ref().map(|client| client.load(patient(&sticky), 30));
    let datagrams = clients[0].load(Probe::new(Protocol::Udp, plain.service.cluster_ip(V4)), 30);
    let load = clients[0].load(patient(&plain), 50);
    observe(&load);
    assert_none_failed(&load.stop());
    for samples in pinned.map(|it| it.stop()) {
        assert_none_failed(&samples);
        assert!(!samples.slower_than(Duration::from_secs(1)).is_empty(), "no SYN was lost");
        assert_eq!(samples.tally().pods().len(), 1);
    }
    assert_eq!(datagrams.stop().tally().pods().len(), 3);
    assert_none_ejected(&proxy, node);
}

#[test]
fn a_node_that_was_cut_off_uses_all_endpoints_as_soon_as_its_network_returns() {
    side_by_side(["drop", "reject with icmpx host-unreachable"], |fault| {
        let site = Site::new();
        let (node, client) = (site.node(), &site.pods[0]);
        let pods = [1, 2, 3, 4].map(|number| site.lab.nodes[1].pod(&format!("far-{number}")));
        let case = Case::new(1, &pods.each_ref());
        site.manifests.apply(&case.objects());
        let proxy = site.start(&[]);
        let to = case.service.cluster_ip(V4);
        let loads = [tcp(to), Probe::new(Protocol::Udp, to)].map(|it| client.load(it, 20));
        loads[0].wait_for_more(20);

        case.filter(&site.lab.nodes[1], "forward", fault);
        observe(&loads[1]);
        case.unfilter(&site.lab.nodes[1]);
        let returned = Instant::now();
        for load in loads {
            load.wait_for_more(40);
            wait_for(
                "all pods",
                || load.samples().since(returned).tally(),
                |it| it.pods().len() == 4,
            );
            assert_none_failed(&load.stop().since(returned));
        }
        assert_none_ejected(&proxy, node);
    });
}
