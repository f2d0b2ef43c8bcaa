//! Our tables in the kernel: the one place that writes to them.

mod drift;
mod early;
mod features;
mod packer;
mod reader;
mod strays;
mod writer;

use std::mem;
use std::sync::Arc;

use anyhow::{Context, anyhow};
use nix::errno::Errno;
use sluice_model::{Destination, Family, Host, Name, Plan, Revision};
use sluice_netfilter::Error;
use sluice_netfilter::nft::Connection;
use sluice_rules::{KernelTable, Precedence, Ruleset, Step, table};
use sluice_status::Diagnosis;
use socket2::{Domain, Socket, Type};
use tracing::{info, warn};

pub(crate) use self::drift::Drift;
use self::drift::DriftMonitor;
use self::early::Early;
use self::reader::Reader;
use self::strays::{Alarm, StraySearch};
use self::writer::Writer;
pub(crate) use self::writer::Written;

pub(crate) struct Kernel {
    writer: Writer,
    reader: Reader,
    watch: DriftMonitor,
    strays: StraySearch,
    alarm: Option<Alarm>,
    families: Vec<Family>,
    has_failover: bool,
    had_rules: bool,
    /// `None` while we cannot be sure what the tables hold: at first, after a failure, and for a
    /// repair.
    ruleset: Option<Ruleset>,
    /// What has been read or written ahead of the first sync.
    early: Option<Early>,
    /// Why the tables were read back, until a sync succeeds.
    drift: Option<Drift>,
    /// The Services whose rules were left as the last reading found them.
    preserved: Vec<Name>,
    /// The frontends that readings have found, until a sync succeeds. One that fails may already
    /// have removed some.
    found_frontends: Vec<Destination>,
}

/// A sync that has succeeded.
pub(crate) struct Synced {
    pub(crate) written: Written,
    /// Whether it took the tables over, and did not only write changes.
    pub(crate) was_full: bool,
    /// Who had been at them since the sync before.
    pub(crate) drift: Option<Drift>,
    /// The frontends that it found in them and removed.
    pub(crate) removed_frontends: Vec<Destination>,
}

/// A sync that has failed. Some of it may be in force.
pub(crate) struct Failure {
    pub(crate) error: Error,
    /// The Service that the kernel refuses, if the fault is with one.
    pub(crate) refused: Option<Name>,
}

impl Kernel {
    /// Checks that nftables is there and that we may use it. Changes nothing.
    pub(crate) fn open() -> anyhow::Result<Self> {
        let mut connection = Connection::open().map_err(explain)?;
        let found = connection.read_table(table(Family::V4)).map_err(explain)?;
        let had_rules = found.is_some_and(|it| it.is_hooked());
        let watch = DriftMonitor::new(&connection, table(Family::V4).name)
            .context("cannot follow changes to nftables")?;
        let writer = Writer::new(connection, watch.clone());
        Ok(Self {
            writer,
            reader: Reader::open().map_err(explain)?,
            watch,
            strays: StraySearch::default(),
            alarm: None,
            families: families(),
            has_failover: true,
            had_rules,
            ruleset: None,
            early: None,
            drift: None,
            preserved: Vec::new(),
            found_frontends: Vec::new(),
        })
    }

    /// Whether an earlier process had left rules in force when this was opened.
    pub(crate) fn had_rules(&self) -> bool {
        self.had_rules
    }

    /// Fails with the names of the features that the rules need and the kernel lacks.
    pub(crate) fn check_features(&mut self, routing: &sluice_model::Routing) -> anyhow::Result<()> {
        self.survey_features(routing)?.iter().for_each(|doubt| warn!("{doubt}"));
        Ok(())
    }

    /// The same, but returns the lesser faults and logs nothing.
    pub(crate) fn survey_features(
        &mut self,
        routing: &sluice_model::Routing,
    ) -> anyhow::Result<Vec<String>> {
        let survey = features::check(self.writer.connection(), &self.families, routing)?;
        self.has_failover = survey.has_failover;
        Ok(survey.warnings)
    }

    /// Whether it has the features that failover needs, as far as they have been checked.
    pub(crate) fn has_failover(&self) -> bool {
        self.has_failover
    }

    /// From the first sync on, calls `alarm` when the tables [may have drifted](Self::has_drift),
    /// or a sync would find stray elements to delete.
    pub(crate) fn watch(&mut self, alarm: impl Fn() + Send + Sync + 'static) -> anyhow::Result<()> {
        let alarm = self.alarm.insert(Arc::new(alarm)).clone();
        self.watch.spawn(move || alarm()).context("cannot start a thread")
    }

