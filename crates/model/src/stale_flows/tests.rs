use std::num::NonZeroU16;
use std::time::Instant;

use ipnet::IpNet;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::Protocol::{Sctp, Tcp, Udp};
use crate::{
    Conditions, Endpoint, Name, Node, PerFamily, Place, Planner, Routing, Service, ServicePort,
    Slice, SlicePort, Snapshot,
};

const READY: Conditions = Conditions { ready: true, serving: true, terminating: false };
const DRAINING: Conditions = Conditions { ready: false, serving: true, terminating: true };
const DEAD: Conditions = Conditions { ready: false, serving: false, terminating: true };
const PORT: u16 = 53;
const NODE_PORT: u16 = 30053;

fn cluster_ip(number: u8) -> IpAddr {
    [10, 96, 0, number].into()
}

fn lan(host: u8) -> IpAddr {
    [192, 0, 2, host].into()
}

fn pod(number: u8) -> Backend {
    Backend { address: [10, 244, 0, number].into(), port: PORT }
}

fn flow(protocol: Protocol, address: IpAddr, port: u16, backend: Backend) -> Flow {
    let destination = Destination::new(address, protocol, port);
    Flow { client: lan(100), destination, backend, answered: false }
}

fn to_pod(number: u8) -> Flow {
    flow(Udp, cluster_ip(1), PORT, pod(number))
}

fn service(number: u8) -> Service {
    let port = |protocol: Protocol| ServicePort {
        name: protocol.to_string().into(),
        protocol,
        port: NonZeroU16::new(PORT).unwrap(),
        last_port: None,
        node_port: NonZeroU16::new(NODE_PORT).filter(|_| number == 1),
    };
    let cluster_ips = PerFamily { v4: Some(cluster_ip(number)), v6: None };
    Service { cluster_ips, ports: Protocol::ALL.map(port).into(), ..Service::default() }
}

/// A node with the addresses `lan(1)`, which is its primary one, and `lan(2)`.
struct World {
    planner: Planner,
    stale_flows: StaleFlows,
    primary: IpAddr,
    routing: Routing,
    dead: RemovedEndpoints,
    unlisted: UnlistedEndpoints,
}

impl World {
    fn new() -> Self {
        let planner = Planner::new(&Routing::default());
        Self {
            planner,
            stale_flows: StaleFlows::default(),
            primary: lan(1),
            routing: Routing::default(),
            dead: RemovedEndpoints::default(),
            unlisted: UnlistedEndpoints::default(),
        }
    }

    fn swept_with(pods: &[(u8, Conditions)]) -> Self {
        let mut world = Self::new();
        world.set(1, Some(service(1)), pods);
        world.clear(world.stale_flows.epoch());
        world
    }

    fn set(&mut self, number: u8, service: Option<Service>, pods: &[(u8, Conditions)]) {
        let name = Name::new("", &number.to_string());
        let endpoint = |&(number, conditions)| Endpoint {
            pod: Default::default(),
            address: pod(number).address,
            conditions,
            node: Place::Elsewhere,
            node_hint: Place::Unstated,
            zone_hint: None,
        };
        let ports = service.iter().flat_map(|service| &service.ports);
        let slice = Slice {
            service: name.clone(),
            family: Family::V4,
            ports: ports
                .map(|it| SlicePort { name: it.name.clone(), protocol: it.protocol, port: it.port })
                .collect::<Vec<_>>()
                .into(),
            endpoints: pods.iter().map(endpoint).collect(),
            zone_hints: Box::default(),
            local_pods: Box::default(),
            pod_names: Default::default(),
            weight: 1,
        };
        let snapshot = Snapshot { service: service.map(Arc::new), slices: [slice.into()].into() };
        let primary_ips = PerFamily { v4: Some(self.primary), v6: None };
        let node = Node { primary_ips, ..Node::default() };
        let ranges = [IpNet::new_assert(cluster_ip(0), 24)];
        let (routing, changed) = (self.routing.clone(), vec![(name, snapshot)]);
        let revisions = self.planner.update(&routing, Some(&node), &ranges, changed, &mut vec![]);
        let revisions = Vec::from_iter(revisions.into_iter().map(crate::ServiceChange::from));
        self.stale_flows.revise(self.planner.host(), &revisions);
        self.dead.revise(self.planner.host(), &revisions, Instant::now());
        self.unlisted.revise(self.planner.host(), &revisions, Instant::now());
    }

