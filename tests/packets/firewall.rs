//! A host firewall in iptables that drops by default: sluice opens it just as far as kube-proxy does.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::fs::symlink;
use std::process::Command;
use std::time::Duration;
use std::{env, thread};

use sluice_lab::{
    ControlPlane, Family, HEALTHZ_PORT, Host, Lab, Manifests, Node, POD_PORT, Pod, Probe, Protocol,
    ProxyCommand, Service, Source, scratch_dir, tool, wait_for, wait_for_eq,
};
use tempfile::TempDir;

use crate::doctor::assert_finds;

const BACKENDS: [&str; 2] = ["nft", "legacy"];

/// Like Docker's, with a closed `INPUT`. The chains sort before and after sluice's, so that legacy
/// iptables has to move them.
const WALL: &str = "*filter
:INPUT DROP [0:0]
:FORWARD DROP [0:0]
:DOCKER-USER - [0:0]
:Z-LAST - [0:0]
-A INPUT -i lo -j ACCEPT
-A INPUT -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
-A INPUT -p ipv6-icmp -j ACCEPT
-A FORWARD -j DOCKER-USER
-A DOCKER-USER -p udp -m udp --dport 9 -g Z-LAST
[7:420] -A Z-LAST -p tcp -m tcp --dport 9
COMMIT
";

/// A node whose programs use one backend of iptables.
struct Machine<'a> {
    node: &'a Node,
    backend: &'static str,
    /// Holds the lock of legacy iptables, and the backend's programs under their plain names.
    dir: TempDir,
}

impl<'a> Machine<'a> {
    fn new(node: &'a Node, backend: &'static str) -> Self {
        let dir = scratch_dir();
        fs::write(dir.path().join("lock"), "").unwrap();
        for program in ["iptables", "ip6tables"] {
            for suffix in ["", "-save", "-restore"] {
                let real = tool(&format!("{program}-{backend}{suffix}"));
                symlink(real.get_program(), dir.path().join(format!("{program}{suffix}"))).unwrap();
            }
        }
        Self { node, backend, dir }
    }

    fn kube_proxy(&self, cluster: &ControlPlane) -> ProxyCommand {
        let path =
            format!("{}:{}:/usr/sbin:/sbin", self.dir.path().display(), env::var("PATH").unwrap());
        // As in a container, an iptables-restore must not outlive the kube-proxy that started it.
        let mut unshare = tool("unshare");
        unshare.args(["--pid", "--kill-child"]);
        (self.node.kube_proxy(cluster).wrapped_in(unshare))
            .args(["--proxy-mode=iptables", "--iptables-localhost-nodeports=false"])
            .env("PATH", path)
            .env("XTABLES_LOCKFILE", self.dir.path().join("lock"))
    }

    /// With the DaemonSet's one capability, and no iptables program.
    fn confined(&self, sluice: ProxyCommand) -> ProxyCommand {
        let mut setpriv = tool("setpriv");
        setpriv.args(["--inh-caps=-all", "--bounding-set=-all,+net_admin"]);
        (sluice.wrapped_in(setpriv).env("PATH", ""))
            .env("XTABLES_LOCKFILE", self.dir.path().join("lock"))
    }

    fn sluice(&self, source: &impl Source, mode: &str) -> ProxyCommand {
        self.confined(self.node.sluice(source)).arg(format!("--proxy-mode={mode}"))
    }

    fn clean_up(&self) {
        self.confined(self.node.sluice_without_source()).arg("--cleanup").run("").success();
    }

    fn command(&self, family: Family, suffix: &str) -> Command {
        let program = format!("{}{suffix}", family.pick("iptables", "ip6tables"));
        let mut command = Command::new(self.dir.path().join(program));
        command.env("XTABLES_LOCKFILE", self.dir.path().join("lock"));
        command
    }

    /// Runs the same command in both families.
    fn iptables(&self, arguments: &str) {
        for family in Family::ALL {
            let mut command = self.command(family, "");
            command.arg("-w").args(arguments.split(' '));
            self.node.run(command, "").success();
        }
    }

    /// Replaces the filter tables, as a firewall does when it starts or reloads.
    fn restore(&self, rules: [&str; 2]) {
        for (family, rules) in Family::ALL.into_iter().zip(rules) {
            let mut command = self.command(family, "-restore");
            command.args(["-w", "--counters"]);
            self.node.run(command, rules).success();
        }
    }

    fn save(&self) -> [String; 2] {
        Family::ALL.map(|family| self.save_table(family, "filter"))
    }

