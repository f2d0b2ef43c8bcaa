//! From the real kube-proxy to sluice and back, under traffic.

mod ipvs;
mod swap;

use std::{env, fs, net::SocketAddr, os::unix::fs::symlink, path::Path, process::Command, thread};

use serde_json::json;
use sluice_lab::{
    ControlPlane, Family, Lab, Node, Outcome, Protocol, ProxyCommand, Service, Source, scratch_dir,
    tool, wait_for, wait_for_eq,
};

use crate::doctor::assert_finds;
use crate::support::patient;

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Nftables,
    /// With the backend, as in the names of its programs.
    Iptables(&'static str),
    Ipvs(&'static str),
}

/// What the kubelet, kube-router and an administrator might have. The chains sort before, among and
/// after kube-proxy's, so that legacy iptables has to move them.
const OTHERS: &str = "*nat
:A-OTHER - [0:0]
:KUBE-KUBELET-CANARY - [0:0]
:KUBE-ROUTER-OTHER - [0:0]
:Z-OTHER - [0:0]
-A PREROUTING -p tcp --dport 9 -j Z-OTHER
[7:420] -A Z-OTHER -p tcp --dport 9
-A Z-OTHER -j A-OTHER
-A A-OTHER -g KUBE-ROUTER-OTHER
-A KUBE-ROUTER-OTHER -p tcp -j REDIRECT --to-ports 10
COMMIT
*filter
:KUBE-FIREWALL - [0:0]
:KUBE-KUBELET-CANARY - [0:0]
:KUBE-ROUTER-INPUT - [0:0]
-A INPUT -j KUBE-ROUTER-INPUT
-A KUBE-FIREWALL -p tcp --dport 9 -j DROP
-A KUBE-ROUTER-INPUT -p tcp --dport 9 -j KUBE-FIREWALL
COMMIT
*mangle
:KUBE-IPTABLES-HINT - [0:0]
:KUBE-KUBELET-CANARY - [0:0]
COMMIT
";

/// A node, and the kube-proxy that it has.
struct Rig<'a> {
    node: &'a Node,
    mode: Mode,
    /// Holds the lock of legacy iptables, and the backend's programs under their plain names.
    dir: &'a Path,
}

impl<'a> Rig<'a> {
    fn new(node: &'a Node, mode: Mode, dir: &'a Path) -> Self {
        let rig = Self { node, mode, dir };
        fs::write(dir.join("lock"), "").unwrap();
        if let Mode::Iptables(backend) | Mode::Ipvs(backend) = mode {
            for program in ["iptables", "ip6tables"] {
                for suffix in ["", "-save", "-restore"] {
                    let real = tool(&format!("{program}-{backend}{suffix}"));
                    symlink(real.get_program(), dir.join(format!("{program}{suffix}"))).unwrap();
                }
            }
            for family in Family::ALL {
                rig.iptables(family, "-restore", &["--counters"], OTHERS);
            }
        }
        rig
    }

    fn mode_flag(&self) -> &'static str {
        match self.mode {
            Mode::Nftables => "--proxy-mode=nftables",
            Mode::Iptables(_) => "--proxy-mode=iptables",
            Mode::Ipvs(_) => "--proxy-mode=ipvs",
        }
    }

    fn kube_proxy(&self, cluster: &ControlPlane) -> ProxyCommand {
        let path = env::var("PATH").unwrap();
        // As in a container, an iptables-restore must not outlive the kube-proxy that started it.
        let mut unshare = tool("unshare");
        unshare.args(["--pid", "--kill-child"]);
        (self.node.kube_proxy(cluster).wrapped_in(unshare))
            .args([self.mode_flag(), "--iptables-localhost-nodeports=false"])
            .env("PATH", format!("{}:{path}:/usr/sbin:/sbin", self.dir.display()))
            .env("XTABLES_LOCKFILE", self.dir.join("lock"))
    }

    /// With the DaemonSet's one capability, and no iptables program.
    fn sluice(&self, source: &impl Source) -> ProxyCommand {
        let mut setpriv = tool("setpriv");
        setpriv.args(["--inh-caps=-all", "--bounding-set=-all,+net_admin"]);
        (self.node.sluice(source).wrapped_in(setpriv).arg(self.mode_flag()))
            .env("PATH", "")
            .env("XTABLES_LOCKFILE", self.dir.join("lock"))
    }

    fn iptables(&self, family: Family, suffix: &str, arguments: &[&str], input: &str) -> String {
        let program = format!("{}{suffix}", family.pick("iptables", "ip6tables"));
        let mut command = Command::new(self.dir.join(program));
        command.env("XTABLES_LOCKFILE", self.dir.join("lock")).args(arguments);
        let finished = self.node.run(command, input);
        // A listing fails if the table changes under it, and its callers ask again.
        if suffix == "-save" { finished.stdout } else { finished.success() }
    }

    /// Whether kube-proxy's rules name a Service, in each family.
    fn has_their_rules(&self, service: &Service) -> [bool; 2] {
        Family::ALL.map(|family| {
            let rules = if self.mode == Mode::Nftables {
                let mut list = tool("nft");
                list.args(["list", "table", family.pick("ip", "ip6"), "kube-proxy"]);
                self.node.run(list, "").stdout
            } else {
                self.iptables(family, "-save", &["-t", "nat"], "")
            };
            let endpoint_chain = format!("/{}", service.name());
            let translates = |line: &str| line.contains("chain endpoint-") || line.contains("DNAT");
            rules.lines().any(|line| translates(line) && line.contains(&endpoint_chain))
        })
    }

    #[track_caller]
    fn wait_for_their_rules(&self, service: &Service, are_there: bool) {
        wait_for_eq("kube-proxy's rules", || self.has_their_rules(service), [are_there; 2]);
    }

    /// The iptables chains and rules that a migration must leave as they are.
    fn lasting_rules(&self) -> Vec<String> {
        if self.mode == Mode::Nftables {
            return Vec::new();
        }
        let words = [
            "OTHER",
            "KUBELET",
            "HINT",
            "ROUTER",
            "KUBE-FIREWALL",
            "KUBE-FORWARD",
            "KUBE-POSTROUTING",
            "-A KUBE-MARK-MASQ",
            "health check service ports",
        ];
        let all = Family::ALL.map(|it| self.iptables(it, "-save", &["--counters"], "")).concat();
        let lasting = all.lines().filter(|line| words.iter().any(|it| line.contains(it)));
        // Traffic changes the other counters.
        let without_counters = |line: &str| match line.split_once("] ") {
            Some((_, rule)) if !rule.starts_with("-A Z-OTHER") => rule.to_owned(),
            _ => line.to_owned(),
        };
        lasting.map(without_counters).collect()
    }
}

