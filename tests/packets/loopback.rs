//! NodePorts on loopback, which a relay serves.

use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use sluice_lab::{
    DEADLINE, Family, Lab, Manifests, Node, Outcome, Protocol, Proxy, Service, Source, wait_for_eq,
};
use socket2::SockRef;

use crate::support::patient;

fn at(family: Family, service: &Service) -> SocketAddr {
    (family.loopback(), service.node_port()).into()
}

fn start(node: &Node, manifests: &Manifests, addresses: &str) -> Proxy {
    node.sluice(manifests)
        .args([format!("--nodeport-addresses={addresses}"), "--v=3".into()])
        .start()
}

#[track_caller]
fn wait_for_pods(node: &Node, to: SocketAddr, pods: &[&str]) {
    let seen = || {
        let tally = node.tally(patient(Protocol::Tcp, to), 40);
        (tally.failures(), tally.pods().join(" "))
    };
    wait_for_eq(&format!("the pods behind {to}"), seen, (0, pods.join(" ")));
}

#[test]
fn they_follow_the_endpoints_without_route_localnet() {
    let (lab, manifests) = (Lab::new(), Manifests::new());
    let node = &lab.nodes[0];
    let (near, far) = (node.pod("near"), lab.nodes[1].pod("far"));
    let (web, sticky) = (Service::new("web", 1).external_local(), Service::new("sticky", 2));
    let sticky = sticky.exposed().affinity(600);
    manifests.apply(&[node.object()]);
    for service in [&web, &sticky] {
        manifests.apply_service(service, &[near.ready(), far.ready()]);
    }
    let squatter = node.netns().run(|| TcpListener::bind(at(Family::V4, &web))).unwrap();
    let proxy = start(node, &manifests, "localhost,primary");
    proxy.wait_for_log("default/web: spec.ports[].nodePort: cannot listen");
    drop(squatter);

    for family in Family::ALL {
        wait_for_pods(node, at(family, &web), &["far", "near"]);
        wait_for_pods(node, node.at(family, web.node_port()), &["far", "near"]);
        assert_eq!(node.probe(Protocol::Udp, at(family, &web)), Outcome::Refused);
        let tally = node.tally(patient(Protocol::Tcp, at(family, &sticky)), 40);
        assert_eq!((tally.failures(), tally.pods().len()), (0, 1), "{tally:?}");
    }
    let setting =
        node.netns().run(|| fs::read_to_string("/proc/sys/net/ipv4/conf/all/route_localnet"));
    assert_eq!(setting.unwrap(), "0\n");

    let to = at(Family::V4, &web);
    manifests.set_endpoints(&web, &[near.terminating()]);
    wait_for_pods(node, to, &["near"]);
    let mut open = node.connect(Protocol::Tcp, to).unwrap();
    assert_eq!(open.exchange().pod(), Some("near"));
    for pod in [&near, &far] {
        manifests.set_endpoints(&sticky, &[pod.ready()]);
        wait_for_pods(node, at(Family::V4, &sticky), &[pod.name()]);
    }
    manifests.set_endpoints(&web, &[]);
    wait_for_eq("a port without endpoints", || node.probe(Protocol::Tcp, to), Outcome::Refused);
    assert_eq!(open.exchange().pod(), Some("near"));
}

#[test]
fn closes_resets_and_half_closes_are_passed_on_and_nothing_leaks() {
    let (lab, manifests) = (Lab::new(), Manifests::new());
    let node = &lab.nodes[0];
    let pod = node.pod("web");
    let web = Service::new("web", 1).exposed().protocols(&[]).port("tcp", Protocol::Tcp, 80, 9000);
    manifests.apply_service(&web, &[pod.ready()]);
    let listener = pod.netns().run(|| TcpListener::bind(pod.at(Family::V4, 9000))).unwrap();
    SockRef::from(&listener).set_read_timeout(Some(DEADLINE)).unwrap();
    let proxy = start(node, &manifests, "127.0.0.0/8");
    proxy.wait_for_log(&format!("listening address={}", at(Family::V4, &web)));

    let connect = || node.netns().run(|| TcpStream::connect(at(Family::V4, &web))).unwrap();
    let pair = || {
        let pair = [connect(), listener.accept().unwrap().0];
        pair.iter().for_each(|end| end.set_read_timeout(Some(DEADLINE)).unwrap());
        pair
    };
    let read_all = |mut end: &TcpStream| {
        let mut bytes = Vec::new();
        end.read_to_end(&mut bytes).map(|_| bytes).map_err(|error| error.kind())
    };
    let reset = |end: TcpStream| SockRef::from(&end).set_linger(Some(Duration::ZERO)).unwrap();
    let sockets = || {
        let open = fs::read_dir(format!("/proc/{}/fd", proxy.id())).unwrap().flatten();
        open.filter(|it| {
            fs::read_link(it.path()).is_ok_and(|to| to.to_string_lossy().starts_with("socket:"))
        })
        .count()
    };
    let idle = sockets();
    let mut closed = 0;
    let mut wait_for_close = || {
        closed += 1;
        wait_for_eq("closes in the log", || proxy.log().matches("relay closed").count(), closed);
        wait_for_eq("leaked sockets", || sockets().saturating_sub(idle), 0);
    };

    for from_server in [false, true] {
        let pair = || {
            let [client, server] = pair();
            if from_server { (server, client) } else { (client, server) }
        };
        // The reply begins only once the half-close has arrived, and is larger than any buffer.
        let (mut one, mut other) = pair();
        one.write_all(b"question").unwrap();
        one.shutdown(Shutdown::Write).unwrap();
        assert_eq!(read_all(&other), Ok(b"question".to_vec()));
        let reply = Vec::from_iter((0..8 << 20).map(|n: u32| (n % 251) as u8));
        std::thread::scope(|scope| {
            scope.spawn(|| other.write_all(&reply).and_then(|()| other.shutdown(Shutdown::Write)));
            assert!(read_all(&one).unwrap() == reply);
        });
        wait_for_close();

        let (mut one, mut other) = pair();
        one.write_all(b"!").and_then(|()| other.read_exact(&mut [0])).unwrap();
        reset(one);
        assert_eq!(read_all(&other), Err(ErrorKind::ConnectionReset));
        wait_for_close();

        // The other end never speaks or closes, and the relay has stopped reading from this one.
        let (one, other) = pair();
        one.shutdown(Shutdown::Write).unwrap();
        assert_eq!(read_all(&other), Ok(Vec::new()));
        reset(one);
        wait_for_close();
    }

    drop(listener);
    let client = node.netns().run(|| TcpStream::connect(at(Family::V4, &web)));
    assert_eq!(
        client.map_err(|it| it.kind()).and_then(|it| read_all(&it)),
        Err(ErrorKind::ConnectionReset)
    );
    wait_for_close();
    assert_eq!(proxy.log().matches("relay opened").count(), closed);
}
