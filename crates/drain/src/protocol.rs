//! The peer protocol, version 1: one read-only route.
//!
//! `GET /peer/v1/drained?q=VERSION,NAMESPACE/SERVICE,ADDRESS:PORT&q=…` is answered with the node's
//! name and the indexes of the questions that it confirms, as soon as it confirms one, or after
//! [`LONG_POLL`]. Other parameters and fields are ignored, so later versions can add some.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sluice_model::{Backend, Name};

/// The route.
pub const PATH: &str = "/peer/v1/drained";
/// With the longest names, this many questions fit the 16 KiB of a request's head.
pub const MAX_QUESTIONS: usize = 64;
/// How long a request waits for its first confirmation.
pub const LONG_POLL: Duration = Duration::from_secs(2);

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

/// The path and query of a request.
pub fn path(questions: &[Question]) -> String {
    let pairs = questions.iter().map(|it| ("q", it.to_string()));
    format!(
        "{PATH}?{}",
        form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish()
    )
}

/// The questions in a request; `None` if one is malformed, or if there are too many.
pub fn parse(query: &str) -> Option<Vec<Question>> {
    let values = form_urlencoded::parse(query.as_bytes()).filter(|(name, _)| name == "q");
    let questions: Vec<_> =
        values.map(|(_, text)| Question::parse(&text)).collect::<Option<_>>()?;
    Some(questions).filter(|it| it.len() <= MAX_QUESTIONS)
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
}
