mod world;

use std::net::SocketAddr;
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use sluice_model::FailureCause::{self, Refused, Unanswered, Unreachable};
use sluice_model::Protocol::{self, Tcp, Udp};

use self::world::{Client, Server, World, backend};
use crate::{Limit, MAX_ATTEMPTS};

const SECOND: Duration = Duration::from_secs(1);

fn remote(count: usize) -> Vec<Server> {
    vec![Server::default(); count]
}

/// A world in which one client has been served for a while.
fn running(protocol: Protocol, servers: Vec<Server>) -> World {
    let mut world = World::new(protocol, 80, servers);
    world.run(SECOND);
    world
}

fn client(port: u16) -> SocketAddr {
    SocketAddr::new([192, 168, 0, 0].into(), port)
}

#[test]
fn an_endpoint_that_flaps_stays_out_ever_longer_until_it_has_been_steady() {
    let mut world = running(Tcp, remote(2));
    let episode = |world: &mut World| {
        world.servers[0].fault = Some(Refused);
        world.time_until_out(&[0]);
        world.servers[0].fault = None;
        let seconds = world.time_until_out(&[]).as_secs();
        world.run(SECOND);
        seconds
    };
    assert_eq!([(); 4].map(|()| episode(&mut world)), [1, 10, 20, 40]);
    world.run(61 * SECOND);
    assert_eq!(episode(&mut world), 1);
}

#[test]
fn a_new_pod_on_the_same_address_has_no_history() {
    let mut world = running(Tcp, remote(2));
    for pod in ["second", "third"] {
        world.servers[0].fault = Some(Refused);
        assert!(world.time_until_out(&[0]) < SECOND);
        world.servers[0] = Server { pod, ..Server::default() };
        world.sync();
        assert_eq!(world.out(), [0; 0]);
        world.run(SECOND);
    }
    world.servers[0].fault = Some(Refused);
    world.time_until_out(&[0]);
    world.servers[0].fault = None;
    assert!(world.time_until_out(&[]) < 2 * SECOND);
}

#[test]
fn a_handshake_of_two_seconds_is_left_alone() {
    for slow in [1, 3] {
        let mut world = running(Tcp, remote(3));
        world.servers[..slow].iter_mut().for_each(|it| it.delay = 2 * SECOND);
        world.run(2 * SECOND + SECOND / 4);
        assert_eq!(world.reassigned, []);
        world.run(20 * SECOND);
        assert_eq!(world.ejections, 0);
    }
}

#[test]
fn a_node_that_is_cut_off_ejects_nothing() {
    let mut world = running(Tcp, remote(4));
    world.servers.iter_mut().for_each(|it| it.fault = Some(Unanswered));
    world.run(30 * SECOND);
    assert_eq!(world.ejections, 0);
}

#[test]
fn an_attempt_is_taken_from_an_endpoint_once_unless_its_client_is_pinned_to_a_healthy_one() {
    for (mut world, expected) in
        [(running(Tcp, remote(2)), 1), (running(Tcp, remote(2)).with_affinity(), 0)]
    {
        for seconds in [1, 2, 3, 4, 7] {
            world.report(0, Unanswered, client(1), world.now + seconds * SECOND);
        }
        world.run(10 * SECOND);
        assert_eq!(
            Vec::from_iter(world.reassigned.iter().map(|it| it.backend)),
            vec![backend(0); expected]
        );
    }
}

#[test]
fn one_unanswered_udp_flow_counts_only_for_dns() {
    for (port, expected) in [(53, 1), (8125, 0)] {
        let mut world = World::new(Udp, port, remote(2));
        world.clients = vec![Client { has_one_flow: true, ..Client::default() }; 2];
        world.run(SECOND);
        world.servers[0].fault = Some(Unanswered);
        world.run(4 * SECOND);
        assert_eq!(world.ejections, expected, "port {port}");
    }
}

