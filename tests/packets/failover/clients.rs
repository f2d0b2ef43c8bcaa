//! Real clients, with no retries of their own, notice no failure.

use std::net::{SocketAddr, UdpSocket};
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use sluice_lab::Family::V4;
use sluice_lab::{
    Host, POD_PORT, Pod, Process, Protocol, Service, Source, scratch_dir, tool, wait_for,
};

use super::{fail, metric, use_exponential_syn_timers};
use crate::support::{Site, build_go};

#[test]
fn curl_is_rescued() {
    assert_rescued(|client, to| client.run(curl(to), "").success());
}

#[test]
fn python_is_rescued() {
    assert_rescued(|client, to| {
        let script = format!(
            "from urllib.request import *\n\
             print(build_opener(ProxyHandler({{}})).open('http://{to}', timeout=5).read().decode(), end='')"
        );
        client.run(tool("python3"), &script).success()
    });
}

#[test]
fn go_is_rescued() {
    let dir = scratch_dir();
    let (source, program) = (dir.path().join("get.go"), dir.path().join("get"));
    let text = r#"package main
        import ("io"; "net/http"; "os"; "time")
        func main() {
            client := http.Client{Transport: &http.Transport{}, Timeout: 5 * time.Second}
            response, err := client.Get(os.Args[1])
            if err != nil { panic(err) }
            io.Copy(os.Stdout, response.Body)
        }"#;
    fs::write(&source, text).unwrap();
    build_go(&source, &program);
    assert_rescued(|client, to| {
        let mut get = Command::new(&program);
        get.arg(format!("http://{to}"));
        client.run(get, "").success()
    });
}

#[test]
fn haproxy_without_retries_is_rescued() {
    assert_rescued(|client, to| {
        let front = client.at(V4, 80);
        let _haproxy = haproxy(client, front, &format!("retries 0\nserver web {to}"));
        client.run(curl(front), "").success()
    });
}

/// `get` fetches a page, from one Service with a crashed pod and one with a silent pod.
fn assert_rescued(get: impl Fn(&Host, SocketAddr) -> String) {
    let site = Site::new();
    let (node, [survivor, crashed, silent]) = (site.node(), &site.pods);
    let client = node.pod("client");
    use_exponential_syn_timers(&client);
    survivor.stop();
    let page = "http-request return status 200 content-type text/plain string hello";
    let _server = haproxy(survivor, survivor.at(V4, POD_PORT), page);
    crashed.stop();
    fail(silent, "drop");
    let cases =
        [(1, crashed, "refused"), (2, silent, "unanswered")].map(|(number, victim, cause)| {
            let web = Service::new(cause, number);
            site.manifests.apply_service(&web, &[survivor.ready(), victim.ready()]);
            (web.cluster_ip(V4), cause)
        });
    let _proxy = site.sluice().start();
    for (to, cause) in cases {
        let ejections = || {
            assert_eq!(get(&client, to), "hello");
            metric(node, "ejections_total", cause)
        };
        wait_for("the client to meet the failure", ejections, |&it| it > 0.0);
    }
}

fn curl(to: SocketAddr) -> Command {
    let mut curl = tool("curl");
    curl.args(["--disable", "--noproxy", "*", "-sSf", "--max-time", "5", &format!("http://{to}")]);
    curl
}

/// Returns once it listens.
fn haproxy(host: &Host, address: SocketAddr, rules: &str) -> Process {
    let dir = scratch_dir();
    let timeouts = "timeout connect 5s\ntimeout client 30s\ntimeout server 30s";
    let global = "global\nnbthread 1\nmaxconn 100";
    let config = format!("{global}\nlisten web\nmode http\nbind {address}\n{timeouts}\n{rules}\n");
    fs::write(dir.path().join("config"), config).unwrap();
    let mut haproxy = tool("haproxy");
    haproxy.args(["-db", "-f"]).arg(dir.path().join("config"));
    let process = host.spawn(haproxy);
    wait_for("HAProxy to listen", || host.connect(Protocol::Tcp, address), Result::is_ok).unwrap();
    process
}

/// glibc repeats a query after 5 s, from the same port. By then its flow has moved.
#[test]
fn the_resolver_of_glibc_is_answered_although_a_server_is_silent() {
    let site = Site::new();
    let (node, [one, two, _]) = (site.node(), &site.pods);
    let dns = Service::new("dns", 1).protocols(&[]).port("dns", Protocol::Udp, 53, 53);
    site.manifests.apply_service(&dns, &[one.ready(), two.ready()]);
    let _proxy = site.sluice().start();
    let (client, dir) = (node.pod("client"), scratch_dir());
    let config = dir.path().join("resolv.conf");
    fs::write(&config, format!("nameserver {}\n", dns.cluster_ip(V4).ip())).unwrap();
    let look_up = || {
        let script = r#"mount --bind "$0" /etc/resolv.conf && getent -s dns hosts web.test."#;
        let mut unshare = tool("unshare");
        unshare.args(["--mount", "sh", "-c", script]).arg(&config);
        assert!(client.run(unshare, "").success().starts_with("2001:db8::1 "));
    };
    [one, two].into_iter().for_each(serve_dns);
    look_up();

    one.nft(
        "table ip fault { chain in { type filter hook input priority 0; udp dport 53 drop; }; }",
    );
    thread::scope(|scope| {
        let ejections = || {
            scope.spawn(look_up);
            metric(node, "ejections_total", "unanswered")
        };
        wait_for("the server to be ejected", ejections, |&it| it > 0.0);
    });
}

/// Answers each query with the address 2001:db8::1, until none has come for a while.
fn serve_dns(pod: &Pod) {
    /// A pointer to the question's name, then type AAAA, class IN, the TTL and the address.
    const RECORD: &[u8] =
        b"\xc0\x0c\0\x1c\0\x01\0\0\0\0\0\x10\x20\x01\x0d\xb8\0\0\0\0\0\0\0\0\0\0\0\x01";
    let socket = pod.netns().run(|| UdpSocket::bind(pod.at(V4, 53))).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    thread::spawn(move || {
        let mut message = [0; 512];
        while let Ok((length, client)) = socket.recv_from(&mut message) {
            // The flags of a response, one question and one answer.
            message[2..8].copy_from_slice(&[0x81, 0x80, 0, 1, 0, 1]);
            _ = socket.send_to(&[&message[..length], RECORD].concat(), client);
        }
    });
}
