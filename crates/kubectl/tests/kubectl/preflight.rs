//! `preflight`, on a cluster like kubeadm's and on variations of it.

use serde_json::{Value, json};
use sluice_lab::User::{Admin, Newcomer};
use sluice_lab::{Family, Service, Source, merge};

use crate::{Cluster, assert_has};

const KUBEADM: &str = include_str!("../../../config/src/file/samples/kubeadm.yaml");
const DAEMON_SET: &str = "/apis/apps/v1/namespaces/kube-system/daemonsets/kube-proxy";
const CONFIG: &str = "--config=/var/lib/kube-proxy/config.conf";

fn daemon_set(changes: Value) -> Value {
    let mut container = json!({
        "name": "kube-proxy", "image": "kube-proxy:v1.34.3",
        "command": ["/usr/local/bin/kube-proxy", CONFIG, "--hostname-override=$(NODE_NAME)"],
        "env": [{"name": "NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}],
        "volumeMounts": [{"name": "kube-proxy", "mountPath": "/var/lib/kube-proxy"}],
    });
    merge(&mut container, &changes);
    let labels = json!({"k8s-app": "kube-proxy"});
    json!({
        "apiVersion": "apps/v1", "kind": "DaemonSet",
        "metadata": {"namespace": "kube-system", "name": "kube-proxy"},
        "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": {
            "hostNetwork": true, "containers": [container],
            "volumes": [{"name": "kube-proxy", "configMap": {"name": "kube-proxy"}}],
        }}},
    })
}

fn config_map(config: &str) -> Value {
    json!({
        "apiVersion": "v1", "kind": "ConfigMap",
        "metadata": {"namespace": "kube-system", "name": "kube-proxy"},
        "data": {"config.conf": config},
    })
}

fn config(fields: &str) -> Value {
    let head = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration";
    config_map(&format!("{head}\n{fields}"))
}

fn node(name: &str, os: &str, kernel: &str) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Node", "metadata": {"name": name},
        "status": {"nodeInfo": {"operatingSystem": os, "kernelVersion": kernel, "architecture": "amd64"}},
    })
}

#[test]
fn preflight_names_what_would_differ() {
    let cluster = Cluster::start(&[]);
    let api = &cluster.control_plane.api;
    for it in [node("node-a", "linux", "6.1.0-18-amd64"), node("node-b", "linux", "6.12.3+")] {
        api.set_status(&it, &it["status"]);
    }
    assert_has(
        &cluster.plugin(Admin, "preflight", 2),
        &["no DaemonSet kube-system/kube-proxy", "6.1 or later is on 2 nodes", "helm install"],
    );
    api.apply(&daemon_set(json!({})));
    api.apply(&config_map(KUBEADM));
    assert_has(
        &cluster.plugin(Admin, "preflight", 0),
        &["Verdict: ready for sluice, with 0 warnings"],
    );

    the_next_command_swaps_the_image(&cluster);
    what_may_not_be_read_is_named(&cluster);
    command_lines(&cluster);
    settings(&cluster);
    services(&cluster);

    let mut arm = node("arm", "linux", "6.1.0");
    arm["status"]["nodeInfo"]["architecture"] = json!("arm64");
    api.apply(&arm);
    assert_has(&cluster.plugin(Admin, "preflight", 1), &["several architectures (amd64, arm64)"]);
    api.apply(&node("old", "linux", "5.15.0-1\x1b[2J"));
    api.apply(&node("win", "windows", "10.0.20348.2700"));
    let text = cluster.plugin(Admin, "preflight", 1);
    assert_has(&text, &["old runs Linux 5.15.0-1\u{fffd}[2J", "win runs Windows", "blocked by"]);
    assert!(!text.contains("set image"));

    assert_has(&cluster.plugin(Admin, "preflight --context other", 2), &["other", "--context"]);
    cluster.control_plane.stop_api_server();
    assert_has(&cluster.plugin(Admin, "preflight", 2), &["cannot use the API server at https://"]);
}

fn the_next_command_swaps_the_image(cluster: &Cluster) {
    let api = &cluster.control_plane.api;
    let before = api.get(DAEMON_SET);
    let args = "preflight --image example/sluice:1 --context lab --kubeconfig $KUBECONFIG";
    let report = cluster.json(Admin, args, 0);
    assert_eq!(api.get(DAEMON_SET), before);
    assert_eq!(report["verdict"], "ready");
    assert_has(
        report["undo"].as_str().unwrap(),
        &["--context lab", "rollout undo daemonset/kube-proxy"],
    );
    // This user may change nothing, so the command works only if it names the kubeconfig.
    cluster.shell(Newcomer, report["next"].as_str().unwrap()).success();
    let after = api.get(DAEMON_SET);
    assert_eq!(after["spec"]["template"]["spec"]["containers"][0]["image"], "example/sluice:1");
}

