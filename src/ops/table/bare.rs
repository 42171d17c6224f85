//! Runs an op on a bare tuner, with no queue and no autodiff around it, since the mock device can take nothing more.

use burn::backend::DType;
use burn::backend::ops::FloatTensorOps;
use burn::backend::quantization::{QParamTensor, QuantScheme, QuantValue, ScaleDtype};
use burn_cubecl::tensor::{CubeTensor, QParams};
use burn_cubecl::{CubeBackend, CubeDevice};
use burn_std::Metadata;

use crate::bridge::{Choice, Matmul};
use crate::ops::blocks::BlockLinear;
use crate::ops::dispatch::{Op, Saved, Spec};
use crate::ops::linear::Linear;
use crate::ops::{Activation, BlockFormat};
use crate::tune::Tuner;

/// Launches whose machine code `scripts/dev/machine-code.sh` can show.
pub struct BareSample {
    /// The script's `--op` takes this name.
    pub name: &'static str,
    /// The script's `--check` compiles these problems, each of which is written like `f16 4096x3072x768 NN`.
    pub checked: &'static [&'static str],
    pub launch: fn(&Bare<'_>, [usize; 4]),
}

/// Makes operands that hold nothing, in the type and layout that the script asked for.
pub struct Bare<'a> {
    pub tuner: &'a Tuner,
    pub dtype: DType,
    /// The layouts of a product's two operands, such as `NT`.
    pub layout: &'a str,
    pub choice: Choice,
}

impl Bare<'_> {
    pub(super) fn typed(&self, shape: &[usize], dtype: DType) -> CubeTensor {
        let layout = self.tuner.client.empty_tensor(shape.to_vec().into(), dtype.size());
        let (metadata, device) = (Metadata::new(shape.to_vec(), layout.strides), CubeDevice::Cuda(Default::default()));
        CubeTensor::new(self.tuner.client.clone(), layout.memory, metadata, device, dtype)
    }

    pub(super) fn empty(&self, shape: &[usize]) -> CubeTensor {
        self.typed(shape, self.dtype)
    }

    /// The channels come last in memory.
    pub(super) fn images(&self, count: usize, channels: usize, side: usize) -> CubeTensor {
        burn_cubecl::ops::permute_nhwc_to_nchw(self.empty(&[count, side, side, channels]))
    }

    /// `side` is 0 for a product's left operand, and 1 for its right.
    fn laid_out(&self, [rows, columns]: [usize; 2], side: usize, make: impl Fn(&[usize]) -> CubeTensor) -> CubeTensor {
        match &self.layout[side..=side] {
            "T" => CubeBackend::float_swap_dims(make(&[columns, rows]), 0, 1),
            _ => make(&[rows, columns]),
        }
    }

    pub(super) fn lhs(&self, shape: [usize; 2]) -> CubeTensor {
        self.laid_out(shape, 0, |shape| self.empty(shape))
    }

    pub(super) fn rhs(&self, shape: [usize; 2]) -> CubeTensor {
        self.laid_out(shape, 1, |shape| self.empty(shape))
    }

    /// The codes are in blocks of 32 along the stored rows, with f16 scales.
    pub(super) fn quantized_rhs(&self, shape: [usize; 2], value: QuantValue) -> CubeTensor {
        self.codes(shape, 1, QuantScheme::default().with_value(value).per_block([32], ScaleDtype::F16))
    }

    fn codes(&self, shape: [usize; 2], side: usize, scheme: QuantScheme) -> CubeTensor {
        self.laid_out(shape, side, |shape| {
            let (words, blocks) =
                (shape[1] / scheme.num_quants(), scheme.block_size().map_or(vec![1, 1], |it| it.num_blocks(shape)));
            let (start, count) = (shape[0] * words, blocks[0] * blocks[1]);
            let CubeTensor { client, handle, device, .. } = self.typed(&[start + count], DType::U32);
            let dtype = if scheme.scale_dtype() == ScaleDtype::F16 { DType::F16 } else { DType::F32 };
            let metadata = Metadata::new([blocks[0], blocks[1]], [blocks[1], 1]);
            let scales = QParamTensor { offset_start: 4 * start, offset_end: 0, metadata, dtype };
            let (shape, dtype, scales) = (shape.to_vec(), DType::QFloat(scheme), QParams { scales, global: None });
            CubeTensor::new_quantized(client, handle, shape.into(), device, [words, 1].into(), dtype, scales)
        })
    }

    /// Both operands are E4M3, in these blocks or with one scale each. A device with no FP8 launches nothing.
    pub(super) fn multiply_fp8(&self, [m, k, n]: [usize; 3], blocks: Option<[[u8; 2]; 2]>) {
        let [lhs, rhs] = [0, 1].map(|side| {
            let scheme = QuantScheme::default().with_value(QuantValue::E4M3);
            self.codes(
                [[m, k], [k, n]][side],
                side,
                blocks.map_or(scheme, |it| scheme.per_block(it[side], ScaleDtype::F32)),
            )
        });
        if self.tuner.hardware.fp8 {
            Matmul::of_fp8(self.tuner, &lhs, &rhs).unwrap().giving(self.dtype).unwrap().compute(self.choice).unwrap();
        }
    }

    pub(super) fn multiply_blocks(&self, [m, k, n]: [usize; 3], format: BlockFormat) {
        let planes = format.plane_words(k * n).map(|words| self.typed(&[words], DType::I32));
        let op = BlockLinear { layer: Linear { activation: Activation::Identity }, format, dims: [k, n] };
        self.infer(op, Vec::from_iter([self.lhs([m, k])].into_iter().chain(planes)));
    }

    pub(super) fn multiply(&self, lhs: CubeTensor, rhs: CubeTensor) {
        Matmul::new(self.tuner, &lhs, &rhs).unwrap().compute(self.choice).unwrap();
    }

    pub(super) fn infer(&self, op: impl Op, inputs: impl Into<Vec<CubeTensor>>) {
        op.forward(self.tuner, inputs.into(), false).unwrap();
    }

    pub(super) fn train(&self, op: impl Op, inputs: impl Into<Vec<CubeTensor>>) {
        forward_and_backward(&op, self.tuner, inputs.into(), 1, CubeTensor::clone);
    }
}

/// The op's first `count` results, and then every gradient. `upstream` gives each result's own.
pub(in crate::ops) fn forward_and_backward(
    op: &dyn Op,
    tuner: &Tuner,
    inputs: Vec<CubeTensor>,
    count: usize,
    upstream: impl FnMut(&CubeTensor) -> CubeTensor,
) -> Vec<CubeTensor> {
    let mut results = op.forward(tuner, inputs.clone(), true).unwrap();
    let all = |tensors: &[CubeTensor]| tensors.iter().cloned().map(Some).collect();
    let saved = Saved {
        specs: inputs.iter().map(Spec::of).collect(),
        wanted: inputs.iter().map(|it| it.dtype.is_float()).collect(),
        inputs: all(&inputs),
        intermediates: all(&results.split_off(count)),
        results: all(&results),
        upstream: results.iter().map(upstream).map(Some).collect(),
    };
    results.extend(op.gradients(tuner, saved).unwrap().into_iter().flatten());
    results
}
