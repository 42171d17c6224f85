//! A case for each family of kernels, forward and backward, through both doors. The browser check runs them, and so do
//! the tests, on a native device with WebGPU's guaranteed limits.

use burn::module::Param;
use burn::nn::attention::{MultiHeadAttentionConfig, generate_autoregressive_mask};
use burn::nn::{LayerNormConfig, RmsNormConfig};
use burn::prelude::*;
use burn::tensor::activation::{gelu, log_softmax, silu, softmax};
use burn::tensor::ops::{AttentionModuleOptions, ConvOptions, ConvTransposeOptions, MaxPoolOptions};
use burn::tensor::quantization::{QuantScheme, QuantValue, ScaleDtype};
use burn::tensor::{DType, f16, module};
use burn_tile::Error;
use burn_tile::nn::{MhaInput, MultiHeadAttention};
use burn_tile::ops::{self, Activation, KvCache, LossOptions, Pairing};
use burn_tile_examples::custom_kernel;

pub struct Family {
    pub name: &'static str,
    /// What the report must list on tile kernels. It is empty for a case that has no such row.
    operation: &'static str,
    function: fn(&mut Inputs) -> Result<Tensor<1>, Error>,
}

const fn family(
    name: &'static str,
    operation: &'static str,
    function: fn(&mut Inputs) -> Result<Tensor<1>, Error>,
) -> Family {
    Family { name, operation, function }
}

