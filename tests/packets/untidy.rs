//! Nodes with other programs' rules, slices that name them wrongly, and addresses that coincide.

use std::net::SocketAddr;

use serde_json::json;
use sluice_lab::addresses::{CLIENTS, SERVICES};
use sluice_lab::{
    Endpoint, Family, Frontend, Lab, Outcome, POD_PORT, Protocol, SERVICE_PORT, Service, Source,
    StubApi,
};

use crate::support::{Site, patient, service_cidr};

#[test]
fn a_pod_reaches_itself_whichever_node_its_slice_names() {
    let site = Site::new();
    let (node, [one, two, _], web) = (site.node(), &site.pods, Service::new("web", 1));
    site.manifests.apply_service(&web, &[Endpoint::new(one.ips(), "node-a.example.internal")]);
    let _proxy = site.start(&[]);
    // All but the last octet of their addresses are the same, or only the last.
    let far = &site.pods[2];
    for family in Family::ALL {
        far.node().route(web.cluster_ip(family).ip().into(), node.ip(family));
    }
    for (family, protocol) in Family::ALL.into_iter().zip([Protocol::Tcp, Protocol::Udp]) {
        let probe = patient(protocol, web.cluster_ip(family));
        assert_eq!(one.send(probe).pod(), Some("one"));
        for other in [two, far] {
            assert_eq!(other.send(probe), Outcome::answered("one", other.ip(family)));
        }
    }
}

