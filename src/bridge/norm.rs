use burn::backend::DType;
use burn_cubecl::tensor::CubeTensor;

use super::layout::dense;
use super::rows::{Axes, Task};
use super::{dense_tensor, whole_buffer};
use crate::Reason;
use crate::kernels::norm::*;
use crate::tile::{Combiner, Element, Operand, RowReduction, Rows, Totals};
use crate::tune::Tuner;

#[derive(Clone, Copy, Debug)]
pub struct Norm {
    /// Layer norm if so, and RMS norm if not.
    pub centred: bool,
    pub epsilon: f32,
}

/// The result, with a residual its sum with the input, and the statistics.
pub fn forward(
    tuner: &Tuner,
    norm: Norm,
    (input, residual): (&CubeTensor, Option<&CubeTensor>),
    (gamma, beta): (&CubeTensor, Option<&CubeTensor>),
) -> Result<Vec<CubeTensor>, Reason> {
    let axes = Axes::tokens(input.meta.shape());
    let [x, gamma] = [input, gamma].map(|it| axes.operand(it));
    let [residual, beta] = [residual, beta].map(|it| it.map(|it| axes.operand(it)));
    let operands: Vec<&Operand> = [&x, &gamma].into_iter().chain(&residual).chain(&beta).collect();
    let (name, combiner) =
        if norm.centred { ("layer-norm", Combiner::Moments) } else { ("rms-norm", Combiner::Sums(1)) };
    let task = Task::sweeping(tuner, name, combiner, &axes, &operands);
    let space = task.reduction.space();

    let (output, (statistics, sum)) = task.run(&|launch, output| {
        let statistics = tuner.rows(space.n, STATISTICS, Element::F32);
        let sum = residual.as_ref().map(|_| task.new_result());
        let summed = || SummedLaunch::new(x.view(), residual.as_ref().map(Operand::view).into(), x.element);
        let spread = || SpreadLaunch::new(space.k as f32, norm.epsilon);
        let (beta, kept) = (beta.as_ref().map(Operand::view).into(), sum.as_ref().map(Rows::dense_argument).into());
        let sweep = NormaliseLaunch::new(summed(), gamma.view(), beta, output.dense_argument(), kept, spread());
        let keep = KeepStatisticsLaunch::new(statistics.argument(), spread());
        launch.run::<Summed, KeepStatistics, Normalise>(summed(), keep, sweep)?;
        Ok((statistics.buffer, sum.map(|it| it.buffer)))
    })?;
    let like_input = |buffer| dense_tensor(input, axes.shape.clone(), buffer, input.dtype);
    let statistics = dense_tensor(input, [space.n, STATISTICS], statistics, DType::F32);
    Ok([output].into_iter().chain(sum).map(like_input).chain([statistics]).collect())
}

pub fn input_gradient(
    tuner: &Tuner,
    centred: bool,
    [input, gradient, statistics, gamma]: [&CubeTensor; 4],
    of_sum: Option<&CubeTensor>,
) -> Result<CubeTensor, Reason> {
    let axes = Axes::tokens(input.meta.shape());
    let statistics = &dense(statistics.clone());
    let [x, dy, gamma] = [input, gradient, gamma].map(|it| axes.operand(it));
    let of_sum = of_sum.map(|it| axes.operand(it));
    let operands: Vec<&Operand> = [&x, &dy, &gamma].into_iter().chain(&of_sum).collect();
    let name = if centred { "layer-norm-backward" } else { "rms-norm-backward" };
    let task = Task::sweeping(tuner, name, Combiner::Sums(1 + usize::from(centred)), &axes, &operands);
    let (result, ()) = task.with_inputs([&statistics.handle]).run(&|launch, result| {
        let saved = || SavedLaunch::new(x.view(), dy.view(), whole_buffer(statistics));
        let features = launch.reduction.space().k as f32;
        let of_sum = of_sum.as_ref().map(Operand::view).into();
        let sweep = InputGradientLaunch::new(saved(), gamma.view(), of_sum, result.dense_argument(), features);
        launch.run::<NormGradientSums, (), InputGradient>(NormGradientSumsLaunch::new(saved(), gamma.view()), (), sweep)
    })?;
    Ok(dense_tensor(input, axes.shape, result, input.dtype))
}

/// The gradients of gamma and beta, as the two rows of one tensor.
pub fn parameter_gradients(
    tuner: &Tuner,
    [input, gradient, statistics]: [&CubeTensor; 3],
) -> Result<CubeTensor, Reason> {
    let axes = Axes::features(input.meta.shape());
    let statistics = &dense(statistics.clone());
    let [x, dy] = [input, gradient].map(|it| axes.operand(it));
    let reduction = RowReduction::new(Combiner::Sums(2), x.element, axes.dense(), false);
    let features = reduction.space().n;
    let task = Task::reducing(tuner, "norm-parameters", reduction, &[&x, &dy]).with_result([2, features], x.element);
    let (result, ()) = task.with_inputs([&statistics.handle]).run(&|launch, result| {
        let terms = ParameterGradientsLaunch::new(SavedLaunch::new(x.view(), dy.view(), whole_buffer(statistics)));
        launch.reduce_into_rows::<ParameterGradients>(terms, result, Totals::default())
    })?;
    Ok(dense_tensor(input, [2, features], result, input.dtype))
}
