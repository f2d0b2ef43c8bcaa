//! Changes that the kernel applies together.

use netlink_packet_core::{NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE};

use super::objects::LIST_ITEM;
use super::{Element, Expression, Hook, Name, Request, SUBSYSTEM, Set, Table};
use crate::wire::{Header, Writer, messages};

/// One change to a table. It is never split between batches.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Operation {
    /// Creates the table if it is missing, and clears its `dormant` flag.
    AddTable,
    /// Removes the table and its contents, if it exists.
    DeleteTable,
    /// Creates a set.
    AddSet(Set),
    /// Removes a set to which no rule refers.
    DeleteSet(Name),
    /// Creates a chain if it is missing.
    AddChain(Name, Option<Hook>),
    /// Replaces all of a chain's rules.
    SetRules(Name, Vec<Vec<Expression>>),
    /// Removes a chain to which nothing refers.
    DeleteChain(Name),
    /// Adds an element, unless an equal one exists.
    AddElement(Name, Element),
    /// Replaces the element with the same key, which must exist.
    ReplaceElement(Name, Element),
    /// Removes the element with this key, which must exist.
    DeleteElement(Name, Element),
}

/// Every kind of message names its table in this attribute.
pub(super) const TABLE: u16 = 1;
pub(super) const TABLE_FLAGS: u16 = 2;
pub(super) const CHAIN_NAME: u16 = 3;
pub(super) const RULE_CHAIN: u16 = 2;
pub(super) const RULE_EXPRESSIONS: u16 = 4;
pub(super) const SET_NAME: u16 = 2;
pub(super) const ELEMENTS: u16 = 3;

pub(super) const BEGIN: u16 = 16;
pub(super) const END: u16 = 17;
const END_LENGTH: usize = 20;
/// An attribute holds under 64 KiB, and one element takes under 1 KiB.
const LONGEST_LIST: usize = 63 * 1024;

/// Operations, encoded, up to a limit in bytes.
#[derive(Debug)]
pub struct Batch {
    out: Writer,
    limit: usize,
    /// Where the last message starts; 0 while there is none.
    last_message: usize,
    open_list: Option<List>,
    pub(super) refused_at: Option<usize>,
}

/// The list of elements that ends the last message, and that more elements can join.
#[derive(Debug)]
struct List {
    request: Request,
    table: Table,
    set: Name,
    start: usize,
}

impl Batch {
    /// An empty batch of at most `limit` bytes.
    pub fn new(limit: usize) -> Self {
        let mut batch = Self {
            out: Writer::default(),
            limit,
            last_message: 0,
            open_list: None,
            refused_at: None,
        };
        batch.clear();
        batch
    }

    /// The most bytes that it takes.
    pub fn limit(&self) -> usize {
        self.limit
    }

    /// Whether it holds no operation.
    pub fn is_empty(&self) -> bool {
        self.last_message == 0
    }

    /// The size in bytes, which is also the offset of the next operation.
    pub fn size(&self) -> usize {
        self.out.bytes.len()
    }

    /// The offset of the operation that the kernel refused in the last commit, if it named one.
    pub fn refused_at(&self) -> Option<usize> {
        self.refused_at
    }

    /// Adds all of `operations` if they fit, and otherwise none. They may replace an element only once.
    #[must_use]
    pub fn try_extend(&mut self, operations: &[(Table, Operation)]) -> bool {
        // No element may join an earlier message, so that truncating the buffer undoes this call.
        self.open_list = None;
        let (length, last_message) = (self.out.bytes.len(), self.last_message);
        // The kernel finds the set anew for each message, so the elements of one set are brought
        // together. Their order matters only within the set, since a commit takes effect at once.
        let mut operations = Vec::from_iter(operations);
        for run in operations.chunk_by_mut(|a, b| set_of(a).is_some() && set_of(b).is_some()) {
            run.sort_by_key(|it| set_of(it));
        }
        // A run of replacements needs only two: one that deletes all the elements, and one that adds them.
        let is_run = |a: &&_, b: &&_| replaced_in(a).is_some_and(|it| Some(it) == replaced_in(b));
        let fits = operations.chunk_by(is_run).all(|run| {
            for (table, operation) in run {
                if let Operation::ReplaceElement(set, element) = operation {
                    self.element(Request::DeleteElement, *table, set, |out| {
                        element.encode_key(out)
                    });
                }
            }
            run.iter().for_each(|(table, operation)| self.encode(*table, operation));
            self.out.bytes.len() + END_LENGTH <= self.limit
        });
        if !fits {
            self.out.bytes.truncate(length);
            self.last_message = last_message;
        }
        fits
    }

