//! Burn's modules on the fused [`ops`](crate::ops).
//!
//! Each is made from Burn's own config, or `From` Burn's own module, and has the same parameters, so a checkpoint of either loads
//! into the other.
//!
//! ```
//! use burn::nn::LinearConfig;
//! use burn::prelude::*;
//!
//! let (config, device) = (LinearConfig::new(4, 3), Device::default());
//! let fused = burn_tile::nn::Linear::new(&config, &device).load_record(config.init(&device).into_record());
//! assert_eq!(fused.forward(Tensor::<2>::ones([2, 4], &device)).dims(), [2, 3]);
//! ```

mod attention;
mod channel_norm;
mod encoder;
mod experts;
mod gated;
mod head;
mod linear;
mod norm;
mod packed;
mod rotary;

pub use attention::{MhaInput, MultiHeadAttention};
pub use channel_norm::{BatchNorm, GroupNorm};
pub use encoder::{PositionWiseFeedForward, TransformerEncoder, TransformerEncoderInput, TransformerEncoderLayer};
pub use experts::{MixtureOfExperts, MixtureOfExpertsConfig};
pub use gated::{GatedMlp, SwiGlu};
pub use head::LossHead;
pub use linear::Linear;
pub use norm::{LayerNorm, RmsNorm};
pub use packed::PackedLinear;
pub use rotary::RotaryEncoding;

/// Its probability, where Burn's module would drop anything on this device.
fn rate_of(dropout: &burn::nn::Dropout, device: &burn::tensor::Device) -> Option<f64> {
    (dropout.prob > 0.0 && dropout.training.is_enabled() && device.is_autodiff()).then_some(dropout.prob)
}
