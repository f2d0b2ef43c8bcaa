//! Follows a collection of objects: a list, then watches, and retries of both.

use std::convert::Infallible;
use std::future::pending;
use std::mem::{self, Discriminant};
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use sluice_model::{Kind, ListDecoder, Schema, Update, WatchDecoder, WatchEvent};
use sluice_status::Diagnosis;
use tokio::time::sleep;
use tracing::{debug, info, warn};

use super::ApiSource;
use super::failure::Failure;
use super::request::{Collection, Freshness, Query, ResponseBody};
use super::retry::{RetryDelays, SHORT_OUTAGE};
use super::step::{Step, check_order};
use crate::state::progress::Progress;

/// A quiet kind gets no bookmarks, so the end of a watch is the only sign of life to count on.
const WATCH_SECONDS: std::ops::RangeInclusive<u64> = 60..=75;
/// How far from its time a watch may end, and still count as having expired.
const EXPIRY_TOLERANCE: Duration = Duration::from_secs(3);
/// A watch that lasts this long ends an outage. A list alone does not, or a server that lists and
/// cannot watch would be asked again and again at full speed.
const HEALTHY_WATCH: Duration = Duration::from_secs(1);
/// How often to ask for ServiceCIDRs where the server gives none.
const UNAVAILABLE_RETRY: Duration = Duration::from_secs(120);

/// What a [`Reflector`] emits. A version that is not a number is given as 0.
pub(super) enum Event<T> {
    /// A list begins. The items of an earlier one that did not end are void.
    ListStarted,
    /// Some items of that list. They come in batches, so that a list needs little memory.
    ListItems(Vec<Update<T>>),
    /// The items were all the objects. If they came from etcd, `consistent_at` is when it was asked.
    Listed {
        version: u64,
        consistent_at: Option<Instant>,
    },
    Changed {
        update: Update<T>,
        version: u64,
    },
    /// Nothing has changed up to this version.
    Bookmark(u64),
    /// Changes may have been missed from this time on.
    Stale(Instant),
    /// Changes arrive as they are made.
    Current,
    /// The cluster has no API for this kind, which is optional.
    Unavailable,
}

/// What a [`Reflector`] follows.
pub(super) struct Target<S> {
    pub(super) collection: Collection,
    pub(super) schema: S,
    /// What messages call the objects.
    pub(super) subject: &'static str,
    /// What happens during an outage, for messages.
    pub(super) consequence: &'static str,
}

/// How a watch has ended without a failure.
enum WatchEnd {
    /// At the time that it asked for.
    Expired,
    /// At another time, as when the server stops.
    Interrupted,
}

/// A run of failures.
struct Outage {
    since: Instant,
    delays: RetryDelays,
    /// The sorts of failure that have been logged, each of which is logged once.
    logged: Vec<(Discriminant<Failure>, Option<u16>)>,
}

pub(super) struct Reflector<S: Schema> {
    client: kube::Client,
    server: Arc<str>,
    node_name: Arc<str>,
    compresses_lists: bool,
    target: Target<S>,
    emit: Box<dyn FnMut(Event<S::Object>) + Send>,
    outage: Option<Outage>,
    /// How the last list ended.
    listed: Listed,
}

#[derive(Clone, Copy, PartialEq)]
enum Listed {
    Never,
    Complete,
    Unavailable,
}

impl<S: Schema> Reflector<S> {
    pub(super) fn new(
        source: &ApiSource,
        target: Target<S>,
        emit: impl FnMut(Event<S::Object>) + Send + 'static,
    ) -> Self {
        Self {
            client: source.client(),
            server: Arc::clone(&source.server),
            node_name: Arc::clone(&source.node_name),
            compresses_lists: source.compresses_lists,
            target,
            emit: Box::new(emit),
            outage: None,
            listed: Listed::Never,
        }
    }

    /// Lists, and does not retry.
    pub(super) async fn once(mut self) -> anyhow::Result<()> {
        match self.list(&Freshness::Latest).await {
            Ok(_) => {}
            Err(failure) if self.is_unavailable(&failure) => self.mark_unavailable(&failure),
            Err(failure) => return Err(self.describe("list", &failure).into()),
        }
        Ok(())
    }

