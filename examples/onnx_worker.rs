//! The process that runs a model for the `onnx` example, which builds it with the code that `burn-onnx` generated.

use std::process::ExitCode;

use burn_tile_examples::{exit_code, onnx};

#[cfg(onnx_models)]
include!(env!("BURN_TILE_ONNX_MODELS"));
#[cfg(not(onnx_models))]
const MODELS: &[onnx::Load] = &[];

fn main() -> ExitCode {
    env_logger::init();
    exit_code(onnx::serve(MODELS))
}
