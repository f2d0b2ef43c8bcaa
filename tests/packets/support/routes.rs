//! Checks a table of expected routes in every protocol and family.

use std::{collections::BTreeSet, net::SocketAddr, thread, time::Duration};

use sluice_lab::{Family, Frontend, Host, Node, Outcome, Pod, Probe, Protocol, Service};

/// Enough connections to notice an endpoint that should get none.
const FEWEST_PROBES: usize = 16;
/// Enough to meet each of a few endpoints, but for a chance of less than one in 10^20.
const MOST_PROBES: usize = 300;

/// What new connections should meet.
#[derive(Clone, Copy)]
pub(crate) enum Expect<'a> {
    /// Exactly these pods, which see the client's own address. A pod that reaches itself sees the
    /// node's instead.
    Direct(&'a [&'a Pod]),
    /// Exactly these pods, which see an address of the node.
    Masqueraded(&'a [&'a Pod]),
    Refused,
    Silent,
}

impl Expect<'_> {
    pub(crate) fn outcomes(self, client: &Host, node: &Node, family: Family) -> BTreeSet<Outcome> {
        let answer = |pod: &Pod, masqueraded: bool| {
            let source = match (masqueraded, pod.node().name() == node.name()) {
                (false, _) => client.ip(family),
                (true, true) => node.pod_gateway(family),
                (true, false) => node.ip(family),
            };
            Outcome::answered(pod.name(), source)
        };
        match self {
            Self::Direct(pods) => {
                pods.iter().map(|pod| answer(pod, pod.ip(family) == client.ip(family))).collect()
            }
            Self::Masqueraded(pods) => pods.iter().map(|pod| answer(pod, true)).collect(),
            Self::Refused => [Outcome::Refused].into(),
            Self::Silent => [Outcome::Silent].into(),
        }
    }
}

/// A probe that is expected to be answered, and so can afford to wait for a busy machine. It still
/// notices a lost packet: TCP gives up before its second SYN, and the others never repeat.
pub(crate) fn patient(protocol: Protocol, to: SocketAddr) -> Probe {
    let probe = Probe::new(protocol, to);
    if protocol == Protocol::Tcp { probe } else { probe.timeout(Duration::from_secs(10)) }
}

/// Asserts each row of client, frontends and expectation, for traffic that enters at `node`.
#[track_caller]
pub(crate) fn assert_routes(node: &Node, service: &Service, rows: &[(&Host, &[Frontend], Expect)]) {
    // In parallel, because each expected silence takes its time.
    let faults: Vec<String> = thread::scope(|scope| {
        let mut checks = Vec::new();
        for &(client, frontends, expect) in rows {
            for (&frontend, family) in frontends.iter().flat_map(|it| Family::ALL.map(|f| (it, f)))
            {
                for protocol in Protocol::ALL {
                    let address = service.address(frontend, family, node);
                    let expected = expect.outcomes(client, node, family);
                    checks.push(scope.spawn(move || {
                        let seen = observe(client, protocol, address, &expected, FEWEST_PROBES);
                        let connection =
                            format!("{} to {frontend:?} {address}/{protocol:?}", client.name());
                        (seen != expected)
                            .then(|| format!("{connection}: expected {expected:?}, saw {seen:?}"))
                    }));
                }
            }
        }
        checks.into_iter().filter_map(|check| check.join().unwrap()).collect()
    });
    assert!(
        faults.is_empty(),
        "{} through {}:\n{}",
        service.name(),
        node.name(),
        faults.join("\n")
    );
}

/// The outcomes of new connections. `expected` only decides when enough have been made.
pub(super) fn observe(
    client: &Host,
    protocol: Protocol,
    address: SocketAddr,
    expected: &BTreeSet<Outcome>,
    fewest: usize,
) -> BTreeSet<Outcome> {
    if expected.contains(&Outcome::Silent) {
        return [client.probe(protocol, address)].into();
    }
    let mut seen = BTreeSet::new();
    for sent in 1..=MOST_PROBES {
        seen.insert(client.send(patient(protocol, address)));
        if !seen.is_subset(expected) || (sent >= fewest && seen == *expected) {
            break;
        }
    }
    seen
}
