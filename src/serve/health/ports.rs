//! Keeps the listeners of the health ports in step with the checks and the node's addresses.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::mem;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use sluice_model::{Family, Name, PerFamily};
use tokio::sync::watch;
use tokio::task::yield_now;
use tokio::time::{Instant, sleep_until};
use tracing::info;

use super::answers::ServiceProbes;
use super::checks::listen_addresses;
use super::{Health, RETRY};
use crate::http::{ListenError, Listener, Server, wildcard};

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

#[derive(Default)]
struct Port {
    listeners: BTreeMap<IpAddr, Listener>,
    /// The Services whose failure has been reported, and still lasts.
    failing: BTreeSet<Name>,
}

pub(super) struct Ports<R> {
    health: Arc<Health>,
    server: Server,
    report: R,
    addresses: PerFamily<BTreeSet<IpAddr>>,
    ports: HashMap<u16, Port>,
    unfinished: BTreeSet<u16>,
}

impl<R: FnMut(Failure)> Ports<R> {
    /// `report` hears of a failure once, however long it lasts.
    pub(super) fn new(health: Arc<Health>, server: Server, report: R) -> Self {
        let (addresses, ports, unfinished) = Default::default();
        Self { health, server, report, addresses, ports, unfinished }
    }

    pub(super) async fn run(mut self, mut interfaces: watch::Receiver<BTreeSet<IpAddr>>) {
        let (mut retry_at, mut modes) = (Instant::now(), self.server.sockets().modes());
        loop {
            let mut due = self.changed_ports(&interfaces.borrow_and_update());
            if self.unfinished.is_empty() || retry_at <= Instant::now() {
                due.append(&mut self.unfinished);
                retry_at = Instant::now() + RETRY;
            }
            for number in due {
                self.settle(number).await;
                yield_now().await;
            }
            tokio::select! {
                () = self.health.ports_changed.notified() => {}
                Ok(()) = modes.changed() => retry_at = Instant::now(),
                Ok(()) = interfaces.changed() => {}
                () = sleep_until(retry_at), if !self.unfinished.is_empty() => {}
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
            changed.extend(self.ports.keys());
        }
        changed
    }

    async fn settle(&mut self, number: u16) {
        let mut port = self.ports.remove(&number).unwrap_or_default();
        let mut failures = BTreeMap::new();
        let mut claimed = false;
        for family in Family::BOTH {
            let claimants: Vec<_> = {
                let checks = self.health.checks.lock();
                checks.claimants(number, family).map(|(service, _)| service.clone()).collect()
            };
            let Some((holder, others)) = claimants.split_first() else {
                port.close(|ip| Family::of(ip) == family).await;
                continue;
            };
            claimed = true;
            if let Err(cause) = self.listen(number, &mut port, family).await {
                failures.entry(holder.clone()).or_insert(cause);
            }
            failures
                .extend(others.iter().map(|lost| (lost.clone(), Cause::Claimed(holder.clone()))));
        }

        let reported = mem::replace(&mut port.failing, failures.keys().cloned().collect());
        if claimed && failures.is_empty() && !reported.is_empty() {
            info!("health port {number} is served now");
        }
        for (service, cause) in failures {
            if !reported.contains(&service) {
                (self.report)(Failure { service, port: number, cause });
            }
        }
        if claimed {
            self.ports.insert(number, port);
        }
    }

    /// Opens before it closes, so that an address that stays never refuses a probe.
    async fn listen(&mut self, number: u16, port: &mut Port, family: Family) -> Result<(), Cause> {
        let wanted = &self.addresses[family];
        let missing: Vec<_> = wanted.iter().filter(|ip| !port.listeners.contains_key(ip)).collect();
        if !missing.is_empty() && !self.server.may_listen() {
            self.unfinished.insert(number);
            return Ok(());
        }
        let mut result = Ok(());
        for &&ip in &missing {
            let address = SocketAddr::new(ip, number);
            let handler = ServiceProbes(self.health.clone());
            match self.server.listen_beside(&port.overlapping(ip), address, handler) {
                Ok(listener) => drop(port.listeners.insert(ip, listener)),
                Err(error) => result = result.and(Err(Cause::Listen(error))),
            }
        }

        // Closing a listener resets the connections that it has not yet accepted. So those that a
        // wildcard has joined stay, and a wildcard that is being replaced stays until the retry.
        let any = wildcard(family);
        let replacing = !missing.is_empty() && port.listeners.contains_key(&any);
        if result.is_err() || replacing && !wanted.contains(&any) {
            self.unfinished.insert(number);
        }
        let stays = |ip| wanted.contains(&ip) || wanted.contains(&any) || ip == any && replacing;
        port.close(|ip| Family::of(ip) == family && !stays(ip)).await;
        result
    }
}

impl Port {
    fn overlapping(&self, ip: IpAddr) -> Vec<&Listener> {
        let overlaps = |other: IpAddr| {
            Family::of(other) == Family::of(ip) && (ip.is_unspecified() || other.is_unspecified())
        };
        self.listeners.iter().filter(|(other, _)| overlaps(**other)).map(|(_, l)| l).collect()
    }

    async fn close(&mut self, unwanted: impl Fn(IpAddr) -> bool) {
        let closing: Vec<_> = self.listeners.extract_if(.., |&ip, _| unwanted(ip)).collect();
        for (_, listener) in closing {
            listener.close().await;
        }
    }
}

#[cfg(test)]
mod tests;
