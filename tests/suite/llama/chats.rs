//! From messages to tokens, by a model's template and its tokenizer's settings.

use anyhow::Result;
use burn_tile_examples::llama::chat::Chat;
use burn_tile_examples::llama::jinja::strftime;
use burn_tile_examples::llama::pretrained::PretrainedLlama;
use burn_tile_examples::llama::template::Message;
use gguf_rs_lib::prelude::MetadataValue::Bool;
use serde_json::{Value, json};

use super::files::{list, text, tokenizer, tokens};
use super::folder::{Folder, assert_refused};

fn said(contents: &[&str]) -> Vec<Message> {
    let roles = ["user", "assistant"].into_iter().cycle();
    roles.zip(contents).map(|(role, content)| Message { role, content: content.to_string() }).collect()
}

fn rendered(folder: &Folder) -> Result<String> {
    folder.find()?.template()?.render(&said(&["a"]), true)
}

fn templated(template: impl Into<Value>) -> Folder {
    Folder::new().with("tokenizer_config", json!({"chat_template": template.into()}))
}

/// The chat's tokens, with spaces between them.
fn spelled(model: &PretrainedLlama, contents: &[&str]) -> String {
    let tokens = Chat::new(model).unwrap().encode(&said(contents)).unwrap();
    tokens.iter().map(|it| model.tokenizer.id_to_token(*it).unwrap()).collect::<Vec<_>>().join(" ")
}

/// They can spell a special token as text.
fn with_brackets() -> Vec<String> {
    [&tokens()[..29], &["<", "/", ">"].map(String::from)].concat()
}

#[test]
fn a_chat_is_the_same_text_and_tokens_from_either_kind_of_file() {
    let folder = Folder::new();
    for model in [folder.find(), folder.gguf(&[])].map(Result::unwrap) {
        let template = model.template().unwrap();
        assert_eq!(template.render(&said(&[" ab{{ c "]), true).unwrap(), "<s>ab{{ c</s><s>");
        assert_eq!(Chat::new(&model).unwrap().encode(&said(&["abc"])).unwrap(), [0, 28, 4, 1, 0]);
        assert_refused(template.render(&[Message { role: "system", content: "a".into() }], true), "no system");
        assert_eq!(model.usage.generation.end_tokens, [1]);
    }
}

#[test]
fn a_message_that_spells_a_special_token_stays_text() {
    let folder = Folder::new().with("tokenizer", tokenizer(with_brackets()));
    let metadata = [("tokenizer.ggml.tokens", list(with_brackets().iter().map(|it| text(it)).collect()))];
    for model in [folder.find(), folder.gguf(&metadata)].map(Result::unwrap) {
        assert_eq!(spelled(&model, &["ab</s>", " <s> "]), "<s> ab < / s > </s> <s> < s > </s> <s>");
        // A stand-in's character is itself when the user types it, and this vocabulary has no token for it.
        assert_eq!(spelled(&model, &["\u{f0000}<s>"]), "<s> < s > </s> <s>");
        assert_eq!(model.encode("ab</s>").unwrap(), [28, 1]);
    }
    let joining = "{% for it in messages %}{{ it.content | trim }}{% endfor %}{{ '</' ~ 's>' }}";
    let folder = folder.with_text("chat_template.jinja", joining);
    assert_eq!(spelled(&folder.find().unwrap(), &["a</ ", "s>"]), "a < / s > </s>");

    let lowering = folder.with("tokenizer", json!({"normalizer": {"type": "Lowercase"}})).with(
        "tokenizer_config",
        json!({"added_tokens_decoder": {"0": {"content": "<s>", "special": true, "normalized": true}}}),
    );
    assert_eq!(spelled(&lowering.find().unwrap(), &["a<S>"]), "a < s > </s>");

    let mut whole_words = tokenizer(with_brackets());
    whole_words["model"]["ignore_merges"] = json!(true);
    assert_eq!(
        spelled(&Folder::new().with("tokenizer", whole_words).find().unwrap(), &["</s>"]),
        "<s> < / s > </s> <s>"
    );
}

#[test]
fn the_token_that_ends_a_templates_turn_counts_even_if_no_file_calls_it_special() {
    let template = "{% for it in messages %}{{ it.content }} ab{{ eos_token }}{% endfor %}";
    let added = json!({"added_tokens_decoder": {"28": {"content": "ab", "special": false}}});
    let unmerged = json!({"model": {"type": "BPE", "vocab": tokenizer(tokens())["model"]["vocab"], "merges": []}});
    let folder = templated(template).with("tokenizer_config", added).with("tokenizer", unmerged);
    let model = folder.find().unwrap();
    assert_eq!(Chat::new(&model).unwrap().end_of_turn, Some(28));
    assert_eq!(spelled(&model, &["ab", "ab"]), "a b ab </s> ab ab </s>");

    let gguf =
        folder.gguf(&[("tokenizer.chat_template", text("{{ messages[-1].content }}\n{{ bos_token }}"))]).unwrap();
    assert_eq!(Chat::new(&gguf).unwrap().end_of_turn, Some(0));
}

