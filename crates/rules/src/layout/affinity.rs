//! Where session affinity remembers its clients, how many fit, and the record of where none did.

use std::sync::Arc;
use std::time::Duration;

use sluice_model::{Destination, Family};
use sluice_netfilter::nft::{self, Element};

use super::key::{FrontendKey, PortId, Unpacker};
use super::set::Set;
use super::table::table;

/// For each [`PinMap::Own`]. The kernel allocates in advance for the low 16 bits of a set's
/// size, so with these zero a map's memory follows its use.
pub const MAX_PINNED_CLIENTS: u32 = 1 << 20;
const MAX_SHARED_CLIENTS: u32 = 4 * MAX_PINNED_CLIENTS;
/// How many Service ports of a family get a [`PinMap::Own`].
pub(crate) const MAX_OWN_MAPS: usize = 128;
/// The start of the name of each [`PinMap::Own`].
pub(crate) const OWN_MAP_PREFIX: &str = "clients/";
/// How long a frontend counts as full after a client has found no room.
pub(crate) const OVERFLOW_TIMEOUT: Duration = Duration::from_secs(600);

/// A map from clients to their pins.
///
/// A map for each port would keep one port's clients from crowding out another's. But the kernel
/// finds a map by walking through all of them, so thousands take quadratic time.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum PinMap {
    /// For one Service port.
    Own(Arc<PortId>),
    /// For all further ports. Its keys begin with the [number](super::dispatch) of the port.
    Shared,
    /// For all port ranges. Its keys begin with the [ID](super::port_ranges) of the range.
    Ranges,
}

impl PinMap {
    /// The part of the names of its chains that identifies it.
    pub(crate) fn identifier(&self) -> String {
        match self {
            Self::Own(port) => port.identifier(),
            Self::Shared => "shared".to_owned(),
            Self::Ranges => "ranges".to_owned(),
        }
    }

    pub(crate) fn name(&self) -> nft::Name {
        match self {
            Self::Own(port) => format!("{OWN_MAP_PREFIX}{}", port.identifier()).into(),
            Self::Shared => "shared-clients".into(),
            Self::Ranges => "range-clients".into(),
        }
    }

    pub(crate) fn size(&self) -> u32 {
        if let Self::Own(_) = self { MAX_PINNED_CLIENTS } else { MAX_SHARED_CLIENTS }
    }
}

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
