//! A node's last endpoint under a Local policy.

use sluice_model::{CloudProvider, Policy};

use super::*;
use crate::FallbackDelay::*;
use crate::Outcome::{Drained, Unconfirmed};

const BALANCER: u8 = 200;

fn held(delay: FallbackDelay) -> [Blocker; 1] {
    [Blocker::LocalFallback(web(), delay)]
}

impl Rig {
    /// The next commit makes a Service with a health port.
    fn external_local() -> Self {
        let mut rig = Self::new();
        (rig.service.external_policy, rig.service.health_check_port) = (Policy::Local, Some(PORT));
        rig.service.load_balancer_ips = [ip(100)].into();
        rig
    }

    /// Probes now, and then lets a second pass.
    fn probe(&mut self, times: usize, passed: bool) {
        for _ in 0..times {
            let probe = Probe { service: web(), source: ip(BALANCER), passed };
            self.input(|gate, now| gate.handle_probe(probe, now));
            self.wait(1000);
        }
    }
}

#[test]
fn a_prober_must_see_four_intervals_of_failure_and_connections_must_stop() {
    let mut rig = Rig::external_local();
    rig.commit_all(Vec::new());
    rig.commit(BOTH_READY);
    rig.probe(2, true);
    rig.commit(REPLACED);
    rig.hook("");
    rig.probe(3, false);
    rig.assert_held(&held(Prober(ip(BALANCER))));
    rig.last_arrival = Ok(Some(rig.now + Duration::from_millis(700)));
    rig.probe(1, false);
    rig.assert_held(&held(Arriving));
    rig.wait(700);
    rig.assert_released(Drained, 4700);
}

#[test]
fn probes_that_were_missed_may_have_passed() {
    let mut rig = Rig::external_local();
    rig.commit_all(Vec::new());
    rig.commit(REPLACED);
    rig.hook("");
    rig.input(|gate, now| gate.handle_missed_probes(web(), now));
    rig.probe(14, false);
    rig.assert_held(&held(Unprobed));
    rig.probe(1, false);
    rig.assert_released(Unconfirmed, 15_000);
}

#[test]
fn a_pod_that_polls_the_health_port_is_no_load_balancer() {
    let mut rig = Rig::external_local();
    rig.node.pod_cidrs = ["10.0.0.0/24".parse().unwrap()].into();
    rig.commit_all(Vec::new());
    rig.commit(REPLACED);
    rig.hook("");
    rig.probe(15, false);
    rig.assert_released(Unconfirmed, 15_000);
    let reason = rig.releases[&HOOK].reason.as_ref().unwrap();
    assert!(reason.contains("default/web") && reason.contains("sluice/local-overflow"), "{reason}");
}

#[test]
fn an_instance_younger_than_the_service_waits_for_slow_probers() {
    let mut rig = Rig::external_local();
    rig.commit(REPLACED);
    rig.hook("");
    rig.probe(14, false);
    rig.assert_held(&held(ShortHistory));
    rig.wait(1000);
    rig.assert_released(Drained, 15_000);
}

#[test]
fn without_probes_from_outside_the_unprobed_wait_applies() {
    let mut internal = Rig::new();
    internal.service.internal_policy = Policy::Local;
    let mut own_probes = Rig::external_local();
    own_probes.input(|gate, now| gate.handle_node_addresses([ip(BALANCER)].into(), now));
    for mut rig in [internal, own_probes] {
        rig.commit(REPLACED);
        rig.hook("");
        rig.probe(14, false);
        // Another change to the Service does not start the wait again.
        rig.commit(&[(1, ENDING), (3, READY)]);
        rig.assert_held(&held(Unprobed));
        rig.wait(1000);
        rig.assert_released(Unconfirmed, 15_000);
    }
}

