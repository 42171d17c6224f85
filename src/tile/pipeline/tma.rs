use cubecl::prelude::barrier::Barrier;
use cubecl::prelude::*;

use super::{Input, Loader, Stage, Step};

/// One unit has the tensor memory accelerator copy each step, with zeros past the operand's edges.
#[derive(CubeType)]
pub struct TmaLoader {
    /// A slot's barrier completes a phase when its bytes have landed.
    landed: Shared<[Barrier]>,
    batch: usize,
    corner: usize,
}

#[cube]
impl<E: Numeric, S: Numeric, V: Size> Loader<E, S, V> for TmaLoader {
    fn new(
        _input: &Input<E, S, V>,
        corner: (usize, usize),
        #[comptime] slots: usize,
        #[comptime] _units: usize,
    ) -> Self {
        let landed = Shared::<[Barrier]>::new_slice(slots);
        if UNIT_POS == 0 {
            #[unroll]
            for slot in 0..slots {
                landed[slot].init_manual(1u32);
            }
            sync_async_proxy_shared();
        }
        sync_cube();
        TmaLoader { landed, batch: corner.0, corner: corner.1 }
    }

    #[allow(clippy::collapsible_if, reason = "the outer condition is known when the kernel compiles")]
    fn issue(loader: &mut Self, input: &Input<E, S, V>, stage: &mut Stage<S, V>, step: &Step) {
        let (shape, element_bytes) = (comptime![stage.shape], S::size());
        let (lines, slot, k) = (comptime![shape.elements() / shape.width], step.slot, step.k);
        let (row, column) = if shape.along_k { (loader.corner, k) } else { (k, loader.corner) };
        #[comptime]
        if let ComptimeOption::Some(source) = &input.bulk {
            if UNIT_POS == 0 {
                let (landed, batch) = (&loader.landed[slot], (loader.batch % source.batches) as i32);
                landed.arrive_and_expect_tx(1u32, comptime![(shape.elements() * element_bytes) as u32]);
                let target = &mut stage.lines[slot * lines..(slot + 1) * lines];
                landed.tma_load_3d(&source.map, target, batch, row as i32, column as i32);
            }
        }
    }

    fn commit(_loader: &Self, _stage: &mut Stage<S, V>, _slot: usize) {}

    fn wait(loader: &Self, slot: usize, round: usize) {
        loader.landed[slot].wait_parity((round % 2) as u32);
    }
}
