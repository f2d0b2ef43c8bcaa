//! Tables, chains, sets and elements, and their attributes.

use std::borrow::Cow;
use std::time::Duration;

use arrayvec::ArrayVec;

use crate::Family;
use crate::wire::{Attributes, Writer};

/// The name of a chain or a set: at most 255 bytes.
pub type Name = Cow<'static, str>;

/// A key or a value as it lies in the kernel's registers: each field padded to 4 bytes.
pub type Bytes = ArrayVec<u8, 64>;

/// Identifies a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Table {
    /// The packets that it sees.
    pub family: Family,
    /// Its name.
    pub name: &'static str,
}

/// Where the kernel calls a base chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hook {
    /// The type of the chain.
    pub kind: HookKind,
    /// The netfilter hook.
    pub point: HookPoint,
    /// Lower runs earlier.
    pub priority: i32,
}

/// The type of a base chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HookKind {
    /// Sees only a connection's first packet, and can translate it.
    Nat,
    /// Sees every packet.
    Filter,
}

impl HookKind {
    /// The name that the kernel and `nft` use.
    pub fn name(self) -> &'static str {
        match self {
            Self::Nat => "nat",
            Self::Filter => "filter",
        }
    }
}

/// `NF_INET_*`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HookPoint {
    /// On arrival.
    Prerouting = 0,
    /// On delivery to a local socket.
    Input = 1,
    /// On leaving a local socket.
    Output = 3,
    /// On departure.
    Postrouting = 4,
}

impl HookPoint {
    /// The keyword of `nft`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Prerouting => "prerouting",
            Self::Input => "input",
            Self::Output => "output",
            Self::Postrouting => "postrouting",
        }
    }
}

impl Hook {
    pub(super) fn encode(self, out: &mut Writer) {
        const HOOK: u16 = 4;
        const POLICY: u16 = 5;
        const TYPE: u16 = 7;
        out.nest(HOOK, |out| {
            out.number(1, self.point as u32);
            out.number(2, self.priority.cast_unsigned());
        });
        out.number(POLICY, ACCEPT);
        out.text(TYPE, self.kind.name());
    }
}

/// The declaration of a set or a map.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Set {
    /// Its name.
    pub name: Name,
    /// The type by which `nft` prints keys. The kernel only stores it.
    pub key_type: u32,
    /// The length of a key, with the padding of each field.
    pub key_length: u32,
    /// What keys map to.
    pub data: SetData,
    /// Whether rules add the elements, which then expire.
    pub dynamic: bool,
    /// The most elements that it takes. Without one, a set that rules fill takes 65,535.
    pub size: Option<u32>,
    /// Whether each element counts the packets for which a rule looks it up.
    pub counters: bool,
    /// Data that only `nft` reads, of at most 256 bytes.
    pub user_data: Vec<u8>,
}

/// What the keys of a set map to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SetData {
    /// Nothing: it is a plain set.
    Nothing,
    /// A verdict.
    Verdict,
    /// Bytes.
    Bytes {
        /// The type by which `nft` prints them.
        data_type: u32,
        /// How many, with padding.
        length: u32,
    },
}

impl Set {
    /// The attributes that decide whether a set in the kernel can stand for this one.
    pub(super) fn encode_type(&self, out: &mut Writer) {
        const FLAGS: u16 = 3;
        const KEY_TYPE: u16 = 4;
        const KEY_LENGTH: u16 = 5;
        const DATA_TYPE: u16 = 6;
        const DATA_LENGTH: u16 = 7;
        const MAP: u32 = 0x08;
        const TIMEOUT: u32 = 0x10;
        const EVAL: u32 = 0x20;
        let flag = |set: bool, flags: u32| if set { flags } else { 0 };
        out.number(
            FLAGS,
            flag(self.data != SetData::Nothing, MAP) | flag(self.dynamic, TIMEOUT | EVAL),
        );
        out.number(KEY_TYPE, self.key_type);
        out.number(KEY_LENGTH, self.key_length);
        match self.data {
            SetData::Nothing => {}
            SetData::Verdict => out.number(DATA_TYPE, 0xffff_ff00),
            SetData::Bytes { data_type, length } => {
                out.number(DATA_TYPE, data_type);
                out.number(DATA_LENGTH, length);
            }
        }
    }

    pub(super) fn encode(&self, out: &mut Writer) {
        const ID: u16 = 10;
        const USER_DATA: u16 = 13;
        const EXPRESSION: u16 = 17;
        self.encode_type(out);
        // The kernel requires an id, although it uses one only for anonymous sets.
        out.number(ID, 1);
        if let Some(size) = self.size {
            out.nest(SET_DESCRIPTION, |out| out.number(SET_SIZE, size));
        }
        if self.counters {
            out.nest(EXPRESSION, |out| out.text(EXPRESSION_NAME, COUNTER));
        }
        out.raw(USER_DATA, &self.user_data);
    }
}

/// What becomes of a packet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It leaves this base chain, and goes on to the next.
    Accept,
    /// It is dropped.
    Drop,
    /// It goes back to the chain that jumped here.
    Return,
    /// It goes through that chain, and comes back if that decides nothing.
    Jump(Name),
    /// It goes on in that chain instead of this one.
    Goto(Name),
    /// A verdict that was read from the kernel, and that we never write.
    Other(i32),
}