    pub(super) fn add_owned_table(&mut self, table: Table) {
        const OWNER: u32 = 0x2;
        self.message(Request::NewTable, table, |out| out.number(TABLE_FLAGS, OWNER));
    }

    pub(super) fn clear(&mut self) {
        self.out.bytes.clear();
        self.marker(BEGIN);
        self.last_message = 0;
    }

    /// The bytes to send. Only the last operation is acknowledged, because a reply for each would
    /// overflow the socket. The kernel reports refusals in any case.
    pub(super) fn seal(&mut self) -> &[u8] {
        self.without_end();
        self.close()
    }

    /// The bytes without the end marker. The kernel processes such a batch and then rolls it back.
    pub(super) fn without_end(&mut self) -> &[u8] {
        self.out.add_flags(self.last_message, NLM_F_ACK);
        &self.out.bytes
    }

    pub(super) fn close(&mut self) -> &[u8] {
        self.marker(END);
        &self.out.bytes
    }

    /// What the message with this sequence number asks for.
    pub(super) fn describe(&self, sequence: u32) -> String {
        let found =
            messages(&self.out.bytes).flatten().find(|message| message.sequence == sequence);
        let described = found.and_then(|message| {
            let (_, action, name) = [
                (Request::NewTable, "add table", TABLE),
                (Request::DeleteTable, "delete table", TABLE),
                (Request::NewChain, "add chain", CHAIN_NAME),
                (Request::DeleteChain, "delete chain", CHAIN_NAME),
                (Request::NewRule, "add a rule to chain", RULE_CHAIN),
                (Request::DeleteRule, "empty chain", RULE_CHAIN),
                (Request::NewSet, "add set", SET_NAME),
                (Request::DeleteSet, "delete set", SET_NAME),
                (Request::NewElement, "add elements to set", SET_NAME),
                (Request::DeleteElement, "delete elements from set", SET_NAME),
            ]
            .into_iter()
            .find(|(request, ..)| SUBSYSTEM << 8 | *request as u16 == message.kind)?;
            Some(format!("{action} {:?}", message.attributes().text(name)?))
        });
        described.unwrap_or_else(|| "commit a batch".to_owned())
    }

    fn encode(&mut self, table: Table, operation: &Operation) {
        match operation {
            Operation::AddTable => {
                self.message(Request::NewTable, table, |out| out.number(TABLE_FLAGS, 0))
            }
            Operation::DeleteTable => {
                self.message(Request::NewTable, table, |_| {});
                self.message(Request::DeleteTable, table, |_| {});
            }
            Operation::AddSet(set) => self.message(Request::NewSet, table, |out| {
                out.text(SET_NAME, &set.name);
                set.encode(out);
            }),
            Operation::DeleteSet(set) => {
                self.message(Request::DeleteSet, table, |out| out.text(SET_NAME, set))
            }
            Operation::AddChain(chain, hook) => self.message(Request::NewChain, table, |out| {
                out.text(CHAIN_NAME, chain);
                hook.iter().for_each(|hook| hook.encode(out));
            }),
            Operation::SetRules(chain, rules) => {
                self.message(Request::DeleteRule, table, |out| out.text(RULE_CHAIN, chain));
                for rule in rules {
                    self.message(Request::NewRule, table, |out| {
                        out.text(RULE_CHAIN, chain);
                        out.nest(RULE_EXPRESSIONS, |out| rule.iter().for_each(|it| it.encode(out)));
                    });
                }
            }
            Operation::DeleteChain(chain) => {
                self.message(Request::DeleteChain, table, |out| out.text(CHAIN_NAME, chain));
            }
            // The caller has deleted an element that is replaced.
            Operation::AddElement(set, element) | Operation::ReplaceElement(set, element) => {
                self.element(Request::NewElement, table, set, |out| element.encode(out));
            }
            Operation::DeleteElement(set, element) => {
                self.element(Request::DeleteElement, table, set, |out| element.encode_key(out));
            }
        }
    }

    fn element(
        &mut self,
        request: Request,
        table: Table,
        set: &Name,
        element: impl FnOnce(&mut Writer),
    ) {
        let joinable = self.open_list.as_ref().filter(|list| {
            (list.request, list.table, &list.set) == (request, table, set)
                && self.out.bytes.len() - list.start < LONGEST_LIST
        });
        let start = joinable.map(|list| list.start).unwrap_or_else(|| {
            let mut start = 0;
            self.message(request, table, |out| {
                out.text(SET_NAME, set);
                start = out.bytes.len();
                out.nest(ELEMENTS, |_| {});
            });
            self.open_list = Some(List { request, table, set: set.clone(), start });
            start
        });
        self.out.nest(LIST_ITEM, element);
        self.out.close_attribute(start);
        self.out.close_message(self.last_message);
    }

