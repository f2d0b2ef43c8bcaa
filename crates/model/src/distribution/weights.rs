//! The relative shares of the endpoints, and the numbers of slots that come close to them.

use crate::balancing::basis_points;
use crate::{SplitGroup, Weighting};

/// A frontend has no more slots than this, or than [`SLOTS_PER_ENDPOINT`] allows if that is more.
const MOST_SLOTS: u64 = 4096;
const SLOTS_PER_ENDPOINT: u64 = 16;
/// With this many slots for the smallest share, rounding changes no share by more than a fiftieth.
const FINEST: u64 = 25;

/// A weight for each endpoint of a distribution.
#[derive(Clone, Debug)]
pub(super) enum Weights {
    /// For so many endpoints.
    Equal(usize),
    /// None is 0.
    Unequal {
        values: Vec<u64>,
        groups: Vec<u8>,
        /// The values are small whole numbers, of which some will rise by steps.
        is_ramping: bool,
    },
}

impl Weights {
    /// The groups that have an endpoint divide the connections by their parts. Within a group, an
    /// endpoint counts with its weight times the progress of its slow start. A weight or a part of 0
    /// counts as the least, since such endpoints are given only when there are no others.
    pub(super) fn new(endpoints: &[Weighting], split: &[SplitGroup]) -> Self {
        let weight = |it: &Weighting| u64::from(it.weight.max(1));
        let divisor = endpoints.iter().map(weight).fold(0, greatest_common_divisor);
        let mut values =
            Vec::from_iter(endpoints.iter().map(|it| weight(it) / divisor * u64::from(it.tenths)));
        let groups = Vec::from_iter(endpoints.iter().map(|it| it.group));
        let is_split = groups.iter().any(|&it| it != groups[0]);
        if is_split {
            let mut totals = vec![0; split.len() + 1];
            groups.iter().zip(&values).for_each(|(&it, value)| totals[usize::from(it)] += value);
            for (value, &group) in values.iter_mut().zip(&groups) {
                let part = u64::from(basis_points(split, group).max(1));
                *value = (((part * *value) << 32) / totals[usize::from(group)]).max(1);
            }
        }
        if values.iter().all(|&it| it == values[0]) {
            return Self::Equal(values.len());
        }
        let is_ramping = !is_split && endpoints.iter().any(|it| it.tenths < Weighting::FULL);
        Self::Unequal { values, groups, is_ramping }
    }

    pub(super) fn values(&self) -> Vec<u64> {
        match self {
            &Self::Equal(count) => vec![1; count],
            Self::Unequal { values, .. } => values.clone(),
        }
    }

    pub(super) fn fractions(&self) -> Vec<f64> {
        let values = self.values();
        let total: u64 = values.iter().sum();
        values.into_iter().map(|it| it as f64 / total as f64).collect()
    }

    /// The index of an endpoint, given a random number.
    pub(super) fn draw(&self, random: u64) -> usize {
        let values = match self {
            &Self::Equal(count) => return (random % count as u64) as usize,
            Self::Unequal { values, .. } => values,
        };
        let (drawn, mut sum) = (random % values.iter().sum::<u64>(), 0);
        let is_before = |value: &&u64| {
            sum += **value;
            sum <= drawn
        };
        values.iter().take_while(is_before).count()
    }

    /// How many slots each endpoint gets: the fewest that keep each share within a fiftieth.
    pub(super) fn slot_counts(&self) -> Vec<usize> {
        let (values, groups, is_ramping) = match self {
            &Self::Equal(count) => return vec![1; count],
            Self::Unequal { values, groups, is_ramping } => (values, groups, *is_ramping),
        };
        let most = MOST_SLOTS.max(SLOTS_PER_ENDPOINT * values.len() as u64);
        let total: u64 = values.iter().sum();
        // Then a step of a ramp adds slots for its endpoint, and leaves the others as they are.
        if is_ramping && total <= most {
            return values.iter().map(|&it| it as usize).collect();
        }
        let least = values.iter().copied().min().unwrap_or(1);
        for slots in (1..=FINEST).take_while(|slots| slots * total / least <= most) {
            let count = |value: u64| (value * slots + least / 2) / least;
            let error = |value| (count(value) * least).abs_diff(value * slots);
            if values.iter().all(|&it| error(it) * 2 * FINEST <= it * slots) {
                return values.iter().map(|&it| count(it) as usize).collect();
            }
        }
        apportion(most, values, groups)
    }
}

/// Divides `slots` so that each endpoint and each group is off by less than one. Of very many
/// endpoints with a very small part, some get none.
fn apportion(slots: u64, values: &[u64], groups: &[u8]) -> Vec<usize> {
    let total = u128::from(values.iter().sum::<u64>());
    let mut order = Vec::from_iter(0..values.len());
    order.sort_by_key(|&index| groups[index]);
    let (mut counts, mut sum, mut given) = (vec![0; values.len()], 0, 0);
    for index in order {
        sum += u128::from(values[index]);
        let due = ((sum * u128::from(slots) + total / 2) / total) as usize;
        (counts[index], given) = (due - given, due);
    }
    counts
}

fn greatest_common_divisor(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
