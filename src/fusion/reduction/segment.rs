//! Runs what the fuser found, now that sizes and strides are known.

use std::ops::Range;
use std::sync::Arc;

use burn_cubecl::CubeDevice;
use burn_cubecl::tensor::CubeTensor;
use burn_ir::OperationIr;
use derive_new::new;

use super::Reduction;
use super::prologue::{Prologue, Traced};
use crate::Reason;
use crate::bridge::{Reduce, element, record_unplanned};
use crate::fusion::context::{guarded, peek, register, shape};
use crate::fusion::epilogue::Epilogue;
use crate::fusion::replay::Replays;
use crate::fusion::segment::{self, Context, Fallback};
use crate::fusion::trace::densify_indices;
use crate::kernels::reduce::{Values, ValuesLaunch};
use crate::tile::{Combiner, Pass, ReductionLaunch, Refusal, View};
use crate::tune::Tuner;

#[derive(new)]
pub struct Segment {
    #[new(value = "Tuner::of(&device.client())")]
    tuner: Arc<Tuner>,
    device: CubeDevice,
    operations: Vec<OperationIr>,
    position: usize,
    reduction: Reduction,
    /// Without one, the operations before the reduction run first, on Burn.
    prologue: Option<Prologue>,
    epilogue: Option<Epilogue>,
    #[new(default)]
    replays: Replays,
}

impl Segment {
    fn replay(&mut self, positions: Range<usize>, context: &mut Context, fallback: Fallback<'_>) {
        self.replays.run(&self.device, &self.operations, positions.collect(), context, fallback);
    }

    /// Leaves the context as it was if it declines. `traces` tells whether to use the two.
    fn run_on_tiles(&self, traces: bool, context: &mut Context) -> Result<(), Reason> {
        let Reduction { reducer, input, dimensions, indices, .. } = &self.reduction;
        let shape = shape(context, input).clone();
        let unserved = |reason: Reason| {
            record_unplanned(&self.tuner.name, reducer.name(), input.dtype, &[&shape], reason.clone());
            reason
        };
        if matches!(reducer.combiner(), Combiner::Extreme { .. }) && dimensions.iter().any(|&dim| shape[dim] == 0) {
            return Err(unserved(Reason::EmptyAxis));
        }
        let (prologue, epilogue) =
            (self.prologue.as_ref().filter(|_| traces), self.epilogue.as_ref().filter(|_| traces));
        let tensor = match prologue {
            Some(_) => self.like_input(context),
            None => peek(context, input),
        };
        let reduce = match (prologue, &tensor) {
            (_, Some(tensor)) if tensor.meta.is_tiled() => return Err(unserved(Reason::StorageTiled)),
            (Some(prologue), sample) => {
                let element = element(input.dtype, input.dtype).map_err(unserved)?;
                let terms = (&shape[..], element, prologue.work());
                Reduce::of_virtual(&self.tuner, *reducer, terms, dimensions, sample.as_ref())
            }
            (None, Some(tensor)) => Reduce::of_tensor(&self.tuner, *reducer, tensor, dimensions),
            (None, None) => return Err(Reason::MissingTensor),
        };
        let reduce = reduce.with_indices(indices.as_ref().map(|it| it.dtype));
        reduce.run(true, |attempt| {
            let plan = attempt.plan;
            guarded(attempt, &self.operations, context, |context| match prologue {
                Some(prologue) => {
                    let width = plan.partitioning.width;
                    let (source, reduction) = prologue.source(&reduce.task.reduction, width, &self.device, context)?;
                    let launch = ReductionLaunch::new(&self.tuner, &reduction, plan)?;
                    self.write::<Values<Traced>>(&reduce, &launch, ValuesLaunch::new(source), epilogue, context)
                }
                None => {
                    let launch = reduce.task.launch(plan)?;
                    self.write::<Values<View>>(&reduce, &launch, reduce.terms()?, epilogue, context)
                }
            })
        })
    }

    /// One of the prologue's inputs with the shape and type of what it makes.
    fn like_input(&self, context: &Context) -> Option<CubeTensor> {
        let input = &self.reduction.input;
        let read = self.operations[..self.position].iter().flat_map(OperationIr::inputs);
        read.filter(|it| it.shape == input.shape && it.dtype == input.dtype).find_map(|it| peek(context, it))
    }

    fn write<T: Pass>(
        &self,
        reduce: &Reduce<'_>,
        launch: &ReductionLaunch<'_>,
        terms: T::RuntimeArg,
        epilogue: Option<&Epilogue>,
        context: &mut Context,
    ) -> Result<(), Refusal> {
        let (totals, indices) = reduce.totals();
        if let Some(epilogue) = epilogue {
            let lines = [launch.reduction.space().n, launch.sink_width()];
            return match epilogue.sink(lines, (&self.tuner.client, &self.device), context)? {
                Some(sink) => launch.reduce::<T, _>(terms, sink, totals),
                // The prologue's results may still be wanted.
                None => launch.reduce_into_rows::<T>(terms, &reduce.task.new_result(), totals),
            };
        }
        let values = reduce.task.new_result();
        launch.reduce_into_rows::<T>(terms, &values, totals)?;
        let results =
            [self.reduction.values.as_ref().zip(Some(values.buffer)), self.reduction.indices.as_ref().zip(indices)];
        let dense = |(name, buffer)| {
            let (client, device, extents) = (self.tuner.client.clone(), self.device.clone(), shape(context, name));
            (name, CubeTensor::new_contiguous(client, device, extents.clone(), buffer, name.dtype))
        };
        let results: Vec<_> = results.into_iter().flatten().map(dense).collect();
        register(context, results).ok_or(Refusal::Malformed("the result is not the one that Burn recorded"))
    }
}

impl segment::Segment for Segment {
    fn len(&self) -> usize {
        self.operations.len()
    }

    fn max_relative_shape_id(&self) -> Option<usize> {
        let traces = self.prologue.iter().map(|it| &it.trace).chain(self.epilogue.iter().map(|it| &it.trace));
        traces.filter_map(|trace| trace.max_relative_shape_id()).max()
    }

    fn run(&mut self, context: &mut Context, fallback: Fallback<'_>) {
        densify_indices(&self.operations, context);
        // An empty tensor has no spots, yet the operations around it may have results that are not empty.
        let traces = shape(context, &self.reduction.input).num_elements() > 0
            && self.prologue.iter().all(|it| it.constants.hold(context))
            && self.epilogue.iter().all(|it| it.constants.hold(context));
        let first = if traces && self.prologue.is_some() { 0 } else { self.position };
        self.replay(0..first, context, fallback);
        match self.run_on_tiles(traces, context) {
            Ok(()) if traces => {}
            Ok(()) => self.replay(self.position + 1..self.operations.len(), context, fallback),
            Err(_) => self.replay(first..self.operations.len(), context, fallback),
        }
    }
}
