//! Reading a table back.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, RandomState};

use nix::errno::Errno;

use super::batch::{
    CHAIN_NAME, ELEMENTS, RULE_CHAIN, RULE_EXPRESSIONS, SET_NAME, TABLE, TABLE_FLAGS,
};
use super::objects::{LIST_ITEM, SET_DESCRIPTION, SET_SIZE};
use super::{Bytes, Connection, Element, Expression, Hook, Request, Set, Table};
use crate::Error;
use crate::socket::Dump;
use crate::wire::{Attributes, Message, Writer};

/// How often a read is tried when commits to any table keep interrupting it.
const ATTEMPTS: usize = 5;
/// How often a set is listed while the kernel keeps resizing it. A resize takes milliseconds.
const LISTINGS: u8 = 10;
/// Each element that is looked up comes in a datagram of its own, and a stock receive buffer holds
/// about 160 of those.
const KEYS_AT_ONCE: usize = 64;

/// A table's chains, rules and sets as the kernel has them, without the elements.
#[derive(Clone, Debug, Default)]
pub struct TableDump {
    /// Whether the table has the `dormant` flag, with which its chains see no packets.
    pub dormant: bool,
    /// Its chains, by name.
    pub chains: BTreeMap<String, ChainDump>,
    /// Its named sets, by name.
    pub sets: BTreeMap<String, SetDump>,
}

/// A chain in the kernel. It is kept as the kernel sent it, and can only be compared.
#[derive(Clone, Debug)]
pub struct ChainDump {
    attributes: Vec<u8>,
    rules: Vec<Vec<u8>>,
}

/// A set in the kernel.
#[derive(Clone, Debug)]
pub struct SetDump {
    attributes: Vec<u8>,
}

impl TableDump {
    /// Whether it has a base chain, without which it sees no packets.
    pub fn is_hooked(&self) -> bool {
        self.chains.values().any(ChainDump::is_hooked)
    }
}

impl ChainDump {
    /// Whether it is a base chain.
    pub fn is_hooked(&self) -> bool {
        Attributes(&self.attributes).raw(4).is_some()
    }

    /// Whether it has exactly this hook, and with a hook the policy `accept`.
    pub fn has_hook(&self, hook: Option<Hook>) -> bool {
        hook.map_or(!self.is_hooked(), |hook| includes(&self.attributes, |out| hook.encode(out)))
    }

    /// Whether it has exactly these rules.
    pub fn has_rules(&self, rules: &[Vec<Expression>]) -> bool {
        let same_rule = |(found, rule): (&Vec<u8>, &Vec<Expression>)| {
            let mut sent = Writer::default();
            rule.iter().for_each(|expression| expression.encode(&mut sent));
            let found = Attributes(found);
            found.iter().count() == rule.len()
                && (found.iter().zip(Attributes(&sent.bytes).iter())).all(|(found, sent)| {
                    Attributes(found.value()).includes(Attributes(sent.value()))
                })
        };
        self.rules.len() == rules.len() && self.rules.iter().zip(rules).all(same_rule)
    }
}

impl SetDump {
    /// The number of its elements. Older kernels do not report it, and no kernel does for an empty
    /// set.
    pub fn count(&self) -> Option<u32> {
        const COUNT: u16 = 20;
        Attributes(&self.attributes).number(COUNT)
    }

    /// The most elements that it takes, if that is limited.
    pub fn size(&self) -> Option<u32> {
        Attributes(&self.attributes).nested(SET_DESCRIPTION)?.number(SET_SIZE)
    }

    /// Whether it has the type and flags of `set`.
    pub fn is_like(&self, set: &Set) -> bool {
        includes(&self.attributes, |out| set.encode_type(out))
    }
}

fn includes(found: &[u8], sent: impl FnOnce(&mut Writer)) -> bool {
    let mut out = Writer::default();
    sent(&mut out);
    Attributes(found).includes(Attributes(&out.bytes))
}

fn elements(message: Message<'_>, each: &mut impl FnMut(Element)) -> Result<(), Error> {
    for item in message.attributes().nested(ELEMENTS).unwrap_or_default().iter() {
        each(Element::decode(Attributes(item.value())).ok_or(Error::Malformed)?);
    }
    Ok(())
}

impl Connection {
    /// Reads a table, if it exists.
    ///
    /// On a node where some program commits all the time, the result may lack an object or a rule.
    pub fn read_table(&mut self, table: Table) -> Result<Option<TableDump>, Error> {
        let mut found = None;
        for _ in 0..ATTEMPTS {
            let dump;
            (found, dump) = self.read_table_once(table)?;
            if dump == Dump::Consistent {
                break;
            }
        }
        Ok(found)
    }

    /// The handle of a table, if it exists. A table that was created later has a higher handle.
    pub fn table_handle(&mut self, table: Table) -> Result<Option<u64>, Error> {
        const HANDLE: u16 = 4;
        let mut handle = None;
        for _ in 0..ATTEMPTS {
            let dump = self.list(table, Request::GetTable, |object| {
                handle = object.raw(HANDLE).and_then(|it| it.try_into().ok());
            })?;
            if handle.is_some() || dump == Dump::Consistent {
                break;
            }
        }
        Ok(handle.map(u64::from_be_bytes))
    }

