//! Reads the tables of the older iptables.

mod edit;
mod rules;
mod table;

use std::ffi::CStr;
use std::os::fd::AsRawFd;
use std::{fs, io};

use nix::libc;
use sluice_netfilter::nft::DroppingChain;
use socket2::{Domain, Socket, Type};

/// The older iptables of one family. Offsets are those of `linux/netfilter_ipv4/ip_tables.h`.
pub(super) struct Legacy {
    pub(super) program: &'static str,
    table_names: &'static str,
    domain: Domain,
    level: libc::c_int,
    /// Where a rule has its protocol.
    protocol: usize,
    /// Where it has the flag without which the protocol is ignored, if it needs one.
    protocol_flag: Option<usize>,
    /// Where it has its `target_offset`.
    target_offset: usize,
    /// Where its matches start.
    matches: usize,
}

pub(super) const LEGACY: [Legacy; 2] = [
    Legacy {
        program: "iptables-legacy",
        table_names: "/proc/net/ip_tables_names",
        domain: Domain::IPV4,
        level: libc::IPPROTO_IP,
        protocol: 80,
        protocol_flag: None,
        target_offset: 88,
        matches: 112,
    },
    Legacy {
        program: "ip6tables-legacy",
        table_names: "/proc/net/ip6_tables_names",
        domain: Domain::IPV6,
        level: libc::IPPROTO_IPV6,
        protocol: 128,
        protocol_flag: Some(131),
        target_offset: 140,
        matches: 168,
    },
];

const GET_INFO: libc::c_int = 64;
const INFO_LENGTH: usize = 84;
const INFO_VALID_HOOKS: usize = 32;
/// For each hook, the offset of its first rule.
const INFO_HOOKS: usize = 36;
/// For each hook, the offset of the rule that holds its policy.
const INFO_UNDERFLOWS: usize = 56;
const INFO_RULE_COUNT: usize = 76;
const INFO_SIZE: usize = 80;
const GET_ENTRIES: libc::c_int = 65;
const ENTRIES_SIZE: usize = 32;
const ENTRIES_START: usize = 36usize.next_multiple_of(align_of::<u64>());
/// The bytes for the name of a table or a chain.
const NAME_ROOM: usize = 32;
const TARGET_VERDICT: usize = 32;
const DROP: i32 = -1;
const ACCEPT: i32 = -2;
const RETURN: i32 = -5;
/// A match or a target starts with its length and then its name.
const EXTENSION_NAME: usize = 2;
/// Calls that are nested deeper are not followed.
const DEEPEST: usize = 16;

impl Legacy {
    pub(super) fn has(&self, table: &str) -> bool {
        fs::read_to_string(self.table_names).is_ok_and(|all| all.lines().any(|name| name == table))
    }

    /// A table's summary, if it exists: its size, its number of rules and where its hooks start.
    pub(super) fn summary(&self, table: &str) -> io::Result<Option<Vec<u8>>> {
        // Asking for a table that is not there would make the kernel create it.
        self.has(table).then(|| self.ask(GET_INFO, request(table, INFO_LENGTH))).transpose()
    }

    /// A table's summary and its rules, if it exists.
    fn read(&self, table: &str) -> io::Result<Option<[Vec<u8>; 2]>> {
        let Some(info) = self.summary(table)? else { return Ok(None) };
        let size = field(&info, INFO_SIZE)?;
        let mut entries = request(table, ENTRIES_START + u32::from_ne_bytes(size) as usize);
        entries[ENTRIES_SIZE..][..size.len()].copy_from_slice(&size);
        Ok(Some([info, self.ask(GET_ENTRIES, entries)?]))
    }

    /// A chain does not count if it first calls one of `accepting`.
    pub(super) fn dropping_chains(&self, accepting: &[&str]) -> io::Result<Vec<DroppingChain>> {
        let Some([info, entries]) = self.read("filter")? else { return Ok(Vec::new()) };
        let mut found = Vec::new();
        for (hook, name) in [(1, "INPUT"), (2, "FORWARD")] {
            let follow = |offsets: usize| {
                let first = u32::from_ne_bytes(field(&info, offsets + 4 * hook)?);
                self.walk(&entries[ENTRIES_START..], first as usize, 0, accepting)
            };
            let verdict = match follow(INFO_HOOKS)? {
                RETURN => follow(INFO_UNDERFLOWS)?,
                verdict => verdict,
            };
            if verdict == DROP {
                found.push(DroppingChain {
                    name: format!("{} {name}", self.program),
                    is_iptables: true,
                });
            }
        }
        Ok(found)
    }

