//! What a preStop hook asks for.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use sluice_config::parse_duration;

use super::protocol::{MOST_QUESTIONS, Question};

/// Inside the default grace period of 30 s.
const TIMEOUT: Duration = Duration::from_secs(25);
const SETTLE: Duration = Duration::from_secs(10);
const LONGEST: Duration = Duration::from_secs(24 * 60 * 60);
pub(super) const MOST_PASSES: u8 = 3;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Hook {
    /// The pod's.
    pub(super) address: IpAddr,
    /// Tells apart the pods that share the node's address.
    pub(super) port: Option<u16>,
    pub(super) timeout: Duration,
    /// How long the pod has to be marked terminating.
    pub(super) settle: Duration,
    pub(super) min: Duration,
    /// Open connections must end too.
    pub(super) flows_closed: bool,
    /// How many instances have handed it on.
    pub(super) passed_on: u8,
    /// The endpoints that those knew the pod by. It may have left their slices since.
    pub(super) known: Vec<Question>,
}

impl Hook {
    /// `address` is the one that the kubelet connected to.
    pub(super) fn parse(query: &str, address: IpAddr) -> anyhow::Result<Self> {
        let mut timeout = None;
        let mut hook = Self {
            address,
            port: None,
            timeout: TIMEOUT,
            settle: SETTLE,
            min: Duration::ZERO,
            flows_closed: false,
            passed_on: 0,
            known: Vec::new(),
        };
        for (name, value) in form_urlencoded::parse(query.as_bytes()) {
            let duration = || {
                let duration = parse_duration(&value)?;
                ensure!(duration <= LONGEST, "give at most 24h");
                Ok(duration)
            };
            let mut set = || -> anyhow::Result<()> {
                match &*name {
                    "timeout" => timeout = Some(duration()?),
                    "settle" => hook.settle = duration()?,
                    "min" => hook.min = duration()?,
                    "flows" if value == "closed" => hook.flows_closed = true,
                    "flows" => bail!("the only value is \"closed\""),
                    "port" => hook.port = Some(value.parse().context("give a port's number")?),
                    "address" => hook.address = value.parse().context("give the pod's IP")?,
                    "passed" => hook.passed_on = value.parse()?,
                    "known" => {
                        ensure!(hook.known.len() < MOST_QUESTIONS, "give at most {MOST_QUESTIONS}");
                        hook.known.push(Question::parse(&value).context("only sluice gives this")?);
                    }
                    _ => bail!("the parameters are timeout, settle, min, flows, port and address"),
                }
                Ok(())
            };
            set().map_err(|error| anyhow!("{}={value:?}: {error}", name.escape_debug()))?;
        }
        Ok(Self { timeout: timeout.unwrap_or(TIMEOUT.max(hook.min)), ..hook })
    }

    /// The version of the slices that those instances had come to.
    pub(super) fn known_as_of(&self) -> u64 {
        self.known.iter().map(|it| it.version).max().unwrap_or(0)
    }

    /// What is left of it for another instance.
    pub(super) fn after(&self, waited: Duration, known: Vec<Question>) -> Self {
        let [timeout, settle, min] =
            [self.timeout, self.settle, self.min].map(|limit| limit.saturating_sub(waited));
        Self { timeout, settle, min, passed_on: self.passed_on.saturating_add(1), known, ..*self }
    }

    pub(super) fn query(&self) -> String {
        let mut query = form_urlencoded::Serializer::new(String::new());
        query.append_pair("address", &self.address.to_string());
        query.append_pair("passed", &self.passed_on.to_string());
        for (name, time) in [("timeout", self.timeout), ("settle", self.settle), ("min", self.min)]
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

    fn parse(query: &str) -> Result<Hook, String> {
        Hook::parse(query, [10, 0, 0, 1].into()).map_err(|error| error.to_string())
    }

    #[test]
    fn a_long_minimum_raises_the_default_timeout_but_not_a_given_one() {
        let timeout = |query| parse(query).unwrap().timeout.as_secs();
        assert_eq!(["", "min=5s", "min=1m", "min=1m&timeout=2s"].map(timeout), [25, 25, 60, 2]);
    }

    #[test]
    fn what_is_left_of_a_hook_can_be_asked_again() {
        let hook = parse("address=fd00::1&port=80&flows=closed&min=2s").unwrap();
        let known = Vec::from_iter(Question::parse("7,shop/web,[fd00::1]:80"));
        let rest = hook.after(Duration::from_secs(3), known);
        assert_eq!(rest.known.len(), 1);
        assert_eq!([rest.timeout, rest.settle, rest.min].map(|it| it.as_secs()), [22, 7, 0]);
        assert_eq!(parse(&rest.query()), Ok(rest));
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
