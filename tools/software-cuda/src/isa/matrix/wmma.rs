//! `wmma`. A fragment holds the matrix in one layout, whichever layout it had in memory.

use super::mma::multiply_fragments;
use super::product::{SIDE, Shape};
use crate::finding::Kind;
use crate::isa::decoder::{operation, unknown};
use crate::isa::memory::with_size;
use crate::isa::operands::Address;
use crate::isa::{Decoded, Decoder, Operation};
use crate::machine::{Block, CHUNK, Fallible, Fault, LANES, Manner, Register, WHOLE_WARP, Warp, from_bytes, per_lane};
use crate::number::Format;
use crate::ptx::{Space, Type};

/// The size of the largest matrix, which is 256 sums of four bytes.
const MOST_BYTES: usize = 1024;

pub fn wmma(d: &mut Decoder<'_>) -> Decoded<Operation> {
    d.allow(&["sync", "aligned"]);
    let shape = Shape::of(d)?;
    match (d.one_of(&["mma", "load", "store"]), d.types()) {
        (Some("mma"), &[target, addend]) => {
            d.allow(&["row", "col"]);
            multiply_fragments(d, shape, [target, Type::Float(Format::F16), Type::Float(Format::F16), addend])
        }
        (Some("mma"), &[target, a, b, addend]) => {
            d.allow(&["row", "col"]);
            multiply_fragments(d, shape, [target, a, b, addend])
        }
        (Some("load"), &[ty]) => {
            let fragment = Fragment::new(d, shape, ty, (0, 1))?;
            with_size!(fragment.line_bytes.min(CHUNK), load(fragment))
        }
        (Some("store"), &[ty]) => {
            let fragment = Fragment::new(d, shape, ty, (1, 0))?;
            with_size!(fragment.line_bytes.min(CHUNK), store(fragment))
        }
        _ => unknown(),
    }
}

/// The row and the column of the `nth` element in a lane's `register`. A fragment with more registers than its matrix
/// needs holds the matrix several times.
fn coordinates(
    matrix: &str,
    shape: Shape,
    per_word: usize,
    (register, lane, nth): (usize, usize, usize),
) -> [usize; 2] {
    let (row, word) = (lane / 4, lane % 4);
    let (rows, columns, core_depth) = (shape.m / SIDE, shape.n / SIDE, 4 * per_word);
    let (cores, along_k) = (shape.k / core_depth, word * per_word + nth);
    match matrix {
        "a" => [register % rows * SIDE + row, register / rows % cores * core_depth + along_k],
        "b" => [register % cores * core_depth + along_k, register / cores % columns * SIDE + row],
        _ => {
            let (tile, within) = ((register * per_word + nth) / 2, (register * per_word + nth) % 2);
            [tile % rows * SIDE + row, tile / rows % columns * SIDE + 2 * word + within]
        }
    }
}

/// A matrix in memory is `lines` rows or columns, each contiguous.
struct Fragment {
    registers: Vec<Register>,
    address: Address,
    stride: Register,
    element_bytes: usize,
    lines: usize,
    line_bytes: usize,
    /// For each register, lane and element in turn, its offset in the matrix when the lines are packed together.
    offsets: Vec<u16>,
}

impl Fragment {
    fn new(d: &mut Decoder<'_>, shape: Shape, ty: Type, (fragment, address): (usize, usize)) -> Decoded<Self> {
        let (Some(matrix), Some(layout)) = (d.one_of(&["a", "b", "c", "d"]), d.one_of(&["row", "col"])) else {
            return unknown();
        };
        let orient = |[row, column]: [usize; 2]| if layout == "row" { [row, column] } else { [column, row] };
        let [lines, length] = orient(match matrix {
            "a" => [shape.m, shape.k],
            "b" => [shape.k, shape.n],
            _ => [shape.m, shape.n],
        });
        let (registers, element_bytes, space) = (d.sources(fragment, ty)?, ty.bytes(), d.space());
        let bytes = lines * length * element_bytes;
        if element_bytes > 4 || bytes == 0 || bytes > MOST_BYTES.min(4 * LANES * registers.len()) {
            return unknown();
        }

        let per_word = 4 / element_bytes;
        let offsets = (0..registers.len() * LANES * per_word).map(|index| {
            let element = (index / per_word / LANES, index / per_word % LANES, index % per_word);
            let [line, position] = orient(coordinates(matrix, shape, per_word, element));
            ((line * length + position) * element_bytes) as u16
        });
        d.cost = 8 * registers.len() as u32;
        Ok(Self {
            offsets: offsets.collect(),
            registers,
            address: d.address(address, space)?,
            stride: d.optional_source(2, Type::U32)?.unwrap_or_else(|| d.layout.literal(length as u64)),
            element_bytes,
            lines,
            line_bytes: length * element_bytes,
        })
    }

