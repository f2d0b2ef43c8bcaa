//! Finding other programs' chains that drop by default.

use super::batch::{CHAIN_NAME, RULE_CHAIN, RULE_EXPRESSIONS, TABLE};
use super::{Connection, Request, SUBSYSTEM, Verdict};
use crate::Error;
use crate::wire::{Attributes, Header, Writer};

pub(super) const HOOK: u16 = 4;
pub(super) const HOOK_NUMBER: u16 = 1;
pub(super) const POLICY: u16 = 5;
pub(super) const DROP: u32 = 0;
const INPUT: u32 = 1;
const FORWARD: u32 = 2;
/// The kernel allows no deeper calls.
const DEEPEST: usize = 16;

/// An input or forward chain that drops by default.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DroppingChain {
    /// As the program that lists it names it.
    pub name: String,
    /// Whether it is `INPUT` or `FORWARD` in the filter table of iptables.
    pub is_iptables: bool,
}

/// A rule that applies to every packet, or at least to every translated one.
enum Step {
    End(End),
    Jump(String),
    Goto(String),
    /// `ct status dnat accept`.
    AcceptTranslated,
    /// A rule that returns under some condition.
    MayReturn,
}

/// What a chain does with the packets that none of its conditional rules match.
#[derive(Clone, Copy, PartialEq, Eq)]
enum End {
    Accept,
    Drop,
    Return,
}

#[derive(Clone, Copy)]
struct Walk<'a> {
    family: u8,
    table: &'a str,
    hook: u32,
    accepting: &'a [&'a str],
}

impl Connection {
    /// The input and forward chains that drop by default: by their policy, or by a drop or reject
    /// that has no condition, there or in a chain that they always call. A chain does not count if
    /// it first calls one of `accepting`, nor a forward chain that first accepts all that is
    /// translated.
    pub fn dropping_chains(&mut self, accepting: &[&str]) -> Result<Vec<DroppingChain>, Error> {
        let mut found = Vec::new();
        for (family, family_name) in [(1, "inet"), (2, "ip"), (10, "ip6")] {
            let mut hooked = Vec::new();
            self.each(
                Request::GetChain,
                family,
                |_| {},
                |chain| {
                    let hook = chain.nested(HOOK).and_then(|hook| hook.number(HOOK_NUMBER));
                    if let Some(hook @ (INPUT | FORWARD)) = hook {
                        let names = [TABLE, CHAIN_NAME].map(|it| chain.text(it).unwrap_or("?"));
                        hooked.push((names.map(str::to_owned), hook, chain.number(POLICY)));
                    }
                },
            )?;
            for ([table, name], hook, policy) in hooked {
                let end = self.walk(Walk { family, table: &table, hook, accepting }, &name, 0)?;
                if end == End::Drop || end == End::Return && policy == Some(DROP) {
                    let is_iptables = family_name != "inet"
                        && table == "filter"
                        && matches!(&*name, "INPUT" | "FORWARD");
                    found.push(DroppingChain {
                        name: format!("{family_name} {table} {name}"),
                        is_iptables,
                    });
                }
            }
        }
        Ok(found)
    }

    /// Reads one chain at a time, because kube-proxy's table may hold a hundred thousand rules.
    fn walk(&mut self, walk: Walk<'_>, chain: &str, depth: usize) -> Result<End, Error> {
        if depth > DEEPEST {
            return Ok(End::Return);
        }
        let filter = |out: &mut Writer| {
            out.text(TABLE, walk.table);
            out.text(RULE_CHAIN, chain);
        };
        let mut steps = Vec::new();
        self.each(Request::GetRule, walk.family, filter, |rule| {
            steps.extend(rule.nested(RULE_EXPRESSIONS).and_then(step));
        })?;
        for step in steps {
            match step {
                Step::End(end) => return Ok(end),
                Step::Jump(next) if walk.accepting.contains(&&*next) => return Ok(End::Accept),
                Step::Goto(next) => return self.walk(walk, &next, depth + 1),
                Step::Jump(next) => match self.walk(walk, &next, depth + 1)? {
                    End::Return => {}
                    end => return Ok(end),
                },
                Step::AcceptTranslated if walk.hook == FORWARD => return Ok(End::Accept),
                // Such a chain returns the good packets and drops the rest, as those of ufw do.
                Step::MayReturn if depth > 0 => break,
                Step::AcceptTranslated | Step::MayReturn => {}
            }
        }
        Ok(End::Return)
    }

