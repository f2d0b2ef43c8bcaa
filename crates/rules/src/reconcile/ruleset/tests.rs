use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::num::{NonZeroU16, NonZeroU32};

use ipnet::IpNet;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use sluice_model::{
    Conditions, Endpoint, Node, PerFamily, Place, Planner, PodDetection, Policy, Protocol, Routing,
    Service, ServicePort, Slice, SlicePort, Snapshot,
};

use super::fake::Fake;
use super::*;
use crate::{HealthRecord, RecordedCheck, Unhooked};

fn ip(family: Family, net: u8, host: u16) -> IpAddr {
    match family {
        Family::V4 => Ipv4Addr::new(10, net, (host >> 8) as u8, host as u8).into(),
        Family::V6 => Ipv6Addr::new(0xfd00, net.into(), 0, 0, 0, 0, 0, host).into(),
    }
}

fn range(text: &str) -> IpNet {
    text.parse().unwrap()
}

fn service(number: u16) -> Service {
    let port = NonZeroU16::new(80).unwrap();
    Service {
        cluster_ips: PerFamily::from_fn(|family| Some(ip(family, 96, number))),
        ports: [ServicePort {
            name: "http".into(),
            protocol: Protocol::Tcp,
            port,
            last_port: None,
            node_port: None,
        }]
        .into(),
        ..Service::default()
    }
}

/// With a NodePort and a load balancer, which other Services may ask for too.
fn exposed(number: u16, address: u16) -> Service {
    let mut service = service(number);
    service.ports[0].node_port = NonZeroU16::new(30_000 + address);
    service.load_balancer_ips = Family::BOTH.map(|family| ip(family, 200, address)).into();
    service
}

fn with_range(service: Service, (first, last): (u16, u16)) -> Service {
    let port = ServicePort::new("range", Protocol::Tcp, NonZeroU16::new(first).unwrap());
    let range = ServicePort { last_port: NonZeroU16::new(last), ..port };
    Service { ports: [&*service.ports, &[range]].concat().into(), ..service }
}

/// Each endpoint is a host number, whether it is on this node, and whether it is ready.
fn snapshot(service: Service, endpoints: &[(u16, bool, bool)]) -> Snapshot {
    let slice = |family| {
        let endpoint = |&(host, here, ready): &(u16, bool, bool)| Endpoint {
            pod: Default::default(),
            address: ip(family, 244, host),
            conditions: Conditions { ready, serving: true, terminating: !ready },
            node: if here { Place::Here } else { Place::Elsewhere },
            node_hint: Place::Unstated,
            zone_hint: None,
        };
        let port = NonZeroU16::new(8080).unwrap();
        Arc::new(Slice {
            service: Name::new("", ""),
            family,
            ports: [SlicePort { name: "http".into(), protocol: Protocol::Tcp, port }].into(),
            endpoints: endpoints.iter().map(endpoint).collect(),
            zone_hints: Box::default(),
            local_pods: Box::default(),
            pod_names: Default::default(),
            weight: 1,
        })
    };
    Snapshot { service: Some(service.into()), slices: Family::BOTH.map(slice).into() }
}

/// A planner, and a ruleset that follows it.
struct Daemon {
    routing: Routing,
    node: Node,
    planner: Planner,
    ruleset: Ruleset,
}

impl Daemon {
    fn start(kernel: &mut Fake) -> Self {
        let routing = Routing { pod_detection: PodDetection::NodeCidr, ..Routing::default() };
        let planner = Planner::new(&routing);
        let ruleset = take_over(&planner, kernel);
        Self { routing, node: Node::default(), planner, ruleset }
    }

    fn plan(&mut self, changed: Vec<(&str, Snapshot)>) -> Vec<Revision> {
        let changed = changed.into_iter().map(|(name, it)| (Name::new("shop", name), it)).collect();
        let cidrs = [range("10.96.0.0/16"), range("fd00:60::/108")];
        self.planner.update(&self.routing, Some(&self.node), &cidrs, changed, &mut Vec::new())
    }

