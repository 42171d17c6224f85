use burn::prelude::*;

use super::{LanguageModel, inputs_and_targets};
use crate::mixed::Optimizer;

/// One optimiser step on windows of equal length, each predicting its own next bytes. Returns the loss.
pub fn learn<M: LanguageModel>(
    model: M,
    windows: &[&[u8]],
    optimizer: &mut Optimizer,
    rate: f64,
    device: &Device,
) -> (M, f32) {
    let (bytes, targets) = inputs_and_targets(windows, device);
    let loss = model.loss(bytes, targets);
    (optimizer.descend(rate, model, loss.clone()), loss.into_scalar())
}
