//! What the daemon does with its watches: first lists, relists and its own Node.
//!
//! These behaviours disturb a whole cluster, so they take turns on a control plane of their own.

use serde_json::{Value, json};
use sluice_lab::{
    ControlPlane, Family, Frontend, HEALTHZ_PORT, Lab, Method, Outcome, Pod, Protocol, Proxy,
    Service, Signal, Source, User, wait_for, wait_for_eq,
};

use crate::support::{
    Expect::{Masqueraded, Refused, Silent},
    Tables, assert_routes, proxy,
};

#[test]
fn the_daemon_follows_the_api_server_through_its_life() {
    let lab = Lab::new();
    let cluster = ControlPlane::start(&lab);
    let pods = [lab.nodes[0].pod("old"), lab.nodes[0].pod("new")];

    no_rule_is_touched_until_both_lists_are_complete(&lab, &cluster, &pods);

    let proxies = lab.nodes.each_ref().map(|node| proxy(node, &cluster).start());
    healthz_fails_on_a_node_that_is_leaving(&lab, &cluster, &proxies, &pods[0]);
    a_relist_removes_what_has_gone(&lab, &cluster, &proxies[0], &pods);
}

fn no_rule_is_touched_until_both_lists_are_complete(
    lab: &Lab,
    cluster: &ControlPlane,
    [old, new]: &[Pod; 2],
) {
    let node = &lab.nodes[0];
    let web = Service::new("web", 1);
    cluster.apply_service(&web, &[old.ready()]);
    let predecessor = proxy(node, cluster).start();
    lab.settle(cluster, [node]);
    drop(predecessor);
    let tables = Tables::of(node);
    cluster.set_endpoints(&web, &[new.ready()]);

    let kubeconfig = format!("--kubeconfig={}", cluster.kubeconfig(User::Newcomer).display());
    let start_without = |withheld: &str| {
        let resources = ["nodes", "services", "endpointslices"];
        grant(cluster, &Vec::from_iter(resources.into_iter().filter(|it| *it != withheld)));
        let proxy = proxy(node, cluster).arg(&kubeconfig).arg("--v=3").spawn();
        // By the second refusal it has long had the other lists.
        let is_refusal = |line: &&str| line.contains(withheld) && line.contains("forbidden");
        let refusals = || proxy.log().lines().filter(is_refusal).count();
        wait_for(&format!("refusals to list {withheld}"), refusals, |&count| count >= 2);
        proxy
    };

    let assert_untouched = |proxy: &Proxy| {
        assert_routes(node, &web, &[(node, &[Frontend::ClusterIp], Masqueraded(&[old]))]);
        Tables::of(node).assert_same(&tables);
        proxy.wait_for_status("/readyz", 503);
    };
    assert_untouched(&start_without("services"));
    let proxy = start_without("endpointslices");
    assert_untouched(&proxy);

    grant(cluster, &["nodes", "services", "endpointslices"]);
    proxy.wait_until_healthy();
    assert_routes(node, &web, &[(node, &[Frontend::ClusterIp], Masqueraded(&[new]))]);
}

/// Lets the newcomer read exactly `resources`, and waits until the API server agrees.
fn grant(cluster: &ControlPlane, resources: &[&str]) {
    const RBAC: &str = "rbac.authorization.k8s.io";
    let object = |kind: &str, fields: Value| {
        let mut object = fields;
        object["apiVersion"] = format!("{RBAC}/v1").into();
        object["kind"] = kind.into();
        object["metadata"] = json!({"name": "newcomer"});
        object
    };
    let rule =
        json!({"apiGroups": ["*"], "resources": resources, "verbs": ["get", "list", "watch"]});
    cluster.apply(&[
        object("ClusterRole", json!({"rules": [rule]})),
        object(
            "ClusterRoleBinding",
            json!({
                "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": "newcomer"},
                "subjects": [{"apiGroup": RBAC, "kind": "User", "name": User::Newcomer.name()}],
            }),
        ),
    ]);
    for resource in ["services", "endpointslices"] {
        let review = json!({"spec": {
            "user": User::Newcomer.name(),
            "resourceAttributes": {"verb": "list", "resource": resource},
        }});
        let path = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
        let allowed = || {
            let reply = cluster.api.request(Method::POST, path, Some(&review)).unwrap();
            serde_json::from_str::<Value>(&reply).unwrap()["status"]["allowed"] == true
        };
        wait_for_eq(&format!("access to {resource}"), allowed, resources.contains(&resource));
    }
}

