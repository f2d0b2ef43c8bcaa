//! Socket buffers beyond the limits `net.core.rmem_max` and `wmem_max`.
//!
//! In a user namespace a size cannot be forced, and those limits silently cap it.

use std::io;
use std::os::fd::AsFd;

use nix::sys::socket::{setsockopt, sockopt};

/// Asks for a receive buffer of `bytes`.
pub fn grow_receive(socket: &impl AsFd, bytes: usize) -> io::Result<()> {
    Ok(setsockopt(socket, sockopt::RcvBufForce, &bytes)
        .or_else(|_| setsockopt(socket, sockopt::RcvBuf, &bytes))?)
}

/// Asks for a send buffer of `bytes`.
pub fn grow_send(socket: &impl AsFd, bytes: usize) -> io::Result<()> {
    Ok(setsockopt(socket, sockopt::SndBufForce, &bytes)
        .or_else(|_| setsockopt(socket, sockopt::SndBuf, &bytes))?)
}
