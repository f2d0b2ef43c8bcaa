//! When an endpoint is ejected.
//!
//! A report shows only that one client was failed, and a NetworkPolicy or a forged reset can cause
//! that. So any answer from the endpoint, to another client or to this node's own probe, clears it.
//! And unless it refuses the probe as it did a client that is known to be allowed, a sibling must
//! answer in its place.

use std::mem;
use std::time::{Duration, Instant};

use sluice_model::FailureCause::{Refused, Unanswered};
use sluice_model::{Backend, FailureCause};

use crate::Failure;
use crate::port::{Context, Port, Record, State, Suspicion};

/// From the first repeat of a SYN, which comes after a second. A handshake of 2 s is left alone, and
/// the repeat at 3 s goes elsewhere.
pub(crate) const TCP_WAIT: Duration = Duration::from_millis(1300);
/// The same, from a first SYN.
const PROBE_WAIT: Duration = Duration::from_millis(2300);
/// A datagram is reported only after a second without any answer, so this makes 3.1 s in all.
const UDP_SILENCE_WAIT: Duration = Duration::from_millis(2100);
const UDP_ERROR_WAIT: Duration = Duration::from_secs(1);
/// A single flow may be one that expects no answer, unless it is DNS.
const UDP_FLOWS: usize = 3;
const DNS: u16 = 53;
/// One lost datagram or one slow answer must not decide, so the silence must meet a later one too.
const UDP_SILENCE_SPAN: Duration = Duration::from_millis(900);

/// A lost SYN must not decide, so the first probes come in quick succession.
const FIRST_PROBES: u32 = 3;
const FIRST_PROBE_PAUSE: Duration = Duration::from_millis(300);
const PROBE_PAUSE: Duration = Duration::from_secs(1);
/// How often the answers of a suspect are read, and when its first probe is overdue.
const CHECK_PERIOD: Duration = Duration::from_millis(200);
/// The rules remember an answer this long. If the daemon is held up for longer, it may miss one.
const ANSWERS_KEPT: Duration = Duration::from_secs(1);
/// A suspicion that nothing confirms ends this long after the last report.
const SUSPICION_TIMEOUT: Duration = Duration::from_secs(6);
/// When all endpoints fail, the fault may be this node's network. The first one to answer again must
/// not get the others ejected, so they have this long, which is enough for their next probe.
const OUTAGE_GRACE: Duration = Duration::from_millis(1500);
/// So many siblings are looked at, at most once in this period.
const SAMPLE: usize = 32;
const SURVEY_PERIOD: Duration = Duration::from_millis(500);
/// The period until a sibling has answered. A refused client's last try comes after a second.
const SEARCH_PERIOD: Duration = Duration::from_millis(100);

impl Port {
    /// Takes in a report about an endpoint that is not ejected.
    pub(crate) fn suspect(
        &mut self,
        record: &mut Record,
        failure: &Failure,
        context: &mut Context<'_>,
    ) {
        let (now, is_silent) = (context.now, failure.cause == Unanswered);
        let wait = match (self.is_tcp(), is_silent) {
            (true, _) => TCP_WAIT,
            (false, true) => UDP_SILENCE_WAIT,
            (false, false) => UDP_ERROR_WAIT,
        };
        // Silence is reported a second after it began. An error is reported at once, and the
        // kernel's clock is too coarse to order it with an answer from just before.
        let cleared_from = match is_silent {
            true => failure.at.checked_sub(Duration::from_millis(500)).unwrap_or(failure.at),
            false => failure.at + Duration::from_millis(10),
        };
        if let State::Healthy = record.state {
            // This limits the probes that a denied client can cause.
            if record.last_answer.is_some_and(|it| now < it + CHECK_PERIOD) {
                return;
            }
            let suspicion = Suspicion::new(failure.cause, cleared_from, failure.at + wait, now);
            record.state = State::Suspect(Suspicion { read_at: failure.at, ..suspicion });
        }
        let State::Suspect(suspicion) = &mut record.state else { return };
        let is_first = suspicion.flows.is_empty();
        if is_first || failure.cause < suspicion.cause {
            suspicion.cause = failure.cause;
            suspicion.decide_at = suspicion.decide_at.min(failure.at + wait);
        }
        suspicion.expires_at = now + SUSPICION_TIMEOUT;
        suspicion.reported = Some((suspicion.reported.map_or(failure.at, |it| it.0), failure.at));
        let flow = (failure.client, failure.destination);
        if !suspicion.flows.contains(&flow) {
            // The oldest makes room, so that a denied client cannot hide the others.
            suspicion.flows.insert(0, flow);
            suspicion.flows.truncate(2 * UDP_FLOWS);
        }
        if is_first {
            self.judge(record, context);
        }
    }

