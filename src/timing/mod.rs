//! Device time, measured while the program runs on.

mod profile;
mod rate;
mod recording;

pub use profile::{Launch, Profile};
pub use rate::{Rate, seconds};
#[cfg(not(target_family = "wasm"))]
pub use recording::profile;
pub use recording::{is_profiling, labelled, profile_async};
