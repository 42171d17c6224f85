//! Programs that hand a tensor to each of Burn's operations.

use burn::backend::ops::ModuleOps;
use burn::backend::{Dispatch, DispatchTensor, DispatchTensorKind};
use burn::prelude::*;
use burn::tensor::IndexingUpdateOp::Add;
use burn::tensor::activation::{log_softmax, softmax};
use burn::tensor::ops::{
    AvgPoolOptions, ConvOptions, ConvTransposeOptions, DeformConvOptions, GridSampleOptions, InterpolateMode,
    InterpolateOptions, MaxPoolOptions, PadMode,
};
use burn::tensor::quantization::QuantScheme;
use burn::tensor::{DType, Slice, module};
use burn_cubecl::CubeBackend;
use burn_cubecl::tensor::CubeTensor;
use burn_fusion::Fusion;
use burn_fusion::custom::OperationFn;
use burn_fusion::stream::StreamId;
use burn_ir::{CustomOpIr, HandleContainer, OperationIr, OperationOutput, TensorIr};

use super::producers::{SHAPE, values};
use crate::reference::Host;

pub struct Consumer<T> {
    pub text: &'static str,
    /// How many axes it is tried along.
    pub axes: usize,
    pub read: fn(T, usize) -> TensorData,
}

/// Those after `along` take each axis in turn.
macro_rules! consumers {
    ($x:ident: $kind:ty => $($whole:expr;)* $(, along $axis:ident => $($along:expr;)+)?) => {
        &[
            $(Consumer { text: stringify!($whole), axes: 1, read: |$x: $kind, _| $whole.into_data() },)*
            $($(Consumer { text: stringify!($along), axes: 4, read: |$x: $kind, $axis| $along.into_data() },)+)?
        ]
    };
}

macro_rules! of_any_kind {
    ($kind:ty) => {
        consumers! { x: $kind =>
            x;
            x.reshape([12, 40]);
            x.reshape([3, 4, 40]);
            x.permute([2, 0, 3, 1]);
            x.unsqueeze_dim::<5>(1).expand([3, 2, 4, 5, 8]);
            x.clone().equal(x.flip([3]));
            x.clone().mask_where(flags(&x.device()), x.flip([0]));
            x.clone().flip([0]).mask_where(flags(&x.device()), x);
            x.clone().all();
            x.clone().any();
            , along axis =>
            x.swap_dims(axis, (axis + 1) % 4);
            x.flip([axis]);
            x.unfold::<5, _>(axis, 2, 1);
            x.narrow(axis, 0, 2);
            x.slice_dim(axis, 1..);
            x.slice_dim(axis, Slice::new(0, None, -2));
            x.clone().slice_assign(first_two(axis), x.flip([axis]).narrow(axis, 0, 2));
            Tensor::cat(vec![x.clone().flip([3]), x.clone()], axis).slice_assign(SHAPE.map(|it| 0..it), x);
            x.clone().select(axis, Tensor::from_data([2, 0, 2], &x.device()));
            x.clone().gather(axis, indices(axis, &x.device()));
            Tensor::cat(vec![x.clone(), x], axis);
            Tensor::cat(vec![x.clone(), x.narrow(axis, 1, 1)], axis);
            x.narrow(axis, 0, 1).repeat_dim(axis, 3);
            x.repeat_dim(axis, 2);
        }
    };
}

