//! Burn's quantized tensors and GGUF's blocks as the right operand of a product, or as both.

use burn::backend::ops::{FloatTensorOps, QTensorOps};
use burn::backend::quantization::QuantizationParametersPrimitive;
use burn::backend::{DType, TensorMetadata};
use burn_cubecl::CubeBackend;
use burn_cubecl::tensor::CubeTensor;
use cubecl::quant::scheme::{QuantMode, QuantStore};
use cubecl::server::Handle;

use super::record_unplanned;
use crate::Reason;
use crate::kernels::matmul::{Codes, Product, Strided};
use crate::tile::{Axis, BlockFormat, Element, Fp8, Hardware, Projection, Quantization, Scheme, checks_bounds};
use crate::tune::Tuner;

const NAME: &str = "quantized-matmul";

/// Matrices of codes, in a layout that tile kernels read.
pub struct Weight<'a> {
    /// Its strides count codes.
    codes: Strided<'a>,
    scales: Handle,
    global: Option<Handle>,
    high: Option<Handle>,
    /// For each dimension, the stride of its blocks' scales.
    scale_strides: Vec<usize>,
    scheme: Scheme,
}

pub fn is_quantized(tensor: &CubeTensor) -> bool {
    matches!(tensor.dtype, DType::QFloat(_))
}

impl<'a> Weight<'a> {
    /// Everything that a kernel will read is checked against the buffers, since Burn's views do not keep them apart.
    pub fn of(tensor: &'a CubeTensor, hardware: &Hardware) -> Result<Self, Reason> {
        let require = |holds: bool, otherwise| holds.then_some(()).ok_or(Reason::OtherScheme(otherwise));
        let (DType::QFloat(scheme), Some(scales)) = (tensor.dtype, tensor.scales()) else {
            return Err(Reason::MissingTensor);
        };
        let (shape, strides, rank) = (tensor.meta.shape(), tensor.meta.strides(), tensor.meta.rank());
        require(scheme.mode == QuantMode::Symmetric, "its codes index a table")?;
        require(!tensor.meta.is_tiled() && !scales.meta.is_tiled(), "it is storage-tiled")?;
        // A bounds check would refuse a last word that is not whole.
        let is_readable =
            hardware.stores_scales(scheme.scale_dtype()) || scales.handle.size_in_used().is_multiple_of(4);
        require(is_readable || !checks_bounds(), "the device lacks the type of its scales")?;
        let from_the_last = match scheme.store {
            QuantStore::PackedU32(dim) | QuantStore::PackedNative(dim) => dim,
            QuantStore::Native => usize::from(strides[rank - 1] != 1),
        };
        require(rank >= 2 && from_the_last < 2, "it is packed along a batch dimension")?;

        let block = scheme.block_size().map(|it| it.to_dim_vec(rank).into_iter().map(usize::from).collect::<Vec<_>>());
        let ours = Scheme {
            value: scheme.value,
            block: block.as_ref().map(|it| [it[rank - 1], it[rank - 2]]),
            scale: scheme.scale_dtype(),
            format: None,
        };
        let (packed, per_word) = (rank - 1 - from_the_last, ours.per_word());
        let stride = |dim: usize| {
            if dim == packed { 1 } else { strides[dim] * scheme.num_quants() * usize::from(shape[dim] > 1) }
        };
        let is_dense = strides[packed] == 1 || shape[packed] <= scheme.num_quants();
        let is_in_words =
            (0..rank).all(|dim| if dim == packed { shape[dim] } else { stride(dim) }.is_multiple_of(per_word));
        require(
            is_dense && is_in_words && tensor.handle.offset_start.unwrap_or(0).is_multiple_of(4),
            "its rows are not whole words",
        )?;

        let grid = scheme.block_size().map_or(vec![1; rank], |it| it.num_blocks(shape));
        let is_matrix_of_blocks = block.iter().all(|it| it[..rank - 2].iter().all(|extent| *extent == 1));
        require(is_matrix_of_blocks, "its blocks span a batch dimension")?;
        require(block.is_none() || scales.meta.shape()[..] == grid[..], "a view has cut across its blocks")?;
        let scale_strides: Vec<usize> =
            (0..rank).map(|dim| if grid[dim] > 1 { scales.meta.strides()[dim] } else { 0 }).collect();
        let last = |extents: &[usize], stride: &dyn Fn(usize) -> usize| {
            (0..rank).map(|dim| extents[dim].saturating_sub(1) * stride(dim)).sum::<usize>()
        };
        let has_codes = last(shape, &stride) / per_word < tensor.handle.size_in_used() as usize / 4;
        let has_scales =
            last(&grid, &|dim| scale_strides[dim]) < scales.handle.size_in_used() as usize / scales.dtype.size();
        require((has_codes && has_scales) || shape.contains(&0), "a view has cut across its blocks")?;

        let codes = Strided {
            buffer: &tensor.handle,
            axes: (0..rank).map(|dim| Axis::new([(shape[dim], stride(dim))])).collect(),
        };
        let global = tensor.global().map(|it| it.handle);
        Ok(Self { codes, scales: scales.handle, global, high: None, scale_strides, scheme: ours })
    }

