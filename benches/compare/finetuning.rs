//! Time and activation memory of a fine-tuning step, under the settings of the environment.

use std::num::NonZeroUsize;

use anyhow::{Context, Result, ensure};

use crate::measure::Request;
use crate::measure::decoding::publish;
use crate::measure::finetuning::Case;
use crate::table::{Table, milliseconds};
use crate::worker::{Worker, medians};

#[derive(clap::Args)]
pub struct Options {
    /// `plain` is Burn's own modules and LoRA, under the drop-in
    #[arg(long, value_delimiter = ',', default_value = "plain,example", value_parser = ["plain", "example"])]
    forms: Vec<String>,
    /// The lengths of the text
    #[arg(long, value_delimiter = ',', default_value = "512")]
    tokens: Vec<NonZeroUsize>,
    #[arg(long, default_value = "30")]
    layers: NonZeroUsize,
    /// Timed steps, after one that compiles and weighs. The median counts
    #[arg(long, default_value = "3")]
    rounds: NonZeroUsize,
}

pub fn run(options: &Options, table: &mut Table) -> Result<()> {
    let folder = tempfile::tempdir()?;
    publish(folder.path(), options.layers.get())?;
    let folder = folder.path().to_str().context("the temporary folder's name is not text")?;
    let mut sides = options.forms.iter().map(|_| Worker::warm(&[])).collect::<Result<Vec<_>>>()?;
    table.begin(&sides[0].identity()?.name, &[("form", 8), ("tokens", 6), ("ms a step", 10), ("MiB added", 9)])?;
    for tokens in options.tokens.iter().map(|it| it.get()) {
        let load = |(side, form): (&mut Worker, &String)| {
            side.ask(&Request::LoadStep(Case { folder: folder.into(), is_plain: form == "plain", tokens }))
        };
        let weighed: Vec<(f32, u64)> = sides.iter_mut().zip(&options.forms).map(load).collect::<Result<_>>()?;
        ensure!(
            weighed.iter().all(|it| (it.0 / weighed[0].0 - 1.0).abs() < 1e-2),
            "the forms' losses differ: {weighed:?}"
        );
        let times = medians(sides.len(), options.rounds.get(), |side| sides[side].ask(&Request::TimeStep))?;
        for ((form, seconds), (_, bytes)) in options.forms.iter().zip(times).zip(weighed) {
            table.push(vec![form.clone(), tokens.to_string(), milliseconds(seconds), (bytes >> 20).to_string()])?;
        }
    }
    Ok(())
}