macro_rules! of_numbers {
    ($kind:ty, $middle:expr) => {
        consumers! { x: $kind =>
            x.clone() + x.flip([0]);
            x.clone() - x.flip([0]);
            x.clone() * x.flip([0]);
            x.clone().flip([0]) / x.add_scalar(1);
            x.clone().remainder(x.flip([0]) + 1);
            x.remainder_scalar($middle);
            x + 2;
            x - 2;
            x * 2;
            x / 2;
            x.abs();
            (x.clone() * 3 - x.flip([1])).abs() + 1;
            x.equal_scalar($middle);
            x.clone().greater(x.flip([0]));
            x.clone().greater_equal(x.flip([0]));
            x.clone().lower(x.flip([0]));
            x.clone().lower_equal(x.flip([0]));
            x.greater_scalar($middle);
            x.greater_equal_scalar($middle);
            x.lower_scalar($middle);
            x.lower_equal_scalar($middle);
            x.clamp($middle, $middle + $middle);
            x.clone().mask_fill(flags(&x.device()), 7);
            x.clone().powi(x.ones_like() * 2);
            x.powi_scalar(3);
            x.pad([(1, 2), (2, 1)], PadMode::Constant(7.0));
            x.pad([(1, 2), (2, 1)], PadMode::Reflect);
            x.clone().gather_nd::<2, 3>(Tensor::from_data([[2, 1], [0, 3]], &x.device()));
            x.clone().scatter_nd(Tensor::<2, Int>::from_data([[2], [0]], &x.device()), x.narrow(0, 1, 2), Add);
            , along axis =>
            x.clone().scatter(axis, indices(axis, &x.device()), x, Add);
            x.clone().select_assign(axis, Tensor::<1, Int>::arange(0..SHAPE[axis] as i64, &x.device()) / 2, x, Add);
            x.cumsum(axis);
            x.cummin(axis);
            x.cummax(axis);
            x.topk(2, axis);
            x.argtopk(2, axis);
            x.topk_with_indices(3, axis).1;
            x.sum_dim(axis);
            x.argmax(axis);
            x.max_abs_dim(axis);
        }
    };
}

pub const ON_FLOATS: [&[Consumer<Tensor<4>>]; 4] = [
    of_any_kind!(Tensor<4>),
    of_numbers!(Tensor<4>, 0.5),
    consumers! { x: Tensor<4> =>
        x.exp(); x.log(); x.log1p(); x.erf(); x.sqrt(); x.recip(); x.powf_scalar(1.5);
        x.sin(); x.cos(); x.tan(); x.sinh(); x.cosh(); x.tanh(); x.asin(); x.acos(); x.atan(); x.asinh(); x.atanh();
        (x + 1).acosh();
        x.round();
        (x * 8).floor();
        (x * 8).ceil();
        (x * 8).trunc();
        (x * 64).int();
        x.cast(DType::F16);
        x.is_nan();
        x.is_inf();
        x.clone().atan2(x.flip([0]));
        x.clone().powf(x.flip([0]));
        x.clone().hypot(x.flip([0]));
        x.clone().cross(x.flip([1]), 0);
        x.quantize_dynamic(&QuantScheme::default()).dequantize();
        as_if_dense(x);
        x.sum(); x.mean(); x.max(); x.min(); x.max_abs();
        (x / 64 + 1).prod();
        x.sum_dims(&[0, 2]);
        x.clone().matmul(x.transpose());
        x.clone().transpose().matmul(values([3, 4, 5, 8], &x.device())) * x.narrow(2, 0, 1);
        module::attention(x.clone(), x.clone(), x, None, None, Default::default());
        , along axis =>
        x.cumprod(axis);
        x.mean_dim(axis);
        x.prod_dim(axis);
        x.max_dim(axis);
        x.min_dim(axis);
        x.argmin(axis);
        x.max_dim_with_indices(axis).1;
        x.min_dim_with_indices(axis).0;
        (x * 2).sum_dim(axis) + 1;
        softmax(x, axis);
        x.greater_scalar(0.3).all_dim(axis);
        x.greater_scalar(0.7).any_dim(axis);
    },
    consumers! { x: Tensor<4> =>
        convolved(line(x));
        convolved(x);
        convolved(volume(x));
        module::conv_transpose1d(line(x.clone()), values([4, 2, 2], &x.device()), None, transposed());
        module::conv_transpose2d(x.clone(), values([4, 2, 2, 2], &x.device()), None, transposed());
        module::conv_transpose3d(volume(x.clone()), values([4, 2, 1, 2, 2], &x.device()), None, transposed());
        with_gradient(line(x), |it| module::avg_pool1d(it, AvgPoolOptions::new([3]).with_stride([2])));
        with_gradient(x, |it| module::avg_pool2d(it, AvgPoolOptions::new([3, 2]).with_padding([1, 0])));
        with_gradient(line(x), |it| module::adaptive_avg_pool1d(it, 7));
        with_gradient(x, |it| module::adaptive_avg_pool2d(it, [2, 3]));
        with_gradient(volume(x), |it| module::adaptive_avg_pool3d(it, [1, 2, 3]));
        module::max_pool1d(line(x), MaxPoolOptions::new([3]));
        module::max_pool2d(x, MaxPoolOptions::new([3, 2]));
        with_gradient(line(x), |it| module::max_pool1d(it, MaxPoolOptions::new([3])));
        with_gradient(x, |it| module::max_pool2d(it, MaxPoolOptions::new([3, 2])));
        module::interpolate(x, InterpolateOptions::new(InterpolateMode::Bilinear).with_output_size([7, 11]));
        as_gradient(x, |x, it| Dispatch::avg_pool2d_backward(x, it, [3; 2], [1; 2], [1; 2], true, false));
        as_gradient(x, Dispatch::adaptive_avg_pool2d_backward);
        as_gradient(x, |x, it| {
            Dispatch::interpolate_backward(x, it, [5, 8], InterpolateOptions::new(InterpolateMode::Nearest))
        });
        as_gradient(x, |x, it| {
            let indices = Dispatch::max_pool2d_with_indices(x.clone(), [3; 2], [1; 2], [1; 2], [1; 2], false, DType::I32.into());
            Dispatch::max_pool2d_with_indices_backward(x, [3; 2], [1; 2], [1; 2], [1; 2], false, it, indices.indices).x_grad
        });
        x.clone().grid_sample_2d(x.narrow(3, 0, 2), GridSampleOptions::default());
        aligned(line(x));
        // The CPU backend's gradient is wrong where scores tie.
        with_gradient(line(x), |it| aligned(log_softmax(it.clone() + values(it.dims(), &it.device()), 2)));
        with_gradient(x, deformed);
    },
];