#[test]
fn a_name_that_no_node_has_is_reported() {
    let lab = Lab::new();
    let (node, api) = (&lab.nodes[0], StubApi::start(&lab));
    let warning = node.sluice(&api).spawn().wait_for_log(r#"no Node called "node-a""#);
    assert!(warning.contains("WARN") && warning.contains("--hostname-override"), "{warning}");
}

/// By default the kernel sends each client six errors, and then one a second.
#[test]
fn tcp_is_refused_without_any_icmp_error() {
    let site = Site::new();
    let (node, web) = (site.node(), Service::new("web", 1).exposed());
    site.manifests.apply_service(&web, &[]);
    let _proxy = site.start(&[]);
    for client in [&*site.pods[0], node, &site.lab.client] {
        client.nft(
            "table inet deaf { chain in { type filter hook input priority 0; \
             icmp type destination-unreachable drop; icmpv6 type destination-unreachable drop; }; }",
        );
        for family in Family::ALL {
            let wrong_port = SocketAddr::new(web.cluster_ip(family).ip(), SERVICE_PORT + 1);
            for to in Frontend::ALL
                .map(|it| web.address(it, family, node))
                .into_iter()
                .chain([wrong_port])
            {
                let outcome = client.send(patient(Protocol::Tcp, to));
                assert_eq!(outcome, Outcome::Refused, "{} to {to}", client.name());
            }
        }
    }
}

#[test]
fn in_the_older_modes_a_real_host_in_the_service_cidr_is_reachable() {
    let site = Site::new();
    let (node, control) = (site.node(), &site.lab.control);
    let ips = Family::ALL.map(|family| Service::new("unallocated", 2).cluster_ip(family).ip());
    for (ip, family) in ips.into_iter().zip(Family::ALL) {
        control.add_address(ip);
        node.route(ip.into(), control.ip(family));
        control.route(node.pod_cidrs().net(family), node.ip(family));
    }
    let _server = control.alias("real", ips).serve(POD_PORT);
    site.manifests.apply(&[service_cidr("all", &SERVICES.to_string())]);
    for mode in ["--proxy-mode=iptables", "--proxy-mode=ipvs"] {
        let _proxy = site.start(&[mode]);
        for client in [&*site.pods[0], node] {
            for ip in ips {
                let outcome = client.send(patient(Protocol::Tcp, (ip, POD_PORT).into()));
                assert_eq!(outcome.pod(), Some("real"), "{mode}, {} to {ip}", client.name());
            }
        }
    }
}

#[test]
fn a_node_on_which_ipvs_has_left_the_cluster_ips_reaches_remote_endpoints() {
    let site = Site::new();
    let (node, web) = (site.node(), Service::new("web", 1));
    let [v4, v6] = Family::ALL.map(|family| web.cluster_ip(family).ip());
    node.iproute(&format!(
        "link add kube-ipvs0 type bridge\naddress add {v4} dev kube-ipvs0\naddress add {v6} dev kube-ipvs0 nodad"
    ));
    site.manifests.apply_service(&web, &[site.pods[2].ready()]);
    let _proxy = site.start(&["--cluster-cidr="]);
    for family in Family::ALL {
        let outcome = node.send(patient(Protocol::Tcp, web.cluster_ip(family)));
        assert_eq!(outcome, Outcome::answered("far", node.ip(family)));
    }
}

#[test]
fn affinity_holds_although_another_program_masquerades_first() {
    let site = Site::new();
    let (node, web) = (site.node(), Service::new("web", 1).affinity(600));
    for table in ["ip", "ip6"] {
        node.nft(&format!(
            "table {table} cni {{ chain out {{ type nat hook postrouting priority 90; masquerade; }}; }}"
        ));
    }
    site.manifests.apply_service(&web, &site.pods.each_ref().map(|it| it.ready()));
    let (_proxy, client) = (site.start(&[]), node.pod("client"));
    for family in Family::ALL {
        let tally = client.tally(patient(Protocol::Tcp, web.cluster_ip(family)), 30);
        assert_eq!((tally.failures(), tally.pods().len()), (0, 1), "{tally:?}");
    }
}

/// The endpoints use the host network. The first has the external IP, and the Service's port.
#[test]
fn an_endpoint_at_its_frontends_own_address_keeps_its_clients_and_fails_over() {
    let site = Site::new();
    let (client, [node, other]) = (&site.lab.client, &site.lab.nodes);
    let servers = [node, other].map(|it| it.serve(SERVICE_PORT));
    let web = (Service::new("web", 1).protocols(&[]).affinity(600))
        .port("http", Protocol::Tcp, SERVICE_PORT, SERVICE_PORT)
        .with(json!({"spec": {"externalIPs": node.ips()}}));
    let endpoints = [node, other].map(|it| Endpoint::new(it.ips(), it.name()));
    site.manifests.apply_service(&web, &endpoints);
    let _proxy = site.start(&[]);
    let visit = |family| {
        let probe = patient(Protocol::Tcp, node.at(family, SERVICE_PORT));
        let answer =
            |number| client.send(probe.from(CLIENTS.nth(family, number))).pod().map(str::to_owned);
        Vec::from_iter((1..=32).map(answer))
    };
    for family in Family::ALL {
        let pins = visit(family);
        assert!([node, other].iter().all(|it| pins.contains(&Some(it.name().into()))), "{pins:?}");
        assert_eq!(visit(family), pins);
    }

    servers[0].stop();
    for family in Family::ALL {
        assert_eq!(visit(family), vec![Some(other.name().to_owned()); 32]);
    }
}

#[test]
fn a_port_with_the_number_of_a_node_port_disturbs_neither_services_pins() {
    let site = Site::new();
    let (node, first) = (site.node(), Service::new("first", 1).exposed().affinity(600));
    let second = Service::new("second", 2).protocols(&[]).affinity(600);
    let second = second.port("http", Protocol::Tcp, first.node_port(), POD_PORT);
    for service in [&first, &second] {
        site.manifests.apply_service(service, &site.pods.each_ref().map(|it| it.ready()));
    }
    let (_proxy, client) = (site.start(&[]), node.pod("client"));
    for family in Family::ALL {
        let frontends = [second.cluster_ip(family).ip(), node.ip(family)];
        let visit = || {
            frontends.map(|ip| client.send(patient(Protocol::Tcp, (ip, first.node_port()).into())))
        };
        let pins = visit();
        assert!(pins.iter().all(|it| it.pod().is_some()), "{pins:?}");
        (0..20).for_each(|_| assert_eq!(visit(), pins));
    }
}
