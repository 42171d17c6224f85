//! What the device answers: at once where the host may wait for it, and otherwise in a later call.

use std::sync::{Arc, Mutex};

use cubecl::future::{block_on, spawn_detached};

use crate::lock::locked;
use crate::tile::{Executor, Readback, Refusal};

pub struct Deferred<T>(Arc<Mutex<Option<T>>>);

impl<T: Send + 'static> Deferred<T> {
    pub fn new(executor: &Executor, answer: impl Future<Output = T> + Send + 'static) -> Self {
        let slot = Arc::new(Mutex::new(None));
        let filled = slot.clone();
        let fill = async move {
            let answer = answer.await;
            *locked(&filled) = Some(answer);
        };
        if executor.may_block {
            block_on(fill)
        } else {
            spawn_detached(fill)
        }
        Self(slot)
    }

    pub fn has_arrived(&self) -> bool {
        locked(&self.0).is_some()
    }

    pub fn take(&self) -> Option<T> {
        locked(&self.0).take()
    }
}

impl<T: Send + 'static> Deferred<Result<T, Refusal>> {
    /// For launches that the program can do without. A kernel that does not compile fails these alone.
    pub fn of_trial(executor: &Executor, launches: impl FnOnce() -> Result<Readback<T>, Refusal>) -> Self {
        #[cfg(all(target_family = "wasm", feature = "wgpu"))]
        let launches = || crate::browser::contain(&executor.client, launches);
        let readback = launches();
        Self::new(executor, async { readback?.await })
    }
}
