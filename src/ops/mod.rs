//! Tile kernels as differentiable functions.
//!
//! They work with or without [`install`](crate::install); with it, they also fuse with what
//! follows. Where no tile kernel can run, they are Burn's own operations, and
//! [`report`](crate::report()) says why.

mod attention;
mod blocks;
mod cache;
mod convolution;
mod custom;
mod dispatch;
mod dropout;
mod experts;
mod gated;
mod grouped;
mod linear;
mod lora;
mod loss;
mod matmul;
mod norm;
mod offsets;
mod packed;
mod pooling;
mod projections;
#[cfg(feature = "remote")]
pub mod remote;
mod rotary;
mod softmax;
#[cfg(any(test, feature = "op-table"))]
#[doc(hidden)]
pub mod table;
#[cfg(all(test, feature = "wgpu"))]
mod tests;

pub(crate) use attention::{Attend, Extras};
pub use attention::{attention, sliding_attention, try_attention, varlen_attention, varlen_sliding_attention};
pub use blocks::{BlockWeight, block_linear};
pub use cache::KvCache;
pub use convolution::{conv1d, conv2d};
pub use custom::{Custom, custom};
pub(crate) use dispatch::{leave_to_burn, or_panic};
pub use experts::gated_experts;
pub use gated::{gated, gated_linear};
pub use grouped::{grouped_matmul, try_grouped_matmul};
pub(crate) use linear::activate;
pub use linear::{linear, linear_with};
pub use lora::lora_linear;
pub use loss::{
    LossOptions, cross_entropy, cross_entropy_with, linear_cross_entropy, linear_cross_entropy_with,
    sharded_linear_cross_entropy,
};
pub use matmul::{matmul, matmul_accumulate, matmul_plans, matmul_with, try_matmul};
pub use norm::{
    BatchNormOutput, add_layer_norm, add_rms_norm, batch_norm, dropout_add_layer_norm, group_norm, layer_norm,
    rms_norm, try_layer_norm, try_rms_norm,
};
pub use packed::{PackedWeight, pack, pack_with, packed_linear};
pub use pooling::{masked_mean, varlen_mean};
pub(crate) use projections::projections;
pub use rotary::{Pairing, rotary};
pub use softmax::{log_softmax, softmax, try_log_softmax, try_softmax};

pub use crate::kernels::activation::Activation;
pub use crate::tile::BlockFormat;
pub use crate::tune::Candidate;
