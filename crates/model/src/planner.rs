//! Keeps a plan for every Service, and remakes only those that a change touches.

mod ramps;

use std::collections::{BTreeMap, HashMap};
use std::mem;
use std::sync::Arc;

use ipnet::IpNet;

pub use self::ramps::Ramp;
use self::ramps::RampSchedule;
pub(crate) use self::ramps::Ramps;
use crate::claims::Claims;
use crate::plan::Observed;
use crate::{
    Destination, Family, Host, Key, Kind, Name, Node, Plan, PortHealth, PortKey, PortPlan, Problem,
    Protocol, Reason, Routing, Service, Slice, Snapshot,
};

/// One Service's plan before and after.
#[derive(Clone, Debug)]
pub struct Revision {
    /// The Service.
    pub name: Name,
    /// `None` if it is new.
    pub old: Option<Arc<Plan>>,
    /// `None` if it is gone.
    pub new: Option<Arc<Plan>>,
}

/// The desired state of the node.
#[derive(Debug)]
pub struct Planner {
    host: Arc<Host>,
    plans: HashMap<Name, Arc<Plan>>,
    claims: Claims,
    ramps: RampSchedule,
}

impl Planner {
    /// A planner without Services.
    pub fn new(routing: &Routing) -> Self {
        let host = Arc::new(Host::new(routing, None, &[]));
        Self {
            host,
            plans: HashMap::new(),
            claims: Claims::default(),
            ramps: RampSchedule::default(),
        }
    }

    /// What applies to all Services.
    pub fn host(&self) -> &Arc<Host> {
        &self.host
    }

    /// The plan of one Service.
    pub fn plan(&self, name: &Name) -> Option<&Arc<Plan>> {
        self.plans.get(name)
    }

    /// Every plan, sorted by name.
    pub fn plans(&self) -> Vec<(&Name, &Arc<Plan>)> {
        let mut plans: Vec<_> = self.plans.iter().collect();
        plans.sort_unstable_by_key(|(name, _)| *name);
        plans
    }

    /// Takes in the changed Services and the present state of the node. Returns the plans that
    /// differ, sorted by name, and adds to `problems` the conflicts that are new.
    pub fn update(
        &mut self,
        routing: &Routing,
        node: Option<&Node>,
        service_cidrs: &[IpNet],
        changed: Vec<(Name, Snapshot)>,
        problems: &mut Vec<Problem>,
    ) -> Vec<Revision> {
        let mut affected = Vec::new();
        let host = Host::new(routing, node, service_cidrs);
        if host != *self.host {
            self.host = Arc::new(host);
            affected.extend(self.plans.keys().cloned());
        }
        for (name, snapshot) in &changed {
            let old = self.plans.get(name).map(|plan| &plan.service);
            if old != snapshot.service.as_ref() {
                affected.extend(self.claims.replace(
                    name,
                    old.map(Arc::as_ref),
                    snapshot.service.as_deref(),
                ));
            }
        }
        let mut snapshots = BTreeMap::from_iter(changed);
        for name in affected {
            if let Some(plan) = self.plans.get(&name) {
                let unchanged = || Snapshot {
                    service: Some(plan.service.clone()),
                    slices: plan.slices.clone(),
                };
                snapshots.entry(name).or_insert_with(unchanged);
            }
        }
        snapshots
            .into_iter()
            .filter_map(|(name, snapshot)| self.replan(name, snapshot, problems))
            .collect()
    }

    /// Takes in what this node has observed of the endpoints of one port.
    pub fn set_health(
        &mut self,
        name: &Name,
        port: PortKey,
        health: Arc<PortHealth>,
    ) -> Option<Revision> {
        self.observe(name, |observed| match health.0.is_empty() {
            true => _ = observed.health.remove(&port),
            false => _ = observed.health.insert(port, health),
        })
    }

    /// Takes in slices that must wait for the next sync. They matter only to a port with a single
    /// endpoint, whose failed connection attempts can then be retried on its successor.
    pub fn set_upcoming(&mut self, name: &Name, slices: Box<[Arc<Slice>]>) -> Option<Revision> {
        let plan = self.plans.get(name)?;
        let mut ports = Family::BOTH.into_iter().flat_map(|family| plan.select(family));
        let is_lone = |port: PortPlan| {
            let mut policies = port.frontends.iter().flat_map(|it| port.path(it.kind).policies());
            port.port.protocol == Protocol::Tcp
                && policies.any(|policy| port.selection(policy).backends.len() == 1)
        };
        (plan.has_failover() && ports.any(is_lone))
            .then(|| self.observe(name, |it| it.upcoming = slices))?
    }

    fn observe(&mut self, name: &Name, edit: impl FnOnce(&mut Observed)) -> Option<Revision> {
        let plan = self.plans.get_mut(name)?;
        let mut observed = plan.observed.as_deref().cloned().unwrap_or_default();
        edit(&mut observed);
        let observed = (observed != Observed::default()).then(|| Arc::new(observed));
        if observed == plan.observed {
            return None;
        }
        let new = Arc::new(Plan { observed, ..Plan::clone(plan) });
        let old = mem::replace(plan, new.clone());
        Some(Revision { name: name.clone(), old: Some(old), new: Some(new) })
    }

    fn replan(
        &mut self,
        name: Name,
        snapshot: Snapshot,
        problems: &mut Vec<Problem>,
    ) -> Option<Revision> {
        let old = self.plans.remove(&name);
        let new = snapshot.service.map(|service| {
            let lost = self.claims.lost(&name, &service);
            let is_news = |to: &Destination| old.as_ref().is_none_or(|old| !old.lost.contains(to));
            let news = lost.iter().filter(|(destination, _)| is_news(destination));
            problems.extend(
                news.map(|&(destination, winner)| conflict(&name, &service, destination, winner)),
            );
            let lost = lost.into_iter().map(|(destination, _)| destination).collect();
            let health = old.as_ref().and_then(|it| Some(it.observed.as_ref()?.health.clone()));
            let ramps = self.ramps.follow(&name, old.as_deref(), &service, &snapshot.slices);
            let observed =
                Observed { health: health.unwrap_or_default(), ramps, ..Observed::default() };
            let observed = (observed != Observed::default()).then(|| Arc::new(observed));
            Arc::new(Plan {
                service,
                slices: snapshot.slices,
                lost,
                host: self.host.clone(),
                observed,
            })
        });
        self.plans.extend(new.clone().map(|plan| (name.clone(), plan)));
        (old != new).then_some(Revision { name, old, new })
    }
}

fn conflict(name: &Name, service: &Service, destination: Destination, winner: &Name) -> Problem {
    Problem {
        object: Key { kind: Kind::Service, name: name.clone() },
        uid: service.uid.clone(),
        reason: Reason::AddressConflict,
        message: format!(
            "{destination} goes to Service {winner}, which is older or has it as its ClusterIP; \
             change the address or the port of one of the two"
        ),
    }
}

#[cfg(test)]
mod tests;
