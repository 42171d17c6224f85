//! Loads and stores.

use super::decoder::{operation, unknown};
use super::operands::Address;
use super::{Decoded, Decoder, Layout, Operation};
use crate::machine::{LANES, Lanes, Manner, Mask, Register, Registers, from_bytes, per_lane};
use crate::ptx::{Space, Type};

pub const ACCESS_COST: u32 = 12;

/// Calls `$function` with the bytes of one lane's access as its constant.
macro_rules! with_size {
    ($bytes:expr, $function:ident($($argument:expr),*)) => {
        match $bytes {
            1 => $function::<1>($($argument),*),
            2 => $function::<2>($($argument),*),
            4 => $function::<4>($($argument),*),
            8 => $function::<8>($($argument),*),
            16 => $function::<16>($($argument),*),
            32 => $function::<32>($($argument),*),
            _ => $crate::isa::decoder::unknown(),
        }
    };
}
pub(super) use with_size;

/// The registers of a vector, in pieces of at most a word.
pub struct Vector {
    pieces: Vec<Register>,
    piece: Type,
}

impl Vector {
    /// A register may be wider than its element. An element of 64 bits may also lie in one row: a sink, or a literal
    /// whose upper word is 0.
    fn new(registers: Vec<Register>, element: Type, spare: Register) -> Self {
        if element.bits() <= 32 {
            return Self { pieces: registers, piece: element };
        }
        let words = |register: Register| register.words().chain([spare; 3]).take(element.bytes() / 4);
        Self { pieces: registers.into_iter().flat_map(words).collect(), piece: Type::U32 }
    }

    pub fn target(d: &mut Decoder<'_>, index: usize, element: Type) -> Decoded<Self> {
        Ok(Self::new(d.targets(index)?, element, Layout::SINK))
    }

    pub fn source(d: &mut Decoder<'_>, index: usize, element: Type) -> Decoded<Self> {
        Ok(Self::new(d.sources(index, element)?, element, d.layout.literal(0)))
    }

    pub fn bytes(&self) -> usize {
        self.pieces.len() * self.piece.bytes()
    }

    #[inline(always)]
    pub fn scatter<const N: usize>(&self, registers: &mut Registers, active: Mask, bytes: &Lanes<[u8; N]>) {
        match self.piece.bytes() {
            1 => self.scatter_pieces::<N, 1>(registers, active, bytes),
            2 => self.scatter_pieces::<N, 2>(registers, active, bytes),
            _ => self.scatter_pieces::<N, 4>(registers, active, bytes),
        }
    }

    fn scatter_pieces<const N: usize, const P: usize>(&self, to: &mut Registers, active: Mask, bytes: &Lanes<[u8; N]>) {
        for (&register, nth) in self.pieces.iter().zip(0..N / P) {
            let words = per_lane(|lane| from_bytes(&bytes[lane][nth * P..][..P]) as u32);
            if self.piece.is_signed() {
                to.write(register, active, per_lane(|lane| self.piece.extend(words[lane].into())));
            } else {
                to.write(register, active, words);
            }
        }
    }

    #[inline(always)]
    pub fn gather<const N: usize>(&self, registers: &Registers) -> Lanes<[u8; N]> {
        match self.piece.bytes() {
            1 => self.gather_pieces::<N, 1>(registers),
            2 => self.gather_pieces::<N, 2>(registers),
            _ => self.gather_pieces::<N, 4>(registers),
        }
    }

    fn gather_pieces<const N: usize, const P: usize>(&self, registers: &Registers) -> Lanes<[u8; N]> {
        let mut bytes = [[0; N]; LANES];
        for (&register, nth) in self.pieces.iter().zip(0..N / P) {
            for (bytes, word) in bytes.iter_mut().zip(registers.row(register)) {
                bytes[nth * P..][..P].copy_from_slice(&word.to_le_bytes()[..P]);
            }
        }
        bytes
    }
}

/// Consumes what loads, stores and atomics have in common, and checks the length of their vector.
pub fn access(d: &mut Decoder<'_>, address_index: usize, vector: &Vector) -> Decoded<(Address, Manner)> {
    d.cost = ACCESS_COST;
    d.cache_hints();
    let (manner, space) = (d.memory_order(), d.space());
    if vector.bytes() != d.vector_length() * d.ty(0)?.bytes() {
        return unknown();
    }
    Ok((d.address(address_index, space)?, manner))
}

pub fn load(d: &mut Decoder<'_>) -> Decoded<Operation> {
    let target = Vector::target(d, 0, d.ty(0)?)?;
    let (address, manner) = access(d, 1, &target)?;
    if address.is_constant && address.space == Space::Parameter {
        d.cost = 1;
        return with_size!(target.bytes(), load_parameter(target, address));
    }
    with_size!(target.bytes(), load_sized(target, address, manner))
}

fn load_parameter<const N: usize>(target: Vector, address: Address) -> Decoded<Operation> {
    operation(move |warp, block, active| {
        let bytes = block.read::<N>(warp, (0, Manner::Plain), address.of(warp, 0))?;
        target.scatter(&mut warp.registers, active, &[bytes; LANES]);
        Ok(())
    })
}

fn load_sized<const N: usize>(target: Vector, address: Address, manner: Manner) -> Decoded<Operation> {
    operation(move |warp, block, active| {
        let (addresses, mut bytes) = (address.all(warp), [[0; N]; LANES]);
        block.read_lanes(warp, (active, manner), (address.space, &addresses), &mut bytes)?;
        target.scatter(&mut warp.registers, active, &bytes);
        Ok(())
    })
}

pub fn store(d: &mut Decoder<'_>) -> Decoded<Operation> {
    let source = Vector::source(d, 1, d.ty(0)?)?;
    let (address, manner) = access(d, 0, &source)?;
    with_size!(source.bytes(), store_sized(source, address, manner))
}

fn store_sized<const N: usize>(source: Vector, address: Address, manner: Manner) -> Decoded<Operation> {
    operation(move |warp, block, active| {
        let (addresses, bytes) = (address.all(warp), source.gather::<N>(&warp.registers));
        block.write_lanes(warp, (active, manner), (address.space, &addresses), &bytes)
    })
}
