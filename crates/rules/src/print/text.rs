//! The syntax of `nft -f`.

use std::fmt::{self, Display};
use std::io::{self, Write};
use std::sync::Arc;

use sluice_model::Family;
use sluice_netfilter::nft::{Compare, Element, Value, Verdict};

use super::{Listing, Literal, hook_name, type_name};
use crate::compile::frontend::PortId;
use crate::layout::arrivals::{ARRIVAL_TIMEOUT, SENDER_TIMEOUT};
use crate::layout::pin;
use crate::layout::set::{Data, Set};
use crate::layout::statement::{End, Field, Statement};
use crate::table;

pub(super) fn write(listing: &Listing, out: &mut dyn Write) -> io::Result<()> {
    let family = listing.family;
    let name = format!("{} {}", table(family).family, table(family).name);
    writeln!(out, "add table {name}\ndelete table {name}\ntable {name} {{")?;
    for (chain, rules) in &listing.chains {
        writeln!(out, "\tchain {} {{", chain.name())?;
        if let Some(hook) = chain.hook() {
            let (kind, point, priority) = (hook.kind.name(), hook_name(hook.point), hook.priority);
            writeln!(out, "\t\ttype {kind} hook {point} priority {priority}; policy accept;")?;
        }
        for rule in rules {
            writeln!(out, "\t\t{}", join(rule.iter().map(|it| statement(it, family)), " "))?;
        }
        writeln!(out, "\t}}\n")?;
    }
    for (index, (set, elements)) in listing.sets.iter().enumerate() {
        let gap = if index == 0 { "" } else { "\n" };
        let kind = if set.data() == Data::Nothing { "set" } else { "map" };
        writeln!(out, "{gap}\t{kind} {} {{\n\t\t{}", set.name(), set_type(set, family))?;
        if set.has_intervals() {
            writeln!(out, "\t\tflags interval")?;
        }
        if set.is_dynamic() {
            writeln!(out, "\t\tflags dynamic,timeout")?;
        }
        if set.has_counters() {
            writeln!(out, "\t\tcounter")?;
        }
        if !elements.is_empty() {
            writeln!(out, "\t\telements = {{")?;
            for item in elements {
                writeln!(out, "\t\t\t{},", element(set, item, family))?;
            }
            writeln!(out, "\t\t}}")?;
        }
        writeln!(out, "\t}}")?;
    }
    writeln!(out, "}}")
}

fn set_type(set: &Set, family: Family) -> String {
    let describe = |fields: &[Field]| match set.needs_typeof() {
        true => key(fields, family),
        false => join(fields.iter().map(|&it| type_name(it, family)), " . "),
    };
    let keyword = if set.needs_typeof() { "typeof" } else { "type" };
    let key = describe(&set.key());
    match set.data() {
        Data::Nothing => format!("{keyword} {key}"),
        Data::Verdict => format!("{keyword} {key} : verdict"),
        Data::Fields(fields) => format!("{keyword} {key} : {}", describe(fields)),
    }
}

pub(super) fn element(set: &Set, element: &Element, family: Family) -> String {
    let mut text = join(Literal::read(&set.key(), family, &element.key, &element.key_end), " . ");
    if let Some(comment) = &element.comment {
        text += &format!(" comment \"{comment}\"");
    }
    match (&element.value, set.data()) {
        (Value::Verdict(Verdict::Jump(chain)), _) => format!("{text} : jump {chain}"),
        (Value::Verdict(Verdict::Goto(chain)), _) => format!("{text} : goto {chain}"),
        (Value::Verdict(_), _) => format!("{text} : drop"),
        (Value::Bytes(bytes), Data::Fields(fields)) => {
            format!("{text} : {}", join(Literal::read(fields, family, bytes, &[]), " . "))
        }
        _ => text,
    }
}

