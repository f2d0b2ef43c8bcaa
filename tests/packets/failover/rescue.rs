//! A connection attempt that one endpoint fails is given to another.

use std::thread;
use std::time::{Duration, Instant};

use sluice_lab::Family::{V4, V6};
use sluice_lab::{Frontend, Load, Outcome, POD_PORT, Pod, Service, Source, wait_for};

use super::{
    assert_none_failed, fail, mend, metric, tcp, use_exponential_syn_timers, wait_for_ejected,
};
use crate::support::Site;

#[test]
fn a_crash_fails_no_connection_and_the_pod_returns_by_itself() {
    let site = Site::new();
    let (node, [one, two, _], web) = (site.node(), &site.pods, Service::new("web", 1));
    site.manifests.apply_service(&web, &[one.ready(), two.ready()]);
    let _proxy = site.start(&["--min-sync-period=1h", "--sync-period=1h", "-v=4"]);
    let client = node.pod("client");
    let loads = [V4, V6].map(|family| client.load(tcp(web.cluster_ip(family)), 100));
    loads[0].wait_for_more(20);

    one.stop();
    wait_for_ejected(node, "refused", 2);
    loads[0].wait_for_more(50);
    let _restarted = one.serve(POD_PORT);
    let mended = Instant::now();
    for load in loads {
        wait_for(
            "the pod to return",
            || load.samples().since(mended).tally(),
            |it| it.pods() == ["one", "two"],
        );
        let samples = load.stop();
        assert_none_failed(&samples);
        // One that has waited for its own timer has taken a second.
        assert_eq!(samples.slower_than(Duration::from_millis(950)).len(), 0);
    }
    assert!(metric(node, "rescues_total", "refused") >= 2.0);
    assert_eq!(metric(node, "ejections_total", "refused"), 2.0);
}

#[test]
fn silence_fails_no_connection_although_most_endpoints_are_gone() {
    let site = Site::new();
    let (node, web) = (site.node(), Service::new("web", 1));
    let lost = [1, 2, 3, 4].map(|number| site.lab.nodes[1].pod(&format!("lost-{number}")));
    site.manifests
        .apply_service(&web, &Vec::from_iter(lost.iter().chain([&site.pods[0]]).map(Pod::ready)));
    let _proxy = site.start(&["-v=4"]);
    let client = node.pod("client");
    use_exponential_syn_timers(&client);
    let load = client.load(tcp(web.cluster_ip(V4)), 100);
    load.wait_for_more(20);

    lost.iter().for_each(|pod| fail(pod, "drop"));
    wait_for_ejected(node, "unanswered", 4);
    load.wait_for_more(100);
    lost.iter().for_each(|pod| mend(pod));
    wait_for_ejected(node, "unanswered", 0);
    assert_none_failed(&load.stop());
    assert!(metric(node, "rescues_total", "unanswered") > 0.0);
}

#[test]
fn an_icmp_error_fails_no_connection() {
    let site = Site::new();
    let (node, [one, two, far], web) = (site.node(), &site.pods, Service::new("web", 1));
    site.manifests.apply_service(&web, &[one.ready(), two.ready(), far.ready()]);
    let _proxy = site.start(&["-v=4"]);
    let client = node.pod("client");
    let loads = [V4, V6].map(|family| client.load(tcp(web.cluster_ip(family)), 50));
    loads[0].wait_for_more(20);

    fail(far, "reject with icmpx host-unreachable");
    wait_for_ejected(node, "unreachable", 2);
    loads[0].wait_for_more(20);
    loads.into_iter().for_each(|load| assert_none_failed(&load.stop()));
    assert!(metric(node, "rescues_total", "unreachable") >= 2.0);
}

#[test]
fn two_of_three_pods_crash_at_once() {
    let site = Site::new();
    let (node, [one, two, far], web) = (site.node(), &site.pods, Service::new("web", 1));
    site.manifests.apply_service(&web, &[one.ready(), two.ready(), far.ready()]);
    let _proxy = site.start(&[]);
    let client = node.pod("client");
    let loads = [V4, V6].map(|family| client.load(tcp(web.cluster_ip(family)), 100));
    loads[0].wait_for_more(20);

    one.stop();
    two.stop();
    wait_for_ejected(node, "refused", 4);
    loads[0].wait_for_more(20);
    loads.into_iter().for_each(|load| assert_none_failed(&load.stop()));
}

#[test]
fn a_node_with_two_of_three_pods_goes_silent() {
    let site = Site::new();
    let ([node, lost], [one, client, far]) = (&site.lab.nodes, &site.pods);
    let (web, other) = (Service::new("web", 1), lost.pod("other"));
    site.manifests.apply_service(&web, &[one.ready(), far.ready(), other.ready()]);
    let _proxy = site.start(&[]);
    use_exponential_syn_timers(client);
    let loads = [V4, V6].map(|family| client.load(tcp(web.cluster_ip(family)), 100));
    loads[0].wait_for_more(20);

    // The connections that are open at that moment cannot be saved, so they may finish first.
    lost.nft(
        "table inet fault { chain in { type filter hook prerouting priority 0; tcp flags syn drop; }; }",
    );
    loads[0].wait_for_more(5);
    lost.iproute("link set eth0 down");
    wait_for_ejected(node, "unanswered", 4);
    loads[0].wait_for_more(20);
    loads.into_iter().for_each(|load| assert_none_failed(&load.stop()));
}

