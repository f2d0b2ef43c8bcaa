//! The gate's thread: passes inputs to the state machine, and carries out its actions.
//!
//! It has a runtime of its own, so that neither the gate's work, nor its port, nor its netlink reads
//! delay the worker that answers load balancers.

use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{panic, thread};

use futures_util::future::OptionFuture;
use jiff::Timestamp;
use sluice_drain::protocol::{Answer, NodeName};
use sluice_drain::{Action, Config, DrainGate, Outcome, Release, RequestId};
use sluice_model::Pod;
use sluice_status::status::PendingDrain;
use tokio::runtime::{Builder, Handle};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::{JoinError, JoinSet};
use tokio::time::sleep_until;
use tracing::{debug, info};

use super::input::{HookReply, Input, InputReceiver};
use super::{datagrams, peers};
use crate::conntrack::Conntrack;
use crate::http::Sockets;
use crate::serve::balancers::Arrivals;
use crate::state::committed::CommittedReader;
use crate::state::lease::{Role, WriteLease};
use crate::state::store::{StoreReader, SyncWaker};
use crate::telemetry::events::Events;
use crate::telemetry::metrics::Metrics;

/// The settings and the parts of the daemon that the gate works with.
pub(crate) struct Parts {
    pub(crate) node_name: NodeName,
    pub(crate) port: u16,
    pub(crate) unprobed_wait: Duration,
    pub(crate) committed: CommittedReader,
    pub(crate) store: StoreReader,
    pub(crate) waker: SyncWaker,
    pub(crate) lease: WriteLease,
    pub(crate) sockets: Arc<Sockets>,
    pub(crate) conntrack: Conntrack,
    pub(crate) addresses: watch::Receiver<BTreeSet<IpAddr>>,
    pub(crate) events: Arc<Events>,
    pub(crate) metrics: Arc<Metrics>,
}

pub(super) struct Driver {
    gate: DrainGate,
    parts: Parts,
    arrivals: Arrivals,
    /// The API client's connections belong to the daemon's main runtime.
    api: Option<(kube::Client, Handle)>,
    /// Each with the time at which it came.
    hooks: HashMap<RequestId, (mpsc::UnboundedSender<HookReply>, Timestamp)>,
    waiting_peers: HashMap<RequestId, oneshot::Sender<Answer>>,
    requests_to_peers: JoinSet<Input>,
    datagrams: datagrams::Client,
    other_tasks: JoinSet<Input>,
    pending: watch::Sender<Vec<PendingDrain>>,
    /// The ID of each entry in `pending`, in ascending order.
    pending_ids: Vec<RequestId>,
}

impl Driver {
    /// Starts the thread, and returns the list of the hooks that it holds, and its runtime.
    pub(super) fn start(
        config: Config,
        parts: Parts,
        client: Option<kube::Client>,
        inputs: InputReceiver,
    ) -> anyhow::Result<(watch::Receiver<Vec<PendingDrain>>, Handle)> {
        let driver = Self {
            gate: DrainGate::new(config, Instant::now()),
            parts,
            arrivals: Arrivals::open()?,
            api: client.map(|client| (client, Handle::current())),
            hooks: HashMap::new(),
            waiting_peers: HashMap::new(),
            requests_to_peers: JoinSet::new(),
            other_tasks: JoinSet::new(),
            pending: watch::Sender::default(),
            pending_ids: Vec::new(),
            datagrams: datagrams::Client::new(),
        };
        let (pending, runtime) =
            (driver.pending.subscribe(), Builder::new_current_thread().enable_all().build()?);
        let handle = runtime.handle().clone();
        thread::Builder::new()
            .name("drain".into())
            .spawn(move || runtime.block_on(driver.run(inputs)))?;
        Ok((pending, handle))
    }

