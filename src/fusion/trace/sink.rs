//! A traced epilogue as a kernel's sink.

use burn_cubecl::CubeDevice;
use burn_cubecl_fusion::engine::codegen::ir::{FuseArg, FuseBlockConfig, GlobalArgs, multi_block_variables_init};
use burn_cubecl_fusion::engine::codegen::kernel::{fuse_on_write, init_locals};
use cubecl::prelude::*;

use super::Epilogue;
use super::binder::{Bound, bind};
use crate::fusion::context::Context;
use crate::tile::{Element, Line, ReadOnly, Refusal, Sink, SinkArg, Width, rounded};

impl Epilogue {
    /// Registers its results, and gives the sink that fills them from rows of `columns`, in lines of at most `widest`.
    /// There is none if all its results have been dropped.
    pub fn sink(
        &self,
        [columns, widest]: [usize; 2],
        on: (&Client, &CubeDevice),
        context: &mut Context,
    ) -> Result<Option<SinkArg<Fused>>, Refusal> {
        let bound = bind(&self.trace, 1 << (columns | widest).trailing_zeros(), None, on, context)?;
        let Some(Bound { inputs, outputs, config, address }) = bound else { return Ok(None) };
        Refusal::unless_within("elements in the epilogue's vectors", config.width, widest)?;
        let bindings = inputs.tensors.values.len() + outputs.tensors.values.len();
        let (width, sink) = (config.width, FusedLaunch::new(inputs, outputs, config, self.sum.clone(), self.element));
        Ok(Some(SinkArg { sink, stored: Element::F32.stored(), width, pitch: columns, address, bindings }))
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
        let inputs = &sink.inputs.inner;
        fuse_on_write::<f32, Width>(
            inputs,
            &mut sink.outputs,
            &mut locals,
            index,
            values,
            comptime![vec![sum]],
            &config,
        );
    }
}
