//! GPT-2 models and long texts in the forms that users have them.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use burn::prelude::*;
use burn_tile_examples::gpt2::pretrained::PretrainedGpt2;
use burn_tile_examples::gpt2::tokenizing::encode;
use burn_tile_examples::hub::fetch_if_any;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokenizers::Tokenizer;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use crate::finetune_runs::ON_HOST;
use crate::gpt2::{config, publish, read_weights, rewrite_weights, write_weights};
use crate::process::{Cache, as_child, isolated};

fn published() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    publish(folder.path());
    folder
}

fn loss(model: impl AsRef<Path>) -> Result<f32> {
    let (pretrained, host) = (PretrainedGpt2::find(model.as_ref().to_str().unwrap())?, Device::flex());
    Ok(pretrained.load(&host)?.loss(&[&pretrained.encode("3 1 4 1 5 9")?], &host)?.into_scalar())
}

#[track_caller]
fn assert_refused(model: impl AsRef<Path>, cause: &str) {
    let message = format!("{:#}", loss(model).unwrap_err());
    assert!(message.contains(cause), "{message}");
}

#[test]
fn a_config_is_read_as_transformers_reads_it() {
    let folder = published();
    let (expected, path) = (loss(&folder).unwrap(), folder.path().join("config.json"));
    let mut config = config();
    config.as_object_mut().unwrap().remove("layer_norm_epsilon");
    config["activation_function"] = json!("gelu_pytorch_tanh");
    for (given, ends) in [(json!([7, 9]), &[7, 9][..]), (json!(7), &[7]), (Value::Null, &[])] {
        config["eos_token_id"] = given;
        fs::write(&path, format!("\u{feff}{config}")).unwrap();
        assert_eq!(loss(&folder).unwrap(), expected);
        assert_eq!(PretrainedGpt2::find(folder.path().to_str().unwrap()).unwrap().config.end_tokens(), ends);
    }
    for (key, value, cause) in [
        ("eos_token_id", json!("end"), "eos_token_id"),
        ("activation_function", json!("gelu"), "activation_function"),
        ("layer_norm_epsilon", json!(-1), "layer_norm_epsilon"),
        ("n_layer", json!(1u64 << 40), "has no h.1"),
        ("vocab_size", json!(1u64 << 40), "wte.weight"),
        ("n_positions", json!(1u64 << 40), "wpe.weight"),
        ("n_inner", json!(1u64 << 40), "mlp.c_fc"),
    ] {
        let mut changed = config.clone();
        changed[key] = value;
        fs::write(&path, changed.to_string()).unwrap();
        assert_refused(&folder, cause);
    }
}

#[test]
fn a_tensor_that_the_model_would_not_use_is_named() {
    let folder = published();
    let (path, expected) = (folder.path(), loss(&folder).unwrap());
    rewrite_weights(path, |tensors| {
        tensors.insert("lm_head.weight".into(), tensors["transformer.wte.weight"].clone());
        for mask in ["bias", "masked_bias"] {
            tensors.insert(format!("transformer.h.0.attn.{mask}"), TensorData::from([1f32]));
        }
    });
    assert_eq!(loss(path).unwrap(), expected);
    rewrite_weights(path, |tensors| drop(tensors.remove("transformer.wte.weight")));
    assert_eq!(loss(path).unwrap(), expected);

    rewrite_weights(path, |tensors| {
        tensors.extend(tensors.clone().into_iter().map(|(name, tensor)| (name.replace("h.0.", "h.1."), tensor)));
    });
    assert_refused(path, "its h.1.attn.c_attn.bias has no place");
    rewrite_weights(path, |tensors| {
        tensors.insert("transformer.wte.weight".into(), TensorData::from([[0f32; 8]; 50]));
    });
    assert_refused(path, "its lm_head.weight differs");
}

#[test]
fn weights_may_be_spread_over_files() {
    let folder = published();
    let (path, expected) = (folder.path(), loss(&folder).unwrap());
    let origin = || PretrainedGpt2::find(path.to_str().unwrap()).unwrap().origin("a.txt", &[1]).unwrap();
    let (whole, mut first) = (origin(), read_weights(path));
    let second = first.split_off("transformer.h.0.mlp");
    fs::remove_file(path.join("model.safetensors")).unwrap();
    assert_refused(path, "has no model.safetensors");

    let mut index = json!({"metadata": {}, "weight_map": {}});
    for (file, tensors) in [("model-1.safetensors", &first), ("model-2.safetensors", &second)] {
        tensors.keys().for_each(|name| index["weight_map"][name] = json!(file));
        write_weights(&path.join(file), tensors);
    }
    fs::write(path.join("model.safetensors.index.json"), index.to_string()).unwrap();
    assert_eq!(loss(path).unwrap(), expected);
    origin().ensure_same(Some(&whole), path).unwrap();

    write_weights(&path.join("model-2.safetensors"), &first);
    assert_refused(path, "is in another file too");
    fs::remove_file(path.join("model-2.safetensors")).unwrap();
    assert_refused(path, "has no model-2.safetensors");
    fs::write(path.join("model.safetensors.index.json"), json!({"weight_map": {"a": "../a"}}).to_string()).unwrap();
    assert_refused(path, "lists ../a");
}

