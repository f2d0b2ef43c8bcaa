//! The chart's values, its schema and its notes.

use std::fs;

use serde_json::{Value, json};
use sluice_lab::{ControlPlane, Finished, Lab, User, scratch_dir, tool};

use super::{DEPLOY, MONITORING, chart, objects, run, text};

const SERVER: &str = "--set=apiServer=https://a";

fn with_values(values: &Value, helm: impl FnOnce(&str) -> Finished) -> Finished {
    let dir = scratch_dir();
    let file = dir.path().join("values.json");
    fs::write(&file, values.to_string()).unwrap();
    helm(&format!("--values={}", file.display()))
}

#[test]
fn a_misspelt_key_or_a_bad_value_is_refused() {
    let lab = Lab::new();
    for (value, named) in [
        ("tolerattions[0].key=a", "tolerattions"),
        ("tolerations[0].efect=NoSchedule", "efect"),
        ("image.tga=1", "tga"),
        ("image.digest=abc", "digest"),
        ("imagePullSecrets={secret}", "imagePullSecrets"),
        ("resources.limit.memory=1Gi", "limit"),
        ("drainPolicy.enable=true", "enable"),
        ("alerts.label.a=b", "label"),
        ("config.clusterCidr=10.0.0.0/8", "clusterCidr"),
        ("config.mode=iptabels", "mode"),
        ("config.conntrack.maxPerCpu=0", "maxPerCpu"),
        ("shutdownTimeoutSeconds=2m", "shutdownTimeoutSeconds"),
    ] {
        let refusal = chart(&lab, &[SERVER, &format!("--set={value}")]);
        assert!(["schema", named].iter().all(|it| refusal.stderr.contains(it)), "{refusal:?}");
    }
    let refusal = with_values(&json!({"image": {"tag": 1.10}}), |it| chart(&lab, &[SERVER, it]));
    assert!(refusal.stderr.contains("put it in quotes"), "{refusal:?}");
}

#[test]
fn the_whole_configuration_of_a_kube_proxy_is_accepted() {
    let lab = Lab::new();
    let written = lab.nodes[0].sluice_without_source().arg("--write-config-to=-").run("").success();
    for file in [
        include_str!("../../../crates/config/src/file/samples/kubeadm.yaml"),
        include_str!("../../../crates/config/src/file/samples/eks.yaml"),
        &written,
    ] {
        let config: Value = serde_saphyr::from_str(file).unwrap();
        let rendered = with_values(&json!({"config": config}), |it| chart(&lab, &[SERVER, it]));
        let all = objects(&rendered.success());
        let file = text(&all["ConfigMap/sluice"]["data"]["config.yaml"]);
        // A repeated key would be an error here.
        assert_eq!(serde_saphyr::from_str::<Value>(file).unwrap()["mode"], config["mode"]);
    }
}

#[test]
fn helm_installs_and_upgrades_with_the_usual_values() {
    let lab = Lab::new();
    let cluster = ControlPlane::start_with(&lab, &["--allow-privileged"]);
    let helm = |verb: &str, flags: &[&str]| {
        let mut helm = tool("helm");
        helm.args([verb, "sluice", &format!("{DEPLOY}/helm"), "--namespace=kube-system", SERVER]);
        helm.arg("--kubeconfig").arg(cluster.kubeconfig(User::Admin));
        run(&lab, helm, flags)
    };
    let notes = helm("install", &[]).success();
    for part in ["kubectl sluice status --namespace kube-system", "config.clusterCIDR is empty"] {
        assert!(notes.contains(part), "{notes}");
    }

    let digest = format!("sha256:{}", "0".repeat(64));
    let term = json!({"matchExpressions": [{"key": "edge", "operator": "DoesNotExist"}]});
    let values = json!({
        "config": {"clusterCIDR": "10.244.0.0/16"},
        "image": {"repository": "example/sluice", "tag": "1", "digest": digest, "pullPolicy": "Never"},
        "imagePullSecrets": [{"name": "pull"}],
        "tolerations": [{"key": "dedicated", "operator": "Exists"}],
        "nodeSelector": {"proxy": "sluice"},
        "affinity": {"nodeAffinity": {
            "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]},
        }},
        "priorityClassName": "system-cluster-critical",
        "resources": {"limits": {"memory": "1Gi"}},
        "initResources": {"limits": {"memory": "64Mi"}},
        "extraArgs": ["--v", 3],
        "extraEnv": [{"name": "NO_PROXY", "value": "a"}],
        "commonLabels": {"team": "net"},
        "podLabels": {"tier": "node", "app.kubernetes.io/name": "other"},
        "podAnnotations": {"note": "1"},
    });
    let notes = with_values(&values, |it| helm("upgrade", &[it])).success();
    assert!(notes.contains("being upgraded") && !notes.contains("WARNING"), "{notes}");

    let daemon_set = cluster.api.get("/apis/apps/v1/namespaces/kube-system/daemonsets/sluice");
    let template = &daemon_set["spec"]["template"];
    let (metadata, pod) = (&template["metadata"], &template["spec"]);
    let labels = json!({"app.kubernetes.io/name": "sluice", "team": "net", "tier": "node"});
    assert_eq!(metadata["labels"], labels);
    assert_eq!(metadata["annotations"]["note"], "1");
    assert_eq!(metadata["annotations"]["kubectl.kubernetes.io/default-container"], "sluice");
    assert_eq!(pod["nodeSelector"], json!({"kubernetes.io/os": "linux", "proxy": "sluice"}));
    for key in ["imagePullSecrets", "tolerations", "affinity", "priorityClassName"] {
        assert_eq!(pod[key], values[key], "{key}");
    }
    for (containers, resources) in
        [("containers", "resources"), ("initContainers", "initResources")]
    {
        let container = &pod[containers][0];
        assert_eq!(container["image"], format!("example/sluice@{digest}"));
        assert_eq!(container["imagePullPolicy"], "Never");
        assert_eq!(container["resources"]["limits"], values[resources]["limits"]);
        assert_eq!(container["env"].as_array().unwrap().last(), Some(&values["extraEnv"][0]));
    }

    let policy = "--api-versions=admissionregistration.k8s.io/v1/MutatingAdmissionPolicy";
    let enabled = "--set=drainPolicy.enabled=true";
    let all = with_values(&values, |it| chart(&lab, &[SERVER, MONITORING, enabled, policy, it]));
    let all = objects(&all.success());
    assert_eq!(all.len(), 11, "{:?}", all.keys());
    for (name, object) in &all {
        assert_eq!(object["metadata"]["labels"]["team"], "net", "{name}");
    }
}
