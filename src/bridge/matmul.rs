//! Products of Burn's tensors.

use burn::backend::ops::FloatTensorOps;
use burn::backend::{DType, Shape, TensorMetadata};
use burn_cubecl::CubeBackend;
use burn_cubecl::kernel::matmul::{MatmulStrategy, matmul};
use burn_cubecl::tensor::CubeTensor;
use burn_std::Metadata;
use cubecl::server::Handle;

use super::layout::for_burns_product;
use super::quantized::{Weight, is_quantized};
use super::{checked_element, dtype, element, record_unplanned, strided};
use crate::kernels::matmul::{Product, ProductLaunch, Strided, result_shape};
use crate::tile::{Axis, Destination, Plan, Producer, Refusal, Rows, Scaled, ScaledLaunch, StoreLaunch};
use crate::tune::{self, Attempt, Tunable, Tuner};
use crate::{Config, Determinism, Reason};

/// The name of a product with a storage-tiled operand.
const PACKED: &str = "packed-matmul";

/// Who chooses a product's kernel.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Choice {
    /// The tuner, which may prefer Burn's.
    Any,
    /// The tuner, among tile kernels.
    Tile,
    Pinned(Plan),
}

/// A product of two of Burn's tensors that tile kernels can serve.
pub struct Matmul<'a> {
    pub tuner: &'a Tuner,
    pub product: Product,
    lhs: &'a CubeTensor,
    rhs: &'a CubeTensor,
    summed: &'a [usize],
    shape: Shape,
}

/// A [`Matmul`] of two tensors of floats, without their memory.
pub struct UnboundMatmul(Product, Shape);

impl UnboundMatmul {
    /// The operands have the layouts, the sizes and the alignments of those that it was made from.
    pub fn bound<'a>(mut self, tuner: &'a Tuner, operands: [&'a CubeTensor; 2], summed: &'a [usize]) -> Matmul<'a> {
        self.0.bind(operands.map(|it| &it.handle));
        Matmul::of(tuner, self.0, operands, summed, self.1)
    }
}

impl Product {
    pub(super) fn bind(&mut self, [lhs, rhs]: [&Handle; 2]) {
        (self.lhs.buffer, self.rhs.buffer) = (lhs.clone(), rhs.clone());
    }
}

/// A handle that no memory stands behind.
pub(super) fn vacant(like: &CubeTensor) -> Handle {
    Handle::new(like.handle.service, like.handle.stream, 0)
}

impl<'a> Matmul<'a> {
    pub fn new(tuner: &'a Tuner, lhs: &'a CubeTensor, rhs: &'a CubeTensor) -> Result<Self, Reason> {
        Self::summed(tuner, lhs, rhs, &[])
    }

    /// The product, summed over the batch dimensions `summed`.
    pub fn summed(
        tuner: &'a Tuner,
        lhs: &'a CubeTensor,
        rhs: &'a CubeTensor,
        summed: &'a [usize],
    ) -> Result<Self, Reason> {
        let served = || -> Result<Self, Reason> {
            if is_quantized(rhs) && summed.is_empty() {
                return Self::with_codes(tuner, lhs, rhs);
            }
            let (stored, [left, right]) =
                ([element(lhs.dtype, lhs.dtype)?, element(rhs.dtype, rhs.dtype)?], [lhs, rhs].map(strided));
            let mut shape =
                result_shape(&left.shape(), &right.shape()).map_err(|cause| Reason::Invalid(cause.into()))?;
            summed.iter().for_each(|&dim| shape[dim] = 1);
            let mut product = Product::new(&left, &right, summed, stored);
            if lhs.meta.is_tiled() || rhs.meta.is_tiled() {
                product.operation = PACKED;
            }
            tuner.hardware.check_space(&product.space, product.result)?;
            Ok(Self::of(tuner, product, [lhs, rhs], summed, shape.into()))
        };
        served().inspect_err(|reason| {
            record_unplanned(&tuner.name, "matmul", lhs.dtype, &[&lhs.shape(), &rhs.shape()], reason.clone())
        })
    }

    /// `rhs` may have fewer dimensions.
    fn with_codes(tuner: &'a Tuner, lhs: &'a CubeTensor, rhs: &'a CubeTensor) -> Result<Self, Reason> {
        let (element, left) = (element(lhs.dtype, lhs.dtype)?, strided(lhs));
        let weight = Weight::of(rhs, &tuner.hardware)?.of_rank(left.axes.len());
        let shape = result_shape(&left.shape(), &weight.shape()).map_err(|cause| Reason::Invalid(cause.into()))?;
        let product = weight.product(&left, element);
        tuner.hardware.check_space(&product.space, element)?;
        Ok(Self::of(tuner, product, [lhs, rhs], &[], shape.into()))
    }

