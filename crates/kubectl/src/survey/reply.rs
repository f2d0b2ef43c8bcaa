//! Asks one node, and tells what its output means.

use jiff::Timestamp;
use serde::Serialize;
use serde_json::Value;

use super::Answer;
use super::pods::ProxyPod;
use crate::api::{Api, Error, Output};
use crate::words::Predicate;

const PROGRAM: &str = "/usr/bin/sluice";
const MAX_PROBLEM_CHARS: usize = 500;

#[derive(Debug, Serialize)]
#[serde(bound = "")]
pub(super) struct NodeReply<A> {
    pub(super) node: String,
    /// `namespace/name`.
    pub(super) pod: Option<String>,
    #[serde(flatten)]
    pub(super) reply: Reply<A>,
}

#[derive(Debug, Serialize)]
#[serde(tag = "outcome", rename_all = "camelCase", bound = "")]
pub(super) enum Reply<A> {
    Answered {
        /// As the node gave it, with the fields that this version does not know.
        answer: Value,
        #[serde(skip)]
        parsed: A,
    },
    /// sluice has run, and has printed an error or something that this version cannot read.
    Failed {
        problem: String,
    },
    /// The pod does not run, or cannot be reached.
    Unanswered {
        problem: String,
    },
    /// The user may not run a command in the pod.
    Forbidden {
        problem: String,
    },
    /// The pod's image has no sluice.
    KubeProxy,
    NoPod,
}

pub(super) async fn ask<A: Answer>(
    api: &Api,
    node: String,
    pod: Option<ProxyPod>,
    question: &[String],
) -> NodeReply<A> {
    let Some(ProxyPod { namespace, name, container, stopped, .. }) = pod else {
        return NodeReply { node, pod: None, reply: Reply::NoPod };
    };
    let command = [&[PROGRAM.to_owned()], question, &["--output=json".to_owned()]].concat();
    let reply = match stopped {
        Some(reason) => Reply::Unanswered {
            problem: format!("the pod {namespace}/{name} is not running ({reason})"),
        },
        None => match api.exec(&namespace, &name, &container, &command).await {
            Ok(output) => Reply::of(output),
            // The pod's name is left out, so that the refusals of all nodes are equal.
            Err(Error::Forbidden(message)) => Reply::Forbidden {
                problem: format!(
                    "{}; you need the verbs get and create on pods/exec in {namespace}",
                    message.replace(&format!(" {name:?}"), "")
                ),
            },
            Err(error) => Reply::Unanswered { problem: error.to_string() },
        },
    };
    NodeReply { node, pod: Some(format!("{namespace}/{name}")), reply }
}

impl<A: Answer> Reply<A> {
    pub(super) fn of(Output { stdout, stderr, failure }: Output) -> Self {
        // `doctor` and `explain` print their answer even when they exit with 1.
        if let Ok(answer @ Value::Object(_)) = serde_json::from_str(&stdout) {
            return match A::deserialize(&answer) {
                Ok(parsed) => Self::Answered { answer, parsed },
                Err(error) => Self::Failed {
                    problem: format!(
                        "cannot read the answer: {error}; use the plugin of the node's version"
                    ),
                },
            };
        }
        // Container runtimes differ in their words for a missing program, and in where they put them.
        let failure = failure.unwrap_or_else(|| "the command printed no JSON".to_owned());
        let is_missing = |text: &&String| {
            let text = text.to_lowercase();
            text.contains(PROGRAM) && (text.contains("no such file") || text.contains("not found"))
        };
        if [&failure, &stderr, &stdout].iter().any(is_missing) {
            return Self::KubeProxy;
        }
        // sluice's last words begin with its name. The usage follows the error for an unknown flag.
        let error = |line: &'_ str| {
            line.strip_prefix("sluice: ").or(line.strip_prefix("error: ")).map(str::to_owned)
        };
        let last_line = stderr.lines().rfind(|it| !it.trim().is_empty()).map(str::to_owned);
        let shorten = |text: String| text.chars().take(MAX_PROBLEM_CHARS).collect();
        match stderr.lines().rev().find_map(error).or(last_line) {
            Some(problem) => Self::Failed { problem: shorten(problem) },
            None => Self::Unanswered { problem: shorten(failure) },
        }
    }

    pub(super) fn is_bad(&self, now: Timestamp) -> bool {
        match self {
            Self::Answered { parsed, .. } => parsed.is_bad(now),
            Self::Failed { .. } | Self::Unanswered { .. } => true,
            Self::Forbidden { .. } | Self::KubeProxy | Self::NoPod => false,
        }
    }

    pub(super) fn problem(&self) -> Option<&str> {
        match self {
            Self::Failed { problem }
            | Self::Unanswered { problem }
            | Self::Forbidden { problem } => Some(problem),
            Self::Answered { .. } | Self::KubeProxy | Self::NoPod => None,
        }
    }

    pub(super) fn remarks(&self, now: Timestamp) -> Vec<Predicate> {
        vec![match self {
            Self::Answered { parsed, .. } => return parsed.remarks(now),
            Self::Failed { .. } => Predicate::new("reports", "report", "an error"),
            Self::Unanswered { .. } => Predicate::new("does", "do", "not answer"),
            Self::Forbidden { .. } => Predicate::new("may", "may", "not be asked"),
            Self::KubeProxy => Predicate::new("runs", "run", "kube-proxy"),
            Self::NoPod => Predicate::has("no pod of sluice or kube-proxy"),
        }]
    }
}
