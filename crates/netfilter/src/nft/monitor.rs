//! Notifications of the commits of other programs.

use std::os::fd::{AsFd, BorrowedFd};

use netlink_packet_core::NLM_F_ACK;
use nix::errno::Errno;
use socket2::{SockFilter, SockRef};

use super::batch::TABLE;
use super::{Connection, SUBSYSTEM};
use crate::socket::Socket;
use crate::wire::{Header, Message};
use crate::{Error, Family};

/// `NFNLGRP_NFTABLES`.
const GROUP: u32 = 7;
/// The message that ends the notifications of each commit. It comes in a datagram of its own.
const NEW_GENERATION: u16 = SUBSYSTEM << 8 | 15;
const GET_GENERATION: u16 = SUBSYSTEM << 8 | 16;
const GENERATION_ID: u16 = 1;
const PROCESS_ID: u16 = 2;
const PROCESS_NAME: u16 = 3;
/// Room for the notifications of several thousand commits. It takes memory only while they wait.
const BACKLOG: usize = 2 << 20;
/// A datagram of notifications is at most a page, which on most machines holds fewer than this.
const MESSAGES_FILTERED: usize = 80;

/// What a [`Monitor`] has received.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Notification {
    /// Another program has committed.
    Commit {
        /// The [generation](Connection::generation) that it made.
        generation: u32,
        /// The program, if it has changed one of the watched tables.
        foreign_writer: Option<Program>,
    },
    /// Some notifications were lost because the receive buffer was full.
    Lost,
}

/// The program that made a commit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Program {
    /// The name of its thread, which the program chooses. It has at most 15 bytes.
    pub name: String,
    /// The id of its thread, outside any container.
    pub id: u32,
}

/// Receives notifications of all commits except those of one [`Connection`]. Its file descriptor is
/// readable while notifications wait.
#[derive(Debug)]
pub struct Monitor {
    socket: Socket,
    table: &'static str,
    /// Whether the commit whose notifications are arriving has changed a watched table.
    touched: bool,
}

impl Connection {
    /// A monitor for the `ip` and `ip6` tables of this name. It does not [listen](Monitor::listen) yet.
    pub fn monitor(&self, table: &'static str) -> Result<Monitor, Error> {
        let socket = Socket::open()?;
        socket.grow_receive_buffer(BACKLOG)?;
        let own = self.socket.port()?;
        let attach = |depth| SockRef::from(&socket).attach_filter(&filter(own, table, depth));
        // `net.core.optmem_max` may leave no room for the longest filter. A shorter one works too,
        // but passes more datagrams.
        let shorter = (1..MESSAGES_FILTERED).rev().step_by(8);
        shorter
            .fold(attach(MESSAGES_FILTERED), |so_far, depth| so_far.or_else(|_| attach(depth)))?;
        Ok(Monitor { socket, table, touched: false })
    }

    /// A number that grows by one with each commit that changes any table. On return, the notifications
    /// of all commits up to that one have been sent.
    pub fn generation(&mut self) -> Result<u32, Error> {
        let header = Header { kind: GET_GENERATION, flags: NLM_F_ACK, ..Header::default() };
        let mut generation = None;
        let note = |message: Message<'_>| {
            generation = message.attributes().number(GENERATION_ID);
            Ok(())
        };
        self.socket.exchange("report the nftables generation", header, |_| {}, note)?;
        // The number grows before the notifications go out. An empty batch waits for the commit to end.
        self.socket.look_up("commit an empty batch", self.batch().close(), |_| Ok(()))?;
        generation.ok_or(Error::Malformed)
    }
}

impl Monitor {
    /// Starts or stops listening. While anyone listens, the kernel builds a notice for each element
    /// that is committed, even if no filter lets it through.
    pub fn listen(&self, on: bool) -> Result<(), Error> {
        self.socket.subscribe(GROUP, on)
    }

