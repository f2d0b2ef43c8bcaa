//! The rules of failover. They retry a failed connection attempt without the daemon, and leave it
//! the [evidence](crate::layout::evidence) on which it ejects endpoints.
//!
//! The rules that healthy traffic passes read the packet's header where they can. The kernel reads
//! a connection's protocol, addresses and ports through indirect calls, which retpolines make slow.

use std::time::Duration;

use sluice_model::{FailureCause, Family, Host, InterfaceName, NodePortScope, Protocol};
use sluice_netfilter::nft::{Compare, Rate, SetUpdate};

use super::common::{IS_TRANSLATED, NO_PRIORITY, clear_priority};
use super::port_ranges::{load_if_needed, load_range};
use super::precedence::{accept_if_superseded, notice_kube_proxy};
use crate::layout::chain::Chain;
use crate::layout::failover::FailoverSet::{self, *};
use crate::layout::failover::{FailoverChain, LOG_GROUP};
use crate::layout::field::*;
use crate::layout::key::{FrontendKey, Scope};
use crate::layout::pin::PIN;
use crate::layout::port_ranges::RANGE;
use crate::layout::set::Set;
use crate::layout::statement::Constant::{self, Flags, Number, Symbol};
use crate::layout::statement::Statement::{self, Assign, Dnat, Limit, Log, MatchFlags, Meter};
use crate::layout::statement::{self, ACCEPT, DROP, Expression, RETURN, Rule, concat, hash};

/// The limits keep a flood from costing the daemon much, or from hiding another endpoint's failure.
const REPORTS_PER_ENDPOINT: Rate = Rate(100);
const REPORTS_PER_RULE: Rate = Rate(1000);

/// One in so many answered handshakes records its client, since each record slows a handshake by 2%.
/// The client's first sequence number serves as the random number.
const SERVED_SAMPLE: u32 = 16;

const REPLY: Constant = Symbol("reply", 1);
const IS_NEW: Statement = MatchFlags(CT_STATE, Symbol("new", 0x8));
const IS_RELATED: Statement = MatchFlags(CT_STATE, Symbol("related", 0x4));
const SEEN_REPLY: Constant = Symbol("seen-reply", 0x2);
const ASSURED: Constant = Symbol("assured", 0x4);
const CONFIRMED: Constant = Symbol("confirmed", 0x8);
const SYN: Constant = Symbol("syn", 0x2);
const SYN_ACK: Constant = Flags("(syn | ack)", 0x12);

/// The first rule of a picker. It recognises a SYN that is being repeated.
pub(super) fn retry_if_repeated(keyed_by: FrontendKey, scope: Scope) -> Rule {
    // Before the translation these fields are the connection's.
    let connection = hash(&[IP_DADDR, TCP_DPORT, IP_SADDR, TCP_SPORT]).into();
    let load = Assign(PIN, Expression::Map(connection, Set::Failover(Attempts)));
    vec![is_segment(), load, jump(FailoverChain::Retry(keyed_by, scope))]
}

/// Holds unless the endpoint with the packet's pin has failed this connection.
pub(super) fn pin_is_untried() -> [Statement; 2] {
    [is(Protocol::Tcp), lacks(Tried)]
}

