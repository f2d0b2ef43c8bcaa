//! The limit on the clients that session affinity remembers, and the record of where it was met.

use std::time::Duration;

use sluice_model::{Destination, Family};
use sluice_netfilter::nft::{self, Element};

use super::key::{FrontendKey, Unpacker};
use super::set::Set;
use super::table::table;

/// For each Service port and family. The kernel allocates in advance for the low 16 bits of a set's
/// size, so with these zero a map's memory follows its use.
pub const MAX_PINNED_CLIENTS: u32 = 1 << 20;
/// How long a frontend counts as full after a client has found no room.
pub(crate) const OVERFLOW_TIMEOUT: Duration = Duration::from_secs(600);

/// The frontends of one family at which a client has recently not been pinned, for lack of room.
#[derive(Clone, Copy, Debug)]
pub struct AffinityOverflows(pub Family);

impl AffinityOverflows {
    /// The set that holds them.
    pub fn set(self) -> (nft::Table, nft::Name) {
        (table(self.0), Set::AffinityOverflows.name())
    }

    /// What the client connected to. Returns `None` for an element that no rule has written.
    pub fn read(self, element: &Element) -> Option<Destination> {
        Unpacker { family: self.0, rest: &element.key }.frontend(FrontendKey::Address)
    }
}
