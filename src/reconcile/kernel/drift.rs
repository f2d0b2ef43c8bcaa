//! Notices when someone else changes our tables.
//!
//! The kernel's notifications tell of it at once. The kernel also numbers all commits, so counting those
//! that we made or heard of shows whether any went unheard, without reading a table.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io, thread};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use parking_lot::Mutex;
use sluice_netfilter::Error;
use sluice_netfilter::nft::{Connection, Monitor, Notification, Program};

/// Between readings, so that a program that commits all the time wakes us seldom.
const PAUSE: Duration = Duration::from_millis(100);

/// Why the tables may not be as we left them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Drift {
    ForeignWriter(Program),
    /// There were commits, to whatever table, of which no notification came.
    Unheard,
}

impl fmt::Display for Drift {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ForeignWriter(Program { name, id }) => write!(f, "{name:?} (process {id})"),
            Self::Unheard => f.write_str("an unknown program"),
        }
    }
}

#[derive(Clone)]
pub(super) struct DriftMonitor(Arc<Mutex<Ledger>>);

struct Ledger {
    monitor: Monitor,
    /// The kernel's generation, if we know of every commit.
    expected: u32,
    /// The last that a notification has named since the last audit.
    heard: Option<u32>,
    drift: Option<Drift>,
}

impl DriftMonitor {
    /// It hears nothing before its first [`audit`](Self::audit).
    pub(super) fn new(connection: &Connection, table: &'static str) -> Result<Self, Error> {
        let monitor = connection.monitor(table)?;
        let ledger = Ledger { monitor, expected: 0, heard: None, drift: None };
        Ok(Self(Arc::new(Mutex::new(ledger))))
    }

    /// Starts a thread that reads the notifications, and calls `alarm` when it finds drift.
    pub(super) fn spawn(&self, alarm: impl Fn() + Send + 'static) -> io::Result<()> {
        let (ledger, socket) =
            (self.0.clone(), self.0.lock().monitor.as_fd().try_clone_to_owned()?);
        let follow = move || {
            loop {
                // Whatever ends the wait, reading does no harm.
                _ = poll(&mut [PollFd::new(socket.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE);
                let arose = ledger.lock().catch_up();
                if arose {
                    alarm();
                }
                if !ledger.lock().monitor.is_within_commit() {
                    thread::sleep(PAUSE);
                }
            }
        };
        thread::Builder::new().name("nft-monitor".into()).spawn(follow).map(drop)
    }

    /// Listens, and becomes suspicious unless every commit since the last audit is accounted for.
    pub(super) fn audit(&self, connection: &mut Connection) {
        let listening = self.0.lock().monitor.listen(true);
        let generation = listening.and_then(|()| connection.generation());
        let mut ledger = self.0.lock();
        ledger.catch_up();
        let heard = ledger.heard.take();
        // Others may have committed since we asked.
        let latest = generation.ok().map(|asked| {
            heard.filter(|it| it.wrapping_sub(asked).cast_signed() > 0).unwrap_or(asked)
        });
        if latest != Some(ledger.expected) {
            ledger.drift.get_or_insert(Drift::Unheard);
        }
        ledger.expected = latest.unwrap_or(ledger.expected);
    }

    /// Stops listening until the next [`audit`](Self::audit).
    pub(super) fn pause_monitor(&self) {
        // A failure only costs time.
        _ = self.0.lock().monitor.listen(false);
    }

    pub(super) fn count_own_commit(&self) {
        let mut ledger = self.0.lock();
        ledger.expected = ledger.expected.wrapping_add(1);
    }

    pub(super) fn has_drift(&self) -> bool {
        self.0.lock().drift.is_some()
    }

    pub(super) fn take_drift(&self) -> Option<Drift> {
        self.0.lock().drift.take()
    }
}

impl Ledger {
    /// Returns whether this has found drift where there was none.
    fn catch_up(&mut self) -> bool {
        let Self { monitor, expected, heard, drift } = self;
        let was_calm = drift.is_none();
        monitor.drain(|notification| match notification {
            Notification::Commit { generation, foreign_writer } => {
                (*expected, *heard) = (expected.wrapping_add(1), Some(generation));
                *drift = foreign_writer.map(Drift::ForeignWriter).or(drift.take());
            }
            Notification::Lost => _ = drift.get_or_insert(Drift::Unheard),
        });
        was_calm && drift.is_some()
    }
}

#[cfg(test)]
mod tests {
    use sluice_lab::{Host, Lab};

    use super::*;

    fn audit(watch: &DriftMonitor, connection: &mut Connection) -> Option<Drift> {
        watch.audit(connection);
        watch.take_drift()
    }

    fn start(host: &Host) -> (DriftMonitor, Connection) {
        let mut connection = host.netns().run(Connection::open).unwrap();
        let watch = host.netns().run(|| DriftMonitor::new(&connection, "sluice")).unwrap();
        audit(&watch, &mut connection);
        (watch, connection)
    }

    fn elements(count: u32) -> String {
        Vec::from_iter((0..count).map(|it| it.to_string())).join(",")
    }

    #[test]
    fn other_tables_are_no_drift_however_much_they_change() {
        let lab = Lab::new();
        let (watch, mut connection) = start(&lab.client);
        // Unfiltered, the notifications of these would not fit the socket.
        let many = elements(80_000);
        lab.client
            .nft(&format!("table ip cni {{ set s {{ type mark; elements = {{ {many} }} }}; }}"));
        lab.client.nft("add table inet sluice; add table ip sluice-gate");
        assert_eq!(audit(&watch, &mut connection), None);
    }

    #[test]
    fn a_table_that_ends_with_its_owner_is_no_drift() {
        let lab = Lab::new();
        let (watch, mut connection) = start(&lab.client);
        let mut owner = lab.client.netns().run(Connection::open).unwrap();
        owner.add_owned_table(sluice_rules::ResetTable(sluice_model::Family::V4).id()).unwrap();
        drop(owner);
        sluice_lab::wait_for("no table", || lab.client.nft("list tables"), String::is_empty);
        assert_eq!(audit(&watch, &mut connection), None);
    }

    #[test]
    fn our_table_is_noticed_anywhere_in_a_commit() {
        let lab = Lab::new();
        let (watch, mut connection) = start(&lab.client);
        for count in [1, 7, 30, 500] {
            let set = format!("s{count} {{ type mark; elements = {{ {} }} }}", elements(count));
            lab.client.nft(&format!(
                "add table ip cni; add set ip cni {set}; add table ip6 sluice; delete table ip6 sluice"
            ));
            let found = audit(&watch, &mut connection);
            assert!(
                matches!(&found, Some(Drift::ForeignWriter(it)) if it.name == "nft"),
                "{found:?}"
            );
        }
    }

    #[test]
    fn a_commit_without_a_notification_is_found_by_the_audit() {
        let lab = Lab::new();
        let (watch, mut connection) = start(&lab.client);
        watch.pause_monitor();
        lab.client.nft("add table ip sluice");
        assert_eq!(audit(&watch, &mut connection), Some(Drift::Unheard));
        assert_eq!(audit(&watch, &mut connection), None);
    }
}