fn what_may_not_be_read_is_named(cluster: &Cluster) {
    cluster.allow("list", "services", None);
    cluster.allow("get", "configmaps", Some("kube-system"));
    assert_has(
        &cluster.plugin(Newcomer, "preflight", 2),
        &[
            "cannot read the DaemonSet kube-system/kube-proxy",
            "cannot read the Nodes",
            "cannot read the EndpointSlices",
            "sluice accepts config.conf",
            "sluice would route 1 Service",
            "incomplete: 3 checks could not be made",
        ],
    );
}

fn command_lines(cluster: &Cluster) {
    let script = format!("exec kube-proxy --v 2 {CONFIG} 1>>/var/log/kube-proxy.log 2>&1");
    let at_subpath =
        json!([{"name": "kube-proxy", "mountPath": "/config", "subPath": "config.conf"}]);
    for (container, exit, expected) in [
        (
            json!({"command": ["/bin/sh", "-c", script]}),
            1,
            &["the shell /bin/sh", "accepts config.conf"][..],
        ),
        (json!({"command": ["/go-runner", "kube-proxy", CONFIG]}), 1, &["runs /go-runner"]),
        (json!({"args": ["--no-such-flag"]}), 1, &["--no-such-flag"]),
        (json!({"args": ["--cleanup"]}), 1, &["do one thing and exit"]),
        (json!({"env": null}), 1, &["no Node can be called"]),
        (
            json!({"livenessProbe": {"exec": {"command": ["curl"]}}}),
            1,
            &["livenessProbe", "runs curl"],
        ),
        (json!({"args": ["--masquerade-all"]}), 0, &["would take effect, and change: routing"]),
        (json!({"command": ["kube-proxy"]}), 0, &["keeps the iptables mode's defaults"]),
        (json!({"command": ["kube-proxy", "--proxy-mode", "ipvs"]}), 0, &["accepts the flags"]),
        (
            json!({"command": ["kube-proxy", "--config=/etc/other"]}),
            2,
            &["not come from a ConfigMap"],
        ),
        (
            json!({"command": ["kube-proxy", "--config", "/config"], "volumeMounts": at_subpath}),
            0,
            &["accepts config.conf"],
        ),
        (json!({}), 0, &["with 0 warnings"]),
    ] {
        cluster.control_plane.api.apply(&daemon_set(container));
        assert_has(&cluster.plugin(Admin, "preflight", exit), expected);
    }
}

fn settings(cluster: &Cluster) {
    for (fields, exit, expected) in [
        (
            "mode: ipvs\nipvs: {scheduler: lc, strictARP: true}\nclusterCidrr: x",
            0,
            &["\"lc\" is replaced by a random choice", "ignores ipvs.strictARP", "clusterCidrr"][..],
        ),
        ("clusterCIDR: nonsense", 1, &["would not start", "clusterCIDR"]),
        ("mode: iptables", 0, &["the iptables mode"]),
    ] {
        cluster.control_plane.api.apply(&config(fields));
        assert_has(&cluster.plugin(Admin, "preflight", exit), expected);
    }
}

fn services(cluster: &Cluster) {
    let control_plane = &cluster.control_plane;
    let first = Service::new("first", 1).exposed();
    let taken = json!({"spec": {"externalIPs": [first.external_ip(Family::V4).ip()]}});
    let labelled = json!({"metadata": {"labels": {"service.kubernetes.io/headless": ""}}});
    for service in [
        Service::new("second", 2).exposed().with(taken),
        Service::new("hashed", 3).annotated("sluice/balance", "source-hash"),
        Service::new("misspelt", 4).annotated("sluice/balanse", "source-hash"),
        Service::new("labelled", 5).with(labelled),
        Service::new("sticky", 6).affinity(60),
        first,
    ] {
        control_plane.apply_service(&service, &[]);
    }
    assert_has(
        &cluster.plugin(Admin, "preflight", 0),
        &[
            "sluice would route 7 Services",
            "would not route an address of Service default/",
            "default/hashed has the annotation sluice/balance",
            "would skip a value of Service default/misspelt",
            "default/labelled has a ClusterIP that only sluice routes",
            "default/sticky has session affinity",
            "default/first and default/second have a UDP or SCTP NodePort",
        ],
    );
    let ranges = json!({"spec": {"loadBalancerSourceRanges": ["192.0.2.0/24"]}});
    control_plane.apply_service(&Service::new("guarded", 7).exposed().with(ranges), &[]);
    let report = cluster.json(Admin, "preflight", 1);
    let findings = report["findings"].as_array().unwrap();
    let failure = findings.iter().find(|it| it["status"] == "failure").unwrap();
    assert_eq!(failure["objects"], json!(["default/guarded"]));
    assert_has(failure["message"].as_str().unwrap(), &["no usable IPv6 range"]);
}
