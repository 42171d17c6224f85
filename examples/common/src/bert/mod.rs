//! A BERT-family encoder that embeds sentences.

pub mod config;
pub mod model;
mod modules;
pub mod pretrained;
pub mod usage;
