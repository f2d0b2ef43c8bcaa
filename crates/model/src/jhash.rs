//! The kernel's hash function, with which the daemon works out what a rule will compute.

/// A number below `modulus`, as the expression `jhash` of nftables gives it.
pub fn jhash_below(modulus: u32, bytes: &[u8], seed: u32) -> u32 {
    ((u64::from(jhash(bytes, seed)) * u64::from(modulus)) >> 32) as u32
}

/// Bob Jenkins's lookup3 hash of at least one byte, which the kernel calls `jhash`.
pub fn jhash(bytes: &[u8], seed: u32) -> u32 {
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
        assert_eq!(super::jhash(b"Four score and seven years ago", 0), 0x1777_0551);
        assert_eq!(super::jhash(b"Four score and seven years ago", 1), 0xcd62_8161);
    }
}
