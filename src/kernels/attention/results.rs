//! Where a pass's rows go.

use cubecl::prelude::*;

use crate::tile::{Axis, AxisMap, Hardware, Line, Projection, Refusal, Rows, Sink, SinkArg, Stored, Width};

/// One tensor of heads, or two whose features lie side by side in the pass's rows.
#[derive(CubeType, CubeLaunch)]
pub struct ToHeads {
    tensors: Sequence<Box<[Vector<Stored, Width>]>>,
    /// From a row of the pass to one of the tensors.
    rows: AxisMap,
    #[cube(comptime)]
    sizes: Vec<usize>,
}

/// `layout` places the rows of a tensor with one feature. Lines are at most `most` wide.
pub fn to_heads(
    tensors: &[&Rows],
    layout: &Projection,
    most: usize,
    hardware: &Hardware,
) -> Result<SinkArg<ToHeads>, Refusal> {
    let rows = Axis::new(layout.batch.carriers().chain(layout.k.carriers()));
    let sizes: Vec<usize> = tensors.iter().map(|it| it.columns).collect();
    let (width, pitch) = (tensors.iter().fold(most, |most, it| it.width(most)), sizes.iter().sum());
    let address = hardware.address_type(tensors.iter().map(|it| it.len()).sum())?;
    let sink = ToHeadsLaunch::new(tensors.iter().map(|it| it.argument()).collect(), rows.argument(), sizes);
    Ok(SinkArg { sink, stored: tensors[0].element.stored(), width, pitch, address })
}

#[cube]
impl Sink for ToHeads {
    #[allow(clippy::if_same_then_else, reason = "the first condition decides whether the rest is expanded")]
    fn write(sink: &mut Self, index: usize, line: Line) {
        let width = Width::value().comptime();
        let (first, all) = (comptime![sink.sizes[0] / width], comptime![sink.sizes.iter().sum::<usize>() / width]);
        let (row, column) = (sink.rows.offset(index / all), index % all);
        if comptime![first == all] {
            sink.tensors.index_mut(0usize)[row * first + column] = Vector::cast_from(line);
        } else if column < first {
            sink.tensors.index_mut(0usize)[row * first + column] = Vector::cast_from(line);
        } else {
            sink.tensors.index_mut(1usize)[row * comptime![all - first] + column - first] = Vector::cast_from(line);
        }
    }
}
