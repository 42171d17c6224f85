//! A model as llama.cpp stores it.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use burn::tensor::f16;
use burn_tile::ops::Pairing;
use gguf_rs_lib::prelude::{GGUFFileReader, GGUFTensorType, MetadataValue};
use gguf_rs_lib::reader::file_reader::GGUFReaderConfig;
use serde_json::{Value, json};

use super::config::LlamaConfig;
use super::matrix::Matrix;
use super::storage::Storage;
use crate::hub::settings::Settings;
use crate::pretrained::Architecture;
use crate::quantization::{BLOCK, Bits};

/// Each part of a name in `transformers`, and what it is in a GGUF file.
const NAMES: [(&str, &str); 13] = [
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("model.layers", "blk"),
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];
const SLOWDOWNS: &str = "rope_freqs.weight";
/// The keys under `llama.` that [`Gguf::config`] reads, and then those that change no logit beside them.
const KNOWN_KEYS: [&str; 25] = [
    "block_count",
    "context_length",
    "embedding_length",
    "feed_forward_length",
    "expert_count",
    "attention.head_count",
    "attention.head_count_kv",
    "attention.key_length",
    "attention.value_length",
    "attention.layer_norm_rms_epsilon",
    "attention.causal",
    "attention.sliding_window",
    "rope.dimension_count",
    "rope.freq_base",
    "rope.scale_linear",
    "rope.scaling.type",
    "rope.scaling.factor",
    "rope.scaling.attn_factor",
    "rope.scaling.original_context_length",
    "rope.scaling.finetuned",
    "attention.layer_norm_epsilon",
    "expert_used_count",
    "pooling_type",
    "tensor_data_layout",
    "vocab_size",
];

pub struct Gguf {
    reader: RefCell<GGUFFileReader<BufReader<File>>>,
    pub metadata: Settings,
}

