use cubecl::prelude::*;

use super::{Input, Loader, Stage, Step};
use crate::tile::layout::Displacement;

/// The global-to-shared copy that the units make themselves, with neighbouring units on neighbouring lines. The lines
/// wait in registers between `issue` and `commit`, so that arithmetic overlaps the load.
#[derive(CubeType)]
pub struct StagedLoader<E: Numeric, V: Size> {
    origins: Sequence<Displacement>,
    frees: Sequence<usize>,
    ks: Sequence<usize>,
    in_flight: Array<Vector<E, V>>,
    #[cube(comptime)]
    copies: usize,
}

#[cube]
impl<E: Numeric, S: Numeric, V: Size> Loader<E, S, V> for StagedLoader<E, V> {
    fn new(
        input: &Input<E, S, V>,
        corner: (usize, usize),
        #[comptime] _slots: usize,
        #[comptime] units: usize,
    ) -> Self {
        let shape = comptime![input.shape];
        let copies = comptime![shape.lines().div_ceil(units)];
        let mut origins = Sequence::new();
        let mut frees = Sequence::new();
        let mut ks = Sequence::new();
        #[unroll]
        for copy in 0..copies {
            let mut line = UNIT_POS as usize + copy * units;
            if comptime![(copy + 1) * units > shape.lines()] {
                // Spare units copy the last line again, which is harmless and needs no branch.
                line = min(line, comptime![shape.lines() - 1].runtime());
            }
            let row = line * shape.width / shape.columns;
            let column = line * shape.width % shape.columns;
            let (free, k) = if shape.along_k { (row, column) } else { (column, row) };
            origins.push(input.origin(corner.0, corner.1 + free));
            frees.push(free);
            ks.push(k);
        }
        StagedLoader::<E, V> { origins, frees, ks, in_flight: Array::new(copies), copies }
    }

    fn issue(loader: &mut Self, input: &Input<E, S, V>, _stage: &mut Stage<S, V>, step: &Step) {
        #[unroll]
        for copy in 0..loader.copies {
            let depth = input.depth(step.k + loader.ks[copy], comptime![step.edge]);
            loader.in_flight[copy] = input.line(loader.origins.index(copy), &depth);
        }
    }

    fn commit(loader: &Self, stage: &mut Stage<S, V>, slot: usize) {
        #[unroll]
        for copy in 0..loader.copies {
            stage.set_line(slot, loader.frees[copy], loader.ks[copy], Vector::cast_from(loader.in_flight[copy]));
        }
    }

    fn wait(_loader: &Self, _slot: usize, _round: usize) {}
}
