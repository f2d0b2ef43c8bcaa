//! The API server answers, but from a state that is older than the node's rules.

use sluice_lab::Family::V4;
use sluice_lab::Protocol::Tcp;
use sluice_lab::{ControlPlane, Lab, Manifests, Node, Service, Signal, Source, wait_for};

use crate::metrics::Scrape;
use crate::support::Tables;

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
