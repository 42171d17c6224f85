//! Runs a program on a device. No choice depends on a value, so two devices run the same graph.

use std::collections::HashMap;

use burn::prelude::*;
use burn::tensor::activation::relu;
use burn::tensor::ops::{ConvOptions, ConvTransposeOptions};
use burn::tensor::{DType, IndexingUpdateOp, Slice, module};
use burn_tile::ops::{self, Activation, LossOptions};

use super::lanes::scan;
use super::program::{Fate, Op, Pick, Program, Statement};
use crate::reference::Host;
use crate::support::stores;
use crate::twin::flat;

/// An operand is clamped if it could pass this, so that every sum is exact, even in f16 or tf32.
const LARGEST_OPERAND: usize = 64;
/// A step is left out if its result could pass this.
const MOST_ELEMENTS: usize = 1 << 17;
/// The largest magnitude in a new tensor.
pub const LEAF_BOUND: usize = 3;

/// Integers of at most this magnitude.
#[derive(Clone)]
pub struct Value(pub Tensor<3>, pub usize);

/// What the first run of a program rounded off each inexact result, by the number of its starting shape and its turn.
#[derive(Default)]
pub struct Fractions(HashMap<(usize, u64), Host<3>>);

pub struct Machine<'a> {
    pub device: &'a Device,
    pub backward: bool,
    start: usize,
    fractions: &'a mut Fractions,
    made: u64,
    leaves: Vec<Tensor<3>>,
    pub live: Vec<Value>,
    /// Results that are not integers, and so feed nothing further.
    pub finished: Vec<Tensor<3>>,
    pub read: Vec<Host<1>>,
}

/// Every tensor that the program reads or leaves alive, and each leaf's gradient.
pub fn run(program: &Program, device: &Device, fractions: &mut Fractions) -> Vec<Host<1>> {
    let device = &if program.backward { device.clone().autodiff() } else { device.clone() };
    let run_from = |(start, shape): (usize, &[usize; 3])| {
        let (backward, leaves, live, finished, read) = (program.backward, vec![], vec![], vec![], vec![]);
        let mut machine = Machine { device, backward, start, fractions, made: 0, leaves, live, finished, read };
        for step in &program.steps {
            let first = machine.pick(step.1, *shape, |_| true);
            machine.step(first, *step);
        }
        machine.finish()
    };
    program.shapes.iter().enumerate().flat_map(run_from).collect()
}