#[test]
fn there_and_back_loses_no_connection() {
    let lab = &Lab::new();
    let cluster = &ControlPlane::start(lab);
    let third = &lab.extra_node(3);
    cluster.apply(&[third.object()]);
    thread::scope(|scope| {
        scope.spawn(|| there_and_back(lab, cluster, &lab.nodes[0], Mode::Nftables, 10));
        scope.spawn(|| there_and_back(lab, cluster, &lab.nodes[1], Mode::Iptables("nft"), 20));
        scope.spawn(|| there_and_back(lab, cluster, third, Mode::Iptables("legacy"), 30));
    });
}

fn there_and_back(lab: &Lab, cluster: &ControlPlane, node: &Node, mode: Mode, first: u16) {
    let name = if let Mode::Iptables(backend) = mode { backend } else { "nftables" };
    let dir = scratch_dir();
    let rig = Rig::new(node, mode, dir.path());
    let service = |it: u16| Service::new(&format!("{name}-{it}"), first + it).exposed();
    let [web, moved, emptied, filled, deleted, late, closed, local] =
        [0, 1, 2, 3, 4, 5, 6, 7].map(service);
    let ranges = json!({"spec": {"loadBalancerSourceRanges": ["192.0.2.1/32", "2001:db8::1/128"]}});
    let closed = closed.with(ranges);
    let local = local.external_local();
    let [old, new, client] = ["old", "new", "client"].map(|it| node.pod(it));
    let ask = |to: SocketAddr| client.probe(Protocol::Tcp, to);

    cluster.apply_service(&filled, &[]);
    for service in [&moved, &emptied, &deleted, &closed, &local, &web] {
        cluster.apply_service(service, &[old.ready()]);
    }
    let before = rig.kube_proxy(cluster).spawn();
    rig.wait_for_their_rules(&web, true);

    let node_port = |service: &Service, family| node.at(family, service.node_port());
    let ways = Family::ALL.map(|it| {
        let cluster_ip = web.cluster_ip(it);
        [(&**node, cluster_ip), (&*client, cluster_ip), (&lab.client, node_port(&web, it))]
    });
    let ways = ways.as_flattened();
    let traffic =
        Vec::from_iter(ways.iter().map(|(from, to)| from.traffic(patient(Protocol::Tcp, *to))));
    let mut open = Vec::new();
    // At each stage, all earlier connections must still work, and some more are opened.
    let mut check = |stage: &str| {
        open.extend(ways.iter().map(|(from, to)| from.connect(Protocol::Tcp, *to).expect(stage)));
        for connection in &mut open {
            assert_eq!(connection.exchange().pod(), Some("old"), "{name}, {stage}");
        }
        for traffic in &traffic {
            traffic.wait_for_more(5);
            assert_eq!(traffic.tally().failures(), 0, "{name}, {stage}: {:?}", traffic.tally());
        }
    };
    check("kube-proxy alone");

    let sluice = rig.sluice(cluster).spawn();
    sluice.wait_for_log("kube-proxy is still running");
    check("both");
    assert_finds(node, cluster, &[], "leftovers", &["kube-proxy is still running"]);
    assert_finds(node, cluster, &[], "firewall", &["ok: "]);
    rig.wait_for_their_rules(&web, true);

    drop(before);
    sluice.wait_for_log("kube-proxy has stopped");
    rig.wait_for_their_rules(&web, false);
    wait_for_eq("kube-proxy's tables", || node.nft("list tables").matches("kube-proxy").count(), 0);
    sluice.wait_until_healthy();
    check("sluice alone");

    // Any rule that remained of kube-proxy would be wrong from now on.
    cluster.set_endpoints(&moved, &[new.ready()]);
    cluster.set_endpoints(&emptied, &[]);
    cluster.set_endpoints(&filled, &[new.ready()]);
    cluster.delete_service(&deleted);
    cluster.delete_service(&closed);
    lab.settle(cluster, [node]);
    // The old source ranges would drop traffic to whoever gets the load balancer's address next.
    let reused = Family::ALL.map(|it| closed.load_balancer(it));
    let ips = reused.map(|it| it.ip());
    ips.into_iter().for_each(|ip| node.add_address(ip));
    let _server = node.alias("heir", ips).serve(reused[0].port());
    for to in reused {
        assert_eq!(client.send(patient(Protocol::Tcp, to)).pod(), Some("heir"), "{name}, {to}");
    }
    for family in Family::ALL {
        let frontends = |it: &Service| [it.cluster_ip(family), node_port(it, family)];
        for to in [&moved, &filled].into_iter().flat_map(frontends) {
            assert_eq!(ask(to).pod(), Some("new"), "{name}, {to}");
        }
        for to in frontends(&emptied) {
            assert_eq!(ask(to), Outcome::Refused, "{name}, {to}");
        }
        assert_eq!(ask(deleted.cluster_ip(family)).pod(), None, "{name}");
        assert_eq!(ask(node_port(&deleted, family)), Outcome::Refused, "{name}");
    }
    assert_finds(node, cluster, &[], "leftovers", &["ok: "]);

    // The way back, with a restart of sluice in the middle. This kube-proxy gets no port.
    cluster.apply_service(&late, &[new.ready()]);
    let _after = rig.kube_proxy(cluster).spawn();
    rig.wait_for_their_rules(&late, true);
    check("both again");
    let sluice = {
        let successor = rig.sluice(cluster).spawn();
        successor.wait_for_log("another instance runs");
        drop(sluice);
        successor
    };
    sluice.wait_for_log("the rules are in force");
    // Unless kube-proxy has got its port between the two.
    let has_decided = |log: &String| {
        log.matches("newer than sluice's").count() == 2
            || log.contains("kube-proxy is still running")
    };
    wait_for("sluice to leave the rules", || sluice.log(), has_decided);
    assert!(!sluice.log().contains("left behind"), "{name}");
    drop(sluice);
    rig.wait_for_their_rules(&late, true);
    check("sluice's frozen tables");

    node.sluice_without_source().arg("--cleanup").run("").success();
    assert!(!node.nft("list tables").contains("sluice"));
    check("kube-proxy alone again");
    for family in Family::ALL {
        assert_eq!(ask(late.cluster_ip(family)).pod(), Some("new"), "{name}");
    }
}

