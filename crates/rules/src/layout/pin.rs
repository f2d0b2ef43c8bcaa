//! A pin is a 31-bit hash of an endpoint. Session affinity stores one for each client, and the
//! rules can compute it without the daemon.

use sluice_model::Backend;

use super::field::{Field, META_PRIORITY};
use super::key::Packer;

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

/// The pins of `backends`, sorted. If two endpoints have the same pin, the first gets it, so the
/// other's clients move once and then stay.
pub(crate) fn pins(backends: &[Backend]) -> Vec<(u32, Backend)> {
    let mut pins: Vec<_> = backends.iter().map(|&backend| (pin(backend), backend)).collect();
    pins.sort_unstable();
    pins.dedup_by_key(|(pin, _)| *pin);
    pins
}

/// The number by which the rules know an endpoint.
pub fn pin(backend: Backend) -> u32 {
    let hash = lookup3(&Packer::backend(backend).0, SEED);
    ((u64::from(hash) * u64::from(MODULUS)) >> 32) as u32 + OFFSET
}

/// Bob Jenkins's lookup3 hash of at least one byte, which the kernel calls `jhash`.
pub(crate) fn lookup3(bytes: &[u8], seed: u32) -> u32 {
    let mut state = [0xdead_beef_u32.wrapping_add(bytes.len() as u32).wrapping_add(seed); 3];
    for (index, block) in bytes.chunks(12).enumerate() {
        if index > 0 {
            for (step, bits) in [4, 6, 8, 16, 19, 4].into_iter().enumerate() {
                let (a, b, c) = (step % 3, (step + 1) % 3, (step + 2) % 3);
                state[a] = state[a].wrapping_sub(state[c]) ^ state[c].rotate_left(bits);
                state[c] = state[c].wrapping_add(state[b]);
            }
        }
        for (at, &byte) in block.iter().enumerate() {
            state[at / 4] = state[at / 4].wrapping_add(u32::from(byte) << (at % 4 * 8));
        }
    }
    for (step, bits) in [14, 11, 25, 16, 4, 14, 24].into_iter().enumerate() {
        let (b, c) = ((step + 1) % 3, (step + 2) % 3);
        state[c] = (state[c] ^ state[b]).wrapping_sub(state[b].rotate_left(bits));
    }
    state[2]
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_hash_is_lookup3() {
        // From the self-test of Jenkins's lookup3.c.
        assert_eq!(super::lookup3(b"Four score and seven years ago", 0), 0x1777_0551);
        assert_eq!(super::lookup3(b"Four score and seven years ago", 1), 0xcd62_8161);
    }
}
