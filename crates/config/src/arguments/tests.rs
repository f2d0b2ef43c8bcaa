use std::path::PathBuf;
use std::time::Duration;

use sluice_model::{NodePortAddresses, PerFamily, PodDetection, Routing};

use super::*;
use crate::{Conntrack, LogFormat, Mode};

fn arguments(line: &str) -> Result<Arguments, clap::Error> {
    Arguments::try_parse_from(
        ["sluice"].into_iter().chain(line.split_whitespace()).map(|it| hyphenate(it.into())),
    )
}

fn settings(line: &str) -> Settings {
    arguments(line).unwrap().settings("Worker-1\n", None).unwrap().0
}

fn refusal(line: &str) -> String {
    match arguments(line) {
        Ok(arguments) => arguments
            .action()
            .and_then(|_| arguments.settings("worker-1", None))
            .expect_err(line)
            .to_string(),
        Err(error) => error.to_string(),
    }
}

#[test]
fn defaults() {
    let expected = Settings {
        node_name: "worker-1".into(),
        manifests: vec![],
        kubeconfig: None,
        routing: Routing::default(),
        min_sync_period: Duration::from_millis(10),
        sync_period: Duration::from_secs(30),
        healthz_address: "0.0.0.0:10256".parse().ok(),
        conntrack: Conntrack { max_per_core: 32_768, min: 131_072, ..Conntrack::default() },
        overrides_host_name: false,
        master: None,
        mode: Mode::Nftables,
        metrics_address: "127.0.0.1:10249".parse().ok(),
        bind_hard_fail: false,
        drain_peers: None,
        drain_unprobed_wait: Duration::from_secs(15),
        late_connection_after: Duration::from_secs(24),
        shutdown_delay: Duration::ZERO,
        shutdown_timeout: Duration::from_secs(30),
        oom_score_adj: -999,
        log_format: LogFormat::Text,
        ipvs_exclude_cidrs: Vec::new(),
        ipvs_scheduler: None,
        verbosity: 0,
    };
    assert_eq!(settings(""), expected);
}

#[test]
fn under_kube_proxys_name_the_default_mode_is_kube_proxys() {
    for (line, mode) in [
        ("kube-proxy", Mode::Iptables),
        ("/usr/local/bin/kube-proxy --proxy-mode=", Mode::Iptables),
        ("kube-proxy --proxy-mode=nftables", Mode::Nftables),
        ("/opt/kube-proxy/sluice", Mode::Nftables),
    ] {
        let arguments = Arguments::try_from_words(line.split(' ').map(OsString::from)).unwrap();
        assert_eq!(arguments.settings("worker-1", None).unwrap().0.mode, mode, "{line}");
    }
}

#[test]
fn empty_values_mean_unset() {
    let line = "--kubeconfig= --hostname-override= --cluster-cidr= --nodeport-addresses= \
                --healthz-bind-address=";
    assert_eq!(settings(line), settings(""));
}

#[test]
fn the_last_of_a_repeated_flag_wins() {
    assert_eq!(
        settings("--sync-period=1s --iptables-sync-period 2s"),
        settings("--sync-period=2s")
    );
}

#[test]
fn sources_and_node_name() {
    assert_eq!(settings("-f a --filename=b -f -").manifests, ["a", "b", "-"].map(PathBuf::from));
    assert_eq!(settings("--kubeconfig k").kubeconfig, Some("k".into()));
    assert_eq!(settings("--hostname-override=Node-A.example").node_name, "node-a.example");
    assert_eq!(arguments("").unwrap().settings(" ", None), Err(Error::NoNodeName));
}

#[test]
fn periods_are_kept_as_given() {
    assert_eq!(settings("--iptables-min-sync-period=0").min_sync_period, Duration::ZERO);
    assert_eq!(settings("--min-sync-period=30s").min_sync_period, Duration::from_secs(30));
    assert_eq!(settings("--sync-period=1m30s").sync_period, Duration::from_secs(90));
    assert_eq!(settings("--sync-period=1ms").min_sync_period, Duration::from_millis(1));
}

#[test]
fn routing() {
    let line = "--cluster-cidr=fd00::/48,10.244.1.1/16 --nodeport-addresses=localhost,10.0.0.0/8 \
                --nodeport-addresses=all";
    let expected = Routing {
        pod_detection: PodDetection::ClusterCidr(PerFamily {
            v4: "10.244.0.0/16".parse().ok(),
            v6: "fd00::/48".parse().ok(),
        }),
        nodeport_addresses: NodePortAddresses {
            primary: false,
            all: true,
            localhost: true,
            ranges: vec!["10.0.0.0/8".parse().unwrap()],
        },
        ..Routing::default()
    };
    assert_eq!(settings(line).routing, expected);
}

