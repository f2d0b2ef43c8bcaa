use std::sync::Arc;

use serde_json::{Value, json};

use crate::{Content, Kind, Name, Object, Planner, Routing, Snapshot, decode_object};

const AWS: &str = "aws:///eu-west-1a/i-0123456789abcdef0";
const GCE: &str = "gce://project/europe-west1-b/node-a";
const AZURE: &str = "azure:///subscriptions/1/resourceGroups/a/providers/Microsoft.Compute/a";

fn read(kind: Kind, object: &Value) -> Object {
    let update = decode_object(kind, object.to_string().as_bytes(), "node-a").update;
    let Content::Present(object) = update.content else { panic!("{update:?}") };
    object
}

/// The wait in seconds, on a Node with this provider ID, for a Service with these annotations.
fn wait(provider_id: &str, policy: &str, annotations: &[(&str, u32)]) -> Option<u64> {
    let annotations = Value::from_iter(
        (annotations.iter())
            .map(|(key, value)| (format!("service.beta.kubernetes.io/{key}"), value.to_string())),
    );
    let node = json!({"metadata": {"name": "node-a"}, "spec": {"providerID": provider_id}});
    let service = json!({
        "metadata": {"name": "web", "annotations": annotations},
        "spec": {
            "type": "LoadBalancer",
            "clusterIP": "10.96.0.1",
            "ports": [{"port": 80}],
            "externalTrafficPolicy": policy,
            "healthCheckNodePort": 30000,
        },
    });
    let (Object::Node(node), Object::Service(service)) =
        (read(Kind::Node, &node), read(Kind::Service, &service))
    else {
        panic!("an object has changed its kind")
    };
    let snapshot = Snapshot { service: Some(Arc::new(service)), slices: Box::default() };
    let (routing, changed) = (Routing::default(), vec![(Name::new("", "web"), snapshot)]);
    let mut planner = Planner::new(&routing);
    planner.update(&routing, Some(&node), &[], changed, &mut Vec::new());
    let (_, plan) = planner.plans()[0];
    plan.cloud_detection_time().map(|it| it.as_secs())
}

#[test]
fn only_a_known_cloud_with_a_health_port_has_a_wait() {
    assert_eq!([AWS, GCE, AZURE].map(|id| wait(id, "Local", &[])), [65, 25, 15].map(Some));
    for id in ["", "aws", "kind://docker/aws/gce", "azurestack://a", "hcloud://1"] {
        assert_eq!(wait(id, "Local", &[]), None, "{id}");
    }
    assert_eq!(wait(AWS, "Cluster", &[]), None);
}

#[test]
fn each_annotation_replaces_one_default_of_its_own_cloud() {
    for (key, value, waits) in [
        ("aws-load-balancer-healthcheck-interval", 30, [185, 25, 15]),
        ("aws-load-balancer-healthcheck-unhealthy-threshold", 2, [25, 25, 15]),
        ("aws-load-balancer-healthcheck-timeout", 2, [62, 25, 15]),
        ("aws-load-balancer-healthcheck-healthy-threshold", 9, [65, 25, 15]),
        ("azure-load-balancer-health-probe-interval", 10, [65, 25, 25]),
        ("azure-load-balancer-health-probe-num-of-probe", 4, [65, 25, 25]),
        ("port_30000_health-probe_interval", 20, [65, 25, 45]),
        ("port_30000_health-probe_num-of-probe", 3, [65, 25, 20]),
    ] {
        let found = [AWS, GCE, AZURE].map(|id| wait(id, "Local", &[(key, value)]));
        assert_eq!(found, waits.map(Some), "{key}");
    }
}

#[test]
fn on_azure_the_slowest_setting_of_any_port_counts() {
    let keys = [
        "azure-load-balancer-health-probe-interval",
        "port_443_health-probe_interval",
        "port_80_health-probe_interval",
    ];
    for values in [[30, 5, 10], [5, 30, 10], [10, 5, 30]] {
        let annotations = Vec::from_iter(keys.into_iter().zip(values));
        assert_eq!(wait(AZURE, "Local", &annotations), Some(65), "{values:?}");
    }
}
