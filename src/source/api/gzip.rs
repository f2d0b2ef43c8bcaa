//! Inflates an answer in small pieces, however well it has been compressed.

use std::io::Write;
use std::mem;

use bytes::{Buf, Bytes};
use flate2::write::GzDecoder;
use sluice_model::StreamError;

const INVALID: StreamError = StreamError::Expected("whole and valid gzip, as its header says");

pub(super) struct Inflater {
    decoder: GzDecoder<Vec<u8>>,
    input: Bytes,
}

impl Inflater {
    pub(super) fn new() -> Self {
        Self { decoder: GzDecoder::new(Vec::new()), input: Bytes::new() }
    }

    pub(super) fn needs_input(&self) -> bool {
        self.input.is_empty()
    }

    /// Call it only if it [needs input](Self::needs_input).
    pub(super) fn push(&mut self, input: Bytes) {
        self.input = input;
    }

    /// The next piece, which may be empty. One write to the decoder fills only its own buffer.
    pub(super) fn inflate(&mut self) -> Result<Bytes, StreamError> {
        if !self.input.is_empty() {
            // It takes nothing after the end of the stream.
            let taken = self.decoder.write(&self.input).ok().filter(|&taken| taken > 0);
            self.input.advance(taken.ok_or(INVALID)?);
        }
        if self.input.is_empty() {
            self.decoder.flush().map_err(|_| INVALID)?;
        }
        Ok(mem::take(self.decoder.get_mut()).into())
    }

    /// Checks the length and the checksum.
    pub(super) fn finish(&mut self) -> Result<(), StreamError> {
        self.decoder.try_finish().map_err(|_| INVALID)
    }
}

#[cfg(test)]
mod tests {
    use flate2::Compression;
    use flate2::write::GzEncoder;

    use super::*;

    fn deflate(plain: &[u8]) -> Vec<u8> {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
        encoder.write_all(plain).unwrap();
        encoder.finish().unwrap()
    }

    fn inflate(compressed: &[u8], chunk_size: usize) -> Result<Vec<u8>, StreamError> {
        let (mut inflater, mut plain) = (Inflater::new(), Vec::new());
        for chunk in compressed.chunks(chunk_size) {
            inflater.push(Bytes::copy_from_slice(chunk));
            while !inflater.needs_input() {
                let piece = inflater.inflate()?;
                assert!(piece.len() <= 128 << 10, "{}", piece.len());
                plain.extend_from_slice(&piece);
            }
        }
        inflater.finish().map(|()| plain)
    }

    #[test]
    fn chunks_of_any_size_give_the_same_bytes_in_small_pieces() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut plain = Vec::from_iter((0..50_000).map(|_| random.u8(..16)));
        plain.resize(2 << 20, 0);
        let compressed = deflate(&plain);
        for chunk_size in [1, 7, 4096, compressed.len()] {
            assert!(inflate(&compressed, chunk_size).unwrap() == plain, "{chunk_size}");
        }
    }

    #[test]
    fn a_stream_that_is_cut_damaged_or_followed_by_more_fails() {
        let compressed = deflate(b"a list of Services");
        let mut damaged = compressed.clone();
        damaged[12] ^= 1;
        let cuts = (0..compressed.len()).map(|cut| compressed[..cut].to_vec());
        for bytes in
            cuts.chain([damaged, [&compressed[..], b"x"].concat(), b"<html></html>".into()])
        {
            for chunk_size in [1, 100] {
                assert!(inflate(&bytes, chunk_size).is_err(), "{bytes:?}");
            }
        }
    }
}
