//! Embeds lines of text with a model of the BERT family, and ranks them against a query.

use std::io::{Write, stdout};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use burn::prelude::*;
use burn_tile_examples::bert::model::Form;
use burn_tile_examples::bert::pretrained::PretrainedBert;
use burn_tile_examples::footprint::Footprint;
use burn_tile_examples::{exit_code, text};
use clap::Parser;
use indicatif::ProgressBar;
use serde_json::json;

const SAMPLE_QUERY: &str = "How can I make training faster?";
const SAMPLE_LINES: &str = "\
The cat sleeps on the warm windowsill all afternoon.
Mixed precision speeds up learning on a GPU.
Bread needs flour, water, salt and time.
A larger batch keeps the accelerator busy, so each epoch takes less time.
The night train to Vienna leaves at ten.";

/// Embeds lines of text on tile kernels. With neither a file nor a query, it ranks a few sample lines.
#[derive(Parser)]
struct Arguments {
    /// A text with one sentence a line. Blank lines are left out
    file: Option<PathBuf>,
    /// Rank the lines by their likeness to this. Without it, each line's embedding is printed as JSON
    #[arg(long)]
    query: Option<String>,
    /// How many of the ranked lines to print
    #[arg(long, default_value = "10")]
    top: NonZeroUsize,
    /// A name on the Hugging Face hub, or a folder as `transformers` saves it
    #[arg(long, default_value = "sentence-transformers/all-MiniLM-L6-v2")]
    model: String,
    /// Put the model's prompt of this name before each line [default: its prompt for documents beside a query, and
    /// otherwise its default one]
    #[arg(long, value_name = "NAME")]
    prompt_name: Option<String>,
    /// How the model is written
    #[arg(long, default_value = "varlen")]
    form: Form,
    /// Lines that are embedded at once
    #[arg(long, default_value = "32")]
    batch: NonZeroUsize,
    /// Cut off a line that has more tokens than the model takes, and do not refuse it
    #[arg(long)]
    truncate: bool,
    /// Print what ran where at the end
    #[arg(long)]
    report: bool,
}

fn main() -> ExitCode {
    env_logger::init();
    exit_code(run(&Arguments::parse()))
}

fn run(arguments: &Arguments) -> Result<()> {
    burn_tile::cache_kernels();
    burn_tile::install()?;
    let text = arguments.file.as_deref().map_or_else(|| Ok(SAMPLE_LINES.into()), text::read)?;
    let query = arguments.query.as_deref().or(arguments.file.is_none().then_some(SAMPLE_QUERY));
    let lines = text::numbered_lines(&text);
    ensure!(!lines.is_empty(), "the file has no text");

    let (pretrained, device) = (PretrainedBert::find(&arguments.model, arguments.truncate)?, Device::default());
    let usage = &pretrained.usage;
    let [for_lines, for_query] = usage.prompts(arguments.prompt_name.as_deref(), query.is_some())?;
    let encode = |prompt: &str, text: &str| pretrained.encode(&format!("{prompt}{text}"));
    let encoded = lines.iter().map(|(number, line)| encode(for_lines, line).with_context(|| format!("line {number}")));
    let asked = query.map(|it| encode(for_query, it).context("--query"));
    let sentences = encoded.chain(asked).collect::<Result<Vec<_>>>()?;
    ensure_fits(&pretrained, &sentences, arguments.batch.get(), &device)?;

    let (embedder, progress) = (pretrained.load(&device)?, ProgressBar::new(sentences.len() as u64));
    let mut values: Vec<f32> = Vec::new();
    for batch in sentences.chunks(arguments.batch.get()) {
        let rows = embedder.embed(&batch.iter().map(Vec::as_slice).collect::<Vec<_>>(), arguments.form)?;
        values.extend(rows.try_into_data()?.iter::<f32>());
        progress.inc(batch.len() as u64);
    }
    progress.finish_and_clear();
    ensure!(values.iter().all(|it| it.is_finite()), "the model gave values that are not finite");

    let embeddings: Vec<Vec<f32>> =
        values.chunks(pretrained.config.hidden_size).map(|it| usage.shortened(it)).collect();
    let mut out = stdout().lock();
    match query.zip(embeddings.last()) {
        Some((query, sought)) => {
            let mut ranked: Vec<_> =
                embeddings.iter().map(|it| usage.similarity.between(it, sought)).zip(&lines).collect();
            ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
            writeln!(out, "likeness   line  to: {}", printable(query))?;
            for (likeness, (number, line)) in ranked.into_iter().take(arguments.top.get()) {
                writeln!(out, "{likeness:>8.4} {number:>6}  {}", printable(line))?;
            }
        }
        None => {
            for ((number, line), embedding) in lines.iter().zip(embeddings) {
                writeln!(out, "{}", json!({ "line": number, "text": line, "embedding": embedding }))?;
            }
        }
    }
    if arguments.report {
        eprintln!("{}", burn_tile::report());
    }
    Ok(())
}

fn ensure_fits(pretrained: &PretrainedBert, sentences: &[Vec<u32>], batch: usize, device: &Device) -> Result<()> {
    let (config, tokens) =
        (&pretrained.config, sentences.chunks(batch).map(|it| it.iter().map(Vec::len).sum()).fold(0, usize::max));
    let (table, inner) =
        (config.vocab_size as f64 * config.hidden_size as f64, tokens as f64 * config.intermediate_size as f64);
    let footprint = Footprint { largest_tensor: table.max(inner), on_each_device: table + inner, on_host: table };
    footprint.ensure_fits(&format!("this --model with --batch {batch}"), std::slice::from_ref(device))
}

/// A terminal would obey control characters.
fn printable(text: &str) -> String {
    text.chars().map(|it| if it.is_control() { ' ' } else { it }).collect()
}
