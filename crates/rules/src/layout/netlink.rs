//! Translates rules into the instructions that the kernel runs.

use sluice_model::Family;
use sluice_netfilter::nft::Expression as Instruction;
use sluice_netfilter::nft::{Bytes, Compare, Register, Source};

use super::field::{ByteOrder, DataType, Field, META_L4PROTO, Selector, TCP_ACKSEQ};
use super::key::Packer;
use super::statement::{BitOperator, Constant, Expression, Rule, Statement};
use super::table::table;

const FIRST: Register = Register(0);

pub(crate) fn lower(rules: &[Rule], family: Family) -> Vec<Vec<Instruction>> {
    let lower_rule = |rule: &Rule| {
        let mut program = Program { family, instructions: Vec::new(), statement_start: 0 };
        rule.iter().for_each(|statement| program.statement(statement));
        program.instructions
    };
    rules.iter().map(lower_rule).collect()
}

/// The instructions of one rule.
struct Program {
    family: Family,
    instructions: Vec<Instruction>,
    /// The index of the first instruction of the statement that is being translated.
    statement_start: usize,
}

impl Program {
    fn statement(&mut self, statement: &Statement) {
        self.statement_start = self.instructions.len();
        let family = table(self.family).family;
        let last = match statement {
            Statement::Match(left, sense, right) => {
                self.evaluate(left, FIRST);
                if let Constant::Prefix(range) = right
                    && range.prefix_len() < range.max_prefix_len()
                {
                    let mask = Packer::default().address(range.netmask()).0;
                    self.bitwise(FIRST, BitOperator::And, mask);
                }
                Instruction::Compare(FIRST, *sense, self.bytes(right, data_type(left)))
            }
            Statement::MatchFlags(field, flags) => {
                self.evaluate(&Expression::Bitwise(*field, BitOperator::And, flags.clone()), FIRST);
                Instruction::Compare(FIRST, Compare::IsNot, self.number(0, field.data_type))
            }
            Statement::MatchSet(key, sense, set) => {
                self.evaluate(key, FIRST);
                Instruction::Member(FIRST, *sense, set.name())
            }
            Statement::Assign(field, value) => {
                self.evaluate(value, FIRST);
                match field.source(self.family) {
                    Source::Meta(key) => Instruction::SetMeta(key, FIRST),
                    Source::Payload { offset, length, .. } if *field == TCP_ACKSEQ => {
                        self.require_header(*field);
                        Instruction::SetTcp { from: FIRST, offset, length }
                    }
                    _ => unreachable!("no rule assigns to {field:?}"),
                }
            }
            Statement::UpdateSet { update, set, key, value } => {
                let after_key = aligned(self.evaluate(key, FIRST));
                let value = value.as_ref().map(|value| {
                    self.evaluate(value, after_key);
                    after_key
                });
                Instruction::Update {
                    map: set.name(),
                    update: *update,
                    key: FIRST,
                    value,
                    limit: None,
                }
            }
            Statement::Meter { update, set, rate } => {
                self.evaluate(&set.key_in_rules(), FIRST);
                let (map, limit) = (set.name(), Some(*rate));
                Instruction::Update { map, update: *update, key: FIRST, value: None, limit }
            }
            Statement::Limit(rate) => Instruction::Limit(*rate),
            Statement::Log(group) => Instruction::Log(*group),
            Statement::Vmap(key, map) => {
                self.evaluate(key, FIRST);
                Instruction::Vmap(FIRST, map.name())
            }
            Statement::Dnat(to) => {
                let port = Register(DataType::Address.registers(self.family));
                let has_port = self.evaluate(to, FIRST) != port;
                Instruction::Dnat { family, address: FIRST, port: has_port.then_some(port) }
            }
            Statement::Masquerade => Instruction::Masquerade,
            Statement::Redirect => Instruction::Redirect,
            Statement::Reject => Instruction::Reject(family),
            Statement::RejectWithReset => Instruction::Reset,
            Statement::Verdict(verdict) => Instruction::Verdict(verdict.clone()),
        };
        self.instructions.push(last);
    }

