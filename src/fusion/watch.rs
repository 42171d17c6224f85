//! Reports the products that Burn runs without asking any fuser, so that the report misses none.

use std::cell::RefCell;
use std::sync::Arc;

use burn_fusion::observer::{BlockOperations, FusionObservation, FusionObserver};
use burn_ir::{FloatOperationIr, IntOperationIr, MatmulOpIr, OperationIr};

use crate::bridge::{element, record_unplanned};

thread_local! {
    /// The product of the block that this thread is running, until a segment claims it.
    static UNCLAIMED: RefCell<Option<MatmulOpIr>> = const { RefCell::new(None) };
}

struct Watch {
    /// An observer is not told which device runs a block.
    device: Arc<str>,
}

/// Watches for the rest of the process.
pub fn start() {
    std::mem::forget(FusionObservation::new(Arc::new(Watch { device: "any device".into() })));
}

pub fn claim() {
    UNCLAIMED.set(None);
}

impl FusionObserver for Watch {
    fn registered(&self, _: &OperationIr) {}

    fn block_starts(&self, block: BlockOperations<'_>) {
        UNCLAIMED.set(block.iter().find_map(|operation| match operation {
            OperationIr::Float(_, FloatOperationIr::Matmul(product))
            | OperationIr::Int(IntOperationIr::Matmul(product)) => Some(product.clone()),
            _ => None,
        }));
    }

    fn block_ran(&self) {
        if let Some(MatmulOpIr { lhs, rhs, .. }) = UNCLAIMED.take() {
            let reason = element(lhs.dtype, rhs.dtype).err().unwrap_or("Burn's fusion search passed it over");
            record_unplanned(&self.device, lhs.dtype, &lhs.shape, &rhs.shape, reason);
        }
    }
}