    fn restart(&mut self) {
        self.restart_and_remove(&[]);
    }

    fn restart_and_remove(&mut self, frontends: &[Destination]) {
        let plans: Vec<_> = self.planner.plans().into_iter().map(|it| it.1.clone()).collect();
        self.stale_flows = StaleFlows::default();
        self.stale_flows.take_over(self.planner.host(), &plans, frontends);
        self.unlisted = UnlistedEndpoints::default();
        self.unlisted.take_over(self.planner.host(), &plans, frontends, Instant::now());
    }

    fn clear(&mut self, swept: Epoch) {
        for sweep in Vec::from_iter(self.stale_flows.due()) {
            self.stale_flows.clear(sweep, swept);
        }
    }

    fn is_stale(&self, flow: Flow) -> bool {
        self.stale_flows.is_stale(&flow, &[lan(1), lan(2)].into())
    }
}

#[test]
fn an_endpoint_that_stops_serving_loses_all_but_answered_tcp() {
    let mut world = World::swept_with(&[(1, READY), (2, READY)]);
    world.set(1, Some(service(1)), &[(1, DEAD), (2, DRAINING), (3, READY)]);
    for (protocol, answered_too) in [(Udp, true), (Sctp, true), (Tcp, false)] {
        let to = |backend| flow(protocol, cluster_ip(1), PORT, backend);
        assert!(world.is_stale(to(pod(1))));
        assert_eq!(world.is_stale(Flow { answered: true, ..to(pod(1)) }), answered_too);
        for kept in [pod(2), pod(3), pod(9), Backend { port: 54, ..pod(1) }] {
            assert!(!world.is_stale(to(kept)), "{kept}");
        }
    }
}

#[test]
fn under_the_gate_udp_leaves_a_terminating_endpoint_that_is_not_the_last_resort() {
    let mut world = World::new();
    world.routing.drain_port = NonZeroU16::new(10266);
    world.set(1, Some(service(1)), &[(1, READY)]);
    world.set(1, Some(service(1)), &[(1, DRAINING)]);
    assert!(!world.is_stale(to_pod(1)));
    world.set(1, Some(service(1)), &[(1, DRAINING), (2, READY)]);
    let wrong = [Udp, Tcp, Sctp].map(|it| world.is_stale(flow(it, cluster_ip(1), PORT, pod(1))));
    assert_eq!(wrong, [true, false, false]);
}

#[test]
fn a_connection_is_dead_only_while_its_endpoint_is_unlisted() {
    let dead = |world: &World, by| {
        let to = |number| flow(Tcp, lan(1), NODE_PORT, pod(number));
        [1, 2, 9].map(|number| world.dead.is_dead(&to(number), &[lan(1)].into(), by))
    };
    for is_on in [false, true] {
        let mut world = World::new();
        world.routing.reset_dead_flows = is_on;
        world.set(1, Some(service(1)), &[(1, READY), (2, READY)]);
        let before = Instant::now() - std::time::Duration::from_millis(1);
        // The frontends go too, which is no reason to cut.
        world.set(1, Some(Service { ports: [].into(), ..service(1) }), &[(2, DEAD)]);
        assert_eq!(dead(&world, Instant::now()), [is_on, false, false]);
        assert_eq!(dead(&world, before), [false; 3]);
        world.set(1, Some(service(1)), &[(1, DEAD), (2, DEAD)]);
        assert_eq!(dead(&world, Instant::now()), [false; 3]);
        world.set(1, None, &[]);
        assert_eq!(dead(&world, Instant::now()), [is_on, is_on, false]);
        world.dead.clear(Instant::now());
        assert_eq!(world.dead.since(), None);
    }
}

