//! The numbers by which a frontend's elements name chains and Service ports.
//!
//! For each verdict that is added to a map, the kernel validates every verdict of the table, and
//! Linux 6.1 those of all tables. So a frontend's element holds a number and no verdict, and a small
//! map leads from the numbers to the chains.

use sluice_netfilter::nft::{Name, Verdict};

/// What a number stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum NumberKind {
    /// The chain that routes the frontend.
    Route,
    /// The chain that records the pins of its clients.
    Recorder,
    /// Its Service port, among those in the [shared](super::affinity::PinMap::Shared) map of pins.
    Port,
}

impl NumberKind {
    pub(crate) const ALL: [Self; 3] = [Self::Route, Self::Recorder, Self::Port];
    pub(crate) const CHAINS: [Self; 2] = [Self::Route, Self::Recorder];

    /// The verdict that leads to the chain `name`. `None` if this kind does not stand for chains.
    pub(crate) fn verdict(self, name: Name) -> Option<Verdict> {
        match self {
            Self::Route => Some(Verdict::Jump(name)),
            Self::Recorder => Some(Verdict::Goto(name)),
            Self::Port => None,
        }
    }
}
