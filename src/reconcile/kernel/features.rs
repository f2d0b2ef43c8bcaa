//! Names what the kernel lacks. Of a missing module it says only "No such file or directory".

use std::time::Duration;

use anyhow::ensure;
use nix::errno::Errno;
use sluice_model::{Family, Routing};
use sluice_netfilter::Error;
use sluice_netfilter::nft::Expression::{self, Dnat, Hash, Load, Masquerade, Reject, Update};
use sluice_netfilter::nft::{
    Connection, Hook, HookKind, HookPoint, Operation, Rate, Register, Set, SetData, SetUpdate,
    Source,
};
use sluice_rules::{LOG_GROUP, table};
use sluice_status::Diagnosis;

use crate::node::nftables::scratch_table;

const CHAIN: &str = "check";
const FIRST: Register = Register(0);
const CT_STATUS: Source = Source::Ct(2, None);
const FIB_DADDR_TYPE: Source = Source::FibType(2);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Routing,
    Affinity,
    Failover,
}

/// What the kernel can do, given that it can route.
#[derive(Debug)]
pub(super) struct Survey {
    pub(super) has_failover: bool,
    pub(super) warnings: Vec<String>,
}

struct Feature {
    /// With the way to get it.
    name: String,
    needed_for: Purpose,
    /// They follow the making of a table.
    operations: Vec<Operation>,
}

/// Fails if no rules could be written. Everything is tried in batches that are never committed.
pub(super) fn check(
    connection: &mut Connection,
    families: &[Family],
    routing: &Routing,
) -> anyhow::Result<Survey> {
    let all =
        families.iter().flat_map(|&family| features(family, routing).map(move |it| (family, it)));
    check_these(connection, &Vec::from_iter(all))
}

fn check_these(connection: &mut Connection, all: &[(Family, Feature)]) -> anyhow::Result<Survey> {
    // Undoing a batch takes the kernel some milliseconds, so first there is one for all.
    if rehearse(connection, all).is_ok() {
        return Ok(Survey { has_failover: true, warnings: Vec::new() });
    }
    let (mut missing, mut doubts, mut has_failover) = (Vec::new(), Vec::new(), true);
    for one @ (_, Feature { name, needed_for, .. }) in all {
        let Err(error) = rehearse(connection, std::slice::from_ref(one)) else { continue };
        if !matches!(error.errno(), Some(Errno::ENOENT | Errno::EOPNOTSUPP | Errno::EINVAL)) {
            doubts.push(format!("cannot tell whether this kernel has {name}: {error}"));
        } else if *needed_for == Purpose::Failover {
            has_failover = false;
            doubts.push(format!(
                "this kernel lacks {name}, so failover is off; load the module on the node with \
                 modprobe and restart sluice, or set --failover=false"
            ));
        } else if *needed_for == Purpose::Affinity {
            doubts.push(format!(
                "this kernel lacks {name}, so it will refuse Services with sessionAffinity"
            ));
        } else if !missing.contains(&name.as_str()) {
            missing.push(name);
        }
    }
    ensure!(
        missing.is_empty(),
        Diagnosis::new(
            format!("this kernel lacks {}", missing.join(", ")),
            "load the modules on the node with modprobe, or use another kernel",
        )
    );
    doubts.sort();
    doubts.dedup();
    Ok(Survey { has_failover, warnings: doubts })
}

fn rehearse(connection: &mut Connection, features: &[(Family, Feature)]) -> Result<(), Error> {
    let mut batch = connection.batch();
    for (family, feature) in features {
        let scratch = scratch_table(*family);
        let operations = [&Operation::AddTable].into_iter().chain(&feature.operations);
        if !batch.try_extend(&Vec::from_iter(operations.map(|it| (scratch, it.clone())))) {
            return Err(Errno::EMSGSIZE.into());
        }
    }
    connection.rehearse(batch)
}

/// In a chain without a hook, so that it depends on no other feature.
fn rule(expressions: &[Expression]) -> Vec<Operation> {
    let rules = vec![expressions.to_vec()];
    vec![Operation::AddChain(CHAIN.into(), None), Operation::SetRules(CHAIN.into(), rules)]
}