#[test]
fn a_connection_is_followed_while_its_service_lacks_its_endpoint() {
    let (own, to) = ([lan(1)].into(), |number| flow(Tcp, lan(1), NODE_PORT, pod(number)));
    let unlisted = |world: &World| [1, 2].map(|it| world.unlisted.is_unlisted(&to(it), &own));
    let mut world = World::swept_with(&[(1, READY), (2, READY)]);
    world.set(1, Some(service(1)), &[(1, DEAD), (2, READY), (3, READY)]);
    assert_eq!(world.unlisted.since(), None);

    let before = Instant::now() - std::time::Duration::from_millis(1);
    world.set(1, Some(service(1)), &[(2, DEAD)]);
    world.unlisted.searched(before);
    world.unlisted.retain([].into_iter(), &own);
    assert!(world.unlisted.since().is_some(), "that search began too early");
    world.unlisted.searched(Instant::now());
    world.unlisted.retain([to(1).destination].into_iter(), &own);
    assert_eq!((world.unlisted.since(), world.unlisted.frontends()), (None, 1));
    assert_eq!(unlisted(&world), [true, false]);

    world.set(1, Some(service(1)), &[(1, DEAD), (2, DEAD)]);
    assert_eq!(unlisted(&world), [false, false]);
    world.set(1, Some(service(1)), &[(1, READY)]);
    world.restart();
    assert_eq!(unlisted(&world), [false, true]);
    world.set(1, Some(Service { delegated: true, ..service(1) }), &[]);
    assert_eq!(unlisted(&world), [false, false]);
    world.restart_and_remove(&[Destination::node_port(Family::V4, Tcp, NODE_PORT)]);
    assert_eq!(unlisted(&world), [true, true]);
}

#[test]
fn the_ports_of_a_range_that_pass_to_another_service_are_judged_by_its_slices() {
    let ranged = |number, ports: [u16; 2]| {
        let [first, last] = ports.map(|it| NonZeroU16::new(it).unwrap());
        let range = ServicePort { last_port: Some(last), ..ServicePort::new("", Tcp, first) };
        Some(Service { ports: [range].into(), external_ips: [lan(9)].into(), ..service(number) })
    };
    for is_reset_at_once in [false, true] {
        let mut world = World::new();
        world.routing.reset_dead_flows = is_reset_at_once;
        world.set(2, ranged(2, [10, 30]), &[(1, READY)]);
        world.set(2, None, &[]);
        world.set(3, ranged(3, [20, 25]), &[(1, READY)]);
        let is_doomed = |port| {
            let (flow, own) = (flow(Tcp, lan(9), port, Backend { port, ..pod(1) }), [].into());
            match is_reset_at_once {
                true => world.dead.is_dead(&flow, &own, Instant::now()),
                false => world.unlisted.is_unlisted(&flow, &own),
            }
        };
        assert_eq!([19, 20, 25, 26].map(is_doomed), [true, false, false, true]);
    }
}

#[test]
fn a_change_that_takes_nothing_away_needs_no_sweep() {
    let mut world = World::swept_with(&[(1, READY)]);
    world.set(1, Some(service(1)), &[(1, DRAINING), (2, READY), (3, DEAD)]);
    world.set(1, Some(service(1)), &[(1, DRAINING), (2, READY)]);
    assert_eq!(world.stale_flows.due().next(), None);
}

#[test]
fn a_node_port_is_only_on_the_nodes_node_port_addresses() {
    let mut world = World::swept_with(&[(1, READY)]);
    world.set(1, None, &[]);
    let wrong = [1, 2, 3].map(|host| world.is_stale(flow(Udp, lan(host), NODE_PORT, pod(1))));
    assert_eq!(wrong, [true, false, false]);
}

