//! The compiler: from a Service's plan to what each of its frontends needs.

use std::net::IpAddr;
use std::num::{NonZeroU16, NonZeroU32};
use std::sync::Arc;

use ipnet::IpNet;
use sluice_model::{
    Backend, Candidate, Distribution, Family, Frontend, Name, Place, Plan, PortPlan, Protocol,
    ServicePort,
};
use sluice_netfilter::nft::Verdict;

use crate::compile::elements::FrontendElements;
use crate::layout::chain::Chain;
use crate::layout::pin::pins;
use crate::layout::route::{Choice, Route};
use crate::layout::set::{FrontendKey, Scope, Set};
use crate::layout::slots::{SizeClass, arrange};

/// The most that `nft` takes in a comment, and that leaves room in a chain's name.
const LONGEST_TEXT: usize = 128;

/// A Service port. Two that differ must differ in [`identifier`](Self::identifier), or one would
/// give up the other's chains. So the port's name is not part of it.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct PortId {
    pub(crate) service: Name,
    protocol: Protocol,
    number: NonZeroU16,
}

impl PortId {
    pub(crate) fn new(service: &Name, port: &ServicePort) -> Arc<Self> {
        Arc::new(Self { service: service.clone(), protocol: port.protocol, number: port.port })
    }

    pub(crate) fn placeholder() -> Arc<Self> {
        let (protocol, number) = (Protocol::Tcp, NonZeroU16::MIN);
        Arc::new(Self { service: Name::new("", ""), protocol, number })
    }

    /// Part of the names of its chains and its map. Decoding admits only names that this leaves
    /// as they are.
    pub(crate) fn identifier(&self) -> String {
        format!("{}/{}/{}", plain(self.service.as_str()), self.protocol, self.number)
    }
}

/// Text that `nft` reads as part of one word.
fn plain(text: &str) -> String {
    let is_plain = |it: char| it.is_ascii_alphanumeric() || "-./".contains(it);
    text.chars().map(|it| if is_plain(it) { it } else { '_' }).take(LONGEST_TEXT).collect()
}

/// Whether `comment` is that of a frontend of `service`.
pub(crate) fn comment_names(comment: &str, service: &Name) -> bool {
    comment.split(':').next() == Some(&plain(service.as_str()))
}

/// All that the table has for one frontend.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct CompiledFrontend {
    pub(crate) port: Arc<PortId>,
    port_name: Box<str>,
    action: Action,
    /// The endpoints of each scope, by slot.
    slots: [Box<[Backend]>; 2],
    affinity: Option<NonZeroU32>,
    allowed_sources: Option<Box<[IpNet]>>,
    is_counted: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Action {
    /// No endpoint anywhere.
    Reject,
    /// None on this node, under the internal policy Local.
    Drop,
    Route(Route),
}

impl CompiledFrontend {
    /// Endpoints keep the slots that they have in `held`, as far as they can.
    pub(crate) fn new(
        plan: &Plan,
        (id, port): (&Arc<PortId>, &PortPlan),
        frontend: Frontend,
        elements: &FrontendElements,
    ) -> Self {
        let path = plan.path(frontend.kind);
        let shares = [Some(path.main_policy()), path.outside_policy()]
            .map(|policy| port.distribution(policy?));
        let [main, local] =
            shares.each_ref().map(|it| it.as_ref().map_or(&[][..], Distribution::backends));
        let action = match (port.verdict(path.main_policy()), SizeClass::of(main.len())) {
            (sluice_model::Verdict::Reject, _) => Action::Reject,
            (sluice_model::Verdict::Drop, _) | (_, None) => Action::Drop,
            (sluice_model::Verdict::Forward, Some(class)) => {
                let (keyed_by, local) =
                    (FrontendKey::of(frontend.destination), SizeClass::of(local.len()));
                Action::Route(Route { keyed_by, path, local, class })
            }
        };
        Self {
            port: id.clone(),
            port_name: port.port.name.clone(),
            action,
            slots: [arrange(&elements.slots[0], main), arrange(&elements.slots[1], local)],
            affinity: plan.service.affinity,
            allowed_sources: plan.allowed_sources(frontend).map(Vec::into_boxed_slice),
            is_counted: plan.host().service_metrics,
        }
    }

