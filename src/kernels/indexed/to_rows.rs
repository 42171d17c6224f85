use cubecl::prelude::*;

use crate::tile::{Line, Optional, ReadOnly, Sink, Store};

/// A product's sink that puts each row where a permutation says, times any weight of that place.
#[derive(CubeType, CubeLaunch)]
pub struct ToRows {
    result: Store,
    order: ReadOnly<Box<[u32]>>,
    weights: Optional<ReadOnly<Box<[f32]>>>,
    lines_in_row: usize,
}

#[cube]
impl Sink for ToRows {
    fn write(sink: &mut Self, index: usize, line: Line) {
        let row = sink.order.inner[index / sink.lines_in_row] as usize;
        let mut weighed = line;
        #[comptime]
        if let ComptimeOption::Some(weights) = &sink.weights.value {
            weighed *= Line::new(weights.inner[row]);
        }
        Store::write(&mut sink.result, row * sink.lines_in_row + index % sink.lines_in_row, weighed);
    }
}
