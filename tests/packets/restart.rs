//! Kills, restarts and upgrades, under traffic.

use std::{thread, time::Duration, time::Instant};

use serde_json::{Value, json};
use sluice_lab::{
    DEADLINE, Family, POD_PORT, Population, Probe, Protocol, Proxy, SERVICE_PORT, Service, Source,
    Traffic, addresses::CLIENTS, wait_for_eq,
};
use sluice_netfilter::nft::{Connection, Element};

use crate::support::{Site, Tables, patient};

const IN_FORCE: &str = "the rules are in force";

/// New connections to a Service, from the node and from a pod, in both families.
struct Load(Vec<Traffic>);

impl Load {
    fn start(site: &Site, service: &Service) -> Self {
        let probes = Family::ALL.map(|it| patient(Protocol::Tcp, service.cluster_ip(it)));
        let start = |probe| [site.node().traffic(probe), site.pods[1].traffic(probe)];
        let load = Self(probes.into_iter().flat_map(start).collect());
        load.0.iter().for_each(|traffic| traffic.wait_for_more(10));
        load
    }

    #[track_caller]
    fn assert_no_failure(self) {
        for traffic in self.0 {
            traffic.wait_for_more(10);
            let tally = traffic.stop();
            assert_eq!(tally.failures(), 0, "{tally:?}");
        }
    }
}

/// How many operations its first sync took.
#[track_caller]
fn operations(proxy: &Proxy) -> usize {
    let line = proxy.wait_for_log(IN_FORCE);
    let count = line.split(' ').find_map(|word| word.strip_prefix("operations=")?.parse().ok());
    count.unwrap_or_else(|| panic!("no count in {line:?}"))
}

/// The pods that answer 32 outside clients in each family.
#[track_caller]
fn pins(site: &Site, service: &Service, port: u16) -> Vec<String> {
    let visit = |(family, client)| {
        let probe = patient(Protocol::Tcp, (service.load_balancer(family).ip(), port).into());
        let outcome = site.lab.client.send(probe.from(CLIENTS.nth(family, client)));
        outcome.pod().unwrap_or_else(|| panic!("{probe}: {outcome:?}")).to_owned()
    };
    Family::ALL.into_iter().flat_map(|it| (1..=32).map(move |n| (it, n))).map(visit).collect()
}

/// 32,000 slots: several commits to write, and so many that they are read back by key.
fn crowd() -> Vec<Value> {
    let many = Population::new(20, 100);
    let ports = Vec::from_iter((1..=16).map(|it| json!({"name": format!("p{it}"), "port": it})));
    let objects = |index| {
        let (mut service, mut slice) = (many.service(index), many.slice(index, 0));
        (service["spec"]["ports"], slice["ports"]) = (json!(ports), json!(ports));
        [service, slice]
    };
    (0..many.services).flat_map(objects).collect()
}

#[test]
fn kills_in_the_middle_of_a_large_load_lose_no_connection() {
    let site = Site::new();
    // By its name it is written after the crowd.
    let (node, web) = (site.node(), Service::new("zebra", 1));
    site.manifests.apply_service(&web, &[site.pods[0].ready(), site.pods[2].ready()]);
    site.sluice().start().kill();
    let load = Load::start(&site, &web);

    site.manifests.apply(&crowd());
    let mut kernel = node.netns().run(Connection::open).unwrap();
    let mut cut_short = 0;
    for _ in 0..3 {
        let (before, started) = (kernel.generation().unwrap(), Instant::now());
        let proxy = site.sluice().spawn();
        while kernel.generation().unwrap() == before && !proxy.log().contains(IN_FORCE) {
            assert!(started.elapsed() < DEADLINE, "no commit");
            thread::sleep(Duration::from_millis(1));
        }
        proxy.kill();
        cut_short += usize::from(!proxy.log().contains(IN_FORCE));
    }
    assert!(cut_short > 0, "no kill came during the load");
    assert!(operations(&site.sluice().start()) < 32_000);
    load.assert_no_failure();
    assert_eq!(operations(&site.sluice().start()), 0);

    // No look-up by key finds this one.
    let stray = "{ 192.0.2.1 . tcp . 80 . 7 : 192.0.2.2 . 80 }";
    node.nft(&format!("add element ip sluice address-backends {stray}"));
    let proxy = site.sluice().start();
    // A kernel that does not count a set's elements shows the stray only after the first sync.
    assert!(operations(&proxy) <= 1);
    let ours = sluice_rules::table(sluice_model::Family::V4);
    let has_stray = || {
        let mut is_there = false;
        let each = |it: Element| is_there |= it.key.starts_with(&[192, 0, 2, 1]);
        kernel.read_elements(ours, "address-backends", each).unwrap();
        is_there
    };
    wait_for_eq("the stray", has_stray, false);
    drop(proxy);
    assert_eq!(operations(&site.sluice().start()), 0);
}

