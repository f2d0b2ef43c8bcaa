//! A frontend's endpoints fill numbered slots, of which the rules draw one.

use std::fmt;
use std::iter::repeat_n;

use sluice_model::Balance;
use sluice_model::hashing::Tier;

/// With this minimum, a Service of one to four replicas keeps its size class during a rollout.
const SMALLEST_CLASS: u32 = 4;
/// More than half of the slots are full, so all these tries miss less than once in 4,096.
const TRIES: usize = 12;

/// How the slot of a frontend's connection is chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Picker {
    /// Below this power of two, the *size class*. Each needs chains of its own, so they are coarse.
    Random(u32),
    Hash(Hashing),
}

/// What is hashed, and to which slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Hashing {
    /// The client's port counts, as well as its address.
    pub(crate) with_port: bool,
    pub(crate) tier: Tier,
}

impl Picker {
    /// For so many slots.
    pub(crate) fn of(balance: Balance, slots: usize) -> Self {
        match balance {
            Balance::Random => Self::Random((slots as u32).next_power_of_two().max(SMALLEST_CLASS)),
            Balance::SourceHash | Balance::FlowHash => Self::Hash(Hashing {
                with_port: balance == Balance::FlowHash,
                tier: Tier::last(slots),
            }),
        }
    }

    /// All but those for more than 32,768 slots.
    pub(crate) fn usual() -> impl Iterator<Item = Self> {
        let classes = (SMALLEST_CLASS.ilog2()..=15).map(|power| Self::Random(1 << power));
        let hashes =
            [false, true].map(|with_port| Tier::ALL.map(|tier| Hashing { with_port, tier }));
        classes.chain(hashes.into_iter().flatten().map(Self::Hash))
    }

    /// The single draws that are tried, until one finds an endpoint.
    ///
    /// A commit may have emptied slots since the packet found its picker. Slot 0 is always full. A
    /// look-up can miss an element at the moment it is replaced, so each fixed slot is tried twice.
    pub(crate) fn draws(self) -> Vec<Self> {
        let usual = match self {
            Self::Random(class) => {
                Vec::from_iter(repeat_n(class, TRIES).chain([class / 2]).map(Self::Random))
            }
            Self::Hash(hashing) => {
                let coarse =
                    Some(Hashing { tier: Tier::ALL[0], ..hashing }).filter(|it| *it != hashing);
                [hashing; 2].into_iter().chain(coarse).map(Self::Hash).collect()
            }
        };
        [usual, vec![Self::Random(1); 2]].concat()
    }
}

/// Part of a chain's name.
impl fmt::Display for Picker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Random(modulus) => modulus.fmt(f),
            Self::Hash(Hashing { with_port, tier }) => {
                let balance = if with_port { Balance::FlowHash } else { Balance::SourceHash };
                write!(f, "{}-{}", balance.name(), tier.slots)
            }
        }
    }
}
