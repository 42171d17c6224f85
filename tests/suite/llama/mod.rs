//! The Llama example on a tiny model, as `transformers` and as llama.cpp would save it.

mod answers;
mod architectures;
mod chats;
mod files;
mod finetuning;
mod folder;
mod generation;
mod quants;
mod settings;

use std::fs;

use burn::prelude::*;
use burn_tile_examples::llama::pretrained::PretrainedLlama;
use burn_tile_examples::llama::runner::{Form, Runner};
use burn_tile_examples::llama::storage::Storage;
use burn_tile_examples::quantization::Bits;
use burn_tile_examples::sampling::{Sampling, greedy};
use serde_json::json;

use self::files::{LAYERS, publish, write_gguf};
use crate::gpt2::rewrite_weights;
use crate::process::{FORCED, installed, isolated};
use crate::support::{calls_on_tiles, launches};

const TEXT: [u32; 10] = [1, 5, 9, 30, 2, 17, 4, 4, 23, 11];
/// From `transformers` in f64, on the files that [`publish`] writes: the logits after each token of [`TEXT`].
const EXPECTED: &str = include_str!("../../stored/llama-logits.json");

/// A prompt, then single tokens, then two at once, then single ones again.
fn logits(runner: &mut Runner) -> Vec<f32> {
    [(4, 4), (5, 1), (6, 1), (8, 2), (9, 1), (10, 1)]
        .into_iter()
        .flat_map(|(length, last)| runner.logits(&TEXT[..length], last).unwrap())
        .flatten()
        .collect()
}

fn load(model: &str, form: Form, storage: Option<Storage>) -> anyhow::Result<Runner> {
    Runner::load(&PretrainedLlama::find(model, None, storage)?, form, 12, &Device::default())
}

#[track_caller]
fn assert_near(actual: &[f32], expected: &[f32], tolerance: f32) {
    let distance = actual.iter().zip(expected).fold(0f32, |most, (a, b)| most.max((a - b).abs()));
    assert!(actual.len() == expected.len() && distance < tolerance, "off by {distance}");
}

fn expected() -> Vec<f32> {
    serde_json::from_str(EXPECTED).unwrap()
}

#[test]
fn every_form_gives_the_logits_of_transformers() {
    installed(FORCED, || {
        publish();
        for (storage, tolerance) in [(Storage::F32, 5e-3), (Storage::F16, 3e-2)] {
            for form in [Form::Plain, Form::Fused, Form::Graph] {
                let mut runner = load(".", form, Some(storage)).unwrap();
                // The second time, it starts from an empty cache.
                (0..2).for_each(|_| assert_near(&logits(&mut runner), &expected(), tolerance));
                let error = runner.logits(&[1; 13], 1).unwrap_err().to_string();
                assert_eq!(error, "13 tokens pass the context of 12");
            }
        }
    });
}

#[test]
fn a_layer_of_the_unmodified_model_takes_few_launches() {
    installed(FORCED, || {
        publish();
        write_gguf("model.gguf", Storage::F16, |_| {});
        for model in [".", "model.gguf"] {
            let mut runner = load(model, Form::Plain, Some(Storage::F16)).unwrap();
            (4..=6).for_each(|length| drop(runner.logits(&TEXT[..length], 1).unwrap()));
            let before = ["rms-norm", "matmul-group", "rotary", "attention", "gated-matmul"].map(calls_on_tiles);
            let (_, kernels) = launches(|| runner.logits(&TEXT[..7], 1));
            let after = ["rms-norm", "matmul-group", "rotary", "attention", "gated-matmul"].map(calls_on_tiles);
            assert_eq!(
                [0, 1, 2, 3, 4].map(|nth| after[nth] - before[nth]),
                [2 * LAYERS + 1, LAYERS, 2 * LAYERS, LAYERS, LAYERS]
            );
            assert!(kernels.len() <= 14 * LAYERS, "{kernels:#?}");
        }
    });
}

#[test]
fn a_graph_decodes_with_no_call_from_the_host() {
    installed(FORCED, || {
        publish();
        let mut runner = load(".", Form::Graph, None).unwrap();
        (4..=6).for_each(|length| drop(runner.logits(&TEXT[..length], 1).unwrap()));
        let recorded = calls_on_tiles("attention");
        let replayed: Vec<f32> =
            (7..=10).flat_map(|length| runner.logits(&TEXT[..length], 1).unwrap().remove(0)).collect();
        assert_near(&replayed, &expected()[6 * 32..], 5e-3);
        assert!(recorded > 0 && calls_on_tiles("attention") == recorded, "{}", burn_tile::report());

        // Another text starts over in the same caches.
        let replayed: Vec<f32> =
            (2..=7).flat_map(|length| runner.logits(&TEXT[..length], 1).unwrap().remove(0)).collect();
        assert_near(&replayed, &expected()[32..7 * 32], 5e-3);
        // A prompt goes on from the tokens that the graph wrote.
        assert_near(&runner.logits(&TEXT[..10], 3).unwrap().concat(), &expected()[7 * 32..], 5e-3);
    });
}