    pub(crate) fn slot_count(&self, scope: Scope) -> usize {
        self.slots[scope as usize].len()
    }

    /// The chains that it needs, each after those that it calls.
    pub(crate) fn chains(&self) -> Vec<Chain> {
        let mut chains = Vec::from_iter(self.record_pin());
        if let Action::Route(route) = self.action {
            chains.extend(route.pickers(Choice::Random));
            if self.affinity.is_some() {
                chains.extend(route.pickers(Choice::Pinned));
                chains.extend([Choice::Random, Choice::Pinned].map(|it| Chain::Route(route, it)));
            }
        }
        chains.extend(self.first_chain());
        chains
    }

    /// Its elements.
    pub(crate) fn elements(&self) -> FrontendElements {
        let verdict = self.first_chain().map_or(Verdict::Drop, |it| Verdict::Jump(it.name()));
        let numbered = |slots: &[Backend]| (0..).zip(slots.iter().copied()).collect();
        let pinned = |slots| if self.affinity.is_some() { pins(slots) } else { Vec::new() };
        FrontendElements {
            verdict: Some((verdict, Some(self.comment()))),
            record_pin: self.record_pin().map(|chain| (Verdict::Goto(chain.name()), None)),
            slots: self.slots.each_ref().map(|slots| numbered(slots)),
            pins: self.slots.each_ref().map(|slots| pinned(slots)),
            counted: [self.is_counted; 2],
            restricted: self.allowed_sources.is_some(),
            allowed_sources: [self.allowed_sources.as_deref().unwrap_or_default(); 2]
                .map(Vec::from),
        }
    }

    fn comment(&self) -> String {
        let mut comment = plain(self.port.service.as_str());
        if !self.port_name.is_empty() && comment.len() + 1 + self.port_name.len() <= LONGEST_TEXT {
            comment.extend([":", &plain(&self.port_name)]);
        }
        comment
    }

    fn first_chain(&self) -> Option<Chain> {
        match (self.action, self.affinity) {
            (Action::Drop, _) => self.is_counted.then_some(Chain::NoLocalEndpoints),
            (Action::Reject, _) => Some(Chain::NoEndpoints),
            (Action::Route(route), None) => Some(Chain::Route(route, Choice::Random)),
            (Action::Route(route), Some(_)) => Some(Chain::Sticky(self.port.clone(), route)),
        }
    }

    fn record_pin(&self) -> Option<Chain> {
        Some(Chain::RecordPin(self.port.clone(), self.affinity?))
    }
}

/// A member of one of the sets of addresses, which Services may share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum SharedAddress {
    ClusterIp(IpAddr),
    Delegated(IpAddr),
    Hairpin(IpAddr),
    Local(IpAddr),
}

impl SharedAddress {
    /// Those of one Service, sorted. Endpoints count in any state, so that a change of state
    /// writes nothing here.
    pub(crate) fn of(plan: &Plan, family: Family, ports: &[PortPlan]) -> Vec<Self> {
        let own = if plan.service.delegated { Self::Delegated } else { Self::ClusterIp };
        let mut all: Vec<_> = (ports.iter().flat_map(|port| &port.candidates))
            .filter(|candidate| candidate.node != Place::Elsewhere)
            .flat_map(|&Candidate { backend: Backend { address, .. }, node, .. }| {
                let is_gated = node == Place::Here && plan.host().drain_port.is_some();
                [Self::Hairpin(address)].into_iter().chain(is_gated.then_some(Self::Local(address)))
            })
            .chain(plan.service.cluster_ips[family].map(own))
            .collect();
        all.sort_unstable();
        all.dedup();
        all
    }

    pub(crate) fn set_and_address(self) -> (Set, IpAddr) {
        match self {
            Self::ClusterIp(address) => (Set::ClusterIps, address),
            Self::Delegated(address) => (Set::DelegatedIps, address),
            Self::Hairpin(address) => (Set::Hairpins, address),
            Self::Local(address) => (Set::LocalEndpoints, address),
        }
    }
}
