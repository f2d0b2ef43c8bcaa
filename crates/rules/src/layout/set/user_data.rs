//! What `nft` needs to find on a set in order to print it, and that the kernel only stores.
//!
//! This is what nft 1.0.6 writes. Newer versions read it, while what they write can crash older
//! ones (kubernetes/kubernetes#136786). The numbers are those of nft's own enums.

use sluice_model::Family;

use super::{Data, Set};
use crate::layout::statement::Field;

const KEY_BYTE_ORDER: u8 = 0;
const DATA_BYTE_ORDER: u8 = 1;
const KEY_TYPEOF: u8 = 3;
const DATA_TYPEOF: u8 = 4;
const DATA_INTERVAL: u8 = 6;

const PAYLOAD: u32 = 7;
const META: u32 = 9;
const CONCATENATION: u32 = 13;
const NUMGEN: u32 = 23;

/// The type of a concatenation holds six bits for each field.
pub(super) fn type_number(fields: &[Field], family: Family) -> u32 {
    let number = |field: &Field| match (field, family) {
        (Field::Source | Field::Destination | Field::OriginalDestination, Family::V4) => 7,
        (Field::Source | Field::Destination | Field::OriginalDestination, Family::V6) => 8,
        (Field::Protocol | Field::ConnectionProtocol, _) => 12,
        (Field::Port | Field::OriginalPort, _) => 13,
        (Field::Slot(_), _) => 4,
        (Field::Pin, _) => 23,
    };
    fields.iter().fold(0, |so_far, field| so_far << 6 | number(field))
}

pub(super) fn of(set: &Set, family: Family) -> Vec<u8> {
    let describe = |kind, fields: &[Field]| match fields {
        [_] => Vec::new(),
        _ if set.needs_typeof() => item(kind, &concatenation(fields, family)),
        _ => item(kind, &concatenation(&[], family)),
    };
    let key = set.key();
    let mut parts = vec![number(KEY_BYTE_ORDER, byte_order(&key)), describe(KEY_TYPEOF, &key)];
    match set.data() {
        Data::Nothing => {}
        Data::Verdict => parts.extend([number(DATA_BYTE_ORDER, 0), number(DATA_INTERVAL, 0)]),
        Data::Fields(fields) => parts.extend([
            number(DATA_BYTE_ORDER, byte_order(fields)),
            describe(DATA_TYPEOF, fields),
            number(DATA_INTERVAL, 0),
        ]),
    }
    parts.concat()
}

fn byte_order(fields: &[Field]) -> u32 {
    const HOST: u32 = 1;
    const NETWORK: u32 = 2;
    match fields {
        [Field::Pin] => HOST,
        [_] => NETWORK,
        _ => 0,
    }
}

fn concatenation(fields: &[Field], family: Family) -> Vec<u8> {
    let numbered = |values: &[u32]| -> Vec<u8> {
        (0..).zip(values).flat_map(|(kind, &value)| number(kind, value)).collect()
    };
    let describe = |field: &Field| match (field, family) {
        (Field::Destination, Family::V4) => expression(PAYLOAD, &numbered(&[12, 12])),
        (Field::Destination, Family::V6) => expression(PAYLOAD, &numbered(&[13, 9])),
        (Field::Port, _) => expression(PAYLOAD, &numbered(&[11, 2])),
        (Field::Protocol, _) => expression(META, &numbered(&[16])),
        (Field::Pin, _) => expression(META, &numbered(&[2])),
        (&Field::Slot(modulus), _) => expression(NUMGEN, &numbered(&[1, modulus, 0])),
        _ => unreachable!("no set that is declared with `typeof` has {field:?}"),
    };
    let members: Vec<_> =
        (0..).zip(fields).flat_map(|(index, field)| item(index, &describe(field))).collect();
    expression(CONCATENATION, &members)
}

fn expression(kind: u32, details: &[u8]) -> Vec<u8> {
    [number(0, kind), item(1, details)].concat()
}

fn number(kind: u8, value: u32) -> Vec<u8> {
    item(kind, &value.to_ne_bytes())
}

fn item(kind: u8, value: &[u8]) -> Vec<u8> {
    let length = u8::try_from(value.len()).expect("four fields fit");
    [&[kind, length], value].concat()
}
