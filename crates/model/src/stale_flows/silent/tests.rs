use std::net::{IpAddr, Ipv4Addr};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::Delivery::{Acknowledged, Offloaded, Outstanding};
use super::*;

const BACKEND: Backend = Backend { address: IpAddr::V4(Ipv4Addr::new(10, 244, 0, 1)), port: 80 };
const PERIOD: Duration = Duration::from_millis(500);

const QUIET: PacketCounts = PacketCounts { sent: 0, received: 0 };
const UNANSWERED: PacketCounts = PacketCounts { sent: 1, received: 0 };
const ANSWERED: PacketCounts = PacketCounts { sent: 1, received: 1 };

/// One endpoint, and rules that count its packets while they are asked to.
struct World {
    endpoints: SilentEndpoints,
    counts: HashMap<Backend, PacketCounts>,
    now: Instant,
}

impl World {
    fn new() -> Self {
        Self { endpoints: SilentEndpoints::default(), counts: HashMap::new(), now: Instant::now() }
    }

    /// Lets one period pass with these `packets`, and returns the indices of the dead connections.
    fn step(&mut self, packets: PacketCounts, connections: &[Delivery]) -> Vec<u16> {
        self.now += PERIOD;
        for counts in self.counts.values_mut() {
            counts.sent += packets.sent;
            counts.received += packets.received;
        }
        let samples = (0..).zip(connections).map(|(port, &delivery)| {
            let (client, server) = (([10, 0, 0, 1], port).into(), ([10, 96, 0, 1], 80).into());
            ConnectionSample { id: ConnectionId { client, server }, backend: BACKEND, delivery }
        });
        let Resets { counted, dead } = self.endpoints.sample(samples, &self.counts, self.now);
        let counts = |it| (it, self.counts.get(&it).copied().unwrap_or_default());
        self.counts = counted.into_iter().map(counts).collect();
        dead.iter().map(|it| it.client.port()).collect()
    }

    /// The number of steps until a connection is dead, if that happens within a minute.
    fn steps_to_reset(&mut self, packets: PacketCounts, connections: &[Delivery]) -> Option<u32> {
        (1..=120).find(|_| !self.step(packets, connections).is_empty())
    }
}

#[test]
fn the_stalled_connections_of_a_silent_endpoint_are_reset_until_it_answers() {
    let mut world = World::new();
    assert_eq!(world.steps_to_reset(UNANSWERED, &[Outstanding, Acknowledged]), Some(7));
    assert_eq!(world.step(UNANSWERED, &[Outstanding, Outstanding]), [0]);
    assert_eq!(world.step(UNANSWERED, &[Outstanding, Outstanding]), [0, 1]);
    assert!(world.step(ANSWERED, &[Outstanding, Outstanding]).is_empty());
    assert!(world.counts.is_empty());
}

#[test]
fn without_evidence_nothing_is_reset() {
    for (packets, connections) in [
        (ANSWERED, &[Outstanding][..]),
        (QUIET, &[Outstanding]),
        (UNANSWERED, &[Acknowledged]),
        (UNANSWERED, &[Outstanding, Offloaded]),
    ] {
        let steps = World::new().steps_to_reset(packets, connections);
        assert_eq!(steps, None, "{packets:?} {connections:?}");
    }
}

#[test]
fn counting_ends_soon_after_the_last_stalled_connection() {
    let mut world = World::new();
    world.steps_to_reset(UNANSWERED, &[Outstanding, Acknowledged]).unwrap();
    let is_uncounted = |_: &u32| {
        world.step(QUIET, &[Acknowledged]);
        world.counts.is_empty()
    };
    assert_eq!((1..100).find(is_uncounted), Some(10));
}

#[test]
fn a_busy_endpoint_is_seldom_counted_and_its_end_is_still_noticed() {
    let mut world = World::new();
    let is_counted = |_: &u32| {
        world.step(ANSWERED, &[Outstanding]);
        !world.counts.is_empty()
    };
    assert!((0..1000).filter(is_counted).count() < 40);
    assert!(world.steps_to_reset(UNANSWERED, &[Outstanding]).is_some_and(|steps| steps < 40));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_reset_follows_only_a_packet_that_went_unanswered_for_the_whole_silence(
        steps in prop::collection::vec(
            (
                prop_oneof![4 => Just(QUIET), 4 => Just(UNANSWERED), 1 => Just(ANSWERED)],
                prop::array::uniform3(
                    prop_oneof![30 => Just(Outstanding), 20 => Just(Acknowledged), 1 => Just(Offloaded)],
                ),
            ),
            1..100,
        ),
    ) {
        let (mut world, mut asked_at) = (World::new(), None);
        for (packets, connections) in steps {
            let dead = world.step(packets, &connections);
            if packets == ANSWERED || connections.contains(&Offloaded) {
                asked_at = None;
            } else if packets == UNANSWERED {
                asked_at.get_or_insert(world.now);
            }
            for index in dead {
                prop_assert_eq!(connections[usize::from(index)], Outstanding);
                prop_assert!(asked_at.is_some_and(|at| at + SILENCE <= world.now));
            }
        }
    }
}
