//! How long other programs, such as the CNI, have to wait for nftables.

use std::{
    sync::{Arc, Weak},
    thread,
    time::{Duration, Instant},
};

use nix::libc;
use parking_lot::Mutex;
use socket2::{Domain, Socket, Type};

use crate::Host;

const PERIOD: Duration = Duration::from_millis(5);

/// Commits an empty transaction every 5 ms, until it is dropped.
///
/// Such a transaction waits for the namespace's commit lock like any other, but changes nothing, so
/// that no proxy hears of it.
#[derive(Debug)]
pub struct CommitTimer(Arc<Mutex<Waits>>);

#[derive(Debug)]
struct Waits {
    since: Instant,
    longest: Duration,
}

impl CommitTimer {
    /// Starts to time the commits on `host`.
    pub fn start(host: &Host) -> Self {
        let waits = Arc::new(Mutex::new(Waits { since: Instant::now(), longest: Duration::ZERO }));
        let (domain, protocol) = (Domain::from(libc::AF_NETLINK), libc::NETLINK_NETFILTER.into());
        let socket = host.netns().run(|| Socket::new(domain, Type::DGRAM, Some(protocol)));
        let (socket, shared) = (socket.expect("open a netlink socket"), Arc::downgrade(&waits));
        thread::spawn(move || time_commits(&socket, &shared));
        Self(waits)
    }

    /// The longest wait since the last call. A wait that is under way will not count.
    pub fn take_longest(&self) -> Duration {
        let next = Waits { since: Instant::now(), longest: Duration::ZERO };
        std::mem::replace(&mut *self.0.lock(), next).longest
    }
}

fn time_commits(socket: &Socket, waits: &Weak<Mutex<Waits>>) {
    let batch = [libc::NFNL_MSG_BATCH_BEGIN, libc::NFNL_MSG_BATCH_END].map(message).concat();
    loop {
        let started = Instant::now();
        // The kernel does the whole transaction within this call.
        socket.send(&batch).expect("commit an empty transaction");
        let waited = started.elapsed();
        let Some(waits) = waits.upgrade() else { return };
        let mut waits = waits.lock();
        if started >= waits.since {
            waits.longest = waits.longest.max(waited);
        }
        drop(waits);
        thread::sleep(PERIOD);
    }
}

/// An `nlmsghdr` and an `nfgenmsg` that names nftables.
fn message(kind: libc::c_int) -> Vec<u8> {
    let (length, sequence_and_port, family_and_version) = (20_u32, [0; 8], [0; 2]);
    [
        &length.to_ne_bytes()[..],
        &(kind as u16).to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &sequence_and_port,
        &family_and_version,
        &(libc::NFNL_SUBSYS_NFTABLES as u16).to_be_bytes(),
    ]
    .concat()
}
