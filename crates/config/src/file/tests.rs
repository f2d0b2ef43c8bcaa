use clap::Parser;

use crate::{Arguments, Error, Notices, Settings};

const HEAD: &str = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n";

fn load(flags: &str, file: Option<&str>) -> Result<(Settings, Notices), Error> {
    let arguments = Arguments::parse_from(["sluice"].into_iter().chain(flags.split_whitespace()));
    arguments.settings("worker-1", file.map(str::as_bytes))
}

fn from_flags(flags: &str) -> Settings {
    load(flags, None).unwrap().0
}

fn with_file(flags: &str, fields: &str) -> (Settings, Notices) {
    load(flags, Some(&format!("{HEAD}{fields}"))).unwrap()
}

#[test]
fn the_installers_files_are_read_without_a_notice() {
    for (file, flags) in [
        (
            include_str!("samples/kubeadm.yaml"),
            "--kubeconfig=/var/lib/kube-proxy/kubeconfig.conf --cluster-cidr=10.244.0.0/16",
        ),
        (
            include_str!("samples/eks.yaml"),
            "--kubeconfig=/var/lib/kube-proxy/kubeconfig --metrics-bind-address=0.0.0.0 \
             --oom-score-adj=-998",
        ),
    ] {
        let expected = from_flags(&format!("--proxy-mode=iptables {flags}"));
        assert_eq!(load("", Some(file)), Ok((expected, Notices::default())));
    }
}

/// Fields, and the flags that say the same.
const PAIRS: &[(&str, &str)] = &[
    // As kind and k3s leave the kernel alone.
    (
        "conntrack: {maxPerCore: 0, tcpEstablishedTimeout: 0s, tcpCloseWaitTimeout: 0s}",
        "--conntrack-max-per-core=0 --conntrack-tcp-timeout-established=0s \
         --conntrack-tcp-timeout-close-wait=0s",
    ),
    (
        "conntrack: {min: 7, udpTimeout: 1m, udpStreamTimeout: 2m, tcpBeLiberal: yes}",
        "--conntrack-min=7 --conntrack-udp-timeout=60s --conntrack-udp-timeout-stream=120s \
         --conntrack-tcp-be-liberal",
    ),
    (
        "iptables: {syncPeriod: 9s, masqueradeBit: 0, localhostNodePorts: false}\n\
         nftables: {syncPeriod: 1s, masqueradeAll: true}",
        "--sync-period=9s --iptables-masquerade-bit=0 --iptables-localhost-nodeports=false",
    ),
    (
        "mode: ipvs\nipvs: {minSyncPeriod: 2s}\niptables: {minSyncPeriod: 3s, masqueradeAll: true}",
        "--proxy-mode=ipvs --ipvs-min-sync-period=2s --masquerade-all",
    ),
    (
        "mode: ipvs\nipvs: {excludeCIDRs: [192.0.2.0/24, 'fd00::/64']}",
        "--proxy-mode=ipvs --ipvs-exclude-cidrs=192.0.2.0/24 --ipvs-exclude-cidrs=fd00::/64",
    ),
    (
        "mode: nftables\nnftables: {masqueradeBit: 3}\niptables: {masqueradeBit: 4}",
        "--proxy-mode=nftables --iptables-masquerade-bit=3",
    ),
    (
        "detectLocalMode: InterfaceNamePrefix\ndetectLocal: {interfaceNamePrefix: cali}",
        "--detect-local-mode=InterfaceNamePrefix --pod-interface-name-prefix=cali",
    ),
    (
        "detectLocalMode: BridgeInterface\ndetectLocal: {bridgeInterface: cbr0}",
        "--detect-local-mode=BridgeInterface --pod-bridge-interface=cbr0",
    ),
    ("nodePortAddresses: [0.0.0.0/0, primary]", "--nodeport-addresses=0.0.0.0/0,primary"),
    ("bindAddress: '::'", "--healthz-bind-address=:: --metrics-bind-address=::1"),
    ("bindAddress: 10.0.0.1\nhostnameOverride: A", "--bind-address=10.0.0.1 --hostname-override=a"),
    (
        "healthzBindAddress: off\nbindAddressHardFail: true",
        "--healthz-bind-address=off --bind-address-hard-fail",
    ),
    ("logging: {verbosity: 4, format: json}", "-v=4 --logging-format=json"),
];

