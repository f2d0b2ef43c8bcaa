//! Endpoints on the host network, whose address and port are those of a frontend.

use std::time::Duration;

use serde_json::json;
use sluice_lab::Protocol::{Tcp, Udp};
use sluice_lab::{Endpoint, Family, Probe, SERVICE_PORT, Service, Source, wait_for};

use super::{metric, tcp};
use crate::support::Site;

#[test]
fn an_endpoint_that_is_its_own_frontend_fails_over() {
    let site = Site::new();
    let (client, [node, other]) = (&site.lab.client, &site.lab.nodes);
    let endpoints = [node, other].map(|it| Endpoint::new(it.ips(), it.name()));
    let cases = [(1, Tcp, true), (2, Udp, true), (3, Udp, false)];
    let cases = cases.map(|(number, protocol, is_node_port)| {
        let service = Service::new(&format!("web-{number}"), number).protocols(&[]).exposed();
        let port = if is_node_port { service.node_port() } else { 7000 + number };
        let front = if is_node_port { SERVICE_PORT + number } else { port };
        let name = if protocol == Tcp { "TCP" } else { "UDP" };
        let ports = [
            json!({"name": "p", "protocol": name, "port": front, "nodePort": service.node_port()}),
        ];
        let service = (service.port("p", protocol, front, port))
            .with(json!({"spec": {"ports": ports, "externalIPs": node.ips()}}));
        site.manifests.apply_service(&service, &endpoints);
        (protocol, port, [node, other].map(|it| it.serve(port)))
    });
    let _proxy = site.start(&["--min-sync-period=1h", "--sync-period=1h"]);
    for (protocol, port, [own, _]) in &cases {
        own.stop();
        for family in Family::ALL {
            let to = node.at(family, *port);
            if *protocol == Tcp {
                let ejections = || metric(node, "ejections_total", "refused");
                let before = ejections();
                let connect = || {
                    assert_eq!(client.tally(tcp(to), 20).failures(), 0, "{to}");
                    ejections()
                };
                wait_for(&format!("an ejection of {to}"), connect, |&it| it > before);
                continue;
            }
            let ejections = || metric(node, "ejections_total", "unreachable");
            let (before, probe) =
                (ejections(), Probe::new(Udp, to).timeout(Duration::from_millis(200)));
            let connect = || (client.tally(probe, 8), ejections());
            wait_for(&format!("an ejection of {to}"), connect, |it| it.1 > before);
            wait_for("answers only", || client.tally(probe, 20), |it| it.failures() == 0);
        }
    }
}