#[test]
fn a_gguf_file_gives_what_its_values_give() {
    installed(FORCED, || {
        publish();
        for (storage, tolerance) in
            [(Storage::F16, 3e-2), (Storage::Quantized(Bits::Q8), 0.15), (Storage::Quantized(Bits::Q4), 2.0)]
        {
            write_gguf("model.gguf", storage, |_| {});
            let quantized_here = logits(&mut load(".", Form::Fused, Some(storage)).unwrap());
            assert_near(&quantized_here, &expected(), tolerance);
            let dequantized = logits(&mut load("model.gguf", Form::Fused, Some(Storage::F32)).unwrap());
            for found in [Form::Plain, Form::Graph].map(|form| logits(&mut load("model.gguf", form, None).unwrap())) {
                assert_near(&found, &quantized_here, 3e-2);
                assert_near(&found, &dequantized, 3e-2);
            }
        }
        assert!(calls_on_tiles("quantized-matmul") > 0);
    });
}

#[test]
fn a_file_that_cannot_be_run_is_refused_with_the_cause() {
    isolated(&[("BURN_DEVICE", "flex")], || {
        let assert_refused = |model: &str, cause: &str| {
            let message = format!("{:#}", load(model, Form::Plain, None).err().expect(cause));
            assert!(message.contains(cause), "{message}");
        };
        for (key, value, cause) in [
            ("model_type", json!("gemma"), r#"its model_type is "gemma""#),
            ("rope_scaling", json!({"type": "yarn"}), "its rotary scaling is yarn"),
            ("num_key_value_heads", json!(3), "4 heads are no multiple of its 3"),
            ("intermediate_size", json!(32), "mlp.gate_proj.weight is [96, 64], and the config says [32, 64]"),
            ("tie_word_embeddings", json!(false), "it has no lm_head.weight"),
        ] {
            publish();
            let mut config = files::config();
            config[key] = value;
            fs::write("config.json", config.to_string()).unwrap();
            assert_refused(".", cause);
        }
        publish();
        write_gguf("other.gguf", Storage::F16, |it| {
            drop(it.metadata.insert("general.architecture".into(), files::text("gemma")))
        });
        assert_refused("other.gguf", "its architecture is gemma");
        write_gguf("missing.gguf", Storage::F16, |it| it.tensors.retain(|it| it.0 != "blk.1.ffn_up.weight"));
        assert_refused("missing.gguf", "it has no blk.1.ffn_up.weight");
        write_gguf("k.gguf", Storage::F16, |it| {
            it.tensors.push(("odd.weight".into(), vec![256], gguf_rs_lib::prelude::GGUFTensorType::Q2_K, vec![0; 84]))
        });
        assert_refused("k.gguf", "its odd.weight is in Q2_K");
        write_gguf("whole.gguf", Storage::Quantized(Bits::Q4), |_| {});
        let whole = fs::read("whole.gguf").unwrap();
        for (length, cause) in
            [(whole.len() - 100, "it is cut off: its "), (300, "cut off in its header"), (0, "it is no GGUF file")]
        {
            fs::write("cut.gguf", &whole[..length]).unwrap();
            assert_refused("cut.gguf", cause);
        }
        rewrite_weights(".".as_ref(), |it| drop(it.remove("model.norm.weight")));
        assert_refused(".", "it has no model.norm.weight");
    });
}

#[test]
fn draws_keep_to_the_likeliest_tokens() {
    let logits = [0.1f32, 0.4, 0.2, 0.3].map(f32::ln);
    let counts = |top_k: usize, top_p: f64, min_p: f64| {
        let (sampling, mut random) =
            (Sampling { temperature: 1.0, top_k, top_p, min_p, ..Default::default() }, fastrand::Rng::with_seed(1));
        let draws: Vec<u32> = (0..4000).map(|_| sampling.draw(&logits, &[], &mut random)).collect();
        [0, 1, 2, 3].map(|token| (draws.iter().filter(|it| **it == token).count() as f64 / 400.0).round() as usize)
    };
    assert_eq!(
        [counts(0, 1.0, 0.0), counts(1, 1.0, 0.0), counts(0, 0.65, 0.0), counts(2, 0.5, 0.0), counts(0, 1.0, 0.6)],
        [[1, 4, 2, 3], [0, 10, 0, 0], [0, 6, 0, 4], [0, 10, 0, 0], [0, 6, 0, 4]]
    );
    assert_eq!(greedy(&logits), 1);
}
