//! Our tables in the kernel: the one place that writes to them.

mod writer;

use anyhow::anyhow;
use nix::errno::Errno;
use sluice_model::{Family, Planner, Revision};
use sluice_netfilter::Error;
use sluice_netfilter::nft::Connection;
use sluice_rules::{Found, Query, Ruleset, table};
use socket2::{Domain, Socket, Type};
use tracing::info;

use self::writer::Writer;
pub(crate) use self::writer::Written;

pub(crate) struct Kernel {
    writer: Writer,
    families: Vec<Family>,
    /// `None` while we cannot be sure what the tables hold: at first, and after a failure.
    ruleset: Option<Ruleset>,
}

impl Kernel {
    /// Checks that nftables is there and that we may use it. Changes nothing.
    pub(crate) fn open() -> anyhow::Result<Self> {
        let mut connection = Connection::open().map_err(explain)?;
        connection.read_table(table(Family::V4)).map_err(explain)?;
        Ok(Self { writer: Writer::new(connection), families: families(), ruleset: None })
    }

    /// The families that the kernel has.
    pub(crate) fn families(&self) -> &[Family] {
        &self.families
    }

    /// Brings the tables to the state of `planner`, which since the last call has made `revisions`.
    pub(crate) fn sync(
        &mut self,
        planner: &Planner,
        revisions: &[Revision],
    ) -> Result<Written, Error> {
        let ruleset = match self.ruleset.take() {
            Some(mut ruleset) => {
                ruleset.update(planner.host(), revisions, |step| self.writer.push(step))?;
                ruleset
            }
            None => {
                self.writer.reset();
                let found = self.read()?;
                let write = |step: &_| self.writer.push(step);
                Ruleset::take_over(found, planner.host(), planner.plans(), write)?
            }
        };
        let written = self.writer.finish()?;
        self.ruleset = Some(ruleset);
        Ok(written)
    }

    /// Whether there are chains or sets that nothing needs.
    pub(crate) fn has_garbage(&self) -> bool {
        self.ruleset.as_ref().is_some_and(Ruleset::has_garbage)
    }

    /// Removes those that were already unused at the last call. A failure harms no routing.
    pub(crate) fn collect_garbage(&mut self) -> Result<(), Error> {
        let step = self.ruleset.as_mut().map(Ruleset::collect_garbage).unwrap_or_default();
        let result = self.writer.push(&step).and_then(|()| self.writer.finish());
        self.writer.reset();
        result.map(drop)
    }

    fn read(&mut self) -> Result<Vec<Found>, Error> {
        let connection = self.writer.connection();
        let read = |&family: &Family| match connection.read_table(table(family))? {
            Some(found) => Found::read(family, found, |set, query, each| match query {
                Query::All => connection.read_elements(table(family), set, each),
                Query::Runs(runs) => connection.look_up_elements(table(family), set, runs, each),
            }),
            None => Ok(Found::nothing(family)),
        };
        self.families.iter().map(read).collect()
    }
}

fn families() -> Vec<Family> {
    let refusal = Socket::new(Domain::IPV6, Type::DGRAM, None).err();
    if refusal.is_some_and(|error| error.raw_os_error() == Some(Errno::EAFNOSUPPORT as i32)) {
        info!("this kernel has no IPv6, so only IPv4 Services are routed");
        return vec![Family::V4];
    }
    Family::BOTH.to_vec()
}

/// What to do about a failure of the very first request.
fn explain(error: Error) -> anyhow::Error {
    match error.errno() {
        Some(Errno::EPERM | Errno::EACCES) => anyhow!(
            "no permission to change nftables ({error}); run as root, or add the capability \
             NET_ADMIN to the container's securityContext; --dry-run needs neither"
        ),
        Some(Errno::EPROTONOSUPPORT | Errno::EAFNOSUPPORT | Errno::EOPNOTSUPP | Errno::EINVAL) => {
            anyhow!(
                "this kernel has no nftables ({error}); run `modprobe nf_tables` on the node, or \
                 use a kernel built with CONFIG_NF_TABLES"
            )
        }
        _ => anyhow::Error::new(error).context("cannot reach nftables"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_without_nftables_is_named() {
        // Without nfnetlink there is no socket. Without nf_tables the request is unknown.
        let unknown = Error::Refused { request: "list nftables".into(), errno: Errno::EINVAL };
        for error in [Errno::EPROTONOSUPPORT.into(), unknown] {
            assert!(explain(error).to_string().contains("modprobe nf_tables"));
        }
    }
}
