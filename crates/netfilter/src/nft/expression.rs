//! The instructions of the kernel's virtual machine, of which a rule is a list.

use std::time::Duration;

use super::objects::{Bytes, DATA_VALUE, LIST_ITEM, Name, Verdict};
use crate::Family;
use crate::wire::Writer;

/// One of the sixteen 4-byte registers. Longer values run on into the following ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Register(pub u32);

impl Register {
    /// Every fourth register also has an older number. That is the one the kernel reports, so it
    /// is the one we send.
    fn number(self) -> u32 {
        if self.0.is_multiple_of(4) { 1 + self.0 / 4 } else { 8 + self.0 }
    }
}

/// A value that the kernel can load into a register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant's text explains its fields")]
pub enum Source {
    /// `length` bytes of a header, starting at `offset`.
    Payload { base: PayloadBase, offset: u32, length: u32 },
    /// The packet's metadata with this `NFT_META_*` key.
    Meta(u32),
    /// The connection's property with this `NFT_CT_*` key. Addresses and ports need a direction.
    Ct(u32, Option<Direction>),
    /// The route type of the address that these `NFTA_FIB_F_*` flags select.
    FibType(u32),
    /// A random number below this one.
    Random(u32),
}

/// The header from which an offset counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PayloadBase {
    /// The IP header.
    Network = 1,
    /// The header that follows it, such as that of TCP.
    Transport = 2,
}

/// One of the two directions of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// The direction of the first packet.
    Original = 0,
    /// The opposite direction.
    Reply = 1,
}

/// Whether a test is for a match or for a mismatch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compare {
    /// Equal, or in the set.
    Is = 0,
    /// Unequal, or not in the set.
    IsNot = 1,
    /// For numbers in network byte order, not for sets.
    AtMost = 3,
    /// Likewise.
    AtLeast = 5,
}

/// What a rule does to a dynamic map.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SetUpdate {
    /// Adds the element with this timeout. An existing element stays as it is.
    Add(Duration),
    /// Adds the element with this timeout. An existing element gets the timeout and keeps its
    /// value.
    Refresh(Duration),
    /// Removes the element.
    Delete,
}

impl SetUpdate {
    /// The keyword of `nft`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Add(_) => "add",
            Self::Refresh(_) => "update",
            Self::Delete => "delete",
        }
    }

    /// The timeout that the element gets.
    pub fn timeout(self) -> Option<Duration> {
        match self {
            Self::Add(timeout) | Self::Refresh(timeout) => Some(timeout),
            Self::Delete => None,
        }
    }
}

/// A number of packets a second. As many may come at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate(pub u32);

impl Rate {
    fn encode(self, out: &mut Writer) {
        out.text(1, "limit");
        out.nest(2, |out| {
            out.raw(1, &u64::from(self.0).to_be_bytes());
            out.raw(2, &1_u64.to_be_bytes());
            out.number(3, self.0);
        });
    }
}

/// One instruction. A test or look-up that fails ends its rule.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant's text explains its fields")]
pub enum Expression {
    /// Fills a register.
    Load(Source, Register),
    /// Fills a register with a constant.
    Constant(Bytes, Register),
    /// Replaces a register's content by `(content & mask) ^ xor`.
    Bitwise { register: Register, mask: Bytes, xor: Bytes },
    /// Compares a register with a constant.
    Compare(Register, Compare, Bytes),
    /// Tests whether a key is in a set.
    Member(Register, Compare, Name),
    /// Looks `key` up in `map`, and puts the value `into` a register.
    Lookup { key: Register, map: Name, into: Register },
    /// Looks a key up in a map of verdicts, and follows the verdict.
    Vmap(Register, Name),
    /// Computes `jhash(length bytes at from, seed) * modulus / 2^32 + offset`.
    Hash { from: Register, length: u32, seed: u32, modulus: u32, offset: u32, into: Register },
    /// Changes the element for `key` in a dynamic map. With a `limit`, each element has a rate limit
    /// of its own, and the rule ends when that is exceeded.
    Update {
        map: Name,
        update: SetUpdate,
        key: Register,
        value: Option<Register>,
        limit: Option<Rate>,
    },
    /// Ends the rule if more packets than this have reached it.
    Limit(Rate),
    /// Tells the listener of this [log group](crate::log::listen) about the packet.
    Log(u16),
    /// Overwrites `length` bytes of the TCP header, and corrects its checksum.
    SetTcp { from: Register, offset: u32, length: u32 },
    /// Sets the packet's metadata with this `NFT_META_*` key.
    SetMeta(u32, Register),
    /// Translates the connection's destination. Without a `port`, it keeps its port.
    Dnat { family: Family, address: Register, port: Option<Register> },
    /// Translates the connection's source to the outgoing interface's address and a random port.
    Masquerade,
    /// Translates the connection's destination address to one of this machine's.
    Redirect,
    /// Drops the packet and answers "port unreachable".
    Reject(Family),
    /// Drops a TCP packet and answers with a reset.
    Reset,
    /// Ends the rule with a verdict.
    Verdict(Verdict),
}

const VERDICT_REGISTER: u32 = 0;

