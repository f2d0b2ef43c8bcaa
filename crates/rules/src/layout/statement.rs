//! The part of the grammar of `nft` that our rules use. Netlink, text and JSON are derived from it.

use ipnet::IpNet;
use sluice_model::{InterfaceName, Protocol};
use sluice_netfilter::nft::{Compare, Rate, SetUpdate, Verdict};

use super::affinity::PinMap;
use super::chain::Chain;
use super::failover::{CONNECTION, FailoverSet};
use super::field::{CT_ORIGINAL_DADDR, DataType, Field, IP_SADDR, META_L4PROTO};
use super::pin::{MODULUS, NUMBER, OFFSET, SEED};
use super::port_ranges::RANGE;
use super::set::Set;

/// The kernel runs the statements of a rule in order, and leaves the rule at the first that fails.
pub(crate) type Rule = Vec<Statement>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Statement {
    /// `ip daddr != 10.0.0.0/8`
    Match(Expression, Compare, Constant),
    /// `ct status dnat`, which holds if any bit of the constant is set.
    MatchFlags(Field, Constant),
    /// `ip daddr != @set`
    MatchSet(Expression, Compare, Set),
    /// `meta mark set 0x1`
    Assign(Field, Expression),
    /// `update @map { ip saddr timeout 3s : meta mark }`, and likewise `add` and `delete`.
    UpdateSet { update: SetUpdate, set: Set, key: Expression, value: Option<Expression> },
    /// `update @set { ip saddr timeout 3s limit rate 5/second }`, which limits each key's rate.
    Meter { update: SetUpdate, set: Set, rate: Rate },
    /// `limit rate 5/second`
    Limit(Rate),
    /// `log group 1`
    Log(u16),
    /// `ip daddr vmap @map`
    Vmap(Expression, Set),
    /// `dnat ip to ...`, with an expression that gives an address, and usually a port.
    Dnat(Expression),
    /// `masquerade fully-random`
    Masquerade,
    /// `redirect`
    Redirect,
    /// `reject`
    Reject,
    /// `reject with tcp reset`
    RejectWithReset,
    /// `accept`, `drop`, `return`, `jump` or `goto`
    Verdict(Verdict),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Expression {
    /// `ip daddr`, and the other `payload`, `meta`, `ct`, `fib` and `numgen` expressions.
    Field(Field),
    Constant(DataType, Constant),
    /// `ip daddr . th dport`
    Concat(Vec<Self>),
    /// `meta mark & 0x1`
    Bitwise(Field, BitOperator, Constant),
    /// `jhash ip daddr mod 8 seed 0x1 offset 1`
    Jhash {
        input: Box<Self>,
        modulus: u32,
        seed: u32,
        offset: u32,
    },
    /// `ip daddr map @map`
    Map(Box<Self>, Set),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BitOperator {
    And,
    Or,
    Xor,
}

/// A value. A number takes its width and byte order from the field that it is used with.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Constant {
    /// A range, or a single address.
    Prefix(IpNet),
    Protocol(Protocol),
    Number(u32),
    /// A number that the text shows in hexadecimal.
    Hex(u32),
    /// A number that `nft` knows by a name.
    Symbol(&'static str, u32),
    /// Bits, which the text shows by their names.
    Flags(&'static str, u32),
    Interface(InterfaceName),
    /// Every interface whose name starts with this one.
    InterfacePrefix(InterfaceName),
}

pub(crate) const ACCEPT: Statement = Statement::Verdict(Verdict::Accept);
pub(crate) const DROP: Statement = Statement::Verdict(Verdict::Drop);
pub(crate) const RETURN: Statement = Statement::Verdict(Verdict::Return);

pub(crate) fn jump(chain: Chain) -> Statement {
    Statement::Verdict(Verdict::Jump(chain.name()))
}

pub(crate) fn goto(chain: Chain) -> Statement {
    Statement::Verdict(Verdict::Goto(chain.name()))
}

impl Field {
    pub(crate) fn is(self, value: impl Into<Constant>) -> Statement {
        Statement::Match(self.into(), Compare::Is, value.into())
    }

    pub(crate) fn is_not(self, value: impl Into<Constant>) -> Statement {
        Statement::Match(self.into(), Compare::IsNot, value.into())
    }

    /// Holds if the bits of `mask` in the field are `value`.
    pub(crate) fn masked_is(self, mask: Constant, value: Constant) -> Statement {
        Statement::Match(Expression::Bitwise(self, BitOperator::And, mask), Compare::Is, value)
    }

    pub(crate) fn set_to(self, value: Constant) -> Statement {
        Statement::Assign(self, Expression::Constant(self.data_type, value))
    }
}

/// The statements that read the key of a set from the fields that the set is declared with.
impl Set {
    pub(crate) fn key_in_rules(&self) -> Expression {
        match self {
            Self::Failover(FailoverSet::Attempts) => hash(CONNECTION),
            Self::Clients(PinMap::Shared) => {
                Expression::Concat(vec![NUMBER.into(), hash(&[IP_SADDR])])
            }
            Self::Clients(PinMap::Ranges) => {
                let client = hash(&[IP_SADDR, CT_ORIGINAL_DADDR, META_L4PROTO]);
                Expression::Concat(vec![RANGE.into(), client])
            }
            _ => concat(&self.key()),
        }
    }

    pub(crate) fn contains(self) -> Statement {
        Statement::MatchSet(self.key_in_rules(), Compare::Is, self)
    }

    pub(crate) fn lacks(self) -> Statement {
        Statement::MatchSet(self.key_in_rules(), Compare::IsNot, self)
    }

    pub(crate) fn look_up(self) -> Expression {
        Expression::Map(self.key_in_rules().into(), self)
    }

    pub(crate) fn vmap(self) -> Statement {
        Statement::Vmap(self.key_in_rules(), self)
    }

    /// In a map, the value also comes from the fields that it is declared with.
    pub(crate) fn update(self, update: SetUpdate) -> Statement {
        let (key, value) = (self.key_in_rules(), self.data().fields().map(concat));
        Statement::UpdateSet { update, set: self, key, value }
    }
}

/// The hash that makes a [pin](super::pin) of an endpoint's address and port.
pub(crate) fn hash(fields: &[Field]) -> Expression {
    Expression::Jhash { input: concat(fields).into(), modulus: MODULUS, seed: SEED, offset: OFFSET }
}

/// The concatenation of `fields`. A single field stays as it is.
pub(crate) fn concat(fields: &[Field]) -> Expression {
    match fields {
        &[only] => only.into(),
        _ => Expression::Concat(fields.iter().map(|&field| field.into()).collect()),
    }
}

impl From<Field> for Expression {
    fn from(field: Field) -> Self {
        Self::Field(field)
    }
}

impl From<IpNet> for Constant {
    fn from(range: IpNet) -> Self {
        Self::Prefix(range)
    }
}
