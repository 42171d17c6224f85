//! Keeps a window's padding from turning an infinity into NaN.
//!
//! The product reads padding as zeros, and zero times infinity is NaN. So a sum that comes out as NaN is taken again on its
//! way to the sink, term by term and without the padding.

use cubecl::prelude::*;

use crate::kernels::matmul::Product;
use crate::tile::{
    Cut, Format, Hardware, Input, Instruction, Line, Load, Merge, Operand, Partitioning, Plan, ReadOnly, Refusal,
    Single, Sink, SinkArg, Width, count_from, is_nan,
};

define_scalar!(Left);
define_scalar!(Right);

const ONE: Cut = Cut::new(1, 1, 1);
const TERM_BY_TERM: Plan = Plan {
    partitioning: Partitioning { m: ONE, n: ONE, k: ONE, width: 1 },
    instruction: Instruction::Fma,
    load: Load::Direct,
    merge: Merge::Whole,
};

impl Product {
    pub(super) fn reads_padding(&self) -> bool {
        self.space.k > 0 && [&self.lhs, &self.rhs].iter().any(|it| !it.projection.borders.is_empty())
    }

    /// The rows of `sink` have no pitch.
    pub(super) fn without_padding<K: Sink>(
        &self,
        sink: SinkArg<K>,
        hardware: &Hardware,
    ) -> Result<SinkArg<Unpadded<K>>, Refusal> {
        let (Self { lhs, rhs, space, .. }, SinkArg { sink, stored, width, pitch, address, bindings }) = (self, sink);
        let format = |it: &Operand| (it.element.stored(), 1);
        let (left, right) =
            (lhs.argument(ONE, &TERM_BY_TERM, 1, hardware), rhs.argument(ONE, &TERM_BY_TERM, 1, hardware));
        let terms = TermsLaunch::new(format(lhs), format(rhs), left, right, space.m, space.n, space.k);
        let address = hardware.address_type(lhs.index_range().max(rhs.index_range()))?.max(address);
        Ok(SinkArg { sink: UnpaddedLaunch::new(sink, terms), stored, width, pitch, address, bindings: bindings + 2 })
    }
}

#[derive(CubeType, CubeLaunch)]
pub struct Unpadded<K: Sink> {
    sink: K,
    terms: ReadOnly<Terms>,
}

#[cube]
impl<K: Sink> Sink for Unpadded<K> {
    fn write(unpadded: &mut Self, index: usize, line: Line) {
        let mut spoiled = 0u32;
        #[unroll]
        for lane in 0..line.vector_size() {
            spoiled |= select(is_nan(line.extract(lane)), comptime![1u32 << lane].runtime(), 0u32);
        }
        let mut sums = line;
        if spoiled != 0 {
            sums = unpadded.terms.inner.summed_again(index * line.vector_size(), line, spoiled);
        }
        K::write(&mut unpadded.sink, index, sums);
    }
}

#[derive(CubeType, CubeLaunch)]
pub struct Terms {
    _left: Format<Left, Single>,
    _right: Format<Right, Single>,
    lhs: Input<Left, Left, Single>,
    rhs: Input<Right, Right, Single>,
    m: usize,
    n: usize,
    k: usize,
}

#[cube]
impl Terms {
    /// The line at `cell`, with a new sum in each lane whose bit is set. A sum ends at its first true NaN, so a model that has
    /// diverged costs little.
    ///
    /// Each store holds a copy of this, so it is one loop. That tests last, since lavapipe runs the rest of a body after its exit.
    fn summed_again(&self, cell: usize, line: Line, lanes: u32) -> Line {
        let (row, column) = (cell / self.n, cell % self.n);
        let group = row / self.m;
        let left = self.lhs.origin(group, row % self.m);
        let mut sums = line;
        let mut sum = 0.0f32;
        let mut lane = 0u32;
        let mut k = 0usize;
        loop {
            let right = self.rhs.origin(group, column + lane as usize);
            let (across, down) = (self.lhs.depth(0usize, k, self.k, false), self.rhs.depth(0usize, k, self.k, false));
            let term = self.lhs.values(&left, &across).extract(0usize) * self.rhs.values(&right, &down).extract(0usize);
            sum += select(self.lhs.is_inside(&left, &across) & self.rhs.is_inside(&right, &down), term, 0.0f32);
            let is_wanted = (lanes >> lane) & 1 == 1;
            let is_own = count_from::<Width>(0usize).equal(&Vector::new(lane));
            sums = select_many(is_own.vec_and(Vector::new(is_wanted)), Line::new(sum), sums);
            let ends = (k + 1 == self.k) | is_nan(sum) | !is_wanted;
            sum = select(ends, 0.0f32, sum);
            k = select(ends, 0usize, k + 1);
            lane += u32::cast_from(ends);
            if (lanes >> lane) == 0 {
                break;
            }
        }
        sums
    }
}
