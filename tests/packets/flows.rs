//! Open flows during a drain, and after their endpoint has gone.

use std::io::Read;
use std::net::{Shutdown, SocketAddr};
use std::thread;

use serde_json::{Value, json};
use sluice_lab::{
    Connection, DRAIN_PORT, Endpoint, Family, Frontend, Host, Manifests, Outcome, POD_PORT, Pod,
    Protocol, Service, Source, addresses::SERVICES, wait_for_eq,
};

use crate::support::{Site, service_cidr};

const GATE: &str = "--drain-peers=kube-system/sluice";

/// A flow that has had an answer from `pod`.
#[track_caller]
fn open(client: &Host, protocol: Protocol, to: SocketAddr, pod: &Pod) -> Connection {
    let mut flow = client.connect(protocol, to).unwrap();
    assert_eq!(flow.exchange().pod(), Some(pod.name()), "{} to {to}", client.name());
    flow
}

fn hook(pod: &Pod, query: &str) -> Value {
    pod.node().get(pod.at(Family::V4, DRAIN_PORT), &format!("/drain?{query}")).unwrap().json()
}

#[test]
fn udp_flows_have_moved_when_a_node_confirms_and_when_the_gate_opens() {
    let site = Site::new();
    let ([old, new, far], [node, other]) = (&site.pods, &site.lab.nodes);
    let dns = Service::new("dns", 1);
    let theirs = Manifests::new();
    site.manifests.apply_service(&dns, &[old.ready()]);
    theirs.apply_service(&dns, &[old.ready()]);
    let _proxies = [site.start(&[GATE]), other.sluice(&theirs).arg(GATE).start()];
    let to = dns.cluster_ip(Family::V4);
    let [mut near, mut remote] = [&**node, &**far].map(|it| open(it, Protocol::Udp, to, old));
    let name = &dns.object()["metadata"];
    let question = format!(
        "/peer/v1/drained?q=0,{}/dns,{}",
        name["namespace"].as_str().unwrap(),
        old.at(Family::V4, POD_PORT)
    );
    let confirmed = || {
        node.get(other.at(Family::V4, DRAIN_PORT), &question).unwrap().json()["confirmed"].take()
    };

    site.apply(&dns.slices(&[old.terminating()]));
    assert_eq!(hook(old, "timeout=100ms")["outcome"], "timeout");
    assert_eq!(near.exchange().pod(), Some(old.name()), "a terminating fallback keeps its flows");

    let replaced = [old.terminating(), new.ready()];
    theirs.set_endpoints(&dns, &replaced);
    wait_for_eq("the other node's answer", confirmed, json!([0]));
    assert_eq!(remote.exchange().pod(), Some(new.name()));

    site.manifests.set_endpoints(&dns, &replaced);
    assert_eq!(hook(old, "")["outcome"], "drained");
    assert_eq!(near.exchange().pod(), Some(new.name()));
}

#[test]
fn a_hook_can_wait_for_connections_to_close() {
    let site = Site::new();
    let ([old, new, far], [node, other]) = (&site.pods, &site.lab.nodes);
    let web = Service::new("web", 1);
    let theirs = Manifests::new();
    site.manifests.apply_service(&web, &[old.ready()]);
    theirs.apply_service(&web, &[old.ready()]);
    let _proxies = [site.start(&[GATE]), other.sluice(&theirs).start()];
    let to = web.cluster_ip(Family::V4);
    let [near, remote] = [&**node, &**far].map(|it| open(it, Protocol::Tcp, to, old));
    let _uncounted = open(far, Protocol::Udp, to, old);
    site.apply(&web.slices(&[old.terminating(), new.ready()]));
    let expect = |count: usize| {
        let held_by = || hook(old, "flows=closed&timeout=300ms")["heldBy"].take();
        wait_for_eq("the hold", held_by, json!([format!("connections to it are open: {count}")]));
    };

    assert_eq!(hook(old, "")["outcome"], "drained");
    expect(2);
    drop(near);
    expect(1);
    thread::scope(|scope| {
        let held = scope.spawn(|| hook(old, "flows=closed"));
        drop(remote);
        assert_eq!(held.join().unwrap()["outcome"], "drained");
    });
}

/// The node has connections of its own, of which one is the hook's.
#[test]
fn a_hook_waits_for_the_connections_to_its_ranges_and_for_no_others() {
    let site = Site::new();
    let ([client, new, _], node) = (&site.pods, site.node());
    let _servers = [10_000, 30_000].map(|port| node.serve(port));
    let old = Endpoint::new(node.ips(), node.name()).of_pod("old");
    let web = Service::new("web", 1).annotated("sluice/port-ranges", "10000-20000,30000/UDP");
    site.manifests.apply_service(&web, std::slice::from_ref(&old));
    let _proxy = site.start(&[GATE]);
    let in_range = (web.cluster_ip(Family::V4).ip(), 10_000).into();
    let [counted, _uncounted] = [in_range, node.at(Family::V4, 30_000)].map(|to| {
        let mut connection = client.connect(Protocol::Tcp, to).unwrap();
        assert_eq!(connection.exchange().pod(), Some(node.name()));
        connection
    });
    site.apply(&web.slices(&[old.terminating(), new.ready()]));

    let path = format!("/drain?port={POD_PORT}&flows=closed&timeout=300ms");
    let hook = || node.get(node.at(Family::V4, DRAIN_PORT), &path).unwrap().json();
    let held = json!(["connections to it are open: 1"]);
    wait_for_eq("the hold", || hook()["heldBy"].take(), held);
    drop(counted);
    wait_for_eq("the outcome", || hook()["outcome"].take(), json!("drained"));
}