pub const FAMILIES: &[Family] = &[
    family("a product with a long K", "matmul", |it| flat(it.learnt([8, 16_384]).matmul(it.fixed([16_384, 8])))),
    family("a product that any device splits", "matmul", |it| {
        flat(it.fixed([1, 1 << 20]).matmul(it.fixed([1 << 20, 1])))
    }),
    family("a wide layer", "matmul", |it| {
        flat(gelu(it.fixed([250, 260]).matmul(it.fixed([260, 130])) / 16.0 + it.learnt([1, 130])))
    }),
    family("a product before more inputs than a kernel can bind", "matmul", |it| {
        let terms: Vec<_> = (0..12).map(|_| it.fixed([9, 20])).collect();
        flat(terms.into_iter().fold(it.fixed([9, 3000]).matmul(it.fixed([3000, 20])), |sum, term| sum * 0.5 + term))
    }),
    family("a sum between more inputs than a kernel can bind", "sum", |it| {
        let before: Vec<_> = (0..10).map(|_| it.fixed([2, 20_000])).collect();
        let after: Vec<_> = (0..10).map(|_| it.fixed([2, 1])).collect();
        let sum = before.into_iter().reduce(|sum, term| sum * 0.5 + term).expect("there are ten").sum_dim(1);
        flat(after.into_iter().fold(sum, |sum, term| sum * 0.9 + term))
    }),
    family("a linear op", "matmul", |it| {
        flat(ops::linear_with(it.learnt([33, 70]), it.learnt([70, 20]), Some(it.learnt([20])), Activation::Gelu)?)
    }),
    family("a product added to its own operand", "matmul", |it| {
        let square = it.fixed([24, 24]);
        flat(ops::matmul_accumulate(square.clone(), square, it.fixed([24, 24]))?)
    }),
    family("a gated pair", "gate", |it| {
        let [gate, up] = [(); 2].map(|()| (it.learnt([40, 24]), Some(it.learnt([24]))));
        flat(ops::gated_linear(it.learnt([3, 40]), gate, up, Activation::Silu)?)
    }),
    family("layers that share an input", "gated-matmul", |it| {
        let (input, weights) = (it.fixed([1, 2, 64]), [(); 2].map(|()| it.fixed([64, 32])));
        let [gate, up] = weights.map(|weight| module::linear(input.clone(), weight, None));
        flat(silu(gate) * up)
    }),
    family("a product of integers, which is Burn's", "", |it| {
        flat(it.indices([40, 30], 9).matmul(it.indices([30, 20], 9)).float())
    }),
    family("a product of no terms", "matmul", |it| flat(it.fixed([3, 0]).matmul(it.fixed([0, 4])) + it.fixed([3, 4]))),
    family("a packed weight", "packed-matmul", |it| {
        flat(ops::packed_linear(
            it.fixed([2, 300]),
            &ops::pack(it.fixed([300, 40])),
            Some(it.fixed([40])),
            Activation::Relu,
        )?)
    }),
    family("a weight of 4 bits with scales in f16", "quantized-matmul", |it| {
        flat(it.fixed([1, 2048]).matmul(it.quantized([2048, 32], QuantValue::Q4F, ScaleDtype::F16)))
    }),
    family("a weight of 8 bits", "quantized-matmul", |it| {
        flat(ops::linear(
            it.fixed([70, 96]),
            it.quantized([96, 64], QuantValue::Q8F, ScaleDtype::F32),
            Some(it.fixed([64])),
        ))
    }),
    family("a kernel of one's own", "weighted-gram", |it| {
        flat(custom_kernel::weighted_gram(it.fixed([9000, 6]), it.fixed([9000, 1]))?)
    }),
    family("a maximum", "max", |it| flat(it.fixed([3, 40_000]).max_dim(1))),
    family("the place of a maximum", "argmax", |it| flat(it.fixed([700, 5]).argmax(0).float())),
    family("the greatest of a long row", "topk", |it| flat(it.fixed([2, 5003]).topk(9, 1))),
    family("a max pooling and a remainder", "", |it| {
        flat(
            module::max_pool2d(it.learnt([2, 3, 9, 8]), MaxPoolOptions::new([3, 2]).with_padding([1, 0]))
                .remainder_scalar(0.25),
        )
    }),
    family("a softmax", "softmax", |it| flat(softmax(it.learnt([37, 50]), 1))),
    family("a long log-softmax", "log-softmax", |it| flat(ops::log_softmax(it.learnt([1, 30_000]), 1))),
    family("a loss on Burn's operations", "log-softmax", |it| {
        flat(log_softmax(it.learnt([20, 33]), 1).gather(1, it.indices([20, 1], 33)))
    }),
    family("Burn's norms", "rms-norm", |it| {
        let input = it.learnt([2, 9, 48]);
        let (layer, rms) =
            (LayerNormConfig::new(48).init(&input.device()), RmsNormConfig::new(48).init(&input.device()));
        flat(rms.forward(layer.forward(input) + 0.5))
    }),
    family("a norm with a residual", "layer-norm", |it| {
        let (normed, sum) = ops::add_layer_norm(
            it.learnt([21, 64]),
            it.learnt([21, 64]),
            it.learnt([64]),
            Some(it.learnt([64])),
            1e-5,
        )?;
        flat(normed * sum)
    }),
    family("a long norm with dropout", "layer-norm", |it| {
        let [input, residual] = [(); 2].map(|()| it.learnt([1, 20_000]));
        // So small a rate drops nothing.
        let (normed, sum) =
            ops::dropout_add_layer_norm(input, 1e-12, residual, it.learnt([20_000]), Some(it.learnt([20_000])), 1e-5)?;
        flat(normed * sum)
    }),
    family("an RMS norm", "rms-norm", |it| {
        flat(ops::add_rms_norm(it.learnt([300, 16]), it.learnt([300, 16]), it.learnt([16]), 1e-5)?.0)
    }),
    family("a batch norm", "batch-norm", |it| {
        flat(ops::batch_norm(it.learnt([4, 6, 900]), it.learnt([6]), it.learnt([6]), 1e-5)?.output)
    }),
    family("a group norm", "group-norm", |it| {
        flat(ops::group_norm(it.learnt([2, 8, 30]), 2, Some((it.learnt([8]), it.learnt([8]))), 1e-5)?)
    }),
    family("a masked mean", "masked-mean", |it| {
        flat(ops::masked_mean(it.learnt([3, 20, 8]), it.padding([17, 20, 4], 20))?)
    }),
    family("a rotary embedding", "rotary", |it| {
        flat(ops::rotary(it.learnt([9, 16]), it.fixed([9, 8]), it.fixed([9, 8]), Pairing::Halves)?)
    }),
    family("a cross-entropy", "cross-entropy", |it| {
        let options = LossOptions::default().with_ignored(3).with_smoothing(0.1);
        ops::cross_entropy_with(it.learnt([5, 9000]), it.indices([5], 5), &options)
    }),
    family("a loss head", "cross-entropy", |it| {
        let (hidden, weight, bias) = (it.learnt([50, 16]), it.learnt([16, 200]), it.learnt([200]));
        ops::linear_cross_entropy_with(
            hidden,
            weight,
            Some(bias),
            it.indices([50], 6),
            &LossOptions::default().with_ignored(3),
        )
    }),
    family("a convolution", "conv", |it| {
        let options = ConvOptions::new([2, 1], [1, 1], [1, 1], 1);
        flat(module::conv2d(it.learnt([2, 4, 21, 18]), it.learnt([8, 4, 3, 3]), Some(it.learnt([8])), options))
    }),
    family("a transposed convolution", "conv-transpose", |it| {
        let options = ConvTransposeOptions::new([2], [1], [0], [1], 2);
        flat(module::conv_transpose1d(it.learnt([2, 4, 19]), it.learnt([4, 3, 4]), Some(it.learnt([6])), options))
    }),
    family("an attention on Burn's operations", "attention", |it| {
        let [query, key, value] = [(); 3].map(|()| it.fixed([2, 2, 19, 16]));
        let mask = generate_autoregressive_mask(2, 19, &query.device()).unsqueeze_dim(1);
        flat(softmax((query.matmul(key.transpose()) / 4.0).mask_fill(mask, -1e4), 3).matmul(value))
    }),
    family("an attention with a bias and padding", "attention", |it| {
        let (query, key, value) = (it.learnt([2, 4, 21, 16]), it.learnt([2, 2, 70, 16]), it.learnt([2, 2, 70, 16]));
        let mask = it.padding([70, 11], 70).unsqueeze_dims(&[1, 2]);
        flat(ops::try_attention(query, key, value, Some(mask), Some(it.learnt([1, 4, 21, 70])), Default::default())?)
    }),
    family("an attention with two masks and dropout", "attention", |it| {
        // So small a rate drops nothing.
        let mut layer = MultiHeadAttention::new(&MultiHeadAttentionConfig::new(16, 2).with_dropout(1e-12), &it.device);
        for linear in [&mut layer.query, &mut layer.key, &mut layer.value, &mut layer.output] {
            (linear.weight, linear.bias) = (Param::from_tensor(it.fixed([16, 16]) / 2.0), None);
        }
        let input = MhaInput::self_attn(it.learnt([2, 20, 16])).mask_pad(it.padding([20, 7], 20));
        flat(layer.forward(input.mask_attn(generate_autoregressive_mask(2, 20, &it.device))))
    }),
    family("an attention over packed sequences", "attention", |it| {
        let [query, key, value] = [(); 3].map(|()| it.learnt([45, 2, 8]));
        flat(ops::varlen_attention(query, key, value, &[0, 30, 31, 45], causal())?)
    }),
    family("an attention over many packed sequences", "attention", |it| {
        let ([query, key, value], offsets) =
            ([(); 3].map(|()| it.learnt([140, 8, 4])), Vec::from_iter((0..=140).step_by(4)));
        flat(ops::varlen_attention(query, key, value, &offsets, Default::default())?)
    }),
    family("an attention over a long cache", "attention", |it| {
        let mut cache = KvCache::new(3000);
        cache.append_ragged(it.fixed([2, 1, 2500, 16]), it.fixed([2, 1, 2500, 16]), &[2500, 900])?;
        cache.append(it.fixed([2, 1, 1, 16]), it.fixed([2, 1, 1, 16]))?;
        flat(cache.attend(it.fixed([2, 2, 1, 16]), causal())?)
    }),
    family("an embedding", "scatter-add", |it| flat(module::embedding(it.learnt([30, 12]), it.indices([3, 400], 30)))),
    family("a grouped product", "grouped-matmul", |it| {
        let sizes = Tensor::from_data([11, 0, 39], &it.device);
        flat(ops::try_grouped_matmul(it.learnt([50, 24]), it.learnt([3, 24, 12]), sizes)?)
    }),
    family("experts", "grouped-matmul", |it| {
        let weights = [it.learnt([4, 16, 8]), it.learnt([4, 16, 8]), it.learnt([4, 8, 16])];
        flat(ops::gated_experts(
            it.learnt([25, 16]),
            it.indices([25, 2], 4),
            it.learnt([25, 2]),
            weights,
            Activation::Silu,
        )?)
    }),
];

