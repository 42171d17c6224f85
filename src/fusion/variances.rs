//! The f32 values behind the variances that an f16 batch norm keeps for its backward pass.
//!
//! Burn records them in f16, where a deviation over 256 gives infinity, and every gradient of that channel is then 0.

use std::cell::RefCell;

use burn_cubecl::tensor::CubeTensor;
use cubecl::server::Handle;

use crate::tile::is_same_memory;

thread_local! {
    /// Each device runs its blocks on a thread of its own. Holding the f16 memory keeps it from being overwritten in place.
    static KEPT: RefCell<Vec<(Handle, CubeTensor)>> = const { RefCell::new(Vec::new()) };
}

/// It also forgets those that no tensor holds any more.
pub fn keep(narrow: &CubeTensor, wide: &CubeTensor) {
    KEPT.with_borrow_mut(|kept| {
        kept.retain(|(memory, _)| !memory.can_mut());
        kept.push((narrow.handle.clone(), wide.clone()));
    });
}

/// The f32 values of this vector, if it is such a variance.
pub fn in_f32(narrow: &CubeTensor) -> Option<CubeTensor> {
    let is_it =
        |(memory, wide): &&(Handle, CubeTensor)| is_same_memory(memory, &narrow.handle) && wide.meta == narrow.meta;
    KEPT.with_borrow(|kept| kept.iter().find(is_it).map(|(_, wide)| wide.clone()))
}