    /// The product of two tensors of FP8 codes, if the device has instructions for them and those are the fast way.
    pub fn of_fp8(tuner: &'a Tuner, lhs: &'a CubeTensor, rhs: &'a CubeTensor) -> Option<Self> {
        let is_served = tuner.hardware.fp8 && Config::active().ok()?.determinism != Determinism::BatchInvariant;
        let [left, right] = [lhs, rhs].map(|it| Weight::of(it, &tuner.hardware).ok().filter(|_| is_served));
        let (left, right) = (left?, right?.of_rank(lhs.rank()));
        let shape = result_shape(&left.shape(), &right.shape()).ok()?;
        let product = Product::of_codes(tuner, Weight::as_fp8(left, right, &shape)?).ok()?;
        Some(Self::of(tuner, product, [lhs, rhs], &[], shape.into()))
    }

    /// The first `columns` of each token times a weight, or times its transpose. A packed weight is padded with zeros
    /// to whole tiles, and the caller has checked the types, and the shapes without them. A quantized one is
    /// [readable](super::quantized::readable_weight).
    pub fn layer(
        tuner: &'a Tuner,
        tokens: &'a CubeTensor,
        weight: &'a CubeTensor,
        transposed: bool,
        columns: usize,
    ) -> Self {
        let (mut product, mut shape) = (layer_product(tuner, tokens, weight, transposed), tokens.shape());
        (product.space.n, shape[tokens.rank() - 1]) = (columns, columns);
        if weight.meta.is_tiled() {
            product.operation = PACKED;
        }
        Self::of(tuner, product, [tokens, weight], &[], shape)
    }

    /// Each token times a weight in blocks, of whose planes `codes` is the first.
    pub fn block_layer(tuner: &'a Tuner, tokens: &'a CubeTensor, weight: Weight<'_>, codes: &'a CubeTensor) -> Self {
        let (product, mut shape) = (weight.product(&token_rows(tokens), checked_element(tokens)), tokens.shape());
        shape[tokens.rank() - 1] = product.space.n;
        Self::of(tuner, product, [tokens, codes], &[], shape)
    }

    /// The sum over all tokens of each one's features in `lhs` times those in `rhs`: a layer's weight gradient.
    pub fn over_tokens(tuner: &'a Tuner, lhs: &'a CubeTensor, rhs: &'a CubeTensor) -> Self {
        let mut features = token_rows(lhs);
        features.axes.reverse();
        let product = Product::new(&features, &token_rows(rhs), &[], [lhs, rhs].map(checked_element));
        let shape = [product.space.m, product.space.n].into();
        Self::of(tuner, product, [lhs, rhs], &[], shape)
    }

    pub(super) fn of(
        tuner: &'a Tuner,
        product: Product,
        [lhs, rhs]: [&'a CubeTensor; 2],
        summed: &'a [usize],
        shape: Shape,
    ) -> Self {
        Self { tuner, product, lhs, rhs, summed, shape }
    }

    pub fn unbound(mut self) -> UnboundMatmul {
        self.product.bind([&vacant(self.lhs); 2]);
        UnboundMatmul(self.product, self.shape)
    }

    /// Casts its operands to `dtype` as it reads them.
    pub fn in_type(self, dtype: DType) -> Result<Self, Reason> {
        Self { product: self.product.in_type(element(dtype, dtype)?), ..self }.giving(dtype)
    }

    /// Rounds its sums to `dtype`, whatever type it multiplies in.
    pub fn giving(self, dtype: DType) -> Result<Self, Reason> {
        let product = Product { result: element(dtype, dtype)?, ..self.product };
        self.tuner.hardware.check_space(&product.space, product.result)?;
        Ok(Self { product, ..self })
    }

    /// Has `execute` run the chosen plan, and others if that one fails.
    pub fn run<R>(
        &self,
        choice: Choice,
        mut execute: impl FnMut(&ProductLaunch<'_>, &mut Attempt<'_>) -> Result<R, Refusal>,
    ) -> Result<R, Reason> {
        let (config, tuner) = (Config::active()?, self.tuner);
        let mut attempt = |attempt: &mut Attempt<'_>| {
            let launch = ProductLaunch::new(tuner, &self.product, attempt.plan)?;
            attempt.reads([&self.lhs.handle, &self.rhs.handle].into_iter().chain(self.product.indices()));
            execute(&launch, attempt)
        };
        let on_burn = |result: &Rows| {
            let result = self.summed.is_empty().then(|| self.tensor(result.buffer.clone()));
            let [lhs, rhs] = [&self.lhs, &self.rhs].map(|it| for_burns_product(it).unwrap_or_else(|| (*it).clone()));
            let product = matmul(lhs, rhs, result, MatmulStrategy::default(), self.lhs.dtype);
            let product = product.map_err(|error| Refusal::Launch(error.to_string()))?;
            self.summed.iter().fold(product, |tensor, &dim| CubeBackend::float_sum_dim(tensor, dim));
            Ok(())
        };
        match choice {
            // Burn reads stored tiles only with matrix instructions, and only those that its plan can stage.
            // Its tuning of a quantized product may end the process.
            Choice::Any
                if self.product.operation == Product::PLAIN
                    && [self.lhs.dtype, self.rhs.dtype] == [dtype(self.product.result); 2] =>
            {
                tuner.run(&self.product, config, tune::rival(&on_burn), attempt)
            }
            Choice::Any | Choice::Tile => tuner.run(&self.product, config, None, attempt),
            Choice::Pinned(plan) => {
                // The caller has checked the plan, so a failure is the device's, and reaches whoever reads the result.
                let result = attempt(&mut Attempt { plan, client: &tuner.client, confirms: false });
                let result = result.unwrap_or_else(|refusal| panic!("the pinned plan `{plan}` did not run: {refusal}"));
                tuner.note_pinned(self.product.signature(), plan);
                Ok(result)
            }
        }
    }