/// No other connection shows the node which endpoints are alive.
#[test]
fn a_lone_client_is_served_although_most_endpoints_are_silent() {
    let site = Site::new();
    let lost = [1, 2, 3, 4].map(|number| site.lab.nodes[1].pod(&format!("lost-{number}")));
    let services = Vec::from_iter((1..=8).map(|it| Service::new(&format!("web-{it}"), it)));
    for (service, survivor) in services.iter().zip([0, 2].map(|it| &site.pods[it]).iter().cycle()) {
        let endpoints = Vec::from_iter(lost.iter().chain([*survivor]).map(Pod::ready));
        site.manifests.apply_service(service, &endpoints);
    }
    let _proxy = site.start(&[]);
    let client = &site.pods[1];
    use_exponential_syn_timers(client);
    lost.iter().for_each(|pod| fail(pod, "drop"));
    thread::scope(|scope| {
        for service in &services {
            let tally = || client.tally(tcp(service.cluster_ip(V4)), 20);
            scope.spawn(move || assert_eq!(tally().failures(), 0, "{}", service.name()));
        }
    });
}

/// The node's own probes pass, so nothing is ejected and each connection needs a rescue.
#[test]
fn a_syn_that_this_node_does_not_forward_is_rescued() {
    let site = Site::new();
    let (node, [one, two, _], web) = (site.node(), &site.pods, Service::new("web", 1));
    site.manifests.apply_service(&web, &[one.ready(), two.ready()]);
    let _proxy = site.start(&[]);
    let client = node.pod("client");
    use_exponential_syn_timers(&client);
    node.nft(&format!(
        "table ip fault {{ chain forward {{ type filter hook forward priority 0; ip daddr {} drop; }}; }}",
        one.ip(V4)
    ));
    let load = client.load(tcp(web.cluster_ip(V4)), 50);
    load.wait_for_more(100);
    assert_none_failed(&load.stop());
}

#[test]
fn a_refusal_is_rescued_after_the_daemon_has_been_killed() {
    let site = Site::new();
    let (node, [one, two, _]) = (site.node(), &site.pods);
    let services = [Service::new("web", 1), Service::new("sticky", 2).affinity(600)];
    let [web, sticky] = services.map(Service::exposed);
    site.manifests.apply_service(&web, &[one.ready(), two.ready()]);
    site.manifests.apply_service(&sticky, &[one.ready()]);
    let proxy = site.start(&["--min-sync-period=0"]);
    let pod = node.pod("pod");
    let assert_answered_by = |service: &Service, name: &str| {
        for client in [&*pod, node, &site.lab.client] {
            for (frontend, family) in Frontend::ALL.into_iter().flat_map(|it| [(it, V4), (it, V6)])
            {
                let to = service.address(frontend, family, node);
                let tally = client.tally(tcp(to), 8);
                let what = format!("{} to {to}: {tally:?}", client.name());
                assert_eq!((tally.failures(), tally.pods()), (0, vec![name]), "{what}");
            }
        }
    };
    assert_answered_by(&sticky, "one");
    site.apply(&sticky.objects(&[one.ready(), two.ready()]));

    proxy.kill();
    one.stop();
    assert_answered_by(&web, "two");
    assert_answered_by(&sticky, "two");
}

#[test]
fn a_connection_that_an_endpoint_has_accepted_is_not_replayed() {
    let site = Site::new();
    let (node, [one, two, _], web) = (site.node(), &site.pods, Service::new("web", 1));
    site.manifests.apply_service(&web, &[one.ready(), two.ready()]);
    let _proxy = site.start(&[]);
    let client = node.pod("client");
    // The first reset answers the end of the handshake, and the second the request.
    for flags in ["ack", "psh"] {
        one.nft(&format!(
            "table inet fault {{ chain in {{ type filter hook input priority 0; tcp flags syn counter; \
             th dport {POD_PORT} tcp flags {flags} reject with tcp reset; }}; }}"
        ));
        let tallies = [V4, V6].map(|family| client.tally(tcp(web.cluster_ip(family)), 40));
        let resets: usize = tallies.iter().filter_map(|it| it.0.get(&Outcome::Reset)).sum();
        assert_eq!(tallies[0].failures() + tallies[1].failures(), resets, "{tallies:?}");
        let rules = one.nft("list table inet fault");
        assert!(resets > 0 && rules.contains(&format!("packets {resets} ")), "{resets}: {rules}");
        mend(one);
    }
    assert_eq!(metric(node, "ejections_total", "refused"), 0.0);
}

#[test]
fn a_pin_moves_once_under_concurrent_connections_and_then_stays() {
    let site = Site::new();
    let (node, web) = (site.node(), Service::new("web", 1).affinity(600));
    let (victim, client) = (node.pod("victim"), node.pod("client"));
    let all = Vec::from_iter(site.pods.iter().chain([&victim]).map(Pod::ready));
    let _proxy = site.start(&["--min-sync-period=0"]);
    for (family, fault, cause) in
        [(V4, "meta l4proto tcp reject with tcp reset", "refused"), (V6, "drop", "unanswered")]
    {
        site.apply(&web.objects(&[victim.ready()]));
        let probe = tcp(web.cluster_ip(family));
        assert_eq!(client.send(probe).pod(), Some("victim"));
        site.apply(&web.objects(&all));

        fail(&victim, fault);
        let loads = [(); 4].map(|()| client.load(probe, 25));
        wait_for_ejected(node, cause, 1);
        loads[0].wait_for_more(25);
        let moved = loads.map(Load::stop);
        mend(&victim);
        wait_for_ejected(node, cause, 0);
        let later = client.tally(probe, 30);
        assert!(later.pods().len() == 1 && later.pods() != ["victim"], "{later:?}");
        for samples in moved {
            assert_none_failed(&samples);
            assert_eq!(samples.tally().pods(), later.pods(), "{fault}");
        }
    }
}
