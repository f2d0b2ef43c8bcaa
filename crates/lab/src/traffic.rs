//! Makes connections in the background and counts their outcomes.

use std::{
    collections::BTreeMap,
    mem,
    sync::Arc,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::{Netns, Outcome, Probe, probe::SourcePorts, wait_for};

/// Keeps the rate below what the conntrack table and the source ports can take.
pub(crate) const PAUSE: Duration = Duration::from_micros(200);
const LONGEST_RUN: Duration = Duration::from_secs(30 * 60);

/// How often each outcome was seen.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tally(pub BTreeMap<Outcome, usize>);

impl Tally {
    /// The number of connections.
    pub fn total(&self) -> usize {
        self.0.values().sum()
    }

    /// The number that no backend answered.
    pub fn failures(&self) -> usize {
        self.total() - self.by_pod().values().sum::<usize>()
    }

    /// The number of answers from each pod.
    pub fn by_pod(&self) -> BTreeMap<&str, usize> {
        let mut counts = BTreeMap::new();
        for (outcome, count) in &self.0 {
            if let Some(pod) = outcome.pod() {
                *counts.entry(pod).or_default() += count;
            }
        }
        counts
    }

    /// The pods that answered, sorted.
    pub fn pods(&self) -> Vec<&str> {
        self.by_pod().into_keys().collect()
    }

    fn count(&mut self, outcome: Outcome) {
        *self.0.entry(outcome).or_default() += 1;
    }
}

impl FromIterator<Outcome> for Tally {
    fn from_iter<I: IntoIterator<Item = Outcome>>(outcomes: I) -> Self {
        let mut tally = Self::default();
        outcomes.into_iter().for_each(|outcome| tally.count(outcome));
        tally
    }
}

/// Threads that each make one new connection after another, without retries.
#[derive(Debug)]
pub struct Traffic {
    tally: Arc<Mutex<Tally>>,
    stop: CancellationToken,
    threads: Vec<JoinHandle<()>>,
}

impl Traffic {
    pub(crate) fn start(
        netns: &Netns,
        ports: &Arc<SourcePorts>,
        probe: Probe,
        clients: usize,
        pause: Duration,
    ) -> Self {
        let (tally, stop) = (Arc::<Mutex<Tally>>::default(), CancellationToken::new());
        let client = |_| {
            let (shared, stopped, ports) = (tally.clone(), stop.clone(), ports.clone());
            netns.thread(move || {
                let started = Instant::now();
                while !stopped.is_cancelled() && started.elapsed() < LONGEST_RUN {
                    let outcome = probe.send(|| ports.for_traffic());
                    shared.lock().count(outcome);
                    thread::sleep(pause);
                }
            })
        };
        let threads = (0..clients).map(client).collect();
        Self { tally, stop, threads }
    }

    /// The count so far.
    pub fn tally(&self) -> Tally {
        self.tally.lock().clone()
    }

    /// The count so far; counting starts again from nothing.
    pub fn take(&self) -> Tally {
        mem::take(&mut self.tally.lock())
    }

    /// Waits until `count` more connections have been made.
    #[track_caller]
    pub fn wait_for_more(&self, count: usize) {
        let goal = self.tally().total() + count;
        wait_for(&format!("{goal} connections"), || self.tally(), |tally| tally.total() >= goal);
    }

    /// Finishes the connection in progress, and returns the count.
    pub fn stop(mut self) -> Tally {
        self.stop.cancel();
        self.threads.drain(..).for_each(|thread| thread.join().expect("a traffic thread"));
        self.take()
    }
}

impl Drop for Traffic {
    fn drop(&mut self) {
        self.stop.cancel();
    }
}