    fn sync(&mut self, changed: Vec<(&str, Snapshot)>, mut each: impl FnMut(&Step)) {
        let revisions = self.plan(changed);
        let Ok(()) = self.ruleset.update(self.planner.host(), &revisions, |step| {
            each(step);
            Ok::<_, Infallible>(())
        });
    }
}

fn take_over(planner: &Planner, kernel: &mut Fake) -> Ruleset {
    let found = Family::BOTH.map(|family| kernel.read(family)).into();
    let Ok(ruleset) = Ruleset::take_over(found, planner.host(), planner.plans(), |step| {
        kernel.apply(step);
        Ok::<_, Infallible>(())
    });
    ruleset
}

#[test]
fn one_service_of_each_shape() {
    let mut daemon = Daemon::start(&mut Fake::default());
    daemon.node.primary_ips.v4 = Some(ip(Family::V4, 0, 1));
    daemon.node.pod_cidrs = vec![range("10.244.0.0/24"), range("fd00:f4::/64")];
    let pods = [(1, true, true), (257, false, true), (258, false, false)];
    let ranges = Some([range("192.0.2.0/24"), range("2001:db8::1/128")].into());
    let guarded =
        Service { external_policy: Policy::Local, source_ranges: ranges, ..exposed(2, 2) };
    let local = Service { internal_policy: Policy::Local, ..service(4) };
    daemon.plan(vec![
        ("plain", snapshot(exposed(1, 1), &pods)),
        ("guarded", snapshot(guarded, &pods)),
        ("sticky", snapshot(Service { affinity: NonZeroU32::new(600), ..service(3) }, &pods)),
        ("elsewhere", snapshot(local, &pods[1..])),
        ("ranged", snapshot(with_range(service(7), (50, 99)), &pods)),
        ("empty", snapshot(service(5), &[])),
        ("delegated", snapshot(Service { delegated: true, ..service(6) }, &[])),
    ]);
    let print = |family, write: fn(&Ruleset, &mut dyn std::io::Write) -> std::io::Result<()>| {
        let mut out = Vec::new();
        let ruleset = Ruleset::new(&[family], daemon.planner.host(), daemon.planner.plans());
        write(&ruleset, &mut out).unwrap();
        String::from_utf8(out).unwrap()
    };
    insta::assert_snapshot!("text", print(Family::V4, Ruleset::write_text));
    insta::assert_snapshot!("json", print(Family::V6, Ruleset::write_json));
}

#[test]
fn one_endpoint_of_thousands_costs_a_few_elements() {
    let mut daemon = Daemon::start(&mut Fake::default());
    let all = Vec::from_iter((0..5000).map(|host| (host, false, true)));
    let mut operations = |endpoints: &[_]| {
        let mut count = 0;
        daemon.sync(vec![("large", snapshot(service(1), endpoints))], |step| {
            count += step.prepare.len() + step.change.len();
        });
        count / Family::BOTH.len()
    };
    operations(&all);
    assert_eq!(operations(&[&all[..7], &all[8..]].concat()), 2, "the last slot fills the hole");
    assert_eq!(operations(&all), 1);
    assert_eq!(operations(&all[1..]), 4, "the alternative to slot 0 changes too");
    assert_eq!(operations(&all), 1);
    assert_eq!(operations(&Vec::from_iter(all.iter().rev().copied())), 0);
}

#[test]
fn the_width_of_a_range_costs_nothing() {
    let [narrow, wide] = [(100, 101), (100, u16::MAX)].map(|ports| {
        let (mut daemon, mut count) = (Daemon::start(&mut Fake::default()), 0);
        let ranged = snapshot(with_range(service(1), ports), &[(1, true, true)]);
        daemon.sync(vec![("web", ranged)], |step| count += step.operations().count());
        count
    });
    assert_eq!(narrow, wide);
}

