//! Each setting of the model itself is honoured, or refused by name.

use burn::prelude::*;
use burn_tile_examples::llama::pretrained::PretrainedLlama;
use gguf_rs_lib::prelude::GGUFTensorType;
use gguf_rs_lib::prelude::MetadataValue::{Bool, F32, U16, U32};
use serde_json::json;

use super::files::text;
use super::folder::{Folder, assert_refused};
use crate::gpt2::rewrite_weights;

#[track_caller]
fn assert_turns(model: anyhow::Result<PretrainedLlama>, expected: impl Fn(usize) -> f64) {
    let found = model.unwrap().config.frequencies();
    assert!((0..8).all(|pair| (found[pair] / expected(pair) - 1.0).abs() < 1e-6), "{found:?}");
}

#[test]
fn rotary_scaling_counts_in_each_spelling() {
    let plain = |pair: usize| 1000f64.powf(-(pair as f64) / 8.0);
    let linear = json!({"rope_type": "linear", "factor": 4.0, "rope_theta": 1000.0});
    for settings in [
        json!({"rope_scaling": {"type": "linear", "factor": 4}}),
        json!({"rope_scaling": null, "rope_theta": null, "rope_parameters": linear}),
        json!({"rope_scaling": linear, "rope_parameters": {"rope_type": "default"}}),
    ] {
        assert_turns(Folder::new().with("config", settings).find(), |pair| plain(pair) / 4.0);
    }
    let folder = Folder::new();
    let llama_3 = folder.find().unwrap().config.frequencies();
    let (older, factor, kind) = ("llama.rope.scale_linear", "llama.rope.scaling.factor", "llama.rope.scaling.type");
    for (metadata, slowdown) in [
        (vec![(older, F32(4.0))], 4.0),
        (vec![(older, F32(4.0)), (factor, F32(2.0))], 2.0),
        (vec![(kind, text("linear")), (factor, F32(2.0))], 2.0),
        (vec![(kind, text("none")), (factor, F32(2.0))], 1.0),
        (vec![(factor, F32(0.0))], 1.0),
    ] {
        assert_turns(folder.gguf(&metadata), |pair| llama_3[pair] / slowdown);
    }
    let alone = folder.changed_gguf(|it| {
        it.tensors.retain(|it| it.0 != "rope_freqs.weight");
        it.metadata.insert(older.into(), F32(4.0));
    });
    assert_turns(alone, |pair| plain(pair) / 4.0);
}

#[test]
fn a_llamas_context_ends_where_a_window_would_slide() {
    let folder = Folder::new().with("config", json!({"sliding_window": 9}));
    let found = [folder.find(), folder.gguf(&[("llama.attention.sliding_window", U32(7))]), folder.gguf(&[])];
    assert_eq!(found.map(|it| it.unwrap().config.positions), [9, 7, 64]);
}

#[test]
fn a_folders_setting_that_is_not_built_is_named() {
    for (file, settings, cause) in [
        ("config", json!({"partial_rotary_factor": 0.5}), "its partial_rotary_factor is 0.5"),
        ("config", json!({"rope_scaling": {"type": "linear", "factor": 0}}), "rotary scaling is not positive"),
        ("config", json!({"rope_scaling": {"full_attention": {"rope_theta": 5}}}), "it sets full_attention"),
        ("config", json!({"rope_theta": "high"}), "its rope_theta is unusable"),
        ("config", json!({"is_causal": false}), "its is_causal is false"),
        ("config", json!({"quantization_config": {"quant_method": "fp8"}}), "it sets quantization_config"),
        ("config", json!({"num_hidden_layers": 1}), "its model.layers.1.input_layernorm.weight has no place"),
        ("adapter_config", json!({"r": 8}), "adapter_config.json: it is an adapter"),
        ("generation_config", json!({"eos_token_id": "</s>"}), "generation_config.json: its eos_token_id"),
        ("tokenizer_config", json!({"fix_mistral_regex": true}), "its fix_mistral_regex is true"),
        ("tokenizer_config", json!({"added_tokens_decoder": {"5": {"content": "<x>"}}}), "its token 5 is <x>"),
    ] {
        assert_refused(Folder::new().with(file, settings).find(), cause);
    }
}

#[test]
fn a_gguf_files_setting_that_is_not_built_is_named() {
    let folder = Folder::new();
    for (key, value) in [
        ("general.type", text("adapter")),
        ("llama.attention.causal", Bool(false)),
        ("llama.attention.value_length", U32(8)),
        ("llama.attention.head_count_kv", text("two")),
        ("llama.logit_scale", F32(0.5)),
        ("llama.rope.dimension_count", U32(8)),
        ("llama.rope.freq_base", F32(f32::NAN)),
        ("llama.rope.scaling.attn_factor", F32(1.2)),
        ("tokenizer.ggml.add_space_prefix", Bool(true)),
    ] {
        assert_refused(folder.gguf(&[(key, value)]), key);
    }
    assert_refused(folder.gguf(&[("llama.rope.scaling.type", text("yarn"))]), "its rotary scaling is yarn");
    let later_part = folder.changed_gguf(|it| it.metadata = [("split.count".into(), U16(3))].into());
    assert_refused(later_part, "one of 3 parts, so its name must end in -00001-of-00003.gguf");
    assert!(folder.gguf(&[("split.count", U16(0)), ("llama.vocab_size", U32(32))]).is_ok());
    let norm = ("blk.0.attn_q_norm.weight".into(), vec![16], GGUFTensorType::F32, vec![0; 64]);
    assert_refused(folder.changed_gguf(|it| it.tensors.push(norm)), "its blk.0.attn_q_norm.weight has no place");
}

#[test]
fn no_tensor_of_a_folder_is_passed_over() {
    let folder = Folder::new();
    let add = |name: &str, data: TensorData| rewrite_weights(folder.path(), |it| drop(it.insert(name.into(), data)));
    add("model.layers.0.self_attn.rotary_emb.inv_freq", [1f32; 8].into());
    add("lm_head.weight", [[0.5f32; 64]; 32].into());
    assert_eq!(folder.find().unwrap().weights().head(false).unwrap().values(), [0.5; 64 * 32]);
    add("model.layers.0.self_attn.q_proj.bias", [1f32; 64].into());
    assert_refused(folder.find(), "its model.layers.0.self_attn.q_proj.bias has no place");
}
