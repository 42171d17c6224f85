//! The element-wise operations before a reduction, traced by Burn's own engine, as a kernel's source.

use burn::backend::DType;
use burn_cubecl::CubeDevice;
use burn_cubecl_fusion::engine::codegen::ir::{
    FuseArg, FuseBlockConfig, FuseOp, GlobalArgs, multi_block_variables_init,
};
use burn_cubecl_fusion::engine::codegen::kernel::{fuse_on_read, init_locals};
use burn_cubecl_fusion::engine::fuser::TraceOperationFuser;
use burn_cubecl_fusion::engine::settings::{FuseSettings, RefLayoutSetting};
use burn_cubecl_fusion::engine::trace::FuseTrace;
use burn_fusion::OperationFuser;
use burn_ir::{OperationIr, TensorId, TensorIr};
use cubecl::prelude::*;

use super::binder::{Bound, bind};
use crate::bridge::element;
use crate::fusion::context::Context;
use crate::fusion::guards::{Constants, halved_first, is_arithmetic, is_traceable};
use crate::kernels::reduce::Work;
use crate::tile::{Element, Held, Lanes, ReadOnly, Refusal, RowReduction, Spot, TermSource, Terms, rounded};

pub struct PrologueTracer {
    fuser: TraceOperationFuser,
    operations: Vec<OperationIr>,
}

impl PrologueTracer {
    pub fn new(device: &CubeDevice) -> Self {
        // The kernel itself binds its values and its indices.
        const OURS: u32 = 2;
        let bindings = device.client().properties().hardware.max_bindings.saturating_sub(OURS);
        Self { fuser: TraceOperationFuser::new(bindings, settings()), operations: Vec::new() }
    }

    /// Adds `operation` to the trace if it can be.
    pub fn take(&mut self, operation: &OperationIr) -> bool {
        let fits = is_traceable(operation, &self.operations) && self.fuser.can_fuse(operation);
        if fits {
            self.fuser.fuse(operation);
            self.operations.push(operation.clone());
        }
        fits
    }

    /// The trace as the source of `input`, if it makes that tensor and nothing larger.
    pub fn finish(&self, input: &TensorIr) -> Option<Prologue> {
        let maker = self.operations.iter().find(|it| it.outputs().any(|made| made.id == input.id))?;
        if self.operations.iter().flat_map(OperationIr::inputs).any(|it| matches!(it.dtype, DType::QFloat(_))) {
            return None;
        }
        let rounding = element(input.dtype, input.dtype).ok().filter(|_| !is_arithmetic(maker)).unwrap_or(Element::F32);
        let mut fuser = self.fuser.clone();
        if let Some(reordered) = halved_first(&self.operations) {
            fuser.reset();
            reordered.iter().for_each(|it| fuser.fuse(it));
        }
        let [term] = fuser.next_block([input], settings(), false);
        let trace = fuser.finish();
        // A view is a second layout of an input, which the engine misreads.
        let is_sound = trace.blocks[0].shape_ref == input.shape && trace.resources.views.is_empty();
        is_sound.then_some(Prologue {
            trace,
            made: input.id,
            term,
            rounding,
            constants: Constants::of(&self.operations),
        })
    }
}

fn settings() -> FuseSettings {
    // Spots count in row-major order, and the next plan needs the inputs if a launch fails.
    FuseSettings { inplace: false, ref_layout: RefLayoutSetting::OnlyContiguous, ..FuseSettings::default() }
}

pub struct Prologue {
    pub trace: FuseTrace,
    /// Unless these hold, the trace must not run.
    pub constants: Constants,
    made: TensorId,
    term: FuseArg,
    /// The type to round each term to, where the trace could lose that rounding.
    rounding: Element,
}

impl Prologue {
    pub fn bindings(&self) -> u32 {
        (self.trace.resources.inputs.len() + self.trace.resources.outputs.len()) as u32
    }

    /// A plan may take a light trace's terms one by one, in a long unrolled run. Any other would be
    /// slow that way, to run and to compile.
    pub fn work(&self) -> Work {
        const LIGHT_OPERATIONS: usize = 2;
        let (operations, resources) = (&self.trace.blocks[0].ops, &self.trace.resources);
        let is_cheap = |op: &FuseOp| matches!(op, FuseOp::Add(_) | FuseOp::Sub(_) | FuseOp::Mul(_) | FuseOp::Abs(_));
        let only_reads_one = resources.inputs.len() == 1 && resources.outputs.is_empty();
        match only_reads_one && operations.len() <= LIGHT_OPERATIONS && operations.iter().all(is_cheap) {
            true => Work::LightlyTraced,
            false => Work::Traced,
        }
    }

    /// Takes the trace's inputs from `context` and registers its results. Returns the source, and
    /// `folding` with the lines that the source reads, which are at most `width` wide.
    pub fn source(
        &self,
        reduction: &RowReduction,
        width: usize,
        device: &CubeDevice,
        context: &mut Context,
    ) -> Result<(TracedLaunch, RowReduction), Refusal> {
        // Burn's engine counts positions in the lines of any tensor of the full shape, and those must be the kernel's.
        let shape = context.tensors[&self.made].shape.clone();
        let bound = bind(&self.trace, width.min(reduction.width), Some(shape), (&device.client(), device), context)?;
        let Bound { inputs, outputs, config, address } =
            bound.ok_or(Refusal::Launch("the prologue is empty".into()))?;
        let index_range = if address == AddressType::U64 { usize::MAX } else { reduction.index_range };
        let reduction = RowReduction { width: config.width, index_range, ..reduction.clone() };
        Ok((TracedLaunch::new(inputs, outputs, config, self.term.clone(), self.rounding), reduction))
    }
}

#[derive(CubeType, CubeLaunch)]
pub struct Traced {
    inputs: ReadOnly<GlobalArgs>,
    outputs: GlobalArgs,
    #[cube(comptime)]
    config: FuseBlockConfig,
    #[cube(comptime)]
    term: FuseArg,
    #[cube(comptime)]
    rounding: Element,
}

#[cube]
impl TermSource for Traced {
    fn read(source: &mut Self, spot: Spot) -> Terms {
        let config = comptime![source.config.clone()];
        let wanted = comptime! {
        let mut wanted = Sequence::new();
        wanted.push(source.term.clone());
        wanted
        };
        multi_block_variables_init(&config, &mut source.outputs.variables);
        let mut locals = init_locals(&source.inputs.inner, &mut source.outputs, &config);
        let inputs = &source.inputs.inner;
        let values = fuse_on_read::<Held, Lanes>(inputs, &mut source.outputs, &mut locals, spot.line, wanted, &config);
        rounded::<Lanes>(Terms::cast_from(values[0usize]), comptime![source.rounding])
    }
}
