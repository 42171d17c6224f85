//! Keeps the memory of captured graphs from being shared where stock Burn would have copied.
//!
//! A replay reads and writes its buffers with no regard to who else holds them, and a program refreshes a graph's input by
//! a write in place, which Burn makes only on memory that is not shared.

use std::cell::RefCell;

use burn_cubecl::tensor::CubeTensor;
use burn_ir::OperationIr;
use cubecl::server::Handle;
use cubecl_environment::collections::HashSet;

use super::context::{Context, held, peek_strided, replace};
use crate::bridge::layout::compact;

/// Freed allocations are forgotten once there are this many more than twice the live ones.
const SLACK: usize = 1024;

/// Allocations go by their numbers, which CubeCL counts up as they are made.
#[derive(Default)]
struct Allocations {
    /// No graph has touched one from this number on.
    first_untouched: usize,
    /// Those that several tensors were given in place of copies.
    shared: HashSet<usize>,
    live_when_last_counted: usize,
}

thread_local! {
    /// Each device runs its blocks on a thread of its own.
    static ALLOCATIONS: RefCell<Allocations> = RefCell::default();
}

/// Whether a result may lie in this tensor's memory, in place of a copy. If so, it is taken to do that.
pub fn shares(tensor: &CubeTensor, context: &Context) -> bool {
    ALLOCATIONS.with_borrow_mut(|it| {
        if it.shared.len() > 2 * it.live_when_last_counted + SLACK {
            let tensors = context.handles.handle_ids().filter_map(|id| context.handles.get_handle_ref(id));
            it.shared = tensors.map(|tensor| number(&tensor.handle)).filter(|nth| it.shared.contains(nth)).collect();
            it.live_when_last_counted = it.shared.len();
        }
        let may = !tensor.client.is_capturing() && number(&tensor.handle) >= it.first_untouched;
        it.shared.extend(may.then(|| number(&tensor.handle)));
        may
    })
}

/// Whether it is certain that no graph has touched this memory.
pub fn is_untouched(memory: &Handle) -> bool {
    ALLOCATIONS.with_borrow(|it| number(memory) >= it.first_untouched)
}

/// Has `run` launch `operations` for a capture. An input whose memory was shared first moves to memory of its own. Nothing is
/// shared during a capture, so this happens in the first run of the warm-up, and is not recorded.
pub fn capturing(operations: &[OperationIr], context: &mut Context, run: impl FnOnce(&mut Context)) {
    let is_shared = |it: &CubeTensor| ALLOCATIONS.with_borrow(|all| all.shared.contains(&number(&it.handle)));
    for input in operations.iter().filter(|it| !matches!(it, OperationIr::Drop(_))).flat_map(OperationIr::inputs) {
        if let Some(shared) = peek_strided(context, input).filter(is_shared) {
            replace(context, input, compact(&shared, 1));
        }
    }
    note_touched(operations, context);
    run(context);
    note_touched(operations, context);
}

fn note_touched(operations: &[OperationIr], context: &Context) {
    let tensors = held(context, operations.iter().flat_map(OperationIr::nodes));
    let next = tensors.map(|(_, it)| number(&it.handle) + 1).fold(0, usize::max);
    ALLOCATIONS.with_borrow_mut(|it| it.first_untouched = it.first_untouched.max(next));
}

fn number(buffer: &Handle) -> usize {
    buffer.memory.descriptor().id.value
}
