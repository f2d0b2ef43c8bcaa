//! The host's firewall: opens that of iptables as kube-proxy does, and warns of any other.
//!
//! An accept in our table cannot overrule a drop in another, so the accepts have to be in the
//! firewall's own table.

mod accepts;
mod iptables;
mod legacy;
mod sync;

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Context;
use sluice_config::Mode;
use sluice_model::Family;
use sluice_netfilter::nft::{Connection, DroppingChain};
use tracing::{debug, warn};

pub(crate) use self::iptables::{Iptables, Removal};
use self::legacy::LEGACY;
pub(crate) use self::sync::Firewall;

/// Whether kube-proxy opens the firewall of iptables in this mode.
pub(crate) fn is_opened_in(mode: Mode) -> bool {
    mode != Mode::Nftables
}

/// Warns of the chains that drop by default and that sluice will not open.
pub(crate) fn check(mode: Mode) {
    let (chains, error) = dropping_chains();
    if let Some(error) = error {
        debug!("cannot look for a firewall in {error:#}");
    }
    let closed = chains.into_iter().filter(|it| !(it.is_iptables && is_opened_in(mode)));
    let closed = Vec::from_iter(closed.map(|it| it.name));
    if !closed.is_empty() {
        warn!(
            "the host's firewall drops by default in {closed:?}, and sluice opens only that of \
             iptables, in the iptables and ipvs modes; make sure that it accepts Service traffic \
             (in forward: `ct status dnat accept`) and the health check ports"
        );
    }
}

/// The input and forward chains that drop what no rule singles out before it reaches sluice's
/// accepts, and why there may be more.
pub(crate) fn dropping_chains() -> (Vec<DroppingChain>, Option<anyhow::Error>) {
    let ours = &[accepts::FORWARD, accepts::HEALTH_CHECKS];
    let nftables = Connection::open().and_then(|mut it| it.dropping_chains(ours));
    let legacy = LEGACY.map(|it| it.dropping_chains(ours).context(it.program));
    let (mut chains, mut failure) = (Vec::new(), None);
    for result in [nftables.context("nftables")].into_iter().chain(legacy) {
        match result {
            Ok(found) => chains.extend(found),
            Err(error) => failure = Some(error),
        }
    }
    (chains, failure)
}

/// Removes sluice's chains from iptables. It waits for other writers as long as kube-proxy does.
pub(crate) fn close(families: &[Family]) -> anyhow::Result<()> {
    const PATIENCE: Duration = Duration::from_secs(5);
    const PAUSE: Duration = Duration::from_millis(50);
    let (mut connection, mut outcome) = (Connection::open()?, Ok(()));
    for iptables in families.iter().copied().flat_map(Iptables::both) {
        let deadline = Instant::now() + PATIENCE;
        while let Err(error) = iptables.update_filter(&mut connection, accepts::close) {
            if Instant::now() >= deadline {
                outcome = outcome.and(Err(error.context(iptables)));
                break;
            }
            thread::sleep(PAUSE);
        }
    }
    outcome
}

/// Whether the older iptables has `table` in either family.
pub(crate) fn has_legacy_table(table: &str) -> bool {
    LEGACY.iter().any(|legacy| legacy.has(table))
}
