//! What any training run needs to stop and go on without loss.

mod finite;
mod folder;
mod interrupt;
mod origin;
mod saved_step;

pub use finite::ensure_finite;
pub use folder::RunFolder;
pub use interrupt::Interrupt;
pub use origin::Origin;
pub use saved_step::SavedStep;
