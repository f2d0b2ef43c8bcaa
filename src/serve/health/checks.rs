//! The committed health checks, by port.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::mem;
use std::net::IpAddr;

use sluice_model::{Family, HealthCheck, Host, Name, NodePortScope, PerFamily};

use crate::http::wildcard;

/// What a Service's health port answers, and where.
#[derive(Clone, Debug)]
pub(super) struct Check {
    pub(super) answer: HealthCheck,
    /// Some load balancers probe their own address, which a route makes local, as on GCE.
    pub(super) balancer_ips: Box<[IpAddr]>,
}

/// A Service's wish to be answered for on a port.
#[derive(Clone, Debug)]
struct Claim {
    service: Name,
    ready_local: PerFamily<Option<u32>>,
    balancer_ips: Box<[IpAddr]>,
}

#[derive(Default)]
pub(super) struct Checks {
    has_commit: bool,
    has_found_rules: bool,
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
    pub(super) fn commit(&mut self, host: &Host, changes: Vec<(Name, Option<Check>)>) -> bool {
        // The first commit has every Service, but not the deletions from before this process.
        if !mem::replace(&mut self.has_commit, true) {
            self.remove_all_but(changes.iter().map(|(service, _)| service).collect());
        }
        self.apply(host, changes)
    }

    /// Takes the checks that the kernel's rules were written with. Returns whether it did, which it
    /// does not after a commit.
    pub(super) fn adopt(&mut self, host: &Host, checks: BTreeMap<Name, Check>) -> bool {
        if self.has_commit {
            return false;
        }
        self.has_found_rules = true;
        self.remove_all_but(checks.keys().collect());
        self.apply(host, checks.into_iter().map(|(service, it)| (service, Some(it))).collect());
        true
    }

    pub(super) fn has_commit(&self) -> bool {
        self.has_commit
    }

    /// Whether an earlier process had left rules. It stays so, because a commit reaches the checks
    /// before it is published.
    pub(super) fn has_found_rules(&self) -> bool {
        self.has_found_rules
    }

    fn remove_all_but(&mut self, kept: HashSet<&Name>) {
        let gone = Vec::from_iter(self.port_of.keys().filter(|it| !kept.contains(it)).cloned());
        gone.into_iter().for_each(|service| self.set(service, None));
    }

    fn apply(&mut self, host: &Host, changes: Vec<(Name, Option<Check>)>) -> bool {
        for (service, check) in changes {
            self.set(service, check);
        }
        let new_host = self.host.as_ref() != Some(host);
        if new_host {
            self.host = Some(host.clone());
        }
        new_host || !self.unsettled.is_empty()
    }

    fn set(&mut self, service: Name, check: Option<Check>) {
        let port = check.as_ref().map(|check| check.answer.port.get());
        let earlier = match port {
            Some(port) => self.port_of.insert(service.clone(), port),
            None => self.port_of.remove(&service),
        };
        if let Some(left) = earlier.filter(|_| earlier != port) {
            self.withdraw(&service, left);
        }
        if let Some(Check { answer: HealthCheck { port, ready_local }, balancer_ips }) = check {
            self.claim(port.get(), Claim { service, ready_local, balancer_ips });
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
        let has_same_listeners =
            |it: &Claim| families(it) == families(&claim) && it.balancer_ips == claim.balancer_ips;
        if !known.as_deref().is_some_and(has_same_listeners) {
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

    /// The load balancer addresses of the Service that has `port` in `family`.
    pub(super) fn balancer_ips(&self, port: u16, family: Family) -> impl Iterator<Item = IpAddr> {
        let mut claims = self.claims.get(&port).into_iter().flatten();
        let owner = claims.find(|claim| claim.ready_local[family].is_some());
        let all = owner.into_iter().flat_map(|claim| &claim.balancer_ips).copied();
        all.filter(move |&ip| Family::of(ip) == family && can_be_probed(ip))
    }

    pub(super) fn host(&self) -> Option<&Host> {
        self.host.as_ref()
    }
}

/// Where every health port listens in `family`: wherever NodePorts are open.
pub(super) fn listen_addresses(
    host: &Host,
    family: Family,
    interfaces: &BTreeSet<IpAddr>,
) -> BTreeSet<IpAddr> {
    let stack = &host.stacks[family];
    if stack.nodeports == NodePortScope::All {
        return [wildcard(family)].into();
    }
    let open = interfaces.iter().filter(|&&ip| stack.nodeports.contains(ip) && can_be_probed(ip));
    open.chain(&stack.loopback_nodeports).copied().collect()
}

/// Whether `ip` is one address that others can connect to. A link-local one cannot be bound without
/// naming its interface.
fn can_be_probed(ip: IpAddr) -> bool {
    let is_link_local = matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    !(is_link_local || ip.is_unspecified() || ip.is_loopback() || ip.is_multicast())
}