    /// Where each `piece` bytes of the packed matrix lie in memory.
    fn places(&self, warp: &Warp, piece: usize) -> Fallible<impl Iterator<Item = (Space, u64)> + use<>> {
        let (addresses, strides) = (self.address.all(warp), warp.registers.row(self.stride));
        let (space, start) = self.address.of(warp, 0);
        if addresses != [addresses[0]; LANES] || *strides != [strides[0]; LANES] {
            return Err(Fault::new(Kind::IllegalInstruction, "the lanes differ in their address or stride"));
        }
        if !matches!(space, Space::Global | Space::Shared) {
            return Err(Fault::new(Kind::IllegalInstruction, "a fragment must lie in global or shared memory"));
        }
        let (pitch, line_bytes) = (strides[0] as usize * self.element_bytes, self.line_bytes);
        let place = move |byte| (space, start.wrapping_add((byte / line_bytes * pitch + byte % line_bytes) as u64));
        Ok((0..self.lines * line_bytes).step_by(piece).map(place))
    }

    /// Each register, with the offsets of each lane's elements in it.
    fn words(&self) -> impl Iterator<Item = (Register, &[u16])> {
        self.registers.iter().copied().zip(self.offsets.chunks(LANES * 4 / self.element_bytes))
    }
}

fn load<const N: usize>(fragment: Fragment) -> Decoded<Operation> {
    operation(move |warp, block, active| {
        warp.gather_all(active)?;
        let mut matrix = [0; MOST_BYTES];
        for (place, piece) in fragment.places(warp, N)?.zip(matrix.as_chunks_mut::<N>().0) {
            *piece = block.read(warp, (WHOLE_WARP, Manner::Plain), place)?;
        }
        let (size, per_word) = (fragment.element_bytes, 4 / fragment.element_bytes);
        for (register, offsets) in fragment.words() {
            *warp.registers.row_mut(register) = per_lane(|lane| {
                let elements = offsets[lane * per_word..][..per_word].iter().rev();
                elements.fold(0, |word, &at| word << (8 * size) | from_bytes(&matrix[at.into()..][..size])) as u32
            });
        }
        Ok(())
    })
}

/// CubeCL's probe of the tensor cores' rate stores a fragment from its first thread alone, and never reads it. PTX
/// leaves that undefined, but Burn's tuning does it on every card. So that thread stores its own elements.
fn store_first_lane(fragment: &Fragment, warp: &Warp, block: &mut Block<'_>, start: u64) -> Fallible<()> {
    let (size, line_bytes) = (fragment.element_bytes, fragment.line_bytes);
    let pitch = warp.registers.row(fragment.stride)[0] as usize * size;
    for (register, offsets) in fragment.words() {
        for (element, &at) in warp.registers.row(register)[0].to_le_bytes().chunks(size).zip(offsets) {
            let offset = usize::from(at) / line_bytes * pitch + usize::from(at) % line_bytes;
            block.global.bytes(block.card, start.wrapping_add(offset as u64), size)?.copy_from_slice(element);
        }
    }
    Ok(())
}

fn store<const N: usize>(fragment: Fragment) -> Decoded<Operation> {
    operation(move |warp, block, active| {
        if let (1, (Space::Global, start)) = (active, fragment.address.of(warp, 0)) {
            return Ok(store_first_lane(&fragment, warp, block, start)?);
        }
        warp.gather_all(active)?;
        let (mut matrix, size) = ([0; MOST_BYTES], fragment.element_bytes);
        for (register, offsets) in fragment.words() {
            let bytes = warp.registers.row(register).map(u32::to_le_bytes);
            for (&at, element) in offsets.iter().zip(bytes.as_flattened().chunks(size)) {
                matrix[at.into()..][..size].copy_from_slice(element);
            }
        }
        for (place, piece) in fragment.places(warp, N)?.zip(matrix.as_chunks::<N>().0) {
            block.write(warp, (WHOLE_WARP, Manner::Plain), place, *piece)?;
        }
        Ok(())
    })
}
