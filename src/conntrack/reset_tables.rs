//! Keeps the tables that reset connections in the kernel for as long as they have work.

use std::collections::HashMap;

use nix::errno::Errno;
use sluice_model::{Backend, Family, PacketCounts, PerFamily, Resets};
use sluice_netfilter::Error;
use sluice_netfilter::nft::{Connection, Operation};
use sluice_rules::ResetTable;

/// After an error the tables' content is unknown, so drop this value.
#[derive(Default)]
pub(super) struct ResetTables {
    /// The kernel removes a table when its owner is closed, so not even a crash leaves one behind.
    owners: PerFamily<Option<Connection>>,
    written: Resets,
}

impl ResetTables {
    pub(super) fn written(&self) -> &Resets {
        &self.written
    }

    pub(super) fn read_counts(&mut self) -> Result<HashMap<Backend, PacketCounts>, Error> {
        let mut counts = HashMap::<_, PacketCounts>::new();
        for family in Family::BOTH {
            let (table, Some(owner)) = (ResetTable(family), &mut self.owners[family]) else {
                continue;
            };
            // Answers are read last, so that they include those to the packets that were counted.
            let [sent, received] = table.counter_sets();
            for set in [sent, received] {
                owner.read_elements(table.id(), set, |element| {
                    let Some((backend, packets)) = table.read_counter(&element) else { return };
                    let counts = counts.entry(backend).or_default();
                    *if set == sent { &mut counts.sent } else { &mut counts.received } = packets;
                })?;
            }
        }
        Ok(counts)
    }

    pub(super) fn write(&mut self, resets: Resets) -> Result<(), Error> {
        for family in Family::BOTH {
            let (table, slot) = (ResetTable(family), &mut self.owners[family]);
            let owner = slot.take();
            if table.is_needed(&resets) {
                let mut owner = owner.map_or_else(|| create(table), Ok)?;
                commit(&mut owner, table, table.changes(&self.written, &resets))?;
                *slot = Some(owner);
            }
        }
        self.written = resets;
        Ok(())
    }
}

fn create(table: ResetTable) -> Result<Connection, Error> {
    let mut owner = Connection::open()?;
    owner.add_owned_table(table.id())?;
    commit(&mut owner, table, table.layout())?;
    Ok(owner)
}

fn commit(
    owner: &mut Connection,
    table: ResetTable,
    operations: Vec<Operation>,
) -> Result<(), Error> {
    let mut batch = owner.batch();
    for operation in operations {
        let operation = [(table.id(), operation)];
        if !batch.try_extend(&operation) {
            owner.commit(&mut batch)?;
            batch.try_extend(&operation).then_some(()).ok_or(Errno::EMSGSIZE)?;
        }
    }
    owner.commit(&mut batch)
}