fn flat<const D: usize>(result: Tensor<D>) -> Result<Tensor<1>, Error> {
    Ok(result.reshape([-1]))
}

fn causal() -> AttentionModuleOptions {
    AttentionModuleOptions { is_causal: true, ..Default::default() }
}

impl Family {
    /// The result, and then the gradient of each input that learns.
    pub fn launch(&self, device: &Device) -> Result<Vec<Tensor<1>>, Error> {
        let mut inputs =
            Inputs { device: device.clone().autodiff(), random: fastrand::Rng::with_seed(1), leaves: Vec::new() };
        let result = (self.function)(&mut inputs)?;
        let gradients =
            (!inputs.leaves.is_empty()).then(|| (result.clone() * inputs.fixed(result.dims())).sum().backward());
        let each = inputs.leaves.iter().filter_map(|leaf| leaf.grad(gradients.as_ref()?));
        Ok([result].into_iter().chain(each).collect())
    }

    pub async fn values(&self, device: &Device) -> Result<Vec<Vec<f32>>, String> {
        let mut values = Vec::new();
        for tensor in self.launch(device).map_err(|error| error.to_string())? {
            values.push(tensor.into_data_async().await.map_err(|error| error.to_string())?.iter().collect());
        }
        Ok(values)
    }

    /// The same, or an error if no tile kernel ran its operation, or if Burn's ran anything that the report lists.
    pub async fn on_tiles(&self, device: &Device) -> Result<Vec<Vec<f32>>, String> {
        let calls = || {
            let report = burn_tile::report();
            let is_own = |row: &&burn_tile::Row| row.problem.split(' ').next() == Some(self.operation);
            let on_tiles: u64 =
                report.rows().iter().filter(is_own).filter(|it| it.reason.is_none()).map(|it| it.calls).sum();
            let on_burn = report.rows().iter().filter(|it| it.reason.is_some() && it.problem != "self-check");
            (on_tiles, on_burn.map(|it| it.calls).sum::<u64>())
        };
        let (before, values, after) = (calls(), self.values(device).await?, calls());
        let is_served = self.operation.is_empty() || (after.0 > before.0 && after.1 == before.1);
        is_served.then_some(values).ok_or_else(|| format!("it was left to Burn: {}", burn_tile::report()))
    }
}

