use std::num::NonZeroU16;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::{Endpoint, Name, Protocol, SlicePort};

const READY: Conditions = Conditions { ready: true, serving: true, terminating: false };
const DRAINING: Conditions = Conditions { ready: false, serving: true, terminating: true };
const STOPPED: Conditions = Conditions { ready: false, serving: false, terminating: true };
const STARTING: Conditions = Conditions { ready: false, serving: true, terminating: false };

fn endpoint(host: u8, conditions: Conditions, node: Place) -> Endpoint {
    let address = IpAddr::from([10, 0, 0, host]);
    Endpoint {
        address,
        pod: Default::default(),
        conditions,
        node,
        node_hint: Place::Unstated,
        zone_hint: None,
    }
}

fn slice(port: u16, endpoints: &[Endpoint]) -> Arc<Slice> {
    let port = NonZeroU16::new(port).unwrap();
    Arc::new(Slice {
        service: Name::new("default", "web"),
        family: Family::V4,
        ports: [SlicePort { name: "http".into(), protocol: Protocol::Tcp, port }].into(),
        endpoints: endpoints.into(),
        zone_hints: [["here".into()].into(), ["there".into()].into()].into(),
        local_pods: Box::default(),
        pod_names: Default::default(),
        weight: 1,
    })
}

fn offered(slices: &[Arc<Slice>]) -> Vec<Candidate> {
    let port = ServicePort {
        name: "http".into(),
        protocol: Protocol::Tcp,
        port: NonZeroU16::MIN,
        last_port: None,
        node_port: None,
    };
    candidates(slices, Family::V4, &port, Some("here"), &[])
}

/// The last bytes of the chosen addresses, and the basis.
fn choose(policy: fn(&[Candidate]) -> Selection, endpoints: &[Endpoint]) -> (Vec<u8>, Basis) {
    let Selection { backends, basis } = policy(&offered(&[slice(80, endpoints)]));
    let host = |backend: Backend| match backend.address {
        IpAddr::V4(address) => address.octets()[3],
        IpAddr::V6(_) => panic!("an IPv6 backend from an IPv4 slice"),
    };
    (backends.into_iter().map(host).collect(), basis)
}

#[test]
fn terminating_endpoints_are_the_fallback_within_each_scope() {
    let all = [
        endpoint(1, READY, Place::Elsewhere),
        endpoint(2, DRAINING, Place::Here),
        endpoint(3, STOPPED, Place::Here),
        endpoint(4, STARTING, Place::Here),
    ];
    assert_eq!(choose(Selection::cluster, &all), (vec![1], Basis::Ready));
    assert_eq!(choose(Selection::local, &all), (vec![2], Basis::Terminating));
    assert_eq!(choose(Selection::cluster, &all[1..]), (vec![2], Basis::Terminating));
    assert_eq!(choose(Selection::cluster, &all[2..]), (vec![], Basis::Nothing));
}

#[test]
fn hints_count_only_when_every_ready_endpoint_has_one_and_one_is_ours() {
    let hinted = |host, node_hint, zone_hint| Endpoint {
        node_hint,
        zone_hint,
        ..endpoint(host, READY, Place::Elsewhere)
    };
    let cluster = |endpoints: &[Endpoint]| choose(Selection::cluster, endpoints);
    let (ours, theirs) = (Some(0), Some(1));

    let for_node = hinted(1, Place::Here, theirs);
    let for_zone = hinted(2, Place::Elsewhere, ours);
    let for_others = hinted(3, Place::Elsewhere, theirs);
    assert_eq!(cluster(&[for_node, for_zone]), (vec![1], Basis::NodeHints));
    assert_eq!(cluster(&[for_zone, for_others]), (vec![2], Basis::ZoneHints));
    assert_eq!(cluster(&[for_node, hinted(2, Place::Unstated, ours)]), (vec![2], Basis::ZoneHints));
    assert_eq!(cluster(&[for_zone, hinted(4, Place::Unstated, None)]), (vec![2, 4], Basis::Ready));
    assert_eq!(
        cluster(&[Endpoint { conditions: DRAINING, ..for_zone }, for_others]),
        (vec![3], Basis::Ready)
    );
}

#[test]
fn one_address_with_two_ports_is_two_endpoints() {
    let pod = [endpoint(1, READY, Place::Here)];
    let ports: Vec<_> =
        offered(&[slice(81, &pod), slice(80, &pod)]).iter().map(|it| it.backend.port).collect();
    assert_eq!(ports, [80, 81]);
}

fn any_endpoint() -> impl Strategy<Value = Endpoint> {
    let place = || prop::sample::select(&[Place::Unstated, Place::Here, Place::Elsewhere][..]);
    (0..6u8, any::<[bool; 3]>(), place(), place(), prop::option::of(0..2u8)).prop_map(
        |(host, [ready, serving, terminating], node, node_hint, zone_hint)| Endpoint {
            pod: Default::default(),
            node_hint,
            zone_hint,
            ..endpoint(host, Conditions { ready, serving, terminating }, node)
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_live_copy_wins_in_any_order(endpoints in prop::collection::vec(any_endpoint(), 0..12)) {
        let mut slices: Vec<_> = endpoints.iter().map(|&endpoint| slice(80, &[endpoint])).collect();
        let forwards = offered(&slices);
        slices.reverse();
        prop_assert_eq!(&forwards, &offered(&slices));
        for kept in forwards {
            let mut copies = endpoints.iter().filter(|it| it.address == kept.backend.address);
            prop_assert_eq!(kept.conditions.terminating, copies.all(|it| it.conditions.terminating));
        }
    }

    #[test]
    fn whatever_can_serve_is_used_and_ready_comes_first(endpoints in prop::collection::vec(any_endpoint(), 0..12)) {
        let all = offered(&[slice(80, &endpoints)]);
        let local: Vec<_> = all.iter().copied().filter(|it| it.node == Place::Here).collect();
        for (scope, chosen) in [(&all, Selection::cluster(&all)), (&local, Selection::local(&all))] {
            let any_ready = scope.iter().any(|it| it.conditions.ready);
            let usable: Vec<_> = (scope.iter())
                .filter(|Candidate { conditions: it, .. }| if any_ready { it.ready } else { it.serving && it.terminating })
                .map(|it| it.backend)
                .collect();
            prop_assert_eq!(chosen.backends.is_empty(), usable.is_empty());
            prop_assert!(chosen.backends.iter().all(|backend| usable.contains(backend)));
        }
    }
}
