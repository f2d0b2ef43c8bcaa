//! Follows the TCP connections to endpoints that have left the slices, and resets those that
//! [`SilentEndpoints`] finds dead.

use std::collections::BTreeSet;
use std::mem;
use std::net::IpAddr;
use std::time::Instant;

use sluice_model::{ConnectionId, ConnectionSample, Delivery, SilentEndpoints, UnlistedEndpoints};
use sluice_netfilter::Error;
use sluice_netfilter::conntrack::{Connection, Flow};
use tracing::info;

use super::reset_tables::ResetTables;
use super::walk::{backend, describe};

/// This many connections are followed, and as many again that have unacknowledged data. That takes
/// about 10 MB.
const MOST_CONNECTIONS: usize = 16_384;

/// What a walk has found.
#[derive(Default)]
pub(super) struct Found {
    flows: Vec<Flow>,
    /// Some were left out, so only further walks can tell when those stall.
    pub(super) is_partial: bool,
}

impl Found {
    pub(super) fn add(&mut self, flow: &Flow) {
        let limit = if flow.unacknowledged { 2 * MOST_CONNECTIONS } else { MOST_CONNECTIONS };
        if self.flows.len() < limit {
            self.flows.push(flow.clone());
        } else {
            self.is_partial = true;
        }
    }
}

/// No new connection goes to an unlisted endpoint, so after one walk it is enough to read each entry
/// by its tuple.
#[derive(Default)]
pub(super) struct UnlistedConnections {
    flows: Vec<Flow>,
    silent: SilentEndpoints,
    tables: ResetTables,
}

impl UnlistedConnections {
    pub(super) fn len(&self) -> usize {
        self.flows.len()
    }

    /// Whether a [sample](Self::sample) could change anything.
    pub(super) fn has_work(&self) -> bool {
        !self.flows.is_empty() || !self.tables.written().counted.is_empty()
    }

    pub(super) fn replace(&mut self, found: Found) {
        self.flows = found.flows;
    }

    /// Lets `endpoints` forget what these connections do not need.
    pub(super) fn trim(&self, endpoints: &mut UnlistedEndpoints, own: &BTreeSet<IpAddr>) {
        endpoints.retain(self.flows.iter().filter_map(describe).map(|it| it.destination), own);
    }

    /// Reads each connection again, and brings the rules up to date. After an error there are no
    /// rules, and the evidence is gathered anew.
    pub(super) fn sample(
        &mut self,
        endpoints: &UnlistedEndpoints,
        own: &BTreeSet<IpAddr>,
    ) -> Result<(), Error> {
        let (mut silent, mut tables) = (mem::take(&mut self.silent), mem::take(&mut self.tables));
        let (mut conntrack, mut flows) = (Connection::open()?, Vec::new());
        for flow in &self.flows {
            if describe(flow).is_some_and(|it| endpoints.is_unlisted(&it, own)) {
                flows.extend(conntrack.refresh(flow)?.filter(can_hang));
            }
        }
        self.flows = flows;

        let counts = tables.read_counts()?;
        let resets = silent.sample(self.flows.iter().map(sample), &counts, Instant::now());
        let connections = resets.dead.difference(&tables.written().dead).count();
        tables.write(resets)?;
        if connections > 0 {
            info!(
                connections,
                "resetting connections to endpoints that have left and do not answer"
            );
        }
        (self.silent, self.tables) = (silent, tables);
        Ok(())
    }
}

/// Whether a TCP connection is open, or may yet be accepted.
pub(super) fn can_hang(flow: &Flow) -> bool {
    flow.open || !flow.answered
}

fn sample(flow: &Flow) -> ConnectionSample {
    let delivery = match flow {
        Flow { offloaded: true, .. } => Delivery::Offloaded,
        Flow { open: true, unacknowledged: true, .. } => Delivery::Outstanding,
        _ => Delivery::Acknowledged,
    };
    let id = ConnectionId { client: flow.source, server: flow.destination };
    ConnectionSample { id, backend: backend(flow), delivery }
}
