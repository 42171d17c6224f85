use cubecl::prelude::*;

use super::{Depth, Input, Ring, Start, Step, Stepping, moved, place};
use crate::tile::layout::{Cursor, Displacement};
use crate::tile::plan::StageShape;
use crate::tile::ptx::{Address, pinned};

/// The lines that one unit copies in each step, with neighbouring units on neighbouring lines.
#[derive(CubeType)]
pub struct Share {
    pub origins: Sequence<Displacement>,
    /// Where each line goes in a slot.
    pub places: Sequence<Address>,
    /// How far each lies into the step.
    ks: Sequence<usize>,
    /// The lines from its origin that a dense operand leaves to the load.
    constants: Sequence<usize>,
    /// For an input that steps evenly, the elements that all have moved from their origins, and those of a step.
    walked: RuntimeCell<usize>,
    pace: usize,
    /// For any other, one for each line, or one for all.
    cursors: Sequence<Cursor>,
    #[cube(comptime)]
    pub copies: usize,
}

#[cube]
impl Share {
    pub fn new<E: Numeric, S: Numeric, V: Size>(input: &Input<E, S, V>, start: &Start, #[comptime] ring: Ring) -> Self {
        let (shape, units) = (comptime![input.shape], comptime![ring.units]);
        let copies = comptime![shape.lines().div_ceil(units)];
        // Then each of a unit's lines is a constant away from its first.
        let is_regular = comptime![copies > 1 && (shape.lines() * units).is_power_of_two()];
        let has_one_k = comptime![is_regular && shape.along_k && units * shape.width >= shape.columns];
        let (stepping, depth) = (comptime![input.stepping], comptime![ring.depth].runtime());
        // A unit that takes the same place in each panel needs one address for them all.
        let across = comptime![if stepping == Stepping::Dense { shape.panel } else { shape.columns }];
        let first = coordinates(UNIT_POS as usize, across, shape);
        let common_k = if is_regular { first.1 } else { 0usize.runtime() };
        let mut share = Share {
            origins: Sequence::new(),
            places: Sequence::new(),
            ks: Sequence::new(),
            constants: Sequence::new(),
            walked: RuntimeCell::<usize>::new(input.k.offset(start.k + common_k)),
            pace: input.k.offset(depth),
            cursors: Sequence::new(),
            copies,
        };
        #[unroll]
        for copy in 0..copies {
            let (free, k) = if is_regular {
                let ahead = coordinates(comptime![copy * units].runtime(), across, shape);
                share.places.push(moved(place(first.0, first.1, shape), ahead.0, ahead.1, shape));
                (first.0 + ahead.0, first.1 + ahead.1)
            } else {
                // Spare units copy the last line again, which is harmless and needs no branch.
                let own =
                    coordinates(min(UNIT_POS as usize + copy * units, comptime![shape.lines() - 1]), across, shape);
                share.places.push(Address::of(place(own.0, own.1, shape)));
                own
            };
            let origin = input.origin(start.batch, start.free + free);
            let mut offset = origin.offset;
            let is_constant = comptime![stepping == Stepping::Dense && is_regular];
            share.constants.push(if is_constant { (k - common_k) / shape.width } else { 0usize.runtime() });
            if comptime![stepping != Stepping::Uneven && !is_constant] {
                offset += input.k.offset(k - common_k) / shape.width;
            } else if comptime![stepping == Stepping::Uneven && (copy == 0 || !has_one_k)] {
                share.cursors.push(input.k.cursor(start.k + k, depth));
            }
            // Lines in later panels repeat the origins of the first.
            let first_panel = comptime![(shape.rows * across / shape.width).div_ceil(units)];
            if comptime![is_constant && copy >= first_panel] {
                offset = share.origins.index(comptime![copy % first_panel]).offset;
            } else if comptime![shape.has_pointers] {
                offset = pinned(offset);
            }
            share.origins.push(Displacement { offset, positions: origin.positions });
            share.ks.push(k);
        }
        share
    }

    pub fn depth<E: Numeric, S: Numeric, V: Size>(
        &self,
        input: &Input<E, S, V>,
        step: &Step,
        #[comptime] copy: usize,
    ) -> Depth {
        let (k, edge) = (step.k + self.ks[copy], comptime![step.edge]);
        if comptime![input.stepping != Stepping::Uneven] {
            let displacement = Displacement { offset: self.walked.read(), positions: Sequence::new() };
            Depth { k, end: step.end, displacement, constant: self.constants[copy], edge }
        } else {
            input.depth_at(self.cursors.index(comptime![copy % self.cursors.len()]), k, step.end, edge)
        }
    }

    pub fn advance<E: Numeric, S: Numeric, V: Size>(&mut self, input: &Input<E, S, V>) {
        self.walked.store(self.walked.read() + self.pace);
        #[unroll]
        for nth in 0..self.cursors.len() {
            input.k.advance(self.cursors.index_mut(nth));
        }
    }
}

/// The free coordinate and the `k` of a step's `line`-th line, counting through `across` columns of each row in turn.
#[cube]
fn coordinates(line: usize, #[comptime] across: usize, #[comptime] shape: StageShape) -> (usize, usize) {
    let (row, column) = (line * shape.width / across, line * shape.width % across);
    let (row, column) = if comptime![across < shape.columns] {
        (row % shape.rows, row / shape.rows * across + column)
    } else {
        (row, column)
    };
    if shape.along_k { (row, column) } else { (column, row) }
}
