//! The findings of a preflight, and its verdict.

use std::fmt::Display;

use serde::Serialize;
use sluice_status::{Style, ToText, printable};

use crate::api::Error;
use crate::words::count;
use crate::{Exit, Outcome};

/// The text shows this many findings of one check and severity. JSON has them all.
const MAX_ALIKE: usize = 20;

#[derive(Debug, Serialize)]
pub(crate) struct Report {
    pub(super) findings: Vec<Finding>,
    pub(super) verdict: Verdict,
    /// The command to run next.
    pub(super) next: String,
    /// The command that takes `next` back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) undo: Option<String>,
}

#[derive(Debug, Serialize)]
pub(super) struct Finding {
    pub(super) check: Check,
    pub(super) status: Severity,
    pub(super) message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) remedy: Option<String>,
    /// All the objects, of which the message may name only the first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) objects: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Check {
    DaemonSet,
    Settings,
    Nodes,
    Services,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Severity {
    Ok,
    /// A difference that needs no action.
    Note,
    /// A difference that may matter.
    Warning,
    /// Something could not be found or read.
    Unchecked,
    /// sluice would not start, or traffic that flows now would stop.
    Failure,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Verdict {
    Ready,
    Incomplete,
    Blocked,
}

impl Check {
    pub(super) fn ok(self, message: impl Into<String>) -> Finding {
        let message = message.into();
        Finding { check: self, status: Severity::Ok, message, remedy: None, objects: Vec::new() }
    }

    pub(super) fn note(self, message: impl Into<String>) -> Finding {
        Finding { status: Severity::Note, ..self.ok(message) }
    }

    pub(super) fn warning(self, problem: impl Into<String>, remedy: impl Into<String>) -> Finding {
        Finding { status: Severity::Warning, remedy: Some(remedy.into()), ..self.ok(problem) }
    }

    pub(super) fn unchecked(
        self,
        problem: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Finding {
        Finding { status: Severity::Unchecked, ..self.warning(problem, remedy) }
    }

    pub(super) fn failure(self, problem: impl Into<String>, remedy: impl Into<String>) -> Finding {
        Finding { status: Severity::Failure, ..self.warning(problem, remedy) }
    }

    pub(super) fn unreadable(self, what: impl Display, error: &Error) -> Finding {
        let remedy = match error {
            Error::Forbidden(_) => "ask for that permission, or run this as a user who has it",
            Error::NotFound(_) => "check the name and --namespace",
            Error::TimedOut(_) | Error::Other(_) => "check the API server, and run this again",
        };
        self.unchecked(format!("cannot read {what}: {error}"), remedy)
    }
}

impl Verdict {
    pub(super) fn of(findings: &[Finding]) -> Self {
        let any = |status| findings.iter().any(|it| it.status == status);
        match (any(Severity::Failure), any(Severity::Unchecked)) {
            (true, _) => Self::Blocked,
            (false, true) => Self::Incomplete,
            (false, false) => Self::Ready,
        }
    }
}

impl Outcome for Report {
    fn exit(&self) -> Exit {
        match self.verdict {
            Verdict::Ready => Exit::Good,
            Verdict::Blocked => Exit::Bad,
            Verdict::Incomplete => Exit::Unknown,
        }
    }
}

impl ToText for Report {
    fn to_text(&self, coloured: bool) -> String {
        let mut text = String::new();
        for alike in self.findings.chunk_by(|a, b| (a.check, a.status) == (b.check, b.status)) {
            for Finding { check, status, message, remedy, .. } in alike.iter().take(MAX_ALIKE) {
                let style = match status {
                    Severity::Ok => Style::Good,
                    Severity::Note => Style::Plain,
                    Severity::Warning | Severity::Unchecked => Style::Warning,
                    Severity::Failure => Style::Bad,
                };
                let status = style.paint(format!("{:9}", name(status)), coloured);
                text += &format!("{status}  {:9}  {}\n", name(check), printable(message));
                if let Some(remedy) = remedy {
                    text += &format!("{:22}remedy: {}\n", "", printable(remedy));
                }
            }
            if alike.len() > MAX_ALIKE {
                let more = alike.len() - MAX_ALIKE;
                text += &format!("{:22}and {more} more, which -o json lists\n", "");
            }
        }
        let total = |status, noun| {
            count(self.findings.iter().filter(|it| it.status == status).count(), noun)
        };
        let warnings = total(Severity::Warning, "warning");
        let (style, verdict, label) = match self.verdict {
            Verdict::Ready => (Style::Good, format!("ready for sluice, with {warnings}"), "Next"),
            Verdict::Incomplete => {
                let checks = total(Severity::Unchecked, "check");
                let verdict = format!("incomplete: {checks} could not be made, with {warnings}");
                (Style::Warning, verdict, "Follow the remedies, and then")
            }
            Verdict::Blocked => {
                let verdict = format!("blocked by {}", total(Severity::Failure, "failure"));
                (Style::Bad, verdict, "Follow the remedies, and then")
            }
        };
        text += &format!("\nVerdict: {}\n", style.paint(verdict, coloured));
        text += &format!("{label}:\n  {}\n", printable(&self.next));
        if let Some(undo) = &self.undo {
            text += &format!("The way back:\n  {}\n", printable(undo));
        }
        text
    }
}

/// A variant's name in JSON.
fn name(variant: &impl Serialize) -> String {
    serde_json::json!(variant).as_str().unwrap_or_default().to_owned()
}
