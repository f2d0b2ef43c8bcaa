//! The filter and nat tables of iptables-nft.
//!
//! iptables refuses a whole table for one rule that it cannot decode. The rules here therefore have
//! the form that its first releases wrote and all later ones read: matches of `nft_compat`.

use std::collections::BTreeMap;

use netlink_packet_core::{NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE};
use nix::errno::Errno;

use super::batch::{BEGIN, CHAIN_NAME, END, RULE_CHAIN, RULE_EXPRESSIONS, TABLE};
use super::expression::instruction;
use super::firewalls::{DROP, EXTENSION, HOOK, HOOK_NUMBER, POLICY, expressions, verdict_of};
use super::{
    Compare, Connection, Expression, Register, Request, SUBSYSTEM, Source, Table, Verdict,
};
use crate::Error;
use crate::wire::{Attributes, Header, Writer};
use crate::xtables::{BuiltIn, Chain, Chains, Conditions, Edit, Match, Rule, Target};

const RULE_HANDLE: u16 = 3;
const MATCH_REVISION: u16 = 2;
const MATCH_DATA: u16 = 3;
const META_L4PROTO: u32 = 16;

/// Some chains of a table, and what it takes to edit them.
#[derive(Debug)]
pub struct IptablesDump {
    /// Those of the chains asked for that exist.
    pub chains: Chains,
    table: Table,
    /// The handles of each chain's rules.
    handles: BTreeMap<&'static str, Vec<u64>>,
    generation: u32,
}

impl Connection {
    /// Reads the named chains and no others, however large the table is.
    pub fn read_iptables(
        &mut self,
        table: Table,
        names: impl IntoIterator<Item = &'static str>,
    ) -> Result<IptablesDump, Error> {
        let generation = self.generation()?;
        let (mut chains, mut handles) = (Chains::new(), BTreeMap::<_, Vec<u64>>::new());
        for name in names {
            let Some(mut chain) = self.look_up_chain(table, name)? else { continue };
            let filter = |out: &mut Writer| {
                out.text(TABLE, table.name);
                out.text(RULE_CHAIN, name);
            };
            self.socket.dump("list rules", Request::GetRule.header(table), filter, |message| {
                let rule = message.attributes();
                let handle = rule.raw(RULE_HANDLE).and_then(|it| it.try_into().ok());
                let handle = u64::from_be_bytes(handle.ok_or(Error::Malformed)?);
                handles.entry(name).or_default().push(handle);
                chain
                    .rules
                    .push(rule.nested(RULE_EXPRESSIONS).and_then(decode).unwrap_or(Rule::Other));
                Ok(())
            })?;
            chains.insert(name, chain);
        }
        Ok(IptablesDump { chains, table, handles, generation })
    }

    /// Applies `edits` atomically. If they touch a built-in chain, where other programs write too,
    /// this fails with `ERESTART` after any commit since `read` was made.
    pub fn edit_iptables(&mut self, read: IptablesDump, edits: &[Edit]) -> Result<(), Error> {
        const GENERATION: u16 = 1;
        if edits.is_empty() {
            return Ok(());
        }
        let marker = |kind| Header { kind, resource: SUBSYSTEM, ..Header::default() };
        let mut batch = EditBatch { read, out: Writer::default(), last_message: 0 };
        batch.out.message(marker(BEGIN), |out| {
            if edits.iter().any(|it| matches!(it, Edit::AddJump { .. } | Edit::DeleteRule(..))) {
                out.number(GENERATION, batch.read.generation);
            }
        });
        edits.iter().try_for_each(|edit| batch.add(edit))?;
        batch.out.add_flags(batch.last_message, NLM_F_ACK);
        batch.out.message(marker(END), |_| {});
        if batch.out.bytes.len() > self.batch_limit {
            self.socket.grow_send_buffer(batch.out.bytes.len())?;
        }
        match self.socket.transact(&batch.out.bytes)? {
            None => Ok(()),
            Some((_, errno)) => Err(Error::Refused {
                request: format!("edit the {} table", batch.read.table.name),
                errno,
            }),
        }
    }

    /// The chain without its rules.
    fn look_up_chain(&mut self, table: Table, name: &str) -> Result<Option<Chain>, Error> {
        let (mut out, mut found) = (Writer::default(), None);
        out.message(Request::GetChain.header(table), |out| {
            out.text(TABLE, table.name);
            out.text(CHAIN_NAME, name);
        });
        self.socket.look_up("look up a chain", &out.bytes, |message| {
            let drops = message.attributes().number(POLICY) == Some(DROP);
            found = Some(Chain { drops, rules: Vec::new() });
            Ok(())
        })?;
        Ok(found)
    }
}

struct EditBatch {
    read: IptablesDump,
    out: Writer,
    last_message: usize,
}

