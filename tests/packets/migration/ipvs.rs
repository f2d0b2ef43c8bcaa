//! From the ipvs mode. Few kernels that run tests have IPVS, so one test does without it.

use std::{net::SocketAddr, path::Path, thread, time::Duration};

use nix::sys::signal::Signal;
use serde_json::json;
use sluice_lab::addresses::BALANCERS;
use sluice_lab::{
    Connection, ControlPlane, Family, Host, Lab, Manifests, Node, Outcome, POD_PORT, Probe,
    Protocol, Proxy, Service, Source, scratch_dir, tool, wait_for, wait_for_eq, wait_within,
};

use super::{Mode, Rig};
use crate::doctor::assert_finds;
use crate::support::{Tables, patient};

const DRAINING: &str = "takes no more connections";
const FINISHED: &str = "removed what kube-proxy left behind in the ipvs mode";
/// IPVS keeps a connection for 10 s after a reset, and sluice looks at least every 16 s.
const DRAIN_TIME: Duration = Duration::from_secs(60);
/// Rules that stay refer to these.
const LASTING_SETS: [&str; 4] = [
    "KUBE-6-HEALTH-CHECK-NODE-PORT",
    "KUBE-6-LOOP-BACK",
    "KUBE-HEALTH-CHECK-NODE-PORT",
    "KUBE-LOOP-BACK",
];

fn run(node: &Node, program: &str, arguments: &str) -> String {
    let mut command = tool(program);
    command.args(arguments.split(' '));
    node.run(command, "").success()
}

/// The Service addresses that sluice keeps local.
fn held_addresses(node: &Node) -> Vec<String> {
    let list = |flag| run(node, "ip", &format!("{flag} route show table local proto 115"));
    let routes = list("-4") + &list("-6");
    routes.lines().map(|line| line.split(' ').nth(1).unwrap().to_owned()).collect()
}

fn cluster_ips(service: &Service) -> [String; 2] {
    Family::ALL.map(|family| service.cluster_ip(family).ip().to_string())
}

fn has_link(node: &Node) -> bool {
    run(node, "ip", "link").contains("kube-ipvs0")
}

fn sets(node: &Node) -> Vec<String> {
    let mut names = Vec::from_iter(run(node, "ipset", "list -n").lines().map(str::to_owned));
    names.sort();
    names
}

#[track_caller]
fn assert_open(connections: &mut [Connection], stage: &str) {
    for connection in connections {
        let ends = [connection.socket().local_addr(), connection.socket().peer_addr()];
        let ends = ends.map(|it| it.ok().and_then(|it| it.as_socket()));
        assert_eq!(connection.exchange().pod(), Some("old"), "{stage}: {ends:?}");
    }
}

fn stop(sluice: Proxy) {
    sluice.signal(Signal::SIGTERM);
    sluice.wait();
}

/// What a sync of kube-proxy does first for `web`.
fn bind_addresses(node: &Node, web: &Service) {
    node.iproute("link add kube-ipvs0 type bridge");
    for family in Family::ALL {
        let flags = family.pick("", " nodad");
        for ip in [web.cluster_ip(family), web.load_balancer(family)].map(|it| it.ip()) {
            node.iproute(&format!("address add {ip} dev kube-ipvs0{flags}"));
        }
    }
}

