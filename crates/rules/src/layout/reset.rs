//! The table that counts the packets of endpoints which may have vanished, and resets their
//! connections. Every packet passes its chains, so it exists only while it has elements.

use std::net::SocketAddr;

use sluice_model::{Backend, ConnectionId, Family, Resets};
use sluice_netfilter::nft::{self, Element, Operation};

use super::chain::Chain;
use super::field::*;
use super::key::{FrontendKey, Packer, Unpacker};
use super::netlink::lower;
use super::rules::reset_silent_endpoints;
use super::set::Set;
use super::table::table;

/// The sets of a [`ResetTable`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum ResetSet {
    /// Endpoints, each with a counter of the packets that clients send to it.
    Sent,
    /// The same endpoints, each with a counter of the packets that come from it.
    Received,
    /// The connections to reset, by the header of a client's packet before its translation.
    Dead,
}

impl ResetSet {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Sent => "sent",
            Self::Received => "received",
            Self::Dead => "dead",
        }
    }

    pub(crate) fn key(self) -> Vec<Field> {
        match self {
            Self::Sent => vec![CT_REPLY_SADDR, CT_REPLY_SPORT],
            // By the header, since the resets that we send are replies too, but from the frontend.
            Self::Received => vec![IP_SADDR, TH_SPORT],
            Self::Dead => vec![IP_SADDR, TH_SPORT, IP_DADDR, TH_DPORT],
        }
    }
}

/// The table that carries out one family's part of [`Resets`].
#[derive(Clone, Copy, Debug)]
pub struct ResetTable(pub Family);

impl ResetTable {
    /// Its name and family.
    pub fn id(self) -> nft::Table {
        nft::Table { name: "sluice-reset", ..table(self.0) }
    }

    /// Whether `resets` has any work for it.
    pub fn is_needed(self, resets: &Resets) -> bool {
        resets.counted.iter().any(|it| Family::of(it.address) == self.0)
    }

    /// The operations that give a new table its sets and chains.
    pub fn layout(self) -> Vec<Operation> {
        let sets = [ResetSet::Sent, ResetSet::Received, ResetSet::Dead]
            .map(|set| Operation::AddSet(Set::Reset(set).declare(self.0)));
        let chains = [Chain::ResetPrerouting, Chain::ResetOutput].map(|chain| {
            let rules = lower(&reset_silent_endpoints(), self.0);
            [
                Operation::AddChain(chain.name(), chain.hook()),
                Operation::SetRules(chain.name(), rules),
            ]
        });
        sets.into_iter().chain(chains.into_iter().flatten()).collect()
    }

    /// The operations that change its elements from `old` to `new`. They can be cut anywhere: an
    /// endpoint's answers are counted whenever the packets to it are.
    pub fn changes(self, old: &Resets, new: &Resets) -> Vec<Operation> {
        let removed = self.only_in(old, new).into_iter().rev();
        let removed = removed.map(|(set, it)| Operation::DeleteElement(set.name().into(), it));
        let added = self.only_in(new, old).into_iter();
        removed.chain(added.map(|(set, it)| Operation::AddElement(set.name().into(), it))).collect()
    }

    /// The names of the sets that count the packets to endpoints, and from them.
    pub fn counter_sets(self) -> [&'static str; 2] {
        [ResetSet::Sent, ResetSet::Received].map(ResetSet::name)
    }

    /// The endpoint and the count in an element of one of those sets.
    pub fn read_counter(self, element: &Element) -> Option<(Backend, u64)> {
        Some((
            Unpacker { family: self.0, rest: &element.key }.backend(FrontendKey::Address)?,
            element.packets?,
        ))
    }

    fn only_in(self, resets: &Resets, other: &Resets) -> Vec<(ResetSet, Element)> {
        let end = |it: SocketAddr| Packer::backend(Backend { address: it.ip(), port: it.port() }).0;
        let counted = (resets.counted.difference(&other.counted))
            .filter(|it| Family::of(it.address) == self.0)
            .flat_map(|&it| {
                [ResetSet::Received, ResetSet::Sent].map(|set| (set, Packer::backend(it).0))
            });
        let dead = (resets.dead.difference(&other.dead))
            .filter(|it| Family::of(it.server.ip()) == self.0)
            .map(|&ConnectionId { client, server }| {
                (ResetSet::Dead, end(client).into_iter().chain(end(server)).collect())
            });
        counted.chain(dead).map(|(set, key)| (set, Element { key, ..Element::default() })).collect()
    }
}
