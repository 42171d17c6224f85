/// The first of the likeliest tokens.
pub fn greedy(logits: &[f32]) -> u32 {
    (0..).zip(logits).min_by(|a, b| b.1.total_cmp(a.1)).map_or(0, |(token, _)| token)
}
