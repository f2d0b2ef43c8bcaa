//! The second stage of choosing an endpoint: how new connections are shared among the selected ones.
//!
//! The [`Selection`](crate::Selection) is a fact about the cluster, and every decision about
//! correctness reads it: the drain gate, the terminating fallback, reject or drop. What only
//! shifts load belongs here, where it cannot make an endpoint look drained.

use crate::{Backend, Policy, PortPlan};

/// The endpoints that get new connections, in equal shares. It is never empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Distribution {
    backends: Vec<Backend>,
}

impl Distribution {
    /// Sorted and distinct.
    pub fn backends(&self) -> &[Backend] {
        &self.backends
    }

    /// Whether `backend` has a share.
    pub fn contains(&self, backend: Backend) -> bool {
        self.backends.binary_search(&backend).is_ok()
    }

    /// The endpoint for a connection, given a random number.
    pub fn choose(&self, random: usize) -> Backend {
        self.backends[random % self.backends.len()]
    }
}

impl PortPlan {
    /// The shares under `policy`; `None` if no endpoint is selected.
    pub fn distribution(&self, policy: Policy) -> Option<Distribution> {
        let backends = self.selection(policy).backends.clone();
        (!backends.is_empty()).then_some(Distribution { backends })
    }
}
