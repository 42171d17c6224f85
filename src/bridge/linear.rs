use burn::backend::DType;
use burn_cubecl::tensor::CubeTensor;

use super::rows::{Axes, Task};
use super::{Choice, Matmul, bias_row, dense_tensor, element};
use crate::Reason;
use crate::kernels::activation::*;
use crate::kernels::reduce::{Reducer, Values, ValuesLaunch};
use crate::tile::{Combiner, Producer, RowReduction, Rows, Totals};
use crate::tune::Tuner;

/// `activation(product + bias)`, and with `keep` what the activation was given.
pub fn forward(
    matmul: &Matmul<'_>,
    bias: Option<&CubeTensor>,
    activation: Activation,
    keep: bool,
) -> Result<Vec<CubeTensor>, Reason> {
    let tuner = matmul.tuner;
    let (space, element) = (matmul.product.space, matmul.product.result);
    let bias = bias.map(bias_row);
    let buffers = matmul.run(Choice::Tile, |launch, attempt| {
        let new = || tuner.rows(space.m, space.n, element);
        let (output, before) = (new(), keep.then(new));
        let most = bias.as_ref().map_or(launch.width(), |bias| bias.width(launch.width()));
        let bindings = 1 + before.iter().chain(&bias).count();
        let sink = output.sink::<Activate>(most, bindings, &tuner.hardware, |width| {
            let before = before.as_ref().map(Rows::argument).into();
            let bias = Bias::argument(bias.as_ref());
            ActivateLaunch::new(output.argument(), before, bias, space.n / width, activation)
        })?;
        attempt.reads(bias.iter().map(|it| &it.buffer));
        launch.store(sink)?;
        attempt.wrote([&output.buffer])?;
        Ok([output].into_iter().chain(before))
    })?;
    Ok(buffers.map(|rows| matmul.tensor(rows.buffer)).collect())
}

/// The bias's gradient as `dtype`, and the gradient before the activation.
pub fn bias_and_activation_gradients(
    tuner: &Tuner,
    [before, gradient]: [&CubeTensor; 2],
    activation: Activation,
    dtype: DType,
) -> Result<(CubeTensor, CubeTensor), Reason> {
    let axes = Axes::features(before.meta.shape());
    let [x, dy] = [before, gradient].map(|it| axes.operand(it));
    let reduction = RowReduction::new(Reducer::Sum.combiner(), x.element, axes.dense(), false);
    let space = reduction.space();
    let task = Task::reducing(tuner, "activation-backward", reduction, &[&x, &dy]);
    let (sums, result) = task.with_result([1, space.n], element(dtype, dtype)?).run(&|launch, sums| {
        let result = tuner.rows(space.k, space.n, x.element);
        let source = ActivationBackwardLaunch::new(x.view(), dy.view(), result.dense_argument(), activation);
        launch.reduce_into_rows::<Values<ActivationBackward>>(ValuesLaunch::new(source), sums, Totals::default())?;
        Ok(result.buffer)
    })?;
    Ok((dense_tensor(before, [space.n], sums, dtype), dense_tensor(before, axes.shape, result, before.dtype)))
}

/// The gradient before the activation alone.
pub fn activation_gradient(
    tuner: &Tuner,
    [before, gradient]: [&CubeTensor; 2],
    activation: Activation,
) -> Result<CubeTensor, Reason> {
    let axes = Axes::new(before.meta.shape(), 0..before.meta.rank());
    let [x, dy] = [before, gradient].map(|it| axes.operand(it));
    let (result, ()) =
        Task::sweeping(tuner, "activation-gradient", Combiner::Sums(0), &axes, &[&x, &dy]).run(&|launch, result| {
            let sweep = ActivationBackwardLaunch::new(x.view(), dy.view(), result.dense_argument(), activation);
            launch.run::<(), (), ActivationBackward>((), (), sweep)
        })?;
    Ok(dense_tensor(before, axes.shape, result, before.dtype))
}

/// The exact gradient of `gelu` on Burn's kernels, for a type that tile kernels lack.
pub fn gelu_gradient_on_burn(input: &CubeTensor, upstream: &CubeTensor) -> CubeTensor {
    use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

    use burn::backend::ops::FloatTensorOps;
    type B = burn_cubecl::CubeBackend;
    let scaled = B::float_mul_scalar(input.clone(), FRAC_1_SQRT_2.into());
    let bell = B::float_exp(B::float_neg(B::float_mul(scaled.clone(), scaled.clone())));
    let slope = B::float_mul_scalar(B::float_mul(scaled.clone(), bell), FRAC_2_SQRT_PI.into());
    let twice = B::float_add_scalar(B::float_add(B::float_erf(scaled), slope), 1.0.into());
    B::float_mul(B::float_mul_scalar(twice, 0.5.into()), upstream.clone())
}
