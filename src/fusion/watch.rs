//! Reports the operations that run on Burn's kernels without having reached the tuner, so that the report misses none.

use std::cell::{OnceCell, RefCell};
use std::sync::Arc;

use burn_fusion::observer::{BlockOperations, FusionObservation, FusionObserver};
use burn_ir::{FloatOperationIr, IntOperationIr, ModuleOperationIr, OperationIr, TensorIr};

use super::convolution::Convolution;
use super::reduction::Reduction;
use super::segment::Context;
use super::streams;
use crate::Reason;
use crate::bridge::{element, record_unplanned};
use crate::tune::Tuner;

thread_local! {
    /// Those of the block that this thread is running, unless the block is one of the search's.
    static UNCLAIMED: RefCell<Option<Vec<OnBurn>>> = const { RefCell::new(None) };
    /// Each device fuses on a thread of its own. The blocks of a remote one are for its server to report.
    static DEVICE: OnceCell<Arc<Tuner>> = const { OnceCell::new() };
}

/// Watches for the rest of the process.
pub fn start() {
    std::mem::forget(FusionObservation::new(Arc::new(Watch)));
}

/// Notes that this thread runs the blocks of the tuner's device.
pub fn serve(tuner: Arc<Tuner>) {
    DEVICE.with(|device| drop(device.set(tuner)));
}

/// Notes that the running block reports its operations itself.
pub fn claim() {
    UNCLAIMED.take();
}

pub fn report_on_burn(operations: &[OperationIr], context: &Context) {
    for mut on_burn in operations.iter().filter_map(|it| OnBurn::of(it, operations.len() > 1)) {
        on_burn.operands.iter_mut().for_each(|it| *it = context.tensors[&it.id].clone());
        on_burn.report();
    }
}

struct Watch;

impl FusionObserver for Watch {
    fn registered(&self, _: &OperationIr) {}

    fn block_starts(&self, block: BlockOperations<'_>) {
        if DEVICE.with(|device| device.get().is_some()) {
            streams::before_block(block.iter());
            UNCLAIMED.set(Some(block.iter().filter_map(|it| OnBurn::of(it, false)).collect()));
        }
    }

    fn block_ran(&self) {
        if let Some(unclaimed) = UNCLAIMED.take() {
            unclaimed.iter().for_each(OnBurn::report);
            streams::after_unseen_block();
        }
    }
}

/// A product, reduction, convolution or attention that Burn runs.
struct OnBurn {
    operation: &'static str,
    operands: Vec<TensorIr>,
    reason: Reason,
}

impl OnBurn {
    fn of(operation: &OperationIr, is_fused: bool) -> Option<Self> {
        use ModuleOperationIr::*;
        let (name, reason, operands) = match operation {
            OperationIr::Float(_, FloatOperationIr::Matmul(it)) | OperationIr::Int(IntOperationIr::Matmul(it)) => {
                ("matmul", element(it.lhs.dtype, it.rhs.dtype).err().unwrap_or(Reason::PassedOver), 2)
            }
            OperationIr::Module(module) => match (Convolution::of(operation), module) {
                (Some(Convolution::Windowed { part, .. }), _) => (part.name(), Reason::PassedOver, 2),
                (Some(Convolution::BiasGradient(_)), _) => ("sum", Reason::PassedOver, 2),
                (None, Attention(_)) => ("attention", Reason::PassedOver, 2),
                (None, DeformableConv2d(_) | DeformableConv2dBackward(_)) => {
                    ("deform-conv", Reason::OtherConvolution, 2)
                }
                _ => return None,
            },
            other => {
                let reason = if is_fused { Reason::LongerChain } else { Reason::PassedOver };
                (Reduction::of(other)?.reducer.name(), reason, 1)
            }
        };
        Some(Self { operation: name, operands: operation.inputs().take(operands).cloned().collect(), reason })
    }

    fn report(&self) {
        let shapes: Vec<&[usize]> = self.operands.iter().map(|it| &it.shape[..]).collect();
        DEVICE.with(|device| {
            if let Some(tuner) = device.get() {
                record_unplanned(&tuner.name, self.operation, self.operands[0].dtype, &shapes, self.reason.clone());
            }
        });
    }
}
