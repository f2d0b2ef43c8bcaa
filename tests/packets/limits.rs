//! The limits on manifests, HTTP clients and open files.

use std::{
    fs::{self, File},
    io::{ErrorKind, Read, Write},
    net::TcpStream,
};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use sluice_lab::{
    DEADLINE, Family::V4, HEALTHZ_PORT, Lab, Protocol::Tcp, Service, Source, StubApi, scratch_dir,
    tool, wait_for,
};

use crate::support::{Site, patient};

/// Opens connections from the client to the first node, and sends `text` on each.
fn stall(lab: &Lab, port: u16, text: &str, count: usize) -> Vec<TcpStream> {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard).unwrap();
    let address = lab.nodes[0].at(V4, port);
    let connect = |_| {
        let mut stream = TcpStream::connect_timeout(&address, DEADLINE).unwrap();
        stream.set_read_timeout(Some(DEADLINE)).unwrap();
        stream.write_all(text.as_bytes()).unwrap();
        stream
    };
    lab.client.netns().run(|| (0..count).map(connect).collect())
}

#[test]
fn a_manifest_beyond_a_limit_is_refused_with_that_limit() {
    let (lab, folder) = (Lab::new(), scratch_dir());
    let dry_run = |path: &str| lab.nodes[0].sluice_without_source().args(["--dry-run", "-f", path]);
    let huge = folder.path().join("huge.yaml");
    File::create(&huge).unwrap().set_len((1 << 30) + 1).unwrap();
    let deep = |open: &str, close: &str| open.repeat(100_000) + &close.repeat(100_000);
    let aliases = (1..40).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1));
    let slice = "apiVersion: discovery.k8s.io/v1\nkind: EndpointSlice\naddressType: IPv4\n\
                 metadata: {name: a, labels: {kubernetes.io/service-name: a}}\nendpoints:\n";
    for (path, input, limit) in [
        (huge.to_str().unwrap(), String::new(), "limit of 1 GiB"),
        ("-", deep("[", "]"), "nested over 8 deep"),
        ("-", deep("- ", ""), "nested over 100 deep"),
        ("-", format!("a0: &a0 x\n{}", aliases.collect::<String>()), "aliases expand"),
        ("-", format!("{slice}{}", "- {}\n".repeat(50_001)), "the limit is 50000"),
    ] {
        let finished = dry_run(path).run(&input);
        assert_eq!(finished.status.code(), Some(1), "{limit}: {}", finished.stderr);
        assert!(finished.stderr.contains(limit), "{limit}: {}", finished.stderr);
    }
}

#[test]
fn idle_and_slow_clients_starve_no_probe() {
    let site = Site::new();
    let (lab, web) = (&site.lab, Service::new("web", 1).external_local());
    site.manifests.apply_service(&web, &[site.pods[0].ready()]);
    let proxy = site.sluice().start();
    let ports = [HEALTHZ_PORT, web.health_port()];
    let status = |port| lab.client.get(site.node().at(V4, port), "/healthz").map(|it| it.status);
    wait_for("the health port", || status(ports[1]).ok(), |status| *status == Some(200));

    let mut stalled = Vec::new();
    for text in ["", "GET /healthz HTTP/1.1\r\nHo", "GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n"] {
        for port in ports {
            stalled.extend(stall(lab, port, text, 400));
            assert_eq!(ports.map(|port| status(port).unwrap()), [200; 2]);
        }
    }
    let open = fs::read_dir(format!("/proc/{}/fd", proxy.id())).unwrap().count();
    assert!(open < 1024 + 100, "{open} descriptors for {} clients", stalled.len());

    let head = format!("GET /healthz HTTP/1.1\r\nCookie: {}\r\n\r\n", "x".repeat(16 << 10));
    let mut answer = [0; 12];
    stall(lab, HEALTHZ_PORT, &head, 1)[0].read_exact(&mut answer).unwrap();
    assert_eq!(&answer, b"HTTP/1.1 431");

    let end = stall(lab, HEALTHZ_PORT, "GET /", 1)[0].read(&mut answer).map_err(|it| it.kind());
    assert!(matches!(end, Ok(0) | Err(ErrorKind::ConnectionReset)), "never closed: {end:?}");
}

#[test]
fn running_out_of_descriptors_does_not_end_the_daemon() {
    let lab = Lab::new();
    let (node, api) = (&lab.nodes[0], StubApi::start(&lab));
    let [old, new] = ["old", "new"].map(|name| node.pod(name));
    let [web, added] = [("web", 1), ("added", 2)].map(|(name, n)| Service::new(name, n));
    let added = added.external_local();
    api.apply(&[node.object()]);
    api.apply_service(&web, &[old.ready()]);
    let proxy = node.sluice(&api).start();
    wait_for("the watches", || api.open_watches(), |&open| open == 4);
    let traffic = node.traffic(patient(Tcp, web.cluster_ip(V4)));
    let limit_files = |files: usize| {
        let mut prlimit = tool("prlimit");
        prlimit.args([format!("--pid={}", proxy.id()), format!("--nofile={files}:")]);
        node.run(prlimit, "").success();
    };
    let open = fs::read_dir(format!("/proc/{}/fd", proxy.id())).unwrap().count();

    // With none to spare, changes still reach the kernel. A new port and a new list have to wait.
    limit_files(3);
    api.set_endpoints(&web, &[new.ready()]);
    api.apply_service(&added, &[new.ready()]);
    lab.settle(&api, [node]);
    proxy.wait_for_log("raise the limit on open files");
    api.expire_watches();
    proxy.wait_for_log("cannot list services");

    limit_files(open + 32);
    lab.settle(&api, [node]);
    let status = |port| lab.client.get(node.at(V4, port), "/healthz").ok().map(|it| it.status);
    wait_for("the health port", || status(added.health_port()), |status| *status == Some(200));

    let _stalled = stall(&lab, HEALTHZ_PORT, "", 200);
    assert_eq!(status(HEALTHZ_PORT), Some(200));
    proxy.wait_for_log("cannot accept a connection");
    let tally = traffic.stop();
    assert_eq!((tally.failures(), tally.pods()), (0, vec!["new", "old"]));
}
