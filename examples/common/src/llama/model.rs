use anyhow::Result;
use burn::prelude::*;

/// What each form of the model can do.
pub trait Model {
    /// Takes the next tokens' embeddings, `[1, tokens, width]`, and gives the logits after each of the `last` ones.
    fn logits(&mut self, tokens: Tensor<3>, last: usize) -> Result<Tensor<3>>;

    /// Empties its cache.
    fn forget(&mut self);
}
