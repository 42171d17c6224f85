//! What the ONNX example shares with its worker, the program that holds the generated code.

mod values;
mod worker;

use burn::tensor::TensorData;
use serde::{Deserialize, Serialize};
pub use values::Value;
pub use worker::{Forward, Load, serve};

/// One line of JSON to a worker, which answers with another.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Comes first, with the model's place in the worker's list. The answer is the device's name.
    Load { model: usize, inputs: Vec<TensorData> },
    /// The answer is the seconds that a forward pass takes, with the reading of its outputs.
    Time,
    /// The answer is the outputs of a forward pass.
    Outputs,
    /// The answer is a [`Profiled`].
    Profile,
}

/// The launches of one forward pass.
#[derive(Serialize, Deserialize)]
pub struct Profiled {
    pub launches: usize,
    pub tile_launches: usize,
    /// The share of the device's time that Burn's kernels took, unless the device timed no launch.
    pub burn_share: Option<f64>,
    /// Attentions that stored their scores.
    pub near_misses: u64,
    pub table: String,
    pub trace: String,
    /// The plugin's report, which covers every pass so far.
    pub report: String,
}
