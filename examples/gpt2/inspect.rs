use anyhow::{Context, Result, ensure};
use burn::prelude::*;
use burn_tile_examples::gpt2::decoder::Decoder;
use burn_tile_examples::gpt2::model::tokens;
use burn_tile_examples::gpt2::pretrained::PretrainedGpt2;
use burn_tile_examples::sampling::greedy;
use serde_json::json;

#[derive(clap::Args)]
pub struct Options {
    /// The text to take logits and the loss of, and to continue
    #[arg(long)]
    text: String,
    /// Greedy tokens to add
    #[arg(long)]
    tokens: usize,
}

pub fn run(model: &str, options: &Options) -> Result<()> {
    let (pretrained, device) = (PretrainedGpt2::find(model)?, Device::default().autodiff());
    let (text, limit) = (pretrained.encode(&options.text)?, pretrained.config.n_positions);
    let (given, total) = (text.len(), text.len().saturating_add(options.tokens));
    ensure!(given > 1 && total <= limit, "--text has {given} tokens; it needs 2, and with --tokens {limit} at most");
    let model = pretrained.load(&device)?;
    let host = |tensor: Tensor<2>| -> Result<Vec<f32>> { Ok(tensor.try_into_data()?.iter().collect()) };

    let loss = model.loss(&[&text], &device)?;
    let gradients = loss.backward();
    let first_layer = model.h.first().and_then(|block| block.attn.c_attn.weight.grad(&gradients));
    // The embedding's gradient is too large to print, so this is each token's sum of squares.
    let squares = model.wte.iter().filter_map(|shard| Some(shard.weight.grad(&gradients)?.square().sum_dim(1)));
    let squares = host(Tensor::cat(squares.collect(), 0))?;

    let (model, device) = (model.valid().packed(), device.without_autodiff());
    let hidden = model.hidden(tokens([&text[..]].into_iter(), &device), &mut [])?;
    let mut decoder = Decoder::new(&model, total, &device);
    let (mut next, mut added) = (text.clone(), Vec::<u32>::new());
    for _ in 0..options.tokens {
        next = vec![greedy(&decoder.feed(&next)?)];
        added.extend(&next);
    }
    let found = json!({
        "tokens": text,
        "greedy": added,
        "logits": host(model.logits(hidden.flatten(0, 1)))?,
        "loss": loss.try_into_scalar::<f32>()?,
        "attention_gradient": host(first_layer.context("the model has no layers")?)?,
        "embedding_gradient_squares": squares,
    });
    Ok(serde_json::to_writer(std::io::BufWriter::new(std::io::stdout()), &found)?)
}
