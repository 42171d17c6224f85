use cubecl::prelude::*;

use crate::tile::epilogue::{Line, Sink};
use crate::tile::plan::Patch;
use crate::tile::split_k::{Job, Output};

/// The plane writer: stores a patch of sums from shared memory, at `corner` of the job's tile. Neighbouring units take
/// neighbouring lines, and then all step on by the plane's width.
#[cube]
pub fn write_patch<K: Sink>(
    output: &mut Output<K>,
    job: &Job,
    sums: &[Line],
    corner: (usize, usize),
    #[comptime] patch: Patch,
) {
    let lines = comptime![patch.rows * patch.columns / output.format.width];
    for line in range_stepped(UNIT_POS_PLANE as usize, lines, PLANE_DIM as usize) {
        write_line::<K>(output, job, sums, corner, line, patch);
    }
}

/// Stores the `nth` line of such a patch.
#[cube]
pub fn write_line<K: Sink>(
    output: &mut Output<K>,
    job: &Job,
    sums: &[Line],
    corner: (usize, usize),
    nth: usize,
    #[comptime] patch: Patch,
) {
    let width = comptime![output.format.width];
    let (row, column) = (nth * width / patch.columns, nth * width % patch.columns);
    output.write(job, corner.0 + row, corner.1 + column, sums[(row * patch.pitch + column) / width]);
}
