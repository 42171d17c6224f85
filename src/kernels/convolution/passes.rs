//! A convolution and its two gradients, each as products.

use std::array::from_fn;
use std::sync::Arc;

use super::geometry::Motion;
use super::window::{Dimensions, Frame};
use super::{Geometry, Image, SIDES};
use crate::kernels::activation::{Activate, ActivateLaunch, Activation, Bias};
use crate::kernels::matmul::{Product, ProductLaunch};
use crate::signature::Signature;
use crate::tile::{
    Axis, Carrier, Destination, Element, Executor, Operand, Plan, Producer, Projection, Refusal, Rows, Scatter,
    ScatterLaunch, Sink, SinkArg,
};
use crate::tune::{Family, Tunable};

/// What is computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Output,
    InputGradient,
    WeightGradient,
    /// The output of a transposed convolution, which is the input's gradient of the plain one. Each side is longer by this.
    Transposed([usize; SIDES]),
}

impl Part {
    pub fn name(self) -> &'static str {
        match self {
            Self::Output => "conv",
            Self::InputGradient => "conv-input-gradient",
            Self::WeightGradient => "conv-weight-gradient",
            Self::Transposed(_) => "conv-transpose",
        }
    }
}

/// A product, and where its cells go in the result unless they fill it in order.
struct Piece {
    product: Product,
    placed: Option<(Axis, usize)>,
}

pub struct Convolution {
    pieces: Vec<Piece>,
    /// Of the result, which is dense.
    pub shape: Dimensions,
    pub channels_last: bool,
}

impl Convolution {
    /// Pixels by output channels, summed over a patch. `shape` is the output's.
    pub fn output(geometry: &Geometry, input: &Image, weight: &Image, shape: Dimensions) -> Self {
        let (groups, filters) = weight.grouped(0, geometry.groups);
        let patch = input.patch(weight.dimension(1), weight.sides());
        let windows = input.window(frames(geometry, shape, weight.shape), geometry.groups);
        let weights = weight.operand(Projection::new(groups, Axis::new([filters]), patch));
        let product = product(Part::Output, input, input.operand(windows), weights);
        let placed = lattice(shape, geometry.groups, from_fn(|nth| (0, shape[2 + nth], 1)));
        Self { pieces: vec![Piece { product, placed: Some(placed) }], shape, channels_last: true }
    }

    /// Output channels by a patch, summed over every pixel of the batch. `shape` is the weight's.
    pub fn weight_gradient(geometry: &Geometry, input: &Image, gradient: &Image, shape: Dimensions) -> Self {
        let (groups, filters) = gradient.grouped(1, geometry.groups);
        let pixels = Axis::new([gradient.dimension(0)].into_iter().chain(gradient.sides()));
        let gradients = gradient.operand(Projection::new(groups, Axis::new([filters]), pixels));
        let windows = input.window(frames(geometry, gradient.shape, shape), geometry.groups).transposed();
        let product = product(Part::WeightGradient, input, gradients, input.operand(windows));
        let pieces = vec![Piece { product, placed: None }];
        Self { pieces, shape, channels_last: input.has_channels_last() }
    }

    /// Under a stride, each remainder of a pixel's position meets only some taps. So each is a product of
    /// its own, over just those taps in reverse, and none multiplies by a gap. `shape` is the input's.
    pub fn input_gradient(
        part: Part,
        geometry: &Geometry,
        gradient: &Image,
        weight: &Image,
        shape: Dimensions,
    ) -> Self {
        let [slices, rows, columns] =
            from_fn(|nth| Phase::all(geometry.motions[nth], shape[2 + nth], weight.shape[2 + nth]));
        let piece = |phases: [&Phase; SIDES]| {
            let (groups, filters) = weight.grouped(0, geometry.groups);
            let taps = from_fn(|nth| {
                let stride = phases[nth].tap_step * weight.strides[2 + nth];
                Carrier { reversed: true, ..(phases[nth].frame.taps, stride).into() }
            });
            let start = (0..SIDES).map(|nth| phases[nth].first_tap * weight.strides[2 + nth]).sum::<usize>() as isize;
            let (channels, patch) = (Axis::new([weight.dimension(1)]), gradient.patch(filters, taps));
            let weights = weight.operand(Projection { start, ..Projection::new(groups, channels, patch) });
            let windows = gradient.operand(gradient.window(phases.map(|it| it.frame), geometry.groups));
            let runs = from_fn(|nth| (phases[nth].remainder, phases[nth].frame.pixels, geometry.motions[nth].stride));
            let product = product(part, gradient, windows, weights);
            Piece { product, placed: Some(lattice(shape, geometry.groups, runs)) }
        };
        let lines = slices.iter().flat_map(|slice| rows.iter().map(move |row| (slice, row)));
        let pieces =
            lines.flat_map(|(slice, row)| columns.iter().map(move |column| [slice, row, column])).map(piece).collect();
        Self { pieces, shape, channels_last: true }
    }

    /// The product that decides the plan of all.
    pub fn longest(&self) -> &Product {
        let products = self.pieces.iter().map(|it| &it.product);
        products.max_by_key(|it| (it.space.k, it.space.m)).expect("a convolution has a product")
    }

    /// The rows and columns of the result's memory.
    pub fn extents(&self) -> [usize; 2] {
        let (batch, channels, pixels) = (self.shape[0], self.shape[1], self.shape[2..].iter().product::<usize>());
        if self.pieces[0].placed.is_some() { [batch * pixels, channels] } else { [batch, channels * pixels] }
    }

