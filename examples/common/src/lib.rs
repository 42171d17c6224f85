//! What the examples share with each other, and with the tests, the benchmarks and the page.
//!
//! With no feature, this is the small GPT on stock Burn, and the sampler. `plugin` adds what needs `burn-tile` and runs
//! in a browser too. `native` adds all that needs files, a network or a command line.

#[cfg(feature = "native")]
pub mod bert;
#[cfg(feature = "native")]
pub mod cells;
#[cfg(feature = "native")]
pub mod cnn;
#[cfg(feature = "native")]
pub mod corpus;
#[cfg(feature = "native")]
pub mod custom_kernel;
#[cfg(feature = "native")]
pub mod devices;
#[cfg(feature = "native")]
pub mod doctor;
#[cfg(feature = "native")]
mod exit;
#[cfg(feature = "native")]
pub mod finetune;
#[cfg(feature = "native")]
pub mod flags;
#[cfg(feature = "native")]
pub mod footprint;
pub mod gpt;
#[cfg(feature = "native")]
pub mod gpt2;
#[cfg(feature = "native")]
pub mod hub;
#[cfg(feature = "native")]
pub mod learner;
#[cfg(feature = "native")]
pub mod llama;
#[cfg(feature = "native")]
pub mod mixed;
#[cfg(feature = "native")]
pub mod onnx;
#[cfg(feature = "native")]
pub mod pace;
#[cfg(feature = "native")]
pub mod pictures;
#[cfg(feature = "native")]
pub mod pretrained;
#[cfg(feature = "native")]
pub mod quantization;
#[cfg(feature = "native")]
pub mod runs;
pub mod sampling;
#[cfg(feature = "native")]
pub mod server;
#[cfg(feature = "native")]
pub mod shapes;
#[cfg(feature = "native")]
pub mod text;
#[cfg(feature = "native")]
pub mod trainer;
#[cfg(feature = "native")]
pub mod tuning_checks;

#[cfg(feature = "native")]
pub use exit::exit_code;

/// Lewis Carroll's "Alice's Adventures in Wonderland" (1865), which is in the public domain. This is the Canterbury
/// Corpus's copy, with a line for each paragraph.
pub const BOOK: &str = include_str!("../alice.txt");
