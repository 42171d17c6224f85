//! The k greatest of a row's candidates, in order.
//!
//! Where the rows keep the device busy and k is small, a unit takes a row, and inserts each candidate into k registers.
//! Otherwise a unit takes a candidate, and its place is the number of those that come before it. It counts outwards from its
//! own, and stops at k. Whatever the values are, that takes about k log n steps for the average one of n candidates.

use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::tile::{
    Axis, AxisMap, Class, Executor, Optional, Refusal, flat_index, launch, place_in_total_order, whole, words,
};

/// The most that a unit holds in registers.
const MOST_HELD: usize = 64;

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
        let order = match (element.is_float(), element.size() > 4) {
            (false, _) => Order::Values,
            (true, false) => Order::Bits,
            (true, true) => Order::Both,
        };
        let hardware = &executor.hardware;
        let has_enough_rows = hardware.class != Class::Gpu || rows.extent() >= hardware.processors * hardware.plane;
        let held = Some(k).filter(|_| order == Order::Bits && k <= MOST_HELD && has_enough_rows);
        let units = rows.extent().saturating_mul(if held.is_some() { 1 } else { chosen + rest });
        let address = executor.hardware.address_type(
            [source.size_in_used() as usize / element.size(), units, rows.extent().saturating_mul(k)]
                .into_iter()
                .fold(length, usize::max),
        )?;
        let candidates = CandidatesLaunch::new(
            stretches.map(|it| words(it.1)).into(),
            stretch.ilog2() as usize,
            chosen,
            length - rest,
            chosen + rest,
            layout.1,
        );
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
                    held,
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
    #[comptime] held: Option<usize>,
    #[define(E, I)] _types: [ElemType; 2],
) {
    let index = flat_index();
    let row = if comptime![held.is_some()] { index } else { index / candidates.count };
    if row < rows.extent {
        let terms = Row { start: rows.offset(row), step, first: results.offset(row) };
        if comptime![held.is_some()] {
            let positions = greatest_positions::<E>(source, &terms, candidates, comptime![held.unwrap()]);
            #[unroll]
            for place in 0..comptime![held.unwrap()] {
                let position = positions[place] as usize;
                values[terms.first + place * candidates.step] = source[terms.start + position * step];
                indices[terms.first + place * candidates.step] = I::cast_from(position);
            }
        } else {
            let own = index % candidates.count;
            let place = counted_place::<E>(source, &terms, candidates, own, k, order);
            if place < k {
                let position = candidates.position(terms.first, own);
                values[terms.first + place * candidates.step] = source[terms.start + position * step];
                indices[terms.first + place * candidates.step] = I::cast_from(position);
            }
        }
    }
}

/// Where a row's terms lie, and its first result.
#[derive(CubeType)]
struct Row {
    start: usize,
    step: usize,
    first: usize,
}

/// Both loops here test last, since lavapipe runs the rest of a body after its exit.
#[cube]
fn greatest_positions<E: Numeric>(
    source: &[E],
    row: &Row,
    candidates: &Candidates,
    #[comptime] k: usize,
) -> Array<u32> {
    let mut keys = Array::<u32>::new(k);
    let mut positions = Array::<u32>::new(k);
    #[unroll]
    for place in 0..k {
        keys[place] = 0u32;
        positions[place] = u32::MAX;
    }
    let mut candidate = 0usize;
    loop {
        let at = candidates.position(row.first, min(candidate, candidates.count - 1));
        let mut key = place_in_total_order(f32::cast_from(source[row.start + at * row.step]));
        let mut position = at as u32;
        if key >= keys[comptime![k - 1]] {
            #[unroll]
            for place in 0..k {
                let (held_key, held_position) = (keys[place], positions[place]);
                let wins = (key > held_key) | ((key == held_key) & (position < held_position));
                keys[place] = select(wins, key, held_key);
                positions[place] = select(wins, position, held_position);
                key = select(wins, held_key, key);
                position = select(wins, held_position, position);
            }
        }
        candidate += 1;
        if candidate >= candidates.count {
            break;
        }
    }
    positions
}

/// It is k or more for a candidate that is not among the greatest.
#[cube]
fn counted_place<E: Numeric>(
    source: &[E],
    row: &Row,
    candidates: &Candidates,
    own: usize,
    k: usize,
    #[comptime] order: Order,
) -> usize {
    let position = candidates.position(row.first, own);
    let value = source[row.start + position * row.step];
    let mut place = 0usize;
    let mut distance = 1usize;
    loop {
        let (has_before, has_after) = (distance <= own, own + distance < candidates.count);
        // Past either end a unit meets its own candidate, which does not precede itself.
        let before = candidates.position(row.first, select(has_before, own - distance, own));
        let after = candidates.position(row.first, select(has_after, own + distance, own));
        place +=
            usize::cast_from(precedes::<E>(source[row.start + before * row.step], value, before < position, order));
        place += usize::cast_from(precedes::<E>(source[row.start + after * row.step], value, after < position, order));
        distance += 1;
        if place >= k || !(has_before || has_after) {
            break;
        }
    }
    place
}
