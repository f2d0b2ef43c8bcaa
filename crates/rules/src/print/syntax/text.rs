//! Statements and expressions as `nft` writes them.

use std::fmt::Display;
use std::time::Duration;

use sluice_model::Family;
use sluice_netfilter::nft::{Compare, Direction, Rate, Verdict};

use crate::layout::field::{DataType, Field, Header, Selector};
use crate::layout::statement::{BitOperator, Constant, Expression, Rule, Statement};
use crate::layout::table::table;

pub(crate) fn rule(rule: &Rule, family: Family) -> String {
    join(rule.iter().map(|it| statement(it, family)), " ")
}

fn statement(statement: &Statement, family: Family) -> String {
    let text = |it| expression(it, family);
    let operator = |sense: &Compare| match sense {
        Compare::Is => "",
        Compare::IsNot => "!= ",
        Compare::AtMost => "<= ",
        Compare::AtLeast => ">= ",
    };
    match statement {
        Statement::Match(left @ Expression::Bitwise(..), Compare::Is, right) => {
            format!("{} == {}", text(left), constant(right))
        }
        Statement::Match(left, sense, right) => {
            format!("{} {}{}", text(left), operator(sense), constant(right))
        }
        Statement::MatchFlags(of, flags) => format!("{} {}", field(of, family), constant(flags)),
        Statement::MatchSet(key, sense, set) => {
            format!("{} {}@{}", text(key), operator(sense), set.name())
        }
        Statement::Assign(to, value) => format!("{} set {}", field(to, family), text(value)),
        Statement::UpdateSet { update, set, key, value } => {
            let mut element = text(key);
            element.extend(update.timeout().map(timeout));
            element.extend(value.as_ref().map(|it| format!(" : {}", text(it))));
            format!("{} @{} {{ {element} }}", update.name(), set.name())
        }
        Statement::Meter { update, set, rate } => {
            let (key, timeout) = (
                expression(&set.key_in_rules(), family),
                update.timeout().map(timeout).unwrap_or_default(),
            );
            format!("{} @{} {{ {key}{timeout} {} }}", update.name(), set.name(), limit(*rate))
        }
        Statement::Limit(rate) => limit(*rate),
        Statement::Log(group) => format!("log group {group}"),
        Statement::Vmap(key, map) => format!("{} vmap @{}", text(key), map.name()),
        Statement::Dnat(to) => format!("dnat {} to {}", table(family).family, text(to)),
        Statement::Masquerade => "masquerade fully-random".to_owned(),
        Statement::Redirect => "redirect".to_owned(),
        Statement::Reject => "reject".to_owned(),
        Statement::RejectWithReset => "reject with tcp reset".to_owned(),
        Statement::Verdict(it) => verdict(it),
    }
}

fn timeout(timeout: Duration) -> String {
    match timeout.subsec_millis() {
        0 => format!(" timeout {}s", timeout.as_secs()),
        _ => format!(" timeout {}ms", timeout.as_millis()),
    }
}

fn limit(Rate(rate): Rate) -> String {
    format!("limit rate {rate}/second burst {rate} packets")
}

pub(crate) fn expression(of: &Expression, family: Family) -> String {
    let text = |it| expression(it, family);
    match of {
        Expression::Field(it) => field(&it.in_rule(family), family),
        Expression::Constant(_, value) => constant(value),
        Expression::Concat(parts) => join(parts.iter().map(text), " . "),
        Expression::Bitwise(left, operator, right) => {
            let operator = match operator {
                BitOperator::And => '&',
                BitOperator::Or => '|',
                BitOperator::Xor => '^',
            };
            format!("{} {operator} {}", field(left, family), constant(right))
        }
        Expression::Jhash { input, modulus, seed, offset } => {
            format!("jhash {} mod {modulus} seed {seed:#x} offset {offset}", text(input))
        }
        Expression::Map(key, map) => format!("{} map @{}", text(key), map.name()),
    }
}

pub(crate) fn field(field: &Field, family: Family) -> String {
    match field.selector {
        Selector::Payload { header, name, .. } => format!("{} {name}", header_name(header, family)),
        Selector::Octet { offset } => format!("@nh,{},8", 8 * offset),
        Selector::Meta { text, .. } => text.to_owned(),
        Selector::Ct { direction, name, .. } => {
            let direction = match direction {
                None => "",
                Some(Direction::Original) => "original ",
                Some(Direction::Reply) => "reply ",
            };
            format!("ct {direction}{}", ct_key(name, field.data_type, family))
        }
        Selector::FibType { text, .. } => format!("fib {text} type"),
        Selector::Numgen { modulus } => format!("numgen random mod {modulus}"),
    }
}

pub(crate) fn constant(constant: &Constant) -> String {
    match constant {
        Constant::Prefix(it) if it.prefix_len() == it.max_prefix_len() => it.addr().to_string(),
        Constant::Prefix(range) => range.to_string(),
        Constant::Protocol(protocol) => protocol.to_string(),
        Constant::Number(number) => number.to_string(),
        Constant::Hex(number) => format!("{number:#x}"),
        Constant::Symbol(name, _) | Constant::Flags(name, _) => (*name).to_owned(),
        Constant::Interface(name) => format!("\"{}\"", name.as_str()),
        Constant::InterfacePrefix(name) => format!("\"{}*\"", name.as_str()),
    }
}

pub(crate) fn verdict(verdict: &Verdict) -> String {
    match verdict {
        Verdict::Accept => "accept".to_owned(),
        Verdict::Return => "return".to_owned(),
        Verdict::Jump(chain) => format!("jump {chain}"),
        Verdict::Goto(chain) => format!("goto {chain}"),
        Verdict::Drop | Verdict::Other(_) => "drop".to_owned(),
    }
}

pub(super) fn header_name(header: Header, family: Family) -> String {
    match header {
        Header::Ip => table(family).family.to_string(),
        Header::Transport(None) => "th".to_owned(),
        Header::Transport(Some(protocol)) => protocol.to_string(),
        Header::Icmp if family == Family::V4 => "icmp".to_owned(),
        Header::Icmp => "icmpv6".to_owned(),
    }
}

/// The key of an address names its family, as in `ip6 daddr`.
pub(super) fn ct_key(name: &str, data_type: DataType, family: Family) -> String {
    match data_type {
        DataType::Address => format!("{} {name}", table(family).family),
        _ => name.to_owned(),
    }
}

pub(crate) fn join(parts: impl IntoIterator<Item = impl Display>, separator: &str) -> String {
    parts.into_iter().map(|part| part.to_string()).collect::<Vec<_>>().join(separator)
}
