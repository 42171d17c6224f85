//! GPT-2 without a command line, for the example, its benchmark and its tests.

pub mod checkpoint;
pub mod decoder;
pub mod finetuning;
pub mod model;
pub mod pretrained;
mod quantizing;
pub mod tokenizing;
mod weights;
