//! The one decision on a new connection that is not for a frontend: whether it is rejected, dropped,
//! redirected to the drain gate or left alone. The rules are a translation of these clauses, and
//! `explain` evaluates them.

use std::iter;
use std::num::NonZeroU16;

use ipnet::IpNet;

use crate::path::Client;
use crate::{Family, Host};

/// A point on a connection's way through the node at which clauses apply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The node sends the connection, and the frontends have not been looked up yet.
    BeforeLookup,
    /// The node sends the connection, and no frontend has matched.
    Sent,
    /// The connection comes from a pod or from outside, and no frontend has matched.
    Received,
    /// The connection is about to leave, and no other proxy has translated it either.
    Leaving,
}

/// What is done with the connections to some addresses. The first clause that matches decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AddressClause {
    /// The destinations that the clause matches.
    pub addresses: Addresses,
    /// If this is set, the clause matches only TCP to this port.
    pub tcp_port: Option<NonZeroU16>,
    /// Whether the node's own addresses are exempt, because a local program may listen on them.
    pub except_node_addresses: bool,
    /// What happens to a connection that matches.
    pub action: AddressAction,
}

/// The destinations of an [`AddressClause`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Addresses {
    /// The addresses of the endpoints on this node.
    LocalEndpoints,
    /// One of the node's pod CIDRs.
    PodCidr(IpNet),
    /// The ClusterIPs of the Services that sluice routes.
    ClusterIps,
    /// A ServiceCIDR, without the ClusterIPs of Services that are labelled for another proxy.
    NotDelegated(IpNet),
    /// The ClusterIPs in a ServiceCIDR whose Services are labelled for another proxy.
    Delegated(IpNet),
}

/// What an [`AddressClause`] does with a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressAction {
    /// Sends it to the drain gate.
    Redirect,
    /// Refuses it at once.
    Reject,
    /// Gives it no answer.
    Drop,
}

impl Stage {
    /// The clauses of this stage, in order.
    pub fn clauses(self, host: &Host, family: Family) -> Vec<AddressClause> {
        let stack = &host.stacks[family];
        let service_cidrs = stack.service_cidrs.iter().copied().filter(|_| host.drops_unallocated);
        let clause = |addresses, action| AddressClause {
            addresses,
            tcp_port: host.drain_port.filter(|_| action == AddressAction::Redirect),
            except_node_addresses: self == Self::Received,
            action,
        };
        match self {
            Self::BeforeLookup if host.drain_port.is_none() => Vec::new(),
            // The kubelet sends a pod's preStop hook to the pod's address.
            Self::BeforeLookup => iter::once(Addresses::LocalEndpoints)
                .chain(stack.pod_cidrs.iter().copied().map(Addresses::PodCidr))
                .map(|pods| clause(pods, AddressAction::Redirect))
                .collect(),
            Self::Sent | Self::Received => {
                iter::once(clause(Addresses::ClusterIps, AddressAction::Reject))
                    .chain(
                        service_cidrs
                            .map(|it| clause(Addresses::NotDelegated(it), AddressAction::Drop)),
                    )
                    .collect()
            }
            Self::Leaving => service_cidrs
                .map(|it| clause(Addresses::Delegated(it), AddressAction::Drop))
                .collect(),
        }
    }

    /// The stages that a connection from `client` passes, in order.
    pub(crate) fn passed_by(client: Client, is_to_node: bool) -> &'static [Self] {
        match client {
            Client::Node => &[Self::BeforeLookup, Self::Sent, Self::Leaving],
            Client::Pod | Client::Outside if is_to_node => &[Self::Received],
            Client::Pod | Client::Outside => &[Self::Received, Self::Leaving],
        }
    }
}
