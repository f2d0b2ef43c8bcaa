//! Statements as the kernel's instructions.

use std::time::Duration;

use sluice_model::{Family, Protocol};
use sluice_netfilter::nft::{Bytes, Compare, Expression, Register, SetUpdate, Source, Verdict};

use super::{End, Field, Rule, Statement};
use crate::layout::arrivals::{ARRIVAL_TIMEOUT, SENDER_TIMEOUT};
use crate::layout::pin;
use crate::layout::set::{Packer, Set};
use crate::table;

const FIRST: Register = Register(0);
/// Clear of an address in [`FIRST`].
const SECOND: Register = Register(4);

/// `RTN_LOCAL`.
const LOCAL_ADDRESS: u32 = 2;
/// `IPS_DST_NAT`.
const DESTINATION_TRANSLATED: u32 = 0x20;
/// `IFNAMSIZ`.
const INTERFACE_NAME: usize = 16;

pub(crate) fn lower(rules: &[Rule], family: Family) -> Vec<Vec<Expression>> {
    let lower_rule = |rule: &Rule| {
        let mut program = Program { family, instructions: Vec::new() };
        rule.iter().for_each(|statement| program.statement(statement));
        program.instructions
    };
    rules.iter().map(lower_rule).collect()
}

struct Program {
    family: Family,
    instructions: Vec<Expression>,
}

impl Program {
    fn statement(&mut self, statement: &Statement) {
        let family = table(self.family).family;
        let last = match statement {
            &Statement::Within(end, sense, range) => {
                self.key(&[end.into()], FIRST);
                if range.prefix_len() < range.max_prefix_len() {
                    let mask = Packer::default().address(range.netmask()).0;
                    self.bitwise(mask.clone(), mask.iter().map(|_| 0).collect());
                }
                Expression::Compare(FIRST, sense, Packer::default().address(range.network()).0)
            }
            &Statement::OnNode(end, sense) => {
                self.load(match end {
                    End::Source => Source::SourceType,
                    End::Destination => Source::DestinationType,
                });
                Expression::Compare(FIRST, sense, word(LOCAL_ADDRESS))
            }
            Statement::Interface(sense, name) => {
                self.load(Source::InputInterface);
                let padded = name.as_str().bytes().chain([0; INTERFACE_NAME]).take(INTERFACE_NAME);
                Expression::Compare(FIRST, *sense, padded.collect())
            }
            Statement::InterfacePrefix(sense, name) => {
                self.load(Source::InputInterface);
                Expression::Compare(FIRST, *sense, name.as_str().bytes().collect())
            }
            Statement::Protocol(protocol) => {
                self.load(Source::Protocol);
                Expression::Compare(FIRST, Compare::Is, Bytes::from_iter([protocol.number()]))
            }
            Statement::TcpPort(port) => {
                self.statement(&Statement::Protocol(Protocol::Tcp));
                self.load(Source::DestinationPort);
                Expression::Compare(FIRST, Compare::Is, Bytes::from_iter(port.to_be_bytes()))
            }
            Statement::Translated => self.has_bit(Source::ConnectionStatus, DESTINATION_TRANSLATED),
            Statement::ConnectionMark(mark) => {
                self.load(Source::ConnectionMark);
                Expression::Compare(FIRST, Compare::Is, word(*mark))
            }
            Statement::FromClient => {
                self.load(Source::Direction);
                Expression::Compare(FIRST, Compare::Is, Bytes::from_iter([0]))
            }
            Statement::In(sense, set) => {
                self.key(&set.key(), FIRST);
                Expression::Member(FIRST, *sense, set.name())
            }
            Statement::Marked(bit) => self.has_bit(Source::Mark, bit.mask()),
            Statement::Mark(bit) => self.set_mark(!bit.mask(), bit.mask()),
            Statement::Unmark(bit) => self.set_mark(u32::MAX, bit.mask()),
            Statement::Dispatch(key, map) => {
                self.key(key, FIRST);
                Expression::Dispatch(FIRST, map.name())
            }
            Statement::Dnat(key, map) => {
                self.look_up(key, map);
                let port = Register(Field::Destination.words(self.family));
                Expression::Dnat { family, address: FIRST, port }
            }
            Statement::ClearPin => {
                self.instructions.push(Expression::Constant(word(0), FIRST));
                Expression::SetPriority(FIRST)
            }
            Statement::LoadPin(port) => {
                self.look_up(&[Field::Source], &Set::Clients(port.clone()));
                Expression::SetPriority(FIRST)
            }
            Statement::ComputePin => {
                let length = self.key(&[Field::Destination, Field::Port], SECOND);
                let (seed, modulus, offset) = (pin::SEED, pin::MODULUS, pin::OFFSET);
                let hash =
                    Expression::Hash { from: SECOND, length, seed, modulus, offset, into: FIRST };
                self.instructions.push(hash);
                Expression::SetPriority(FIRST)
            }
            Statement::SavePin(port, seconds) => {
                let timeout = Duration::from_secs(seconds.get().into());
                self.update(&Set::Clients(port.clone()), SetUpdate::Refresh(timeout))
            }
            Statement::DeletePin(port) => {
                self.update(&Set::Clients(port.clone()), SetUpdate::Delete)
            }
            &Statement::NoteArrival(keyed_by) => {
                self.key(&keyed_by.key(&[]), FIRST);
                let (map, update) =
                    (Set::Arrivals(keyed_by).name(), SetUpdate::Refresh(ARRIVAL_TIMEOUT));
                Expression::Update { map, update, key: FIRST, value: None }
            }
            &Statement::NoteSender(keyed_by) => {
                self.key(&Set::Senders(keyed_by).key(), FIRST);
                self.key(&[Field::Source], SECOND);
                let (map, update) = (Set::Senders(keyed_by).name(), SetUpdate::Add(SENDER_TIMEOUT));
                Expression::Update { map, update, key: FIRST, value: Some(SECOND) }
            }
            Statement::Masquerade => Expression::Masquerade,
            Statement::Redirect => Expression::Redirect,
            Statement::Reject => Expression::Reject(family),
            Statement::Reset => Expression::Reset,
            Statement::Drop => Expression::Verdict(Verdict::Drop),
            Statement::Jump(chain) => Expression::Verdict(Verdict::Jump(chain.name())),
            Statement::Goto(chain) => Expression::Verdict(Verdict::Goto(chain.name())),
        };
        self.instructions.push(last);
    }

