//! Notifications from `log group` statements (NFLOG). They say only that a rule has matched.

use std::os::fd::{AsFd, OwnedFd};

use netlink_packet_core::NLM_F_ACK;

use crate::Error;
use crate::socket::Socket;
use crate::wire::{Header, Writer};

/// `NFULNL_MSG_CONFIG` in `NFNL_SUBSYS_ULOG`.
const CONFIGURE: u16 = 0x401;
/// `NFULA_CFG_*`.
const COMMAND: u16 = 1;
const MODE: u16 = 2;
const QUEUE_THRESHOLD: u16 = 5;
const BIND: u8 = 1;
/// `struct nfulnl_msg_config_mode`, for `NFULNL_COPY_META`: no byte of the packet is copied.
const METADATA_ONLY: [u8; 6] = [0, 0, 0, 0, 1, 0];

/// A socket that gets a datagram for each packet that a rule logs to `group`, or `ENOBUFS` for
/// several. A group has one listener, so this fails with `EPERM` if it has one already.
pub fn listen(group: u16) -> Result<OwnedFd, Error> {
    let mut socket = Socket::open()?;
    let header = Header { kind: CONFIGURE, flags: NLM_F_ACK, resource: group, ..Header::default() };
    let configure = |out: &mut Writer| {
        out.raw(COMMAND, &[BIND]);
        out.raw(MODE, &METADATA_ONLY);
        // Otherwise the kernel holds a notification back for a second, or until it has 100.
        out.number(QUEUE_THRESHOLD, 1);
    };
    socket.exchange(&format!("listen to log group {group}"), header, configure, |_| Ok(()))?;
    Ok(socket.as_fd().try_clone_to_owned()?)
}
