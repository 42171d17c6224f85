//! The fused GPT's blocks, with a mixture of experts in place of each feed-forward network.

use burn::prelude::*;
use burn_tile::nn::{
    LayerNorm, MhaInput, MixtureOfExperts, MixtureOfExpertsConfig, MultiHeadAttention, TransformerEncoderLayer,
};

use super::GptConfig;
use super::fused::{Blocks, FusedGpt};

/// The weight of each layer's load-balancing loss, above its least value of 1.
const BALANCE: f64 = 0.01;

#[derive(Module, Debug)]
pub struct ExpertBlocks {
    layers: Vec<Block>,
}

#[derive(Module, Debug)]
struct Block {
    mha: MultiHeadAttention,
    experts: MixtureOfExperts,
    before_attention: LayerNorm,
    before_experts: LayerNorm,
}

impl GptConfig {
    /// Each token takes two experts, which together are as wide as the network that they replace.
    pub fn init_with_experts(&self, count: usize, device: &Device) -> Result<FusedGpt<ExpertBlocks>, burn_tile::Error> {
        let config = MixtureOfExpertsConfig::new(self.width, 2 * self.width, count);
        let experts =
            (0..self.layers).map(|_| MixtureOfExperts::new(&config, device)).collect::<Result<Vec<_>, _>>()?;
        let block = |(TransformerEncoderLayer { mha, norm_1, norm_2, .. }, experts)| Block {
            mha,
            experts,
            before_attention: norm_2,
            before_experts: norm_1,
        };
        let dense = FusedGpt::from(self.init(device));
        Ok(dense.map_blocks(|it| ExpertBlocks { layers: it.layers.into_iter().zip(experts).map(block).collect() }))
    }
}

impl Blocks for ExpertBlocks {
    fn apply(&self, mut stream: Tensor<3>) -> (Tensor<3>, Vec<Tensor<1>>) {
        let mut losses = Vec::new();
        for Block { mha, experts, before_attention, before_experts } in &self.layers {
            let attended = mha.forward(MhaInput::self_attn(before_attention.forward(stream.clone())).causal());
            let (normed, sum) = before_experts.forward_residual(attended, stream);
            let (mixture, balance) = experts.forward_with_balance(normed);
            stream = sum + mixture;
            losses.push((balance - 1) * BALANCE);
        }
        (stream, losses)
    }
}
