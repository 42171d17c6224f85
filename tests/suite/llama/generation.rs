//! How a model's files and the flags have an answer drawn and ended.

use anyhow::Result;
use burn_tile_examples::llama::generation::{Answering, Choices};
use burn_tile_examples::sampling::Sampling;
use gguf_rs_lib::prelude::MetadataValue::{F32, I32, U32};
use serde_json::{Value, json};

use super::files::{list, text, tokens};
use super::folder::{Folder, assert_refused};

fn answering(settings: Value, choices: &Choices) -> Result<Answering> {
    Folder::new().with("generation_config", settings).find().unwrap().usage.generation.answering(choices)
}

#[test]
fn an_answer_ends_at_each_token_that_the_files_name() {
    let ends = |settings| answering(settings, &Choices::default()).unwrap().end_tokens;
    assert_eq!(ends(json!({"eos_token_id": [7, 9]})), [7, 9]);
    assert_eq!(ends(json!({"eos_token_id": 7})), [7]);
    assert_eq!(ends(json!({})), [1]);

    let mut tokens = tokens();
    tokens[30] = "<|im_end|>".into();
    let metadata = [
        ("tokenizer.ggml.tokens", list(tokens.iter().map(|it| text(it)).collect())),
        ("tokenizer.ggml.eot_token_id", U32(7)),
        ("tokenizer.ggml.eom_token_id", U32(9)),
    ];
    let model = Folder::new().gguf(&metadata).unwrap();
    assert_eq!(model.usage.generation.end_tokens, [1, 7, 9, 30]);
    assert_eq!(model.encode("a<|im_end|>").unwrap(), [2, 30]);
}

#[test]
fn the_models_sampling_holds_unless_a_flag_overrules_it() {
    let asked = json!({"do_sample": true, "temperature": 0.5, "top_p": 0.75, "min_p": 0.125, "repetition_penalty": 1.5, "suppress_tokens": [3]});
    let drawing = Sampling { temperature: 0.5, top_k: 50, top_p: 0.75, min_p: 0.125, ..Default::default() };
    let expected = Sampling { repetition_penalty: 1.5, suppressed: vec![3], ..drawing };
    let sampling = |settings: &Value, choices| answering(settings.clone(), &choices).unwrap().sampling;
    assert_eq!(sampling(&asked, Choices::default()), expected);
    assert_eq!(
        sampling(&asked, Choices { temperature: Some(0.0), top_k: Some(0), top_p: Some(1.0), ..Default::default() }),
        Sampling { temperature: 0.0, top_k: 0, top_p: 1.0, ..expected.clone() }
    );
    assert_eq!(sampling(&json!({"temperature": 0.5, "num_beams": 1}), Choices::default()), Sampling::default());

    let older = Folder::new().with("config", asked);
    let metadata = [
        ("general.sampling.temp", F32(0.5)),
        ("general.sampling.top_k", I32(50)),
        ("general.sampling.top_p", F32(0.75)),
        ("general.sampling.min_p", F32(0.125)),
        ("general.sampling.penalty_repeat", F32(1.5)),
        ("general.sampling.penalty_last_n", I32(-1)),
        ("tokenizer.ggml.suppress_tokens", list(vec![I32(3)])),
    ];
    for model in [older.find(), older.gguf(&metadata)] {
        assert_eq!(model.unwrap().usage.generation.answering(&Choices::default()).unwrap().sampling, expected);
    }
}

#[test]
fn a_penalty_counts_once_for_each_recent_token() {
    let penalized = Sampling { repetition_penalty: 2.0, ..Default::default() };
    let draw =
        |sampling: &Sampling, logits: [f32; 2], text: &[u32]| sampling.draw(&logits, text, &mut fastrand::Rng::new());
    assert_eq!(draw(&penalized, [3.0, 2.0], &[0]), 1);
    assert_eq!(draw(&penalized, [-2.0, -3.0], &[0]), 1);
    assert_eq!(draw(&penalized, [5.0, 2.0], &[0, 0]), 0);
    assert_eq!(draw(&Sampling { penalty_window: 1, ..penalized }, [3.0, 4.0], &[0, 1]), 0);
    assert_eq!(
        draw(&Sampling { suppressed: vec![0, 99], temperature: 1.0, ..Default::default() }, [99.0, 0.0], &[]),
        1
    );
}

#[test]
fn an_answer_is_as_long_as_the_model_allows() {
    let most = |settings, tokens: usize| {
        answering(settings, &Choices { tokens: tokens.try_into().ok(), ..Default::default() })?.most_tokens_after(30)
    };
    let both = json!({"max_new_tokens": 500, "max_length": 40});
    let found = [(both.clone(), 0), (both, 7), (json!({"max_length": 40}), 0), (json!({"max_length": 20}), 0)];
    assert_eq!(found.map(|(settings, tokens)| most(settings, tokens).unwrap()), [500, 7, 10, 256]);
    assert_refused(most(json!({"max_length": 30}), 0), "max_length of 30");
}

#[test]
fn a_way_of_generating_that_is_not_built_is_named() {
    let ignoring = Choices { ignore_generation_config: true, ..Default::default() };
    for (key, value) in [
        ("num_beams", json!(4)),
        ("no_repeat_ngram_size", json!(3)),
        ("stop_strings", json!(["\n"])),
        ("typical_p", json!(0.9)),
        ("repetition_penalty", json!(0)),
    ] {
        assert_refused(answering(json!({key: value}), &Choices::default()), key);
        assert_eq!(answering(json!({key: value, "eos_token_id": 7}), &ignoring).unwrap().end_tokens, [7]);
    }
    let model = Folder::new().gguf(&[("general.sampling.mirostat", I32(2))]).unwrap();
    assert_refused(model.usage.generation.answering(&Choices::default()), "general.sampling.mirostat");
}
