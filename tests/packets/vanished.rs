//! Open connections to an endpoint that has left the slices, under the default settings.

use std::io::Read;
use std::net::SocketAddr;

use sluice_lab::{
    Connection, Family, Frontend, Host, Outcome, Pod, Protocol, Proxy, Service, Source,
    addresses::SERVICES, wait_for, wait_for_eq,
};

use crate::support::{Site, service_cidr};

#[track_caller]
fn open(client: &Host, to: SocketAddr, pod: &Pod) -> Connection {
    let mut connection = client.connect(Protocol::Tcp, to).unwrap();
    assert_eq!(connection.exchange().pod(), Some(pod.name()), "{} to {to}", client.name());
    connection
}

/// Sends a request and waits for nothing, so that many connections can stall together.
fn send(connection: &Connection) {
    connection.socket().send(b"?\n").unwrap();
}

#[track_caller]
fn expect_reset(connection: &Connection) {
    let to = connection.socket().peer_addr().ok().and_then(|it| it.as_socket());
    let read = connection.socket().read(&mut [0; 64]);
    assert_eq!(read.map_err(Outcome::from), Err(Outcome::Reset), "to {to:?}");
}

fn drop_input(pod: &Pod, packets: &str) {
    pod.nft(&format!(
        "table inet deny {{ chain in {{ type filter hook input priority 0; {packets} drop; }}; }}"
    ));
}

fn wait_until_followed(proxy: &Proxy, connections: usize) {
    proxy.wait_for_log(&format!("unlisted endpoints connections={connections} "));
}

fn has_reset_table(node: &Host) -> bool {
    node.nft("list tables").contains("sluice-reset")
}

#[test]
fn connections_to_an_endpoint_that_has_left_and_vanished_are_reset() {
    let site = Site::new();
    let (node, [near, client, far]) = (site.node(), &site.pods);
    let services @ [replaced, emptied, deleted] =
        &[("a", 1), ("b", 2), ("c", 3)].map(|(name, number)| Service::new(name, number).exposed());
    let pods = [near, far, far];
    site.manifests.apply(&[service_cidr("all", &SERVICES.to_string())]);
    services
        .iter()
        .zip(pods)
        .for_each(|(it, pod)| site.manifests.apply_service(it, &[pod.ready()]));
    let proxy = site.start(&["-v=4"]);
    node.netns().sysctl(&[("netfilter/nf_conntrack_tcp_loose", "0")]);
    let mut connections = Vec::new();
    for (service, pod) in services.iter().zip(pods) {
        for from in [&**node, &**client, &site.lab.client] {
            for family in Family::ALL {
                let addresses = Frontend::ALL.map(|it| service.address(it, family, node));
                connections.extend(addresses.map(|to| open(from, to, pod)));
            }
        }
    }

    [near, far].into_iter().for_each(|pod| drop_input(pod, "meta l4proto tcp"));
    site.manifests.set_endpoints(replaced, &[client.ready()]);
    site.manifests.set_endpoints(emptied, &[]);
    site.manifests.delete(&[deleted.object()]);
    wait_until_followed(&proxy, connections.len());
    assert!(!has_reset_table(node), "idle connections cost no rule");

    connections.iter().for_each(send);
    connections.iter().for_each(expect_reset);
    // In older kernels, a reset by a rule leaves the entry to its timeout.
    let mut flush = sluice_lab::tool("conntrack");
    flush.arg("--flush");
    node.run(flush, "").success();
    wait_for_eq("whether the table exists", || has_reset_table(node), false);
}

/// The kernel deletes such a connection's entry, so there is nothing to follow.
#[test]
fn a_connection_that_was_masqueraded_to_a_removed_link_is_reset_by_the_next_endpoint() {
    let site = Site::new();
    let [old, new, _] = &site.pods;
    let web = Service::new("web", 1).exposed();
    site.manifests.apply_service(&web, &[old.ready()]);
    let _proxy = site.start(&[]);
    let connections = Family::ALL.map(|it| open(&site.lab.client, web.load_balancer(it), old));
    old.unplug();
    site.apply(&web.slices(&[new.ready()]));
    connections.iter().for_each(send);
    connections.iter().for_each(expect_reset);
}

