//! Which frontend a connection meets.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::{Deref, DerefMut};

use crate::{Destination, Family, Host};

impl Host {
    /// The frontends that a connection to `to` may meet on a node with the addresses `own`, in the
    /// order in which the rules try them: the address itself, and then the NodePort.
    pub fn frontends_for(
        &self,
        to: Destination,
        own: &BTreeSet<IpAddr>,
    ) -> impl Iterator<Item = Destination> + Clone + use<> {
        let family = Family::of(to.address);
        let has_node_ports =
            own.contains(&to.address) && self.stacks[family].nodeports.contains(to.address);
        let node_port = Destination::node_port(family, to.protocol, to.port);
        [to].into_iter().chain(has_node_ports.then_some(node_port))
    }
}

/// A value for each of some [served](crate::Plan::served) destinations, which can be found from a
/// connection's destination.
#[derive(Debug)]
pub struct FrontendIndex<T>(BTreeMap<Destination, T>);

impl<T> FrontendIndex<T> {
    /// The value of the frontend that a connection to `to` meets.
    pub fn find(&self, to: Destination, host: &Host, own: &BTreeSet<IpAddr>) -> Option<&T> {
        self.find_all(to, host, own).next().map(|(_, value)| value)
    }

    /// The entries of that frontend. There are several if the index has kept port ranges that were
    /// in force at different times.
    pub fn find_all(
        &self,
        to: Destination,
        host: &Host,
        own: &BTreeSet<IpAddr>,
    ) -> impl Iterator<Item = (&Destination, &T)> + Clone + use<'_, T> {
        let at = |to: Destination| {
            let ranges = self.0.range(to.ranges_around()).filter(move |it| it.0.port <= to.port);
            self.0.get_key_value(&to).into_iter().chain(ranges)
        };
        let mut frontends = host.frontends_for(to, own).map(at);
        frontends.find(|found| found.clone().next().is_some()).into_iter().flatten()
    }

    /// The entries that have any port of `to`, each with the part of `to` that it has.
    pub(crate) fn overlapping(
        &self,
        to: Destination,
    ) -> impl Iterator<Item = (Destination, (&Destination, &T))> {
        let near = [to.ports_within(), to.ranges_around()].map(|it| self.0.range(it));
        near.into_iter().flatten().filter_map(move |entry| Some((to.overlap(*entry.0)?, entry)))
    }

    /// Removes the ports of `to`, and returns them with their values. A range keeps its other ports.
    pub(crate) fn cut_out(&mut self, to: Destination) -> Vec<(Destination, T)>
    where
        T: Clone,
    {
        let found = self.overlapping(to).map(|(part, (&key, value))| (part, key, value.clone()));
        let found = Vec::from_iter(found);
        let cut = |(part, key, value): (_, Destination, T)| {
            self.0.remove(&key);
            self.0.extend(key.without([to]).into_iter().map(|rest| (rest, value.clone())));
            (part, value)
        };
        found.into_iter().map(cut).collect()
    }
}

impl<T> Default for FrontendIndex<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> Deref for FrontendIndex<T> {
    type Target = BTreeMap<Destination, T>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<T> DerefMut for FrontendIndex<T> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}
