//! The tokenizer and the chat template that a GGUF file holds.

use anyhow::{Context, Result, anyhow, bail, ensure};
use gguf_rs_lib::prelude::{Metadata, MetadataValue};
use serde_json::{Value, json};
use tokenizers::Tokenizer;

use super::chat::Template;

/// Llama 3's words.
const LLAMA_3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// The types of token that are matched whole.
const CONTROL: i64 = 3;
const USER_DEFINED: i64 = 4;

fn list<'a>(metadata: &'a Metadata, key: &str) -> Result<&'a [MetadataValue]> {
    match metadata.get(&format!("tokenizer.ggml.{key}")) {
        Some(MetadataValue::Array(it)) => Ok(&it.values),
        _ => bail!("it has no list tokenizer.ggml.{key}"),
    }
}

pub fn tokenizer(metadata: &Metadata) -> Result<Tokenizer> {
    let [model, words] =
        ["model", "pre"].map(|key| metadata.get_string(&format!("tokenizer.ggml.{key}")).unwrap_or("not stated"));
    let bytes = |use_regex: bool| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": use_regex});
    let steps = match (model, words) {
        ("gpt2", "gpt-2") => vec![bytes(true)],
        ("gpt2", "smollm") => vec![json!({"type": "Digits", "individual_digits": true}), bytes(true)],
        ("gpt2", "llama-bpe") => vec![
            json!({"type": "Split", "pattern": {"Regex": LLAMA_3}, "behavior": "Isolated", "invert": false}),
            bytes(false),
        ],
        _ => bail!(
            "its tokenizer is {model} with words of {words}; name a model with the same tokenizer.json in --tokenizer"
        ),
    };
    let texts = |key: &str| {
        list(metadata, key)?.iter().map(|it| it.as_str().context("a token is not text")).collect::<Result<Vec<_>>>()
    };
    let (tokens, types) = (texts("tokens")?, list(metadata, "token_type")?);
    ensure!(tokens.len() == types.len(), "it has {} tokens and {} types of them", tokens.len(), types.len());
    let whole = tokens.iter().zip(types).enumerate().filter_map(|(id, (token, kind))| {
        let kind = kind.as_i64().filter(|it| [CONTROL, USER_DEFINED].contains(it))?;
        Some(json!({"id": id, "content": token, "special": kind == CONTROL, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false}))
    });
    let ids: serde_json::Map<String, Value> =
        tokens.iter().enumerate().map(|(id, token)| ((*token).into(), id.into())).collect();
    let described = json!({
        "added_tokens": whole.collect::<Vec<_>>(),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": bytes(true),
        "model": {"type": "BPE", "vocab": ids, "merges": texts("merges")?, "ignore_merges": words == "llama-bpe"},
    });
    described.to_string().parse().map_err(|cause| anyhow!("its tokenizer is broken: {cause}"))
}

pub fn template(metadata: &Metadata) -> Option<Template> {
    let token = |name: &str| {
        let id = metadata.get_u64(&format!("tokenizer.ggml.{name}_token_id"))?;
        Some(list(metadata, "tokens").ok()?.get(id as usize)?.as_str()?.to_owned())
    };
    let source = metadata.get_string("tokenizer.chat_template")?.into();
    Some(Template { source, first: token("bos").unwrap_or_default(), last: token("eos").unwrap_or_default() })
}

/// The token that a plain text begins with, if the tokenizer that is built here leaves it out.
pub fn first_token(metadata: &Metadata) -> Option<u32> {
    let adds = metadata
        .get_bool("tokenizer.ggml.add_bos_token")
        .unwrap_or(metadata.get_string("tokenizer.ggml.pre") == Some("llama-bpe"));
    metadata.get_u64("tokenizer.ggml.bos_token_id").filter(|_| adds).map(|it| it as u32)
}
