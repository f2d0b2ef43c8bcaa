//! The order in which the annotations apply, how close the slots come to it, and hashing.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::tests::{DRAINING, READY, STARTING, backend, ejected, port};
use super::*;
use crate::{Balancing, Conditions};

#[derive(Clone, Copy, Debug)]
struct Member {
    conditions: Conditions,
    is_ejected: bool,
    weighting: Weighting,
}

fn ready(group: u8, weight: u16) -> Member {
    let weighting = Weighting { group, weight, ..Weighting::default() };
    Member { conditions: READY, is_ejected: false, weighting }
}

/// The groups have these percentages, and the group after them has the rest.
fn weighted(percents: &[u16], members: &[Member]) -> PortPlan {
    let states = members.iter().map(|it| (it.conditions, ejected().filter(|_| it.is_ejected)));
    let mut port = port(&Vec::from_iter(states));
    port.candidates.iter_mut().zip(members).for_each(|(it, of)| it.weighting = of.weighting);
    let group = |percent| SplitGroup { prefix: "".into(), basis_points: percent * 100 };
    let split = percents.iter().map(group).collect();
    PortPlan { balancing: Some(Balancing { split, ..Balancing::default() }.into()), ..port }
}

fn shares_of(distribution: &Distribution) -> BTreeMap<Backend, f64> {
    distribution.backends().iter().copied().zip(distribution.shares()).collect()
}

/// The part of the slots that clients can meet.
fn in_use(table: &[Backend]) -> &[Backend] {
    &table[hashing::Tier::last(table.len()).start as usize..]
}

fn hashed(backends: impl IntoIterator<Item = usize>) -> Vec<Backend> {
    let backends = Vec::from_iter(backends.into_iter().map(backend));
    hashing::table(&backends, &vec![1; backends.len()], &Groups::ONE, usize::MAX)
}

/// The table for endpoints in these `groups`, of which the one with the index `gone` is not ready.
fn split_and_hashed(percents: &[u16], groups: &[u8], gone: Option<usize>) -> Vec<Backend> {
    let mut members = Vec::from_iter(groups.iter().map(|&it| ready(it, 1)));
    gone.into_iter().for_each(|it| members[it].conditions = STARTING);
    let port = PortPlan { balance: Balance::SourceHash, ..weighted(percents, &members) };
    let distribution = port.distribution(Policy::Cluster).unwrap();
    distribution.hash_table().map_or(vec![distribution.backends()[0]; 1024], |it| it.to_vec())
}

/// The part of the other endpoints' clients that has moved.
fn moved(with: &[Backend], without: &[Backend], endpoint: Backend) -> f64 {
    let fine = in_use(with).len();
    let at = |table: &[Backend], slot: usize| in_use(table)[slot * in_use(table).len() / fine];
    let others = (0..fine).filter(|&slot| at(with, slot) != endpoint);
    let moved = others.clone().filter(|&slot| at(with, slot) != at(without, slot));
    moved.count() as f64 / others.count() as f64
}

#[test]
fn a_group_has_its_part_however_many_pods_it_has() {
    for (canaries, others) in [(1, 1), (1, 300), (300, 1), (7, 13), (3000, 2000)] {
        let members = [vec![ready(0, 1); canaries], vec![ready(1, 1); others]].concat();
        let counts = weighted(&[1], &members).distribution(Policy::Cluster).unwrap().slot_counts();
        let sum = |counts: &[usize]| counts.iter().sum::<usize>() as f64;
        let part = sum(&counts[..canaries]) / sum(&counts);
        assert!((0.0096..0.0104).contains(&part), "{part} for {canaries} and {others}");
    }
}

#[test]
fn a_step_of_a_ramp_adds_one_slot() {
    for tenths in 1..Weighting::FULL {
        let mut members = [ready(0, 3); 3];
        members[1].weighting.tenths = tenths;
        let counts = weighted(&[], &members).distribution(Policy::Cluster).unwrap().slot_counts();
        assert_eq!(counts, [10, tenths.into(), 10]);
    }
}

