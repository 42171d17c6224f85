//! A model as llama.cpp stores it.

use std::cell::RefCell;
use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use burn::tensor::f16;
use burn_tile::ops::Pairing;
use gguf_rs_lib::prelude::{GGUFFileReader, GGUFTensorType, Metadata};
use gguf_rs_lib::reader::file_reader::GGUFReaderConfig;

use super::config::Config;
use super::matrix::{BLOCK, Matrix, Precision};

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

pub struct Gguf {
    reader: RefCell<GGUFFileReader<BufReader<File>>>,
    pub metadata: Metadata,
}

impl Gguf {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path)?;
        let (length, checks) =
            (file.metadata()?.len(), GGUFReaderConfig { validate_integrity: false, ..Default::default() });
        let reader = GGUFFileReader::with_config(BufReader::new(file), checks)
            .context("it is no GGUF file, or is cut off in its header")?;
        let metadata = reader.metadata().clone();
        let architecture = metadata.get_string("general.architecture").unwrap_or("not stated");
        ensure!(architecture == "llama", "its architecture is {architecture}, and this example runs only llama");
        for tensor in reader.tensor_infos() {
            let (name, end) = (tensor.name(), reader.tensor_data_offset().saturating_add(tensor.data_offset()));
            precision(name, tensor.tensor_type())?;
            ensure!(
                end.saturating_add(tensor.checked_expected_data_size()?) <= length,
                "it is cut off: its {name} passes its {length} bytes"
            );
            ensure!(!name.ends_with(".bias"), "it has {name}, and this example runs no biases");
        }
        Ok(Self { reader: reader.into(), metadata })
    }

    pub fn config(&self) -> Result<Config> {
        let (metadata, has) = (&self.metadata, |name: &str| self.reader.borrow().get_tensor_info(name).is_some());
        let size = |key: &str| {
            metadata
                .get_u64(&format!("llama.{key}"))
                .map(|it| it as usize)
                .with_context(|| format!("it has no llama.{key}"))
        };
        let scaling = metadata.get_string("llama.rope.scaling.type").unwrap_or("none");
        ensure!(scaling == "none", "its rotary scaling is {scaling}, and this example runs only llama3");
        ensure!(size("expert_count").unwrap_or(0) == 0, "it is a mixture of experts, which this example does not run");
        let (width, heads) = (size("embedding_length")?, size("attention.head_count")?);
        let embedding = self.reader.borrow().get_tensor_info("token_embd.weight").and_then(|it| it.shape().dim(1));
        let ends = ["eos", "eot"].map(|name| metadata.get_u64(&format!("tokenizer.ggml.{name}_token_id")));
        let config = Config {
            vocabulary: embedding.context("it has no token_embd.weight")? as usize,
            width,
            inner: size("feed_forward_length")?,
            layers: size("block_count")?,
            heads,
            key_heads: size("attention.head_count_kv").unwrap_or(heads),
            head_size: size("attention.key_length").unwrap_or(width / heads.max(1)),
            positions: size("context_length")?,
            epsilon: metadata
                .get_f64("llama.attention.layer_norm_rms_epsilon")
                .context("it has no epsilon for its norms")?,
            theta: metadata.get_f64("llama.rope.freq_base").unwrap_or(10_000.0),
            slowdowns: None,
            pairing: Pairing::Neighbours,
            is_tied: !has("output.weight"),
            end_tokens: ends.into_iter().flatten().map(|it| it as u32).collect(),
        }
        .checked()?;
        let turned = size("rope.dimension_count").unwrap_or(config.head_size);
        ensure!(
            turned == config.head_size,
            "it turns {turned} of a head's {} features, and this example turns all",
            config.head_size
        );
        let slowdowns = has(SLOWDOWNS).then(|| self.matrix(SLOWDOWNS, &[config.head_size / 2])).transpose()?;
        Ok(Config { slowdowns: slowdowns.map(|it| it.row(0).collect()), ..config })
    }

    /// That of the first layer's queries.
    pub fn precision(&self) -> Result<Precision> {
        let name = "blk.0.attn_q.weight";
        precision(
            name,
            self.reader.borrow().get_tensor_info(name).with_context(|| format!("it has no {name}"))?.tensor_type(),
        )
    }

    /// By its name in `transformers`. A vector is one row.
    pub fn matrix(&self, name: &str, shape: &[usize]) -> Result<Matrix> {
        let (name, mut reader) =
            (NAMES.iter().fold(name.to_owned(), |name, (from, to)| name.replace(from, to)), self.reader.borrow_mut());
        let info = reader.get_tensor_info(&name).with_context(|| format!("it has no {name}"))?;
        let found: Vec<usize> = info.shape().dims().iter().rev().map(|it| *it as usize).collect();
        ensure!(found == shape, "its {name} is {found:?}, and its sizes say {shape:?}");
        let (precision, offset, length) =
            (precision(&name, info.tensor_type())?, info.data_offset(), info.expected_data_size());
        let (bytes, columns) = (reader.read_tensor_data_at(offset, length as usize)?, shape[shape.len() - 1]);
        let mut matrix = Matrix {
            shape: [shape.iter().product::<usize>() / columns, columns],
            precision,
            cells: Vec::new(),
            scales: Vec::new(),
        };
        if !precision.is_quantized() {
            return Ok(Matrix { cells: bytes.as_slice().to_vec(), ..matrix });
        }
        for block in bytes.as_slice().chunks_exact(2 + BLOCK * precision.bits() / 8) {
            let codes = &block[2..];
            matrix.scales.push(f16::from_le_bytes([block[0], block[1]]));
            match precision {
                // Byte `i` holds codes `i` and `i + 16`, each plus 8.
                Precision::Q4 => matrix.cells.extend([0, 4].into_iter().flat_map(|shift| {
                    codes.chunks(2).map(move |it| (it[0] >> shift & 15 | it[1] >> shift << 4) ^ 0x88)
                })),
                _ => matrix.cells.extend(codes),
            }
        }
        Ok(matrix)
    }
}

fn precision(name: &str, stored: GGUFTensorType) -> Result<Precision> {
    Ok(match stored {
        GGUFTensorType::F32 => Precision::F32,
        GGUFTensorType::F16 => Precision::F16,
        GGUFTensorType::Q8_0 => Precision::Q8,
        GGUFTensorType::Q4_0 => Precision::Q4,
        other => bail!("its {name} is in {other:?}, and this example reads only F32, F16, Q8_0 and Q4_0"),
    })
}
