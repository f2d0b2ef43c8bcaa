//! `status`, `explain` and `doctor`, answered by real daemons.

use serde_json::{Value, json};
use sluice_lab::User::{Admin, Newcomer};
use sluice_lab::{Family, Node, Service, Source, wait_for};

use crate::kubelet::{self, Kubelet, STOCK_POD};
use crate::{Cluster, assert_has};

const OURS: (&str, &str) = ("app.kubernetes.io/name", "sluice");
const KUBEADM: (&str, &str) = ("k8s-app", "kube-proxy");

fn pod(namespace: &str, name: &str, label: (&str, &str), node: &Node) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {"namespace": namespace, "name": name, "labels": {label.0: label.1}},
        "spec": {
            "nodeName": node.name(), "hostNetwork": true,
            "containers": [{"name": "sidecar", "image": "other"}, {"name": label.1, "image": "proxy"}],
        },
        "status": {"phase": "Running", "containerStatuses": [{
            "name": label.1, "image": "proxy", "imageID": "", "restartCount": 0, "ready": true,
            "state": {"running": {}},
        }]},
    })
}

#[test]
fn every_node_of_a_mixed_cluster_is_asked() {
    let cluster = Cluster::start(&[kubelet::API_SERVER_FLAG]);
    let Cluster { control_plane, lab } = &cluster;
    let (api, [a, b], c) = (&control_plane.api, &lab.nodes, &lab.extra_node(3));
    assert_has(&cluster.plugin(Admin, "status", 2), &["no pod", "kubectl sluice preflight"]);

    api.create(&c.object());
    api.create(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "net"}}));
    let certs = control_plane.kubeconfig(Admin).with_file_name("certs");
    let [_kubelet_a, kubelet_b, _kubelet_c] = [a, b, c].map(|it| Kubelet::start(it, &certs));
    // One node has the swapped image, one has the chart beside kube-proxy, and one only kube-proxy.
    let swapped = pod("kube-system", "swapped", KUBEADM, a);
    api.apply(&swapped);
    api.apply(&pod("net", "installed", OURS, b));
    api.apply(&pod("kube-system", &format!("{STOCK_POD}-b"), KUBEADM, b));
    api.apply(&pod("kube-system", &format!("{STOCK_POD}-c"), KUBEADM, c));
    let mut lookalike = pod("default", "lookalike", OURS, c);
    lookalike["spec"]["hostNetwork"] = false.into();
    api.apply(&lookalike);

    let (web, local) = (Service::new("web", 1), Service::new("local", 2).internal_local());
    let backend = a.pod("web");
    control_plane.apply_service(&web, &[backend.ready()]);
    control_plane.apply_service(&local, &[backend.ready()]);
    let _daemons = [a, b].map(|it| it.sluice(control_plane).start());
    lab.settle(control_plane, [a, b]);

    let agreed = format!("2 nodes agree; {} runs kube-proxy\n", c.name());
    let ask = || cluster.shell(Admin, "kubectl sluice status").stdout;
    wait_for("agreement", ask, |it| it.ends_with(&agreed));
    assert_has(
        &cluster.plugin(Admin, "status", 0),
        &["Asking 3 nodes", "node-a and node-b", "In sync"],
    );
    let status = cluster.json(Admin, "status", 0);
    assert_eq!(status["groups"], json!([["node-a", "node-b"]]));
    let of = |node: &Node| {
        status["nodes"].as_array().unwrap().iter().find(|it| it["node"] == node.name())
    };
    assert_eq!(of(b).unwrap()["pod"], "net/installed");
    assert_eq!(of(b).unwrap()["answer"]["daemon"]["inSync"], true);
    assert_eq!(of(c).unwrap()["outcome"], "kubeProxy");

    let (frontend, endpoint) = (web.cluster_ip(Family::V4), backend.ip(Family::V4).to_string());
    for target in
        ["web", "-n net default/web", &format!("{frontend} --protocol TCP --from 10.0.0.1")]
    {
        assert_has(&cluster.plugin(Admin, &format!("explain {target}"), 0), &[&agreed, &endpoint]);
    }
    assert_has(
        &cluster.plugin(Admin, "explain local", 0),
        &["2 nodes give different answers; node-b forwards no connection"],
    );
    assert_has(
        &cluster.plugin(Admin, "explain web -n net", 1),
        &["node-a, node-b: no Service net/web"],
    );
    assert_has(&cluster.plugin(Admin, "explain 192.0.2.1:80", 1), &["have no such frontend"]);
    assert_has(&cluster.plugin(Admin, "explain default/-f", 2), &["cannot explain"]);

    a.netns().sysctl(&[("ipv4/ip_forward", "0")]);
    assert_has(
        &cluster.plugin(Admin, "doctor", 1),
        &["kernel      passed on 2 nodes", "node-a fails the forwarding check", "remedy: "],
    );
    cluster.plugin(Admin, "doctor --node node-b", 0);
    assert_has(&cluster.plugin(Admin, "doctor --node node-z", 2), &["no Linux node \"node-z\""]);

    each_missing_permission_is_named(&cluster);

    drop(kubelet_b);
    let _silent = kubelet::listen(b);
    assert_has(
        &cluster.plugin(Admin, "status --request-timeout=3s", 1),
        &["node-b: no answer within 3s", "node-b does not answer", "1 node has answered"],
    );
    let mut container = swapped["status"]["containerStatuses"][0].clone();
    container["state"] = json!({"waiting": {"reason": "CrashLoopBackOff"}});
    api.set_status(&swapped, &json!({"containerStatuses": [container]}));
    assert_has(
        &cluster.plugin(Admin, "status --node node-a", 1),
        &["not running (CrashLoopBackOff)"],
    );
}

fn each_missing_permission_is_named(cluster: &Cluster) {
    assert_has(&cluster.plugin(Newcomer, "status", 2), &["cannot list the pods", "forbidden"]);
    cluster.allow("list", "pods", Some("kube-system"));
    assert_has(
        &cluster.plugin(Newcomer, "status", 2),
        &["may not be asked", "pods/exec in kube-system"],
    );
    cluster.allow("get", "pods/exec", Some("kube-system"));
    cluster.allow("create", "pods/exec", Some("kube-system"));
    for (user, args) in [(Newcomer, "status"), (Admin, "status --as newcomer")] {
        assert_has(
            &cluster.plugin(user, args, 0),
            &["1 node has answered", "only kube-system was searched", "nodes is forbidden"],
        );
    }
}
