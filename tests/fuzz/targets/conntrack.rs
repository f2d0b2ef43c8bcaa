//! A datagram from conntrack.
#![no_main]

libfuzzer_sys::fuzz_target!(|datagram: &[u8]| sluice_netfilter::conntrack::fuzzing::read(datagram));
