//! The sets and chains of failover. [`rules`](super::rules) has the chains' contents.

use std::time::Duration;

use sluice_model::{FailureCause, Protocol};

use super::field::*;
use super::key::{Data, FrontendKey, Scope, prefixed};
use super::pin::PIN;
use super::port_ranges::RANGE;

/// The log group through which the rules wake the daemon. The number is "Sl" in ASCII.
pub const LOG_GROUP: u16 = 0x536c;

/// The priority of the daemon's probes, by which the rules know to leave them alone.
pub const PROBE_PRIORITY: u32 = 0x536c_0000;

/// A connection, as its client sees it. These fields have the same value in packets of either
/// direction and in ICMP errors, before and after translation.
pub(crate) const CONNECTION: &[Field] =
    &[CT_ORIGINAL_DADDR, CT_ORIGINAL_DPORT, CT_ORIGINAL_SADDR, CT_ORIGINAL_SPORT];

/// The failures that the rules report to the daemon.
pub(crate) const REPORTS: [(Protocol, FailureCause); 5] = [
    (Protocol::Tcp, FailureCause::Refused),
    (Protocol::Tcp, FailureCause::Unreachable),
    (Protocol::Tcp, FailureCause::Unanswered),
    (Protocol::Udp, FailureCause::Unreachable),
    (Protocol::Udp, FailureCause::Unanswered),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum FailoverSet {
    /// The frontends that have more than one endpoint to try.
    Frontends(FrontendKey),
    /// Frontend and the pin of an endpoint that has failed, to the endpoint to try next.
    Alternatives(FrontendKey, Scope),
    /// The endpoints that get connections although they have not been seen to recover.
    OnTrial,
    /// The endpoints that have the address and port of their own frontend.
    OwnFrontends,

    // Rules fill the sets from here on.
    /// A connection that may be repeated, to the pin of its first endpoint. The key is a hash,
    /// because nft 1.0.6 aborts on a rule that changes a map with a key of more than 16 bytes.
    Attempts,
    /// A connection and the pin of each endpoint that has failed it.
    Tried,
    /// The connections that have met a reset or an ICMP error.
    Refused,
    /// Those that met their first one a moment ago. Only these are spared a second one.
    JustRefused,
    /// The assured connections whose addresses and ports a client has just used for a new SYN.
    Reused,
    /// The endpoints that have just answered a client.
    Answering,
    /// A UDP endpoint and a client that it answered a moment ago, so that a busy flow need not
    /// record each answer.
    JustAnswered,
    /// The clients that have recently been answered, each with the frontend that it asked.
    Served,
    /// A connection and the pin of its endpoint, for the daemon to read.
    Reports(Protocol, FailureCause),
    /// The pin of an endpoint, with a limit to the reports about it.
    ReportRates,
    /// A counter of retried connections for each conntrack state, which stands for their cause.
    Rescues,
}

impl FailoverSet {
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        use FailoverSet::*;
        let by_key = FrontendKey::ALL.into_iter().flat_map(|it| {
            [Frontends(it), Alternatives(it, Scope::Main), Alternatives(it, Scope::Local)]
        });
        let single = [
            OnTrial,
            OwnFrontends,
            Attempts,
            Tried,
            Refused,
            JustRefused,
            Reused,
            Answering,
            JustAnswered,
            Served,
            ReportRates,
            Rescues,
        ];
        by_key.chain(single).chain(REPORTS.map(|(protocol, cause)| Reports(protocol, cause)))
    }

    pub(crate) fn name(self) -> &'static str {
        use {FailureCause::*, Scope::*};
        match self {
            Self::Frontends(it) => prefixed!(it, "failover"),
            Self::Alternatives(it, Main) => prefixed!(it, "alternatives"),
            Self::Alternatives(it, Local) => prefixed!(it, "local-alternatives"),
            Self::OnTrial => "failover-on-trial",
            Self::OwnFrontends => "own-frontends",
            Self::Attempts => "failover-attempts",
            Self::Tried => "failover-tried",
            Self::Refused => "failover-refused",
            Self::JustRefused => "failover-just-refused",
            Self::Reused => "failover-reused",
            Self::Answering => "failover-answering",
            Self::JustAnswered => "failover-just-answered",
            Self::Served => "failover-served",
            Self::Reports(Protocol::Udp, Unanswered) => "reports-udp-unanswered",
            Self::Reports(Protocol::Udp, _) => "reports-udp-unreachable",
            Self::Reports(_, Refused) => "reports-tcp-refused",
            Self::Reports(_, Unreachable) => "reports-tcp-unreachable",
            Self::Reports(_, Unanswered) => "reports-tcp-unanswered",
            Self::ReportRates => "report-rates",
            Self::Rescues => "failover-rescues",
        }
    }

    pub(crate) fn key(self) -> Vec<Field> {
        match self {
            Self::Frontends(FrontendKey::Address) | Self::OwnFrontends => {
                vec![CT_ORIGINAL_DADDR, CT_PROTOCOL, CT_ORIGINAL_DPORT]
            }
            Self::Frontends(FrontendKey::NodePort) => vec![CT_PROTOCOL, CT_ORIGINAL_DPORT],
            Self::Frontends(FrontendKey::Range) => vec![CT_ORIGINAL_DADDR, CT_PROTOCOL, RANGE],
            Self::Alternatives(keyed_by, _) => keyed_by.with_pin(),
            Self::OnTrial | Self::Answering => vec![CT_REPLY_SADDR, CT_PROTOCOL, CT_REPLY_SPORT],
            Self::JustAnswered => vec![IP_SADDR, TH_SPORT, IP_DADDR],
            Self::Attempts => vec![numgen(2)],
            Self::Refused | Self::JustRefused | Self::Reused => CONNECTION.into(),
            // With the protocol as well, nft 1.0.6 would run out of registers in IPv6.
            Self::Tried | Self::Reports(..) => [CONNECTION, &[PIN]].concat(),
            Self::Served => {
                vec![CT_ORIGINAL_DADDR, CT_PROTOCOL, CT_ORIGINAL_DPORT, CT_ORIGINAL_SADDR]
            }
            Self::ReportRates => vec![PIN],
            Self::Rescues => vec![CT_STATE],
        }
    }

    pub(crate) fn data(self) -> Data {
        match self {
            Self::Alternatives(keyed_by, _) => keyed_by.backend(),
            Self::Attempts => Data::Fields(&[PIN]),
            _ => Data::Nothing,
        }
    }

    /// How long an element lasts, if rules add the elements.
    ///
    /// Each is a multiple of 100 ms, since the kernel rounds to its ticks and reports the result.
    pub(crate) fn timeout(self) -> Option<Duration> {
        Some(match self {
            Self::Frontends(_) | Self::Alternatives(..) | Self::OnTrial | Self::OwnFrontends => {
                return None;
            }
            // Older clients repeat a SYN after 1, 3 and 7 seconds.
            Self::Attempts | Self::Tried | Self::Refused => Duration::from_secs(8),
            // Long enough for the SYN that Linux repeats at once, and too short for the one after it.
            Self::JustRefused => Duration::from_millis(500),
            // The daemon hears of silence only after this, so no answer that matters is skipped.
            Self::JustAnswered => Duration::from_millis(200),
            Self::Answering | Self::Reports(..) | Self::Reused => Duration::from_secs(1),
            Self::Served | Self::ReportRates => Duration::from_secs(5),
            Self::Rescues => Duration::from_secs(86_400),
        })
    }
}

