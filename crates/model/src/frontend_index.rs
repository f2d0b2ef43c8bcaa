//! Which frontend a connection meets.

use std::collections::{BTreeSet, HashMap};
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

/// A value for each of some frontends, which can be found from a connection's destination.
#[derive(Debug)]
pub struct FrontendIndex<T>(HashMap<Destination, T>);

impl<T> FrontendIndex<T> {
    /// The value of the frontend that a connection to `to` meets.
    pub fn find(&self, to: Destination, host: &Host, own: &BTreeSet<IpAddr>) -> Option<&T> {
        host.frontends_for(to, own).find_map(|frontend| self.0.get(&frontend))
    }
}

impl<T> Default for FrontendIndex<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<T> Deref for FrontendIndex<T> {
    type Target = HashMap<Destination, T>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<T> DerefMut for FrontendIndex<T> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}
