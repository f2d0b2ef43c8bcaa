use std::num::NonZeroU16;
use std::time::Instant;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::{Conditions, Ejection, FailureCause, PodId, PortHealth, ServicePort};

pub(super) const READY: Conditions = Conditions { ready: true, serving: true, terminating: false };
pub(super) const DRAINING: Conditions =
    Conditions { ready: false, serving: true, terminating: true };
pub(super) const STARTING: Conditions =
    Conditions { ready: false, serving: false, terminating: false };

pub(super) fn backend(index: usize) -> Backend {
    Backend { address: [10, 0, (index >> 8) as u8, index as u8].into(), port: 1 }
}

pub(super) fn ejected() -> Option<Health> {
    let now = Instant::now();
    let cause = FailureCause::Refused;
    Some(Health::Ejected(Ejection { cause, since: now, not_before: now, until: now }))
}

/// The even endpoints are on this node.
pub(super) fn port(endpoints: &[(Conditions, Option<Health>)]) -> PortPlan {
    let candidates = Vec::from_iter(endpoints.iter().enumerate().map(|(index, it)| Candidate {
        backend: backend(index),
        pod: PodId::default(),
        conditions: it.0,
        node: if index % 2 == 0 { Place::Here } else { Place::Elsewhere },
        node_hint: Place::Unstated,
        zone_hint: Place::Unstated,
        weighting: Weighting::default(),
    }));
    let observed = endpoints.iter().enumerate();
    let health =
        observed.filter_map(|(index, it)| Some((backend(index), (PodId::default(), it.1?))));
    let (protocol, number) = (Protocol::Tcp, NonZeroU16::MIN);
    PortPlan {
        port: ServicePort {
            name: "".into(),
            protocol,
            port: number,
            last_port: None,
            node_port: None,
        },
        frontends: Vec::new(),
        cluster: Selection::cluster(&candidates),
        local: Selection::local(&candidates),
        candidates,
        has_failover: true,
        balance: Balance::Random,
        balancing: None,
        most_hashed_slots: usize::MAX,
        unreachable: Vec::new(),
        paths: [crate::TrafficPath::Internal; 2],
        health: Some(PortHealth(health.collect()).into()),
        upcoming: Vec::new(),
    }
}

fn shares(port: &PortPlan) -> Vec<Backend> {
    port.distribution(Policy::Cluster).unwrap().backends
}

#[test]
fn terminating_endpoints_follow_ejected_ones_and_then_ejection_counts_for_nothing() {
    let shares = |health: [_; 3]| {
        shares(&port(&[(READY, health[0]), (READY, health[1]), (DRAINING, health[2])]))
    };
    assert_eq!(shares([ejected(), None, None]), [backend(1)]);
    assert_eq!(shares([ejected(), ejected(), None]), [backend(2)]);
    assert_eq!(shares([ejected(); 3]), [backend(0), backend(1)]);
}

#[test]
fn an_ejection_ends_when_another_pod_has_the_address() {
    let mut port = port(&[(READY, ejected()), (READY, None)]);
    port.candidates[0].pod = PodId::new(["another"]);
    assert_eq!(shares(&port), [backend(0), backend(1)]);
}

#[test]
fn a_lone_endpoint_is_retried_only_if_a_successor_is_known() {
    let mut lone = port(&[(READY, None), (STARTING, None)]);
    let next = |port: &PortPlan| port.distribution(Policy::Cluster).unwrap().after(backend(0));
    assert_eq!(next(&lone), None);
    lone.upcoming = port(&[(DRAINING, None), (READY, None)]).candidates;
    assert_eq!(next(&lone), Some(backend(1)));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_retry_goes_to_another_endpoint_that_the_policy_allows(
        endpoints in prop::collection::vec((
            prop::sample::select(vec![READY, DRAINING, STARTING]),
            prop::sample::select(vec![None, ejected(), Some(Health::Suspect), Some(Health::Answering), Some(Health::OnTrial)]),
        ), 0..7),
        policy in prop::sample::select(vec![Policy::Cluster, Policy::Local]),
    ) {
        let port = port(&endpoints);
        let allowed = Vec::from_iter((0..endpoints.len())
            .filter(|&it| endpoints[it].0 != STARTING && (policy == Policy::Cluster || it % 2 == 0)));
        let Some(distribution) = port.distribution(policy) else {
            prop_assert!(allowed.is_empty());
            return Ok(());
        };
        let with = |wanted: fn(Option<Health>) -> bool| Vec::from_iter(allowed.iter().filter(|&&it| wanted(endpoints[it].1)).map(|&it| backend(it)));
        let usable = with(|it| it.and_then(Health::ejection).is_none());
        let answering = with(|it| it == Some(Health::Answering));
        for &failed in distribution.backends() {
            prop_assert!(usable.is_empty() || usable.contains(&failed));
            let next = distribution.after(failed);
            prop_assert_eq!(next.is_some(), allowed.len() > 1);
            prop_assert!(next.is_none_or(|it| it != failed && with(|_| true).contains(&it)));
            if !with(|it| it == Some(Health::Suspect)).contains(&failed) {
                continue;
            }
            let ready = |it: &[Backend]| Vec::from_iter(it.iter().copied().filter(|&it| port.candidate(it).unwrap().conditions.ready));
            let preferred = [ready(&answering), ready(&with(|it| it.is_none())), answering.clone()];
            if let Some(best) = preferred.iter().find(|it| !it.is_empty()) {
                prop_assert!(best.contains(&next.unwrap()));
            }
        }
    }
}