impl EditBatch {
    fn add(&mut self, edit: &Edit) -> Result<(), Error> {
        const RULE_POSITION: u16 = 6;
        match *edit {
            Edit::SetAccepts(chain, ref accepts) => {
                self.empty_chain(chain);
                for conditions in accepts {
                    self.message(Request::NewRule, NLM_F_CREATE | NLM_F_APPEND, |out| {
                        encode(out, chain, conditions, |out| {
                            Expression::Verdict(Verdict::Accept).encode(out)
                        });
                    });
                }
            }
            Edit::SetTarget(chain, Target(ref target)) => {
                self.empty_chain(chain);
                self.message(Request::NewRule, NLM_F_CREATE | NLM_F_APPEND, |out| {
                    encode(out, chain, &Conditions::default(), |out| {
                        extension(out, "target", target)
                    });
                });
            }
            Edit::DeleteChain(chain) => {
                self.message(Request::DeleteChain, 0, |out| out.text(CHAIN_NAME, chain));
            }
            Edit::AddJump { from, position, to, ref conditions } => {
                if !self.read.chains.contains_key(from.name()) {
                    self.add_built_in(from);
                }
                let after = position.checked_sub(1).map(|it| self.handle(from, it)).transpose()?;
                let flags = NLM_F_CREATE | after.map_or(0, |_| NLM_F_APPEND);
                self.message(Request::NewRule, flags, |out| {
                    after.into_iter().for_each(|it| out.raw(RULE_POSITION, &it.to_be_bytes()));
                    let jump = Expression::Verdict(Verdict::Jump(to.into()));
                    encode(out, from.name(), conditions, |out| jump.encode(out));
                });
            }
            Edit::DeleteRule(chain, position) => {
                let handle = self.handle(chain, position)?;
                self.message(Request::DeleteRule, 0, |out| {
                    out.text(RULE_CHAIN, chain.name());
                    out.raw(RULE_HANDLE, &handle.to_be_bytes());
                });
            }
        }
        Ok(())
    }

    fn empty_chain(&mut self, chain: &str) {
        self.message(Request::NewChain, NLM_F_CREATE, |out| out.text(CHAIN_NAME, chain));
        self.message(Request::DeleteRule, 0, |out| out.text(RULE_CHAIN, chain));
    }

    /// iptables-nft creates a built-in chain only when it gets a rule or a policy.
    fn add_built_in(&mut self, chain: BuiltIn) {
        const PRIORITY: u16 = 2;
        const TYPE: u16 = 7;
        const DESTINATION_NAT: i32 = -100;
        // Each of the two tables is named after the type of its chains.
        let kind = self.read.table.name;
        let priority = if kind == "nat" { DESTINATION_NAT } else { 0 };
        self.message(Request::NewChain, NLM_F_CREATE, |out| {
            out.text(CHAIN_NAME, chain.name());
            out.nest(HOOK, |out| {
                out.number(HOOK_NUMBER, chain as u32);
                out.number(PRIORITY, priority.cast_unsigned());
            });
            out.text(TYPE, kind);
        });
    }

    fn handle(&self, chain: BuiltIn, position: usize) -> Result<u64, Error> {
        let handle = self.read.handles.get(chain.name()).and_then(|it| it.get(position));
        handle.copied().ok_or_else(|| Errno::ERANGE.into())
    }

    fn message(&mut self, request: Request, flags: u16, attributes: impl FnOnce(&mut Writer)) {
        let table = self.read.table;
        self.last_message = self.out.bytes.len();
        self.out.message(Header { flags, ..request.header(table) }, |out| {
            out.text(TABLE, table.name);
            attributes(out);
        });
    }
}

fn encode(
    out: &mut Writer,
    chain: &str,
    conditions: &Conditions,
    action: impl FnOnce(&mut Writer),
) {
    const RULE_COMPAT: u16 = 5;
    const COMPAT_PROTOCOL: u16 = 1;
    const COMPAT_FLAGS: u16 = 2;
    out.text(RULE_CHAIN, chain);
    if conditions.protocol != 0 {
        // A match checks that its rule is for its protocol.
        out.nest(RULE_COMPAT, |out| {
            out.number(COMPAT_PROTOCOL, conditions.protocol.into());
            out.number(COMPAT_FLAGS, 0);
        });
    }
    out.nest(RULE_EXPRESSIONS, |out| {
        if conditions.protocol != 0 {
            let protocol = [conditions.protocol].into_iter().collect();
            Expression::Load(Source::Meta(META_L4PROTO), Register(0)).encode(out);
            Expression::Compare(Register(0), Compare::Is, protocol).encode(out);
        }
        conditions.matches.iter().for_each(|it| extension(out, "match", it));
        instruction(out, "counter", &[], |_| {});
        action(out);
    });
}

fn extension(out: &mut Writer, kind: &str, Match { name, revision, data }: &Match) {
    instruction(out, kind, &[(MATCH_REVISION, (*revision).into())], |out| {
        out.text(EXTENSION, name);
        out.raw(MATCH_DATA, data);
    });
}

/// `None` for a rule that neither jumps nor has the form that [`encode`] gives to an accept.
pub(super) fn decode(rule: Attributes<'_>) -> Option<Rule> {
    const META_KEY: u16 = 2;
    const OPERATOR: u16 = 2;
    const OPERAND: u16 = 3;
    const VALUE: u16 = 1;
    let expressions = Vec::from_iter(expressions(rule).filter(|&(name, _)| name != "counter"));
    let (&last, conditions) = expressions.split_last()?;
    match verdict_of(last)? {
        Verdict::Jump(chain) | Verdict::Goto(chain) => return Some(Rule::Jump(chain.into())),
        Verdict::Accept => {}
        Verdict::Drop | Verdict::Return | Verdict::Other(_) => return None,
    }
    let (protocol, matches) = match conditions {
        [("meta", meta), ("cmp", compare), matches @ ..]
            if meta.number(META_KEY) == Some(META_L4PROTO)
                && compare.number(OPERATOR) == Some(Compare::Is as u32) =>
        {
            (*compare.nested(OPERAND)?.raw(VALUE)?.first()?, matches)
        }
        matches => (0, matches),
    };
    let matches = matches.iter().map(|&(kind, attributes)| {
        Some(Match {
            name: attributes.text(EXTENSION).filter(|_| kind == "match")?.to_owned(),
            revision: attributes.number(MATCH_REVISION)?.try_into().ok()?,
            data: attributes.raw(MATCH_DATA)?.to_vec(),
        })
    });
    Some(Rule::Accept(Conditions { protocol, matches: matches.collect::<Option<_>>()? }))
}