fn healthz_fails_on_a_node_that_is_leaving(
    lab: &Lab,
    cluster: &ControlPlane,
    [proxy, other]: &[Proxy; 2],
    pod: &Pod,
) {
    let node = &lab.nodes[0];
    let web = Service::new("local", 2).external_local();
    cluster.apply_service(&web, &[pod.ready()]);
    lab.settle(cluster, [node]);

    let wait_for_eligible = |eligible: bool| {
        proxy.wait_for_status("/healthz", if eligible { 200 } else { 503 });
        let get = |port, path| lab.client.get(node.at(Family::V4, port), path).unwrap();
        let (healthz, livez) = (get(HEALTHZ_PORT, "/healthz"), get(HEALTHZ_PORT, "/livez"));
        assert_eq!(healthz.json()["nodeEligible"], eligible, "{healthz:?}");
        assert_eq!((livez.status, livez.json().get("nodeEligible")), (200, None), "{livez:?}");
        for reply in [healthz, livez] {
            assert_eq!(reply.header("Content-Type"), Some("application/json"));
            assert_eq!(reply.header("X-Content-Type-Options"), Some("nosniff"));
            let body = reply.json();
            for part in [&body, &body["status"]["IPv4"], &body["status"]["IPv6"]] {
                assert!(part["healthy"] == true && part["lastUpdated"].is_string(), "{body}");
            }
            assert!(body["currentTime"].is_string(), "{body}");
        }

        // The node still routes, and nothing changes for its neighbour.
        let health = || lab.client.get(node.at(Family::V4, web.health_port()), "/").ok();
        wait_for_eq("the Service's health port", || health().map(|it| it.status), Some(200));
        assert_eq!(
            lab.client.probe(Protocol::Tcp, web.load_balancer(Family::V4)).pod(),
            Some("old")
        );
        assert_eq!(other.get("/healthz").unwrap().status, 200);
    };
    let patch = |patch| cluster.api.patch(&node.object(), &patch);
    let taint = |key: &str| json!([{"key": key, "value": "1", "effect": "NoSchedule"}]);

    wait_for_eligible(true);
    patch(json!({"spec": {"taints": taint("ToBeDeletedByClusterAutoscaler")}}));
    wait_for_eligible(false);
    patch(
        json!({"spec": {"unschedulable": true, "taints": taint("node.kubernetes.io/unschedulable")}}),
    );
    wait_for_eligible(true);

    patch(json!({"metadata": {"finalizers": ["lab.invalid/hold"]}}));
    cluster.api.delete(&node.object());
    wait_for_eligible(false);
}

fn a_relist_removes_what_has_gone(
    lab: &Lab,
    cluster: &ControlPlane,
    proxy: &Proxy,
    [old, new]: &[Pod; 2],
) {
    let node = &lab.nodes[0];
    let services = [("kept", 3), ("moved", 4), ("emptied", 5), ("deleted", 6), ("added", 7)];
    let [kept, moved, emptied, deleted, added] = services.map(|(name, n)| Service::new(name, n));
    for service in [&kept, &moved, &emptied, &deleted] {
        cluster.apply_service(service, &[old.ready()]);
    }
    lab.settle(cluster, [node]);

    // The first restart ends the watches before they can carry the changes. The second makes the
    // server forget its history, so that they cannot be resumed either.
    proxy.signal(Signal::SIGSTOP);
    cluster.restart_api_server();
    cluster.set_endpoints(&moved, &[new.ready()]);
    cluster.delete(&emptied.slices(&[]));
    cluster.delete_service(&deleted);
    cluster.apply_service(&added, &[new.ready()]);
    cluster.restart_api_server();
    let outcome = node.probe(Protocol::Tcp, deleted.cluster_ip(Family::V4));
    assert!(matches!(outcome, Outcome::Answered(_)), "the daemon saw the deletion: {outcome:?}");

    proxy.signal(Signal::SIGCONT);
    lab.settle(cluster, [node]);
    for (service, expect) in [
        (&kept, Masqueraded(&[old])),
        (&moved, Masqueraded(&[new])),
        (&added, Masqueraded(&[new])),
        (&emptied, Refused),
        (&deleted, Silent),
    ] {
        assert_routes(node, service, &[(node, &[Frontend::ClusterIp], expect)]);
    }
}
