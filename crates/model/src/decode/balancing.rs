//! The values of the balancing annotations. Each parser is given its text trimmed and in lower case.

use std::cmp::Reverse;
use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use jiff::SignedDuration;

use super::annotations::{Annotations, BALANCE, SLOW_START, SPLIT};
use super::check::{self, Check, Quoted};
use crate::balancing::MAX_BALANCED_FRONTENDS;
use crate::{Balance, Balancing, Protocol, Service, ServicePort, SplitGroup};

const MAX_GROUPS: usize = 32;
const MAX_PREFIX_BYTES: usize = 253;
const MAX_PORT_RANGES: usize = 64;
const MAX_WEIGHT: u16 = 1000;
const MAX_SLOW_START: Duration = Duration::from_hours(24);

/// `service` has its ports and addresses.
pub(super) fn read(
    annotations: &Annotations<'_>,
    service: &Service,
    check: &mut Check<'_>,
) -> Option<Arc<Balancing>> {
    let fits = || match service.has_room_for_shares() {
        true => Ok(()),
        false => Err(format!(
            "the Service's ports times its addresses are {}, and this annotation allows \
             {MAX_BALANCED_FRONTENDS}, so divide the Service",
            service.size()
        )),
    };
    let balancing = Balancing {
        split: annotations.parse(SPLIT, check, |it| fits().and(split(it))).unwrap_or_default(),
        slow_start: annotations.parse(SLOW_START, check, |it| fits().and(slow_start(it))).flatten(),
        balance: annotations.parse(BALANCE, check, |it| match balance(it)? {
            Balance::Random => Ok(Balance::Random),
            hashed => fits().map(|()| hashed),
        }),
    };
    (balancing != Balancing::default()).then(|| balancing.into())
}

fn split(text: &str) -> Result<Box<[SplitGroup]>, String> {
    let mut groups = list(text, MAX_GROUPS, "groups", split_group)?;
    groups.sort_by(|a, b| {
        (Reverse(a.prefix.len()), &a.prefix).cmp(&(Reverse(b.prefix.len()), &b.prefix))
    });
    if let Some(pair) = groups.windows(2).find(|pair| pair[0].prefix == pair[1].prefix) {
        return Err(format!("the prefix {} is given twice", Quoted(&pair[0].prefix)));
    }
    let sum: u32 = groups.iter().map(|it| u32::from(it.basis_points)).sum();
    if sum > SplitGroup::WHOLE.into() {
        return Err(format!(
            "the percentages add up to {}, which is over 100",
            f64::from(sum) / 100.0
        ));
    }
    Ok(groups.into())
}

fn split_group(text: &str) -> Result<SplitGroup, String> {
    let (prefix, percent) = (text.split_once('='))
        .ok_or_else(|| format!("{} is not of the form PREFIX=PERCENT", Quoted(text)))?;
    let (prefix, percent) = (prefix.trim(), percent.trim());
    let is_legal = |byte: u8| byte.is_ascii_alphanumeric() || b"-.".contains(&byte);
    if !(1..=MAX_PREFIX_BYTES).contains(&prefix.len()) || !prefix.bytes().all(is_legal) {
        return Err(format!(
            "no pod's name begins with {}, so use letters, digits, dashes and dots",
            Quoted(prefix)
        ));
    }
    let number = percent.strip_suffix('%').unwrap_or(percent).trim_end().parse::<f64>().ok();
    let number =
        (number.filter(|it| *it == 0.0 || (0.01..=100.0).contains(it))).ok_or_else(|| {
            format!("{} is neither 0 nor a percentage from 0.01 to 100", Quoted(percent))
        })?;
    Ok(SplitGroup { prefix: prefix.into(), basis_points: (number * 100.0).round() as u16 })
}

/// `None` for a duration of zero.
fn slow_start(text: &str) -> Result<Option<Duration>, String> {
    let parsed = if text == "0" { Ok(SignedDuration::ZERO) } else { text.parse() };
    let duration = (parsed.ok().and_then(|it| Duration::try_from(it).ok()))
        .filter(|it| *it <= MAX_SLOW_START)
        .ok_or_else(|| format!("{} is not a duration of up to 24h with its unit", Quoted(text)))?;
    Ok(Some(duration).filter(|it| !it.is_zero()))
}

fn balance(text: &str) -> Result<Balance, String> {
    let letters = |name: &str| name.replace(['-', '_', ' '], "");
    (Balance::ALL.into_iter().find(|it| letters(it.name()) == letters(text)))
        .ok_or_else(|| check::unknown(text, "random, source-hash or flow-hash"))
}

pub(super) fn weight(text: &str) -> Result<u16, String> {
    (text.parse().ok().filter(|it| *it <= MAX_WEIGHT))
        .ok_or_else(|| format!("{} is not a whole number from 0 to {MAX_WEIGHT}", Quoted(text)))
}

/// Each range as a port of the Service, which is named after its numbers.
pub(super) fn port_ranges(text: &str) -> Result<Vec<ServicePort>, String> {
    let mut ranges = list(text, MAX_PORT_RANGES, "ranges", port_range)?;
    ranges.sort_by_key(|it| (it.protocol, it.port));
    let overlaps =
        |a: &ServicePort, b: &ServicePort| a.protocol == b.protocol && a.last_port >= Some(b.port);
    match ranges.windows(2).find(|pair| overlaps(&pair[0], &pair[1])) {
        Some(pair) => Err(format!("{} and {} overlap, so join them", pair[0].name, pair[1].name)),
        None => Ok(ranges),
    }
}

/// As in a Service's ports, the protocol is TCP unless another is given.
fn port_range(text: &str) -> Result<ServicePort, String> {
    let (ports, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
    let protocol: Protocol = check::protocol(Some(&protocol.trim().to_ascii_uppercase()))?;
    let (first, last) = ports.split_once('-').unwrap_or((ports, ports));
    let [Ok(first), Ok(last)] = [first, last].map(|it| it.trim().parse::<NonZeroU16>()) else {
        return Err(format!(
            "{} is not of the form FIRST-LAST/PROTOCOL with ports from 1 to 65535",
            Quoted(text)
        ));
    };
    if first > last {
        return Err(format!("the range {first}-{last} ends before it begins"));
    }
    let port = ServicePort::new(&format!("{first}-{last}"), protocol, first);
    Ok(ServicePort { last_port: Some(last), ..port })
}

/// Items are separated by commas or, as in a YAML block, by lines.
fn list<T>(
    text: &str,
    most: usize,
    what: &str,
    parse: fn(&str) -> Result<T, String>,
) -> Result<Vec<T>, String> {
    let items = text.split([',', '\n']).map(str::trim).filter(|it| !it.is_empty());
    if items.clone().nth(most).is_some() {
        return Err(format!("it has more than the limit of {most} {what}"));
    }
    items.map(parse).collect()
}

#[cfg(test)]
mod tests;
