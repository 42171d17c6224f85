//! `mma.sync`, and the product of `wmma`, whose fragments are laid out as those of several `mma.sync` side by side.

use super::product::{EMPTY_STRIP, Factor, SIDE, Shape, Sums, Tile};
use crate::isa::decoder::{operation, unknown};
use crate::isa::{Decoded, Decoder, Operation};
use crate::ptx::Type;

/// `wmma` has at most 32 rows or columns.
const MOST_STRIPS: usize = 4;

pub fn mma(d: &mut Decoder<'_>) -> Decoded<Operation> {
    d.allow(&["sync", "aligned", "kind::f8f6f4"]);
    let (shape, types) = (Shape::of(d)?, [d.ty(0)?, d.ty(1)?, d.ty(2)?, d.ty(3)?]);
    let is_on_turing = matches!((shape.m, shape.k, types[1].bits()), (16, 8, 16) | (8, 16, 8));
    d.needs(if is_on_turing { 75 } else { 80 })?;
    match [d.one_of(&["row", "col"]), d.one_of(&["row", "col"])] {
        [Some("row"), Some("col")] if shape.n == SIDE && shape.m <= 16 => multiply_fragments(d, shape, types),
        _ => unknown(),
    }
}

/// The types are those of D, A, B and C. The core matrices of A and of the sums run down M first, and B's along K.
pub fn multiply_fragments(d: &mut Decoder<'_>, shape: Shape, types: [Type; 4]) -> Decoded<Operation> {
    let (left, right, sums) = (Factor::of(d, types[1])?, Factor::of(d, types[2])?, Sums::of(d, types[0])?);
    let (target, a, b) = (d.targets(0)?, d.sources(1, Type::U32)?, d.sources(2, Type::U32)?);
    let addend = d.sources(3, types[3])?;

    let (rows, columns, cores) = (shape.m / SIDE, shape.n / SIDE, shape.k / left.core_depth);
    let width = sums.registers_per_tile();
    let fits = a.len() >= rows * cores && b.len() >= columns * cores && target.len() == rows * columns * width;
    let agrees = types[0] == types[3] && addend.len() == target.len() && cores * right.core_depth == shape.k;
    if !fits || !agrees || rows.max(columns) > MOST_STRIPS {
        return unknown();
    }
    d.cost = (8 * rows * columns * cores) as u32;
    operation(move |warp, _, active| {
        warp.gather_all(active)?;
        let registers = &mut warp.registers;
        let (mut a_strips, mut b_strips) = ([EMPTY_STRIP; MOST_STRIPS], [EMPTY_STRIP; MOST_STRIPS]);
        for nth in 0..cores {
            (0..rows).for_each(|row| left.fill(&mut a_strips[row], nth, registers.row(a[nth * rows + row])));
            (0..columns).for_each(|it| right.fill(&mut b_strips[it], nth, registers.row(b[it * cores + nth])));
        }
        for (nth, (addend, target)) in addend.chunks(width).zip(target.chunks(width)).enumerate() {
            let tile = Tile::product(&a_strips[nth % rows], &b_strips[nth / rows], shape.k);
            sums.add(registers, &tile, addend, target);
        }
        Ok(())
    })
}
