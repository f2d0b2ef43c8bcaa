//! The `healthCheckNodePort` of Services with the external policy Local.

use std::{
    io::ErrorKind,
    net::{SocketAddr, TcpListener},
};

use sluice_lab::{
    Family, Frontend, HEALTHZ_PORT, Host, Lab, Manifests, Protocol, Proxy, Service, Source,
    addresses::LAN, wait_for_eq,
};

use crate::support::{Cluster, Expect::Direct, Site, assert_routes};

/// Waits for the whole answer that kube-proxy gives for `count` ready local endpoints.
#[track_caller]
fn wait_for_count(client: &Host, node: &Host, service: &Service, count: usize) {
    const HEADERS: [&str; 3] =
        ["Content-Type", "X-Content-Type-Options", "X-Load-Balancing-Endpoint-Weight"];
    let name = service.name();
    let body = format!(
        "{{\n\t\"service\": {{\n\t\t\"namespace\": \"default\",\n\t\t\"name\": \"{name}\"\n\t}},\n\
         \t\"localEndpoints\": {count},\n\t\"serviceProxyHealthy\": true\n}}"
    );
    let headers = ["application/json", "nosniff", &count.to_string()].map(|it| Some(it.to_owned()));
    let expected = (if count > 0 { 200 } else { 503 }, headers, body);

    for (family, path) in [(Family::V4, "/healthz"), (Family::V6, "/any/path?at=all")] {
        let address = node.at(family, service.health_port());
        let ask = || {
            let reply = client.get(address, path).map_err(|error| error.kind())?;
            let headers = HEADERS.map(|name| reply.header(name).map(str::to_owned));
            Ok::<_, ErrorKind>((reply.status, headers, reply.body))
        };
        wait_for_eq(&address.to_string(), ask, Ok(expected.clone()));
    }
}

#[track_caller]
fn wait_for_status(client: &Host, address: SocketAddr, expected: Result<u16, ErrorKind>) {
    let ask = || client.get(address, "/").map(|reply| reply.status).map_err(|error| error.kind());
    wait_for_eq(&address.to_string(), ask, expected);
}

fn start_with_a_local_endpoint() -> (Site, Service, Proxy) {
    let (site, web) = (Site::new(), Service::new("web", 1).external_local());
    site.manifests.apply_service(&web, &[site.pods[0].ready()]);
    let proxy = site.sluice().start();
    wait_for_count(&site.lab.client, site.node(), &web, 1);
    (site, web, proxy)
}

const CLOSED: Result<u16, ErrorKind> = Err(ErrorKind::ConnectionRefused);

#[test]
fn it_counts_ready_local_endpoints_and_fails_while_terminating_ones_still_serve() {
    let cluster = Cluster::shared();
    let (balancer, [a, b]) = (&cluster.lab.client, &cluster.lab.nodes);
    let (one, two, far) = (a.pod("one"), a.pod("two"), b.pod("far"));
    let web = cluster.service("health").external_local();

    cluster.apply(&web, &[one.ready(), two.ready(), far.unready()]);
    wait_for_count(balancer, a, &web, 2);
    wait_for_count(balancer, b, &web, 0);

    cluster.set_endpoints(&web, &[one.terminating(), two.ready(), far.ready()]);
    wait_for_count(balancer, a, &web, 1);
    wait_for_count(balancer, b, &web, 1);

    cluster.set_endpoints(&web, &[one.terminating(), two.terminating(), far.ready()]);
    wait_for_count(balancer, a, &web, 0);
    assert_routes(a, &web, &[(balancer, &Frontend::EXTERNAL, Direct(&[&one, &two]))]);
}

