//! Times how soon connections show a change.

use std::{
    net::SocketAddr,
    thread,
    time::{Duration, Instant},
};

use sluice_lab::{Host, Probe, Process, Protocol};
use socket2::{Domain, Socket, Type};

/// A handshake ends within `connect`, so only a datagram needs time for its answer.
const DATAGRAM_TIMEOUT: Duration = Duration::from_millis(2);
/// Silence for this long is not the machine's load.
const CONFIRMING_TIMEOUT: Duration = Duration::from_millis(25);
const FLOW_PORT: u16 = 5353;
/// With one of three endpoints failing, so many connections in a row succeed once in 400,000 times.
const SUCCESSES: u32 = 32;
const PAUSE_BETWEEN_PASSES: Duration = Duration::from_millis(20);

/// A connection to a probed port.
pub(crate) struct Check<'a> {
    pub(crate) client: &'a Host,
    pub(crate) protocol: Protocol,
    pub(crate) to: SocketAddr,
    /// The pod that should answer.
    pub(crate) pod: &'a str,
    /// A health check port, which must pass too.
    pub(crate) health: Option<SocketAddr>,
}

/// Which source port a UDP check has. A TCP check always has a new one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Flow {
    New,
    /// Always the same, so that a change shows only once the conntrack entry is deleted.
    /// kube-proxy deletes none when only a Service changes, so adds and deletes use new flows.
    Existing,
}

impl Check<'_> {
    fn probe(&self, flow: Flow) -> Probe {
        let probe = Probe::new(self.protocol, self.to);
        match (self.protocol, flow) {
            (Protocol::Udp, Flow::New) => probe.timeout(DATAGRAM_TIMEOUT),
            (Protocol::Udp, Flow::Existing) => probe.timeout(DATAGRAM_TIMEOUT).from_port(FLOW_PORT),
            _ => probe.timeout(Duration::ZERO),
        }
    }

    fn passes(&self, flow: Flow) -> bool {
        let is_healthy = |at| self.client.get(at, "/healthz").is_ok_and(|it| it.status == 200);
        self.client.send(self.probe(flow)).pod() == Some(self.pod)
            && self.health.is_none_or(is_healthy)
    }

    /// It sends no data over TCP, which would hang if the rules vanished after the handshake.
    fn is_answered(&self, probe: Probe) -> bool {
        match self.protocol {
            Protocol::Tcp => self.client.open(probe).is_ok(),
            _ => self.client.send(probe).pod().is_some(),
        }
    }

    /// If nothing answers a new flow, when that flow began.
    pub(crate) fn unanswered_at(&self) -> Option<Instant> {
        let sent = Instant::now();
        let probe = self.probe(Flow::New);
        let is_answered =
            self.is_answered(probe) || self.is_answered(probe.timeout(DATAGRAM_TIMEOUT * 2));
        (!is_answered).then_some(sent)
    }
}

/// The time limit has passed.
pub(crate) struct TimedOut;

/// Measures from the moment of a change. It fails if the proxy ends meanwhile.
pub(crate) struct Stopwatch<'a> {
    pub(crate) started: Instant,
    pub(crate) limit: Duration,
    pub(crate) proxy: &'a Process,
}

impl Stopwatch<'_> {
    /// The time until all `checks` reach their pods.
    pub(crate) fn until_routed(&self, checks: &[Check], flow: Flow) -> Result<Duration, TimedOut> {
        self.until_all(checks, |check| check.passes(flow))
    }

    /// The time until none of `checks` is answered.
    pub(crate) fn until_unrouted(&self, checks: &[Check]) -> Result<Duration, TimedOut> {
        loop {
            let time = self.until_all(checks, |it| !it.is_answered(it.probe(Flow::New)))?;
            let first = &checks[0];
            if !first.is_answered(first.probe(Flow::New).timeout(CONFIRMING_TIMEOUT)) {
                return Ok(time);
            }
        }
    }

    /// The time until the last connection whose first SYN fails, while `client` connects to each of
    /// `services` in turn.
    pub(crate) fn until_ejected(
        &self,
        client: &Host,
        services: impl Iterator<Item = SocketAddr>,
    ) -> Result<Duration, TimedOut> {
        let (mut failing, mut last_failure) = (Vec::from_iter(services), None);
        client.netns().run(|| {
            while !failing.is_empty() {
                self.check_limit()?;
                failing.retain(|&to| {
                    let fails = !(0..SUCCESSES).all(|_| connects_at_once(to));
                    last_failure = fails.then(|| self.started.elapsed()).or(last_failure);
                    fails
                });
                thread::sleep(PAUSE_BETWEEN_PASSES);
            }
            Ok(())
        })?;
        Ok(last_failure.expect("no connection has met a failing endpoint"))
    }

    fn until_all(
        &self,
        checks: &[Check],
        holds: impl Fn(&Check) -> bool,
    ) -> Result<Duration, TimedOut> {
        let mut time = None;
        for check in checks {
            // A later check that holds at once may have held all along, so it adds no time.
            while !holds(check) {
                self.check_limit()?;
                thread::sleep(self.started.elapsed() / 50);
                time = None;
            }
            time.get_or_insert(self.started.elapsed());
        }
        Ok(time.expect("a check"))
    }

    fn check_limit(&self) -> Result<(), TimedOut> {
        self.proxy.assert_running();
        if self.started.elapsed() < self.limit { Ok(()) } else { Err(TimedOut) }
    }
}

/// Whether the first SYN is accepted. It waits for nothing, so that a hundred failing Services do not
/// slow the client down.
fn connects_at_once(to: SocketAddr) -> bool {
    let socket = Socket::new(Domain::for_address(to), Type::STREAM.nonblocking(), None);
    let socket = socket.expect("make a socket");
    socket.set_linger(Some(Duration::ZERO)).expect("set SO_LINGER");
    _ = socket.connect(&to.into());
    socket.peer_addr().is_ok()
}