#[test]
fn restarts_write_only_the_difference_and_keep_pins_and_udp_flows() {
    let site = Site::new();
    let endpoints = site.pods.each_ref().map(|pod| pod.ready());
    let sticky = Service::new("sticky", 1).exposed().affinity(3600);
    let web = Service::new("web", 2);
    site.manifests.apply_service(&sticky, &endpoints);
    site.manifests.apply_service(&web, &endpoints);
    site.lab.send_service_traffic_to(&sticky, site.node());
    site.sluice().start().kill();
    let pinned = pins(&site, &sticky, SERVICE_PORT);
    let connect = |family| site.node().connect(Protocol::Udp, web.cluster_ip(family)).unwrap();
    let mut flows = Vec::from_iter(Family::ALL.repeat(8).into_iter().map(connect));
    let mut answers = || Vec::from_iter(flows.iter_mut().map(|flow| flow.exchange()));
    let answered = answers();
    assert!(answered.iter().all(|it| it.pod().is_some()), "{answered:?}");
    let load = Load::start(&site, &web);

    let other_skeleton = ["--masquerade-all", "--iptables-masquerade-bit=3"];
    for (flags, differs) in [(&[][..], false), (&other_skeleton, true), (&[], true)] {
        let proxy = site.start(&[flags, &["-v=4"]].concat());
        assert_eq!(operations(&proxy) > 0, differs, "{flags:?}");
        proxy.wait_for_log("swept conntrack");
        assert_eq!(pins(&site, &sticky, SERVICE_PORT), pinned, "{flags:?}");
        assert_eq!(answers(), answered, "{flags:?}");
    }
    load.assert_no_failure();
}

#[test]
fn a_layout_with_other_names_is_replaced_without_a_gap() {
    let site = Site::new();
    let (node, web) = (site.node(), Service::new("web", 1));
    site.manifests.apply_service(&web, &[site.pods[0].ready()]);
    // The node and the pod count through the same source ports. If masquerading kept those, two
    // SYNs could get the same tuple at once, and conntrack would drop one.
    for family in Family::ALL {
        let (ip, address) = family.pick(("ip", "ipv4_addr"), ("ip6", "ipv6_addr"));
        let (from, to) = (web.cluster_ip(family).ip(), site.pods[0].at(family, POD_PORT));
        node.nft(&format!(
            "table {ip} sluice {{
                chain layout-0 {{ }}
                chain to-web {{ meta l4proto tcp dnat to {to}; }}
                map frontends {{ type {address} : verdict; elements = {{ {from} : goto to-web }}; }}
                chain services {{ {ip} daddr vmap @frontends; }}
                chain arriving {{ type nat hook prerouting priority -100; jump services; }}
                chain sent {{ type nat hook output priority -110; jump services; }}
                chain leaving {{
                    type nat hook postrouting priority 100; ct status dnat masquerade fully-random;
                }}
            }}"
        ));
    }
    let load = Load::start(&site, &web);
    let _proxy = site.sluice().start();
    Tables::compiled(site.sluice()).wait_until_alone(node);
    load.assert_no_failure();
}

/// One Service for each part of layout 2.
fn layout_2_objects(site: &Site) -> ([Service; 3], Vec<Value>) {
    let endpoints = site.pods.each_ref().map(|pod| pod.ready().of_pod(pod.name()));
    let ranges = json!({"spec": {"loadBalancerSourceRanges": [CLIENTS.net(Family::V4), CLIENTS.net(Family::V6)]}});
    let tcp = |name, number| Service::new(name, number).protocols(&[Protocol::Tcp]);
    let sticky = tcp("sticky", 1).exposed().affinity(3600).annotated("sluice/split", "one=50");
    let ranged = (tcp("ranged", 2).external_local().affinity(3600).with(ranges))
        .annotated("sluice/port-ranges", "8000-8999");
    let hashed = tcp("hashed", 3).only(Family::V4).annotated("sluice/balance", "source-hash");
    let services = [sticky, ranged, hashed];
    let objects = services.iter().flat_map(|it| it.objects(&endpoints)).collect();
    (services, objects)
}

