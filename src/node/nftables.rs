//! Writes that are no sync: to a table that is not ours, or by a command that then exits.

use anyhow::ensure;
use sluice_model::Family;
use sluice_netfilter::nft::{Connection, Operation, Table};
use sluice_rules::table;

/// A table for trying things out. It must not outlast the transaction that makes it.
pub(crate) fn scratch_table(family: Family) -> Table {
    Table { name: "sluice-check", ..table(family) }
}

pub(crate) fn commit(
    connection: &mut Connection,
    operations: &[(Table, Operation)],
) -> anyhow::Result<()> {
    let mut batch = connection.batch();
    ensure!(batch.try_extend(operations), "the socket is too small; raise net.core.wmem_max");
    Ok(connection.commit(&mut batch)?)
}
