//! Flows that outlive the rules that routed them.

use std::{
    collections::BTreeSet,
    net::{SocketAddr, UdpSocket},
    time::Duration,
};

use serde_json::json;
use sluice_lab::{
    Connection, Family, Frontend, Host, Lab, Manifests, POD_PORT, Probe, Protocol, Service, Source,
    tool, wait_for_eq,
};

use crate::support::Cluster;

/// The original source ports of the node's entries that `conntrack -L` selects with `filter`.
fn source_ports(node: &Host, filter: &str) -> BTreeSet<u16> {
    let listing = conntrack(node, &format!("-L {filter}"));
    let port = |line: &str| line.split(' ').find_map(|it| it.strip_prefix("sport=")?.parse().ok());
    listing.lines().filter_map(port).collect()
}

fn conntrack(node: &Host, arguments: &str) -> String {
    let mut command = tool("conntrack");
    command.args(arguments.split_whitespace());
    node.run(command, "").success()
}

/// Makes an answered UDP entry from source port `port`, as another program's rules would.
fn plant(node: &Host, port: u16, to: SocketAddr, backend: SocketAddr, extra: &str) {
    let client = node.ip(Family::of(to.ip()));
    let original = format!("-s {client} --sport {port} -d {} --dport {}", to.ip(), to.port());
    let (address, backend_port) = (backend.ip(), backend.port());
    let reply =
        format!("-r {address} --reply-port-src {backend_port} -q {client} --reply-port-dst {port}");
    conntrack(node, &format!("-I -p udp -t 300 -u SEEN_REPLY {original} {reply} {extra}"));
}

fn udp(client: &Host, to: SocketAddr) -> Connection {
    client.connect(Protocol::Udp, to).unwrap()
}

fn port_of(flow: &Connection) -> u16 {
    flow.socket().local_addr().unwrap().as_socket().unwrap().port()
}

#[track_caller]
fn wait_for_answer(flow: &mut Connection, pod: Option<&str>) {
    let answer = || flow.exchange().pod().map(str::to_owned);
    wait_for_eq("the pod that answers", answer, pod.map(str::to_owned));
}

#[test]
fn udp_flows_leave_an_endpoint_once_it_stops_serving_and_tcp_stays() {
    let cluster = Cluster::shared();
    let node = &cluster.lab.nodes[0];
    let [client, old, new] = ["flows-client", "flows-old", "flows-new"].map(|it| node.pod(it));
    let service = cluster.service("flows").exposed();
    cluster.apply(&service, &[old.ready()]);
    let addresses = Family::ALL.map(|it| Frontend::ALL.map(|to| service.address(to, it, node)));
    let mut flows: Vec<_> = addresses.as_flattened().iter().map(|&to| udp(&client, to)).collect();
    let mut tcp = client.connect(Protocol::Tcp, service.cluster_ip(Family::V4)).unwrap();
    let expect = |flows: &mut [Connection], pod| {
        flows.iter_mut().for_each(|flow| wait_for_answer(flow, pod));
    };
    expect(&mut flows, Some("flows-old"));

    cluster.set_endpoints(&service, &[old.not_serving(), new.ready()]);
    expect(&mut flows, Some("flows-new"));

    cluster.set_endpoints(&service, &[]);
    expect(&mut flows, None);
    assert_eq!(tcp.exchange().pod(), Some("flows-old"));
}

