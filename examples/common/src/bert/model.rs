//! The encoder on Burn's modules, and the same weights on the fused ones.

use burn::nn::transformer::{TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput};
use burn::nn::{Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig};
use burn::prelude::*;
use burn_tile::{Error, nn, ops};
use serde::{Deserialize, Serialize};

use super::config::BertConfig;

/// How the model is written.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, Serialize, Deserialize)]
pub enum Form {
    /// On Burn's modules, with sentences padded to one length
    Plain,
    /// On the fused modules, padded likewise
    Padded,
    /// On the fused modules, with sentences end to end
    Varlen,
}

/// Which tokens make a sentence's embedding.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pooling {
    Mean,
    First,
}

#[derive(Module, Debug)]
pub struct Bert {
    words: Embedding,
    positions: Embedding,
    types: Option<Embedding>,
    norm: LayerNorm,
    encoder: TransformerEncoder,
    first_position: usize,
}

impl BertConfig {
    pub fn init(&self, device: &Device) -> Bert {
        let (width, epsilon) = (self.hidden_size, self.epsilon());
        let embedding = |rows| EmbeddingConfig::new(rows, width).init(device);
        let encoder = TransformerEncoderConfig::new(
            width,
            self.intermediate_size,
            self.num_attention_heads,
            self.num_hidden_layers,
        );
        Bert {
            words: embedding(self.vocab_size),
            positions: embedding(self.max_position_embeddings),
            types: self.token_types().map(embedding),
            norm: LayerNormConfig::new(width).with_epsilon(epsilon).init(device),
            encoder: encoder
                .with_dropout(0.0)
                .with_layer_norm_eps(epsilon)
                .with_activation(self.activation())
                .init(device),
            first_position: self.first_position(),
        }
    }
}

pub struct Embedder {
    stock: Bert,
    /// These share its weights.
    norm: nn::LayerNorm,
    encoder: nn::TransformerEncoder,
    pooling: Pooling,
    is_normalized: bool,
    device: Device,
}

impl Embedder {
    pub fn new(stock: Bert, pooling: Pooling, device: &Device) -> Self {
        Self {
            norm: stock.norm.clone().into(),
            encoder: stock.encoder.clone().into(),
            stock,
            pooling,
            is_normalized: true,
            device: device.clone(),
        }
    }

    /// Whether each embedding is scaled to length 1, as it is by default.
    pub fn normalized(self, is_normalized: bool) -> Self {
        Self { is_normalized, ..self }
    }

    /// A row for each sentence. There is a sentence, and each has a token.
    pub fn embed(&self, sentences: &[&[u32]], form: Form) -> Result<Tensor<2>, Error> {
        let pooled = if form == Form::Varlen { self.end_to_end(sentences)? } else { self.padded(sentences, form)? };
        if !self.is_normalized {
            return Ok(pooled);
        }
        Ok(pooled.clone() / (pooled.square().sum_dim(1) + 1e-24).sqrt())
    }

    fn end_to_end(&self, sentences: &[&[u32]]) -> Result<Tensor<2>, Error> {
        let mut offsets = vec![0];
        sentences.iter().for_each(|it| offsets.push(offsets[offsets.len() - 1] + it.len()));
        let (words, positions) = self.look_up(sentences.iter().flat_map(|it| it.iter().copied().enumerate()), 1);
        let input = nn::TransformerEncoderInput::new(self.norm.forward_residual(words, positions).0).offsets(&offsets);
        let hidden: Tensor<2> = self.encoder.forward(input).squeeze_dim(0);
        match self.pooling {
            Pooling::Mean => ops::varlen_mean(hidden, &offsets),
            Pooling::First => Ok(hidden.select(0, self.indices(offsets[..sentences.len()].to_vec()))),
        }
    }

    fn padded(&self, sentences: &[&[u32]], form: Form) -> Result<Tensor<2>, Error> {
        let (batch, longest) = (sentences.len(), sentences.iter().map(|it| it.len()).fold(0, usize::max));
        let slots =
            || sentences.iter().flat_map(|it| (0..longest).map(|position| (position, it.get(position).copied())));
        let mask = TensorData::new(slots().map(|it| it.1.is_none()).collect(), [batch, longest]);
        let mask = Tensor::<2, Bool>::from_data(mask, &self.device);
        let (words, positions) = self.look_up(slots().map(|(position, token)| (position, token.unwrap_or(0))), batch);
        let hidden = if form == Form::Plain {
            self.stock.encoder.forward(
                TransformerEncoderInput::new(self.stock.norm.forward(words + positions)).mask_pad(mask.clone()),
            )
        } else {
            self.encoder.forward(
                nn::TransformerEncoderInput::new(self.norm.forward_residual(words, positions).0).mask_pad(mask.clone()),
            )
        };
        match (self.pooling, form) {
            (Pooling::First, _) => Ok(hidden.narrow(1, 0, 1).squeeze_dim(1)),
            (Pooling::Mean, Form::Plain) => {
                let counted = mask.bool_not().float().unsqueeze_dim(2);
                let sums = (hidden * counted.clone()).sum_dim(1);
                // A sum has the direction of the mean.
                Ok(if self.is_normalized { sums } else { sums / counted.sum_dim(1) }.squeeze_dim(1))
            }
            (Pooling::Mean, _) => ops::masked_mean(hidden, mask),
        }
    }

    /// From each token's position and number, its word's and its type's embedding, and its position's.
    fn look_up(&self, tokens: impl Iterator<Item = (usize, u32)>, batch: usize) -> (Tensor<3>, Tensor<3>) {
        let Bert { words, positions, types, first_position, .. } = &self.stock;
        let (places, tokens): (Vec<_>, Vec<_>) =
            tokens.map(|(place, token)| (first_position + place, token as usize)).unzip();
        let shape = [batch, tokens.len() / batch, words.weight.dims()[1]];
        let [first_types, places, tokens] = [vec![0; tokens.len()], places, tokens].map(|it| self.indices(it));
        let rows = |table: &Embedding, indices| table.weight.val().select(0, indices);
        let words = types.iter().fold(rows(words, tokens), |sum, types| sum + rows(types, first_types.clone()));
        let positions = rows(positions, places);
        (words.reshape(shape), positions.reshape(shape))
    }

    fn indices(&self, values: Vec<usize>) -> Tensor<1, Int> {
        let shape = [values.len()];
        Tensor::from_data(TensorData::new(values.into_iter().map(|it| it as i32).collect(), shape), &self.device)
    }
}