#[test]
fn only_an_endpoint_that_is_both_unlisted_and_silent_loses_its_connections() {
    let site = Site::new();
    let node = site.node();
    let pods @ [vanished, listed, guarded, closed, partial] =
        &["vanished", "listed", "guarded", "closed", "partial"].map(|name| node.pod(name));
    let service = |(pod, number): (&Pod, _)| Service::new(pod.name(), number);
    let services = Vec::from_iter(pods.iter().zip(1..).map(service));
    services
        .iter()
        .zip(pods)
        .for_each(|(it, pod)| site.manifests.apply_service(it, &[pod.ready()]));
    let proxy = site.start(&["-v=4"]);
    let client = &site.pods[0];
    let connect = |it: usize| open(client, services[it].cluster_ip(Family::V4), &pods[it]);
    let [doomed, to_listed, to_guarded, to_closed, to_partial, cut_off] =
        [0, 1, 2, 3, 4, 4].map(connect);

    drop_input(vanished, "meta l4proto tcp");
    drop_input(listed, "meta l4proto tcp");
    // As a NetworkPolicy does, which denies new connections and lets established ones pass.
    drop_input(guarded, "tcp flags & (syn | ack) == syn");
    closed.stop();
    let port = cut_off.socket().local_addr().unwrap().as_socket().unwrap().port();
    drop_input(partial, &format!("tcp sport {port}"));
    for (service, pod) in services.iter().zip(pods) {
        let endpoints = Vec::from_iter((pod.name() == "listed").then(|| pod.not_serving()));
        site.manifests.set_endpoints(service, &endpoints);
    }
    wait_until_followed(&proxy, 5);

    let mut healthy = [(to_guarded, guarded), (to_closed, closed), (to_partial, partial)];
    let mut exchange = || {
        for (connection, pod) in &mut healthy {
            assert_eq!(connection.exchange().pod(), Some(pod.name()));
        }
    };
    // These stall first, so a wrong reset would come no later than the right one.
    [&to_listed, &cut_off, &doomed].into_iter().for_each(send);
    let error = || {
        exchange();
        doomed.socket().take_error().unwrap().map(Outcome::from)
    };
    wait_for_eq("the vanished pod's connection", error, Some(Outcome::Reset));
    exchange();
    for connection in [to_listed, cut_off] {
        assert!(connection.socket().take_error().unwrap().is_none());
    }
    let resets = || {
        Vec::from_iter(proxy.log().lines().filter(|it| it.contains("resetting")).map(str::to_owned))
    };
    wait_for(
        "one reset",
        resets,
        |it| matches!(&it[..], [line] if line.ends_with("connections=1")),
    );
}

#[test]
fn an_endpoint_that_vanished_while_sluice_was_down_is_found_and_a_crash_leaves_no_rule() {
    let site = Site::new();
    let (node, [pod, client, _]) = (site.node(), &site.pods);
    let services @ [emptied, deleted] = &[Service::new("emptied", 1), Service::new("deleted", 2)];
    services.iter().for_each(|it| site.manifests.apply_service(it, &[pod.ready()]));
    let stop = |proxy: Proxy| {
        proxy.kill();
        proxy.wait();
    };
    let proxy = site.start(&[]);
    let connections = services.each_ref().map(|it| open(client, it.cluster_ip(Family::V6), pod));
    stop(proxy);

    pod.unplug();
    site.manifests.set_endpoints(emptied, &[]);
    site.manifests.delete(&[deleted.object()]);
    let proxy = site.start(&["-v=4"]);
    wait_until_followed(&proxy, 2);
    connections.iter().for_each(send);
    proxy.wait_for_log("resetting connections");
    assert!(node.nft("list table ip6 sluice-reset").contains("reject with tcp reset"));
    connections.iter().for_each(expect_reset);

    stop(proxy);
    wait_for_eq("whether the table exists", || has_reset_table(node), false);
}