impl Machine<'_> {
    pub fn integers<const D: usize>(&mut self, shape: [usize; D]) -> Host<D> {
        self.made += 1;
        Host::integers(shape, self.made)
    }

    fn constant(&mut self, shape: [usize; 3]) -> Tensor<3> {
        self.integers(shape).upload_as(DType::F32, self.device)
    }

    pub fn leaf(&mut self, shape: [usize; 3]) -> Value {
        let leaf = self.constant(shape);
        Value(self.tracked(leaf), LEAF_BOUND)
    }

    fn tracked(&mut self, mut leaf: Tensor<3>) -> Tensor<3> {
        if self.backward {
            leaf = leaf.require_grad();
            self.leaves.push(leaf.clone());
        }
        leaf
    }

    /// An inexact result is compared as it is, and flows on as integers. Every run first subtracts the fractions that
    /// the first run found, so no value lies near a half, where two devices could round apart. The integers are a new
    /// leaf, since a large gradient would magnify the rounding in a softmax.
    pub fn rounded(&mut self, x: Tensor<3>, bound: usize) -> Value {
        self.finished.push(x.clone());
        self.made += 1;
        let x = x.detach();
        let fractions = self.fractions.0.entry((self.start, self.made));
        let fractions = fractions.or_insert_with(|| Host::read(x.clone()).map(|_, it| it - it.round()));
        let integers = (x - fractions.upload_as(DType::F32, self.device)).round();
        Value(self.tracked(integers.detach()), bound)
    }

    pub fn pick(&mut self, pick: Pick, otherwise: [usize; 3], fits: impl Fn([usize; 3]) -> bool) -> Value {
        let fitting: Vec<usize> = (0..self.live.len()).rev().filter(|at| fits(self.live[*at].0.dims())).collect();
        let found = match pick {
            _ if fitting.is_empty() => self.leaf(otherwise),
            Pick::New => self.leaf(otherwise),
            Pick::Take(nth) => self.live.remove(fitting[nth % fitting.len()]),
            Pick::Share(nth) => self.live[fitting[nth % fitting.len()]].clone(),
        };
        if found.1 > LARGEST_OPERAND * LARGEST_OPERAND { found.clamped() } else { found }
    }

    fn step(&mut self, first: Value, Statement(op, _, second, dim, fate): Statement) {
        let [batch, rows, columns] = first.0.dims();
        let is_too_large = batch * rows * columns > MOST_ELEMENTS;
        let result = match op {
            _ if is_too_large => Value(first.0.sum_dim(1), first.1 * rows),
            Op::Mean => return self.finished.push(first.0.mean_dim(dim) + 1.0),
            Op::Attend => return self.attend(first.clamped().0, second, dim),
            Op::OffsetSoftmax | Op::OffsetNorm | Op::OffsetLoss => {
                return self.at_an_offset(op, first.clamped().0, dim);
            }
            // A gradient need not be exact in f16.
            Op::Half | Op::Round | Op::HalfSum | Op::HalfMatmul | Op::CastMatmul
                if self.backward || !stores(DType::F16) =>
            {
                first
            }
            Op::HalfSum => {
                // Terms that f16 holds, whose sum it rounds.
                let terms = (first.clamped().0 * 227.0).cast(DType::F16);
                Value(in_half(terms, |it| it.sum_dim(dim)).cast(DType::F32).clamp(-6e4, 6e4), 60_000)
            }
            Op::Swap
            | Op::Fold
            | Op::Unfold
            | Op::Slice
            | Op::Stride
            | Op::Flip
            | Op::Expand
            | Op::Select
            | Op::Windows
            | Op::BatchedWindows
            | Op::Crop => Value(view(op, first.0, dim), first.1),
            Op::Sum | Op::SumOthers | Op::SumAll | Op::Max | Op::MinAll | Op::ArgMin => reduce(op, first.small(), dim),
            Op::Add
            | Op::Multiply
            | Op::Scale
            | Op::Abs
            | Op::Relu
            | Op::Mask
            | Op::Half
            | Op::Round
            | Op::Assign
            | Op::Scatter
            | Op::AddSwapped => self.each_element(op, first, second, dim),
            Op::Centre | Op::RotateHalf | Op::Append | Op::Gated | Op::Projections | Op::Cell | Op::Triangle => {
                self.pattern(op, first.clamped(), second, dim)
            }
            Op::Attention(recipe) => self.attention(recipe, first, second, dim),
            Op::Grow(growth) => self.grow(growth, first, second, dim),
            Op::TopK(k) | Op::ArgTopK(k) | Op::TopKWithIndices(k) => self.top_k(op, k, first, dim),
            Op::CumSum | Op::CumProd | Op::CumMin | Op::CumMax => scan(op, first, dim),
            Op::Pool(pooling) => self.pool(pooling, first, dim),
            Op::Sample(op, nth) => self.sample(op, nth, first),
            Op::Gram if batch * rows * rows > MOST_ELEMENTS => first,
            _ => self.multiply(op, first.small(), second, dim),
        };
        match fate {
            Fate::Keep => self.live.push(result),
            Fate::Discard => {}
            Fate::Read => {
                self.read.push(Host::read(result.0.clone()).flat());
                self.live.push(result);
            }
        }
    }

    /// What the drop-in runs as one launch.
    fn pattern(&mut self, op: Op, Value(x, bound): Value, second: Pick, dim: usize) -> Value {
        let mut shape @ [_, _, columns] = x.dims();
        match op {
            Op::Centre => {
                let total = x.clone().sum_dim(2);
                self.live.push(Value(total.clone(), bound * columns));
                Value(x - total, bound * (columns + 1))
            }
            Op::RotateHalf if columns > 1 => {
                let (first, last) = (x.clone().slice_dim(2, ..columns / 2), x.clone().slice_dim(2, columns / 2..));
                Value(Tensor::cat(vec![-last, first], 2) * 2.0 + x, 3 * bound)
            }
            Op::RotateHalf | Op::Append => {
                shape[dim] = 1;
                let new = self.pick(second, shape, |other| other == shape);
                Value(Tensor::cat(vec![x, new.0], dim), bound.max(new.1))
            }
            Op::Triangle => Value(if dim == 1 { x.triu(1) } else { x.tril(dim as i64 - 1) }, bound),
            // The square of a longer sum is not exact.
            _ if columns > 8 => Value(x, bound),
            Op::Cell => {
                let (step, slab) = (shape[1] - 1, [shape[0], 1, 3]);
                let (input, state) =
                    (x.slice_dim(1, step..), self.pick(second, slab, |other| other == slab).clamped().0);
                let [first, other] = [(); 2].map(|()| {
                    input.clone().matmul(self.leaf([1, columns, 3]).0) + state.clone().matmul(self.leaf([1, 3, 3]).0)
                });
                let (next, bound) = (first.abs() * other, (27 * (columns + 3)).pow(2));
                self.live.push(Value(next.clone(), bound));
                Value(self.constant([shape[0], 3, 3]).slice_assign(s![.., dim, ..], next), bound)
            }
            _ => {
                let [gate, up] = [(); 2].map(|()| x.clone().matmul(self.leaf([1, columns, 2 + dim]).0));
                let bound = 3 * bound * columns;
                if matches!(op, Op::Gated) {
                    return Value(gate.abs() * up, bound * bound);
                }
                self.live.push(Value(gate, bound));
                Value(up, bound)
            }
        }
    }

    /// No offset changes these functions, so the reference takes none.
    fn at_an_offset(&mut self, op: Op, x: Tensor<3>, dim: usize) {
        let ([batch, rows, columns], (step, offset)) = (x.dims(), [(1.0, 1e4), (1.0, -1_234_567.0), (8.0, 1e8)][dim]);
        let x = x * step + if is_reference(self.device) { 0.0 } else { offset };
        let result = match op {
            Op::OffsetSoftmax => ops::log_softmax(x, dim),
            Op::OffsetNorm => ops::layer_norm(x, flat(self.leaf([1, 1, columns]).0), None, 1.0),
            _ => {
                let (targets, options) = (Tensor::zeros([batch * rows], self.device), LossOptions::default());
                let logits = x.reshape([batch * rows, columns]);
                ops::cross_entropy_with(logits, targets, &options.with_smoothing(0.1)).unwrap().unsqueeze()
            }
        };
        self.finished.push(result + 0.5);
    }

    fn each_element(&mut self, op: Op, x: Value, second: Pick, dim: usize) -> Value {
        let shape = x.0.dims();
        // Either side may broadcast, so a result can be larger than the product or reduction before it.
        let broadcasts = |other: [usize; 3]| {
            (0..3).all(|dim| other[dim] == shape[dim] || other[dim] == 1 || shape[dim] == 1)
                && (0..3).map(|dim| other[dim].max(shape[dim])).product::<usize>() <= MOST_ELEMENTS
        };
        let mut slab = shape;
        slab[dim] = 1;
        match op {
            Op::Scale => Value(x.0 * (dim as f64 - 3.0), 3 * x.1),
            Op::Abs => Value(x.0.abs(), x.1),
            Op::Relu => Value(relu(x.0), x.1),
            Op::Round => Value((x.small().0 * 61.0).cast(DType::F16).cast(DType::F32), 61 * LARGEST_OPERAND + 2),
            Op::Half => Value((x.small().0.cast(DType::F16) + 1.0).cast(DType::F32), LARGEST_OPERAND + 1),
            Op::Assign => {
                let y = self.pick(second, slab, |other| other == slab);
                Value(x.0.slice_assign(slab.map(|extent| 0..extent), y.0), x.1.max(y.1))
            }
            Op::Scatter => {
                let y = self.pick(second, shape, |other| other == shape).small();
                let indices = Tensor::arange(0..shape[dim] as i64, self.device) / 2;
                Value(x.0.select_assign(dim, indices, y.0, IndexingUpdateOp::Add), x.1 + 2 * y.1)
            }
            Op::Mask => {
                let y = self.pick(second, shape, |other| other == shape);
                Value(x.0.clone().mask_where(x.0.lower(y.0.clone()), y.0), x.1.max(y.1))
            }
            Op::AddSwapped if shape[1] == shape[2] && shape[1] > 1 => {
                let y = self.pick(second, slab, broadcasts);
                Value(y.0.clone() + x.0 + y.0.transpose(), x.1 + 2 * y.1)
            }
            Op::Add | Op::AddSwapped => {
                let y = self.pick(second, slab, broadcasts);
                Value(x.0 + y.0, x.1 + y.1)
            }
            _ => {
                let (x, y) = (x.small(), self.pick(second, shape, broadcasts).small());
                Value(y.0 * x.0, x.1 * y.1)
            }
        }
    }

    fn multiply(&mut self, op: Op, Value(x, bound): Value, second: Pick, dim: usize) -> Value {
        let ([batch, m, k], n) = (x.dims(), [4, 1, 3][dim]);
        let is_layer = matches!(op, Op::Linear | Op::CustomLinear);
        let fits = |[batches, depth, n]: [usize; 3]| {
            let broadcasts = batches == 1 || (!is_layer && (batch == 1 || batches == batch));
            broadcasts && depth == k && batch.max(batches) * m * n <= MOST_ELEMENTS
        };
        let Value(y, factor) = match op {
            Op::Gram => Value(x.clone().transpose(), bound),
            Op::Convolve => self.leaf([n, m, 2]),
            Op::Transposed => self.leaf([m, n, 2]),
            Op::Grouped => self.leaf([3, k, n]),
            _ => self.pick(second, [1, k, n], fits).small(),
        };
        let [batches, _, n] = y.dims();
        let product = match op {
            Op::Convolve => module::conv1d(x, y, None, ConvOptions::new([1 + dim % 2], [1], [1], 1)),
            Op::Transposed => {
                module::conv_transpose1d(x, y, None, ConvTransposeOptions::new([1 + dim], [0], [0], [1], 1))
            }
            Op::Grouped => {
                let sizes = Tensor::from_data([m as i32 / 2, 0, m as i32], self.device);
                ops::grouped_matmul(x.reshape([batch * m, k]), y, sizes).reshape([batch, m, n])
            }
            // Each operand is rounded on its way, and the product is not.
            Op::CastMatmul => {
                let product = (x.clamp(-9.0, 9.0) * 229.0)
                    .cast(DType::F16)
                    .cast(DType::F32)
                    .matmul(y.clamp(-3.0, 3.0).cast(DType::F16).cast(DType::F32));
                return Value(product, 2062 * 3 * k);
            }
            Op::CustomMatmul => ops::matmul(x, y),
            Op::HalfMatmul => {
                let y = y.cast(DType::F16);
                let product = in_half(x.cast(DType::F16), |it| it.clone().matmul(y.cast(it.dtype())));
                return Value(product.cast(DType::F32).clamp(-6e4, 6e4), 60_000);
            }
            Op::Accumulate => {
                let shape = [batch.max(batches), m, n];
                let target = self.pick(second, shape, |other| other == shape).small();
                ops::matmul_accumulate(target.0, x, y).unwrap()
            }
            Op::Linear => module::linear(x, y.reshape([k, n]), Some(flat(self.leaf([1, 1, n]).0))),
            Op::CustomLinear => {
                let bias = Some(flat(self.leaf([1, 1, n]).0));
                ops::linear_with(x, y.reshape([k, n]), bias, Activation::Relu).unwrap()
            }
            _ => x.matmul(y),
        };
        let terms = if matches!(op, Op::Convolve | Op::Transposed) { 2 * m } else { k };
        Value(product, bound * factor * terms + LARGEST_OPERAND)
    }

    fn finish(mut self) -> Vec<Host<1>> {
        let results: Vec<Tensor<3>> = self.live.drain(..).map(|it| it.0).chain(self.finished.drain(..)).collect();
        let mut gradients = Vec::new();
        if self.backward {
            // The newest result is weighted. The gradient of the others is one number, broadcast.
            let mut loss = self.leaf([1, 1, 1]).0.sum();
            for (age, result) in results.iter().rev().cloned().enumerate() {
                loss = loss + if age == 0 { self.constant(result.dims()) * result } else { result }.sum();
            }
            let all = loss.backward();
            // Burn gives no gradient to an operand that the loss does not depend on, where a custom op gives zeros.
            let zeros = |leaf: &Tensor<3>| Tensor::zeros(leaf.dims(), &Device::flex());
            gradients.extend(self.leaves.iter().map(|leaf| leaf.grad(&all).unwrap_or_else(|| zeros(leaf))));
        }
        let read = |tensor| Host::read(tensor).flat();
        self.read.into_iter().chain(results.into_iter().chain(gradients).map(read)).collect()
    }
}

