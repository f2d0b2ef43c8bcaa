//! Whether sluice's rules come before those of kube-proxy, after them, or not at all.
//!
//! A sluice that stops cannot know which program starts next, so the rules decide that themselves.
//! They come first while a daemon keeps an element in the set `running`. Without it they come after
//! kube-proxy's, and once they have seen kube-proxy route a connection, they add an element to the
//! set `superseded` and route nothing more.
//!
//! They cannot see IPVS route a connection, because it comes after them. In that mode they set the
//! masquerade bit for a ClusterIP that is the node's own. The daemon leaves a rule in iptables that
//! clears the bit, so it stays set only once a sync of kube-proxy has replaced that rule.

use std::time::Duration;

use sluice_model::Family;
use sluice_netfilter::nft::{self, Element, Operation};

use super::key::Packer;
use super::set::Set;
use super::table::table;

/// The priority of a packet that has been left to kube-proxy. If it still has it after the NAT chains,
/// ours were not reached.
pub(crate) const LEFT_PRIORITY: u32 = 0x536d_0000;
/// Each connection that kube-proxy routes starts this time again.
pub(crate) const SUPERSEDED_TIMEOUT: Duration = Duration::from_hours(24 * 365);
/// After a crash, the rules stay ahead of kube-proxy's for at most this long.
const RUNNING_TIMEOUT: Duration = Duration::from_secs(25);

/// The place of one family's rules.
#[derive(Clone, Copy, Debug)]
pub struct Precedence(pub Family);

impl Precedence {
    /// How often a daemon must [claim](Self::claim) it.
    pub const RENEWAL: Duration = Duration::from_secs(10);

    /// The operations that put the rules first.
    pub fn claim(self) -> Vec<(nft::Table, Operation)> {
        let running = Element { expires_in: Some(RUNNING_TIMEOUT), ..element() };
        let add = (table(self.0), Operation::AddElement(Set::Running.name(), running));
        self.release().into_iter().chain([add]).chain(self.empty(&Set::Superseded)).collect()
    }

    /// The operations that put them after kube-proxy's.
    pub fn release(self) -> Vec<(nft::Table, Operation)> {
        self.empty(&Set::Running).into()
    }

    /// Deleting an element fails if it is not there, and adding one does not fail if it is.
    fn empty(self, set: &Set) -> [(nft::Table, Operation); 2] {
        [Operation::AddElement, Operation::DeleteElement]
            .map(|operation| (table(self.0), operation(set.name(), element())))
    }
}

/// The only element of either set. The rules look it up with a random number below 1.
fn element() -> Element {
    Element { key: Packer::default().number(0).0, ..Element::default() }
}
