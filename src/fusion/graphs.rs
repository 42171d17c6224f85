//! Keeps the memory of captured graphs from being shared where stock Burn would have copied.
//!
//! A replay reads and writes its buffers with no regard to who else holds them, and a program refreshes a graph's input by
//! a write in place, which Burn makes only on memory that is not shared.

use std::sync::atomic::{AtomicUsize, Ordering};

use burn_cubecl::tensor::CubeTensor;
use burn_ir::OperationIr;
use cubecl::server::Handle;

use super::context::{held, peek_strided, replace};
use super::segment::Context;
use crate::bridge::layout::{compact, is_head};

/// CubeCL numbers allocations as they are made. No graph has touched one from this number on.
static FIRST_UNTOUCHED: AtomicUsize = AtomicUsize::new(0);

/// Whether a result may lie in this tensor's memory, in place of a copy.
pub fn may_share(tensor: &CubeTensor) -> bool {
    !tensor.client.is_capturing() && number(&tensor.handle) >= FIRST_UNTOUCHED.load(Ordering::Relaxed)
}

/// Has `run` launch `operations` for a capture. A grown cache or a view among their inputs first moves to memory of its own.
/// Nothing makes either during a capture, so this happens in the first run of the warm-up, and is not recorded.
pub fn capturing(operations: &[OperationIr], context: &mut Context, run: impl FnOnce(&mut Context)) {
    for input in operations.iter().filter(|it| !matches!(it, OperationIr::Drop(_))).flat_map(OperationIr::inputs) {
        if let Some(shared) = peek_strided(context, input).filter(|it| it.qparams.is_none() && is_head(&it.handle)) {
            replace(context, input, compact(&shared, 1));
        }
    }
    note_touched(operations, context);
    run(context);
    note_touched(operations, context);
}

fn note_touched(operations: &[OperationIr], context: &Context) {
    for (_, tensor) in held(context, operations.iter().flat_map(OperationIr::nodes)) {
        FIRST_UNTOUCHED.fetch_max(number(&tensor.handle) + 1, Ordering::Relaxed);
    }
}

fn number(buffer: &Handle) -> usize {
    buffer.memory.descriptor().id.value
}
