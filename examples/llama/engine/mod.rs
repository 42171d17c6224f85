//! A Llama without a command line, for the example and its tests.

mod captured;
pub mod chat;
pub mod config;
mod fused;
mod gguf;
pub mod matrix;
mod plain;
pub mod pretrained;
pub mod runner;
pub mod sampling;
mod vocabulary;
