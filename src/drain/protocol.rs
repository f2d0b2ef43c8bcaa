//! The peer protocol, version 1: one read-only route.
//!
//! `GET /peer/v1/drained?q=VERSION,NAMESPACE/SERVICE,ADDRESS:PORT&q=…` is answered with the node's
//! name and the indexes of the questions that it confirms, as soon as it confirms one, or after
//! [`LONG_POLL`]. Other parameters and fields are ignored, so later versions can add some.

use std::fmt;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use ::http::StatusCode;
use serde::{Deserialize, Serialize};
use sluice_model::{Backend, Name};
use tokio::time::{Instant, sleep};

use super::Parts;
use super::interim::Awaited;
use crate::http::{self, Response};

pub(super) const PATH: &str = "/peer/v1/drained";
/// With the longest names, these fit the 16 KiB of a request's head.
pub(super) const MOST_QUESTIONS: usize = 64;
pub(super) const LONG_POLL: Duration = Duration::from_secs(2);
/// Not all that a question waits for comes with a commit.
const RECHECK: Duration = Duration::from_millis(50);

/// Has the node committed the slices as of `version` or later, stopped choosing `backend`, and moved
/// the UDP flows?
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Question {
    pub(super) version: u64,
    pub(super) service: Name,
    pub(super) backend: Backend,
}

impl Question {
    pub(super) fn parse(text: &str) -> Option<Self> {
        let mut parts = text.splitn(3, ',');
        let (version, (namespace, name)) =
            (parts.next()?.parse().ok()?, parts.next()?.split_once('/')?);
        let address: SocketAddr = parts.next()?.parse().ok()?;
        let backend = Backend { address: address.ip(), port: address.port() };
        Some(Self { version, service: Name::new(namespace, name), backend })
    }
}

impl fmt::Display for Question {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{},{},{}", self.version, self.service, self.backend)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Answer {
    pub(super) node: String,
    pub(super) confirmed: Vec<usize>,
    /// The nodes whose pods it has seen leave the slices, which a younger instance cannot know.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) vanished: Vec<Arc<str>>,
}

pub(super) fn path<'a>(questions: impl Iterator<Item = &'a Question>) -> String {
    let pairs = questions.map(|it| ("q", it.to_string()));
    format!(
        "{PATH}?{}",
        form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish()
    )
}

fn parse(query: &str) -> Option<Vec<Question>> {
    let values = form_urlencoded::parse(query.as_bytes()).filter(|(name, _)| name == "q");
    let questions: Vec<_> =
        values.map(|(_, text)| Question::parse(&text)).collect::<Option<_>>()?;
    Some(questions).filter(|it| it.len() <= MOST_QUESTIONS)
}

pub(super) async fn answer(parts: &Parts, query: &str, may_wait: bool) -> Response {
    let Some(questions) = parse(query) else {
        let usage =
            format!("give up to {MOST_QUESTIONS} of q=VERSION,NAMESPACE/SERVICE,ADDRESS:PORT\n");
        return http::text(StatusCode::BAD_REQUEST, usage);
    };
    let (committed, until) = (parts.committed.clone(), Instant::now() + LONG_POLL);
    let sweeps = vec![Awaited::default(); questions.len()];
    // Selecting endpoints is costly, so a plan that was found to choose one is not asked again.
    let mut choosing = Vec::from_iter(questions.iter().map(|_| Weak::new()));
    let mut confirms = |index: usize| {
        let question = &questions[index];
        parts.is_written() && parts.has_reached(question.version) && {
            let plan = {
                let state = committed.borrow();
                if state.refused.contains_key(&question.service) {
                    return false;
                }
                state.plans.get(&question.service).cloned()
            };
            plan.is_none_or(|plan| {
                let is_chosen = choosing[index].as_ptr() == Arc::as_ptr(&plan)
                    || sluice_model::SelectedPlan::new(plan.clone())
                        .standing(question.backend)
                        .cluster;
                if is_chosen {
                    choosing[index] = Arc::downgrade(&plan);
                }
                !is_chosen && parts.udp_follows(&plan, &sweeps[index])
            })
        }
    };
    loop {
        let confirmed = Vec::from_iter((0..questions.len()).filter(|&it| confirms(it)));
        if !confirmed.is_empty() || questions.is_empty() || !may_wait || Instant::now() >= until {
            let vanished = parts.peers.vanished();
            let answer = Answer { node: parts.node_name.to_string(), confirmed, vanished };
            return http::json(StatusCode::OK, serde_json::to_vec(&answer).expect("plain fields"));
        }
        sleep(RECHECK).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_stays_as_it_is() {
        let backend = Backend { address: "fd00::1".parse().unwrap(), port: 80 };
        let question = Question { version: 7, service: Name::new("shop", "web"), backend };
        let query = "q=7%2Cshop%2Fweb%2C%5Bfd00%3A%3A1%5D%3A80";
        assert_eq!(path([&question].into_iter()), format!("/peer/v1/drained?{query}"));
        assert_eq!(parse(&format!("new=1&{query}")), Some(vec![question]));
        assert_eq!(parse(&[query; MOST_QUESTIONS + 1].join("&")), None);
        assert_eq!(parse("q=7,web,10.0.0.1:80"), None);
    }
}
