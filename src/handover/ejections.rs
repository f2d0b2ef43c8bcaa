//! The ejections that an instance passes to its successor, so that an upgrade sends no connection
//! to an endpoint that is known to be dead.

use std::net::SocketAddr;
use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use sluice_model::{
    Backend, Ejection, FailureCause, Family, Health, Name, PodId, PortKey, Protocol,
};

use crate::state::committed::Committed;
use crate::state::store::{HealthChanges, HealthWriter};

/// They share one message of 16 KiB with the grant. The successor finds the others anew.
const MOST_BYTES: usize = 14 * 1024;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Ejected {
    service: String,
    protocol: u8,
    port: NonZeroU16,
    endpoint: SocketAddr,
    pod: u32,
    cause: String,
    /// How many seconds ago it began, and in how many it may end and has its trial.
    seconds: [u32; 3],
}

pub(super) fn export(committed: &Committed) -> Vec<Ejected> {
    let (now, mut all, mut bytes) = (Instant::now(), Vec::new(), 0);
    for (name, plan) in &committed.plans {
        for (key, health) in plan.health() {
            for (backend, &(PodId(pod), health)) in &health.0 {
                let Some(Ejection { cause, since, not_before, until }) = health.ejection() else {
                    continue;
                };
                let ejected = Ejected {
                    service: name.as_str().into(),
                    protocol: key.protocol.number(),
                    port: key.number,
                    endpoint: (backend.address, backend.port).into(),
                    pod,
                    cause: cause.name().into(),
                    seconds: [now - since, not_before - now, until - now]
                        .map(|it| it.as_secs() as u32),
                };
                bytes += serde_json::to_vec(&ejected).map_or(MOST_BYTES, |it| it.len() + 1);
                if bytes >= MOST_BYTES {
                    return all;
                }
                all.push(ejected);
            }
        }
    }
    all
}

/// One with a protocol or a cause that only a later release knows is left out.
pub(super) fn import(ejections: Vec<Ejected>, writer: &HealthWriter) {
    let mut ports = HealthChanges::new();
    for ejected in ejections {
        let Some((port, backend, health)) = ejected.decode() else { continue };
        Arc::make_mut(ports.entry(port).or_default())
            .0
            .insert(backend, (PodId(ejected.pod), health));
    }
    ports.into_iter().for_each(|((service, key), health)| writer.set(service, key, health));
}

impl Ejected {
    fn decode(&self) -> Option<((Name, PortKey), Backend, Health)> {
        let (namespace, name) = self.service.split_once('/')?;
        let backend = Backend { address: self.endpoint.ip(), port: self.endpoint.port() };
        let protocol = Protocol::from_number(self.protocol)?;
        let key = PortKey {
            family: Family::of(backend.address),
            protocol,
            number: self.port,
            last: None,
        };
        let cause = FailureCause::ALL.into_iter().find(|it| it.name() == self.cause)?;
        let (now, [age, hold, trial]) =
            (Instant::now(), self.seconds.map(|it| Duration::from_secs(it.into())));
        let ejection = Ejection {
            cause,
            since: now.checked_sub(age)?,
            not_before: now + hold,
            until: now + trial,
        };
        Some(((Name::new(namespace, name), key), backend, Health::Ejected(ejection)))
    }
}
