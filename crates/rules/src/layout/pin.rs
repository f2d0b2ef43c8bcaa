//! A pin is a 31-bit hash of an endpoint. Session affinity stores one for each client, and the
//! rules can compute it without the daemon.

use sluice_model::{Backend, Destination, jhash_below};

use super::field::{Field, META_PRIORITY};
use super::key::Packer;
use super::port_ranges::range_pin;

/// Look-ups cannot nest, so a pin passes from one to the next in the packet's priority. The only
/// other such field is the mark, which belongs to the CNI.
pub(crate) const PIN: Field = META_PRIORITY;
/// So does a frontend's [number](super::dispatch).
pub(crate) const NUMBER: Field = META_PRIORITY;

/// The arguments of the kernel's `jhash` expression. They are part of the stored layout.
pub(crate) const SEED: u32 = 1;
/// `nft` prints the modulus as a signed number.
pub(crate) const MODULUS: u32 = i32::MAX as u32;
/// The offset keeps 0 free to mean "no pin".
pub(crate) const OFFSET: u32 = 1;

/// The pins of the endpoints of the frontend `to`, sorted. If two endpoints have the same pin, the
/// first gets it, so the other's clients move once and then stay.
pub(crate) fn pins(to: Destination, backends: &[Backend]) -> Vec<(u32, Backend)> {
    let mut pins: Vec<_> = backends.iter().map(|&it| (pin_at(to, it), it)).collect();
    pins.sort_unstable();
    pins.dedup_by_key(|(pin, _)| *pin);
    pins
}

/// The number by which the rules know an endpoint of a declared port.
pub fn pin(backend: Backend) -> u32 {
    pin_of(Packer::backend(backend))
}

/// The same for an endpoint of any frontend.
pub(crate) fn pin_at(to: Destination, backend: Backend) -> u32 {
    if to.is_range() { range_pin(to, backend) } else { pin(backend) }
}

pub(super) fn pin_of(fields: Packer) -> u32 {
    jhash_below(MODULUS, &fields.0, SEED) + OFFSET
}
