//! Where a pass's rows go.

use cubecl::prelude::*;

use super::sequences::Sequences;
use crate::tile::{Axis, AxisMap, Hardware, Line, Optional, Projection, Refusal, Rows, Sink, SinkArg, Stored, Width};

/// One tensor of heads, or two whose features lie side by side in the pass's rows.
#[derive(CubeType, CubeLaunch)]
pub struct ToHeads {
    tensors: Sequence<Box<[Vector<Stored, Width>]>>,
    /// From a row of the pass to one of the tensors.
    rows: AxisMap,
    unpadding: Optional<Unpadding>,
    #[cube(comptime)]
    sizes: Vec<usize>,
}

/// Moves each row to where its sequence starts, and drops those past its end.
#[derive(CubeType, CubeLaunch)]
pub struct Unpadding {
    sequences: Sequences,
    /// The pass's rows for one key head of one sequence, and for one position of those.
    rows: usize,
    group: usize,
    /// The tensor's rows for one position.
    heads: usize,
}

pub struct Layout {
    /// Those of a tensor with one feature.
    pub rows: Projection,
    pub unpadding: Option<UnpaddingLaunch>,
    /// The buffers that the unpadding binds.
    pub bindings: usize,
}

/// Lines are at most `most` wide.
pub fn to_heads(
    tensors: &[&Rows],
    Layout { rows, unpadding, bindings }: Layout,
    most: usize,
    hardware: &Hardware,
) -> Result<SinkArg<ToHeads>, Refusal> {
    let rows = Axis::new(rows.batch.carriers().chain(rows.k.carriers()));
    let sizes: Vec<usize> = tensors.iter().map(|it| it.columns).collect();
    let (width, pitch) = (tensors.iter().fold(most, |most, it| it.width(most)), sizes.iter().sum());
    let address = hardware.address_type(tensors.iter().map(|it| it.len()).sum())?;
    let sink =
        ToHeadsLaunch::new(tensors.iter().map(|it| it.argument()).collect(), rows.argument(), unpadding.into(), sizes);
    Ok(SinkArg { sink, stored: tensors[0].element.stored(), width, pitch, address, bindings: tensors.len() + bindings })
}

#[cube]
impl Sink for ToHeads {
    fn write(sink: &mut Self, index: usize, line: Line) {
        let width = Width::value().comptime();
        let lines = comptime![sink.sizes.iter().sum::<usize>() / width];
        let (padded, column) = (index / lines, index % lines);
        let row = sink.rows.offset(padded);
        if comptime![sink.unpadding.is_some] {
            let it = sink.unpadding.value.as_ref().unwrap();
            let window = it.sequences.window(padded / it.rows, it.rows, it.group);
            let (is_inside, ahead) = (padded % it.rows < window.rows, window.start * it.heads);
            if is_inside {
                sink.store(row + ahead, column, line);
            }
        } else {
            sink.store(row, column, line);
        }
    }
}

#[cube]
impl ToHeads {
    #[allow(clippy::if_same_then_else, reason = "the first condition decides whether the rest is expanded")]
    fn store(&mut self, row: usize, column: usize, line: Line) {
        let width = Width::value().comptime();
        let (first, all) = (comptime![self.sizes[0] / width], comptime![self.sizes.iter().sum::<usize>() / width]);
        if comptime![first == all] {
            self.tensors.index_mut(0usize)[row * first + column] = Vector::cast_from(line);
        } else if column < first {
            self.tensors.index_mut(0usize)[row * first + column] = Vector::cast_from(line);
        } else {
            self.tensors.index_mut(1usize)[row * comptime![all - first] + column - first] = Vector::cast_from(line);
        }
    }
}
