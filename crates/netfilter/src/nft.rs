//! nftables: atomic batches of changes, reading a table back, and notifications of commits.
//!
//! Only what sluice uses is bound. Attribute numbers are those of `linux/netfilter/nf_tables.h`.

mod batch;
mod chains;
mod expression;
mod firewalls;
#[cfg(fuzzing)]
pub mod fuzzing;
mod iptables;
mod monitor;
mod objects;
mod read;

pub use batch::{Batch, Operation};
pub use expression::{
    Compare, Direction, Expression, PayloadBase, Rate, Register, SetUpdate, Source,
};
pub use firewalls::DroppingChain;
pub use iptables::IptablesDump;
pub use monitor::{Monitor, Notification, Program};
pub use objects::{
    Bytes, Element, Hook, HookKind, HookPoint, Name, Set, SetData, Table, Value, Verdict,
};
pub use read::{ChainDump, SetDump, TableDump};

use nix::errno::Errno;

use crate::Error;
use crate::socket::Socket;
use crate::wire::Header;

/// `NFNL_SUBSYS_NFTABLES`.
const SUBSYSTEM: u16 = 10;

/// A commit holds a lock that the CNI and the kubelet also need. This many bytes are about 9,000
/// elements, or under 100 ms.
const LARGEST_BATCH: usize = 512 * 1024;

/// `NFT_MSG_*`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Request {
    NewTable = 0,
    GetTable = 1,
    DeleteTable = 2,
    NewChain = 3,
    GetChain = 4,
    DeleteChain = 5,
    NewRule = 6,
    GetRule = 7,
    DeleteRule = 8,
    NewSet = 9,
    GetSet = 10,
    DeleteSet = 11,
    NewElement = 12,
    GetElement = 13,
    DeleteElement = 14,
}

impl Request {
    fn header(self, table: Table) -> Header {
        Header {
            kind: SUBSYSTEM << 8 | self as u16,
            family: table.family as u8,
            ..Header::default()
        }
    }
}

/// A connection to nftables in the network namespace of the thread that opened it.
#[derive(Debug)]
pub struct Connection {
    socket: Socket,
    batch_limit: usize,
}

impl Connection {
    /// Opens a socket. A lack of permission shows only at the first request.
    pub fn open() -> Result<Self, Error> {
        let socket = Socket::open()?;
        let batch_limit = socket.grow_send_buffer(LARGEST_BATCH)?;
        Ok(Self { socket, batch_limit })
    }

    /// An empty batch that takes no more than this connection can send at once.
    pub fn batch(&self) -> Batch {
        Batch::new(self.batch_limit)
    }

    /// Applies `batch` atomically, and leaves it empty.
    pub fn commit(&mut self, batch: &mut Batch) -> Result<(), Error> {
        if batch.is_empty() {
            return Ok(());
        }
        let reply = self.socket.transact(batch.seal());
        let result = outcome(batch, reply);
        batch.clear();
        result
    }

    /// Creates a table that only this connection can change, and that ends with it.
    pub fn add_owned_table(&mut self, table: Table) -> Result<(), Error> {
        let mut batch = self.batch();
        batch.add_owned_table(table);
        self.commit(&mut batch)
    }

    /// Checks whether the kernel would accept `batch`, as `nft --check` does. Nothing changes.
    pub fn rehearse(&mut self, mut batch: Batch) -> Result<(), Error> {
        if batch.is_empty() {
            return Ok(());
        }
        let reply = self.socket.transact(batch.without_end());
        outcome(&mut batch, reply)
    }
}

fn outcome(batch: &mut Batch, reply: Result<Option<(u32, Errno)>, Error>) -> Result<(), Error> {
    batch.refused_at = None;
    let Some((sequence, errno)) = reply? else { return Ok(()) };
    batch.refused_at = (sequence > 0).then_some(sequence as usize);
    Err(Error::Refused { request: batch.describe(sequence), errno })
}
