//! Each setting in an encoder's folder is honoured, or refused by name.

use anyhow::Result;
use burn::prelude::*;
use burn_tile_examples::bert::model::Form;
use burn_tile_examples::bert::pretrained::PretrainedBert;
use burn_tile_examples::bert::usage::Similarity;
use burn_tile_examples::hub::read_json;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{FORMS, TINY};
use crate::finetune_runs::put;

const ENCODER: &str = "sentence_bert_config.json";
const POOLING: &str = "1_Pooling/config.json";
const TOKENIZER: &str = "tokenizer_config.json";
const USAGE: &str = "config_sentence_transformers.json";

/// The tiny BERT with more files, saved as an editor on Windows may. A file that it has gains the settings.
fn find(files: &[(&str, Value)]) -> Result<(PretrainedBert, TempDir)> {
    let folder = tempfile::tempdir()?;
    TINY.extract(folder.path())?;
    for (file, settings) in files {
        let path = folder.path().join(file);
        let mut all = read_json(&path).unwrap_or(settings.clone());
        settings.as_object().into_iter().flatten().for_each(|(key, value)| all[key] = value.clone());
        put(&path, format!("\u{feff}{all:#}").replace('\n', "\r\n"));
    }
    Ok((PretrainedBert::find(folder.path().to_str().unwrap(), true)?, folder))
}

/// A `modules.json`, from each module's class and folder.
fn listing(modules: &[(&str, &str)]) -> (&'static str, Value) {
    let listed =
        |(class, path): &(&str, &str)| json!({"type": format!("sentence_transformers.models.{class}"), "path": path});
    ("modules.json", modules.iter().map(listed).collect())
}

fn tokens(files: &[(&str, Value)], line: &str) -> Vec<u32> {
    find(files).unwrap().0.encode(line).unwrap()
}

/// That of a short line, which is padded beside a longer one.
fn embedding(files: &[(&str, Value)], form: Form) -> Vec<f32> {
    let (model, _folder) = find(files).unwrap();
    let rows = model.load(&Device::flex()).unwrap().embed(&[&[2, 15, 3], &[2, 4, 6, 8, 3]], form).unwrap();
    model.usage.shortened(&rows.into_data().iter().take(16).collect::<Vec<f32>>())
}

#[track_caller]
fn assert_near(actual: &[f32], expected: &[f32]) {
    let distance = -Similarity::Euclidean.between(actual, expected);
    assert!(actual.len() == expected.len() && distance < 1e-5, "{actual:?} is not {expected:?}");
}

fn length(embedding: &[f32]) -> f32 {
    Similarity::Dot.between(embedding, embedding).sqrt()
}

