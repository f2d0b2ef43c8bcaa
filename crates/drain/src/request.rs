//! What a preStop hook asks for, and what it is answered.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};
use sluice_config::parse_duration;
use sluice_model::Backend;

use crate::protocol::{MAX_QUESTIONS, Question};

/// This fits the default grace period of 30 s.
const TIMEOUT: Duration = Duration::from_secs(25);
/// For the conditions that can be checked only after a fixed wait.
const SLACK: Duration = Duration::from_secs(5);
const SETTLE: Duration = Duration::from_secs(10);
const MAX_DURATION: Duration = Duration::from_secs(24 * 60 * 60);
/// How often one hook may be forwarded from an instance to its successor.
pub(crate) const MAX_FORWARDS: u8 = 3;

/// The parameters of `GET /drain`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DrainRequest {
    /// The pod's address.
    pub address: IpAddr,
    /// For a host-network pod, the node's addresses. A slice may list the pod at any of them.
    node_addresses: BTreeSet<IpAddr>,
    /// Tells apart the pods that share the node's address.
    pub(crate) port: Option<u16>,
    /// The longest time to wait, if the caller has given one.
    pub(crate) timeout: Option<Duration>,
    /// How long to wait for the pod to be marked terminating.
    pub(crate) settle: Duration,
    pub(crate) min: Duration,
    /// Whether open connections must end too.
    pub(crate) flows_closed: bool,
    /// How many instances have forwarded it.
    pub(crate) forwards: u8,
    /// The pod's endpoints as those instances knew them. It may have left their slices since.
    pub known: Vec<Question>,
}

/// The body of the answer to a hook.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Release {
    /// Why it is answered.
    pub outcome: Outcome,
    /// Why it is unconfirmed, if it is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// After a timeout, what it was waiting for.
    pub held_by: Vec<String>,
    /// How long it was held.
    pub waited_seconds: f64,
}

/// Why a hook is released.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    /// No new connection can reach the pod.
    Drained,
    /// The pod was never marked terminating, or it is its node's last one under a Local policy and
    /// nothing can tell its clients to stop.
    Unconfirmed,
    /// The hook's timeout has passed.
    Timeout,
}

impl DrainRequest {
    /// `address` is the one that the kubelet connected to, or that a pod called from. An error is a
    /// message for the caller.
    pub fn parse(query: &str, address: IpAddr) -> anyhow::Result<Self> {
        let mut request = Self {
            address,
            node_addresses: BTreeSet::new(),
            port: None,
            timeout: None,
            settle: SETTLE,
            min: Duration::ZERO,
            flows_closed: false,
            forwards: 0,
            known: Vec::new(),
        };
        for (name, value) in form_urlencoded::parse(query.as_bytes()) {
            let duration = || {
                let duration = parse_duration(&value)?;
                ensure!(duration <= MAX_DURATION, "give at most 24h");
                Ok(duration)
            };
            let mut set = || -> anyhow::Result<()> {
                match &*name {
                    "timeout" => request.timeout = Some(duration()?),
                    "settle" => request.settle = duration()?,
                    "min" => request.min = duration()?,
                    "flows" if value == "closed" => request.flows_closed = true,
                    "flows" => bail!("the only value is \"closed\""),
                    "port" => request.port = Some(value.parse().context("give a port's number")?),
                    "address" => request.address = value.parse().context("give the pod's IP")?,
                    "passed" => request.forwards = value.parse()?,
                    "known" => {
                        ensure!(
                            request.known.len() < MAX_QUESTIONS,
                            "give at most {MAX_QUESTIONS}"
                        );
                        request.known.push(
                            Question::parse(&value).context("only sluice itself may set this")?,
                        );
                    }
                    _ => bail!("the parameters are timeout, settle, min, flows, port and address"),
                }
                Ok(())
            };
            set().map_err(|error| anyhow!("{}={value:?}: {error}", name.escape_debug()))?;
        }
        Ok(request)
    }

    /// Makes a request with `port`, for loopback or another address of the node, name the
    /// host-network pod with that port. An error is a message for the caller.
    pub fn resolve_host_network(mut self, node: &BTreeSet<IpAddr>) -> anyhow::Result<Self> {
        let is_loopback = self.address.is_loopback();
        ensure!(
            self.port.is_some() || !is_loopback,
            "{} does not identify a pod; for a host-network pod add port= with a targetPort of its \
             Service, as in /drain?port=8443, and for any other pod remove the hook's host field \
             or add address= with the pod's IP",
            self.address
        );
        if self.port.is_some() && (is_loopback || node.contains(&self.address)) {
            self.node_addresses.clone_from(node);
        }
        Ok(self)
    }

    /// Whether it names no address but `pod`, and has none of the parameters of a forwarded hook.
    pub fn is_only_about(&self, pod: IpAddr) -> bool {
        self.address == pod && self.known.is_empty() && self.forwards == 0
    }

    /// The longest time to wait, if something else is known to take `needed`. Only the default
    /// timeout makes room for that, for `min` and for `settle`.
    pub fn timeout(&self, needed: Duration) -> Duration {
        self.timeout.unwrap_or(TIMEOUT.max(needed.max(self.min).max(self.settle) + SLACK))
    }

