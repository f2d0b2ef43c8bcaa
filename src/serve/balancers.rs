//! What load balancers do under the policy Local: whether they have let go of this node, and
//! whether they heed its health ports at all.

mod arrivals;
mod last_resort;
mod probes;
mod signs;

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use parking_lot::Mutex;
use sluice_config::Settings;
use sluice_model::{Commit, Family, Name, Origin, ServiceChange};
use sluice_rules::RecentConnections;
use tokio::sync::{Notify, watch};
use tokio::time::sleep;
use tracing::debug;

use self::arrivals::Arrivals;
pub(crate) use self::last_resort::{Delay, LastResort};
pub(crate) use self::probes::Probes;
use self::signs::Record;
pub(crate) use self::signs::Sign;
use crate::state::committed::{CommittedReader, Subscriber};
use crate::telemetry::events::Events;
use crate::telemetry::metrics::Metrics;

pub(crate) struct Balancers {
    unprobed_wait: Duration,
    late_after: Duration,
    probes: Probes,
    arrivals: Arrivals,
    addresses: watch::Receiver<BTreeSet<IpAddr>>,
    state: Mutex<State>,
    changed: Notify,
}

struct State {
    /// Since when this instance has been the one that answers probes.
    took_over: Instant,
    /// The Services that have a health port.
    records: HashMap<(Name, Family), Record>,
}

impl Balancers {
    pub(crate) fn new(
        settings: &Settings,
        probes: Probes,
        addresses: watch::Receiver<BTreeSet<IpAddr>>,
    ) -> anyhow::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            unprobed_wait: settings.drain_unprobed_wait,
            late_after: settings.late_connection_after,
            probes,
            arrivals: Arrivals::open().context("cannot reach nftables")?,
            addresses,
            state: Mutex::new(State { took_over: Instant::now(), records: HashMap::new() }),
            changed: Notify::new(),
        }))
    }

    /// Looks for signs of broken balancers; never returns. It sleeps while every health port passes.
    pub(crate) async fn report_signs(
        self: Arc<Self>,
        committed: CommittedReader,
        events: Arc<Events>,
        metrics: Arc<Metrics>,
    ) {
        let episodes = |sign: Sign| metrics.balancer_episodes.with_label_values(&[sign.reason()]);
        Sign::BOTH.into_iter().for_each(|sign| episodes(sign).reset());
        loop {
            let watched = self.watched();
            if committed.borrow().is_written {
                for (service, sign, message) in self.new_episodes(&watched) {
                    episodes(sign).inc();
                    events.balancer_is_broken(sign.reason(), &service, &message);
                }
            }
            for sign in Sign::BOTH {
                let count = self.state.lock().records.values().filter(|it| it.shows(sign)).count();
                metrics.balancer_signs.with_label_values(&[sign.reason()]).set(count as i64);
            }
            match watched.is_empty() {
                true => self.changed.notified().await,
                false => sleep(RecentConnections::READ_EVERY).await,
            }
        }
    }

    fn watched(&self) -> BTreeSet<RecentConnections> {
        let state = self.state.lock();
        state
            .records
            .values()
            .flat_map(Record::watched)
            .map(|&to| RecentConnections::of(to))
            .collect()
    }

    fn new_episodes(&self, watched: &BTreeSet<RecentConnections>) -> Vec<(Name, Sign, String)> {
        let seen = self.arrivals.all(watched).unwrap_or_else(|error| {
            debug!("cannot look for signs of broken load balancers: {error}");
            Default::default()
        });
        let (now, mut state) = (Instant::now(), self.state.lock());
        let begun = state.records.iter_mut().filter_map(|((service, _), record)| {
            let (sign, source) = record.observe(&seen, self.late_after, now)?;
            Some((service.clone(), sign, sign.message(service, source, self.late_after)))
        });
        begun.collect()
    }
}

impl Subscriber for Balancers {
    fn on_commit(&self, commit: &Arc<Commit>) {
        let is_first = commit.origin != Origin::Updated;
        let now = Instant::now();
        if is_first {
            self.state.lock().took_over = now;
        }
        for ServiceChange { name, old, new } in &commit.changes {
            if [old, new].into_iter().flatten().all(|it| it.service.health_check_port.is_none()) {
                continue;
            }
            let check = new.as_ref().and_then(|plan| Some((plan, plan.health_check()?)));
            if check.is_none() {
                self.probes.forget(name);
            }
            // Its balancer may be sending here with good reason, from before what we know.
            let grace = if is_first || old.is_some() { self.late_after } else { Duration::ZERO };
            for family in Family::BOTH {
                let (key, records) = ((name.clone(), family), &mut self.state.lock().records);
                match check.and_then(|(plan, check)| Some((plan, check.ready_local[family]?))) {
                    Some((plan, ready)) => (records.entry(key))
                        .or_insert_with(|| Record::new(now, grace))
                        .follow(plan, family, ready > 0, now),
                    None => _ = records.remove(&key),
                }
            }
            self.changed.notify_one();
        }
    }
}
