use burn::backend::DispatchTensor;
use burn::tensor::{Bool, DType, Int, Tensor, TensorData};
use burn_cubecl::tensor::CubeTensor;
use burn_std::tensor::contiguous_strides;
use serde::{Deserialize, Serialize};

use super::dispatch::{Call, Check, Gradients, OnKernels, Op, Outline, Saved, Slot, Spec, swept};
use super::offsets::{check_offsets, pieces};
use crate::bridge::formula::RowFormula;
use crate::kernels::formula::{Binary, Node};
use crate::tile::Combiner;
use crate::tune::Tuner;
use crate::{Error, Reason};

/// Each sequence's mean over the positions of `input [batch, positions, features]` that are not `true` in `mask_pad`.
///
/// Sums are f32 whatever the type. What the padding holds has no effect, and a sequence that is all padding gives zeros.
///
/// ```
/// use burn::prelude::*;
///
/// let device = Device::default();
/// let x = Tensor::from_data([[[2.0], [4.0], [f32::NAN]]], &device);
/// let mean = burn_tile::ops::masked_mean(x, Tensor::from_data([[false, false, true]], &device))?;
/// assert_eq!(mean.into_scalar::<f32>(), 3.0);
/// # Ok::<(), burn_tile::Error>(())
/// ```
///
/// # Errors
/// [`Error::Operands`] unless the mask is `[batch, positions]`, and otherwise as [`try_matmul`](super::try_matmul).
pub fn masked_mean(input: Tensor<3>, mask_pad: Tensor<2, Bool>) -> Result<Tensor<2>, Error> {
    let padding = mask_pad.float().cast(input.dtype());
    pool(input, padding)
}

/// The same for sequences that lie end to end in `input [tokens, features]`, as for
/// [`varlen_attention`](super::varlen_attention).
///
/// # Errors
/// As that function.
pub fn varlen_mean(input: Tensor<2>, offsets: &[usize]) -> Result<Tensor<2>, Error> {
    let ([tokens, features], device) = (input.dims(), input.device());
    check_offsets(offsets, tokens).map_err(|cause| Error::Shape { operation: "varlen_mean", cause })?;
    let pieces = pieces(offsets);
    if pieces.len() > 1 {
        let means =
            pieces.into_iter().map(|(tokens, offsets)| varlen_mean(input.clone().slice_dim(0, tokens), &offsets));
        return Ok(Tensor::cat(means.collect::<Result<_, _>>()?, 0));
    }
    let (batch, longest) = (offsets.len() - 1, offsets.windows(2).map(|pair| pair[1] - pair[0]).fold(0, usize::max));
    if tokens * features == 0 {
        return Ok(input.sum().unsqueeze::<2>().expand([batch, features]));
    }
    let position = |end: usize, token: usize| (token.min(tokens - 1) as i32, f32::from(token >= end));
    let (rows, padding): (Vec<i32>, Vec<f32>) =
        offsets.windows(2).flat_map(|pair| (pair[0]..pair[0] + longest).map(|token| position(pair[1], token))).unzip();
    let rows = Tensor::<1, Int>::from_data(TensorData::new(rows, [batch * longest]), &device);
    let padding = Tensor::from_data(TensorData::new(padding, [batch, longest]), (&device, input.dtype()));
    pool(input.select(0, rows).reshape([batch, longest, features]), padding)
}

fn pool(input: Tensor<3>, padding: Tensor<2>) -> Result<Tensor<2>, Error> {
    let call = Call::new(MaskedMean {}, [input.into_dispatch(), padding.into_dispatch()])?;
    Ok(Tensor::from_dispatch(call.results::<3>().remove(0)))
}

/// Takes the input, and a tensor with 1 for padding and 0 elsewhere.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "op")]
pub(super) struct MaskedMean {}