pub const ON_INTEGERS: [&[Consumer<Tensor<4, Int>>]; 3] = [
    of_any_kind!(Tensor<4, Int>),
    of_numbers!(Tensor<4, Int>, 20),
    consumers! { x: Tensor<4, Int> =>
        x.float();
        x.clone().matmul(x.transpose());
        x.clone().bitwise_and(x.flip([0]));
        x.clone().bitwise_or(x.flip([0]));
        x.clone().bitwise_xor(x.flip([0]));
        x.clone().bitwise_left_shift(x / 16);
        x.clone().bitwise_right_shift(x / 16);
        x.bitwise_not();
        x.bitwise_and_scalar(6);
        x.bitwise_or_scalar(6);
        x.bitwise_xor_scalar(6);
        x.bitwise_left_shift_scalar(2);
        x.bitwise_right_shift_scalar(2);
        values([3, 4, 5, 80], &x.device()).gather(3, x);
        values([3, 4, 5, 80], &x.device()).scatter(3, x.clone(), values(SHAPE, &x.device()), Add);
    },
];

pub const ON_FLAGS: [&[Consumer<Tensor<4, Bool>>]; 2] = [
    of_any_kind!(Tensor<4, Bool>),
    consumers! { x: Tensor<4, Bool> =>
        x.float();
        x.int();
        x.bool_not();
        x.clone().bool_and(x.flip([0]));
        x.clone().bool_or(x.flip([0]));
        values(SHAPE, &x.device()).mask_fill(x, 7);
        , along axis =>
        x.all_dim(axis);
        x.any_dim(axis);
    },
];

fn flags(device: &Device) -> Tensor<4, Bool> {
    Tensor::from_data(TensorData::new((0..480).map(|at| at % 3 == 0).collect(), SHAPE), device)
}

fn indices(axis: usize, device: &Device) -> Tensor<4, Int> {
    Tensor::from_data(TensorData::new((0..480).map(|at| (at * 7 / 5 % SHAPE[axis]) as i32).collect(), SHAPE), device)
}

fn first_two(axis: usize) -> [std::ops::Range<usize>; 4] {
    std::array::from_fn(|dim| 0..if dim == axis { 2 } else { SHAPE[dim] })
}

fn line(x: Tensor<4>) -> Tensor<3> {
    x.flatten(2, 3)
}

fn volume(x: Tensor<4>) -> Tensor<5> {
    x.unsqueeze_dim(2)
}

fn transposed<const N: usize>() -> ConvTransposeOptions<N> {
    ConvTransposeOptions::new([1; N], [0; N], [0; N], [1; N], 1)
}

fn joined(parts: impl IntoIterator<Item = Host<1>>) -> Tensor<1> {
    let all: Vec<f64> = parts.into_iter().flat_map(|it| it.values).collect();
    Host { shape: [all.len()], values: all }.upload_as(DType::F32, &Device::flex())
}

