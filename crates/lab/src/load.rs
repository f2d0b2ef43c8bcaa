//! Starts connections at a steady rate, however long each takes, and times them.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{Netns, Outcome, Probe, Tally, probe::SourcePorts, wait_for};

const LONGEST_RUN: Duration = Duration::from_secs(5 * 60);

/// One connection of a [`Load`].
#[derive(Clone, Debug)]
pub struct Sample {
    /// When it began.
    pub started: Instant,
    /// How long it took to be answered, or to fail.
    pub took: Duration,
    /// How it ended.
    pub outcome: Outcome,
}

/// The connections of a [`Load`], in the order in which they ended.
#[derive(Clone, Debug, Default)]
pub struct Samples(pub Vec<Sample>);

impl Samples {
    /// Their outcomes.
    pub fn tally(&self) -> Tally {
        self.0.iter().map(|it| it.outcome.clone()).collect()
    }

    /// Those that took longer than `limit`.
    pub fn slower_than(&self, limit: Duration) -> Vec<&Sample> {
        self.0.iter().filter(|it| it.took > limit).collect()
    }

    /// Those that began at `time` or later.
    pub fn since(&self, time: Instant) -> Self {
        Self(self.0.iter().filter(|it| it.started >= time).cloned().collect())
    }
}

/// Connections in the background. Unlike in [`Traffic`](crate::Traffic), a slow one does not hold
/// up the next.
#[derive(Debug)]
pub struct Load {
    samples: Arc<Mutex<Samples>>,
    stop: DropGuard,
    thread: JoinHandle<()>,
}

impl Load {
    pub(crate) fn start(
        netns: &Netns,
        ports: Arc<SourcePorts>,
        probe: Probe,
        per_second: u32,
    ) -> Self {
        let (samples, stop) = (Arc::<Mutex<Samples>>::default(), CancellationToken::new());
        let (shared, stopped, began) = (samples.clone(), stop.clone(), Instant::now());
        let thread = netns.thread(move || {
            let connect = || {
                let started = Instant::now();
                let outcome = probe.send(|| ports.for_traffic());
                shared.lock().0.push(Sample { started, took: started.elapsed(), outcome });
            };
            // A new thread is in the namespace of the one that starts it.
            thread::scope(|scope| {
                while !stopped.is_cancelled() && began.elapsed() < LONGEST_RUN {
                    scope.spawn(connect);
                    thread::sleep(Duration::from_secs(1) / per_second);
                }
            });
        });
        Self { samples, stop: stop.drop_guard(), thread }
    }

    /// The connections that have ended so far.
    pub fn samples(&self) -> Samples {
        self.samples.lock().clone()
    }

    /// Waits until `count` connections have ended that begin from now on.
    #[track_caller]
    pub fn wait_for_more(&self, count: usize) {
        let now = Instant::now();
        let ended = || self.samples.lock().0.iter().filter(|it| it.started >= now).count();
        wait_for(&format!("{count} more connections"), ended, |&it| it >= count);
    }

    /// Starts no more connections, and waits for those under way.
    pub fn stop(self) -> Samples {
        drop(self.stop);
        self.thread.join().expect("the thread of a load");
        self.samples.lock().clone()
    }
}
