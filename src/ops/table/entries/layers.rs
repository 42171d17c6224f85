//! Convolutions, pooling, scatters, and what stays on Burn's kernels.

use burn::prelude::*;
use burn::tensor::activation::gelu;
use burn::tensor::ops::{ConvOptions, ConvTransposeOptions, InterpolateMode, InterpolateOptions, MaxPoolOptions};
use burn::tensor::{DType, IndexingUpdateOp, module};
#[cfg(test)]
use {
    crate::bridge::{element_wise, max_pool::max_pool, resizing::resizing_gradient, scatter::scatter_add},
    crate::kernels::{convolution::Geometry, element_wise::Function, max_pool::Windows, resizing::Filter},
    crate::ops::convolution::Convolve,
};

use super::{BIAS, like, weights};
use crate::ops;

entries! { it, [b, m, k, n], x;
    "conv" on "conv" {
        small Custom "b" => ops::conv1d(it.learnt([b, m, n]), it.learnt([k, m, 2]), Some(it.learnt([k])), strided())?;
        small DropIn "b" => module::conv1d(it.learnt([b, m, n]), it.learnt([k, m, 2]), Some(it.learnt([k])), strided());
        small Custom "b" =>
            ops::conv2d(it.learnt([b, 4, m, n]), it.learnt([k, 2, 2, 2]), Some(it.learnt([k])), grouped())?;
        small DropIn "b" =>
            module::conv2d(it.learnt([b, 4, m, n]), it.learnt([k, 2, 2, 2]), Some(it.learnt([k])), grouped());
        large "a convolution" => {
            let options = ConvOptions::new([2, 1], [1, 1], [1, 1], 1);
            module::conv2d(it.learnt([2, 4, 21, 18]), it.learnt([8, 4, 3, 3]), Some(it.learnt([8])), options)
        };
        small DropIn "b" large "a convolution with an epilogue" at [2, 9, 8, 7] => {
            let output = module::conv2d(it.fixed([b, 4, m, n]), it.fixed([k, 2, 2, 2]), Some(it.fixed([k])), grouped());
            (output * it.fixed([1, k, 1, 1])).abs() + it.fixed([b, k, m + 1, n - 1])
        };
        rows Sum(BIAS) => {
            let (filters, bias) = (weights(&x).transpose().unsqueeze_dim(2), like(&x, [3]));
            module::conv1d(x.unsqueeze_dim(2), filters, Some(bias), ConvOptions::new([1], [0], [1], 1)).squeeze_dim(2)
        };
        // Every other term meets no tap, so the input's gradient takes two launches, of which one reads nothing.
        rows Row => {
            let ([rows, terms], options) = (x.dims(), ConvOptions::new([2], [0], [1], 1));
            let output = module::conv1d(x.clone().unsqueeze_dim(1), like(&x, [1, 1, 1]), None, options);
            output.reshape(Shape::new([rows, terms.div_ceil(2)]))
        };
        bare "conv" ["f16 32768x128x128 NN"] => {
            let op = Convolve { rank: 4, geometry: Geometry::new([1, 1], [(1, 1); 2], [1, 1], 1) };
            it.train(op, [it.images(m.div_ceil(32 * 32), k, 32), it.images(n, k, 3), it.empty(&[n])])
        };
    }
    "conv_transpose" on "conv-transpose" {
        small DropIn "" => {
            let options = ConvTransposeOptions::new([2], [1], [1], [1], 1);
            module::conv_transpose1d(it.learnt([b, m, n]), it.learnt([m, k, 3]), Some(it.learnt([k])), options)
        };
        large "a transposed convolution" => {
            let options = ConvTransposeOptions::new([2], [1], [0], [1], 2);
            module::conv_transpose1d(it.learnt([2, 4, 19]), it.learnt([4, 3, 4]), Some(it.learnt([6])), options)
        };
    }
    "select_assign" on "scatter-add" {
        small DropIn "" =>
            it.fixed([b, m, n]).select_assign(1, it.indices(k, m), it.fixed([b, k, n]), IndexingUpdateOp::Add);
        large "an embedding" => module::embedding(it.learnt([30, 12]), it.indices(1200, 30).reshape([3, 400]));
        bare "scatter-add" ["f32 32768x30522x384 NN"] => {
            let (indices, values) = (it.typed(&[m], DType::I32), it.empty(&[m, k]));
            scatter_add(it.tuner, (it.empty(&[n, k]), true), 0, [&indices, &values]).unwrap()
        };
    }
    "max_pool2d and remainder" on "" {
        large "a max pooling and a remainder" => {
            let options = MaxPoolOptions::new([3, 2]).with_padding([1, 0]);
            module::max_pool2d(it.learnt([2, 3, 9, 8]), options).remainder_scalar(0.25)
        };
        bare "max-pool" ["f16 32768x1x64 NN"] => {
            let (count, windows) = (m.div_ceil(32 * 32), [Windows { taps: 3, stride: 2, padding: 1, dilation: 1 }; 2]);
            max_pool(it.tuner, &it.images(count, k, 32), windows, &[count, k, 16, 16], Some(DType::I32)).unwrap()
        };
        bare "remainder" ["f32 4096x1x1024 NN"] =>
            element_wise::apply(it.tuner, Function::Remainder, [&it.lhs([m, k]); 2], &[m, k]).unwrap();
    }
    "interpolate" on "" {
        small DropIn "" large "a bilinear resizing" at [2, 9, 3, 7] => {
            let options = InterpolateOptions::new(InterpolateMode::Bilinear).with_output_size([2 * m - 1, 4 * n - 3]);
            module::interpolate(it.learnt([b, k, m, n]), options)
        };
        bare "resizing-gradient" ["f16 32768x1x64 NN"] => {
            let count = m.div_ceil(32 * 32);
            resizing_gradient(it.tuner, &it.images(count, k, 32), &[count, k, 16, 16], (Filter::Cubic, false)).unwrap()
        };
    }
    "tril" on "" {
        small DropIn "" large "a causal mask" at [2, 33, 1, 40] => it.fixed([b, m, n]).tril(1);
    }
    "gelu" on "" {
        small DropIn "bmn" => gelu(it.learnt([b, m, n]));
    }
    "Burn's own kernels" on "" {
        small Burn "" => it.fixed([b, m, n]);
        small Burn "" => (it.fixed([b, 18]) + 1.0).unfold::<3, _>(1, n, 4);
        small Burn "" => it.fixed([b, m, n]) * it.fixed([b, m, n]) + 1.0;
        small Burn "" => it.fixed([b, m, n]).sin();
        small Burn "" => it.fixed([b, m, n]).reshape([b * m, n]);
        small Burn "" => it.fixed([b, m, n]).cast(DType::F16);
        small Burn "" => Tensor::cat(vec![it.fixed([b, m, n]), it.fixed([b, k, n])], 1);
        small Burn "" => it.fixed([b, m, n]).slice(s![.., 1.., ..4]);
        small Burn "" => it.fixed([b, m, n]).flip([1]);
        small Burn "" => it.fixed([b, m, n]).cumsum(2);
        small Burn "" => it.fixed([b, m, n]).slice_assign(s![.., 1.., ..k], it.fixed([b, m - 1, k]));
    }
}

fn grouped() -> ConvOptions<2> {
    ConvOptions::new([1, 1], [1, 0], [1, 1], 2)
}

fn strided() -> ConvOptions<1> {
    ConvOptions::new([2], [1], [1], 1)
}
