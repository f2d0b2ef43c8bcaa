//! Which slots of a hash table belong to each group of `sluice/split`.
//!
//! A group's slots do not depend on its endpoints. Its share is therefore exact, and a rollout moves
//! no client to another group. Like the rest of the table, this may never change.

use std::iter::repeat_n;

use crate::balancing::basis_points;
use crate::{SplitGroup, Weighting};

/// The groups of a distribution.
#[derive(Clone, Debug)]
pub(in crate::distribution) struct Groups {
    /// In basis points, for each group and then for the pods that no prefix matches.
    parts: Vec<u16>,
    /// Empty if there is no split.
    of_endpoint: Vec<u8>,
}

impl Groups {
    /// For a Service without a split.
    pub(in crate::distribution) const ONE: Self =
        Self { parts: Vec::new(), of_endpoint: Vec::new() };

    pub(in crate::distribution) fn new(endpoints: &[Weighting], split: &[SplitGroup]) -> Self {
        let parts = (0..=split.len() as u8).map(|it| basis_points(split, it)).collect();
        Self { parts, of_endpoint: endpoints.iter().map(|it| it.group).collect() }
    }

    /// The group of the endpoint with this index.
    pub(super) fn of(&self, endpoint: usize) -> usize {
        self.of_endpoint.get(endpoint).map_or(0, |&it| it.into())
    }

    /// The group of each of so many `slots`. Each group has a run of them. The runs of those without
    /// an endpoint go to the others, which keep their own.
    pub(super) fn divide(&self, slots: usize) -> Vec<usize> {
        if self.of_endpoint.is_empty() {
            return vec![0; slots];
        }
        let mut in_use = vec![0; self.parts.len()];
        for group in self.of_endpoint.iter().copied().map(usize::from) {
            in_use[group] = self.parts[group].max(1);
        }
        let mut missing = quotas(&in_use, slots);
        let keep = |group: usize| {
            missing[group] = missing[group].checked_sub(1)?;
            Some(group)
        };
        let kept = Vec::from_iter(runs(quotas(&self.parts, slots)).map(keep));
        let mut others = runs(missing);
        kept.into_iter().filter_map(|group| group.or_else(|| others.next())).collect()
    }
}

/// Divides `slots` by `parts`, which are not all 0, so that each is off by less than one.
fn quotas(parts: &[u16], slots: usize) -> Vec<usize> {
    let total: usize = parts.iter().copied().map(usize::from).sum();
    let (mut sum, mut given) = (0, 0);
    let quota = |&part: &u16| {
        sum += usize::from(part);
        let before = std::mem::replace(&mut given, (sum * slots + total / 2) / total);
        given - before
    };
    parts.iter().map(quota).collect()
}

fn runs(lengths: Vec<usize>) -> impl Iterator<Item = usize> {
    lengths.into_iter().enumerate().flat_map(|(group, length)| repeat_n(group, length))
}
