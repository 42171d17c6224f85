use cubecl::prelude::*;

use crate::tile::epilogue::{Line, Sink};
use crate::tile::plan::Partitioning;
use crate::tile::split_k::{Job, Output};

/// The plane writer: stores one fragment's row-major sums from shared memory, at `corner` of the job's tile.
/// Neighbouring units take neighbouring lines, and then all step on by the plane's width.
#[cube]
pub fn write_patch<K: Sink>(
    output: &mut Output<K>,
    job: &Job,
    patch: &[Line],
    corner: (usize, usize),
    #[comptime] p: Partitioning,
) {
    let width = comptime![output.format.width];
    let columns = comptime![p.n.units];
    let lines = comptime![p.m.units * columns / width];
    for index in range_stepped(UNIT_POS_PLANE as usize, lines, PLANE_DIM as usize) {
        output.write(job, corner.0 + index * width / columns, corner.1 + index * width % columns, patch[index]);
    }
}
