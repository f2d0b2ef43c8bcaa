//! The user data of a set, which `nft` needs in order to print it and the kernel only stores.
//!
//! This is what nft 1.0.6 writes. Newer versions read it, while what they write can crash older
//! ones (kubernetes/kubernetes#136786). The numbers are those of nft's own enums.

use sluice_model::Family;

use super::field::{Field, IP_DADDR, Selector, TH_DPORT};
use super::key::Data;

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
    fields.iter().fold(0, |so_far, field| so_far << 6 | field.data_type.info(family).number)
}

pub(super) fn of(key: &[Field], data: Data, has_typeof: bool, family: Family) -> Vec<u8> {
    let describe = |kind, fields: &[Field]| match fields {
        [only] if has_typeof => item(kind, &field(only, family)),
        [_] => Vec::new(),
        _ if has_typeof => item(kind, &concatenation(fields, family)),
        _ => item(kind, &concatenation(&[], family)),
    };
    let mut parts =
        vec![number(KEY_BYTE_ORDER, byte_order(key, family)), describe(KEY_TYPEOF, key)];
    match data {
        Data::Nothing => {}
        Data::Verdict => parts.extend([number(DATA_BYTE_ORDER, 0), number(DATA_INTERVAL, 0)]),
        Data::Fields(fields) => parts.extend([
            number(DATA_BYTE_ORDER, byte_order(fields, family)),
            describe(DATA_TYPEOF, fields),
            number(DATA_INTERVAL, 0),
        ]),
    }
    parts.concat()
}

fn byte_order(fields: &[Field], family: Family) -> u32 {
    if let [only] = fields { only.data_type.info(family).byte_order as u32 } else { 0 }
}

fn concatenation(fields: &[Field], family: Family) -> Vec<u8> {
    let members: Vec<_> =
        (0..).zip(fields).flat_map(|(index, it)| item(index, &field(it, family))).collect();
    expression(CONCATENATION, &members)
}

fn field(field: &Field, family: Family) -> Vec<u8> {
    let numbered = |values: &[u32]| -> Vec<u8> {
        (0..).zip(values).flat_map(|(kind, &value)| number(kind, value)).collect()
    };
    // `nft` identifies a payload field by its own numbers for the header and the field.
    match field.selector {
        Selector::Meta { key, .. } => expression(META, &numbered(&[key])),
        Selector::Octet { offset } => expression(PAYLOAD, &numbered(&[0, 0, 2, 8 * offset, 8])),
        Selector::Numgen { modulus } => expression(NUMGEN, &numbered(&[1, modulus, 0])),
        _ if *field == IP_DADDR && family == Family::V4 => {
            expression(PAYLOAD, &numbered(&[12, 12]))
        }
        _ if *field == IP_DADDR => expression(PAYLOAD, &numbered(&[13, 9])),
        _ if *field == TH_DPORT => expression(PAYLOAD, &numbered(&[11, 2])),
        _ => unreachable!("no set that is declared with `typeof` has {field:?}"),
    }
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