impl Expression {
    pub(super) fn encode(&self, out: &mut Writer) {
        let value = |out: &mut Writer, kind, bytes: &Bytes| {
            out.nest(kind, |out| out.raw(DATA_VALUE, bytes))
        };
        match self {
            Self::Load(source, into) => source.encode(into.number(), out),
            Self::Constant(bytes, into) => {
                instruction(out, "immediate", &[(1, into.number())], |out| value(out, 2, bytes));
            }
            Self::Bitwise { register, mask, xor } => {
                let numbers =
                    [(1, register.number()), (2, register.number()), (3, mask.len() as u32)];
                instruction(out, "bitwise", &numbers, |out| {
                    value(out, 4, mask);
                    value(out, 5, xor);
                });
            }
            Self::Compare(register, sense, bytes) => {
                let numbers = [(1, register.number()), (2, *sense as u32)];
                instruction(out, "cmp", &numbers, |out| value(out, 3, bytes));
            }
            Self::Member(key, sense, set) => lookup(out, set, *key, (5, *sense as u32)),
            Self::Lookup { key, map, into } => lookup(out, map, *key, (3, into.number())),
            Self::Vmap(key, map) => lookup(out, map, *key, (3, VERDICT_REGISTER)),
            &Self::Hash { from, length, seed, modulus, offset, into } => {
                let (from, into) = (from.number(), into.number());
                plain(
                    out,
                    "hash",
                    &[(1, from), (2, into), (3, length), (4, modulus), (5, seed), (6, offset)],
                );
            }
            Self::Update { map, update, key, value, limit } => {
                let operation = match update {
                    SetUpdate::Add(_) => 0,
                    SetUpdate::Refresh(_) => 1,
                    SetUpdate::Delete => 2,
                };
                instruction(out, "dynset", &[(3, operation), (4, key.number())], |out| {
                    if let Some(value) = value {
                        out.number(5, value.number());
                    }
                    out.text(1, map);
                    if let Some(timeout) = update.timeout() {
                        out.raw(6, &(timeout.as_millis() as u64).to_be_bytes());
                    }
                    if let Some(rate) = limit {
                        out.nest(7, |out| rate.encode(out));
                    }
                });
            }
            Self::Limit(rate) => out.nest(LIST_ITEM, |out| rate.encode(out)),
            Self::Log(group) => {
                instruction(out, "log", &[], |out| out.raw(1, &group.to_be_bytes()))
            }
            &Self::SetTcp { from, offset, length } => {
                const INTERNET_CHECKSUM: u32 = 1;
                const CHECKSUM_OFFSET: u32 = 16;
                let place = [
                    (5, from.number()),
                    (2, PayloadBase::Transport as u32),
                    (3, offset),
                    (4, length),
                ];
                plain(
                    out,
                    "payload",
                    &[&place[..], &[(6, INTERNET_CHECKSUM), (7, CHECKSUM_OFFSET)]].concat(),
                );
            }
            Self::SetMeta(key, from) => plain(out, "meta", &[(2, *key), (3, from.number())]),
            Self::Dnat { family, address, port } => {
                const DESTINATION: u32 = 1;
                let numbers = [(1, DESTINATION), (2, *family as u32), (3, address.number())];
                instruction(out, "nat", &numbers, |out| {
                    port.iter().for_each(|port| out.number(5, port.number()));
                });
            }
            Self::Masquerade => {
                const FULLY_RANDOM: u32 = 0x10;
                plain(out, "masq", &[(1, FULLY_RANDOM)]);
            }
            Self::Redirect => plain(out, "redir", &[]),
            Self::Reject(family) => {
                const ICMP_UNREACHABLE: u32 = 0;
                let port_unreachable = if *family == Family::Ip { 3 } else { 4 };
                instruction(out, "reject", &[(1, ICMP_UNREACHABLE)], |out| {
                    out.raw(2, &[port_unreachable])
                });
            }
            Self::Reset => {
                const TCP_RESET: u32 = 1;
                plain(out, "reject", &[(1, TCP_RESET)]);
            }
            Self::Verdict(verdict) => {
                instruction(out, "immediate", &[(1, VERDICT_REGISTER)], |out| {
                    out.nest(2, |out| verdict.encode(out));
                })
            }
        }
    }
}

impl Source {
    fn encode(self, into: u32, out: &mut Writer) {
        const ADDRESS_TYPE: u32 = 3;
        match self {
            Self::Payload { base, offset, length } => {
                plain(out, "payload", &[(1, into), (2, base as u32), (3, offset), (4, length)])
            }
            Self::Meta(key) => plain(out, "meta", &[(1, into), (2, key)]),
            Self::Ct(key, direction) => instruction(out, "ct", &[(1, into), (2, key)], |out| {
                direction.into_iter().for_each(|direction| out.raw(3, &[direction as u8]));
            }),
            Self::FibType(flags) => plain(out, "fib", &[(1, into), (2, ADDRESS_TYPE), (3, flags)]),
            Self::Random(modulus) => {
                plain(out, "numgen", &[(1, into), (2, modulus), (3, 1), (4, 0)])
            }
        }
    }
}

fn lookup(out: &mut Writer, set: &str, key: Register, more: (u16, u32)) {
    instruction(out, "lookup", &[(2, key.number()), more], |out| out.text(1, set));
}

fn plain(out: &mut Writer, name: &str, numbers: &[(u16, u32)]) {
    instruction(out, name, numbers, |_| {});
}

/// `numbers` pairs values with the attributes in the kernel's `enum nft_<name>_attributes`.
pub(super) fn instruction(
    out: &mut Writer,
    name: &str,
    numbers: &[(u16, u32)],
    rest: impl FnOnce(&mut Writer),
) {
    out.nest(LIST_ITEM, |out| {
        out.text(1, name);
        out.nest(2, |out| {
            numbers.iter().for_each(|&(kind, value)| out.number(kind, value));
            rest(out);
        });
    });
}
