//! The pods that may call the gate by themselves, and the limits on their calls.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sluice_model::{Commit, Family, Host, Name};
use tokio::time::sleep;

/// Enough for several containers or worker processes that each call.
const CALLS_PER_POD: usize = 16;
/// Half of the port's connections, which leaves the rest to hooks and peers.
const CALLS: usize = 512;
/// A call counts for at least this long, which limits the lines that a pod can add to the log.
const MIN_CALL: Duration = Duration::from_secs(1);

/// Tells this node's pods from other callers, by the addresses whose hooks the rules redirect:
/// the node's pod CIDRs, and its endpoints for network plugins that ignore those.
#[derive(Clone, Default)]
pub(super) struct LocalPods(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// `None` before the first commit.
    host: Option<Arc<Host>>,
    endpoints: HashMap<Name, Vec<IpAddr>>,
    /// How often each address is in `endpoints`.
    listings: Counts,
    calls: Counts,
    total_calls: usize,
}

#[derive(Default)]
struct Counts(HashMap<IpAddr, usize>);

/// Why a caller is turned away.
#[derive(Debug, thiserror::Error)]
pub(super) enum Refusal {
    #[error("sluice is starting and does not know this node's pods yet; call again")]
    Starting,
    #[error(
        "only this node and its pods may call /drain, and {0} is neither in the node's pod CIDRs \
         nor an endpoint on this node; a pod must call its own node, at status.hostIP"
    )]
    Stranger(IpAddr),
    #[error(
        "a pod may have {CALLS_PER_POD} calls to /drain, and all pods of a node {CALLS}, that are \
         waiting or began in the last second; call again later"
    )]
    TooManyCalls,
}

/// Counts one call against the limits, until it is dropped.
pub(super) struct CallPermit(LocalPods, IpAddr);

impl LocalPods {
    pub(super) fn apply(&self, commit: &Commit) {
        let changes = Vec::from_iter(commit.changes.iter().map(|change| {
            (
                &change.name,
                change.new.as_ref().map_or_else(Vec::new, |it| it.plan().local_addresses()),
            )
        }));
        let State { host, endpoints, listings, .. } = &mut *self.0.lock();
        *host = Some(commit.host.clone());
        for (service, ips) in changes {
            endpoints.remove(service).into_iter().flatten().for_each(|ip| listings.remove(ip));
            ips.iter().for_each(|&ip| listings.add(ip));
            if !ips.is_empty() {
                endpoints.insert(service.clone(), ips);
            }
        }
    }

    /// Lets a call from `source` in. Nothing is kept of one that is refused.
    pub(super) fn admit(&self, source: IpAddr) -> Result<Arc<CallPermit>, Refusal> {
        let mut state = self.0.lock();
        let stack = &state.host.as_ref().ok_or(Refusal::Starting)?.stacks[Family::of(source)];
        let is_in_range = stack.pod_cidrs.iter().any(|it| it.contains(&source));
        if !is_in_range && state.listings.get(source) == 0 {
            return Err(Refusal::Stranger(source));
        }
        if state.calls.get(source) >= CALLS_PER_POD || state.total_calls >= CALLS {
            return Err(Refusal::TooManyCalls);
        }
        state.calls.add(source);
        state.total_calls += 1;
        drop(state);

        let permit = Arc::new(CallPermit(self.clone(), source));
        let lingering = permit.clone();
        tokio::spawn(async move {
            sleep(MIN_CALL).await;
            drop(lingering);
        });
        Ok(permit)
    }
}

impl Drop for CallPermit {
    fn drop(&mut self) {
        let mut state = self.0.0.lock();
        state.calls.remove(self.1);
        state.total_calls -= 1;
    }
}

impl Counts {
    fn get(&self, ip: IpAddr) -> usize {
        self.0.get(&ip).copied().unwrap_or(0)
    }

    fn add(&mut self, ip: IpAddr) {
        *self.0.entry(ip).or_default() += 1;
    }

    fn remove(&mut self, ip: IpAddr) {
        match self.0.entry(ip) {
            Entry::Occupied(last) if *last.get() == 1 => _ = last.remove(),
            entry => _ = entry.and_modify(|count| *count -= 1),
        }
    }
}