    async fn run(mut self, mut inputs: InputReceiver) {
        let (mut committed, mut addresses) =
            (self.parts.committed.clone(), self.parts.addresses.clone());
        let (mut slices, mut modes) =
            (self.parts.store.watch_progress(), self.parts.sockets.modes());
        let mut udp_cleaned = self.parts.conntrack.udp_cleaned();
        addresses.mark_changed();
        loop {
            let (is_busy, mut batch) = (!self.gate.is_idle(), Vec::new());
            let timeout = self.gate.poll_timeout().map(|at| sleep_until(at.into()));
            tokio::select! {
                biased;
                Ok(()) = addresses.changed() => {
                    self.gate.handle_node_addresses(addresses.borrow().clone(), Instant::now());
                }
                count = inputs.queue.recv_many(&mut batch, usize::MAX) => if count == 0 { return },
                Some(ended) = self.requests_to_peers.join_next() => self.handle_task(ended),
                Some(ended) = self.other_tasks.join_next() => self.handle_task(ended),
                Some(()) = OptionFuture::from(timeout) => {}
                answers = self.datagrams.exchange(), if is_busy => {
                    let now = Instant::now();
                    answers.iter().for_each(|(id, it)| self.gate.handle_peer_answer(*id, Some(it), now));
                }
                // These are read below in any case, so an idle gate need not wake for them.
                Ok(()) = committed.changed(), if is_busy => {}
                Ok(()) = slices.changed(), if is_busy => {}
                Ok(()) = modes.changed(), if is_busy => {}
                Ok(()) = udp_cleaned.changed(), if is_busy => {}
            }
            batch.into_iter().for_each(|(input, at)| self.handle(input, at));
            while let Some(ended) =
                self.requests_to_peers.try_join_next().or_else(|| self.other_tasks.try_join_next())
            {
                self.handle_task(ended);
            }

            let now = Instant::now();
            for service in inputs.take_missed_probes() {
                self.gate.handle_missed_probes(service, now);
            }
            if self.datagrams.has_sent_all() {
                self.gate.handle_datagrams_sent(now);
            }
            self.gate.handle_udp_cleanup(*udp_cleaned.borrow(), now);
            // This comes after the commits and the cleanup, so that neither hides it.
            if let Some(sequence) = self.writing_stopped_at() {
                self.gate.handle_writing_stopped(sequence, now);
            }
            let progress = *slices.borrow();
            self.gate.handle_watch_progress(progress, now);
            // Until the successor accepts on the port, a forwarded hook would come back here.
            let Parts { lease, sockets, .. } = &self.parts;
            self.gate.handle_successor(lease.is_following() && !sockets.is_accepting(), now);
            self.gate.handle_timeout(now);

            while let Some(action) = self.gate.poll_action() {
                self.perform(action);
            }
        }
    }

    /// The commit after which another instance may write; `None` while this one is the writer.
    fn writing_stopped_at(&self) -> Option<u64> {
        // The published state changes only when the last write has ended. The conntrack thread
        // drops its pending cleanups as soon as the role changes, and reports them as done.
        if self.parts.lease.role() != Role::Writer {
            return Some(u64::MAX);
        }
        let committed = self.parts.committed.borrow();
        (!committed.is_written).then_some(committed.sequence)
    }

    fn handle_task(&mut self, ended: Result<Input, JoinError>) {
        match ended.map_err(JoinError::try_into_panic) {
            Ok(input) => self.handle(input, Instant::now()),
            Err(Ok(payload)) => panic::resume_unwind(payload),
            Err(Err(_aborted)) => {}
        }
    }

    fn handle(&mut self, input: Input, now: Instant) {
        let gate = &mut self.gate;
        match input {
            Input::DrainRequest(id, request, reply) => {
                self.hooks.insert(id, (reply, Timestamp::now()));
                gate.handle_drain_request(id, request, now);
            }
            Input::PeerRequest(id, questions, reply) => {
                self.waiting_peers.insert(id, reply);
                gate.handle_peer_request(id, questions, now);
            }
            Input::RequestClosed(id) => {
                self.hooks.remove(&id);
                self.waiting_peers.remove(&id);
                gate.handle_request_closed(id, now);
            }
            Input::ForwardFailed(id) => gate.handle_forward_failed(id, now),
            Input::Commit(commit) => gate.handle_commit(&commit, now),
            Input::Probe(probe, _permit) => gate.handle_probe(probe, now),
            Input::PeerUpdate(update) => gate.handle_peer_update(update, now),
            Input::PeerAnswer(id, answer) => gate.handle_peer_answer(id, answer.as_ref(), now),
            Input::NodeStatus(node, status) => gate.handle_node_status(node, status, now),
            Input::ConnectionCount(id, count) => gate.handle_connection_count(id, count, now),
        }
    }

