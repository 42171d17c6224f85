//! Tiny random models of each architecture, as `transformers`, `peft` and llama.cpp's tools saved them.

use std::path::Path;

use burn::prelude::*;
use burn_tile_examples::hub::read_json;
use burn_tile_examples::llama::adapter::Adapter;
use burn_tile_examples::llama::config::LlamaConfig;
use burn_tile_examples::llama::pretrained::PretrainedLlama;
use burn_tile_examples::llama::runner::{Form, Runner};
use burn_tile_examples::llama::storage::Storage;
use burn_tile_examples::pretrained::Architecture;
use burn_tile_examples::quantization::Bits;
use burn_tile_examples::sampling::greedy;
use include_dir::{Dir, include_dir};
use serde_json::{Value, json};

use super::files::publish_texts;
use super::folder::assert_refused;
use super::{TEXT, assert_near, logits};
use crate::process::{FORCED, installed, isolated};
use crate::support::{calls_on_tiles, multiplies_in_tf32};

/// From `scripts/dev/store_decoders.py`.
pub const STORED: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/tests/stored/decoders");
pub const KINDS: [&str; 5] = ["llama", "mistral", "qwen2", "qwen3", "granitemoe"];

/// Each model gets a folder of its kind's name.
pub fn unpack(folder: &Path) {
    STORED.extract(folder).unwrap();
    KINDS.iter().for_each(|it| publish_texts(&folder.join(it)));
}

pub fn expected(kind: &str, key: &str) -> Vec<f32> {
    let all: Value =
        serde_json::from_slice(STORED.get_file(format!("{kind}/expected.json")).unwrap().contents()).unwrap();
    serde_json::from_value(all[key].clone()).unwrap()
}

pub fn runner(model: &PretrainedLlama, adapter: Option<&str>, form: Form) -> Runner {
    let (device, config) = (Device::default(), &model.config);
    let adapter = adapter.map(|it| Adapter::load(it, config, &device).unwrap());
    Runner::load_adapted(model, adapter.as_ref(), form, 16, &device).unwrap()
}

/// How far a logit may be off on the default device.
fn on_device() -> f32 {
    if Device::default() != Device::flex() && multiplies_in_tf32() { 3e-2 } else { 5e-3 }
}

#[track_caller]
pub fn assert_is_as_in_transformers(model: &PretrainedLlama, kind: &str, form: Form) {
    let (mut runner, mut text) = (runner(model, None, form), TEXT.to_vec());
    println!("{kind} as {form:?}");
    assert_near(&logits(&mut runner), &expected(kind, "logits"), on_device());
    for token in expected(kind, "greedy") {
        text.push(greedy(&runner.logits(&text, 1).unwrap()[0]));
        assert_eq!(text.last(), Some(&(token as u32)));
    }
}

fn find(model: &str) -> PretrainedLlama {
    PretrainedLlama::find(model, None, None).unwrap()
}

#[test]
fn each_has_the_logits_and_the_greedy_tokens_of_transformers() {
    installed(FORCED, || {
        unpack(".".as_ref());
        KINDS.iter().for_each(|it| assert_is_as_in_transformers(&find(it), it, Form::Graph));
        assert!(calls_on_tiles("grouped-matmul") > 0 && burn_tile::report().to_string().contains(" sliding"));
    });
}

#[test]
fn the_plain_form_and_a_gguf_file_in_bf16_give_the_same() {
    isolated(&[("BURN_DEVICE", "flex")], || {
        unpack(".".as_ref());
        KINDS.iter().for_each(|it| assert_is_as_in_transformers(&find(it), it, Form::Plain));
        for kind in ["llama", "qwen3", "granitemoe"] {
            let model = find(&format!("{kind}/model.gguf"));
            [Form::Plain, Form::Fused].into_iter().for_each(|form| assert_is_as_in_transformers(&model, kind, form));
            let adapter = format!("{kind}/adapter");
            assert_near(&logits(&mut runner(&model, Some(&adapter), Form::Fused)), &expected(kind, "adapted"), 1e-3);
        }
    });
}

