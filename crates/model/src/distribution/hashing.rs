//! Consistent hashing: the slot of a client, and the endpoint of each slot.
//!
//! Every node and every release must give a client the same endpoint, so nothing here may change.
//!
//! As in Maglev, each endpoint visits the slots in an order of its own, at a pace that follows its
//! weight, and a slot goes to its first visitor. Unlike in Maglev, a visit to a taken slot costs the
//! endpoint its turn. The time of a visit then does not depend on the other endpoints, and one that
//! comes or goes moves only its own clients. Chance would make the shares uneven, so each endpoint
//! has a least and a greatest number of slots, and only these bounds move other clients.
//!
//! Under a split, an endpoint can take only the slots of its [group](groups).

mod groups;

use std::cmp::Reverse;
use std::collections::binary_heap::PeekMut;
use std::collections::{BinaryHeap, VecDeque};
use std::net::{IpAddr, SocketAddr};

pub(super) use self::groups::Groups;
use crate::{Backend, Balance, jhash, jhash_below};

/// The seed of the hash of a client. It is "Slui" in ASCII.
pub const SEED: u32 = 0x536c_7569;
/// How far an endpoint's number of slots may be from its due, apart from rounding.
const TOLERANCE_PERCENT: u128 = 6;
/// Rounding takes no share of 1% or more further than this.
const LIMIT_PERCENT: u128 = 9;
/// What the tolerance of a tier gains each time that its number of endpoints is exceeded once more.
const WIDENING_PERCENT: u128 = 50;

/// A part of a table. With more endpoints, a finer tier follows and is used instead. Each of its
/// slots starts from the endpoint that its clients had, so that few of them move when the table grows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tier {
    /// Its first slot.
    pub start: u32,
    /// How many slots it has.
    pub slots: u32,
    most_endpoints: u32,
}

impl Tier {
    /// From the coarsest on.
    pub const ALL: [Self; 3] = [
        Self { start: 0, slots: 1024, most_endpoints: 32 },
        Self { start: 1024, slots: 4096, most_endpoints: 128 },
        Self { start: 5120, slots: 16_384, most_endpoints: u32::MAX },
    ];

    /// The one that is used in a table of `length` slots.
    pub fn last(length: usize) -> Self {
        Self::ALL.into_iter().rfind(|it| (it.start as usize) < length).unwrap_or(Self::ALL[0])
    }
}

/// The index of the slot of `client` in a table of `length` slots.
pub(super) fn slot(balance: Balance, client: SocketAddr, length: usize) -> usize {
    let mut bytes = octets(client.ip());
    if balance == Balance::FlowHash {
        // A field fills a whole register.
        bytes.extend(client.port().to_be_bytes().into_iter().chain([0, 0]));
    }
    let tier = Tier::last(length);
    (tier.start + jhash_below(tier.slots, &bytes, SEED)) as usize
}

/// The table for sorted `backends` with these weights. It has no tier that would end after `most_slots`,
/// but for the first.
pub(super) fn table(
    backends: &[Backend],
    weights: &[u64],
    groups: &Groups,
    most_slots: usize,
) -> Vec<Backend> {
    let (seeds, total) = (seeds(backends), weights.iter().copied().map(u128::from).sum());
    let (mut table, mut owners) = (Vec::new(), vec![None]);
    let fits = |it: &Tier| (it.start + it.slots) as usize <= most_slots;
    let finest = Tier::ALL.into_iter().rfind(fits).unwrap_or(Tier::ALL[0]);
    for tier @ Tier { slots, most_endpoints, .. } in Tier::ALL {
        let most_endpoints = if tier == finest { u32::MAX } else { most_endpoints };
        let excess = backends.len().saturating_sub(most_endpoints as usize) as u128;
        // A tier that is no longer used need not be even, and wide bounds move fewer clients. They
        // widen gradually, so that no one endpoint makes a great difference.
        let tolerance = TOLERANCE_PERCENT
            + WIDENING_PERCENT * excess.saturating_sub(1) / u128::from(most_endpoints);
        let enter = |(index, (&seed, &weight)): (_, (_, &u64))| Entrant {
            group: groups.of(index),
            ..Entrant::new(seed, weight.into(), total, slots.into(), tolerance, excess == 0)
        };
        let parts = slots as usize / owners.len();
        owners = owners.into_iter().flat_map(|it| std::iter::repeat_n(it, parts)).collect();
        let entrants = seeds.iter().zip(weights).enumerate().map(enter).collect();
        fill(&mut owners, &groups.divide(slots as usize), entrants);
        table.extend(owners.iter().flatten().map(|&index| backends[index]));
        if excess == 0 {
            break;
        }
    }
    table
}

/// An endpoint is known by its address alone, so that a client meets the same pod on every port of
/// a Service. Those that share an address are told apart by their ports.
fn seeds(backends: &[Backend]) -> Vec<u64> {
    let seed = |backend: &Backend, is_shared: bool| {
        let port = if is_shared { u32::from(backend.port) } else { 0 };
        let half = |seed| u64::from(jhash(&octets(backend.address), seed));
        half(2 * port) << 32 | half(2 * port + 1)
    };
    let addresses = backends.chunk_by(|a, b| a.address == b.address);
    addresses.flat_map(|same| same.iter().map(|it| seed(it, same.len() > 1))).collect()
}

