//! Keeps the [`accepts`] in each filter table of iptables, as Services and the tables change.
//!
//! The tables are polled. The older iptables sends no notifications, and a listener for those of
//! nftables would slow sluice's own large commits.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::OptionFuture;
use nix::errno::Errno;
use sluice_config::Settings;
use sluice_model::{Backoff, Commit, Family, Name, Origin, PerFamily, SelectedPlan};
use sluice_netfilter::nft::Connection;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::sleep_until;
use tracing::{debug, info, warn};

use super::accepts::{self, Accepts};
use super::iptables::{Iptables, Version};
use super::is_opened_in;
use crate::state::committed::Subscriber;
use crate::state::lease::WriteLease;

const POLL: Duration = Duration::from_secs(1);
/// After a table has been read, the next poll waits at least this long for each rule read.
const PAUSE_PER_RULE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A table is read this often even if its [`Version`] stays.
const AUDIT: Duration = Duration::from_secs(300);
/// Other programs hold the lock or commit in between, so only lasting failures are reported.
const LONGEST_RETRY: Duration = Duration::from_secs(3);
const RETRIES: Backoff = Backoff::new(Duration::from_millis(50), LONGEST_RETRY);

/// Follows the commits, and opens the host's firewall for them.
#[derive(Default)]
pub(crate) struct Firewall(watch::Sender<Routed>);

/// What the commits so far need of the firewall.
#[derive(Default)]
struct Routed {
    /// `None` until this instance has written the rules.
    masquerade_mark: Option<u32>,
    /// How often this instance has become the writer.
    take_overs: u64,
    /// Each Service's port, in the families that the Service has.
    health_check_ports: BTreeMap<Name, PerFamily<Option<u16>>>,
}

impl Subscriber for Firewall {
    fn on_commit(&self, commit: &Arc<Commit>) {
        let ports = |plan: &SelectedPlan| {
            let port = plan.service.health_check_port?.get();
            Some(PerFamily::from_fn(|family| plan.service.cluster_ips[family].map(|_| port)))
        };
        self.0.send_if_modified(|routed| {
            let mark =
                (commit.origin != Origin::Planned).then(|| commit.host.masquerade_bit.mask());
            let mut is_news = commit.origin == Origin::TookOver || routed.masquerade_mark != mark;
            routed.masquerade_mark = mark;
            routed.take_overs += u64::from(commit.origin == Origin::TookOver);
            for change in &commit.changes {
                let new = change.new.as_ref().and_then(ports);
                let old = match new {
                    Some(new) => routed.health_check_ports.insert(change.name.clone(), new),
                    None => routed.health_check_ports.remove(&change.name),
                };
                is_news |= old != new;
            }
            is_news
        });
    }
}

impl Routed {
    fn accepts(&self, family: Family) -> Option<Accepts> {
        let ports = self.health_check_ports.values().filter_map(|ports| ports[family]);
        Some(Accepts {
            family: sluice_rules::table(family).family,
            masquerade_mark: self.masquerade_mark?,
            hairpins: true,
            health_check_ports: ports.collect(),
        })
    }
}

impl Firewall {
    /// Returns only with an error.
    pub(crate) async fn run(
        self: Arc<Self>,
        families: Vec<Family>,
        mut settings: watch::Receiver<Arc<Settings>>,
        lease: WriteLease,
    ) -> anyhow::Result<()> {
        let (mut routed, mut connection) = (self.0.subscribe(), Connection::open()?);
        let tables = families.into_iter().flat_map(Iptables::both).map(FilterTable::new);
        let (mut tables, mut take_overs) = (Vec::from_iter(tables), 0);
        loop {
            let opens = is_opened_in(settings.borrow_and_update().mode);
            let has_written = routed.borrow_and_update().masquerade_mark.is_some();
            let latest = routed.borrow().take_overs;
            if mem::replace(&mut take_overs, latest) != latest {
                // Another instance may have written meanwhile.
                tables.iter_mut().for_each(FilterTable::forget);
            }
            let mut next = None;
            if let Some(permit) = lease.permit().filter(|_| has_written) {
                for table in &mut tables {
                    table.want(routed.borrow().accepts(table.iptables.family).filter(|_| opens));
                }
                let poll = move || {
                    let _permit = permit;
                    tables.iter_mut().for_each(|table| table.poll(&mut connection));
                    (tables, connection)
                };
                (tables, connection) = spawn_blocking(poll).await?;
                next = tables.iter().filter_map(|table| table.due).min();
            }
            tokio::select! {
                changed = routed.changed() => changed?,
                // There is no sender without `--config`.
                Ok(()) = settings.changed() => {}
                Some(()) = OptionFuture::from(next.map(|it| sleep_until(it.into()))) => {}
            }
        }
    }
}

