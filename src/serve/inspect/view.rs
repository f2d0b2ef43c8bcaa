//! The plans at one moment, and the search for the frontends that a query means.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};
use sluice_config::{Query, Target};
use sluice_model::explain::{Circumstances, Conflict, Explanation, Stray};
use sluice_model::{Destination, Family, Host, Name, Plan, Problem, Protocol};

pub(crate) struct View {
    /// `None` before the first commit.
    pub(crate) host: Option<Arc<Host>>,
    pub(crate) plans: BTreeMap<Name, Arc<Plan>>,
    /// The plans that the kernel refuses. `plans` has the older ones, if they are known.
    pub(crate) refused: BTreeMap<Name, Arc<Plan>>,
    pub(crate) problems: Vec<Problem>,
    pub(crate) node_addresses: BTreeSet<IpAddr>,
    pub(crate) keeps_up: bool,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Explained {
    pub(crate) frontends: Vec<Explanation>,
    pub(crate) no_frontend: Option<Stray>,
    pub(crate) conflicts: Vec<Conflict>,
    /// The answer is from older rules than its Service should have.
    pub(crate) outdated: bool,
}

impl View {
    pub(crate) fn explain(&self, query: &Query) -> anyhow::Result<Explained> {
        let host = self.host.as_ref().context("the daemon has not written its rules yet")?;
        let (node_addresses, keeps_up) = (&self.node_addresses, self.keeps_up);
        // A socket sends to an IPv4-mapped address as IPv4.
        let source = query.from.map(|it| it.to_canonical());
        let given = Circumstances { source, node_addresses, keeps_up };
        match &query.target {
            Target::Address(to) => {
                let protocol = query.protocol.unwrap_or(Protocol::Tcp);
                let address = to.ip().to_canonical();
                self.at(host, Destination { address, protocol, port: to.port() }, given)
            }
            Target::Service(name) => self.service(name, query.protocol, given),
        }
    }

    fn service(
        &self,
        name: &Name,
        protocol: Option<Protocol>,
        given: Circumstances<'_>,
    ) -> anyhow::Result<Explained> {
        let outdated = self.refused.contains_key(name);
        let plan = match self.plans.get(name) {
            Some(plan) => plan,
            None if outdated => bail!(unknown_rules(name)),
            None => bail!("no Service {name} is routed here; it is missing, or has no ClusterIP"),
        };
        ensure!(!plan.service.delegated, "Service {name} is labelled for another proxy");
        ensure!(
            !plan.service.ports.is_empty(),
            "Service {name} has no usable port; `sluice status` lists its faults"
        );
        let frontends = plan.explain(name, |to| protocol.is_none_or(|it| it == to.protocol), given);
        let mut conflicts = Conflict::all(&self.plans);
        conflicts.retain(|it| {
            (it.winner == name.as_str() || it.loser == name.as_str())
                && protocol.is_none_or(|protocol| it.protocol == protocol.to_string())
                && given.source.is_none_or(|source| source.is_ipv4() == it.address.is_ipv4())
        });
        ensure!(
            !frontends.is_empty() || !conflicts.is_empty(),
            "Service {name} has no such frontend; check --protocol and the family of --from"
        );
        Ok(Explained { frontends, no_frontend: None, conflicts, outdated })
    }

    fn at(
        &self,
        host: &Host,
        to: Destination,
        given: Circumstances<'_>,
    ) -> anyhow::Result<Explained> {
        let family = Family::of(to.address);
        ensure!(
            given.source.is_none_or(|source| Family::of(source) == family),
            "--from must be an {family} address, as the destination is"
        );
        ensure!(
            !to.address.is_loopback() || given.source.is_none_or(|source| source.is_loopback()),
            "only the node itself reaches {}; leave out --from",
            to.address
        );
        let node_port = Destination::node_port(family, to.protocol, to.port);
        let keys = host.frontends_for(to, &self.node_addresses);
        let find = |plans: &[(&Name, &Arc<Plan>)]| {
            let each = keys.clone().flat_map(|key| plans.iter().map(move |it| (key, it)));
            each.map(|(key, (name, it))| ((*name).clone(), it.explain(name, |it| it == key, given)))
                .find(|(_, found)| !found.is_empty())
        };
        // An outdated plan loses a frontend to its present owner.
        let mut plans = Vec::from_iter(&self.plans);
        plans.sort_by_key(|(name, _)| self.refused.contains_key(name));

        if let Some((name, frontends)) = find(&plans) {
            let claimed = match &frontends[0] {
                it if it.relayed => SocketAddr::new(node_port.address, to.port),
                it => it.address,
            };
            let mut conflicts = Conflict::all(&self.plans);
            conflicts.retain(|it| it.address == claimed && it.protocol == frontends[0].protocol);
            let outdated = self.refused.contains_key(&name);
            return Ok(Explained { frontends, no_frontend: None, conflicts, outdated });
        }
        let refused = find(&Vec::from_iter(&self.refused)).map(|(name, _)| name);
        if let Some(name) = refused.as_ref().filter(|name| !self.plans.contains_key(name)) {
            bail!(unknown_rules(name));
        }
        let no_frontend = Some(Stray::new(host, &self.plans, to, given));
        Ok(Explained { no_frontend, outdated: refused.is_some(), ..Explained::default() })
    }
}

fn unknown_rules(name: &Name) -> String {
    format!(
        "the kernel refuses the rules of Service {name}, which keeps any that it had before this \
         daemon started; see the log"
    )
}