    /// Finds out whether anyone has committed unnoticed. It takes microseconds.
    pub(crate) fn audit(&mut self) {
        self.watch.audit(self.writer.connection());
    }

    /// Whether someone else may have changed the tables since they were read.
    pub(crate) fn has_drift(&self) -> bool {
        self.watch.has_drift()
    }

    /// Has the next sync read the tables back.
    pub(crate) fn forget(&mut self) {
        self.ruleset = None;
    }

    /// The families that the kernel has.
    pub(crate) fn families(&self) -> &[Family] {
        &self.families
    }

    /// Brings the tables to `plans`, which differ from those of the last success by `revisions`.
    /// The Services in `preserved` have no plan, and keep whatever rules they have.
    pub(crate) fn sync<'a>(
        &mut self,
        host: &Arc<Host>,
        revisions: &[Revision],
        preserved: Vec<Name>,
        plans: impl FnOnce() -> Vec<(&'a Name, &'a Arc<Plan>)>,
    ) -> Result<Synced, Failure> {
        // No plan tells what such a Service has in the tables.
        if revisions.iter().any(|it| self.preserved.contains(&it.name)) {
            self.forget();
        }
        self.preserved = preserved;
        let was_full = self.ruleset.is_none();
        match self.write(host, revisions, plans) {
            Ok(written) => {
                let mut removed_frontends = mem::take(&mut self.found_frontends);
                removed_frontends.retain(|&to| !self.ruleset.iter().any(|it| it.has_frontend(to)));
                Ok(Synced { written, was_full, drift: self.drift.take(), removed_frontends })
            }
            Err(error) => {
                // Unless the tables were just read, a mismatch may be in what we take them to hold.
                let refused = self.writer.take_refused();
                let refused = refused
                    .filter(|_| (was_full || !is_mismatch(&error)) && self.is_to_blame(&error));
                Err(Failure { error, refused })
            }
        }
    }

    /// Whether the tables' content is known, so that a change can be [rehearsed](Self::rehearse).
    pub(crate) fn is_known(&self) -> bool {
        self.ruleset.is_some()
    }

    /// Fails if the kernel would refuse `revision` for a fault of its own. It changes nothing, and
    /// its cost does not depend on the other Services.
    pub(crate) fn rehearse(&mut self, revision: &Revision) -> Result<(), Error> {
        let operations = self.ruleset.as_ref().map(|it| it.preview(revision)).unwrap_or_default();
        let mut batch = self.writer.connection().batch();
        // Of a Service that is too large for one batch, the beginning must do.
        operations.chunks(1).all(|operation| batch.try_extend(operation));
        match self.writer.connection().rehearse(batch) {
            // Only a read of the tables tells all that a preserved Service has there.
            Err(error) if is_mismatch(&error) && self.preserved.contains(&revision.name) => Ok(()),
            Err(error) if self.is_to_blame(&error) => Err(error),
            _ => Ok(()),
        }
    }

    /// Whether the Service that met `error` has caused it. It has not if the table is closed to us,
    /// if the node is short of memory, or if someone has changed the table meanwhile.
    fn is_to_blame(&mut self, error: &Error) -> bool {
        use Errno::{EACCES, EAGAIN, EINTR, ENOBUFS, ENOMEM, EPERM};
        match error.errno() {
            Some(EPERM | EACCES | ENOMEM | ENOBUFS | EAGAIN | EINTR) => false,
            _ if is_mismatch(error) => {
                self.audit();
                !self.has_drift()
            }
            _ => true,
        }
    }

    fn write<'a>(
        &mut self,
        host: &Arc<Host>,
        revisions: &[Revision],
        plans: impl FnOnce() -> Vec<(&'a Name, &'a Arc<Plan>)>,
    ) -> Result<Written, Error> {
        let (mut unlisted, is_full) = (Vec::new(), self.ruleset.is_none());
        let ruleset = match self.ruleset.take() {
            Some(mut ruleset) => {
                let removal = self.strays.removal(&ruleset, self.writer.connection())?;
                self.writer.push(&removal)?;
                ruleset.update(host, revisions, |step| self.writer.push(step))?;
                ruleset
            }
            None => match self.find(host)? {
                Early::Written(tables) => {
                    self.writer.push_many(|push| tables.hook(plans(), push))?
                }
                Early::Read(found) => {
                    unlisted.extend(found.iter().flat_map(KernelTable::unlisted_maps));
                    self.take_over(found, host, plans())?
                }
            },
        };
        let written = self.writer.finish()?;
        // Only now, since kube-proxy's rules are better than a table that is days old.
        if is_full {
            self.claim_precedence()?;
        }
        self.ruleset = Some(ruleset);
        self.strays.start(unlisted, self.alarm.clone());
        Ok(written)
    }

    fn take_over(
        &mut self,
        mut found: Vec<KernelTable>,
        host: &Arc<Host>,
        plans: Vec<(&Name, &Arc<Plan>)>,
    ) -> Result<Ruleset, Error> {
        self.found_frontends.extend(found.iter().flat_map(KernelTable::frontends));
        self.found_frontends.sort_unstable();
        self.found_frontends.dedup();
        for table in &mut found {
            self.preserved.iter().for_each(|service| table.preserve(service));
        }
        let claim = self.claim();
        self.writer.push_many(|push| {
            Ruleset::take_over(found, host, plans, |step| {
                if step.needs_precedence {
                    push(&claim)?;
                }
                push(step)
            })
        })
    }

    /// Keeps the rules ahead of kube-proxy's for a little longer than [`Precedence::RENEWAL`].
    pub(crate) fn claim_precedence(&mut self) -> Result<(), Error> {
        let result = self.writer.push(&self.claim()).and_then(|()| self.writer.finish());
        self.writer.reset();
        result.map(drop)
    }

    fn claim(&self) -> Step {
        let change = self.families.iter().flat_map(|&it| Precedence(it).claim()).collect();
        Step { change, ..Step::default() }
    }

    /// Whether there are chains or sets that nothing needs.
    pub(crate) fn has_garbage(&self) -> bool {
        self.ruleset.as_ref().is_some_and(Ruleset::has_garbage)
    }

    /// Removes those that were already unused at the last call. A failure harms no routing, and
    /// leaves them for the next call or, if it is unclear what is left, for the next read-back.
    pub(crate) fn collect_garbage(&mut self) -> Result<(), Error> {
        let Some(ruleset) = &mut self.ruleset else { return Ok(()) };
        let writer = &mut self.writer;
        let result = ruleset
            .collect_garbage(|step| writer.push(step).and_then(|()| writer.finish().map(drop)));
        if result
            .as_ref()
            .is_err_and(|it| it.errno() == Some(Errno::ENOENT) || writer.commits() > 1)
        {
            self.forget();
        }
        self.writer.reset();
        result
    }

    /// What the tables hold now.
    pub(crate) fn read(&mut self) -> Result<Vec<KernelTable>, Error> {
        self.families.iter().map(|&family| self.reader.read(family)).collect()
    }
}

