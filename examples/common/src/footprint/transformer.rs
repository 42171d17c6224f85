use super::Footprint;

/// A weight, its gradient and AdamW's two moments.
const COPIES: f64 = 4.0;
/// What a block's modules and tensors take on the host, however narrow they are.
const BLOCK_OVERHEAD: f64 = 4096.0;

pub struct Transformer {
    pub vocabulary: usize,
    pub width: usize,
    /// The width inside the feed-forward network.
    pub inner: usize,
    pub heads: usize,
    pub layers: usize,
    /// Whether a step holds all its logits at once, as a fused loss does not.
    pub keeps_logits: bool,
}

impl Transformer {
    /// Of a step on `batch` windows of `context` tokens.
    pub fn footprint(&self, batch: usize, context: usize) -> Footprint {
        let [vocabulary, width, inner, heads, layers, batch, context] =
            [self.vocabulary, self.width, self.inner, self.heads, self.layers, batch, context].map(|it| it as f64);
        let weights = (vocabulary + context) * width + layers * width * (4.0 * width + 2.0 * inner);
        let (tokens, scores) = (batch * context, batch * heads * context * context);
        let logits = if self.keeps_logits { tokens * vocabulary } else { 0.0 };
        let kept_for_gradients = layers * (tokens * (8.0 * width + 2.0 * inner) + scores) + 2.0 * (scores + logits);
        Footprint {
            largest_tensor: (width.max(tokens) * inner).max(scores).max(logits),
            on_each_device: (COPIES * weights).max(weights + kept_for_gradients),
            on_host: weights + tokens + layers * BLOCK_OVERHEAD,
        }
    }
}
