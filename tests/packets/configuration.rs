//! kube-proxy's flags and file, reloading, and the actions that exit.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use serde_json::Value;
use sluice_lab::{
    Family, Host, Lab, Manifests, Node, Outcome, Protocol, ProxyCommand, Service, Source,
    addresses::LAN, tool, wait_for_eq,
};
use tempfile::TempDir;

const HEAD: &str = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n";

/// A folder laid out as the kubelet mounts a ConfigMap.
struct ConfigMap(TempDir);

impl ConfigMap {
    fn new(fields: &str) -> Self {
        let map = Self(TempDir::new().unwrap());
        map.swap(fields);
        symlink("..data/config.conf", map.path()).unwrap();
        map
    }

    fn path(&self) -> PathBuf {
        self.0.path().join("config.conf")
    }

    fn flag(&self) -> String {
        format!("--config={}", self.path().display())
    }

    fn swap(&self, fields: &str) {
        let root = self.0.path();
        let version = TempDir::with_prefix_in("..", root).unwrap().keep();
        fs::write(version.join("config.conf"), format!("{HEAD}{fields}\n")).unwrap();
        let old = fs::read_link(root.join("..data"));
        symlink(version, root.join("..data_tmp")).unwrap();
        fs::rename(root.join("..data_tmp"), root.join("..data")).unwrap();
        old.into_iter().for_each(|old| fs::remove_dir_all(old).unwrap());
    }
}

fn web() -> Service {
    Service::new("web", 1).exposed()
}

/// A node with a second address, and a Service with one pod there.
fn scene() -> (Lab, Manifests, impl Sized) {
    let (lab, manifests) = (Lab::new(), Manifests::new());
    let node = &lab.nodes[0];
    let pod = node.pod("web");
    node.add_address(LAN.pair(100)[0]);
    manifests.apply(&[node.object()]);
    manifests.apply_service(&web(), &[pod.ready()]);
    (lab, manifests, pod)
}

/// Whether the NodePort answers on the primary address, on the second one and on loopback.
#[track_caller]
fn wait_for_open(lab: &Lab, expected: [bool; 3]) {
    let node: &Host = &lab.nodes[0];
    let places = [
        (&lab.client, node.ip(Family::V4)),
        (&lab.client, LAN.pair(100)[0]),
        (node, Family::V4.loopback()),
    ];
    let open = || {
        places.map(|(client, ip)| {
            matches!(
                client.probe(Protocol::Tcp, (ip, web().node_port()).into()),
                Outcome::Answered(_)
            )
        })
    };
    wait_for_eq("where the NodePort is open", open, expected);
}

fn conntrack_setting(node: &Node, name: &str) -> String {
    let path = format!("/proc/sys/net/netfilter/nf_conntrack_{name}");
    node.netns().run(|| fs::read_to_string(path)).unwrap().trim().to_owned()
}

fn written(command: ProxyCommand) -> String {
    command.arg("--write-config-to=-").run("").success()
}

#[test]
fn each_mode_keeps_its_node_ports_and_a_swap_takes_effect() {
    let (lab, manifests, _pod) = scene();
    let config = ConfigMap::new("mode: nftables");
    let _proxy = lab.nodes[0].sluice(&manifests).arg(config.flag()).start();
    wait_for_open(&lab, [true, false, false]);
    for (fields, open) in [
        ("mode: ''", [true, true, true]),
        ("mode: ipvs", [true, true, false]),
        ("mode: iptables\nnodePortAddresses: [0.0.0.0/0]", [true, true, true]),
        ("mode: iptables\niptables: {localhostNodePorts: false}", [true, true, false]),
        ("mode: iptables\nnodePortAddresses: [primary]", [true, false, false]),
    ] {
        config.swap(fields);
        wait_for_open(&lab, open);
    }
}

#[test]
fn a_bad_file_is_reported_and_the_old_settings_stay() {
    let (lab, manifests, _pod) = scene();
    let node = &lab.nodes[0];
    let config = ConfigMap::new("mode: ipvs\nipvs: {strictARP: true}\nclustercidr: x");
    let proxy = node.sluice(&manifests).arg(config.flag()).start();
    proxy.wait_for_log("mean nothing to sluice: ipvs.strictARP");
    proxy.wait_for_log("did you mean clusterCIDR?");

    config.swap("mode: nftables\nnftables: {masqueradeBit: 99}");
    proxy.wait_for_log("nftables.masqueradeBit is 99");
    fs::remove_file(config.path()).unwrap();
    proxy.wait_for_log("cannot read --config");
    wait_for_open(&lab, [true, true, false]);

    let fields = "mode: nftables\nconntrack: {udpTimeout: 77s}\nlogging: {verbosity: 3}";
    fs::write(config.path(), format!("{HEAD}{fields}")).unwrap();
    wait_for_open(&lab, [true, false, false]);
    wait_for_eq("the UDP timeout", || conntrack_setting(node, "udp_timeout"), "77");
    proxy.wait_for_log("DEBUG");
    assert!(!proxy.log().contains("restarting"));
}

#[test]
fn a_new_listen_address_restarts_the_process_in_place() {
    let (lab, manifests, _pod) = scene();
    let node = &lab.nodes[0];
    let config = ConfigMap::new("mode: ipvs");
    let proxy = node.sluice(&manifests).arg(config.flag()).start();
    config.swap("mode: ipvs\nhealthzBindAddress: 0.0.0.0:10300");
    let status = || node.get(node.at(Family::V4, 10300), "/healthz").ok().map(|it| it.status);
    wait_for_eq("/healthz on the new port", status, Some(200));
    assert!(proxy.get("/healthz").is_err());
    proxy.assert_running();
    wait_for_open(&lab, [true, true, false]);
}

