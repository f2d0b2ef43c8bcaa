//! The node's addresses change under a running proxy.

use std::net::IpAddr;

use serde_json::json;
use sluice_lab::{Protocol, Service, Source, addresses::LAN, wait_for_eq};

use crate::support::Site;

#[test]
fn node_ports_and_health_ports_follow_the_primary_addresses() {
    let site = Site::new();
    let (node, client) = (site.node(), &site.lab.client);
    let web = Service::new("web", 1).external_local();
    site.manifests.apply_service(&web, &[site.pods[0].ready()]);
    let proxy = site.start(&[]);
    let wait_for_open = |ips: [IpAddr; 2], open: bool| {
        for ip in ips {
            let routes =
                || client.probe(Protocol::Tcp, (ip, web.node_port()).into()).pod().is_some();
            let reports = || client.get((ip, web.health_port()).into(), "/").is_ok();
            wait_for_eq(&format!("the ports on {ip}"), || [routes(), reports()], [open; 2]);
        }
    };
    let set_primary = |ips: [IpAddr; 2]| {
        let mut object = node.object();
        object["status"]["addresses"] =
            json!(ips.map(|ip| json!({"type": "InternalIP", "address": ip})));
        site.apply(&[object]);
    };
    let (old, new) = (node.ips(), LAN.pair(100));
    wait_for_open(old, true);

    // The Node names the address before an interface has it.
    set_primary(new);
    wait_for_open(old, false);
    new.into_iter().for_each(|ip| node.add_address(ip));
    wait_for_open(new, true);

    set_primary(old);
    wait_for_open(old, true);
    wait_for_open(new, false);
    proxy.assert_running();
}
