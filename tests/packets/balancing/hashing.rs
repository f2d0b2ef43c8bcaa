//! `sluice/balance`, and the IPVS schedulers that become it.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use sluice_lab::Family::V4;
use sluice_lab::addresses::{LAN, PODS};
use sluice_lab::{Endpoint, Family, Host, Pod, Probe, Protocol, Service, Source, wait_for_eq};

use crate::failover::{fail, mend, tcp, wait_for_ejected};
use crate::inspect::{ask, sluice};
use crate::support::{Site, Tables, patient};

/// Gives the outside client more addresses.
fn clients(site: &Site, family: Family, count: u32) -> Vec<IpAddr> {
    let addresses = Vec::from_iter((0..count).map(|it| LAN.nth(family, 100 + it)));
    addresses.iter().for_each(|&it| site.lab.client.add_address(it));
    addresses
}

fn pod_of(host: &Host, probe: Probe) -> String {
    let outcome = host.send(probe);
    outcome.pod().unwrap_or_else(|| panic!("{probe}: {outcome:?}")).to_owned()
}

/// The address of the endpoint that `explain` names.
fn foretold(node: &Host, to: SocketAddr, client: &[&str]) -> IpAddr {
    let answer = ask(node, &[&["explain", &to.to_string()], client].concat());
    let endpoint = answer["frontends"][0]["routes"][0]["hashedTo"].as_str();
    endpoint.unwrap_or_else(|| panic!("{answer}")).parse::<SocketAddr>().unwrap().ip()
}

fn name_at(pods: &[Pod], address: IpAddr) -> Option<&str> {
    pods.iter().find(|it| it.ips().contains(&address)).map(|it| it.name())
}

#[test]
fn a_client_meets_one_pod_on_every_node_port_and_protocol_whatever_the_history() {
    let site = Site::new();
    let ([a, b], outside) = (&site.lab.nodes, &site.lab.client);
    let web = Service::new("web", 1).exposed().annotated("sluice/balance", "source-hash");
    let ready = site.pods.each_ref().map(Pod::ready);
    site.manifests.apply(&[web.objects(&ready[2..]), vec![b.object()]].concat());
    let _first = site.start(&[]);
    site.apply(&web.slices(&ready[1..]));
    site.apply(&web.slices(&ready));
    let _second = b.sluice(&site.manifests).start();

    for family in Family::ALL {
        let mut met = BTreeSet::new();
        for client in clients(&site, family, 16) {
            let [at_a, at_b] = [a, b].map(|node| node.at(family, web.node_port()));
            let pod = name_at(&site.pods, foretold(a, at_a, &["--from", &client.to_string()]));
            for (protocol, to) in [
                (Protocol::Tcp, at_a),
                (Protocol::Udp, at_b),
                (Protocol::Tcp, web.load_balancer(family)),
            ] {
                assert_eq!(outside.send(patient(protocol, to).from(client)).pod(), pod, "{client}");
            }
            met.insert(pod);
        }
        assert_eq!(met.len(), 3, "{met:?}");
    }
}

#[test]
fn flow_hash_follows_the_port_in_each_tier_of_the_table() {
    let site = Site::new();
    let (node, one) = (site.node(), &site.pods[0]);
    let web = Service::new("web", 1).annotated("sluice/balance", "flow-hash");
    let _proxy = site.sluice().start();
    for (count, family, ports) in
        [(3, Family::V6, 20_000..20_010), (40, V4, 21_000..21_010), (200, V4, 22_000..22_010)]
    {
        let absent = (0..count).map(|it| Endpoint::new(PODS.pair(5000 + it), "far"));
        site.apply(&web.objects(&Vec::from_iter(absent)));
        Tables::compiled(site.sluice()).assert_in_force(node);
        // Nothing answers at these addresses, but these sets show where a datagram went.
        node.nft(
            "table inet seen { set v4 { type ipv4_addr . inet_service; flags dynamic; }; \
                  set v6 { type ipv6_addr . inet_service; flags dynamic; }; \
                  chain in { type filter hook prerouting priority 0; \
                  add @v4 { ip daddr . udp sport }; add @v6 { ip6 daddr . udp sport }; }; }",
        );
        let (to, from, mut met) =
            (web.cluster_ip(family), one.ip(family).to_string(), BTreeSet::new());
        for port in ports {
            one.send(
                Probe::new(Protocol::Udp, to)
                    .from_port(port)
                    .timeout(std::time::Duration::from_millis(1)),
            );
            let client = ["--protocol=udp", "--from", &from, "--from-port", &port.to_string()];
            let endpoint = foretold(node, to, &client);
            let seen = node.nft("list table inet seen");
            assert!(seen.contains(&format!("{endpoint} . {port}")), "{endpoint}, {port}: {seen}");
            met.insert(endpoint);
        }
        assert!(met.len() > 1, "{met:?}");
        node.nft("delete table inet seen");
    }
}

