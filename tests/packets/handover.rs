//! Several instances on one node, as in a surge upgrade.

use std::io::Read;
use std::net::TcpListener;
use std::os::fd::AsRawFd;
use std::process::Command;
use std::{env, fs, mem};

use nix::errno::Errno;
use nix::libc::{AF_NETLINK, NETLINK_NETFILTER};
use nix::sys::socket::{NetlinkAddr, bind};
use sluice_lab::Family::V4;
use sluice_lab::{
    ApiFault, DEADLINE, Protocol, Proxy, ProxyCommand, Service, Signal, Source, StubApi,
    unprivileged, wait_for, wait_for_eq,
};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::support::{AvailabilityMonitor, Site, probe};

const STOPPED: &str = "has stopped writing";
const IN_FORCE: &str = "the rules are in force";

struct Upgrade {
    site: Site,
    web: Service,
}

impl Upgrade {
    fn new() -> Self {
        let (site, web) = (Site::new(), Service::new("web", 1).external_local());
        site.manifests.apply_service(&web, &[site.pods[0].ready()]);
        Self { site, web }
    }

    fn sluice(&self, source: &impl Source) -> ProxyCommand {
        let flags = ["--nodeport-addresses=primary,localhost", "--v=3"];
        self.site.node().sluice(source).args(flags)
    }

    fn start(&self) -> Proxy {
        self.ready(self.sluice(&self.site.manifests).spawn())
    }

    #[track_caller]
    fn ready(&self, daemon: Proxy) -> Proxy {
        let ask = || probe(self.site.node(), &daemon, "ready");
        wait_for("readiness", ask, |it| it.status.success());
        daemon
    }

    fn monitor(&self) -> AvailabilityMonitor {
        AvailabilityMonitor::start(&self.site.lab, &self.web)
    }

    /// Makes a change, and asserts that `writer` writes it and none of the `others` does.
    #[track_caller]
    fn assert_writer(&self, writer: &Proxy, others: &[&Proxy]) {
        let syncs = |it: &Proxy| it.log().matches("operations=").count();
        let all = || Vec::from_iter(others.iter().map(|it| syncs(it)));
        let (before, others_before) = (syncs(writer), all());
        self.site.lab.settle(&self.site.manifests, [self.site.node()]);
        wait_for("a sync", || syncs(writer), |&it| it > before);
        assert_eq!(all(), others_before);
    }

    fn pod(&self) -> Option<String> {
        self.site.node().probe(Protocol::Tcp, self.web.cluster_ip(V4)).pod().map(Into::into)
    }
}

#[track_caller]
fn wait_for_count(daemon: &Proxy, text: &str, count: usize) {
    wait_for_eq(text, || daemon.log().matches(text).count(), count);
}

#[track_caller]
fn stop(daemon: Proxy) {
    daemon.signal(Signal::SIGTERM);
    assert!(daemon.wait().success());
}

#[test]
fn upgrades_and_a_rollback_fail_no_connection_and_no_probe() {
    let it = Upgrade::new();
    // More sockets than one message carries.
    for number in 2..70 {
        let service = Service::new(&format!("more-{number}"), number).external_local();
        it.site.manifests.apply_service(&service, &[it.site.pods[0].ready()]);
    }
    let mut current = it.start();
    let monitor = it.monitor();
    for _ in 0..2 {
        let old = mem::replace(&mut current, it.start());
        old.wait_for_log(STOPPED);
        it.assert_writer(&current, &[&old]);
        stop(old);
        monitor.wait_for_more();
        assert!(!current.log().contains("cannot listen"));
    }
    let withdrawn = it.start();
    stop(withdrawn);
    wait_for_count(&current, IN_FORCE, 2);
    it.assert_writer(&current, &[]);
    monitor.assert_nothing_failed();
    assert_eq!(it.site.node().nft("list tables"), "table ip sluice\ntable ip6 sluice\n");
}