#[test]
fn a_range_does_not_hold_a_host_network_pod_for_its_neighbour() {
    let site = Site::new();
    let node = site.node();
    let web = |target| {
        let web = Service::new("web", 1).only(Family::V4).protocols(&[]);
        web.port("a", Protocol::Tcp, 80, target).annotated("sluice/port-ranges", "5000-5999/UDP")
    };
    let [old, new] = ["old", "new"].map(|it| Endpoint::new(node.ips(), node.name()).of_pod(it));
    let _proxy = site.sluice().arg(GATE).start();
    for [of_old, of_new] in [["a", "b"], ["b", "a"]] {
        site.apply(&[
            web(9000).slice(of_old, Family::V4, &[old.terminating()]),
            web(9001).slice(of_new, Family::V4, std::slice::from_ref(&new)),
            web(9001).object(),
        ]);
        let reply = node.get(node.at(Family::V4, DRAIN_PORT), "/drain?port=9000&timeout=5s");
        let reply = reply.unwrap().json();
        assert_eq!(reply["outcome"], "drained", "{reply}");
    }
}

#[test]
fn a_connection_through_a_range_is_reset_once_its_endpoint_has_left() {
    let site = Site::new();
    let [dead, client, live] = &site.pods;
    let web = Service::new("web", 1).annotated("sluice/port-ranges", "8000-8999");
    site.manifests.apply_service(&web, &[dead.ready()]);
    let proxy = site.start(&["--reset-dead-flows", "-v=4"]);
    let to = (web.cluster_ip(Family::V6).ip(), POD_PORT).into();
    let mut connection = open(client, Protocol::Tcp, to, dead);
    site.apply(&web.slices(&[live.ready()]));
    proxy.wait_for_log("marked=1");
    assert_eq!(connection.exchange(), Outcome::Reset);
}

#[test]
fn connections_are_reset_once_their_endpoint_has_left_the_slices() {
    let site = Site::new();
    let (node, [dead, client, live]) = (site.node(), &site.pods);
    let services @ [replaced, emptied, deleted, listed] = &[("a", 1), ("b", 2), ("c", 3), ("d", 4)]
        .map(|(name, number)| Service::new(name, number).exposed());
    site.manifests.apply(&[service_cidr("all", &SERVICES.to_string())]);
    services.iter().for_each(|it| site.manifests.apply_service(it, &[dead.ready()]));
    let proxy = site.start(&["--reset-dead-flows", "-v=4"]);
    node.netns().sysctl(&[("netfilter/nf_conntrack_tcp_loose", "0")]);
    let connect = |service: &Service| {
        let mut all = Vec::new();
        for from in [&**node, &**client, &site.lab.client] {
            for family in Family::ALL {
                let addresses = Frontend::ALL.map(|it| service.address(it, family, node));
                all.extend(addresses.map(|to| (to, open(from, Protocol::Tcp, to, dead))));
            }
        }
        all
    };
    let (doomed, spared) = ([replaced, emptied, deleted].map(connect), connect(listed));
    // The backend closes its half in turn, so it must not hear of this one.
    let half_closed = open(client, Protocol::Tcp, listed.cluster_ip(Family::V4), dead);
    dead.nft(
        "add table inet mute; add chain inet mute in { type filter hook input priority 0; };
         add rule inet mute in meta l4proto tcp drop",
    );
    half_closed.socket().shutdown(Shutdown::Write).unwrap();

    site.manifests.set_endpoints(listed, &[dead.not_serving(), live.ready()]);
    site.manifests.set_endpoints(replaced, &[live.ready()]);
    site.manifests.set_endpoints(emptied, &[]);
    site.manifests.delete(&[deleted.object()]);
    let marked = || -> usize {
        let count = |it: &str| it.split_once("marked=")?.1.split(' ').next()?.parse::<usize>().ok();
        proxy.log().lines().filter_map(count).sum()
    };
    wait_for_eq("the marked connections", marked, doomed.iter().map(Vec::len).sum::<usize>());
    for (to, mut connection) in doomed.into_iter().flatten() {
        assert_eq!(connection.exchange(), Outcome::Reset, "to {to}");
    }

    dead.nft("delete table inet mute");
    for (to, mut connection) in spared {
        assert_eq!(connection.exchange().pod(), Some(dead.name()), "to {to}");
    }
    half_closed.socket().set_read_timeout(Some(sluice_lab::DEADLINE)).unwrap();
    assert_eq!(half_closed.socket().read(&mut [0]).unwrap(), 0, "an orderly end");
}

#[test]
fn the_chains_that_reset_come_and_go_with_the_flag() {
    let site = Site::new();
    for (is_on, is_as_before) in [(false, false), (true, false), (true, true), (false, false)] {
        let proxy = site.start(&[&format!("--reset-dead-flows={is_on}")]);
        let written = proxy.wait_for_log("the rules are in force");
        assert_eq!(written.contains("operations=0 "), is_as_before, "{written}");
        assert_eq!(site.node().nft("list ruleset").contains("chain reset-"), is_on);
        proxy.kill();
        proxy.wait();
    }
}
