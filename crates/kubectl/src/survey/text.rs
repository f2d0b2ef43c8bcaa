//! A survey as text.

use std::collections::BTreeMap;

use sluice_status::{Style, ToText, printable};

use super::{Answer, Group, Survey};
use crate::words::{count, list};

/// Under a Local traffic policy every node may have an answer of its own.
const MAX_GROUPS: usize = 6;

impl<A: Answer> ToText for Survey<A> {
    fn to_text(&self, coloured: bool) -> String {
        let mut problems = BTreeMap::<&str, Vec<&str>>::new();
        for it in &self.nodes {
            if let Some(problem) = it.reply.problem() {
                problems.entry(problem).or_default().push(&it.node);
            }
        }
        // Each node that does not answer is named, however many there are.
        let problems = problems.iter().map(|(problem, nodes)| {
            let nodes = Style::Bad.paint(nodes.join(", "), coloured);
            format!("{nodes}: {}\n", printable(problem))
        });
        let notes = self.notes.iter().map(|note| format!("Note: {}\n", printable(note)));
        let style = if self.ok { Style::Good } else { Style::Bad };
        let mut sections = vec![
            A::details(&self.groups, coloured),
            problems.chain(notes).collect(),
            style.paint(&self.summary, coloured) + "\n",
        ];
        sections.retain(|it| !it.is_empty());
        sections.join("\n")
    }
}

pub(super) fn each_group<A: Answer>(groups: &[Group<A>], coloured: bool) -> String {
    // A bad answer is not left out in favour of a good one.
    let mut groups = Vec::from_iter(groups);
    if let Some(smaller) = groups.get_mut(1..) {
        smaller.sort_by_key(|it| !it.is_bad);
    }
    let rest = groups.split_off(MAX_GROUPS.min(groups.len()));
    let mut sections = Vec::from_iter(groups.iter().map(|Group { nodes, answer, .. }| {
        let heading = match &nodes[..] {
            [first, _, ..] => format!("{} (as {first} answers)", list(nodes)),
            _ => list(nodes),
        };
        let text = answer.to_text(coloured);
        let lines = text.lines().map(|line| format!("  {line}").trim_end().to_owned() + "\n");
        Style::Bold.paint(heading, coloured) + "\n" + &String::from_iter(lines)
    }));
    if !rest.is_empty() {
        let nodes = Vec::from_iter(rest.iter().flat_map(|it| &it.nodes));
        sections.push(format!(
            "Left out: {}, from {}. Use --node or -o json to see them.\n",
            count(rest.len(), "other answer"),
            printable(list(&nodes))
        ));
    }
    sections.join("\n")
}
