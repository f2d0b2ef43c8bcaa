//! The drain gate: holds a pod's preStop hook until no new connection can reach the pod.

mod gates;
mod hold;
mod hook;
mod interim;
mod peers;
mod protocol;
mod wait;

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ::http::{Method, StatusCode};
use serde::{Deserialize, Serialize};
use sluice_model::Family;
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};
use tracing::{debug, info, warn};

use self::gates::Gates;
use self::hold::Hold;
use self::hook::Hook;
pub(crate) use self::peers::Peers;
use self::protocol::Question;
use self::wait::Wait;
use crate::conntrack::Conntrack;
use crate::http::{self, Ends, FixedPort, Handler, Request, Response, Server};
use crate::node::interfaces;
use crate::serve::balancers::Balancers;
use crate::state::committed::CommittedReader;
use crate::state::lease::WriteLease;
use crate::state::store::{StoreReader, SyncWaker};
use crate::telemetry::events::Events;
use crate::telemetry::metrics::Metrics;

/// How often a held hook looks at its conditions.
const TICK: Duration = Duration::from_millis(25);
/// Peers' requests that may wait at once. Further ones are answered without waiting.
const LONG_POLLS: usize = 256;

/// Serves the gate's port.
#[derive(Clone)]
pub(crate) struct Drain(Arc<Shared>);

struct Shared {
    parts: Parts,
    long_polls: Semaphore,
    gates: Gates,
}

/// What the gate works with.
pub(crate) struct Parts {
    pub(crate) node_name: Arc<str>,
    pub(crate) port: u16,
    pub(crate) committed: CommittedReader,
    pub(crate) balancers: Arc<Balancers>,
    pub(crate) peers: Peers,
    pub(crate) store: StoreReader,
    pub(crate) waker: SyncWaker,
    pub(crate) lease: WriteLease,
    pub(crate) sockets: Arc<http::Sockets>,
    pub(crate) conntrack: Conntrack,
    pub(crate) addresses: watch::Receiver<BTreeSet<IpAddr>>,
    pub(crate) events: Arc<Events>,
    pub(crate) metrics: Arc<Metrics>,
}

impl Parts {
    fn is_written(&self) -> bool {
        self.committed.borrow().is_written
    }

    /// How far the watch of slices has come, committed or not.
    fn received(&self) -> u64 {
        self.store.read(|cluster| cluster.slice_versions().reached)
    }

    /// Whether the slices as of `version`, or later ones, have been committed.
    fn has_reached(&self, version: u64) -> bool {
        let reached = {
            let state = self.committed.borrow();
            state.host.is_some() && state.versions.reached >= version
        };
        // A change to nothing that this node uses causes no sync, and only a sync moves the version.
        if !reached && self.received() >= version {
            self.waker.wake();
        }
        reached
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Outcome {
    Drained,
    /// The pod was never marked terminating.
    Unconfirmed,
    Timeout,
}

/// The body of the answer to a hook.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Release {
    outcome: Outcome,
    held_by: Vec<String>,
    waited_seconds: f64,
}

impl Drain {
    pub(crate) fn new(parts: Parts) -> Self {
        let gates = Gates::new(parts.metrics.clone());
        Self(Arc::new(Shared { parts, long_polls: Semaphore::new(LONG_POLLS), gates }))
    }

    /// Serves the port on all addresses, until it is dropped.
    pub(crate) async fn serve(
        self,
        server: Server,
        families: Vec<Family>,
    ) -> anyhow::Result<Infallible> {
        let address = Some((Ipv4Addr::UNSPECIFIED, self.0.parts.port).into());
        let port =
            FixedPort { paths: "the drain gate", flag: "--drain-port", address, hard_fail: false };
        port.serve(&server, &families, self).await
    }

    /// The hooks that are held, the oldest first.
    pub(crate) fn held(&self) -> Vec<sluice_status::status::PendingDrain> {
        self.0.gates.list()
    }

    /// Returns when no hook is held.
    pub(crate) async fn idle(&self) {
        self.0.gates.idle().await;
    }