    /// Clears a suspect, ejects it, or keeps waiting.
    pub(crate) fn judge(&mut self, record: &mut Record, context: &mut Context<'_>) {
        let (now, member) = (context.now, record.member);
        let answer = self.read_answer(member.backend, context);
        let State::Suspect(suspicion) = &record.state else { return };
        if answer >= Some(suspicion.cleared_from) || suspicion.expires_at <= now {
            record.last_answer = answer;
            return record.set_healthy(now);
        }
        let pause =
            if suspicion.probes_sent + 1 < FIRST_PROBES { FIRST_PROBE_PAUSE } else { PROBE_PAUSE };
        let has_probed = self.probe(record, pause, context);
        let State::Suspect(suspicion) = &mut record.state else { return };
        suspicion.probes_sent += u32::from(has_probed);
        if mem::replace(&mut suspicion.read_at, now) + ANSWERS_KEPT < now {
            suspicion.not_before = now + UDP_SILENCE_WAIT;
        }

        let is_reported = !suspicion.flows.is_empty();
        let has_error = suspicion.probe_error.is_some();
        suspicion.is_confirmed =
            self.is_tcp() && (has_error || suspicion.since + CHECK_PERIOD <= now);
        if suspicion.is_confirmed && is_reported {
            self.survey(member.backend, suspicion.cleared_from, context);
        }
        // Kubernetes lets a node reach its own pods whatever the policy, but not other nodes' pods.
        // A policy may also select this pod and not the sibling that has answered a probe. So if it
        // is in use, its other clients get a moment to clear it.
        let is_one_client = suspicion.flows.windows(2).all(|it| it[0].0.ip() == it[1].0.ip());
        let may_have_own_policy =
            answer.is_some() && is_one_client && now < suspicion.since + CHECK_PERIOD;
        let trusts_probes = (has_error || suspicion.probes_sent >= FIRST_PROBES)
            && (member.is_local
                || self.last_remote_probe >= Some(suspicion.since) && !may_have_own_policy);
        // Where no probe gets through, the endpoint's other clients get the time to clear it. A sole
        // remote endpoint does not wait, since nothing could show whether probes get through.
        let awaits_clients = has_error
            && answer.is_some()
            && self.members.iter().any(|it| !it.is_local && it.backend != member.backend);
        let may_trust_clients = !awaits_clients
            && (has_error || !self.is_tcp() || suspicion.probes_sent >= FIRST_PROBES);
        // A policy that rejects both the client and this node looks like a closed port.
        if (suspicion.cause, suspicion.probe_error) == (Refused, Some(Refused))
            && is_reported
            && (trusts_probes || may_trust_clients && self.is_credible(suspicion, context))
        {
            return self.eject(record, Refused, trusts_probes, context);
        }
        // The rules remember an answer for only a second, so siblings are read before it is due.
        let is_mature = has_error || suspicion.since + 2 * CHECK_PERIOD <= now;
        let has_sibling =
            is_mature && self.has_answering_sibling(member.backend, suspicion.since, context);
        let is_in_outage = !has_sibling
            && suspicion.since + PROBE_PAUSE <= now
            && self.records.values().any(|it| matches!(it.state, State::Suspect(_)));
        if is_in_outage {
            suspicion.not_before = suspicion.not_before.max(now + OUTAGE_GRACE);
        }
        if has_sibling
            && suspicion.not_before <= now
            && (has_error || suspicion.decide_at <= now)
            && (trusts_probes || may_trust_clients && self.is_credible(suspicion, context))
        {
            let cause = if is_reported {
                suspicion.cause
            } else {
                suspicion.probe_error.unwrap_or(Unanswered)
            };
            return self.eject(record, cause, trusts_probes, context);
        }
        let timers = [suspicion.decide_at, record.next_probe].into_iter().filter(|&it| it > now);
        record.wake_at = timers.fold(now + CHECK_PERIOD, Instant::min);
    }