#[test]
fn an_edited_range_keeps_its_old_slots_until_a_later_commit() {
    for is_restart in [false, true] {
        let mut kernel = Fake::default();
        let mut daemon = Daemon::start(&mut kernel);
        let web =
            |last| vec![("web", snapshot(with_range(service(1), (100, last)), &[(1, true, true)]))];
        daemon.sync(web(200), |step| kernel.apply(step));
        let (mut commit, mut switched, mut emptied) = (0, Vec::new(), Vec::new());
        let mut note = |step: &Step| {
            commit += usize::from(step.starts_commit);
            for (_, operation) in &step.change {
                match operation {
                    Operation::ReplaceElement(set, _) if set == "range-lists" => {
                        switched.push(commit)
                    }
                    Operation::DeleteElement(set, _) if set == "range-backends" => {
                        emptied.push(commit)
                    }
                    _ => {}
                }
            }
        };
        if is_restart {
            daemon.plan(web(201));
            let (found, planner) = (Family::BOTH.map(|it| kernel.read(it)).into(), &daemon.planner);
            let Ok(_) = Ruleset::take_over(found, planner.host(), planner.plans(), |step| {
                note(step);
                Ok::<_, Infallible>(())
            });
        } else {
            daemon.sync(web(201), note);
        }
        assert!(switched.iter().max().unwrap() < emptied.iter().min().unwrap(), "{is_restart}");
    }
}

#[test]
fn no_rule_is_added_to_read_a_large_map() {
    let mut daemon = Daemon::start(&mut Fake::default());
    let pods = |count| Vec::from_iter((0..count).map(|host| (host, false, true)));
    daemon.sync(vec![("large", snapshot(service(1), &pods(2000)))], |_| {});
    let mut new_chains = Vec::new();
    daemon.sync(vec![("small", snapshot(service(2), &pods(20)))], |step| {
        new_chains.extend(step.prepare.iter().filter_map(|(_, operation)| match operation {
            Operation::AddChain(name, _) => Some(name.clone()),
            _ => None,
        }));
    });
    assert_eq!(new_chains, ["cluster-ip-32"; 2]);
}

#[test]
fn a_new_service_on_a_known_route_writes_no_verdict_and_no_rule() {
    let mut daemon = Daemon::start(&mut Fake::default());
    let ranges = |text| Some([range(text)].into());
    let of = |number, sources| {
        let affinity = NonZeroU32::new(60);
        let service = Service { affinity, source_ranges: sources, ..exposed(number, number) };
        snapshot(service, &[(1, true, true)])
    };
    let names = Vec::from_iter((0..130).map(|it| format!("old-{it}")));
    let old = (1..).zip(&names).map(|(it, name)| (&**name, of(it, ranges("192.0.2.0/24"))));
    daemon.sync(old.collect(), |_| {});
    let mut written = Vec::new();
    daemon.sync(vec![("new", of(200, ranges("198.51.100.0/24")))], |step| {
        written.extend(step.operations().map(|it| it.1.clone()));
    });
    let is_data = |operation: &Operation| match operation {
        Operation::AddElement(_, it) => !matches!(it.value, nft::Value::Verdict(_)),
        _ => false,
    };
    assert!(!written.is_empty() && written.iter().all(is_data), "{written:?}");
}

#[test]
fn a_port_that_is_renamed_keeps_its_clients() {
    let mut kernel = Fake::default();
    let mut daemon = Daemon::start(&mut kernel);
    let mut sticky = Service { affinity: NonZeroU32::new(1), ..service(1) };
    for name in ["one", "other"] {
        sticky.ports[0].name = name.into();
        daemon.sync(vec![("web", snapshot(sticky.clone(), &[]))], |step| kernel.apply(step));
    }
    assert!(!daemon.ruleset.has_garbage());
}

