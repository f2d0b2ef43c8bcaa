//! Slow start: which endpoints have just become ready, and how far their shares have risen.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Planner, Revision};
use crate::{Candidate, Name, Plan, PodId, Service, Slice, Weighting};

/// The slices of a new Service come one by one. Those that come within this time came with it.
const ARRIVAL: Duration = Duration::from_millis(500);
/// The steps of all Services that fall within this time are written together.
const BATCH: Duration = Duration::from_millis(200);
/// However many of its endpoints are ramping, a Service is written so often during one ramp.
const WRITES_PER_RAMP: u32 = 20;
/// Each Service that is ramping adds this to the time between the writes of all, which bounds the CPU
/// time that steps take. Its last ramp still ends on time.
const PAUSE_PER_SERVICE: Duration = Duration::from_millis(8);

/// The slow start of one endpoint.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ramp {
    /// Its Service.
    pub service: Name,
    /// Its address.
    pub address: IpAddr,
    /// When it became ready.
    pub since: Instant,
}

/// When each ramping endpoint of a Service became ready, and the tenths of a share that it has.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Ramps(BTreeMap<IpAddr, (Instant, u8)>);

#[derive(Debug, Default)]
pub(super) struct RampSchedule {
    /// `None` in a planner that is never told the time. That starts no ramp.
    now: Option<Instant>,
    /// When the Services with ramps are due for their next step.
    due: HashMap<Name, Instant>,
    wake_at: Option<Instant>,
    /// See [`PAUSE_PER_SERVICE`].
    pause: Duration,
    /// When the Services with slow start appeared, for those whose first slices may still come.
    arrived: HashMap<Name, Instant>,
    min_sync_period: Duration,
}

impl Ramps {
    pub(crate) fn apply(&self, candidates: &mut [Candidate]) {
        for candidate in candidates.iter_mut().filter(|_| !self.0.is_empty()) {
            if let Some(&(_, tenths)) = self.0.get(&candidate.backend.address) {
                candidate.weighting.tenths = tenths;
            }
        }
    }

    /// Raises the shares to those of `now`, and returns when the next is due.
    fn advance(&mut self, now: Instant, duration: Duration, pause: Duration) -> Option<Instant> {
        let step = duration / u32::from(Weighting::FULL - 1);
        self.0.retain(|_, (since, tenths)| {
            let steps = (now - *since).as_nanos() / step.as_nanos().max(1);
            *tenths = u8::try_from(1 + steps).unwrap_or(u8::MAX);
            *tenths < Weighting::FULL
        });
        let next = self.0.values().map(|&(since, tenths)| since + step * tenths.into()).min()?;
        let end = self.0.values().map(|&(since, _)| since + duration).max()?;
        Some(next.max(end.min(now + pause.max(duration / WRITES_PER_RAMP))))
    }
}

impl RampSchedule {
    /// The ramps of a Service that has changed from `old`.
    pub(super) fn follow(
        &mut self,
        name: &Name,
        old: Option<&Plan>,
        service: &Service,
        slices: &[Arc<Slice>],
    ) -> Ramps {
        let (Some(now), Some(duration)) = (self.now, service.slow_start()) else {
            return Ramps::default();
        };
        let Some(old) = old.filter(|it| it.service.uid == service.uid && !it.slices.is_empty())
        else {
            self.arrived.insert(name.clone(), now);
            return Ramps::default();
        };
        let came_with_it = self.arrived.contains_key(name) && slices.len() > old.slices.len();
        let were_ready = HashSet::<_>::from_iter(ready(&old.slices));
        let ramp = |endpoint @ (address, _)| match were_ready.contains(&endpoint) {
            true => Some((address, *old.observed.as_ref()?.ramps.0.get(&address)?)),
            false => (!came_with_it).then_some((address, (now, 1))),
        };
        let mut ramps = Ramps(ready(slices).filter_map(ramp).collect());
        self.set(name, ramps.advance(now, duration, self.pause));
        ramps
    }

    fn set(&mut self, name: &Name, due: Option<Instant>) {
        let Some(due) = due else {
            self.due.remove(name);
            return;
        };
        self.due.insert(name.clone(), due);
        self.wake_at = self.wake_at.into_iter().chain([due]).min();
    }
}

impl Planner {
    /// Tells it how long a slice can wait for its update, and still have come with its Service.
    pub fn set_min_sync_period(&mut self, period: Duration) {
        self.ramps.min_sync_period = period;
    }

    /// Tells it the time, at which the ramps of the next update begin. Returns the plans whose
    /// ramps have risen.
    pub fn advance(&mut self, now: Instant) -> Vec<Revision> {
        let schedule = &mut self.ramps;
        schedule.now = Some(now);
        schedule.pause = PAUSE_PER_SERVICE.mul_f64(schedule.due.len() as f64);
        schedule
            .arrived
            .retain(|_, at| now - *at < ARRIVAL.saturating_add(schedule.min_sync_period));
        if schedule.wake_at.is_none_or(|at| now < at) {
            return Vec::new();
        }
        let due = Vec::from_iter(schedule.due.extract_if(|_, at| *at <= now));
        let revisions = due.iter().filter_map(|(name, _)| self.step(name, now, |_| ())).collect();
        self.ramps.wake_at = self.ramps.due.values().min().map(|&at| at.max(now + BATCH));
        revisions
    }

    /// When to call [`advance`](Self::advance) at the latest.
    pub fn next_step(&self) -> Option<Instant> {
        self.ramps.wake_at
    }

    /// Goes on with the ramps of another instance.
    pub fn adopt(&mut self, ramps: &[Ramp], now: Instant) -> Vec<Revision> {
        let adopt = |ramps: &[Ramp]| {
            let begun = ramps.iter().map(|it| (it.address, (it.since, 1)));
            self.step(&ramps[0].service, now, |own| own.0.extend(begun))
        };
        ramps.chunk_by(|a, b| a.service == b.service).filter_map(adopt).collect()
    }

    fn step(
        &mut self,
        name: &Name,
        now: Instant,
        edit: impl FnOnce(&mut Ramps),
    ) -> Option<Revision> {
        let duration = self.plans.get(name)?.service.slow_start()?;
        let (pause, mut due) = (self.ramps.pause, None);
        let revision = self.observe(name, |observed| {
            edit(&mut observed.ramps);
            due = observed.ramps.advance(now, duration, pause);
        });
        self.ramps.set(name, due);
        revision
    }
}

impl Plan {
    /// The ramps that are under way.
    pub fn ramps(&self, name: &Name) -> impl Iterator<Item = Ramp> {
        let ramps = self.observed.iter().flat_map(|it| &it.ramps.0);
        ramps.map(|(&address, &(since, _))| Ramp { service: name.clone(), address, since })
    }
}

fn ready(slices: &[Arc<Slice>]) -> impl Iterator<Item = (IpAddr, PodId)> {
    let endpoints = slices.iter().flat_map(|slice| &slice.endpoints);
    endpoints.filter(|it| it.conditions.ready).map(|it| (it.address, it.pod))
}

#[cfg(test)]
mod tests;
