//! A reduction, with the element-wise operations before it and those on its result.

use burn_cubecl::tensor::CubeTensor;

use crate::Reason;
use crate::bridge::{Reduce, element, record_unplanned};
use crate::fusion::context::{Context, guarded, register, shape};
use crate::fusion::graph::{Op, Set};
use crate::fusion::guards::densify_indices;
use crate::fusion::matching::Match;
use crate::fusion::schedule::{Kernel, Running, Setting, kernel};
use crate::fusion::trace::{Epilogue, Prologue, PrologueTracer, Traced, Tracer};
use crate::kernels::reduce::{Values, ValuesLaunch};
use crate::tile::{Combiner, Pass, ReductionLaunch, Refusal, View};

pub fn rule(m: &mut Match<'_>) -> Option<Kernel> {
    let (graph, anchor, Op::Reduce(..)) = (m.graph, m.anchor, &m.anchor.op) else { return None };
    let (prologue, preceding) = prologue(m).unzip();
    m.own |= preceding.unwrap_or_default();
    let (epilogue, following) = match anchor.outputs[..] {
        [values] if graph.dtype(values).is_float() => {
            Tracer::new(m.device, graph[values].ir.clone(), prologue.as_ref().map_or(1, Prologue::bindings)).follow(m)
        }
        _ => Default::default(),
    };
    let reduction = Reduction {
        position: anchor.position,
        prologue,
        epilogue,
        preceding: preceding.unwrap_or_default(),
        following,
    };
    kernel(move |run| reduction.run(run))
}

/// The longest run of operations up to the anchor that one trace holds, if that makes the terms.
fn prologue(m: &Match<'_>) -> Option<(Prologue, Set)> {
    let (graph, position) = (m.graph, m.anchor.position);
    m.maker(m.anchor.inputs[0])?;
    let start = graph.those(graph.all() - m.free, |it| it.effort > 0 && it.position < position).end();
    let (mut tracer, mut traced) = (PrologueTracer::new(m.device), Set::default());
    for node in graph.each(m.free).filter(|it| (start..position).contains(&it.position)) {
        if node.effort == 0 && node.function().is_none() && !graph.reads(node, traced) {
            continue;
        }
        let mut is_taken = tracer.take(&node.ir);
        if !is_taken && !matches!(node.op, Op::Drop) {
            (tracer, traced) = (PrologueTracer::new(m.device), Set::default());
            is_taken = node.effort > 0 && tracer.take(&node.ir);
        }
        traced |= Set::from_iter(is_taken.then_some(node.position));
    }
    tracer.finish(m.anchor.ir.inputs().next()?).zip(m.can_run(m.own | traced).then_some(traced))
}

struct Reduction {
    position: usize,
    prologue: Option<Prologue>,
    epilogue: Option<Epilogue>,
    preceding: Set,
    following: Set,
}

impl Reduction {
    fn run(&self, run: &mut Running<'_>) -> Option<()> {
        let (setting @ Setting { graph, tuner, device }, node) = (run.setting, &run.setting.graph.nodes[self.position]);
        let (Op::Reduce(reducer, dimensions), input) = (&node.op, node.inputs[0]) else { return None };
        let (shape, dtype) = (run.shape(input).to_vec(), graph.dtype(input));
        // An empty tensor has no spots, yet the operations around it may have results that are not empty.
        let mut constants =
            self.prologue.iter().map(|it| &it.constants).chain(self.epilogue.iter().map(|it| &it.constants));
        let traces = !shape.contains(&0) && constants.all(|it| it.hold(run.context));
        let (prologue, epilogue) =
            (self.prologue.as_ref().filter(|_| traces), self.epilogue.as_ref().filter(|_| traces));
        run.apart(if traces { Set::default() } else { self.preceding });
        densify_indices(run.operations, run.context);
        // With a prologue, plans are timed on one of its inputs that is like the terms.
        let mut read = graph.each(self.preceding & run.left).flat_map(|it| it.inputs.iter().copied()).chain([input]);
        let is_alike = |it| graph.shape(it) == graph.shape(input) && graph.dtype(it) == dtype;
        let tensor = read.find_map(|it| is_alike(it).then(|| run.tensor(it))?);
        run.anchor_is_reported();
        let is_extreme_of_none =
            matches!(reducer.combiner(), Combiner::Extreme { .. }) && dimensions.iter().any(|it| shape[*it] == 0);
        if is_extreme_of_none || tensor.as_ref().is_some_and(|it| it.meta.is_tiled()) {
            let reason = if is_extreme_of_none { Reason::EmptyAxis } else { Reason::StorageTiled };
            record_unplanned(&tuner.name, reducer.name(), dtype, &[&shape], reason);
            return None;
        }
        let reduce = match prologue {
            Some(it) => Reduce::of_virtual(
                tuner,
                *reducer,
                (&shape, element(dtype, dtype).ok()?, it.work()),
                dimensions,
                tensor.as_ref(),
            ),
            None => Reduce::of_tensor(tuner, *reducer, tensor.as_ref()?, dimensions),
        };
        let reduce = reduce.with_indices(node.outputs.iter().map(|it| graph.dtype(*it)).find(|it| !it.is_float()));
        let ran = reduce.run(true, |attempt| {
            let plan = attempt.plan;
            guarded(attempt, run.operations, run.context, |context| match prologue {
                Some(prologue) => {
                    let (source, reduction) =
                        prologue.source(&reduce.task.reduction, plan.partitioning.width, device, context)?;
                    let launch = ReductionLaunch::new(tuner, &reduction, plan)?;
                    self.write::<Values<Traced>>(
                        setting,
                        (&reduce, &launch),
                        ValuesLaunch::new(source),
                        epilogue,
                        context,
                    )
                }
                None => self.write::<Values<View>>(
                    setting,
                    (&reduce, &reduce.task.launch(plan)?),
                    reduce.terms()?,
                    epilogue,
                    context,
                ),
            })
        });
        ran.ok().map(|()| run.apart(if epilogue.is_some() { Set::default() } else { self.following }))
    }

    fn write<T: Pass>(
        &self,
        Setting { graph, device, tuner }: Setting<'_>,
        (reduce, launch): (&Reduce<'_>, &ReductionLaunch<'_>),
        terms: T::RuntimeArg,
        epilogue: Option<&Epilogue>,
        context: &mut Context,
    ) -> Result<(), Refusal> {
        let (totals, indices) = reduce.totals();
        if let Some(epilogue) = epilogue {
            let lines = [launch.reduction.space().n, launch.sink_width()];
            return match epilogue.sink(lines, (&tuner.client, device), context)? {
                Some(sink) => launch.reduce::<T, _>(terms, sink, totals),
                // The prologue's results may still be wanted.
                None => launch.reduce_into_rows::<T>(terms, &reduce.task.new_result(), totals),
            };
        }
        let values = reduce.task.new_result();
        launch.reduce_into_rows::<T>(terms, &values, totals)?;
        let results = graph.nodes[self.position].ir.outputs().map(|it| {
            let buffer = indices.clone().filter(|_| !it.dtype.is_float()).unwrap_or_else(|| values.buffer.clone());
            (
                it,
                CubeTensor::new_contiguous(
                    tuner.client.clone(),
                    device.clone(),
                    shape(context, it).clone(),
                    buffer,
                    it.dtype,
                ),
            )
        });
        let results: Vec<_> = results.collect();
        register(context, results).ok_or(Refusal::Malformed("the result is not the one that Burn recorded"))
    }
}
