//! Tokens a second for each form of the example's Llama, under the settings of the environment.

use std::num::NonZeroUsize;

use anyhow::{Context, Result, ensure};

use crate::measure::Request;
use crate::measure::decoding::{Case, publish};
use crate::table::{Table, milliseconds};
use crate::worker::{Worker, medians};

/// How far a form's logits may lie from the first form's, as a share of the largest.
const ALLOWED_ERROR: f32 = 0.05;

#[derive(clap::Args)]
pub struct Options {
    /// The forms of the model. `stock` is the plain form without the plugin
    #[arg(long, value_delimiter = ',', default_value = "plain,fused,graph")]
    #[arg(value_parser = ["stock", "plain", "fused", "graph"])]
    forms: Vec<String>,
    #[arg(long, default_value = "f16", value_parser = ["f32", "f16", "q8", "q4"])]
    weights: String,
    #[arg(long, default_value = "30")]
    layers: NonZeroUsize,
    /// Tokens in a round
    #[arg(long, default_value = "32")]
    tokens: NonZeroUsize,
    /// Timed rounds, after one that compiles. The median counts
    #[arg(long, default_value = "5")]
    rounds: NonZeroUsize,
}

pub fn run(options: &Options, table: &mut Table) -> Result<()> {
    let folder = tempfile::tempdir()?;
    publish(folder.path(), options.layers.get())?;
    let (mut sides, mut expected) = (Vec::new(), None);
    for name in &options.forms {
        let (variables, form) =
            if name == "stock" { (&[("BURN_TILE", "off")][..], "plain") } else { (&[][..], name.as_str()) };
        let folder = folder.path().to_str().context("the temporary folder's name is not text")?.into();
        let case = Case { folder, form: form.into(), weights: options.weights.clone(), tokens: options.tokens.get() };
        let mut worker = Worker::warm(variables)?;
        let logits: Vec<f32> = worker.ask(&Request::LoadDecoder(case))?;
        let expected: &Vec<f32> = expected.get_or_insert_with(|| logits.clone());
        let allowed = ALLOWED_ERROR * expected.iter().fold(0.0, |most, it| it.abs().max(most));
        ensure!(logits.iter().zip(expected).all(|(a, b)| (a - b).abs() <= allowed), "{name} gives other logits");
        sides.push(worker);
    }
    table.begin(&sides[0].identity()?.name, &[("form", 6), ("ms a token", 10), ("tokens a second", 15)])?;
    let times = medians(sides.len(), options.rounds.get(), |side| sides[side].ask(&Request::Decode))?;
    for (form, seconds) in options.forms.iter().zip(times) {
        table.push(vec![form.clone(), milliseconds(seconds), format!("{:.2}", seconds.recip())])?;
    }
    Ok(())
}