#[test]
fn a_line_is_normalized_as_the_folder_says() {
    let lowering = json!({"do_lower_case": true});
    assert_eq!(tokens(&[], "The CAT"), [2, 1, 1, 3]);
    assert_eq!(tokens(&[(ENCODER, lowering.clone())], "The CAT"), [2, 4, 6, 3]);
    let modules = listing(&[("Transformer", ""), ("Pooling", "1_Pooling")]);
    let older = [modules, (POOLING, json!({})), ("sentence_roberta_config.json", lowering.clone())];
    assert_eq!(tokens(&older, "The CAT"), [2, 4, 6, 3]);

    let cased = json!({"type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true, "lowercase": false});
    for (settings, expected) in [
        (lowering, [2, 4, 6, 3]),
        (json!({"do_lower_case": true, "strip_accents": false}), [2, 4, 1, 3]),
        (json!({"strip_accents": true}), [2, 1, 6, 3]),
        (json!({"do_lower_case": true, "tokenizer_class": "PreTrainedTokenizerFast"}), [2, 1, 1, 3]),
    ] {
        assert_eq!(
            tokens(&[("tokenizer.json", json!({"normalizer": cased})), (TOKENIZER, settings)], "The cät"),
            expected
        );
    }
}

#[test]
fn a_line_is_cut_where_the_folder_says() {
    let (line, limit) =
        (format!("a {}sun", "the ".repeat(200)), |most: Value| (TOKENIZER, json!({"model_max_length": most})));
    assert_eq!(tokens(&[limit(json!(4))], &line), [2, 5, 4, 3]);
    assert_eq!(tokens(&[limit(json!(4)), (TOKENIZER, json!({"truncation_side": "left"}))], &line), [2, 4, 14, 3]);
    assert_eq!(tokens(&[limit(json!(4)), (ENCODER, json!({"max_seq_length": 9}))], &line).len(), 9);
    assert_eq!(tokens(&[limit(json!(1e30)), (ENCODER, json!({"max_seq_length": null}))], &line).len(), 160);
}

#[test]
fn queries_and_lines_get_their_prompts() {
    let prompts = |settings: Value, chosen, has_query| {
        let files =
            [(USAGE, json!({"prompts": {"query": "q: ", "passage": "p: ", "topic": "t: "}})), (USAGE, settings)];
        find(&files)?.0.usage.prompts(chosen, has_query).map(|it| it.concat())
    };
    let by_default = json!({"default_prompt_name": "topic"});
    let alone = json!({"default_prompt_name": "topic", "prompts": {"topic": "t: "}});
    for (settings, chosen, has_query, expected) in [
        (json!({}), None, true, "p: q: "),
        (json!({}), None, false, ""),
        (json!({}), Some("query"), false, "q: "),
        (by_default.clone(), None, false, "t: "),
        (by_default, None, true, "p: q: "),
        (alone, None, true, "t: t: "),
    ] {
        assert_eq!(prompts(settings, chosen, has_query).unwrap(), expected);
    }
    let unknown = prompts(json!({"default_prompt_name": "other"}), None, false).unwrap_err().to_string();
    assert!(unknown.contains("no prompt is named other"), "{unknown}");

    let files = [(USAGE, json!({"prompts": {"query": "q: "}})), (POOLING, json!({"include_prompt": false}))];
    let usage = find(&files).unwrap().0.usage;
    assert_eq!(usage.prompts(None, false).unwrap(), ["", ""]);
    assert!(usage.prompts(None, true).unwrap_err().to_string().contains("include_prompt"));
}

#[test]
fn pooling_is_read_where_the_modules_say() {
    let flagged = json!({"pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false});
    let first = embedding(&[(POOLING, flagged)], Form::Plain);
    assert!(Similarity::Dot.between(&first, &embedding(&[], Form::Plain)) < 0.999);
    for mode in [json!("cls"), json!(["cls"])] {
        let modules = listing(&[("Transformer", ""), ("Dropout", "1_Dropout"), ("Pooling", "2_Pooling")]);
        let stated = json!({"pooling_mode": mode, "pooling_mode_max_tokens": true});
        assert_near(
            &embedding(&[modules, (POOLING, json!({})), ("2_Pooling/config.json", stated)], Form::Plain),
            &first,
        );
    }
}

#[test]
fn an_embedding_has_the_length_and_the_width_that_its_similarity_needs() {
    let (unit, by_dot) = (embedding(&[], Form::Plain), (USAGE, json!({"similarity_fn_name": "dot"})));
    let [plain, padded, varlen] = FORMS.map(|form| embedding(std::slice::from_ref(&by_dot), form));
    assert!(length(&plain) > 2.0);
    [padded, varlen, unit.iter().map(|it| it * length(&plain)).collect()].iter().for_each(|it| assert_near(it, &plain));

    let (narrow, kept) = ((USAGE, json!({"truncate_dim": 4})), &unit[..4]);
    let modules = listing(&[("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")]);
    assert_near(&embedding(&[modules, (POOLING, json!({})), by_dot, narrow.clone()], Form::Plain), kept);
    assert_near(&embedding(&[narrow], Form::Plain), &kept.iter().map(|it| it / length(kept)).collect::<Vec<_>>());

    let similarities = [Similarity::Dot, Similarity::Euclidean, Similarity::Manhattan];
    assert_eq!(similarities.map(|it| it.between(&[1.0, 2.0], &[4.0, -2.0])), [0.0, -5.0, -7.0]);
}

#[test]
fn a_setting_that_is_not_built_is_named() {
    let (encoder, pooling) = (("Transformer", ""), ("Pooling", "1_Pooling"));
    let foreign = json!([{"type": "custom.Transformer", "path": ""}]);
    for (file, cause) in [
        (listing(&[encoder, ("WeightedLayerPooling", "1_W"), pooling]), "WeightedLayerPooling, which"),
        (listing(&[encoder, ("SpladePooling", "1_S")]), "SpladePooling, which"),
        (listing(&[encoder, pooling, ("Dense", "2_Dense")]), "Dense, which"),
        (listing(&[encoder]), "then a Pooling"),
        (listing(&[("Transformer", "0_Transformer"), pooling]), "is in 0_Transformer"),
        (listing(&[encoder, ("Pooling", "../1_Pooling")]), "not in the model's folder"),
        (listing(&[encoder, pooling]), "has no 1_Pooling/config.json"),
        (("modules.json", foreign), "custom.Transformer"),
        ((POOLING, json!({"pooling_mode": ["mean", "max"]})), r#"pools by ["mean", "max"]"#),
        ((ENCODER, json!({"transformer_task": "fill-mask"})), "its transformer_task"),
        ((ENCODER, json!({"query_length": 32})), "it sets query_length"),
        ((ENCODER, json!({"max_seq_length": "128"})), "its max_seq_length is unusable"),
        ((USAGE, json!({"model_type": "CrossEncoder"})), "CrossEncoder"),
        ((USAGE, json!({"similarity_fn_name": "maxsim"})), "its similarity_fn_name"),
        ((TOKENIZER, json!({"word_tokenizer_type": "mecab"})), "its word_tokenizer_type"),
        (("config.json", json!({"is_causal": true})), "its is_causal is true"),
        (("config.json", json!({"hidden_act": "silu"})), "its hidden_act"),
        (("adapter_config.json", json!({})), "it is an adapter"),
    ] {
        let message = format!("{:#}", find(&[file]).err().expect(cause));
        assert!(message.contains(cause), "{message}");
    }
}
