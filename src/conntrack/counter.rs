//! Counts the open connections to endpoints. All who ask share one walk of the table.

use std::collections::HashMap;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sluice_model::Backend;
use sluice_netfilter::Error;
use sluice_netfilter::conntrack::{Connection, Filter};
use tracing::warn;

use super::cpu_time;

const LEAST_PAUSE: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_secs(1);
/// Walks take at most one part in so many of a core.
const PARTS: u32 = 10;

type Counts = HashMap<Backend, usize>;

#[derive(Clone, Default)]
pub(crate) struct ConnectionCounter(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// For the next walk.
    wanted: Counts,
    /// With the start of the walk.
    last: Option<(Instant, Counts)>,
    is_walking: bool,
    resting_until: Option<Instant>,
}

impl ConnectionCounter {
    /// The count of a walk that began after `since`, if there is one yet. It never blocks, and
    /// walks go on only while it is called.
    pub(crate) fn open(&self, backends: &[Backend], since: Instant) -> Option<usize> {
        let mut state = self.0.lock();
        state.wanted.extend(backends.iter().map(|&backend| (backend, 0)));
        if !state.is_walking && state.resting_until.is_none_or(|it| it <= Instant::now()) {
            state.is_walking = true;
            let census = self.clone();
            tokio::task::spawn_blocking(move || census.walk());
        }
        let (_, counts) = state.last.as_ref().filter(|(started, _)| *started >= since)?;
        backends.iter().map(|backend| counts.get(backend)).sum()
    }

    fn walk(&self) {
        let wanted = mem::take(&mut self.0.lock().wanted);
        let (started, cpu_before) = (Instant::now(), cpu_time());
        let counts = count(wanted).inspect_err(|it| warn!("cannot count open connections: {it}"));
        let least = if counts.is_ok() { LEAST_PAUSE } else { RETRY };
        let pause = least.max(cpu_time().saturating_sub(cpu_before) * (PARTS - 1));
        let mut state = self.0.lock();
        state.last = counts.ok().map(|counts| (started, counts));
        (state.is_walking, state.resting_until) = (false, Some(Instant::now() + pause));
    }
}

fn count(mut counts: Counts) -> Result<Counts, Error> {
    Connection::open()?.list(Filter::default(), |flow| {
        // Replies come from the endpoint, whether this node translated the flow, another, or none.
        let backend = Backend { address: flow.reply_source.ip(), port: flow.reply_source.port() };
        if let Some(count) = counts.get_mut(&backend) {
            *count += usize::from(flow.open);
        }
        Ok(())
    })?;
    Ok(counts)
}
