//! Reports the operations that Burn runs without a tile fuser, so that the report misses none.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use burn_fusion::observer::{BlockOperations, FusionObservation, FusionObserver};
use burn_ir::{FloatOperationIr, IntOperationIr, ModuleOperationIr, OperationIr, TensorIr};

use super::convolution::Convolution;
use super::reduction::Reduction;
use crate::bridge::{element, record_unplanned};

const PASSED_OVER: &str = "Burn's fusion search passed it over";
const PLAIN_ONLY: &str = "tile kernels serve plain 1-D and 2-D convolutions";

struct Unclaimed {
    operation: &'static str,
    operands: Vec<TensorIr>,
    reason: &'static str,
}

thread_local! {
    /// Those of the block that this thread is running, until a segment claims them.
    static UNCLAIMED: RefCell<Vec<Unclaimed>> = const { RefCell::new(Vec::new()) };
    /// Each device fuses on a thread of its own. The blocks of a remote one are for its server to report.
    static SERVES_CUBECL: Cell<bool> = const { Cell::new(false) };
}

struct Watch {
    /// An observer is not told which device runs a block.
    device: Arc<str>,
}

/// Watches for the rest of the process.
pub fn start() {
    std::mem::forget(FusionObservation::new(Arc::new(Watch { device: "any device".into() })));
}

/// Notes that this thread runs a CubeCL device's blocks.
pub fn include_this_thread() {
    SERVES_CUBECL.set(true);
}

pub fn claim() {
    UNCLAIMED.with_borrow_mut(Vec::clear);
}

impl FusionObserver for Watch {
    fn registered(&self, _: &OperationIr) {}

    fn block_starts(&self, block: BlockOperations<'_>) {
        use ModuleOperationIr::*;
        if !SERVES_CUBECL.get() {
            return;
        }
        let is_chain = block.iter().nth(1).is_some();
        let unclaimed = block.iter().filter_map(|operation| match operation {
            OperationIr::Float(_, FloatOperationIr::Matmul(it)) | OperationIr::Int(IntOperationIr::Matmul(it)) => {
                let reason = element(it.lhs.dtype, it.rhs.dtype).err().unwrap_or(PASSED_OVER);
                Some(Unclaimed { operation: "matmul", operands: vec![it.lhs.clone(), it.rhs.clone()], reason })
            }
            OperationIr::Module(module) => {
                let (name, reason) = match (Convolution::of(operation), module) {
                    (Some(Convolution::Windowed { part, .. }), _) => (part.name(), PASSED_OVER),
                    (Some(Convolution::BiasGradient(_)), _) => ("sum", PASSED_OVER),
                    (None, Conv3d(_) | Conv3dXBackward(_) | Conv3dWeightBackward(_)) => ("conv3d", PLAIN_ONLY),
                    (None, ConvTranspose1d(_) | ConvTranspose2d(_) | ConvTranspose3d(_)) => {
                        ("conv-transpose", PLAIN_ONLY)
                    }
                    (None, DeformableConv2d(_) | DeformableConv2dBackward(_)) => ("deform-conv", PLAIN_ONLY),
                    _ => return None,
                };
                Some(Unclaimed { operation: name, operands: operation.inputs().take(2).cloned().collect(), reason })
            }
            other => Reduction::of(other).map(|it| Unclaimed {
                operation: it.reducer.name(),
                operands: vec![it.input],
                reason: if is_chain { "Burn fuses it into a longer chain" } else { PASSED_OVER },
            }),
        });
        UNCLAIMED.set(unclaimed.collect());
    }

    fn block_ran(&self) {
        for Unclaimed { operation, operands, reason } in UNCLAIMED.take() {
            let shapes: Vec<&[usize]> = operands.iter().map(|it| &it.shape[..]).collect();
            record_unplanned(&self.device, operation, operands[0].dtype, &shapes, reason);
        }
    }
}
