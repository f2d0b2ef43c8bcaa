//! The way of one kind of client through one frontend.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::{Circumstances, Client, Verdict};
use crate::{
    Basis, Candidate, Family, Frontend, Place, Plan, PodMatch, Policy, PortPlan, Selection, Stack,
};

/// What one kind of client meets.
#[derive(Debug, Serialize, Deserialize)]
pub struct Route {
    /// Who connects.
    pub client: Client,
    /// The policy that applies to this client.
    pub policy: Policy,
    /// What becomes of the connection.
    pub verdict: Verdict,
    /// Why, in words.
    pub reason: String,
    /// Whether the endpoint sees the node's address. One that reaches itself always does.
    pub masquerade: bool,
    /// Every listed endpoint.
    pub endpoints: Vec<EndpointUse>,
}

/// Whether an endpoint takes new connections.
#[derive(Debug, Serialize, Deserialize)]
pub struct EndpointUse {
    /// Its address and port.
    pub address: SocketAddr,
    /// Whether it is in use.
    pub used: bool,
    /// Why, in words.
    pub reason: String,
}

impl Client {
    /// What the source may be. An address does not tell by which interface it comes in.
    pub(super) fn possible(stack: &Stack, given: Circumstances<'_>) -> &'static [Self] {
        match (given.source, &stack.pods) {
            (None, None) => &[Self::Node, Self::Outside],
            (None, Some(_)) => &[Self::Pod, Self::Node, Self::Outside],
            (Some(ip), _) if ip.is_loopback() => &[Self::Node],
            (Some(ip), Some(PodMatch::Source(pods))) if pods.iter().any(|it| it.contains(&ip)) => {
                &[Self::Pod]
            }
            (Some(ip), _) if given.node_addresses.contains(&ip) => &[Self::Node],
            (Some(_), None | Some(PodMatch::Source(_))) => &[Self::Outside],
            (Some(_), Some(_)) => &[Self::Pod, Self::Outside],
        }
    }
}

impl Route {
    pub(super) fn new(
        plan: &Plan,
        port: &PortPlan,
        frontend: Frontend,
        client: Client,
        source: Option<IpAddr>,
    ) -> Self {
        let family = Family::of(frontend.destination.address);
        let (policy, masquerade) = plan.path(frontend.kind).follow(client, plan.host(), family);
        let selection = port.selection(policy);
        let distribution = port.distribution(policy);
        let barred = (source.zip(plan.allowed_sources(frontend)))
            .is_some_and(|(ip, ranges)| !ranges.iter().any(|range| range.contains(&ip)));
        let (verdict, reason) = match port.verdict(policy) {
            _ if barred => (Verdict::Drop, "the source is not in loadBalancerSourceRanges".into()),
            Verdict::Reject => (Verdict::Reject, "no endpoint serves on any node".into()),
            verdict => (verdict, grounds(selection, policy)),
        };
        let judge = |candidate: &Candidate| {
            let backend = candidate.backend;
            let chosen = distribution.as_ref().is_some_and(|it| it.contains(backend));
            let reason = match chosen {
                false => objection(candidate, selection.basis, policy),
                true if barred => "closed to this source",
                true if source == Some(backend.address) => "the client itself, so masqueraded",
                true if candidate.conditions.ready => "ready",
                true => "terminating, but still serving",
            };
            let address = SocketAddr::new(backend.address, backend.port);
            EndpointUse { address, used: chosen && !barred, reason: reason.into() }
        };
        let endpoints = port.candidates.iter().map(judge).collect();
        let masquerade = masquerade && verdict == Verdict::Forward;
        Self { client, policy, verdict, reason, masquerade, endpoints }
    }
}

fn grounds(selection: &Selection, policy: Policy) -> String {
    let count = selection.backends.len();
    let scope = if policy == Policy::Local { " on this node" } else { "" };
    match selection.basis {
        Basis::Ready => format!("{count} ready{scope}"),
        Basis::NodeHints => format!("{count} ready and hinted for this node"),
        Basis::ZoneHints => format!("{count} ready and hinted for this node's zone"),
        Basis::Terminating => {
            format!("no ready endpoint{scope}: falling back to {count} terminating")
        }
        Basis::Nothing => format!("no endpoint serves{scope}"),
    }
}

/// Why a selection lacks `candidate`.
fn objection(candidate: &Candidate, basis: Basis, policy: Policy) -> &'static str {
    let state = candidate.conditions;
    match basis {
        _ if policy == Policy::Local && candidate.node != Place::Here => "not on this node",
        Basis::NodeHints if state.ready => "hinted for other nodes",
        Basis::ZoneHints if state.ready => "hinted for other zones",
        _ if state.terminating && state.serving => "terminating, while others are ready",
        _ if state.terminating => "terminating, and no longer serving",
        _ => "not ready",
    }
}
