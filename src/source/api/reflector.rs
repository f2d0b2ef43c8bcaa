//! Keeps the store's objects of one kind equal to the server's.

use std::convert::Infallible;
use std::mem::{self, Discriminant};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use sluice_model::{Kind, ListDecoder, Listing, Update, WatchDecoder, WatchEvent};
use tokio::time::sleep;
use tracing::{debug, info, warn};

use super::ApiSource;
use super::delays::{Delays, SHORT_OUTAGE};
use super::failure::Failure;
use super::request::{Answer, Freshness, Query, Resource};
use crate::inbox::Inbox;
use crate::source::Progress;

/// A quiet kind gets no bookmarks, so the end of a watch is the only sign of life to count on.
const WATCH_SECONDS: std::ops::RangeInclusive<u64> = 60..=75;

#[derive(Clone, Copy)]
pub(super) struct Timing {
    /// A server that sends nothing for this long is given up. Longer than any watch.
    pub(super) silence: Duration,
    /// A watch that lasts this long ends an outage. A list alone does not, or a server that
    /// lists and cannot watch would be asked again and again at full speed.
    pub(super) probation: Duration,
    /// How often to ask for ServiceCIDRs where there are none to be had.
    pub(super) optional_retry: Duration,
}

impl Timing {
    pub(super) const DEFAULT: Self = Self {
        silence: Duration::from_secs(85),
        probation: Duration::from_secs(1),
        optional_retry: Duration::from_secs(120),
    };
}

/// The next request.
enum Step {
    List(Freshness),
    Watch { from: String },
}

/// A run of failures.
struct Outage {
    since: Instant,
    delays: Delays,
    /// The sorts of failure that have been logged, each of which is logged once.
    logged: Vec<(Discriminant<Failure>, Option<u16>)>,
}

pub(super) struct Reflector {
    client: kube::Client,
    server: Arc<str>,
    node_name: Arc<str>,
    timing: Timing,
    kind: Kind,
    inbox: Arc<Inbox>,
    progress: Arc<Progress>,
    outage: Option<Outage>,
    /// How the last list ended.
    listed: Listed,
}

#[derive(Clone, Copy, PartialEq)]
enum Listed {
    Never,
    Empty,
    Objects,
    Unavailable,
}

impl Reflector {
    pub(super) fn new(source: &ApiSource, kind: Kind, inbox: &Arc<Inbox>) -> Self {
        Self {
            client: source.client(),
            server: Arc::clone(&source.server),
            node_name: Arc::clone(&source.node_name),
            timing: source.timing,
            kind,
            inbox: Arc::clone(inbox),
            progress: Arc::clone(&source.progress),
            outage: None,
            listed: Listed::Never,
        }
    }

    /// Lists, and does not retry.
    pub(super) async fn once(mut self) -> anyhow::Result<()> {
        match self.list(&Freshness::Latest).await {
            Ok(_) => {}
            Err(failure) if self.is_unavailable(&failure) => self.do_without(&failure),
            Err(failure) => return Err(anyhow!(self.describe("list", &failure))),
        }
        Ok(())
    }

    pub(super) async fn run(mut self) -> Infallible {
        self.inbox.mark_stale(self.kind, Instant::now());
        let fresh = self.progress.distrusts_caches();
        let mut step = Step::List(if fresh { Freshness::Latest } else { Freshness::Any });
        loop {
            step = match step {
                Step::List(freshness) => match self.list(&freshness).await {
                    Ok(version) => {
                        if self.outage.is_none() {
                            self.inbox.mark_current(self.kind);
                        }
                        Step::Watch { from: version }
                    }
                    Err(failure) => {
                        self.pause("list", &failure).await;
                        let rejected = failure.rejects_version();
                        Step::List(if rejected { Freshness::Latest } else { freshness })
                    }
                },
                Step::Watch { mut from } => match self.watch_until_outrun(&mut from).await {
                    None => Step::List(Freshness::Latest),
                    Some(Ok(())) => Step::Watch { from },
                    Some(Err(failure)) => {
                        self.pause("watch", &failure).await;
                        if failure.needs_relist() || self.is_unavailable(&failure) {
                            Step::List(Freshness::NotOlderThan(from))
                        } else {
                            Step::Watch { from }
                        }
                    }
                },
            };
        }
    }

    async fn get(&self, query: Query<'_>) -> Result<Answer, Failure> {
        Answer::get(&self.client, query.path(self.kind, &self.node_name), self.timing.silence).await
    }

    /// Replaces the stored objects, but only once the last page is in. Returns their version.
    async fn list(&mut self, freshness: &Freshness) -> Result<String, Failure> {
        let started = Instant::now();
        let mut listing = Listing::new(self.kind);
        let mut count = 0;
        let mut stage = |items: &mut Vec<Update>| {
            if !items.is_empty() {
                count += items.len();
                self.inbox.edit(|cluster| {
                    items.drain(..).for_each(|update| cluster.stage(&mut listing, update));
                });
            }
        };
        let mut items = Vec::new();
        let mut answer = self.get(Query::List(freshness)).await?;
        let version = loop {
            let mut decoder = ListDecoder::new(self.kind, &self.node_name);
            while let Some(chunk) = answer.chunk().await? {
                decoder.push(&chunk, &mut items)?;
                stage(&mut items);
            }
            let end = decoder.finish(&mut items)?;
            stage(&mut items);
            match &end.continue_token {
                Some(token) => answer = self.get(Query::NextPage { token }).await?,
                None => break end.resource_version,
            }
        };
        self.inbox.edit(|cluster| {
            cluster.finish(listing);
            if self.kind == Kind::EndpointSlice {
                cluster.slices_listed_at(version.parse().unwrap_or(0));
            }
        });
        let fresh_at = matches!(freshness, Freshness::Latest).then_some(started);
        self.progress.listed(Resource::of(self.kind).plural, &version, fresh_at);
        crate::memory::release_after(count);
        debug!(kind = %self.kind, count, version, took = ?started.elapsed(), "listed");

        let listed = if count == 0 { Listed::Empty } else { Listed::Objects };
        let before = mem::replace(&mut self.listed, listed);
        if self.kind == Kind::Node && listed == Listed::Empty && before != listed {
            warn!(
                "the cluster has no Node called {:?}; if this node has another name, pass it \
                 with --hostname-override, or no endpoint will count as local",
                self.node_name
            );
        }
        Ok(version)
    }