#[test]
fn it_opens_and_closes_with_the_policy_and_the_service() {
    let cluster = Cluster::shared();
    let (balancer, node) = (&cluster.lab.client, &cluster.lab.nodes[0]);
    let wide = cluster.service("closing").exposed();
    let local = wide.clone().external_local();
    let wait_until_closed = || {
        for family in Family::ALL {
            wait_for_status(balancer, node.at(family, local.health_port()), CLOSED);
        }
    };

    cluster.apply(&local, &[]);
    wait_for_count(balancer, node, &local, 0);
    cluster.apply(&wide, &[]);
    wait_until_closed();

    cluster.apply(&local, &[]);
    wait_for_count(balancer, node, &local, 0);
    cluster.control_plane.delete_service(&local);
    wait_until_closed();
}

#[test]
fn a_pass_means_that_the_rules_are_in() {
    let cluster = Cluster::shared();
    let (balancer, node) = (&cluster.lab.client, &cluster.lab.nodes[0]);
    let pod = node.pod("web");
    let web = cluster.service("committed").external_local();
    cluster.apply(&web, &[]);

    for family in Family::ALL.into_iter().cycle().take(10) {
        let health = node.at(family, web.health_port());
        cluster.control_plane.set_endpoints(&web, &[pod.ready()]);
        wait_for_status(balancer, health, Ok(200));
        assert_eq!(balancer.probe(Protocol::Tcp, web.load_balancer(family)).pod(), Some("web"));
        cluster.set_endpoints(&web, &[]);
        wait_for_count(balancer, node, &web, 0);
    }
}

#[test]
fn it_follows_the_nodes_addresses() {
    let (site, web, _proxy) = start_with_a_local_endpoint();
    let (balancer, node) = (&site.lab.client, site.node());

    let second = LAN.pair(100);
    for ip in second {
        node.add_address(ip);
        wait_for_status(balancer, (ip, web.health_port()).into(), CLOSED);
    }

    let mut moved = node.object();
    for (index, ip) in second.iter().enumerate() {
        moved["status"]["addresses"][index]["address"] = ip.to_string().into();
    }
    site.manifests.apply(&[moved]);
    for ip in second {
        wait_for_status(balancer, (ip, web.health_port()).into(), Ok(200));
        wait_for_status(balancer, node.at(Family::of(ip), web.health_port()), CLOSED);
    }
}

#[test]
fn it_answers_at_a_balancers_address_that_a_route_makes_local() {
    let (site, web, _proxy) = start_with_a_local_endpoint();
    let (balancer, node) = (&site.lab.client, site.node());

    for family in Family::ALL {
        let ip = web.load_balancer(family).ip();
        // As GCE's guest agent does, some time after the Service has got the address.
        node.iproute(&format!("route add local {ip} dev eth0 proto 66"));
        let healthz = || balancer.get((ip, HEALTHZ_PORT).into(), "/healthz").map(|it| it.status);
        wait_for_eq("/healthz", || healthz().ok(), Some(200));
        wait_for_status(balancer, (ip, web.health_port()).into(), Ok(200));
        assert_eq!(balancer.probe(Protocol::Tcp, web.load_balancer(family)).pod(), Some("one"));
    }
}

#[test]
fn a_taken_port_is_reported_and_retried_and_holds_up_nothing() {
    let lab = Lab::new();
    let (balancer, node) = (&lab.client, &lab.nodes[0]);
    let pod = node.pod("web");
    let blocked = Service::new("blocked", 1).external_local();
    let free = Service::new("free", 2).external_local();
    let address = node.at(Family::V4, blocked.health_port());
    let squatter = node.netns().run(|| TcpListener::bind(address)).unwrap();

    let manifests = Manifests::new();
    manifests.apply(&[node.object()]);
    manifests.apply_service(&blocked, &[pod.ready()]);
    manifests.apply_service(&free, &[pod.ready()]);
    let proxy = node.sluice(&manifests).start();

    let report = proxy.wait_for_log("in use");
    assert!(report.contains("default/blocked"), "{report}");
    assert!(report.contains(&blocked.health_port().to_string()), "{report}");
    wait_for_count(balancer, node, &free, 1);
    assert_routes(node, &blocked, &[(balancer, &Frontend::EXTERNAL, Direct(&[&pod]))]);

    drop(squatter);
    wait_for_count(balancer, node, &blocked, 1);
}
