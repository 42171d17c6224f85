//! A warp's registers. Each row holds 32 bits for every lane, and a wider register takes several rows.

use super::{ALL_LANES, Lanes, Mask, per_lane};

#[derive(Clone, Copy, Debug)]
pub struct Register {
    pub row: u32,
    pub rows: u32,
}

impl Register {
    /// The register's words, from the least significant.
    pub fn words(self) -> impl Iterator<Item = Self> {
        (self.row..self.row + self.rows).map(|row| Self { row, rows: 1 })
    }
}

#[derive(Clone, Copy)]
pub struct Predicate {
    index: u32,
    inversion: Mask,
}

impl Predicate {
    pub const FALSE: Self = Self::at(0);
    pub const TRUE: Self = Self::FALSE.negated();
    pub const SINK: Self = Self::at(1);
    /// The flag of `add.cc` and its kin.
    pub const CARRY: Self = Self::at(2);
    pub const RESERVED: u32 = 3;

    pub const fn at(index: u32) -> Self {
        Self { index, inversion: 0 }
    }

    pub const fn negated(self) -> Self {
        Self { inversion: !self.inversion, ..self }
    }
}

/// The alignment keeps a row within two cache lines.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct Row(Lanes<u32>);

#[derive(Default)]
pub struct Registers {
    rows: Vec<Row>,
    predicates: Vec<Mask>,
}

impl Registers {
    pub fn new(rows: u32, predicates: u32) -> Self {
        Self { rows: vec![Row::default(); rows as usize], predicates: vec![0; predicates as usize] }
    }

    /// The low word of a register.
    #[inline(always)]
    pub fn row(&self, register: Register) -> &Lanes<u32> {
        &self.rows[register.row as usize].0
    }

    #[inline(always)]
    pub fn row_mut(&mut self, register: Register) -> &mut Lanes<u32> {
        &mut self.rows[register.row as usize].0
    }

    #[inline(always)]
    pub fn read<T: Word>(&self, register: Register) -> Lanes<T> {
        let low = self.row(register);
        if size_of::<T>() == 8 && register.rows > 1 {
            let high = &self.rows[register.row as usize + 1].0;
            per_lane(|lane| T::from_bits(u64::from(high[lane]) << 32 | u64::from(low[lane])))
        } else {
            per_lane(|lane| T::from_bits(low[lane].into()))
        }
    }

    /// A register that is wider than `T` takes the value's sign or zeros in its other bits.
    #[inline(always)]
    pub fn write<T: Word>(&mut self, register: Register, mask: Mask, values: Lanes<T>) {
        self.blend(register.row, mask, per_lane(|lane| values[lane].to_bits() as u32));
        if register.rows > 1 {
            self.blend(register.row + 1, mask, per_lane(|lane| (values[lane].to_bits() >> 32) as u32));
        }
    }

    #[inline(always)]
    fn blend(&mut self, row: u32, mask: Mask, new: Lanes<u32>) {
        let row = &mut self.rows[row as usize].0;
        if mask == ALL_LANES {
            *row = new;
        } else {
            let chosen = per_lane(|lane| if mask & 1 << lane == 0 { 0 } else { u32::MAX });
            *row = per_lane(|lane| new[lane] & chosen[lane] | row[lane] & !chosen[lane]);
        }
    }

    #[inline(always)]
    pub fn test(&self, predicate: Predicate) -> Mask {
        self.predicates[predicate.index as usize] ^ predicate.inversion
    }

    #[inline(always)]
    pub fn set(&mut self, predicate: Predicate, mask: Mask, values: Mask) {
        let bits = &mut self.predicates[predicate.index as usize];
        *bits = values & mask | *bits & !mask;
    }
}

/// A type that a register can be read as.
pub trait Word: Copy + Default + 'static {
    fn from_bits(bits: u64) -> Self;
    fn to_bits(self) -> u64;
}

macro_rules! integer_words {
    ($($integer:ty),*) => {$(
        impl Word for $integer {
            #[inline(always)]
            fn from_bits(bits: u64) -> Self {
                bits as Self
            }

            #[inline(always)]
            fn to_bits(self) -> u64 {
                self as u64
            }
        }
    )*};
}

integer_words!(u16, u32, u64, i16, i32, i64);

impl Word for f32 {
    #[inline(always)]
    fn from_bits(bits: u64) -> Self {
        Self::from_bits(bits as u32)
    }

    #[inline(always)]
    fn to_bits(self) -> u64 {
        Self::to_bits(self).into()
    }
}
