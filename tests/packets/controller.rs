//! Slices written by the real kube-controller-manager.

use serde_json::{Value, json};
use sluice_lab::{Family, Pod, Protocol, Service, Source, Traffic, wait_for_eq};

use crate::support::{Cluster, patient};

/// A Pod object, with the status that a kubelet would report.
fn running(pod: &Pod, service: &Service) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"namespace": "default", "name": pod.name(), "labels": {"app": service.name()}},
        "spec": {"nodeName": pod.node().name(), "containers": [{"name": "web", "image": "web"}]},
        "status": {
            "phase": "Running",
            "podIP": pod.ip(Family::V4),
            "podIPs": Family::ALL.map(|family| json!({"ip": pod.ip(family)})),
            "conditions": [{"type": "Ready", "status": "True"}],
        },
    })
}

#[test]
fn a_pod_deleted_with_a_grace_period_serves_until_it_is_replaced() {
    let cluster = Cluster::shared();
    let (outside, [a, b]) = (&cluster.lab.client, &cluster.lab.nodes);
    let api = &cluster.control_plane.api;
    let _controller = cluster.control_plane.start_controller_manager();
    let (client, old, new, far) = (a.pod("client"), a.pod("old"), a.pod("new"), b.pod("far"));
    let web = cluster.service("selected").external_local();
    let web = web.clone().with(json!({"spec": {"selector": {"app": web.name()}}}));

    let inside_probe = |family| patient(Protocol::Tcp, web.cluster_ip(family));
    let outside_probe = |family| patient(Protocol::Tcp, web.load_balancer(family));
    let wait_for_state = |health: u16, inside: &[&str], from_outside: &[&str]| {
        for family in Family::ALL {
            let ask = || outside.get(a.at(family, web.health_port()), "/").ok().map(|it| it.status);
            wait_for_eq("the health port", ask, Some(health));
            for (host, probe, pods) in [
                (&*client, inside_probe(family), inside),
                (outside, outside_probe(family), from_outside),
            ] {
                let seen = || host.tally(probe, 40).pods().join(" ");
                wait_for_eq(&format!("the pods behind {probe}"), seen, pods.join(" "));
            }
        }
    };

    cluster.control_plane.apply(&[web.object(), running(&old, &web), running(&far, &web)]);
    wait_for_state(200, &["far", "old"], &["old"]);
    let traffic = Family::ALL.map(|family| {
        [client.traffic(inside_probe(family)), outside.traffic(outside_probe(family))]
    });

    api.delete_with_grace(&running(&old, &web), 3600);
    wait_for_state(503, &["far"], &["old"]);

    api.apply(&running(&new, &web));
    wait_for_state(200, &["far", "new"], &["new"]);

    api.delete_with_grace(&running(&old, &web), 0);
    let slices = format!(
        "/apis/discovery.k8s.io/v1/endpointslices?labelSelector=kubernetes.io/service-name={}",
        web.name()
    );
    wait_for_eq("old in a slice", || api.get(&slices).to_string().contains("\"old\""), false);
    cluster.settle();
    wait_for_state(200, &["far", "new"], &["new"]);

    for tally in traffic.into_iter().flatten().map(Traffic::stop) {
        assert_eq!(tally.failures(), 0, "{tally:?}");
    }
}
