//! Where a row's tally goes.

use cubecl::prelude::*;

use super::Tally;
use crate::tile::sink::LineFormat;
use crate::tile::{Line, ReadOnly, Sink};

define_scalar!(pub Index);

/// Takes the tally of `cells` neighbouring rows, one in each lane, from one unit.
#[cube]
pub trait Finish: LaunchArg + CubeType + Sized + Send + Sync {
    /// `part` numbers the cubes that share these rows.
    fn finish(finish: &mut Self, row: usize, part: usize, tally: Tally, #[comptime] cells: usize);
}

#[cube]
impl Finish for () {
    fn finish(_finish: &mut Self, _row: usize, _part: usize, _tally: Tally, #[comptime] _cells: usize) {}
}

/// Writes each of a tally's values to a sink, and its mark to a tensor of indices.
#[derive(CubeType, CubeLaunch)]
pub struct ToSink<K: Sink> {
    format: LineFormat,
    sink: K,
    /// Cells from a row's first value to its second.
    value_step: usize,
    divisor: ComptimeOption<f32>,
    marks: ComptimeOption<Indices>,
}

#[cube]
impl<K: Sink> Finish for ToSink<K> {
    fn finish(to: &mut Self, row: usize, _part: usize, tally: Tally, #[comptime] cells: usize) {
        let width = comptime![to.format.width];
        #[unroll]
        for value in 0..comptime![tally.fold.words() - usize::from(tally.fold.is_marked())] {
            #[unroll]
            for nth in 0..comptime![cells / width] {
                let mut line = Line::empty();
                #[unroll]
                for lane in 0..width {
                    line.insert(lane, tally.field(value).extract(comptime![nth * width + lane]));
                }
                #[comptime]
                if let ComptimeOption::Some(divisor) = &to.divisor {
                    line /= Line::new(*divisor);
                }
                K::write(&mut to.sink, (value * to.value_step + row) / width + nth, line);
            }
        }
        #[comptime]
        if let ComptimeOption::Some(marks) = &mut to.marks {
            #[unroll]
            for lane in 0..cells {
                marks.cells[row + lane] = Index::cast_from(tally.mark.extract(lane));
            }
        }
    }
}

/// A tensor that takes marks: its buffer and its integer type.
pub type Marks = (BufferArg, ElemType);

#[derive(CubeType)]
pub struct Indices {
    cells: Box<[Index]>,
}

impl LaunchArg for Indices {
    type RuntimeArg = Marks;
    type CompilationArg = (<Box<[Index]> as LaunchArg>::CompilationArg, ElemType);

    fn register((cells, index): Marks, launcher: &mut KernelLauncher) -> Self::CompilationArg {
        launcher.with_scope(|scope| scope.register_type::<Index>(index));
        (<Box<[Index]>>::register(cells, launcher), index)
    }

    fn expand((cells, index): &Self::CompilationArg, builder: &mut KernelBuilder) -> IndicesExpand {
        builder.scope.register_type::<Index>(*index);
        IndicesExpand { cells: <Box<[Index]>>::expand(cells, builder) }
    }
}

/// The workspace of a split fold: for each word of a tally, for each part, for each row.
#[derive(CubeType, CubeLaunch)]
pub struct ToParts {
    words: Box<[u32]>,
    rows: usize,
    parts: usize,
}

#[cube]
impl Finish for ToParts {
    fn finish(to: &mut Self, row: usize, part: usize, tally: Tally, #[comptime] cells: usize) {
        let steps = (1usize.runtime(), to.parts * to.rows);
        tally.store(&mut to.words, part * to.rows + row, steps, cells);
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
    pub fn gather(&self, tally: &mut Tally, row: usize, first: usize, step: usize, #[comptime] cells: usize) {
        let mut part = first;
        let mut more = part < self.parts;
        while more {
            let steps = (1usize.runtime(), self.parts * self.rows);
            let stored = tally.load(&self.words.inner, min(part, self.parts - 1) * self.rows + row, steps, cells);
            tally.absorb(stored);
            part += step;
            more = part < self.parts;
        }
    }
}
