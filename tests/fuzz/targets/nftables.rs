//! A datagram from nftables.
#![no_main]

libfuzzer_sys::fuzz_target!(|datagram: &[u8]| sluice_netfilter::nft::fuzzing::read(datagram));