#[test]
fn a_service_with_many_frontends_gets_a_coarser_table_that_has_every_endpoint() {
    let backends = Vec::from_iter((0..200).map(backend));
    for (most_slots, length) in [(1, 1024), (21_503, 5120), (21_504, 21_504)] {
        let table = hashing::table(&backends, &[1; 200], &Groups::ONE, most_slots);
        assert_eq!(table.len(), length);
        assert!(backends.iter().all(|it| in_use(&table).contains(it)));
    }
}

/// Nodes of different releases must agree, so these numbers may never change.
#[test]
fn every_release_gives_a_client_the_same_endpoint() {
    let digest = |table: Vec<Backend>| {
        crate::jhash(Vec::from_iter(table.iter().map(Backend::to_string)).concat().as_bytes(), 0)
    };
    let weighted = hashing::table(&[0, 1, 2].map(backend), &[1, 5, 20], &Groups::ONE, usize::MAX);
    let digests = [hashed(0..10), hashed(0..50), hashed(0..200), weighted].map(digest);
    assert_eq!(digests, [182659150, 2336225132, 1572789280, 2182887480]);
    let split = split_and_hashed(&[5, 20, 10], &[0, 3, 3, 2, 0, 3], None);
    assert_eq!(digest(split), 597115433);

    let slot =
        |balance, client: &str, length| hashing::slot(balance, client.parse().unwrap(), length);
    let slots = [
        slot(Balance::SourceHash, "192.0.2.1:1", 1024),
        slot(Balance::SourceHash, "[2001:db8::1]:1", 21_504),
        slot(Balance::FlowHash, "192.0.2.1:40000", 1024),
    ];
    assert_eq!(slots, [194, 19850, 591]);
}

#[test]
fn few_clients_move_at_the_sizes_where_a_bound_or_the_table_changes() {
    for count in [2, 3, 31, 32, 33, 34, 74, 100, 101, 128, 129, 130, 324, 1025] {
        let gone = count / 2;
        let (with, without) = (hashed(0..count), hashed((0..count).filter(|&it| it != gone)));
        let moved = moved(&with, &without, backend(gone));
        assert!(moved <= 0.05, "{moved} of the clients of {count} endpoints");
    }
}

#[test]
fn endpoints_that_share_an_address_keep_their_clients_when_one_goes() {
    let all = [11211, 11212, 11213].map(|port| Backend { port, ..backend(0) });
    let table = |of: &[Backend]| hashing::table(of, &vec![1; of.len()], &Groups::ONE, usize::MAX);
    let moved = moved(&table(&all), &table(&all[1..]), all[0]);
    assert!(moved <= 0.05, "{moved}");
}

fn any_member() -> impl Strategy<Value = Member> {
    let conditions = prop::sample::select(vec![READY, READY, READY, DRAINING, STARTING]);
    let weighting = (0..3_u8, prop_oneof![3 => Just(10), 1 => 1..10_u8], 0..5_u16)
        .prop_map(|(group, tenths, weight)| Weighting { group, tenths, weight });
    (conditions, prop::bool::weighted(0.2), weighting).prop_map(
        |(conditions, is_ejected, weighting)| Member { conditions, is_ejected, weighting },
    )
}

