use cubecl::prelude::*;

use super::{Input, Loader, Ring, Share, Stage, Start, Step};
use crate::tile::ptx::{commit_copies, copy_first, copy_line, wait_for_copies};

/// Each unit copies its lines with `cp.async`, one group a step. The operand is staged as it is stored.
#[derive(CubeType)]
pub struct AsyncLoader {
    share: Share,
    /// The hardware counts groups for the whole unit, and this many loaders take turns to commit one.
    #[cube(comptime)]
    operands: usize,
}

#[cube]
impl<E: Numeric, S: Numeric, V: Size> Loader<Input<E, S, V>, S, V> for AsyncLoader {
    fn new(input: &Input<E, S, V>, _stage: &Stage<S, V>, start: &Start, #[comptime] ring: Ring) -> Self {
        AsyncLoader { share: Share::new::<E, S, V>(input, start, ring), operands: ring.operands }
    }

    fn issue(loader: &mut Self, input: &Input<E, S, V>, stage: &mut Stage<S, V>, step: &Step) {
        #[unroll]
        for copy in 0..loader.share.copies {
            let depth = loader.share.depth::<E, S, V>(input, step, copy);
            let (origin, to) = (loader.share.origins.index(copy), loader.share.places[copy].in_slot(stage.writing()));
            let (from, is_masked) =
                (input.lines_from(origin, &depth).downcast::<Vector<S, V>>(), input.is_masked(&depth));
            if is_masked {
                copy_first::<S, V>(from, input.count(origin, &depth), stage.memory.lines_from(to));
            } else {
                copy_line::<S, V>(from, stage.memory.lines_from(to));
            }
        }
        loader.share.advance::<E, S, V>(input);
    }

    fn commit(_loader: &mut Self, _input: &Input<E, S, V>, _stage: &mut Stage<S, V>, _step: &Step) {
        commit_copies();
    }

    fn wait(loader: &mut Self, _input: &Input<E, S, V>, _stage: &mut Stage<S, V>, #[comptime] followers: usize) {
        wait_for_copies(comptime![followers * loader.operands]);
    }
}