pub(super) const SET_DESCRIPTION: u16 = 9;
pub(super) const SET_SIZE: u16 = 1;
pub(super) const LIST_ITEM: u16 = 1;
pub(super) const DATA_VALUE: u16 = 1;
const DATA_VERDICT: u16 = 2;
const EXPRESSION_NAME: u16 = 1;
const EXPRESSION_DATA: u16 = 2;
const COUNTER: &str = "counter";
const COUNTER_PACKETS: u16 = 2;
const VERDICT_CODE: u16 = 1;
const VERDICT_CHAIN: u16 = 2;
const DROP: i32 = 0;
const ACCEPT: u32 = 1;
const JUMP: i32 = -3;
const GOTO: i32 = -4;
const RETURN: i32 = -5;

impl Verdict {
    pub(super) fn encode(&self, out: &mut Writer) {
        let (code, chain) = match self {
            Self::Accept => (ACCEPT.cast_signed(), None),
            Self::Drop => (DROP, None),
            Self::Return => (RETURN, None),
            Self::Jump(chain) => (JUMP, Some(chain)),
            Self::Goto(chain) => (GOTO, Some(chain)),
            Self::Other(code) => (*code, None),
        };
        out.nest(DATA_VERDICT, |out| {
            out.number(VERDICT_CODE, code.cast_unsigned());
            if let Some(chain) = chain {
                out.text(VERDICT_CHAIN, chain);
            }
        });
    }

    pub(super) fn decode(verdict: Attributes<'_>) -> Option<Self> {
        let chain = verdict.text(VERDICT_CHAIN).map(|name| Name::Owned(name.to_owned()));
        Some(match (verdict.number(VERDICT_CODE)?.cast_signed(), chain) {
            (code, _) if code == ACCEPT.cast_signed() => Self::Accept,
            (DROP, _) => Self::Drop,
            (RETURN, _) => Self::Return,
            (JUMP, Some(chain)) => Self::Jump(chain),
            (GOTO, Some(chain)) => Self::Goto(chain),
            (code, _) => Self::Other(code),
        })
    }
}

/// An element of a set or a map.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Element {
    /// Its key. Empty for the catch-all element, `*`.
    pub key: Bytes,
    /// What it maps to.
    pub value: Value,
    /// Shown by `nft`, which takes no more than 128 bytes.
    pub comment: Option<String>,
    /// The time until it expires, in a set with timeouts.
    pub expires_in: Option<Duration>,
    /// Its packet count, in a set with counters. It is read but never written.
    pub packets: Option<u64>,
}

/// What an element maps to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Value {
    /// Nothing: it is in a plain set.
    #[default]
    Nothing,
    /// A verdict.
    Verdict(Verdict),
    /// Bytes.
    Bytes(Bytes),
}

impl Element {
    const KEY: u16 = 1;
    const DATA: u16 = 2;
    const FLAGS: u16 = 3;
    const TIMEOUT: u16 = 4;
    const EXPIRATION: u16 = 5;
    const USER_DATA: u16 = 6;
    const EXPRESSION: u16 = 7;
    const CATCH_ALL: u32 = 2;
    /// The type of a comment in the user data, which is a list of a one-byte type, a one-byte
    /// length and a value.
    const COMMENT: u8 = 0;

    pub(super) fn encode_key(&self, out: &mut Writer) {
        if self.key.is_empty() {
            return out.number(Self::FLAGS, Self::CATCH_ALL);
        }
        out.nest(Self::KEY, |out| out.raw(DATA_VALUE, &self.key));
    }

    pub(super) fn encode(&self, out: &mut Writer) {
        self.encode_key(out);
        match &self.value {
            Value::Nothing => {}
            Value::Verdict(verdict) => out.nest(Self::DATA, |out| verdict.encode(out)),
            Value::Bytes(bytes) => out.nest(Self::DATA, |out| out.raw(DATA_VALUE, bytes)),
        }
        if let Some(time) = self.expires_in {
            out.raw(Self::TIMEOUT, &(time.as_millis() as u64).to_be_bytes());
        }
        if let Some(comment) = &self.comment
            && let Ok(length) = u8::try_from(comment.len() + 1)
        {
            out.raw(
                Self::USER_DATA,
                &[&[Self::COMMENT, length], comment.as_bytes(), &[0]].concat(),
            );
        }
    }

    pub(super) fn decode(attributes: Attributes<'_>) -> Option<Self> {
        let bytes = |data: &[u8]| Bytes::try_from(Attributes(data).raw(DATA_VALUE)?).ok();
        let mut element = Self::default();
        for attribute in attributes.iter() {
            let content = attribute.value();
            match (attribute.kind_bare(), content) {
                (Self::KEY, _) => element.key = bytes(content)?,
                (Self::DATA, _) => {
                    element.value = match Attributes(content).nested(DATA_VERDICT) {
                        Some(verdict) => Value::Verdict(Verdict::decode(verdict)?),
                        None => Value::Bytes(bytes(content)?),
                    };
                }
                (Self::EXPIRATION, _) => {
                    let milliseconds = u64::from_be_bytes(content.try_into().ok()?);
                    element.expires_in = Some(Duration::from_millis(milliseconds));
                }
                (Self::EXPRESSION, _) => element.packets = packets(Attributes(content)),
                (Self::USER_DATA, [Self::COMMENT, _, text @ .., 0]) => {
                    element.comment = Some(String::from_utf8_lossy(text).into_owned());
                }
                _ => {}
            }
        }
        Some(element)
    }
}

/// The count of an expression that is a counter.
fn packets(expression: Attributes<'_>) -> Option<u64> {
    expression.text(EXPRESSION_NAME).filter(|&name| name == COUNTER)?;
    let packets = expression.nested(EXPRESSION_DATA)?.raw(COUNTER_PACKETS)?;
    packets.try_into().ok().map(u64::from_be_bytes)
}
