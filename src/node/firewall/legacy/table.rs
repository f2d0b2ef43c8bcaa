//! A table of the older iptables as a list of chains, and as the bytes that the kernel has.
//!
//! The bytes are one run of rules. A built-in chain ends with its policy. Any other starts with a
//! rule that holds its name and ends with a return, and a jump is the offset of the rule after the
//! name. The table's last rule looks like the start of one more chain.

use std::borrow::Cow;
use std::collections::HashMap;
use std::io;

use super::{
    ENTRIES_START, EXTENSION_NAME, INFO_HOOKS, INFO_RULE_COUNT, INFO_SIZE, INFO_VALID_HOOKS,
    Legacy, TARGET_VERDICT, extension, field, length, number,
};

const HOOKS: usize = 5;
const BUILT_IN: [&str; HOOKS] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];

pub(super) struct Table<'a> {
    pub(super) chains: Vec<Chain<'a>>,
    last: Entry<'a>,
    /// How many entries it had when it was read.
    pub(super) entries_read: usize,
}

pub(super) struct Chain<'a> {
    pub(super) name: &'a [u8],
    pub(super) start: Start<'a>,
    pub(super) rules: Vec<Entry<'a>>,
    /// Its policy, or a return.
    pub(super) end: Entry<'a>,
}

pub(super) enum Start<'a> {
    Hook(usize),
    Name(Entry<'a>),
}

/// A `struct ipt_entry` with its matches and its target.
pub(super) struct Entry<'a> {
    pub(super) bytes: Cow<'a, [u8]>,
    pub(super) jump: Option<Jump<'a>>,
    /// Its index in the table that was read; `None` if it is new.
    pub(super) origin: Option<usize>,
}

#[derive(Clone, Copy)]
pub(super) enum Jump<'a> {
    /// A rule without a target jumps to the next.
    Next,
    Chain(&'a [u8]),
}

#[derive(Default)]
pub(super) struct Encoded {
    pub(super) entries: Vec<u8>,
    /// The `origin` of each entry.
    pub(super) origins: Vec<Option<usize>>,
    /// For each hook, the offset of its first rule and that of its policy.
    pub(super) hooks: [u32; HOOKS],
    pub(super) underflows: [u32; HOOKS],
}

impl Legacy {
    pub(super) fn decode<'a>(&self, [info, entries]: &'a [Vec<u8>; 2]) -> io::Result<Table<'a>> {
        let invalid = || io::Error::from(io::ErrorKind::InvalidData);
        let (mut all, mut names, mut offset) = (Vec::new(), HashMap::new(), 0);
        while offset < number(info, INFO_SIZE)? {
            let rest = entries.get(ENTRIES_START + offset..).unwrap_or_default();
            let bytes = rest.get(..length(rest, self.target_offset + 2)?).ok_or_else(invalid)?;
            all.push((offset, bytes));
            offset += bytes.len();
            names.extend(self.chain_name(bytes)?.map(|name| (offset, name)));
        }
        let entries_read = all.len();
        if entries_read != number(info, INFO_RULE_COUNT)? {
            return Err(invalid());
        }

        let valid_hooks = number(info, INFO_VALID_HOOKS)?;
        let hooks = (0..HOOKS).filter(|hook| valid_hooks >> hook & 1 == 1);
        let hooks = hooks.map(|hook| Ok((number(info, INFO_HOOKS + 4 * hook)?, hook)));
        let hooks = hooks.collect::<io::Result<HashMap<_, _>>>()?;
        let mut runs = Vec::new();
        for (index, (offset, bytes)) in all.into_iter().enumerate() {
            let next = offset + bytes.len();
            let jump = match self.verdict(bytes)?.and_then(|it| usize::try_from(it).ok()) {
                Some(to) if to == next => Some(Jump::Next),
                Some(to) => Some(Jump::Chain(names.get(&to).copied().ok_or_else(invalid)?)),
                None => None,
            };
            let entry = Entry { bytes: bytes.into(), jump, origin: Some(index) };
            if let Some(&name) = names.get(&next) {
                runs.push((name, Start::Name(entry), Vec::new()));
            } else if let Some(&hook) = hooks.get(&offset) {
                runs.push((BUILT_IN[hook].as_bytes(), Start::Hook(hook), vec![entry]));
            } else {
                runs.last_mut().ok_or_else(invalid)?.2.push(entry);
            }
        }
        let Some((_, Start::Name(last), _)) = runs.pop().filter(|run| run.2.is_empty()) else {
            return Err(invalid());
        };
        let chains = runs.into_iter().map(|(name, start, mut rules)| {
            rules.pop().map(|end| Chain { name, start, rules, end }).ok_or_else(invalid)
        });
        Ok(Table { chains: chains.collect::<io::Result<_>>()?, last, entries_read })
    }

    /// Fails if a rule jumps to a chain that is missing.
    pub(super) fn encode(&self, table: &Table<'_>) -> io::Result<Encoded> {
        let (mut out, mut starts, mut offset) = (Encoded::default(), HashMap::new(), 0);
        let size = |entry: &Entry<'_>| entry.bytes.len() as u32;
        for chain in &table.chains {
            let start = offset;
            offset += chain.entries().map(size).sum::<u32>();
            match chain.start {
                Start::Name(ref name) => _ = starts.insert(chain.name, start + size(name)),
                Start::Hook(hook) => {
                    (out.hooks[hook], out.underflows[hook]) = (start, offset - size(&chain.end));
                }
            }
        }
        for entry in table.chains.iter().flat_map(Chain::entries).chain([&table.last]) {
            let start = out.entries.len();
            out.entries.extend_from_slice(&entry.bytes);
            out.origins.push(entry.origin);
            let to = match entry.jump {
                None => continue,
                Some(Jump::Next) => out.entries.len() as u32,
                Some(Jump::Chain(name)) => *starts.get(name).ok_or_else(|| {
                    io::Error::other(format!("another chain jumps to {}", name.escape_ascii()))
                })?,
            };
            let verdict = start + length(&entry.bytes, self.target_offset)? + TARGET_VERDICT;
            out.entries[verdict..][..4].copy_from_slice(&to.to_ne_bytes());
        }
        Ok(out)
    }

    /// `None` if the target is an extension.
    pub(super) fn verdict(&self, entry: &[u8]) -> io::Result<Option<i32>> {
        let target = length(entry, self.target_offset)?;
        let is_standard = extension(entry, target)?.is_empty();
        is_standard
            .then(|| field(entry, target + TARGET_VERDICT).map(i32::from_ne_bytes))
            .transpose()
    }

    /// The name of the chain that `entry` starts, if it does.
    pub(super) fn chain_name<'a>(&self, entry: &'a [u8]) -> io::Result<Option<&'a [u8]>> {
        let target = length(entry, self.target_offset)?;
        let starts_chain = extension(entry, target)? == b"ERROR";
        starts_chain.then(|| extension(entry, target + TARGET_VERDICT - EXTENSION_NAME)).transpose()
    }
}

impl Table<'_> {
    pub(super) fn position(&self, name: &str) -> Option<usize> {
        self.chains.iter().position(|chain| chain.name == name.as_bytes())
    }
}

impl<'a> Chain<'a> {
    pub(super) fn is_built_in(&self) -> bool {
        matches!(self.start, Start::Hook(_))
    }

    fn entries(&self) -> impl Iterator<Item = &Entry<'a>> {
        let name = if let Start::Name(name) = &self.start { Some(name) } else { None };
        name.into_iter().chain(&self.rules).chain([&self.end])
    }
}