    /// Passes on each element of a set that only commits change, exactly once.
    ///
    /// The kernel resizes a hash set in the background, some time after a commit. That reorders the
    /// elements under a [listing](Self::sample_elements), and no flag reports it. But the listing
    /// still has as many items as the set, or more, so it is complete if it repeats none.
    pub fn read_elements(
        &mut self,
        table: Table,
        set: &str,
        mut each: impl FnMut(Element),
    ) -> Result<(), Error> {
        // A hash takes far less memory than the key. Among a million keys, the chance of a collision
        // is 1 in 30 million.
        let (hasher, mut last_listed_in) = (RandomState::new(), HashMap::new());
        for listing in 0..LISTINGS {
            let mut has_repeats = false;
            self.sample_elements(table, set, |element| {
                let key = hasher.hash_one(&element.key);
                match last_listed_in.insert(key, listing) {
                    None => each(element),
                    Some(last) => has_repeats |= last == listing,
                }
            })?;
            if !has_repeats {
                return Ok(());
            }
        }
        let request = format!("list set {set:?} without reordering it");
        Err(Error::Refused { request, errno: Errno::EAGAIN })
    }

    /// Lists a set once, which is all that can be done for one that packets change. Elements may be
    /// missed or come twice: for each 32 KiB of its answer, the kernel starts over and skips as many
    /// as it has sent. That also makes the time quadratic.
    ///
    /// A missing set counts as empty, here as in the other reads of elements.
    pub fn sample_elements(
        &mut self,
        table: Table,
        set: &str,
        mut each: impl FnMut(Element),
    ) -> Result<(), Error> {
        let filter = |out: &mut Writer| {
            out.text(TABLE, table.name);
            out.text(SET_NAME, set);
        };
        let request = format!("list the elements of set {set:?}");
        let header = Request::GetElement.header(table);
        match self.socket.dump(&request, header, filter, |message| elements(message, &mut each)) {
            Ok(_) | Err(Error::Refused { errno: Errno::ENOENT, .. }) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Looks up each run of keys, up to the first that is missing. A run has at most 64 keys.
    pub fn look_up_elements(
        &mut self,
        table: Table,
        set: &str,
        runs: impl Iterator<Item = Vec<Bytes>>,
        mut each: impl FnMut(Element),
    ) -> Result<(), Error> {
        let request = format!("look up elements of set {set:?}");
        let (mut runs, mut out) = (runs.peekable(), Writer::default());
        while runs.peek().is_some() {
            let mut room = KEYS_AT_ONCE;
            out.bytes.clear();
            while let Some(run) = runs.next_if(|run| run.len() <= room || room == KEYS_AT_ONCE) {
                room = room.saturating_sub(run.len());
                out.message(Request::GetElement.header(table), |out| {
                    out.text(TABLE, table.name);
                    out.text(SET_NAME, set);
                    out.nest(ELEMENTS, |out| {
                        for element in
                            run.into_iter().map(|key| Element { key, ..Element::default() })
                        {
                            out.nest(LIST_ITEM, |out| element.encode_key(out));
                        }
                    });
                });
            }
            self.socket.look_up(&request, &out.bytes, |message| elements(message, &mut each))?;
        }
        Ok(())
    }

    fn read_table_once(&mut self, table: Table) -> Result<(Option<TableDump>, Dump), Error> {
        const DORMANT: u32 = 0x1;
        const SET_FLAGS: u16 = 3;
        const ANONYMOUS_SET: u32 = 0x1;
        const CHAIN_FLAGS: u16 = 10;
        const ANONYMOUS_CHAIN: u32 = 0x4;
        let has_flag = |object: Attributes<'_>, kind, flag| {
            object.number(kind).is_some_and(|it| it & flag != 0)
        };

        let mut found = None;
        let tables = self.list(table, Request::GetTable, |object| {
            found = Some(TableDump {
                dormant: has_flag(object, TABLE_FLAGS, DORMANT),
                ..TableDump::default()
            });
        })?;
        let Some(mut found) = found else { return Ok((None, tables)) };
        // Anonymous chains and sets are created and deleted with the rule that holds them.
        let chains = self.list(table, Request::GetChain, |object| {
            let name =
                object.text(CHAIN_NAME).filter(|_| !has_flag(object, CHAIN_FLAGS, ANONYMOUS_CHAIN));
            let chain = ChainDump { attributes: object.0.to_vec(), rules: Vec::new() };
            found.chains.extend(name.map(|name| (name.to_owned(), chain)));
        })?;
        let sets = self.list(table, Request::GetSet, |object| {
            let name =
                object.text(SET_NAME).filter(|_| !has_flag(object, SET_FLAGS, ANONYMOUS_SET));
            found.sets.extend(
                name.map(|name| (name.to_owned(), SetDump { attributes: object.0.to_vec() })),
            );
        })?;
        let rules = self.list(table, Request::GetRule, |object| {
            if let Some(chain) = object.text(RULE_CHAIN).and_then(|name| found.chains.get_mut(name))
            {
                chain.rules.push(object.raw(RULE_EXPRESSIONS).unwrap_or_default().to_vec());
            }
        })?;
        let interrupted = [tables, chains, sets, rules].contains(&Dump::Interrupted);
        Ok((Some(found), if interrupted { Dump::Interrupted } else { Dump::Consistent }))
    }

    /// Passes on the objects of one kind that belong to `table`.
    fn list(
        &mut self,
        table: Table,
        request: Request,
        mut each: impl FnMut(Attributes<'_>),
    ) -> Result<Dump, Error> {
        let filter = |out: &mut Writer| out.text(TABLE, table.name);
        // The kernel applies the filter only to some kinds of objects.
        let dump = self.socket.dump("list nftables", request.header(table), filter, |message| {
            if message.attributes().text(TABLE) == Some(table.name) {
                each(message.attributes());
            }
            Ok(())
        });
        match dump {
            Err(Error::Refused { errno: Errno::ENOENT, .. }) => Ok(Dump::Interrupted),
            other => other,
        }
    }
}
