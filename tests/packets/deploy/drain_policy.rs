//! The admission policy that adds the drain gate's hook, against a real API server.

use std::fs;

use serde_json::{Value, json};
use sluice_lab::{ControlPlane, Lab, Method, wait_for};

use super::{DEPLOY, Objects, chart, objects, text};

const GROUP: &str = "admissionregistration.k8s.io";
const ENABLED: &str = "--set=apiServer=https://a,drainPolicy.enabled=true";
const POLICY: &str = "MutatingAdmissionPolicy/sluice-drain";
const BINDING: &str = "MutatingAdmissionPolicyBinding/sluice-drain";

/// The chart's objects for an API server that serves the policy in these versions.
fn rendered(lab: &Lab, versions: &[&str], flags: &[&str]) -> Objects {
    let served = |version| format!("--api-versions={GROUP}/{version}/MutatingAdmissionPolicy");
    let served = Vec::from_iter(versions.iter().map(served));
    let all = served.iter().map(String::as_str).chain([ENABLED]).chain(flags.iter().copied());
    objects(&chart(lab, &Vec::from_iter(all)).success())
}

#[test]
fn the_chart_gives_the_plain_policy_in_the_version_that_is_served() {
    let lab = Lab::new();
    let file = fs::read_to_string(format!("{DEPLOY}/drain-policy.yaml")).unwrap();
    for (served, chosen) in [(&["v1beta1", "v1"][..], "v1"), (&["v1beta1"], "v1beta1")] {
        let plain = objects(&file.replace(&format!("{GROUP}/v1"), &format!("{GROUP}/{chosen}")));
        let mut templated = rendered(&lab, served, &[]);
        templated.retain(|name, _| name.starts_with("Mutating"));
        assert_eq!(Vec::from_iter(plain.keys()), [POLICY, BINDING]);
        assert_eq!(templated, plain);
    }
    let refusal = chart(&lab, &[ENABLED]);
    assert!(refusal.stderr.contains("does not serve MutatingAdmissionPolicy"), "{refusal:?}");
    for seconds in ["0", "86401", "2m"] {
        let value = format!("--set=drainPolicy.maxTimeoutSeconds={seconds}");
        let refusal = chart(&lab, &[ENABLED, &value]);
        assert!(refusal.stderr.contains("from 1 to 86400"), "{refusal:?}");
    }
}

struct Cluster {
    control_plane: ControlPlane,
    lab: Lab,
}

impl Cluster {
    fn start() -> Self {
        let lab = Lab::new();
        let flags = &[
            "--feature-gates=MutatingAdmissionPolicy=true",
            "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
        ];
        Self { control_plane: ControlPlane::start_with(&lab, flags), lab }
    }

    /// Creates the policy or the binding, or replaces its fields.
    fn install(&self, object: &Value) {
        let is_binding = text(&object["kind"]).ends_with("Binding");
        let kind = if is_binding { "policybindings" } else { "policies" };
        let all = format!("/apis/{GROUP}/v1beta1/mutatingadmission{kind}");
        let one = format!("{all}/{}", text(&object["metadata"]["name"]));
        let send = |method, path| self.control_plane.api.request(method, path, Some(object));
        send(Method::PATCH, &one).or_else(|_| send(Method::POST, &all)).unwrap();
    }

    fn add_namespace(&self, name: &str, labels: Value) {
        let metadata = json!({"name": name, "labels": labels});
        let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata});
        self.control_plane.api.create(&namespace);
    }

    /// What the API server would store for `pod`.
    #[track_caller]
    fn admit_in(&self, namespace: &str, pod: &Value) -> Value {
        let path = format!("/api/v1/namespaces/{namespace}/pods?dryRun=All");
        let reply = self.control_plane.api.request(Method::POST, &path, Some(pod));
        serde_json::from_str(&reply.unwrap()).unwrap()
    }

    #[track_caller]
    fn admit(&self, pod: &Value) -> Value {
        self.admit_in("shop", pod)
    }

    /// The API server takes a moment to notice a policy or a namespace.
    #[track_caller]
    fn wait_for_hook(&self, namespace: &str, pod: &Value, expected: &Value) {
        let hook = || first_hook(&self.admit_in(namespace, pod));
        wait_for("the policy's hook", hook, |it| it == expected);
    }
}

