//! Assigns endpoints to slots.

use sluice_model::Backend;

/// Puts `wanted`, which is sorted and distinct, into the slots from 0 up. As many endpoints as
/// possible keep their `previous` slot.
pub(crate) fn arrange(previous: &[(u32, Backend)], wanted: &[Backend]) -> Box<[Backend]> {
    let mut slots = vec![None; wanted.len()];
    let mut placed = vec![false; wanted.len()];
    for &(number, backend) in previous {
        if let Some(slot @ None) = slots.get_mut(number as usize)
            && let Ok(index) = wanted.binary_search(&backend)
            && !placed[index]
        {
            (*slot, placed[index]) = (Some(backend), true);
        }
    }
    let mut unplaced = wanted.iter().zip(placed).filter(|(_, placed)| !placed).map(|(&it, _)| it);
    slots.into_iter().filter_map(|slot| slot.or_else(|| unplaced.next())).collect()
}
