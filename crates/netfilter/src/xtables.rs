//! The chains of iptables, as far as sluice reads and writes them.
//!
//! Both backends take the same matches, each as the C structure of its `linux/netfilter/xt_*.h`.
//! They have the newest revisions, because `iptables-save` can print no others.

use std::collections::BTreeMap;

use crate::Family;

/// Some chains of one table, by name.
pub type Chains = BTreeMap<&'static str, Chain>;

/// A chain as it was read.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Chain {
    /// Whether it is built in and has the policy `DROP`.
    pub drops: bool,
    /// Its rules, in order.
    pub rules: Vec<Rule>,
}

/// A rule as it was read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Rule {
    /// It accepts, and tests nothing but a protocol and matches.
    Accept(Conditions),
    /// It leads to this chain, under any conditions.
    Jump(String),
    /// Any other rule.
    Other,
}

/// What a packet must meet for a rule to apply.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Conditions {
    /// `-p`, as an IP protocol number; 0 for any.
    pub protocol: u8,
    /// Each `-m`.
    pub matches: Vec<Match>,
}

/// One `-m` of a rule.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Match {
    /// Its name. The kernel's module is `xt_NAME`.
    pub name: String,
    /// The version of `data`.
    pub revision: u8,
    /// Its structure, with the padding that the kernel requires.
    pub data: Vec<u8>,
}

/// The `-j` of a rule that neither jumps nor gives a verdict. It has the same form as a match.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target(pub Match);

/// A built-in chain, with the number of its hook.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BuiltIn {
    /// For packets as they arrive.
    Prerouting = 0,
    /// For packets to this machine.
    Input = 1,
    /// For packets through it.
    Forward = 2,
    /// For packets from it.
    Output = 3,
}

/// One change to a table. A position counts from 0 in the chain as it was read, so the edits
/// of one chain go from its end to its start.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant's text explains its fields")]
pub enum Edit {
    /// Creates a chain if it is missing, and gives it just one rule to accept each of these.
    SetAccepts(&'static str, Vec<Conditions>),
    /// Creates a chain if it is missing, and gives it just one rule with this target.
    SetTarget(&'static str, Target),
    /// Removes a chain to which nothing jumps, with its rules.
    DeleteChain(&'static str),
    /// Inserts a rule at `position` of `from`, which jumps `to` a chain.
    AddJump { from: BuiltIn, position: usize, to: &'static str, conditions: Conditions },
    /// Removes the rule at this position.
    DeleteRule(BuiltIn, usize),
}

impl BuiltIn {
    /// Those of the filter table.
    pub const FILTER: [Self; 3] = [Self::Input, Self::Forward, Self::Output];

    /// Its name in iptables.
    pub fn name(self) -> &'static str {
        match self {
            Self::Prerouting => "PREROUTING",
            Self::Input => "INPUT",
            Self::Forward => "FORWARD",
            Self::Output => "OUTPUT",
        }
    }
}

impl Target {
    /// `-j MARK --set-xmark 0/BITS`.
    pub fn clear_mark(bits: u32) -> Self {
        Self(Match::new("MARK", 2, [0, bits].map(u32::to_ne_bytes).concat()))
    }
}

impl Conditions {
    /// `-m comment --comment TEXT`, which every packet meets.
    pub fn comment(text: &'static str) -> Self {
        const LENGTH: usize = 256;
        let mut data = text.as_bytes().to_vec();
        data.resize(LENGTH, 0);
        Self { protocol: 0, matches: vec![Match::new("comment", 0, data)] }
    }

    /// `-m conntrack --ctstate RELATED,ESTABLISHED`.
    pub fn established() -> Self {
        const ESTABLISHED: u16 = 1 << 1;
        const RELATED: u16 = 1 << 2;
        Self { protocol: 0, matches: vec![Match::state(ESTABLISHED | RELATED)] }
    }

    /// `-m mark --mark BITS/BITS`.
    pub fn marked(bits: u32) -> Self {
        let data = [bits, bits, 0].map(u32::to_ne_bytes).concat();
        Self { protocol: 0, matches: vec![Match::new("mark", 1, data)] }
    }

    /// `-p tcp --dport PORT`.
    pub fn tcp_port(port: u16) -> Self {
        const TCP: u8 = 6;
        // The ranges of source and destination ports, and then four bytes about flags and options.
        let data = [0, u16::MAX, port, port, 0, 0].map(u16::to_ne_bytes).concat();
        Self { protocol: TCP, matches: vec![Match::new("tcp", 0, data)] }
    }

    /// `-m conntrack --ctstate DNAT -m bpf`: the destination has been translated to the source.
    pub fn hairpin(family: Family) -> Self {
        const DESTINATION_NAT: u16 = 1 << 7;
        let matches = vec![Match::state(DESTINATION_NAT), Match::equal_addresses(family)];
        Self { protocol: 0, matches }
    }
}

impl Match {
    fn new(name: &str, revision: u8, mut data: Vec<u8>) -> Self {
        data.resize(data.len().next_multiple_of(align_of::<u64>()), 0);
        Self { name: name.to_owned(), revision, data }
    }

    /// The connection has any of `states`.
    fn state(states: u16) -> Self {
        const LENGTH: usize = 164;
        const MATCH_FLAGS: usize = 146;
        const STATE_MASK: usize = 150;
        const BY_STATE: u16 = 1;
        let mut data = vec![0; LENGTH];
        data[MATCH_FLAGS..][..2].copy_from_slice(&BY_STATE.to_ne_bytes());
        data[STATE_MASK..][..2].copy_from_slice(&states.to_ne_bytes());
        Self::new("conntrack", 3, data)
    }

    /// A classic BPF program, because no other match compares two fields of a packet.
    fn equal_addresses(family: Family) -> Self {
        const LENGTH: usize = 528;
        const LOAD_WORD: u16 = 0x20;
        const COPY_TO_X: u16 = 0x07;
        const IF_EQUAL_TO_X: u16 = 0x1d;
        const RETURN: u16 = 0x06;
        // The destination follows the source.
        let (source, length) = match family {
            Family::Ip => (12, 4),
            Family::Ip6 => (8, 16),
        };
        // An instruction is its code, how many others to skip if its test holds, and a value.
        let compare = |offset: u32| {
            let load = [(LOAD_WORD, 0, offset), (COPY_TO_X, 0, 0), (LOAD_WORD, 0, offset + length)];
            load.into_iter().chain([(IF_EQUAL_TO_X, 1, 0), (RETURN, 0, 0)])
        };
        let words = (source..source + length).step_by(4);
        let program = Vec::from_iter(words.flat_map(compare).chain([(RETURN, 0, 1)]));

        // The mode `XT_BPF_MODE_BYTECODE`, the program's length, and an unused file descriptor.
        let mut data = [0, program.len() as u16, 0, 0].map(u16::to_ne_bytes).concat();
        for (code, skip, value) in program {
            data.extend(code.to_ne_bytes().into_iter().chain([skip, 0]).chain(value.to_ne_bytes()));
        }
        data.resize(LENGTH, 0);
        Self::new("bpf", 1, data)
    }
}
