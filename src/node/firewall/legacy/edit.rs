//! Removes chains from a table of the older iptables, which can only be replaced as a whole.
//!
//! A table is one run of rules. A chain that is not built in starts with a rule that holds its
//! name and ends with a return, and a jump is the offset of the rule after the name.

use std::collections::HashSet;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::{env, io};

use nix::fcntl::{Flock, FlockArg};
use nix::libc;
use socket2::{Socket, Type};

use super::{
    ENTRIES_START, EXTENSION_NAME, INFO_HOOKS, INFO_SIZE, INFO_UNDERFLOWS, Legacy, TARGET_VERDICT,
    extension, field, length, request,
};
use crate::node::firewall::Removal;

const HOOKS: usize = 5;
const INFO_VALID_HOOKS: usize = 32;
const INFO_RULE_COUNT: usize = 76;
const NAME_LENGTH: usize = 32;
const SET_REPLACE: libc::c_int = 64;
const SET_ADD_COUNTERS: libc::c_int = 65;
/// A rule's packets and bytes.
type Counters = [u8; 16];

struct Rule<'a> {
    offset: usize,
    bytes: &'a [u8],
    /// `None` in a built-in chain.
    chain: Option<&'a str>,
    place: Place,
    /// Where in `bytes` it has an offset to go on at, and that offset.
    jump: Option<(usize, usize)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Name,
    Body,
    End,
}

impl Legacy {
    /// The chains that are not built in.
    pub(in crate::node::firewall) fn chains(&self, table: &str) -> io::Result<Vec<String>> {
        let Some([info, entries]) = self.read(table)? else { return Ok(Vec::new()) };
        let rules = self.parse(&info, &entries[ENTRIES_START..])?;
        let ends = rules.iter().filter(|it| it.place == Place::End);
        Ok(ends.filter_map(|it| it.chain).map(str::to_owned).collect())
    }

    /// All other rules stay as they are, with their counters.
    pub(in crate::node::firewall) fn remove(
        &self,
        table: &str,
        removal: Removal,
        chains: &[&str],
    ) -> io::Result<()> {
        let _lock = lock()?;
        let Some([info, entries]) = self.read(table)? else { return Ok(()) };
        let rules = self.parse(&info, &entries[ENTRIES_START..])?;
        let chains = HashSet::<&str>::from_iter(chains.iter().copied());
        let stays = |rule: &Rule<'_>| {
            !rule.chain.is_some_and(|it| chains.contains(it))
                || removal == Removal::Flush && rule.place != Place::Body
        };

        // The offset of a rule that goes becomes that of the next one that stays.
        let (mut offsets, mut size, mut count) = (Vec::new(), 0u32, 0u32);
        for rule in &rules {
            offsets.push(size);
            if stays(rule) {
                size += rule.bytes.len() as u32;
                count += 1;
            }
        }
        let moved = |offset: usize| {
            let index = rules.binary_search_by_key(&offset, |it| it.offset);
            let index = index.map_err(|_| io::ErrorKind::InvalidData)?;
            if removal == Removal::Delete && !stays(&rules[index]) {
                let chain = rules[index].chain.unwrap_or_default();
                return Err(io::Error::other(format!("another chain jumps to {chain}")));
            }
            Ok(offsets[index].to_ne_bytes())
        };

        // `struct ipt_replace`.
        let mut replacement = request(table, NAME_LENGTH);
        replacement.extend(field::<4>(&info, INFO_VALID_HOOKS)?);
        replacement.extend([count, size].map(u32::to_ne_bytes).as_flattened());
        for start in [INFO_HOOKS, INFO_UNDERFLOWS] {
            for offset in hook_offsets(&info, start)? {
                replacement.extend(offset.map_or(Ok([0; 4]), moved)?);
            }
        }
        // The kernel refuses with EAGAIN if the table no longer has this many rules.
        replacement.extend((rules.len() as u32).to_ne_bytes());
        let mut counters = vec![Counters::default(); rules.len()];
        replacement.extend(counters.as_mut_ptr().expose_provenance().to_ne_bytes());
        replacement.resize(replacement.len().next_multiple_of(align_of::<u64>()), 0);
        for rule in rules.iter().filter(|it| stays(it)) {
            let start = replacement.len();
            replacement.extend(rule.bytes);
            if let Some((at, to)) = rule.jump {
                replacement[start + at..][..4].copy_from_slice(&moved(to)?);
            }
        }
        let socket = Socket::new(self.domain, Type::DGRAM, None)?;
        self.tell(&socket, SET_REPLACE, &replacement, &mut counters)?;

