//! Compares the nodes' answers to `doctor`.

use jiff::Timestamp;
use sluice_status::ToText;
use sluice_status::doctor::{Finding, Report, Severity};

use super::{Answer, Group};
use crate::words::{Predicate, count, list};

impl Answer for Report {
    /// Each node lists all Services and EndpointSlices for it.
    const PARALLEL: usize = 8;

    /// The message of a check that has passed holds the node's own figures.
    fn comparable(mut self) -> Self {
        self.findings.retain(|it| it.status != Severity::Ok);
        self
    }

    fn remarks(&self, _: Timestamp) -> Vec<Predicate> {
        let remark = |Finding { check, status, .. }: &Finding| match status {
            Severity::Ok => None,
            Severity::Failure => {
                Some(Predicate::new("fails", "fail", format!("the {check} check")))
            }
            _ => Some(Predicate::has(format!("a warning from the {check} check"))),
        };
        let mut remarks = Vec::from_iter(self.findings.iter().filter_map(remark));
        remarks.sort();
        remarks.dedup();
        remarks
    }

    fn is_bad(&self, _: Timestamp) -> bool {
        self.failures() > 0
    }

    /// One line for each distinct finding, with the nodes that have it.
    fn details(groups: &[Group<Self>], coloured: bool) -> String {
        let mut distinct = Vec::<(Finding, Vec<&str>)>::new();
        for Group { nodes, answer, .. } in groups {
            for finding in &answer.findings {
                let mut finding = finding.clone();
                if finding.status == Severity::Ok {
                    finding.message.clear();
                }
                let nodes = nodes.iter().map(String::as_str);
                match distinct.iter_mut().find(|it| it.0 == finding) {
                    Some((_, known)) => known.extend(nodes),
                    None => distinct.push((finding, nodes.collect())),
                }
            }
        }
        distinct.sort_by_key(|(it, _)| (it.status != Severity::Ok, it.status == Severity::Failure));
        let findings = distinct.into_iter().map(|(finding, mut nodes)| {
            nodes.sort_unstable();
            nodes.dedup();
            let message = match finding.status {
                Severity::Ok => format!("passed on {}", count(nodes.len(), "node")),
                _ => format!("{}: {}", list(&nodes), finding.message),
            };
            Finding { message, ..finding }
        });
        Report { findings: findings.collect() }.to_text(coloured)
    }
}
