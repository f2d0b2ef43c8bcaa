//! Every way to reach a Service, and the source address that its pods see.

use std::net::SocketAddr;

use sluice_lab::{
    Endpoint, Family, Frontend, Frontend::ClusterIp, Outcome, POD_PORT, Protocol, SERVICE_PORT,
    Source,
};

use crate::support::{
    Cluster,
    Expect::{Direct, Masqueraded, Silent},
    assert_routes, patient,
};

#[test]
fn every_frontend_reaches_the_pods_of_both_nodes() {
    let cluster = Cluster::shared();
    let (lab, [a, b]) = (&cluster.lab, &cluster.lab.nodes);
    let pods = [&a.pod("on-a"), &b.pod("on-b")];
    let web = cluster.service("web").exposed();
    cluster.apply(&web, &pods.map(|pod| pod.ready()));

    for node in &lab.nodes {
        lab.send_service_traffic_to(&web, node);
        let pod = node.pod("client");
        assert_routes(
            node,
            &web,
            &[
                (&pod, &[ClusterIp], Direct(&pods)),
                (&pod, &Frontend::EXTERNAL, Masqueraded(&pods)),
                (node, &Frontend::ALL, Masqueraded(&pods)),
                (&lab.client, &Frontend::ALL, Masqueraded(&pods)),
            ],
        );
    }
}

#[test]
fn a_pod_that_reaches_itself_is_masqueraded() {
    let cluster = Cluster::shared();
    let node = &cluster.lab.nodes[0];
    let (pod, neighbour) = (node.pod("itself"), node.pod("neighbour"));
    // Under the Local policy nothing but the hairpin masquerades a pod's traffic.
    let web = cluster.service("hairpin").external_local();
    cluster.apply(&web, &[pod.ready(), neighbour.ready()]);

    assert_routes(node, &web, &[(&pod, &Frontend::ALL, Direct(&[&pod, &neighbour]))]);
}

#[test]
fn each_port_leads_to_its_own_target() {
    let cluster = Cluster::shared();
    let (client, node) = (&cluster.lab.client, &cluster.lab.nodes[0]);
    let (first, second) = (node.pod("first"), node.pod("second"));
    second.stop();
    let _admin = second.serve(9090);

    // Ports join their slices by name, so each pod backs one port only.
    let base = cluster.service("ports").exposed().protocols(&[]);
    let web = |service: sluice_lab::Service| service.port("web", Protocol::Tcp, 80, POD_PORT);
    let admin = |service: sluice_lab::Service| service.port("admin", Protocol::Tcp, 81, 9090);
    for family in Family::ALL {
        let name = |port| format!("{}-{port}-{}", base.name(), family.pick(4, 6));
        cluster.control_plane.apply(&[
            web(base.clone()).slice(&name("web"), family, &[first.ready()]),
            admin(base.clone()).slice(&name("admin"), family, &[second.ready()]),
        ]);
    }
    cluster.control_plane.apply(&[admin(web(base.clone())).object()]);
    cluster.settle();

    for family in Family::ALL {
        for frontend in Frontend::ALL {
            let address = base.address(frontend, family, node);
            for (offset, pod) in [(0, "first"), (1, "second")] {
                let probe = patient(Protocol::Tcp, (address.ip(), address.port() + offset).into());
                let tally = client.tally(probe, 10);
                assert_eq!(tally.by_pod(), [(pod, 10)].into(), "{probe}: {tally:?}");
            }
        }
    }
}

#[test]
fn the_endpoints_of_several_slices_add_up() {
    let cluster = Cluster::shared();
    let [a, b] = &cluster.lab.nodes;
    let (client, first, second) = (a.pod("client"), a.pod("first"), b.pod("second"));
    let web = cluster.service("sliced");
    let more = Family::ALL.map(|family| {
        web.slice(&format!("{}-more-{}", web.name(), family.pick(4, 6)), family, &[second.ready()])
    });

    cluster.control_plane.apply(&more);
    cluster.apply(&web, &[first.ready()]);
    assert_routes(a, &web, &[(&client, &[ClusterIp], Direct(&[&first, &second]))]);

    cluster.control_plane.delete(&more);
    cluster.settle();
    assert_routes(a, &web, &[(&client, &[ClusterIp], Direct(&[&first]))]);
}

#[test]
fn a_single_stack_service_exists_in_its_own_family_only() {
    let cluster = Cluster::shared();
    let (client, node) = (&cluster.lab.client, &cluster.lab.nodes[0]);
    let pod = node.pod("web");
    for (own, other) in [(Family::V4, Family::V6), (Family::V6, Family::V4)] {
        let web = cluster.service("single").exposed().only(own);
        cluster.apply(&web, &[pod.ready()]);
        let probe = |family| client.probe(Protocol::Tcp, node.at(family, web.node_port()));
        assert_eq!(probe(own).pod(), Some("web"));
        assert_eq!(probe(other), Outcome::Refused);
    }
}

#[test]
fn an_endpoint_on_the_nodes_own_network_is_reached() {
    const PORT: u16 = 8443;
    let cluster = Cluster::shared();
    let (client, [a, b]) = (&cluster.lab.client, &cluster.lab.nodes);
    let _server = a.serve(PORT);
    let web = cluster.service("host").exposed().protocols(&[]);
    let web = web.port("web", Protocol::Tcp, SERVICE_PORT, PORT);
    cluster.apply(&web, &[Endpoint::new(a.ips(), a.name())]);

    for family in Family::ALL {
        let through = |node: &sluice_lab::Node| -> SocketAddr { node.at(family, web.node_port()) };
        // Masquerade happens as a packet leaves, and this one stays.
        let seen = client.probe(Protocol::Tcp, through(a));
        assert_eq!(seen, Outcome::answered(a.name(), client.ip(family)));
        let seen = client.probe(Protocol::Tcp, through(b));
        assert_eq!(seen, Outcome::answered(a.name(), b.ip(family)));
        assert_eq!(a.probe(Protocol::Tcp, web.cluster_ip(family)).pod(), Some(a.name()));
    }
}

#[test]
fn frontends_come_and_go_with_the_service() {
    let cluster = Cluster::shared();
    let (client, node) = (&cluster.lab.client, &cluster.lab.nodes[0]);
    let pod = node.pod("web");
    let inner = cluster.service("changing");
    let outer = inner.clone().exposed();
    let served = Masqueraded(&[&pod]);
    // With no rule, the node refuses its own closed port and forwards the rest into the void.
    let unexposed = |cluster_ip| {
        assert_routes(
            node,
            &outer,
            &[
                (client, &[ClusterIp], cluster_ip),
                (client, &[Frontend::ExternalIp, Frontend::LoadBalancer], Silent),
            ],
        );
        // Not SCTP, which the node refuses only while no other test has a raw socket open there.
        for family in Family::ALL {
            for protocol in [Protocol::Tcp, Protocol::Udp] {
                let closed = patient(protocol, node.at(family, outer.node_port()));
                assert_eq!(client.send(closed), Outcome::Refused);
            }
        }
    };

    cluster.apply(&outer, &[pod.ready()]);
    assert_routes(node, &outer, &[(client, &Frontend::ALL, served)]);

    cluster.apply(&inner, &[pod.ready()]);
    unexposed(served);

    cluster.apply(&outer, &[pod.ready()]);
    assert_routes(node, &outer, &[(client, &Frontend::ALL, served)]);

    cluster.control_plane.delete(&[outer.object()]);
    cluster.settle();
    unexposed(Silent);
}
