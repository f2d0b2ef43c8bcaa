//! The API server answers, but from a state that is older than the node's rules.

use std::time::Duration;

use serde_json::json;
use sluice_lab::Family::V4;
use sluice_lab::Protocol::Tcp;
use sluice_lab::{
    ControlPlane, DRAIN_PORT, Lab, Manifests, Node, POD_PORT, Probe, Service, Signal, Source,
    wait_for, wait_for_eq, wait_within,
};

use crate::metrics::{Scrape, wait_for_value};
use crate::support::Tables;

/// Enough for the longest pause between two requests to a server that has been down.
const LONG_WAIT: Duration = Duration::from_secs(60);

fn staleness(node: &Node) -> f64 {
    Scrape::of(node).value("sluice_watch_stale_seconds").expect("the metric")
}

#[test]
fn a_restart_keeps_the_rules_while_the_servers_cache_is_cut_off_from_etcd() {
    let lab = Lab::new();
    let (cluster, [node, empty]) = (ControlPlane::start(&lab), &lab.nodes);
    let [cached, current] = ["cached", "current"].map(|name| node.pod(name));
    let web = Service::new("web", 1);
    cluster.apply_service(&web, &[cached.ready()]);
    // These stand for a second API server, from which the earlier process had a later state.
    let manifests = Manifests::new();
    manifests.apply(&[node.object()]);
    manifests.apply_service(&web, &[current.ready()]);
    drop(node.sluice(&manifests).start());
    let rules = Tables::without_history(node);

    cluster.with_etcd(|etcd| etcd.signal(Signal::SIGSTOP));
    let proxy = node.sluice(&cluster).spawn();
    // A node without rules has nothing to lose, and shows that the cache answers.
    let _other = empty.sluice(&cluster).start();
    proxy.wait_for_status("/livez", 200);
    let has_synced = || proxy.get("/readyz").unwrap().status == 200;
    wait_for("a sync, or staleness", || has_synced() || staleness(node) > 2.0, |&it| it);
    assert_eq!(node.probe(Tcp, web.cluster_ip(V4)).pod(), Some("current"));
    Tables::without_history(node).assert_same(&rules);

    cluster.with_etcd(|etcd| etcd.signal(Signal::SIGCONT));
    proxy.wait_for_status("/readyz", 200);
    assert_eq!(node.probe(Tcp, web.cluster_ip(V4)).pod(), Some("cached"));
}

/// The first node holds a hook throughout. Its peer learns of the restore only later.
#[test]
fn the_rules_and_the_drain_gate_follow_a_restore_from_a_snapshot() {
    let lab = Lab::new();
    let (cluster, [node, peer]) = (ControlPlane::start(&lab), &lab.nodes);
    let [ending, saved, lost, new] = ["ending", "saved", "lost", "new"].map(|it| node.pod(it));
    let (web, drained) = (Service::new("web", 1), Service::new("drained", 2));
    cluster.apply(&Service::new("sluice", 0).peer_slices([node, peer]));
    cluster.apply_service(&web, &[saved.ready()]);
    cluster.apply_service(&drained, &[ending.terminating(), saved.ready()]);
    cluster.save_snapshot();

    for write in 0..200 {
        let patch = json!({"metadata": {"annotations": {"write": write.to_string()}}});
        cluster.api.patch(&node.object(), &patch);
    }
    cluster.set_endpoints(&web, &[lost.ready()]);
    let start = |node: &Node| node.sluice(&cluster).arg("--drain-peers=default/sluice").start();
    let (proxy, peer_proxy) = (start(node), start(peer));
    let wait_for_pod = |node: &Node, name| {
        let probe = Probe::new(Tcp, web.cluster_ip(V4)).timeout(Duration::from_millis(200));
        wait_within(LONG_WAIT, name, || node.send(probe), |it| it.pod() == Some(name));
    };
    wait_for_pod(peer, "lost");

    peer.nft(&format!(
        "table inet cut {{ chain out {{ type filter hook output priority 0; \
         tcp dport {} reject with tcp reset; }}; }}",
        cluster.address().port()
    ));
    peer_proxy.wait_for_log("cannot watch endpointslices");
    // The lab's client gives a request up sooner than a busy machine restarts an API server.
    let mut curl = sluice_lab::tool("curl");
    curl.args(["--silent", "--noproxy", "*", "--write-out", "\n"]);
    curl.arg(format!("http://{}:{DRAIN_PORT}/drain?timeout=5m", ending.ip(V4)));
    let hook = node.spawn(curl);
    wait_for_value(node, "sluice_drain_held", 1);

    cluster.restore_snapshot();
    wait_for_pod(node, "saved");
    proxy.wait_for_log("resourceVersion has gone back");
    let question = format!("/peer/v1/drained?q=1,default/drained,{}:{POD_PORT}", ending.ip(V4));
    let confirmed =
        || node.get(peer.at(V4, DRAIN_PORT), &question).unwrap().json()["confirmed"].take();
    assert_eq!(confirmed(), json!([]));
    hook.assert_running();

    peer.nft("delete table inet cut");
    wait_for_pod(peer, "saved");
    hook.wait_for_log(r#""outcome":"drained""#);
    assert_eq!(confirmed(), json!([0]));

    cluster.set_endpoints(&web, &[new.ready()]);
    for node in [node, peer] {
        wait_for_pod(node, "new");
        wait_for_eq("the staleness", || staleness(node), 0.0);
    }
}