#[test]
fn a_table_tells_its_health_checks() {
    let mut kernel = Fake::default();
    let mut daemon = Daemon::start(&mut kernel);
    daemon.node.primary_ips = PerFamily::from_fn(|family| Some(ip(family, 0, 1)));
    let port = NonZeroU16::new(32_000).unwrap();
    let web = Service { health_check_port: Some(port), ..exposed(1, 1) };
    for (is_ready, ready_local) in [(true, 2), (false, 1)] {
        let pods = [(1, true, true), (2, true, is_ready), (257, false, true)];
        let changed =
            vec![("web", snapshot(web.clone(), &pods)), ("api", snapshot(service(2), &pods))];
        daemon.sync(changed, |step| kernel.apply(step));
        for family in Family::BOTH {
            let check =
                RecordedCheck { port, ready_local, balancer_ips: [ip(family, 200, 1)].into() };
            let checks = [(Name::new("shop", "web"), check)].into();
            let expected = HealthRecord { primary_ip: Some(ip(family, 0, 1)), checks };
            assert_eq!(HealthRecord::of(&kernel.read(family)), expected);
        }
    }
    daemon.sync(vec![("web", Snapshot::default())], |step| kernel.apply(step));
    assert_eq!(HealthRecord::of(&kernel.read(Family::V4)), HealthRecord::default());
}

#[test]
fn text_from_objects_stays_one_word() {
    let mut daemon = Daemon::start(&mut Fake::default());
    let sticky = Service { affinity: NonZeroU32::new(1), ..service(1) };
    daemon.sync(vec![("a\" }\nflush ruleset", snapshot(sticky, &[(1, true, true)]))], |_| {});
    let mut out = Vec::new();
    daemon.ruleset.write_text(&mut out).unwrap();
    let text = String::from_utf8(out).unwrap();
    assert!(text.contains("shop/a____flush_ruleset") && !text.contains("flush ruleset"), "{text}");
}

fn any_snapshot(number: u16) -> impl Strategy<Value = Snapshot> {
    let policy = || prop_oneof![Just(Policy::Cluster), Just(Policy::Local)];
    let ranges = ["192.0.2.0/24", "192.0.2.128/25", "192.0.0.0/8", "2001:db8::/32"].map(range);
    let parts = (
        prop::option::of(0..2_u16),
        (policy(), policy(), 0..3_u32, prop::bool::weighted(0.1)),
        prop::option::of(prop::sample::subsequence(ranges.to_vec(), 0..3)),
        prop::collection::vec((0..12_u16, any::<bool>(), prop::bool::weighted(0.8)), 0..9),
        prop::option::weighted(0.3, (78..82_u16, 82..84_u16)),
    );
    let present = parts.prop_map(move |(address, settings, ranges, endpoints, ports)| {
        let (internal_policy, external_policy, affinity, delegated) = settings;
        let service = Service {
            internal_policy,
            external_policy,
            delegated,
            affinity: NonZeroU32::new(affinity),
            health_check_port: NonZeroU16::new(32_000).filter(|_| external_policy == Policy::Local),
            source_ranges: ranges.map(Vec::into_boxed_slice),
            ..address.map_or(service(number), |address| exposed(number, address))
        };
        snapshot(ports.into_iter().fold(service, with_range), &endpoints)
    });
    prop_oneof![1 => Just(Snapshot::default()), 5 => present]
}

fn any_change() -> impl Strategy<Value = Vec<(&'static str, Snapshot)>> {
    let maybe = |name, number| prop::option::of((Just(name), any_snapshot(number)));
    [maybe("a", 1), maybe("b", 2), maybe("c", 3)].prop_map(|it| it.into_iter().flatten().collect())
}

fn fresh(planner: &Planner) -> Fake {
    let mut kernel = Fake::default();
    take_over(planner, &mut kernel);
    kernel.canonical()
}

