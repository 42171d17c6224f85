//! Reductions, softmaxes, norms and losses.

use burn::nn::{LayerNormConfig, RmsNormConfig};
use burn::prelude::*;
use burn::tensor::activation::{log_softmax, relu, softmax};
use burn::tensor::module;
#[cfg(test)]
use {
    crate::bridge::{Reduce, norm::Kind, top_k::top_k},
    crate::kernels::reduce::Reducer,
    crate::ops::{loss::CrossEntropy, norm::Normalise, softmax::Softmax},
    burn::tensor::DType::I32,
};

use super::{like, weights};
use crate::ops::{self, LossOptions};

entries! { it, [b, m, k, n], x;
    "sum" on "sum" {
        small DropIn "bmn" => it.learnt([b, m, n]).sum_dim(1);
        small DropIn "bmn" => (it.fixed([b, m, n]) * it.fixed([b, m, n])).sum_dim(2);
        large "a sum between more inputs than a kernel can bind" => {
            let before: Vec<_> = (0..10).map(|_| it.fixed([2, 20_000])).collect();
            let after: Vec<_> = (0..10).map(|_| it.fixed([2, 1])).collect();
            let sum = before.into_iter().reduce(|sum, term| sum * 0.5 + term).expect("there are ten").sum_dim(1);
            after.into_iter().fold(sum, |sum, term| sum * 0.9 + term)
        };
        rows Sum(&[1.0]) => relu((x * 2.0).sum_dim(1) + 1.0);
        bare "sum" ["f32 64x1x1048576 NN"] =>
            Reduce::of_tensor(it.tuner, Reducer::Sum, &it.lhs([m, k]), &[1]).compute().unwrap();
    }
    "mean" on "mean" {
        small DropIn "" => it.learnt([b, m, n]).mean();
        rows Row => x.mean_dim(1);
    }
    "max" on "max" {
        small DropIn "bm" large "a maximum" at [1, 3, 1, 40_000] => it.fixed([b, m, n]).max_dim(2);
        rows Row => x.max_dim(1);
    }
    "argmin" on "argmin" {
        small DropIn "" => it.fixed([b, m, n]).argmin(1).float();
    }
    "argmax" on "argmax" {
        large "the place of a maximum" => it.fixed([700, 5]).argmax(0).float();
    }
    "topk" on "topk" {
        large "the greatest of a long row" => it.fixed([2, 5003]).topk(9, 1);
        // Only a long row goes through the row reduction.
        rows Row => Tensor::cat(vec![x.clone(), x.narrow(1, 0, 1).repeat_dim(1, 64)], 1).topk(1, 1), x.max_dim(1);
        bare "topk" ["f16 8x40x128256 NN"] => top_k(it.tuner, &it.lhs([m, k]), 1, n, I32).unwrap();
    }
    "masked_mean" on "masked-mean" {
        small Custom "bmn" => ops::masked_mean(it.learnt([b, m, n]), it.fixed([b, m]).greater_scalar(0.3))?;
        small Custom "" => ops::varlen_mean(it.learnt([m, n]), &[0, 1, m])?;
        large "a masked mean" => ops::masked_mean(it.learnt([3, 20, 8]), it.padding([17, 20, 4], 20))?;
        rows Row =>
            ops::masked_mean(x.clone().unsqueeze_dim(2), like(&x, x.dims()).lower_scalar(0)).unwrap(), x.mean_dim(1);
    }
    "softmax" on "softmax" {
        small Custom "bmn" => ops::softmax(it.learnt([b, m, n]), 2);
        small DropIn "bm" => softmax(it.learnt([b, m, n]) / 8.0, 2);
        large "a softmax" => softmax(it.learnt([37, 50]), 1);
        rows Row => softmax(x / 4.0, 1);
        bare "softmax" ["f32 4096x1x1024 NN"] => it.train(Softmax { dim: 1, log: false }, [it.empty(&[m, k])]);
    }
    "log_softmax" on "log-softmax" {
        small Custom "bmn" => ops::log_softmax(it.learnt([b, m, n]), 1);
        large "a long log-softmax" => ops::log_softmax(it.learnt([1, 30_000]), 1);
        large "a loss on Burn's operations" => {
            let (logits, targets) = (it.learnt([20, 33]), it.indices(20, 33).unsqueeze_dim(1));
            log_softmax(logits, 1).gather(1, targets)
        };
        rows Row => ops::log_softmax(x, 1), log_softmax(x, 1);
    }
    "a row scaled by its mean" on "sum-and-sweep" {
        rows Row => x.clone() * (x / 64.0).mean_dim(1);
    }
    "layer_norm" on "layer-norm" {
        small Custom "bmn" => ops::layer_norm(it.learnt([b, m, n]), it.learnt([n]), Some(it.learnt([n])), 1e-2);
        small Custom "bmn" =>
            ops::add_layer_norm(it.learnt([b, m, n]), it.learnt([b, m, n]), it.learnt([n]), None, 1e-2)?.1;
        small DropIn "bm" => module::layer_norm(it.fixed([b, m, n]), it.fixed([n]), Some(it.fixed([n])), 1e-2);
        large "a norm with a residual" => {
            let [input, residual] = [(); 2].map(|()| it.learnt([21, 64]));
            let (normed, sum) = ops::add_layer_norm(input, residual, it.learnt([64]), Some(it.learnt([64])), 1e-5)?;
            normed * sum
        };
        large "a long norm with dropout" => {
            let [input, residual] = [(); 2].map(|()| it.learnt([1, 20_000]));
            let [gamma, beta] = [(); 2].map(|()| it.learnt([20_000]));
            // So small a rate drops nothing.
            let (normed, sum) = ops::dropout_add_layer_norm(input, 1e-12, residual, gamma, Some(beta), 1e-5)?;
            normed * sum
        };
        rows Row =>
            ops::layer_norm(x.clone(), like(&x, [x.dims()[1]]), None, 1e-5), rms_norm(x.clone() - x.mean_dim(1));
        bare "layer-norm" ["f16 4096x1x768 NN"] =>
            it.train(Normalise::new(Kind::Layer, 1e-5), [it.empty(&[m, k]), it.empty(&[k]), it.empty(&[k])]);
    }
    "rms_norm" on "rms-norm" {
        small Custom "bmn" => ops::add_rms_norm(it.learnt([b, m, n]), it.learnt([b, m, n]), it.learnt([n]), 1e-2)?.0;
        large "an RMS norm" => ops::add_rms_norm(it.learnt([300, 16]), it.learnt([300, 16]), it.learnt([16]), 1e-5)?.0;
        large "Burn's norms" => {
            let (layer, rms) = (LayerNormConfig::new(48).init(&it.device), RmsNormConfig::new(48).init(&it.device));
            rms.forward(layer.forward(it.learnt([2, 9, 48])) + 0.5)
        };
        rows Row => ops::rms_norm(x.clone(), like(&x, [x.dims()[1]]), 1e-5), rms_norm(x);
    }
    "batch_norm" on "batch-norm" {
        small Custom "" => {
            let (input, gamma) = (it.learnt([b, k, n]), it.learnt([k]));
            with_residual(ops::batch_norm(input.clone(), gamma.clone(), gamma, 1e-2)?.output, input)
        };
        large "a batch norm" => ops::batch_norm(it.learnt([4, 6, 900]), it.learnt([6]), it.learnt([6]), 1e-5)?.output;
    }
    "group_norm" on "group-norm" {
        small Custom "b" => {
            let (input, gamma) = (it.learnt([b, k, n]), it.learnt([k]));
            with_residual(ops::group_norm(input.clone(), 2, Some((gamma.clone(), gamma)), 1e-2)?, input)
        };
        large "a group norm" =>
            ops::group_norm(it.learnt([2, 8, 30]), 2, Some((it.learnt([8]), it.learnt([8]))), 1e-5)?;
        rows Row =>
            ops::group_norm(x, 1, None, 1e-5).unwrap(),
            rms_norm(x.clone() - x.clone().mean_dim(1)) / like(&x, [1, x.dims()[1]]);
        bare "group-norm" ["f16 32768x32x256 NN"] => {
            let images = it.images(m.div_ceil(32 * 32), k, 32);
            it.train(Normalise::new(Kind::Groups(n), 1e-5), [images, it.empty(&[k]), it.empty(&[k])])
        };
    }
    "cross_entropy" on "cross-entropy" {
        small Custom "m" => ops::cross_entropy_with(it.learnt([m, n]), it.indices(m, n), &smoothed())?;
        large "a cross-entropy" => ops::cross_entropy_with(it.learnt([5, 9000]), it.indices(5, 5), &smoothed())?;
        rows All => ops::cross_entropy(x.clone(), labels(&x)).unsqueeze(), cross_entropy(x);
        bare "cross-entropy" ["f32 2048x1x50257 NN"] =>
            it.train(CrossEntropy { smoothing: 0.0, ignores: false }, [it.empty(&[m, k]), it.typed(&[m], I32)]);
    }
    "linear_cross_entropy" on "cross-entropy" {
        small Custom "mk" => {
            let (hidden, weight, bias) = (it.learnt([m, k]), it.learnt([k, n]), it.learnt([n]));
            ops::linear_cross_entropy_with(hidden, weight, Some(bias), it.indices(m, n), &smoothed())?
        };
        small Custom "mk" => {
            let (hidden, shards) = (it.learnt([m, k]), [it.learnt([k, n]), it.learnt([k, 4])]);
            ops::sharded_linear_cross_entropy(hidden, &shards, it.indices(m, n + 4), &smoothed())?
        };
        large "a loss head" => {
            let (hidden, weight, bias) = (it.learnt([50, 16]), it.learnt([16, 200]), it.learnt([200]));
            let options = LossOptions::default().with_ignored(3);
            ops::linear_cross_entropy_with(hidden, weight, Some(bias), it.indices(50, 6), &options)?
        };
        rows All =>
            ops::linear_cross_entropy(x.clone(), weights(&x), labels(&x)).unsqueeze(),
            cross_entropy(x.clone().matmul(weights(&x)));
    }
}

fn rms_norm(x: Tensor<2>) -> Tensor<2> {
    x.clone() / (x.clone().square().mean_dim(1) + 1e-5).sqrt() * like(&x, [1, x.dims()[1]])
}

/// Without the residual, some layouts would leave a norm's gradient nothing but rounding. A custom op adds it, because
/// Burn's own addition misreads some windows unless the drop-in is installed.
fn with_residual(normed: Tensor<3>, input: Tensor<3>) -> Tensor<3> {
    let gamma = Tensor::ones([normed.dims()[2]], (&normed.device(), normed.dtype()));
    ops::add_rms_norm(normed, input, gamma, 1e-2).expect("the two have one shape").1
}

fn smoothed() -> LossOptions {
    LossOptions::default().with_smoothing(0.1).with_ignored(3)
}

fn cross_entropy(logits: Tensor<2>) -> Tensor<2> {
    -log_softmax(logits.clone(), 1).gather(1, labels(&logits).unsqueeze_dim(1)).mean_dim(0)
}

fn labels(x: &Tensor<2>) -> Tensor<1, Int> {
    let rows = x.dims()[0];
    Tensor::from_data(TensorData::new((0..rows as i32).map(|row| row % 3).collect(), [rows]), &x.device())
}
