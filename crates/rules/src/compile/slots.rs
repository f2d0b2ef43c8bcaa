//! Assigns endpoints to slots.

use std::sync::Arc;

use sluice_model::{Backend, Distribution};

/// The endpoint of each slot. A hash table follows from the endpoints alone. Otherwise, as many
/// slots as possible keep their `previous` endpoint.
pub(crate) fn arrange(previous: &[(u32, Backend)], shares: &Distribution) -> Arc<[Backend]> {
    if let Some(table) = shares.hash_table() {
        return table.clone();
    }
    let (backends, mut missing) = (shares.backends(), shares.slot_counts());
    let mut slots = vec![None; missing.iter().sum()];
    for &(number, backend) in previous {
        if let Some(slot @ None) = slots.get_mut(number as usize)
            && let Ok(index) = backends.binary_search(&backend)
            && missing[index] > 0
        {
            (*slot, missing[index]) = (Some(backend), missing[index] - 1);
        }
    }
    let mut unplaced = backends.iter().zip(missing).flat_map(|(&it, n)| std::iter::repeat_n(it, n));
    slots.into_iter().filter_map(|slot| slot.or_else(|| unplaced.next())).collect()
}

/// The endpoints that have a share, but none of `slots`.
pub(crate) fn without_slot(slots: &[Backend], shares: &Distribution) -> Vec<Backend> {
    let mut placed = slots.to_vec();
    placed.sort_unstable();
    shares.backends().iter().copied().filter(|it| placed.binary_search(it).is_err()).collect()
}
