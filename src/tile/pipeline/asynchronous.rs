use cubecl::prelude::*;

use super::{Input, Loader, Ring, Share, Stage, Start, Step};
use crate::tile::ptx::CopyQueue;

/// Each unit copies its lines with `cp.async`, one group a step. The operand is staged as it is stored.
#[derive(CubeType)]
pub struct AsyncLoader<S: Numeric, V: Size> {
    share: Share,
    queue: CopyQueue<S, V>,
}

#[cube]
impl<E: Numeric, S: Numeric, V: Size> Loader<Input<E, S, V>, S, V> for AsyncLoader<S, V> {
    fn new(input: &Input<E, S, V>, stage: &Stage<S, V>, start: &Start, #[comptime] ring: Ring) -> Self {
        let share = Share::new::<E, S, V>(input, start, ring);
        let capacity = comptime![ring.load.stages() * share.copies];
        AsyncLoader::<S, V> { share, queue: CopyQueue::new(&stage.memory, capacity, comptime![ring.operands]) }
    }

    fn issue(loader: &mut Self, input: &Input<E, S, V>, stage: &mut Stage<S, V>, step: &Step) {
        #[unroll]
        for copy in 0..loader.share.copies {
            let depth = loader.share.depth::<E, S, V>(input, step, copy);
            let (origin, to) = (loader.share.origins.index(copy), loader.share.places[copy].in_slot(stage.writing()));
            let (from, is_masked) =
                (input.lines_from(origin, &depth).downcast::<Vector<S, V>>(), input.is_masked(&depth));
            if is_masked {
                loader.queue.copy_first(from, input.count(origin, &depth), &mut stage.memory, to);
            } else {
                loader.queue.copy(from, &mut stage.memory, to);
            }
        }
        loader.share.advance::<E, S, V>(input);
    }

    fn commit(loader: &mut Self, _input: &Input<E, S, V>, _stage: &mut Stage<S, V>, _step: &Step) {
        loader.queue.commit();
    }

    fn wait(loader: &mut Self, _input: &Input<E, S, V>, stage: &mut Stage<S, V>, #[comptime] followers: usize) {
        loader.queue.wait(&mut stage.memory, followers);
    }
}
