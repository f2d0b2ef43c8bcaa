//! Which other nodes hold a hook, and what asking them costs.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use serde_json::json;
use sluice_lab::Family::V4;
use sluice_lab::addresses::CLIENTS;
use sluice_lab::{DEADLINE, DRAIN_PORT, Endpoint, Host, Probe, Protocol, Signal, Source, wait_for};

use super::rig::{Rig, assert_outcome};
use crate::metrics::wait_for_value;

/// A pod that only the other nodes can hold.
fn replaced_pod<const N: usize>(rig: &Rig<N>) -> Endpoint {
    let old = rig.pod(0, 2);
    rig.apply(&rig.service(0), &[old.terminating(), rig.pod(0, 3)]);
    old
}

#[test]
fn a_peer_that_lags_restarts_or_is_silent_holds_the_hook() {
    let rig = Rig::<2>::new();
    let _own = rig.sluice(0).start();
    let peer = rig.sluice(1).args(["--min-sync-period=1h", "--sync-period=1h"]).start();
    let name = rig.nodes[1].name();
    // The peer has never heard of it, so it does not route to it either.
    let pod = replaced_pod(&rig);
    let hook = rig.hold(&pod, "");
    rig.wait_until_held_by(&pod, &format!("node {name} has not caught up"));
    peer.kill();
    rig.wait_until_held_by(&pod, &format!("node {name} does not answer"));
    assert!(!hook.is_finished());
    let peer = rig.sluice(1).start();
    assert_outcome(hook, "drained");

    peer.signal(Signal::SIGSTOP);
    let hook = rig.hold(&pod, "");
    rig.wait_until_held_by(&pod, &format!("node {name} does not answer"));
    peer.signal(Signal::SIGCONT);
    assert_outcome(hook, "drained");
}

#[test]
fn only_a_node_that_is_deleted_or_not_ready_is_exempt() {
    let rig = Rig::<3>::new();
    let _own = rig.sluice(0).start();
    let (pod, [_, silent, vanished]) = (replaced_pod(&rig), &rig.nodes);
    let set_ready = |status| {
        let conditions = json!({"conditions": [{"type": "Ready", "status": status}]});
        rig.api().api.set_status(&silent.object(), &conditions);
    };
    set_ready("True");
    let hook = rig.hold(&pod, "");
    rig.wait_until_held_by(&pod, &format!("node {} does not answer", vanished.name()));
    rig.list_peers([0, 1]);
    let lost = format!("node {} has lost its sluice pod", vanished.name());
    rig.wait_until_held_by(&pod, &format!("node {} does not answer, {lost}", silent.name()));

    set_ready("Unknown");
    rig.wait_until_held_by(&pod, &format!("[\"{lost}\"]"));
    rig.api().api.delete(&vanished.object());
    assert_outcome(hook, "drained");
}

#[test]
fn a_new_instance_learns_from_its_peers_of_a_pod_that_vanished_before() {
    let rig = Rig::<3>::new();
    let (_witness, [_, witness, vanished]) = (rig.sluice(1).start(), &rig.nodes);
    rig.lab().settle(rig.api(), [witness]);
    rig.list_peers([0, 1]);
    let ask = || rig.node().get(witness.at(V4, DRAIN_PORT), "/peer/v1/drained").unwrap().json();
    wait_for("the witness", ask, |it| it["vanished"] == json!([vanished.name()]));

    let _own = rig.sluice(0).start();
    let pod = replaced_pod(&rig);
    let hook = rig.hold(&pod, "");
    rig.wait_until_held_by(&pod, &format!("node {} has lost its sluice pod", vanished.name()));
    rig.api().api.delete(&vanished.object());
    assert_outcome(hook, "drained");
}

#[test]
fn a_service_without_peers_holds_the_hook() {
    let rig = Rig::<1>::new();
    let _own = rig.sluice(0).arg("--drain-peers=default/misspelt").start();
    rig.wait_until_held_by(&replaced_pod(&rig), "check --drain-peers=default/misspelt");
}

