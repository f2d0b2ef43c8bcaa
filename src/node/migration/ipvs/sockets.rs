//! The source addresses that the node's own sockets use.
//!
//! conntrack would not do: it forgets an idle UDP socket, which keeps its address all the same.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::net::IpAddr;

const TABLES: [&str; 4] = ["tcp", "tcp6", "udp", "udp6"];
/// `TCP_TIME_WAIT` and `TCP_LISTEN`.
const WITHOUT_PEER: [&str; 2] = ["06", "0A"];

pub(super) fn sources() -> io::Result<HashSet<IpAddr>> {
    let mut sources = HashSet::new();
    // A listing can skip a socket when another one closes, so each is read twice.
    for table in TABLES.iter().chain(&TABLES) {
        let file = match File::open(format!("/proc/net/{table}")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            file => file?,
        };
        for line in BufReader::new(file).lines() {
            sources.extend(source(&line?));
        }
    }
    Ok(sources)
}

/// The kernel prints an address as 32-bit words in the host's byte order.
fn source(line: &str) -> Option<IpAddr> {
    let mut columns = line.split_ascii_whitespace();
    let (hex, _port) = columns.nth(1)?.split_once(':')?;
    if WITHOUT_PEER.contains(&columns.nth(1)?) {
        return None;
    }
    let number = u128::from_str_radix(hex, 16).ok()?;
    let words = [96, 64, 32, 0].map(|shift| ((number >> shift) as u32).to_ne_bytes());
    Some(match hex.len() {
        8 => words[3].into(),
        _ => IpAddr::from(*words.as_flattened().first_chunk::<16>()?).to_canonical(),
    })
}

#[cfg(all(test, target_endian = "little"))]
mod tests {
    use super::*;

    #[test]
    fn a_source_is_read_in_both_families_and_when_it_is_mapped() {
        for (line, expected) in [
            ("  sl  local_address rem_address   st", None),
            ("   0: 0100600A:9C40 0100600A:01BB 01", Some("10.96.0.1")),
            ("   1: 0100600A:9C40 0100600A:01BB 06", None),
            ("   2: 960000FD000000000000000001000000:9C40 0:0 01", Some("fd00:96::1")),
            ("   3: 0000000000000000FFFF00000100600A:9C40 0:0 01", Some("10.96.0.1")),
        ] {
            assert_eq!(source(line), expected.map(|it| it.parse().unwrap()), "{line}");
        }
    }
}