/// Some of the sets and rules with which that sync ends.
fn write_rules(rig: &Rig<'_>, web: &Service) {
    for family in Family::ALL {
        let (kube, inet) = family.pick(("KUBE", "inet"), ("KUBE-6", "inet6"));
        let [cluster_ip, balancer] = [web.cluster_ip(family), web.load_balancer(family)];
        let mut sets = format!(
            "create {kube}-CLUSTER-IP hash:ip,port family {inet}
             create {kube}-LOAD-BALANCER-FW hash:ip,port family {inet}
             create {kube}-LOOP-BACK hash:ip,port,ip family {inet}
             create {kube}-IPVS-IPS hash:ip family {inet}
             create {kube}-HEALTH-CHECK-NODE-PORT bitmap:port range 0-65535
             add {kube}-CLUSTER-IP {},{port}
             add {kube}-LOAD-BALANCER-FW {},{port}\n",
            cluster_ip.ip(),
            balancer.ip(),
            port = balancer.port()
        );
        for ip in [cluster_ip.ip(), balancer.ip()] {
            sets += &format!("add {kube}-IPVS-IPS {ip}\n");
        }
        let mut ipset = tool("ipset");
        ipset.args(["-exist", "restore"]);
        rig.node.run(ipset, &sets).success();
        let rules = format!(
            "*nat
:KUBE-SERVICES - [0:0]
:KUBE-NODE-PORT - [0:0]
:KUBE-POSTROUTING - [0:0]
-A PREROUTING -j KUBE-SERVICES
-A KUBE-SERVICES -j KUBE-NODE-PORT
-A KUBE-SERVICES -m set --match-set {kube}-CLUSTER-IP dst,dst -j ACCEPT
-A KUBE-POSTROUTING -m set --match-set {kube}-LOOP-BACK dst,dst,src -j MASQUERADE
COMMIT
*filter
:KUBE-PROXY-FIREWALL - [0:0]
:KUBE-SOURCE-RANGES-FIREWALL - [0:0]
:KUBE-IPVS-FILTER - [0:0]
:KUBE-NODE-PORT - [0:0]
-A INPUT -j KUBE-PROXY-FIREWALL
-A INPUT -j KUBE-IPVS-FILTER
-A KUBE-PROXY-FIREWALL -m set --match-set {kube}-LOAD-BALANCER-FW dst,dst -j KUBE-SOURCE-RANGES-FIREWALL
-A KUBE-SOURCE-RANGES-FIREWALL -j DROP
-A KUBE-IPVS-FILTER -m conntrack --ctstate NEW -m set --match-set {kube}-IPVS-IPS dst -j REJECT
-A KUBE-NODE-PORT -m set --match-set {kube}-HEALTH-CHECK-NODE-PORT dst -j ACCEPT
COMMIT
"
        );
        rig.iptables(family, "-restore", &["--noflush"], &rules);
    }
}

#[test]
fn an_address_stays_local_while_the_node_connects_from_it_and_then_everything_goes() {
    let lab = &Lab::new();
    let migrate = |node: &Node, backend: &'static str| {
        let (dir, manifests) = (scratch_dir(), Manifests::new());
        let rig = Rig::new(node, Mode::Ipvs(backend), dir.path());
        let (web, pod) = (Service::new("web", 1).exposed(), node.pod("old"));
        let client = node.pod("client");
        manifests.apply_service(&web, &[pod.ready()]);
        bind_addresses(node, &web);
        write_rules(&rig, &web);
        run(node, "ipset", "create KUBE-DST-ROUTER hash:ip");
        for family in Family::ALL {
            node.iproute(&format!("route add unreachable {}", BALANCERS.net(family)));
        }
        let lasting = rig.lasting_rules();
        let connect = || {
            Family::ALL.map(|it| node.connect(Protocol::Tcp, web.cluster_ip(it)).expect(backend))
        };

        // A port that accepts and never answers passes for a busy kube-proxy.
        let port = SocketAddr::new(Family::V4.loopback(), 10249);
        let kube_proxy = node.netns().run(|| std::net::TcpListener::bind(port)).unwrap();
        let sluice = rig.sluice(&manifests).start();
        let mut early = connect();
        assert!(has_link(node), "{backend}");
        drop(kube_proxy);
        sluice.wait_for_log(DRAINING);
        assert!(!has_link(node), "{backend}");
        assert_open(&mut early, backend);
        assert_finds(node, &manifests, &[], "leftovers", &["ok: ", "local routes (4)"]);
        // The node has no other route to this address.
        for to in Family::ALL.map(|it| web.load_balancer(it)) {
            assert_eq!(node.send(patient(Protocol::Tcp, to)).pod(), Some("old"), "{backend}");
        }

        // The old source ranges would drop traffic to whoever gets the address next.
        manifests.delete_service(&web);
        wait_for_eq("the local routes", || held_addresses(node), cluster_ips(&web));
        let reused = Family::ALL.map(|it| web.load_balancer(it));
        reused.iter().for_each(|it| node.add_address(it.ip()));
        let _heir = node.alias("heir", reused.map(|it| it.ip())).serve(reused[0].port());
        for to in reused {
            // The guard is lifted from an address just after its route has gone.
            let connect = || client.send(patient(Protocol::Tcp, to));
            wait_for(&format!("{to} to open in {backend}"), connect, |it| it.pod() == Some("heir"));
        }
        let guard = || rig.iptables(Family::V4, "", &["-w", "-S", "KUBE-IPVS-FILTER"], "");
        assert!(guard().contains("REJECT"), "{backend}");
        manifests.apply_service(&web, &[pod.ready()]);
        lab.settle(&manifests, [node]);

        // The ClusterIPs are local, and yet no kube-proxy is there.
        stop(sluice);
        let mut late = connect();
        assert_open(&mut late, backend);
        let sluice = rig.sluice(&manifests).start();
        sluice.wait_for_log(DRAINING);
        assert_open(&mut early, backend);
        drop(early);
        sluice.wait_for_log(FINISHED);
        assert_open(&mut late, backend);
        assert_eq!(held_addresses(node), [""; 0], "{backend}");
        assert_eq!(
            sets(node),
            [&LASTING_SETS[..2], &["KUBE-DST-ROUTER"], &LASTING_SETS[2..]].concat()
        );
        assert_eq!(rig.lasting_rules(), lasting, "{backend}");
        assert_finds(node, &manifests, &[], "leftovers", &["ok: ", "nothing"]);
    };
    thread::scope(|scope| {
        scope.spawn(|| migrate(&lab.nodes[0], "nft"));
        scope.spawn(|| migrate(&lab.nodes[1], "legacy"));
    });
}

