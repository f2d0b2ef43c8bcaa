//! `--init-only`: prepares the kernel, from a privileged init container.

use anyhow::Context;
use sluice_config::Settings;
use sluice_model::Family;
use sluice_netfilter::nft::{Connection, Hook, HookKind, HookPoint, Operation};
use tracing::info;

use crate::node::nftables::{commit, scratch_table};
use crate::node::{firewall, sysctl};
use crate::reconcile::kernel::Kernel;

pub(crate) fn run(settings: &Settings) -> anyhow::Result<()> {
    Kernel::open()?.check_features(&settings.routing)?;
    // A NAT chain makes the kernel load conntrack, whose settings do not exist until then. The
    // table comes and goes within one transaction.
    let scratch = scratch_table(Family::V4);
    let hook = Hook { kind: HookKind::Nat, point: HookPoint::Output, priority: 0 };
    let chain = Operation::AddChain("check".into(), Some(hook));
    let operations = [Operation::AddTable, chain, Operation::DeleteTable].map(|it| (scratch, it));
    commit(&mut Connection::open()?, &operations)
        .context("this kernel cannot do NAT; run `modprobe nft_chain_nat` on the node")?;
    sysctl::apply(&settings.conntrack);
    firewall::check(settings.mode);
    info!("the kernel is prepared");
    Ok(())
}