impl Gguf {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path)?;
        let (length, checks) =
            (file.metadata()?.len(), GGUFReaderConfig { validate_integrity: false, ..Default::default() });
        let reader = GGUFFileReader::with_config(BufReader::new(file), checks)
            .context("it is no GGUF file, or is cut off in its header")?;
        let values = reader.metadata().iter().map(|(key, value)| (key.clone(), as_json(value))).collect();
        let metadata = Settings { file: None, values };
        // Only the first part of a split model states its architecture.
        let parts: u64 = metadata.get("split.count")?.unwrap_or(1);
        ensure!(parts <= 1, "it is one of {parts} parts of a split model; `llama-gguf-split --merge` joins them");
        metadata.allow_only([("general.type", json!("model"))])?;
        let architecture: String = metadata.get("general.architecture")?.unwrap_or("not stated".into());
        ensure!(architecture == "llama", "its architecture is {architecture}, and this example runs only llama");
        for tensor in reader.tensor_infos() {
            let (name, end) = (tensor.name(), reader.tensor_data_offset().saturating_add(tensor.data_offset()));
            storage(name, tensor.tensor_type())?;
            ensure!(
                end.saturating_add(tensor.checked_expected_data_size()?) <= length,
                "it is cut off: its {name} passes its {length} bytes"
            );
            ensure!(!name.ends_with(".bias"), "it has {name}, and this example runs no biases");
        }
        Ok(Self { reader: reader.into(), metadata })
    }

    pub fn config(&self) -> Result<LlamaConfig> {
        let metadata = &self.metadata;
        let size = |key: &str| metadata.require::<usize>(&format!("llama.{key}"));
        let size_if_any = |key: &str| metadata.get::<usize>(&format!("llama.{key}"));
        let experts = size_if_any("expert_count")?.unwrap_or(0);
        ensure!(experts == 0, "it is a mixture of experts, which this example does not run");
        let (width, heads) = (size("embedding_length")?, size("attention.head_count")?);
        let embedding = self.reader.borrow().get_tensor_info("token_embd.weight").and_then(|it| it.shape().dim(1));
        // A text that fits in a window is attended to whole.
        let window = size_if_any("attention.sliding_window")?.filter(|it| *it > 0);
        let config = LlamaConfig {
            vocabulary: embedding.context("it has no token_embd.weight")? as usize,
            width,
            inner: size("feed_forward_length")?,
            layers: size("block_count")?,
            heads,
            key_heads: size_if_any("attention.head_count_kv")?.unwrap_or(heads),
            head_size: size_if_any("attention.key_length")?.unwrap_or(width / heads.max(1)),
            positions: size("context_length")?.min(window.unwrap_or(usize::MAX)),
            epsilon: metadata.require("llama.attention.layer_norm_rms_epsilon")?,
            theta: metadata.get("llama.rope.freq_base")?.unwrap_or(10_000.0),
            slowdowns: None,
            pairing: Pairing::Neighbours,
            is_tied: !self.has("output.weight"),
        }
        .checked()?;
        let slowdowns = self.slowdowns(config.head_size / 2)?;
        metadata.allow_only([
            ("llama.rope.dimension_count", json!(config.head_size)),
            ("llama.attention.value_length", json!(config.head_size)),
            ("llama.attention.causal", json!(true)),
            ("llama.rope.scaling.attn_factor", json!(1)),
        ])?;
        metadata.allow_known(|key| key.strip_prefix("llama.").is_none_or(|it| KNOWN_KEYS.contains(&it)))?;
        self.ensure_all_used(&config)?;
        LlamaConfig { slowdowns, ..config }.checked()
    }

    /// A factor with no type of scaling is linear, and a factor of 0 is unset. A tensor may hold one more for each pair.
    fn slowdowns(&self, pairs: usize) -> Result<Option<Vec<f32>>> {
        let metadata = &self.metadata;
        let factor = metadata.get::<f32>("llama.rope.scaling.factor")?.or(metadata.get("llama.rope.scale_linear")?);
        let factor = match metadata.get::<String>("llama.rope.scaling.type")?.as_deref() {
            None | Some("linear") => factor.filter(|it| *it != 0.0),
            Some("none") => None,
            Some(other) => bail!("its rotary scaling is {other}, and this example runs only linear and llama3"),
        };
        if !self.has(SLOWDOWNS) {
            return Ok(factor.map(|it| vec![it; pairs]));
        }
        Ok(Some(self.matrix(SLOWDOWNS, &[pairs])?.row(0).map(|it| it * factor.unwrap_or(1.0)).collect()))
    }

    fn has(&self, name: &str) -> bool {
        self.reader.borrow().get_tensor_info(name).is_some()
    }

    fn ensure_all_used(&self, config: &LlamaConfig) -> Result<()> {
        let reader = self.reader.borrow();
        let used: BTreeSet<_> = config.weight_names(reader.tensor_infos().len()).map(|it| stored_name(&it)).collect();
        match reader.tensor_infos().iter().map(|it| it.name()).find(|it| *it != SLOWDOWNS && !used.contains(*it)) {
            Some(name) => bail!("its {name} has no place in the model that its sizes describe"),
            None => Ok(()),
        }
    }

    /// That of the first layer's queries.
    pub fn storage(&self) -> Result<Storage> {
        let name = "blk.0.attn_q.weight";
        storage(
            name,
            self.reader.borrow().get_tensor_info(name).with_context(|| format!("it has no {name}"))?.tensor_type(),
        )
    }

    /// By its name in `transformers`. A vector is one row.
    pub fn matrix(&self, name: &str, shape: &[usize]) -> Result<Matrix> {
        let (name, mut reader) = (stored_name(name), self.reader.borrow_mut());
        let info = reader.get_tensor_info(&name).with_context(|| format!("it has no {name}"))?;
        let found: Vec<usize> = info.shape().dims().iter().rev().map(|it| *it as usize).collect();
        ensure!(found == shape, "its {name} is {found:?}, and its sizes say {shape:?}");
        let (storage, offset, length) =
            (storage(&name, info.tensor_type())?, info.data_offset(), info.expected_data_size());
        let (bytes, columns) = (reader.read_tensor_data_at(offset, length as usize)?, shape[shape.len() - 1]);
        let mut matrix = Matrix {
            shape: [shape.iter().product::<usize>() / columns, columns],
            storage,
            cells: Vec::new(),
            scales: Vec::new(),
        };
        if !storage.is_quantized() {
            return Ok(Matrix { cells: bytes.as_slice().to_vec(), ..matrix });
        }
        for block in bytes.as_slice().chunks_exact(2 + BLOCK * storage.bits() / 8) {
            let codes = &block[2..];
            matrix.scales.push(f16::from_le_bytes([block[0], block[1]]));
            match storage {
                // Byte `i` holds codes `i` and `i + 16`, each plus 8.
                Storage::Quantized(Bits::Q4) => matrix.cells.extend([0, 4].into_iter().flat_map(|shift| {
                    codes.chunks(2).map(move |it| (it[0] >> shift & 15 | it[1] >> shift << 4) ^ 0x88)
                })),
                _ => matrix.cells.extend(codes),
            }
        }
        Ok(matrix)
    }
}

fn stored_name(name: &str) -> String {
    NAMES.iter().fold(name.to_owned(), |name, (from, to)| name.replace(from, to))
}

fn as_json(value: &MetadataValue) -> Value {
    if let MetadataValue::Array(list) = value {
        return list.iter().map(as_json).collect();
    }
    let whole = value.as_u64().map(Value::from).or(value.as_i64().map(Value::from));
    // JSON would make a null of a number that is not finite, and a null counts as unset.
    let number = whole.or(value.as_f64().filter(|it| it.is_finite()).map(Value::from));
    let text = || value.as_str().map_or_else(|| value.to_string(), String::from).into();
    number.or(value.as_bool().map(Value::from)).unwrap_or_else(text)
}

fn storage(name: &str, stored: GGUFTensorType) -> Result<Storage> {
    Ok(match stored {
        GGUFTensorType::F32 => Storage::F32,
        GGUFTensorType::F16 => Storage::F16,
        GGUFTensorType::Q8_0 => Storage::Quantized(Bits::Q8),
        GGUFTensorType::Q4_0 => Storage::Quantized(Bits::Q4),
        other => bail!("its {name} is in {other:?}, and this example reads only F32, F16, Q8_0 and Q4_0"),
    })
}