impl Value {
    pub fn clamped(self) -> Self {
        Self(self.0.clamp(-9.0, 9.0), 9)
    }

    /// It keeps its layout if it is already within the bound.
    pub fn within(self, bound: usize) -> Self {
        if self.1 > bound { Self(self.0.clamp(-(bound as f64), bound as f64), bound) } else { self }
    }

    pub fn small(self) -> Self {
        if self.1 > LARGEST_OPERAND { self.clamped() } else { self }
    }
}

/// The leading part of `x` that has at most these extents.
pub fn cropped(x: Tensor<3>, most: [usize; 3]) -> Tensor<3> {
    let shape = x.dims();
    let kept = std::array::from_fn(|dim| shape[dim].min(most[dim]));
    if kept == shape { x } else { x.slice(kept.map(|extent| 0..extent)) }
}

pub fn is_reference(device: &Device) -> bool {
    device.clone().without_autodiff() == Device::flex()
}

/// A sum of f16 terms. The reference sums in f32 and rounds once, as the plugin promises to.
fn in_half(terms: Tensor<3>, sum: impl FnOnce(Tensor<3>) -> Tensor<3>) -> Tensor<3> {
    if is_reference(&terms.device()) { sum(terms.cast(DType::F32)).cast(DType::F16) } else { sum(terms) }
}

