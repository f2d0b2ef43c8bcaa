//! Puts one question to sluice on every node, and folds the answers that are equal.

mod doctor;
mod explain;
mod pods;
mod reply;
mod status;
mod text;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, IsTerminal};
use std::num::NonZeroUsize;

use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sluice_status::ToText;

use self::reply::{NodeReply, Reply};
use crate::api::Api;
use crate::arguments::Scope;
use crate::words::{Predicate, count};
use crate::{Exit, Outcome};

/// What sluice prints for one of its commands.
pub(crate) trait Answer: Clone + Serialize + DeserializeOwned + ToText {
    /// The default of `--parallel`.
    const PARALLEL: usize = 64;

    /// Removes what differs between nodes that agree, such as times.
    fn comparable(self) -> Self;

    /// What needs attention on the node, for the summary.
    fn remarks(&self, now: Timestamp) -> Vec<Predicate>;

    /// Whether it makes the command fail.
    fn is_bad(&self, now: Timestamp) -> bool;

    /// The answers of all nodes as text.
    fn details(groups: &[Group<Self>], coloured: bool) -> String {
        text::each_group(groups, coloured)
    }
}

/// Nodes whose answers are equal.
#[derive(Debug, Serialize)]
#[serde(transparent, bound = "")]
pub(crate) struct Group<A> {
    nodes: Vec<String>,
    /// The answer of the first node.
    #[serde(skip)]
    answer: A,
    #[serde(skip)]
    is_bad: bool,
}

#[derive(Debug, Serialize)]
#[serde(bound = "")]
pub(crate) struct Survey<A> {
    ok: bool,
    summary: String,
    /// The largest comes first.
    groups: Vec<Group<A>>,
    nodes: Vec<NodeReply<A>>,
    /// What the search for pods could not cover.
    notes: Vec<String>,
    #[serde(skip)]
    exit: Exit,
}

/// Runs `sluice QUESTION` on the nodes of `scope`.
pub(crate) async fn run<A: Answer>(
    api: &Api,
    scope: &Scope,
    namespace: Option<&str>,
    question: &[String],
) -> anyhow::Result<Survey<A>> {
    let found = pods::find(api, scope, scope.proxy_namespace.as_deref().or(namespace)).await?;
    let total = found.nodes.len();
    let mut pending = stream::iter(found.nodes)
        .map(|(node, pod)| reply::ask(api, node, pod, question))
        .buffer_unordered(scope.parallel.map_or(A::PARALLEL, NonZeroUsize::get));
    let (mut replies, is_terminal) = (Vec::new(), io::stderr().is_terminal());
    let progress = |done| format!("Asking {}: {done} done", count(total, "node"));
    if !is_terminal {
        eprintln!("Asking {}", count(total, "node"));
    }
    loop {
        if is_terminal {
            eprint!("\r{}", progress(replies.len()));
        }
        let Some(reply) = pending.next().await else { break };
        replies.push(reply);
    }
    if is_terminal {
        eprint!("\r{:1$}\r", "", progress(total).len());
    }
    Ok(Survey::new(replies, found.notes, Timestamp::now()))
}

impl<A: Answer> Survey<A> {
    fn new(mut nodes: Vec<NodeReply<A>>, notes: Vec<String>, now: Timestamp) -> Self {
        nodes.sort_by(|a, b| a.node.cmp(&b.node));
        let groups = fold(&nodes, now);
        let exit = if nodes.iter().any(|it| it.reply.is_bad(now)) {
            Exit::Bad
        } else if nodes.iter().any(|it| matches!(it.reply, Reply::Forbidden { .. })) {
            Exit::Unknown
        } else if groups.is_empty() {
            Exit::Bad
        } else {
            Exit::Good
        };
        let summary = summarise(&groups, &nodes, now);
        Self { ok: exit == Exit::Good, summary, groups, nodes, notes, exit }
    }
}

impl<A: Answer> Outcome for Survey<A> {
    fn exit(&self) -> Exit {
        self.exit
    }
}

fn fold<A: Answer>(nodes: &[NodeReply<A>], now: Timestamp) -> Vec<Group<A>> {
    let mut groups = BTreeMap::new();
    for NodeReply { node, reply, .. } in nodes {
        let Reply::Answered { parsed, .. } = reply else { continue };
        // Fields that only a newer node has are gone by now, so they set no node apart.
        let key = serde_json::json!(parsed.clone().comparable()).to_string();
        let is_bad = parsed.is_bad(now);
        let new = || Group { nodes: Vec::new(), answer: parsed.clone(), is_bad };
        groups.entry((key, is_bad)).or_insert_with(new).nodes.push(node.clone());
    }
    let mut groups = Vec::from_iter(groups.into_values());
    groups.sort_by_cached_key(|it| (Reverse(it.nodes.len()), it.is_bad, it.nodes.clone()));
    groups
}

fn summarise<A: Answer>(groups: &[Group<A>], nodes: &[NodeReply<A>], now: Timestamp) -> String {
    const MAX_REMARKS: usize = 8;
    let answered: usize = groups.iter().map(|it| it.nodes.len()).sum();
    let mut parts = vec![match groups.first().map(|it| it.nodes.len()) {
        None => "no node has an answer".to_owned(),
        Some(1) if answered == 1 => "1 node has answered".to_owned(),
        Some(1) => format!("{answered} nodes give different answers"),
        Some(most) => format!("{most} nodes agree"),
    }];
    let majority = groups.first().filter(|it| it.nodes.len() > 1);
    let usual = majority.map(|it| it.answer.remarks(now)).unwrap_or_default();
    let mut remarks = BTreeMap::<Predicate, Vec<&NodeReply<A>>>::new();
    for it in nodes {
        let mut its = it.reply.remarks(now);
        let is_apart = majority.is_some_and(|most| most.nodes.binary_search(&it.node).is_err());
        if is_apart && its.iter().all(|remark| usual.contains(remark)) {
            its.push(Predicate::has("another answer"));
        }
        its.into_iter().for_each(|remark| remarks.entry(remark).or_default().push(it));
    }
    // The end of a long summary is cut, so the nodes that fail come first, and those without sluice last.
    let mut remarks = Vec::from_iter(remarks);
    remarks.sort_by_cached_key(|(_, nodes)| {
        let is_bad = nodes.iter().any(|it| it.reply.is_bad(now));
        let lacks_sluice = matches!(nodes[0].reply, Reply::KubeProxy | Reply::NoPod);
        (!is_bad, lacks_sluice, nodes[0].node.clone())
    });
    for (remark, nodes) in remarks.iter().take(MAX_REMARKS) {
        parts.push(remark.of(&Vec::from_iter(nodes.iter().map(|it| &it.node))));
    }
    if remarks.len() > MAX_REMARKS {
        parts.push(format!("and {} more", remarks.len() - MAX_REMARKS));
    }
    parts.join("; ")
}

#[cfg(test)]
mod tests;
