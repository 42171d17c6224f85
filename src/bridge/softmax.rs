use burn_cubecl::tensor::CubeTensor;

use super::dense_tensor;
use super::rows::{Axes, Task};
use crate::kernels::softmax::*;
use crate::tile::Combiner;
use crate::tune::{Declined, Tuner};

pub fn forward(tuner: &Tuner, input: &CubeTensor, dim: usize, log: bool) -> Result<CubeTensor, Declined> {
    let axes = Axes::new(input.meta.shape(), [dim]);
    let x = axes.operand(input);
    let name = if log { "log-softmax" } else { "softmax" };
    let task = Task::sweeping(tuner, name, Combiner::Exponentials { weighed: false }, &axes, &[&x]);
    let (output, ()) = task.run(&|launch, output| {
        let sweep = SoftmaxLaunch::new(x.view(), output.dense_argument(), log);
        launch.run::<Exponentials, (), Softmax>(ExponentialsLaunch::new(x.view()), (), sweep)
    })?;
    Ok(dense_tensor(input, axes.shape, output, input.dtype))
}

pub fn backward(
    tuner: &Tuner,
    output: &CubeTensor,
    gradient: &CubeTensor,
    dim: usize,
    log: bool,
) -> Result<CubeTensor, Declined> {
    let axes = Axes::new(output.meta.shape(), [dim]);
    let (y, dy) = (axes.operand(output), axes.operand(gradient));
    let name = if log { "log-softmax-backward" } else { "softmax-backward" };
    let (result, ()) = Task::sweeping(tuner, name, Combiner::Sums(1), &axes, &[&y, &dy]).run(&|launch, result| {
        let sweep = SoftmaxGradientLaunch::new(y.view(), dy.view(), result.dense_argument(), log);
        launch.run::<SoftmaxGradientSum, (), SoftmaxGradient>(
            SoftmaxGradientSumLaunch::new(y.view(), dy.view(), log),
            (),
            sweep,
        )
    })?;
    Ok(dense_tensor(output, axes.shape, result, output.dtype))
}
