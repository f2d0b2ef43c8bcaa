//! Warns of a host firewall that drops by default.
//!
//! kube-proxy's iptables mode puts accepts into the firewall's own chains. An accept in our table
//! cannot overrule a drop in another.

use std::os::fd::AsRawFd;
use std::{fs, io};

use anyhow::Context;
use nix::libc;
use sluice_netfilter::nft::Connection;
use socket2::{Domain, Socket, Type};
use tracing::{debug, warn};

pub(crate) fn check() {
    let (chains, error) = dropping_chains();
    if let Some(error) = error {
        debug!("cannot look for a firewall in {error:#}");
    }
    if !chains.is_empty() {
        warn!(
            "the host's firewall drops by default in {chains:?}, and sluice cannot open it as \
             kube-proxy's iptables mode does; make sure that it accepts Service traffic (in \
             forward: `ct status dnat accept`) and the health check ports"
        );
    }
}

/// The input and forward chains whose policy is to drop, and why there may be more.
pub(crate) fn dropping_chains() -> (Vec<String>, Option<anyhow::Error>) {
    let nftables = Connection::open().and_then(|mut it| it.dropping_chains()).context("nftables");
    let legacy = LEGACY.map(|it| it.dropping_chains().context(it.program));
    let (mut chains, mut failure) = (Vec::new(), None);
    for result in [nftables].into_iter().chain(legacy) {
        match result {
            Ok(found) => chains.extend(found),
            Err(error) => failure = Some(error),
        }
    }
    (chains, failure)
}

/// Whether the older iptables has `table` in either family.
pub(crate) fn has_legacy_table(table: &str) -> bool {
    LEGACY.iter().any(|legacy| legacy.has(table))
}

/// The nat and filter tables of the older iptables that have `chain`.
pub(crate) fn legacy_tables_with(chain: &str) -> anyhow::Result<Vec<String>> {
    // A chain starts with a rule that holds its name.
    let (name, mut found) = (format!("{chain}\0"), Vec::new());
    for legacy in LEGACY {
        for table in ["nat", "filter"] {
            if let Some([_, entries]) = legacy.read(table).context(legacy.program)?
                && entries.windows(name.len()).any(|it| it == name.as_bytes())
            {
                found.push(format!("{} {table}", legacy.program));
            }
        }
    }
    Ok(found)
}

/// The older iptables of one family. Offsets are those of `linux/netfilter_ipv4/ip_tables.h`.
struct Legacy {
    program: &'static str,
    table_names: &'static str,
    domain: Domain,
    level: libc::c_int,
    /// Where a rule has its `target_offset`.
    target_offset: usize,
}

const LEGACY: [Legacy; 2] = [
    Legacy {
        program: "iptables-legacy",
        table_names: "/proc/net/ip_tables_names",
        domain: Domain::IPV4,
        level: libc::IPPROTO_IP,
        target_offset: 88,
    },
    Legacy {
        program: "ip6tables-legacy",
        table_names: "/proc/net/ip6_tables_names",
        domain: Domain::IPV6,
        level: libc::IPPROTO_IPV6,
        target_offset: 140,
    },
];

const GET_INFO: libc::c_int = 64;
const INFO_LENGTH: usize = 84;
/// For each hook, the offset of the rule that holds its policy.
const INFO_UNDERFLOWS: usize = 56;
const INFO_SIZE: usize = 80;
const GET_ENTRIES: libc::c_int = 65;
const ENTRIES_SIZE: usize = 32;
const ENTRIES_START: usize = 36usize.next_multiple_of(align_of::<u64>());
const TARGET_VERDICT: usize = 32;
const DROP: i32 = -1;

impl Legacy {
    fn has(&self, table: &str) -> bool {
        fs::read_to_string(self.table_names).is_ok_and(|all| all.lines().any(|name| name == table))
    }

    /// A table's summary and its rules, if it exists.
    fn read(&self, table: &str) -> io::Result<Option<[Vec<u8>; 2]>> {
        // Asking for a table that is not there would make the kernel create it.
        if !self.has(table) {
            return Ok(None);
        }
        let socket = Socket::new(self.domain, Type::DGRAM, None)?;
        let info = self.ask(&socket, GET_INFO, request(table, INFO_LENGTH))?;
        let size = field(&info, INFO_SIZE)?;
        let mut entries = request(table, ENTRIES_START + u32::from_ne_bytes(size) as usize);
        entries[ENTRIES_SIZE..][..size.len()].copy_from_slice(&size);
        Ok(Some([info, self.ask(&socket, GET_ENTRIES, entries)?]))
    }

    fn dropping_chains(&self) -> io::Result<Vec<String>> {
        let Some([info, entries]) = self.read("filter")? else { return Ok(Vec::new()) };
        let mut found = Vec::new();
        for (hook, name) in [(1, "INPUT"), (2, "FORWARD")] {
            let rule = u32::from_ne_bytes(field(&info, INFO_UNDERFLOWS + 4 * hook)?);
            let rule = ENTRIES_START + rule as usize;
            let target = u16::from_ne_bytes(field(&entries, rule + self.target_offset)?);
            let verdict = field(&entries, rule + usize::from(target) + TARGET_VERDICT)?;
            if i32::from_ne_bytes(verdict) == DROP {
                found.push(format!("{} {name}", self.program));
            }
        }
        Ok(found)
    }

    #[expect(unsafe_code, reason = "no crate binds socket options whose buffer is also an input")]
    fn ask(
        &self,
        socket: &Socket,
        option: libc::c_int,
        mut buffer: Vec<u8>,
    ) -> io::Result<Vec<u8>> {
        let mut length = libc::socklen_t::try_from(buffer.len()).map_err(io::Error::other)?;
        let (socket, start) = (socket.as_raw_fd(), buffer.as_mut_ptr().cast());
        // SAFETY: the kernel touches at most `length` bytes from `start`, which `buffer` owns.
        let result = unsafe { libc::getsockopt(socket, self.level, option, start, &mut length) };
        if result == 0 { Ok(buffer) } else { Err(io::Error::last_os_error()) }
    }
}

/// A buffer that starts with the table's name.
fn request(table: &str, length: usize) -> Vec<u8> {
    let mut buffer = table.as_bytes().to_vec();
    buffer.resize(length, 0);
    buffer
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> io::Result<[u8; N]> {
    let found = bytes.get(offset..).and_then(<[u8]>::first_chunk);
    found.copied().ok_or_else(|| io::ErrorKind::InvalidData.into())
}
