//! Statements and expressions in libnftables JSON.

use nftables::expr::{
    self, BinaryOperation, CT, CTDir, Elem, Fib, FibResult, JHash, Meta, NamedExpression as Named,
    NgMode, Numgen, Payload, PayloadField, Prefix,
};
use nftables::stmt::{
    self, JumpTarget, Mangle, Match, NAT, NATFamily, NATFlag, Operator, Reject, RejectType,
    VerdictMap,
};
use serde_json::{Value, json};
use sluice_model::Family;
use sluice_netfilter::nft::{Compare, Direction, Rate, SetUpdate, Verdict};

use super::text::{self, ct_key, header_name};
use crate::layout::field::{Field, Selector};
use crate::layout::set::Set;
use crate::layout::statement::{BitOperator, Constant, Expression, Rule, Statement};

pub(crate) type Json = expr::Expression<'static>;

pub(crate) fn rule(rule: &Rule, family: Family) -> Value {
    rule.iter().map(|it| statement(it, family)).collect()
}

fn statement(statement: &Statement, family: Family) -> Value {
    use stmt::Statement as Out;
    let of = |it| expression(it, family);
    let compare = |left, sense: &Compare, right| {
        let op = match sense {
            Compare::Is => Operator::EQ,
            Compare::IsNot => Operator::NEQ,
            Compare::AtMost => Operator::LEQ,
            Compare::AtLeast => Operator::GEQ,
        };
        Out::Match(Match { left: of(left), right, op })
    };
    let nat = NAT { addr: None, family: None, port: None, flags: None };
    let statement = match statement {
        Statement::Match(left, sense, right) => compare(left, sense, constant(right)),
        Statement::MatchFlags(left, flags) => Out::Match(Match {
            left: field(left, family),
            right: constant(flags),
            op: Operator::IN,
        }),
        Statement::MatchSet(key, sense, set) => compare(key, sense, reference(set)),
        Statement::Assign(to, value) => {
            Out::Mangle(Mangle { key: field(to, family), value: of(value) })
        }
        // The `nftables` crate's schema can neither change a map nor delete from a set.
        Statement::UpdateSet { update, set, key, value } => {
            let (op, set, elem) = (update.name(), reference(set), element(of(key), *update));
            return match value {
                Some(it) => {
                    json!({ "map": { "op": op, "elem": elem, "data": of(it), "map": set } })
                }
                None => json!({ "set": { "op": op, "elem": elem, "set": set } }),
            };
        }
        Statement::Meter { update, set, rate } => {
            let elem = element(expression(&set.key_in_rules(), family), *update);
            return json!({ "set": { "op": update.name(), "elem": elem, "set": reference(set), "stmt": [limit(*rate)] } });
        }
        Statement::Limit(rate) => return limit(*rate),
        Statement::Log(group) => return json!({ "log": { "group": group } }),
        Statement::Vmap(key, map) => {
            Out::VerdictMap(VerdictMap { key: of(key), data: reference(map) })
        }
        Statement::Dnat(to) => {
            let family = Some(if family == Family::V4 { NATFamily::IP } else { NATFamily::IP6 });
            Out::DNAT(Some(NAT { addr: Some(of(to)), family, ..nat }))
        }
        Statement::Masquerade => {
            Out::Masquerade(Some(NAT { flags: Some([NATFlag::FullyRandom].into()), ..nat }))
        }
        Statement::Redirect => Out::Redirect(None),
        Statement::Reject => Out::Reject(Some(Reject::new(None, None))),
        Statement::RejectWithReset => {
            Out::Reject(Some(Reject::new(Some(RejectType::TCPReset), None)))
        }
        Statement::Verdict(it) => match it.clone() {
            Verdict::Accept => Out::Accept(None),
            Verdict::Return => Out::Return(None),
            Verdict::Jump(target) => Out::Jump(JumpTarget { target }),
            Verdict::Goto(target) => Out::Goto(JumpTarget { target }),
            Verdict::Drop | Verdict::Other(_) => Out::Drop(None),
        },
    };
    json!(statement)
}

