//! Warns of a host firewall that drops by default.
//!
//! kube-proxy's iptables mode puts accepts into the firewall's own chains. An accept in our table
//! cannot overrule a drop in another.

mod iptables;
mod legacy;

use anyhow::Context;
use sluice_netfilter::nft::Connection;
use tracing::{debug, warn};

pub(crate) use self::iptables::{Iptables, Removal};
use self::legacy::LEGACY;

pub(crate) fn check() {
    let (chains, error) = dropping_chains();
    if let Some(error) = error {
        debug!("cannot look for a firewall in {error:#}");
    }
    if !chains.is_empty() {
        warn!(
            "the host's firewall drops by default in {chains:?}, and sluice cannot open it as \
             kube-proxy's iptables mode does; make sure that it accepts Service traffic (in \
             forward: `ct status dnat accept`) and the health check ports"
        );
    }
}

/// The input and forward chains that drop what no rule singles out, and why there may be more.
pub(crate) fn dropping_chains() -> (Vec<String>, Option<anyhow::Error>) {
    let nftables = Connection::open().and_then(|mut it| it.dropping_chains()).context("nftables");
    let legacy = LEGACY.map(|it| it.dropping_chains().context(it.program));
    let (mut chains, mut failure) = (Vec::new(), None);
    for result in [nftables].into_iter().chain(legacy) {
        match result {
            Ok(found) => chains.extend(found),
            Err(error) => failure = Some(error),
        }
    }
    (chains, failure)
}

/// Whether the older iptables has `table` in either family.
pub(crate) fn has_legacy_table(table: &str) -> bool {
    LEGACY.iter().any(|legacy| legacy.has(table))
}
