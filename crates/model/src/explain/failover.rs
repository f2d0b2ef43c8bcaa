//! Puts what failover has observed into the terms of an answer.

use std::time::Instant;

use jiff::Timestamp;
use sluice_status::failover::{self as answer, Failover};

use crate::{FailureCause, Health, Plan, PortPlan};

/// One moment on both clocks. Failover keeps its times on the first, and answers use the second.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    /// The monotonic clock.
    pub instant: Instant,
    /// The wall clock.
    pub timestamp: Timestamp,
}

impl Now {
    fn timestamp_of(self, instant: Instant) -> Timestamp {
        let timestamp = match instant.checked_duration_since(self.instant) {
            Some(ahead) => self.timestamp.checked_add(ahead),
            None => self.timestamp.checked_sub(self.instant - instant),
        };
        timestamp.unwrap_or(self.timestamp)
    }
}

/// The ejection of an endpoint that has this health, if it is ejected.
pub fn ejection(health: Health, now: Now) -> Option<answer::Ejection> {
    let ejection = health.ejection()?;
    Some(answer::Ejection {
        cause: ejection.cause.into(),
        since: now.timestamp_of(ejection.since),
        not_before: (ejection.not_before > now.instant)
            .then(|| now.timestamp_of(ejection.not_before)),
        until: matches!(health, Health::Ejected(_)).then(|| now.timestamp_of(ejection.until)),
    })
}

pub(super) fn state(plan: &Plan, port: &PortPlan) -> Failover {
    if port.has_failover {
        Failover::On
    } else if !plan.host().failover {
        Failover::OffForNode
    } else if plan.service.declines_failover {
        Failover::OffForService
    } else {
        Failover::OffForProtocol
    }
}

impl From<FailureCause> for answer::FailureCause {
    fn from(cause: FailureCause) -> Self {
        match cause {
            FailureCause::Refused => Self::Refused,
            FailureCause::Unreachable => Self::Unreachable,
            FailureCause::Unanswered => Self::Unanswered,
        }
    }
}