    /// Whether a commit to a watched table has been heard in part. The rest follows at once.
    pub fn is_within_commit(&self) -> bool {
        self.touched
    }

    /// Passes on the notifications that have arrived, without waiting.
    pub fn drain(&mut self, mut each: impl FnMut(Notification)) {
        let Self { socket, table, touched } = self;
        loop {
            let read = socket.drain(|message| {
                let attributes = message.attributes();
                if message.kind == NEW_GENERATION {
                    let foreign_writer = std::mem::take(touched).then(|| Program {
                        name: attributes.text(PROCESS_NAME).unwrap_or_default().to_owned(),
                        id: attributes.number(PROCESS_ID).unwrap_or_default(),
                    });
                    let generation = attributes.number(GENERATION_ID).unwrap_or_default();
                    each(Notification::Commit { generation, foreign_writer });
                } else if attributes.text(TABLE) == Some(table) {
                    let families = [Family::Ip as u8, Family::Ip6 as u8];
                    *touched |= message.payload.first().is_some_and(|it| families.contains(it));
                }
            });
            let Err(error) = read else { return };
            each(Notification::Lost);
            if error.errno() != Some(Errno::ENOBUFS) {
                return;
            }
        }
    }
}

impl AsFd for Monitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// A classic BPF program that drops the notifications for the port `own`. Of the others it passes the
/// ends of commits, and datagrams in which the name of some table starts as `table` does.
///
/// It cannot loop, so it has the steps for `depth` messages, and passes a datagram with more. A load
/// past the end drops the datagram. Loads are big-endian, and netlink's headers are not.
fn filter(own: u32, table: &str, depth: usize) -> Vec<SockFilter> {
    const LOAD_WORD: u16 = 0x20;
    const LOAD_HALF: u16 = 0x28;
    const LOAD_WORD_AT_X: u16 = 0x40;
    const LOAD_HALF_AT_X: u16 = 0x48;
    const SET_X: u16 = 0x01;
    const ADD_X: u16 = 0x0c;
    const MULTIPLY: u16 = 0x24;
    const AND: u16 = 0x54;
    const SHIFT_RIGHT: u16 = 0x74;
    const COPY_TO_X: u16 = 0x07;
    const IF_EQUAL: u16 = 0x15;
    const RETURN: u16 = 0x06;
    const PASS: u32 = u32::MAX;
    const DROP: u32 = 0;
    // Offsets in a message. Each notification has the name of its table as its first attribute.
    const KIND: u32 = 4;
    const PORT: u32 = 12;
    const NAME: u32 = 24;

    let step = |code, value| SockFilter::new(code, 0, 0, value);
    let return_if =
        |value, verdict| [SockFilter::new(IF_EQUAL, 0, 1, value), step(RETURN, verdict)];
    let name =
        u32::from_be_bytes(std::array::from_fn(|at| *table.as_bytes().get(at).unwrap_or(&0)));

    let mut program = vec![step(LOAD_WORD, PORT)];
    program.extend(return_if(own.to_be(), DROP));
    program.push(step(LOAD_HALF, KIND));
    program.extend(return_if(NEW_GENERATION.to_be().into(), PASS));
    program.push(step(SET_X, 0));
    for _ in 0..depth {
        program.push(step(LOAD_WORD_AT_X, NAME));
        program.extend(return_if(name, PASS));
        if cfg!(target_endian = "little") {
            // The length, with its two bytes swapped: `ba` is the middle of `abab`.
            let swap = [step(MULTIPLY, 0x1_0001), step(SHIFT_RIGHT, 8), step(AND, 0xffff)];
            program.push(step(LOAD_HALF_AT_X, 0));
            program.extend(swap);
        } else {
            program.push(step(LOAD_WORD_AT_X, 0));
        }
        program.extend([step(ADD_X, 0), step(COPY_TO_X, 0)]);
    }
    program.push(step(RETURN, PASS));
    program
}