#[test]
fn listen_addresses() {
    for (given, expected) in [
        ("127.0.0.1", Some("127.0.0.1:10256")),
        ("::1", Some("[::1]:10256")),
        ("[::]", Some("[::]:10256")),
        ("[::]:80", Some("[::]:80")),
        (":80", Some("0.0.0.0:80")),
        ("off", None),
    ] {
        let address = settings(&format!("--healthz-bind-address={given}")).healthz_address;
        assert_eq!(address.map(|address| address.to_string()).as_deref(), expected);
    }
}

#[test]
fn verbosity_in_every_spelling() {
    for line in ["-v 2", "-v2", "-v=2", "--v 2", "--v=2"] {
        assert_eq!(settings(line).verbosity, 2, "{line}");
    }
}

#[test]
fn actions() {
    for (line, action) in [
        ("", Action::Run),
        ("--version", Action::Version),
        ("--version=raw", Action::Version),
        ("--version=v1.34.3 --write-config-to=", Action::Run),
        ("--cleanup", Action::Cleanup),
        ("--init_only --cleanup=false", Action::InitOnly),
        ("--write-config-to=a_b", Action::WriteConfig("a_b".into())),
        ("--dry-run=false", Action::Run),
        ("--dry-run -f a", Action::DryRun(Format::Text)),
        ("--dry-run=T --output json", Action::DryRun(Format::Json)),
    ] {
        assert_eq!(arguments(line).unwrap().action(), Ok(action), "{line}");
    }
}

#[test]
fn a_refusal_names_the_flag_and_the_remedy() {
    for (line, flag, remedy) in [
        ("--dry-run=yes", "--dry-run", "true or false"),
        ("--output=json", "--dry-run", "required"),
        ("--dry-run --output=jsn", "--output", "json"),
        ("--cleanup --dry-run", "--cleanup", "remove one"),
        ("--master=ftp://a", "--master", "https://"),
        ("--proxy-mode=ipvs --ipvs-exclude-cidrs=10.0.0.1", "--ipvs-exclude-cidrs", "10.0.0.1/32"),
        ("--proxy-mode=userspace", "--proxy-mode", "iptables, ipvs, nftables"),
        ("--detect-local-mode=BridgeInterface", "--detect-local-mode", "--pod-bridge-interface"),
        ("--iptables-masquerade-bit=32", "--iptables-masquerade-bit", "0 to 31"),
        ("--oom-score-adj -1001", "--oom-score-adj", "-1000 to 1000"),
        ("--bind-address=1.2.3.4:5", "--bind-address", "without a port"),
        ("-f a --kubeconfig b", "--kubeconfig", "remove one"),
        ("--hostname-override=$(NODE_NAME)", "--hostname-override", "kubectl get nodes"),
        ("--cluster-cidr=10.0.0.0/33", "--cluster-cidr", "10.244.0.0/16"),
        ("--cluster-cidr=10.0.0.0/8,11.0.0.0/8", "--cluster-cidr", "one range for each family"),
        ("--nodeport-addresses=10.0.0.1", "--nodeport-addresses", "10.0.0.1/32"),
        ("--nodeport-addresses=primry", "--nodeport-addresses", "primary, all, localhost"),
        ("--healthz-bind-address=localhost:1", "--healthz-bind-address", "0.0.0.0:10256"),
        ("--healthz-bind-address=0.0.0.0:0", "--healthz-bind-address", "write off"),
        ("--conntrack-max-per-core -1", "--conntrack-max-per-core", "from 0 to"),
        ("--min-sync-period -1s", "--min-sync-period", "minus sign"),
        ("--min-sync-period=1m", "--min-sync-period", "raise the second"),
        ("--sync-period=30", "--sync-period", "30s"),
        ("--sync-period=0", "--sync-period", "30s"),
    ] {
        let message = refusal(line);
        assert!(message.contains(flag) && message.contains(remedy), "{line}: {message}");
    }
}

#[test]
fn the_old_port_flags_fill_in_a_missing_port() {
    let settings = settings("--healthz-port=0 --metrics-port=9 --metrics-bind-address=::");
    assert_eq!((settings.healthz_address, settings.metrics_address), (None, "[::]:9".parse().ok()));
}

#[test]
fn flags_without_meaning_are_named_and_change_nothing() {
    let line =
        "--logtostderr --feature-gates A=true --log_dir=/a --profiling=false --feature-gates=";
    let (found, notices) = arguments(line).unwrap().settings("worker-1", None).unwrap();
    assert_eq!(found, settings(""));
    assert_eq!(notices.ignored, ["--feature-gates", "--log-dir", "--profiling", "--logtostderr"]);
}