fn server(name: &str, port: u16) -> Value {
    json!({"name": name, "image": "web", "ports": [{"containerPort": port}]})
}

/// Adds or replaces the top-level fields of `object`.
fn with(mut object: Value, fields: Value) -> Value {
    object.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    object
}

/// A pod of one server, unless `spec` has other containers.
fn pod(metadata: Value, spec: Value) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": with(json!({"name": "web"}), metadata),
        "spec": with(json!({"containers": [server("web", 8080)]}), spec),
    })
}

fn pod_with(spec: Value) -> Value {
    pod(json!({}), spec)
}

fn hook(query: &str) -> Value {
    json!({"httpGet": {"port": 10266, "path": format!("/drain?{query}"), "scheme": "HTTP"}})
}

fn first_hook(pod: &Value) -> Value {
    pod["spec"]["containers"][0]["lifecycle"]["preStop"].clone()
}

fn lifecycles(pod: &Value, list: &str) -> Value {
    pod["spec"][list].as_array().unwrap().iter().map(|it| it["lifecycle"].clone()).collect()
}

/// One API server serves all the cases, because it takes seconds to start.
#[test]
fn the_policy_adds_the_hook_where_it_belongs_and_blocks_no_pod() {
    let cluster = Cluster::start();
    let chart = rendered(&cluster.lab, &["v1beta1"], &[]);
    cluster.install(&chart[POLICY]);
    cluster.install(&chart[BINDING]);
    cluster.add_namespace("shop", json!({"sluice/drain": "enabled"}));
    cluster.wait_for_hook("shop", &pod_with(json!({})), &hook("timeout=25s"));

    the_timeout_fits_the_grace_period(&cluster);
    only_containers_with_a_port_and_without_a_hook_get_one(&cluster);
    a_host_network_pod_names_the_host_and_a_port(&cluster);
    some_pods_are_left_alone(&cluster);
    pod_security_admits_the_hook(&cluster);
    untidy_and_large_pods_get_the_hook(&cluster);
    a_pod_that_is_older_than_the_label_can_still_be_changed(&cluster);
    a_container_that_is_injected_later_gets_the_hook(&cluster);
    the_hook_follows_the_values_of_the_chart(&cluster);
    a_policy_that_fails_blocks_no_pod(&cluster, chart[POLICY].clone());
}

fn the_timeout_fits_the_grace_period(cluster: &Cluster) {
    for (grace, query) in [
        (0, None),
        (1, None),
        (2, Some("timeout=1s&settle=1s")),
        (9, Some("timeout=4s&settle=4s")),
        (14, Some("timeout=9s&settle=9s")),
        (15, Some("timeout=10s")),
        (60, Some("timeout=55s")),
        (75, Some("timeout=70s")),
        (i64::MAX, Some("timeout=70s")),
    ] {
        let pod = cluster.admit(&pod_with(json!({"terminationGracePeriodSeconds": grace})));
        assert_eq!(first_hook(&pod), json!(query.map(hook)), "a grace period of {grace} s");
    }
}

