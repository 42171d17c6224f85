use burn::nn::Dropout;
use burn::nn::activation as stock_activation;
use burn::nn::transformer::{self as stock, TransformerEncoderConfig};
use burn::prelude::*;

use super::attention::Visibility;
use super::{LayerNorm, Linear, MhaInput, MultiHeadAttention};
use crate::ops::Activation;

/// Burn's `TransformerEncoder` on the fused modules. Each norm also applies the dropout and adds the residual before it.
///
/// ```
/// use burn::nn::transformer::TransformerEncoderConfig;
/// use burn::prelude::*;
/// use burn_tile::nn::{TransformerEncoder, TransformerEncoderInput};
///
/// let device = Device::default();
/// let encoder = TransformerEncoder::from(TransformerEncoderConfig::new(8, 16, 2, 1).init(&device));
/// let two_sentences = TransformerEncoderInput::new(Tensor::ones([1, 7, 8], &device)).offsets(&[0, 2, 7]);
/// assert_eq!(encoder.forward(two_sentences).dims(), [1, 7, 8]);
/// ```
#[derive(Module, Debug)]
#[non_exhaustive]
pub struct TransformerEncoder {
    /// In the order in which they run.
    pub layers: Vec<TransformerEncoderLayer>,
}

/// One layer of a [`TransformerEncoder`], with the fields of Burn's.
#[derive(Module, Debug)]
#[non_exhaustive]
pub struct TransformerEncoderLayer {
    /// Self-attention.
    pub mha: MultiHeadAttention,
    /// The feed-forward network.
    pub pwff: PositionWiseFeedForward,
    /// Between the two.
    pub norm_1: LayerNorm,
    /// After both, or with `norm_first` before both.
    pub norm_2: LayerNorm,
    /// On each one's output.
    pub dropout: Dropout,
    norm_first: bool,
}

/// Burn's `PositionWiseFeedForward`. ReLU and GELU run in the first layer's kernel.
#[derive(Module, Debug)]
#[non_exhaustive]
pub struct PositionWiseFeedForward {
    /// To the inner width.
    pub linear_inner: Linear,
    /// Back from it.
    pub linear_outer: Linear,
    /// Between the two.
    pub dropout: Dropout,
    /// Any other activation, which like Burn's is no part of a checkpoint.
    #[module(skip)]
    unfused: Option<stock_activation::Activation>,
}

/// Burn's `TransformerEncoderInput`, whose fields no other module can read.
#[derive(Clone, Debug)]
pub struct TransformerEncoderInput {
    tensor: Tensor<3>,
    visibility: Visibility,
}

impl TransformerEncoderInput {
    /// `[batch, positions, d_model]`.
    pub fn new(tensor: Tensor<3>) -> Self {
        Self { tensor, visibility: Visibility::default() }
    }

    /// As [`MhaInput::mask_pad`].
    #[must_use]
    pub fn mask_pad(mut self, mask: Tensor<2, Bool>) -> Self {
        self.visibility.mask_pad = Some(mask);
        self
    }

    /// As [`MhaInput::mask_attn`].
    #[must_use]
    pub fn mask_attn(mut self, mask: Tensor<3, Bool>) -> Self {
        self.visibility.mask_attn = Some(mask);
        self
    }

    /// As [`MhaInput::causal`].
    #[must_use]
    pub fn causal(mut self) -> Self {
        self.visibility.is_causal = true;
        self
    }

    /// As [`MhaInput::offsets`]. No layer then does any work for padding.
    #[must_use]
    pub fn offsets(mut self, offsets: &[usize]) -> Self {
        self.visibility.offsets = Some(offsets.to_vec());
        self
    }
}

impl TransformerEncoder {
    /// Initialises the parameters as `config.init(device)` does.
    pub fn new(config: &TransformerEncoderConfig, device: &Device) -> Self {
        config.init(device).into()
    }