    /// The bare product, as a new tensor. Its rows are pitched where the runtime favours that.
    pub fn compute(&self, choice: Choice) -> Result<CubeTensor, Reason> {
        self.run(choice, |launch, attempt| {
            let (rows, columns) = (self.product.space.batch * self.product.space.m, self.product.space.n);
            let result = self.tuner.pitched_rows(rows, columns, self.product.result);
            launch.store_rows(&result, Destination::Replace)?;
            attempt.wrote([&result.buffer])?;
            Ok(self.pitched_tensor(result.buffer, result.pitch))
        })
    }

    /// The product times `factor`, as a dense tensor.
    pub fn scaled(&self, factor: f32) -> Result<CubeTensor, Reason> {
        self.run(Choice::Tile, |launch, attempt| {
            let (space, hardware) = (self.product.space, &self.tuner.hardware);
            let result = self.tuner.rows(space.batch * space.m, space.n, self.product.result);
            let sink = |_| ScaledLaunch::new(StoreLaunch::new(result.argument(), false), factor);
            launch.store(result.sink::<Scaled>(launch.width(), 1, hardware, sink)?)?;
            attempt.wrote([&result.buffer])?;
            Ok(self.tensor(result.buffer))
        })
    }

    /// Adds the product to `target`, which the caller alone holds, in dense row-major order.
    pub fn add_to(&self, target: &CubeTensor) -> Result<(), Reason> {
        let columns = self.product.space.n;
        let rows = Rows { buffer: target.handle.clone(), element: self.product.result, columns, pitch: columns };
        self.run(Choice::Tile, |launch, attempt| {
            attempt.reads([&rows.buffer]);
            launch.store_rows(&rows, Destination::AddTo)?;
            // A failure spoils this target for its reader, but the next call gets another plan.
            attempt.wrote([&rows.buffer])
        })
    }

    /// The result, over a dense buffer.
    pub fn tensor(&self, buffer: Handle) -> CubeTensor {
        self.pitched_tensor(buffer, self.product.space.n)
    }

    fn pitched_tensor(&self, buffer: Handle, pitch: usize) -> CubeTensor {
        let rank = self.shape.rank();
        let mut strides = vec![1; rank];
        for dim in (1..rank).rev() {
            strides[dim - 1] = if dim == rank - 1 { pitch } else { strides[dim] * self.shape[dim] };
        }
        let metadata = Metadata::new(self.shape.clone(), strides);
        CubeTensor::new(self.lhs.client.clone(), buffer, metadata, self.lhs.device.clone(), dtype(self.product.result))
    }
}

/// Each token times a weight, or times its transpose. Any further dimensions of the weight are 1.
pub(super) fn layer_product(tuner: &Tuner, tokens: &CubeTensor, weight: &CubeTensor, transposed: bool) -> Product {
    let (mut rows, element, mut matrix) = (token_rows(tokens), checked_element(tokens), strided(weight));
    let rank = matrix.axes.len();
    rows.axes.splice(0..0, vec![Axis::default(); rank - 2]);
    if is_quantized(weight) {
        let weight = Weight::of(weight, &tuner.hardware).expect("the weight is readable");
        return if transposed { weight.transposed() } else { weight }.product(&rows, element);
    }
    matrix.axes[rank - 2..].rotate_left(usize::from(transposed));
    Product::new(&rows, &matrix, &[], [element, checked_element(weight)])
}

/// A tensor as a matrix, with all dimensions but the last on one axis.
fn token_rows(tensor: &CubeTensor) -> Strided<'_> {
    let Strided { buffer, mut axes } = strided(tensor);
    let features = axes.split_off(axes.len() - 1);
    Strided { buffer, axes: [Axis::new(axes.iter().flat_map(Axis::carriers))].into_iter().chain(features).collect() }
}

/// The name under which `ops::matmul` travels through Burn's fusion queue. A pinned plan is part of
/// it, because Burn reuses a fused segment for every operation of the same name.
const CUSTOM_MATMUL: &str = "burn_tile::matmul ";

impl Choice {
    pub fn operation_id(plan: Option<Plan>) -> String {
        plan.map_or_else(|| CUSTOM_MATMUL.into(), |plan| format!("{CUSTOM_MATMUL}{plan}"))
    }

    pub fn of_operation(id: &str) -> Option<Self> {
        Some(id.strip_prefix(CUSTOM_MATMUL)?.parse().map_or(Self::Tile, Self::Pinned))
    }
}
