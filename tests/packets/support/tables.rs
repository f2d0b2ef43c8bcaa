//! What the kernel's tables hold, in a form that can be compared.

use std::collections::{BTreeMap, BTreeSet};

use sluice_lab::{Host, ProxyCommand, wait_for_eq};

/// The lines that `nft` lists for each chain, set and map. Elements are sorted; rules are not.
#[derive(Debug, PartialEq)]
pub(crate) struct Tables(BTreeMap<String, Vec<String>>);

impl Tables {
    /// Leaves out only what failover's rules record about the last few seconds of traffic.
    pub(crate) fn of(host: &Host) -> Self {
        Self::parse(&host.nft("list ruleset"), |name, elements| match holds_records(name) {
            true => Vec::new(),
            false => elements,
        })
    }

    /// The tables that `sluice --dry-run` prints, loaded by `nft` on a host of their own.
    #[track_caller]
    pub(crate) fn compiled(sluice: ProxyCommand) -> Self {
        let host = Host::isolated();
        host.nft(&sluice.arg("--dry-run").run("").success());
        Self::without_history(&host)
    }

    /// Asserts that `node` has these [`compiled`](Self::compiled) tables. It may have more chains
    /// and sets, and rules that read those sets, because the daemon removes unused ones after a delay.
    #[track_caller]
    pub(crate) fn assert_in_force(&self, node: &Host) {
        let mut found = Self::without_history(node);
        let unused = Vec::from_iter(found.0.extract_if(.., |name, _| !self.0.contains_key(name)));
        for (name, _) in unused {
            let Some((set, table)) = name.strip_prefix("set ").and_then(|it| it.split_once(' '))
            else {
                continue;
            };
            let chains = found.0.iter_mut().filter(|(name, _)| name.ends_with(table));
            chains.for_each(|(_, rules)| rules.retain(|it| !it.contains(&format!("@{set} "))));
        }
        found.assert_same(self);
    }

    /// Waits until `node` has these [`compiled`](Self::compiled) tables and nothing else.
    #[track_caller]
    pub(crate) fn wait_until_alone(&self, node: &Host) {
        let differences = || Self::without_history(node).differences(self).join("\n");
        wait_for_eq("what is left over", differences, "");
    }

    #[track_caller]
    pub(crate) fn assert_same(&self, wanted: &Self) {
        assert!(self == wanted, "the tables differ:\n{}", self.differences(wanted).join("\n"));
    }

    fn differences(&self, wanted: &Self) -> Vec<String> {
        let describe = |name: &String| match (self.0.get(name), wanted.0.get(name)) {
            (None, _) => Some(format!("{name} is missing")),
            (_, None) => Some(format!("{name} is left over")),
            (Some(found), Some(wanted)) => (found != wanted).then(|| {
                let extra = Vec::from_iter(found.iter().filter(|it| !wanted.contains(it)));
                let missing = Vec::from_iter(wanted.iter().filter(|it| !found.contains(it)));
                format!("{name} differs: it has {extra:?} and lacks {missing:?}")
            }),
        };
        let names = BTreeSet::from_iter(self.0.keys().chain(wanted.0.keys()));
        names.into_iter().filter_map(describe).collect()
    }

    /// Leaves out which endpoint has which slot, and what the packet path notes and counts.
    pub(crate) fn without_history(host: &Host) -> Self {
        let split_slot = |element: &String| {
            let (key, endpoint) = element.split_once(" : ").expect("an element of a map");
            let (frontend, _slot) = key.rsplit_once(" . ").expect("a frontend and a slot");
            [key.to_owned(), format!("{frontend} : {endpoint}")]
        };
        let uncounted = |it: &String| it.split_once(" packets ").expect("a counter").0.to_owned();
        Self::parse(&host.nft("list ruleset"), |name, elements| match name {
            _ if name.starts_with("map clients/") || name.ends_with("-clients") => Vec::new(),
            _ if name.ends_with("-arrivals") || name.ends_with("-senders") => Vec::new(),
            _ if holds_records(name) => Vec::new(),
            _ if name.starts_with("map ") && name.ends_with("-alternatives") => {
                let frontend = |it| split_slot(it)[1].split(" : ").next().unwrap().to_owned();
                elements.iter().map(frontend).collect()
            }
            _ if name.ends_with("-connections") || name.ends_with("-rejections") => {
                elements.iter().map(uncounted).collect()
            }
            _ if name.starts_with("map ") && name.ends_with("-backends") => {
                elements.iter().flat_map(split_slot).collect()
            }
            _ => elements,
        })
    }

    fn parse(listing: &str, edit: impl Fn(&str, Vec<String>) -> Vec<String>) -> Self {
        let mut objects = BTreeMap::new();
        for table in listing.split_terminator("\n}\n") {
            let (table, body) = table.split_once(" {\n").expect("a table");
            for object in body.split_terminator("\n\t}").filter(|it| !it.trim().is_empty()) {
                let (name, body) = object.trim().split_once(" {").expect("a chain, set or map");
                let (lines, elements) = body.split_once("elements = {").unwrap_or((body, ""));
                let elements = elements.trim_end_matches('}').split_terminator(',');
                let mut elements = edit(name, elements.map(|it| it.trim().to_owned()).collect());
                elements.sort();
                let lines = lines.trim().lines().map(|line| line.trim().to_owned());
                // The kernel gives a set a size when a rule first updates it, and may never change it.
                let lines = lines.filter(|line| !line.starts_with("size "));
                objects.insert(format!("{name} of {table}"), lines.chain(elements).collect());
            }
        }
        assert!(!objects.is_empty(), "no tables in {listing:?}");
        Self(objects)
    }
}

/// Whether the elements of the set with this name expire. Those of `failover-on-trial` do not.
fn holds_records(name: &str) -> bool {
    ["set running", "set superseded"].contains(&name)
        || (name.contains(" failover-") || name.contains(" report")) && !name.ends_with("-on-trial")
}
