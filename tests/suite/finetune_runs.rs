//! `gpt2 finetune` among a user's files, each run in its own process, on Burn's CPU backend.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use burn::prelude::*;
use burn_store::bridge;
use burn_store::burn_pack::{Reader, Writer};
use burn_tile_examples::gpt2::checkpoint::Checkpoint;
use burn_tile_examples::gpt2::finetune;
use burn_tile_examples::gpt2::pretrained::PretrainedGpt2;
use burn_tile_examples::hub::read_json;
use burn_tile_examples::runs::RunFolder;
use clap::Parser;
use include_dir::{Dir, include_dir};
use walkdir::WalkDir;

use crate::gpt2::{config, publish, publish_as, rewrite_weights};
use crate::process::{Cache, FORCED, Variables, as_child};

pub const ON_HOST: Variables<'static> = &[("BURN_DEVICE", "flex")];
/// A model, a text, and `run/step-2` from them.
const FORMAT_2: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/tests/stored/gpt2-format-2");
/// `step-2` of `--data a.txt --quantize q4 --learning-rate 0.03`, on the model of [`Desk::quantizable`].
const FORMAT_3: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/tests/stored/gpt2-format-3");

#[derive(Parser)]
struct Command {
    #[arg(long, default_value = "model")]
    model: String,
    #[command(flatten)]
    options: finetune::Options,
}

/// A folder with `model`, `a.txt` and `b.txt`.
struct Desk(Cache);

impl Desk {
    fn new() -> Self {
        as_child(|flags| {
            let line = format!("finetune --checkpoint run --context 8 {flags}");
            let command = Command::try_parse_from(line.split(' ')).map_err(Into::into);
            let outcome = command.and_then(|it| finetune::run(&it.model, &it.options));
            outcome.err().map(|error| format!("{error:#}")).unwrap_or_default()
        });
        let desk = Self(Cache::new());
        fs::create_dir(desk.path("model")).unwrap();
        publish(&desk.path("model"));
        desk.write("a.txt", "1 2 3 4 5 ".repeat(9));
        desk.write("b.txt", "6 7 8 9 ".repeat(9));
        desk
    }

    fn quantizable() -> Self {
        let (desk, mut config) = (Self::new(), config());
        (config["n_embd"], config["n_inner"]) = (32.into(), 32.into());
        fs::remove_file(desk.path("model/model.safetensors")).unwrap();
        publish_as(&desk.path("model"), &config);
        desk
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        put(&self.path(name), bytes);
    }

    /// Gives what it printed.
    #[track_caller]
    fn train(&self, flags: &str) -> String {
        let outcome = self.0.run(flags, ON_HOST);
        assert_eq!(outcome.answer, "", "{}", outcome.log);
        outcome.log
    }

    #[track_caller]
    fn assert_refused(&self, flags: &str, cause: &str) {
        let before = snapshot(&self.path("run"));
        let outcome = self.0.run(flags, ON_HOST);
        assert!(outcome.answer.contains(cause), "{}\n{}", outcome.answer, outcome.log);
        assert!(snapshot(&self.path("run")) == before);
    }
}

pub fn put(path: &Path, bytes: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
}

/// Every file under `root` but a run's hidden ones.
pub fn snapshot(root: &Path) -> BTreeMap<String, Vec<u8>> {
    let entries = WalkDir::new(root).into_iter().filter_entry(|it| it.file_name() != ".burn-tile").flatten();
    let files = entries.map(|it| it.into_path()).filter(|path| path.is_file());
    files.map(|path| (path.strip_prefix(root).unwrap().display().to_string(), fs::read(&path).unwrap())).collect()
}

/// Puts a NaN in a record's first tensor.
pub fn spoil(record: &Path) {
    let mut tensors = Reader::from_file(record).unwrap().into_tensors().unwrap();
    let first = tensors.remove(0);
    let mut values = vec![0.0; first.shape.num_elements()];
    values[0] = f32::NAN;
    tensors.push(bridge::from_data(TensorData::new(values, first.shape), first.name, first.param_id));
    Writer::new(tensors).write_to_file(record).unwrap();
}