/// The result, and then the gradient of `x`.
fn with_gradient<const D: usize, const E: usize>(x: Tensor<D>, function: fn(Tensor<D>) -> Tensor<E>) -> Tensor<1> {
    let x = x.autodiff().require_grad();
    let result = function(x.clone());
    let all = (result.clone() * values(result.dims(), &x.device())).backward();
    joined([Host::read(result).flat(), Host::read(x.grad(&all).unwrap()).flat()])
}

/// Autodiff hands down only gradients that it has computed, so the backward operation is called directly.
fn as_gradient(x: Tensor<4>, backward: fn(DispatchTensor, DispatchTensor) -> DispatchTensor) -> Tensor<4> {
    Tensor::from_dispatch(backward(x.clone().into_dispatch(), x.into_dispatch()))
}

/// The output and the three gradients, with `x` as both the input and the output's gradient.
fn convolved<const D: usize>(x: Tensor<D>) -> Tensor<1> {
    let weight = values(std::array::from_fn::<_, D, _>(|dim| if dim < 2 { 4 } else { 1 }), &x.device()).into_dispatch();
    let (bias, x) = (values([4], &x.device()).into_dispatch(), x.into_dispatch());
    macro_rules! all {
        ($sides:literal: $output:ident, $of_input:ident, $of_weight:ident, $of_bias:ident) => {{
            let options = || ConvOptions::new([1; $sides], [0; $sides], [1; $sides], 1);
            let whole = [
                Dispatch::$output(x.clone(), weight.clone(), None, options()),
                Dispatch::$of_input(x.clone(), weight.clone(), x.clone(), options()),
                Dispatch::$of_weight(x.clone(), weight, x.clone(), options()),
            ];
            let of_bias = Host::read(Tensor::from_dispatch(Dispatch::$of_bias(x.clone(), bias, x)));
            joined(whole.map(|it| Host::read(Tensor::<D>::from_dispatch(it)).flat()).into_iter().chain([of_bias]))
        }};
    }
    match D {
        3 => all!(1: conv1d, conv1d_x_backward, conv1d_weight_backward, conv1d_bias_backward),
        4 => all!(2: conv2d, conv2d_x_backward, conv2d_weight_backward, conv2d_bias_backward),
        _ => all!(3: conv3d, conv3d_x_backward, conv3d_weight_backward, conv3d_bias_backward),
    }
}

fn aligned(scores: Tensor<3>) -> Tensor<1> {
    let device = scores.device();
    let targets = Tensor::from_data([[1, 2], [3, 1], [7, 9], [2, 5]], &device);
    let [frames, labels] = [[3; 4], [2; 4]].map(|it| Tensor::from_data(it, &device));
    module::ctc_loss(scores, targets, frames, labels, 0)
}

fn deformed(x: Tensor<4>) -> Tensor<4> {
    let (offsets, weight) = (values([3, 2, 5, 8], &x.device()), values([1, 4, 1, 1], &x.device()));
    module::deform_conv2d(x, offsets, weight, None, None, DeformConvOptions::new([1; 2], [0; 2], [1; 2], 1, 1))
}

/// A user's own operation, which takes its operand for row-major without looking at the strides.
fn as_if_dense(x: Tensor<4>) -> Tensor<4> {
    let DispatchTensorKind::Cube(queued) = x.clone().into_dispatch().kind else { return x };
    let (client, input) = (queued.clone().float().client.clone(), queued.float().into_ir());
    let output = TensorIr::uninit(client.create_empty_handle(), input.shape.clone(), input.dtype);
    let (inputs, outputs) = (vec![input.clone()], vec![output.clone()]);
    let operation = OperationFn(move |handles: &mut HandleContainer<_>| {
        let CubeTensor { client, device, handle, dtype, .. } = handles.get_float_tensor::<CubeBackend>(&input);
        let dense = CubeTensor::new_contiguous(client, device, SHAPE.into(), handle, dtype);
        handles.register_float_tensor::<CubeBackend>(&output.id, dense);
        Ok(())
    });
    let description =
        OperationIr::Custom(CustomOpIr { id: "as if dense".into(), inputs, outputs, scalars: Vec::new() });
    Tensor::from_primitive::<Fusion<CubeBackend>>(client.register(StreamId::current(), description, operation).output())
}
