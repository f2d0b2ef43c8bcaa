//! The ramps of slow start that an instance passes to its successor, so that an upgrade gives no
//! cold endpoint a full share.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use sluice_model::{Name, Ramp};

use crate::state::committed::Committed;

/// So many fit in one message, with the longest names and addresses.
pub(super) const PER_MESSAGE: usize = 64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Ramping {
    service: String,
    address: IpAddr,
    age_millis: u32,
}

pub(super) fn export(committed: &Committed) -> Vec<Ramping> {
    let encode = |Ramp { service, address, since }| Ramping {
        service: service.as_str().into(),
        address,
        age_millis: since.elapsed().as_millis().try_into().unwrap_or(u32::MAX),
    };
    committed.plans.iter().flat_map(|(name, plan)| plan.ramps(name)).map(encode).collect()
}

impl Ramping {
    pub(super) fn decode(self) -> Option<Ramp> {
        let (namespace, name) = self.service.split_once('/')?;
        let since = Instant::now().checked_sub(Duration::from_millis(self.age_millis.into()))?;
        Some(Ramp { service: Name::new(namespace, name), address: self.address, since })
    }
}
