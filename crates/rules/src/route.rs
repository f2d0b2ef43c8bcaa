//! What happens to a frontend's connections: who is let in, who is masqueraded, and which of its
//! endpoints serve whom. Frontends that are alike in this share a chain.

use std::fmt;

use sluice_model::{Family, Host, PodMatch};
use sluice_netfilter::nft::Compare::{Is, IsNot};

use crate::chain::Chain;
use crate::set::{Door, Scope, Set, Twin};
use crate::slots::Class;
use crate::statement::Statement::{self, *};
use crate::statement::{End, Rule};

/// The way of a frontend that has endpoints.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Route {
    pub(crate) door: Door,
    pub(crate) style: Style,
    /// The class of its main endpoints.
    pub(crate) class: Class,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Style {
    /// A ClusterIP under the policy Cluster.
    Internal,
    /// A ClusterIP under the policy Local. Its main endpoints are those on this node.
    InternalLocal,
    /// Any other frontend under the policy Cluster.
    External,
    /// Any other frontend under the policy Local, with the class of its endpoints on this node.
    ExternalLocal(Option<Class>),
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
    pub(crate) fn choosers(self, choice: Choice) -> impl Iterator<Item = Chain> {
        [Some(self.main(choice)), self.local(choice)].into_iter().flatten()
    }

    pub(crate) fn rules(self, choice: Choice, host: &Host, family: Family) -> Vec<Rule> {
        let (mark, main) = (Mark(host.masquerade_bit), Goto(self.main(choice)));
        let pods = host.stacks[family].pods.as_ref();
        let mut rules = Vec::new();
        match self.style {
            Style::Internal => {}
            Style::InternalLocal => {
                rules.extend(host.drain_port.map(|_| vec![NoteArrival(self.door)]))
            }
            _ => rules.extend((self.door == Door::Address).then(guard)),
        }
        match self.style {
            Style::Internal | Style::InternalLocal if !host.masquerade_all => {
                rules.extend(pods.map(|pods| [pod_tests(pods, false), vec![mark]].concat()));
                rules.push(vec![main]);
            }
            Style::Internal | Style::InternalLocal | Style::External => {
                rules.push(vec![mark, main])
            }
            Style::ExternalLocal(_) => {
                let from_pods = pods.into_iter().flat_map(|pods| pod_tests(pods, true));
                rules.extend(from_pods.map(|test| vec![test, main.clone()]));
                rules.push(vec![OnNode(End::Source, Is), mark, main]);
                // Noting can fail, which ends a rule, so each has its own.
                rules.extend([vec![NoteSender(self.door)], vec![NoteArrival(self.door)]]);
                rules.push(vec![self.local(choice).map_or(Drop, Goto)]);
            }
        }
        rules
    }

    fn main(self, choice: Choice) -> Chain {
        self.chooser(choice, Scope::Main, self.class)
    }

    fn local(self, choice: Choice) -> Option<Chain> {
        let Style::ExternalLocal(class) = self.style else { return None };
        Some(self.chooser(choice, Scope::Local, class?))
    }

    fn chooser(self, choice: Choice, scope: Scope, class: Class) -> Chain {
        match choice {
            Choice::Random => Chain::Pick(self.door, scope, class),
            Choice::Pinned => Chain::Recall(self.door, scope),
        }
    }
}

/// Drops what a frontend's source ranges do not allow.
pub(crate) fn guard() -> Rule {
    let [early, late] = [Twin::Early, Twin::Late].map(|it| In(IsNot, Set::AllowedSources(it)));
    vec![In(Is, Set::Restricted), early, late, Drop]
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
        let door = if self.door == Door::Address { "external" } else { "nodeport" };
        match self.style {
            Style::Internal => write!(f, "cluster-ip-{class}"),
            Style::InternalLocal => write!(f, "cluster-ip-local-{class}"),
            Style::External => write!(f, "{door}-{class}"),
            Style::ExternalLocal(local) => {
                write!(f, "{door}-{class}-local-{}", local.map_or(0, Class::size))
            }
        }
    }
}