    fn each(
        &mut self,
        request: Request,
        family: u8,
        filter: impl FnOnce(&mut Writer),
        mut each: impl FnMut(Attributes<'_>),
    ) -> Result<(), Error> {
        let header = Header { kind: SUBSYSTEM << 8 | request as u16, family, ..Header::default() };
        self.socket.dump("list nftables", header, filter, |message| {
            each(message.attributes());
            Ok(())
        })?;
        Ok(())
    }
}

/// An expression's name and its attributes.
type Expression<'a> = (&'a str, Attributes<'a>);

/// The name of an iptables match or target.
pub(super) const EXTENSION: u16 = 1;

pub(super) fn expressions(rule: Attributes<'_>) -> impl Iterator<Item = Expression<'_>> {
    const NAME: u16 = 1;
    const DATA: u16 = 2;
    (rule.iter().map(|it| Attributes(it.value())))
        .map(|it| (it.text(NAME).unwrap_or_default(), it.nested(DATA).unwrap_or_default()))
}

pub(super) fn verdict_of((name, data): Expression<'_>) -> Option<Verdict> {
    const IMMEDIATE_DATA: u16 = 2;
    const DATA_VERDICT: u16 = 2;
    let immediate = data.nested(IMMEDIATE_DATA).filter(|_| name == "immediate")?;
    Verdict::decode(immediate.nested(DATA_VERDICT)?)
}

fn step(rule: Attributes<'_>) -> Option<Step> {
    let matters = |&(name, data): &Expression<'_>| match name {
        "counter" | "log" => false,
        "match" => data.text(EXTENSION) != Some("comment"),
        _ => true,
    };
    let expressions = Vec::from_iter(expressions(rule).filter(matters));
    let (&last, conditions) = expressions.split_last()?;
    match (conditions, last_step(last)?) {
        ([], step) => Some(step),
        (_, Step::End(End::Return)) => Some(Step::MayReturn),
        (_, Step::End(End::Accept)) if is_translated(conditions) => Some(Step::AcceptTranslated),
        _ => None,
    }
}

fn last_step((name, data): Expression<'_>) -> Option<Step> {
    if name == "reject" || name == "target" && data.text(EXTENSION) == Some("REJECT") {
        return Some(Step::End(End::Drop));
    }
    match verdict_of((name, data))? {
        Verdict::Drop => Some(Step::End(End::Drop)),
        Verdict::Accept => Some(Step::End(End::Accept)),
        Verdict::Jump(chain) => Some(Step::Jump(chain.into())),
        Verdict::Goto(chain) => Some(Step::Goto(chain.into())),
        Verdict::Return => Some(Step::End(End::Return)),
        Verdict::Other(_) => None,
    }
}

/// Whether these are `ct status dnat`: the status, masked, is not zero.
fn is_translated(conditions: &[Expression<'_>]) -> bool {
    const CT_KEY: u16 = 2;
    const STATUS: u32 = 2;
    const MASK: u16 = 4;
    const DESTINATION_NAT: u32 = 1 << 5;
    const OPERATOR: u16 = 2;
    const NOT_EQUAL: u32 = 1;
    const OPERAND: u16 = 3;
    const VALUE: u16 = 1;
    let [("ct", ct), ("bitwise", bitwise), ("cmp", compare)] = *conditions else { return false };
    let word = |of: Attributes<'_>, kind| {
        Some(u32::from_ne_bytes(of.nested(kind)?.raw(VALUE)?.try_into().ok()?))
    };
    ct.number(CT_KEY) == Some(STATUS)
        && word(bitwise, MASK).is_some_and(|mask| mask & DESTINATION_NAT != 0)
        && compare.number(OPERATOR) == Some(NOT_EQUAL)
        && word(compare, OPERAND) == Some(0)
}