    /// Whether `backend` has the address and the port that identify the pod.
    pub(crate) fn names(&self, backend: Backend) -> bool {
        (backend.address == self.address || self.node_addresses.contains(&backend.address))
            && self.port.is_none_or(|port| port == backend.port)
    }

    /// The version of the slices that the instances which forwarded it had reached.
    pub(crate) fn known_version(&self) -> u64 {
        self.known.iter().map(|it| it.version).max().unwrap_or(0)
    }

    /// What is left of it for another instance.
    pub(crate) fn after(&self, waited: Duration, timeout: Duration, known: Vec<Question>) -> Self {
        let [timeout, settle, min] =
            [timeout, self.settle, self.min].map(|limit| limit.saturating_sub(waited));
        // An older release, as in a rollback, finds a host-network pod only by its listed address.
        let listed = known.iter().map(|it| it.backend).find(|&it| self.names(it));
        Self {
            address: listed.map_or(self.address, |it| it.address),
            node_addresses: BTreeSet::new(),
            timeout: Some(timeout),
            settle,
            min,
            forwards: self.forwards.saturating_add(1),
            known,
            ..*self
        }
    }

    /// The inverse of [`Self::parse`].
    pub fn query(&self) -> String {
        let mut query = form_urlencoded::Serializer::new(String::new());
        query.append_pair("address", &self.address.to_string());
        query.append_pair("passed", &self.forwards.to_string());
        for (name, time) in
            [("timeout", self.timeout(Duration::ZERO)), ("settle", self.settle), ("min", self.min)]
        {
            query.append_pair(name, &format!("{}ms", time.as_millis()));
        }
        query.extend_pairs(self.known.iter().map(|it| ("known", it.to_string())));
        query.extend_pairs(self.port.map(|port| ("port", port.to_string())));
        query.extend_pairs(self.flows_closed.then_some(("flows", "closed"))).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(query: &str) -> Result<DrainRequest, String> {
        DrainRequest::parse(query, [10, 0, 0, 1].into()).map_err(|error| error.to_string())
    }

    #[test]
    fn a_long_minimum_raises_the_default_timeout_but_not_a_given_one() {
        let timeout = |query| parse(query).unwrap().timeout(Duration::ZERO).as_secs();
        assert_eq!(
            ["", "min=5s", "min=1m", "settle=1m", "min=1m&timeout=2s"].map(timeout),
            [25, 25, 65, 65, 2]
        );
    }

    #[test]
    fn what_is_left_of_a_hook_can_be_asked_again() {
        let request = parse("address=fd00::1&port=80&flows=closed&min=2s").unwrap();
        let known = Vec::from_iter(Question::parse("7,shop/web,[fd00::1]:80"));
        let rest = request.after(Duration::from_secs(3), TIMEOUT, known);
        assert_eq!(rest.known.len(), 1);
        assert_eq!(
            [rest.timeout.unwrap(), rest.settle, rest.min].map(|it| it.as_secs()),
            [22, 7, 0]
        );
        assert_eq!(parse(&rest.query()), Ok(rest));
    }

    #[test]
    fn a_port_at_an_address_of_the_node_names_that_port_at_all_of_them() {
        let [v4, v6, pod] = ["192.0.2.1", "fd00::1", "10.0.0.1"].map(|it| it.parse().unwrap());
        let resolve = |query| parse(query).unwrap().resolve_host_network(&[v4, v6].into());
        let backends = [(v4, 80), (v6, 80), (v4, 81), (pod, 80)];
        for (query, named) in [
            ("address=127.0.0.1&port=80", [true, true, false, false]),
            ("address=::1&port=80", [true, true, false, false]),
            ("address=192.0.2.1&port=80", [true, true, false, false]),
            ("address=192.0.2.1", [true, false, true, false]),
            ("port=80", [false, false, false, true]),
        ] {
            let request = resolve(query).unwrap();
            let names = |(address, port)| request.names(Backend { address, port });
            assert_eq!(backends.map(names), named, "{query}");
        }
        assert!(resolve("address=127.0.0.1").unwrap_err().to_string().contains("add port="));

        let known = Vec::from_iter(Question::parse("7,shop/web,[fd00::1]:80"));
        let request = resolve("address=127.0.0.1&port=80").unwrap();
        assert_eq!(request.after(Duration::ZERO, TIMEOUT, known).address, v6);
    }

    #[test]
    fn a_fault_names_the_parameter_and_the_remedy() {
        for (query, start, remedy) in [
            ("timeout=30", "timeout=\"30\": ", "unit"),
            ("min=25h", "min=\"25h\": ", "at most 24h"),
            ("flows=open", "flows=\"open\": ", "closed"),
            ("a%0A=1", "a\\n=\"1\": ", "timeout, settle"),
        ] {
            let error = parse(query).unwrap_err();
            assert!(error.starts_with(start) && error.contains(remedy), "{error}");
        }
    }
}