fn view(op: Op, x: Tensor<3>, dim: usize) -> Tensor<3> {
    let shape @ [batch, rows, columns] = x.dims();
    let along = |slice: Slice| std::array::from_fn::<_, 3, _>(|each| if each == dim { slice } else { Slice::full() });
    match op {
        Op::Swap => x.swap_dims(dim, (dim + 1) % 3),
        Op::Fold if dim == 0 => x.reshape([1, batch, rows * columns]),
        Op::Fold => x.reshape([1, batch * rows, columns]),
        Op::Unfold if rows.is_multiple_of(2) => x.reshape([2 * batch, rows / 2, columns]),
        Op::Unfold => x.reshape([batch * rows, 1, columns]),
        Op::Slice => x.slice(along(Slice::from(shape[dim] / 2..))),
        Op::Stride => x.slice(along(Slice::new(0, None, 2))),
        Op::Flip => x.flip([dim as isize]),
        Op::BatchedWindows => {
            let (size, step) = [(4, 4), (2, 2), (8, 4)][dim];
            x.reshape([batch, rows * columns]).unfold(1, (rows * columns).min(size), step)
        }
        Op::Crop => x.slice(along(Slice::from(..(shape[dim] - 1).max(1)))),
        Op::Windows => x.reshape([1, batch * rows * columns]).unfold(1, (batch * rows * columns).min(4), 1 + dim),
        Op::Expand => x.expand(shape.map(|extent| if extent == 1 { 2 } else { extent })),
        _ => {
            let indices = Tensor::from_data([shape[dim] as i32 - 1, 0], &x.device());
            x.select(dim, indices)
        }
    }
}

fn reduce(op: Op, Value(x, bound): Value, dim: usize) -> Value {
    let (terms, all) = (x.dims()[dim], x.shape().num_elements());
    match op {
        Op::Sum => Value(x.sum_dim(dim), bound * terms),
        Op::SumOthers => Value(x.sum_dims(&[(dim + 1) % 3, (dim + 2) % 3]), bound * all / terms),
        Op::SumAll => Value(x.sum().unsqueeze(), bound * all),
        Op::Max => Value(x.max_dim(dim), bound),
        Op::MinAll => Value(x.min().unsqueeze(), bound),
        _ => Value(x.argmin(dim).float(), terms),
    }
}
