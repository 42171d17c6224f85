//! Where groups start, from their sizes.

use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::tile::{Element, Executor, Refusal, flat_index, launch, words};

/// The [starts](crate::tile::Ragged::starts) of groups with these dense i32 `sizes`, of which there is one at least. A
/// negative size counts as 0, and groups are cut off at `rows`.
pub fn starts_of_sizes(executor: &Executor, sizes: &Handle, groups: usize, rows: usize) -> Result<Handle, Refusal> {
    Refusal::unless_within("rows in groups", rows, i32::MAX as usize)?;
    let (starts, address) =
        (executor.rows(1, groups + 2, Element::F32).buffer, executor.hardware.address_type(groups + 2)?);
    // SAFETY: there is a size for each group, and the kernel stops at the last start.
    unsafe {
        launch!(executor.flat(groups + 2), sum_sizes(address, words(sizes), words(&starts), groups, rows as u32))
    };
    Ok(starts)
}

#[cube(launch, launch_unchecked, address_type = "dynamic")]
fn sum_sizes(sizes: &[i32], starts: &mut [u32], groups: usize, rows: u32) {
    let own = flat_index();
    if own < groups + 2 {
        let mut start = 0u32;
        let mut group = 0usize;
        // The loop tests last, since lavapipe runs the rest of a body after its exit.
        loop {
            start = min(start + select(group < own, max(sizes[group], 0) as u32, 0u32), rows);
            group += 1;
            if group >= min(own, groups) {
                break;
            }
        }
        starts[own] = select(own > groups, rows, start);
    }
}