#[test]
fn an_answer_that_a_stalled_daemon_has_missed_ejects_nothing() {
    let mut world = World::new(Udp, 53, remote(2));
    world.clients.clear();
    world.report(0, Unanswered, client(1), world.now);
    world.run(SECOND / 10);
    world.answer(0);
    world.stall(3 * SECOND);
    world.answer(1);
    world.run(SECOND);
    world.answer(0);
    world.run(5 * SECOND);
    assert_eq!(world.ejections, 0);
}

#[test]
fn a_flood_of_reports_causes_few_probes() {
    let mut world = running(Tcp, remote(2));
    (0..10_000).for_each(|it| {
        world.report(0, Refused, client(it), world.now + u32::from(it) * SECOND / 1000)
    });
    world.run(10 * SECOND);
    assert!((1..=60).contains(&world.probes), "{}", world.probes);
}

/// The rules have no other way to tell the live endpoint from those that no client has tried.
#[test]
fn retries_go_to_the_endpoint_that_has_answered_for_as_long_as_another_is_failing() {
    let mut servers = vec![Server { fault: Some(Unanswered), ..Server::default() }; 5];
    servers[4] = Server { is_local: true, ..Server::default() };
    let mut world = World::new(Tcp, 80, servers);
    world.clients = vec![Client { has_one_flow: true, ..Client::default() }];
    world.serve(client(0).ip());
    world.run(SECOND / 100);
    world.clients.clear();
    world.time_until_out(&[0]);
    for _ in 0..100 {
        world.run(SECOND / 5);
        assert_eq!(world.retry_after(0), Some(4));
    }
}

/// A client's last try comes a second after its first.
#[test]
fn a_few_live_endpoints_among_a_thousand_are_found_within_a_second() {
    for live in [100..228, 970..1000] {
        let server =
            |it| Server { fault: (!live.contains(&it)).then_some(Refused), ..Server::default() };
        let mut world = World::new(Tcp, 80, (0..1000).map(server).collect());
        world.clients.clear();
        world.report(500, Refused, client(1), world.now);
        world.run(SECOND * 3 / 4);
        assert!(world.retry_after(500).is_some_and(|it| live.contains(&it)), "{live:?}");
    }
}

#[test]
fn an_attempt_stays_with_a_slow_endpoint_if_all_the_others_refuse() {
    let mut world = World::new(Tcp, 80, remote(2));
    (world.servers[0].fault, world.servers[1].fault) = (Some(Unanswered), Some(Refused));
    world.clients.clear();
    world.report(0, Unanswered, client(1), world.now);
    world.run(3 * SECOND);
    assert_eq!(world.reassigned, []);
}

#[test]
fn one_slow_or_lost_dns_query_ejects_nothing() {
    let mut world = World::new(Udp, 53, remote(2));
    world.clients.clear();
    // A resolver asks for both families at once.
    (1..=2).for_each(|port| world.report(0, Unanswered, client(port), world.now));
    for _ in 0..10 {
        world.run(SECOND / 2);
        world.answer(1);
    }
    assert_eq!(world.ejections, 0);
}

#[test]
fn a_policy_of_one_busy_pod_that_rejects_a_client_and_the_node_ejects_nothing() {
    let mut world = World::new(Tcp, 80, remote(2));
    world.clients.clear();
    world.servers[0].fault = Some(Refused);
    for _ in 0..50 {
        world.answer(0);
        world.run(SECOND / 50);
        world.report(0, Refused, client(1), world.now);
        world.run(SECOND / 10);
    }
    assert_eq!(world.ejections, 0);
}

/// The node's own endpoint goes on answering, so the others are ejected.
#[test]
fn the_first_endpoint_to_return_after_an_outage_brings_the_others_back() {
    let mut servers = remote(4);
    servers[0].is_local = true;
    let mut world = running(Udp, servers);
    for server in 1..4 {
        world.servers[server].fault = Some(Unanswered);
        world.run(4 * SECOND);
    }
    world.run(40 * SECOND);
    world.servers.iter_mut().for_each(|it| it.fault = None);
    while world.out().len() == 3 {
        world.run(SECOND / 10);
    }
    assert!(world.time_until_out(&[]) < SECOND);
}

