//! Compares the nodes' answers to `status`.

use std::collections::BTreeSet;

use jiff::Timestamp;
use sluice_status::explain::Policy;
use sluice_status::failover::Ejection;
use sluice_status::status::Status;

use super::Answer;
use crate::words::{Predicate, count, list};

/// A node that is behind for less than this is only applying a change.
const USUAL_DELAY_SECONDS: i64 = 5;

impl Answer for Status {
    fn comparable(mut self) -> Self {
        if let Some(daemon) = &mut self.daemon {
            daemon.last_sync = None;
            daemon.behind_since = None;
        }
        // It is usual for a node to have no endpoint of its own for a Service with a Local policy.
        self.without_endpoints.retain(|it| it.policy != Policy::Local);
        self.ejected.iter_mut().for_each(|it| forget_times(&mut it.ejection));
        self
    }

    fn remarks(&self, now: Timestamp) -> Vec<Predicate> {
        let mut remarks = Vec::new();
        if let Some(daemon) = &self.daemon {
            if !daemon.in_sync {
                remarks.push(Predicate::is(match seconds_behind(self, now) {
                    Some(seconds) => format!("{seconds} s behind"),
                    None => "not in sync".to_owned(),
                }));
            }
            if daemon.standing_by {
                remarks.push(Predicate::is("between two instances of sluice"));
            }
            if daemon.refused_services > 0 {
                let services = count(daemon.refused_services, "Service");
                remarks.push(Predicate::has(format!("{services} whose rules the kernel refuses")));
            }
            if daemon.failover_problem.is_some() {
                remarks.push(Predicate::has("a problem with failover"));
            }
            if daemon.held_gates > 0 {
                remarks
                    .push(Predicate::is(format!("draining {}", count(daemon.held_gates, "pod"))));
            }
        }
        let ejected = BTreeSet::from_iter(self.ejected.iter().map(|it| it.address.ip()));
        if !ejected.is_empty() {
            remarks.push(Predicate::has(format!("ejected {}", list(&Vec::from_iter(ejected)))));
        }
        if !self.problems.is_empty() {
            let problems = count(self.problems.len(), "problem");
            remarks.push(Predicate::new("reports", "report", format!("{problems} with objects")));
        }
        remarks
    }

    fn is_bad(&self, now: Timestamp) -> bool {
        let is_late = seconds_behind(self, now).is_none_or(|it| it >= USUAL_DELAY_SECONDS);
        self.daemon.as_ref().is_none_or(|it| it.refused_services > 0 || (!it.in_sync && is_late))
    }
}

/// The node's clock may be ahead of ours.
fn seconds_behind(status: &Status, now: Timestamp) -> Option<i64> {
    Some(now.duration_since(status.daemon.as_ref()?.behind_since?).as_secs().max(0))
}

/// Each node ejects by itself, and so at its own time.
pub(super) fn forget_times(ejection: &mut Ejection) {
    (ejection.since, ejection.not_before, ejection.until) = (Timestamp::UNIX_EPOCH, None, None);
}
