//! Follows one kind of client through one frontend.

use std::net::SocketAddr;

use sluice_status::explain::{self as answer, EndpointUse, Route};

use super::{Context, ejection, shares};
use crate::path::Client;
use crate::{
    Balance, Basis, Candidate, Family, Frontend, Health, Place, Plan, PodMatch, Policy, PortPlan,
    Selection, Stack, TrafficPath, Verdict,
};

impl Client {
    /// The kinds of client that the source may be. Where pods are detected by their interface, an
    /// address leaves two possibilities.
    pub(super) fn possible(stack: &Stack, context: Context<'_>) -> &'static [Self] {
        match (context.source, &stack.pods) {
            (None, None) => &[Self::Node, Self::Outside],
            (None, Some(_)) => &[Self::Pod, Self::Node, Self::Outside],
            (Some(ip), _) if ip.is_loopback() => &[Self::Node],
            (Some(ip), Some(PodMatch::Source(pods))) if pods.iter().any(|it| it.contains(&ip)) => {
                &[Self::Pod]
            }
            (Some(ip), _) if context.node_addresses.contains(&ip) => &[Self::Node],
            (Some(_), None | Some(PodMatch::Source(_))) => &[Self::Outside],
            (Some(_), Some(_)) => &[Self::Pod, Self::Outside],
        }
    }
}

pub(super) fn route(
    plan: &Plan,
    port: &PortPlan,
    frontend: Frontend,
    client: Client,
    Context { source, source_port, now, .. }: Context<'_>,
) -> Route {
    let family = Family::of(frontend.destination.address);
    let path = port.path(frontend.kind);
    let (policy, masquerade) = path.follow(client, plan.host(), family);
    let selection = port.selection(policy);
    let distribution = port.distribution(policy);
    let is_denied = (source.zip(plan.allowed_sources(frontend)))
        .is_some_and(|(ip, ranges)| !ranges.iter().any(|range| range.contains(&ip)));
    let (verdict, reason) = match port.verdict(policy) {
        _ if is_denied => (Verdict::Drop, "the source is not in loadBalancerSourceRanges".into()),
        Verdict::Reject => (Verdict::Reject, "no node has a serving endpoint".into()),
        verdict if path == TrafficPath::ExternalOverflow && client == Client::Outside => {
            let overflow =
                "; this node has no ready endpoint, and the Service has sluice/local-overflow";
            (
                verdict,
                describe_selection(selection, policy)
                    + &describe_ejections(port, policy)
                    + overflow,
            )
        }
        verdict => {
            (verdict, describe_selection(selection, policy) + &describe_ejections(port, policy))
        }
    };
    let distribution = distribution.as_ref();
    let percentages = distribution.filter(|_| !is_denied).map(shares::percentages);
    let endpoint_use = |candidate: &Candidate| {
        let backend = candidate.backend;
        let chosen = distribution.is_some_and(|it| it.contains(backend));
        let (health, is_selected) = (port.health_of(candidate), selection.contains(backend));
        let reason = match (chosen, health.and_then(Health::ejection)) {
            (false, Some(it)) if is_selected => format!("ejected, because it {}", it.cause),
            (false, _) if port.is_unreachable(candidate) => {
                "ejected from another port, because it cannot be reached".into()
            }
            (false, _) if is_selected => shares::why_weightless(port, candidate),
            (false, _) => why_unused(candidate, selection.basis, policy).into(),
            _ if is_denied => "not reachable from this source".into(),
            _ if source == Some(backend.address) => {
                "the client itself, so the connection is masqueraded".into()
            }
            _ => why_used(candidate, health, is_selected) + &shares::describe(port, candidate),
        };
        let address = SocketAddr::new(backend.address, backend.port);
        let ejection = health.and_then(|it| ejection(it, now));
        let percent =
            Some(percentages.as_ref().and_then(|it| it.get(&backend)).map_or(0.0, |it| *it));
        EndpointUse { address, used: chosen && !is_denied, percent, reason, ejection }
    };
    let endpoints = port.candidates.iter().map(endpoint_use).collect();
    let masquerade = masquerade && verdict == Verdict::Forward;
    let client_port = source_port.or((port.balance == Balance::SourceHash).then_some(0));
    let hashed_to = (distribution.filter(|_| port.balance != Balance::Random && !is_denied))
        .zip(source.zip(client_port))
        .map(|(shares, client)| shares.choose(client.into(), 0))
        .map(|it| SocketAddr::new(it.address, it.port));
    let (client, policy, verdict) = (client.into(), policy.into(), verdict.into());
    Route { client, policy, verdict, reason, masquerade, hashed_to, endpoints }
}

/// Continues the description of the selection.
fn describe_ejections(port: &PortPlan, policy: Policy) -> String {
    let selection = port.selection(policy);
    let ejected = port
        .observed()
        .filter(|(it, health)| health.ejection().is_some() && selection.contains(it.backend));
    match ejected.count() {
        0 => String::new(),
        count => format!("; {count} of them ejected"),
    }
}

fn describe_selection(selection: &Selection, policy: Policy) -> String {
    let count = selection.backends.len();
    let scope = if policy == Policy::Local { " on this node" } else { "" };
    match selection.basis {
        Basis::Ready => format!("{count} ready{scope}"),
        Basis::NodeHints => format!("{count} ready, with a topology hint for this node"),
        Basis::ZoneHints => format!("{count} ready, with a topology hint for this node's zone"),
        Basis::Terminating => {
            format!("no ready endpoint{scope}: falling back to {count} terminating")
        }
        Basis::Nothing => format!("there is no serving endpoint{scope}"),
    }
}

/// Why `candidate` has a share of the connections.
fn why_used(candidate: &Candidate, health: Option<Health>, is_selected: bool) -> String {
    let state = if candidate.conditions.ready { "ready" } else { "terminating, but still serving" };
    let addition = match health {
        Some(Health::Ejected(_) | Health::AwaitingTrial(_)) => {
            "; used although it is ejected, because all the others are too"
        }
        _ if !is_selected => "; used because the preferred endpoints are ejected or have no share",
        Some(Health::OnTrial) => "; on trial after an ejection",
        Some(Health::Suspect) => "; under suspicion, so retries avoid it",
        Some(Health::Answering) | None => "",
    };
    format!("{state}{addition}")
}

/// Why a selection lacks `candidate`.
fn why_unused(candidate: &Candidate, basis: Basis, policy: Policy) -> &'static str {
    let state = candidate.conditions;
    match basis {
        _ if policy == Policy::Local && candidate.node != Place::Here => "not on this node",
        Basis::NodeHints if state.ready => "its topology hints name other nodes",
        Basis::ZoneHints if state.ready => "its topology hints name other zones",
        _ if state.terminating && state.serving => "terminating, while others are ready",
        _ if state.terminating => "terminating, and no longer serving",
        _ => "not ready",
    }
}

impl From<Client> for answer::Client {
    fn from(client: Client) -> Self {
        match client {
            Client::Pod => Self::Pod,
            Client::Node => Self::Node,
            Client::Outside => Self::Outside,
        }
    }
}

impl From<Policy> for answer::Policy {
    fn from(policy: Policy) -> Self {
        match policy {
            Policy::Cluster => Self::Cluster,
            Policy::Local => Self::Local,
        }
    }
}

impl From<Verdict> for answer::Verdict {
    fn from(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Forward => Self::Forward,
            Verdict::Reject => Self::Reject,
            Verdict::Drop => Self::Drop,
        }
    }
}