#[test]
fn a_restarted_sluice_finishes_and_leaves_what_opens_the_firewall_or_is_not_kube_proxys() {
    let lab = &Lab::new();
    let cluster = &ControlPlane::start(lab);
    let migrate = |node: &Node, backend: &'static str, number: u16| {
        let dir = scratch_dir();
        let rig = Rig::new(node, Mode::Iptables(backend), dir.path());
        let (web, pod) = (Service::new(backend, number).exposed(), node.pod("web"));
        cluster.apply_service(&web, &[pod.ready()]);
        let kube_proxy = rig.kube_proxy(cluster).spawn();
        for family in Family::ALL {
            rig.iptables(family, "", &["-w", "-P", "FORWARD", "DROP"], "");
        }
        rig.wait_for_their_rules(&web, true);
        let sluice = rig.sluice(cluster).spawn();
        sluice.wait_for_log("kube-proxy is still running");
        drop(sluice);
        drop(kube_proxy);
        let before = rig.lasting_rules();

        let sluice = rig.sluice(cluster).spawn();
        for program in ["iptables", "ip6tables"] {
            sluice.wait_for_log(&format!("left behind in {program}-{backend}"));
        }
        assert_eq!(rig.has_their_rules(&web), [false; 2], "{backend}");
        assert_eq!(rig.lasting_rules(), before, "{backend}");
        assert!(!node.nft("list tables").contains("sluice-migration"), "{backend}");
        for family in Family::ALL {
            let to = node.at(family, web.node_port());
            assert_eq!(lab.client.send(patient(Protocol::Tcp, to)).pod(), Some("web"), "{backend}");
        }
    };
    // Its health check port is opened in the firewall.
    cluster.apply_service(&Service::new("local", 3).exposed().external_local(), &[]);
    thread::scope(|scope| {
        scope.spawn(|| migrate(&lab.nodes[0], "nft", 1));
        scope.spawn(|| migrate(&lab.nodes[1], "legacy", 2));
    });
}
