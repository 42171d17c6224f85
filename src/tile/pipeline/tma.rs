use cubecl::prelude::*;

use super::{Input, Loader, Ring, Stage, Start, Step};
use crate::tile::ptx::{CopyBarriers, Corner};

/// One unit has the tensor memory accelerator copy each step, a box for each panel. Each slot has a barrier.
#[derive(CubeType)]
pub struct TmaLoader {
    barriers: CopyBarriers,
    slab: usize,
    free: usize,
    /// Whether the ring has been read all round an odd number of times.
    parity: RuntimeCell<u32>,
    #[cube(comptime)]
    slots: usize,
}

#[cube]
impl<E: Numeric, S: Numeric, V: Size> Loader<Input<E, S, V>, S, V> for TmaLoader {
    fn new(input: &Input<E, S, V>, stage: &Stage<S, V>, start: &Start, #[comptime] ring: Ring) -> Self {
        let panels = comptime![stage.shape.columns / stage.shape.panel];
        let (slots, parity) = (comptime![ring.load.stages()], RuntimeCell::<u32>::new(0u32));
        let barriers = CopyBarriers::new(slots, panels, comptime![stage.memory.is_stand_in]);
        // A tensor map cannot broadcast with a stride, so a broadcast operand has one slab.
        TmaLoader {
            barriers,
            slab: start.batch % input.map.value.as_ref().unwrap().slabs,
            free: start.free,
            parity,
            slots,
        }
    }

    fn issue(loader: &mut Self, input: &Input<E, S, V>, stage: &mut Stage<S, V>, step: &Step) {
        let shape = comptime![stage.shape];
        let slot = stage.writing() / comptime![shape.bytes()];
        let (row, column) = if shape.along_k { (loader.free, step.k) } else { (step.k, loader.free) };
        if UNIT_POS == 0 {
            loader.barriers.expect(slot, comptime![shape.bytes()]);
            #[unroll]
            for panel in 0..comptime![shape.columns / shape.panel] {
                let corner = Corner { slab: loader.slab, row, column: column + panel * shape.panel };
                let to = slot * comptime![shape.lines()] + comptime![panel * shape.rows * shape.panel / shape.width];
                loader.barriers.copy::<S, V>(slot, input.map.value.as_ref().unwrap(), &corner, &mut stage.memory, to);
            }
        }
    }

    fn commit(_loader: &mut Self, _input: &Input<E, S, V>, _stage: &mut Stage<S, V>, _step: &Step) {}

    fn wait(loader: &mut Self, input: &Input<E, S, V>, stage: &mut Stage<S, V>, #[comptime] _followers: usize) {
        let map = input.map.value.as_ref().unwrap();
        let (slot, parity) = (stage.reading() / comptime![stage.shape.bytes()], loader.parity.read());
        loader.parity.store(parity ^ u32::cast_from(slot == loader.slots - 1));
        loader.barriers.wait::<S, V>(slot, parity, map, input.as_staged(), &mut stage.memory);
    }
}
