//! A BERT-family encoder that embeds sentences.

pub mod config;
pub mod model;
pub mod pretrained;