#[test]
fn it_goes_on_only_with_the_data_and_weights_that_it_began_with() {
    let desk = Desk::new();
    desk.train("--data a.txt --steps 1");
    for steps in [1, 2] {
        desk.assert_refused(&format!("--data b.txt --steps {steps}"), "--data a.txt, which differs from b.txt");
    }
    fs::create_dir(desk.path("other")).unwrap();
    publish(&desk.path("other"));
    rewrite_weights(&desk.path("other"), |tensors| {
        tensors.insert("transformer.ln_f.bias".into(), TensorData::from([1f32; 8]));
    });
    desk.assert_refused("--data a.txt --steps 2 --model other", "--model model, which differs from other");

    fs::rename(desk.path("a.txt"), desk.path("moved.txt")).unwrap();
    desk.write("a.txt", "5 4 3 2 1 ".repeat(9));
    desk.assert_refused("--data a.txt --steps 2", "--data a.txt, which has changed since");
    assert!(desk.train("--data moved.txt --steps 1").contains("nothing was trained"));
    assert!(desk.train("--data moved.txt --steps 2").contains("going on from run/step-1"));
    assert!(!desk.path("run/step-1").exists());
}

#[test]
fn it_replaces_and_removes_only_what_it_wrote() {
    let desk = Desk::new();
    desk.train("--data a.txt --steps 1");
    let theirs = ["step-1/notes.txt", "step-in-progress/model.bpk", "step-01/model.bpk", "step-4/notes.txt", "step-9"];
    theirs.iter().for_each(|name| desk.write(&format!("run/{name}"), name));
    let edited = fs::read_to_string(desk.path("run/step-1/about.json")).unwrap() + "\n";
    desk.write("run/step-1/about.json", &edited);
    desk.write("run/.burn-tile/scratch/killed/step-2/model.bpk", "cut short");

    desk.assert_refused("--data a.txt --steps 5", "run/step-4 is in this run's way");
    desk.train("--data a.txt --steps 3 --save-every 1");
    let mut left = snapshot(&desk.path("run"));
    theirs.iter().for_each(|name| assert_eq!(left.remove(*name).unwrap(), name.as_bytes()));
    assert_eq!(left.remove("step-1/about.json").unwrap(), edited.as_bytes());
    assert!(left.keys().eq(["step-3/about.json", "step-3/model.bpk", "step-3/optimizer.bpk"]), "{:?}", left.keys());
    assert_eq!(desk.path("run/.burn-tile/scratch").read_dir().unwrap().count(), 0);
}

#[test]
fn two_runs_cannot_share_a_folder() {
    let desk = Desk::new();
    desk.train("--data a.txt --steps 1");
    let _first = RunFolder::open(&desk.path("run")).unwrap();
    desk.assert_refused("--data a.txt --steps 2", "cannot use run: another run is using it");
}

#[test]
fn spoiled_weights_are_neither_saved_nor_used() {
    let desk = Desk::new();
    desk.train("--data a.txt --steps 1");
    // After one step at this rate every weight is still finite.
    desk.assert_refused("--data a.txt --steps 2 --learning-rate 1e30", "try a lower --learning-rate");
    for record in ["optimizer.bpk", "model.bpk"] {
        spoil(&desk.path("run/step-1").join(record));
        desk.assert_refused("--data a.txt --steps 2", &format!("cannot use run/step-1/{record}: its"));
    }
}

#[test]
fn a_stored_checkpoint_of_format_2_opens_and_knows_its_origin() {
    let desk = Desk::new();
    FORMAT_2.extract(desk.0.path()).unwrap();
    let pretrained = PretrainedGpt2::find(desk.path("model").to_str().unwrap()).unwrap();
    let stored = Checkpoint::latest(&desk.path("run")).unwrap().unwrap();
    assert_eq!((stored.step, stored.load(&pretrained, &Device::flex()).unwrap().h.len()), (2, 1));
    desk.assert_refused("--data b.txt --steps 4", "--data text.txt, which differs from b.txt");

    let last_loss = || {
        let log = desk.train("--data text.txt --steps 4 --learning-rate 0.03");
        assert!(!log.contains("warning"), "{log}");
        log.split("step    4  loss ").nth(1).unwrap()[..6].parse::<f32>().unwrap()
    };
    let resumed = last_loss();
    fs::remove_dir_all(desk.path("run")).unwrap();
    assert!((resumed - last_loss()).abs() < 2e-3);
}

