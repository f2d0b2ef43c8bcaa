//! `--cleanup`: removes sluice's tables, its rules in iptables, and the routes of an unfinished migration.

use std::thread;
use std::time::Duration;

use anyhow::Context;
use sluice_netfilter::nft::{Connection, Operation};
use sluice_rules::table;
use tracing::{info, warn};

use crate::handover::registry::{self, Group};
use crate::node::firewall;
use crate::node::migration::iptables::marker;
use crate::node::migration::ipvs::{addresses, canary};
use crate::node::nftables::commit;
use crate::reconcile::kernel::Kernel;

/// Long enough for the packets that have entered the rules to leave them.
const IN_FLIGHT_WAIT: Duration = Duration::from_millis(100);

/// Other tables, kube-proxy's included, and the conntrack settings stay.
pub(crate) fn run() -> anyhow::Result<()> {
    let kernel = Kernel::open()?;
    // A packet that meets the deletion of a table finds its maps empty but its sets full, and would
    // be rejected although another proxy is ready for it. So the base chains are emptied first.
    let (mut connection, mut emptied) = (Connection::open()?, Vec::new());
    for ours in kernel.families().iter().map(|&family| table(family)) {
        let chains = connection.read_table(ours)?.unwrap_or_default().chains.into_iter();
        let hooked = chains.filter(|(_, chain)| chain.is_hooked());
        emptied.extend(hooked.map(|(name, _)| (ours, Operation::SetRules(name.into(), vec![]))));
    }
    commit(&mut connection, &emptied).context("cannot remove the rules")?;
    thread::sleep(IN_FLIGHT_WAIT);
    let tables = kernel.families().iter().flat_map(|&family| [table(family), marker(family)]);
    let deletions = tables.map(|it| (it, Operation::DeleteTable));
    commit(&mut connection, &Vec::from_iter(deletions)).context("cannot remove the tables")?;
    firewall::close(kernel.families())
        .context("cannot remove sluice's chains from the firewall")?;
    (kernel.families().iter().copied().try_for_each(canary::remove))
        .context("cannot remove sluice's rule from KUBE-SERVICES")?;
    addresses::delete_all_routes()?;
    if registry::members(Group::Daemons).is_ok_and(|daemons| !daemons.is_empty()) {
        warn!(
            "sluice is still running on this node and will write its tables again; stop it, then repeat --cleanup"
        );
    } else {
        info!("sluice's tables have been removed");
    }
    Ok(())
}