    fn perform(&mut self, action: Action) {
        match action {
            Action::HooksChanged(ids) => self.publish_pending(ids),
            Action::Release(id, address, pod, release) => {
                self.report(address, pod.as_deref(), &release);
                _ = self.hooks[&id].0.send(HookReply::Release(release));
            }
            Action::Forward(id, request) => _ = self.hooks[&id].0.send(HookReply::Forward(request)),
            Action::AnswerPeer(id, answer) => {
                _ = self.waiting_peers.remove(&id).map(|reply| reply.send(answer));
            }
            Action::AskPeer(id, node, ip, path) => {
                let address = SocketAddr::new(ip, self.parts.port);
                self.requests_to_peers.spawn(async move {
                    let answer = peers::ask(&node, address, &path).await;
                    let log =
                        |error: &_| debug!("cannot ask node {node:?} at {address}: {error:#}");
                    Input::PeerAnswer(id, answer.inspect_err(log).ok())
                });
            }
            Action::SendDatagram(id, ip, query) => {
                self.datagrams.enqueue(id, SocketAddr::new(ip, self.parts.port), query);
            }
            Action::CancelPeerRequests => {
                self.requests_to_peers.abort_all();
                self.datagrams.cancel();
            }
            Action::LookUpNode(node) => {
                let (client, runtime) = self.api.clone().expect("peers come from the API server");
                let look_up = async move {
                    let status = peers::node_status(client, &node).await;
                    Input::NodeStatus(node, status)
                };
                self.other_tasks.spawn_on(look_up, &runtime);
            }
            Action::SyncSlices(version) => self.parts.waker.wake_for_slices(version),
            Action::PrioritizeUdpCleanup(sequence) => self.parts.conntrack.prioritize_udp(sequence),
            Action::ReadArrivals(frontends) => {
                let ages = frontends.into_iter().map(|to| Some((to, self.arrivals.age(to).ok()?)));
                self.gate.handle_arrivals(ages.collect(), Instant::now());
            }
            Action::CountConnections(id, ports) => {
                let conntrack = self.parts.conntrack.clone();
                self.other_tasks.spawn(async move {
                    Input::ConnectionCount(id, conntrack.count_open(ports).await)
                });
            }
        }
    }

    fn publish_pending(&mut self, changed: BTreeSet<RequestId>) {
        self.pending.send_modify(|pending| {
            for id in changed {
                let entry = self.gate.hook(id).map(|hook| PendingDrain {
                    pod: hook.pod.as_ref().map(|pod| pod.name.as_str().into()),
                    address: hook.request.address,
                    since: self.hooks[&id].1,
                    held_by: hook.blockers.iter().map(ToString::to_string).collect(),
                });
                let found = self.pending_ids.binary_search(&id);
                let place = found.map_or_else(|at| at..at, |at| at..at + 1);
                self.pending_ids.splice(place.clone(), entry.as_ref().map(|_| id));
                pending.splice(place, entry);
            }
        });
        self.parts.metrics.drains_held(self.pending_ids.len());
    }

    fn report(&self, address: IpAddr, pod: Option<&Pod>, release: &Release) {
        let subject =
            pod.map_or(format!("the pod at {address}"), |pod| format!("Pod {}", pod.name));
        let waited = Duration::from_secs_f64(release.waited_seconds);
        let outcome = match release.outcome {
            Outcome::Drained => {
                info!(?waited, "{subject} is drained");
                "drained"
            }
            Outcome::Unconfirmed => {
                let reason = release.reason.as_deref().unwrap_or_default();
                info!(?waited, "{subject} is released unconfirmed, because {reason}");
                "unconfirmed"
            }
            Outcome::Timeout => {
                let blockers = release.held_by.join("; ");
                let message = format!(
                    "{subject} is released after {waited:.1?} without being drained: {blockers}"
                );
                self.parts.events.drain_timed_out(pod, &self.parts.node_name, &message);
                "timeout"
            }
        };
        self.parts.metrics.drain_released(outcome, waited);
    }
}
