//! The bytes of the rules that sluice writes to the older iptables.

use std::io;

use sluice_netfilter::xtables::{Conditions, Match, Rule, Target};

use super::table::{Chain, Entry, Jump, Start};
use super::{ACCEPT, EXTENSION_NAME, Legacy, NAME_ROOM, RETURN, extension, field, length};

/// A match or a target has its data after its length, its name and its revision.
const EXTENSION_DATA: usize = 32;

impl Legacy {
    pub(super) fn accept(&self, conditions: &Conditions) -> Entry<'static> {
        self.entry(conditions, "", 0, &ACCEPT.to_ne_bytes())
    }

    pub(super) fn target(&self, Target(target): &Target) -> Entry<'static> {
        self.entry(&Conditions::default(), &target.name, target.revision, &target.data)
    }

    pub(super) fn jump(&self, conditions: &Conditions, to: &'static str) -> Entry<'static> {
        let jump = Some(Jump::Chain(to.as_bytes()));
        Entry { jump, ..self.entry(conditions, "", 0, &0i32.to_ne_bytes()) }
    }

    pub(super) fn empty_chain(&self, name: &'static str) -> Chain<'static> {
        let always = &Conditions::default();
        Chain {
            name: name.as_bytes(),
            start: Start::Name(self.entry(always, "ERROR", 0, &super::request(name, NAME_ROOM))),
            rules: Vec::new(),
            end: self.entry(always, "", 0, &RETURN.to_ne_bytes()),
        }
    }

    pub(super) fn rule(&self, entry: &Entry<'_>) -> io::Result<Rule> {
        if let Some(Jump::Chain(name)) = entry.jump {
            return Ok(Rule::Jump(String::from_utf8_lossy(name).into_owned()));
        }
        let bytes = &*entry.bytes;
        let protocol = u16::from_ne_bytes(field(bytes, self.protocol)?) as u8;
        if self.verdict(bytes)? != Some(ACCEPT) || !bytes.starts_with(&self.selectors(protocol)) {
            return Ok(Rule::Other);
        }
        let (mut matches, mut at) = (Vec::new(), self.matches);
        while at < length(bytes, self.target_offset)? {
            let (name, end) = (extension(bytes, at)?, at + length(bytes, at)?);
            let [revision] = field(bytes, at + EXTENSION_DATA - 1)?;
            let data = bytes.get(at + EXTENSION_DATA..end).ok_or(io::ErrorKind::InvalidData)?;
            let name = String::from_utf8_lossy(name).into_owned();
            matches.push(Match { name, revision, data: data.to_vec() });
            at = end;
        }
        Ok(Rule::Accept(Conditions { protocol, matches }))
    }

    fn entry(
        &self,
        conditions: &Conditions,
        target: &str,
        revision: u8,
        data: &[u8],
    ) -> Entry<'static> {
        let mut bytes = self.selectors(conditions.protocol);
        bytes.resize(self.matches, 0);
        for Match { name, revision, data } in &conditions.matches {
            add_extension(&mut bytes, name, *revision, data);
        }
        let target_offset = bytes.len() as u16;
        add_extension(&mut bytes, target, revision, data);
        let offsets = [target_offset, bytes.len() as u16].map(u16::to_ne_bytes);
        bytes[self.target_offset..][..4].copy_from_slice(offsets.as_flattened());
        Entry { bytes: bytes.into(), jump: None, origin: None }
    }

    /// The addresses, interfaces and protocol with which a rule starts, for any packet of `protocol`.
    fn selectors(&self, protocol: u8) -> Vec<u8> {
        let mut bytes = vec![0; self.target_offset - 4];
        bytes[self.protocol..][..2].copy_from_slice(&u16::from(protocol).to_ne_bytes());
        if let Some(flags) = self.protocol_flag.filter(|_| protocol != 0) {
            bytes[flags] = 1;
        }
        bytes
    }
}

fn add_extension(out: &mut Vec<u8>, name: &str, revision: u8, data: &[u8]) {
    let start = out.len();
    let size = (EXTENSION_DATA + data.len()).next_multiple_of(align_of::<u64>());
    out.resize(start + size, 0);
    let extension = &mut out[start..];
    extension[..EXTENSION_NAME].copy_from_slice(&(size as u16).to_ne_bytes());
    extension[EXTENSION_NAME..][..name.len()].copy_from_slice(name.as_bytes());
    extension[EXTENSION_DATA - 1] = revision;
    extension[EXTENSION_DATA..][..data.len()].copy_from_slice(data);
}
