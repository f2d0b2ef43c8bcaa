//! Compiles one frontend of a Service's plan.

use std::cell::OnceCell;
use std::num::NonZeroU32;
use std::sync::Arc;

use ipnet::IpNet;
use sluice_model::{Backend, Destination, Distribution, Frontend, Name, Plan, Policy, PortPlan};
use sluice_netfilter::nft;

use super::elements::FrontendElements;
use super::slots::{arrange, without_slot};
use crate::layout::affinity::PinMap;
use crate::layout::chain::{Chain, Choice, Route};
use crate::layout::dispatch::NumberKind;
use crate::layout::key::{FrontendKey, LONGEST_TEXT, PortId, Scope, sanitize};
use crate::layout::pin::{pin_at, pins};
use crate::layout::slots::Picker;

/// Whether `comment` is that of a frontend of `service`.
pub(crate) fn comment_names(comment: &str, service: &Name) -> bool {
    comment.split(':').next() == Some(&sanitize(service.as_str()))
}

/// The compact form of a frontend, from which its chains and elements are derived.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct CompiledFrontend {
    pub(crate) port: Arc<PortId>,
    port_name: Box<str>,
    action: Action,
    /// The endpoints of each scope, by slot.
    slots: [Arc<[Backend]>; 2],
    /// With affinity, those whose share is too small for a slot, if there are any. They keep their clients.
    slotless: Option<Box<[Vec<Backend>; 2]>>,
    /// For each scope, the pin of an endpoint that has failed and the endpoint to try next.
    alternatives: [Box<[(u32, Backend)]>; 2],
    /// Whether there is another endpoint to turn to when one fails.
    has_failover: bool,
    /// Where the pins of its clients are, and for how many seconds.
    affinity: Option<(PinMap, NonZeroU32)>,
    allowed_sources: Option<Box<[IpNet]>>,
    is_counted: bool,
    /// For each kind, the number of what it [names](Self::named). The table assigns them.
    pub(crate) numbers: [Option<NonZeroU32>; 3],
}

/// A Service port, with what the table has decided for it.
pub(crate) struct PortContext<'a> {
    pub(crate) plan: &'a Plan,
    pub(crate) port: &'a PortPlan,
    pub(crate) id: Arc<PortId>,
    /// `None` without session affinity.
    pub(crate) pin_map: Option<PinMap>,
    /// For each policy. Its frontends share the work, and a hash table's memory.
    pub(crate) shares: [OnceCell<Option<Distribution>>; 2],
}