/// An endpoint, while a table is being filled.
struct Entrant {
    /// The state of its sequence of random numbers.
    random: u64,
    group: usize,
    /// The time between its visits.
    period: u64,
    slots: usize,
    least: usize,
    most: usize,
}

impl Entrant {
    /// It has `weight` of the `total`, in a tier of so many `slots`.
    fn new(
        seed: u64,
        weight: u128,
        total: u128,
        slots: u128,
        tolerance: u128,
        is_used: bool,
    ) -> Self {
        const ONE: u128 = 1 << 16;
        let percent_of_due = |percent| weight * slots * ONE * percent / (total * 100);
        // Each endpoint rounds at a point of its own. Otherwise the bounds of all equal endpoints
        // would take a step together, and move many clients at once.
        let margin = u128::from(seed) % (ONE / 2);
        let mut least =
            percent_of_due(100_u128.saturating_sub(tolerance)).saturating_sub(margin) / ONE;
        let mut most = (percent_of_due(100 + tolerance) + margin) / ONE + 1;
        if is_used && weight * 100 >= total {
            let due = weight * slots;
            least = least.max(percent_of_due(100 - LIMIT_PERCENT).div_ceil(ONE).min(due / total));
            most = most.min((percent_of_due(100 + LIMIT_PERCENT) / ONE).max(due.div_ceil(total)));
        }
        Self {
            random: seed.wrapping_add(slots as u64),
            group: 0,
            period: ((total << 20) / weight).min(1 << 48) as u64,
            slots: 0,
            least: least as usize,
            most: most as usize,
        }
    }

    /// The next number below `modulus`, by SplitMix64.
    fn draw(&mut self, modulus: u64) -> u64 {
        self.random = self.random.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mut it = self.random;
        it = (it ^ it >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        it = (it ^ it >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((u128::from(it ^ it >> 31) * u128::from(modulus)) >> 64) as u64
    }

    /// Takes a slot if it may. `spare` counts its group's free slots that no endpoint needs for its least.
    fn take(&mut self, spare: &mut usize) -> bool {
        let has_room = self.has_room(*spare);
        if has_room {
            *spare -= usize::from(self.slots >= self.least);
            self.slots += 1;
        }
        has_room
    }

    fn has_room(&self, spare: usize) -> bool {
        self.slots < self.least || self.slots < self.most && spare > 0
    }
}

/// Gives each slot the index of an endpoint of its group. The `owners` that it has stay as far as the
/// bounds allow. A group's greatest numbers add up to at least its slots, so none stays free.
fn fill(owners: &mut [Option<usize>], groups: &[usize], mut entrants: Vec<Entrant>) {
    let length = owners.len();
    let mut spare = [0_usize; 1 << u8::BITS];
    groups.iter().for_each(|&it| spare[it] += 1);
    entrants.iter().for_each(|it| spare[it.group] = spare[it.group].saturating_sub(it.least));
    for (owner, &group) in owners.iter_mut().zip(groups) {
        owner.take_if(|&mut it| {
            entrants[it].group != group || !entrants[it].take(&mut spare[group])
        });
    }

    let mut visits = Visits::first(&mut entrants);
    let mut free = owners.iter().filter(|it| it.is_none()).count();
    while free > 0
        && let Some(index) = visits.next_visitor()
    {
        let entrant = &mut entrants[index];
        let (slot, spare) = (entrant.draw(length as u64) as usize, &mut spare[entrant.group]);
        if owners[slot].is_none() && groups[slot] == entrant.group && entrant.take(spare) {
            (owners[slot], free) = (Some(index), free - 1);
        }
        visits.advance(entrant.has_room(*spare).then_some(entrant.period));
    }
}

/// The time of each endpoint's next visit, and its index. Endpoints with the same period take turns,
/// so each period has a queue, and only the queues are ordered.
struct Visits(BinaryHeap<Reverse<VecDeque<(u64, usize)>>>);

impl Visits {
    fn first(entrants: &mut [Entrant]) -> Self {
        let first = |(it, index): (&mut Entrant, _)| (it.period, (it.draw(it.period), index));
        let mut visits = Vec::from_iter(entrants.iter_mut().zip(0..).map(first));
        visits.sort_unstable();
        let queues = visits.chunk_by(|a, b| a.0 == b.0);
        Self(queues.map(|queue| Reverse(queue.iter().map(|it| it.1).collect())).collect())
    }

    fn next_visitor(&self) -> Option<usize> {
        Some(self.0.peek()?.0.front()?.1)
    }

    /// The next visitor has made its visit, and comes again after `period`, if at all.
    fn advance(&mut self, period: Option<u64>) {
        let Some(mut queue) = self.0.peek_mut() else { return };
        if let Some(((time, index), period)) = queue.0.pop_front().zip(period) {
            queue.0.push_back((time.saturating_add(period), index));
        } else if queue.0.is_empty() {
            PeekMut::pop(queue);
        }
    }
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}