    /// `None` if another instance has seen what this watch does not deliver.
    async fn watch_until_outrun(&mut self, version: &mut String) -> Option<Result<(), Failure>> {
        let progress = Arc::clone(&self.progress);
        tokio::select! {
            () = progress.list_needed(Resource::of(self.kind).plural) => None,
            result = self.watch(version) => Some(result),
        }
    }

    /// Applies events until the server ends the watch, and keeps `version` at the last one.
    async fn watch(&mut self, version: &mut String) -> Result<(), Failure> {
        let seconds = fastrand::u64(WATCH_SECONDS);
        let mut answer = self.get(Query::Watch { from: version, seconds }).await?;
        let node_name = Arc::clone(&self.node_name);
        let mut decoder = WatchDecoder::new(self.kind, &node_name);
        let mut probation = std::pin::pin!(sleep(self.timing.probation));
        let mut proven = false;
        loop {
            let chunk = tokio::select! {
                biased;
                () = &mut probation, if !proven => {
                    proven = true;
                    self.end_outage();
                    continue;
                }
                chunk = answer.chunk() => chunk?,
            };
            let Some(chunk) = chunk else {
                return if proven { Ok(()) } else { Err(Failure::Closed) };
            };
            decoder.push(&chunk);
            while let Some(event) = decoder.next_event()? {
                let (update, resource_version) = match event {
                    WatchEvent::Progress { update, resource_version } => (update, resource_version),
                    WatchEvent::Failure(status) => return Err(Failure::Aborted(status)),
                };
                let changed = update.is_some();
                if let Some(update) = update {
                    self.inbox.edit(|cluster| cluster.apply(update));
                }
                if let Some(reached) = resource_version {
                    self.progress.watched(Resource::of(self.kind).plural, &reached, changed);
                    *version = reached;
                }
            }
        }
    }

    /// Reports a failure, and waits until the next attempt is due.
    async fn pause(&mut self, verb: &str, failure: &Failure) {
        if verb == "list" && self.is_unavailable(failure) {
            self.do_without(failure);
            return sleep(self.timing.optional_retry.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
        }
        let message = self.describe(verb, failure);
        let outage = self.outage.get_or_insert_with(|| Outage {
            since: Instant::now(),
            delays: Delays::new(fastrand::Rng::new()),
            logged: Vec::new(),
        });
        self.inbox.mark_stale(self.kind, failure.began());
        let (delays, lasted) = (&mut outage.delays, outage.since.elapsed());
        let shortcut = failure.rejects_version().then(|| delays.shortcut()).flatten();
        let delay = shortcut.unwrap_or_else(|| delays.after_failure(lasted, failure.retry_after()));
        let sort = (mem::discriminant(failure), failure.code());
        // An expired version, or a watch that is closed early, is routine unless it goes on.
        let routine = shortcut.is_some()
            || (failure.rejects_version() || matches!(failure, Failure::Closed))
                && lasted < SHORT_OUTAGE;
        if routine || outage.logged.contains(&sort) {
            debug!(retry_in = ?delay, "{message}");
        } else {
            outage.logged.push(sort);
            warn!("{message}. The rules stay as they are while sluice retries");
        }
        sleep(delay).await;
    }

    fn end_outage(&mut self) {
        self.inbox.mark_current(self.kind);
        if let Some(outage) = self.outage.take().filter(|outage| !outage.logged.is_empty()) {
            let plural = Resource::of(self.kind).plural;
            info!("watching {plural} again after {:.0?}", outage.since.elapsed());
        }
    }

    /// Whether this cluster has no ServiceCIDRs to give us. A server that has just restarted
    /// answers 403 and 404 for a moment, so ranges that it once gave are not dropped at once.
    fn is_unavailable(&self, failure: &Failure) -> bool {
        let lasting = self.outage.as_ref().is_some_and(|it| it.since.elapsed() >= SHORT_OUTAGE);
        self.kind == Kind::ServiceCidr
            && matches!(failure.code(), Some(403 | 404))
            && (lasting || matches!(self.listed, Listed::Never | Listed::Unavailable))
    }

    fn do_without(&mut self, failure: &Failure) {
        self.outage = None;
        self.inbox.mark_current(self.kind);
        if mem::replace(&mut self.listed, Listed::Unavailable) == Listed::Unavailable {
            return;
        }
        self.inbox.edit(|cluster| cluster.finish(Listing::new(self.kind)));
        let effect = "traffic to unallocated Service addresses is not dropped";
        if failure.code() == Some(404) {
            info!("the cluster has no ServiceCIDR API, so {effect}");
        } else {
            // Permissions are checked first, so a cluster without the API answers 403 too.
            let old = "Before Kubernetes 1.33 this is normal and needs no action";
            warn!("{}. Until then, {effect}. {old}", self.describe("list", failure));
        }
    }

    fn describe(&self, verb: &str, failure: &Failure) -> String {
        let (plural, remedy) = (Resource::of(self.kind).plural, failure.remedy(self.kind));
        format!("cannot {verb} {plural} at {}: {failure}; {remedy}", self.server)
    }
}