#[test]
fn adapters_on_quantized_weights_learn_and_go_on_from_a_stored_checkpoint_of_format_3() {
    let desk = Desk::quantizable();
    let train = |steps: usize| {
        let outcome = desk.0.run(&format!("--data a.txt --quantize q4 --learning-rate 0.03 --steps {steps}"), FORCED);
        assert_eq!(outcome.answer, "", "{}", outcome.log);
        outcome.log
    };
    let perplexities = |log: &str| -> Vec<f32> {
        log.split("perplexity on a.txt: ").skip(1).map(|it| it.split(' ').next().unwrap().parse().unwrap()).collect()
    };
    let [before, after] = perplexities(&train(2))[..] else { panic!("two perplexities are printed") };
    assert!(after < before, "{before} to {after}");
    desk.assert_refused("--data a.txt --steps 4", "began with --quantize q4");

    fs::remove_dir_all(desk.path("run")).unwrap();
    fs::create_dir(desk.path("run")).unwrap();
    FORMAT_3.extract(desk.path("run")).unwrap();
    let log = train(6);
    assert!(log.contains("going on from") && !log.contains("warning") && perplexities(&log)[0] < 0.8 * before, "{log}");
    Desk::new().assert_refused("--data a.txt --quantize q8", "multiples of 32");
}

#[test]
fn a_checkpoint_of_format_1_goes_on_with_a_warning_and_stays() {
    let desk = Desk::new();
    desk.train("--data a.txt --steps 1");
    desk.write("run/step-1/about.json", include_str!("../stored/gpt2/step-2/about.json"));
    fs::remove_dir_all(desk.path("run/.burn-tile")).unwrap();
    let before = snapshot(&desk.path("run/step-1"));
    assert!(desk.train("--data a.txt --steps 2").contains("run/step-1 does not say which data and weights"));
    assert!(snapshot(&desk.path("run/step-1")) == before);
    desk.assert_refused("--data b.txt --steps 3", "--data a.txt");
}

#[test]
fn the_same_text_in_another_encoding_is_the_same_data() {
    let desk = Desk::new();
    let marked = format!("\u{feff}{}", fs::read_to_string(desk.path("a.txt")).unwrap());
    desk.write("marked.txt", &marked);
    desk.write("wide.txt", marked.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    for (steps, name) in (1..).zip(["a.txt", "marked.txt", "wide.txt"]) {
        desk.train(&format!("--data {name} --steps {steps}"));
    }
    desk.write("latin.txt", b"caf\xe9");
    desk.assert_refused("--data latin.txt", "cannot read latin.txt; save it as UTF-8");
}

#[test]
fn senseless_flags_are_refused_by_name_before_a_folder_is_made() {
    let desk = Desk::new();
    for flag in ["--learning-rate NaN", "--learning-rate -1e-3", "--batch -1", "--steps 0"] {
        desk.assert_refused(&format!("--data a.txt {flag}"), &format!("for '{} <", flag.split(' ').next().unwrap()));
    }
    for batch in [1 << 40, usize::MAX] {
        desk.assert_refused(
            &format!("--data a.txt --batch {batch}"),
            &format!("--batch {batch} --context 8 cannot fit"),
        );
    }
    assert!(!desk.path("run").exists());
}

#[test]
fn mixed_precision_goes_on_with_its_loss_scale_and_learns_as_f32_does() {
    let desk = Desk::new();
    let last_loss = |flags: &str| {
        let outcome = desk.0.run(&format!("--data a.txt --learning-rate 0.03 {flags}"), FORCED);
        assert_eq!(outcome.answer, "", "{}", outcome.log);
        outcome.log.rsplit("  loss ").next().unwrap()[..6].parse::<f32>().unwrap()
    };
    last_loss("--steps 2 --mixed f16");
    desk.assert_refused("--data a.txt --steps 4", "was trained with --mixed f16");
    let resumed = last_loss("--steps 4 --mixed f16");
    let about: serde_json::Value = read_json(&desk.path("run/step-4/about.json")).unwrap();
    assert_eq!(about["scaling"]["steady_steps"], 4, "{about}");
    fs::remove_dir_all(desk.path("run")).unwrap();
    assert!((resumed / last_loss("--steps 4") - 1.0).abs() < 0.01);
}
