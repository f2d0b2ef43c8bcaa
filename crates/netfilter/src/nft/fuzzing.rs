//! The entry point for `tests/fuzz`.

use super::Element;
use super::batch::{ELEMENTS, RULE_EXPRESSIONS, TABLE, TABLE_FLAGS};
use crate::wire::{Attributes, messages};

/// Reads `datagram` in each way that a reply of nftables is read.
pub fn read(datagram: &[u8]) {
    for message in messages(datagram).flatten() {
        let object = message.attributes();
        let _ = (message.code(), object.text(TABLE), object.number(TABLE_FLAGS));
        for item in object.nested(ELEMENTS).unwrap_or_default().iter() {
            Element::decode(Attributes(item.value()));
        }
        let rule = object.nested(RULE_EXPRESSIONS).unwrap_or_default();
        rule.includes(object);
        super::iptables::decode(rule);
    }
}
