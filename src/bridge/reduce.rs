//! Reductions of Burn's tensors.

use std::cmp::Reverse;

use burn::backend::cubecl::dtype_to_elem_type;
use burn::backend::ops::FloatTensorOps;
use burn::backend::{DType, IntDType};
use burn_cubecl::CubeBackend;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use cubecl::server::Handle;

use super::rows::{Axes, Task};
use super::{dense_tensor, element};
use crate::Reason;
use crate::kernels::reduce::{Reducer, Values, ValuesLaunch, Work};
use crate::tile::{Element, MarksLaunch, Operand, ReductionLaunch, Refusal, RowReduction, Rows, Totals, View};
use crate::tune::{self, Attempt, Tuner};

pub struct Reduce<'a> {
    pub task: Task<'a>,
    reducer: Reducer,
    dimensions: Vec<usize>,
    /// The input, or for one that is computed as it is read, a tensor like it to time plans on.
    sample: Option<(&'a CubeTensor, Operand)>,
    index_type: Option<DType>,
}

impl<'a> Reduce<'a> {
    pub fn of_tensor(tuner: &'a Tuner, reducer: Reducer, input: &'a CubeTensor, dimensions: &[usize]) -> Self {
        // Terms may come in any order, so they come in that of memory.
        let mut reduced = dimensions.to_vec();
        reduced.sort_by_key(|&dim| Reverse(input.meta.strides()[dim]));
        let operand = Axes::new(input.meta.shape(), reduced).operand(input);
        let layout = operand.projection.clone();
        let reduction =
            RowReduction::new(reducer.combiner(), operand.element, layout, operand.projection.runs_along_k());
        let task = Task::reducing(tuner, reducer.name(), reduction, &[&operand]).with_work(Work::Read);
        Self { task, reducer, dimensions: dimensions.to_vec(), sample: Some((input, operand)), index_type: None }
    }

    /// A reduction whose source is addressed in row-major order, as Burn's fused traces are.
    pub fn of_virtual(
        tuner: &'a Tuner,
        reducer: Reducer,
        (shape, element, work): (&[usize], Element, Work),
        dimensions: &[usize],
        sample: Option<&'a CubeTensor>,
    ) -> Self {
        let axes = Axes::new(shape, (0..shape.len()).filter(|dim| dimensions.contains(dim)));
        let reduction = RowReduction::new(reducer.combiner(), element, axes.dense(), axes.dense().runs_along_k());
        let sample = sample.map(|tensor| (tensor, axes.operand(tensor)));
        let operands: Vec<&Operand> = sample.iter().map(|(_, operand)| operand).collect();
        let task = Task::reducing(tuner, reducer.name(), reduction, &operands).with_work(work);
        Self { task, reducer, dimensions: dimensions.to_vec(), sample, index_type: None }
    }

    pub fn with_indices(self, index_type: Option<DType>) -> Self {
        Self { index_type, ..self }
    }

    /// The terms of a reduction [of a tensor](Self::of_tensor).
    pub fn terms(&self) -> Result<ValuesLaunch<View>, Refusal> {
        let (_, operand) = self.sample.as_ref().ok_or(Refusal::Malformed("there is no tensor to time"))?;
        Ok(ValuesLaunch::new(operand.view()))
    }

    /// What a launch does besides writing values, and the buffer of any indices.
    pub fn totals(&self) -> (Totals, Option<Handle>) {
        let rows = self.task.reduction.space().n;
        let allocate = |dtype: DType| self.task.tuner.client.empty((rows.max(1) * dtype.size()).next_multiple_of(16));
        let indices = self.index_type.map(allocate);
        let marks = indices.clone().zip(self.index_type).map(|(buffer, dtype)| {
            // SAFETY: the buffer was just allocated for this many.
            MarksLaunch::new((dtype_to_elem_type(dtype), 1), unsafe { BufferArg::from_raw_parts(buffer, rows) })
        });
        (Totals { mean: self.reducer == Reducer::Mean, marks }, indices)
    }

    /// Has `execute` run the chosen plan, and others if that one fails. With `rivalled`, the tuner
    /// may prefer Burn's kernel.
    pub fn run<R>(
        &self,
        rivalled: bool,
        execute: impl FnMut(&mut Attempt<'_>) -> Result<R, Refusal>,
    ) -> Result<R, Reason> {
        let on_burn = |_: &Rows| {
            let (tensor, _) = self.sample.as_ref().ok_or(Refusal::Malformed("there is no tensor to time"))?;
            self.on_burn((*tensor).clone());
            Ok(())
        };
        self.task.run_as(
            &|launch, result| self.bare(launch, result),
            tune::rival(&on_burn).filter(|_| rivalled),
            execute,
        )
    }

    /// The values of a reduction of a tensor, in the order of the kept dimensions.
    pub fn compute(&self) -> Result<Handle, Reason> {
        Ok(self.task.run(&|launch, result| self.bare(launch, result))?.0)
    }

    fn bare(&self, launch: &ReductionLaunch<'_>, result: &Rows) -> Result<(), Refusal> {
        launch.reduce_into_rows::<Values<View>>(self.terms()?, result, self.totals().0)
    }

    fn on_burn(&self, input: CubeTensor) -> CubeTensor {
        type B = CubeBackend;
        let is_whole = self.dimensions.len() == input.meta.shape().rank();
        let each =
            |reduce: fn(CubeTensor, usize) -> CubeTensor| self.dimensions.iter().copied().fold(input.clone(), reduce);
        match self.reducer {
            Reducer::Sum if is_whole => B::float_sum(input),
            Reducer::Mean if is_whole => B::float_mean(input),
            Reducer::Product if is_whole => B::float_prod(input),
            Reducer::Max if is_whole => B::float_max(input),
            Reducer::Min if is_whole => B::float_min(input),
            Reducer::Sum => B::float_sum_dims(input, &self.dimensions),
            Reducer::Mean => each(B::float_mean_dim),
            Reducer::Product => each(B::float_prod_dim),
            Reducer::Max | Reducer::TopK => each(B::float_max_dim),
            Reducer::Min => each(B::float_min_dim),
            Reducer::ArgMax => each(|input, dim| B::float_argmax(input, dim, IntDType::I32)),
            Reducer::ArgMin => each(|input, dim| B::float_argmin(input, dim, IntDType::I32)),
        }
    }
}

/// The sum of a layer's gradient over all but its channels, as `dtype`.
pub fn bias_gradient(
    tuner: &Tuner,
    gradient: &CubeTensor,
    channels: usize,
    dtype: DType,
) -> Result<CubeTensor, Reason> {
    let others: Vec<usize> = (0..gradient.meta.shape().rank()).filter(|dim| *dim != channels).collect();
    let (mut sum, count) = (Reduce::of_tensor(tuner, Reducer::Sum, gradient, &others), gradient.meta.shape()[channels]);
    sum.task = sum.task.with_result([1, count], element(dtype, dtype)?);
    Ok(dense_tensor(gradient, [count], sum.compute()?, dtype))
}
