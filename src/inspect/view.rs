//! The plans at one moment, and the search for the frontends that a query means.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};
use sluice_config::{Query, Target};
use sluice_model::explain::{Circumstances, Explanation};
use sluice_model::{Destination, Family, Host, Name, Plan, Problem, Protocol};

pub(super) struct View {
    /// `None` before the first commit.
    pub(super) host: Option<Arc<Host>>,
    pub(super) plans: BTreeMap<Name, Arc<Plan>>,
    pub(super) problems: Vec<Problem>,
    pub(super) node_addresses: BTreeSet<IpAddr>,
    pub(super) keeps_up: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Explained {
    pub(super) frontends: Vec<Explanation>,
}

impl View {
    pub(super) fn explain(&self, query: &Query) -> anyhow::Result<Explained> {
        let host = self.host.as_ref().context("the daemon has not written its rules yet")?;
        let (node_addresses, keeps_up) = (&self.node_addresses, self.keeps_up);
        let given = Circumstances { source: query.from, node_addresses, keeps_up };
        let frontends = match &query.target {
            Target::Address(to) => {
                let protocol = query.protocol.unwrap_or(Protocol::Tcp);
                self.at(host, Destination { address: to.ip(), protocol, port: to.port() }, given)?
            }
            Target::Service(name) => {
                let plan = self.plans.get(name).with_context(|| {
                    format!("no Service {name} is routed here; it is missing, or has no ClusterIP")
                })?;
                ensure!(!plan.service.delegated, "Service {name} is labelled for another proxy");
                let wanted = |to: Destination| query.protocol.is_none_or(|it| it == to.protocol);
                let found = plan.explain(name, wanted, given);
                ensure!(
                    !found.is_empty(),
                    "Service {name} has no such frontend; check --protocol, the family of --from, \
                     and `sluice status` for a conflict"
                );
                found
            }
        };
        Ok(Explained { frontends })
    }

    /// Looks in the order of the rules: addresses first, and then NodePorts.
    fn at(
        &self,
        host: &Host,
        to: Destination,
        given: Circumstances<'_>,
    ) -> anyhow::Result<Vec<Explanation>> {
        let family = Family::of(to.address);
        ensure!(
            given.source.is_none_or(|source| Family::of(source) == family),
            "--from must be an {family} address, as the destination is"
        );
        let find = |to: Destination| {
            let mut each =
                self.plans.iter().map(|(name, it)| it.explain(name, |it| it == to, given));
            each.find(|found| !found.is_empty())
        };
        if let Some(found) = find(to) {
            return Ok(found);
        }
        let is_own = self.node_addresses.contains(&to.address);
        match find(Destination::node_port(family, to.protocol, to.port)) {
            Some(found) if is_own && host.stacks[family].nodeports.contains(to.address) => {
                Ok(found)
            }
            Some(found) => bail!(
                "{to} is no frontend; Service {} has that NodePort, but this node's rules do not \
                 translate it at that address; see --nodeport-addresses",
                found[0].service.escape_debug()
            ),
            None => bail!(
                "{to} is no frontend of any Service; check the port and --protocol, \
                 or give NAMESPACE/SERVICE"
            ),
        }
    }
}