    /// Loads `fields` one after another, and returns how many bytes they fill.
    fn key(&mut self, fields: &[Field], Register(start): Register) -> u32 {
        let mut next = start;
        for &field in fields {
            let length = field.length(self.family);
            let header = |v4, v6| Source::NetworkHeader {
                offset: if self.family == Family::V4 { v4 } else { v6 },
                length,
            };
            let source = match field {
                Field::Source => header(12, 8),
                Field::Destination => header(16, 24),
                Field::Protocol => Source::Protocol,
                Field::Port => Source::DestinationPort,
                Field::ConnectionProtocol => Source::ConnectionProtocol,
                Field::OriginalDestination => {
                    Source::OriginalDestination(table(self.family).family)
                }
                Field::OriginalPort => Source::OriginalPort,
                Field::Slot(modulus) => Source::Random(modulus),
                Field::Pin => Source::Priority,
            };
            self.instructions.push(Expression::Load(source, Register(next)));
            next += field.words(self.family);
        }
        (next - start) * 4
    }

    fn look_up(&mut self, key: &[Field], map: &Set) {
        self.key(key, FIRST);
        self.instructions.push(Expression::Lookup { key: FIRST, map: map.name(), into: FIRST });
    }

    fn update(&mut self, clients: &Set, update: SetUpdate) -> Expression {
        self.key(&[Field::Source], FIRST);
        self.key(&[Field::Pin], SECOND);
        Expression::Update { map: clients.name(), update, key: FIRST, value: Some(SECOND) }
    }

    fn has_bit(&mut self, source: Source, bit: u32) -> Expression {
        self.load(source);
        self.bitwise(word(bit), word(0));
        Expression::Compare(FIRST, Compare::IsNot, word(0))
    }

    fn set_mark(&mut self, keep: u32, flip: u32) -> Expression {
        self.load(Source::Mark);
        self.bitwise(word(keep), word(flip));
        Expression::SetMark(FIRST)
    }

    fn load(&mut self, source: Source) {
        self.instructions.push(Expression::Load(source, FIRST));
    }

    fn bitwise(&mut self, mask: Bytes, xor: Bytes) {
        self.instructions.push(Expression::Bitwise { register: FIRST, mask, xor });
    }
}

fn word(number: u32) -> Bytes {
    Packer::default().number(number).0
}