    fn save_table(&self, family: Family, table: &str) -> String {
        let save = || {
            let mut command = self.command(family, "-save");
            command.args(["--counters", "-t", table]);
            let finished = self.node.run(command, "");
            finished.status.success().then_some(finished.stdout)
        };
        // A listing fails if the table changes under it.
        wait_for("iptables-save to succeed", save, Option::is_some).unwrap()
    }

    /// The chains and rules of both filter tables that contain `word`, without their counters.
    fn rules(&self, word: &str) -> Vec<String> {
        let without_counters = |line: &str| {
            Vec::from_iter(line.split(' ').filter(|it| !it.starts_with('['))).join(" ")
        };
        let all = self.save().concat();
        let lines = all.lines().filter(|it| !it.starts_with('#') && it.contains(word));
        lines.map(without_counters).collect()
    }

    #[track_caller]
    fn wait_for_rules(&self, word: &str, count: usize) {
        let what = format!("the number of rules with {word:?} in {}", self.backend);
        wait_for_eq(&what, || self.rules(word).len(), count);
    }
}

fn connects(from: &Host, to: SocketAddr) -> bool {
    from.netns().run(|| TcpStream::connect_timeout(&to, Duration::from_millis(900)).is_ok())
}

/// Services whose one endpoint is on a node, and the connections to try there.
struct Scene<'a> {
    lab: &'a Lab,
    node: &'a Node,
    cluster: Service,
    local: Service,
    server: Pod,
    client: Pod,
}

impl<'a> Scene<'a> {
    fn new(lab: &'a Lab, node: &'a Node, source: &impl Source, number: u16) -> Self {
        let service = |number| Service::new(&format!("web-{number}"), number).exposed();
        let (cluster, local) = (service(number), service(number + 1).external_local());
        let (server, client) = (node.pod("server"), node.pod("client"));
        for service in [&cluster, &local] {
            source.apply_service(service, &[server.ready()]);
            lab.send_service_traffic_to(service, node);
        }
        Self { lab, node, cluster, local, server, client }
    }

    /// Whether each kind of connection passes. They are made at once, because many get no answer.
    fn survey(&self) -> BTreeMap<String, bool> {
        let Self { lab, node, cluster, local, server, client } = self;
        let clients =
            [("outside", &lab.client), ("pod", client), ("itself", server), ("node", node)];
        thread::scope(|scope| {
            let mut attempts = Vec::new();
            for (family, (who, from)) in
                Family::ALL.into_iter().flat_map(|it| clients.map(|client| (it, client)))
            {
                let mut targets = vec![("a pod".to_owned(), server.at(family, POD_PORT))];
                for (policy, service) in [("Cluster", cluster), ("Local", local)] {
                    targets.extend([
                        (format!("{policy} ClusterIP"), service.cluster_ip(family)),
                        (format!("{policy} NodePort"), node.at(family, service.node_port())),
                        (format!("{policy} external IP"), service.external_ip(family)),
                        (format!("{policy} balancer"), service.load_balancer(family)),
                    ]);
                }
                for (target, to) in targets {
                    for protocol in [Protocol::Tcp, Protocol::Udp] {
                        let probe = Probe::new(protocol, to).timeout(Duration::from_millis(600));
                        // On a busy machine, an answer can be late.
                        let passes =
                            scope.spawn(move || (0..2).any(|_| from.send(probe).pod().is_some()));
                        attempts
                            .push((format!("{who} to {target}, {family:?} {protocol:?}"), passes));
                    }
                }
                for (target, port) in
                    [("health check", local.health_port()), ("healthz", HEALTHZ_PORT)]
                {
                    let passes = scope.spawn(move || connects(from, node.at(family, port)));
                    attempts.push((format!("{who} to {target}, {family:?} Tcp"), passes));
                }
            }
            attempts.into_iter().map(|(name, passes)| (name, passes.join().unwrap())).collect()
        })
    }

    #[track_caller]
    fn assert_like(&self, expected: &BTreeMap<String, bool>, stage: &str) {
        let found = self.survey();
        let differences = Vec::from_iter(found.iter().filter(|&(name, it)| expected[name] != *it));
        assert!(differences.is_empty(), "{stage}, unlike with kube-proxy: {differences:#?}");
    }
}

#[test]
fn what_kube_proxy_lets_through_passes_and_nothing_more() {
    let lab = &Lab::new();
    let cluster = &ControlPlane::start(lab);
    thread::scope(|scope| {
        for (number, backend) in (3..).step_by(2).zip(BACKENDS) {
            scope.spawn(move || swap_and_reboot(lab, cluster, backend, number));
        }
    });
}