#[test]
fn a_full_table_of_attempts_is_reported_until_it_has_room() {
    let mut world = World::new(Tcp, 80, remote(2));
    world.clients.clear();
    (0..MAX_ATTEMPTS as u16).for_each(|it| world.report(0, Unanswered, client(it), world.now));
    world.run(SECOND);
    assert_eq!(world.detector.limit_reached(), Some(Limit::Attempts));
    world.run(22 * SECOND);
    assert_eq!(world.detector.limit_reached(), None);
}

fn any_cause() -> impl Strategy<Value = FailureCause> {
    prop::sample::select(&FailureCause::ALL)
}

fn any_servers() -> impl Strategy<Value = Vec<Server>> {
    prop::collection::vec(
        any::<bool>().prop_map(|is_local| Server { is_local, ..Server::default() }),
        2..8,
    )
}

/// A policy drops a probe, or rejects it with an ICMP error.
fn any_probe_policy() -> impl Strategy<Value = Option<FailureCause>> {
    prop::sample::select(&[None, Some(Unanswered), Some(Unreachable)])
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_report_ejects_an_endpoint_that_answers_probes(
        servers in any_servers(),
        has_clients: bool,
        reports in prop::collection::vec((0..8_usize, any_cause(), 0..5000_u64, 0..9_u16), 1..60),
    ) {
        let mut world = running(Tcp, servers);
        world.clients.truncate(has_clients.into());
        for (server, cause, millis, port) in reports {
            world.report(server, cause, client(port), world.now + Duration::from_millis(millis));
        }
        world.run(12 * SECOND);
        prop_assert_eq!(world.ejections, 0);
    }

    #[test]
    fn a_client_that_a_policy_denies_ejects_nothing(
        protocol in prop::sample::select(&[Tcp, Udp]),
        servers in any_servers(),
        denied in any_cause(),
        probes_denied in any_probe_policy(),
        has_other_client: bool,
    ) {
        let mut world = World::new(protocol, 53, servers);
        world.probes_denied = probes_denied;
        world.clients.truncate(has_other_client.into());
        world.clients.push(Client { denied: Some(denied), ..Client::default() });
        world.run(12 * SECOND);
        prop_assert_eq!(world.ejections, 0);
    }

    #[test]
    fn exactly_the_dead_are_ejected_in_time_and_return_and_then_all_is_forgotten(
        protocol in prop::sample::select(&[Tcp, Udp]),
        servers in any_servers(),
        dead in prop::collection::btree_set(1..8_usize, 1..7),
        fault in any_cause(),
        probes_denied in any_probe_policy(),
        outage in 0..45_u32,
    ) {
        let dead = Vec::from_iter(dead.into_iter().filter(|&it| it < servers.len()));
        let shows_probes = (0..servers.len()).any(|it| !servers[it].is_local && !dead.contains(&it));
        let mut world = running(protocol, servers);
        world.probes_denied = probes_denied;
        dead.iter().for_each(|&it| world.servers[it].fault = Some(fault));
        let limit = match (protocol, fault, probes_denied) {
            (Tcp, Refused, None) if shows_probes => SECOND / 3,
            (Tcp, ..) => 3 * SECOND,
            _ => 7 * SECOND / 2,
        };
        prop_assert!(world.time_until_out(&dead) <= limit);
        world.run(outage * SECOND);
        prop_assert_eq!((world.out(), world.ejections), (dead.clone(), dead.len()));

        world.servers.iter_mut().for_each(|it| it.fault = None);
        prop_assert!(world.time_until_out(&[]) <= 20 * SECOND);
        world.clients.clear();
        world.run(62 * SECOND);
        prop_assert_eq!((world.ejections, world.detector.poll_timeout()), (dead.len(), None));
    }
}
