//! The k greatest of a row's candidates, in order. A candidate's place is the number of those that come before it.
//!
//! Each unit counts outwards from its own candidate, and stops at k. Whatever the values are, that takes about k log n
//! steps for the average one of n candidates.

use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::tile::{Axis, AxisMap, Executor, Optional, Refusal, flat_index, launch, place_in_total_order, whole, words};

/// Where a tensor's rows start, and the stride along them.
pub type RowLayout = (Axis, usize);

pub struct Ranking<'a> {
    pub source: (&'a Handle, RowLayout),
    pub element: ElemType,
    /// The terms in a row.
    pub length: usize,
    pub k: usize,
    /// Narrows the candidates to k stretches of each row, and the rest that fills no stretch. It has their length, which is
    /// a power of two, and their numbers, which are laid out as the results are.
    pub stretches: Option<(usize, &'a Handle)>,
}

impl Ranking<'_> {
    /// Both results have the one `layout`. No extent is 0, and k is at most the length.
    pub fn run(
        &self,
        executor: &Executor,
        [values, indices]: [&Handle; 2],
        (layout, index_type): (RowLayout, ElemType),
    ) -> Result<(), Refusal> {
        let &Self { source: (source, (ref rows, step)), element, length, k, stretches } = self;
        let stretch = stretches.map_or(1, |it| it.0);
        let (chosen, rest) = if stretches.is_some() { (k * stretch, length % stretch) } else { (0, length) };
        let units = rows.extent().saturating_mul(chosen + rest);
        let address = executor.hardware.address_type(units.max(source.size_in_used() as usize / element.size()))?;
        let candidates = CandidatesLaunch::new(
            stretches.map(|it| words(it.1)).into(),
            stretch.ilog2() as usize,
            chosen,
            length - rest,
            chosen + rest,
            layout.1,
        );
        let order = if !element.is_float() {
            Order::Values
        } else if element.size() > 4 {
            Order::Both
        } else {
            Order::Bits
        };
        // SAFETY: the lengths are the buffers' own. Every candidate lies in its row, and only places below k are written.
        unsafe {
            launch!(
                executor.flat(units),
                rank_candidates(
                    address,
                    whole(source, element),
                    rows.argument(),
                    step,
                    candidates,
                    whole(values, element),
                    whole(indices, index_type),
                    layout.0.argument(),
                    k,
                    order,
                    [element, index_type]
                )
            )
        };
        Ok(())
    }
}

/// What tells two terms apart. The bits of an f32 order NaN and the zeros too, but not all of an f64's digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Order {
    Values,
    Bits,
    Both,
}

#[derive(CubeType, CubeLaunch)]
struct Candidates {
    stretches: Optional<Box<[u32]>>,
    stretch_bits: usize,
    /// How many lie in the chosen stretches, and where the others begin in the row.
    chosen: usize,
    rest: usize,
    count: usize,
    /// The stride along a row of results.
    step: usize,
}

#[cube]
impl Candidates {
    /// Its position in the row whose results begin at `first`.
    fn position(&self, first: usize, candidate: usize) -> usize {
        if comptime![self.stretches.is_some] {
            let nth = min(candidate, self.chosen - 1) >> self.stretch_bits;
            let stretch = self.stretches.value.as_ref().unwrap()[first + nth * self.step] as usize;
            let within = candidate - (nth << self.stretch_bits);
            select(
                candidate < self.chosen,
                (stretch << self.stretch_bits) + within,
                self.rest + candidate - self.chosen,
            )
        } else {
            candidate
        }
    }
}

/// Whether `other` is the greater, or of equals the earlier.
#[cube]
fn precedes<E: Numeric>(other: E, own: E, is_earlier: bool, #[comptime] order: Order) -> bool {
    let mut is_greater = false;
    let mut is_less = false;
    if comptime![order != Order::Values] {
        let others = place_in_total_order(f32::cast_from(other));
        let owns = place_in_total_order(f32::cast_from(own));
        is_greater = others > owns;
        is_less = others < owns;
    }
    if comptime![order != Order::Bits] {
        is_greater |= other > own;
        is_less |= other < own;
    }
    is_greater | (is_earlier & !is_less)
}

#[cube(launch, launch_unchecked, address_type = "dynamic")]
#[allow(clippy::too_many_arguments)]
fn rank_candidates<E: Numeric, I: Int>(
    source: &[E],
    rows: &AxisMap,
    step: usize,
    candidates: &Candidates,
    values: &mut [E],
    indices: &mut [I],
    results: &AxisMap,
    k: usize,
    #[comptime] order: Order,
    #[define(E, I)] _types: [ElemType; 2],
) {
    let index = flat_index();
    let (row, own) = (index / candidates.count, index % candidates.count);
    if row < rows.extent {
        let (start, first) = (rows.offset(row), results.offset(row));
        let position = candidates.position(first, own);
        let value = source[start + position * step];
        let mut place = 0usize;
        let mut distance = 1usize;
        // The loop tests last, since lavapipe runs the rest of a body after its exit.
        loop {
            let (has_before, has_after) = (distance <= own, own + distance < candidates.count);
            // Past either end a unit meets its own candidate, which does not precede itself.
            let before = candidates.position(first, select(has_before, own - distance, own));
            let after = candidates.position(first, select(has_after, own + distance, own));
            place += usize::cast_from(precedes::<E>(source[start + before * step], value, before < position, order));
            place += usize::cast_from(precedes::<E>(source[start + after * step], value, after < position, order));
            distance += 1;
            if place >= k || !(has_before || has_after) {
                break;
            }
        }
        if place < k {
            values[first + place * candidates.step] = value;
            indices[first + place * candidates.step] = I::cast_from(position);
        }
    }
}
