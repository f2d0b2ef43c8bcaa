//! The connections that fail through a crash, a rollout and the loss of a node.

use std::thread;

use sluice_lab::{Endpoint, Family::V4, Node, Pod, Probe, Protocol::Tcp, Service, Source, Tally};

use crate::{CLIENT_TIMEOUT, Cluster, SILENCE, Size, wait_until_routed};

#[derive(Clone, Copy)]
enum ProxyKind {
    KubeProxy,
    Sluice,
}

/// One scenario with one proxy. The client is a pod on the proxy's node.
struct Trial<'a> {
    cluster: &'a Cluster,
    size: Size,
    proxy: ProxyKind,
    node: Node,
    service: Service,
}

pub(crate) fn print(cluster: &Cluster, size: Size) {
    println!("| Failed connections | kube-proxy | sluice |\n|---|---|---|");
    let row = |name: &str, scenario: fn(&Trial) -> Tally| {
        let cells = [ProxyKind::KubeProxy, ProxyKind::Sluice].map(|proxy| {
            let (node, service) = (cluster.node(), cluster.service());
            let tally = scenario(&Trial { cluster, size, proxy, node, service });
            format!("{} of {}", tally.failures(), tally.total())
        });
        println!("| {name} | {} |", cells.join(" | "));
    };
    row("One of two pods crashes", crash);
    row("A rollout with no hook, on a node with a 10 s min-sync-period", rollout);
    row("A node with two of three pods goes silent", lost_node);
}

/// The pod is marked unready 1.5 s after its server has died.
fn crash(trial: &Trial) -> Tally {
    let [crashing, other] = ["crashing", "other"].map(|name| trial.node.pod(name));
    trial.run(&[crashing.ready(), other.ready()], &[], 100, || {
        trial.pause(0.25);
        crashing.stop();
        trial.pause(1.5);
        trial.publish(&[crashing.unready(), other.ready()]);
        trial.pause(0.25);
    })
}

/// Two replicas are replaced in turn. Each old pod stops as soon as it is marked terminating.
fn rollout(trial: &Trial) -> Tally {
    let [old, new] = [["old-1", "old-2"], ["new-1", "new-2"]]
        .map(|names| names.map(|name| trial.node.pod(name)));
    trial.run(&old.each_ref().map(Pod::ready), &["--iptables-min-sync-period=10s"], 20, || {
        for (step, leaving) in old.iter().enumerate() {
            let others = || new[..=step].iter().chain(&old[step + 1..]).map(Pod::ready);
            trial.pause(1.0);
            trial.publish(&Vec::from_iter(others().chain([leaving.ready()])));
            trial.pause(1.0);
            trial.publish(&Vec::from_iter(others().chain([leaving.terminating()])));
            leaving.stop();
            trial.pause(1.0);
            trial.publish(&Vec::from_iter(others()));
        }
        trial.pause(9.0);
    })
}

/// The slices do not change, as the control plane takes about 50 s to notice a lost node.
fn lost_node(trial: &Trial) -> Tally {
    let lost = trial.cluster.node();
    for (from, to) in [(&trial.node, &lost), (&lost, &trial.node)] {
        from.route(to.pod_cidrs().net(V4), to.ip(V4));
    }
    let pods = [trial.node.pod("near"), lost.pod("lost-1"), lost.pod("lost-2")];
    trial.run(&pods.each_ref().map(Pod::ready), &[], 100, || {
        trial.pause(0.5);
        lost.nft(SILENCE);
        trial.pause(6.5);
    })
}

impl Trial<'_> {
    /// Starts the proxy, and makes connections for as long as `events` takes.
    fn run(
        &self,
        endpoints: &[Endpoint],
        flags: &[&str],
        per_second: u32,
        events: impl FnOnce(),
    ) -> Tally {
        let control_plane = &self.cluster.control_plane;
        control_plane.apply_service(&self.service, endpoints);
        let command = match self.proxy {
            ProxyKind::KubeProxy => self.node.kube_proxy(control_plane),
            ProxyKind::Sluice => self.node.sluice(control_plane),
        };
        let _proxy = command.args(flags.iter().copied()).start();
        let (client, to) = (self.node.pod("client"), self.service.cluster_ip(V4));
        wait_until_routed(&client, to);
        let load = client.load(Probe::new(Tcp, to).timeout(CLIENT_TIMEOUT), per_second);
        events();
        load.stop().tally()
    }

    fn publish(&self, endpoints: &[Endpoint]) {
        self.cluster.control_plane.set_endpoints(&self.service, endpoints);
    }

    fn pause(&self, seconds: f64) {
        thread::sleep(self.size.seconds(seconds));
    }
}
