//! A model of the Llama family, with its chat templates and its GGUF files.

pub mod chat;
pub mod config;
mod fused;
pub mod generation;
mod gguf;
pub mod jinja;
pub mod matrix;
mod model;
mod plain;
pub mod pretrained;
pub mod runner;
pub mod storage;
pub mod template;
mod verbatim;
mod vocabulary;
