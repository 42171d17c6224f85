use std::num::NonZeroUsize;

use anyhow::{Result, ensure};

use crate::flags;
use crate::greedy::greedy;

#[derive(Clone, clap::Args)]
pub struct Sampling {
    /// 0 takes the likeliest token, and more draws from a flatter distribution
    #[arg(long, default_value_t = 0.0, value_parser = flags::temperature, allow_hyphen_values = true)]
    pub temperature: f32,
    /// Draw among this many of the likeliest tokens
    #[arg(long)]
    pub top_k: Option<NonZeroUsize>,
    /// Draw among the likeliest tokens that together have this probability
    #[arg(long, default_value_t = 1.0, value_parser = probability, allow_hyphen_values = true)]
    pub top_p: f64,
    /// Seeds the draws
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
}

impl Sampling {
    pub fn draw(&self, logits: &[f32], random: &mut fastrand::Rng) -> u32 {
        if self.temperature == 0.0 {
            return greedy(logits);
        }
        let mut ranked: Vec<(u32, f32)> = (0..).zip(logits.iter().copied()).collect();
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        ranked.truncate(self.top_k.map_or(usize::MAX, NonZeroUsize::get));
        let weights = ranked.iter().map(|it| (f64::from(it.1 - ranked[0].1) / f64::from(self.temperature)).exp());
        let sums: Vec<f64> = weights
            .scan(0.0, |sum, weight| {
                *sum += weight;
                Some(*sum)
            })
            .collect();
        let last = sums.partition_point(|sum| *sum < self.top_p * sums[sums.len() - 1]);
        let drawn = random.f64() * sums[last];
        ranked[sums.partition_point(|sum| *sum <= drawn).min(last)].0
    }
}

fn probability(text: &str) -> Result<f64> {
    let probability: f64 = text.parse()?;
    ensure!(probability > 0.0 && probability <= 1.0, "it is not above 0 and at most 1");
    Ok(probability)
}
