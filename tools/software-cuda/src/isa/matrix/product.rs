//! The arithmetic that `mma`, `wmma` and `wgmma` share. Sums are taken in f32, one term after another.

use std::sync::LazyLock;

use crate::isa::decoder::unknown;
use crate::isa::{Decoded, Decoder};
use crate::machine::{ALL_LANES, CHUNK, LANES, Lanes, Register, Registers, per_lane};
use crate::number::{Format, widen_f16};
use crate::ptx::Type;

/// The rows of a core matrix, and the extent of a tile of sums in both directions.
pub const SIDE: usize = 8;
const MOST_DEPTH: usize = 32;

pub type Core = Lanes<u32>;
/// Eight rows of A, or eight columns of B, along the whole of K. K is the outer index.
pub type Strip = [[f32; SIDE]; MOST_DEPTH];
pub const EMPTY_STRIP: Strip = [[0.0; SIDE]; MOST_DEPTH];

#[derive(Clone, Copy)]
pub struct Shape {
    pub m: usize,
    pub n: usize,
    pub k: usize,
}

impl Shape {
    pub fn of(d: &mut Decoder<'_>) -> Decoded<Self> {
        let shape = d.take(|modifier| {
            let (m, rest) = modifier.strip_prefix('m')?.split_once('n')?;
            let (n, k) = rest.split_once('k')?;
            Some(Self { m: m.parse().ok()?, n: n.parse().ok()?, k: k.parse().ok()? })
        });
        shape
            .filter(|it| it.m.is_multiple_of(SIDE) && it.n.is_multiple_of(SIDE) && it.k <= MOST_DEPTH)
            .map_or_else(unknown, Ok)
    }
}

pub fn core_of_chunks(chunks: &[[u8; CHUNK]; SIDE]) -> Core {
    let words = chunks.as_flattened().as_chunks().0;
    per_lane(|lane| u32::from_le_bytes(words[lane]))
}

pub fn chunks_of_core(core: &Core) -> [[u8; CHUNK]; SIDE] {
    let mut chunks = [[0; CHUNK]; SIDE];
    chunks.as_flattened_mut().copy_from_slice(core.map(u32::to_le_bytes).as_flattened());
    chunks
}

/// Transposes a core matrix of 16-bit elements.
pub fn transposed(core: &Core) -> Core {
    let element = |row: usize, column: usize| core[4 * row + column / 2] >> (16 * (column % 2)) & 0xffff;
    per_lane(|lane| element(2 * (lane % 4), lane / 4) | element(2 * (lane % 4) + 1, lane / 4) << 16)
}

fn table_of(format: Format) -> [f32; 256] {
    std::array::from_fn(|code| format.decode(code as u64) as f32)
}

static E4M3: LazyLock<[f32; 256]> = LazyLock::new(|| table_of(Format::E4M3));
static E5M2: LazyLock<[f32; 256]> = LazyLock::new(|| table_of(Format::E5M2));

#[inline(always)]
fn spread<const PER_WORD: usize>(core: &Core, steps: &mut [[f32; SIDE]], value: impl Fn(u32) -> f32) {
    for word in 0..4 {
        let words: [u32; SIDE] = std::array::from_fn(|row| core[4 * row + word]);
        for nth in 0..PER_WORD {
            for (slot, packed) in steps[word * PER_WORD + nth].iter_mut().zip(words) {
                *slot = value(packed >> (nth * 32 / PER_WORD));
            }
        }
    }
}

/// Widens a core matrix into steps along K.
type Spread = fn(&Core, &mut [[f32; SIDE]]);

/// The type of A's or B's elements.
#[derive(Clone, Copy)]
pub struct Factor {
    /// The extent along K of one core matrix.
    pub core_depth: usize,
    spread: Spread,
}

