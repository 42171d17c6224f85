//! A copy between any two layouts, element by element.

use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::tile::{Axis, AxisMap, FLAT_UNITS, Hardware, Refusal, launch, spread};

/// The two axes have one extent, and each lies within its buffer.
pub fn copy_elements(
    (client, hardware): (&Client, &Hardware),
    [(source, from), (target, to)]: [(&Handle, &Axis); 2],
    element: ElemType,
) -> Result<(), Refusal> {
    let [read, written] = [source, target].map(|it| it.size_in_used() as usize / element.size());
    if from.extent() == 0 {
        return Ok(());
    }
    // SAFETY: the lengths are the buffers' own, and the kernel stops at the axes' extent.
    unsafe {
        launch!(copy_along(
            client,
            spread(from.extent().div_ceil(FLAT_UNITS), hardware),
            CubeDim::new_1d(FLAT_UNITS as u32),
            hardware.address_type(read.max(written))?,
            BufferArg::from_raw_parts(source.clone(), read),
            from.argument(),
            BufferArg::from_raw_parts(target.clone(), written),
            to.argument(),
            element,
        ));
    }
    Ok(())
}

#[cube(launch, launch_unchecked, address_type = "dynamic")]
fn copy_along<E: Numeric>(source: &[E], from: &AxisMap, target: &mut [E], to: &AxisMap, #[define(E)] _type: ElemType) {
    let index = CUBE_POS * FLAT_UNITS + UNIT_POS as usize;
    if index < from.extent {
        target[to.offset(index)] = source[from.offset(index)];
    }
}