#[test]
fn only_the_wrong_entries_go() {
    let lab = Lab::new();
    let node = &lab.nodes[0];
    let [gone, draining] = ["gone", "draining"].map(|name| node.pod(name));
    let service = Service::new("dns", 1).exposed();
    let manifests = Manifests::new();
    manifests.apply(&[node.object()]);
    manifests.apply_service(&service, &[gone.ready(), draining.ready()]);
    let proxy = node.sluice(&manifests).arg("-v=4").start();
    proxy.wait_for_log("swept conntrack");
    for family in Family::ALL {
        let (cluster_ip, dead) = (service.cluster_ip(family), gone.at(family, POD_PORT));
        plant(node, 1, cluster_ip, dead, "");
        plant(node, 2, cluster_ip, dead, "--zone 7");
        plant(node, 3, cluster_ip, dead, "--orig-zone 7");
        plant(node, 4, node.at(family, service.node_port()), dead, "");
        plant(node, 11, cluster_ip, draining.at(family, POD_PORT), "");
        plant(node, 12, cluster_ip, gone.at(family, POD_PORT + 1), "");
        plant(node, 13, cluster_ip, cluster_ip, "");
        plant(node, 14, lab.nodes[1].at(family, service.node_port()), dead, "");
        plant(node, 15, dead, dead, "");
    }
    let left = |family| source_ports(node, &format!("-p udp -f {family}"));
    let expect = |ports: &[u16]| {
        for family in ["ipv4", "ipv6"] {
            wait_for_eq("the entries", || left(family), BTreeSet::from_iter(ports.iter().copied()));
        }
    };

    manifests.set_endpoints(&service, &[draining.terminating()]);
    expect(&[11, 12, 13, 14, 15]);

    manifests.delete(&[service.object()]);
    expect(&[12, 13, 14, 15]);

    let deleted = || {
        let metrics = node.get((Family::V4.loopback(), 10249).into(), "/metrics").unwrap().body;
        let name = "kubeproxy_conntrack_reconciler_deleted_entries_total";
        Vec::from_iter(metrics.lines().filter_map(|it| it.strip_prefix(name)).map(str::to_owned))
    };
    wait_for_eq("the metric", deleted, [r#"{ip_family="IPv4"} 5"#, r#"{ip_family="IPv6"} 5"#]);
}

#[test]
fn unanswered_flows_are_routed_afresh() {
    let lab = Lab::new();
    let node = &lab.nodes[0];
    let [client, dead, live] = ["client", "dead", "live"].map(|name| node.pod(name));
    let (early, late) = (Service::new("early", 1), Service::new("late", 2));
    let manifests = Manifests::new();
    manifests.apply_service(&early, &[dead.ready()]);
    let _proxy = node.sluice(&manifests).start();
    dead.nft(
        "add table inet mute; add chain inet mute in { type filter hook input priority 0; };
              add rule inet mute in meta l4proto { tcp, udp, sctp } drop",
    );
    let addresses = [&early, &late].map(|service| service.cluster_ip(Family::V4));
    let count = |to: SocketAddr| source_ports(node, &format!("-d {}", to.ip())).len();
    for to in addresses {
        for protocol in Protocol::ALL {
            let probe = Probe::new(protocol, to).timeout(Duration::from_millis(20));
            assert_eq!(client.send(probe).pod(), None);
        }
        assert_eq!(count(to), 3, "entries for {to}");
    }
    let mut flow = udp(&client, addresses[1]);
    assert_eq!(flow.exchange().pod(), None);

    manifests.set_endpoints(&early, &[live.ready()]);
    manifests.apply_service(&late, &[live.ready()]);
    wait_for_eq("the number of entries", || addresses.map(count), [0, 0]);
    wait_for_answer(&mut flow, Some("live"));
}

#[test]
fn a_one_way_flow_ends_when_the_source_ranges_shut_its_client_out() {
    let lab = Lab::new();
    let node = &lab.nodes[0];
    let [insider, outsider, sink] = ["insider", "outsider", "sink"].map(|name| node.pod(name));
    let (open, family) = (Service::new("syslog", 1).exposed(), Family::V4);
    let manifests = Manifests::new();
    manifests.apply_service(&open, &[sink.ready()]);
    let _proxy = node.sluice(&manifests).start();
    sink.nft(
        "add table inet mute; add chain inet mute in { type filter hook input priority 0; };
         add rule inet mute in meta l4proto udp drop",
    );
    let flows = [&insider, &outsider].map(|client| udp(client, open.load_balancer(family)));
    let send = |flow: &Connection| _ = flow.socket().send(b"line").unwrap();
    let tracked = || {
        [&insider, &outsider].map(|it| source_ports(node, &format!("-s {}", it.ip(family))).len())
    };
    flows.iter().for_each(send);
    wait_for_eq("the entries", tracked, [1, 1]);

    let ranges = [format!("{}/32", insider.ip(family))];
    let guarded = open.with(json!({"spec": {"loadBalancerSourceRanges": ranges}}));
    manifests.apply(&[guarded.object()]);
    wait_for_eq("the entries", tracked, [1, 0]);
    flows.iter().for_each(send);
    assert_eq!(tracked(), [1, 0]);
}

#[test]
fn a_restart_deletes_only_the_flows_of_endpoints_that_went_meanwhile() {
    let lab = Lab::new();
    let node = &lab.nodes[0];
    let [client, old, new] = ["client", "old", "new"].map(|name| node.pod(name));
    let services = [Service::new("steady", 1), Service::new("moving", 2)];
    let manifests = Manifests::new();
    services.iter().for_each(|service| manifests.apply_service(service, &[old.ready()]));
    let proxy = node.sluice(&manifests).start();
    let mut flows = services.each_ref().map(|it| udp(&client, it.cluster_ip(Family::V4)));
    flows.iter_mut().for_each(|flow| wait_for_answer(flow, Some("old")));
    proxy.kill();
    proxy.wait();

    manifests.set_endpoints(&services[1], &[new.ready()]);
    let proxy = node.sluice(&manifests).arg("-v=4").start();
    proxy.wait_for_log("swept conntrack");
    assert_eq!(source_ports(node, "-p udp"), [port_of(&flows[0])].into());
    assert_eq!(flows[1].exchange().pod(), Some("new"));
}

#[test]
fn a_restart_deletes_the_flows_of_a_service_that_was_deleted_meanwhile() {
    let lab = Lab::new();
    let node = &lab.nodes[0];
    let [client, pod] = ["client", "pod"].map(|name| node.pod(name));
    let services @ [_, deleted] =
        &[("kept", 1), ("deleted", 2)].map(|(name, number)| Service::new(name, number).exposed());
    let manifests = Manifests::new();
    manifests.apply(&[node.object()]);
    services.iter().for_each(|service| manifests.apply_service(service, &[pod.ready()]));
    let proxy = node.sluice(&manifests).start();
    let [kept_flows, mut deleted_flows] = services.each_ref().map(|service| {
        let addresses = Family::ALL.map(|it| Frontend::ALL.map(|to| service.address(to, it, node)));
        let mut flows = Vec::from_iter(addresses.as_flattened().iter().map(|&to| udp(&client, to)));
        flows.iter_mut().for_each(|flow| wait_for_answer(flow, Some("pod")));
        flows
    });
    proxy.kill();
    proxy.wait();

    manifests.delete(&[deleted.object()]);
    let proxy = node.sluice(&manifests).arg("-v=4").start();
    proxy.wait_for_log("swept conntrack");
    let left = ["ipv4", "ipv6"].map(|family| source_ports(node, &format!("-p udp -f {family}")));
    assert_eq!(&left[0] | &left[1], kept_flows.iter().map(port_of).collect());
    assert_eq!(deleted_flows[0].exchange().pod(), None);
}

#[test]
fn a_large_table_is_swept_through_the_kernels_filters() {
    // Enough for the sweeps to ask for one port at a time.
    const FLOWS: u16 = 34_000;
    let lab = Lab::new();
    let node = &lab.nodes[0];
    let [old, new] = ["old", "new"].map(|name| node.pod(name));
    let service = Service::new("busy", 1);
    let manifests = Manifests::new();
    manifests.apply_service(&service, &[old.ready()]);
    let _proxy = node.sluice(&manifests).start();
    old.nft(
        "add table inet mute; add chain inet mute in { type filter hook input priority 0; };
             add rule inet mute in meta l4proto { tcp, udp } drop",
    );
    for family in Family::ALL {
        let to = service.cluster_ip(family);
        node.netns().run(|| {
            for port in 40_000..40_000 + FLOWS / 2 {
                UdpSocket::bind((family.unspecified(), port)).unwrap().send_to(b"", to).unwrap();
            }
        });
        node.send(Probe::new(Protocol::Tcp, to).timeout(Duration::from_millis(20)));
    }
    let count = || Family::ALL.map(|it| source_ports(node, &format!("-r {}", old.ip(it))).len());
    assert_eq!(count(), [usize::from(FLOWS / 2) + 1; 2]);

    manifests.set_endpoints(&service, &[new.ready()]);
    wait_for_eq("the number of entries", count, [0, 0]);
}
