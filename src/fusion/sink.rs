//! A traced epilogue as a kernel's sink.

use burn_cubecl_fusion::CubeFusionHandle;
use burn_cubecl_fusion::engine::codegen::ir::{
    FuseArg, FuseBlockConfig, GlobalArgs, GlobalArgsLaunch, multi_block_variables_init,
};
use burn_cubecl_fusion::engine::codegen::kernel::{fuse_on_write, init_locals};
use burn_cubecl_fusion::engine::launch::FuseTraceLauncher;
use burn_cubecl_fusion::engine::launch::runner::{TraceRunner, Vectorization, VectorizationAxis, VectorizationHandle};
use burn_cubecl_fusion::engine::launch::vectorization::Vect;
use burn_cubecl_fusion::engine::trace::TraceError;
use burn_fusion::stream::Context;
use burn_ir::TensorIr;
use cubecl::prelude::*;

use super::epilogue::Epilogue;
use super::trace::{Lines, choose_lines, unify, widest_line};
use crate::tile::{Element, EpilogueSource, Line, ReadOnly, Refusal, Sink, SinkArg, Width, rounded};

impl Epilogue {
    /// Runs `producer` with this epilogue in its last pass, and registers the epilogue's results.
    pub fn run(
        &self,
        producer: &impl EpilogueSource,
        device: &cubecl::Device,
        context: &mut Context<CubeFusionHandle>,
    ) -> Result<(), Refusal> {
        let runner = Runner { producer, epilogue: self, widest: producer.width().min(widest_line(&self.trace)) };
        match FuseTraceLauncher::new(&self.trace, &runner).launch(&device.client(), device, context) {
            Ok(_) => Ok(()),
            Err(TraceError::RunnerError(refusal)) => Err(refusal),
            Err(TraceError::ReferenceNotFound) => Err(Refusal::Launch("the epilogue has no layout".into())),
        }
    }
}

struct Runner<'a, P> {
    producer: &'a P,
    epilogue: &'a Epilogue,
    widest: usize,
}

impl<P: EpilogueSource> Vectorization for Runner<'_, P> {
    /// Burn's own choice, among the widths that the kernel can write.
    fn vectorization<'a>(
        &self,
        context: &Context<CubeFusionHandle>,
        lines: &mut Lines,
        inputs: impl Iterator<Item = VectorizationHandle<'a>>,
        outputs: impl Iterator<Item = &'a TensorIr>,
        _: impl Iterator<Item = (&'a TensorIr, &'a TensorIr, bool)>,
        _: impl Iterator<Item = (&'a TensorIr, &'a TensorIr, bool, &'a (usize, usize))>,
        widths: &[VectorSize],
        _: VectorSize,
        axis: VectorizationAxis,
    ) {
        let writable = |width: &usize| *width <= self.widest && self.producer.columns().is_multiple_of(*width);
        let widths: Vec<usize> = widths.iter().copied().filter(writable).collect();
        choose_lines(context, lines, inputs, outputs, &widths, axis);
        unify(lines, lines.values().map(Vect::vector_size).fold(1, usize::max));
    }
}

impl<P: EpilogueSource> TraceRunner for Runner<'_, P> {
    type Error = Refusal;

    fn run<'a>(
        &'a self,
        _: &'a Client,
        inputs: GlobalArgsLaunch,
        outputs: GlobalArgsLaunch,
        configs: &'a [FuseBlockConfig],
    ) -> Result<(), Refusal> {
        let config = configs[0].clone();
        let (width, pitch) = (config.width, self.producer.columns());
        Refusal::unless_within("elements in the epilogue's vectors", width, self.producer.width())?;
        let address = inputs.required_address_type().max(outputs.required_address_type());
        let sink = FusedLaunch::new(inputs, outputs, config, self.epilogue.sum.clone(), self.epilogue.element);
        self.producer.store(SinkArg::<Fused> { sink, stored: Element::F32.stored(), width, pitch, address })
    }
}

#[derive(CubeType, CubeLaunch)]
pub struct Fused {
    inputs: ReadOnly<GlobalArgs>,
    outputs: GlobalArgs,
    #[cube(comptime)]
    config: FuseBlockConfig,
    #[cube(comptime)]
    sum: FuseArg,
    #[cube(comptime)]
    element: Element,
}

#[cube]
impl Sink for Fused {
    fn write(sink: &mut Self, index: usize, line: Line) {
        let config = comptime![sink.config.clone()];
        let sum = comptime![sink.sum.clone()];
        let mut values = Registry::<FuseArg, Line>::new();
        values.insert(comptime![sum.clone()], rounded::<Width>(line, comptime![sink.element]));
        multi_block_variables_init(&config, &mut sink.outputs.variables);
        let mut locals = init_locals(&sink.inputs.inner, &mut sink.outputs, &config);
        fuse_on_write::<f32, Width>(
            &sink.inputs.inner,
            &mut sink.outputs,
            &mut locals,
            index,
            values,
            comptime![vec![sum]],
            &config,
        );
    }
}