fn only_containers_with_a_port_and_without_a_hook_get_one(cluster: &Cluster) {
    let (own, ours) = (json!({"exec": {"command": ["true"]}}), hook("timeout=25s"));
    let always = || json!({"restartPolicy": "Always"});
    let pod = cluster.admit(&pod_with(json!({
        "containers": [
            {"name": "no-port", "image": "web"},
            with(server("own", 1), json!({"lifecycle": {"preStop": own}})),
            with(server("post-start", 2), json!({"lifecycle": {"postStart": own}})),
            with(server("empty", 3), json!({"lifecycle": {}})),
            server("plain", 4),
        ],
        "initContainers": [
            server("setup", 5),
            with(server("sidecar", 6), always()),
            with(json!({"name": "logs", "image": "web"}), always()),
        ],
    })));
    let added = json!({"preStop": ours});
    assert_eq!(
        lifecycles(&pod, "containers"),
        json!([null, {"preStop": own}, {"postStart": own, "preStop": ours}, added, added])
    );
    assert_eq!(lifecycles(&pod, "initContainers"), json!([null, added, null]));
}

fn a_host_network_pod_names_the_host_and_a_port(cluster: &Cluster) {
    let ports = json!({"ports": [{"containerPort": 53, "protocol": "UDP"}, {"containerPort": 54}]});
    let containers = [server("web", 8443), with(server("dns", 0), ports)];
    let pod = cluster.admit(&pod_with(json!({"hostNetwork": true, "containers": containers})));
    let expected = [8443, 53].map(|port| {
        let mut hook = hook(&format!("timeout=25s&port={port}"));
        hook["httpGet"]["host"] = json!("127.0.0.1");
        json!({"preStop": hook})
    });
    assert_eq!(lifecycles(&pod, "containers"), json!(expected));
}

fn some_pods_are_left_alone(cluster: &Cluster) {
    let owned = |version, kind| {
        let owner = json!({"apiVersion": version, "kind": kind, "name": "a", "uid": "a"});
        pod(json!({"ownerReferences": [owner]}), json!({}))
    };
    let labelled = |key: &str, value| pod(json!({"labels": {key: value}}), json!({}));
    let annotated = |key: &str| pod(json!({"annotations": {key: "a"}}), json!({"nodeName": "a"}));
    let for_os = |name| pod_with(json!({"os": {"name": name}}));
    let on_os = |name| pod_with(json!({"nodeSelector": {"kubernetes.io/os": name}}));
    for (skipped, similar) in [
        (owned("batch/v1", "Job"), owned("apps/v1", "ReplicaSet")),
        (labelled("sluice/drain", "disabled"), labelled("sluice/drain", "enabled")),
        (labelled("app.kubernetes.io/name", "sluice"), labelled("app.kubernetes.io/name", "web")),
        (annotated("kubernetes.io/config.mirror"), annotated("note")),
        (for_os("windows"), for_os("linux")),
        (on_os("windows"), on_os("linux")),
    ] {
        assert_eq!(first_hook(&cluster.admit(&skipped)), Value::Null, "{skipped}");
        assert_eq!(first_hook(&cluster.admit(&similar)), hook("timeout=25s"), "{similar}");
    }
    let elsewhere = cluster.admit_in("default", &labelled("sluice/drain", "enabled"));
    assert_eq!(first_hook(&elsewhere), Value::Null);
}

fn pod_security_admits_the_hook(cluster: &Cluster) {
    let context = json!({"securityContext": {
        "runAsNonRoot": true,
        "allowPrivilegeEscalation": false,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }});
    let pod = pod_with(json!({"containers": [with(server("web", 8080), context)]}));
    for level in ["baseline", "restricted"] {
        let labels =
            json!({"sluice/drain": "enabled", "pod-security.kubernetes.io/enforce": level});
        cluster.add_namespace(level, labels);
        cluster.wait_for_hook(level, &pod, &hook("timeout=25s"));

        // The only pods that get a `host` are refused without the hook as well.
        let mut on_host = pod.clone();
        on_host["metadata"]["labels"] = json!({"sluice/drain": "disabled"});
        on_host["spec"]["hostNetwork"] = json!(true);
        let path = format!("/api/v1/namespaces/{level}/pods");
        let refusal = cluster.control_plane.api.request(Method::POST, &path, Some(&on_host));
        assert!(refusal.unwrap_err().to_string().contains("hostNetwork=true"));
    }
}