#[test]
fn a_health_port_that_passes_for_another_port_holds_the_pod_and_the_clouds_time() {
    let mut rig = Rig::external_local();
    rig.node.provider = Some(CloudProvider::Azure);
    let main = rig.service.ports[0].clone();
    let admin = ServicePort { name: "admin".into(), port: NonZeroU16::MAX, ..main.clone() };
    let commit = |rig: &mut Rig, conditions| {
        let mut here = slice(&web(), &admin, &[(3, conditions)]);
        here.endpoints[0].node = Place::Here;
        let slices = [slice(&web(), &main, REPLACED).into(), here.into()].into();
        let ports = [main.clone(), admin.clone()].into();
        let service = Some(Service { ports, ..rig.service.clone() }.into());
        rig.commit_all(vec![(web(), Snapshot { service, slices })]);
    };
    commit(&mut rig, READY);
    rig.hook("");
    rig.probe(20, true);
    rig.assert_held(&held(HealthPasses));
    commit(&mut rig, ENDING);
    rig.probe(15, false);
    rig.assert_released(Drained, 35_000);
}

#[test]
fn arrivals_are_read_at_the_moment_of_release_and_must_be_readable() {
    let mut rig = Rig::external_local();
    rig.commit(REPLACED);
    rig.hook("min=20s");
    rig.wait(19_000);
    rig.assert_held(&[Blocker::Minimum]);
    rig.last_arrival = Err(());
    rig.wait(1000);
    rig.assert_held(&held(ArrivalsUnknown));
    rig.last_arrival = Ok(None);
    rig.wait(100);
    rig.assert_released(Unconfirmed, 20_100);
}

#[test]
fn a_cloud_is_given_its_time_however_quick_its_checkers_look_together() {
    for (provider, seconds) in
        [(CloudProvider::Aws, 65), (CloudProvider::Gce, 25), (CloudProvider::Azure, 15)]
    {
        let mut rig = Rig::external_local();
        rig.node.provider = Some(provider);
        rig.commit_all(Vec::new());
        rig.commit(BOTH_READY);
        rig.probe(8, true);
        rig.commit(REPLACED);
        rig.hook("");
        rig.probe(seconds - 1, false);
        rig.assert_held(&held(Cloud(Duration::from_secs(seconds as u64))));
        rig.probe(1, false);
        rig.assert_released(Drained, seconds as u64 * 1000);
    }
}

#[test]
fn probes_lengthen_the_wait_for_a_cloud_and_a_given_timeout_ends_it() {
    let mut rig = Rig::external_local();
    rig.node.provider = Some(CloudProvider::Azure);
    rig.commit(REPLACED);
    rig.hook("timeout=3s");
    rig.wait(3000);
    rig.assert_released(Outcome::Timeout, 3000);
    rig.hook("");
    rig.probe(14, true);
    rig.probe(4, false);
    rig.assert_released(Drained, 18_000);
}

#[test]
fn on_a_cloud_the_default_timeout_leaves_room_for_a_checker_with_its_own_address() {
    let mut rig = Rig::external_local();
    rig.node.provider = Some(CloudProvider::Gce);
    let probe_every_8_s = |rig: &mut Rig, times, passed| {
        for _ in 0..times {
            rig.probe(1, passed);
            rig.wait(7000);
        }
    };
    rig.commit(BOTH_READY);
    probe_every_8_s(&mut rig, 4, true);
    rig.commit(REPLACED);
    rig.hook("");
    probe_every_8_s(&mut rig, 4, false);
    rig.assert_released(Drained, 32_000);
}

#[test]
fn a_successor_gets_the_time_to_wait_for_the_cloud_again() {
    for (pods, query, seconds) in
        [(REPLACED, "", 71), (BOTH_READY, "", 71), (REPLACED, "timeout=20s", 11)]
    {
        let mut rig = Rig::external_local();
        rig.node.provider = Some(CloudProvider::Aws);
        rig.commit(pods);
        rig.hook(query);
        rig.wait(9000);
        rig.input(|gate, now| gate.handle_successor(true, now));
        let [Action::Forward(_, remainder)] = &rig.actions[..] else { panic!("{:?}", rig.actions) };
        assert_eq!(remainder.timeout(Duration::ZERO).as_secs(), seconds);
    }
}

#[test]
fn with_local_overflow_no_load_balancer_is_waited_for() {
    let mut rig = Rig::external_local();
    (rig.node.provider, rig.service.local_overflow) = (Some(CloudProvider::Aws), true);
    rig.last_arrival = Ok(Some(rig.now));
    rig.commit(REPLACED);
    rig.hook("");
    rig.assert_released(Drained, 0);
}