fn swap_and_reboot(lab: &Lab, cluster: &ControlPlane, backend: &'static str, number: u8) {
    let [node, rebooted] = &[number, number + 1].map(|it| lab.extra_node(it));
    cluster.apply(&[node.object(), rebooted.object()]);
    let [(scene, machine), (fresh_scene, fresh_machine)] = [(node, number), (rebooted, number + 1)]
        .map(|(node, number)| {
            let machine = Machine::new(node, backend);
            let scene = Scene::new(lab, node, cluster, 10 * u16::from(number));
            machine.restore([WALL; 2]);
            (scene, machine)
        });
    let deleted = Service::new(backend, number.into()).exposed().external_local();
    cluster.apply_service(&deleted, &[]);
    let wait_for_kube_proxy = |service: &Service| {
        let has_rules = |family| {
            let rule = |it: &str| it.contains(service.name()) && it.contains("DNAT");
            machine.save_table(family, "nat").lines().any(rule)
        };
        wait_for_eq("kube-proxy's rules", || Family::ALL.map(has_rules), [true; 2]);
    };

    let kube_proxy = machine.kube_proxy(cluster).spawn();
    wait_for_kube_proxy(&scene.local);
    // An administrator's rule ahead of kube-proxy's must also be ahead of sluice's.
    let ban = |machine: &Machine<'_>| machine.iptables("-I FORWARD -p udp -i eth0 -j DROP");
    ban(&machine);
    let health_check = |it| connects(&lab.client, node.at(it, scene.local.health_port()));
    wait_for_eq("the health check port", || Family::ALL.map(health_check), [true; 2]);
    let expected = scene.survey();
    for (name, passes) in [
        ("outside to Cluster NodePort, V4 Tcp", true),
        ("outside to Cluster NodePort, V4 Udp", false),
        ("outside to Local NodePort, V6 Tcp", false),
        ("outside to health check, V6 Tcp", true),
        ("outside to healthz, V4 Tcp", false),
        ("pod to Cluster ClusterIP, V4 Tcp", false),
        ("pod to Cluster balancer, V6 Udp", true),
        ("itself to Cluster ClusterIP, V6 Tcp", true),
    ] {
        assert_eq!(expected[name], passes, "kube-proxy, {backend}: {name}");
    }

    let sluice = machine.sluice(cluster, "iptables").spawn();
    machine.wait_for_rules("-j SLUICE-", 4);
    drop(kube_proxy);
    sluice.wait_for_log(&format!("left behind in ip6tables-{backend}"));
    wait_for_eq("the health check port", || Family::ALL.map(health_check), [true; 2]);
    sluice.wait_until_healthy();
    scene.assert_like(&expected, &format!("{backend}, after the swap"));
    cluster.delete_service(&deleted);
    machine.wait_for_rules(&format!("--dport {}", deleted.health_port()), 0);

    let _rebooted = fresh_machine.sluice(cluster, "iptables").start();
    fresh_machine.wait_for_rules("-j SLUICE-", 4);
    ban(&fresh_machine);
    fresh_scene.assert_like(&expected, &format!("{backend}, after a reboot"));

    drop(sluice);
    let _kube_proxy = machine.kube_proxy(cluster).spawn();
    wait_for_kube_proxy(&scene.local);
    machine.clean_up();
    assert_eq!(machine.rules("SLUICE"), [""; 0], "{backend}");
    wait_for_eq("the health check port", || Family::ALL.map(health_check), [true; 2]);
    scene.assert_like(&expected, &format!("{backend}, back with kube-proxy"));
}

#[test]
fn the_accepts_follow_the_firewall_the_services_and_the_mode() {
    let lab = &Lab::new();
    thread::scope(|scope| {
        for ((node, backend), number) in lab.nodes.iter().zip(BACKENDS).zip([10, 20]) {
            scope.spawn(move || follow(lab, &Machine::new(node, backend), number));
        }
    });
}

