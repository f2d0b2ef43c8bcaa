//! What `deploy` installs: the manifests, the chart, the image and the krew manifest.

mod chart;
mod drain_policy;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    net::SocketAddr,
    path::Path,
    process::Command,
};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use sluice_lab::{
    ControlPlane, Family, Finished, Frontend, Lab, Node, ProxyCommand, Service, Source, User,
    scratch_dir, sluice_binary, tool, wait_for,
};

use crate::support::{Expect::Masqueraded, assert_routes};

const DEPLOY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy");
const PLACEHOLDER: &str = "<SET_THE_API_SERVER_URL_IN_KUSTOMIZATION_YAML>";
const MONITORING: &str = "--set=podMonitor.enabled=true,alerts.enabled=true,dashboard.enabled=true";

/// Objects by kind and name.
type Objects = BTreeMap<String, Value>;

fn objects(yaml: &str) -> Objects {
    let documents: Vec<Value> = serde_saphyr::from_multiple(yaml).unwrap();
    let key = |it: &Value| format!("{}/{}", text(&it["kind"]), text(&it["metadata"]["name"]));
    documents.into_iter().filter(|it| !it.is_null()).map(|it| (key(&it), it)).collect()
}

#[track_caller]
fn text(value: &Value) -> &str {
    value.as_str().expect("a string")
}

/// Runs a program with an empty home, so that it finds none of the user's clusters.
fn run(lab: &Lab, mut command: Command, args: &[&str]) -> Finished {
    let home = scratch_dir();
    command.args(args).env("HOME", home.path()).env_remove("KUBECONFIG");
    lab.control.run(command, "")
}

fn chart(lab: &Lab, flags: &[&str]) -> Finished {
    let mut helm = tool("helm");
    helm.args(["template", "sluice", &format!("{DEPLOY}/helm"), "--namespace=kube-system"]);
    run(lab, helm, flags)
}

