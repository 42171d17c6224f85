//! A Llama without a command line, for the example and its tests.

mod captured;
pub mod chat;
pub mod config;
mod fused;
pub mod generation;
mod gguf;
pub mod jinja;
pub mod matrix;
mod plain;
pub mod pretrained;
pub mod runner;
pub mod sampling;
pub mod template;
mod verbatim;
mod vocabulary;
