//! Removes the rules of the kube-proxy that sluice replaces, and of no other.
//!
//! A kube-proxy that came before us holds its ports, so it can be asked whether it still runs. One
//! that was started beside an instance of sluice cannot get them. That one is the way back, so a
//! successor of that instance leaves rules that are younger than ours. The [`iptables`] and [`ipvs`]
//! modes need more to tell the two apart.

pub(crate) mod iptables;
pub(crate) mod ipvs;

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyhow::Context;
use sluice_config::Settings;
use sluice_model::Family;
use sluice_netfilter::Error;
use sluice_netfilter::nft::{Connection, Operation, Table};
use sluice_rules::table;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::http;
use crate::node::firewall::{self, Iptables};
use crate::node::nftables;
use crate::state::committed::CommittedReader;
use crate::state::lease::WriteLease;

/// In sluice's own image, `kube-proxy` is sluice, and would remove the wrong rules.
pub(crate) const CLEANUP: &str = "once kube-proxy has stopped, reboot the node, or run `kubectl debug \
    node/NODE --profile=sysadmin --image=KUBE_PROXY_IMAGE -- kube-proxy --cleanup` with kube-proxy's own image";
const PAUSE: Duration = Duration::from_millis(500);
const PATIENCE: Duration = Duration::from_secs(5);
/// Other programs that write to iptables can make an attempt fail.
const ATTEMPTS: usize = 20;
const METRICS_PORT: u16 = 10249;
/// kube-proxy serves it in every mode, and sluice does not.
const TELLTALE: &str = "/metrics/slis";

pub(crate) struct Migration {
    connection: Connection,
    /// kube-proxy's tables as sluice started, with their handles.
    found: Vec<(Family, u64)>,
    families: Vec<Family>,
    /// The families in which sluice had no table as it started.
    new_families: Vec<Family>,
    /// Whether another instance was running. If not, the node may have been kube-proxy's since our
    /// tables were made, as after a swap that was undone.
    has_predecessor: bool,
    /// Where kube-proxy may serve its metrics.
    addresses: Vec<SocketAddr>,
    drain: ipvs::Drain,
}

impl Migration {
    /// `None` if no kube-proxy can have been here. Call it before any port is bound.
    pub(crate) fn survey(
        families: &[Family],
        settings: &Settings,
        has_predecessor: bool,
    ) -> Result<Option<Self>, Error> {
        let mut connection = Connection::open()?;
        let (mut found, mut new_families) = (Vec::new(), Vec::new());
        let mut has_iptables = firewall::has_legacy_table("nat");
        for &family in families {
            found.extend(connection.table_handle(theirs(family))?.map(|it| (family, it)));
            new_families
                .extend(connection.table_handle(table(family))?.is_none().then_some(family));
            let nat = Table { name: "nat", ..table(family) };
            has_iptables |= connection.table_handle(nat)?.is_some();
        }
        let mut addresses = vec![(Ipv4Addr::LOCALHOST, METRICS_PORT).into()];
        addresses.extend(settings.metrics_address.map(reachable));
        addresses.dedup();
        let families = families.to_vec();
        Ok((has_iptables || !found.is_empty()).then_some(Self {
            connection,
            found,
            drain: ipvs::Drain::new(families.clone(), settings),
            families,
            new_families,
            has_predecessor,
            addresses,
        }))
    }

    /// Waits until our rules are in force and kube-proxy has stopped, and then removes its rules.
    pub(crate) async fn finish(mut self, lease: WriteLease, committed: CommittedReader) {
        for &family in &self.families {
            if self.new_families.contains(&family) || !self.has_predecessor {
                retry(move || iptables::note_predecessor(family)).await;
                retry(move || ipvs::note_predecessor(family)).await;
            }
        }
        let (mut has_warned, mut has_stopped) = (false, false);
        let permit = loop {
            let is_written = committed.borrow().is_written;
            // The stop is noted even before the first sync, since a sluice that cannot sync is a
            // reason to start kube-proxy again.
            if is_written || !has_stopped {
                if !self.kube_proxy_may_run().await {
                    if !std::mem::replace(&mut has_stopped, true) {
                        for &family in &self.families {
                            retry(move || ipvs::note_stop(family)).await;
                            retry(move || iptables::note_stop(family)).await;
                        }
                    }
                    if is_written && let Some(permit) = lease.permit() {
                        break permit;
                    }
                } else if is_written && !has_warned {
                    has_warned = true;
                    warn!(
                        "kube-proxy is still running on this node; sluice's rules come first, but \
                         kube-proxy keeps its own rules and its ports until you stop it"
                    );
                }
            }
            sleep(PAUSE).await;
        };
        if has_warned {
            info!("kube-proxy has stopped");
        }
        for backend in self.families.iter().copied().flat_map(Iptables::both) {
            retry(move || iptables::remove(backend).context(backend)).await;
        }
        // A large table takes the kernel a while.
        let removal = spawn_blocking(move || {
            let _permit = permit;
            for (family, handle) in std::mem::take(&mut self.found) {
                let name = if family == Family::V4 { "ip kube-proxy" } else { "ip6 kube-proxy" };
                if let Err(error) = self.remove(family, handle, name) {
                    warn!(
                        "cannot remove the table {name} ({error}); run `nft delete table {name}`"
                    );
                }
            }
            self.drain
        });
        if let Ok(drain) = removal.await {
            drain.run(lease, committed).await;
        }
    }

    pub(crate) async fn kube_proxy_may_run(&self) -> bool {
        for &address in &self.addresses {
            match timeout(PATIENCE, http::get(address, TELLTALE)).await {
                Ok(Ok(reply)) if reply.status().is_success() => return true,
                // Something holds the port, and is too busy to say what it is.
                Err(_) => return true,
                Ok(_) => {}
            }
        }
        false
    }

    fn remove(&mut self, family: Family, handle: u64, name: &str) -> anyhow::Result<()> {
        let Some(now) = self.connection.table_handle(theirs(family))? else { return Ok(()) };
        let ours = self.connection.table_handle(table(family))?;
        if now != handle || ours.is_none_or(|ours| ours < handle && self.has_predecessor) {
            warn!(
                "the table {name} is newer than sluice's, so it stays; to go back to kube-proxy, \
                 stop sluice; otherwise stop kube-proxy and run `nft delete table {name}`"
            );
            return Ok(());
        }
        nftables::commit(&mut self.connection, &[(theirs(family), Operation::DeleteTable)])?;
        info!("removed the table {name}, which kube-proxy left behind");
        Ok(())
    }
}

/// Runs one step of the removal until it succeeds, or gives up with a warning.
async fn retry(step: impl Fn() -> anyhow::Result<()> + Copy + Send + 'static) {
    for attempt in 1..=ATTEMPTS {
        match spawn_blocking(step).await {
            Ok(Err(error)) if attempt == ATTEMPTS => {
                warn!("cannot remove kube-proxy's rules ({error:#}); {CLEANUP}")
            }
            Ok(Err(_)) => sleep(PAUSE).await,
            Ok(Ok(())) | Err(_) => return,
        }
    }
}

fn theirs(family: Family) -> Table {
    Table { name: "kube-proxy", ..table(family) }
}

/// Where the node itself reaches a listener that is bound to `address`.
fn reachable(address: SocketAddr) -> SocketAddr {
    match address {
        _ if !address.ip().is_unspecified() => address,
        SocketAddr::V4(_) => (Ipv4Addr::LOCALHOST, address.port()).into(),
        SocketAddr::V6(_) => (Ipv6Addr::LOCALHOST, address.port()).into(),
    }
}