#[test]
fn a_stale_watch_of_the_peers_holds_the_hook() {
    let rig = Rig::<2>::new();
    rig.list_peers([0]);
    let _own = rig.sluice(0).start();
    let pod = replaced_pod(&rig);
    assert_outcome(rig.hook(&pod, ""), "drained");

    rig.cut_off_api();
    // The node cannot hear of this peer, which has not confirmed.
    rig.list_peers([0, 1]);
    let ask = || rig.hook(&pod, "timeout=100ms").join().unwrap();
    wait_for("a hold", ask, |it| it.status == 504 && it.body.contains("is stale"));
    let hook = rig.hold(&pod, "");
    rig.restore_api();
    rig.wait_until_held_by(&pod, &format!("node {} does not answer", rig.nodes[1].name()));
    let _peer = rig.sluice(1).start();
    assert_outcome(hook, "drained");
}

#[test]
fn the_peer_route_is_bounded() {
    let rig = Rig::<1>::new();
    let _own = rig.start();
    let (old, web) = (replaced_pod(&rig).ips[0], rig.service(0));
    let get = |path: &str| rig.lab().client.get(rig.node().at(V4, DRAIN_PORT), path).unwrap();
    let ask = |questions: &[&str]| get(&format!("/peer/v1/drained?{}", questions.join("&")));
    let question = |version, ip| format!("q={version},default/{},{ip}:8080", web.name());
    let (unused, ahead) = (&*question(1, old), &*question(u64::MAX, old));
    let chosen = &*question(1, rig.pod(0, 3).ips[0]);

    let answer = ask(&[chosen, unused, ahead]).json();
    assert_eq!((&answer["node"], &answer["confirmed"]), (&json!(rig.node().name()), &json!([1])));
    assert_eq!(ask(&[chosen, ahead]).json()["confirmed"], json!([]));
    assert_eq!(ask(&[unused; 64]).status, 200);
    assert_eq!(ask(&[unused; 65]).status, 400);
    assert_eq!(ask(&["q=1,web"]).status, 400);
    assert_eq!(get("/peer/v2/drained").status, 404);
}

/// Peers that confirm whatever they are asked.
#[derive(Default)]
struct Crowd {
    requests: AtomicUsize,
    open: AtomicUsize,
    most_open: AtomicUsize,
}

impl Crowd {
    const SIZE: usize = 200;
    const DELAY: Duration = Duration::from_millis(50);
    const MOST_REQUESTS: usize = 5000;

    fn serve(host: &Host) -> Arc<Self> {
        let listener =
            host.netns().run(|| TcpListener::bind((V4.unspecified(), DRAIN_PORT))).unwrap();
        // The default backlog is less than the fan-out.
        socket2::SockRef::from(&listener).listen(1024).unwrap();
        let crowd = Arc::new(Self::default());
        let shared = crowd.clone();
        thread::spawn(move || {
            for stream in listener.incoming().take(Self::MOST_REQUESTS).flatten() {
                let crowd = shared.clone();
                thread::spawn(move || crowd.answer(&stream));
            }
        });
        crowd
    }

    fn answer(&self, mut stream: &TcpStream) {
        self.requests.fetch_add(1, SeqCst);
        self.most_open.fetch_max(self.open.fetch_add(1, SeqCst) + 1, SeqCst);
        let lines = BufReader::new(stream).lines().map_while(Result::ok);
        let head: String = lines.take_while(|line| !line.is_empty()).collect();
        thread::sleep(Self::DELAY);
        let confirmed = Vec::from_iter(0..head.matches("q=").count());
        self.open.fetch_sub(1, SeqCst);
        let body = json!({"node": "simulated", "confirmed": confirmed});
        _ = stream.write_all(format!("HTTP/1.0 200 OK\r\n\r\n{body}").as_bytes());
    }
}

/// Adds 200 peers, whose addresses lead to `host`. Having no names, they may be answered for.
fn list_crowd<const N: usize>(rig: &Rig<N>, host: &Host) {
    rig.node().route(CLIENTS.net(V4), host.ip(V4));
    let peer = |number| Endpoint::new(CLIENTS.pair(number), "").with(json!({"nodeName": null}));
    let peers = Vec::from_iter((1..=Crowd::SIZE as u32).map(peer));
    rig.api().apply(&[rig.peers().slice(&format!("crowd-{}", rig.node().name()), V4, &peers)]);
}

