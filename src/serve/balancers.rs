//! Reports the symptoms of load balancers that ignore a health port under the Local policy.

mod arrivals;
mod symptoms;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use parking_lot::Mutex;
use sluice_model::{Commit, Family, Name, Origin, ServiceChange};
use sluice_rules::RecentConnections;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use tracing::debug;

pub(crate) use self::arrivals::Arrivals;
use self::symptoms::{PortHistory, Symptom};
use crate::state::committed::{CommittedReader, Subscriber};
use crate::telemetry::events::Events;
use crate::telemetry::metrics::Metrics;

pub(crate) struct Balancers {
    /// `--late-connection-after`.
    late_after: Duration,
    arrivals: Arrivals,
    /// For the Services that have a health port.
    histories: Mutex<HashMap<(Name, Family), PortHistory>>,
    changed: Notify,
}

impl Balancers {
    pub(crate) fn new(late_after: Duration) -> anyhow::Result<Arc<Self>> {
        let arrivals = Arrivals::open().context("cannot reach nftables")?;
        Ok(Arc::new(Self {
            late_after,
            arrivals,
            histories: Mutex::default(),
            changed: Notify::new(),
        }))
    }

    /// Never returns. It sleeps while every health port passes.
    pub(crate) async fn report_symptoms(
        self: Arc<Self>,
        committed: CommittedReader,
        events: Arc<Events>,
        metrics: Arc<Metrics>,
    ) {
        let episodes = |it: Symptom| metrics.balancer_episodes.with_label_values(&[it.reason()]);
        Symptom::BOTH.into_iter().for_each(|symptom| episodes(symptom).reset());
        loop {
            let watched = self.watched();
            let is_idle = watched.is_empty();
            if !is_idle && committed.borrow().is_written {
                let this = self.clone();
                let begun = spawn_blocking(move || this.new_episodes(&watched)).await;
                for (service, symptom, message) in begun.unwrap_or_default() {
                    episodes(symptom).inc();
                    events.balancer_is_broken(symptom.reason(), &service, &message);
                }
            }
            for symptom in Symptom::BOTH {
                let count = self.histories.lock().values().filter(|it| it.shows(symptom)).count();
                metrics.balancer_symptoms.with_label_values(&[symptom.reason()]).set(count as i64);
            }
            match is_idle {
                true => self.changed.notified().await,
                false => sleep(RecentConnections::READ_EVERY).await,
            }
        }
    }

    fn watched(&self) -> BTreeSet<RecentConnections> {
        let histories = self.histories.lock();
        histories
            .values()
            .flat_map(PortHistory::watched)
            .map(|&to| RecentConnections::of(to))
            .collect()
    }

    fn new_episodes(&self, watched: &BTreeSet<RecentConnections>) -> Vec<(Name, Symptom, String)> {
        let listing = self.arrivals.list(watched).unwrap_or_else(|error| {
            debug!("cannot read recent connections to look for broken load balancers: {error}");
            Default::default()
        });
        let (now, mut histories) = (Instant::now(), self.histories.lock());
        let begun = histories.iter_mut().filter_map(|((service, _), history)| {
            let (symptom, source) = history.observe(&listing, self.late_after, now)?;
            Some((service.clone(), symptom, symptom.message(service, source, self.late_after)))
        });
        begun.collect()
    }
}

impl Subscriber for Balancers {
    fn on_commit(&self, commit: &Arc<Commit>) {
        let is_first = commit.origin != Origin::Updated;
        let now = Instant::now();
        for ServiceChange { name, old, new } in &commit.changes {
            if [old, new].into_iter().flatten().all(|it| it.service.health_check_port.is_none()) {
                continue;
            }
            let check = new.as_ref().and_then(|plan| Some((plan, plan.health_check()?)));
            // The port may have passed before this history begins, so connections are no symptom yet.
            let grace = if is_first || old.is_some() { self.late_after } else { Duration::ZERO };
            for family in Family::BOTH {
                let (key, histories) = ((name.clone(), family), &mut self.histories.lock());
                match check.and_then(|(plan, check)| Some((plan, check.ready_local[family]?))) {
                    Some((plan, ready)) => (histories.entry(key))
                        .or_insert_with(|| PortHistory::new(now, grace))
                        .follow(plan, family, ready > 0, now),
                    None => _ = histories.remove(&key),
                }
            }
            self.changed.notify_one();
        }
    }
}
