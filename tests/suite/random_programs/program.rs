//! A short Burn graph as data. Every value is a valid program, so that any part of one can shrink.

use proptest::prelude::*;
use proptest::sample::select;

use super::attention::recipe::{Recipe, recipes};
use super::caches::{Growth, growths};
use super::pooling::{Pooling, poolings};

/// It starts from one tensor of each of these shapes in turn, so that Burn meets a segment again at other sizes.
#[derive(Clone, Debug)]
pub struct Program {
    pub shapes: Vec<[usize; 3]>,
    pub backward: bool,
    pub steps: Vec<Statement>,
}

/// An operation, its operands, a dimension for it, and what becomes of its result.
#[derive(Clone, Copy, Debug)]
pub struct Statement(pub Op, pub Pick, pub Pick, pub usize, pub Fate);

/// A live tensor, counted back from the newest. A second operand is the next that fits, or else a new leaf.
#[derive(Clone, Copy, Debug)]
pub enum Pick {
    /// This is its last use, so Burn may reuse its memory or never store it.
    Take(usize),
    Share(usize),
    New,
}

#[derive(Clone, Copy, Debug)]
pub enum Fate {
    Keep,
    Discard,
    /// It is read at once, which drains the queue.
    Read,
}

#[derive(Clone, Copy, Debug)]
pub enum Op {
    Swap,
    Fold,
    Unfold,
    Slice,
    Stride,
    Flip,
    Expand,
    Select,
    Windows,
    BatchedWindows,
    Crop,
    Matmul,
    Gram,
    Linear,
    Convolve,
    CustomMatmul,
    CustomLinear,
    Accumulate,
    Sum,
    SumOthers,
    SumAll,
    Mean,
    Max,
    MinAll,
    ArgMin,
    Add,
    Multiply,
    Scale,
    Abs,
    Relu,
    Mask,
    Half,
    Assign,
    AddSwapped,
    Round,
    HalfSum,
    HalfMatmul,
    OffsetSoftmax,
    OffsetNorm,
    OffsetLoss,
    Attend,
    Centre,
    RotateHalf,
    Append,
    Gated,
    Projections,
    Cell,
    Triangle,
    Grouped,
    Transposed,
    CastMatmul,
    Scatter,
    Attention(Recipe),
    Grow(Growth),
    TopK(u8),
    ArgTopK(u8),
    TopKWithIndices(u8),
    CumSum,
    CumProd,
    CumMin,
    CumMax,
    Pool(Pooling),
    /// An op in the table of ops, and the number of one of its small samples.
    Sample(&'static str, usize),
}

pub fn programs() -> impl Strategy<Value = Program> {
    use Op::*;
    let op = prop_oneof![
        6 => select(&[Add, Multiply, Scale, Abs, Relu, Mask, Half, Round, Assign, AddSwapped][..]),
        5 => select(&[Swap, Fold, Unfold, Slice, Stride, Flip, Expand, Select, Windows, BatchedWindows, Crop][..]),
        4 => select(&[Sum, SumOthers, SumAll, Mean, Max, MinAll, ArgMin, HalfSum][..]),
        4 => select(&[Matmul, Gram, Linear, Convolve, CustomMatmul, CustomLinear, Accumulate, HalfMatmul][..]),
        2 => select(&[Grouped, Transposed, CastMatmul, Scatter][..]),
        3 => select(&[Centre, RotateHalf, Append, Gated, Projections, Cell, Triangle][..]),
        1 => select(&[OffsetSoftmax, OffsetNorm, OffsetLoss, Attend][..]),
        3 => growths().prop_map(Grow),
        2 => (select(&[TopK, ArgTopK, TopKWithIndices][..]), select(&[2, 2, 1, 3][..])).prop_map(|(op, k)| op(k)),
        1 => select(&[CumSum, CumProd, CumMin, CumMax][..]),
        1 => poolings().prop_map(Pool),
        3 => recipes().prop_map(Attention),
    ];
    let pick = || prop_oneof![4 => Just(Pick::Take(0)), 1 => (1..4usize).prop_map(Pick::Take), 3 => (0..4usize).prop_map(Pick::Share)];
    let second = prop_oneof![1 => Just(Pick::New), 2 => pick()];
    let fate = prop_oneof![12 => Just(Fate::Keep), 1 => Just(Fate::Discard), 1 => Just(Fate::Read)];
    let step = (op, pick(), second, 0..3usize, fate).prop_map(|(op, a, b, dim, fate)| Statement(op, a, b, dim, fate));
    // The long extents are those that `force` splits.
    let shapes = [[1, 4, 4], [2, 4, 8], [3, 3, 3], [1, 1, 8], [2, 5, 1], [2, 3, 5], [1, 4, 260], [1, 259, 2]];
    let shapes = prop_oneof![3 => Just(1), 1 => Just(2)]
        .prop_flat_map(move |count| prop::collection::vec(select(shapes.to_vec()), count));
    (shapes, prop::bool::weighted(0.3), prop::collection::vec(step, 1..7))
        .prop_map(|(shapes, backward, steps)| Program { shapes, backward, steps })
}
