//! The tokenizer and the chat template that a GGUF file holds.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, bail, ensure};
use serde_json::{Value, json};
use tokenizers::Tokenizer;

use super::template::Template;
use crate::hub::settings::Settings;

/// Llama 3's words.
const LLAMA_3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const LLAMA_3_NAMES: [&str; 3] = ["llama-bpe", "llama3", "llama-v3"];
/// The types of token that are matched whole.
const UNKNOWN: i64 = 2;
const CONTROL: i64 = 3;
const USER_DEFINED: i64 = 4;
/// llama.cpp takes each of these for a control token that ends an answer, whatever the file says of it.
const ENDINGS: [&str; 10] = [
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<EOT>",
    "<｜end▁of▁sentence｜>",
];

/// The model has an embedding for `vocabulary` tokens.
pub fn tokenizer(metadata: &Settings, vocabulary: usize) -> Result<Tokenizer> {
    let stated = |key| anyhow::Ok(metadata.get::<String>(key)?.unwrap_or("not stated".into()));
    let (model, words) = (stated("tokenizer.ggml.model")?, stated("tokenizer.ggml.pre")?);
    let is_llama_3 = LLAMA_3_NAMES.contains(&&*words);
    let bytes = |use_regex: bool| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": use_regex});
    let split = |words: &str| {
        vec![
            json!({"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated", "invert": false}),
            bytes(false),
        ]
    };
    let steps = match (&*model, &*words) {
        ("gpt2", "gpt-2") => vec![bytes(true)],
        ("gpt2", "smollm" | "refact" | "starcoder") => {
            vec![json!({"type": "Digits", "individual_digits": true}), bytes(true)]
        }
        ("gpt2", _) if is_llama_3 => split(LLAMA_3),
        // Qwen's words are the same, but that each digit is one.
        ("gpt2", "qwen2" | "deepseek-r1-qwen") => split(&LLAMA_3.replace("{1,3}", "")),
        _ => bail!(
            "its tokenizer is {model} with words of {words}; name a model with the same tokenizer.json in --tokenizer"
        ),
    };
    let unbuilt = ["add_space_prefix", "remove_extra_whitespaces", "normalizer.lowercase", "normalizer.strip_accents"];
    metadata.allow_only(unbuilt.map(|key| (format!("tokenizer.ggml.{key}"), json!(false))))?;
    let tokens: Vec<String> = metadata.require("tokenizer.ggml.tokens")?;
    let types: Vec<i64> = metadata.require("tokenizer.ggml.token_type")?;
    let merges: Vec<String> = metadata.require("tokenizer.ggml.merges")?;
    ensure!(tokens.len() == types.len(), "it has {} tokens and {} types of them", tokens.len(), types.len());
    ensure!(tokens.len() <= vocabulary, "its tokenizer has {} tokens, and the model only {vocabulary}", tokens.len());
    let whole = tokens.iter().zip(types).enumerate().filter_map(|(id, (token, kind))| {
        let is_special = [UNKNOWN, CONTROL].contains(&kind) || ENDINGS.contains(&&**token);
        (is_special || kind == USER_DEFINED).then(|| {
            json!({"id": id, "content": token, "special": is_special, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
        })
    });
    let ids: serde_json::Map<String, Value> =
        tokens.iter().enumerate().map(|(id, token)| (token.clone(), id.into())).collect();
    let described = json!({
        "added_tokens": whole.collect::<Vec<_>>(),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": bytes(true),
        "model": {"type": "BPE", "vocab": ids, "merges": merges, "ignore_merges": is_llama_3},
    });
    described.to_string().parse().map_err(|cause| anyhow!("its tokenizer is broken: {cause}"))
}

pub fn template(metadata: &Settings, tokenizer: &Tokenizer) -> Result<Template> {
    let Some(source) = metadata.get::<String>("tokenizer.chat_template")? else {
        let names = metadata.values.keys().filter_map(|it| it.strip_prefix("tokenizer.chat_template."));
        return Err(Template::absence(names));
    };
    let mut named_tokens = BTreeMap::new();
    for (name, stored) in [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")] {
        let text = metadata.get(&format!("tokenizer.ggml.{stored}_token_id"))?.and_then(|it| tokenizer.id_to_token(it));
        named_tokens.extend(text.map(|it| (format!("{name}_token"), it)));
    }
    Ok(Template::new(&source, named_tokens))
}

/// The tokens that go before and after a text, which the tokenizer that is built here leaves out.
pub fn around(metadata: &Settings) -> Result<[Option<u32>; 2]> {
    let is_llama_3 = metadata.get::<String>("tokenizer.ggml.pre")?.is_some_and(|it| LLAMA_3_NAMES.contains(&&*it));
    let token = |name: &str, by_default: bool| {
        let adds = metadata.get(&format!("tokenizer.ggml.add_{name}_token"))?.unwrap_or(by_default);
        adds.then(|| metadata.require(&format!("tokenizer.ggml.{name}_token_id"))).transpose()
    };
    Ok([token("bos", is_llama_3)?, token("eos", false)?])
}

pub fn end_tokens(metadata: &Settings) -> Result<Vec<u32>> {
    let mut ends = Vec::new();
    for name in ["eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"] {
        ends.extend(metadata.get::<u32>(&format!("tokenizer.ggml.{name}_token_id"))?);
    }
    let tokens: Vec<String> = metadata.get("tokenizer.ggml.tokens")?.unwrap_or_default();
    ends.extend((0..).zip(tokens).filter(|it| ENDINGS.contains(&&*it.1)).map(|it| it.0));
    ends.sort();
    ends.dedup();
    Ok(ends)
}