    async fn drain(&self, request: &Request, ends: Ends) -> Response {
        let parts = &self.0.parts;
        // Only the node's own connections are redirected. With `route_localnet`, a neighbour can
        // reach a loopback address as well.
        let is_redirected = ends.local.ip().is_loopback() && !ends.original.ip().is_loopback();
        if !is_redirected && !interfaces::is_own(&parts.addresses, ends.peer.ip()) {
            return http::text(StatusCode::FORBIDDEN, "only the node itself may call /drain\n");
        }
        let query = request.uri.query().unwrap_or_default();
        let hook = match Hook::parse(query, ends.original.ip()) {
            Ok(hook) => hook,
            Err(error) => {
                warn!("the preStop hook of the pod at {} is refused: {error}", ends.original.ip());
                return http::text(StatusCode::BAD_REQUEST, format!("{error}\n"));
            }
        };
        let release = self.hold(hook).await;
        let timed_out = release.outcome == Outcome::Timeout;
        let status = if timed_out { StatusCode::GATEWAY_TIMEOUT } else { StatusCode::OK };
        http::json(status, serde_json::to_vec(&release).expect("every key is a string"))
    }

    async fn hold(&self, hook: Hook) -> Release {
        let (parts, started) = (&self.0.parts, Instant::now());
        debug!(address = %hook.address, "holding a preStop hook");
        let entry = self.0.gates.enter(hook.address);
        let mut wait = Wait::new(parts, &hook, started);
        loop {
            // After a hand-over the probes, the commits and the conntrack sweeps are another's.
            // Until that one answers on the port, a hook that is passed on would come back to us.
            if parts.lease.is_following() && !parts.sockets.is_accepting() {
                let known = wait.known();
                entry.note(wait.pod(), vec![Hold::PassedOn]);
                if let Some(release) = self.pass_on(&hook, known, started).await {
                    return release;
                }
            }
            let waited = started.elapsed();
            let (outcome, holds) = match wait.check(Instant::now()) {
                Ok(outcome) => (outcome, Vec::new()),
                Err(holds) if waited >= hook.timeout => (Outcome::Timeout, holds),
                Err(holds) => {
                    entry.note(wait.pod(), holds);
                    sleep(TICK).await;
                    continue;
                }
            };
            let held_by = holds.iter().map(ToString::to_string).collect();
            let release = Release { outcome, held_by, waited_seconds: waited.as_secs_f64() };
            self.report(&wait, &release, waited);
            return release;
        }
    }

    /// Has the instance that now has the port see the hook through. `None` if none does.
    async fn pass_on(
        &self,
        hook: &Hook,
        known: Vec<Question>,
        started: Instant,
    ) -> Option<Release> {
        // If the port is ours after all, the request comes back to us.
        if hook.passed_on >= hook::MOST_PASSES {
            return None;
        }
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, self.0.parts.port));
        let ask = async |known| {
            let rest = hook.after(started.elapsed(), known);
            let (limit, path) = (rest.timeout + Duration::from_secs(1), rest.query());
            timeout(limit, http::get(address, &format!("/drain?{path}"))).await.ok()?.ok()
        };
        let mut reply = ask(known).await?;
        if reply.status() == StatusCode::BAD_REQUEST {
            // An older release, as in a rollback, refuses the parameter `known`.
            reply = ask(Vec::new()).await?;
        }
        let release: Release = serde_json::from_slice(reply.body()).ok()?;
        Some(Release { waited_seconds: started.elapsed().as_secs_f64(), ..release })
    }

    fn report(&self, wait: &Wait<'_>, release: &Release, waited: Duration) {
        let (parts, subject) = (&self.0.parts, wait.subject());
        let outcome = match release.outcome {
            Outcome::Drained => {
                info!(?waited, "{subject} is drained");
                "drained"
            }
            Outcome::Unconfirmed => {
                info!(
                    ?waited,
                    "{subject} is released unconfirmed: no Service has it as terminating"
                );
                "unconfirmed"
            }
            Outcome::Timeout => {
                let holds = release.held_by.join("; ");
                let message = format!(
                    "{subject} is released after {waited:.1?} without being drained: {holds}"
                );
                parts.events.drain_timed_out(wait.pod(), &parts.node_name, &message);
                "timeout"
            }
        };
        parts.metrics.drain_released(outcome, waited);
    }
}

impl Handler for Drain {
    async fn answer(&self, request: Request, ends: Ends) -> Response {
        match (&request.method, request.uri.path()) {
            (&Method::GET, "/drain") => self.drain(&request, ends).await,
            (&Method::GET, protocol::PATH) => {
                let may_wait = self.0.long_polls.try_acquire();
                let query = request.uri.query().unwrap_or_default();
                protocol::answer(&self.0.parts, query, may_wait.is_ok()).await
            }
            _ => http::not_found(),
        }
    }
}