    /// Keeps the shape of the input.
    ///
    /// # Panics
    /// As its modules do.
    #[track_caller]
    pub fn forward(&self, input: TransformerEncoderInput) -> Tensor<3> {
        through(&self.layers, input)
    }
}

impl TransformerEncoderLayer {
    /// This layer alone.
    ///
    /// # Panics
    /// As its modules do.
    #[track_caller]
    pub fn forward(&self, input: TransformerEncoderInput) -> Tensor<3> {
        through(std::slice::from_ref(self), input)
    }
}

#[track_caller]
fn through(layers: &[TransformerEncoderLayer], input: TransformerEncoderInput) -> Tensor<3> {
    let TransformerEncoderInput { tensor: mut stream, visibility } = input;
    // What an earlier layer has yet to add to the stream.
    let mut pending: Option<(Tensor<3>, &Dropout)> = None;
    for TransformerEncoderLayer { mha, pwff, norm_1, norm_2, dropout, norm_first } in layers {
        let attend = |tensor| {
            let mut input = MhaInput::self_attn(tensor);
            input.visibility = visibility.clone();
            mha.forward(input)
        };
        if *norm_first {
            let (normed, sum) = match pending.take() {
                Some((branch, dropout)) => norm_2.forward_dropout_residual(branch, dropout, stream),
                None => (norm_2.forward(stream.clone()), stream),
            };
            let (normed, sum) = norm_1.forward_dropout_residual(attend(normed), dropout, sum);
            (pending, stream) = (Some((pwff.forward(normed), dropout)), sum);
        } else {
            stream = settled(stream, pending.take());
            stream = norm_1.forward_dropout_residual(attend(stream.clone()), dropout, stream).0;
            stream = norm_2.forward_dropout_residual(pwff.forward(stream.clone()), dropout, stream).0;
        }
    }
    settled(stream, pending)
}

fn settled(stream: Tensor<3>, pending: Option<(Tensor<3>, &Dropout)>) -> Tensor<3> {
    pending.into_iter().fold(stream, |stream, (branch, dropout)| stream + dropout.forward(branch))
}

impl PositionWiseFeedForward {
    /// Keeps the shape of `input`.
    ///
    /// # Panics
    /// As [`Linear::forward`].
    #[track_caller]
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        let inner = self.unfused.iter().fold(self.linear_inner.forward(input), |it, activation| activation.forward(it));
        self.linear_outer.forward(self.dropout.forward(inner))
    }
}

impl From<stock::PositionWiseFeedForward> for PositionWiseFeedForward {
    fn from(
        stock::PositionWiseFeedForward { linear_inner, linear_outer, dropout, activation }: stock::PositionWiseFeedForward,
    ) -> Self {
        let (fused, unfused) = match activation {
            stock_activation::Activation::Relu(_) => (Activation::Relu, None),
            stock_activation::Activation::Gelu(it) if it.approximate => (Activation::GeluApproximate, None),
            stock_activation::Activation::Gelu(_) => (Activation::Gelu, None),
            other => (Activation::Identity, Some(other)),
        };
        Self {
            linear_inner: Linear::from(linear_inner).with_activation(fused),
            linear_outer: linear_outer.into(),
            dropout,
            unfused,
        }
    }
}

impl From<stock::TransformerEncoderLayer> for TransformerEncoderLayer {
    fn from(stock: stock::TransformerEncoderLayer) -> Self {
        let stock::TransformerEncoderLayer { mha, pwff, norm_1, norm_2, dropout, norm_first } = stock;
        Self { mha: mha.into(), pwff: pwff.into(), norm_1: norm_1.into(), norm_2: norm_2.into(), dropout, norm_first }
    }
}

impl From<stock::TransformerEncoder> for TransformerEncoder {
    fn from(stock: stock::TransformerEncoder) -> Self {
        Self { layers: stock.layers.into_iter().map(Into::into).collect() }
    }
}
