//! The node stops choosing an endpoint that fails, and takes it back when it recovers.

use std::io::ErrorKind;
use std::net::TcpListener;
use std::thread;
use std::time::{Duration, Instant};

use serde_json::json;
use sluice_lab::Family::{V4, V6};
use sluice_lab::Protocol::Udp;
use sluice_lab::{
    Connection, Family, Host, Outcome, POD_PORT, Pod, Probe, Service, Source, wait_for,
};

use super::{assert_none_failed, fail, mend, metric, tcp, wait_for_ejected};
use crate::support::Site;

const RESET: &str = "meta l4proto tcp reject with tcp reset";

/// Connects until the node has ejected `count` endpoints for refusing.
#[track_caller]
fn connect_until_ejected(site: &Site, service: &Service, count: u32) {
    let ejected = || {
        site.lab.client.send(tcp(service.cluster_ip(V4)));
        metric(site.node(), "ejected_endpoints", "refused")
    };
    wait_for(&format!("{count} ejected endpoints"), ejected, |&it| it == f64::from(count));
}

#[test]
fn an_ejected_endpoint_gets_no_connection_although_no_sync_is_due() {
    let site = Site::new();
    let (node, [one, two, far], web) = (site.node(), &site.pods, Service::new("web", 1));
    site.manifests.apply_service(&web, &[one.ready(), two.ready(), far.ready()]);
    let _proxy = site.start(&["--min-sync-period=1h", "--sync-period=1h"]);
    let client = node.pod("client");
    one.stop();
    connect_until_ejected(&site, &web, 1);

    fail(one, &format!("ip saddr {} counter", client.ip(V4)));
    let tally = client.tally(tcp(web.cluster_ip(V4)), 60);
    assert_eq!((tally.failures(), tally.pods()), (0, vec!["far", "two"]));
    assert!(one.nft("list table inet fault").contains("packets 0 "));
}

