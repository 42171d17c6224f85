//! Traces the element-wise operations that follow a product or a reduction, with Burn's own engine.

use burn::backend::{DType, Shape};
use burn_cubecl::CubeDevice;
use burn_cubecl_fusion::engine::codegen::ir::FuseArg;
use burn_cubecl_fusion::engine::fuser::TraceOperationFuser;
use burn_cubecl_fusion::engine::settings::{FuseSettings, RefLayoutSetting};
use burn_cubecl_fusion::engine::trace::FuseTrace;
use burn_fusion::OperationFuser;
use burn_ir::{BaseOperationIr, IrVisitorMut, OperationIr, ShapeOpIr, TensorIr, TensorStatus};

use crate::bridge::element;
use crate::fusion::graph::{ONE, Op, Set};
use crate::fusion::guards::{Constants, halved_first, is_second_layout, is_traceable};
use crate::fusion::matching::Match;
use crate::tile::Element;

pub struct Epilogue {
    pub trace: FuseTrace,
    /// Where the trace takes the product's value.
    pub sum: FuseArg,
    /// The type that the value is rounded to first.
    pub element: Element,
    /// Unless these hold, the trace must not run.
    pub constants: Constants,
}

pub struct Tracer {
    bindings: u32,
    product: TensorIr,
    operations: Vec<OperationIr>,
    fuser: TraceOperationFuser,
    sum: FuseArg,
}

impl Tracer {
    /// The kernel itself has `taken` bindings.
    pub fn new(device: &CubeDevice, product: TensorIr, taken: u32) -> Self {
        Self::empty(device.client().properties().hardware.max_bindings.saturating_sub(taken), product)
    }

    fn empty(bindings: u32, product: TensorIr) -> Self {
        let settings = FuseSettings {
            output_shape_updates: false,
            // A launch that fails spoils what it would have written, and the next plan needs the inputs.
            inplace: false,
            // The kernel numbers cells in row-major order.
            ref_layout: RefLayoutSetting::OnlyContiguous,
            ..FuseSettings::default()
        };
        let mut fuser = TraceOperationFuser::new(bindings, settings);
        let sum = fuser.output_unhandled(&product);
        Self { bindings, product, operations: Vec::new(), fuser, sum }
    }

    /// Has the rule take the operations that follow its own, for as long as the trace holds them. Those that cost nothing
    /// run first, which is how a bias that `Linear` reshapes after its product still joins. It gives the nodes taken.
    pub fn follow(mut self, m: &mut Match<'_>) -> (Option<Epilogue>, Set) {
        let (graph, before, product) = (m.graph, m.own, self.product.id);
        for node in graph.each(m.free).filter(|it| it.position >= before.end()) {
            let is_linked = m.is_linked(node);
            // What a prologue writes is not there to be read until the kernel ends.
            let is_early = node.inputs.iter().any(|it| *it != product && graph.maker(*it, before).is_some());
            let is_drop = matches!(node.op, Op::Drop);
            if (node.effort == 0 && !is_linked) || (is_drop && is_early) {
                continue;
            }
            if !is_early && m.can_run(m.own | Set::of(node.position)) && self.take(&node.ir) {
                m.own |= Set::of(node.position);
            } else if !is_drop {
                break;
            }
        }
        m.wait(0);
        (self.finish(), m.own - before)
    }

    /// Adds `operation` to the trace if it can be.
    fn take(&mut self, operation: &OperationIr) -> bool {
        // Packed values come in lines that may be wider than any that the plan writes.
        if operation.inputs().any(|input| matches!(input.dtype, DType::QFloat(_))) {
            return false;
        }
        if !is_second_layout(operation) && is_traceable(operation, &self.operations) && self.fuser.can_fuse(operation) {
            self.fuser.fuse(operation);
            self.operations.push(operation.clone());
            return true;
        }
        let OperationIr::BaseFloat(BaseOperationIr::Reshape(reshape)) = operation else { return false };
        self.unfolded(reshape, operation).map(|tracer| *self = tracer).is_some()
    }

    fn finish(&self) -> Option<Epilogue> {
        let element = element(self.product.dtype, self.product.dtype).ok().filter(|_| !self.operations.is_empty())?;
        let reordered = halved_first(&self.operations).and_then(|operations| {
            let mut again = Self::empty(self.bindings, self.product.clone());
            operations.iter().all(|it| again.take(it)).then_some(again)
        });
        let Self { fuser, sum, .. } = reordered.as_ref().unwrap_or(self);
        Some(Epilogue {
            trace: fuser.clone().finish(),
            sum: sum.clone(),
            element,
            constants: Constants::of(&self.operations),
        })
    }

    /// `Linear` multiplies `[rows, n]` and then unfolds the rows into batch dimensions, which Burn's
    /// engine cannot trace. But no cell moves, so if every tensor so far is a dead intermediate or a
    /// single row, the trace can be made again as if it had had the new shape from the start.
    fn unfolded(&self, reshape: &ShapeOpIr, operation: &OperationIr) -> Option<Self> {
        let (from, to) = (&self.product.shape, &reshape.out.shape);
        let all = || self.operations.iter().chain([operation]);
        let made = || self.operations.iter().flat_map(OperationIr::outputs).chain([&self.product]);
        let is_made = |tensor: &TensorIr| made().any(|it| it.id == tensor.id);
        let dies = |tensor: &TensorIr| {
            all().flat_map(OperationIr::inputs).any(|it| it.id == tensor.id && it.status == TensorStatus::ReadWrite)
        };
        let is_single_row = |tensor: &TensorIr| tensor.shape.rank() == 2 && tensor.shape[0] == ONE;
        let ignores_dimensions =
            |it: &OperationIr| matches!(it, OperationIr::Float(..) | OperationIr::NumericFloat(..));

        let sound = from.rank() == 2
            && to.rank() > 2
            && to.last() == from.last()
            && is_made(&reshape.input)
            && made().all(|it| it.shape == *from && dies(it))
            && self.operations.iter().all(ignores_dimensions)
            && self.operations.iter().flat_map(OperationIr::inputs).all(|it| is_made(it) || is_single_row(it));
        if !sound {
            return None;
        }
        let mut unfold = Unfold { from, to };
        let mut product = self.product.clone();
        unfold.visit_tensor_mut(&mut product);
        let mut tracer = Self::empty(self.bindings, product);
        for operation in all() {
            let mut operation = operation.clone();
            operation.visit_mut(&mut unfold);
            tracer.take(&operation).then_some(())?;
        }
        Some(tracer)
    }
}

struct Unfold<'a> {
    from: &'a Shape,
    to: &'a Shape,
}

impl IrVisitorMut for Unfold<'_> {
    fn visit_tensor_mut(&mut self, tensor: &mut TensorIr) {
        if tensor.shape == *self.from {
            tensor.shape = self.to.clone();
        }
        while tensor.shape.rank() < self.to.rank() {
            tensor.shape.insert(0, ONE);
        }
    }
}

#[cfg(test)]
pub mod sample;
