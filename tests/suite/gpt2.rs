//! The GPT-2 example on a tiny model. `scripts/compare_gpt2.py` checks the real one.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use burn::prelude::*;
use burn_store::burn_pack::Tensor as Stored;
use burn_store::{ModuleSnapshot, ModuleStore, SafetensorsStore, bridge};
use burn_tile_examples::gpt2::checkpoint::Checkpoint;
use burn_tile_examples::gpt2::config::Gpt2Config;
use burn_tile_examples::gpt2::decoder::Decoder;
use burn_tile_examples::gpt2::finetuning::{Finetuning, windows};
use burn_tile_examples::gpt2::model::{Gpt2, tokens};
use burn_tile_examples::gpt2::pretrained::PretrainedGpt2;
use burn_tile_examples::runs::{Origin, RunFolder};
use burn_tile_examples::sampling::greedy;
use serde_json::json;

use crate::process::{FORCED, installed};
use crate::support::calls_on_tiles;
use crate::training::assert_same_curve;

const VOCABULARY: usize = 50;
/// A checkpoint of format 1, after two steps of [`learn`] in three shards.
const STORED: include_dir::Dir<'_> = include_dir::include_dir!("$CARGO_MANIFEST_DIR/tests/stored/gpt2");

pub fn config() -> serde_json::Value {
    json!({"vocab_size": VOCABULARY, "n_positions": 16, "n_embd": 8, "n_head": 2, "n_layer": 1, "layer_norm_epsilon": 1e-5})
}

/// Writes a model's files as the hub has them, with a token for each number.
pub fn publish(folder: &Path) {
    publish_as(folder, &config());
}

