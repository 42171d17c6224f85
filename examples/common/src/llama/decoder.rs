//! The model on `burn-tile`'s ops. A chat and a training step differ only in how they attend.

use std::ops::Range;

use anyhow::Result;
use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::ops::AttentionModuleOptions;
use burn_tile::Error;
use burn_tile::ops::{self, Activation};

use super::adapter::Adapter;
use super::config::LlamaConfig;
use super::linears::Linears;
use super::matrix::Matrix;
use super::pretrained::PretrainedLlama;
use super::projection::Projection::{self, *};
use super::storage::Storage;
use super::weights::{Block, Experts};

/// The projections that share an input.
const GROUPS: [&[Projection]; 4] = [&[Query, Key, Value], &[Output], &[Gate, Up], &[Down]];

#[derive(Clone)]
pub struct Decoder {
    layers: Vec<Layer>,
    /// Before each layer's attention, and then before the head.
    norms: Vec<Tensor<1>>,
    pub head: Linears,
    pub config: LlamaConfig,
}

#[derive(Clone)]
struct Layer {
    /// For each of the [`GROUPS`]. With experts, there are only the attention's two.
    linears: Vec<Linears>,
    head_norms: Option<[Tensor<1>; 2]>,
    mlp_norm: Tensor<1>,
    experts: Option<Experts>,
}

impl Decoder {
    /// Matrices that share an input are stacked, for fewer launches.
    pub fn for_chat(pretrained: &PretrainedLlama, adapter: Option<&Adapter>, device: &Device) -> Result<Self> {
        // `gated_linear` takes a gate and what it multiplies apart, but neither blocks nor an adapter that stays apart.
        let is_unpaired =
            |it: &Matrix| matches!(it.storage, Storage::Blocks(_)) || it.storage.is_quantized() && adapter.is_some();
        let stacks = |group: &[Projection], matrices: &[Matrix]| group[0] != Gate || matrices.iter().any(is_unpaired);
        let decoder = Self::load(pretrained, pretrained.weights().head(false)?, stacks, device)?;
        let mut decoder = adapter.into_iter().fold(decoder, Self::adapted);
        decoder.layers.iter_mut().flat_map(|it| &mut it.linears).for_each(Linears::merge);
        Ok(decoder)
    }

    /// Nothing is stacked, since a slice's gradient is a copy. The head is in f32, as the loss then is.
    pub fn for_training(pretrained: &PretrainedLlama, device: &Device) -> Result<Self> {
        Self::load(pretrained, pretrained.weights().head(true)?, |_, _| false, device)
    }

    fn load(
        pretrained: &PretrainedLlama,
        head: Matrix,
        stacks: impl Fn(&[Projection], &[Matrix]) -> bool,
        device: &Device,
    ) -> Result<Self> {
        let (weights, config) = (pretrained.weights(), pretrained.config.clone());
        let (placement, mut layers, mut norms) = (weights.placement(device)?, Vec::new(), Vec::new());
        for nth in 0..config.layers {
            let linears = GROUPS.into_iter().filter(|it| Projection::all(&config).contains(&it[0])).map(|group| {
                let (matrices, biases) = weights.projections(nth, group)?;
                let matrices = if stacks(group, &matrices) { Matrix::stacked(matrices) } else { matrices };
                Linears::new(matrices, &biases, &placement)
            });
            let linears = linears.collect::<Result<_>>()?;
            let Block { norms: [norm, mlp_norm], head_norms, experts } = weights.block(nth, &placement)?;
            layers.push(Layer { linears, head_norms, mlp_norm, experts });
            norms.push(norm);
        }
        norms.push(weights.last_norm(&placement)?);
        Ok(Self { layers, norms, head: Linears::new(vec![head], &[], &placement)?, config })
    }

    pub fn adapted(mut self, adapter: &Adapter) -> Self {
        for pair in &adapter.pairs {
            let nth = GROUPS.iter().position(|it| it.contains(&pair.projection)).expect("each is in a group");
            let earlier = GROUPS[nth].iter().filter(|it| **it < pair.projection);
            let first = earlier.map(|it| it.shape(&self.config)[0]).sum();
            self.layers[pair.layer].linears[nth].adapt(first, pair.factors(), adapter.scale());
        }
        self
    }