#[test]
fn the_local_policy_the_relay_and_affinity_follow_the_hash() {
    let site = Site::new();
    let (node, outside, ready) =
        (site.node(), &site.lab.client, site.pods.each_ref().map(Pod::ready));
    let web = Service::new("web", 1).protocols(&[Protocol::Tcp]).only(V4).external_local();
    let web = web.affinity(600).annotated("sluice/balance", "source-hash");
    site.manifests.apply_service(&web, &ready);
    let _proxy = site.start(&["--nodeport-addresses=primary,localhost"]);
    let [port, relay] = [node.ip(V4), V4.loopback()].map(|it| SocketAddr::new(it, web.node_port()));
    let hashed = |to, client: IpAddr| {
        name_at(&site.pods, foretold(node, to, &["--from", &client.to_string()])).unwrap()
    };
    let relayed = || node.send(patient(Protocol::Tcp, relay)).pod().map(str::to_owned);
    wait_for_eq("the relay", relayed, Some(hashed(relay, relay.ip()).to_owned()));

    let clients = clients(&site, V4, 12);
    let probe = patient(Protocol::Tcp, port);
    let pods = || Vec::from_iter(clients.iter().map(|&it| pod_of(outside, probe.from(it))));
    let before = pods();
    assert_eq!(before, Vec::from_iter(clients.iter().map(|&it| hashed(port, it))));
    assert_eq!(BTreeSet::from_iter(before.iter().map(String::as_str)), ["one", "two"].into());

    // A pin outranks the hash, so no client returns.
    site.apply(&web.slices(&ready[1..]));
    assert_eq!(pods(), ["two"; 12]);
    site.apply(&web.slices(&ready));
    assert_eq!(pods(), ["two"; 12]);
}

#[test]
fn a_client_is_rescued_and_returns_when_its_endpoint_does() {
    let site = Site::new();
    let (node, outside) = (site.node(), &site.lab.client);
    let web = Service::new("web", 1).exposed().annotated("sluice/balance", "source-hash");
    site.manifests.apply_service(&web, &site.pods.each_ref().map(Pod::ready));
    let _proxy = site.start(&[]);
    let clients = clients(&site, V4, 20);
    let probe = tcp(node.at(V4, web.node_port()));
    let pods = || Vec::from_iter(clients.iter().map(|&it| pod_of(outside, probe.from(it))));
    let before = pods();
    // Each endpoint in turn, since the one in slot 0 has an alternative of its own.
    for pod in &site.pods {
        fail(pod, "meta l4proto tcp reject with tcp reset");
        assert!(
            before.iter().any(|it| it == pod.name()) && pods().iter().all(|it| it != pod.name())
        );
        wait_for_ejected(node, "refused", 1);
        let stayed = before.iter().zip(pods()).filter(|(old, new)| *old == new).count();
        assert!(stayed + 1 >= before.iter().filter(|it| *it != pod.name()).count());
        mend(pod);
        wait_for_ejected(node, "refused", 0);
        wait_for_eq("the clients to return", pods, before.clone());
    }
}

#[test]
fn the_ipvs_schedulers_sh_and_mh_make_hashing_the_default_and_others_are_named() {
    let site = Site::new();
    let (node, ready) = (site.node(), site.pods.each_ref().map(Pod::ready));
    let plain = Service::new("plain", 1);
    let random = Service::new("random", 2).annotated("sluice/balance", "random");
    site.manifests.apply(&[plain.objects(&ready), random.objects(&ready)].concat());
    let met =
        |web: &Service| node.tally(patient(Protocol::Tcp, web.cluster_ip(V4)), 60).pods().len();
    for (scheduler, expected) in [("sh", 1), ("mh", 1), ("lc", 3)] {
        let flags = ["--proxy-mode=ipvs", &format!("--ipvs-scheduler={scheduler}")];
        let proxy = site.start(&flags);
        assert_eq!([met(&plain), met(&random)], [expected, 3], "{scheduler}");

        let replaced = format!("the IPVS scheduler {scheduler:?} is replaced by a random choice");
        proxy.wait_for_log("the rules are in force");
        let mentions = usize::from(scheduler == "lc");
        assert_eq!(proxy.log().matches(&replaced).count(), mentions);
        assert_eq!(sluice(node, &["doctor"]).stdout.matches(&replaced).count(), mentions);
    }
}