/// The node starts without kube-proxy's chains, as after a reboot.
#[test]
fn a_stopped_daemons_rules_give_way_when_kube_proxy_ends_its_first_sync() {
    let lab = &Lab::new();
    let undo = |node: &Node, backend: &'static str| {
        let (dir, manifests) = (scratch_dir(), Manifests::new());
        let rig = Rig::new(node, Mode::Ipvs(backend), dir.path());
        let (web, pod) = (Service::new("web", 1).exposed(), node.pod("old"));
        let client = node.pod("client");
        manifests.apply_service(&web, &[pod.ready()]);
        let answers = || {
            let ways = Family::ALL.map(|it| -> [(&Host, SocketAddr); 3] {
                let cluster_ip = web.cluster_ip(it);
                [(&client, cluster_ip), (node, cluster_ip), (&client, node.at(it, web.node_port()))]
            });
            let is_answered =
                |(from, to): (&Host, _)| from.probe(Protocol::Tcp, to).pod().is_some();
            Vec::from_iter(ways.concat().into_iter().map(is_answered))
        };
        let canaries = || {
            let rule = "-A KUBE-SERVICES -j MARK --set-xmark 0x0/0x4000";
            Family::ALL.map(|it| rig.iptables(it, "-save", &["-t", "nat"], "").contains(rule))
        };

        let sluice = rig.sluice(&manifests).start();
        wait_for_eq("the canaries", canaries, [true; 2]);
        let compiled = Tables::compiled(rig.sluice(&manifests));
        compiled.assert_in_force(node);
        for (family, chain) in [(Family::V4, "PREROUTING"), (Family::V6, "OUTPUT")] {
            let jump =
                ["-m", "comment", "--comment", "kubernetes service portals", "-j", "KUBE-SERVICES"];
            rig.iptables(family, "", &[&["-w", "-t", "nat", "-C", chain], &jump[..]].concat(), "");
        }
        stop(sluice);
        assert_eq!(answers(), [true; 6], "{backend}, no proxy");
        bind_addresses(node, &web);
        assert_eq!(answers(), [true; 6], "{backend}, during the first sync");
        write_rules(&rig, &web);
        // There is no IPVS here to take the connections.
        assert_eq!(answers(), [false; 6], "{backend}, after the first sync");

        let sluice = rig.sluice(&manifests).start();
        sluice.wait_for_log(DRAINING);
        stop(sluice);
        assert_eq!(answers(), [true; 6], "{backend}, after a second swap");
        let cleanup = node.sluice_without_source().env("XTABLES_LOCKFILE", dir.path().join("lock"));
        cleanup.arg("--cleanup").run("").success();
        assert_eq!(canaries(), [false; 2], "{backend}");
    };
    thread::scope(|scope| {
        scope.spawn(|| undo(&lab.nodes[0], "nft"));
        scope.spawn(|| undo(&lab.nodes[1], "legacy"));
    });
}

