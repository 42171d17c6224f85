use cubecl::prelude::*;

use super::{Input, Loader, Ring, Share, Stage, Start, Step};
use crate::tile::ptx::TF32_ROUNDING;

/// Register prefetch: the lines wait in registers between `issue` and `commit`, so that arithmetic overlaps the load.
#[derive(CubeType)]
pub struct StagedLoader<E: Numeric, V: Size> {
    share: Share,
    in_flight: Array<Vector<E, V>>,
}

#[cube]
impl<E: Numeric, S: Numeric, V: Size> Loader<Input<E, S, V>, S, V> for StagedLoader<E, V> {
    fn new(input: &Input<E, S, V>, _stage: &Stage<S, V>, start: &Start, #[comptime] ring: Ring) -> Self {
        let share = Share::new::<E, S, V>(input, start, ring);
        let in_flight = Array::new(comptime![share.copies]);
        StagedLoader::<E, V> { share, in_flight }
    }

    fn issue(loader: &mut Self, input: &Input<E, S, V>, _stage: &mut Stage<S, V>, step: &Step) {
        #[unroll]
        for copy in 0..loader.share.copies {
            let depth = loader.share.depth::<E, S, V>(input, step, copy);
            loader.in_flight[copy] = input.line(loader.share.origins.index(copy), &depth);
        }
        loader.share.advance::<E, S, V>(input);
    }

    fn commit(loader: &mut Self, input: &Input<E, S, V>, stage: &mut Stage<S, V>, _step: &Step) {
        #[unroll]
        for copy in 0..loader.share.copies {
            let line = if comptime![stage.shape.is_rounded] {
                Vector::cast_from(Vector::<f32, V>::cast_from(loader.in_flight[copy]) * Vector::new(TF32_ROUNDING))
            } else if comptime![input.is_cast] {
                Vector::<S, V>::cast_from(Vector::<f32, V>::cast_from(loader.in_flight[copy]))
            } else {
                Vector::<S, V>::cast_from(loader.in_flight[copy])
            };
            stage.memory.set_line(loader.share.places[copy].in_slot(stage.writing()), line);
        }
    }

    fn wait(_loader: &mut Self, _input: &Input<E, S, V>, _stage: &mut Stage<S, V>, #[comptime] _followers: usize) {}
}