pub(super) fn rules(chain: FailoverChain, host: &Host, family: Family) -> Vec<Rule> {
    use FailoverChain::*;
    let node_ports = &host.stacks[family].nodeports;
    match chain {
        Retry(keyed_by, scope) => retry(keyed_by, scope),
        Prerouting | Output => entry(),
        Tcp => tcp_packets(node_ports),
        TcpAssured => vec![vec![is_segment(), is_syn(), IS_TRANSLATED, goto(TcpReused)]],
        // The client has given up a connection that its endpoint never closed. While that entry lasts,
        // the SYN goes to the same endpoint, so the daemon must decide whether to delete it.
        TcpReused => vec![
            accept_if_superseded(),
            vec![jump(LoadEndpoint)],
            tcp([MatchFlags(CT_STATUS, ASSURED), refresh(Reused)]),
            report(Protocol::Tcp, Vec::new(), FailureCause::Unanswered),
            vec![clear_priority()],
        ],
        TcpAnswer => vec![
            vec![record_answer()],
            // A sample will do for an endpoint that is busy. Other connections have been recorded.
            vec![
                is_segment(),
                TCP_ACKSEQ.masked_is(Number(SERVED_SAMPLE - 1), Number(0)),
                refresh(Served),
            ],
            // `nft` leaves the protocol out when it lists this rule, and then reads it from the flag.
            vec![is_segment(), MatchFlags(TCP_FLAGS, SYN), load_first_endpoint(), goto(TcpForget)],
        ],
        // Otherwise the next connection from the same port would count as a repeat.
        TcpForget => {
            let delete = |set| tcp([Set::Failover(set).update(SetUpdate::Delete)]);
            [Attempts, Tried, Refused]
                .map(delete)
                .into_iter()
                .chain([tcp([refresh(Served)]), vec![clear_priority()]])
                .collect()
        }
        TcpSuspect => tcp_suspect(family),
        TcpRange => vec![
            load_range(),
            tcp([contains(Frontends(FrontendKey::Range)), clear_priority(), goto(TcpSuspect)]),
            vec![clear_priority()],
        ],
        LoadEndpoint => vec![
            load_range(),
            vec![RANGE.is_not(NO_PRIORITY), Assign(PIN, hash(&[CT_REPLY_SADDR, RANGE])), RETURN],
            tcp([load_endpoint()]),
        ],
        TcpFirstSyn => tcp_first_syn(),
        TcpFailure(cause) => tcp_failure(cause),
        Suppress(cause) => suppress(cause),
        Udp => udp_packets(node_ports),
        UdpAnswer => {
            let record = [record_answer(), refresh(Served), add(JustAnswered)];
            vec![[is_datagram(), lacks(JustAnswered)].into_iter().chain(record).collect()]
        }
        // Silence to a client that has not been answered lately proves nothing: a policy may deny it,
        // or it may only send, as a media stream does after its handshake.
        UdpSuspect => vec![
            skip_loopback(),
            vec![IS_RELATED, MatchFlags(CT_STATUS, SEEN_REPLY), goto(UdpReport)],
            udp([contains(Served), goto(UdpReport)]),
            udp([contains(OnTrial), goto(UdpReport)]),
        ],
        UdpReport => {
            let unreachable =
                |test| [test, tell(Reports(Protocol::Udp, FailureCause::Unreachable))].concat();
            [
                udp([load_endpoint()]),
                report(Protocol::Udp, vec![is_datagram()], FailureCause::Unanswered),
            ]
            .into_iter()
            .chain(icmp_errors(family).map(unreachable))
            .chain([vec![clear_priority()]])
            .collect()
        }
    }
}

/// Every packet passes here, so one of an established TCP connection must leave at once.
fn entry() -> Vec<Rule> {
    let (to_tcp, to_udp) = (|| goto(FailoverChain::Tcp), || goto(FailoverChain::Udp));
    vec![
        vec![is_segment(), MatchFlags(CT_STATUS, ASSURED), goto(FailoverChain::TcpAssured)],
        notice_kube_proxy(),
        vec![is_datagram(), IS_TRANSLATED, to_udp()],
        vec![is_segment(), IS_TRANSLATED, to_tcp()],
        vec![IS_RELATED, IS_TRANSLATED, is(Protocol::Udp), to_udp()],
        vec![IS_RELATED, status_lacks(ASSURED), IS_TRANSLATED, is(Protocol::Tcp), to_tcp()],
        // A connection does not count as translated if its frontend is its endpoint's own address and port.
        tcp([contains(OwnFrontends), status_lacks(ASSURED), to_tcp()]),
        udp([contains(OwnFrontends), to_udp()]),
    ]
}