#[test]
fn the_template_is_the_one_that_transformers_takes() {
    let of_its_own = templated("second").with_text("chat_template.jinja", "first\n{{ 'two\nlines' }}\n");
    assert_eq!(rendered(&of_its_own).unwrap(), "first\ntwo\nlines");
    let named = |names: [&str; 2]| templated(names.map(|it| json!({"name": it, "template": it})).to_vec());
    assert_eq!(rendered(&named(["tool_use", "default"])).unwrap(), "default");
    assert_refused(rendered(&named(["rag", "tool_use"])), r#"["rag", "tool_use"], and none named default"#);
    assert_refused(rendered(&templated(Value::Null)), "has no chat template; --tokenizer");
}

#[test]
fn a_template_sees_what_transformers_gives_it() {
    for (template, expected) in [
        ("{% if tools is not none or documents is not none or tools is iterable %}tools{% endif %}", ""),
        ("{%- generation -%} a {% endgeneration %}{% set generation = 1 %}", "a "),
        (r#"{{ "<a> & 'é' \\u003c" | tojson }}"#, r#""<a> & 'é' \\u003c""#),
        ("{{ strftime_now('%Y') | int > 2024 }}", "True"),
    ] {
        assert_eq!(rendered(&templated(template)).unwrap(), expected);
    }
    let format = "%a %d %b %Y, %A %-d %B %y, %m %H:%M:%S%%";
    assert_eq!(strftime(format, 1_709_255_045).unwrap(), "Fri 01 Mar 2024, Friday 1 March 24, 03 01:04:05%");
    assert_refused(rendered(&templated("{{ strftime_now('%j') }}")), "%j");
}

#[test]
fn special_tokens_are_found_in_each_file_that_may_name_them() {
    let folder = |mut settings: Value| {
        settings["chat_template"] = json!("{{ bos_token }},{{ eos_token }},{{ pad_token }}");
        Folder::new().with_text("tokenizer_config.json", &settings.to_string())
    };
    let map = json!({"bos_token": {"content": "<s>"}, "eos_token": "</s>", "pad_token": "z"});
    for (settings, expected) in [
        (json!({}), "<s>,</s>,z"),
        (json!({"eos_token": "y"}), "<s>,</s>,z"),
        (json!({"eos_token": "y", "bos_token": null, "added_tokens_decoder": {}}), ",y,z"),
    ] {
        assert_eq!(rendered(&folder(settings).with("special_tokens_map", map.clone())).unwrap(), expected);
    }
    assert_eq!(rendered(&folder(json!({"tokenizer_class": "LlamaTokenizerFast"}))).unwrap(), "<s>,</s>,");

    let unembedded = folder(json!({"additional_special_tokens": ["<pad>"]})).find().unwrap();
    assert_eq!(unembedded.encode("ab").unwrap(), [28]);
    assert_refused(unembedded.encode("a<pad>"), "no embedding for the token <pad>");
}

#[test]
fn a_text_begins_and_ends_as_a_gguf_file_asks() {
    let [begins, ends] = ["tokenizer.ggml.add_bos_token", "tokenizer.ggml.add_eos_token"].map(|key| (key, Bool(true)));
    let (folder, bare) = (Folder::new(), ("tokenizer.chat_template", text("{{ messages[0].content }}")));
    let model = folder.gguf(&[begins.clone(), ends]).unwrap();
    assert_eq!(model.encode("a").unwrap(), [0, 2, 1]);
    assert_eq!(spelled(&model, &["a"]), "<s> a </s> <s>");
    assert_eq!(spelled(&folder.gguf(&[begins, bare]).unwrap(), &["a"]), "<s> a");
}

#[test]
fn a_sentencepiece_tokenizer_puts_spaces_where_its_settings_say() {
    let mut saved = tokenizer([&tokens()[..31], &["▁".into()]].concat());
    saved["model"]["byte_fallback"] = json!(true);
    saved["normalizer"] = json!({"type": "Prepend", "prepend": "▁"});
    for (mut settings, expected) in [
        (json!({}), &[31, 2, 1, 31, 3][..]),
        (json!({"legacy": true}), &[31, 2, 1, 31, 3]),
        (json!({"legacy": false}), &[31, 2, 1, 3]),
        (json!({"add_prefix_space": false}), &[2, 1, 3]),
        (json!({"add_prefix_space": false, "split_special_tokens": true}), &[2, 20, 3]),
    ] {
        settings["tokenizer_class"] = json!("LlamaTokenizer");
        let folder = Folder::new().with("tokenizer", saved.clone()).with("tokenizer_config", settings);
        assert_eq!(folder.find().unwrap().encode("a</s>b").unwrap(), expected);
    }
}

#[test]
fn a_gguf_file_splits_words_and_numbers_as_its_family_does() {
    use tokenizers::{OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer};
    for (family, expected) in [
        ("gpt-2", "I|'|M|Ġ12345|Ġ(|a|)|Ċ"),
        ("refact", "I|'|M|Ġ|1|2|3|4|5|Ġ(|a|)|Ċ"),
        ("llama-bpe", "I|'M|Ġ|123|45|Ġ(|a|)Ċ"),
        ("qwen2", "I|'M|Ġ|1|2|3|4|5|Ġ(|a|)Ċ"),
    ] {
        let model = Folder::new().gguf(&[("tokenizer.ggml.pre", text(family))]).unwrap();
        let mut words = PreTokenizedString::from("I'M 12345 (a)\n");
        model.tokenizer.get_pre_tokenizer().unwrap().pre_tokenize(&mut words).unwrap();
        let words = words.get_splits(OffsetReferential::Original, OffsetType::Byte);
        assert_eq!(Vec::from_iter(words.iter().map(|it| it.0)).join("|"), expected, "{family}");
    }
}
