//! A product with a quantized operand on a unit's own registers, where no code is multiplied by its scale.
//!
//! If neighbouring terms share a scale, it multiplies their sum. If neighbouring columns do, it multiplies the other
//! operand's value. A block's offset multiplies the sum of the other operand's values.

use cubecl::prelude::*;

use super::{Arithmetic, MultiplyAdd, QuantizedFactors, RegisterTile};
use crate::tile::layout::Scheme;
use crate::tile::pipeline::{Block, CodeLine, HighBits, Quantized, Reader, Run};
use crate::tile::plan::Partitioning;
use crate::tile::split_k::Job;

impl Scheme {
    /// The columns and the terms of a unit's run that take one scale. One of the two is 1.
    pub fn scaled_together(&self, p: &Partitioning) -> [usize; 2] {
        match [self.sharing(false, p.n.run(p.width)), self.sharing(true, p.k.run(p.width))] {
            [columns, terms] if columns > terms => [columns, 1],
            [_, terms] => [1, terms],
        }
    }
}

#[derive(CubeType)]
pub struct QuantizedReaders {
    lhs: Reader,
    /// For each line across, and for each scale across.
    origins: Sequence<usize>,
    scales: Sequence<usize>,
}

/// A unit's codes for one run of `k`.
#[derive(CubeType)]
struct Codes {
    lines: Sequence<CodeLine>,
    high_bits: Sequence<HighBits>,
    /// The columns and the terms that a line covers.
    #[cube(comptime)]
    line: (usize, usize),
    #[cube(comptime)]
    depth: usize,
}

#[cube]
impl Codes {
    fn value(&self, input: &Quantized, #[comptime] column: usize, #[comptime] term: usize) -> f32 {
        let (across, deep) = (comptime![self.line.0], comptime![self.line.1]);
        let line = comptime![(column / across * self.depth + term) / deep];
        input.value(self.lines[line], self.high_bits[line], comptime![column % across + term % deep])
    }
}

#[cube]
impl<A: Numeric, S: Numeric, L: Size> Arithmetic<QuantizedFactors<A, S, L>> for MultiplyAdd {
    type Readers = QuantizedReaders;

    fn readers(operands: &QuantizedFactors<A, S, L>, tile: &RegisterTile, job: &Job) -> QuantizedReaders {
        let (p, rhs, first) = (comptime![tile.partitioning], &operands.rhs, job.n + tile.place.n);
        let (mut origins, mut scales, codes) = (Sequence::new(), Sequence::new(), rhs.codes());
        #[unroll]
        for j in 0..p.n.registers {
            let column = first + comptime![p.n.register_offset(j, p.width)];
            if comptime![rhs.shape.along_k || j.is_multiple_of(codes)] {
                origins.push(rhs.origin(job.batch, column));
            }
            if comptime![j.is_multiple_of(rhs.scheme.scaled_together(&p)[0])] {
                scales.push(rhs.scales.origin(job.batch, column));
            }
        }
        QuantizedReaders {
            lhs: Reader::new::<A, S, L>(&operands.lhs, job.batch, job.m + tile.place.m, p.m, p),
            origins,
            scales,
        }
    }

    fn add_run(operands: &QuantizedFactors<A, S, L>, readers: &QuantizedReaders, tile: &mut RegisterTile, run: &Run) {
        let (p, rhs) = (comptime![tile.partitioning], &operands.rhs);
        let (depth, together, per_line) =
            (comptime![p.k.run(p.width)], comptime![rhs.scheme.scaled_together(&p)], rhs.codes());
        let line = comptime![if rhs.shape.along_k { (1, per_line) } else { (per_line, 1) }];
        let first = run.k + comptime![p.k.register_offset(run.nth * depth, p.width)];
        let mut codes = Codes { lines: Sequence::new(), high_bits: Sequence::new(), line, depth };
        #[unroll]
        for nth in 0..comptime![p.n.registers * depth / per_line] {
            let (across, deep) = (comptime![nth * line.1 / depth], comptime![nth * line.1 % depth]);
            codes.lines.push(rhs.line(readers.origins[across], first + deep, run.edge));
            codes.high_bits.push(rhs.high_bits(readers.origins[across], first + deep, run.edge));
        }
        let rows = Block::<L>::from_input::<A, S>(&operands.lhs, &readers.lhs, run);
        let (has_minima, mut row_sums) = (comptime![rhs.scheme.has_minima()], Array::<f32>::new(p.m.registers));
        #[unroll]
        for nth in 0..comptime![readers.scales.len() * depth / together[1]] {
            let (across, term) =
                (comptime![nth % readers.scales.len()], comptime![nth / readers.scales.len() * together[1]]);
            let (origin, own) = (readers.scales[across], first + term);
            let (stored, place) = (rhs.scales.stored(origin, own, run.edge), rhs.scales.place(origin, own, run.edge));
            let (scale, offset) = rhs.scales.affine(stored, place, own, run.edge);
            let mut factors = Array::<f32>::new(p.m.registers);
            #[unroll]
            for step in 0..comptime![together[0] * together[1]] {
                let (column, k) =
                    (comptime![across * together[0] + step % together[0]], comptime![term + step % together[1]]);
                let code = codes.value(rhs, column, k);
                #[unroll]
                for i in 0..p.m.registers {
                    if comptime![together[0] > 1 && has_minima] {
                        tile.multiply_add(i, column, rows.value(i, k), fma(code, scale, offset));
                    } else if comptime![together[0] > 1] {
                        if comptime![step == 0] {
                            factors[i] = rows.value(i, k) * scale;
                        }
                        tile.multiply_add(i, column, factors[i], code);
                    } else {
                        factors[i] = if comptime![step == 0] {
                            rows.value(i, k) * code
                        } else {
                            fma(rows.value(i, k), code, factors[i])
                        };
                        if comptime![has_minima && across == 0] {
                            row_sums[i] =
                                if comptime![step == 0] { rows.value(i, k) } else { row_sums[i] + rows.value(i, k) };
                        }
                        if comptime![step + 1 == together[1]] {
                            tile.multiply_add(i, column, factors[i], scale);
                            if has_minima {
                                tile.multiply_add(i, column, row_sums[i], offset);
                            }
                        }
                    }
                }
            }
        }
    }
}
