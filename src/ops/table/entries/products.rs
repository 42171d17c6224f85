//! Matrix products, with any weights and any kernel.

use burn::prelude::*;
use burn::tensor::activation::{gelu, silu};
use burn::tensor::module;
use burn::tensor::quantization::{QuantValue, ScaleDtype};
#[cfg(test)]
use {
    crate::bridge::{Matmul, packing},
    crate::ops::{experts::GatedExperts, gated::Gated, linear::Linear},
    burn::tensor::DType::{F32, I32},
};

use super::{BIAS, layer, like, weights};
use crate::ops;
use crate::ops::Activation::{Gelu, Relu, Silu};
use crate::ops::table::weighted_gram::WeightedGram;
use crate::ops::{BlockFormat, BlockWeight};

entries! { it, [b, m, k, n], x;
    "matmul" on "matmul" {
        small Custom "bmkn" => ops::matmul(it.learnt([b, m, k]), it.learnt([b, k, n]));
        small DropIn "mkn" => it.learnt([b, m, k]).matmul(it.learnt([1, k, n]));
        small DropIn "bmkn" => it.fixed([b, m, k]).matmul(it.fixed([b, k, n])) * it.fixed([b, m, n]);
        large "a product with a long K" => it.learnt([8, 16_384]).matmul(it.fixed([16_384, 8]));
        large "a product that any device splits" => it.fixed([1, 1 << 20]).matmul(it.fixed([1 << 20, 1]));
        large "a wide layer" => gelu(it.fixed([250, 260]).matmul(it.fixed([260, 130])) / 16.0 + it.learnt([1, 130]));
        large "a product of no terms" => it.fixed([3, 0]).matmul(it.fixed([0, 4])) + it.fixed([3, 4]);
        large "a product before more inputs than a kernel can bind" => {
            let terms: Vec<_> = (0..12).map(|_| it.fixed([9, 20])).collect();
            terms.into_iter().fold(it.fixed([9, 3000]).matmul(it.fixed([3000, 20])), |sum, term| sum * 0.5 + term)
        };
        rows Sum(BIAS) => layer(x);
        // The indices of this problem take 64 bits. The script adds the benchmark's own problems.
        bare "matmul" ["f16 1024x256x4000001 NT"] => it.multiply(it.lhs([m, k]), it.rhs([k, n]));
        bare "matmul-bias-exp" ["f16 16384x3072x768 NN", "f16 64x64x262144 TN"] => {
            let (lhs, rhs) = (it.lhs([m, k]), it.rhs([k, n]));
            crate::fusion::with_bias_and_exp(&Matmul::new(it.tuner, &lhs, &rhs).unwrap(), it.choice, &it.empty(&[1, n]))
        };
    }
    "matmul of integers" on "" {
        large "a product of integers, which is Burn's" =>
            it.indices(1200, 9).reshape([40, 30]).matmul(it.indices(600, 9).reshape([30, 20])).float();
    }
    "matmul_accumulate" on "matmul" {
        small Custom "bmkn" =>
            ops::matmul_accumulate(it.fixed([b, m, n]).autodiff(), it.learnt([b, m, k]), it.learnt([1, k, n]))?;
        // With no gradient to keep anything for, the product is added in place.
        small Custom "bmkn" => ops::matmul_accumulate(it.fixed([b, m, n]), it.fixed([b, m, k]), it.fixed([b, k, n]))?;
        // The target's gradient is the upstream one itself, which Burn reads back rightly only with the drop-in.
        small DropIn "" => ops::matmul_accumulate(it.learnt([b, m, n]), it.learnt([b, m, k]), it.learnt([1, k, n]))?;
        large "a product added to its own operand" => {
            let square = it.fixed([24, 24]);
            ops::matmul_accumulate(square.clone(), square, it.fixed([24, 24]))?
        };
    }
    "linear" on "matmul" {
        small Custom "bmkn" => ops::linear(it.learnt([b, m, k]), it.learnt([k, n]), Some(it.learnt([n])));
        small Custom "bmkn" => ops::linear_with(it.learnt([b, m, k]), it.learnt([k, n]), Some(it.learnt([n])), Silu)?;
        small DropIn "k" => module::linear(it.learnt([b, m, k]), it.learnt([k, n]), Some(it.learnt([n])));
        large "a linear op" => ops::linear_with(it.learnt([33, 70]), it.learnt([70, 20]), Some(it.learnt([20])), Gelu)?;
        rows Sum(BIAS) => ops::linear_with(x.clone(), weights(&x), Some(like(&x, [3])), Relu).unwrap(), layer(x);
        bare "linear" ["f16 4096x3072x768 NN"] =>
            it.train(Linear { activation: Gelu }, [it.empty(&[m, k]), it.empty(&[k, n]), it.empty(&[n])]);
        bare "mixed-linear" ["f16 4096x3072x768 NN"] =>
            it.train(Linear { activation: Gelu }, [it.empty(&[m, k]), it.typed(&[k, n], F32), it.typed(&[n], F32)]);
    }
    "lora_linear" on "matmul" {
        small Custom "bmkn" large "a layer with an adapter" at [2, 12, 24, 20] => {
            let adapter = [it.learnt([k, 2]), it.learnt([2, n])];
            ops::lora_linear(it.learnt([b, m, k]), it.fixed([k, n]), Some(it.learnt([n])), adapter, 0.5)?
        };
    }
    "linear of quantized weights" on "quantized-matmul" {
        large "a weight of 4 bits with scales in f16" =>
            it.fixed([1, 2048]).matmul(it.quantized([2048, 32], QuantValue::Q4F, ScaleDtype::F16));
        large "a weight of 8 bits" => {
            let (input, weight) = (it.fixed([70, 96]), it.quantized([96, 64], QuantValue::Q8F, ScaleDtype::F32));
            ops::linear(input, weight, Some(it.fixed([64])))
        };
        bare "q4-matmul" ["f16 1x14336x4096 NT"] =>
            it.multiply(it.lhs([m, k]), it.quantized_rhs([k, n], QuantValue::Q4F));
        bare "q8-matmul" ["f16 4096x4096x4096 NT"] =>
            it.multiply(it.lhs([m, k]), it.quantized_rhs([k, n], QuantValue::Q8F));
        bare "fp8-matmul" ["bf16 4096x4096x4096 NT"] => it.multiply_fp8([m, k, n], None);
        bare "fp8-matmul-in-blocks" ["bf16 4096x4096x4096 NT"] => it.multiply_fp8([m, k, n], Some([[1, 128], [128, 128]]));
    }
    "packed_linear" on "packed-matmul" {
        small Custom "bmkn" => {
            let packed = ops::pack(it.fixed([k, n]));
            ops::packed_linear(it.learnt([b, m, k]), &packed, Some(it.learnt([n])), Relu)?
        };
        large "a packed weight" =>
            ops::packed_linear(it.fixed([2, 300]), &ops::pack(it.fixed([300, 40])), Some(it.fixed([40])), Relu)?;
        rows Sum(BIAS) => {
            let packed = ops::pack_with(weights(&x), [x.dims()[1].max(1), 2]).unwrap();
            ops::packed_linear(x.clone(), &packed, Some(like(&x, [3])), Relu).unwrap()
        }, layer(x);
        bare "packed-matmul" ["f16 16x4096x4096 NN"] => {
            let packed = packing::pack(it.rhs([k, n]), [32, 32]);
            crate::machine_code::take_launches(&it.tuner.client);
            Matmul::layer(it.tuner, &it.lhs([m, k]), &packed, false, n).compute(it.choice).unwrap()
        };
    }
    "unpack" on "" {
        small Custom "kn" => ops::pack_with(it.fixed([k, n]), [3, 4])?.unpack();
    }
    "block_linear" on "quantized-matmul" {
        small Custom "bm" => {
            let input = it.learnt([b, m, 32]);
            let weight = block_weight(BlockFormat::Q5_1, [32, n], &input.device())?;
            ops::block_linear(input, &weight, Some(it.learnt([n])), Relu)?
        };
        large "one token by a weight in Q4_K" => {
            let weight = block_weight(BlockFormat::Q4K, [4096, 24], &it.device)?;
            ops::block_linear(it.learnt([1, 4096]), &weight, None, Silu)?
        };
        large "a prompt by a weight in Q6_K" => {
            let weight = block_weight(BlockFormat::Q6K, [256, 50], &it.device)?;
            ops::block_linear(it.learnt([70, 256]), &weight, Some(it.learnt([50])), Silu)?
        };
        bare "q4k-matmul" ["f16 1x14336x4096 NT", "f16 4096x4096x4096 NT"] => it.multiply_blocks([m, k, n], BlockFormat::Q4K);
        bare "q6k-matmul" ["f16 1x14336x4096 NT"] => it.multiply_blocks([m, k, n], BlockFormat::Q6K);
    }
    "gated" on "gate" {
        small Custom "bmk" large "a gate" at [2, 9, 50, 1] => ops::gated(it.learnt([b, m, k]), it.learnt([b, m, k]), Silu)?;
    }
    "gated_linear" on "gate" {
        small Custom "k" => {
            let [gate, up] = [(); 2].map(|()| (it.learnt([k, n]), Some(it.learnt([n]))));
            ops::gated_linear(it.learnt([b, k]), gate, up, Relu)?
        };
        large "a gated pair" => {
            let [gate, up] = [(); 2].map(|()| (it.learnt([40, 24]), Some(it.learnt([24]))));
            ops::gated_linear(it.learnt([3, 40]), gate, up, Silu)?
        };
    }
    "gated_linear with no gradients" on "gated-matmul" {
        small DropIn "k" => {
            let input = it.fixed([b, k]);
            input.clone().matmul(it.fixed([k, n])).abs() * input.matmul(it.fixed([k, n]))
        };
        large "layers that share an input" => {
            let (input, weights) = (it.fixed([1, 2, 64]), [(); 2].map(|()| it.fixed([64, 32])));
            let [gate, up] = weights.map(|weight| module::linear(input.clone(), weight, None));
            silu(gate) * up
        };
        bare "gated-linear" ["f16 1x14336x4096 NN"] =>
            it.infer(Gated { activation: Silu, has_biases: false }, [[m, k], [k, n], [k, n]].map(|of| it.empty(&of)));
    }
    "a recurrent cell" on "gates" {
        small DropIn "" => {
            let [input, state] = [[m, k], [m, n]].map(|shape| it.fixed(shape));
            let mut gate = || input.clone().matmul(it.fixed([k, n])) + state.clone().matmul(it.fixed([n, n]));
            gate().abs() * gate()
        };
    }
    "grouped_matmul" on "grouped-matmul" {
        small Custom "mkn" => ops::grouped_matmul(it.learnt([m, k]), it.learnt([b, k, n]), it.indices(b, 3));
        large "a grouped product" => {
            let sizes = Tensor::from_data([11, 0, 39], &it.device);
            ops::try_grouped_matmul(it.learnt([50, 24]), it.learnt([3, 24, 12]), sizes)?
        };
        rows Sum(&[0.0; 4]) => {
            let sizes = Tensor::from_data([0, x.dims()[0] as i32], &x.device());
            ops::grouped_matmul(x.clone(), like(&x, [2, x.dims()[1], 4]), sizes)
        }, x.clone().matmul(like(&x, [x.dims()[1], 4]));
    }
    "gated_experts" on "grouped-matmul" {
        small Custom "m" => {
            let (input, choices, shares) = (it.learnt([m, k]), it.indices(m, b).unsqueeze_dim(1), it.learnt([m, 1]));
            ops::gated_experts(input, choices, shares, [[b, k, n], [b, k, n], [b, n, k]].map(|of| it.learnt(of)), Silu)?
        };
        large "experts" => {
            let weights = [[4, 16, 8], [4, 16, 8], [4, 8, 16]].map(|shape| it.learnt(shape));
            let (input, choices) = (it.learnt([25, 16]), it.indices(50, 4).reshape([25, 2]));
            ops::gated_experts(input, choices, it.learnt([25, 2]), weights, Silu)?
        };
        bare "experts" ["f16 8192x2048x1024 NN"] => {
            let [gate, up, down] = [[8, k, n], [8, k, n], [8, n, k]].map(|shape| it.empty(&shape));
            let [shares, choices] = [F32, I32].map(|dtype| it.typed(&[m, 2], dtype));
            it.train(GatedExperts { activation: Silu }, [it.empty(&[m, k]), shares, gate, up, down, choices])
        };
    }
    "custom" on "weighted-gram" {
        small Custom "mkn" => ops::custom::<WeightedGram>(&[it.learnt([m, k]), it.learnt([k, 1]), it.learnt([k, n])])?;
        large "a kernel of one's own" => {
            let samples = it.fixed([9000, 6]);
            ops::custom::<WeightedGram>(&[samples.clone().transpose(), it.fixed([9000, 1]), samples])?
        };
        rows Sum(&[0.0; 3]) =>
            ops::custom::<WeightedGram>(&[x.clone(), like(&x, [x.dims()[1], 1]), weights(&x)]).unwrap(),
            (x.clone() * like(&x, [1, x.dims()[1]])).matmul(weights(&x));
    }
}

/// Every byte is below 32, so that each scale is a small finite number.
fn block_weight(format: BlockFormat, dims: [usize; 2], device: &Device) -> Result<BlockWeight, crate::Error> {
    let (mut random, count) = (fastrand::Rng::with_seed(1), dims[0] * dims[1] / format.values() * format.bytes());
    BlockWeight::new(format, dims, &Vec::from_iter((0..count).map(|_| random.u8(4..32))), device)
}