/// Each tensor may be off by the drift of a long f32 sum, and a device's approximate exponential.
pub fn compare(actual: &[Vec<f32>], expected: &[Vec<f32>]) -> Result<(), String> {
    if !actual.iter().map(Vec::len).eq(expected.iter().map(Vec::len)) {
        return Err("its tensors have other sizes than the host's".into());
    }
    for (nth, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        let allowed = 1e-4 * expected.iter().fold(0.0, |most: f32, it| most.max(it.abs()));
        if let Some(at) = actual.iter().zip(expected).position(|(a, b)| a.is_nan() || (a - b).abs() > allowed) {
            return Err(format!("cell {at} of tensor {nth} is {}, and the host has {}", actual[at], expected[at]));
        }
    }
    Ok(())
}

/// The same numbers on every device.
struct Inputs {
    device: Device,
    random: fastrand::Rng,
    leaves: Vec<Tensor<1>>,
}

impl Inputs {
    fn noise(&mut self, count: usize) -> Vec<f32> {
        (0..count).map(|_| 2.0 * self.random.f32() - 1.0).collect()
    }

    fn fixed<const D: usize>(&mut self, shape: [usize; D]) -> Tensor<D> {
        Tensor::from_data(TensorData::new(self.noise(shape.iter().product()), shape), &self.device)
    }

    fn learnt<const D: usize>(&mut self, shape: [usize; D]) -> Tensor<D> {
        let leaf = self.fixed([shape.iter().product()]).require_grad();
        self.leaves.push(leaf.clone());
        leaf.reshape(Shape::new(shape))
    }

    fn indices<const D: usize>(&mut self, shape: [usize; D], below: i32) -> Tensor<D, Int> {
        let indices: Vec<i32> = (0..shape.iter().product()).map(|_: usize| self.random.i32(0..below)).collect();
        Tensor::from_data(TensorData::new(indices, shape), &self.device)
    }

    /// True from each of the `lengths` on.
    fn padding<const B: usize>(&self, lengths: [usize; B], longest: usize) -> Tensor<2, Bool> {
        let flags: Vec<bool> = lengths.iter().flat_map(|length| (0..longest).map(move |at| at >= *length)).collect();
        Tensor::from_data(TensorData::new(flags, [B, longest]), &self.device)
    }

    /// Any bits are valid codes. Each block of 32 has its own scale.
    fn quantized(&mut self, shape: [usize; 2], value: QuantValue, scale: ScaleDtype) -> Tensor<2> {
        let (scheme, cells) = (QuantScheme::default().with_value(value).per_block([32], scale), shape[0] * shape[1]);
        let mut bytes: Vec<u8> = (0..cells * scheme.size_bits_value() / 8).map(|_| self.random.u8(..)).collect();
        for size in self.noise(cells / 32).into_iter().map(f32::abs) {
            match scale {
                ScaleDtype::F16 => bytes.extend(f16::from_f32(size).to_le_bytes()),
                _ => bytes.extend(size.to_le_bytes()),
            }
        }
        let dtype = DType::QFloat(scheme);
        Tensor::from_data(TensorData::from_bytes_vec(bytes, shape, dtype), (&self.device, dtype))
    }
}