fn any_percents() -> impl Strategy<Value = [u16; 2]> {
    [prop::sample::select(vec![0, 1, 5, 50]), prop::sample::select(vec![0, 1, 20, 50])]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    /// This restates "The order" in docs/balancing.md.
    #[test]
    fn the_shares_follow_the_documented_order(
        percents in any_percents(),
        members in prop::collection::vec(any_member(), 0..9),
        policy in prop::sample::select(vec![Policy::Cluster, Policy::Local]),
    ) {
        let part = |it: &Member| f64::from([percents[0], percents[1], 100 - percents[0] - percents[1]][usize::from(it.weighting.group)]);
        let mut left = Vec::from_iter(members.iter().enumerate());
        left.retain(|(index, it)| it.conditions != STARTING && (policy == Policy::Cluster || index % 2 == 0));
        let distribution = weighted(&percents, &members).distribution(policy);
        prop_assert_eq!(distribution.is_some(), !left.is_empty(), "no annotation makes a Service fail");
        let Some(distribution) = distribution else { return Ok(()) };

        let preferences: [&dyn Fn(&Member) -> bool; 3] = [
            &|it| !it.is_ejected,
            &|it| it.conditions.ready,
            &|it| it.weighting.weight > 0 && part(it) > 0.0,
        ];
        for is_preferred in preferences {
            if left.iter().any(|(_, it)| is_preferred(it)) {
                left.retain(|(_, it)| is_preferred(it));
            }
        }
        let weight = |it: &Member| f64::from(it.weighting.weight.max(1)) * f64::from(it.weighting.tenths);
        let within_group = |it: &Member| {
            let group = left.iter().filter(|(_, other)| other.weighting.group == it.weighting.group);
            part(it).max(0.01) * weight(it) / group.map(|(_, other)| weight(other)).sum::<f64>()
        };
        let total: f64 = left.iter().map(|(_, it)| within_group(it)).sum();
        let shares = shares_of(&distribution);
        prop_assert_eq!(shares.len(), left.len());
        for (index, member) in &left {
            prop_assert!((shares[&backend(*index)] - within_group(member) / total).abs() < 1e-6);
        }
    }

    #[test]
    fn slots_hashing_and_the_relay_keep_each_share_of_a_percent_within_a_tenth(
        percents in any_percents(),
        members in prop::collection::vec(any_member(), 1..40),
    ) {
        let port = PortPlan { balance: Balance::SourceHash, ..weighted(&percents, &members) };
        let Some(distribution) = port.distribution(Policy::Cluster) else { return Ok(()) };
        let counts = distribution.slot_counts();
        let draws = Vec::from_iter((0..4000_u64).map(|it| {
            let total: u64 = distribution.weights.values().iter().sum();
            distribution.weights.draw((u128::from(it) * u128::from(total) / 4000) as u64)
        }));
        for (index, (backend, share)) in shares_of(&distribution).into_iter().enumerate() {
            let mut parts = vec![
                counts[index] as f64 / counts.iter().sum::<usize>() as f64,
                draws.iter().filter(|&&it| it == index).count() as f64 / 4000.0,
            ];
            parts.extend(distribution.hash_table().map(|table| {
                table.iter().filter(|&&it| it == backend).count() as f64 / table.len() as f64
            }));
            prop_assert!(share < 0.01 || parts.iter().all(|it| (it / share - 1.0).abs() < 0.1), "{share}: {parts:?}");
        }
    }

    #[test]
    fn hashing_gives_each_group_its_part_and_keeps_its_clients_there(
        percents in [prop::sample::select(vec![1, 5, 20, 40]), prop::sample::select(vec![1, 2, 50])],
        groups in prop::collection::vec(0..3_u8, 2..40),
        gone: prop::sample::Index,
    ) {
        let (gone, parts) = (gone.index(groups.len()), [percents[0], percents[1], 100 - percents[0] - percents[1]]);
        let [with, without] = [None, Some(gone)].map(|it| split_and_hashed(&percents, &groups, it));
        let group_of = BTreeMap::from_iter((0..).map(backend).zip(groups.iter().copied()));
        let present = Vec::from_iter((0..3).zip(parts).filter(|it| groups.contains(&it.0)));
        for &(group, part) in &present {
            let due = f64::from(part) / f64::from(present.iter().map(|it| it.1).sum::<u16>());
            let slots = in_use(&with).iter().filter(|it| group_of[it] == group).count();
            let share = slots as f64 / in_use(&with).len() as f64;
            prop_assert!((share / due - 1.0).abs() < 0.1, "{share} for {due}");
        }
        let moved = moved(&with, &without, backend(gone));
        let others = in_use(&with).iter().filter(|&&it| it != backend(gone)).count();
        let of_all = moved * others as f64 / in_use(&with).len() as f64;
        prop_assert!(moved <= 0.05 || of_all <= 0.01, "{moved} of {others} slots");
    }

    #[test]
    fn an_endpoint_that_comes_or_goes_moves_few_clients_of_the_others(
        endpoints in prop::collection::btree_set(0..60_000_usize, 2..130),
        gone: prop::sample::Index,
    ) {
        let gone = *gone.get(&Vec::from_iter(endpoints.iter().copied()));
        let without = hashed(endpoints.iter().copied().filter(|&it| it != gone));
        let moved = moved(&hashed(endpoints), &without, backend(gone));
        prop_assert!(moved <= 0.05, "{moved}");
    }
}