pub(super) fn statement(statement: &Statement, family: Family) -> String {
    let ip = table(family).family;
    let not = |sense: &Compare| if *sense == Compare::IsNot { "!= " } else { "" };
    let clients = |port: &Arc<PortId>| Set::Clients(port.clone()).name();
    match statement {
        Statement::Within(end, sense, range) => {
            let single = range.prefix_len() == range.max_prefix_len();
            let range = if single { range.addr().to_string() } else { range.to_string() };
            format!("{} {}{range}", key(&[(*end).into()], family), not(sense))
        }
        Statement::OnNode(End::Source, sense) => format!("fib saddr type {}local", not(sense)),
        Statement::OnNode(End::Destination, sense) => format!("fib daddr type {}local", not(sense)),
        Statement::Interface(sense, name) => format!("iifname {}\"{}\"", not(sense), name.as_str()),
        Statement::InterfacePrefix(sense, name) => {
            format!("iifname {}\"{}*\"", not(sense), name.as_str())
        }
        Statement::Protocol(protocol) => format!("meta l4proto {protocol}"),
        Statement::TcpPort(port) => format!("tcp dport {port}"),
        Statement::Translated => "ct status dnat".to_owned(),
        Statement::In(sense, set) => {
            format!("{} {}@{}", key(&set.key(), family), not(sense), set.name())
        }
        Statement::Marked(bit) => format!("meta mark & {:#x} != 0", bit.mask()),
        Statement::Mark(bit) => format!("meta mark set meta mark | {:#x}", bit.mask()),
        Statement::Unmark(bit) => format!("meta mark set meta mark ^ {:#x}", bit.mask()),
        Statement::Dispatch(fields, map) => format!("{} vmap @{}", key(fields, family), map.name()),
        Statement::Dnat(fields, map) => {
            format!("dnat {ip} to {} map @{}", key(fields, family), map.name())
        }
        Statement::ClearPin => "meta priority set none".to_owned(),
        Statement::LoadPin(port) => format!("meta priority set {ip} saddr map @{}", clients(port)),
        Statement::ComputePin => format!(
            "meta priority set jhash {ip} daddr . th dport mod {} seed {:#x} offset {}",
            pin::MODULUS,
            pin::SEED,
            pin::OFFSET
        ),
        Statement::SavePin(port, seconds) => {
            format!("update @{} {{ {ip} saddr timeout {seconds}s : meta priority }}", clients(port))
        }
        Statement::DeletePin(port) => {
            format!("delete @{} {{ {ip} saddr : meta priority }}", clients(port))
        }
        &Statement::NoteArrival(keyed_by) => {
            let (set, frontend) = (Set::Arrivals(keyed_by).name(), key(&keyed_by.key(&[]), family));
            format!("update @{set} {{ {frontend} timeout {}s }}", ARRIVAL_TIMEOUT.as_secs())
        }
        &Statement::NoteSender(keyed_by) => {
            let (map, frontend) =
                (Set::Senders(keyed_by).name(), key(&Set::Senders(keyed_by).key(), family));
            format!(
                "add @{map} {{ {frontend} timeout {}s : {ip} saddr }}",
                SENDER_TIMEOUT.as_secs()
            )
        }
        Statement::Masquerade => "masquerade fully-random".to_owned(),
        Statement::Redirect => "redirect".to_owned(),
        Statement::ConnectionMark(mark) => format!("ct mark {mark:#010x}"),
        Statement::FromClient => "ct direction original".to_owned(),
        Statement::Reset => "reject with tcp reset".to_owned(),
        Statement::Reject => "reject".to_owned(),
        Statement::Drop => "drop".to_owned(),
        Statement::Jump(chain) => format!("jump {}", chain.name()),
        Statement::Goto(chain) => format!("goto {}", chain.name()),
    }
}

fn key(fields: &[Field], family: Family) -> String {
    let ip = table(family).family;
    let field = |field: &Field| match field {
        Field::Source => format!("{ip} saddr"),
        Field::Destination => format!("{ip} daddr"),
        Field::Protocol => "meta l4proto".to_owned(),
        Field::Port => "th dport".to_owned(),
        Field::ConnectionProtocol => "ct protocol".to_owned(),
        Field::OriginalDestination => format!("ct original {ip} daddr"),
        Field::OriginalPort => "ct original proto-dst".to_owned(),
        Field::Slot(modulus) => format!("numgen random mod {modulus}"),
        Field::Pin => "meta priority".to_owned(),
    };
    join(fields.iter().map(field), " . ")
}

fn join(parts: impl IntoIterator<Item = impl Display>, separator: &str) -> String {
    parts.into_iter().map(|part| part.to_string()).collect::<Vec<_>>().join(separator)
}

impl Display for Literal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Range(range) => range.fmt(f),
            Self::Protocol(protocol) => protocol.fmt(f),
            Self::Number(number) => number.fmt(f),
        }
    }
}
