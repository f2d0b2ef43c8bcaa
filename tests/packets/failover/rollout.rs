//! A rollout with no hook fails no connection, although the node syncs only every 10 s.

use std::thread;

use serde_json::json;
use sluice_lab::Family::V4;
use sluice_lab::{ControlPlane, Endpoint, Lab, Pod, Protocol, Samples, Service, Source};

use super::{assert_none_failed, tcp, use_exponential_syn_timers};

#[test]
fn a_rollout_with_no_hook_fails_no_connection_on_a_slow_node() {
    let lab = Lab::new();
    let control_plane = ControlPlane::start(&lab);
    let opted_out = json!({"metadata": {"annotations": {"sluice/failover": "false"}}});
    let deployments = [(1, 1), (2, 2), (3, 3), (4, 2), (5, 3)].map(|(number, replicas)| {
        let service = Service::new(&format!("web-{number}"), number).protocols(&[Protocol::Tcp]);
        let service = match number {
            // As in a DaemonSet, the client's node has one of the pods.
            4 => service.internal_local(),
            5 => service.with(opted_out.clone()),
            _ => service,
        };
        let pods = |age| {
            Vec::from_iter((0..replicas).map(|it| lab.nodes[it % 2].pod(&format!("{age}-{it}"))))
        };
        Deployment { service: service.only(V4), old: pods("old"), new: pods("new") }
    });
    for Deployment { service, old, .. } in &deployments {
        control_plane.apply_service(service, &Vec::from_iter(old.iter().map(Pod::ready)));
    }
    let client = lab.nodes[0].pod("client");
    use_exponential_syn_timers(&client);
    let _proxy = lab.nodes[0].sluice(&control_plane).arg("--min-sync-period=10s").start();

    let [with_failover @ .., without] = thread::scope(|scope| {
        let running =
            deployments.each_ref().map(|it| scope.spawn(|| it.roll_out(&control_plane, &client)));
        running.map(|it| it.join().unwrap())
    });
    with_failover.iter().for_each(assert_none_failed);
    assert_ne!(without.tally().failures(), 0, "the scenario cannot see a loss");
}

struct Deployment {
    service: Service,
    old: Vec<Pod>,
    new: Vec<Pod>,
}

impl Deployment {
    /// Each old pod closes its listener as soon as its successor is ready.
    fn roll_out(&self, control_plane: &ControlPlane, client: &Pod) -> Samples {
        let load = client.load(tcp(self.service.cluster_ip(V4)), 50);
        load.wait_for_more(20);
        for (step, old) in self.old.iter().enumerate() {
            let publish = |leaving: Option<Endpoint>| {
                let others = self.new[..=step].iter().chain(&self.old[step + 1..]);
                let endpoints = Vec::from_iter(others.map(Pod::ready).chain(leaving));
                control_plane.set_endpoints(&self.service, &endpoints);
            };
            publish(Some(old.ready()));
            // The controller needs a moment to notice the new pod and to delete the old one.
            load.wait_for_more(10);
            old.stop();
            publish(Some(old.terminating()));
            load.wait_for_more(10);
            publish(None);
        }
        load.wait_for_more(50);
        load.stop()
    }
}
