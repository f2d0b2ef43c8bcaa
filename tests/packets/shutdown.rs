//! SIGTERM and SIGINT.

use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use nix::sys::signal::kill;
use nix::unistd::Pid;
use sluice_lab::Family::V4;
use sluice_lab::{
    Connection, DEADLINE, HEALTHZ_PORT, Protocol, Proxy, ProxyCommand, Service, Signal, Source,
    sluice_binary, tool, wait_for,
};

use crate::support::{AvailabilityMonitor, Site, patient, probe};

fn site() -> (Site, Service) {
    let (site, web) = (Site::new(), Service::new("web", 1).external_local());
    site.manifests.apply_service(&web, &[site.pods[0].ready()]);
    (site, web)
}

fn sluice(site: &Site) -> ProxyCommand {
    site.sluice().arg("--nodeport-addresses=primary,localhost")
}

fn relayed(site: &Site, web: &Service) -> Connection {
    let connect = || site.node().connect(Protocol::Tcp, (V4.loopback(), web.node_port()).into());
    wait_for("the relay", || connect().is_ok(), |&it| it);
    let mut connection = connect().unwrap();
    assert_eq!(connection.exchange().pod(), Some("one"));
    connection
}

#[track_caller]
fn assert_exit(proxy: &Proxy, code: i32) {
    assert_eq!(proxy.wait().code(), Some(code));
}

#[test]
fn during_the_delay_only_readiness_fails_and_a_second_signal_ends_it() {
    let (site, web) = site();
    let proxy = sluice(&site).arg("--shutdown-delay=10m").start();
    let passed = "[+]lists ok\n[+]first-sync ok\n[+]shutdown ok\nreadyz check passed\n";
    assert_eq!(proxy.wait_for_status("/readyz", 200).body, passed);
    let monitor = AvailabilityMonitor::start(&site.lab, &web);

    proxy.signal(Signal::SIGTERM);
    assert!(proxy.wait_for_status("/readyz", 503).body.contains("[-]shutdown"));
    assert_eq!(probe(site.node(), &proxy, "ready").status.code(), Some(1));
    probe(site.node(), &proxy, "live").success();
    site.lab.settle(&site.manifests, [site.node()]);

    let connect = || TcpStream::connect((V4.loopback(), HEALTHZ_PORT));
    let (mut client, mut answer) = (site.node().netns().run(connect).unwrap(), String::new());
    client.set_read_timeout(Some(DEADLINE)).unwrap();
    client.write_all(b"GET /healthz HTTP/1.1\r\nHost: node\r\n\r\n").unwrap();
    client.read_to_string(&mut answer).unwrap();
    assert!(answer.contains("200 OK") && answer.contains("Connection: close"), "{answer}");
    monitor.assert_nothing_failed();

    proxy.signal(Signal::SIGINT);
    assert_exit(&proxy, 1);
}

#[test]
fn open_connections_finish_after_the_ports_close_and_the_rules_stay() {
    let (site, web) = site();
    let proxy = sluice(&site).start();
    let traffic = site.node().traffic(patient(Protocol::Tcp, web.cluster_ip(V4)));
    let mut open = relayed(&site, &web);

    proxy.signal(Signal::SIGINT);
    proxy.wait_for_log("the ports are closed");
    assert_eq!(proxy.get("/healthz").unwrap_err().kind(), ErrorKind::ConnectionRefused);
    site.lab.settle(&site.manifests, [site.node()]);
    assert_eq!(open.exchange().pod(), Some("one"));
    drop(open);
    assert_exit(&proxy, 0);
    traffic.wait_for_more(50);
    assert_eq!(traffic.stop().failures(), 0);
}

#[test]
fn a_connection_that_outlasts_the_timeout_makes_the_exit_a_failure() {
    let (site, web) = site();
    let proxy = sluice(&site).arg("--shutdown-timeout=100ms").start();
    let _open = relayed(&site, &web);
    proxy.signal(Signal::SIGTERM);
    assert_exit(&proxy, 1);
    assert!(proxy.log().contains("connections cut: 1"));
}

#[test]
fn as_pid_1_each_instance_gets_its_own_probes_and_signals() {
    let (site, web) = site();
    let start = |flag: &str| {
        let mut unshare = tool("unshare");
        unshare.args(["--pid", "--kill-child"]);
        let proxy = sluice(&site).wrapped_in(unshare).arg(flag).spawn();
        proxy.wait_for_log("the rules are in force");
        let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", proxy.id()));
        (proxy, Pid::from_raw(children.unwrap().trim().parse().unwrap()))
    };
    let is_ready = |pid: Pid| {
        let mut nsenter = tool("nsenter");
        nsenter.arg(format!("--pid=/proc/{pid}/ns/pid")).arg(sluice_binary());
        nsenter.args(["probe", "ready"]);
        site.node().run(nsenter, "").status.success()
    };
    let (old, old_pid) = start("--shutdown-delay=10m");
    let monitor = AvailabilityMonitor::start(&site.lab, &web);
    let (new, new_pid) = start("--shutdown-delay=0");
    assert!(is_ready(old_pid) && is_ready(new_pid));

    kill(old_pid, Signal::SIGTERM).unwrap();
    old.wait_for_log("stopping");
    assert!(!is_ready(old_pid) && is_ready(new_pid));
    monitor.assert_nothing_failed();
    kill(new_pid, Signal::SIGTERM).unwrap();
    assert_exit(&new, 0);
}
