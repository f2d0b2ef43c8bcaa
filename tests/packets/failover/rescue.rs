//! A connection attempt that one endpoint fails is given to another.

use std::time::{Duration, Instant};

use sluice_lab::Family::{V4, V6};
use sluice_lab::{Pod, Probe, Protocol, Service, Source, wait_for};

use super::{assert_none_failed, fail, mend, metric, tcp, wait_for_ejected};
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

    fail(one, "meta l4proto tcp reject with tcp reset");
    wait_for_ejected(node, "refused", 2);
    loads[0].wait_for_more(50);
    mend(one);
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
    // As on kernels before 6.5, which repeat a SYN only after 1 and 3 s.
    _ = client.netns().run(|| std::fs::write("/proc/sys/net/ipv4/tcp_syn_linear_timeouts", "0"));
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
fn udp_flows_leave_a_server_that_has_stopped_answering() {
    let site = Site::new();
    let (node, [one, two, _], web) = (site.node(), &site.pods, Service::new("web", 1));
    site.manifests.apply_service(&web, &[one.ready(), two.ready()]);
    let _proxy = site.start(&["-v=4"]);
    let (client, to) = (node.pod("client"), web.cluster_ip(V4));
    let flows = (0..64).map(|_| client.connect(Protocol::Udp, to).unwrap());
    let mut flow = flows
        .filter_map(|mut it| (it.exchange().pod() == Some("one")).then_some(it))
        .next()
        .unwrap();
    let load = client.load(Probe::new(Protocol::Udp, to), 50);

    fail(one, "drop");
    wait_for_ejected(node, "unanswered", 1);
    wait_for("the flow to move", || flow.exchange(), |it| it.pod() == Some("two"));
    mend(one);
    let mended = Instant::now();
    wait_for_ejected(node, "unanswered", 0);
    wait_for(
        "the pod to return",
        || load.samples().since(mended).tally(),
        |it| it.pods() == ["one", "two"],
    );
    assert_none_failed(&load.stop().since(mended));
}
