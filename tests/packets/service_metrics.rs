//! `--service-metrics`.

use std::thread;

use serde_json::json;
use sluice_lab::{Family, Frontend, Host, Outcome, Probe, Protocol, Service, Source};

use crate::metrics::Scrape;
use crate::support::{Site, Tables, patient};

const ON: &[&str] = &["--service-metrics"];

/// The new and the rejected connections of a Service's port.
fn counts(scrape: &Scrape, service: &Service, protocol: Protocol) -> Option<[u32; 2]> {
    let (name, protocol) = (service.name(), protocol.name());
    let labels = format!(
        r#"port="80",protocol="{protocol}",service_name="{name}",service_namespace="default""#
    );
    let value = |metric| scrape.value(&format!("sluice_service_{metric}_total{{{labels}}}"));
    Some([value("connections")? as u32, value("rejected_connections")? as u32])
}

/// One connection to each frontend in each family and protocol. Returns how many were not answered.
fn visit(site: &Site, client: &Host, service: &Service) -> usize {
    let send = |frontend, family, protocol| {
        client.send(Probe::new(protocol, service.address(frontend, family, site.node())))
    };
    thread::scope(|scope| {
        let mut probes = Vec::new();
        for (frontend, family) in
            Frontend::ALL.into_iter().flat_map(|it| Family::ALL.map(|f| (it, f)))
        {
            probes.extend(Protocol::ALL.map(|it| scope.spawn(move || send(frontend, family, it))));
        }
        probes.into_iter().map(|it| it.join().unwrap()).filter(|it| it.pod().is_none()).count()
    })
}

#[test]
fn each_connection_counts_once_and_each_refusal_too() {
    let site = Site::new();
    let [near, _, far] = site.pods.each_ref().map(|pod| vec![pod.ready()]);
    let ranges = json!({"spec": {"loadBalancerSourceRanges": ["192.0.2.0/30", "2001:db8:f::/64"]}});
    // With the number of its eight frontends that turn an outside client away.
    let rows = [
        (Service::new("plain", 1).exposed(), &near, 0),
        (Service::new("sticky", 2).exposed().affinity(60), &near, 0),
        (Service::new("empty", 3).exposed(), &Vec::new(), 8),
        (Service::new("external-local", 4).external_local(), &far, 6),
        (Service::new("internal-local", 5).exposed().internal_local(), &far, 2),
        (Service::new("guarded", 6).exposed().with(ranges.clone()), &near, 2),
        (Service::new("guarded-and-empty", 7).exposed().with(ranges), &Vec::new(), 8),
    ];
    rows.iter().for_each(|(service, pods, _)| site.manifests.apply_service(service, pods));
    let _proxy = site.start(ON);
    assert_eq!(counts(&Scrape::of(site.node()), &rows[0].0, Protocol::Tcp), Some([0, 0]));

    for (service, _, refused) in &rows {
        let unanswered = visit(&site, &site.lab.client, service);
        assert_eq!(unanswered, refused * Protocol::ALL.len(), "{}", service.name());
    }
    let scrape = Scrape::of(site.node());
    for (service, _, refused) in &rows {
        for protocol in Protocol::ALL {
            let (found, name) = (counts(&scrape, service, protocol), service.name());
            assert_eq!(found, Some([8, *refused as u32]), "{name}, {protocol:?}");
        }
    }
}

#[test]
fn counts_follow_the_service_and_the_flag_comes_and_goes_under_traffic() {
    let site = Site::new();
    let (node, client, pod) = (site.node(), &site.pods[1], &site.pods[0]);
    let (web, busy) = (Service::new("web", 1).exposed(), Service::new("busy", 2));
    site.manifests.apply_service(&web, &[pod.ready()]);
    site.manifests.apply_service(&busy, &[pod.ready()]);
    site.manifests.apply_service(&Service::new("far", 3).internal_local(), &[site.pods[2].ready()]);
    let tcp = || counts(&Scrape::of(node), &web, Protocol::Tcp);
    let connect = |from: &Host, to| {
        assert!(matches!(from.send(patient(Protocol::Tcp, to)), Outcome::Answered(_)));
    };
    let proxy = site.start(&[]);
    assert_eq!(tcp(), None, "it is off by default");
    let traffic = client.traffic(patient(Protocol::Tcp, busy.cluster_ip(Family::V4)));

    drop(proxy);
    let proxy = site.start(ON);
    connect(client, web.load_balancer(Family::V4));
    connect(node, web.cluster_ip(Family::V6));
    assert_eq!(tcp(), Some([2, 0]));
    site.apply(&Service::new("web", 1).objects(&[site.pods[2].ready()]));
    assert_eq!(tcp(), Some([2, 0]), "a frontend's counts outlive it");

    drop(proxy);
    let proxy = site.start(ON);
    connect(node, web.cluster_ip(Family::V6));
    assert_eq!(tcp(), Some([1, 0]), "a new process counts from 0");
    site.manifests.delete(&[web.object()]);
    site.apply(&[]);
    assert_eq!(tcp(), None);

    drop(proxy);
    let _proxy = site.start(&[]);
    Tables::compiled(site.sluice()).wait_until_alone(node);
    traffic.wait_for_more(2);
    assert_eq!(traffic.stop().failures(), 0);
}