    fn message(&mut self, request: Request, table: Table, attributes: impl FnOnce(&mut Writer)) {
        // On a request to delete, these bits mean other things.
        let flags = match request {
            Request::NewRule => NLM_F_CREATE | NLM_F_APPEND,
            Request::NewTable | Request::NewChain | Request::NewSet | Request::NewElement => {
                NLM_F_CREATE
            }
            _ => 0,
        };
        self.open_list = None;
        self.last_message = self.out.bytes.len();
        // The offset serves as the sequence number, by which a refusal names its message.
        let header = Header { flags, sequence: self.last_message as u32, ..request.header(table) };
        self.out.message(header, |out| {
            out.text(TABLE, table.name);
            attributes(out);
        });
    }

    fn marker(&mut self, kind: u16) {
        self.out.message(Header { kind, resource: SUBSYSTEM, ..Header::default() }, |_| {});
    }
}

/// The set of which `operation` changes an element.
fn set_of((table, operation): &(Table, Operation)) -> Option<(Table, &Name)> {
    use Operation::{AddElement, DeleteElement, ReplaceElement};
    let (AddElement(set, _) | ReplaceElement(set, _) | DeleteElement(set, _)) = operation else {
        return None;
    };
    Some((*table, set))
}

/// The set in which `operation` replaces an element.
fn replaced_in((table, operation): &(Table, Operation)) -> Option<(Table, &Name)> {
    if let Operation::ReplaceElement(set, _) = operation { Some((*table, set)) } else { None }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Family;
    use crate::nft::Bytes;
    use crate::wire::Attributes;

    const OURS: Table = Table { family: Family::Ip, name: "test" };

    fn additions(count: u32) -> Vec<(Table, Operation)> {
        let element = |number: u32| Element {
            key: Bytes::from_iter(number.to_be_bytes()),
            ..Element::default()
        };
        (0..count)
            .map(|number| (OURS, Operation::AddElement("set".into(), element(number))))
            .collect()
    }

    #[test]
    fn a_long_list_is_split_between_messages_and_loses_nothing() {
        let wanted = additions(10_000);
        let mut batch = Batch::new(1 << 20);
        assert!(batch.try_extend(&wanted));
        let lists: Vec<_> = messages(batch.seal())
            .filter_map(|message| message.unwrap().attributes().nested(ELEMENTS))
            .collect();
        assert_eq!(lists.len(), 3);
        let decoded: Vec<_> = (lists.iter().flat_map(|list| list.iter()))
            .map(|item| Element::decode(Attributes(item.value())).unwrap())
            .map(|element| (OURS, Operation::AddElement("set".into(), element)))
            .collect();
        assert_eq!(decoded, wanted);
    }

    #[test]
    fn the_replacements_in_one_set_share_two_messages() {
        let replace = |set: &'static str, number: u32| {
            let key = Bytes::from_iter(number.to_be_bytes());
            (OURS, Operation::ReplaceElement(set.into(), Element { key, ..Element::default() }))
        };
        let mut batch = Batch::new(1000);
        assert!(batch.try_extend(&[replace("a", 1), replace("b", 1), replace("a", 2)]));
        let lists = Vec::from_iter(messages(batch.seal()).flatten().filter_map(|message| {
            let count = message.attributes().nested(ELEMENTS)?.iter().count();
            Some((message.kind & 0xff, message.attributes().text(SET_NAME)?, count))
        }));
        let [delete, add] = [Request::DeleteElement, Request::NewElement].map(|it| it as u16);
        assert_eq!(lists, [(delete, "a", 2), (add, "a", 2), (delete, "b", 1), (add, "b", 1)]);
    }

    #[test]
    fn what_does_not_fit_leaves_no_trace() {
        let (mut tried, mut untouched) = (Batch::new(1000), Batch::new(1000));
        assert!(tried.try_extend(&additions(2)) && untouched.try_extend(&additions(2)));
        assert!(!tried.try_extend(&additions(100)));
        assert_eq!(tried.seal(), untouched.seal());
    }

    #[test]
    fn a_refusal_names_its_message() {
        let mut batch = Batch::new(1000);
        assert!(batch.try_extend(&[
            (OURS, Operation::AddTable),
            (OURS, Operation::DeleteChain("web".into()))
        ]));
        assert_eq!(batch.describe(batch.last_message as u32), r#"delete chain "web""#);
        assert_eq!(batch.describe(0), "commit a batch");
    }
}