        // `struct xt_counters_info`.
        let mut addition = request(table, NAME_LENGTH);
        addition.extend(count.to_ne_bytes());
        addition.resize(ENTRIES_START, 0);
        addition.extend(rules.iter().zip(counters).filter(|it| stays(it.0)).flat_map(|it| it.1));
        // The rules are in force, whatever becomes of their statistics.
        _ = self.tell(&socket, SET_ADD_COUNTERS, &addition, &mut []);
        Ok(())
    }

    fn parse<'a>(&self, info: &[u8], entries: &'a [u8]) -> io::Result<Vec<Rule<'a>>> {
        let hooks = hook_offsets(info, INFO_HOOKS)?;
        let (mut rules, mut offset, mut chain) = (Vec::<Rule<'_>>::new(), 0, None);
        while offset < number(info, INFO_SIZE)? {
            let rest = entries.get(offset..).unwrap_or_default();
            let bytes = rest.get(..length(rest, self.target_offset + 2)?);
            let bytes = bytes.ok_or(io::ErrorKind::InvalidData)?;
            let target = length(bytes, self.target_offset)?;
            let data = target + TARGET_VERDICT;
            let (mut place, mut jump) = (Place::Body, None);
            let is_hook = hooks.contains(&Some(offset));
            if is_hook {
                chain = None;
            }
            match extension(bytes, target)? {
                // The table's last rule looks like the start of one more chain.
                b"ERROR" => {
                    chain = str::from_utf8(extension(bytes, data - EXTENSION_NAME)?).ok();
                    place = Place::Name;
                }
                b"" => {
                    let verdict = i32::from_ne_bytes(field(bytes, data)?);
                    jump = usize::try_from(verdict).ok().map(|to| (data, to));
                }
                _ => {}
            }
            if let Some(last) = rules.last_mut().filter(|_| is_hook || place == Place::Name) {
                last.place = Place::End;
            }
            rules.push(Rule { offset, bytes, chain, place, jump });
            offset += bytes.len();
        }
        if rules.len() != number(info, INFO_RULE_COUNT)? {
            return Err(io::ErrorKind::InvalidData.into());
        }
        Ok(rules)
    }

    /// `_output` is the memory to which `buffer` holds a pointer and a length, if it does.
    #[expect(unsafe_code, reason = "no crate binds the socket options of iptables")]
    fn tell(
        &self,
        socket: &Socket,
        option: libc::c_int,
        buffer: &[u8],
        _output: &mut [Counters],
    ) -> io::Result<()> {
        let length = libc::socklen_t::try_from(buffer.len()).map_err(io::Error::other)?;
        let (socket, start) = (socket.as_raw_fd(), buffer.as_ptr().cast());
        // SAFETY: the kernel reads `length` bytes of `buffer`, and writes only within `_output`.
        let result = unsafe { libc::setsockopt(socket, self.level, option, start, length) };
        if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }
}

/// The lock that iptables programs hold between reading a table and replacing it. Where its file
/// is missing, only the kernel's comparison of the number of rules guards against a lost update.
fn lock() -> io::Result<Option<Flock<File>>> {
    let path = env::var_os("XTABLES_LOCKFILE").unwrap_or_else(|| "/run/xtables.lock".into());
    match File::open(path) {
        Ok(file) => Flock::lock(file, FlockArg::LockExclusiveNonblock)
            .map(Some)
            .map_err(|(_, errno)| io::Error::other(format!("cannot take xtables.lock: {errno}"))),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

/// The offsets that `info` lists from `start` on, for the hooks that the table has.
fn hook_offsets(info: &[u8], start: usize) -> io::Result<Vec<Option<usize>>> {
    let valid = number(info, INFO_VALID_HOOKS)?;
    let offset = |hook| (valid >> hook & 1 == 1).then(|| number(info, start + 4 * hook));
    (0..HOOKS).map(|hook: usize| offset(hook).transpose()).collect()
}

fn number(bytes: &[u8], offset: usize) -> io::Result<usize> {
    Ok(u32::from_ne_bytes(field(bytes, offset)?) as usize)
}
