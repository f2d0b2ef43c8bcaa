use std::num::NonZeroU16;

use super::*;
use crate::{
    Balancing, Conditions, Endpoint, Family, PerFamily, Place, Protocol, Routing, ServicePort,
    SlicePort, Snapshot,
};

const SECOND: Duration = Duration::from_secs(1);

/// A planner with a made-up clock, and a Service whose slow start takes 9 s.
struct Rig {
    planner: Planner,
    now: Instant,
    name: Name,
}

impl Rig {
    fn new() -> Self {
        let planner = Planner::new(&Routing::default());
        Self { planner, now: Instant::now(), name: Name::new("shop", "web") }
    }

    /// Each slice has these hosts, which are ready unless their number is over 100.
    fn sync(&mut self, slices: &[&[u8]]) {
        let (protocol, port) = (Protocol::Tcp, NonZeroU16::MIN);
        let service = Service {
            cluster_ips: PerFamily { v4: Some([10, 96, 0, 1].into()), v6: None },
            ports: [ServicePort::new("", protocol, port)].into(),
            balancing: Some(
                Balancing { slow_start: Some(9 * SECOND), ..Balancing::default() }.into(),
            ),
            ..Service::default()
        };
        let endpoint = |&host: &u8| Endpoint {
            address: [10, 0, 0, host % 100].into(),
            pod: PodId::default(),
            conditions: Conditions { ready: host < 100, serving: host < 100, terminating: false },
            node: Place::Unstated,
            node_hint: Place::Unstated,
            zone_hint: None,
        };
        let slice = |hosts: &&[u8]| {
            Arc::new(Slice {
                service: self.name.clone(),
                family: Family::V4,
                ports: [SlicePort { name: "".into(), protocol, port }].into(),
                endpoints: hosts.iter().map(endpoint).collect(),
                zone_hints: Box::default(),
                local_pods: Box::default(),
                pod_names: Default::default(),
                weight: 1,
            })
        };
        let snapshot =
            Snapshot { service: Some(service.into()), slices: slices.iter().map(slice).collect() };
        self.planner.advance(self.now);
        let changed = vec![(self.name.clone(), snapshot)];
        self.planner.update(&Routing::default(), None, &[], changed, &mut Vec::new());
    }

    /// Returns how often the plan has changed.
    fn wait(&mut self, time: Duration) -> usize {
        self.now += time;
        let mut changes = 0;
        while let Some(at) = self.planner.next_step().filter(|&at| at <= self.now) {
            changes += self.planner.advance(at).len();
        }
        changes
    }

    fn tenths(&self) -> Vec<u8> {
        let ports = self.planner.plan(&self.name).unwrap().select(Family::V4);
        ports[0].candidates.iter().map(|it| it.weighting.tenths).collect()
    }
}

#[test]
fn a_share_rises_from_a_tenth_to_all_and_then_needs_no_timer() {
    let mut rig = Rig::new();
    rig.sync(&[&[1, 102]]);
    rig.wait(60 * SECOND);
    rig.sync(&[&[1, 2]]);
    for tenths in 1..=10 {
        assert_eq!(rig.tenths(), [10, tenths]);
        rig.wait(SECOND);
    }
    assert_eq!(rig.planner.next_step(), None);
}

#[test]
fn endpoints_that_come_with_the_service_get_no_ramp() {
    let mut rig = Rig::new();
    rig.sync(&[]);
    rig.sync(&[&[1]]);
    rig.sync(&[&[1], &[2]]);
    assert_eq!(rig.tenths(), [10, 10]);
    rig.wait(SECOND);
    rig.sync(&[&[1], &[2], &[3]]);
    assert_eq!(rig.tenths(), [10, 10, 1]);
}

#[test]
fn a_slice_that_came_with_the_service_gets_no_ramp_for_having_waited_for_a_sync() {
    let mut rig = Rig::new();
    rig.planner.set_min_sync_period(10 * SECOND);
    rig.sync(&[&[1]]);
    rig.wait(10 * SECOND);
    rig.sync(&[&[1], &[2]]);
    rig.wait(10 * SECOND);
    rig.sync(&[&[1], &[2], &[3]]);
    assert_eq!(rig.tenths(), [10, 10, 1]);
}

#[test]
fn a_ramp_outlasts_other_changes_and_begins_again_after_its_endpoint_was_not_ready() {
    let mut rig = Rig::new();
    rig.sync(&[&[1]]);
    rig.sync(&[&[1, 2, 3]]);
    rig.wait(4 * SECOND);
    rig.sync(&[&[1, 103], &[2]]);
    rig.sync(&[&[1, 3], &[2]]);
    assert_eq!(rig.tenths(), [10, 5, 1]);
}

#[test]
fn a_successor_goes_on_where_a_ramp_stands() {
    let mut old = Rig::new();
    old.sync(&[&[1]]);
    old.sync(&[&[1, 2]]);
    old.wait(4 * SECOND);
    let mut new = Rig { now: old.now, ..Rig::new() };
    new.sync(&[&[1, 2]]);
    assert_eq!(new.tenths(), [10, 10], "a restart starts no ramp");

    let ramps = Vec::from_iter(old.planner.plan(&old.name).unwrap().ramps(&old.name));
    new.planner.adopt(&ramps, new.now);
    new.wait(SECOND);
    assert_eq!(new.tenths(), [10, 6]);
}

#[test]
fn many_ramps_of_one_service_share_their_writes() {
    let mut rig = Rig::new();
    for count in 1..100 {
        rig.sync(&[&Vec::from_iter(1..=count)]);
        rig.wait(SECOND / 97);
    }
    let writes = rig.wait(20 * SECOND);
    assert!((9..=WRITES_PER_RAMP as usize + 2).contains(&writes), "{writes}");
    assert_eq!(rig.tenths(), [10; 99]);
}

#[test]
fn the_ramps_of_many_services_take_fewer_steps_and_end_on_time() {
    let mut rig = Rig::new();
    let names = Vec::from_iter((0..400).map(|it| Name::new("shop", &format!("web-{it}"))));
    for hosts in [[1, 102], [1, 2]] {
        for name in &names {
            rig.name = name.clone();
            rig.sync(&[&hosts]);
        }
    }
    let mut writes = rig.wait(5 * SECOND);
    assert!((2..=6).contains(&rig.tenths()[1]), "{:?}", rig.tenths());
    writes += rig.wait(4 * SECOND + BATCH);
    assert!((2 * names.len()..=4 * names.len()).contains(&writes), "{writes}");
    assert_eq!(rig.planner.next_step(), None);
}

#[test]
fn a_ramp_that_begins_just_after_another_ends_on_time() {
    let mut rig = Rig::new();
    rig.sync(&[&[1]]);
    rig.wait(SECOND);
    rig.sync(&[&[1, 2]]);
    rig.wait(SECOND / 20);
    rig.sync(&[&[1, 2, 3]]);
    rig.wait(9 * SECOND + BATCH);
    assert_eq!(rig.tenths(), [10; 3]);
}