    /// With `progress`, it lists from etcd when the node's rules or the hand-over need that. Without,
    /// its first list is always from etcd.
    pub(super) async fn run(mut self, progress: Option<Progress>) -> Infallible {
        let kind = self.target.collection.kind;
        let list_needed = || async {
            let Some(progress) = &progress else { return pending().await };
            progress.list_needed(kind).await;
        };
        (self.emit)(Event::Stale(Instant::now()));
        let is_consistent = progress.as_ref().is_none_or(|it| it.needs_consistent_lists);
        let mut step = Step::List(if is_consistent { Freshness::Latest } else { Freshness::Any });
        loop {
            step = match step {
                Step::List(freshness) => match self.list(&freshness).await {
                    Ok(version) => {
                        self.mark_current_unless_failing();
                        Step::Watch { from: version }
                    }
                    Err(failure) => {
                        if let Some(progress) =
                            progress.as_ref().filter(|_| !self.is_unavailable(&failure))
                        {
                            progress.list_failed.cancel();
                        }
                        self.pause("list", &failure).await;
                        let rejected = failure.rejects_version();
                        Step::List(if rejected { Freshness::Latest } else { freshness })
                    }
                },
                Step::Watch { mut from } => tokio::select! {
                    () = list_needed() => Step::List(Freshness::Latest),
                    ended = self.watch(&mut from) => self.after_watch(ended, from).await,
                },
                Step::CheckRevision { from, was_server_down } => tokio::select! {
                    () = list_needed() => Step::List(Freshness::Latest),
                    result = self.check_revision(&from) => {
                        self.after_check(result, from, was_server_down).await
                    }
                },
            };
        }
    }

    /// During an outage, only a watch that lasts shows that changes arrive.
    fn mark_current_unless_failing(&mut self) {
        if self.outage.is_none() {
            (self.emit)(Event::Current);
        }
    }

    async fn after_watch(&mut self, ended: Result<WatchEnd, Failure>, from: String) -> Step {
        match &ended {
            Ok(WatchEnd::Expired) => return Step::Watch { from },
            Ok(WatchEnd::Interrupted) => (self.emit)(Event::Stale(Instant::now())),
            Err(failure) => self.pause("watch", failure).await,
        }
        match ended.err() {
            Some(failure) if self.is_unavailable(&failure) => Step::List(Freshness::Latest),
            failure => Step::after_interruption(from, failure.as_ref()),
        }
    }

    async fn after_check(
        &mut self,
        result: Result<(), Failure>,
        from: String,
        was_server_down: bool,
    ) -> Step {
        if let Err(failure) = &result {
            self.pause("watch", failure).await;
            if self.is_unavailable(failure) {
                return Step::List(Freshness::Latest);
            }
        }
        let step = Step::after_check(from, was_server_down, result.err().as_ref());
        if matches!(step, Step::Watch { .. }) {
            self.mark_current_unless_failing();
        }
        step
    }

    /// Fails unless etcd's revision is at least the one `seen`.
    async fn check_revision(&mut self, seen: &str) -> Result<(), Failure> {
        let path = self.target.collection.empty().path(Query::List(&Freshness::Latest));
        let mut body = ResponseBody::get(&self.client, path, false).await?;
        let mut decoder = ListDecoder::new(self.target.schema, body.encoding, &self.node_name);
        while let Some(chunk) = body.chunk().await? {
            decoder.push(&chunk, &mut Vec::new())?;
        }
        check_order(seen, &decoder.finish(&mut Vec::new())?.resource_version)
    }

    /// Emits all the objects, and returns their version.
    async fn list(&mut self, freshness: &Freshness) -> Result<String, Failure> {
        let Self { client, node_name, target: Target { collection, schema, .. }, emit, .. } = self;
        let consistent_at = matches!(freshness, Freshness::Latest).then(Instant::now);
        emit(Event::ListStarted);
        let mut path = collection.path(Query::List(freshness));
        let version = loop {
            let mut page = ResponseBody::get(client, path, self.compresses_lists).await?;
            let mut decoder = ListDecoder::new(*schema, page.encoding, node_name);
            let mut items = Vec::new();
            while let Some(chunk) = page.chunk().await? {
                decoder.push(&chunk, &mut items)?;
                if !items.is_empty() {
                    emit(Event::ListItems(mem::take(&mut items)));
                }
            }
            let end = decoder.finish(&mut items)?;
            emit(Event::ListItems(items));
            match &end.continue_token {
                Some(token) => path = collection.path(Query::NextPage { token }),
                None => break end.resource_version,
            }
        };
        emit(Event::Listed { version: version.parse().unwrap_or(0), consistent_at });
        self.listed = Listed::Complete;
        Ok(version)
    }