fn follow(lab: &Lab, machine: &Machine<'_>, number: u16) {
    let (node, backend, manifests) = (machine.node, machine.backend, &Manifests::new());
    manifests.apply(&[node.object()]);
    let scene = Scene::new(lab, node, manifests, number);
    let node_port = |family| node.at(family, scene.cluster.node_port());
    let passes =
        || Family::ALL.map(|it| lab.client.probe(Protocol::Tcp, node_port(it)).pod().is_some());
    let doctor = |mode: &str, words: &[&str]| {
        assert_finds(node, manifests, &[&format!("--proxy-mode={mode}")], "firewall", words);
    };

    // A table that is merely there stays empty, and none is created.
    machine.iptables("-P OUTPUT ACCEPT");
    let sluice =
        machine.sluice(manifests, "iptables").args(["--iptables-masquerade-bit=3", "-v=4"]).start();
    lab.settle(manifests, [node]);
    assert_eq!(machine.rules("SLUICE"), [""; 0], "{backend}");

    // One that is in use is open before it starts to drop.
    machine.iptables("-A OUTPUT -j ACCEPT");
    machine.wait_for_rules("-j SLUICE-", 4);
    machine.iptables("-P FORWARD DROP");
    assert_eq!(passes(), [true; 2], "{backend}");

    // A firewall replaces it.
    machine.restore([WALL; 2]);
    machine.wait_for_rules("-j SLUICE-", 4);
    assert_eq!(passes(), [true; 2], "{backend}");
    if backend == "legacy" {
        // Its table is replaced as a whole.
        assert!(machine.save().iter().all(|it| it.contains("[7:420] -A Z-LAST")));
    }
    assert_eq!(machine.rules("-A SLUICE-FORWARD -m mark --mark 0x8/0x8 -j ACCEPT").len(), 2);
    let other_tables = match backend {
        "nft" => node.run(tool("iptables-legacy-save"), "").stdout,
        _ => node.nft("list tables"),
    };
    assert!(!other_tables.contains("filter"), "{backend}: {other_tables}");
    doctor("iptables", &["ok: no input or forward chain"]);

    // A health check port comes while another program holds the lock, and goes.
    let late = Service::new("late", number + 2).exposed().external_local().only(Family::V6);
    let lock = File::open(machine.dir.path().join("lock")).unwrap();
    lock.lock().unwrap();
    manifests.apply_service(&late, &[]);
    let late_rule = format!("-p tcp -m tcp --dport {} -j ACCEPT", late.health_port());
    if backend == "legacy" {
        sluice.wait_for_log("cannot take xtables.lock");
        assert_eq!(machine.rules(&late_rule), [""; 0]);
    }
    lock.unlock().unwrap();
    let is_open = || connects(&lab.client, node.at(Family::V6, late.health_port()));
    wait_for_eq("the new health check port", is_open, true);
    assert_eq!(machine.rules(&late_rule).len(), 1, "{backend}");
    manifests.delete_service(&late);
    machine.wait_for_rules(&late_rule, 0);

    // The firewall is flushed in part. Rules that are still right stay, with their counters.
    assert!(
        Family::ALL.iter().all(|&it| connects(&lab.client, node.at(it, scene.local.health_port())))
    );
    machine.iptables("-F FORWARD");
    machine.wait_for_rules("-j SLUICE-", 4);
    for saved in machine.save() {
        for rule in ["SLUICE-FORWARD -m mark", "SLUICE-HEALTH-CHECKS"] {
            assert!(!saved.contains(&format!("[0:0] -A {rule}")), "{saved}");
        }
    }
    machine.iptables("-F SLUICE-FORWARD");
    machine.wait_for_rules("-A SLUICE-FORWARD", 6);

    // What iptables saves, it can restore.
    let (rules, saved) = (machine.rules(""), machine.save());
    machine.restore([&saved[0], &saved[1]]);
    assert_eq!((machine.rules(""), passes()), (rules, [true; 2]), "{backend}");

    // A rule that is put ahead of sluice's is not overruled.
    machine.iptables("-I FORWARD -j REJECT");
    doctor("iptables", &["warning", "FORWARD", "move the jump"]);

    // The firewall is reloaded, and a successor in the nftables mode takes over.
    machine.restore([WALL; 2]);
    machine.wait_for_rules("-j SLUICE-", 4);
    let mut theirs = machine.rules("");
    theirs.retain(|it| !it.contains("SLUICE"));
    let successor = machine.sluice(manifests, "nftables").spawn();
    successor.wait_for_log("the rules are in force");
    wait_for_eq("the firewall's own rules", || machine.rules(""), theirs);
    assert!(lab.client.probe(Protocol::Tcp, node_port(Family::V4)).pod().is_none(), "{backend}");
    doctor("nftables", &["warning", "FORWARD", "--proxy-mode=iptables"]);
    drop((sluice, successor));
    doctor("ipvs", &["ok: sluice will open", "FORWARD"]);

    let _sluice = machine.sluice(manifests, "ipvs").start();
    wait_for_eq("the NodePort", passes, [true; 2]);
}