impl Factor {
    pub fn of(d: &Decoder<'_>, ty: Type) -> Decoded<Self> {
        let (capability, spread): (_, Spread) = match ty {
            Type::Float(Format::F16) => (70, |core, to| spread::<2>(core, to, |x| widen_f16(x as u16))),
            Type::Float(Format::BF16) => (80, |core, to| spread::<2>(core, to, |x| f32::from_bits(x << 16))),
            // The hardware ignores the bits that tf32 lacks, and does not round.
            Type::Float(Format::TF32) => (80, |core, to| spread::<1>(core, to, |x| f32::from_bits(x >> 13 << 13))),
            Type::Float(Format::E4M3) => (89, |core, to| spread::<4>(core, to, |x| E4M3[x as usize % 256])),
            Type::Float(Format::E5M2) => (89, |core, to| spread::<4>(core, to, |x| E5M2[x as usize % 256])),
            Type::Signed(8) => (72, |core, to| spread::<4>(core, to, |x| (x as i8).into())),
            Type::Unsigned(8) => (72, |core, to| spread::<4>(core, to, |x| (x as u8).into())),
            _ => return unknown(),
        };
        d.needs(capability)?;
        Ok(Self { core_depth: CHUNK / ty.bytes(), spread })
    }

    /// Makes `core` the `nth` core matrix of a strip.
    #[inline]
    pub fn fill(&self, strip: &mut Strip, nth: usize, core: &Core) {
        (self.spread)(core, &mut strip[nth * self.core_depth..]);
    }
}

/// An 8 by 8 tile of a product. Lane `l` owns the elements `2 * l` and `2 * l + 1`, in row-major order.
pub struct Tile([[f32; SIDE]; SIDE]);

impl Tile {
    #[inline]
    pub fn product(a: &Strip, b: &Strip, depth: usize) -> Self {
        let mut sums = [[0.0; SIDE]; SIDE];
        for (a, b) in a.iter().zip(b).take(depth) {
            for row in 0..SIDE {
                for column in 0..SIDE {
                    sums[row][column] = a[row].mul_add(b[column], sums[row][column]);
                }
            }
        }
        Self(sums)
    }

    pub fn negate(&mut self) {
        self.0.as_flattened_mut().iter_mut().for_each(|value| *value = -*value);
    }

    #[inline(always)]
    fn elements(&self, nth: usize) -> Lanes<f32> {
        per_lane(|lane| self.0.as_flattened()[2 * lane + nth])
    }
}

/// The type of C's and D's elements.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sums {
    Single,
    Half,
    Integer,
    SaturatedInteger,
}

impl Sums {
    pub fn of(d: &mut Decoder<'_>, ty: Type) -> Decoded<Self> {
        match ty {
            Type::F32 => Ok(Self::Single),
            Type::Float(Format::F16) => Ok(Self::Half),
            Type::Signed(32) if d.has("satfinite") => Ok(Self::SaturatedInteger),
            Type::Signed(32) => Ok(Self::Integer),
            _ => unknown(),
        }
    }

    pub fn registers_per_tile(self) -> usize {
        if self == Self::Half { 1 } else { 2 }
    }

    /// Writes the sum of `tile` and the registers `addend` to the registers `target`.
    #[inline]
    pub fn add(self, registers: &mut Registers, tile: &Tile, addend: &[Register], target: &[Register]) {
        if self == Self::Half {
            let before = registers.read::<u32>(addend[0]);
            let mut packed = [0; LANES];
            for nth in 0..2 {
                for (lane, term) in tile.elements(nth).into_iter().enumerate() {
                    let sum = term + widen_f16((before[lane] >> (16 * nth)) as u16);
                    packed[lane] |= Format::F16.nearest(sum.into()) << (16 * nth);
                }
            }
            return registers.write(target[0], ALL_LANES, packed);
        }
        for nth in 0..2 {
            let (terms, before) = (tile.elements(nth), registers.read::<u32>(addend[nth]));
            // A sum of 32 products of bytes is under 2^24, and so was exact in f32.
            *registers.row_mut(target[nth]) = match self {
                Self::Integer => per_lane(|lane| before[lane].wrapping_add(terms[lane] as i32 as u32)),
                Self::SaturatedInteger => {
                    per_lane(|lane| (before[lane] as i32).saturating_add(terms[lane] as i32) as u32)
                }
                _ => per_lane(|lane| (f32::from_bits(before[lane]) + terms[lane]).to_bits()),
            };
        }
    }
}
