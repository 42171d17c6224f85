//! Finds the steps whose keys a padding mask hides from all rows. Every unit of a cube makes each call.

use cubecl::prelude::*;

use super::scoring::Scoring;
use crate::tile::{Chain, IS_NATIVE, Stretch};

/// The stretch without the hidden steps at either end. If all are hidden, it is empty and lies at the start.
#[cube]
pub fn shown(scoring: &Scoring, stretch: &Stretch, #[comptime] chain: Chain) -> (usize, usize) {
    let depth = comptime![chain.ring.depth];
    // The keys from the first that is shown to the end, and from the start to the last that is.
    let mut reach = Vector::<u32, Const<2>>::new(0u32);
    let mut key = stretch.first + UNIT_POS as usize;
    if key < stretch.end {
        loop {
            let mut own = Vector::<u32, Const<2>>::new((stretch.end - key) as u32);
            own.insert(1usize, (key + 1 - stretch.first) as u32);
            reach = select(scoring.shows(stretch.batch, key), max(reach, own), reach);
            key += comptime![chain.ring.units];
            if key >= stretch.end {
                break;
            }
        }
    }
    let reach = greatest_in_cube(reach, chain);
    let (from_first, to_last) = (reach.extract(0usize) as usize, reach.extract(1usize) as usize);
    let first = select(to_last == 0, stretch.first, (stretch.end - from_first) / depth * depth);
    (first, max(first, min(stretch.first + to_last.div_ceil(depth) * depth, stretch.end)))
}

#[cube]
pub fn any_in_cube(holds: bool, #[comptime] chain: Chain) -> bool {
    greatest_in_cube(Vector::new(u32::cast_from(holds)), chain).extract(0usize) > 0
}

#[cube]
fn greatest_in_cube(own: Vector<u32, Const<2>>, #[comptime] chain: Chain) -> Vector<u32, Const<2>> {
    let mut all = Shared::<[Vector<u32, Const<2>>]>::new_slice(comptime![chain.ring.units]);
    all[UNIT_POS as usize] = own;
    sync_cube();
    let mut greatest = own;
    for unit in 0..comptime![chain.ring.units] {
        greatest = max(greatest, all[unit]);
    }
    sync_cube();
    // A browser compiles no barrier under a condition unless it can prove that all units agree on it.
    if comptime![!IS_NATIVE] {
        if UNIT_POS == 0 {
            all[0] = greatest;
        }
        greatest = workgroup_uniform_load(&all[0]);
    }
    greatest
}