/// The format has whole seconds only, so a shorter timeout is rounded up.
fn element(key: Json, update: SetUpdate) -> Json {
    let Some(timeout) = update.timeout() else { return key };
    let timeout = timeout.as_millis().div_ceil(1000).try_into().ok();
    Json::Named(Named::Elem(Elem { val: key.into(), timeout, ..Elem::default() }))
}

fn limit(Rate(rate): Rate) -> Value {
    json!({ "limit": { "rate": rate, "burst": rate, "per": "second" } })
}

pub(crate) fn expression(expression: &Expression, family: Family) -> Json {
    let of = |it| self::expression(it, family);
    match expression {
        Expression::Field(it) => field(&it.in_rule(family), family),
        Expression::Constant(_, value) => constant(value),
        Expression::Concat(parts) => Json::Named(Named::Concat(parts.iter().map(of).collect())),
        Expression::Bitwise(left, operator, right) => {
            let (left, right) = (field(left, family), constant(right));
            Json::BinaryOperation(Box::new(match operator {
                BitOperator::And => BinaryOperation::AND(left, right),
                BitOperator::Or => BinaryOperation::OR(vec![left, right]),
                BitOperator::Xor => BinaryOperation::XOR(left, right),
            }))
        }
        Expression::Jhash { input, modulus, seed, offset } => {
            let (expr, seed, offset) = (of(input).into(), Some(*seed), Some(*offset));
            Json::Named(Named::JHash(JHash { hash_mod: *modulus, offset, expr, seed }))
        }
        Expression::Map(key, map) => {
            Json::Named(Named::Map(expr::Map { key: of(key), data: reference(map) }.into()))
        }
    }
}

fn field(field: &Field, family: Family) -> Json {
    Json::Named(match field.selector {
        Selector::Payload { header, name, .. } => {
            let protocol = header_name(header, family).into();
            Named::Payload(Payload::PayloadField(PayloadField { protocol, field: name.into() }))
        }
        Selector::Octet { offset } => {
            let raw = expr::PayloadRaw { base: expr::PayloadBase::NH, offset: 8 * offset, len: 8 };
            Named::Payload(Payload::PayloadRaw(raw))
        }
        Selector::Meta { json, .. } => Named::Meta(Meta { key: json }),
        Selector::Ct { direction, name, .. } => {
            let dir = direction.map(|it| match it {
                Direction::Original => CTDir::Original,
                Direction::Reply => CTDir::Reply,
            });
            Named::CT(CT { key: ct_key(name, field.data_type, family).into(), family: None, dir })
        }
        Selector::FibType { json, .. } => {
            Named::Fib(Fib { result: FibResult::Type, flags: [json].into() })
        }
        Selector::Numgen { modulus } => {
            Named::Numgen(Numgen { mode: NgMode::Random, ng_mod: modulus, offset: Some(0) })
        }
    })
}

pub(crate) fn constant(constant: &Constant) -> Json {
    match constant {
        Constant::Prefix(range) if range.prefix_len() < range.max_prefix_len() => {
            let (addr, len) = (string(range.addr()).into(), range.prefix_len().into());
            Json::Named(Named::Prefix(Prefix { addr, len }))
        }
        Constant::Prefix(_) | Constant::Protocol(_) | Constant::Symbol(..) => {
            string(text::constant(constant))
        }
        Constant::Number(number) | Constant::Hex(number) | Constant::Flags(_, number) => {
            Json::Number(*number)
        }
        Constant::Interface(name) => string(name.as_str()),
        Constant::InterfacePrefix(name) => string(format_args!("{}*", name.as_str())),
    }
}

fn reference(set: &Set) -> Json {
    string(format_args!("@{}", set.name()))
}

fn string(text: impl ToString) -> Json {
    Json::String(text.to_string().into())
}