#[test]
fn two_hundred_peers_confirm_by_datagram_and_only_once_they_have_caught_up() {
    let rig = Rig::<2>::new();
    let peer = &rig.nodes[1];
    peer.iproute(&format!("route replace local {} dev lo", CLIENTS.net(V4)));
    list_crowd(&rig, peer);
    let _own = rig.sluice(0).start();
    let _lagging = rig.sluice(1).args(["--min-sync-period=1h", "--sync-period=1h"]).start();
    let pod = replaced_pod(&rig);
    let hook = rig.hold(&pod, "");
    rig.wait_until_held_by(&pod, &format!("node {} has not caught up", CLIENTS.nth(V4, 1)));
    let _successor = rig.sluice(1).start();
    assert_outcome(hook, "drained");

    peer.nft(&format!(
        "table ip closed {{ chain in {{ type filter hook input priority 0; \
         ip daddr {} tcp dport {DRAIN_PORT} reject with tcp reset; }}; }}",
        CLIENTS.net(V4)
    ));
    let ask = || rig.hook(&pod, "timeout=2s").join().unwrap();
    wait_for("the successor to answer datagrams", ask, |it| it.json()["outcome"] == "drained");
}

/// They stand for peers whose UDP port is closed, or whose release has none.
#[test]
fn two_hundred_peers_that_answer_only_http_are_asked_in_batches_while_a_hook_waits() {
    let rig = Rig::<1>::new();
    let crowd = Crowd::serve(&rig.lab().client);
    list_crowd(&rig, &rig.lab().client);
    let _proxy = rig.start();
    let (web, staying) = (rig.service(0).only(V4), rig.pod(0, 100));

    for count in [1, 20] {
        let pods = Vec::from_iter((0..count).map(|number| rig.pod(0, 2 + number)));
        let ending =
            Vec::from_iter(pods.iter().map(Endpoint::terminating).chain([staying.clone()]));
        rig.apply(&web, &ending);
        rig.apply(&web, &pods);
        let hooks = Vec::from_iter(pods.iter().map(|pod| rig.hook(pod, "settle=1m")));
        wait_for_value(rig.node(), "sluice_drain_held", count);
        assert_eq!(crowd.requests.load(SeqCst), 0);

        rig.api().set_endpoints(&web, &ending);
        hooks.into_iter().for_each(|hook| _ = assert_outcome(hook, "drained"));
        let [requests, most] = [&crowd.requests, &crowd.most_open].map(|it| it.swap(0, SeqCst));
        let batches = (count as usize).div_ceil(2);
        assert!((Crowd::SIZE..=Crowd::SIZE * batches).contains(&requests), "{requests}");
        assert!(most <= 128, "{most} requests at once");
    }
}

#[test]
fn doctor_names_the_peer_that_does_not_answer() {
    let rig = Rig::<3>::new();
    let _answering = rig.sluice(1).start();
    let flag = format!("--drain-peers=default/{}", rig.peers().name());
    let text = crate::doctor::doctor(rig.node(), rig.api(), &[&flag]).stdout;
    let silent = format!("1 of 2 other nodes do not answer: {} (", rig.nodes[2].name());
    assert!(text.contains(&silent) && text.contains("read from the API server"), "{text}");
}

#[test]
fn a_peer_that_has_only_ejected_the_pod_still_holds_the_hook() {
    let rig = Rig::<2>::new();
    let (_own, peer, web) = (rig.sluice(0).start(), &rig.nodes[1], rig.service(0));
    // The peer has no route to the old pod.
    let (old, new) = (rig.pod(0, 2), peer.pod("new"));
    rig.apply(&web, &[old.clone(), new.ready()]);
    let _peer = rig.sluice(1).args(["--min-sync-period=1h", "--sync-period=1h"]).start();
    let _load = peer.load(Probe::new(Protocol::Tcp, web.cluster_ip(V4)).timeout(DEADLINE), 10);
    wait_for_value(peer, r#"sluice_failover_ejected_endpoints{cause="unanswered"}"#, 1);

    rig.apply(&web, &[old.terminating(), new.ready()]);
    rig.wait_until_held_by(&old, &format!("node {} has not caught up", peer.name()));
}