/// Serves `files` as any model, or answers 429 while `is_limiting`.
fn serve_hub(listener: TcpListener, files: TempDir, is_limiting: Arc<AtomicBool>) {
    for stream in listener.incoming().flatten() {
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        let request: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
        let name = request[0].split(' ').nth(1).unwrap().rsplit('/').next().unwrap();
        let (status, body) = match is_limiting.load(Ordering::Relaxed) {
            true => ("429 Too Many Requests", Vec::new()),
            false => fs::read(files.path().join(name)).map_or(("404 Not Found", Vec::new()), |it| ("200 OK", it)),
        };
        let headers = format!("ETag: \"{name}\"\r\nX-Repo-Commit: {:040}\r\nContent-Length: {}", 1, body.len());
        write!(&stream, "HTTP/1.1 {status}\r\n{headers}\r\nConnection: close\r\n\r\n").unwrap();
        if request[0].starts_with("GET") {
            (&stream).write_all(&body).unwrap();
        }
    }
}

#[test]
fn a_cached_model_opens_while_the_hub_limits_its_rate() {
    as_child(|model| {
        let run = || anyhow::Ok(format!("{} {:?}", loss(model)?, fetch_if_any(model, "absent.json")?));
        run().unwrap_or_else(|error| format!("{error:#}"))
    });
    let (files, cache, listener) = (published(), Cache::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let (expected, endpoint) =
        (format!("{} None", loss(&files).unwrap()), format!("http://{}", listener.local_addr().unwrap()));
    let is_limiting = Arc::new(AtomicBool::new(false));
    let shared = is_limiting.clone();
    std::thread::spawn(|| serve_hub(listener, files, shared));

    let store = cache.path().join("hub");
    let variables = [
        ("HF_ENDPOINT", endpoint.as_str()),
        ("HF_HUB_CACHE", store.to_str().unwrap()),
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"),
        ("NO_PROXY", "127.0.0.1"),
    ];
    assert_eq!(cache.run("owner/tiny", &variables).answer, expected);
    is_limiting.store(true, Ordering::Relaxed);
    assert_eq!(cache.run("owner/tiny", &variables).answer, expected);
    let refusal = cache.run("owner/uncached", &variables).answer;
    assert!(refusal.contains("config.json") && refusal.contains("Rate limited"), "{refusal}");
}

/// GPT-2's kind, with merges that a wrong cut would break: of spaces, of line ends, and across an apostrophe.
fn byte_level(add_prefix_space: bool, trim_offsets: bool) -> Tokenizer {
    let merges = [["Ġ", "Ġ"], ["Ċ", "Ċ"], ["Ġ", "t"], ["h", "e"], ["Ġt", "he"], ["'", "s"], ["a", "a"], ["1", "2"]];
    let tokens = ByteLevel::alphabet().into_iter().map(String::from).chain(merges.map(|pair| pair.concat()));
    let vocabulary: serde_json::Map<_, _> = tokens.zip(0..).map(|(token, id)| (token, json!(id))).collect();
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": trim_offsets});
    let model = json!({"type": "BPE", "vocab": vocabulary, "merges": merges});
    let whole = json!({"pre_tokenizer": bytes, "post_processor": bytes, "model": model});
    let mut tokenizer: Tokenizer = whole.to_string().parse().unwrap();
    tokenizer.add_special_tokens(&[tokenizers::AddedToken::from("<|endoftext|>", true)]);
    tokenizer
}

fn jumble(parts: &[&str], bytes: usize) -> String {
    let (mut random, mut text) = (fastrand::Rng::with_seed(0), String::with_capacity(bytes + 64));
    while text.len() < bytes {
        text += parts[random.usize(..parts.len())];
    }
    text
}

#[test]
fn a_text_in_pieces_gives_the_tokens_of_the_whole() {
    let parts =
        [" the", "the", " ", "  ", "\n", "\r\n", "'s", "'", "12", "a", "é", "漢字", "🦀", "。", "<|endoftext|>"];
    let unspaced = jumble(&["漢字", "。"], 40_000);
    let text = [jumble(&parts, 140_000), "a".repeat(40_001), unspaced, jumble(&parts, 1000)].concat();
    for tokenizer in [byte_level(false, false), byte_level(true, true)] {
        assert!(encode(&tokenizer, &text).unwrap() == tokenizer.encode_fast(&*text, false).unwrap().get_ids());
        assert!(encode(&tokenizer, "").unwrap().is_empty());
    }
}

#[test]
fn a_long_text_takes_little_more_memory_than_its_tokens() {
    let peak_bytes = || {
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let kib = status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap();
        kib.parse::<usize>().unwrap() << 10
    };
    isolated(ON_HOST, || {
        let (tokenizer, text) = (byte_level(false, false), jumble(&[" the", " other", " theme", ".\n"], 1 << 20));
        let before = peak_bytes();
        let tokens = encode(&tokenizer, &text).unwrap();
        let added = peak_bytes() - before;
        assert!(tokens.len() > 1 << 18 && added < 8 * tokens.len() + (16 << 20), "{added} for {}", tokens.len());
    });
}
