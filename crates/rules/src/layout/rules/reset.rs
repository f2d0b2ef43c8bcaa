//! The rules of the [table that resets connections](crate::layout::reset).

use sluice_model::Protocol;

use super::common::IS_TRANSLATED;
use crate::layout::field::*;
use crate::layout::reset::ResetSet;
use crate::layout::set::Set;
use crate::layout::statement::Constant::{self, Number, Symbol};
use crate::layout::statement::{Rule, Statement};

/// They run between conntrack and the translation. A look-up counts the packet.
pub(crate) fn reset_silent_endpoints() -> Vec<Rule> {
    let tcp = || Constant::Protocol(Protocol::Tcp);
    let is_segment = || META_L4PROTO.is(tcp());
    let contains = |set| Set::Reset(set).contains();
    // A SYN starts a new connection from the same port.
    let is_no_syn = TCP_FLAGS.masked_is(Symbol("syn", 0x2), Number(0));
    let from_client = CT_DIRECTION.is(Symbol("original", 0));
    vec![
        vec![is_segment(), contains(ResetSet::Received)],
        vec![is_segment(), contains(ResetSet::Dead), is_no_syn, Statement::RejectWithReset],
        // `nft` can list a conntrack port only after a test of the connection's protocol.
        vec![
            is_segment(),
            from_client,
            IS_TRANSLATED,
            CT_PROTOCOL.is(tcp()),
            contains(ResetSet::Sent),
        ],
    ]
}
