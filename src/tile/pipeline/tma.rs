use cubecl::prelude::*;

use super::{Input, Loader, Ring, Stage, Start, Step};
use crate::tile::ptx::{Barriers, Corner};

/// One unit has the tensor memory accelerator copy each step. Each slot has a barrier.
#[derive(CubeType)]
pub struct TmaLoader {
    barriers: Barriers,
    slab: usize,
    free: usize,
    /// Whether the ring has been read all round an odd number of times.
    parity: RuntimeCell<u32>,
    #[cube(comptime)]
    slots: usize,
}

#[cube]
impl<E: Numeric, S: Numeric, V: Size> Loader<Input<E, S, V>, S, V> for TmaLoader {
    fn new(input: &Input<E, S, V>, _stage: &Stage<S, V>, start: &Start, #[comptime] ring: Ring) -> Self {
        let (slots, parity) = (comptime![ring.load.stages()], RuntimeCell::<u32>::new(0u32));
        let slab = input.box_map().slab(start.batch);
        TmaLoader { barriers: Barriers::new(slots, 1usize), slab, free: start.free, parity, slots }
    }

    fn issue(loader: &mut Self, input: &Input<E, S, V>, stage: &mut Stage<S, V>, step: &Step) {
        let shape = comptime![stage.shape];
        let (slot, target) = (stage.writing() / comptime![shape.bytes()], stage.start() + stage.writing() as u32);
        if UNIT_POS == 0 {
            loader.barriers.expect(slot, comptime![shape.bytes()]);
            let corner = Corner { slab: loader.slab, free: loader.free, k: step.k };
            input.box_map().copy(&corner, target, loader.barriers.address(slot), shape);
        }
    }

    fn commit(_loader: &mut Self, _input: &Input<E, S, V>, _stage: &mut Stage<S, V>, _step: &Step) {}

    fn wait(loader: &mut Self, _input: &Input<E, S, V>, stage: &mut Stage<S, V>, #[comptime] _followers: usize) {
        let (slot, parity) = (stage.reading() / comptime![stage.shape.bytes()], loader.parity.read());
        loader.parity.store(parity ^ u32::cast_from(slot == loader.slots - 1));
        loader.barriers.wait(slot, parity);
    }
}