    /// Probes some siblings. Those that answer take the retries, and those that are dead as well
    /// are found before a client has to find them.
    fn survey(&mut self, suspect: Backend, cleared_from: Instant, context: &mut Context<'_>) {
        let now = context.now;
        let is_within = |period| self.last_survey.is_some_and(|it| now < it + period);
        if is_within(SEARCH_PERIOD) || is_within(SURVEY_PERIOD) && self.has_answering() {
            return;
        }
        self.last_survey = Some(now);
        for backend in self.sample(suspect) {
            let Some(mut record) = self.take(backend, context) else { continue };
            if matches!(record.state, State::Healthy) && record.last_answer < Some(cleared_from) {
                let mut suspicion = Suspicion::new(Unanswered, cleared_from, now + PROBE_WAIT, now);
                // Even one that clients reach is probed, to learn whether this node's probes get through.
                suspicion.probes_sent +=
                    u32::from(self.probe(&mut record, FIRST_PROBE_PAUSE, context));
                (record.state, record.wake_at) = (State::Suspect(suspicion), now + CHECK_PERIOD);
            }
            self.put(record);
        }
    }

    fn has_answering_sibling(
        &mut self,
        suspect: Backend,
        since: Instant,
        context: &mut Context<'_>,
    ) -> bool {
        self.last_answer >= Some(since)
            || self
                .sample(suspect)
                .into_iter()
                .any(|it| self.read_answer(it, context) >= Some(since))
    }

    /// Whether the clients' word will do where no probe can confirm it.
    fn is_credible(&self, suspicion: &Suspicion, context: &mut Context<'_>) -> bool {
        if self.is_tcp() {
            // A client that a policy denies is not answered by the other endpoints either.
            return suspicion
                .flows
                .iter()
                .any(|&(client, to)| context.observations.has_served(client.ip(), to));
        }
        // The rules report only the datagrams of clients that have been answered.
        let has_lasted = suspicion.reported.is_some_and(|it| it.0 + UDP_SILENCE_SPAN <= it.1);
        suspicion.cause != Unanswered
            || has_lasted && (self.id.key.number.get() == DNS || suspicion.flows.len() >= UDP_FLOWS)
    }

    /// All the members, or a few that differ from call to call.
    ///
    /// Neighbouring addresses share a node or a zone, and fail together. Steps of the golden ratio
    /// spread any run of samples evenly.
    fn sample(&mut self, except: Backend) -> Vec<Backend> {
        const GOLDEN_RATIO: u32 = 0x9e37_79b9;
        let count = self.members.len();
        // Starting from the suspect keeps nodes from all probing the same few.
        let start = self.members.partition_point(|it| it.backend < except);
        let mut next = || {
            self.sampled = self.sampled.wrapping_add(1);
            let fraction = u64::from(self.sampled.wrapping_mul(GOLDEN_RATIO));
            ((fraction * count as u64) >> 32) as usize
        };
        let offsets = (0..count.min(SAMPLE)).map(|it| if count > SAMPLE { next() } else { it });
        let members = offsets.map(|it| self.members[(start + it) % count].backend);
        members.filter(|&it| it != except).collect()
    }
}

impl Suspicion {
    fn new(cause: FailureCause, cleared_from: Instant, decide_at: Instant, now: Instant) -> Self {
        Self {
            cause,
            since: now,
            cleared_from,
            decide_at,
            not_before: now,
            read_at: now,
            expires_at: now + SUSPICION_TIMEOUT,
            flows: Vec::new(),
            reported: None,
            probes_sent: 0,
            probe_error: None,
            is_confirmed: false,
        }
    }
}
