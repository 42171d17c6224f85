//! A chain on `mma.sync`. A lane holds the same cells of a result as of a left operand, so none moves in between.

use cubecl::prelude::*;
use half::{bf16, f16};

use super::{Chain, Engine, StreamWidth, Streamed, Streams, zeros};
use crate::tile::layout::Element;
use crate::tile::mma::mma_sync::read;
use crate::tile::mma::{Mma, Stretch, staged_mainloop};
use crate::tile::pipeline::Stage;
use crate::tile::ptx::{OfA, OfB, Registers, Sums, TF32_ROUNDING, mma_sync};

#[derive(CubeType)]
pub struct OnMma {
    #[cube(comptime)]
    chain: Chain,
}

/// Where a unit's rows of `count` sums hold a `cell` of a fragment. Fragments are counted down, and `down` make a column.
fn place_of_sum(fragment: usize, cell: usize, down: usize, count: usize) -> usize {
    (2 * (fragment % down) + cell / 2) * count + 2 * (fragment / down) + cell % 2
}

#[cube]
impl OnMma {
    /// Adds `left`, which is `depth` deep, times the stage to `count` sums of each row.
    fn multiply(
        &self,
        sums: &mut Array<f32>,
        left: &Registers<OfA>,
        stage: &Stage<Streamed, StreamWidth>,
        #[comptime] extents: (usize, usize),
        #[comptime] transposed: bool,
    ) {
        let p = comptime![self.chain.partitioning];
        let (count, slices) = (comptime![extents.0], comptime![extents.1 / p.k.units]);
        let fragments = comptime![p.m.registers * count / 2];
        // The sums are packed only once, since a compiler's time grows with each statement in this loop.
        let mut packed = Array::<Sums>::new(fragments);
        #[unroll]
        for nth in 0..fragments {
            let mut own = Sums::empty();
            #[unroll]
            for cell in 0..4usize {
                own.insert(cell, sums[comptime![place_of_sum(nth, cell, p.m.registers, count)]]);
            }
            packed[nth] = own;
        }
        #[unroll]
        for slice in 0..slices {
            let corner = (0usize.runtime(), comptime![slice * p.k.units].runtime());
            let right = read::<Streamed, StreamWidth, OfB>(stage, corner, comptime![count / 2], transposed);
            #[unroll]
            for nth in 0..fragments {
                let (i, j) = (nth % p.m.registers, nth / p.m.registers);
                packed[nth] = mma_sync(packed[nth], left, i * slices + slice, &right, j, comptime![stage.shape]);
            }
        }
        #[unroll]
        for nth in 0..fragments {
            let own = packed[nth];
            #[unroll]
            for cell in 0..4usize {
                sums[comptime![place_of_sum(nth, cell, p.m.registers, count)]] = own.extract(cell);
            }
        }
    }

    /// The register that holds the value `at`, and in a half type the next one too.
    fn word(&self, values: &Array<f32>, #[comptime] at: usize) -> u32 {
        if comptime![self.chain.element == Element::F32] {
            u32::reinterpret(values[at] * TF32_ROUNDING)
        } else {
            let mut pair = Vector::<f32, Const<2>>::new(values[at]);
            pair.insert(1usize, values[comptime![at + 1]]);
            if comptime![self.chain.element == Element::F16] {
                u32::reinterpret(Vector::<f16, Const<2>>::cast_from(pair))
            } else {
                u32::reinterpret(Vector::<bf16, Const<2>>::cast_from(pair))
            }
        }
    }
}

#[cube]
impl Engine for OnMma {
    type Left = Registers<OfA>;
    type Stream = Stage<Streamed, StreamWidth>;

    fn new(#[comptime] chain: Chain) -> Self {
        OnMma { chain }
    }

    fn left(engine: &mut Self, values: &Array<f32>, #[comptime] count: usize) -> Registers<OfA> {
        let (p, in_word) = (comptime![engine.chain.partitioning], comptime![4 / engine.chain.element.bytes()]);
        let slices = comptime![count / (2 * in_word)];
        let mut registers = Registers::<OfA>::new(comptime![p.m.registers * slices]);
        #[unroll]
        for fragment in 0..comptime![p.m.registers * slices] {
            let mut words = Vector::<u32, OfA>::empty();
            #[unroll]
            for register in 0..4usize {
                let row = comptime![fragment / slices * 2 + register % 2];
                let at = comptime![row * count + (fragment % slices * 2 + register / 2) * in_word];
                words.insert(register, engine.word(values, at));
            }
            registers.set(fragment, words);
        }
        registers
    }

    fn scores(
        engine: &mut Self,
        rows: &Registers<OfA>,
        stream: &Stage<Streamed, StreamWidth>,
        #[comptime] size: usize,
    ) -> Array<f32> {
        let columns = comptime![engine.chain.columns(false)];
        let mut scores = zeros(comptime![engine.chain.rows() * columns]);
        engine.multiply(&mut scores, rows, stream, comptime![(columns, Chain::padded(size))], true);
        scores
    }

    fn accumulate(
        engine: &mut Self,
        sums: &mut Array<f32>,
        weights: &Registers<OfA>,
        stream: &Stage<Streamed, StreamWidth>,
        #[comptime] size: usize,
    ) {
        engine.multiply(
            sums,
            weights,
            stream,
            comptime![(engine.chain.features(size), engine.chain.ring.depth)],
            false,
        );
    }

    fn mainloop<C: CubeType, T: Mma<C, Stage<Streamed, StreamWidth>, Stage<Streamed, StreamWidth>>>(
        tile: &mut T,
        context: &mut C,
        streams: &Streams,
        stretch: &Stretch,
        #[comptime] chain: Chain,
    ) {
        staged_mainloop::<Streamed, StreamWidth, StreamWidth, Streams, C, T>(
            streams, tile, context, stretch, chain.ring,
        );
    }
}