pub fn publish_as(folder: &Path, config: &serde_json::Value) {
    let vocabulary: serde_json::Map<_, _> = (0..VOCABULARY).map(|id| (id.to_string(), id.into())).collect();
    let model = json!({"type": "WordLevel", "vocab": vocabulary, "unk_token": "0"});
    let truncation = json!({"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0});
    let tokenizer = json!({"pre_tokenizer": {"type": "Whitespace"}, "truncation": truncation, "model": model});
    fs::write(folder.join("tokenizer.json"), tokenizer.to_string()).unwrap();
    fs::write(folder.join("config.json"), config.to_string()).unwrap();

    let mut model = serde_json::from_value::<Gpt2Config>(config.clone()).unwrap().init(&Device::flex());
    let mut random = fastrand::Rng::with_seed(0);
    let draw = |it: Stored| {
        let values = (0..it.shape.num_elements()).map(|_| random.f32() - 0.5).collect();
        bridge::from_data(TensorData::new(values, it.shape), it.name, None)
    };
    let drawn = model.collect(None, None, false).into_iter().map(draw).collect();
    assert!(model.apply(drawn, None, None, false).is_success());
    let renames = [(r"^wte\.0", "wte"), ("gamma$", "weight"), ("beta$", "bias"), ("^", "transformer.")];
    let store = SafetensorsStore::from_file(folder.join("model.safetensors"));
    model
        .save_into(&mut renames.into_iter().fold(store, |store, (from, to)| store.with_key_remapping(from, to)))
        .unwrap();
}

pub fn read_weights(folder: &Path) -> BTreeMap<String, TensorData> {
    let tensors = SafetensorsStore::from_file(folder.join("model.safetensors")).get_all_tensors().unwrap().clone();
    tensors.into_iter().map(|(name, tensor)| (name, bridge::into_data(tensor).unwrap())).collect()
}

/// As safetensors. Burn's store writes only a whole module.
pub fn write_weights(file: &Path, tensors: &BTreeMap<String, TensorData>) {
    let (mut header, mut body) = (json!({}), Vec::<u8>::new());
    for (name, tensor) in tensors {
        let offsets = [body.len(), body.len() + tensor.as_bytes().len()];
        header[name] = json!({"dtype": "F32", "shape": tensor.shape().to_vec(), "data_offsets": offsets});
        body.extend(tensor.as_bytes());
    }
    let header = header.to_string();
    fs::write(file, [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &body].concat()).unwrap();
}

pub fn rewrite_weights(folder: &Path, change: impl FnOnce(&mut BTreeMap<String, TensorData>)) {
    let mut tensors = read_weights(folder);
    change(&mut tensors);
    write_weights(&folder.join("model.safetensors"), &tensors);
}

fn save(training: &Finetuning, folder: &Path, pretrained: &PretrainedGpt2) -> anyhow::Result<()> {
    Checkpoint::save(training, &RunFolder::open(folder)?, pretrained, &Origin::default())
}

/// In three shards on the device, and whole on Burn's CPU backend.
fn published() -> [PretrainedGpt2; 2] {
    publish(Path::new("."));
    let [mut sharded, whole] = [(); 2].map(|()| PretrainedGpt2::find(".").unwrap());
    sharded.config.shard_bytes = 20 * 8 * 4;
    [sharded, whole]
}

fn learn(mut training: Finetuning, steps: usize, device: &Device) -> (Finetuning, Vec<f32>) {
    let text: Vec<u32> = (0..200).map(|nth| nth * nth % VOCABULARY as u32).collect();
    let mut losses = vec![0.0; steps];
    for loss in &mut losses {
        let chosen = windows(&text, [4, 8], 0, training.step);
        (training, *loss) = training.learn(&chosen, 3e-2, device).unwrap();
    }
    (training, losses)
}

#[test]
fn cached_decoding_gives_the_logits_of_a_whole_pass() {
    installed(FORCED, || {
        let ([sharded, whole], device, host) = (published(), Device::default(), Device::flex());
        let (model, reference) = (sharded.load(&device).unwrap().packed(), whole.load(&host).unwrap());
        assert_eq!([model.wte.len(), reference.wte.len()], [3, 1]);
        let (mut text, mut decoder) = (sharded.encode("0 16 17 49").unwrap(), Decoder::new(&model, 10, &device));
        assert_eq!(text, [0, 16, 17, 49]);
        for fed in [0, 4, 5, 6, 7] {
            let actual = decoder.feed(&text[fed..]).unwrap();
            let hidden = reference.hidden(tokens([&text[..]].into_iter(), &host), &mut []).unwrap();
            let expected: Vec<f32> = reference.logits(hidden.flatten(0, 1)).into_data().iter().collect();
            assert_same_curve(&actual, &expected[expected.len() - VOCABULARY..]);
            text.push(greedy(&actual));
        }
        assert_eq!(calls_on_tiles("packed-matmul"), 4 * 5);
    });
}

#[test]
fn fine_tuning_goes_on_from_a_checkpoint_as_if_it_had_never_stopped() {
    installed(FORCED, || {
        let ([sharded, whole], [device, host]) =
            (published(), [Device::default(), Device::flex()].map(Device::autodiff));
        let expected = learn(Finetuning::new(whole.load(&host).unwrap(), None), 5, &host).1;
        let (training, first) = learn(Finetuning::new(sharded.load(&device).unwrap(), None), 2, &device);
        assert_same_curve(&first, &expected[..2]);

        save(&training, Path::new("saved"), &sharded).unwrap();
        STORED.extract("stored").unwrap();
        for (folder, stays) in [(Path::new("saved"), false), (Path::new("stored"), true)] {
            let latest = Checkpoint::latest(folder).unwrap().unwrap();
            let resumed = latest.resume(&sharded, &Origin::default(), None, &device).unwrap();
            let (training, later) = learn(resumed, 3, &device);
            assert_same_curve(&later, &expected[2..]);
            save(&training, folder, &sharded).unwrap();
            assert!(folder.join("step-5").exists() && folder.join("step-2").exists() == stays);
        }
        let report = burn_tile::report();
        let means = report.rows().iter().filter(|row| row.problem.starts_with("cross-entropy-mean"));
        assert_eq!(means.filter(|row| row.reason.is_none()).map(|row| row.calls).sum::<u64>(), 8, "{report}");
    });
}

#[test]
fn a_checkpoint_gives_way_to_no_spoiled_weights_and_fits_no_other_model() {
    let (folder, host) = (tempfile::tempdir().unwrap(), Device::flex().autodiff());
    let path = folder.path();
    publish(path);
    let mut pretrained = PretrainedGpt2::find(path.to_str().unwrap()).unwrap();
    let training = learn(Finetuning::new(pretrained.load(&host).unwrap(), None), 1, &host).0;
    let folder = RunFolder::open(path).unwrap();
    Checkpoint::save(&training, &folder, &pretrained, &Origin::default()).unwrap();

    let spoiled = training.learn(&[&[1, 2, 3]], f64::INFINITY, &host).unwrap().0;
    let refusal = Checkpoint::save(&spoiled, &folder, &pretrained, &Origin::default()).unwrap_err();
    assert!(format!("{refusal:#}").contains("no longer finite"));
    let kept = Checkpoint::latest(path).unwrap().unwrap();
    assert_eq!(kept.resume(&pretrained, &Origin::default(), None, &host).unwrap().step, 1);

    pretrained.config.n_head = 4;
    assert!(format!("{:#}", kept.load(&pretrained, &host).unwrap_err()).contains("other tokens or heads"));
}

#[test]
fn a_missing_or_unfit_file_is_one_line_that_names_it() {
    let folder = tempfile::tempdir().unwrap();
    let (path, name) = (folder.path(), folder.path().to_str().unwrap());
    let assert_refused = |model: &str, causes: [&str; 2]| {
        let loaded: anyhow::Result<Gpt2> = PretrainedGpt2::find(model).and_then(|it| it.load(&Device::flex()));
        let message = format!("{:#}", loaded.err().unwrap());
        assert!(causes.iter().all(|cause| message.contains(cause)) && !message.contains('\n'), "{message}");
    };
    assert_refused("./nowhere", ["./nowhere", "is not a folder"]);
    assert_refused(name, [name, "has no config.json"]);
    publish(path);
    for (key, value, causes) in [
        ("model_type", json!("llama"), ["config.json", "llama"]),
        ("n_head", json!(3), ["config.json", "n_head 3"]),
        ("vocab_size", json!(10), ["tokenizer.json", "50 tokens"]),
        ("n_embd", json!(16), ["model.safetensors", "wte.weight"]),
        ("n_layer", json!(2), ["model.safetensors", "has no h.1"]),
        ("n_positions", json!(8), ["model.safetensors", "wpe.weight"]),
    ] {
        let mut changed = config();
        changed[key] = value;
        fs::write(path.join("config.json"), changed.to_string()).unwrap();
        assert_refused(name, causes);
    }
    fs::write(path.join("model.safetensors"), "cut short").unwrap();
    assert_refused(name, ["cannot use", "model.safetensors"]);
}