#[test]
fn the_application_never_accepts_a_probe() {
    let site = Site::new();
    let ([one, two, _], web) = (&site.pods, Service::new("web", 1));
    site.manifests.apply_service(&web, &[one.ready(), two.ready()]);
    let _proxy = site.start(&[]);
    one.stop();
    connect_until_ejected(&site, &web, 1);

    let listener = one.netns().run(|| TcpListener::bind(one.at(V4, POD_PORT))).unwrap();
    // No client connects, so only probes can bring it back.
    wait_for_ejected(site.node(), "refused", 0);
    listener.set_nonblocking(true).unwrap();
    assert_eq!(listener.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn an_endpoint_that_flaps_stays_out_longer() {
    let site = Site::new();
    let ([one, two, _], web) = (&site.pods, Service::new("web", 1));
    site.manifests.apply_service(&web, &[one.ready(), two.ready()]);
    let _proxy = site.start(&[]);
    let [first, second] = [(); 2].map(|()| {
        let failed = Instant::now();
        fail(one, RESET);
        connect_until_ejected(&site, &web, 1);
        mend(one);
        wait_for_ejected(site.node(), "refused", 0);
        failed.elapsed()
    });
    assert!(second >= Duration::from_secs(10) && second > first, "{first:?}, then {second:?}");
}

/// The address refuses throughout, so no probe can end an ejection.
#[test]
fn an_ejection_ends_with_its_pod() {
    let site = Site::new();
    let (node, [one, two, _], web) = (site.node(), &site.pods, Service::new("web", 1));
    let pod =
        |uid| one.ready().with(json!({"targetRef": {"kind": "Pod", "name": "web", "uid": uid}}));
    site.manifests.apply_service(&web, &[pod("first"), two.ready()]);
    let _proxy = site.start(&["--min-sync-period=0"]);
    fail(one, RESET);
    connect_until_ejected(&site, &web, 1);

    site.apply(&web.objects(&[pod("second"), two.ready()]));
    wait_for_ejected(node, "refused", 0);
    connect_until_ejected(&site, &web, 1);

    site.apply(&web.objects(&[two.ready()]));
    wait_for_ejected(node, "refused", 0);
    mend(one);
    site.apply(&web.objects(&[pod("third"), two.ready()]));
    assert_eq!(node.tally(tcp(web.cluster_ip(V4)), 40).pods(), ["one", "two"]);
}

#[test]
fn terminating_endpoints_are_next_and_then_the_ejected_ones() {
    let site = Site::new();
    let (node, [one, two, far], web) = (site.node(), &site.pods, Service::new("web", 1));
    site.manifests.apply_service(&web, &[one.ready(), two.ready(), far.terminating()]);
    let _proxy = site.start(&[]);
    let tally = |count| node.tally(tcp(web.cluster_ip(V4)), count);
    assert_eq!(tally(40).pods(), ["one", "two"]);

    [one, two].into_iter().for_each(|pod| fail(pod, RESET));
    connect_until_ejected(&site, &web, 2);
    assert_eq!(tally(40).by_pod(), [("far", 40)].into());

    far.stop();
    connect_until_ejected(&site, &web, 3);
    assert_eq!(tally(2).0, [(Outcome::Refused, 2)].into());
    let client = node.pod("client");
    // Probes still fail, so these are served by endpoints that the node has ejected.
    for pod in [one, two] {
        pod.nft(&format!("insert rule inet fault in ip saddr {} accept", client.ip(V4)));
    }
    assert_eq!(client.tally(tcp(web.cluster_ip(V4)), 20).failures(), 0);
}

#[test]
fn udp_leaves_a_server_that_is_silent_or_closed_and_returns_to_it() {
    let site = Site::new();
    let (node, [client, survivor, _]) = (site.node(), &site.pods);
    let cases = [(1, V4, false), (2, V6, false), (3, V4, true), (4, V6, true)];
    let cases = cases.map(|(number, family, is_closed)| {
        let (web, victim) = (Service::new(&format!("web-{number}"), number), node.pod("victim"));
        site.manifests.apply_service(&web, &[victim.ready(), survivor.ready()]);
        let probe = Probe::new(Udp, web.cluster_ip(family)).timeout(Duration::from_secs(2));
        (probe, victim, is_closed)
    });
    let _proxy = site.start(&["--min-sync-period=1h", "--sync-period=1h"]);
    let loads = cases.each_ref().map(|(probe, ..)| client.load(*probe, 25));
    loads[0].wait_for_more(20);

    for (_, victim, is_closed) in &cases {
        if *is_closed { victim.stop() } else { fail(victim, "drop") }
    }
    wait_for_ejected(node, "unreachable", 2);
    wait_for_ejected(node, "unanswered", 2);
    let _restarted = cases.each_ref().map(|(_, victim, is_closed)| {
        if *is_closed {
            Some(victim.serve(POD_PORT))
        } else {
            mend(victim);
            None
        }
    });
    let mended = Instant::now();
    for load in loads {
        let tally = || load.samples().since(mended).tally();
        wait_for("the pod to return", tally, |it| it.pods() == ["two", "victim"]);
        assert_none_failed(&load.stop().since(mended));
    }
}

#[test]
fn long_lived_udp_flows_move_although_no_new_one_begins() {
    let site = Site::new();
    let (node, [client, survivor, _]) = (site.node(), &site.pods);
    let cases = [(1, V4, false), (2, V6, false), (3, V4, true), (4, V6, true)];
    let cases = cases.map(|(number, family, is_closed)| {
        let (web, victim) = (Service::new(&format!("web-{number}"), number), node.pod("victim"));
        site.manifests.apply_service(&web, &[victim.ready(), survivor.ready()]);
        (web, family, victim, is_closed)
    });
    let _proxy = site.start(&[]);
    thread::scope(|scope| {
        for (web, family, victim, is_closed) in &cases {
            scope.spawn(move || {
                let mut flows = flows_to(client, web, *family, victim, 3);
                flows.extend(flows_to(client, web, *family, survivor, 1));
                if *is_closed {
                    victim.stop()
                } else {
                    fail(victim, "drop")
                }
                let answers = || Vec::from_iter(flows.iter_mut().map(Connection::exchange));
                wait_for("the flows to move", answers, |it| {
                    it.iter().all(|it| it.pod() == Some("two"))
                });
            });
        }
    });
}

#[test]
fn a_udp_pin_moves_once_and_then_stays() {
    let site = Site::new();
    let (node, [one, two, far]) = (site.node(), &site.pods);
    let (web, client) = (Service::new("web", 1).affinity(600), node.pod("client"));
    let probe = Probe::new(Udp, web.cluster_ip(V4));
    site.manifests.apply_service(&web, &[one.ready()]);
    let _proxy = site.start(&["--min-sync-period=0"]);
    assert_eq!(client.send(probe).pod(), Some("one"));
    site.apply(&web.objects(&[one.ready(), two.ready(), far.ready()]));
    // Another client shows that a sibling answers.
    let sources = (1..40).map(|it| probe.from(sluice_lab::addresses::CLIENTS.nth(V4, it)));
    let mut others = sources.filter(|&it| site.lab.client.send(it).pod() != Some("one"));
    let _other = site.lab.client.load(others.next().unwrap(), 20);
    let load = client.load(probe, 25);
    load.wait_for_more(10);

    fail(one, "drop");
    let failed = Instant::now();
    wait_for_ejected(node, "unanswered", 1);
    mend(one);
    wait_for_ejected(node, "unanswered", 0);
    load.wait_for_more(25);
    let tally = load.stop().since(failed).tally();
    assert!(tally.pods().len() == 1 && tally.pods() != ["one"], "{tally:?}");
}

/// Opens flows until `count` of them have reached `pod`, and returns those.
fn flows_to(
    client: &Host,
    web: &Service,
    family: Family,
    pod: &Pod,
    count: usize,
) -> Vec<Connection> {
    let flows = (0..100).map(|_| client.connect(Udp, web.cluster_ip(family)).unwrap());
    let reached =
        flows.filter_map(|mut it| (it.exchange().pod() == Some(pod.name())).then_some(it));
    let flows = Vec::from_iter(reached.take(count));
    assert_eq!(flows.len(), count);
    for flow in &flows {
        flow.socket().set_read_timeout(Some(Duration::from_millis(100))).unwrap();
    }
    flows
}