#[test]
fn a_frontend_that_opens_claims_only_flows_that_nobody_translates_or_answers() {
    let mut world = World::swept_with(&[(1, READY)]);
    world.primary = lan(2);
    world.set(
        2,
        Some(Service { external_ips: [pod(7).address].into(), ..service(2) }),
        &[(7, READY)],
    );
    let direct = |address, port| flow(Udp, address, port, Backend { address, port });
    for (address, port) in [(cluster_ip(2), PORT), (lan(2), NODE_PORT)] {
        assert!(world.is_stale(direct(address, port)));
        assert!(!world.is_stale(Flow { answered: true, ..direct(address, port) }));
        assert!(!world.is_stale(flow(Udp, address, port, pod(9))));
    }
    assert!(!world.is_stale(direct(pod(7).address, PORT)), "the endpoint is its own frontend");
}

#[test]
fn a_take_over_deletes_unknown_flows_but_not_those_of_another_proxy() {
    let mut world = World::swept_with(&[(1, READY)]);
    world.set(2, Some(Service { delegated: true, ..service(2) }), &[]);
    world.restart();
    world.set(4, Some(service(4)), &[(9, READY)]);
    assert!(!world.is_stale(to_pod(1)));
    let addresses = [cluster_ip(1), cluster_ip(2), cluster_ip(3), cluster_ip(4), lan(9)];
    let wrong = addresses.map(|address| world.is_stale(flow(Udp, address, PORT, pod(9))));
    assert_eq!(wrong, [true, false, true, false, false]);
}

#[test]
fn a_take_over_deletes_the_translated_flows_of_the_frontends_that_it_removes() {
    let mut world = World::new();
    let external = flow(Udp, lan(9), PORT, pod(1));
    let node_port = Destination::node_port(Family::V4, Udp, NODE_PORT);
    world.restart_and_remove(&[external.destination, node_port]);
    let own_address = Backend { address: lan(9), port: PORT };
    assert!(world.is_stale(external));
    assert!(!world.is_stale(Flow { backend: own_address, ..external }));
    assert!(!world.is_stale(flow(Udp, lan(8), PORT, pod(1))));

    world.set(2, Some(Service { external_ips: [lan(9)].into(), ..service(2) }), &[(1, READY)]);
    assert!(!world.is_stale(external), "the frontend is back, with this endpoint");
    let wrong = [1, 3].map(|host| world.is_stale(flow(Udp, lan(host), NODE_PORT, pod(1))));
    assert_eq!(wrong, [true, false]);
}

#[test]
fn source_ranges_end_the_unanswered_flows_of_those_they_shut_out() {
    let open = Service { load_balancer_ips: [lan(9)].into(), ..service(1) };
    let guarded = Service { source_ranges: Some([lan(101).into()].into()), ..open.clone() };
    let outsider = flow(Udp, lan(9), PORT, pod(1));
    let (insider, answered) =
        (Flow { client: lan(101), ..outsider }, Flow { answered: true, ..outsider });
    let verdicts =
        |world: &World| [outsider, insider, answered, to_pod(1)].map(|it| world.is_stale(it));
    let mut world = World::new();
    world.set(1, Some(open.clone()), &[(1, READY)]);
    world.clear(world.stale_flows.epoch());

    world.set(1, Some(guarded.clone()), &[(1, READY)]);
    assert_eq!(verdicts(&world), [true, false, false, false]);
    world.clear(world.stale_flows.epoch());
    world.set(1, Some(guarded), &[(1, READY), (2, READY)]);
    assert_eq!(world.stale_flows.due().next(), None);
    world.restart();
    assert_eq!(verdicts(&world), [true, false, false, false]);
    world.set(1, Some(open), &[(1, READY)]);
    assert_eq!(verdicts(&world), [false; 4]);
}

