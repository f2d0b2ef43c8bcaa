//! What happens to a frontend's connections: who is let in, who is masqueraded, and which of its
//! endpoints serve whom. Frontends that are alike in this share a chain.

use std::fmt;

use sluice_model::{Clause, Clients, Family, Host, PodMatch, TrafficPath};
use sluice_netfilter::nft::Compare::{Is, IsNot};

use crate::layout::chain::Chain;
use crate::layout::counters::count_refusal;
use crate::layout::set::{FrontendKey, RangeCopy, Scope, Set};
use crate::layout::slots::SizeClass;
use crate::layout::statement::Statement::{self, *};
use crate::layout::statement::{End, Rule};

/// The way of a frontend that has endpoints.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Route {
    pub(crate) keyed_by: FrontendKey,
    pub(crate) path: TrafficPath,
    /// The class of the endpoints for clients from outside, if they have some of their own.
    pub(crate) local: Option<SizeClass>,
    /// The class of its main endpoints.
    pub(crate) class: SizeClass,
}

/// How an endpoint is chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Choice {
    Random,
    /// By the packet's pin. The chain returns if that endpoint is not in use.
    Pinned,
}

impl Route {
    /// The chains in which it ends.
    pub(crate) fn pickers(self, choice: Choice) -> impl Iterator<Item = Chain> {
        [Some(self.main(choice)), self.local(choice)].into_iter().flatten()
    }

    pub(crate) fn rules(self, choice: Choice, host: &Host, family: Family) -> Vec<Rule> {
        let pods = host.stacks[family].pods.as_ref();
        let mut rules = Vec::new();
        match self.path {
            TrafficPath::Internal => {}
            TrafficPath::InternalLocal => {
                rules.extend(host.drain_port.map(|_| vec![NoteArrival(self.keyed_by)]))
            }
            _ => rules.extend(if self.keyed_by == FrontendKey::Address {
                guard(host)
            } else {
                Vec::new()
            }),
        }
        for Clause { clients, masquerade, policy } in self.path.clauses(host, family) {
            for mut rule in client_tests(clients, pods) {
                rule.extend(masquerade.then_some(Mark(host.masquerade_bit)));
                if policy == Some(self.path.main_policy()) {
                    rule.push(Goto(self.main(choice)));
                } else if policy.is_some() {
                    // Noting can fail, which ends a rule, so each has its own.
                    rules.extend([
                        vec![NoteSender(self.keyed_by)],
                        vec![NoteArrival(self.keyed_by)],
                    ]);
                    let Some(picker) = self.local(choice) else {
                        rule.push(Drop);
                        rules.extend(count_refusal(host, &[self.keyed_by], rule));
                        continue;
                    };
                    rule.push(Goto(picker));
                }
                rules.push(rule);
            }
        }
        rules
    }

    fn main(self, choice: Choice) -> Chain {
        self.picker(choice, Scope::Main, self.class)
    }

    fn local(self, choice: Choice) -> Option<Chain> {
        Some(self.picker(choice, Scope::Local, self.local?))
    }

    fn picker(self, choice: Choice, scope: Scope, class: SizeClass) -> Chain {
        match choice {
            Choice::Random => Chain::Pick(self.keyed_by, scope, class),
            Choice::Pinned => Chain::PickPinned(self.keyed_by, scope),
        }
    }
}

/// Drops what a frontend's source ranges do not allow.
pub(crate) fn guard(host: &Host) -> Vec<Rule> {
    let [early, late] =
        [RangeCopy::First, RangeCopy::Second].map(|it| In(IsNot, Set::AllowedSources(it)));
    count_refusal(host, &[FrontendKey::Address], vec![In(Is, Set::Restricted), early, late, Drop])
}

/// The starts of the rules that together take `clients`.
fn client_tests(clients: Clients, pods: Option<&PodMatch>) -> Vec<Rule> {
    let tests = |is_pod| pods.map(|pods| pod_tests(pods, is_pod)).unwrap_or_default();
    match clients {
        Clients::All => vec![Vec::new()],
        Clients::Pods => tests(true).into_iter().map(|test| vec![test]).collect(),
        Clients::NotPods => vec![tests(false)],
        Clients::Node => vec![vec![OnNode(End::Source, Is)]],
    }
}

/// Tests of which any shows a pod, or else tests that together show that it is not one.
fn pod_tests(pods: &PodMatch, is_pod: bool) -> Vec<Statement> {
    let sense = if is_pod { Is } else { IsNot };
    match pods {
        PodMatch::Source(ranges) => {
            ranges.iter().map(|&range| Within(End::Source, sense, range)).collect()
        }
        PodMatch::Interface(name) => vec![Interface(sense, name.clone())],
        PodMatch::InterfacePrefix(name) => vec![InterfacePrefix(sense, name.clone())],
    }
}

/// Part of a chain's name.
impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let class = self.class.size();
        let keyed_by = if self.keyed_by == FrontendKey::Address { "external" } else { "nodeport" };
        match self.path {
            TrafficPath::Internal => write!(f, "cluster-ip-{class}"),
            TrafficPath::InternalLocal => write!(f, "cluster-ip-local-{class}"),
            TrafficPath::External => write!(f, "{keyed_by}-{class}"),
            TrafficPath::ExternalLocal => {
                write!(f, "{keyed_by}-{class}-local-{}", self.local.map_or(0, SizeClass::size))
            }
        }
    }
}
