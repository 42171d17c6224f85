//! A model's `tokenizer.json`, with the changes that `transformers` makes to it for the files beside it.

use std::collections::BTreeMap;

use anyhow::{Error, Result, anyhow, ensure};
use serde_json::{Value, json};
use tokenizers::normalizers::BertNormalizer;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{AddedToken, ModelWrapper, NormalizerWrapper, PreTokenizerWrapper, Tokenizer, TruncationDirection};

use super::fetch;
use super::settings::Settings;
use crate::text;

/// All that is read here.
pub const FILES: [&str; 4] =
    ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"];
/// These classes take `tokenizer.json` as it is. Any other rebuilds its steps from `tokenizer_config.json`.
const GENERIC_CLASSES: [&str; 3] = ["PreTrainedTokenizerFast", "PreTrainedTokenizer", "TokenizersBackend"];
/// The tokens that a class names where the files do not.
const CLASS_TOKENS: [(&str, [&str; 3]); 2] =
    [("LlamaTokenizer", ["<s>", "</s>", "<unk>"]), ("GPT2Tokenizer", ["<|endoftext|>"; 3])];

/// What the files beside `tokenizer.json` say that a tokenizer does not hold itself.
pub struct Configuration {
    /// The text of each token that has a name, such as `bos_token`.
    pub named_tokens: BTreeMap<String, String>,
    pub truncation_side: TruncationDirection,
    /// All of `tokenizer_config.json`.
    pub settings: Settings,
}

/// Reads `tokenizer.json` as it is, for a model that has an embedding for `vocabulary` tokens.
pub fn read_tokenizer(model: &str, vocabulary: usize) -> Result<Tokenizer> {
    let path = fetch(model, "tokenizer.json")?;
    let (saved, path) = (text::read(&path)?, path.display());
    let tokenizer: Tokenizer = saved.parse().map_err(|cause| anyhow!("cannot use {path}: {cause}"))?;
    let known = tokenizer.get_vocab_size(true);
    ensure!(known <= vocabulary, "{path} has {known} tokens, and the model only {vocabulary}");
    Ok(tokenizer)
}

/// Stops all padding and truncation, since a fine-tuned model often keeps those that gave its examples one length.
pub fn keep_lengths(tokenizer: &mut Tokenizer) -> Result<()> {
    tokenizer.with_padding(None).with_truncation(None).map(drop).map_err(Error::from_boxed)
}

/// Changes the tokenizer as the model's other files ask. Afterwards it neither pads nor truncates.
pub fn configure(tokenizer: &mut Tokenizer, model: &str) -> Result<Configuration> {
    let settings = Settings::read(model, "tokenizer_config.json")?;
    settings.allow_only([("word_tokenizer_type", json!("basic")), ("fix_mistral_regex", json!(false))])?;
    settings.warn_of_code();

    let truncation_side = match settings.get_valid("truncation_side", |it: &String| it == "left" || it == "right")? {
        Some(side) if side == "left" => TruncationDirection::Left,
        Some(_) => TruncationDirection::Right,
        None => tokenizer.get_truncation().map(|it| it.direction).unwrap_or_default(),
    };
    keep_lengths(tokenizer)?;
    let class: String = settings.get("tokenizer_class")?.unwrap_or_default();
    if !GENERIC_CLASSES.contains(&&*class) {
        set_case_and_accents(tokenizer, &class, &settings)?;
        set_prefix_space(tokenizer, &class, &settings)?;
    }
    let specials = special_tokens(model, &class, &settings)?;
    add_listed_tokens(tokenizer, model, &settings)?;
    let named_tokens = add_special_tokens(tokenizer, &specials);
    warn_of_other_ends(tokenizer, &named_tokens, &settings)?;
    tokenizer.set_encode_special_tokens(settings.get("split_special_tokens")?.unwrap_or(false));
    Ok(Configuration { named_tokens, truncation_side, settings })
}

fn set_case_and_accents(tokenizer: &mut Tokenizer, class: &str, settings: &Settings) -> Result<()> {
    let mut normalizer: BertNormalizer = match tokenizer.get_normalizer() {
        Some(NormalizerWrapper::BertNormalizer(it)) => *it,
        _ if class.contains("BertTokenizer") && settings.values.contains_key("do_lower_case") => Default::default(),
        _ => return Ok(()),
    };
    normalizer.lowercase = settings.get("do_lower_case")?.unwrap_or(normalizer.lowercase);
    normalizer.strip_accents = settings.get("strip_accents")?.or(normalizer.strip_accents);
    normalizer.handle_chinese_chars =
        settings.get("tokenize_chinese_chars")?.unwrap_or(normalizer.handle_chinese_chars);
    tokenizer.with_normalizer(Some(normalizer));
    Ok(())
}

fn set_prefix_space(tokenizer: &mut Tokenizer, class: &str, settings: &Settings) -> Result<()> {
    let (adds, is_legacy) = (settings.get::<bool>("add_prefix_space")?, settings.get::<bool>("legacy")?);
    // Some byte-level tokenizers name Llama's class too.
    let is_sentencepiece = matches!(tokenizer.get_model(), ModelWrapper::BPE(it) if it.byte_fallback);
    if class.starts_with("LlamaTokenizer") && is_sentencepiece && adds.or(is_legacy).is_some() {
        let scheme = match (adds, is_legacy) {
            (Some(false), _) => PrependScheme::Never,
            (_, Some(true)) => PrependScheme::Always,
            _ => PrependScheme::First,
        };
        tokenizer
            .with_normalizer(None::<NormalizerWrapper>)
            .with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false)));
    } else if let Some((adds, saved)) = adds.zip(tokenizer.get_pre_tokenizer().cloned()) {
        tokenizer.with_pre_tokenizer(Some(with_prefix_space(saved, adds)));
    }
    Ok(())
}

