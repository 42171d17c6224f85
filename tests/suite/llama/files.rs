//! A tiny Llama's files.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use burn::prelude::*;
use burn_tile_examples::llama::config::LlamaConfig;
use burn_tile_examples::llama::matrix::Matrix;
use burn_tile_examples::llama::storage::Storage;
use burn_tile_examples::pretrained::Architecture;
use burn_tile_examples::quantization::Bits;
use gguf_rs_lib::format::metadata::MetadataArray;
use gguf_rs_lib::prelude::{GGUFBuilder, GGUFTensorType, MetadataValue};
use serde_json::{Value, json};

use crate::gpt2::write_weights;

pub const LAYERS: usize = 2;
const HEAD_SIZE: usize = 16;
const TEMPLATE: &str = "{% for it in messages %}
    {% if it.role == 'system' %}{{ raise_exception('no system') }}{% endif %}
{{ bos_token + it['content'].strip() + eos_token }}{% endfor %}
{% if add_generation_prompt %}{{ bos_token }}{% endif %}";

pub fn config() -> Value {
    let scaling = json!({"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32});
    json!({
        "model_type": "llama", "vocab_size": 32, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": LAYERS,
        "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64, "rms_norm_eps": 1e-5,
        "rope_theta": 1000.0, "rope_scaling": scaling, "tie_word_embeddings": true, "eos_token_id": 1,
    })
}

pub fn tokens() -> Vec<String> {
    let letters = ('a'..='z').map(String::from);
    ["<s>", "</s>"]
        .map(String::from)
        .into_iter()
        .chain(letters)
        .chain(["ab", "0", "1", "2"].map(String::from))
        .collect()
}

/// Each with its names in `transformers` and in a GGUF file. The values come from a fixed formula.
fn weights() -> Vec<([String; 2], Vec<usize>, Vec<f32>)> {
    let block: [(&str, &str, &[usize]); 9] = [
        ("input_layernorm", "attn_norm", &[64]),
        ("post_attention_layernorm", "ffn_norm", &[64]),
        ("self_attn.q_proj", "attn_q", &[64, 64]),
        ("self_attn.k_proj", "attn_k", &[32, 64]),
        ("self_attn.v_proj", "attn_v", &[32, 64]),
        ("self_attn.o_proj", "attn_output", &[64, 64]),
        ("mlp.gate_proj", "ffn_gate", &[96, 64]),
        ("mlp.up_proj", "ffn_up", &[96, 64]),
        ("mlp.down_proj", "ffn_down", &[64, 96]),
    ];
    let layers = (0..LAYERS).flat_map(|nth| {
        block.map(|(long, short, shape)| ([format!("layers.{nth}.{long}"), format!("blk.{nth}.{short}")], shape))
    });
    let ends: [(_, &[usize]); 2] = [(["embed_tokens", "token_embd"], &[32, 64]), (["norm", "output_norm"], &[64])];
    let mut state = 1u32;
    let weight = |([long, short], shape): ([String; 2], &[usize])| {
        let mut next = || {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            (state >> 22) as f32 / 2048.0 - 0.25 + if shape.len() == 1 { 1.0 } else { 0.0 }
        };
        let values = (0..shape.iter().product()).map(|_| next()).collect();
        ([format!("model.{long}.weight"), format!("{short}.weight")], shape.to_vec(), values)
    };
    layers.chain(ends.map(|(names, shape)| (names.map(String::from), shape))).map(weight).collect()
}

pub fn tokenizer(tokens: Vec<String>) -> Value {
    let ids: serde_json::Map<_, _> = tokens.into_iter().zip((0..).map(Value::from)).collect();
    let special = [(0, "<s>"), (1, "</s>")].map(|(id, text)| {
        json!({"id": id, "content": text, "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    });
    json!({"added_tokens": special, "model": {"type": "BPE", "vocab": ids, "merges": ["a b"]}})
}

pub fn publish() {
    publish_in(".".as_ref());
}

pub fn publish_texts(folder: &Path) {
    let texts = json!({"chat_template": TEMPLATE, "bos_token": {"content": "<s>"}, "eos_token": "</s>"});
    for (name, content) in [("tokenizer", tokenizer(tokens())), ("tokenizer_config", texts)] {
        fs::write(folder.join(format!("{name}.json")), content.to_string()).unwrap();
    }
}

pub fn publish_in(folder: &Path) {
    publish_texts(folder);
    fs::write(folder.join("config.json"), config().to_string()).unwrap();
    let tensors: BTreeMap<_, _> =
        weights().into_iter().map(|([name, _], shape, values)| (name, TensorData::new(values, shape))).collect();
    write_weights(&folder.join("model.safetensors"), &tensors);
}

pub struct Contents {
    pub metadata: BTreeMap<String, MetadataValue>,
    /// Each with its extents from the innermost.
    pub tensors: Vec<(String, Vec<u64>, GGUFTensorType, Vec<u8>)>,
}

pub fn text(text: &str) -> MetadataValue {
    MetadataValue::String(text.into())
}

pub fn list(values: Vec<MetadataValue>) -> MetadataValue {
    MetadataValue::Array(MetadataArray::new(values[0].value_type(), values).unwrap().into())
}

pub fn write_gguf(path: &str, storage: Storage, change: impl FnOnce(&mut Contents)) {
    let slowdowns = LlamaConfig::parse(config()).unwrap().slowdowns.unwrap();
    let all = weights().into_iter().map(|([_, name], shape, values)| (name, shape, values)).chain([(
        "rope_freqs.weight".into(),
        vec![HEAD_SIZE / 2],
        slowdowns,
    )]);
    let tensor = |(name, shape, mut values): (String, Vec<usize>, Vec<f32>)| {
        if name.contains("attn_q") || name.contains("attn_k") {
            let source = |row: usize| row / HEAD_SIZE * HEAD_SIZE + row % 2 * HEAD_SIZE / 2 + row % HEAD_SIZE / 2;
            values = (0..shape[0]).flat_map(|row| values[source(row) * 64..][..64].to_vec()).collect();
        }
        let (stored, bytes) = encode(&values, if shape.len() == 1 { Storage::F32 } else { storage });
        (name, shape.iter().rev().map(|it| *it as u64).collect(), stored, bytes)
    };
    let sizes = [
        ("block_count", LAYERS as u32),
        ("context_length", 64),
        ("embedding_length", 64),
        ("feed_forward_length", 96),
        ("attention.head_count", 4),
        ("attention.head_count_kv", 2),
    ];
    let others = [
        ("general.architecture", text("llama")),
        ("llama.attention.layer_norm_rms_epsilon", MetadataValue::F32(1e-5)),
        ("llama.rope.freq_base", MetadataValue::F32(1000.0)),
        ("tokenizer.chat_template", text(TEMPLATE)),
        ("tokenizer.ggml.model", text("gpt2")),
        ("tokenizer.ggml.pre", text("smollm")),
        ("tokenizer.ggml.tokens", list(tokens().iter().map(|it| text(it)).collect())),
        ("tokenizer.ggml.token_type", list((0..32).map(|id| MetadataValue::I32(if id < 2 { 3 } else { 1 })).collect())),
        ("tokenizer.ggml.merges", list(vec![text("a b")])),
        ("tokenizer.ggml.bos_token_id", MetadataValue::U32(0)),
        ("tokenizer.ggml.eos_token_id", MetadataValue::U32(1)),
    ];
    let metadata = sizes
        .map(|(key, size)| (format!("llama.{key}"), MetadataValue::U32(size)))
        .into_iter()
        .chain(others.map(|(key, value)| (key.into(), value)));
    let mut contents = Contents { metadata: metadata.collect(), tensors: all.map(tensor).collect() };
    change(&mut contents);

    let file =
        contents.metadata.into_iter().fold(GGUFBuilder::new(), |file, (key, value)| file.add_metadata(key, value));
    let file = contents
        .tensors
        .into_iter()
        .fold(file, |file, (name, shape, stored, bytes)| file.add_tensor(name, shape, stored, bytes).unwrap());
    file.build_to_file(path).unwrap();
}

fn encode(values: &[f32], storage: Storage) -> (GGUFTensorType, Vec<u8>) {
    let stored = match storage {
        Storage::F32 => GGUFTensorType::F32,
        Storage::F16 => GGUFTensorType::F16,
        Storage::Bf16 => GGUFTensorType::BF16,
        Storage::Quantized(Bits::Q8) => GGUFTensorType::Q8_0,
        Storage::Quantized(Bits::Q4) => GGUFTensorType::Q4_0,
        Storage::Blocks(format) => panic!("only llama.cpp quantizes to {format}"),
    };
    (stored, Matrix::from_values([1, values.len()], values.to_vec(), storage).unwrap().bytes)
}