    /// From [planes](BlockFormat::planes) that hold a row of `inputs` for each of the `outputs`.
    pub fn of_blocks(format: BlockFormat, [inputs, outputs]: [usize; 2], planes: [&'a Handle; 4]) -> Self {
        let [low, high, scales, factors] = planes;
        Self {
            codes: Strided { buffer: low, axes: vec![Axis::new([(inputs, 1)]), Axis::new([(outputs, inputs)])] },
            scales: scales.clone(),
            global: format.is_k_quant().then(|| factors.clone()),
            high: (format.high_bits() > 0).then(|| high.clone()),
            scale_strides: vec![1, inputs / format.sharing()],
            scheme: Scheme::of_blocks(format),
        }
    }

    /// With leading dimensions of 1 up to `rank`.
    pub fn of_rank(mut self, rank: usize) -> Self {
        let added = rank.saturating_sub(self.codes.axes.len());
        self.codes.axes.splice(0..0, vec![Axis::default(); added]);
        self.scale_strides.splice(0..0, vec![0; added]);
        self
    }

    pub fn transposed(mut self) -> Self {
        let rank = self.codes.axes.len();
        self.codes.axes.swap(rank - 2, rank - 1);
        self.scale_strides.swap(rank - 2, rank - 1);
        Self { scheme: Scheme { block: self.scheme.block.map(|[free, k]| [k, free]), ..self.scheme }, ..self }
    }

    pub fn shape(&self) -> Vec<usize> {
        self.codes.shape()
    }

    /// `lhs` times it. The shapes go together.
    pub fn product(self, lhs: &Strided<'_>, element: Element) -> Product {
        let (product, shape, left) = (Product::new(lhs, &self.codes, &[], [element; 2]), self.shape(), lhs.shape());
        let rank = shape.len();
        // Later batch dimensions have become rows.
        let kept = (0..rank - 2).rposition(|dim| shape[dim] > 1).map_or(0, |last| last + 1);
        let quantization = self.quantization((0..kept).map(|dim| shape[dim].max(left[dim])));
        Product { operation: NAME, quantization: Some(quantization), ..product }
    }

    /// Its scales, for a batch with these leading extents.
    fn quantization(self, batch: impl ExactSizeIterator<Item = usize> + DoubleEndedIterator) -> Quantization {
        let rank = self.scale_strides.len();
        Quantization {
            scheme: self.scheme,
            scales: self.scales,
            scales_batch: Axis::new(batch.zip(self.scale_strides.iter().copied())),
            scale_strides: [self.scale_strides[rank - 1], self.scale_strides[rank - 2]],
            global: self.global,
            high: self.high,
        }
    }

    /// The operands of `lhs @ rhs`, whose result has this `shape`, if FP8 instructions are the fast way to multiply them.
    pub fn as_fp8(lhs: Self, rhs: Self, shape: &[usize]) -> Option<[Codes; 2]> {
        /// With fewer rows, to dequantize a weight as it is read costs less than to transpose it first.
        const ROWS_THAT_REPAY_A_COPY: usize = 64;
        let rank = shape.len();
        let (mut lhs, rhs, mut batch) = (lhs.transposed().of_rank(rank), rhs.of_rank(rank), &shape[..rank - 2]);
        Fp8::of([lhs.scheme, rhs.scheme])?;
        if rhs.shape()[..rank - 2].iter().all(|extent| *extent == 1) && lhs.fold_batch() {
            batch = &[];
        }
        let [lhs, rhs] = [lhs, rhs].map(|it| it.codes(batch));
        let is_served = lhs.projection.k.extent() > 0 && !shape.contains(&0);
        let repays = rhs.projection.runs_along_k() || lhs.projection.free.extent() >= ROWS_THAT_REPAY_A_COPY;
        (is_served && repays).then_some([lhs, rhs])
    }

    /// Makes the batch part of the free axis, if codes and scales both go on evenly from one matrix to the next.
    fn fold_batch(&mut self) -> bool {
        let (shape, rank) = (self.shape(), self.scale_strides.len());
        let dims = || (0..rank - 2).chain([rank - 1]);
        let codes = Axis::new(dims().flat_map(|dim| self.codes.axes[dim].carriers()));
        let scales = Axis::new(dims().map(|dim| (shape[dim], self.scale_strides[dim])));
        let has_own_scales = self.scheme.block.is_none_or(|[free, _]| free == 1);
        let Some(stride) = codes.stride().and(scales.stride()).filter(|_| has_own_scales) else { return false };
        (self.codes.axes[rank - 1], self.scale_strides[rank - 1]) = (codes, stride);
        true
    }

    fn codes(self, batch: &[usize]) -> Codes {
        let (axes, rank) = (&self.codes.axes, self.codes.axes.len());
        let matrices =
            batch.iter().zip(axes).map(|(extent, own)| (*extent, own.stride().expect("one dimension carries it")));
        let projection = Projection::new(Axis::new(matrices), axes[rank - 1].clone(), axes[rank - 2].clone());
        Codes { buffer: self.codes.buffer.clone(), projection, quantization: self.quantization(batch.iter().copied()) }
    }
}

/// A quantized tensor's values. Any other is given back.
pub fn dequantized(tensor: CubeTensor, dtype: DType) -> CubeTensor {
    if is_quantized(&tensor) { CubeBackend::dequantize(tensor, dtype.into()) } else { tensor }
}

/// Its values in reverse along `axes`. They keep their scales, and so their codes, unless the flip moves the blocks' borders.
pub fn flipped(tensor: CubeTensor, axes: &[usize]) -> CubeTensor {
    type B = CubeBackend;
    let (scheme, shape, last) = (tensor.scheme(), tensor.shape(), tensor.rank() - 1);
    // Burn packs codes only along the last dimension.
    if let QuantStore::PackedU32(back @ 1..) | QuantStore::PackedNative(back @ 1..) = scheme.store {
        let packed = last - back;
        let swapped = |&dim: &usize| {
            if dim == packed {
                last
            } else if dim == last {
                packed
            } else {
                dim
            }
        };
        let flipped = flipped(B::q_swap_dims(tensor, packed, last), &axes.iter().map(swapped).collect::<Vec<_>>());
        return B::q_swap_dims(flipped, packed, last);
    }
    let block = scheme.block_size().map(|it| it.to_dim_vec(last + 1));
    let keeps_borders = |dim: &usize| block.iter().all(|it| shape[*dim].is_multiple_of(it[*dim].into()));
    let (scales, global) = (tensor.scales().filter(|it| it.dtype.is_float()), tensor.global());
    let values = B::float_flip(dequantized(tensor, DType::F32), axes);
    let Some(scales) = scales.filter(|_| axes.iter().all(keeps_borders)) else {
        return B::quantize_dynamic(values, &scheme);
    };
    let scales = B::float_cast(if block.is_some() { B::float_flip(scales, axes) } else { scales }, DType::F32.into());
    B::quantize(values, &scheme, QuantizationParametersPrimitive { scales, global })
}

/// The weight itself if tile kernels read it, and otherwise its values, with the reason in the report.
pub fn readable_weight(tuner: &Tuner, weight: CubeTensor, dtype: DType) -> CubeTensor {
    match Weight::of(&weight, &tuner.hardware).err() {
        Some(reason) => {
            record_unplanned(&tuner.name, "dequantize", dtype, &[&weight.shape()], reason);
            dequantized(weight, dtype)
        }
        None => weight,
    }
}
