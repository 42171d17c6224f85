//! What a training run needs to stop and go on without loss, for `train` and `gpt2` alike.

mod finite;
mod folder;
mod origin;

pub use finite::ensure_finite;
pub use folder::RunFolder;
pub use origin::Origin;
