//! Something to report, and the Event that says it.

use std::hash::Hasher;
use std::time::Instant;

use fnv::FnvHasher;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::api::events::v1::Event;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta};
use sluice_model::{Key, Kind, Name, Pod, Reason};

// The API server's limits, in bytes.
const MAX_NOTE: usize = 1024;
const MAX_INSTANCE: usize = 128;

#[derive(Clone, Copy)]
pub(super) enum Topic {
    Starting,
    HealthPort,
    DrainTimeout,
    /// With the Event's reason.
    Balancer(&'static str),
    /// With a hash of the endpoint.
    Ejection(u64),
    Problem(Reason),
}

pub(super) struct Report {
    topic: Topic,
    /// `None` for a Pod, which is not among the kinds that are watched.
    kind: Option<Kind>,
    name: Name,
    uid: Option<Box<str>>,
    note: String,
    time: Timestamp,
    pub(super) created: Instant,
}

impl Report {
    pub(super) fn new(topic: Topic, object: Key, uid: Option<Box<str>>, note: &str) -> Self {
        let (note, kind, name) = (truncate(note, MAX_NOTE), Some(object.kind), object.name);
        Self { topic, kind, name, uid, note, time: Timestamp::now(), created: Instant::now() }
    }

    pub(super) fn about_pod(topic: Topic, pod: &Pod, note: &str) -> Self {
        let object = Key { kind: Kind::Service, name: pod.name.clone() };
        Self { kind: None, ..Self::new(topic, object, pod.uid.clone(), note) }
    }

    fn kind(&self) -> String {
        self.kind.map_or("Pod".into(), |kind| kind.to_string())
    }

    /// Whether other nodes have the same to report. That includes rules that the kernel refuses,
    /// because most nodes of a cluster run the same kernel.
    pub(super) fn is_cluster_wide(&self) -> bool {
        matches!(self.topic, Topic::Problem(_) | Topic::Ejection(_))
            && self.kind != Some(Kind::Node)
    }

    /// A hash of the object and the reason.
    pub(super) fn subject(&self) -> u64 {
        let uid = self.uid.as_deref().unwrap_or_default();
        hash([&format!("{} {}", self.kind(), self.name), uid, &self.reason()])
    }

    pub(super) fn event(&self, node_name: &str) -> Event {
        let name = &self.name;
        let namespace = Some(name.namespace()).filter(|it| !it.is_empty());
        let api_version = self.kind.map_or("v1", Kind::api_version);
        let (severity, action) = match self.topic {
            Topic::Starting => ("Normal", "StartKubeProxy"),
            Topic::HealthPort => ("Warning", "Listen"),
            Topic::DrainTimeout => ("Warning", "Drain"),
            Topic::Balancer(_) | Topic::Ejection(_) => ("Warning", "Route"),
            Topic::Problem(_) => ("Warning", "SyncProxyRules"),
        };
        Event {
            metadata: ObjectMeta {
                name: Some(self.name(node_name)),
                namespace: Some(namespace.unwrap_or("default").into()),
                ..ObjectMeta::default()
            },
            regarding: Some(ObjectReference {
                api_version: Some(api_version.into()),
                kind: Some(self.kind()),
                namespace: namespace.map(String::from),
                name: Some(name.name().into()),
                uid: self.uid.as_deref().map(String::from),
                ..ObjectReference::default()
            }),
            type_: Some(severity.into()),
            reason: Some(self.reason()),
            action: Some(action.into()),
            note: Some(self.note.clone()),
            event_time: Some(MicroTime(self.time)),
            reporting_controller: Some("sluice".into()),
            reporting_instance: Some(truncate(node_name, MAX_INSTANCE)),
            ..Event::default()
        }
    }

    fn reason(&self) -> String {
        match self.topic {
            Topic::Starting => "Starting".into(),
            Topic::HealthPort => "FailedToStartServiceHealthcheck".into(),
            Topic::DrainTimeout => "DrainTimeout".into(),
            Topic::Balancer(reason) => reason.into(),
            Topic::Ejection(_) => "EndpointEjected".into(),
            Topic::Problem(reason) => reason.to_string(),
        }
    }

    /// A cluster-wide Event has one name on all nodes, so the API server keeps only the first.
    fn name(&self, node_name: &str) -> String {
        let subject = self.subject().to_string();
        let id = match self.topic {
            // Nodes may see one failure in different ways, so the note plays no part.
            Topic::Ejection(endpoint) => hash([&subject, &endpoint.to_string()]),
            _ if self.is_cluster_wide() => hash([&subject, &self.note]),
            _ => hash([&subject, node_name, &self.time.to_string()]),
        };
        format!("sluice.{id:016x}")
    }
}

/// The same on every machine and in every version, unlike the standard library's.
pub(super) fn hash<const N: usize>(parts: [&str; N]) -> u64 {
    let mut hasher = FnvHasher::default();
    for part in parts {
        hasher.write(part.as_bytes());
        hasher.write_u8(0xff);
    }
    hasher.finish()
}

fn truncate(text: &str, bytes: usize) -> String {
    text[..text.floor_char_boundary(bytes)].into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn event(topic: Topic, uid: &str, note: &str, node: &str) -> Event {
        let object = Key { kind: Kind::Service, name: Name::new("shop", "web") };
        Report::new(topic, object, Some(uid.into()), note).event(node)
    }

    #[test]
    fn only_the_same_problem_of_the_same_object_shares_a_name() {
        let name = |topic, uid, note, node| event(topic, uid, note, node).metadata.name;
        let bad = Topic::Problem(Reason::InvalidField);
        assert_eq!(name(bad, "1", "port", "a"), name(bad, "1", "port", "b"));
        assert_ne!(name(bad, "1", "port", "a"), name(bad, "2", "port", "a"));
        assert_ne!(name(bad, "1", "port", "a"), name(bad, "1", "range", "a"));
        let own = Topic::HealthPort;
        assert_ne!(name(own, "1", "port", "a"), name(own, "1", "port", "b"));
    }

    #[test]
    fn long_text_is_cut_to_what_the_server_accepts() {
        let event = event(Topic::HealthPort, "1", &"€".repeat(400), &"n".repeat(253));
        assert_eq!(event.note, Some("€".repeat(341)));
        assert_eq!(event.reporting_instance, Some("n".repeat(128)));
    }
}
