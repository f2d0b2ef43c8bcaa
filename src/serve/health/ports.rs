//! Keeps the listeners of the health ports in step with the checks and the node's addresses.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use sluice_model::{Family, Name, PerFamily};
use tokio::sync::watch;
use tracing::info;

use super::Health;
use super::answers::ServiceProbes;
use super::checks::listen_addresses;
use crate::http::{ListenError, ListenerEvent, ListenerSet, Server, wildcard};

/// A Service whose health port does not answer for it.
#[derive(Debug, thiserror::Error)]
#[error("Service {service}: spec.healthCheckNodePort {port}: {cause}")]
pub(super) struct Failure {
    pub(super) service: Name,
    pub(super) port: u16,
    pub(super) cause: Cause,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Cause {
    #[error("{0}; retrying")]
    Listen(ListenError),
    #[error("Service {0} has this port already; give each Service its own")]
    Claimed(Name),
}

pub(super) struct Ports<R> {
    health: Arc<Health>,
    listeners: ListenerSet<Name>,
    report: R,
    addresses: PerFamily<BTreeSet<IpAddr>>,
    /// Each port in use, with the Services that have been told that another Service has it.
    losers: HashMap<u16, BTreeSet<Name>>,
}

impl<R: FnMut(Failure)> Ports<R> {
    /// `report` is called once for a failure, however long it lasts.
    pub(super) fn new(health: Arc<Health>, server: Server, report: R) -> Self {
        // A load balancer's address may become local at any time, by a route that covers it.
        let listeners = ListenerSet::http(server.with_freebind(), ServiceProbes(health.clone()));
        Self { health, listeners, report, addresses: PerFamily::default(), losers: HashMap::new() }
    }

    pub(super) async fn run(mut self, mut interfaces: watch::Receiver<BTreeSet<IpAddr>>) {
        loop {
            let changed = self.changed_ports(&interfaces.borrow_and_update());
            let conflicts = Vec::from_iter(changed.into_iter().flat_map(|port| self.assign(port)));
            for event in self.listeners.sync().await {
                match event {
                    ListenerEvent::Opened(_) => {}
                    ListenerEvent::Failed(service, error) => {
                        let port = error.address.port();
                        (self.report)(Failure { service, port, cause: Cause::Listen(error) });
                    }
                    ListenerEvent::Recovered(_, port) => info!("health port {port} is served now"),
                }
            }
            conflicts.into_iter().for_each(&mut self.report);
            tokio::select! {
                () = self.health.ports_changed.notified() => {}
                Ok(()) = interfaces.changed() => {}
                () = self.listeners.retry_due() => {}
            }
        }
    }

    fn changed_ports(&mut self, interfaces: &BTreeSet<IpAddr>) -> BTreeSet<u16> {
        let mut checks = self.health.checks.lock();
        let mut changed = checks.take_unsettled();
        let mut addresses = PerFamily::default();
        if let Some(host) = checks.host() {
            for &family in &self.health.families {
                addresses[family] = listen_addresses(host, family, interfaces);
            }
        }
        if addresses != self.addresses {
            self.addresses = addresses;
            changed.extend(self.losers.keys());
        }
        changed
    }

    /// Gives `port`, in each family, to the first Service that claims it, and returns the new conflicts.
    fn assign(&mut self, port: u16) -> Vec<Failure> {
        let (wanted, mut losers) = (self.listeners.wanted(port), BTreeMap::new());
        let mut is_claimed = false;
        wanted.clear();
        for family in Family::BOTH {
            let checks = self.health.checks.lock();
            let mut claimants = checks.claimants(port, family).map(|(service, _)| service);
            let Some(owner) = claimants.next() else { continue };
            is_claimed = true;
            wanted.extend(self.addresses[family].iter().map(|&ip| (ip, owner.clone())));
            if !self.addresses[family].contains(&wildcard(family)) {
                wanted.extend(checks.balancer_ips(port, family).map(|ip| (ip, owner.clone())));
            }
            losers.extend(claimants.map(|loser| (loser.clone(), owner.clone())));
        }
        let reported = self.losers.remove(&port).unwrap_or_default();
        if is_claimed {
            self.losers.insert(port, losers.keys().cloned().collect());
        }
        let new = losers.into_iter().filter(|(service, _)| !reported.contains(service));
        new.map(|(service, owner)| Failure { service, port, cause: Cause::Claimed(owner) })
            .collect()
    }
}

#[cfg(test)]
mod tests;