#[test]
fn of_three_the_newest_that_lives_writes() {
    let it = Upgrade::new();
    let (first, second, third) = (it.start(), it.start(), it.start());
    it.assert_writer(&third, &[&first, &second]);

    // A process that is killed takes the requests in its hands with it, so no probe runs yet.
    third.kill();
    wait_for_count(&second, IN_FORCE, 2);
    let monitor = it.monitor();
    it.assert_writer(&second, &[&first]);
    monitor.assert_nothing_failed();

    // Frozen, the first can only learn from the kernel what the second has written.
    first.signal(Signal::SIGSTOP);
    it.site.manifests.set_endpoints(&it.web, &[it.site.pods[1].ready()]);
    wait_for_eq("the pod", || it.pod(), Some("two".to_owned()));
    it.site.manifests.set_endpoints(&it.web, &[it.site.pods[0].ready()]);
    second.kill();
    let queued = it.site.node().connect(Protocol::Tcp, (V4.loopback(), it.web.node_port()).into());
    first.signal(Signal::SIGCONT);
    assert!(queued.unwrap().exchange().pod().is_some());
    wait_for_count(&first, IN_FORCE, 2);
    it.assert_writer(&first, &[]);
    assert_eq!(it.pod().as_deref(), Some("one"));
}

#[test]
fn a_frozen_predecessor_is_waited_for_until_it_is_killed() {
    let it = Upgrade::new();
    let old = it.start();
    old.signal(Signal::SIGSTOP);
    it.site.manifests.set_endpoints(&it.web, &[it.site.pods[1].ready()]);
    let new = it.sluice(&it.site.manifests).spawn();
    new.wait_for_log("does not answer");
    assert_eq!(it.pod().as_deref(), Some("one"));
    assert!(probe(it.site.node(), &new, "ready").stdout.contains("[-]first-sync"));
    probe(it.site.node(), &new, "live").success();

    old.kill();
    let _new = it.ready(new);
    assert_eq!(it.pod().as_deref(), Some("two"));
    it.monitor().assert_nothing_failed();
}

#[test]
fn a_successor_that_cannot_list_leaves_everything_alone() {
    let it = Upgrade::new();
    let (old, node) = (it.start(), it.site.node());
    let monitor = it.monitor();
    let silent = node.netns().run(|| TcpListener::bind((V4.loopback(), 0))).unwrap();
    let master = format!("--master=http://{}", silent.local_addr().unwrap());
    let new = node.sluice_without_source().args([&master, "--bind-address-hard-fail"]).spawn();
    wait_for("an answer", || probe(node, &new, "live"), |it| it.status.success());

    let answer = probe(node, &new, "ready");
    assert!(!answer.status.success() && answer.stdout.contains("[-]lists"), "{answer:?}");
    probe(node, &old, "ready").success();
    it.assert_writer(&old, &[&new]);
    stop(new);
    monitor.assert_nothing_failed();
}

#[test]
fn a_successor_whose_server_lags_lists_again_before_it_writes() {
    let it = Upgrade::new();
    let [current, lagging] = [(); 2].map(|()| StubApi::start(&it.site.lab));
    for api in [&current, &lagging] {
        api.apply(&[it.site.node().object()]);
        api.apply_service(&it.web, &[it.site.pods[0].ready()]);
    }
    let _old = it.ready(it.sluice(&current).spawn());
    current.set_endpoints(&it.web, &[it.site.pods[1].ready()]);
    wait_for_eq("the pod", || it.pod(), Some("two".to_owned()));

    let new = it.ready(it.sluice(&lagging).spawn());
    new.wait_for_log(IN_FORCE);
    let log = new.log();
    let before = log.split(IN_FORCE).next().unwrap();
    // This server never catches up, so it is asked again before the claim and after the grant.
    assert_eq!(before.matches("listed kind=EndpointSlice").count(), 3, "{log}");
    assert_eq!(before.matches("listed kind=Node").count(), 1, "{log}");
}