/// The variants are ordered so that a chain comes after those that it calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum FailoverChain {
    /// Translates a repeated SYN to another endpoint. Pickers call it.
    Retry(FrontendKey, Scope),
    /// Gives a packet of a translated TCP connection the pin of its endpoint.
    LoadEndpoint,
    /// Keeps a reset or an ICMP error from ending the connection attempt.
    Suppress(FailureCause),
    TcpFailure(FailureCause),
    /// A first SYN to an endpoint that has not just answered.
    TcpFirstSyn,
    /// Sorts the packets that may show a failure.
    TcpSuspect,
    /// Leads there if the connection is to a port range that has failover.
    TcpRange,
    TcpForget,
    TcpAnswer,
    /// A SYN whose entry has been answered, and so may be that of an earlier connection.
    TcpReused,
    Tcp,
    /// A packet of a connection whose handshake has ended.
    TcpAssured,
    UdpReport,
    UdpSuspect,
    UdpAnswer,
    Udp,
    Prerouting,
    Output,
}

impl FailoverChain {
    /// The chains that must exist before any picker does.
    pub(crate) fn retries() -> impl Iterator<Item = Self> {
        FrontendKey::ALL.into_iter().flat_map(|it| Scope::BOTH.map(|scope| Self::Retry(it, scope)))
    }

    /// The others, each after those that it calls.
    pub(crate) fn filters() -> impl Iterator<Item = Self> {
        use FailoverChain::*;
        let suppress = [FailureCause::Refused, FailureCause::Unreachable].map(Suppress);
        ([LoadEndpoint].into_iter().chain(suppress).chain(FailureCause::ALL.map(TcpFailure)))
            .chain([TcpFirstSyn, TcpSuspect, TcpRange, TcpForget, TcpAnswer])
            .chain([TcpReused, Tcp, TcpAssured])
            .chain([UdpReport, UdpSuspect, UdpAnswer, Udp, Prerouting, Output])
    }

    pub(crate) fn name(self) -> String {
        let job = match self {
            Self::Retry(keyed_by, scope) => {
                return format!("retry-{}", FailoverSet::Alternatives(keyed_by, scope).name());
            }
            Self::Suppress(FailureCause::Refused) => "suppress-reset",
            Self::Suppress(_) => "suppress-icmp",
            Self::TcpFailure(cause) => &format!("tcp-{}", cause.name()),
            Self::TcpFirstSyn => "tcp-first-syn",
            Self::TcpSuspect => "tcp-suspect",
            Self::TcpRange => "tcp-range",
            Self::LoadEndpoint => "load-endpoint",
            Self::TcpForget => "tcp-forget",
            Self::TcpAnswer => "tcp-answer",
            Self::Tcp => "tcp",
            Self::TcpReused => "tcp-reused",
            Self::TcpAssured => "tcp-assured",
            Self::UdpReport => "udp-report",
            Self::UdpSuspect => "udp-suspect",
            Self::UdpAnswer => "udp-answer",
            Self::Udp => "udp",
            Self::Prerouting => "prerouting",
            Self::Output => "output",
        };
        format!("failover-{job}")
    }
}
