//! Turns an instruction's operands into registers, predicates and addresses.

use super::layout::Place;
use super::{Decoded, Decoder, Layout};
use crate::finding::Kind;
use crate::machine::{Fallible, Fault, Lanes, Predicate, Register, Warp, locate, per_lane};
use crate::number::Format;
use crate::ptx::{Operand, Space, Symbol, Type};

#[derive(Clone, Copy)]
pub struct Address {
    pub space: Space,
    base: Register,
    offset: u64,
    /// Whether the address is known to be the same in every lane.
    pub is_constant: bool,
}

impl Address {
    /// Each lane's address, which `locate` has yet to resolve if the space is generic.
    #[inline(always)]
    pub fn all(&self, warp: &Warp) -> Lanes<u64> {
        let bases = warp.registers.read::<u64>(self.base);
        per_lane(|lane| bases[lane].wrapping_add(self.offset))
    }

    pub fn of(&self, warp: &Warp, lane: usize) -> (Space, u64) {
        let words = self.base.words().map(|word| u64::from(warp.registers.row(word)[lane]));
        let base: u64 = words.zip([0, 32]).map(|(word, shift)| word << shift).sum();
        locate(self.space, base.wrapping_add(self.offset))
    }

    /// For instructions that work on one state space only.
    pub fn within(&self, space: Space, warp: &Warp, lane: usize) -> Fallible<u64> {
        match self.of(warp, lane) {
            (found, address) if found == space => Ok(address),
            (found, _) => Err(Fault::new(Kind::OutOfBounds, format!("the address is {found:?}, and not {space:?}"))),
        }
    }

    pub fn shared(&self, warp: &Warp, lane: usize) -> Fallible<usize> {
        self.within(Space::Shared, warp, lane).map(|address| address as usize)
    }
}

fn wrong<T>(wanted: &str) -> Decoded<T> {
    Err(format!("an operand is not {wanted}"))
}

impl<'a> Decoder<'a> {
    pub fn operand(&self, index: usize) -> Decoded<&'a Operand<Symbol>> {
        self.operands.get(index).ok_or_else(|| "an operand is missing".into())
    }

    fn place_of(&mut self, operand: &Operand<Symbol>) -> Option<Place> {
        match *operand {
            Operand::Named(Symbol::Register(register), 0) | Operand::Negated(Symbol::Register(register)) => {
                Some(self.layout.place(register))
            }
            _ => None,
        }
    }

    pub fn is_predicate(&mut self, operand: &Operand<Symbol>) -> bool {
        matches!(self.place_of(operand), Some(Place::Predicate(_)))
    }

    pub fn as_target(&mut self, operand: &Operand<Symbol>) -> Decoded<Register> {
        match (operand, self.place_of(operand)) {
            (_, Some(Place::Rows(register))) => Ok(register),
            (Operand::Sink, _) => Ok(Layout::SINK),
            _ => wrong("a register"),
        }
    }

    /// A literal becomes a register that holds it as a `ty`.
    pub fn as_source(&mut self, operand: &Operand<Symbol>, ty: Type) -> Decoded<Register> {
        let bits = match *operand {
            Operand::Integer(value) => value as u64,
            Operand::Single(bits) if ty == Type::Float(Format::F64) => f64::from(f32::from_bits(bits)).to_bits(),
            Operand::Single(bits) => bits.into(),
            Operand::Double(value) if ty.bits() == 64 => value.to_bits(),
            Operand::Double(value) => (value as f32).to_bits().into(),
            Operand::Named(Symbol::Variable(_, address), offset) => address.wrapping_add_signed(offset),
            Operand::Named(Symbol::DynamicShared, offset) => {
                self.layout.dynamic_shared_address.wrapping_add_signed(offset)
            }
            Operand::Named(Symbol::Special(special), 0) => return Ok(self.layout.special(special)),
            _ => return self.as_target(operand),
        };
        Ok(self.layout.literal(Type::Unsigned(ty.bits()).extend(bits)))
    }

    pub fn as_predicate(&mut self, operand: &Operand<Symbol>) -> Decoded<Predicate> {
        match (operand, self.place_of(operand)) {
            (Operand::Negated(_), Some(Place::Predicate(predicate))) => Ok(predicate.negated()),
            (_, Some(Place::Predicate(predicate))) => Ok(predicate),
            (Operand::Integer(0), _) => Ok(Predicate::FALSE),
            (Operand::Integer(_), _) => Ok(Predicate::TRUE),
            (Operand::Sink, _) => Ok(Predicate::SINK),
            _ => wrong("a predicate"),
        }
    }

    pub fn target(&mut self, index: usize) -> Decoded<Register> {
        self.as_target(self.operand(index)?)
    }

    pub fn source(&mut self, index: usize, ty: Type) -> Decoded<Register> {
        self.as_source(self.operand(index)?, ty)
    }

    pub fn optional_source(&mut self, index: usize, ty: Type) -> Decoded<Option<Register>> {
        self.operands.get(index).map(|operand| self.as_source(operand, ty)).transpose()
    }

    pub fn predicate(&mut self, index: usize) -> Decoded<Predicate> {
        self.as_predicate(self.operand(index)?)
    }

    pub fn targets(&mut self, index: usize) -> Decoded<Vec<Register>> {
        self.operand(index)?.items().iter().map(|item| self.as_target(item)).collect()
    }

    pub fn sources(&mut self, index: usize, ty: Type) -> Decoded<Vec<Register>> {
        self.operand(index)?.items().iter().map(|item| self.as_source(item, ty)).collect()
    }

    /// The predicate after the bar of `d|p`, or a sink if there is none.
    pub fn second_result(&mut self) -> Decoded<Predicate> {
        self.operand(0)?.items().get(1).map_or(Ok(Predicate::SINK), |item| self.as_predicate(item))
    }

    pub fn first_result(&self) -> Decoded<&'a Operand<Symbol>> {
        self.operand(0)?.items().first().map_or_else(|| wrong("a result"), Ok)
    }

    pub fn integer(&self, index: usize) -> Decoded<i64> {
        if let Operand::Integer(value) = *self.operand(index)? { Ok(value) } else { wrong("an integer") }
    }

    pub fn label(&self, index: usize) -> Decoded<usize> {
        if let Operand::Named(Symbol::Label(label), 0) = *self.operand(index)? { Ok(label) } else { wrong("a label") }
    }

    /// What stands in an operand's brackets: the address, and for a tensor its coordinates.
    pub fn bracketed(&self, index: usize) -> Decoded<&'a [Operand<Symbol>]> {
        match self.operand(index)? {
            Operand::Address(items) if !items.is_empty() => Ok(items),
            _ => wrong("an address"),
        }
    }

    pub fn address(&mut self, index: usize, space: Space) -> Decoded<Address> {
        let operand = &self.bracketed(index)?[0];
        // A variable knows its own space, which for the argument of a call is not the one that `ld.param` names.
        let space = match *operand {
            Operand::Named(Symbol::Register(register), offset) => {
                let base = self.as_target(&Operand::Named(Symbol::Register(register), 0))?;
                return Ok(Address { space, base, offset: offset as u64, is_constant: false });
            }
            Operand::Named(Symbol::Variable(own_space, _), _) => own_space,
            Operand::Named(Symbol::DynamicShared, _) => Space::Shared,
            _ => space,
        };
        Ok(Address { space, base: self.as_source(operand, Type::U64)?, offset: 0, is_constant: true })
    }
}