    /// Rounds its sums to `element`, whatever type it multiplies in.
    pub fn giving(mut self, element: Element) -> Self {
        self.pieces.iter_mut().for_each(|it| it.product.result = element);
        self
    }

    /// `bias` is one row like the result's.
    pub fn run_biased(
        &self,
        executor: &Executor,
        plan: Plan,
        result: &Rows,
        bias: Option<&Rows>,
    ) -> Result<(), Refusal> {
        if let [Piece { product, placed: None }] = &self.pieces[..] {
            let launch = ProductLaunch::new(executor, product, plan)?;
            if !product.reads_padding() {
                return launch.store_rows(result, Destination::Replace);
            }
            let sink = result.store(false, launch.width(), &executor.hardware)?;
            return launch.store(product.without_padding(sink, &executor.hardware)?);
        }
        self.run_into(executor, plan, result, |most| {
            let most = bias.map_or(most, |bias| bias.width(most));
            result.sink::<Activate>(most, 1 + bias.iter().len(), &executor.hardware, |width| {
                let (bias, lines) = (Bias::argument(bias), result.columns / width);
                ActivateLaunch::new(result.argument(), None.into(), bias, lines, Activation::Identity)
            })
        })
    }

    /// For a result that is an image. `sink` takes its pixels as rows, in lines no wider than it is told, and writes `result`.
    pub fn run_into<K: Sink>(
        &self,
        executor: &Executor,
        plan: Plan,
        result: &Rows,
        sink: impl Fn(usize) -> Result<SinkArg<K>, Refusal>,
    ) -> Result<(), Refusal> {
        for (nth, Piece { product, placed }) in self.pieces.iter().enumerate() {
            // A launch that fails leaves its error on the whole result, and one that succeeds would clear it.
            if nth > 0 && executor.client.check([&result.buffer]).is_err() {
                break;
            }
            let (launch, pitch) = (ProductLaunch::new(executor, product, plan)?, product.space.n);
            let (cells, start) = placed.as_ref().expect("an image's pieces are placed");
            let SinkArg { sink, stored, width, address, bindings, .. } =
                sink(1 << (launch.width() | pitch).trailing_zeros())?;
            let sink = ScatterLaunch::new(sink, cells.argument(), *start);
            let scattered = SinkArg::<Scatter<K>> { sink, stored, width, pitch, address, bindings };
            match product.reads_padding() {
                true => launch.store(product.without_padding(scattered, &executor.hardware)?)?,
                false => launch.store(scattered)?,
            }
        }
        Ok(())
    }
}

impl Tunable for Convolution {
    fn signature(&self) -> Signature {
        self.longest().signature()
    }

    fn family(&self) -> Arc<dyn Family> {
        self.longest().family()
    }

    fn result(&self) -> ([usize; 2], Element) {
        (self.extents(), self.longest().result)
    }

    fn exercises(&self, plan: &Plan) -> bool {
        self.longest().exercises(plan)
    }

    fn run(&self, executor: &Executor, plan: Plan, result: &Rows) -> Result<(), Refusal> {
        self.run_biased(executor, plan, result, None)
    }
}

/// An empty image is all padding, and has no element for a masked load to fall on.
fn product(part: Part, windowed: &Image, lhs: Operand, rhs: Operand) -> Product {
    let mut product = Product::of_operands(part.name(), lhs, rhs);
    if windowed.shape.contains(&0) {
        product.space.k = 0;
    }
    product
}

fn frames(geometry: &Geometry, output: Dimensions, weight: Dimensions) -> [Frame; SIDES] {
    from_fn(|nth| {
        let Motion { stride, padding: (before, _), dilation } = geometry.motions[nth];
        Frame { first: -(before as isize), pixels: output[2 + nth], stride, taps: weight[2 + nth], dilation }
    })
}

/// Where a product's cells lie in an image with channels last. Each run is a first position, a count and a step.
fn lattice(shape: Dimensions, groups: usize, runs: [(usize, usize, usize); SIDES]) -> (Axis, usize) {
    let (members, pitch) = (shape[1] / groups, |side: usize| shape[1] * shape[2 + side..].iter().product::<usize>());
    let sides = (0..SIDES).map(|side| (runs[side].1, runs[side].2 * pitch(side + 1)));
    let carriers = [(groups, members), (shape[0], pitch(0))].into_iter().chain(sides).chain([(members, 1)]);
    (Axis::new(carriers), (0..SIDES).map(|side| runs[side].0 * pitch(side + 1)).sum())
}

/// The input positions with one remainder, and the window over the output's gradient that feeds them.
struct Phase {
    remainder: usize,
    frame: Frame,
    first_tap: usize,
    tap_step: usize,
}

impl Phase {
    fn all(Motion { stride, padding: (before, _), dilation }: Motion, extent: usize, kernel: usize) -> Vec<Self> {
        let phase = |remainder: usize| {
            // Through a tap, position `remainder` meets the output at this distance over the stride.
            let distance = |tap: usize| (remainder + before) as isize - (tap * dilation) as isize;
            let taps: Vec<usize> = (0..kernel).filter(|&tap| distance(tap) % stride as isize == 0).collect();
            let tap_step = taps.get(1).map_or(0, |second| second - taps[0]);
            let frame = Frame {
                first: taps.last().map_or(0, |&tap| distance(tap) / stride as isize),
                pixels: (extent - remainder).div_ceil(stride),
                stride: 1,
                taps: taps.len(),
                dilation: tap_step * dilation / stride,
            };
            Self { remainder, frame, first_tap: taps.first().copied().unwrap_or(0), tap_step }
        };
        (0..stride.min(extent).max(1)).map(phase).collect()
    }
}
