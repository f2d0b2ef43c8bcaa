//! The actions that do one thing and exit.

use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

use anyhow::Context;
use sluice_config::Settings;
use sluice_model::Family;
use sluice_netfilter::nft::{Connection, Hook, HookKind, HookPoint, Operation};
use sluice_rules::table;
use tracing::{info, warn};

use crate::commands::output;
use crate::handover::roster::{self, Group};
use crate::node::firewall;
use crate::node::nftables::{commit, scratch_table};
use crate::node::sysctl;
use crate::reconcile::kernel::Kernel;

const PACKETS_UNDER_WAY: Duration = Duration::from_millis(100);

/// `--cleanup`. Other tables, kube-proxy's included, and the conntrack settings stay.
pub(crate) fn cleanup() -> anyhow::Result<()> {
    let kernel = Kernel::open()?;
    // A packet that meets the deletion of a table finds its maps empty but its sets full, and would
    // be rejected although another proxy is ready for it. So first no packet is let in.
    let (mut connection, mut emptied) = (Connection::open()?, Vec::new());
    for ours in kernel.families().iter().map(|&family| table(family)) {
        let chains = connection.read_table(ours)?.unwrap_or_default().chains.into_iter();
        let hooked = chains.filter(|(_, chain)| chain.is_hooked());
        emptied.extend(hooked.map(|(name, _)| (ours, Operation::SetRules(name.into(), vec![]))));
    }
    commit(&mut connection, &emptied).context("cannot remove the rules")?;
    thread::sleep(PACKETS_UNDER_WAY);
    let deletions = kernel.families().iter().map(|&family| (table(family), Operation::DeleteTable));
    commit(&mut connection, &Vec::from_iter(deletions)).context("cannot remove the tables")?;
    if roster::members(Group::Daemons).is_ok_and(|daemons| !daemons.is_empty()) {
        warn!("a sluice is running on this node, and writes its tables again; stop it, and repeat");
    } else {
        info!("sluice's tables are gone");
    }
    Ok(())
}

/// `--init-only`, for a privileged init container.
pub(crate) fn init_only(settings: &Settings) -> anyhow::Result<()> {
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
    firewall::check();
    info!("the kernel is prepared");
    Ok(())
}

/// `--write-config-to`.
pub(crate) fn write_config(settings: &Settings, path: &Path) -> anyhow::Result<()> {
    let text = settings.to_yaml()?;
    if path == Path::new("-") {
        return output::print(text);
    }
    fs::write(path, text)
        .with_context(|| format!("--write-config-to: cannot write {}", path.display()))
}
