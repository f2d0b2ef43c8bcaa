//! Traffic to the range of ClusterIPs that is for none of our frontends.

use std::net::SocketAddr;

use serde_json::json;
use sluice_lab::{
    ControlPlane, Family, Frontend::ClusterIp, Host, Lab, Method, Node, Outcome, POD_PORT,
    Protocol, SERVICE_PORT, Service, Source, addresses::SERVICES,
};

use crate::support::{
    Expect::{self, Direct, Masqueraded, Refused, Silent},
    Site, assert_routes, patient, service_cidr,
};

/// Its ClusterIPs have a port, but not the one that is probed.
fn wrong_port() -> Service {
    Service::new("wrong-port", 1).protocols(&[]).port("other", Protocol::Tcp, 81, POD_PORT)
}

fn unallocated() -> Service {
    Service::new("unallocated", 2)
}

/// Tells a drop from a packet that left the node: the latter is refused.
fn refuse_what_leaves(lab: &Lab) {
    let (node, next_hop) = (&lab.nodes[0], &lab.control);
    for family in Family::ALL {
        let address = unallocated().cluster_ip(family).ip();
        next_hop.add_address(address);
        node.route(address.into(), next_hop.ip(family));
    }
}

#[track_caller]
fn assert_for_all(node: &Node, clients: &[&Host], service: &Service, expect: Expect) {
    let rows = Vec::from_iter(clients.iter().map(|&client| (client, &[ClusterIp][..], expect)));
    assert_routes(node, service, &rows);
}

#[test]
fn a_wrong_port_is_refused_and_an_unallocated_address_is_dropped() {
    let site = Site::new();
    let (node, pod) = (site.node(), &site.pods[0]);
    let clients = [node, &**pod, &site.lab.client];
    refuse_what_leaves(&site.lab);
    let cidr = service_cidr("all", &SERVICES.to_string());
    site.manifests.apply(&[cidr.clone(), service_cidr("nested", "10.96.1.0/24")]);
    site.manifests.apply_service(&wrong_port(), &[pod.ready()]);
    let _proxy = site.start(&[]);
    assert_for_all(node, &clients, &wrong_port(), Refused);
    assert_for_all(node, &clients, &unallocated(), Silent);

    site.manifests.delete(&[cidr]);
    site.apply(&[service_cidr("nested", "10.96.2.0/24")]);
    assert_for_all(node, &[node], &unallocated(), Refused);
    assert_for_all(node, &clients, &wrong_port(), Refused);
}

#[test]
fn a_cluster_without_the_service_cidr_api_is_routed() {
    let lab = Lab::new();
    let control_plane = ControlPlane::start_with(&lab, &["--emulated-version=1.32"]);
    let node = &lab.nodes[0];
    let (pod, web) = (node.pod("web"), Service::new("web", 3));
    refuse_what_leaves(&lab);
    control_plane.apply_service(&web, &[pod.ready()]);
    control_plane.apply_service(&wrong_port(), &[pod.ready()]);
    let _proxy = node.sluice(&control_plane).start();
    assert!(
        control_plane
            .api
            .request(Method::GET, "/apis/networking.k8s.io/v1/servicecidrs", None)
            .is_err()
    );

    assert_for_all(node, &[node], &web, Masqueraded(&[&pod]));
    assert_for_all(node, &[node], &wrong_port(), Refused);
    assert_for_all(node, &[node], &unallocated(), Refused);
}

#[test]
fn another_proxys_cluster_ip_is_dropped_only_if_that_proxy_leaves_it() {
    let site = Site::new();
    let node = site.node();
    let [one, two, far] = &site.pods;
    refuse_what_leaves(&site.lab);
    let labels = json!({"service.kubernetes.io/service-proxy-name": "other"});
    let delegated = unallocated().with(json!({"metadata": {"labels": labels}}));
    site.manifests.apply(&[service_cidr("all", &SERVICES.to_string())]);
    site.manifests.apply_service(&delegated, &[far.ready()]);
    let _proxy = site.start(&[]);
    assert_for_all(node, &[node, two], &delegated, Silent);

    for family in Family::ALL {
        let (ip, from) = (family.pick("ip", "ip6"), delegated.cluster_ip(family).ip());
        let rule = format!(
            "{ip} daddr {from} meta l4proto {{ tcp, udp, sctp }} dnat to {}",
            one.at(family, POD_PORT)
        );
        node.nft(&format!(
            "table {ip} other {{
                chain arriving {{ type nat hook prerouting priority -100; {rule}; }}
                chain sent {{ type nat hook output priority -100; {rule}; }}
            }}"
        ));
    }
    assert_for_all(node, &[node, two], &delegated, Direct(&[one]));
}

/// NodeLocal DNSCache gives the node the ClusterIP of the cluster's DNS, and exempts it from conntrack.
#[test]
fn untracked_traffic_to_a_cluster_ip_that_the_node_holds_is_left_alone() {
    const HEALTH_PORT: u16 = 8081;
    let site = Site::new();
    let node = site.node();
    let [one, two, _] = &site.pods;
    let dns = Service::new("dns", 1);
    site.manifests.apply(&[service_cidr("all", &SERVICES.to_string())]);
    let _proxy = site.start(&[]);

    let ips = Family::ALL.map(|family| dns.cluster_ip(family).ip());
    for (ip, table) in ips.into_iter().zip(["ip", "ip6"]) {
        node.add_address(ip);
        let ports = format!("{{ {SERVICE_PORT}, {HEALTH_PORT} }}");
        let rules = format!(
            "{table} daddr {ip} th dport {ports} notrack; {table} saddr {ip} th sport {ports} notrack"
        );
        node.nft(&format!(
            "table {table} cache {{
                chain arriving {{ type filter hook prerouting priority raw; {rules}; }}
                chain sent {{ type filter hook output priority raw; {rules}; }}
            }}"
        ));
    }
    let cache = node.alias("cache", ips);
    let _servers = [SERVICE_PORT, HEALTH_PORT].map(|port| cache.serve(port));

    for endpoints in [&[one.ready()][..], &[]] {
        site.apply(&dns.objects(endpoints));
        for family in Family::ALL {
            for (client, port) in
                [(&**two, SERVICE_PORT), (&cache, SERVICE_PORT), (&cache, HEALTH_PORT)]
            {
                for protocol in [Protocol::Tcp, Protocol::Udp] {
                    let probe = patient(protocol, SocketAddr::new(cache.ip(family), port));
                    assert_eq!(
                        client.send(probe),
                        Outcome::answered("cache", client.ip(family)),
                        "{probe}"
                    );
                }
            }
        }
    }
}