fn collect_garbage(ruleset: &mut Ruleset, apply: impl FnOnce(&Step)) {
    let Ok(()) = ruleset.collect_garbage(|step| {
        apply(step);
        Ok::<_, Infallible>(())
    });
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_history_ends_as_a_fresh_compile_does(
        history in prop::collection::vec((any_change(), 0..3_u8, any::<bool>()), 1..6),
    ) {
        let mut kernel = Fake::default();
        let mut daemon = Daemon::start(&mut kernel);
        for (change, pod_cidrs, collect) in history {
            daemon.node.pod_cidrs = (0..pod_cidrs).map(|n| range(&format!("10.244.{n}.0/24"))).collect();
            daemon.node.primary_ips.v4 = Some([192, 168, 0, 1 + pod_cidrs].into());
            daemon.sync(change, |step| kernel.apply(step));
            if collect {
                collect_garbage(&mut daemon.ruleset, |step| kernel.apply(step));
            }
        }
        while daemon.ruleset.has_garbage() {
            collect_garbage(&mut daemon.ruleset, |step| kernel.apply(step));
        }
        prop_assert_eq!(kernel.canonical(), fresh(&daemon.planner));
    }

    #[test]
    fn tables_that_are_filled_early_meet_no_packet_and_end_as_a_fresh_compile_does(
        early in prop::collection::vec(any_change(), 0..4), last in any_change(),
    ) {
        let (mut daemon, mut kernel) = (Daemon::start(&mut Fake::default()), Fake::default());
        daemon.plan(Vec::new());
        let mut apply = |step: &Step| {
            assert!(!step.operations().any(|it| matches!(it.1, Operation::AddChain(_, Some(_)))));
            kernel.apply(step);
            Ok::<_, Infallible>(())
        };
        let Ok(mut tables) = Unhooked::create(&Family::BOTH, daemon.planner.host(), &mut apply);
        for change in early {
            let Ok(()) = tables.update(&daemon.plan(change), &mut apply);
        }
        daemon.plan(last);
        let Ok(mut ruleset) = tables.hook(daemon.planner.plans(), |step| {
            kernel.apply(step);
            Ok::<_, Infallible>(())
        });
        while ruleset.has_garbage() {
            collect_garbage(&mut ruleset, |step| kernel.apply(step));
        }
        prop_assert_eq!(kernel.canonical(), fresh(&daemon.planner));
    }

    #[test]
    fn a_preview_is_what_an_update_then_writes(
        history in prop::collection::vec((any_change(), any::<bool>()), 1..8),
        // The other Services push the map of slots over the size at which it gets all pickers.
        large in prop_oneof![Just(0), 1010..1030_u16],
    ) {
        let mut daemon = Daemon::start(&mut Fake::default());
        let pods = Vec::from_iter((0..large).map(|host| (host, false, true)));
        daemon.sync(vec![("large", snapshot(service(9), &pods))], |_| {});
        for (change, collect) in history {
            for revision in daemon.plan(change) {
                let preview = daemon.ruleset.preview(&revision);
                let mut written = Vec::new();
                let Ok(()) = daemon.ruleset.update(daemon.planner.host(), &[revision], |step| {
                    written.extend(step.operations().cloned());
                    Ok::<_, Infallible>(())
                });
                prop_assert_eq!(preview, written);
            }
            if collect {
                collect_garbage(&mut daemon.ruleset, |_| {});
            }
        }
    }

    #[test]
    fn a_sync_that_is_cut_off_anywhere_is_taken_over(
        before in any_change(), lost in any_change(), after in any_change(), mut cut in 0..60_usize,
        counts in any::<[bool; 2]>(),
    ) {
        let mut kernel = Fake::default();
        let mut daemon = Daemon::start(&mut kernel);
        daemon.routing.service_metrics = counts[0];
        daemon.plan(before);
        daemon.ruleset = take_over(&daemon.planner, &mut kernel);
        daemon.sync(lost, |step| {
            let change = step.change[..step.change.len().min(cut)].to_vec();
            cut -= change.len();
            kernel.apply(&Step { prepare: step.prepare.clone(), change, ..Step::default() });
        });
        daemon.routing.service_metrics = counts[1];
        daemon.plan(after);
        take_over(&daemon.planner, &mut kernel);
        let wanted = fresh(&daemon.planner);
        prop_assert_eq!(kernel.canonical().without_chains(), wanted.without_chains());
    }
}