/// The lines of `ipvsadm` that add a virtual server.
fn virtual_servers(node: &Node) -> Vec<String> {
    let all = run(node, "ipvsadm", "--save -n");
    all.lines().filter(|it| it.starts_with("-A")).map(str::to_owned).collect()
}

#[test]
#[ignore = "needs a kernel with IPVS; run by tests/vm"]
fn the_real_ipvs_mode_is_drained_and_can_come_back() {
    let lab = &Lab::new();
    let (node, dir) = (&lab.nodes[0], scratch_dir());
    node.run(tool("ipvsadm"), "");
    assert!(
        Path::new("/proc/net/ip_vs").exists(),
        "this kernel has no IPVS; run `tests/vm migration::ipvs`"
    );
    let cluster = &ControlPlane::start(lab);
    let rig = Rig::new(node, Mode::Ipvs("legacy"), dir.path());
    let service = |name, number| {
        Service::new(name, number).protocols(&[Protocol::Tcp, Protocol::Udp]).exposed()
    };
    let ranges = json!({"spec": {"loadBalancerSourceRanges": ["192.0.2.1/32", "2001:db8::1/128"]}});
    let (web, closed) = (service("web", 1), service("closed", 2).with(ranges));
    let (deleted, idle) = (service("deleted", 3).affinity(600), service("idle", 4));
    let (old, client) = (lab.nodes[1].pod("old"), node.pod("client"));
    for service in [&closed, &deleted, &idle, &web] {
        cluster.apply_service(service, &[old.ready()]);
    }
    let node_port = |service: &Service, family| node.at(family, service.node_port());

    // Another program's virtual server, whose port is also a NodePort.
    let foreign = "-A -t 192.0.2.7:30010 -s rr";
    let flags = ["--ipvs-exclude-cidrs=192.0.2.0/24"];
    run(node, "ipvsadm", foreign);
    run(node, "ipvsadm", &format!("-a -t 192.0.2.7:30010 -r {} -m", old.at(Family::V4, POD_PORT)));
    let start_kube_proxy = || {
        let kube_proxy = rig.kube_proxy(cluster).args(flags).spawn();
        // A sync writes these last.
        let rules = |family| rig.iptables(family, "-save", &["-t", "nat"], "");
        let has_synced = || Family::ALL.map(|it| rules(it).contains("CLUSTER-IP"));
        wait_for_eq("kube-proxy's rules", has_synced, [true; 2]);
        kube_proxy
    };
    let start_sluice = || rig.sluice(cluster).args(flags).spawn();
    let kube_proxy = start_kube_proxy();

    let ways = |service: &Service| {
        let ways = Family::ALL.map(|it| -> [(&Host, SocketAddr); 3] {
            let cluster_ip = service.cluster_ip(it);
            [(node, cluster_ip), (&client, cluster_ip), (&lab.client, node_port(service, it))]
        });
        ways.concat()
    };
    let connect = |service: &Service, protocol| {
        let open = |(from, to): (&Host, _)| from.connect(protocol, to).expect("a new connection");
        let mut all = Vec::from_iter(ways(service).into_iter().map(open));
        assert_open(&mut all, "a new connection");
        all
    };
    let mut in_ipvs = connect(&web, Protocol::Tcp);
    in_ipvs.extend(connect(&deleted, Protocol::Tcp));
    let mut doomed_flows = connect(&deleted, Protocol::Udp);
    let pause = Duration::from_millis(100);
    let traffic = Vec::from_iter(
        (ways(&web).into_iter())
            .map(|(from, to)| from.parallel_traffic(patient(Protocol::Tcp, to), 1, pause)),
    );
    let check = |stage: &str, open: &mut [Connection]| {
        assert_open(open, stage);
        for traffic in &traffic {
            traffic.wait_for_more(3);
            assert_eq!(traffic.tally().failures(), 0, "{stage}: {:?}", traffic.tally());
        }
    };
    check("kube-proxy alone", &mut in_ipvs);

    let sluice = start_sluice();
    sluice.wait_for_log("kube-proxy is still running");
    // The node opens these from the ClusterIP.
    let mut beside = connect(&idle, Protocol::Tcp);
    check("both", &mut in_ipvs);

    drop(kube_proxy);
    sluice.wait_for_log(DRAINING);
    let mut late = connect(&web, Protocol::Tcp);
    check("draining", &mut in_ipvs);
    assert_open(&mut beside, "draining");
    assert_open(&mut doomed_flows, "draining");
    assert!(!has_link(node));
    assert_finds(node, cluster, &flags, "leftovers", &["ok: ", "still in use"]);

    cluster.delete_service(&deleted);
    cluster.delete_service(&closed);
    lab.settle(cluster, [node]);
    let has_udp = || virtual_servers(node).iter().any(|it| it.starts_with("-A -u"));
    wait_for_eq("a UDP virtual server", has_udp, false);
    for flow in &mut doomed_flows {
        assert_eq!(flow.exchange().pod(), None);
    }
    for family in Family::ALL {
        // This client has a persistent connection there.
        assert_eq!(lab.client.probe(Protocol::Tcp, node_port(&deleted, family)), Outcome::Refused);
        assert_eq!(client.send(Probe::new(Protocol::Tcp, deleted.cluster_ip(family))).pod(), None);
    }
    let reused = Family::ALL.map(|it| closed.load_balancer(it));
    reused.iter().for_each(|it| node.add_address(it.ip()));
    let _heir = node.alias("heir", reused.map(|it| it.ip())).serve(reused[0].port());
    for to in reused {
        assert_eq!(client.send(patient(Protocol::Tcp, to)).pod(), Some("heir"), "{to}");
    }
    drop(doomed_flows);

    drop(sluice);
    let sluice = start_sluice();
    sluice.wait_for_log(DRAINING);
    check("after a restart", &mut in_ipvs);
    assert_open(&mut beside, "after a restart");

    // Only `web` keeps connections, so that kube-proxy meets virtual servers without a scheduler.
    drop(beside);
    in_ipvs.truncate(ways(&web).len());
    let drained = || (virtual_servers(node).len(), held_addresses(node));
    wait_within(DRAIN_TIME, "the others to go", drained, |(servers, addresses)| {
        *servers == 5 && *addresses == cluster_ips(&web)
    });
    check("partly drained", &mut in_ipvs);

    let kube_proxy = start_kube_proxy();
    sluice.wait_for_log("may be newer than sluice's");
    wait_for_eq("the local routes", || held_addresses(node), [""; 0]);
    stop(sluice);
    in_ipvs.extend(connect(&idle, Protocol::Tcp));
    check("kube-proxy alone again", &mut in_ipvs);
    let new = lab.nodes[1].pod("new");
    cluster.set_endpoints(&idle, &[new.ready()]);
    for (from, to) in ways(&idle) {
        let answer = || from.send(patient(Protocol::Tcp, to)).pod().map(str::to_owned);
        wait_for_eq("the pod that only kube-proxy knows", answer, Some("new".into()));
    }

    // Once more, to the end, and with kube-proxy stopped first.
    drop(kube_proxy);
    let lasting = rig.lasting_rules();
    let sluice = start_sluice();
    sluice.wait_for_log(DRAINING);
    check("draining again", &mut in_ipvs);
    drop(in_ipvs);
    wait_within(DRAIN_TIME, "the drain to end", || sluice.log(), |log| log.contains(FINISHED));
    check("sluice alone", &mut late);
    assert_eq!(virtual_servers(node), [foreign]);
    assert_eq!(held_addresses(node), [""; 0]);
    assert_eq!(sets(node), LASTING_SETS);
    assert_eq!(rig.lasting_rules(), lasting);
    assert_finds(node, cluster, &flags, "leftovers", &["ok: ", "nothing"]);

    // The undo of a swap, in which sluice stops first.
    stop(sluice);
    check("no proxy", &mut late);
    cluster.set_endpoints(&idle, &[old.ready()]);
    let _kube_proxy = start_kube_proxy();
    check("the undo", &mut late);
    connect(&idle, Protocol::Tcp);
}
