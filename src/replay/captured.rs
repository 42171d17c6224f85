//! Notices when the program drops or updates a tensor that a closure captured, such as a weight behind a lock.
//!
//! A graph's script holds the memory of such a tensor. So an update goes to other memory, and ends the tensor's id.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use burn_fusion::observer::{BlockOperations, FusionObservation, FusionObserver};
use burn_ir::{OperationIr, TensorId, TensorStatus};

use super::memory::allocation;
use super::queue::Handles;

/// The program's ids of the captured tensors, with their allocations.
pub struct Captured {
    tensors: HashMap<TensorId, usize>,
    /// The ids that belong to other threads, whose queues may still hold the operation that ends one.
    foreign: HashSet<TensorId>,
    has_ended: AtomicBool,
}

impl Captured {
    /// Takes the ids that a run read. One from another thread is gone after the run, and the oldest id of its memory is
    /// then taken for the program's. If a memory has no id at all, the program has dropped that tensor already.
    pub fn find(read: Vec<(TensorId, usize)>, handles: &Handles) -> Self {
        let (mut tensors, gone): (HashMap<_, _>, HashMap<_, _>) =
            read.into_iter().partition(|(id, _)| handles.has_handle(id));
        let mut oldest: HashMap<usize, Option<TensorId>> = gone.into_values().map(|it| (it, None)).collect();
        for id in handles.handle_ids() {
            if let Some(found) = allocation_of(id, handles).and_then(|it| oldest.get_mut(&it)) {
                *found = Some(found.map_or(*id, |other| other.min(*id)));
            }
        }
        tensors.extend(oldest.iter().filter_map(|(allocation, id)| Some(((*id)?, *allocation))));
        let has_ended = oldest.values().any(Option::is_none).into();
        Self { tensors, foreign: oldest.into_values().flatten().collect(), has_ended }
    }

    /// Looks at what other threads queue, while the result lives.
    pub fn watch(self: &Arc<Self>) -> Option<FusionObservation> {
        (!self.foreign.is_empty()).then(|| FusionObservation::new(self.clone()))
    }

    /// The calling stream's queue is empty.
    pub fn are_unchanged(&self, handles: &Handles) -> bool {
        !self.has_ended.load(Ordering::Relaxed)
            && self.tensors.iter().all(|(id, allocation)| allocation_of(id, handles) == Some(*allocation))
    }
}

fn allocation_of(id: &TensorId, handles: &Handles) -> Option<usize> {
    handles.get_handle_ref(id).map(|it| allocation(&it.handle))
}

impl FusionObserver for Captured {
    fn registered(&self, operation: &OperationIr) {
        if operation.inputs().any(|it| it.status == TensorStatus::ReadWrite && self.foreign.contains(&it.id)) {
            self.has_ended.store(true, Ordering::Relaxed);
        }
    }

    fn block_starts(&self, _: BlockOperations<'_>) {}

    fn block_ran(&self) {}
}
