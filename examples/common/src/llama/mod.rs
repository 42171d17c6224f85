//! A model of the Llama family, with its chat templates, its GGUF files and its adapters.

pub mod adapter;
mod answers;
pub mod chat;
pub mod config;
pub mod decoder;
mod fused;
pub mod generation;
mod gguf;
pub mod jinja;
pub mod linears;
pub mod matrix;
pub mod model;
pub mod plain;
pub mod pretrained;
pub mod projection;
pub mod runner;
pub mod sources;
pub mod storage;
pub mod template;
pub mod variant;
mod verbatim;
mod vocabulary;
mod weights;