    /// What the head takes, for embeddings of `[1, tokens, width]` and those tokens' rotary tables.
    ///
    /// `attend` is given a layer's number, and its queries, keys and values as `[1, heads, tokens, size]`.
    pub fn normed(
        &self,
        mut stream: Tensor<3>,
        tables: [Tensor<2>; 2],
        mut attend: impl FnMut(usize, [Tensor<4>; 3], AttentionModuleOptions) -> Result<Tensor<4>, Error>,
    ) -> Result<Tensor<3>, Error> {
        let (config, tables) = (&self.config, tables.map(Tensor::unsqueeze::<4>));
        let options = AttentionModuleOptions { is_causal: true, scale: Some(config.attention_scale()), softcap: None };
        let epsilon = config.stream_epsilon();
        let mut normed = ops::try_rms_norm(stream.clone(), self.norms[0].clone(), epsilon)?;
        for (nth, layer) in self.layers.iter().enumerate() {
            let attended = attend(nth, layer.heads(normed, &tables, config)?, options)?;
            let branch = layer.linears[1].forward(attended.swap_dims(1, 2).flatten(2, 3))?;
            (normed, stream) = ops::add_rms_norm(branch, stream, layer.mlp_norm.clone(), epsilon)?;
            let branch = match &layer.experts {
                Some(experts) => mixture(experts, normed.flatten(0, 1))?.unsqueeze(),
                None => layer.linears[3].forward(gated(&layer.linears[2], normed, config.inner)?)?,
            };
            (normed, stream) = ops::add_rms_norm(branch, stream, self.norms[nth + 1].clone(), epsilon)?;
        }
        Ok(normed)
    }
}

impl Layer {
    fn heads(
        &self,
        normed: Tensor<3>,
        [cos, sin]: &[Tensor<4>; 2],
        config: &LlamaConfig,
    ) -> Result<[Tensor<4>; 3], Error> {
        let ([batch, count, _], &LlamaConfig { heads, key_heads, head_size, .. }) = (normed.dims(), config);
        let (outputs, turned) = (self.linears[0].apply(normed)?, heads + key_heads);
        let of = |heads: Range<usize>| {
            outputs.columns(heads.start * head_size..heads.end * head_size).reshape([
                batch,
                count,
                heads.len(),
                head_size,
            ])
        };
        let turn = |it: Tensor<4>| ops::rotary(it.swap_dims(1, 2), cos.clone(), sin.clone(), config.pairing);
        let [query, key] = match self.head_norms.clone() {
            None if outputs.are_joined_until(turned * head_size) => {
                let both = turn(of(0..turned))?;
                [both.clone().narrow(1, 0, heads), both.narrow(1, heads, key_heads)]
            }
            None => [turn(of(0..heads))?, turn(of(heads..turned))?],
            Some([of_queries, of_keys]) => [
                turn(ops::try_rms_norm(of(0..heads), of_queries, config.epsilon)?)?,
                turn(ops::try_rms_norm(of(heads..turned), of_keys, config.epsilon)?)?,
            ],
        };
        Ok([query, key, of(turned..turned + key_heads).swap_dims(1, 2)])
    }
}

fn gated(gate_and_up: &Linears, normed: Tensor<3>, inner: usize) -> Result<Tensor<3>, Error> {
    match gate_and_up.tensors().and_then(|it| <[_; 2]>::try_from(it).ok()).filter(|it| it[0].0.dims()[1] == inner) {
        Some([gate, up]) => ops::gated_linear(normed, gate, up, Activation::Silu),
        None => {
            let outputs = gate_and_up.apply(normed)?;
            ops::gated(outputs.columns(0..inner), outputs.columns(inner..2 * inner), Activation::Silu)
        }
    }
}

/// A choice outside a shard's experts adds nothing there.
fn mixture(Experts { router, shards, chosen }: &Experts, tokens: Tensor<2>) -> Result<Tensor<2>, Error> {
    let logits = ops::linear_with(tokens.clone(), router.clone(), None, Activation::Identity)?.cast(DType::F32);
    let (_, choices) = logits.clone().detach().topk_with_indices(*chosen, 1);
    let (shares, each) = (ops::try_softmax(logits.gather(1, choices.clone()), 1)?, shards[0][0].dims()[0]);
    let of_shard = |(nth, weights): (usize, &[Tensor<3>; 3])| {
        let choices = if nth == 0 { choices.clone() } else { choices.clone() - (nth * each) as i64 };
        ops::gated_experts(tokens.clone(), choices, shares.clone(), weights.clone(), Activation::Silu)
    };
    shards.iter().enumerate().map(of_shard).reduce(|sum, part| Ok(sum? + part?)).expect("there is an expert")
}

/// The start of the residual stream for these tokens, shaped `[1, tokens, width]`.
pub fn embed(embedding: &Matrix, tokens: &[u32], config: &LlamaConfig, place: (&Device, DType)) -> Tensor<3> {
    let mut values = embedding.rows(tokens.iter().map(|it| *it as usize..*it as usize + 1)).values();
    values.iter_mut().for_each(|it| *it *= config.embedding_scale());
    Tensor::from_data(TensorData::new(values, [1, tokens.len(), config.width]), place)
}
