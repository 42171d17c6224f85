//! A copy between any two layouts, element by element.

use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::tile::{Axis, AxisMap, Executor, Refusal, flat_index, launch};

/// The two axes have one extent, and each lies within its buffer, the target's from `start` on.
pub fn copy_elements(
    executor: &Executor,
    [(source, from), (target, to)]: [(&Handle, &Axis); 2],
    start: usize,
    element: ElemType,
) -> Result<(), Refusal> {
    let [read, written] = [source, target].map(|it| it.size_in_used() as usize / element.size());
    let address = executor.hardware.address_type(read.max(written))?;
    if from.extent() > 0 {
        // SAFETY: the lengths are the buffers' own, and the kernel stops at the axes' extent.
        unsafe {
            let (source, target) =
                (BufferArg::from_raw_parts(source.clone(), read), BufferArg::from_raw_parts(target.clone(), written));
            let on = executor.flat(from.extent());
            launch!(on, copy_along(address, source, from.argument(), target, to.argument(), start, element));
        }
    }
    Ok(())
}

#[cube(launch, launch_unchecked, address_type = "dynamic")]
fn copy_along<E: Numeric>(
    source: &[E],
    from: &AxisMap,
    target: &mut [E],
    to: &AxisMap,
    start: usize,
    #[define(E)] _type: ElemType,
) {
    let index = flat_index();
    if index < from.extent {
        target[start + to.offset(index)] = source[from.offset(index)];
    }
}