#[test]
fn what_is_committed_during_a_sweep_stays_pending() {
    let mut world = World::swept_with(&[(1, READY), (2, READY)]);
    world.set(1, Some(service(1)), &[(2, READY)]);
    let begun = world.stale_flows.epoch();
    world.set(1, Some(service(1)), &[]);
    world.clear(begun);
    assert_eq!([1, 2].map(|pod| world.is_stale(to_pod(pod))), [false, true]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    /// Three Services compete for one external IP, and every route that ever exists gets a flow.
    #[test]
    fn sweeps_leave_exactly_the_flows_whose_endpoint_serves(
        steps in prop::collection::vec(
            (
                1..4u8,
                prop::option::weighted(0.8, any::<bool>()),
                prop::collection::vec((1..5u8, prop::sample::select(&[READY, DRAINING, DEAD][..])), 0..4),
                0..4u8,
            ),
            1..20,
        ),
    ) {
        let mut world = World::new();
        let (mut flows, mut live, mut begun) = (Vec::new(), Vec::new(), Epoch::default());
        for (number, external, pods, then) in steps {
            let external_ips = |has: bool| has.then_some(lan(9)).into_iter().collect();
            let edit = |has| Service { external_ips: external_ips(has), ..service(number) };
            world.set(number, external.map(edit), &pods);
            live.clear();
            for port in world.planner.plans().iter().flat_map(|it| it.1.select(Family::V4)) {
                for to in port.frontends.iter().map(|it| it.destination) {
                    let address = if to.is_node_port() { lan(1) } else { to.address };
                    let alive = port.candidates.iter().filter(|it| it.conditions != DEAD);
                    live.extend(alive.map(|it| flow(to.protocol, address, to.port, it.backend)));
                }
            }
            prop_assert!(!live.iter().any(|&flow| world.is_stale(flow)));
            flows.extend(&live);
            for to in flows.iter().filter(|&&it| world.is_stale(it)).map(|it| it.destination) {
                let ports = world.stale_flows.ports(Sweep::of(to), 2);
                prop_assert!(ports.is_some_and(|it| it.contains(&to.port)));
            }
            match then {
                0 => {
                    begun = world.stale_flows.epoch();
                    flows.retain(|&flow| !world.is_stale(flow));
                }
                1 => world.clear(begun),
                _ => {}
            }
        }
        flows.retain(|&flow| !world.is_stale(flow));
        prop_assert!(flows.iter().all(|flow| live.contains(flow)));
        world.clear(world.stale_flows.epoch());
        prop_assert_eq!(world.stale_flows.due().next(), None);
    }
}

#[test]
fn an_endpoint_that_is_back_in_the_slices_is_not_reset_before_that_is_committed() {
    let mut world = World::new();
    world.routing.reset_dead_flows = true;
    world.set(1, Some(service(1)), &[(1, READY)]);
    let plan = world.planner.plans()[0].1.clone();
    let latest = Snapshot { service: Some(plan.service.clone()), slices: plan.slices.clone() };
    world.set(1, Some(service(1)), &[(1, READY), (2, READY)]);
    world.set(1, Some(service(1)), &[]);

    let by = Instant::now();
    world.dead.postpone_listed(|_| latest.clone(), by + std::time::Duration::from_secs(1));
    let is_dead =
        |it| world.dead.is_dead(&flow(Tcp, cluster_ip(1), PORT, pod(it)), &BTreeSet::new(), by);
    assert_eq!([1, 2].map(is_dead), [false, true]);
}

#[test]
fn a_sweep_is_narrowed_only_to_a_few_known_ports() {
    let sweep = Sweep { protocol: Udp, family: Family::V4 };
    let mut world = World::swept_with(&[(1, READY)]);
    world.set(1, Some(service(1)), &[]);
    assert_eq!(world.stale_flows.ports(sweep, 2), Some([PORT, NODE_PORT].into()));
    assert_eq!(world.stale_flows.ports(sweep, 1), None);
    // A Service that was deleted meanwhile may have had any port.
    world.restart();
    assert_eq!(world.stale_flows.ports(sweep, 2), None);
}
