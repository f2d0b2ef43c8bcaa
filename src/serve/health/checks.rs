//! The committed health checks, by port.

use std::collections::{BTreeSet, HashMap};
use std::mem;
use std::net::IpAddr;

use sluice_model::{Family, HealthCheck, Host, Name, NodePortScope, PerFamily};

use crate::http::wildcard;

/// A Service's wish to be answered for on a port.
#[derive(Clone, Debug)]
struct Claim {
    service: Name,
    ready_local: PerFamily<Option<u32>>,
}

#[derive(Default)]
pub(super) struct Checks {
    host: Option<Host>,
    port_of: HashMap<Name, u16>,
    /// In order of arrival. The API server gives a port to one Service, but manifests may not, and
    /// then the first keeps it.
    claims: HashMap<u16, Vec<Claim>>,
    /// The ports that may need other listeners than they have.
    unsettled: BTreeSet<u16>,
}

impl Checks {
    /// Returns whether listeners may have to change.
    pub(super) fn commit(
        &mut self,
        host: &Host,
        changes: Vec<(Name, Option<HealthCheck>)>,
    ) -> bool {
        for (service, check) in changes {
            self.set(service, check);
        }
        let new_host = self.host.as_ref() != Some(host);
        if new_host {
            self.host = Some(host.clone());
        }
        new_host || !self.unsettled.is_empty()
    }

    fn set(&mut self, service: Name, check: Option<HealthCheck>) {
        let port = check.as_ref().map(|check| check.port.get());
        let earlier = match port {
            Some(port) => self.port_of.insert(service.clone(), port),
            None => self.port_of.remove(&service),
        };
        if let Some(left) = earlier.filter(|_| earlier != port) {
            self.withdraw(&service, left);
        }
        if let Some(HealthCheck { port, ready_local }) = check {
            self.claim(port.get(), Claim { service, ready_local });
        }
    }

    fn withdraw(&mut self, service: &Name, port: u16) {
        let claims = self.claims.entry(port).or_default();
        claims.retain(|claim| claim.service != *service);
        if claims.is_empty() {
            self.claims.remove(&port);
        }
        self.unsettled.insert(port);
    }

    fn claim(&mut self, port: u16, claim: Claim) {
        let families = |claim: &Claim| Family::BOTH.map(|f| claim.ready_local[f].is_some());
        let claims = self.claims.entry(port).or_default();
        let known = claims.iter_mut().find(|known| known.service == claim.service);
        if known.as_deref().map(families) != Some(families(&claim)) {
            self.unsettled.insert(port);
        }
        match known {
            Some(known) => *known = claim,
            None => claims.push(claim),
        }
    }

    pub(super) fn take_unsettled(&mut self) -> BTreeSet<u16> {
        mem::take(&mut self.unsettled)
    }

    /// The Services that want `port`, with their ready local endpoints. The first one has it.
    pub(super) fn claimants(
        &self,
        port: u16,
        family: Family,
    ) -> impl Iterator<Item = (&Name, u32)> {
        let claims = self.claims.get(&port).into_iter().flatten();
        claims.filter_map(move |claim| Some((&claim.service, claim.ready_local[family]?)))
    }

    pub(super) fn host(&self) -> Option<&Host> {
        self.host.as_ref()
    }
}

/// Where health ports listen in `family`: wherever NodePorts are open.
pub(super) fn listen_addresses(
    host: &Host,
    family: Family,
    interfaces: &BTreeSet<IpAddr>,
) -> BTreeSet<IpAddr> {
    let stack = &host.stacks[family];
    if stack.nodeports == NodePortScope::All {
        return [wildcard(family)].into();
    }
    // A link-local address cannot be bound without naming its interface.
    let link_local = |ip| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    let open = interfaces.iter().filter(|&&ip| stack.nodeports.contains(ip) && !link_local(ip));
    open.chain(&stack.loopback_nodeports).copied().collect()
}
