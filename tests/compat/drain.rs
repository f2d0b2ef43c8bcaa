//! Drains in a cluster that is half upgraded.

use sluice_lab::{Service, Source};

use crate::{
    cluster::{Cluster, HeldHook, endpoint},
    release::Release::{self, New, Old},
};

#[test]
#[ignore = "run by tests/compat/run"]
fn an_old_node_confirms_the_drain_of_a_new_one() {
    assert_peer_confirms(New, Old);
}

#[test]
#[ignore = "run by tests/compat/run"]
fn a_new_node_confirms_the_drain_of_an_old_one() {
    assert_peer_confirms(Old, New);
}

/// The peer must hold the hook while it still routes to the pod, and release it afterwards.
fn assert_peer_confirms(asker: Release, peer: Release) {
    let cluster = Cluster::start();
    let [own_node, peer_node] = &cluster.lab.nodes;
    let [leaving, staying] = ["leaving", "staying"].map(|name| own_node.pod(name));
    let web = Service::new("web", 1);
    cluster.api.apply_service(&web, &[endpoint(&leaving), endpoint(&staying)]);
    let asker = cluster.start_daemon(asker, own_node, &[]);
    let lagging =
        cluster.start_daemon(peer, peer_node, &["--min-sync-period=1h", "--sync-period=1h"]);

    let hook = HeldHook::send(&leaving, &asker);
    cluster.api.set_endpoints(&web, &[endpoint(&leaving).terminating(), endpoint(&staying)]);
    cluster.lab.settle(&cluster.api, [own_node]);
    // A peer that cannot confirm answers after 2 s, so this second hook outlasts one such answer.
    let reply = leaving.pre_stop("/drain?timeout=3s").expect("a reply to the hook");
    assert_eq!(reply.status, 504, "a peer that lags must hold the hook: {reply:?}");
    assert!(reply.json()["heldBy"].to_string().contains(peer_node.name()), "{reply:?}");

    drop(lagging);
    let _peer = cluster.start_daemon(peer, peer_node, &[]);
    hook.assert_drained();
}