fn with_prefix_space(mut step: PreTokenizerWrapper, adds: bool) -> PreTokenizerWrapper {
    match &mut step {
        PreTokenizerWrapper::ByteLevel(it) => it.add_prefix_space = adds,
        PreTokenizerWrapper::Metaspace(it) if !adds => it.prepend_scheme = PrependScheme::Never,
        PreTokenizerWrapper::Metaspace(it) if it.prepend_scheme == PrependScheme::Never => {
            it.prepend_scheme = PrependScheme::Always;
        }
        PreTokenizerWrapper::Sequence(steps) => {
            steps.as_mut().iter_mut().for_each(|it| *it = with_prefix_space(it.clone(), adds));
        }
        _ => {}
    }
    step
}

/// The settings that name or list special tokens. `special_tokens_map.json` is the older place for them, and wins
/// only over a `tokenizer_config.json` of its own age, which has no `added_tokens_decoder`.
fn special_tokens(model: &str, class: &str, settings: &Settings) -> Result<BTreeMap<String, Value>> {
    let of_class = CLASS_TOKENS.iter().filter(|it| class.starts_with(it.0));
    let of_class = of_class.flat_map(|it| ["bos_token", "eos_token", "unk_token"].into_iter().zip(it.1));
    let map = Settings::read(model, "special_tokens_map.json")?;
    let files = if settings.values.contains_key("added_tokens_decoder") { [&map, settings] } else { [settings, &map] };
    let stated = files.into_iter().flat_map(|it| &it.values);
    let stated = stated.filter(|(key, _)| key.ends_with("_token") || key.ends_with("_special_tokens"));
    let stated = stated.flat_map(|(key, value)| match value {
        Value::Object(names) if key.ends_with("_special_tokens") => names.clone().into_iter().collect(),
        _ => vec![(key.clone(), value.clone())],
    });
    Ok(of_class.map(|(key, text)| (key.into(), text.into())).chain(stated).collect())
}

fn add_listed_tokens(tokenizer: &mut Tokenizer, model: &str, settings: &Settings) -> Result<()> {
    let older;
    let (file, listed) = match settings.get::<BTreeMap<u32, Value>>("added_tokens_decoder")? {
        Some(listed) => (settings, listed.iter().filter_map(|(id, it)| Some((*id, token(it, false)?))).collect()),
        None => {
            older = Settings::read(model, "added_tokens.json")?;
            let new = older.values.keys().filter(|it| !is_added(tokenizer, it));
            let new = new.map(|text| Ok((older.require(text)?, AddedToken::from(text, false))));
            (&older, new.collect::<Result<BTreeMap<u32, _>>>()?)
        }
    };
    tokenizer.add_tokens(&listed.values().cloned().collect::<Vec<_>>());
    match listed.iter().find(|(id, it)| tokenizer.token_to_id(&it.content) != Some(**id)) {
        Some((id, it)) => Err(file.refusal(format!("its token {id} is {}, and tokenizer.json's is not", it.content))),
        None => Ok(()),
    }
}

/// Returns the texts of those that have names.
fn add_special_tokens(tokenizer: &mut Tokenizer, specials: &BTreeMap<String, Value>) -> BTreeMap<String, String> {
    let named: Vec<_> = specials.iter().filter_map(|(name, it)| Some((name.clone(), token(it, true)?))).collect();
    let listed = specials.values().filter_map(Value::as_array).flatten().filter_map(|it| token(it, true));
    let new = named.iter().map(|it| it.1.clone()).chain(listed).filter(|it| !is_added(tokenizer, &it.content));
    let new: Vec<AddedToken> = new.collect();
    tokenizer.add_special_tokens(&new);
    named.into_iter().map(|(name, it)| (name, it.content)).collect()
}

/// A token is saved as its text, or as a map of its text and the ways in which it is matched.
fn token(saved: &Value, is_special: bool) -> Option<AddedToken> {
    let flag = |key: &str| saved[key].as_bool().unwrap_or(false);
    let token = AddedToken::from(saved.as_str().or(saved["content"].as_str())?, is_special || flag("special"));
    let normalized = saved["normalized"].as_bool().unwrap_or(token.normalized);
    Some(token.single_word(flag("single_word")).lstrip(flag("lstrip")).rstrip(flag("rstrip")).normalized(normalized))
}

fn is_added(tokenizer: &Tokenizer, text: &str) -> bool {
    tokenizer.get_added_vocabulary().get_vocab().contains_key(text)
}

/// `transformers` 4 obeyed these two settings for some classes. Version 5 goes by `tokenizer.json` alone.
fn warn_of_other_ends(tokenizer: &Tokenizer, named: &BTreeMap<String, String>, settings: &Settings) -> Result<()> {
    let around = tokenizer.encode_fast("", true).map_err(Error::from_boxed)?;
    if named.get("bos_token") == named.get("eos_token") && !around.is_empty() {
        return Ok(());
    }
    for (key, name) in [("add_bos_token", "bos_token"), ("add_eos_token", "eos_token")] {
        let id = named.get(name).and_then(|it| tokenizer.token_to_id(it));
        if settings.get::<bool>(key)?.zip(id).is_some_and(|(adds, id)| adds != around.get_ids().contains(&id)) {
            settings.warn(format!("its {key} disagrees with tokenizer.json, which decides as in transformers 5"));
        }
    }
    Ok(())
}
