use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::flags;
use crate::llama::projection::Projection;
use crate::mixed::Mixed;
use crate::quantization::Bits;

/// Teaches a chat model your examples, by training LoRA adapters beside its frozen weights.
#[derive(clap::Parser)]
#[command(allow_negative_numbers = true)]
pub struct Options {
    /// JSON Lines, each with `messages`, or with `prompt` and `completion`
    #[arg(long, value_name = "FILE")]
    pub data: PathBuf,
    /// Where the adapter is written. A run that stopped there goes on
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
    /// A name on the Hugging Face hub, or a folder as `transformers` saves it [default: that of --adapter, or
    /// HuggingFaceTB/SmolLM2-135M-Instruct]
    #[arg(long)]
    pub model: Option<String>,
    /// Take the tokenizer and the chat template from this name or folder [default: those of --adapter, or the model's]
    #[arg(long, value_name = "MODEL")]
    pub tokenizer: Option<String>,
    /// The step to stop at, counting those of an earlier run
    #[arg(long, default_value = "100")]
    pub steps: NonZeroUsize,
    /// AdamW's learning rate, which stays the same throughout
    #[arg(long, default_value_t = 5e-4, value_parser = flags::learning_rate, allow_hyphen_values = true)]
    pub learning_rate: f64,
    /// Chats that are on the device at once
    #[arg(long, default_value = "4")]
    pub batch: NonZeroUsize,
    /// Batches whose gradients make one step
    #[arg(long, default_value = "1")]
    pub accumulate: NonZeroUsize,
    /// The adapters' rank
    #[arg(long, default_value = "8", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub rank: u16,
    /// An adapter is scaled by this over its rank [default: twice the rank]
    #[arg(long, value_parser = flags::learning_rate)]
    pub alpha: Option<f64>,
    /// The layers that get adapters, with commas between them [default: all that the model has]
    #[arg(long, value_name = "LAYERS", value_delimiter = ',')]
    pub targets: Vec<Projection>,
    /// Start from this adapter, with its rank and its layers
    #[arg(long, value_name = "DIR", conflicts_with_all = ["rank", "alpha", "targets"])]
    pub adapter: Option<String>,
    /// Quantize the frozen layers. The embedding and the head stay in f32
    #[arg(long, visible_alias = "weights")]
    pub quantize: Option<Bits>,
    /// Keep activations and frozen weights in this type, and the adapters in f32
    #[arg(long, value_name = "TYPE")]
    pub mixed: Option<Mixed>,
    /// The most tokens in a chat, if the model takes as many
    #[arg(long, default_value = "2048")]
    pub context: NonZeroUsize,
    /// Leave out each longer chat with a warning, where it would stop the run
    #[arg(long)]
    pub skip_long: bool,
    /// The share of the chats that is only scored, and never learnt
    #[arg(long, value_name = "SHARE", default_value = "0.1", value_parser = share)]
    pub held_out: f64,
    /// Steps between checkpoints, and between held-out losses
    #[arg(long, default_value = "25")]
    pub save_every: NonZeroUsize,
    /// Seeds the adapters, the held-out chats and the order
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
    /// Take the chats in the file's order, and hold out the last
    #[arg(long)]
    pub no_shuffle: bool,
    /// Print what ran where at the end
    #[arg(long)]
    pub report: bool,
}

fn share(text: &str) -> Result<f64> {
    let share: f64 = text.parse()?;
    ensure!((0.0..=0.9).contains(&share), "it is not from 0 to 0.9");
    Ok(share)
}
