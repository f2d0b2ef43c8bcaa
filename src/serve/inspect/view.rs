//! A copy of the plans at one moment, and the search in it for the frontends that match a query.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context as _, bail, ensure};
use jiff::Timestamp;
use sluice_config::{Query, Target};
use sluice_model::explain::{self, Context, Now};
use sluice_model::{Destination, Family, Host, Name, Plan, Problem, Protocol};
use sluice_status::explain::Explanation;

pub(crate) struct View {
    /// `None` before the first commit.
    pub(crate) host: Option<Arc<Host>>,
    pub(crate) plans: BTreeMap<Name, Arc<Plan>>,
    /// The plans that the kernel refuses. `plans` has the older ones, if they are known.
    pub(crate) refused: BTreeMap<Name, Arc<Plan>>,
    pub(crate) problems: Vec<Problem>,
    pub(crate) node_addresses: BTreeSet<IpAddr>,
    pub(crate) proxy_healthy: bool,
}

impl View {
    pub(crate) fn explain(&self, query: &Query) -> anyhow::Result<Explanation> {
        let host = self.host.as_ref().context("the daemon has not written its rules yet")?;
        let (node_addresses, proxy_healthy) = (&self.node_addresses, self.proxy_healthy);
        // A socket sends to an IPv4-mapped address as IPv4.
        let source = query.from.map(|it| it.to_canonical());
        let context = Context {
            source,
            source_port: query.from_port,
            node_addresses,
            proxy_healthy,
            now: now(),
        };
        match &query.target {
            Target::Address(to) => {
                let protocol = query.protocol.unwrap_or(Protocol::Tcp);
                let address = to.ip().to_canonical();
                self.address(host, Destination::new(address, protocol, to.port()), context)
            }
            Target::Service(name) => self.service(name, query.protocol, context),
        }
    }

    fn service(
        &self,
        name: &Name,
        protocol: Option<Protocol>,
        context: Context<'_>,
    ) -> anyhow::Result<Explanation> {
        let outdated = self.refused.contains_key(name);
        let plan = match self.plans.get(name) {
            Some(plan) => plan,
            None if outdated => bail!(unknown_rules(name)),
            None => bail!("no Service {name} is routed here; it is missing, or has no ClusterIP"),
        };
        ensure!(!plan.service.delegated, "Service {name} is labelled for another proxy");
        ensure!(
            !plan.service.ports.is_empty(),
            "Service {name} has no usable port; `sluice status` lists its problems"
        );
        let frontends =
            plan.explain(name, |to| protocol.is_none_or(|it| it == to.protocol), context);
        let mut conflicts = explain::conflicts(&self.plans);
        conflicts.retain(|it| {
            (it.winner == name.as_str() || it.loser == name.as_str())
                && protocol.is_none_or(|protocol| it.protocol == protocol.to_string())
                && context.source.is_none_or(|source| source.is_ipv4() == it.address.is_ipv4())
        });
        ensure!(
            !frontends.is_empty() || !conflicts.is_empty(),
            "Service {name} has no frontend that matches; check --protocol and the family of --from"
        );
        Ok(Explanation { frontends, no_frontend: None, conflicts, outdated })
    }

    fn address(
        &self,
        host: &Host,
        to: Destination,
        context: Context<'_>,
    ) -> anyhow::Result<Explanation> {
        let family = Family::of(to.address);
        ensure!(
            context.source.is_none_or(|source| Family::of(source) == family),
            "--from must be an {family} address, as the destination is"
        );
        ensure!(
            !to.address.is_loopback() || context.source.is_none_or(|source| source.is_loopback()),
            "only the node itself reaches {}; leave out --from",
            to.address
        );
        let node_port = Destination::node_port(family, to.protocol, to.port);
        let keys = host.frontends_for(to, &self.node_addresses);
        let find = |plans: &[(&Name, &Arc<Plan>)]| {
            let each = keys.clone().flat_map(|key| plans.iter().map(move |it| (key, it)));
            each.map(|(key, (name, it))| {
                ((*name).clone(), it.explain(name, |it| it.overlap(key).is_some(), context))
            })
            .find(|(_, found)| !found.is_empty())
        };
        // If an outdated plan and a current one both have a frontend, the current one is in force.
        let mut plans = Vec::from_iter(&self.plans);
        plans.sort_by_key(|(name, _)| self.refused.contains_key(name));

        if let Some((name, frontends)) = find(&plans) {
            let found = &frontends[0];
            let address = if found.relayed { node_port.address } else { found.address.ip() };
            let mut conflicts = explain::conflicts(&self.plans);
            conflicts.retain(|it| {
                let ports = it.address.port()..=it.last_port.unwrap_or(it.address.port());
                it.address.ip() == address
                    && ports.contains(&to.port)
                    && it.protocol == found.protocol
            });
            let outdated = self.refused.contains_key(&name);
            return Ok(Explanation { frontends, no_frontend: None, conflicts, outdated });
        }
        let refused = find(&Vec::from_iter(&self.refused)).map(|(name, _)| name);
        if let Some(name) = refused.as_ref().filter(|name| !self.plans.contains_key(name)) {
            bail!(unknown_rules(name));
        }
        let no_frontend = Some(explain::unmatched(host, &self.plans, to, context));
        Ok(Explanation { no_frontend, outdated: refused.is_some(), ..Explanation::default() })
    }
}

pub(super) fn now() -> Now {
    Now { instant: Instant::now(), timestamp: Timestamp::now() }
}

fn unknown_rules(name: &Name) -> String {
    format!(
        "the kernel refuses the rules of Service {name}, so any rules from before this daemon \
         started are still in force and cannot be explained; the log has the kernel's error"
    )
}
