//! libnftables JSON, one command to a line.

use std::io::{self, Write};
use std::time::Duration;

use ipnet::IpNet;
use nftables::expr::{
    self, BinaryOperation, CT, CTDir, Elem, Fib, FibFlag, FibResult, JHash, Meta, MetaKey,
    NamedExpression as Named, NgMode, Numgen, Payload, PayloadField, Prefix,
};
use nftables::schema::{self, NfCmd, NfListObject as Object};
use nftables::stmt::{
    self, JumpTarget, Mangle, Match, NAT, NATFamily, NATFlag, Operator, Reject, RejectType,
    VerdictMap,
};
use nftables::types::{NfChainPolicy, NfChainType, NfFamily, NfHook};
use serde_json::{Value, json};
use sluice_model::Family;
use sluice_netfilter::nft::{self, Compare, Element, HookKind, HookPoint, Verdict};

use super::{Listing, Literal, gaps};
use crate::layout::arrivals::{ARRIVAL_TIMEOUT, SENDER_TIMEOUT};
use crate::layout::chain::Chain;
use crate::layout::pin;
use crate::layout::set::{Data, Set};
use crate::layout::statement::{End, Field, Statement};
use crate::table;

type Expression = expr::Expression<'static>;

pub(super) fn write(
    listings: impl Iterator<Item = Listing>,
    out: &mut dyn Write,
) -> io::Result<()> {
    write!(out, r#"{{"nftables":["#)?;
    for (index, command) in listings.flat_map(|listing| commands(&listing)).enumerate() {
        write!(out, "{}\n{command}", if index == 0 { "" } else { "," })?;
    }
    writeln!(out, "\n]}}")
}

fn commands(listing: &Listing) -> Vec<Value> {
    let (ours, name) = (listing.family, table(listing.family).name);
    let family = if ours == Family::V4 { NfFamily::IP } else { NfFamily::IP6 };
    let whole = || Object::Table(schema::Table { family, name: name.into(), handle: None });
    let mut commands = [NfCmd::Add(whole()), NfCmd::Delete(whole()), NfCmd::Add(whole())]
        .map(|it| json!(it))
        .to_vec();
    commands.extend(listing.chains.iter().map(|(chain, _)| add_chain(chain, family, name)));
    for (set, elements) in &listing.sets {
        commands.push(gaps::add_set(set, ours));
        if !elements.is_empty() {
            let elem = elements.iter().map(|it| element(set, it, ours)).collect();
            let elements = schema::Element { family, table: name.into(), name: set.name(), elem };
            commands.push(json!(NfCmd::Add(Object::Element(elements))));
        }
    }
    for (chain, rules) in &listing.chains {
        commands.extend(rules.iter().map(|statements| {
            let rule = schema::Rule {
                family,
                table: name.into(),
                chain: chain.name(),
                ..Default::default()
            };
            gaps::add_rule(rule, statements.iter().map(|it| statement(it, ours)).collect())
        }));
    }
    commands
}

fn add_chain(chain: &Chain, family: NfFamily, table: &str) -> Value {
    let hook = chain.hook();
    json!(NfCmd::Add(Object::Chain(schema::Chain {
        family,
        table: table.into(),
        name: chain.name(),
        _type: hook.map(|hook| match hook.kind {
            HookKind::Nat => NfChainType::NAT,
            HookKind::Filter => NfChainType::Filter,
        }),
        hook: hook.map(|hook| match hook.point {
            HookPoint::Prerouting => NfHook::Prerouting,
            HookPoint::Input => NfHook::Input,
            HookPoint::Output => NfHook::Output,
            HookPoint::Postrouting => NfHook::Postrouting,
        }),
        prio: hook.map(|hook| hook.priority),
        policy: hook.map(|_| NfChainPolicy::Accept),
        ..Default::default()
    })))
}

pub(super) fn element(set: &Set, element: &Element, family: Family) -> Expression {
    let fields = |fields: &[Field], bytes: &[u8], end: &[u8]| {
        concatenate(Literal::read(fields, family, bytes, end).into_iter().map(|it| match it {
            Literal::Address(address) => text(address),
            Literal::Range(range) => prefix(range),
            Literal::Protocol(protocol) => text(protocol),
            Literal::Number(number) => Expression::Number(number),
        }))
    };
    let mut key = fields(&set.key(), &element.key, &element.key_end);
    if let Some(comment) = element.comment.clone() {
        let comment = Some(comment.into());
        key = Expression::Named(Named::Elem(Elem { val: key.into(), comment, ..Elem::default() }));
    }
    let value = match (&element.value, set.data()) {
        (nft::Value::Verdict(verdict), _) => Expression::Verdict(match verdict.clone() {
            Verdict::Jump(target) => expr::Verdict::Jump(JumpTarget { target }),
            Verdict::Goto(target) => expr::Verdict::Goto(JumpTarget { target }),
            _ => expr::Verdict::Drop,
        }),
        (nft::Value::Bytes(bytes), Data::Fields(data)) => fields(data, bytes, &[]),
        _ => return key,
    };
    Expression::List(vec![key, value])
}

pub(super) fn statement(statement: &Statement, family: Family) -> Value {
    let compare = |left, op, right| stmt::Statement::Match(Match { left, right, op });
    let test = |left, sense: &Compare, right| {
        compare(left, if *sense == Compare::Is { Operator::EQ } else { Operator::NEQ }, right)
    };
    let assign = |key, value| stmt::Statement::Mangle(Mangle { key: meta(key), value });
    let binary = |operation| Expression::BinaryOperation(Box::new(operation));
    let reference = |set: &Set| text(format_args!("@{}", set.name()));
    let look_up = |fields: &[Field], map: &Set| {
        let map = expr::Map { key: key(fields, family), data: reference(map) };
        Expression::Named(Named::Map(map.into()))
    };
    let nat = NAT { addr: None, family: None, port: None, flags: None };
    let (mark, pin) = (meta(MetaKey::Mark), meta(MetaKey::Priority));
    let (client, number) = (key(&[Field::Source], family), Expression::Number);
    json!(match statement {
        Statement::Within(end, sense, range) => {
            test(key(&[(*end).into()], family), sense, prefix(*range))
        }
        Statement::OnNode(end, sense) => {
            let flag = if *end == End::Source { FibFlag::Saddr } else { FibFlag::Daddr };
            let fib = Fib { result: FibResult::Type, flags: [flag].into() };
            test(Expression::Named(Named::Fib(fib)), sense, text("local"))
        }
        Statement::Interface(sense, name) =>
            test(meta(MetaKey::Iifname), sense, text(name.as_str())),
        Statement::InterfacePrefix(sense, name) => {
            test(meta(MetaKey::Iifname), sense, text(format_args!("{}*", name.as_str())))
        }
        Statement::Protocol(protocol) =>
            compare(meta(MetaKey::L4proto), Operator::EQ, text(protocol)),
        &Statement::TcpPort(port) =>
            compare(payload("tcp", "dport"), Operator::EQ, number(port.into())),
        Statement::Translated => compare(connection("status", None), Operator::IN, text("dnat")),
        Statement::ConnectionMark(mark) =>
            compare(connection("mark", None), Operator::EQ, number(*mark)),
        Statement::FromClient =>
            compare(connection("direction", None), Operator::EQ, text("original")),
        Statement::In(sense, set) => test(key(&set.key(), family), sense, reference(set)),
        Statement::Marked(bit) => {
            compare(
                binary(BinaryOperation::AND(mark, number(bit.mask()))),
                Operator::NEQ,
                number(0),
            )
        }
        Statement::Mark(bit) => {
            assign(MetaKey::Mark, binary(BinaryOperation::OR(vec![mark, number(bit.mask())])))
        }
        Statement::Unmark(bit) => {
            assign(MetaKey::Mark, binary(BinaryOperation::XOR(mark, number(bit.mask()))))
        }
        Statement::Dispatch(fields, map) => {
            stmt::Statement::VerdictMap(VerdictMap {
                key: key(fields, family),
                data: reference(map),
            })
        }
        Statement::Dnat(fields, map) => {
            let family = Some(if family == Family::V4 { NATFamily::IP } else { NATFamily::IP6 });
            stmt::Statement::DNAT(Some(NAT { addr: Some(look_up(fields, map)), family, ..nat }))
        }
        Statement::ClearPin => assign(MetaKey::Priority, text("none")),
        Statement::LoadPin(port) => {
            assign(MetaKey::Priority, look_up(&[Field::Source], &Set::Clients(port.clone())))
        }
        Statement::ComputePin => {
            let expr = key(&[Field::Destination, Field::Port], family).into();
            let (seed, offset) = (Some(pin::SEED), Some(pin::OFFSET));
            let hash = JHash { hash_mod: pin::MODULUS, offset, expr, seed };
            assign(MetaKey::Priority, Expression::Named(Named::JHash(hash)))
        }
        Statement::SavePin(port, seconds) => {
            let timed = timed(client, Duration::from_secs(seconds.get().into()));
            return gaps::change_map("update", &Set::Clients(port.clone()), &timed, &pin);
        }
        Statement::DeletePin(port) => {
            return gaps::change_map("delete", &Set::Clients(port.clone()), &client, &pin);
        }
        &Statement::NoteArrival(keyed_by) => stmt::Statement::Set(stmt::Set {
            op: stmt::SetOp::Update,
            elem: timed(key(&keyed_by.key(&[]), family), ARRIVAL_TIMEOUT),
            set: format!("@{}", Set::Arrivals(keyed_by).name()).into(),
        }),
        &Statement::NoteSender(keyed_by) => {
            let timed = timed(key(&Set::Senders(keyed_by).key(), family), SENDER_TIMEOUT);
            return gaps::change_map("add", &Set::Senders(keyed_by), &timed, &client);
        }
        Statement::Masquerade => {
            stmt::Statement::Masquerade(Some(NAT {
                flags: Some([NATFlag::FullyRandom].into()),
                ..nat
            }))
        }
        Statement::Redirect => stmt::Statement::Redirect(None),
        Statement::Reject => stmt::Statement::Reject(Some(Reject::new(None, None))),
        Statement::Reset =>
            stmt::Statement::Reject(Some(Reject::new(Some(RejectType::TCPReset), None))),
        Statement::Drop => stmt::Statement::Drop(None),
        Statement::Jump(chain) => stmt::Statement::Jump(JumpTarget { target: chain.name() }),
        Statement::Goto(chain) => stmt::Statement::Goto(JumpTarget { target: chain.name() }),
    })
}

pub(super) fn key(fields: &[Field], family: Family) -> Expression {
    let ip = table(family).family.to_string();
    concatenate(fields.iter().map(|field| match *field {
        Field::Source => payload(&ip, "saddr"),
        Field::Destination => payload(&ip, "daddr"),
        Field::Protocol => meta(MetaKey::L4proto),
        Field::Port => payload("th", "dport"),
        Field::ConnectionProtocol => connection("protocol", None),
        Field::OriginalDestination => connection(&format!("{ip} daddr"), Some(CTDir::Original)),
        Field::OriginalPort => connection("proto-dst", Some(CTDir::Original)),
        Field::Slot(ng_mod) => Expression::Named(Named::Numgen(Numgen {
            mode: NgMode::Random,
            ng_mod,
            offset: Some(0),
        })),
        Field::Pin => meta(MetaKey::Priority),
    }))
}

fn timed(key: Expression, timeout: Duration) -> Expression {
    let timeout = timeout.as_secs().try_into().ok();
    Expression::Named(Named::Elem(Elem { val: key.into(), timeout, ..Elem::default() }))
}

fn concatenate(parts: impl Iterator<Item = Expression>) -> Expression {
    match <[_; 1]>::try_from(Vec::from_iter(parts)) {
        Ok([only]) => only,
        Err(parts) => Expression::Named(Named::Concat(parts)),
    }
}

fn prefix(range: IpNet) -> Expression {
    if range.prefix_len() == range.max_prefix_len() {
        return text(range.addr());
    }
    let prefix = Prefix { addr: text(range.addr()).into(), len: range.prefix_len().into() };
    Expression::Named(Named::Prefix(prefix))
}

fn payload(protocol: &str, field: &'static str) -> Expression {
    let field = PayloadField { protocol: protocol.to_owned().into(), field: field.into() };
    Expression::Named(Named::Payload(Payload::PayloadField(field)))
}

fn meta(key: MetaKey) -> Expression {
    Expression::Named(Named::Meta(Meta { key }))
}

fn connection(key: &str, dir: Option<CTDir>) -> Expression {
    Expression::Named(Named::CT(CT { key: key.to_owned().into(), family: None, dir }))
}

fn text(text: impl ToString) -> Expression {
    Expression::String(text.to_string().into())
}