#[test]
fn cleanup_removes_our_tables_and_no_other() {
    let (lab, manifests, _pod) = scene();
    let node = &lab.nodes[0];
    let daemon = node.sluice(&manifests).start();
    let futile = node.sluice_without_source().arg("--cleanup").run("").stderr;
    assert!(futile.contains("sluice is still running") && !futile.contains("gone"), "{futile}");
    wait_for_open(&lab, [true, false, false]);
    drop(daemon);
    node.nft("add table ip kube-proxy");
    for _ in 0..2 {
        node.sluice_without_source().arg("--cleanup").run("").success();
        assert_eq!(node.nft("list tables").trim(), "table ip kube-proxy");
    }
    wait_for_open(&lab, [false; 3]);
    let refused = node.sluice_without_source().arg("--cleanup").unprivileged().run("");
    assert!(!refused.status.success() && refused.stderr.contains("NET_ADMIN"), "{refused:?}");
}

#[test]
fn init_only_sets_conntrack_and_writes_no_rules() {
    let lab = Lab::new();
    let node = &lab.nodes[0];
    let udp = conntrack_setting(node, "udp_timeout");
    let flags =
        ["--init-only", "--conntrack-tcp-be-liberal", "--conntrack-udp-timeout-stream=1.5s"];
    node.sluice_without_source().args(flags).run("").success();
    for (name, value) in [
        ("tcp_timeout_established", "86400"),
        ("tcp_timeout_close_wait", "3600"),
        ("tcp_be_liberal", "1"),
        ("udp_timeout_stream", "2"),
        ("udp_timeout", &udp),
    ] {
        assert_eq!(conntrack_setting(node, name), value, "{name}");
    }
    assert_eq!(node.nft("list tables"), "");
}

#[test]
fn a_firewall_that_drops_by_default_is_named_in_a_json_log() {
    let (lab, manifests, _pod) = scene();
    let node = &lab.nodes[0];
    node.nft(
        "add table inet wall
         add chain inet wall closed { type filter hook forward priority 0; policy drop; }
         add chain inet wall open { type filter hook input priority 0; policy accept; }",
    );
    let lock = TempDir::new().unwrap();
    for (program, chain) in [("iptables-legacy", "FORWARD"), ("ip6tables-legacy", "INPUT")] {
        for arguments in
            [["-A", "INPUT", "-p", "tcp", "-j", "ACCEPT"].as_slice(), &["-P", chain, "DROP"]]
        {
            let mut command = tool(program);
            command.env("XTABLES_LOCKFILE", lock.path().join("lock")).args(arguments);
            node.run(command, "").success();
        }
    }
    let flags = ["--logging-format=json", "--oom-score-adj=900"];
    let proxy = node.sluice(&manifests).args(flags).start();
    proxy.wait_for_log("the rules are in force");
    let log = proxy.log();
    let mut lines = log.lines().map(|line| serde_json::from_str::<Value>(line).expect(line));
    let warning = lines.find(|line| line["level"] == "WARN").expect(&log);
    let chains = r#"["inet wall closed", "iptables-legacy FORWARD", "ip6tables-legacy INPUT"]"#;
    assert!(warning["message"].as_str().unwrap().contains(chains), "{log}");
    assert_eq!(fs::read_to_string(format!("/proc/{}/oom_score_adj", proxy.id())).unwrap(), "900\n");
}

#[test]
fn every_flag_of_the_real_kube_proxy_is_accepted() {
    let lab = Lab::new();
    let node = &lab.nodes[0];
    let mut help = tool("kube-proxy");
    help.arg("--help");
    let help = node.run(help, "").success();
    let mut flags = vec!["--healthz-port=1".to_owned(), "--metrics-port=2".to_owned()];
    for line in help.lines().map(str::trim).filter(|line| line.starts_with('-')) {
        let mut words = line[line.find("--").unwrap()..].split(' ');
        let (flag, kind) = (words.next().unwrap(), words.next().unwrap());
        let value = match kind {
            _ if flag == "--help" => continue,
            "" | "version[=true]" => "false",
            "duration" => "5s",
            "int32" | "float32" | "Level" | "quantity" => "0",
            _ => "",
        };
        flags.push(format!("{flag}={value}"));
    }
    assert!(flags.len() > 55, "{flags:?}");
    written(node.sluice_without_source().args(flags));
}

#[test]
fn each_reads_the_file_that_the_other_writes() {
    let lab = Lab::new();
    let node = &lab.nodes[0];
    let config = ConfigMap::new("");
    let write_to = format!("--write-config-to={}", config.path().display());
    let kube_proxy = |flags: &[&str]| {
        let mut command = tool("kube-proxy");
        command.arg("--conntrack-max-per-core=0").args(flags);
        let finished = node.run(command, "");
        assert!(finished.status.success() && !finished.stderr.contains("strict"), "{finished:?}");
        fs::read_to_string(config.path()).unwrap()
    };
    for mode in ["iptables", "ipvs", "nftables"] {
        let mode = format!("--proxy-mode={mode}");
        let flags = [
            &mode,
            "--masquerade-all",
            "--iptables-min-sync-period=2s",
            "--ipvs-min-sync-period=2s",
        ];
        kube_proxy(&[&flags[..], &[&write_to]].concat());
        let read =
            node.sluice_without_source().args([&config.flag(), "--write-config-to=-"]).run("");
        let expected = written(node.sluice_without_source().args(flags));
        assert_eq!((read.stderr.as_str(), read.stdout), ("", expected), "{mode}");

        node.sluice_without_source().args(flags).arg(&write_to).run("").success();
        let rewritten = kube_proxy(&[&config.flag(), &write_to]);
        assert!(
            rewritten.contains("masqueradeAll: true") && rewritten.contains("minSyncPeriod: 2s")
        );
    }
}