#[test]
fn a_rollback_during_an_outage_leaves_no_port_unanswered() {
    let it = Upgrade::new();
    let (node, api) = (it.site.node(), StubApi::start(&it.site.lab));
    api.apply(&[node.object()]);
    api.apply_service(&it.web, &[it.site.pods[0].ready()]);
    let _old = it.ready(it.sluice(&api).spawn());
    // The new one's lists then have a version that the old one's watch of Nodes never reaches.
    it.site.lab.settle(&api, [node]);
    let new = it.ready(it.sluice(&api).arg("--shutdown-timeout=1h").spawn());
    let monitor = it.monitor();
    // It keeps the new one alive, so the old one has to catch up with it, and cannot.
    let relayed = node.connect(Protocol::Tcp, (V4.loopback(), it.web.node_port()).into());
    let mut relayed = relayed.unwrap();
    assert_eq!(relayed.exchange().pod(), Some("one"));

    api.set_fault(Some(ApiFault::Status(503)));
    new.signal(Signal::SIGTERM);
    new.wait_for_log("the ports are closed");
    monitor.assert_nothing_failed();
    assert!(!new.log().contains(STOPPED), "it has given way to an older view");
}

/// An ID that no daemon has.
const STRANGER: u32 = 0x7fff_ffff;

fn stranger_socket(socket_name: &str) -> Socket {
    let socket = Socket::new(Domain::UNIX, Type::SEQPACKET, None).unwrap();
    socket.bind(&SockAddr::unix(format!("\0sluice/{STRANGER:x}/{socket_name}")).unwrap()).unwrap();
    socket
}

fn handover_name_of(daemon: &Proxy) -> String {
    let sockets = fs::read_to_string(format!("/proc/{}/net/unix", daemon.id())).unwrap();
    let is_handover =
        |it: &&str| it.ends_with("/handover") && !it.contains(&format!("{STRANGER:x}"));
    sockets.split_whitespace().find(is_handover).unwrap().into()
}

fn assert_turned_away(mut caller: Socket, socket_name: &str) {
    caller.connect(&SockAddr::unix(socket_name.replace('@', "\0")).unwrap()).unwrap();
    caller.set_read_timeout(Some(DEADLINE)).unwrap();
    assert_eq!(caller.read(&mut [0; 1024]).unwrap(), 0, "the daemon has greeted a stranger");
}

#[test]
fn a_name_without_an_entry_in_the_registry_counts_for_nothing() {
    let it = Upgrade::new();
    let netns = it.site.node().netns();
    let squatter = netns.run(|| stranger_socket("handover"));
    squatter.listen(1).unwrap();
    let daemon = it.start();

    assert_turned_away(netns.run(|| stranger_socket("caller")), &handover_name_of(&daemon));
    daemon.wait_for_log("refused a hand-over");
    it.assert_writer(&daemon, &[]);
}

/// It runs itself again on the node, without capabilities, to do what a successor does.
#[test]
fn a_process_without_the_capability_gets_no_hand_over() {
    const SOCKET_VARIABLE: &str = "SLUICE_TEST_SOCKET";
    if let Ok(socket_name) = env::var(SOCKET_VARIABLE) {
        let caller = stranger_socket("caller");
        let registration =
            Socket::new(AF_NETLINK.into(), Type::RAW, Some(NETLINK_NETFILTER.into()));
        let registration = registration.unwrap();
        for group in [1 << 30, 1 << 29] {
            let enrolled = bind(registration.as_raw_fd(), &NetlinkAddr::new(STRANGER, group));
            assert_eq!(enrolled, Err(Errno::EPERM));
        }
        return assert_turned_away(caller, &socket_name);
    }
    let it = Upgrade::new();
    let daemon = it.start();
    let mut stranger = Command::new(env::current_exe().unwrap());
    stranger
        .arg("a_process_without_the_capability")
        .env(SOCKET_VARIABLE, handover_name_of(&daemon));
    unprivileged(&mut stranger);
    let stranger = it.site.node().run(stranger, "");
    assert!(stranger.status.success(), "{stranger:?}");
    daemon.wait_for_log("refused a hand-over");

    let second = it.sluice(&it.site.manifests).unprivileged().run("");
    assert!(!second.status.success() && second.stderr.contains("NET_ADMIN"), "{second:?}");
    it.assert_writer(&daemon, &[]);
    assert!(!daemon.log().contains(STOPPED));
}