#[test]
fn the_chart_gives_the_plain_manifests() {
    let lab = Lab::new();
    let plain = run(&lab, tool("kubectl"), &["kustomize", DEPLOY]).success();
    let plain = objects(&plain.replace(PLACEHOLDER, "https://api.example:6443"));
    let templated = objects(&chart(&lab, &["--set=apiServer=https://api.example:6443"]).success());
    assert_eq!(plain.len(), 6, "{:?}", plain.keys());
    assert_eq!(Vec::from_iter(templated.keys()), Vec::from_iter(plain.keys()));
    for (name, object) in &plain {
        assert_eq!(templated[name].to_string(), object.to_string(), "{name}");
    }

    let image = text(&pod(&plain)["containers"][0]["image"]);
    assert!(image.ends_with(concat!(":", env!("CARGO_PKG_VERSION"))), "{image}");

    let values =
        "--set=apiServer=https://a,shutdownTimeoutSeconds=300,extraArgs={--conntrack-min=1}";
    let tuned = objects(&chart(&lab, &[values]).success());
    let args = |containers: &str| pod(&tuned)[containers][0]["args"].to_string();
    assert_eq!(pod(&tuned)["terminationGracePeriodSeconds"], 310);
    assert!(args("containers").ends_with(r#""--shutdown-timeout=300s","--conntrack-min=1"]"#));
    assert!(args("initContainers").ends_with(r#""--conntrack-min=1"]"#));

    for flags in [&[][..], &["--set=apiServer=api.example"]] {
        let refusal = chart(&lab, flags);
        assert!(refusal.stderr.contains("--set apiServer=https://HOST:PORT"), "{refusal:?}");
    }
}

fn pod(objects: &Objects) -> &Value {
    &objects["DaemonSet/sluice"]["spec"]["template"]["spec"]
}

fn arguments(node: &Node, container: &Value, files: &Path) -> Vec<String> {
    let expand = |arg| {
        let arg = text(arg).replace("$(NODE_NAME)", node.name());
        arg.replace("/etc/sluice", files.to_str().unwrap())
    };
    container["args"].as_array().unwrap().iter().map(expand).collect()
}

/// Starts `container` as a kubelet would: with its arguments, its capabilities, and the token,
/// certificate and configuration in `files`.
fn contained(node: &Node, container: &Value, files: &Path) -> ProxyCommand {
    let added = container["securityContext"]["capabilities"]["add"].as_array().unwrap();
    let added = String::from_iter(added.iter().map(|it| format!(",+{}", text(it).to_lowercase())));
    let script = format!(
        r#"mount -t tmpfs tmpfs /var/run
        mkdir -p /var/run/secrets/kubernetes.io
        ln -s "$0" /var/run/secrets/kubernetes.io/serviceaccount
        exec setpriv --no-new-privs --inh-caps=-all --bounding-set=-all{added} "$@""#
    );
    let mut wrapper = tool("unshare");
    wrapper.args(["--mount", "sh", "-ec", &script]).arg(files);
    let args = arguments(node, container, files);
    let kubernetes = Service::new("unrouted", 2).cluster_ip(Family::V4).ip();
    (node.sluice_without_source().wrapped_in(wrapper).args(args))
        .env("KUBERNETES_SERVICE_HOST", kubernetes.to_string())
        .env("KUBERNETES_SERVICE_PORT", "443")
}

#[test]
fn the_manifests_apply_and_the_daemon_works_with_their_token_alone() {
    let lab = Lab::new();
    let cluster = ControlPlane::start_with(&lab, &["--allow-privileged"]);
    let (node, files) = (&lab.nodes[0], scratch_dir());
    let admin = cluster.kubeconfig(User::Admin);
    let kubectl = |args: &[&str]| {
        let mut kubectl = tool("kubectl");
        kubectl.arg("--kubeconfig").arg(&admin);
        run(&lab, kubectl, args)
    };
    kubectl(&["apply", "--server-side", "--warnings-as-errors", "-k", DEPLOY]).success();
    let stored = |path| cluster.api.get(path);
    let daemon_set = stored("/apis/apps/v1/namespaces/kube-system/daemonsets/sluice");
    let template = &daemon_set["spec"]["template"];
    let peers = &stored("/api/v1/namespaces/kube-system/services/sluice")["spec"];
    assert_eq!(peers["selector"], template["metadata"]["labels"]);
    assert_eq!(peers["publishNotReadyAddresses"], true);
    let annotations = &template["metadata"]["annotations"];
    assert_eq!(annotations["cluster-autoscaler.kubernetes.io/enable-ds-eviction"], "false");
    let container = &template["spec"]["containers"][0];
    assert_eq!(container["ports"], json!(null), "a host port would block a surge");

    let account = text(&template["spec"]["serviceAccountName"]);
    let token = kubectl(&["create", "token", account, "--namespace=kube-system"]).success();
    let config = stored("/api/v1/namespaces/kube-system/configmaps/sluice");
    let certificate = fs::read_to_string(admin.with_file_name("certs/apiserver.crt")).unwrap();
    for (name, content) in [
        ("token", token.trim()),
        ("namespace", "kube-system"),
        ("ca.crt", &certificate),
        ("config.yaml", text(&config["data"]["config.yaml"])),
    ] {
        fs::write(files.path().join(name), content).unwrap();
    }
    let init = arguments(node, &template["spec"]["initContainers"][0], files.path());
    node.sluice_without_source().args(init).run("").success();
    let sluice = || contained(node, container, files.path());

    let unedited = sluice().run("");
    assert!(!unedited.status.success());
    assert!(
        [PLACEHOLDER, "https://"].iter().all(|it| unedited.stderr.contains(it)),
        "{unedited:?}"
    );
    sluice().without("--master").spawn().wait_for_log("pass --master=https://HOST:PORT");

    let daemon = sluice().arg(format!("--master=https://{}", cluster.address())).start();
    let (web, backend) = (Service::new("web", 1), node.pod("web"));
    cluster.apply_service(&web, &[]);
    lab.settle(&cluster, [node]);
    for mut slice in web.slices(&[backend.ready()]) {
        // One histogram appears only once a change has had a time.
        let now = jiff::Timestamp::now().to_string();
        slice["metadata"]["annotations"] =
            json!({"endpoints.kubernetes.io/last-change-trigger-time": now});
        cluster.api.apply(&slice);
    }
    lab.settle(&cluster, [node]);
    assert_routes(node, &web, &[(node, &[Frontend::ClusterIp], Masqueraded(&[&backend]))]);

    for probe in ["readinessProbe", "livenessProbe"] {
        let words = container[probe]["exec"]["command"].as_array().unwrap();
        let mut command = Command::new(sluice_binary().with_file_name(text(&words[0])));
        command.args(words[1..].iter().map(text));
        node.run(command, "").success();
    }
    let events = || cluster.api.get("/apis/events.k8s.io/v1/events").to_string();
    wait_for("the daemon's first Event", events, |events| events.contains("Starting"));
    assert!(!daemon.log().contains("forbidden"), "{}", daemon.log());

    every_metric_that_the_chart_names_exists(&lab, node);
}

fn every_metric_that_the_chart_names_exists(lab: &Lab, node: &Node) {
    let all = objects(&chart(lab, &["--set=apiServer=https://a", MONITORING]).success());
    let config = text(&all["ConfigMap/sluice"]["data"]["config.yaml"]);
    assert!(config.contains("metricsBindAddress: 0.0.0.0:10249"), "{config}");
    assert!(all.contains_key("PodMonitor/sluice"));

    let dashboard = text(&all["ConfigMap/sluice-dashboard"]["data"]["sluice.json"]);
    let dashboard: Value = serde_json::from_str(dashboard).unwrap();
    let rules = all["PrometheusRule/sluice"]["spec"]["groups"][0]["rules"].as_array().unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let queries = panels.flat_map(|panel| panel["targets"].as_array().unwrap()).chain(rules);
    // Every query selects by job, so a metric's name is the word before a brace.
    let mut named = BTreeSet::new();
    for query in queries.map(|it| text(&it["expr"])) {
        let (selectors, _) = query.rsplit_once('{').expect("a query with a selector");
        named.extend(selectors.split('{').filter_map(|it| it.rsplit([' ', '(']).next()));
    }
    assert!(named.len() >= 10, "{named:?}");

    let absent = || {
        let reply = node.get(SocketAddr::new(Family::V4.loopback(), 10249), "/metrics").unwrap();
        let served = reply.body.lines().filter_map(|it| it.split(['{', ' ']).next());
        let served = BTreeSet::from_iter(served);
        Vec::from_iter(named.iter().filter(|it| !served.contains(**it)))
    };
    wait_for("every metric that the chart names", absent, Vec::is_empty);
}

#[test]
fn the_image_holds_all_that_the_binary_needs() {
    let (lab, dir) = (Lab::new(), scratch_dir());
    let script = r#"cd "$1"
        "$2/image/build" "$3" image.tar
        tar -xf image.tar
        cd blobs/sha256
        for blob in *; do echo "$blob  $blob"; done | sha256sum --check --quiet
        mkdir ../../root
        tar -xf "$(ls -S | head -n 1)" -C ../../root
        chroot=$(command -v chroot)
        path=$(grep -h -o '"PATH=[^"]*' $(ls -S | tail -n +2) | tr -d '"')
        for program in /usr/bin/sluice sluice /usr/local/bin/kube-proxy kube-proxy; do
            env "$path" "$chroot" ../../root "$program" --version
        done"#;
    let binary = sluice_binary();
    let args =
        ["-ec", script, "sh", dir.path().to_str().unwrap(), DEPLOY, binary.to_str().unwrap()];
    let printed = run(&lab, tool("sh"), &args).success();
    let version = concat!("sluice ", env!("CARGO_PKG_VERSION"), "\n");
    assert!(printed.ends_with(&version.repeat(4)), "{printed}");
}

#[test]
fn the_krew_manifest_lists_each_archive_that_a_release_builds() {
    let workflow = include_str!("../../.github/workflows/release.yml");
    let workflow: Value = serde_saphyr::from_str(workflow).unwrap();
    let builds = workflow["jobs"]["plugin"]["strategy"]["matrix"]["include"].as_array().unwrap();
    let archive = |build: &Value| format!("kubectl-sluice-{}.tar.gz", text(&build["platform"]));
    let (lab, dir) = (Lab::new(), scratch_dir());
    let script = format!("{DEPLOY}/krew/manifest");
    let args = [&script, "v1.2.3", "https://example.invalid/sluice", dir.path().to_str().unwrap()];
    assert!(!run(&lab, tool("sh"), &args).status.success(), "the archives are missing");

    builds.iter().for_each(|it| fs::write(dir.path().join(archive(it)), archive(it)).unwrap());
    let manifest = objects(&run(&lab, tool("sh"), &args).success());
    let platforms = manifest["Plugin/sluice"]["spec"]["platforms"].as_array().unwrap();
    assert_eq!(platforms.len(), builds.len());
    for (platform, build) in platforms.iter().zip(builds) {
        let (os, arch) = text(&build["platform"]).split_once('-').unwrap();
        let (name, suffix) = (archive(build), build["suffix"].as_str().unwrap_or_default());
        let sum = String::from_iter(Sha256::digest(&name).iter().map(|it| format!("{it:02x}")));
        let expected = json!({
            "selector": {"matchLabels": {"os": os, "arch": arch}},
            "uri": format!("https://example.invalid/sluice/releases/download/v1.2.3/{name}"),
            "sha256": sum,
            "bin": format!("kubectl-sluice{suffix}"),
        });
        assert_eq!(platform, &expected);
    }
}

#[test]
fn bash_completes_a_flag() {
    let script = r#"source <("$0" completions bash)
        COMP_WORDS=(sluice --dry) COMP_CWORD=1
        _sluice sluice --dry sluice
        echo "${COMPREPLY[@]}""#;
    let printed = tool("bash").args(["-c", script]).arg(sluice_binary()).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&printed.stdout), "--dry-run\n", "{printed:?}");
}