#[test]
fn a_matrix_past_the_largest_buffer_is_cut() {
    isolated(&[("BURN_DEVICE", "flex")], || {
        unpack(".".as_ref());
        for (kind, form) in ["llama", "granitemoe"].into_iter().flat_map(|it| [(it, Form::Plain), (it, Form::Fused)]) {
            let model = find(kind).with_largest_buffer(3000);
            assert_is_as_in_transformers(&model, kind, form);
            let adapter = format!("{kind}/adapter");
            assert_near(&logits(&mut runner(&model, Some(&adapter), form)), &expected(kind, "adapted"), 1e-3);
        }
    });
}

#[test]
fn an_adapter_of_pefts_gives_its_logits() {
    installed(FORCED, || {
        unpack(".".as_ref());
        let adapted = |model: &PretrainedLlama, form| logits(&mut runner(model, Some("qwen2/adapter"), form));
        assert_near(&adapted(&find("qwen2"), Form::Graph), &expected("qwen2", "adapted"), on_device());
        // Beside quantized weights it stays apart, but that the plain form adds it to their values.
        let quantized = PretrainedLlama::find("qwen2", None, Some(Storage::Quantized(Bits::Q4))).unwrap();
        assert_near(&adapted(&quantized, Form::Graph), &adapted(&quantized, Form::Plain), on_device());
    });
}

#[test]
fn an_adapter_that_cannot_be_applied_is_refused_with_the_cause() {
    let folder = tempfile::tempdir().unwrap();
    unpack(folder.path());
    let path = |name: &str| folder.path().join(name).to_str().unwrap().to_owned();
    let load = |kind: &str| Adapter::load(&path("llama/adapter"), &find(&path(kind)).config, &Device::flex());
    assert_refused(load("qwen3"), "q_proj.lora_B.weight is [32, 2], and this model with its r takes [64, 2]");
    assert_refused(load("granitemoe"), "mlp.down_proj.lora_A.weight has no place");
    let file = path("llama/adapter/adapter_config.json");
    let saved: Value = read_json(file.as_ref()).unwrap();
    let with = |key: &str, value: Value| {
        let mut settings = saved.clone();
        settings[key] = value;
        std::fs::write(&file, settings.to_string()).unwrap();
        load("llama")
    };
    for (key, value) in [
        ("use_dora", json!(true)),
        ("peft_type", json!("IA3")),
        ("init_lora_weights", json!("pissa")),
        ("alpha_pattern", json!({"q_proj": 1})),
        ("modules_to_save", json!(["lm_head"])),
        ("bias", json!("all")),
    ] {
        assert_refused(with(key, value), key);
    }
    assert_eq!(with("use_rslora", json!(true)).unwrap().scale(), 3.0 / 2f64.sqrt());
}

#[test]
fn a_window_is_where_transformers_puts_it() {
    let windows = |settings: Value| {
        let mut config = super::files::config();
        settings.as_object().unwrap().iter().for_each(|(key, value)| config[key] = value.clone());
        let parsed = LlamaConfig::parse(config);
        parsed.map(|it| [0, 1].map(|layer| it.variant.window(layer)))
    };
    let types = ["sliding_attention", "full_attention"];
    for (settings, expected) in [
        (json!({"model_type": "mistral"}), [Some(4096); 2]),
        (json!({"model_type": "mistral", "sliding_window": null}), [None; 2]),
        (json!({"model_type": "qwen2", "sliding_window": 9, "max_window_layers": 0}), [None; 2]),
        (json!({"model_type": "qwen2", "sliding_window": 9, "use_sliding_window": true}), [None; 2]),
        (
            json!({"model_type": "qwen3", "sliding_window": 9, "use_sliding_window": true, "layer_types": types}),
            [Some(9), None],
        ),
    ] {
        assert_eq!(windows(settings).unwrap(), expected);
    }
    assert_refused(windows(json!({"model_type": "qwen3", "layer_types": types})), "uses no sliding_window");
}