/// Nodes run this layout, so every later release must take it over. The file never changes. A release
/// whose table differs from it has a new layout.
#[test]
fn layout_2_is_taken_over_unchanged() {
    let site = Site::new();
    let ([sticky, ranged, _], objects) = &layout_2_objects(&site);
    site.manifests.apply(objects);
    [sticky, ranged].into_iter().for_each(|it| site.lab.send_service_traffic_to(it, site.node()));
    site.node().nft(include_str!("restart/layout-2.nft"));
    let pinned = || [pins(&site, sticky, SERVICE_PORT), pins(&site, ranged, POD_PORT)];
    let before = pinned();
    let loads = [sticky, ranged].map(|service| Load::start(&site, service));

    let frozen = Tables::without_history(site.node());
    let _proxy = site.sluice().start();
    frozen.wait_until_alone(site.node());
    assert_eq!(pinned(), before);
    loads.into_iter().for_each(Load::assert_no_failure);
}

/// Nodes run this layout, so every later release must take it over. The file never changes.
#[test]
fn layout_1_is_taken_over_with_its_pins() {
    let site = Site::new();
    let endpoints = site.pods.each_ref().map(|pod| pod.ready());
    let sticky = Service::new("sticky", 1).exposed().affinity(3600);
    let ranges = json!({"spec": {"loadBalancerSourceRanges": ["10.0.0.0/8", "fd00::/8"]}});
    let web = Service::new("web", 2).external_local().with(ranges);
    site.manifests.apply_service(&sticky, &endpoints);
    site.manifests.apply_service(&web, &endpoints);
    site.lab.send_service_traffic_to(&sticky, site.node());
    site.node().nft(include_str!("restart/layout-1.nft"));
    let pinned = pins(&site, &sticky, SERVICE_PORT);
    let loads = [&sticky, &web].map(|service| Load::start(&site, service));

    let _proxy = site.sluice().start();
    Tables::compiled(site.sluice()).wait_until_alone(site.node());
    assert_eq!(pins(&site, &sticky, SERVICE_PORT), pinned);
    loads.into_iter().for_each(Load::assert_no_failure);

    // The map has the new size, if this kernel lets the size of a set change.
    let node = site.node();
    for size in [65_535, 1 << 20] {
        node.nft(&format!(
            "table ip other {{ set s {{ type mark; flags dynamic; size {size}; }}; }}"
        ));
    }
    let [ours, other] = ["map ip sluice clients/default/sticky/tcp/80", "set ip other s"]
        .map(|it| node.nft(&format!("list {it}")).contains("size 1048576"));
    assert_eq!(ours, other);
}

#[test]
fn a_service_that_is_refused_in_the_upgrade_from_layout_1_keeps_its_routing() {
    let site = Site::new();
    let (node, endpoints) = (site.node(), site.pods.each_ref().map(|pod| pod.ready()));
    let ranges = json!({"spec": {"loadBalancerSourceRanges": ["10.0.0.0/8", "fd00::/8"]}});
    let web = Service::new("web", 2).external_local().with(ranges);
    site.manifests.apply_service(&Service::new("sticky", 1).exposed().affinity(3600), &endpoints);
    site.manifests.apply_service(&web, &endpoints);
    site.lab.send_service_traffic_to(&web, node);
    node.nft(include_str!("restart/layout-1.nft"));
    // It has room for only one of the Service's three ports.
    let key = "ipv4_addr . inet_proto . inet_service . ipv4_addr";
    node.nft(&format!("table ip sluice {{ set allowed-sources-8 {{ type {key}; size 1; }}; }}"));
    let load = Load::start(&site, &web);
    let outsider = Probe::new(Protocol::Tcp, web.load_balancer(Family::V4));
    let outsider = outsider.from(CLIENTS.nth(Family::V4, 1));

    for _ in 0..2 {
        let proxy = site.sluice().start();
        assert!(proxy.wait_for_log("set aside").contains("default/web"));
        let inside = site.pods[0].send(patient(Protocol::Tcp, web.load_balancer(Family::V4)));
        assert!(inside.pod().is_some(), "{inside:?}");
        assert_eq!(site.lab.client.send(outsider).pod(), None);
    }
    node.nft("flush chain ip sluice source-ranges; delete set ip sluice allowed-sources-8");
    let _proxy = site.sluice().start();
    Tables::compiled(site.sluice()).wait_until_alone(node);
    load.assert_no_failure();
}