impl PortContext<'_> {
    fn shares(&self, policy: Policy) -> Option<&Distribution> {
        self.shares[policy as usize].get_or_init(|| self.port.distribution(policy)).as_ref()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Action {
    /// The Service has no endpoint.
    Reject(FrontendKey),
    /// The internal policy is Local, and this node has no endpoint.
    Drop(FrontendKey),
    Route(Route),
}

impl CompiledFrontend {
    /// Endpoints keep the slots that they have in `elements`, as far as they can.
    pub(crate) fn new(
        context: &PortContext<'_>,
        frontend: Frontend,
        elements: &FrontendElements,
    ) -> Self {
        let PortContext { plan, port, id, pin_map, .. } = context;
        let (to, path) = (frontend.destination, port.path(frontend.kind));
        let shares =
            [Some(path.main_policy()), path.outside_policy()].map(|it| context.shares(it?));
        let slots = [0, 1].map(|scope| {
            shares[scope].map(|it| arrange(&elements.slots[scope], it)).unwrap_or_default()
        });
        let [main, local] =
            [0, 1].map(|scope| Some(Picker::of(shares[scope]?.balance(), slots[scope].len())));
        let keyed_by = FrontendKey::of(to);
        let refused_by = if to.is_range() { keyed_by } else { FrontendKey::Address };
        let action = match (port.verdict(path.main_policy()), main) {
            (sluice_model::Verdict::Reject, _) => Action::Reject(refused_by),
            (sluice_model::Verdict::Drop, _) | (_, None) => Action::Drop(refused_by),
            (sluice_model::Verdict::Forward, Some(main)) => {
                Action::Route(Route { keyed_by, path, local, main })
            }
        };
        let alternatives = [0, 1].map(|scope| {
            let pairs = shares[scope].iter().flat_map(|it| it.alternatives(&slots[scope]));
            let mut pairs = Vec::from_iter(pairs.map(|(failed, next)| (pin_at(to, failed), next)));
            pairs.sort_unstable();
            pairs.dedup_by_key(|(pin, _)| *pin);
            pairs.into_boxed_slice()
        });
        let slotless = [0, 1].map(|scope| {
            let pinned = shares[scope].filter(|_| pin_map.is_some());
            pinned.map(|it| without_slot(&slots[scope], it)).unwrap_or_default()
        });
        Self {
            slotless: slotless.iter().any(|it| !it.is_empty()).then(|| slotless.into()),
            has_failover: port.has_failover
                && shares.into_iter().flatten().any(Distribution::has_choice),
            alternatives,
            port: id.clone(),
            port_name: port.port.name.clone(),
            action,
            slots,
            affinity: pin_map.clone().zip(plan.service.affinity),
            allowed_sources: (plan.allowed_sources(frontend))
                .filter(|ranges| ranges.iter().all(|it| it.prefix_len() > 0))
                .map(Vec::into_boxed_slice),
            numbers: [None; 3],
            is_counted: plan.host().service_metrics,
        }
    }

    pub(crate) fn slot_count(&self, scope: Scope) -> usize {
        self.slots[scope as usize].len()
    }

    /// The chains that the frontend needs, each after those that it calls.
    pub(crate) fn chains(&self) -> Vec<Chain> {
        let load_pin = self.affinity.as_ref().map(|(map, _)| Chain::LoadPin(map.clone()));
        let mut chains = Vec::from_iter(load_pin.into_iter().chain(self.record_pin()));
        if let Action::Route(route) = self.action {
            chains.extend(route.pickers(Choice::Slot).flat_map(Chain::with_draws));
            if self.affinity.is_some() && route.keyed_by == FrontendKey::Range {
                chains.extend(Scope::BOTH.map(|it| Chain::PickPinned(FrontendKey::Range, it)));
                chains.extend(route.pickers(Choice::Pinned));
            } else if self.affinity.is_some() {
                chains.extend(route.pickers(Choice::Pinned));
                chains.extend([Choice::Slot, Choice::Pinned].map(|it| Chain::Route(route, it)));
            }
        }
        chains.push(self.first_chain());
        chains
    }

    /// Whether the two need the same chains, sets and numbers.
    pub(crate) fn needs_same_as(&self, other: &Self) -> bool {
        (&self.port, self.action, &self.affinity) == (&other.port, other.action, &other.affinity)
            && self.prefix_lengths().eq(other.prefix_lengths())
    }

    /// The chain or the port for which the frontend needs a number of this kind.
    pub(crate) fn named(&self, kind: NumberKind) -> Option<nft::Name> {
        match kind {
            NumberKind::Route => Some(self.first_chain().name()),
            NumberKind::Recorder => self.record_pin().map(|chain| chain.name()),
            NumberKind::Port => matches!(self.affinity, Some((PinMap::Shared, _)))
                .then(|| self.port.identifier().into()),
        }
    }

    /// The prefix length of each of its source ranges.
    pub(crate) fn prefix_lengths(&self) -> impl Iterator<Item = u8> {
        self.allowed_sources.iter().flatten().map(IpNet::prefix_len)
    }

    /// `to` is its destination.
    pub(crate) fn elements(&self, to: Destination) -> FrontendElements {
        let numbered = |slots: &[Backend]| (0..).zip(slots.iter().copied()).collect();
        let pinned = |scope: usize| {
            let slotless = self.slotless.as_ref().map_or(&[][..], |it| &it[scope]);
            self.affinity.as_ref().map(|_| pins(to, &[&self.slots[scope], slotless].concat()))
        };
        FrontendElements {
            numbers: self.numbers.map(|it| it.map(NonZeroU32::get)),
            comment: Some(self.comment()),
            slots: self.slots.each_ref().map(|slots| numbered(slots)),
            pins: [0, 1].map(|scope| pinned(scope).unwrap_or_default()),
            alternatives: self.alternatives.each_ref().map(|it| it.to_vec()),
            has_failover: self.has_failover,
            counted: [self.is_counted; 2],
            restricted: self.allowed_sources.is_some(),
            allowed_sources: self.allowed_sources.as_deref().unwrap_or_default().into(),
        }
    }

    fn comment(&self) -> String {
        let mut comment = sanitize(self.port.service.as_str());
        if !self.port_name.is_empty() && comment.len() + 1 + self.port_name.len() <= LONGEST_TEXT {
            comment.extend([":", &sanitize(&self.port_name)]);
        }
        comment
    }

    fn first_chain(&self) -> Chain {
        match (self.action, &self.affinity) {
            (Action::Drop(keyed_by), _) => Chain::NoLocalEndpoints(keyed_by),
            (Action::Reject(keyed_by), _) => Chain::NoEndpoints(keyed_by),
            (Action::Route(route), None) => Chain::Route(route, Choice::Slot),
            (Action::Route(route), Some((PinMap::Ranges, _))) => {
                Chain::Route(route, Choice::Pinned)
            }
            (Action::Route(route), Some((map, _))) => Chain::Sticky(map.clone(), route),
        }
    }

    fn record_pin(&self) -> Option<Chain> {
        self.affinity.clone().map(|(map, seconds)| Chain::RecordPin(map, seconds))
    }
}
