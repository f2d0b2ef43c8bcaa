use std::net::IpAddr;
use std::num::NonZeroU16;

use jiff::Timestamp;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::{Family, FrontendKind, PerFamily, Protocol, ServicePort};

fn address(host: u8) -> IpAddr {
    IpAddr::from([10, 96, 0, host])
}

fn service(cluster_ip: u8, external_ips: &[u8], created: i64) -> Service {
    let port = ServicePort {
        name: "".into(),
        protocol: Protocol::Tcp,
        port: NonZeroU16::MIN,
        last_port: None,
        node_port: None,
    };
    Service {
        created: Timestamp::from_second(created).ok(),
        cluster_ips: PerFamily { v4: Some(address(cluster_ip)), v6: None },
        ports: [port].into(),
        external_ips: external_ips.iter().copied().map(address).collect(),
        ..Service::default()
    }
}

/// Returns the names of the revised Services, and the new problems.
fn set(planner: &mut Planner, name: &str, service: Option<Service>) -> (Vec<String>, Vec<String>) {
    let snapshot = Snapshot { service: service.map(Arc::new), slices: Box::default() };
    let mut problems = Vec::new();
    let changed = vec![(Name::new("", name), snapshot)];
    let revisions = planner.update(&Routing::default(), None, &[], changed, &mut problems);
    (
        revisions.iter().map(|it| it.name.to_string()).collect(),
        problems.iter().map(Problem::to_string).collect(),
    )
}

fn owners(planner: &Planner) -> Vec<(IpAddr, String)> {
    let mut owners = Vec::new();
    for (name, plan) in planner.plans() {
        let frontends = plan.select(Family::V4).into_iter().flat_map(|port| port.frontends);
        owners.extend(frontends.map(|frontend| (frontend.destination.address, name.to_string())));
    }
    owners.sort();
    owners
}

#[test]
fn only_the_changed_service_is_revised() {
    let mut planner = Planner::new(&Routing::default());
    set(&mut planner, "a", Some(service(1, &[], 0)));
    assert_eq!(set(&mut planner, "b", Some(service(2, &[], 0))).0, ["b"]);
    assert_eq!(set(&mut planner, "b", Some(service(2, &[], 0))).0, [""; 0]);
}

#[test]
fn the_loser_of_an_address_is_reported_once_and_takes_over_when_the_winner_goes() {
    let mut planner = Planner::new(&Routing::default());
    set(&mut planner, "young", Some(service(1, &[9], 20)));
    let (revised, problems) = set(&mut planner, "old", Some(service(2, &[9], 10)));
    assert_eq!(revised, ["old", "young"]);
    assert!(
        problems[0].starts_with("Service young: 10.96.0.9:1/tcp goes to Service old"),
        "{problems:?}"
    );
    assert_eq!(set(&mut planner, "young", Some(service(1, &[9, 8], 20))).1, [""; 0]);

    set(&mut planner, "old", None);
    assert!(owners(&planner).contains(&(address(9), "young".into())));
}

#[test]
fn a_cluster_ip_beats_an_older_external_ip() {
    let mut planner = Planner::new(&Routing::default());
    set(&mut planner, "old", Some(service(1, &[2], 10)));
    set(&mut planner, "young", Some(service(2, &[], 20)));
    assert_eq!(owners(&planner), [(address(1), "old".into()), (address(2), "young".into())]);
}

#[test]
fn source_ranges_are_merged_and_hold_even_if_the_address_is_also_an_external_ip() {
    let ranges = ["192.0.2.0/25", "192.0.2.0/24", "192.0.2.7/32", "2001:db8::/32"];
    let service = Service {
        load_balancer_ips: [address(9)].into(),
        source_ranges: Some(ranges.map(|range| range.parse().unwrap()).into()),
        ..service(1, &[9], 0)
    };
    let mut planner = Planner::new(&Routing::default());
    set(&mut planner, "web", Some(service));
    let plan = planner.plans()[0].1;
    let frontends = &plan.select(Family::V4)[0].frontends;
    let guards: Vec<_> = frontends.iter().map(|&it| (it.kind, plan.allowed_sources(it))).collect();
    let merged = vec!["192.0.2.0/24".parse().unwrap()];
    assert_eq!(
        guards,
        [(FrontendKind::ClusterIp, None), (FrontendKind::LoadBalancer, Some(merged))]
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn who_has_an_address_does_not_depend_on_history(
        edits in prop::collection::vec(
            (0..4u8, prop::option::of((1..5u8, prop::collection::vec(1..7u8, 0..3), 0..3i64))),
            0..20,
        ),
    ) {
        let mut planner = Planner::new(&Routing::default());
        let mut last = BTreeMap::new();
        for (name, edit) in edits {
            let service = edit.map(|(cluster_ip, external, created)| service(cluster_ip, &external, created));
            set(&mut planner, &name.to_string(), service.clone());
            last.insert(name, service);
        }
        let mut fresh = Planner::new(&Routing::default());
        for (name, service) in last {
            set(&mut fresh, &name.to_string(), service);
        }
        let owners_now = owners(&planner);
        prop_assert!(owners_now.windows(2).all(|pair| pair[0].0 != pair[1].0));
        prop_assert_eq!(owners_now, owners(&fresh));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    /// Service `n` has the ClusterIP `n`, and all ask for the address 0 too.
    #[test]
    fn each_port_of_a_range_goes_to_the_best_claim_in_any_history(
        history in prop::collection::vec((0..4_u8, prop::option::of((1..9_u16, 1..9_u16, 0..5_u16, 0..3_i64))), 1..10),
    ) {
        let (mut planner, mut present) = (Planner::new(&Routing::default()), BTreeMap::new());
        for (number, asked) in history {
            let ranged = asked.map(|(declared, first, width, created)| {
                let port = |number| ServicePort::new("", Protocol::Tcp, NonZeroU16::new(number).unwrap());
                let range = ServicePort { last_port: NonZeroU16::new(first + width), ..port(first) };
                Service { ports: [port(declared), range].into(), ..service(number, &[0], created) }
            });
            set(&mut planner, &number.to_string(), ranged);
            present.insert(number, asked);
        }
        for port in 1..14 {
            let claims = present.iter().filter_map(|(&number, &asked)| {
                let (declared, first, width, created) = asked?;
                let is_asked = port == declared || (first..=first + width).contains(&port);
                is_asked.then_some((number != 0, created, number.to_string(), port != declared))
            });
            let expected = claims.min().map(|(.., name, is_range)| (name, is_range));
            let to = Destination::new(address(0), Protocol::Tcp, port);
            let serving = planner.plans().into_iter().flat_map(|(name, plan)| {
                let served = plan.frontends(Family::V4).flat_map(|(it, _)| plan.served(it.destination));
                served.filter(|it| it.overlap(to).is_some()).map(|it| (name.to_string(), it.is_range()))
            });
            prop_assert_eq!(Vec::from_iter(serving), Vec::from_iter(expected), "port {}", port);
        }
    }
}
