//! The chains of iptables, in either of its backends, without any iptables program.

use std::fmt;

use anyhow::ensure;
use sluice_model::Family;
use sluice_netfilter::nft::{Connection, Operation, Table};
use sluice_netfilter::xtables::{Chains, Edit};

use super::accepts;
use super::legacy::{self, LEGACY, Legacy};

/// One backend in one family.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Iptables {
    pub(crate) family: Family,
    backend: Backend,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Backend {
    Nft,
    Legacy,
}

/// What to do to a chain that is not built in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Removal {
    /// Remove its rules.
    Flush,
    /// Remove it with its rules. That fails if a rule that remains jumps to it.
    Delete,
}

/// Something that is cheap to ask for, and that changes with a filter table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Version {
    /// It also changes with every other table.
    Generation(u32),
    /// It misses a new policy, and a rule that replaces one of the same size.
    Summary(Vec<u8>),
}

/// What [`Iptables::update`] has done.
#[derive(Default)]
pub(crate) struct Updated {
    pub(super) edits: Vec<Edit>,
    pub(super) rules_read: usize,
}

impl Updated {
    pub(super) fn has_opened_or_closed(&self) -> bool {
        self.edits.iter().any(|it| matches!(it, Edit::AddJump { .. } | Edit::DeleteChain(_)))
    }
}

impl Iptables {
    pub(crate) fn both(family: Family) -> [Self; 2] {
        [Backend::Nft, Backend::Legacy].map(|backend| Self { family, backend })
    }

    /// The chains of `table`, with or without the built-in ones.
    pub(crate) fn chains(self, table: &'static str) -> anyhow::Result<Vec<String>> {
        Ok(match self.backend {
            Backend::Nft => Connection::open()?.chain_names(self.nft_table(table))?,
            Backend::Legacy => self.legacy().chains(table)?,
        })
    }

    /// `chains` must exist, and each must come after those that jump to it.
    pub(crate) fn remove(
        self,
        table: &'static str,
        removal: Removal,
        chains: &[&str],
    ) -> anyhow::Result<()> {
        match self.backend {
            _ if chains.is_empty() => Ok(()),
            Backend::Nft => remove_from_nft(self.nft_table(table), removal, chains),
            Backend::Legacy => Ok(self.legacy().remove(table, removal, chains)?),
        }
    }

    /// `None` if reading the table costs little more.
    pub(super) fn filter_version(
        self,
        connection: &mut Connection,
    ) -> anyhow::Result<Option<Version>> {
        const SMALL: usize = 16 * 1024;
        Ok(match self.backend {
            Backend::Nft => Some(Version::Generation(connection.generation()?)),
            Backend::Legacy => match self.legacy().summary("filter")? {
                Some(summary) if legacy::size(&summary)? > SMALL => Some(Version::Summary(summary)),
                _ => None,
            },
        })
    }

    /// An [`update`](Self::update) of the [chains that open the firewall](accepts::chain_names).
    pub(super) fn update_filter(
        self,
        connection: &mut Connection,
        plan: impl Fn(&Chains) -> Vec<Edit>,
    ) -> anyhow::Result<Updated> {
        self.update(connection, "filter", &Vec::from_iter(accepts::chain_names()), plan)
    }

    /// Shows `plan` those of `chains` that `table` has, and applies its edits atomically. It fails if
    /// another program is writing, and can then be repeated.
    pub(crate) fn update(
        self,
        connection: &mut Connection,
        table: &'static str,
        chains: &[&'static str],
        plan: impl Fn(&Chains) -> Vec<Edit>,
    ) -> anyhow::Result<Updated> {
        match self.backend {
            Backend::Legacy => Ok(self.legacy().update(table, chains, plan)?),
            Backend::Nft => {
                let read =
                    connection.read_iptables(self.nft_table(table), chains.iter().copied())?;
                let edits = plan(&read.chains);
                let rules_read = read.chains.values().map(|chain| chain.rules.len()).sum();
                connection.edit_iptables(read, &edits)?;
                Ok(Updated { edits, rules_read })
            }
        }
    }

    fn nft_table(self, name: &'static str) -> Table {
        Table { name, ..sluice_rules::table(self.family) }
    }

    fn legacy(self) -> &'static Legacy {
        match self.family {
            Family::V4 => &LEGACY[0],
            Family::V6 => &LEGACY[1],
        }
    }
}

/// The name of the program that shows these chains.
impl fmt::Display for Iptables {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match (self.backend, self.family) {
            (Backend::Nft, Family::V4) => "iptables-nft",
            (Backend::Nft, Family::V6) => "ip6tables-nft",
            (Backend::Legacy, _) => self.legacy().program,
        })
    }
}

fn remove_from_nft(table: Table, removal: Removal, chains: &[&str]) -> anyhow::Result<()> {
    let mut connection = Connection::open()?;
    let mut batch = connection.batch();
    for &chain in chains {
        let operation = match removal {
            Removal::Flush => Operation::SetRules(chain.to_owned().into(), Vec::new()),
            Removal::Delete => Operation::DeleteChain(chain.to_owned().into()),
        };
        let operation = [(table, operation)];
        if !batch.try_extend(&operation) {
            connection.commit(&mut batch)?;
            ensure!(batch.try_extend(&operation), "the socket is too small");
        }
    }
    Ok(connection.commit(&mut batch)?)
}
