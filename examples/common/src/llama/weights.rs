//! A model's weights by their names in `transformers`, from either kind of file and in the storage that the user chose.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use burn::prelude::*;
use burn::tensor::DType;
use burn_store::bridge;

use super::config::LlamaConfig;
use super::gguf::Gguf;
use super::linears::Placement;
use super::matrix::Matrix;
use super::projection::Projection;
use super::storage::Storage;
use super::variant::Mixture;
use crate::pretrained::Weights;
use crate::quantization::Bits;

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";
const LAST_NORM: &str = "model.norm.weight";
const NORMS: [&str; 2] = ["input_layernorm", "post_attention_layernorm"];
const HEAD_NORMS: [&str; 2] = ["self_attn.q_norm", "self_attn.k_norm"];
const EXPERTS: [&str; 3] =
    ["block_sparse_moe.router.layer", "block_sparse_moe.input_linear", "block_sparse_moe.output_linear"];

pub enum WeightFile {
    Safetensors(Weights),
    /// With its path.
    Gguf(Box<Gguf>, String),
}

pub struct Matrices {
    file: WeightFile,
    config: LlamaConfig,
    /// What the user chose for the weights. Without a choice, each stays as a GGUF file has it.
    chosen: Option<Storage>,
    /// The storage of each weight that is not quantized, which is also the type of the activations.
    pub floats: Storage,
    /// The bytes past which a matrix is cut, if they are fewer than the device's largest buffer has.
    pub largest_buffer: usize,
}

/// The weights of a layer that are no [`Projection`].
pub struct Block {
    /// Before the attention, and before the MLP.
    pub norms: [Tensor<1>; 2],
    /// Of each head's queries and keys.
    pub head_norms: Option<[Tensor<1>; 2]>,
    pub experts: Option<Experts>,
}

#[derive(Clone, Debug)]
pub struct Experts {
    /// `[width, experts]`.
    pub router: Tensor<2>,
    /// The gate, what it multiplies and the layer after them, as `[experts, inputs, outputs]`, for each run of experts.
    pub shards: Vec<[Tensor<3>; 3]>,
    pub chosen: usize,
}

impl LlamaConfig {
    /// The name in `transformers` of each weight, but for those of layers past the first `layers`.
    pub fn weight_names(&self, layers: usize) -> Vec<String> {
        let mut names = [EMBEDDING, LAST_NORM, HEAD].map(String::from).to_vec();
        for layer in 0..self.layers.min(layers) {
            for it in Projection::all(self) {
                names.push(format!("{}.weight", it.module(layer)));
                names.extend(it.has_bias(self).then(|| format!("{}.bias", it.module(layer))));
            }
            let optional = [(&HEAD_NORMS[..], self.variant.norms_heads), (&EXPERTS, self.variant.mixture.is_some())];
            let others = NORMS.iter().chain(optional.into_iter().filter(|it| it.1).flat_map(|it| it.0));
            names.extend(others.map(|it| in_layer(layer, it)));
        }
        names
    }
}

fn in_layer(layer: usize, module: &str) -> String {
    format!("model.layers.{layer}.{module}.weight")
}

impl Matrices {
    /// Refuses a file that has a weight which the model has no place for.
    pub fn new(file: WeightFile, config: &LlamaConfig, chosen: Option<Storage>) -> Result<Self> {
        let mut config = config.clone();
        let stored = match &file {
            WeightFile::Gguf(gguf, path) => {
                let stored = gguf.ensure_all_used(|layers| config.weight_names(layers)).and_then(|()| gguf.storage());
                // Activations in bf16 would lose digits that llama.cpp keeps.
                Some(stored.with_context(|| format!("cannot use {path}"))?).filter(|it| *it != Storage::Bf16)
            }
            WeightFile::Safetensors(weights) => {
                let used = BTreeSet::from_iter(config.weight_names(weights.tensors.len()));
                // Older checkpoints also hold the rotary frequencies, which follow from the config.
                let is_used = |name: &str| used.contains(name) || name.ends_with("rotary_emb.inv_freq");
                weights.ensure_all_used(is_used).with_context(|| weights.refusal())?;
                // `transformers` does not tie a head that has been saved with values of its own.
                config.is_tied &= !weights.tensors.contains_key(HEAD);
                None
            }
        };
        let floats = chosen.or(stored).filter(|it| !it.is_quantized()).unwrap_or(Storage::F32);
        Ok(Self { file, config, chosen, floats, largest_buffer: usize::MAX })
    }

    pub fn activations(&self) -> DType {
        self.floats.activations()
    }

    /// See [`Weights::hash`].
    pub fn hash(&self) -> Result<blake3::Hash> {
        let WeightFile::Safetensors(weights) = &self.file else { bail!("no run starts from a GGUF file") };
        weights.hash().with_context(|| weights.refusal())
    }

    pub fn placement(&self, device: &Device) -> Result<Placement> {
        let dtype = self.activations();
        ensure!(device.supports_dtype(dtype), "this device has no {}", dtype.name());
        Ok(Placement::new(device, dtype, self.largest_buffer))
    }

    /// With `is_exact`, it is in f32 whatever the user chose.
    pub fn embedding(&self, is_exact: bool) -> Result<Matrix> {
        self.by_token(EMBEDDING, is_exact)
    }