/// Whether each position is padding, and each sequence's count of the others or else 1, both of rank 3.
fn counted(padding: DispatchTensor, dtype: DType) -> (Tensor<3, Bool>, Tensor<3>) {
    let is_padding = Tensor::<2>::from_dispatch(padding).not_equal_scalar(0).unsqueeze_dim(2);
    let wide = if dtype == DType::F64 { dtype } else { DType::F32 };
    (is_padding.clone(), is_padding.bool_not().float().cast(wide).sum_dim(1).clamp_min(1))
}

impl Op for MaskedMean {
    fn name(&self) -> &'static str {
        "masked_mean"
    }

    fn check(&self, inputs: &mut Check<'_>) -> Result<Outline, Error> {
        let (input, mask) = (inputs.of_rank(3, "input")?, inputs.of_rank(2, "mask_pad")?);
        inputs.require(mask.shape == &input.shape[..2], "the mask is not one flag for each position", &input, &mask)?;
        Ok(Outline::of_one(Spec::new([input.shape[0], input.shape[2]], input.dtype), swept(input.shape, 1)))
    }

    fn is_trivial(&self, outline: &Outline) -> bool {
        outline.space.cells() == 0
    }

    fn forward(&self, tuner: &Tuner, inputs: Vec<CubeTensor>, _: bool) -> Result<Vec<CubeTensor>, Reason> {
        let ([input, padding], shape) = ([&inputs[0], &inputs[1]], inputs[0].meta.shape());
        let mut rows = RowFormula::over(shape, &contiguous_strides(shape), |dim| dim == 1);
        let values = rows.read_strided(input, input.meta.strides(), 0);
        let padding = rows.read_strided(padding, &[&padding.meta.strides()[..], &[0]].concat(), 0);
        let formula = &mut rows.program.formula;
        let terms = [values, formula.scalar(1.0)].map(|it| formula.binary(Binary::ZeroWhere, it, padding));
        let [sum, count] = [0, 1].map(|field| formula.push(Node::Total(field)));
        let count = formula.with_scalar(Binary::Max, count, 1.0);
        let mean = formula.binary(Binary::Div, sum, count);
        rows.program.reduced = Some((Combiner::Sums(2), terms.into()));
        rows.write_rows(&[mean], &[shape[0], shape[2]], input.dtype)?;
        rows.run(tuner, "masked-mean", input)
    }

    fn compose<const D: usize>(&self, mut inputs: Vec<DispatchTensor>) -> Vec<DispatchTensor> {
        let input = Tensor::<3>::from_dispatch(inputs.remove(0));
        let (shape, dtype) = (input.dims(), input.dtype());
        let (is_padding, count) = counted(inputs.remove(0), dtype);
        let sum = input.cast(count.dtype()).mask_fill(is_padding.expand(shape), 0).sum_dim(1);
        vec![(sum / count).cast(dtype).squeeze_dim::<2>(1).into_dispatch()]
    }

    fn saves(&self, slot: Slot, _: &[bool]) -> bool {
        slot == Slot::Input(1)
    }

    fn backward(&self, mut saved: Saved<DispatchTensor>, _: OnKernels<'_>) -> Gradients<DispatchTensor> {
        let Spec { shape, dtype } = saved.specs.remove(0);
        let upstream = Tensor::<2>::from_dispatch(saved.upstream.remove(0).expect("the mean has a gradient"));
        let shape: [usize; 3] = shape.try_into().expect("the input was checked");
        if shape.contains(&0) {
            return vec![Some(Tensor::<3>::zeros(shape, (&upstream.device(), dtype)).into_dispatch()), None];
        }
        let (is_padding, count) = counted(saved.inputs.remove(1).expect("the mask is saved"), dtype);
        let each = (upstream.unsqueeze_dim::<3>(1).cast(count.dtype()) / count).cast(dtype);
        vec![Some(each.expand(shape).mask_fill(is_padding.expand(shape), 0).into_dispatch()), None]
    }
}