fn tcp_packets(node_ports: &NodePortScope) -> Vec<Rule> {
    let is_answer = TCP_FLAGS.masked_is(SYN_ACK, Flags("syn | ack", 0x12));
    let usual = vec![
        vec![is_segment(), is_answer, CT_DIRECTION.is(REPLY), goto(FailoverChain::TcpAnswer)],
        vec![status_lacks(CONFIRMED), is_to_answering(), ACCEPT],
        // A connection that was closed before its handshake had ended never becomes assured.
        vec![
            is_segment(),
            is_syn(),
            MatchFlags(CT_STATUS, SEEN_REPLY),
            goto(FailoverChain::TcpReused),
        ],
    ];
    let of_port = if_failover_applies(node_ports, Protocol::Tcp, FailoverChain::TcpSuspect);
    let of_range = vec![vec![Set::RangeAddresses.contains(), goto(FailoverChain::TcpRange)]];
    [usual, of_port, of_range].concat()
}

fn tcp_suspect(family: Family) -> Vec<Rule> {
    let failure = |cause| goto(FailoverChain::TcpFailure(cause));
    // Conntrack ends an entry at a reset only if the endpoint has never answered. So a connection
    // that the endpoint has accepted is never repeated.
    let refused = vec![
        MatchFlags(TCP_FLAGS, Symbol("rst", 0x4)),
        MatchFlags(CT_STATUS, Symbol("dying", 0x200)),
        CT_DIRECTION.is(REPLY),
        failure(FailureCause::Refused),
    ];
    let unreachable = vec![status_lacks(SEEN_REPLY), failure(FailureCause::Unreachable)];
    let repeated =
        vec![is_syn(), IS_NEW, MatchFlags(CT_STATUS, CONFIRMED), failure(FailureCause::Unanswered)];
    [skip_loopback(), refused, repeated, vec![is_syn(), IS_NEW, goto(FailoverChain::TcpFirstSyn)]]
        .into_iter()
        .chain(icmp_errors(family).map(|test| [test, unreachable.clone()].concat()))
        .collect()
}

/// A SYN that this node drops, as at a blackhole route, leaves no conntrack entry by which to know
/// its repeat. Recording every SYN would slow all connections down, so only those to an endpoint
/// that has not just answered come here.
fn tcp_first_syn() -> Vec<Rule> {
    vec![
        vec![jump(FailoverChain::LoadEndpoint)],
        // Otherwise the repeat would follow its client's pin to the same endpoint.
        tcp([add(Attempts), lacks(Refused), add(Tried)]),
        report(Protocol::Tcp, vec![contains(OnTrial)], FailureCause::Unanswered),
        vec![clear_priority()],
    ]
}

/// If a set is full, its rule ends there, and the failure reaches the client.
fn tcp_failure(cause: FailureCause) -> Vec<Rule> {
    let suppress = || goto(FailoverChain::Suppress(cause));
    let first =
        || tcp([lacks(Refused), add(Refused), add(JustRefused), refresh(Rescues), suppress()]);
    let second = |tests: &[_]| {
        tcp([&[contains(JustRefused), lacks(OnTrial)], tests, &[suppress()]].concat())
    };
    let rescue = match cause {
        // An endpoint gets the same connection twice only if there is no other.
        FailureCause::Refused => vec![first(), second(&[lacks(Tried)])],
        // One attempt can cause several errors at once, as when ARP gives up.
        FailureCause::Unreachable => vec![first(), second(&[])],
        // The SYN goes on to the same endpoint, which may only be slow. The daemon decides when to
        // delete the conntrack entry.
        FailureCause::Unanswered => vec![tcp([add(Attempts), add(Tried)])],
    };
    let evidence =
        vec![vec![jump(FailoverChain::LoadEndpoint)], report(Protocol::Tcp, Vec::new(), cause)];
    [vec![accept_if_superseded()], evidence, rescue, vec![vec![clear_priority()]]].concat()
}

