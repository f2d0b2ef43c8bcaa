//! The peer protocol. Version 1 is one read-only route, and version 2 the same in a [`datagram`].
//!
//! `GET /peer/v1/drained?q=VERSION,NAMESPACE/SERVICE,ADDRESS:PORT&q=…` is answered with the node's
//! name and the indexes of the questions that it confirms, as soon as it confirms one, or after
//! [`LONG_POLL`]. Other parameters and fields are ignored, so later versions can add some.
//!
//! Questions beyond the 64th follow as `more=VERSION,NAMESPACE/SERVICE,ADDRESS:PORT,PORT,…`, one for
//! each port. A peer that ignores `more` confirms none of them, and is asked them again.

pub mod datagram;

use std::fmt::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sluice_model::{Backend, Name};

/// The route.
pub const PATH: &str = "/peer/v1/drained";
/// With the longest names, this many questions fit the 16 KiB of a request's head.
pub const MAX_QUESTIONS: usize = 64;
/// How many questions a request may have with those in `more`.
pub const MAX_BATCH: usize = 1024;
/// The length up to which `more` may extend the path, so that the head stays below 16 KiB.
const MAX_PATH_BYTES: usize = 15_000;
/// How long a request waits for its first confirmation.
pub const LONG_POLL: Duration = Duration::from_secs(2);
/// How long the asking node waits for an answer.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);

/// The name of a peer's Node, or its address if its endpoint has no `nodeName`.
pub type NodeName = Arc<str>;

/// Asks whether a node has stopped choosing an endpoint, and has moved its UDP flows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Question {
    /// The node must have committed the slices as of this version, or later ones.
    pub version: u64,
    /// The endpoint's Service.
    pub service: Name,
    /// The endpoint.
    pub backend: Backend,
}

impl Question {
    pub(crate) fn parse(text: &str) -> Option<Self> {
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

/// The body of the answer to a peer.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Answer {
    /// The node that answers.
    pub node: NodeName,
    /// The indexes of the questions that it confirms.
    pub confirmed: Vec<usize>,
    /// The nodes whose pods it has seen leave the slices, which a younger instance cannot know.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub vanished: Vec<NodeName>,
}

impl Answer {
    /// Whether it is the answer of `node`, whose address may have passed to another machine. A peer
    /// that is known only by its address cannot be checked.
    pub fn is_from(&self, node: &str) -> bool {
        *self.node == *node || node.parse::<IpAddr>().is_ok()
    }
}

/// The path and query of a request. It has as many of the questions as fit, from the first on.
pub fn path(questions: &[Question]) -> String {
    let (first, more) = questions.split_at(questions.len().min(MAX_QUESTIONS));
    let pairs = first.iter().map(|it| ("q", it.to_string()));
    let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish();
    let mut path = format!("{PATH}?{query}");
    append_more(&mut path, more, MAX_PATH_BYTES);
    path
}

/// Appends as many of the questions as keep `query` within `max_bytes`, and returns their number.
fn append_more(query: &mut String, questions: &[Question], max_bytes: usize) -> usize {
    let is_same_pod = |a: &Question, b: &Question| {
        (a.version, &a.service, a.backend.address) == (b.version, &b.service, b.backend.address)
    };
    for (index, question) in questions.iter().enumerate() {
        let fitting = query.len();
        if questions[..index].last().is_some_and(|it| is_same_pod(it, question)) {
            _ = write!(query, ",{}", question.backend.port);
        } else {
            query.push_str("&more=");
            query.extend(form_urlencoded::byte_serialize(question.to_string().as_bytes()));
        }
        if query.len() > max_bytes {
            query.truncate(fitting);
            return index;
        }
    }
    questions.len()
}

/// The questions in a request; `None` if one is malformed, or if there are too many.
pub fn parse(query: &str) -> Option<Vec<Question>> {
    let (mut questions, mut more) = (Vec::new(), Vec::new());
    for (name, text) in form_urlencoded::parse(query.as_bytes()) {
        match &*name {
            "q" => questions.push(Question::parse(&text)?),
            "more" => {
                let end = text.match_indices(',').nth(2).map_or(text.len(), |(at, _)| at);
                let mut question = Question::parse(&text[..end])?;
                more.push(question.clone());
                for port in text[end..].split(',').skip(1) {
                    question.backend.port = port.parse().ok()?;
                    more.push(question.clone());
                }
            }
            _ => {}
        }
    }
    let fits = questions.len() <= MAX_QUESTIONS && questions.len() + more.len() <= MAX_BATCH;
    questions.append(&mut more);
    fits.then_some(questions)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_stays_as_it_is() {
        let backend = Backend { address: "fd00::1".parse().unwrap(), port: 80 };
        let question = Question { version: 7, service: Name::new("shop", "web"), backend };
        let query = "q=7%2Cshop%2Fweb%2C%5Bfd00%3A%3A1%5D%3A80";
        assert_eq!(path(std::slice::from_ref(&question)), format!("/peer/v1/drained?{query}"));
        assert_eq!(parse(&format!("new=1&{query}")), Some(vec![question]));
        assert_eq!(parse(&[query; MAX_QUESTIONS + 1].join("&")), None);
        assert_eq!(parse("q=7,web,10.0.0.1:80"), None);
    }

    #[test]
    fn further_questions_keep_their_indexes_and_leave_the_first_64_to_an_older_peer() {
        let questions = |name: &str| {
            Vec::from_iter((0..MAX_BATCH as u16).map(|index| {
                let address = [0xfd00, 0, 0, 0, 0, 0, 0, index / 10].into();
                let backend = Backend { address, port: 8080 + index % 10 };
                Question { version: 123_456_789, service: Name::new(name, name), backend }
            }))
        };
        let query = |questions: &[_]| path(questions).split_off(PATH.len() + 1);
        let (short, long) = (questions("web"), questions(&"x".repeat(63)));
        assert_eq!(parse(&query(&short)).unwrap(), short);
        assert_eq!(parse(&query(&short).replace("more=", "unknown=")).unwrap(), short[..64]);
        assert_eq!(parse(&(query(&short) + ",1")), None);
        assert_eq!(parse("more=7,shop/web,10.0.0.1:80,http"), None);

        let sent = parse(&query(&long)).unwrap();
        assert!((65..MAX_BATCH).contains(&sent.len()) && long.starts_with(&sent));
        assert!(path(&long).len() <= MAX_PATH_BYTES);
    }
}
