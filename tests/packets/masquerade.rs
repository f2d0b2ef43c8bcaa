//! How pods are told from other clients, who is masqueraded, and what happens to the mark.

use ipnet::IpNet;
use serde_json::json;
use sluice_lab::{Family, Frontend, Frontend::ClusterIp, Host, Pod, Service, Source};

use crate::support::{
    Expect::{Direct, Masqueraded},
    Site, assert_routes,
};

const EXTERNAL: &[Frontend] = &Frontend::EXTERNAL;

fn ranges_of(pod: &Pod) -> [IpNet; 2] {
    Family::ALL.map(|family| pod.ip(family).into())
}

/// A Service that treats pods and outside clients differently at every frontend.
fn web(site: &Site) -> Service {
    let web = Service::new("web", 1).external_local();
    site.manifests.apply_service(&web, &[site.pods[0].ready(), site.pods[2].ready()]);
    web
}

#[track_caller]
fn assert_detected(site: &Site, web: &Service, client: &Host, is_pod: bool) {
    let [one, _, far] = &site.pods;
    let (all, local) = (&[one, far], &[one]);
    let (inside, outside) =
        if is_pod { (Direct(all), Direct(all)) } else { (Masqueraded(all), Direct(local)) };
    assert_routes(site.node(), web, &[(client, &[ClusterIp], inside), (client, EXTERNAL, outside)]);
}

#[test]
fn each_mode_tells_pods_by_its_own_sign() {
    let site = Site::new();
    let (web, node) = (web(&site), site.node());
    let [one, two, far] = &site.pods;
    let other = node.pod("other");
    let mut object = node.object();
    object["spec"] = json!({"podCIDRs": ranges_of(&other)});
    site.manifests.apply(&[object]);
    let [v4, v6] = ranges_of(two);
    let cluster_cidr = format!("--cluster-cidr={v4},{v6}");

    for (mode, flag, detected) in [
        ("ClusterCIDR", &*cluster_cidr, [true, false]),
        ("NodeCIDR", &cluster_cidr, [false, true]),
        ("BridgeInterface", "--pod-bridge-interface=pod3", [true, false]),
        ("BridgeInterface", "--pod-bridge-interface=pod", [false, false]),
        ("InterfaceNamePrefix", "--pod-interface-name-prefix=pod", [true, true]),
        ("InterfaceNamePrefix", "--pod-interface-name-prefix=pod4", [false, true]),
    ] {
        println!("{mode} {flag}");
        let _proxy = site.start(&[&format!("--detect-local-mode={mode}"), flag]);
        for (client, is_pod) in [two, &other].into_iter().zip(detected) {
            assert_detected(&site, &web, client, is_pod);
        }
        assert_detected(&site, &web, &site.lab.client, false);
        assert_routes(node, &web, &[(node, &Frontend::ALL, Masqueraded(&[one, far]))]);
    }
}

#[test]
fn without_a_cluster_cidr_nobody_is_a_pod_and_cluster_ips_keep_the_source() {
    let site = Site::new();
    let (web, node) = (web(&site), site.node());
    let [one, two, far] = &site.pods;
    let _proxy = site.sluice().without("--cluster-cidr").start();
    assert_routes(
        node,
        &web,
        &[
            (two, &[ClusterIp], Direct(&[one, far])),
            (node, &[ClusterIp], Direct(&[one, far])),
            (two, EXTERNAL, Direct(&[one])),
        ],
    );
}

#[test]
fn masquerade_all_covers_cluster_ips_and_nothing_else() {
    let site = Site::new();
    let web = web(&site);
    let [one, two, far] = &site.pods;
    let _proxy = site.start(&["--masquerade-all"]);
    assert_routes(
        site.node(),
        &web,
        &[
            (two, &[ClusterIp], Masqueraded(&[one, far])),
            (two, EXTERNAL, Direct(&[one, far])),
            (&site.lab.client, EXTERNAL, Direct(&[one])),
        ],
    );
}

#[test]
fn only_the_chosen_bit_of_the_mark_is_read_or_written() {
    let site = Site::new();
    let (node, outside) = (site.node(), &site.lab.client);
    let [one, two, _] = &site.pods;
    let services =
        [Service::new("plain", 1).exposed(), Service::new("sticky", 2).exposed().affinity(60)];
    services.iter().for_each(|service| site.manifests.apply_service(service, &[one.ready()]));

    for (flags, bit) in [
        (&[][..], 14),
        (&["--iptables-masquerade-bit=0"], 0),
        (&["--iptables-masquerade-bit=31"], 31),
    ] {
        let _proxy = site.start(flags);
        let ours = 1_u32 << bit;
        for theirs in [!ours, 0] {
            // A CNI that marks every packet, and drops those whose mark is not what it should be.
            let both = theirs | ours;
            node.nft(&format!(
                "table inet cni {{
                    chain arriving {{ type filter hook prerouting priority -150; meta mark set {theirs}; }}
                    chain sent {{ type filter hook output priority -150; meta mark set {theirs}; }}
                    chain between {{
                        type filter hook forward priority 0
                        iifname eth0 ct state new ct status ! confirmed meta mark != {both} drop
                    }}
                    chain leaving {{ type filter hook postrouting priority 200; meta mark != {theirs} drop; }}
                }}"
            ));
            for service in &services {
                assert_routes(
                    node,
                    service,
                    &[
                        (two, &[ClusterIp], Direct(&[one])),
                        (one, &[ClusterIp], Direct(&[one])),
                        (node, &[ClusterIp], Masqueraded(&[one])),
                        (outside, &Frontend::ALL, Masqueraded(&[one])),
                    ],
                );
            }
            node.nft("delete table inet cni");
        }
    }
}

#[test]
fn new_pod_cidrs_and_interfaces_count_at_once() {
    let site = Site::new();
    let (web, node) = (web(&site), site.node());
    let proxy = site.start(&["--detect-local-mode=NodeCIDR"]);
    let [one, two, _] = &site.pods;
    for (owner, is_pod) in [(one, false), (two, true)] {
        let mut object = node.object();
        object["spec"] = json!({"podCIDRs": ranges_of(owner)});
        site.apply(&[object]);
        assert_detected(&site, &web, two, is_pod);
    }
    drop(proxy);

    let _proxy =
        site.start(&["--detect-local-mode=BridgeInterface", "--pod-bridge-interface=pod4"]);
    assert_detected(&site, &web, &node.pod("late"), true);
}
