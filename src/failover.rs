//! The failover thread: passes the rules' reports to the [`Detector`], and does what it asks for.
//!
//! It runs only while this instance writes the rules, and sleeps while nothing fails.

mod evidence;
mod log;
mod probe;

use std::collections::{BTreeSet, HashSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Context;
use futures_util::future::OptionFuture;
use sluice_failover::{
    Action, Detector, Limit, MAX_ATTEMPTS, MAX_ENDPOINTS, PortId, Probe, ProbeOutcome,
};
use sluice_model::{Backoff, Family};
use sluice_rules::LOG_GROUP;
use sluice_status::Diagnosis;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, sleep_until};
use tracing::{debug, info, warn};

use self::evidence::Evidence;
use self::log::Log;
use crate::state::committed::CommittedReader;
use crate::state::lease::WriteLease;
use crate::state::store::HealthWriter;
use crate::telemetry::events::Events;
use crate::telemetry::metrics::Metrics;

/// After a hand-over the other instance holds the log group for a moment longer.
const RETRIES: Backoff = Backoff::new(Duration::from_millis(10), Duration::from_secs(10));
const WARN_AFTER: Duration = Duration::from_secs(1);

/// What the thread works with.
pub(crate) struct Parts {
    pub(crate) families: Vec<Family>,
    pub(crate) committed: CommittedReader,
    pub(crate) health: HealthWriter,
    pub(crate) lease: WriteLease,
    pub(crate) addresses: watch::Receiver<BTreeSet<IpAddr>>,
    pub(crate) events: Arc<Events>,
    pub(crate) metrics: Arc<Metrics>,
}

/// Starts the thread. The receiver holds what keeps it from ejecting endpoints, if anything does,
/// and is closed if the thread crashes.
pub(crate) fn start(parts: Parts) -> anyhow::Result<watch::Receiver<Option<Diagnosis>>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (problem, problems) = watch::channel(None);
    let driver = Driver { parts, problem, published: HashSet::new() };
    let thread = thread::Builder::new().name("failover".into());
    thread.spawn(move || runtime.block_on(driver.run())).context("cannot start a thread")?;
    Ok(problems)
}

struct Driver {
    parts: Parts,
    problem: watch::Sender<Option<Diagnosis>>,
    /// The ports whose plans hold observations.
    published: HashSet<PortId>,
}

impl Driver {
    async fn run(mut self) {
        let (lease, mut backoff) = (self.parts.lease.clone(), RETRIES);
        loop {
            lease.until_writer(true).await;
            let result = tokio::select! {
                () = lease.until_writer(false) => Ok(()),
                result = self.detect(&mut backoff) => result,
            };
            let Err(error) = result else {
                self.withdraw();
                continue;
            };
            let pause = backoff.fail();
            if pause >= WARN_AFTER {
                self.withdraw();
                self.set_problem(Some(Diagnosis::new(
                    format!("failover ejects no endpoint, and retries only refused connections: {error:#}"),
                    format!("if another program listens to NFLOG group {LOG_GROUP}, give it another group"),
                )));
            }
            sleep(pause).await;
        }
    }

    /// Ends every ejection, since nothing would end it later.
    fn withdraw(&mut self) {
        for PortId { service, key } in self.published.drain() {
            self.parts.health.set(service, key, Arc::default());
        }
    }

    /// A detector that goes on with the ejections in the plans, which a hand-over has brought.
    async fn detector(&mut self) -> anyhow::Result<Detector> {
        let mut detector = Detector::new(sluice_rules::pin);
        for (service, plan) in &self.parts.committed.wait_for(|it| it.is_written).await?.plans {
            for (key, health) in plan.health() {
                let port = PortId { service: service.clone(), key };
                detector.adopt(&port, plan.clone(), health.clone(), Instant::now());
                self.published.insert(port);
            }
        }
        Ok(detector)
    }

    /// Returns only an error.
    async fn detect(&mut self, backoff: &mut Backoff) -> anyhow::Result<()> {
        let (mut detector, mut probes) = (self.detector().await?, JoinSet::new());
        let log = Log::listen()?;
        let mut evidence = Evidence::open(&self.parts)?;
        let mut read_at = Instant::now();
        loop {
            self.set_problem(detector.limit_reached().map(diagnose));
            let reported = async {
                if read_at > Instant::now() {
                    sleep_until(read_at.into()).await;
                }
                log.next().await
            };
            let timeout =
                OptionFuture::from(detector.poll_timeout().map(|at| sleep_until(at.into())));
            tokio::select! {
                result = reported => {
                    result?;
                    let (failures, pause) = evidence.read_failures()?;
                    backoff.reset();
                    read_at = Instant::now() + pause;
                    for failure in failures {
                        debug!(service = %failure.port.service, client = %failure.client, cause = failure.cause.name(), "an endpoint has failed a client");
                        evidence.end_abandoned(&failure);
                        if failure.port.key.last.is_none() {
                            detector.handle_failure(&failure, &mut evidence, Instant::now());
                        } else if let Some(address) = evidence.endpoint_of_range(&failure) {
                            detector.handle_range_failure(&failure, address);
                        }
                    }
                }
                Some(Ok((probe, outcome))) = probes.join_next() => {
                    detector.handle_probe(&probe, outcome, &mut evidence, Instant::now());
                }
                Some(()) = timeout => {
                    detector.handle_timeout(&mut evidence, Instant::now());
                    evidence.count_rescues();
                }
            }
            while let Some(action) = detector.poll_action() {
                self.act(action, &mut evidence, &mut probes);
            }
        }
    }

    fn act(
        &mut self,
        action: Action,
        evidence: &mut Evidence,
        probes: &mut JoinSet<(Probe, ProbeOutcome)>,
    ) {
        match action {
            Action::Probe(probe) => {
                probes.spawn(async move {
                    let outcome = probe::send(probe.backend).await;
                    (probe, outcome)
                });
            }
            Action::Reassign(attempt) => evidence.reassign(attempt),
            Action::Publish(port, health) => {
                match health.0.is_empty() {
                    true => self.published.remove(&port),
                    false => self.published.insert(port.clone()),
                };
                self.parts.health.set(port.service, port.key, health);
            }
            Action::Ejected(PortId { service, key }, backend, cause) => {
                self.parts.metrics.ejections.with_label_values(&[cause.name()]).inc();
                let endpoint =
                    format!("Service {service}: the endpoint {backend}/{}", key.protocol);
                let message = format!(
                    "{endpoint} {cause}, so it gets no new connections until it recovers; check its pod and its node"
                );
                self.parts.events.endpoint_ejected(&service, &endpoint, &message);
            }
            Action::Returned(PortId { service, key }, backend) => {
                info!(
                    "Service {service}: the endpoint {backend}/{} is no longer ejected",
                    key.protocol
                );
            }
        }
    }

    fn set_problem(&self, problem: Option<Diagnosis>) {
        if *self.problem.borrow() != problem {
            problem.iter().for_each(|problem| warn!("{problem}"));
            self.problem.send_replace(problem);
        }
    }
}

fn diagnose(limit: Limit) -> Diagnosis {
    let problem = match limit {
        Limit::Endpoints => format!(
            "failover ejects no further endpoint, because {MAX_ENDPOINTS} are failing already"
        ),
        Limit::Attempts => format!(
            "failover retries an unanswered connection only once its endpoint is ejected, because it follows {MAX_ATTEMPTS} of them already"
        ),
    };
    Diagnosis::new(
        problem,
        "check this node's network; `sluice status` lists the ejected endpoints",
    )
}
