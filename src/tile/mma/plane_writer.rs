use cubecl::prelude::*;

use crate::tile::epilogue::{Line, Sink};
use crate::tile::split_k::{Job, Output};

/// The plane writer: stores a row-major patch of `rows` by `columns` sums from shared memory, to
/// `row` and `column` of the job's tile. Neighbouring units take neighbouring lines, and then all
/// step on by the plane's width.
#[cube]
pub fn write_patch<K: Sink>(
    output: &mut Output<K>,
    job: &Job,
    patch: &[Line],
    row: usize,
    column: usize,
    #[comptime] extents: [usize; 2],
    #[comptime] plane: usize,
) {
    let width = comptime![output.format.width];
    let columns = comptime![extents[1]];
    let lines = comptime![extents[0] * columns / width];
    for step in 0..comptime![lines.div_ceil(plane)] {
        let index = step * plane + UNIT_POS as usize % plane;
        let inside = if comptime![lines.is_multiple_of(plane)] { true.runtime() } else { index < lines };
        if inside {
            output.write(job, row + index * width / columns, column + index * width % columns, patch[index]);
        }
    }
}
