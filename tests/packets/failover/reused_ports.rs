//! A SYN that meets the conntrack entry of an earlier connection with the same addresses and ports.

use std::net::Shutdown;
use std::time::Duration;

use sluice_lab::{Connection, Family, Host, Probe, Service, Source};

use super::tcp;
use crate::support::Site;

fn source_port(service: &Service, family: Family) -> u16 {
    service.node_port() + family.pick(31_000, 32_000)
}

fn from_one_port(service: &Service, family: Family) -> Probe {
    let probe = tcp(service.cluster_ip(family)).timeout(Duration::from_secs(10));
    probe.from_port(source_port(service, family))
}

/// One connection in each family, to the pod `one`.
fn connect(client: &Host, service: &Service) -> [Connection; 2] {
    Family::ALL.map(|family| {
        let mut connection = client.open(from_one_port(service, family)).unwrap();
        assert_eq!(connection.exchange().pod(), Some("one"));
        connection
    })
}

#[test]
fn the_port_of_a_connection_to_a_lost_pod_can_be_used_again() {
    let site = Site::new();
    let ([one, two, _], client) = (&site.pods, site.node().pod("client"));
    let (unnoticed, noticed) = (Service::new("unnoticed", 1), Service::new("noticed", 2));
    for service in [&unnoticed, &noticed] {
        site.manifests.apply_service(service, &[one.ready()]);
    }
    let _proxy = site.start(&["-v=4"]);
    let connections = [&unnoticed, &noticed].map(|it| connect(&client, it));
    site.apply(&unnoticed.slices(&[one.ready(), two.ready()]));
    site.apply(&noticed.slices(&[one.unready(), two.ready()]));

    one.nft("table inet lost { chain in { type filter hook input priority 0; policy drop; }; }");
    // A client that times out sends no reset.
    client.nft("table inet quiet { chain out { type filter hook output priority 0; tcp flags rst drop; }; }");
    drop(connections);
    for (service, family) in
        [&unnoticed, &noticed].map(|it| Family::ALL.map(|of| (it, of))).concat()
    {
        let outcome = client.send(from_one_port(service, family));
        assert_eq!(outcome.pod(), Some("two"), "{} {family:?}: {outcome:?}", service.name());
    }
}

#[test]
fn so_can_that_of_a_connection_which_was_closed_before_its_handshake_had_ended() {
    let site = Site::new();
    let ([one, two, _], client) = (&site.pods, site.node().pod("client"));
    let web = Service::new("web", 1);
    site.manifests.apply_service(&web, &[one.ready()]);
    let _proxy = site.start(&["-v=4"]);
    client.nft(
        "table inet lossy { chain out { type filter hook output priority 0; \
         tcp flags & (syn | fin) == 0 drop; }; }",
    );
    // With the pod's FIN, the client's port would stay taken.
    one.nft(
        "table inet slow { chain out { type filter hook output priority 0; tcp flags fin drop; }; }",
    );
    let connections = Family::ALL.map(|family| {
        let connection = client.open(from_one_port(&web, family)).unwrap();
        connection.socket().shutdown(Shutdown::Write).unwrap();
        connection
    });
    site.apply(&web.slices(&[two.ready()]));

    one.nft("table inet lost { chain in { type filter hook input priority 0; policy drop; }; }");
    drop(connections);
    client.nft("delete table inet lossy");
    for family in Family::ALL {
        let outcome = client.send(from_one_port(&web, family));
        assert_eq!(outcome.pod(), Some("two"), "{family:?}: {outcome:?}");
    }
}

#[test]
fn a_forged_syn_ends_no_connection_to_a_pod_that_is_in_use() {
    let site = Site::new();
    let ([one, two, _], client) = (&site.pods, site.node().pod("client"));
    let web = Service::new("web", 1);
    site.manifests.apply_service(&web, &[one.ready()]);
    let proxy = site.start(&["-v=4"]);
    let connections = connect(&client, &web);
    site.apply(&web.slices(&[one.ready(), two.ready()]));

    for family in Family::ALL {
        let port = source_port(&web, family);
        client.nft(&format!(
            "table inet forge {{ chain out {{ type filter hook output priority -300; \
             tcp sport {} tcp sport set {port}; }}; }}",
            port + 1
        ));
        let forged = tcp(web.cluster_ip(family)).from_port(port + 1);
        assert_eq!(client.send(forged.timeout(Duration::from_millis(500))).pod(), None);
    }
    proxy.wait_for_log("result=Ok(false)");
    assert!(!proxy.log().contains("result=Ok(true)"));
    for mut connection in connections {
        assert_eq!(connection.exchange().pod(), Some("one"));
    }
}
