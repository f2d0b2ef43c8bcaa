//! Keeps a store equal to the server's objects: a list, then watches, and retries of both.

use std::convert::Infallible;
use std::future::pending;
use std::mem::{self, Discriminant};
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use sluice_model::{Kind, ListEnd};
use tokio::time::sleep;
use tracing::{debug, info, warn};

use super::ApiSource;
use super::delays::{Delays, SHORT_OUTAGE};
use super::failure::Failure;
use super::request::{Answer, Freshness, Query, Resource};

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

/// Where a [`Reflector`] keeps what it follows. Each decodes the fields that it needs.
pub(super) trait Store {
    /// A list that is still arriving.
    type Listing;

    /// What an outage means, for messages.
    const MEANWHILE: &str = "The rules stay as they are";

    fn kind(&self) -> Kind;

    /// What it holds, for messages.
    fn subject(&self) -> &str {
        Resource::of(self.kind()).plural
    }

    fn path(&self, query: Query<'_>) -> String;

    fn first_list(&self) -> Freshness {
        Freshness::Any
    }

    fn begin_list(&self) -> Self::Listing;

    async fn read_page(&self, page: Answer, into: &mut Self::Listing) -> Result<ListEnd, Failure>;

    /// Replaces what it holds. If the list came from etcd, `fresh_at` is when it began.
    fn finish_list(&self, listing: Self::Listing, version: &str, fresh_at: Option<Instant>);

    /// Applies events until the server ends the watch, and keeps `version` at the last one.
    async fn read_events(&self, watch: Answer, version: &mut String) -> Result<(), Failure>;

    /// Returns when it needs a list from etcd, whatever the watch delivers.
    async fn outrun(&self) {
        pending().await
    }

    /// Changes may have been missed from `since` on.
    fn mark_stale(&self, since: Instant);

    fn mark_current(&self);

    /// The cluster has none of this kind to give.
    fn do_without(&self) {}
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

pub(super) struct Reflector<S> {
    client: kube::Client,
    server: Arc<str>,
    timing: Timing,
    store: S,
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

impl<S: Store> Reflector<S> {
    pub(super) fn new(source: &ApiSource, store: S) -> Self {
        Self {
            client: source.client(),
            server: Arc::clone(&source.server),
            timing: source.timing,
            store,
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
        self.store.mark_stale(Instant::now());
        let mut step = Step::List(self.store.first_list());
        loop {
            step = match step {
                Step::List(freshness) => match self.list(&freshness).await {
                    Ok(version) => {
                        if self.outage.is_none() {
                            self.store.mark_current();
                        }
                        Step::Watch { from: version }
                    }
                    Err(failure) => {
                        self.pause("list", &failure).await;
                        let rejected = failure.rejects_version();
                        Step::List(if rejected { Freshness::Latest } else { freshness })
                    }
                },
                Step::Watch { mut from } => match self.watch(&mut from).await {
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
        Answer::get(&self.client, self.store.path(query), self.timing.silence).await
    }

    /// Replaces the stored objects, but only once the last page is in. Returns their version.
    async fn list(&mut self, freshness: &Freshness) -> Result<String, Failure> {
        let (started, mut listing) = (Instant::now(), self.store.begin_list());
        let mut page = self.get(Query::List(freshness)).await?;
        let version = loop {
            let end = self.store.read_page(page, &mut listing).await?;
            match &end.continue_token {
                Some(token) => page = self.get(Query::NextPage { token }).await?,
                None => break end.resource_version,
            }
        };
        let fresh_at = matches!(freshness, Freshness::Latest).then_some(started);
        self.store.finish_list(listing, &version, fresh_at);
        self.listed = Listed::Complete;
        Ok(version)
    }

    /// Follows one watch to its end. `None` if the store has been outrun.
    async fn watch(&mut self, version: &mut String) -> Option<Result<(), Failure>> {
        let query = Query::Watch { from: version, seconds: fastrand::u64(WATCH_SECONDS) };
        let opened = tokio::select! {
            () = self.store.outrun() => return None,
            opened = self.get(query) => opened,
        };
        let Self { store, outage, timing, .. } = self;
        let follow = async {
            let mut events = pin!(store.read_events(opened?, version));
            tokio::select! {
                biased;
                () = sleep(timing.probation) => {}
                ended = &mut events => return ended.and(Err(Failure::Closed)),
            }
            store.mark_current();
            if let Some(outage) = outage.take().filter(|outage| !outage.logged.is_empty()) {
                info!("watching {} again after {:.0?}", store.subject(), outage.since.elapsed());
            }
            events.await
        };
        tokio::select! {
            () = store.outrun() => None,
            ended = follow => Some(ended),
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
        self.store.mark_stale(failure.began());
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
            warn!("{message}. {} while sluice retries", S::MEANWHILE);
        }
        sleep(delay).await;
    }

    /// Whether this cluster has no ServiceCIDRs to give us. A server that has just restarted
    /// answers 403 and 404 for a moment, so ranges that it once gave are not dropped at once.
    fn is_unavailable(&self, failure: &Failure) -> bool {
        let lasting = self.outage.as_ref().is_some_and(|it| it.since.elapsed() >= SHORT_OUTAGE);
        self.store.kind() == Kind::ServiceCidr
            && matches!(failure.code(), Some(403 | 404))
            && (lasting || matches!(self.listed, Listed::Never | Listed::Unavailable))
    }

    fn do_without(&mut self, failure: &Failure) {
        self.outage = None;
        self.store.mark_current();
        if mem::replace(&mut self.listed, Listed::Unavailable) == Listed::Unavailable {
            return;
        }
        self.store.do_without();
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
        let (subject, remedy) = (self.store.subject(), failure.remedy(self.store.kind()));
        format!("cannot {verb} {subject} at {}: {failure}; {remedy}", self.server)
    }
}