/// The API server accepts repeated keys in these lists, although a merge by key cannot handle them.
fn untidy_and_large_pods_get_the_hook(cluster: &Cluster) {
    let (port, variable) = (json!({"containerPort": 80}), json!({"name": "A", "value": "a"}));
    let repeats = json!({"ports": [port, port], "env": [variable, variable]});
    let containers = (0..100).map(|it| with(server(&format!("web-{it}"), 0), repeats.clone()));
    let pod = cluster.admit(&pod_with(json!({"containers": Vec::from_iter(containers)})));
    let added = json!({"preStop": hook("timeout=25s")});
    assert_eq!(lifecycles(&pod, "containers"), json!(vec![added; 100]));
}

fn a_pod_that_is_older_than_the_label_can_still_be_changed(cluster: &Cluster) {
    let api = &cluster.control_plane.api;
    let labels = json!({"sluice/drain": "disabled"});
    let old = pod(json!({"name": "old", "namespace": "shop", "labels": labels}), json!({}));
    api.create(&old);
    api.patch(&old, &json!({"metadata": {"labels": null}}));
    assert_eq!(first_hook(&api.get("/api/v1/namespaces/shop/pods/old")), Value::Null);
}

/// A second policy stands for a service mesh's webhook. Its name makes it run after the first.
fn a_container_that_is_injected_later_gets_the_hook(cluster: &Cluster) {
    let object = |kind, spec| {
        let (version, metadata) = (format!("{GROUP}/v1beta1"), json!({"name": "the-injector"}));
        json!({"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec})
    };
    let inject = "[JSONPatch{op: 'add', path: '/spec/containers/-', value: \
        {'name': dyn('proxy'), 'image': dyn('proxy'), 'ports': dyn([{'containerPort': 1}])}}]";
    let policy = json!({
        "reinvocationPolicy": "Never",
        "matchConstraints": {
            "objectSelector": {"matchLabels": {"mesh": "on"}},
            "resourceRules": [
                {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]},
            ],
        },
        "mutations": [{"patchType": "JSONPatch", "jsonPatch": {"expression": inject}}],
    });
    cluster.install(&object("MutatingAdmissionPolicy", policy));
    let binding = json!({"policyName": "the-injector"});
    cluster.install(&object("MutatingAdmissionPolicyBinding", binding));
    let pod = pod(json!({"labels": {"mesh": "on"}}), json!({}));
    let admitted = || lifecycles(&cluster.admit(&pod), "containers");
    let added = json!({"preStop": hook("timeout=25s")});
    let both = wait_for("the proxy", admitted, |it| it.get(1).is_some());
    assert_eq!(both, json!([added, added]));
}

fn the_hook_follows_the_values_of_the_chart(cluster: &Cluster) {
    let pod = pod_with(json!({"terminationGracePeriodSeconds": 600}));
    for (args, port) in [("--drain-port=7000", 7000), ("-v=2,--drain-port,7001", 7001)] {
        let values = format!("--set=drainPolicy.maxTimeoutSeconds=120,extraArgs={{{args}}}");
        let chart = rendered(&cluster.lab, &["v1beta1"], &[&values]);
        assert_eq!(chart["Service/sluice"]["spec"]["ports"][0]["port"], port);
        cluster.install(&chart[POLICY]);
        let mut expected = hook("timeout=120s");
        expected["httpGet"]["port"] = json!(port);
        cluster.wait_for_hook("shop", &pod, &expected);
    }
}

fn a_policy_that_fails_blocks_no_pod(cluster: &Cluster, mut policy: Value) {
    policy["spec"]["variables"][0]["expression"] = json!("1 / 0");
    cluster.install(&policy);
    cluster.wait_for_hook("shop", &pod_with(json!({})), &Value::Null);
}