    /// The verdict for the packets that no rule from `offset` on singles out. Every chain ends in a
    /// rule without a condition: its policy, or a return.
    fn walk(
        &self,
        entries: &[u8],
        mut offset: usize,
        depth: usize,
        accepting: &[&str],
    ) -> io::Result<i32> {
        loop {
            let rule = entries.get(offset..).unwrap_or_default();
            let target = length(rule, self.target_offset)?;
            offset += length(rule, self.target_offset + 2)?;
            let verdict = match extension(rule, target)? {
                b"" => i32::from_ne_bytes(field(rule, target + TARGET_VERDICT)?),
                b"REJECT" => DROP,
                _ => continue,
            };
            match (self.has_condition(rule, target)?, verdict) {
                (false, DROP | ACCEPT | RETURN) => return Ok(verdict),
                // Such a chain sorts out what is bad, as ufw's do.
                (true, RETURN) if depth > 0 => return Ok(RETURN),
                // A rule without a target jumps to the next.
                (false, 0..) if verdict as usize != offset && depth < DEEPEST => {
                    let name = self.chain_before(entries, verdict as usize);
                    if accepting.iter().any(|it| name == Some(it.as_bytes())) {
                        return Ok(ACCEPT);
                    }
                    match self.walk(entries, verdict as usize, depth + 1, accepting)? {
                        RETURN => {}
                        verdict => return Ok(verdict),
                    }
                }
                _ => {}
            }
        }
    }

    /// The name of the chain whose first rule is at `offset`.
    fn chain_before<'a>(&self, entries: &'a [u8], offset: usize) -> Option<&'a [u8]> {
        let start = offset.checked_sub(self.matches + TARGET_VERDICT + NAME_ROOM)?;
        self.chain_name(entries.get(start..)?).ok()?
    }

    fn has_condition(&self, rule: &[u8], target: usize) -> io::Result<bool> {
        let mut at = self.matches;
        while at < target && extension(rule, at)? == b"comment" {
            at += length(rule, at)?;
        }
        // The addresses, interfaces and protocol; a word of the kernel's own follows them.
        Ok(at < target || rule.iter().take(self.target_offset - 4).any(|&byte| byte != 0))
    }

    #[expect(unsafe_code, reason = "no crate binds socket options whose buffer is also an input")]
    fn ask(&self, option: libc::c_int, mut buffer: Vec<u8>) -> io::Result<Vec<u8>> {
        let socket = Socket::new(self.domain, Type::DGRAM, None)?;
        let mut length = libc::socklen_t::try_from(buffer.len()).map_err(io::Error::other)?;
        let (socket, start) = (socket.as_raw_fd(), buffer.as_mut_ptr().cast());
        // SAFETY: the kernel touches at most `length` bytes from `start`, which `buffer` owns.
        let result = unsafe { libc::getsockopt(socket, self.level, option, start, &mut length) };
        if result == 0 { Ok(buffer) } else { Err(io::Error::last_os_error()) }
    }
}

/// The bytes that a table's rules take.
pub(super) fn size(summary: &[u8]) -> io::Result<usize> {
    number(summary, INFO_SIZE)
}

/// A buffer that starts with a name.
fn request(name: &str, length: usize) -> Vec<u8> {
    let mut buffer = name.as_bytes().to_vec();
    buffer.resize(length, 0);
    buffer
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> io::Result<[u8; N]> {
    let found = bytes.get(offset..).and_then(<[u8]>::first_chunk);
    found.copied().ok_or_else(|| io::ErrorKind::InvalidData.into())
}

fn number(bytes: &[u8], offset: usize) -> io::Result<usize> {
    Ok(u32::from_ne_bytes(field(bytes, offset)?) as usize)
}

/// Never zero, so that a walk gets on.
fn length(bytes: &[u8], offset: usize) -> io::Result<usize> {
    let length = usize::from(u16::from_ne_bytes(field(bytes, offset)?));
    if length > 0 { Ok(length) } else { Err(io::ErrorKind::InvalidData.into()) }
}

/// The name of the match or target at `offset`.
fn extension(rule: &[u8], offset: usize) -> io::Result<&[u8]> {
    let name = CStr::from_bytes_until_nul(rule.get(offset + EXTENSION_NAME..).unwrap_or_default());
    name.map(CStr::to_bytes).map_err(|_| io::ErrorKind::InvalidData.into())
}