/// Whether the tables do not hold what the operation took them to.
fn is_mismatch(error: &Error) -> bool {
    matches!(error.errno(), Some(Errno::ENOENT | Errno::EEXIST | Errno::EBUSY))
}

fn families() -> Vec<Family> {
    let refusal = Socket::new(Domain::IPV6, Type::DGRAM, None).err();
    if refusal.is_some_and(|error| error.raw_os_error() == Some(Errno::EAFNOSUPPORT as i32)) {
        info!("this kernel has no IPv6, so only IPv4 Services are routed");
        return vec![Family::V4];
    }
    Family::BOTH.to_vec()
}

/// What to do about a failure of the very first request.
fn explain(error: Error) -> anyhow::Error {
    match error.errno() {
        Some(Errno::EPERM | Errno::EACCES) => anyhow!(Diagnosis::new(
            format!("no permission to change nftables ({error})"),
            "run as root, or add the capability NET_ADMIN to the container's securityContext; \
             --dry-run alone needs neither",
        )),
        Some(Errno::EPROTONOSUPPORT | Errno::EAFNOSUPPORT | Errno::EOPNOTSUPP | Errno::EINVAL) => {
            anyhow!(Diagnosis::new(
                format!("this kernel has no nftables ({error})"),
                "run `modprobe nf_tables` on the node, or use a kernel built with CONFIG_NF_TABLES",
            ))
        }
        _ => anyhow::Error::new(error).context("cannot reach nftables"),
    }
}

#[cfg(test)]
mod tests;
