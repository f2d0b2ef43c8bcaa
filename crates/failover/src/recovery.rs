//! How long an endpoint stays ejected.
//!
//! A TCP endpoint returns when it answers this node's probes. UDP cannot be probed, and a policy may
//! deny the node, so an endpoint is also given a trial: a real connection, of which the rules
//! report the first packet.

use std::time::{Duration, Instant};

use sluice_model::{Ejection, FailureCause};

use crate::ejection::TCP_WAIT;
use crate::port::{Context, Episode, FLAP_WINDOW, Port, Record, State};
use crate::{Action, Failure};

/// The least time out after one flap. It doubles with each further one.
const FLAP_PENALTY: Duration = Duration::from_secs(10);
const LONGEST_PENALTY: Duration = Duration::from_secs(300);
/// The time to the first trial. It grows by as much after each failed one, up to the longest.
const TRIAL_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_TRIAL_PAUSE: Duration = Duration::from_secs(15);
/// Where probes work, a trial is needed only in case a policy has changed.
const TRUSTED_TRIAL_PAUSE: Duration = Duration::from_secs(60);
/// A trial that no connection comes to ends as a success.
const TRIAL_TIMEOUT: Duration = Duration::from_secs(30);
const UDP_TRIAL_WAIT: Duration = Duration::from_millis(2100);
/// An ejection that is older than another by more than this has a cause of its own.
const SAME_OUTAGE: Duration = Duration::from_secs(30);
/// So many probes in a row must be answered.
const ANSWERS: u32 = 2;
const CHECK_PERIOD: Duration = Duration::from_millis(500);
const TRIAL_CHECK_PERIOD: Duration = Duration::from_millis(100);

impl Port {
    pub(crate) fn eject(
        &mut self,
        record: &mut Record,
        cause: FailureCause,
        trusts_probes: bool,
        context: &mut Context<'_>,
    ) {
        let now = context.now;
        let is_flap = record.returned_at.is_some_and(|it| now < it + FLAP_WINDOW);
        record.flaps = if is_flap { record.flaps + 1 } else { 0 };
        let doublings = record.flaps.checked_sub(1);
        let penalty = doublings.map(|it| FLAP_PENALTY.saturating_mul(2_u32.saturating_pow(it)));
        let not_before = now + penalty.unwrap_or_default().min(LONGEST_PENALTY);
        let ejection = Ejection { cause, since: now, not_before, until: now };
        record.last_answer = None;
        Episode { ejection, trusts_probes, answers: 0, failed_trials: 0 }.await_trial(record, now);
        context.actions.push_back(Action::Ejected(self.id.clone(), record.member.backend, cause));
    }

    /// Takes in a report about an endpoint that has not returned yet.
    pub(crate) fn follow_trial(
        &mut self,
        record: &mut Record,
        failure: &Failure,
        context: &mut Context<'_>,
    ) {
        let now = context.now;
        match record.state {
            State::OnTrial(episode, _) | State::AwaitingTrial(episode, _)
                if failure.cause != FailureCause::Unanswered =>
            {
                episode.fail_trial(record, now);
            }
            State::OnTrial(episode, _) => {
                let wait = if self.is_tcp() { TCP_WAIT } else { UDP_TRIAL_WAIT };
                record.state = State::AwaitingTrial(episode, now + wait);
                self.recover(record, context);
            }
            _ => {}
        }
    }

    /// Takes an ejected endpoint back, or moves its trial on.
    pub(crate) fn recover(&mut self, record: &mut Record, context: &mut Context<'_>) {
        let (now, answer) = (context.now, self.read_answer(record.member.backend, context));
        let (State::Ejected(episode)
        | State::OnTrial(episode, _)
        | State::AwaitingTrial(episode, _)) = &mut record.state
        else {
            return;
        };
        // A refusal ejects before the siblings have answered their probes.
        if !episode.trusts_probes && self.last_remote_probe >= Some(episode.ejection.since) {
            episode.trusts_probes = true;
            let trial_at = episode.ejection.since + TRUSTED_TRIAL_PAUSE;
            episode.ejection.until = episode.ejection.until.max(trial_at);
        }
        let Ejection { since, not_before, until, .. } = episode.ejection;
        // It gets clients only in a trial, or when all the others are ejected too.
        if answer > Some(since + Duration::from_millis(10)) {
            (episode.answers, record.last_answer) = (ANSWERS, answer);
        }
        let episode = *episode;
        let is_only_hope = || {
            let others = self.records.values().filter(|it| matches!(it.state, State::Ejected(_)));
            episode.answers > 0 && others.count() + 1 >= self.members.len()
        };
        let has_recovered = episode.answers >= ANSWERS && not_before <= now || is_only_hope();
        match record.state {
            _ if has_recovered => {
                if !record.member.is_local && episode.ejection.cause != FailureCause::Refused {
                    *context.ended_outage = Some(since);
                }
                self.take_back(record, context);
            }
            State::OnTrial(_, began) if began + TRIAL_TIMEOUT <= now => {
                self.take_back(record, context)
            }
            State::AwaitingTrial(_, deadline) if deadline <= now => episode.fail_trial(record, now),
            State::AwaitingTrial(..) => record.wake_at = now + TRIAL_CHECK_PERIOD,
            _ => {
                if matches!(record.state, State::Ejected(_)) && until <= now {
                    record.state = State::OnTrial(episode, now);
                }
                self.probe(record, probe_pause(episode, now), context);
                record.wake_at = now + CHECK_PERIOD;
            }
        }
    }

    /// An endpoint on another node, ejected at `since`, is reachable again. Those that became
    /// unreachable with it may have had the same cause, such as this node's own network, so they are
    /// tried at once.
    pub(crate) fn end_outage(&mut self, since: Instant, now: Instant) {
        for record in self.records.values_mut().filter(|it| !it.member.is_local) {
            let State::Ejected(Episode { ejection, trusts_probes, .. }) = &mut record.state else {
                continue;
            };
            if ejection.cause != FailureCause::Refused && since <= ejection.since + SAME_OUTAGE {
                if !*trusts_probes {
                    ejection.until = ejection.not_before.max(now);
                }
                (record.next_probe, record.wake_at, self.wake_at) = (now, now, Some(now));
            }
        }
    }

    fn take_back(&self, record: &mut Record, context: &mut Context<'_>) {
        record.returned_at = Some(context.now);
        record.set_healthy(context.now);
        context.actions.push_back(Action::Returned(self.id.clone(), record.member.backend));
    }
}

impl Episode {
    fn fail_trial(self, record: &mut Record, now: Instant) {
        Self { answers: 0, failed_trials: self.failed_trials.saturating_add(1), ..self }
            .await_trial(record, now);
    }

    fn await_trial(mut self, record: &mut Record, now: Instant) {
        let pause = match self.trusts_probes {
            true => TRUSTED_TRIAL_PAUSE,
            false => TRIAL_PAUSE
                .saturating_mul(self.failed_trials.saturating_add(1))
                .min(LONGEST_TRIAL_PAUSE),
        };
        self.ejection.until = self.ejection.not_before.max(now + pause);
        (record.state, record.next_probe, record.wake_at) =
            (State::Ejected(self), now, now + CHECK_PERIOD);
    }
}

/// Every node that has met the endpoint probes it, so a long outage is probed less often.
fn probe_pause(episode: Episode, now: Instant) -> Duration {
    match now.duration_since(episode.ejection.since).as_secs() {
        ..10 => Duration::from_secs(1),
        10..60 => Duration::from_secs(2),
        _ => Duration::from_secs(5),
    }
}
