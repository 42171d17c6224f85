//! GPT-2, with its decoding, its fine-tuning and its checkpoints.

pub mod checkpoint;
pub mod config;
pub mod decoder;
pub mod finetune;
pub mod finetuning;
pub mod model;
pub mod pretrained;
mod quantizing;
pub mod tokenizing;
