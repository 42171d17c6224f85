//! Where a row's partial state goes.

use cubecl::prelude::*;

use super::PartialState;
use crate::tile::epilogue::{Line, LineFormat, Sink};
use crate::tile::layout::{Format, Optional, ReadOnly};

define_scalar!(pub Index);
define_size!(pub Single);

/// Takes the partial state of `cells` neighbouring rows, one in each lane, from one unit.
#[cube]
pub trait Finish: LaunchArg + CubeType + Sized + Send + Sync {
    /// `part` numbers the cubes that share these rows.
    fn finish(finish: &mut Self, row: usize, part: usize, state: PartialState, #[comptime] cells: usize);
}

#[cube]
impl Finish for () {
    fn finish(_finish: &mut Self, _row: usize, _part: usize, _state: PartialState, #[comptime] _cells: usize) {}
}

/// Writes each of a partial state's values to a sink, and its mark to a tensor of indices.
#[derive(CubeType, CubeLaunch)]
pub struct ToSink<K: Sink> {
    format: LineFormat,
    sink: K,
    /// Cells from a row's first value to its second.
    value_step: usize,
    divisor: Optional<f32>,
    marks: Optional<Marks>,
}

#[cube]
impl<K: Sink> Finish for ToSink<K> {
    fn finish(to: &mut Self, row: usize, _part: usize, state: PartialState, #[comptime] cells: usize) {
        let width = comptime![to.format.width];
        #[unroll]
        for value in 0..comptime![state.combiner.words() - usize::from(state.combiner.is_marked())] {
            #[unroll]
            for nth in 0..comptime![cells / width] {
                let mut line = Line::empty();
                #[unroll]
                for lane in 0..width {
                    line.insert(lane, state.field(value).extract(comptime![nth * width + lane]));
                }
                #[comptime]
                if let ComptimeOption::Some(divisor) = &to.divisor.value {
                    line /= Line::new(*divisor);
                }
                K::write(&mut to.sink, (value * to.value_step + row) / width + nth, line);
            }
        }
        #[comptime]
        if let ComptimeOption::Some(marks) = &mut to.marks.value {
            #[unroll]
            for lane in 0..cells {
                marks.cells[row + lane] = Index::cast_from(state.mark.extract(lane));
            }
        }
    }
}

/// A tensor that takes marks, in an integer type.
#[derive(CubeType, CubeLaunch)]
pub struct Marks {
    _format: Format<Index, Single>,
    cells: Box<[Index]>,
}

/// The workspace of a split row reduction: for each word of a partial state, for each part, for each row.
#[derive(CubeType, CubeLaunch)]
pub struct ToParts {
    words: Box<[u32]>,
    rows: usize,
    parts: usize,
}

#[cube]
impl Finish for ToParts {
    fn finish(to: &mut Self, row: usize, part: usize, state: PartialState, #[comptime] cells: usize) {
        let steps = (1usize.runtime(), to.parts * to.rows);
        state.store(&mut to.words, part * to.rows + row, steps, cells);
    }
}

/// What [`ToParts`] left, or an accumulator, which is a single part.
#[derive(CubeType, CubeLaunch)]
pub struct Parts {
    words: ReadOnly<Box<[u32]>>,
    rows: usize,
    parts: usize,
}

#[cube]
impl Parts {
    /// Adds the parts from `first` on, `step` apart.
    pub fn gather(&self, state: &mut PartialState, row: usize, first: usize, step: usize, #[comptime] cells: usize) {
        let mut part = first;
        let mut more = part < self.parts;
        while more {
            let steps = (1usize.runtime(), self.parts * self.rows);
            let stored = state.load(&self.words.inner, min(part, self.parts - 1) * self.rows + row, steps, cells);
            state.merge(stored);
            part += step;
            more = part < self.parts;
        }
    }
}