/// A client must ignore a reset that acknowledges the wrong number. Linux also takes the first such
/// reset as a cue to repeat its SYN at once, where a dropped one would cost it a second.
fn suppress(cause: FailureCause) -> Vec<Rule> {
    let action = if cause == FailureCause::Refused { TCP_ACKSEQ.set_to(Number(1)) } else { DROP };
    vec![tcp([add(Attempts), add(Tried), action]), vec![clear_priority()]]
}

/// The packet's pin is that of the endpoint which was tried first. No rule can run after a
/// translation, so this SYN may keep the pin as its priority.
fn retry(keyed_by: FrontendKey, scope: Scope) -> Vec<Rule> {
    let first_slot = concat(&keyed_by.fields(&[numgen(1)])).into();
    let alternative = [
        report(Protocol::Tcp, vec![lacks(Refused), refresh(Rescues)], FailureCause::Unanswered),
        vec![Dnat(Set::Failover(Alternatives(keyed_by, scope)).look_up())],
    ];
    let first = vec![Dnat(Expression::Map(first_slot, Set::Backends(keyed_by, scope)))];
    alternative.into_iter().chain(load_if_needed(keyed_by)).chain([first]).collect()
}

fn udp_packets(node_ports: &NodePortScope) -> Vec<Rule> {
    let is_one_way = CT_STATUS.masked_is(Flags("(seen-reply | confirmed)", 0xa), CONFIRMED);
    let usual = vec![
        vec![is_datagram(), CT_DIRECTION.is(REPLY), goto(FailoverChain::UdpAnswer)],
        vec![is_datagram(), is_to_answering(), ACCEPT],
        udp([is_one_way, lacks(Served), ACCEPT]),
        vec![IS_RELATED, is(Protocol::Udp), contains(Answering), ACCEPT],
    ];
    [usual, if_failover_applies(node_ports, Protocol::Udp, FailoverChain::UdpSuspect)].concat()
}

/// A NodePort's number may also be the port of a ClusterIP, or one that another program translates
/// on another address.
fn if_failover_applies(
    node_ports: &NodePortScope,
    protocol: Protocol,
    next: FailoverChain,
) -> Vec<Rule> {
    let no_cluster_ip =
        Statement::MatchSet(CT_ORIGINAL_DADDR.into(), Compare::IsNot, Set::ClusterIps);
    let to_node_port = |range: Option<Statement>| {
        let tests = [is(protocol), contains(Frontends(FrontendKey::NodePort))];
        tests.into_iter().chain(range).chain([no_cluster_ip.clone(), goto(next)]).collect()
    };
    let mut rules = vec![vec![is(protocol), contains(Frontends(FrontendKey::Address)), goto(next)]];
    match node_ports {
        NodePortScope::All => rules.push(to_node_port(None)),
        NodePortScope::Within(ranges) => {
            rules.extend(ranges.iter().map(|&it| to_node_port(Some(CT_ORIGINAL_DADDR.is(it)))));
        }
    }
    rules
}

/// The tests for the errors that end a connection attempt: destination unreachable, and time
/// exceeded, which a routing loop causes. "Fragmentation needed" is no failure.
fn icmp_errors(family: Family) -> impl Iterator<Item = Rule> {
    let (unreachable, exceeded) = if family == Family::V4 { (3, 11) } else { (1, 3) };
    let of_type =
        |name, number| vec![IS_RELATED, CT_DIRECTION.is(REPLY), ICMP_TYPE.is(Symbol(name, number))];
    let mut unreachable = of_type("destination-unreachable", unreachable);
    unreachable.extend((family == Family::V4).then(|| ICMP_CODE.is_not(Symbol("frag-needed", 4))));
    [unreachable, of_type("time-exceeded", exceeded)].into_iter()
}

