//! The answer of `sluice doctor`: what would keep Service traffic from flowing on a node.

use serde::{Deserialize, Serialize};

use crate::open_enum::open_enum;
use crate::text::{Style, ToText, printable};

/// An error that keeps its problem and its remedy apart, so that a [`Finding`] can show each.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{problem}; {remedy}")]
pub struct Diagnosis {
    /// What is wrong.
    pub problem: String,
    /// What the operator can do about it.
    pub remedy: String,
}

impl Diagnosis {
    /// Both texts start in lower case and have no full stop.
    pub fn new(problem: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { problem: problem.into(), remedy: remedy.into() }
    }
}

/// The results of all checks on one node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    /// A check may have several findings.
    pub findings: Vec<Finding>,
}

/// One result of a check.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Finding {
    /// What was checked.
    pub check: Check,
    /// How serious the result is.
    pub status: Severity,
    /// What was found.
    pub message: String,
    /// What to do about it. A check that has passed has no remedy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remedy: Option<String>,
}

open_enum! {
    /// How serious a [`Finding`] is.
    Severity {
        /// The check has passed.
        Ok = "ok",
        /// Some traffic may fail, or the check could not be made.
        Warning = "warning",
        /// Traffic will fail.
        Failure = "failure",
    }
}

open_enum! {
    /// The subject of a [`Finding`].
    Check {
        /// Access to nftables.
        Privileges = "privileges",
        /// The kernel features that the rules need.
        Kernel = "kernel",
        /// Whether failover can retry connections and eject endpoints.
        Failover = "failover",
        /// Whether session affinity has met its limit on clients.
        Affinity = "affinity",
        /// What takes the place of the IPVS scheduler.
        Scheduler = "scheduler",
        /// Chains of other programs that drop by default.
        Firewall = "firewall",
        /// What kube-proxy has left on the node.
        Leftovers = "leftovers",
        /// IP forwarding.
        Forwarding = "forwarding",
        /// Whether bridged traffic passes netfilter.
        Bridges = "bridges",
        /// How full the conntrack table is.
        Conntrack = "conntrack",
        /// The API server or the manifests.
        Source = "source",
        /// The drain gates of the other nodes.
        Peers = "peers",
    }
}

impl Check {
    /// The check has passed.
    pub fn ok(self, message: impl Into<String>) -> Finding {
        Finding { check: self, status: Severity::Ok, message: message.into(), remedy: None }
    }

    /// The check has found something that may break some traffic.
    pub fn warning(self, problem: impl Into<String>, remedy: impl Into<String>) -> Finding {
        Finding { status: Severity::Warning, remedy: Some(remedy.into()), ..self.ok(problem) }
    }

    /// The check has found something that breaks traffic.
    pub fn failure(self, problem: impl Into<String>, remedy: impl Into<String>) -> Finding {
        Finding { status: Severity::Failure, ..self.warning(problem, remedy) }
    }
}

impl Report {
    /// Counts the findings that are failures.
    pub fn failures(&self) -> usize {
        self.findings.iter().filter(|it| it.status == Severity::Failure).count()
    }
}

impl ToText for Report {
    fn to_text(&self, coloured: bool) -> String {
        let mut text = String::new();
        for Finding { check, status, message, remedy } in &self.findings {
            let style = match status {
                Severity::Ok => Style::Good,
                Severity::Warning | Severity::Other(_) => Style::Warning,
                Severity::Failure => Style::Bad,
            };
            let status = style.paint(format!("{status:7}"), coloured);
            text += &format!("{status}  {:10}  {}\n", printable(check), printable(message));
            if let Some(remedy) = remedy {
                text += &format!("{:21}remedy: {}\n", "", printable(remedy));
            }
        }
        text
    }
}
