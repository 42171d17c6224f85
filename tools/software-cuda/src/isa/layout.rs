//! Gives each register, literal and special register its rows in a warp's registers.

use std::collections::HashMap;

use crate::machine::{ALL_LANES, LANES, Predicate, Register, Registers};
use crate::ptx::{Program, SHARED_BASE, Special, Type};

#[derive(Clone, Copy)]
pub enum Place {
    Rows(Register),
    Predicate(Predicate),
}

pub struct Layout {
    types: Vec<Type>,
    places: Vec<Option<Place>>,
    /// The rows of registers that have died, by how many rows each had.
    vacant: HashMap<u32, Vec<Register>>,
    rows: u32,
    predicates: u32,
    literals: HashMap<u64, Register>,
    specials: HashMap<Special, Register>,
    pub dynamic_shared_address: u64,
}

impl Layout {
    /// Takes the results that an instruction discards.
    pub const SINK: Register = Register { row: 0, rows: 1 };

    pub fn new(program: &Program<'_>) -> Self {
        Self {
            types: program.registers.clone(),
            places: vec![None; program.registers.len()],
            vacant: HashMap::new(),
            rows: Self::SINK.rows,
            predicates: Predicate::RESERVED,
            literals: HashMap::new(),
            specials: HashMap::new(),
            dynamic_shared_address: (SHARED_BASE + program.static_shared_bytes) as u64,
        }
    }

    fn append(count: &mut u32, rows: u32) -> Register {
        *count += rows;
        Register { row: *count - rows, rows }
    }

    fn rows_of(&self, register: usize) -> u32 {
        self.types[register].bits().div_ceil(32)
    }

    /// A register gets rows of its own when it is first asked for.
    pub fn place(&mut self, register: usize) -> Place {
        let rows = self.rows_of(register);
        *self.places[register].get_or_insert_with(|| match self.types[register] {
            Type::Predicate => Place::Predicate(Predicate::at(Self::append(&mut self.predicates, 1).row)),
            _ => Place::Rows(Self::append(&mut self.rows, rows)),
        })
    }

    /// Puts a temporary in the rows of one that has died. Compilers give each value a register of its own, and without
    /// this a large kernel's would not fit in the host's cache.
    pub fn begin_temporary(&mut self, register: usize) {
        if self.types[register] != Type::Predicate {
            let rows = self.rows_of(register);
            self.places[register] = self.vacant.entry(rows).or_default().pop().map(Place::Rows);
        }
    }

    pub fn end_temporary(&mut self, register: usize) {
        if let Some(Place::Rows(rows)) = self.places[register] {
            self.vacant.entry(rows.rows).or_default().push(rows);
        }
    }

    pub fn literal(&mut self, bits: u64) -> Register {
        let rows = if bits >> 32 == 0 { 1 } else { 2 };
        *self.literals.entry(bits).or_insert_with(|| Self::append(&mut self.rows, rows))
    }

    pub fn special(&mut self, special: Special) -> Register {
        *self.specials.entry(special).or_insert_with(|| Self::append(&mut self.rows, 2))
    }

    pub fn specials(&self) -> Vec<(Special, Register)> {
        self.specials.iter().map(|(&special, &register)| (special, register)).collect()
    }

    /// A warp's registers, with the literals in place.
    pub fn registers(&self) -> Registers {
        let mut registers = Registers::new(self.rows, self.predicates);
        self.literals.iter().for_each(|(&bits, &register)| registers.write(register, ALL_LANES, [bits; LANES]));
        registers
    }
}
