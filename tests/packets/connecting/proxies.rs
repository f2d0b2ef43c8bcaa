//! `HTTPS_PROXY`, `HTTP_PROXY`, `NO_PROXY` and `proxy-url`.

use std::{fs, net::TcpStream};

use serde_json::json;
use sluice_lab::{Family, ProxyCommand, Source, StubApi, tool, wait_for};

use super::{
    Cases,
    proxy_server::{ProxyServer, REFUSED},
};

pub(super) fn check(cases: &Cases) {
    let server = cases.cluster.address();
    // One for each case, because a spare connection of an ended process can be recorded late.
    let start_proxy = || ProxyServer::start(&cases.lab.client, server);
    let sluice = || cases.sluice(json!({}), cases.user());
    let (connect, cidr) = (format!("CONNECT {server}"), format!("example.com, {}/24", server.ip()));
    for (prefix, request) in [
        ("http://", connect.clone()),
        ("", connect.clone()),
        (r"http://corp\user:p%40ss@", format!(r"{connect} corp\user:p@ss")),
        ("socks5://user:p%40ss@", format!("SOCKS {server} user:p@ss")),
    ] {
        for (exempt, expected) in [("192.0.2.0/24", &[&*request][..]), (&cidr, &[])] {
            let proxy = start_proxy();
            let url = format!("{prefix}{}", proxy.address());
            let sluice = sluice().env("HTTPS_PROXY", &url).env("NO_PROXY", exempt);
            asks(cases, proxy, &format!("{url} except for {exempt}"), sluice, expected);
        }
    }
    cases.connects("a value that is no URL", sluice().env("HTTPS_PROXY", "n o"));
    cases.connects("an empty entry of NO_PROXY", sluice().env("NO_PROXY", "example.com,"));

    let proxy = start_proxy();
    let named = json!({"proxy-url": format!("http://{}", proxy.address())});
    let named = cases.sluice(named, cases.user()).env("NO_PROXY", "*");
    asks(cases, proxy, "proxy-url", named, &[&connect]);

    let proxy = start_proxy();
    let address = proxy.address();
    let refused = sluice().env("HTTPS_PROXY", format!("http://{REFUSED}@{address}"));
    let error = cases.fails("a refusal", refused, &format!("proxy {address} that HTTPS_PROXY"));
    cases.expect("the password is not logged", !error.contains("outdated"), &error);

    check_tls_to_the_proxy(cases, start_proxy());
    check_a_plain_server(cases);
}

fn asks(cases: &Cases, proxy: ProxyServer, case: &str, sluice: ProxyCommand, expected: &[&str]) {
    cases.connects(case, sluice);
    let requests = proxy.requests();
    cases.expect(case, requests == expected, &format!("the proxy was asked {requests:?}"));
}

/// HAProxy ends the TLS, on the API server's host and with its certificate.
fn check_tls_to_the_proxy(cases: &Cases, proxy: ProxyServer) {
    let (host, kubeconfig) = (&cases.lab.control, cases.lab_kubeconfig());
    let (address, plain) = (host.at(Family::V4, 3129), proxy.address());
    let file = kubeconfig["clusters"][0]["cluster"]["certificate-authority"].as_str().unwrap();
    let pem = [file, &file.replace(".crt", ".key")].map(|it| fs::read(it).unwrap()).concat();
    let (pem_path, settings) = (cases.path("proxy.pem"), cases.path("haproxy.cfg"));
    fs::write(&pem_path, pem).unwrap();
    let listen = format!("bind {address} ssl crt {}\n server plain {plain}", pem_path.display());
    fs::write(&settings, format!("global\n maxconn 64\nlisten tls\n {listen}\n")).unwrap();
    let mut haproxy = tool("haproxy");
    haproxy.args(["-db", "-f"]).arg(settings);
    let _haproxy = host.spawn(haproxy);
    wait_for("HAProxy", || host.netns().run(|| TcpStream::connect(address)), Result::is_ok)
        .unwrap();

    let url = format!("https://{address}");
    let sluice = cases.sluice(json!({}), cases.user()).env("https_proxy", &url);
    asks(cases, proxy, &url, sluice, &[&format!("CONNECT {}", cases.cluster.address())]);
}

fn check_a_plain_server(cases: &Cases) {
    let stub = StubApi::start(&cases.lab);
    stub.apply(&[cases.lab.nodes[0].object()]);
    let proxy = ProxyServer::start(&cases.lab.client, stub.address());
    let server = format!("http://{}", stub.address());
    let sluice = cases.sluice(json!({"server": server}), cases.user());
    let sluice = sluice.env("HTTP_PROXY", format!("user:password@{}", proxy.address()));
    asks(cases, proxy, "HTTP_PROXY", sluice, &[&format!("GET {server} user:password")]);
}
