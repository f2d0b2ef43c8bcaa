//! The findings, and how they are printed. The JSON's names are a promise to scripts.

use serde::{Serialize, Serializer};

#[derive(Serialize)]
pub(super) struct Report {
    pub(super) findings: Vec<Finding>,
}

#[derive(Serialize)]
pub(super) struct Finding {
    check: Check,
    pub(super) status: Status,
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    remedy: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Status {
    Ok,
    Warning,
    Failure,
}

#[derive(Clone, Copy)]
pub(super) enum Check {
    Privileges,
    Kernel,
    Firewall,
    Leftovers,
    Forwarding,
    Bridges,
    Conntrack,
    Source,
    Peers,
}

impl Check {
    fn name(self) -> &'static str {
        match self {
            Self::Privileges => "privileges",
            Self::Kernel => "kernel",
            Self::Firewall => "firewall",
            Self::Leftovers => "leftovers",
            Self::Forwarding => "forwarding",
            Self::Bridges => "bridges",
            Self::Conntrack => "conntrack",
            Self::Source => "source",
            Self::Peers => "peers",
        }
    }

    pub(super) fn ok(self, message: impl Into<String>) -> Finding {
        Finding { check: self, status: Status::Ok, message: message.into(), remedy: None }
    }

    pub(super) fn warning(self, message: impl Into<String>, remedy: impl Into<String>) -> Finding {
        Finding { status: Status::Warning, remedy: Some(remedy.into()), ..self.ok(message) }
    }

    pub(super) fn failure(self, message: impl Into<String>, remedy: impl Into<String>) -> Finding {
        Finding { status: Status::Failure, ..self.warning(message, remedy) }
    }

    /// sluice's errors give their remedy after a semicolon. `remedy` is for those that have none.
    pub(super) fn failure_from(self, error: &anyhow::Error, remedy: &str) -> Finding {
        let text = format!("{error:#}");
        let (message, remedy) = text.split_once("; ").unwrap_or((&text, remedy));
        self.failure(message, remedy)
    }

    /// A check that could not be made has not passed.
    pub(super) fn unknown(self, error: &anyhow::Error) -> Finding {
        self.warning(format!("cannot tell: {error:#}"), "run as root in the node's own network")
    }
}

impl Serialize for Check {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

impl Report {
    pub(super) fn text(&self, is_coloured: bool) -> String {
        // Names come from the cluster and from other programs, and must not steer a terminal.
        let plain = |text: &str| text.replace(char::is_control, " ");
        let mut text = String::new();
        for Finding { check, status, message, remedy } in &self.findings {
            let (label, colour) = match status {
                Status::Ok => ("ok     ", 32),
                Status::Warning => ("warning", 33),
                Status::Failure => ("failure", 31),
            };
            let label =
                if is_coloured { format!("\x1b[{colour}m{label}\x1b[0m") } else { label.into() };
            text += &format!("{label}  {:10}  {}\n", check.name(), plain(message));
            if let Some(remedy) = remedy {
                text += &format!("{:21}remedy: {}\n", "", plain(remedy));
            }
        }
        text
    }
}
