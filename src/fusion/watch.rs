//! Tells the report of each of Burn's kernels that runs, so that the report misses none.

use std::cell::{Cell, OnceCell};
use std::sync::Arc;

use burn_fusion::observer::{BlockOperations, FusionObservation, FusionObserver};
use burn_ir::{ModuleOperationIr, OperationIr};

use super::context::{Context, shape};
use super::graph::is_product;
use super::streams;
use crate::Reason;
use crate::report::{self, Route, Subject};
use crate::tune::Tuner;

thread_local! {
    /// Whether this thread is running a block that is not one of the drop-in's.
    static IS_UNCLAIMED: Cell<bool> = const { Cell::new(false) };
    /// Each device fuses on a thread of its own. The blocks of a remote one are for its server to report.
    static DEVICE: OnceCell<Arc<Tuner>> = const { OnceCell::new() };
}

/// Watches for the rest of the process.
pub fn start() {
    report::sees_burns_kernels();
    std::mem::forget(FusionObservation::new(Arc::new(Watch)));
}

/// Notes that this thread runs the blocks of the tuner's device.
pub fn serve(tuner: Arc<Tuner>) {
    DEVICE.with(|device| drop(device.set(tuner)));
}

/// Notes that the running block reports its operations itself.
pub fn claim() {
    IS_UNCLAIMED.set(false);
}

/// Reports one launch of the kernel of these operations, by the last of their results.
pub fn report(tuner: &Tuner, name: &Arc<str>, operations: &[OperationIr], context: &Context) {
    use ModuleOperationIr::{DeformableConv2d, DeformableConv2dBackward};
    let Some(result) = operations.iter().flat_map(OperationIr::outputs).last() else { return };
    let reason = match operations {
        [first, ..] if is_product(first) && !result.dtype.is_float() => Reason::Integers,
        [OperationIr::Module(DeformableConv2d(_) | DeformableConv2dBackward(_))] => Reason::OtherConvolution,
        _ => Reason::NoTileKernel,
    };
    let subject = Subject::Burns(name.clone(), result.dtype.name(), shape(context, result).to_vec());
    report::record(&tuner.name, subject, Route::Burn(reason));
}

struct Watch;

impl FusionObserver for Watch {
    fn registered(&self, _: &OperationIr) {}

    fn block_starts(&self, block: BlockOperations<'_>) {
        if DEVICE.with(|device| device.get().is_some()) {
            streams::before_block(block.iter());
            IS_UNCLAIMED.set(true);
        }
    }

    fn block_ran(&self) {
        if let Some(tuner) = IS_UNCLAIMED.take().then(|| DEVICE.with(|it| it.get().cloned())).flatten() {
            report::record(&tuner.name, Subject::Described("other operations"), Route::Burn(Reason::PassedOver));
            streams::after_unseen_block();
        }
    }
}
