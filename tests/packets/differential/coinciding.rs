//! Addresses and ports that coincide, on a node with a CNI's rules and stock kernel settings.

use std::net::SocketAddr;
use std::thread;

use serde_json::json;
use sluice_lab::addresses::PODS;
use sluice_lab::{
    ControlPlane, Endpoint, Family, Host, Lab, Outcome, Protocol, ProxyCommand, Service, Source,
};

use super::stock_node;
use crate::support::patient;

const PORTS: [(&str, Protocol); 2] = [("tcp", Protocol::Tcp), ("udp", Protocol::Udp)];

#[test]
fn coinciding_addresses_are_routed_as_by_kube_proxy() {
    let lab = Lab::new();
    let control_plane = ControlPlane::start(&lab);
    let [node, other] = &lab.nodes;
    let (near, far, bystander) = (node.pod("near"), other.pod("far"), node.pod("bystander"));
    stock_node::use_stock_sysctls(&lab);
    Family::ALL.into_iter().for_each(|it| lab.client.route(PODS.net(it), node.ip(it)));

    let (mut servers, mut frontends) = (Vec::new(), Vec::new());
    let endpoints: [(&Host, &Host); 4] =
        [(node, node), (other, other), (&near, node), (&far, other)];
    for (endpoint, home) in endpoints {
        for (external, is_node_port) in [(&**node, false), (endpoint, false), (endpoint, true)] {
            let number = servers.len() as u16 + 1;
            let service = Service::new(&format!("web-{number}"), number).protocols(&[]).exposed();
            let service = if number.is_multiple_of(2) { service.affinity(600) } else { service };
            let service =
                if home.name() == node.name() { service.external_local() } else { service };
            // The port is the target port too, and may also be the Service's NodePort.
            let port = if is_node_port { service.node_port() } else { 7000 + number };
            let ports = PORTS.map(|(name, _)| {
                let (protocol, node_port) = (name.to_uppercase(), service.node_port());
                json!({"name": name, "protocol": protocol, "port": port, "nodePort": node_port})
            });
            let spec = json!({"spec": {"ports": ports, "externalIPs": external.ips()}});
            let service = (PORTS.into_iter())
                .fold(service, |service, (name, protocol)| service.port(name, protocol, port, port))
                .with(spec);
            control_plane.apply_service(&service, &[Endpoint::new(endpoint.ips(), home.name())]);
            servers.push(endpoint.serve(port));
            frontends.extend(Family::ALL.into_iter().flat_map(|family| {
                let cluster_ip = SocketAddr::new(service.cluster_ip(family).ip(), port);
                [cluster_ip, external.at(family, port), node.at(family, service.node_port())]
            }));
        }
    }

    let frontends = PORTS.iter().flat_map(|port| frontends.iter().map(|&to| (port.1, to)));
    let frontends = Vec::from_iter(frontends);
    let clients: [&Host; 4] = [&bystander, &near, node, &lab.client];
    let record = |proxy: ProxyCommand| -> [Vec<Outcome>; 4] {
        stock_node::add_cni_rules(node);
        let proxy = proxy.arg("--iptables-min-sync-period=0").start();
        lab.settle(&control_plane, [node]);
        let outcomes = thread::scope(|scope| {
            let visit = |client: &Host| frontends.iter().map(|&to| connect(client, to)).collect();
            clients.map(|client| scope.spawn(move || visit(client))).map(|it| it.join().unwrap())
        });
        drop(proxy);
        node.nft("flush ruleset");
        outcomes
    };
    let theirs = record(node.kube_proxy(&control_plane));
    let ours = record(node.sluice(&control_plane));

    let mut faults = Vec::new();
    for ((client, theirs), ours) in clients.iter().zip(&theirs).zip(&ours) {
        for ((to, theirs), ours) in frontends.iter().zip(theirs).zip(ours) {
            if theirs != ours || ours.pod().is_none() {
                faults.push(format!(
                    "{} to {to:?}: kube-proxy {theirs:?}, sluice {ours:?}",
                    client.name()
                ));
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

/// The first packet to a new neighbour can be late, so silence counts only if it lasts.
fn connect(client: &Host, (protocol, to): (Protocol, SocketAddr)) -> Outcome {
    let mut outcomes = (0..3).map(|_| client.send(patient(protocol, to)));
    outcomes.find(|it| *it != Outcome::Silent).unwrap_or(Outcome::Silent)
}
