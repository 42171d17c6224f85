//! Runs any row reduction through the tuner.

use std::sync::Arc;

use burn_cubecl::tensor::CubeTensor;
use burn_std::tensor::contiguous_strides;
use cubecl::server::Handle;

use super::checked_element;
use crate::kernels::reduce::{RowFamily, Work};
use crate::signature::Signature;
use crate::tile::{
    Class, Combiner, Element, Executor, Operand, Plan, Projection, ReductionLaunch, Refusal, RowReduction, Rows,
};
use crate::tune::{Attempt, Family, Rival, Tunable, Tuner};
use crate::{Config, Determinism, Reason};

/// Which dimensions of a shape are a row reduction's rows, and which hold each row's terms.
pub struct Axes {
    pub shape: Vec<usize>,
    pub kept: Vec<usize>,
    pub reduced: Vec<usize>,
}

impl Axes {
    pub fn new(shape: &[usize], reduced: impl IntoIterator<Item = usize>) -> Self {
        let reduced: Vec<usize> = reduced.into_iter().collect();
        Self { shape: shape.to_vec(), kept: (0..shape.len()).filter(|dim| !reduced.contains(dim)).collect(), reduced }
    }

    /// Each token's features are its terms.
    pub fn tokens(shape: &[usize]) -> Self {
        Self::new(shape, [shape.len() - 1])
    }

    /// Each feature's terms are one from each token.
    pub fn features(shape: &[usize]) -> Self {
        Self::new(shape, 0..shape.len() - 1)
    }

    pub fn dense(&self) -> Projection {
        self.project(&contiguous_strides(&self.shape))
    }

    /// A tensor of this shape, or of its trailing dimensions, which is then broadcast.
    pub fn operand(&self, tensor: &CubeTensor) -> Operand {
        let mut strides = vec![0; self.shape.len() - tensor.meta.strides().len()];
        strides.extend(tensor.meta.strides().iter());
        let element = checked_element(tensor);
        Operand::new(tensor.handle.clone(), element, self.project(&strides))
    }

    pub fn project(&self, strides: &[usize]) -> Projection {
        Projection::of_rows(&self.shape, strides, &self.kept, &self.reduced)
    }
}

/// A row reduction of Burn's tensors.
pub struct Task<'a> {
    pub tuner: &'a Tuner,
    pub name: &'static str,
    pub reduction: RowReduction,
    /// The rows and columns of the result that shows whether a plan is right.
    result: [usize; 2],
    result_element: Element,
    family: RowFamily,
    inputs: Vec<Handle>,
}

type Body<'a, R> = &'a (dyn Fn(&ReductionLaunch<'_>, &Rows) -> Result<R, Refusal> + Sync);

impl<'a> Task<'a> {
    /// A row reduction whose result has a cell for each row.
    pub fn reducing(tuner: &'a Tuner, name: &'static str, reduction: RowReduction, operands: &[&Operand]) -> Self {
        let mut reduction = reduction.reading(operands.iter().copied());
        reduction.by_position = Config::active().is_ok_and(|it| it.determinism == Determinism::BatchInvariant);
        // On a CPU, half a line does not repay the compile of its own kernel.
        if tuner.hardware.class == Class::Cpu && reduction.width < tuner.hardware.line(reduction.element) {
            reduction.width = 1;
        }
        let inputs = operands.iter().map(|it| it.buffer.clone()).collect();
        let (result, result_element) = ([1, reduction.space().n], reduction.element);
        let (combiner, adds) = (reduction.combiner, matches!(reduction.combiner, Combiner::Sums(_)));
        let family = RowFamily { combiner, work: Work::Computed, sweeps: false, adds };
        Self { tuner, name, reduction, result, result_element, family, inputs }
    }

    /// A row reduction whose result has a cell for each term. Lines run along the last dimension.
    pub fn sweeping(
        tuner: &'a Tuner,
        name: &'static str,
        combiner: Combiner,
        axes: &Axes,
        operands: &[&Operand],
    ) -> Self {
        let along_k = axes.reduced.contains(&(axes.shape.len() - 1));
        Self::sweeping_as(
            tuner,
            name,
            RowReduction::new(combiner, operands[0].element, axes.dense(), along_k),
            operands,
        )
    }

    pub fn sweeping_as(tuner: &'a Tuner, name: &'static str, reduction: RowReduction, operands: &[&Operand]) -> Self {
        let task = Self::reducing(tuner, name, reduction, operands);
        let space = task.reduction.space();
        Self { result: [space.n, space.k], family: RowFamily { sweeps: true, adds: false, ..task.family }, ..task }
    }

    pub fn with_work(self, work: Work) -> Self {
        Self { family: RowFamily { work, ..self.family }, ..self }
    }

    pub fn with_result(self, result: [usize; 2], result_element: Element) -> Self {
        Self { result, result_element, ..self }
    }

    /// Rules out an atomic merge, for sums that are not themselves the result.
    pub fn merged_in_order(self) -> Self {
        Self { family: RowFamily { adds: false, ..self.family }, ..self }
    }

    /// Names further buffers that the row reduction reads.
    pub fn with_inputs<'h>(mut self, inputs: impl IntoIterator<Item = &'h Handle>) -> Self {
        self.inputs.extend(inputs.into_iter().cloned());
        self
    }

    pub fn new_result(&self) -> Rows {
        self.tuner.rows(self.result[0], self.result[1], self.result_element)
    }

    /// Runs `body`, which fills the result that it is given. The tuner may call it many times, so it
    /// allocates whatever else it writes.
    pub fn run<R>(&self, body: Body<'_, R>) -> Result<(Handle, R), Reason> {
        self.run_as(&|launch, result| body(launch, result).map(drop), None, |attempt| {
            let result = self.new_result();
            let rest = body(&self.launch(attempt.plan)?, &result)?;
            attempt.wrote([&result.buffer])?;
            Ok((result.buffer, rest))
        })
    }

    /// Chooses a plan by timing `bare`, and has `execute` run it.
    pub fn run_as<R>(
        &self,
        bare: Body<'_, ()>,
        rival: Option<Rival<'_>>,
        mut execute: impl FnMut(&mut Attempt<'_>) -> Result<R, Refusal>,
    ) -> Result<R, Reason> {
        self.tuner.run(&Timed { task: self, bare }, Config::active()?, rival, |attempt| {
            attempt.reads(&self.inputs);
            execute(attempt)
        })
    }

    pub fn launch(&self, plan: Plan) -> Result<ReductionLaunch<'_>, Refusal> {
        ReductionLaunch::new(self.tuner, &self.reduction, plan)
    }
}

struct Timed<'a> {
    task: &'a Task<'a>,
    bare: Body<'a, ()>,
}

impl Tunable for Timed<'_> {
    fn signature(&self) -> Signature {
        self.task.family.signature(self.task.name, &self.task.reduction)
    }

    fn family(&self) -> Arc<dyn Family> {
        Arc::new(self.task.family)
    }

    fn result(&self) -> ([usize; 2], Element) {
        (self.task.result, self.task.result_element)
    }

    fn run(&self, _: &Executor, plan: Plan, result: &Rows) -> Result<(), Refusal> {
        (self.bare)(&self.task.launch(plan)?, result)
    }
}