fn features(family: Family, routing: &Routing) -> impl Iterator<Item = Feature> + use<> {
    let (ip, family) = (if family == Family::V4 { "ipv4" } else { "ipv6" }, table(family).family);
    let nat = Operation::AddChain(
        "nat".into(),
        Some(Hook { kind: HookKind::Nat, point: HookPoint::Output, priority: 0 }),
    );
    let clients = Operation::AddSet(Set {
        name: "clients".into(),
        key_type: 0,
        key_length: 4,
        data: SetData::Bytes { data_type: 0, length: 4 },
        dynamic: true,
        size: None,
        counters: false,
        user_data: Vec::new(),
    });
    // The kernel refuses a rule that reads a register before it is written.
    let fill = Expression::Constant([0; 16].into_iter().collect(), FIRST);
    let hash = Hash { from: FIRST, length: 4, seed: 1, modulus: 2, offset: 0, into: FIRST };
    let update = |update| Update {
        map: "clients".into(),
        update,
        key: FIRST,
        value: Some(FIRST),
        limit: None,
    };
    let refresh = update(SetUpdate::Refresh(Duration::from_secs(1)));

    let updates = rule(&[fill.clone(), refresh, update(SetUpdate::Delete)]);
    let needed = [
        ("NAT chains (nft_chain_nat)".into(), vec![nat]),
        (
            "dnat (nft_nat)".into(),
            rule(&[fill.clone(), Dnat { family, address: FIRST, port: Some(FIRST) }]),
        ),
        ("masquerade (nft_masq)".into(), rule(&[Masquerade])),
        ("ct (nft_ct)".into(), rule(&[Load(CT_STATUS, FIRST)])),
        ("numgen (nft_numgen)".into(), rule(&[Load(Source::Random(2), FIRST)])),
        (format!("fib (nft_fib_{ip})"), rule(&[Load(FIB_DADDR_TYPE, FIRST)])),
        (format!("reject (nft_reject_{ip})"), rule(&[Reject(family)])),
        ("maps that rules update (dynset)".into(), [vec![clients], updates].concat()),
    ];
    let for_gate = routing
        .drain_port
        .is_some()
        .then(|| ("redirect for --drain-peers (nft_redir)".into(), rule(&[Expression::Redirect])));
    let for_affinity = ("jhash (nft_hash)".to_owned(), rule(&[fill.clone(), hash]));
    let for_failover = [
        for_affinity.clone(),
        ("log (nft_log and nfnetlink_log)".into(), rule(&[Expression::Log(LOG_GROUP)])),
        ("limit (nft_limit)".into(), rule(&[Expression::Limit(Rate(1))])),
        (
            "rules that change a TCP header".into(),
            rule(&[fill, Expression::SetTcp { from: FIRST, offset: 8, length: 4 }]),
        ),
    ];
    let feature = |needed_for| move |(name, operations)| Feature { name, needed_for, operations };
    let wants_failover = routing.failover;
    (needed.into_iter().chain(for_gate).map(feature(Purpose::Routing)))
        .chain([for_affinity].map(feature(Purpose::Affinity)))
        .chain(
            for_failover
                .into_iter()
                .filter(move |_| wants_failover)
                .map(feature(Purpose::Failover)),
        )
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroU16;

    use sluice_lab::Lab;
    use sluice_netfilter::nft::Compare;

    use super::*;

    #[test]
    fn only_what_is_missing_is_named_and_nothing_is_committed() {
        let lab = Lab::new();
        let mut connection = lab.client.netns().run(Connection::open).unwrap();
        let before = connection.generation().unwrap();
        let mut all = Vec::new();
        for family in Family::BOTH {
            all.extend(
                features(
                    family,
                    &Routing { drain_port: Some(NonZeroU16::MIN), ..Routing::default() },
                )
                .map(|it| (family, it)),
            );
        }
        rehearse(&mut connection, &all).unwrap();

        // The kernel answers for a missing set as it does for a missing module.
        let operations = rule(&[Expression::Member(FIRST, Compare::Is, "absent".into())]);
        let needed_for = Purpose::Failover;
        all.push((
            Family::V4,
            Feature { name: "luck".into(), needed_for, operations: operations.clone() },
        ));
        let survey = check_these(&mut connection, &all).unwrap();
        assert!(!survey.has_failover && survey.warnings.len() == 1, "{survey:?}");
        assert!(survey.warnings[0].starts_with("this kernel lacks luck, so failover is off"));

        all.push((
            Family::V6,
            Feature { name: "magic".into(), needed_for: Purpose::Routing, operations },
        ));
        let error = check_these(&mut connection, &all).unwrap_err().to_string();
        assert!(error.starts_with("this kernel lacks magic;"), "{error}");
        assert_eq!(connection.generation().unwrap(), before);
    }
}
