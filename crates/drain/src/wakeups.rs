//! Which waiting requests an input or the time may have affected. Only those are checked again, so
//! an input costs the same however many other requests wait.

use std::collections::{BTreeSet, HashMap};
use std::mem;
use std::ops::RangeInclusive;
use std::time::Instant;

use sluice_model::Name;

use crate::action::RequestId;
use crate::local_endpoints::PodKey;

/// A part of the gate's state that a request depends on.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Topic {
    /// The plan of a Service.
    Service(Name),
    /// The local endpoints that have this key.
    Pod(PodKey),
    /// The probes of a Service's health port.
    Probes(Name),
    /// Whether this version of the slices has been received, or committed.
    Version(u64),
    UdpCleanup,
    Peers,
}

#[derive(Default)]
pub(crate) struct Wakeups {
    subscriptions: HashMap<RequestId, Subscription>,
    by_topic: BTreeSet<(Topic, RequestId)>,
    by_time: BTreeSet<(Instant, RequestId)>,
    due: BTreeSet<RequestId>,
}

#[derive(Default)]
struct Subscription {
    topics: BTreeSet<Topic>,
    timeout: Option<Instant>,
}

impl Wakeups {
    /// Replaces what the request waits for.
    pub(crate) fn subscribe(
        &mut self,
        id: RequestId,
        topics: BTreeSet<Topic>,
        timeout: Option<Instant>,
    ) {
        let old = self.subscriptions.entry(id).or_default();
        for topic in old.topics.difference(&topics) {
            self.by_topic.remove(&(topic.clone(), id));
        }
        self.by_topic.extend(topics.difference(&old.topics).map(|topic| (topic.clone(), id)));
        if let Some(at) = old.timeout {
            self.by_time.remove(&(at, id));
        }
        self.by_time.extend(timeout.map(|at| (at, id)));
        *old = Subscription { topics, timeout };
    }

    pub(crate) fn remove(&mut self, id: RequestId) {
        self.subscribe(id, BTreeSet::new(), None);
        self.subscriptions.remove(&id);
        self.due.remove(&id);
    }

    pub(crate) fn wake(&mut self, id: RequestId) {
        self.due.insert(id);
    }

    pub(crate) fn wake_all(&mut self) {
        self.due.extend(self.subscriptions.keys());
    }

    pub(crate) fn notify(&mut self, topic: Topic) {
        self.notify_range(topic.clone(), topic);
    }

    pub(crate) fn notify_versions(&mut self, versions: RangeInclusive<u64>) {
        if !versions.is_empty() {
            self.notify_range(Topic::Version(*versions.start()), Topic::Version(*versions.end()));
        }
    }

    fn notify_range(&mut self, first: Topic, last: Topic) {
        let subscribers = self.by_topic.range((first, RequestId(0))..=(last, RequestId(u64::MAX)));
        self.due.extend(subscribers.map(|(_, id)| id));
    }

    /// The requests that have been woken since their last check.
    pub(crate) fn due(&self) -> impl Iterator<Item = RequestId> {
        self.due.iter().copied()
    }

    /// The requests to check now. Each must then be subscribed again, or removed.
    pub(crate) fn take_due(&mut self, now: Instant) -> BTreeSet<RequestId> {
        self.due.extend(self.by_time.iter().take_while(|(at, _)| *at <= now).map(|(_, id)| id));
        mem::take(&mut self.due)
    }

    pub(crate) fn next_timeout(&self) -> Option<Instant> {
        self.by_time.first().map(|(at, _)| *at)
    }
}
