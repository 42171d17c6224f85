//! Chooses the next token from its logits, for every model that writes text.

use std::collections::BTreeSet;

/// The steps apply in the order of the fields, as in `transformers`.
#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    /// These are never drawn.
    pub suppressed: Vec<u32>,
    /// It lowers the logit of each token among the last `penalty_window`.
    pub repetition_penalty: f32,
    pub penalty_window: usize,
    /// 0 takes the likeliest token.
    pub temperature: f32,
    /// 0 keeps all tokens.
    pub top_k: usize,
    pub top_p: f64,
    /// The least probability of a token that is kept, as a share of the likeliest token's.
    pub min_p: f64,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            suppressed: Vec::new(),
            repetition_penalty: 1.0,
            penalty_window: usize::MAX,
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
        }
    }
}

impl Sampling {
    /// The token after `text`.
    pub fn draw(&self, logits: &[f32], text: &[u32], random: &mut fastrand::Rng) -> u32 {
        let logits = self.penalized(logits, text);
        if self.temperature == 0.0 {
            return greedy(&logits);
        }
        let mut ranked: Vec<(u32, f32)> = (0..).zip(logits).collect();
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        if self.top_k > 0 {
            ranked.truncate(self.top_k);
        }
        let weights = ranked.iter().map(|it| (f64::from(it.1 - ranked[0].1) / f64::from(self.temperature)).exp());
        let likely = weights.clone().take_while(|it| *it >= self.min_p).count();
        let sums: Vec<f64> = weights
            .scan(0.0, |sum, weight| {
                *sum += weight;
                Some(*sum)
            })
            .collect();
        let last = sums.partition_point(|sum| *sum < self.top_p * sums[sums.len() - 1]).min(likely.saturating_sub(1));
        let drawn = random.f64() * sums[last];
        ranked[sums.partition_point(|sum| *sum <= drawn).min(last)].0
    }

    fn penalized(&self, logits: &[f32], text: &[u32]) -> Vec<f32> {
        let recent: BTreeSet<&u32> = text.iter().rev().take(self.penalty_window).collect();
        let mut logits = logits.to_vec();
        for token in recent {
            let logit = &mut logits[*token as usize];
            *logit = if *logit < 0.0 { *logit * self.repetition_penalty } else { *logit / self.repetition_penalty };
        }
        for token in &self.suppressed {
            if let Some(logit) = logits.get_mut(*token as usize) {
                *logit = f32::NEG_INFINITY;
            }
        }
        logits
    }
}

/// The first of the likeliest tokens.
pub fn greedy(logits: &[f32]) -> u32 {
    (0..).zip(logits).min_by(|a, b| b.1.total_cmp(a.1)).map_or(0, |(token, _)| token)
}
