//! Merges the parts of a forward pass whose keys were split. Each part has left its own attention, and its statistics.

use cubecl::prelude::*;

use super::forward::Statistics;
use super::results::ToHeads;
use crate::tile::{Line, LineFormat, ReadOnly, Sink};

#[derive(CubeType, CubeLaunch)]
pub struct Parts {
    /// Both are for each part, for each row.
    outputs: ReadOnly<Box<[Line]>>,
    statistics: ReadOnly<Box<[Statistics]>>,
    count: usize,
    rows: usize,
    /// The lines in a row.
    lines: usize,
    /// This many units take a line's parts in equal stretches.
    sharers: usize,
    /// What scores are multiplied by in an exponential.
    scale: f32,
}

#[derive(CubeType)]
struct State {
    greatest: RuntimeCell<f32>,
    total: RuntimeCell<f32>,
    sum: RuntimeCell<Line>,
}

#[cube]
impl State {
    /// `sum` is relative to `greatest`, and so is `total`.
    fn merge(&self, greatest: f32, total: f32, sum: Line, scale: f32) {
        let both = max(self.greatest.read(), greatest);
        let (own, other) = (((self.greatest.read() - both) * scale).exp(), ((greatest - both) * scale).exp());
        self.greatest.store(both);
        self.total.store(self.total.read() * own + total * other);
        self.sum.store(self.sum.read() * Line::new(own) + sum * Line::new(other));
    }

    fn statistics(&self) -> Statistics {
        let mut statistics = Statistics::new(self.greatest.read());
        statistics.insert(1usize, self.total.read());
        statistics
    }
}

#[cube(launch, launch_unchecked, address_type = "dynamic")]
pub fn merge_attention(
    _format: &LineFormat,
    sink: &mut ToHeads,
    statistics: &mut [Statistics],
    parts: &mut Parts,
    empty_row: f32,
    #[comptime] units: usize,
) {
    let (unit, owners) = (UNIT_POS as usize, units / parts.sharers);
    let (sharer, index) = (unit / owners, CUBE_POS * owners + unit % owners);
    let (row, lines) = (index / parts.lines, parts.rows * parts.lines);
    let (greatest, total) = (RuntimeCell::<f32>::new(f32::MIN), RuntimeCell::<f32>::new(0.0f32));
    let state = State { greatest, total, sum: RuntimeCell::<Line>::new(Line::new(0.0f32)) };
    if index < lines {
        let each = parts.count.div_ceil(parts.sharers);
        for part in sharer * each..min((sharer + 1) * each, parts.count) {
            let (theirs, output) =
                (parts.statistics.inner[part * parts.rows + row], parts.outputs.inner[part * lines + index]);
            state.merge(
                theirs.extract(0usize),
                theirs.extract(1usize),
                output * Line::new(theirs.extract(1usize)),
                parts.scale,
            );
        }
    }
    let mut shared_sums = Shared::<[Line]>::new_slice(units);
    let mut shared_statistics = Shared::<[Statistics]>::new_slice(units);
    shared_sums[unit] = state.sum.read();
    shared_statistics[unit] = state.statistics();
    sync_cube();
    if sharer == 0 && index < lines {
        for other in 1..parts.sharers {
            let theirs = shared_statistics[other * owners + unit];
            state.merge(
                theirs.extract(0usize),
                theirs.extract(1usize),
                shared_sums[other * owners + unit],
                parts.scale,
            );
        }
        let factor = select(state.total.read() == 0.0f32, empty_row, 1.0f32 / state.total.read());
        ToHeads::write(sink, index, state.sum.read() * Line::new(factor));
        if index % parts.lines == 0 {
            statistics[row] = state.statistics();
        }
    }
}