#[test]
fn a_field_means_what_its_flag_means_and_is_written_back() {
    for (fields, flags) in PAIRS {
        let expected = (from_flags(&format!("--proxy-mode=iptables {flags}")), Notices::default());
        assert_eq!(with_file("", fields), expected, "{fields}");
        let written = expected.0.to_yaml().unwrap();
        assert_eq!(load("", Some(&written)), Ok(expected), "{written}");
    }
}

#[test]
fn a_flag_beats_the_file_unless_it_is_empty() {
    let fields = "clusterCIDR: 10.0.0.0/8\nhostnameOverride: a\nnodePortAddresses: [all]\n\
                  iptables: {masqueradeAll: true}\nclientConnection: {kubeconfig: k}";
    let flags = "--proxy-mode=ipvs --cluster-cidr=11.0.0.0/8 --hostname-override=b -f x \
                 --nodeport-addresses=primary --masquerade-all=false";
    assert_eq!(with_file(flags, fields).0, from_flags(flags));
    let empty =
        "--proxy-mode= --cluster-cidr= --hostname-override= --nodeport-addresses= --kubeconfig=";
    assert_eq!(with_file(empty, fields), with_file("", fields));
}

#[test]
fn notices_name_what_is_ignored_and_what_is_misspelt() {
    let fields = "ipvs: {scheduler: lc}\nfeatureGates: {A: true}\nclusterCidr: 10.0.0.0/8\n\
                  conntrack: {maxPerCor: 1}\ndetectLocl: {}\nstrictARP: true\nzebra: 1";
    let (settings, notices) = with_file("", fields);
    assert_eq!(settings, with_file("", "").0);
    assert_eq!(notices.ignored, ["featureGates", "ipvs.scheduler"]);
    let mut remedies =
        Vec::from_iter(notices.warnings.iter().filter_map(|it| it.rsplit(' ').next()));
    remedies.sort_unstable();
    let expected =
        ["clusterCIDR?", "conntrack.maxPerCore?", "detectLocal?", "ipvs.strictARP?", "it"];
    assert_eq!(remedies, expected);
}

#[test]
fn a_hashing_scheduler_counts_in_the_ipvs_mode_and_a_flag_beats_it() {
    use sluice_model::Balance::{Random, SourceHash};
    for (flags, fields, expected) in [
        ("", "mode: ipvs\nipvs: {scheduler: sh}", SourceHash),
        ("--ipvs-scheduler=", "mode: ipvs\nipvs: {scheduler: mh}", SourceHash),
        ("--ipvs-scheduler=rr", "mode: ipvs\nipvs: {scheduler: sh}", Random),
        ("", "mode: iptables\nipvs: {scheduler: sh}", Random),
    ] {
        assert_eq!(with_file(flags, fields).0.routing.balance, expected, "{flags} {fields}");
    }
}

#[test]
fn the_last_of_a_repeated_field_counts() {
    let (settings, notices) = with_file("", "oomScoreAdj: 1\noomScoreAdj: 2");
    assert_eq!((settings.oom_score_adj, notices.warnings.len()), (2, 1));
}

#[test]
fn a_refusal_names_the_field_and_the_remedy() {
    for (file, expected) in [
        (String::new(), "--write-config-to"),
        (HEAD.replace("v1alpha1", "v2"), "write kubeproxy.config.k8s.io/v1alpha1"),
        (format!("{HEAD}mode: [a"), "line 3"),
        (format!("{HEAD}mode: kernelspace"), "mode is \"kernelspace\": unknown; write one of"),
        (format!("{HEAD}iptables: 3"), "iptables is 3: not a section"),
        (
            format!("{HEAD}iptables: {{syncPeriod: 30}}"),
            "iptables.syncPeriod is 30: a number has no",
        ),
        (format!("{HEAD}clusterCIDR: {{a: b}}"), "clusterCIDR is {\"a\":\"b\"}: not a plain value"),
    ] {
        let message = load("", Some(&file)).unwrap_err().to_string();
        assert!(message.contains(expected), "{file}: {message}");
    }
}