    /// Follows one watch to its end, and keeps `from` at the version of the last event.
    async fn watch(&mut self, from: &mut String) -> Result<WatchEnd, Failure> {
        let Self { client, node_name, target, emit, outage, .. } = self;
        let (seconds, started) = (fastrand::u64(WATCH_SECONDS), Instant::now());
        let query = Query::Watch { from, seconds };
        let mut body = ResponseBody::get(client, target.collection.path(query), false).await?;
        let mut decoder = WatchDecoder::new(target.schema, body.encoding, node_name);
        let (mut healthy, mut is_healthy) = (pin!(sleep(HEALTHY_WATCH)), false);
        loop {
            let chunk = tokio::select! {
                biased;
                () = &mut healthy, if !is_healthy => {
                    is_healthy = true;
                    emit(Event::Current);
                    if let Some(outage) = outage.take().filter(|it| !it.logged.is_empty()) {
                        let lasted = outage.since.elapsed();
                        info!("watching {} again after {lasted:.0?}", target.subject);
                    }
                    continue;
                }
                chunk = body.chunk() => chunk?,
            };
            match chunk {
                Some(chunk) => decoder.push(&chunk),
                None if is_healthy => {
                    let deviation = started.elapsed().abs_diff(Duration::from_secs(seconds));
                    let has_expired = deviation < EXPIRY_TOLERANCE;
                    return Ok(if has_expired { WatchEnd::Expired } else { WatchEnd::Interrupted });
                }
                None => return Err(Failure::Closed),
            }
            while let Some(event) = decoder.next_event()? {
                let (update, resource_version) = match event {
                    WatchEvent::Progress { update, resource_version } => (update, resource_version),
                    WatchEvent::Failure(status) => return Err(Failure::Aborted(status)),
                };
                if let Some(reached) = resource_version {
                    check_order(from, &reached)?;
                    *from = reached;
                }
                let version = from.parse().unwrap_or(0);
                emit(match update {
                    Some(update) => Event::Changed { update, version },
                    None => Event::Bookmark(version),
                });
            }
        }
    }

    /// Reports a failure, and waits until the next attempt is due.
    async fn pause(&mut self, verb: &str, failure: &Failure) {
        if verb == "list" && self.is_unavailable(failure) {
            self.mark_unavailable(failure);
            return sleep(UNAVAILABLE_RETRY.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
        }
        let message = self.describe(verb, failure);
        let outage = self.outage.get_or_insert_with(|| Outage {
            since: Instant::now(),
            delays: RetryDelays::new(fastrand::Rng::new()),
            logged: Vec::new(),
        });
        (self.emit)(Event::Stale(failure.began()));
        let (delays, lasted) = (&mut outage.delays, outage.since.elapsed());
        let quick_retry = failure.rejects_version().then(|| delays.quick_retry()).flatten();
        let delay =
            quick_retry.unwrap_or_else(|| delays.after_failure(lasted, failure.retry_after()));
        let sort = (mem::discriminant(failure), failure.code());
        // An expired version, or a watch that is closed early, is routine unless it goes on.
        let routine = quick_retry.is_some()
            || (failure.rejects_version() || matches!(failure, Failure::Closed))
                && lasted < SHORT_OUTAGE;
        let is_regressed = matches!(failure, Failure::Regressed { .. });
        if routine && !is_regressed || outage.logged.contains(&sort) {
            debug!(retry_in = ?delay, "{message}");
        } else {
            outage.logged.push(sort);
            warn!("{message}. {} while sluice retries", self.target.consequence);
        }
        sleep(delay).await;
    }

    /// Whether this cluster has no ServiceCIDRs to give us. A server that has just restarted
    /// answers 403 and 404 for a moment, so ranges that it once gave are not dropped at once.
    fn is_unavailable(&self, failure: &Failure) -> bool {
        let lasting = self.outage.as_ref().is_some_and(|it| it.since.elapsed() >= SHORT_OUTAGE);
        self.target.collection.kind == Kind::ServiceCidr
            && matches!(failure.code(), Some(403 | 404))
            && (lasting || matches!(self.listed, Listed::Never | Listed::Unavailable))
    }

    fn mark_unavailable(&mut self, failure: &Failure) {
        self.outage = None;
        (self.emit)(Event::Current);
        if mem::replace(&mut self.listed, Listed::Unavailable) == Listed::Unavailable {
            return;
        }
        (self.emit)(Event::Unavailable);
        let effect = "traffic to unallocated Service addresses is not dropped";
        if failure.code() == Some(404) {
            info!("the cluster has no ServiceCIDR API, so {effect}");
        } else {
            // Permissions are checked first, so a cluster without the API answers 403 too.
            let old = "Before Kubernetes 1.33 this is normal and needs no action";
            warn!("{}. Until then, {effect}. {old}", self.describe("list", failure));
        }
    }

    fn describe(&self, verb: &str, failure: &Failure) -> Diagnosis {
        let (subject, remedy) = (self.target.subject, failure.remedy(self.target.collection.kind));
        Diagnosis::new(format!("cannot {verb} {subject} at {}: {failure}", self.server), remedy)
    }
}