    pub fn head(&self, is_exact: bool) -> Result<Matrix> {
        self.by_token(if self.config.is_tied { EMBEDDING } else { HEAD }, is_exact)
    }

    fn by_token(&self, name: &str, is_exact: bool) -> Result<Matrix> {
        let stored = self.stored(name, &[self.config.vocabulary, self.config.width])?;
        if is_exact { stored.converted(Storage::F32) } else { self.as_chosen(stored) }
    }

    /// It has the logits' multiplier in it.
    pub fn last_norm(&self, placement: &Placement) -> Result<Tensor<1>> {
        let (values, factor) =
            (self.stored(LAST_NORM, &[self.config.width])?.values(), self.config.variant.multipliers.logits);
        Ok(placement.vector(&Vec::from_iter(values.iter().map(|it| it * factor as f32))))
    }

    /// The matrices of these projections, and their biases end to end.
    pub fn projections(&self, layer: usize, projections: &[Projection]) -> Result<(Vec<Matrix>, Vec<f32>)> {
        let (mut matrices, mut biases) = (Vec::new(), Vec::new());
        for it in projections {
            let (module, shape) = (it.module(layer), it.shape(&self.config));
            matrices.push(self.as_chosen(self.stored(&format!("{module}.weight"), &shape)?)?);
            if it.has_bias(&self.config) {
                biases.extend(self.stored(&format!("{module}.bias"), &shape[..1])?.values());
            }
        }
        Ok((matrices, biases))
    }

    pub fn block(&self, layer: usize, placement: &Placement) -> Result<Block> {
        let LlamaConfig { width, head_size, variant, .. } = &self.config;
        let norms = |modules: [&str; 2], size: usize| {
            let [first, second] = modules.map(|it| self.stored(&in_layer(layer, it), &[size]));
            anyhow::Ok([first?, second?].map(|it| placement.vector(&it.values())))
        };
        Ok(Block {
            norms: norms(NORMS, *width)?,
            head_norms: variant.norms_heads.then(|| norms(HEAD_NORMS, *head_size)).transpose()?,
            experts: variant.mixture.map(|it| self.experts(layer, it, placement)).transpose()?,
        })
    }

    fn experts(&self, layer: usize, Mixture { experts, chosen }: Mixture, placement: &Placement) -> Result<Experts> {
        let (LlamaConfig { width, inner, .. }, device) = (self.config.clone(), &placement.device);
        let [router, first, last] = EXPERTS.map(|it| in_layer(layer, it));
        let [gate, up] = match self.file {
            WeightFile::Gguf(..) => {
                [first, in_layer(layer, "ffn_up_exps")].map(|it| self.stored(&it, &[experts, inner, width]))
            }
            WeightFile::Safetensors(_) => {
                let both = self.stored(&first, &[experts, 2 * inner, width])?;
                [0, 1].map(|side| {
                    Ok(both.rows((0..experts).map(|it| (2 * it + side) * inner..(2 * it + side + 1) * inner)))
                })
            }
        };
        // Grouped products read only Burn's schemes. Q8_0 is finer than any other format.
        let readable = |matrix: Result<Matrix>| match self.as_chosen(matrix?)? {
            it @ Matrix { storage: Storage::Blocks(_), .. } => it.converted(Storage::Quantized(Bits::Q8)),
            it => Ok(it),
        };
        let matrices = [readable(gate)?, readable(up)?, readable(self.stored(&last, &[experts, width, inner]))?];
        let most = matrices
            .iter()
            .map(|it| placement.most_rows(it) / (it.shape[0] / experts))
            .fold(experts, usize::min)
            .max(1);
        let shard = |first: usize| {
            matrices.each_ref().map(|it| {
                let (count, rows) = (most.min(experts - first), it.shape[0] / experts);
                it.rows(Some(first * rows..(first + count) * rows))
                    .upload([count, rows, it.shape[1]], device)
                    .swap_dims(1, 2)
            })
        };
        let router = self.stored(&router, &[experts, width])?.converted(self.floats)?.upload([experts, width], device);
        Ok(Experts { router: router.transpose(), shards: (0..experts).step_by(most).map(shard).collect(), chosen })
    }

    fn as_chosen(&self, matrix: Matrix) -> Result<Matrix> {
        let storage = self.chosen.unwrap_or(matrix.storage);
        matrix.converted(if storage.is_quantized() { storage } else { self.floats })
    }

    /// All dimensions but the last are rows.
    fn stored(&self, name: &str, shape: &[usize]) -> Result<Matrix> {
        match &self.file {
            WeightFile::Gguf(file, path) => file.matrix(name, shape).with_context(|| format!("cannot use {path}")),
            WeightFile::Safetensors(weights) => read_matrix(weights, name, shape).with_context(|| weights.refusal()),
        }
    }
}

fn read_matrix(weights: &Weights, name: &str, shape: &[usize]) -> Result<Matrix> {
    let (tensor, columns) = (weights.get_shaped(name, shape)?, shape[shape.len() - 1]);
    ensure!(tensor.dtype.is_float(), "its {name} is in {}, and this example reads only floats", tensor.dtype.name());
    let storage = Storage::of_floats(tensor.dtype).unwrap_or(Storage::F32);
    let bytes = bridge::to_data(tensor)?.convert_dtype(storage.activations()).as_bytes().to_vec();
    Ok(Matrix { shape: [shape.iter().product::<usize>() / columns, columns], storage, bytes })
}