    /// Puts the value of `expression` in the registers from `into` on, and returns the first
    /// register after it. The registers after it may be overwritten.
    fn evaluate(&mut self, expression: &Expression, into: Register) -> Register {
        match expression {
            Expression::Field(field) => self.load(field.in_rule(self.family), into),
            Expression::Constant(data_type, value) => {
                self.instructions.push(Instruction::Constant(self.bytes(value, *data_type), into));
            }
            Expression::Concat(parts) => {
                return parts.iter().fold(into, |next, part| self.evaluate(part, next));
            }
            Expression::Bitwise(field, operator, operand) => {
                self.load(*field, into);
                self.bitwise(into, *operator, self.bytes(operand, field.data_type));
            }
            &Expression::Jhash { ref input, modulus, seed, offset } => {
                let from = aligned(Register(into.0 + 1));
                let length = (self.evaluate(input, from).0 - from.0) * 4;
                let hash = Instruction::Hash { from, length, seed, modulus, offset, into };
                self.instructions.push(hash);
            }
            Expression::Map(key, map) => {
                self.evaluate(key, into);
                self.instructions.push(Instruction::Lookup { key: into, map: map.name(), into });
                let fields = map.data().fields().unwrap_or_default().iter();
                let registers: u32 = fields.map(|it| it.data_type.registers(self.family)).sum();
                return Register(into.0 + registers);
            }
        }
        Register(into.0 + data_type(expression).registers(self.family))
    }

    fn load(&mut self, field: Field, into: Register) {
        self.require_header(field);
        self.instructions.push(Instruction::Load(field.source(self.family), into));
    }

    /// A field of one protocol's header implies a test for that protocol. As in `nft`, the test
    /// goes ahead of the statement, unless the rule already has it.
    fn require_header(&mut self, field: Field) {
        if let Selector::Payload { header, .. } = field.selector
            && let Some(protocol) = header.protocol(self.family)
        {
            let test = |field: Field| {
                let compare =
                    Instruction::Compare(FIRST, Compare::Is, Bytes::from_iter([protocol]));
                [Instruction::Load(field.source(self.family), FIRST), compare]
            };
            let (implied, explicit) = (test(META_L4PROTO), test(META_L4PROTO.in_rule(self.family)));
            if !self.instructions.windows(2).any(|it| it == implied || it == explicit) {
                self.instructions.splice(self.statement_start..self.statement_start, implied);
            }
        }
    }

    /// The kernel computes `(register & mask) ^ xor`, which can express each operator.
    fn bitwise(&mut self, register: Register, operator: BitOperator, operand: Bytes) {
        let each_byte = |change: fn(&u8) -> u8| operand.iter().map(change).collect();
        let (mask, xor) = match operator {
            BitOperator::And => (operand.clone(), each_byte(|_| 0)),
            BitOperator::Or => (each_byte(|byte| !byte), operand.clone()),
            BitOperator::Xor => (each_byte(|_| u8::MAX), operand.clone()),
        };
        self.instructions.push(Instruction::Bitwise { register, mask, xor });
    }

    fn bytes(&self, constant: &Constant, data_type: DataType) -> Bytes {
        match constant {
            Constant::Prefix(range) => Packer::default().address(range.network()).0,
            Constant::Protocol(protocol) => Bytes::from_iter([protocol.number()]),
            &(Constant::Number(number)
            | Constant::Hex(number)
            | Constant::Symbol(_, number)
            | Constant::Flags(_, number)) => self.number(number, data_type),
            Constant::Interface(name) => {
                let length = data_type.info(self.family).length as usize;
                name.as_str().bytes().chain(std::iter::repeat(0)).take(length).collect()
            }
            // The kernel compares only as many bytes as it is given.
            Constant::InterfacePrefix(name) => name.as_str().bytes().collect(),
        }
    }

    fn number(&self, number: u32, data_type: DataType) -> Bytes {
        let info = data_type.info(self.family);
        let mut bytes =
            Bytes::from_iter(number.to_le_bytes().into_iter().take(info.length as usize));
        if info.byte_order == ByteOrder::Network || cfg!(target_endian = "big") {
            bytes.reverse();
        }
        bytes
    }
}

fn data_type(expression: &Expression) -> DataType {
    match expression {
        Expression::Field(field) | Expression::Bitwise(field, ..) => field.data_type,
        Expression::Constant(data_type, _) => *data_type,
        Expression::Concat(_) | Expression::Jhash { .. } | Expression::Map(..) => DataType::Integer,
    }
}

/// `nft` starts each separate value at a 16-byte register, and we write what it writes.
fn aligned(register: Register) -> Register {
    Register(register.0.next_multiple_of(4))
}