/// The filter table of one backend and family, whether it exists or not.
struct FilterTable {
    iptables: Iptables,
    /// `None` if it is to have nothing of ours.
    wanted: Option<Accepts>,
    /// `None` once it has been closed.
    due: Option<Instant>,
    /// The version in which it was last found as wanted.
    checked: Option<Version>,
    audit_at: Instant,
    /// Until the next audit, because each attempt makes the kernel look for the module.
    lacks_bpf: bool,
    retries: Backoff,
}

impl FilterTable {
    fn new(iptables: Iptables) -> Self {
        let now = Instant::now();
        Self {
            iptables,
            wanted: None,
            due: Some(now),
            checked: None,
            audit_at: now,
            lacks_bpf: false,
            retries: RETRIES,
        }
    }

    fn want(&mut self, wanted: Option<Accepts>) {
        if self.wanted != wanted {
            self.wanted = wanted;
            self.forget();
        }
    }

    fn forget(&mut self) {
        (self.due, self.checked) = (Some(Instant::now()), None);
    }

    fn poll(&mut self, connection: &mut Connection) {
        let now = Instant::now();
        if self.due.is_none_or(|due| now < due) {
            return;
        }
        if self.audit_at <= now {
            (self.audit_at, self.checked, self.lacks_bpf) = (now + AUDIT, None, false);
        }
        let pause = match self.sync(connection) {
            Ok(rules_read) => {
                self.retries.reset();
                let pause = PAUSE_PER_RULE.mul_f64(rules_read as f64).clamp(POLL, LONGEST_PAUSE);
                self.wanted.is_some().then_some(pause)
            }
            Err(error) => Some(self.fail(&error)),
        };
        self.due = pause.map(|pause| Instant::now() + pause);
    }

    /// Returns how many rules it has read.
    fn sync(&mut self, connection: &mut Connection) -> anyhow::Result<usize> {
        let iptables = self.iptables;
        let version = iptables.filter_version(connection)?;
        if version.is_some() && version == self.checked {
            return Ok(0);
        }
        let mut update = |hairpins| {
            let wanted = self.wanted.clone().map(|it| Accepts { hairpins, ..it });
            iptables.update_filter(connection, |chains| match &wanted {
                Some(wanted) => accepts::open(chains, wanted),
                None => accepts::close(chains),
            })
        };
        let updated = match update(!self.lacks_bpf) {
            // The kernel does not say which match it lacks, and kube-proxy needs all the others.
            Err(error) if self.wanted.is_some() && !self.lacks_bpf && is_missing_module(&error) => {
                let updated = update(false)?;
                self.lacks_bpf = true;
                warn!(
                    "the firewall in {iptables} may stop a pod that reaches itself through a \
                     Service; run `modprobe xt_bpf` on the node"
                );
                updated
            }
            result => result?,
        };
        match (updated.has_opened_or_closed(), &self.wanted) {
            (true, Some(_)) => info!("opened the firewall in {iptables} for Service traffic"),
            (true, None) => info!("removed sluice's chains from {iptables}"),
            (false, _) if updated.edits.is_empty() => {}
            (false, _) => debug!("updated sluice's chains in {iptables}"),
        }
        self.checked = version.filter(|_| updated.edits.is_empty());
        Ok(updated.rules_read)
    }

    /// Returns the wait before the next attempt.
    fn fail(&mut self, error: &anyhow::Error) -> Duration {
        let (iptables, last_wait, wait) = (self.iptables, self.retries.wait(), self.retries.fail());
        if wait == LONGEST_RETRY && last_wait < wait {
            let remedy = if is_missing_module(error) {
                "; run `modprobe -a nft_compat xt_conntrack xt_mark xt_tcpudp` on the node"
            } else {
                ""
            };
            warn!(
                "cannot update the firewall in {iptables}, and will try again: {error:#}{remedy}"
            );
        } else {
            debug!("cannot update the firewall in {iptables} now: {error:#}");
        }
        wait
    }
}

fn is_missing_module(error: &anyhow::Error) -> bool {
    let from_nft = error.downcast_ref().and_then(sluice_netfilter::Error::errno);
    let from_legacy = error.downcast_ref().and_then(std::io::Error::raw_os_error);
    from_nft.or(from_legacy.map(Errno::from_raw)) == Some(Errno::ENOENT)
}
