//! Two nodes and a real API server, with the drain gate turned on.

use std::{
    io,
    thread::{self, JoinHandle},
};

use serde_json::json;
use sluice_lab::{
    ControlPlane, DRAIN_PORT, Endpoint, Family::V4, Lab, Node, Pod, ProxyCommand, Response,
    Service, Source, wait_for, wait_for_eq,
};

use crate::release::{Daemon, Release};

pub(crate) struct Cluster {
    pub(crate) lab: Lab,
    pub(crate) api: ControlPlane,
}

impl Cluster {
    pub(crate) fn start() -> Self {
        let lab = Lab::new();
        let cluster = Self { api: ControlPlane::start(&lab), lab };
        cluster.set_peers(&cluster.lab.nodes);
        cluster
    }

    /// Lists `nodes` as the endpoints of the `--drain-peers` Service.
    pub(crate) fn set_peers<'a>(&self, nodes: impl IntoIterator<Item = &'a Node>) {
        self.api.apply(&Service::new("sluice", 0).peer_slices(nodes));
    }

    pub(crate) fn command(&self, release: Release, node: &Node) -> ProxyCommand {
        let flags = ["--drain-peers=default/sluice", "--nodeport-addresses=primary,localhost"];
        node.sluice(&self.api).program(release.binary()).args(flags)
    }

    /// Starts a daemon and waits for its readiness probe. `/healthz` would not do, because during a
    /// hand-over the previous instance answers it.
    #[track_caller]
    pub(crate) fn start_daemon(&self, release: Release, node: &Node, flags: &[&str]) -> Daemon {
        let process = self.command(release, node).args(flags.iter().copied()).spawn();
        let daemon = Daemon { release, node: (**node).clone(), process };
        let what = format!("the {release:?} daemon on {} to be ready", node.name());
        wait_for(&what, || daemon.exec(&["probe", "ready"]), |probe| probe.status.success());
        daemon
    }

    /// Waits until both nodes have committed all that has been written so far.
    #[track_caller]
    pub(crate) fn settle(&self) {
        self.lab.settle(&self.api, &self.lab.nodes);
    }
}

/// The pod as a ready endpoint with a `targetRef`, as the EndpointSlice controller writes it.
pub(crate) fn endpoint(pod: &Pod) -> Endpoint {
    let name = pod.name();
    let target = json!({"kind": "Pod", "namespace": "default", "name": name, "uid": name});
    pod.ready().with(json!({"targetRef": target}))
}

/// A preStop hook that the drain gate holds.
pub(crate) struct HeldHook(JoinHandle<io::Result<Response>>);

impl HeldHook {
    /// Sends the pod's hook, and waits until `daemon` holds it.
    #[track_caller]
    pub(crate) fn send(pod: &Pod, daemon: &Daemon) -> Self {
        let (node, address) = (pod.node().clone(), pod.at(V4, DRAIN_PORT));
        let call = move || node.get(address, "/drain?settle=1m&timeout=1m");
        let hook = Self(thread::spawn(call));
        hook.wait_until_held_by(daemon);
        hook
    }

    #[track_caller]
    pub(crate) fn wait_until_held_by(&self, daemon: &Daemon) {
        let held = || {
            assert!(!self.0.is_finished(), "the hook was released too early");
            daemon.status()["heldGates"].take()
        };
        wait_for_eq(&format!("the hooks held by the {:?} daemon", daemon.release), held, 1);
    }

    #[track_caller]
    pub(crate) fn assert_drained(self) -> Response {
        let reply = self.0.join().expect("the hook's thread");
        let reply =
            reply.unwrap_or_else(|error| panic!("the gate did not release the hook: {error}"));
        assert!(reply.status == 200 && reply.json()["outcome"] == "drained", "{reply:?}");
        reply
    }
}