/// If `tests` hold, reports that the endpoint with the packet's pin has failed.
fn report(protocol: Protocol, tests: Rule, cause: FailureCause) -> Rule {
    [vec![is(protocol)], tests, tell(Reports(protocol, cause))].concat()
}

/// The log only wakes the daemon, since many kernels cannot attach a conntrack entry to it.
fn tell(reports: FailoverSet) -> Rule {
    let update = SetUpdate::Refresh(timeout(ReportRates));
    let limit = Meter { update, set: Set::Failover(ReportRates), rate: REPORTS_PER_ENDPOINT };
    vec![lacks(reports), limit, Limit(REPORTS_PER_RULE), add(reports), Log(LOG_GROUP)]
}

/// The node's packets to itself have been seen in the output hook.
fn skip_loopback() -> Rule {
    vec![IIFNAME.is(Constant::Interface(InterfaceName::new("lo").expect("a valid name"))), ACCEPT]
}

/// For a client's packet, whose destination has become the endpoint.
fn is_to_answering() -> Statement {
    let endpoint = concat(&[IP_DADDR, META_L4PROTO, TH_DPORT]);
    Statement::MatchSet(endpoint, Compare::Is, Set::Failover(Answering))
}

/// For a reply, whose source is still the endpoint.
fn record_answer() -> Statement {
    let (update, key) =
        (SetUpdate::Refresh(timeout(Answering)), concat(&[IP_SADDR, META_L4PROTO, TH_SPORT]));
    Statement::UpdateSet { update, set: Set::Failover(Answering), key, value: None }
}

fn load_endpoint() -> Statement {
    Assign(PIN, hash(&[CT_REPLY_SADDR, CT_REPLY_SPORT]))
}

/// For a reply. It ends the rule unless the connection has been recorded.
fn load_first_endpoint() -> Statement {
    let connection = hash(&[CT_ORIGINAL_DADDR, CT_ORIGINAL_DPORT, IP_DADDR, TH_DPORT]);
    Assign(PIN, Expression::Map(connection.into(), Set::Failover(Attempts)))
}

/// `nft` knows the type of a conntrack port only after such a test in the same rule.
fn is(protocol: Protocol) -> Statement {
    CT_PROTOCOL.is(Constant::Protocol(protocol))
}

fn tcp(statements: impl IntoIterator<Item = Statement>) -> Rule {
    [is(Protocol::Tcp)].into_iter().chain(statements).collect()
}

fn udp(statements: impl IntoIterator<Item = Statement>) -> Rule {
    [is(Protocol::Udp)].into_iter().chain(statements).collect()
}

/// As opposed to an ICMP error about one.
fn is_datagram() -> Statement {
    META_L4PROTO.is(Constant::Protocol(Protocol::Udp))
}

/// Likewise.
fn is_segment() -> Statement {
    META_L4PROTO.is(Constant::Protocol(Protocol::Tcp))
}

/// As opposed to a SYN-ACK.
fn is_syn() -> Statement {
    TCP_FLAGS.masked_is(SYN_ACK, SYN)
}

fn status_lacks(flag: Constant) -> Statement {
    CT_STATUS.masked_is(flag, Number(0))
}

fn contains(set: FailoverSet) -> Statement {
    Set::Failover(set).contains()
}

fn lacks(set: FailoverSet) -> Statement {
    Set::Failover(set).lacks()
}

fn add(set: FailoverSet) -> Statement {
    Set::Failover(set).update(SetUpdate::Add(timeout(set)))
}

fn refresh(set: FailoverSet) -> Statement {
    Set::Failover(set).update(SetUpdate::Refresh(timeout(set)))
}

fn timeout(set: FailoverSet) -> Duration {
    set.timeout().expect("rules add only to sets with a timeout")
}

fn jump(chain: FailoverChain) -> Statement {
    statement::jump(Chain::Failover(chain))
}

fn goto(chain: FailoverChain) -> Statement {
    statement::goto(Chain::Failover(chain))
}
