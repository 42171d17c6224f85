//! The fine-tuning example, each run in its own process.

use std::fs;
use std::path::PathBuf;

use burn::prelude::*;
use burn_tile_examples::finetune::{self, Options};
use burn_tile_examples::hub::read_json;
use burn_tile_examples::llama::adapter::Adapter;
use burn_tile_examples::llama::pretrained::PretrainedLlama;
use burn_tile_examples::llama::runner::{Form, Runner};
use burn_tile_examples::llama::sources;
use clap::Parser;
use include_dir::{Dir, include_dir};
use serde_json::{Value, json};

use super::architectures::{KINDS, expected, unpack};
use super::{assert_near, logits};
use crate::finetune_runs::ON_HOST;
use crate::process::{Cache, FORCED, Variables, as_child};
use crate::support::calls_on_tiles;

/// Those of `scripts/dev/store_decoders.py`.
const CHATS: [[&str; 2]; 4] = [["abc", "defgh"], ["zy", "xwvutsrq"], ["mnopq", "ab"], ["k", "lmn"]];
/// `step-2` of a run with [`STORED_FLAGS`].
const FORMAT_1: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/tests/stored/adapter-format-1");
const STORED_FLAGS: &str = "--model llama --rank 2 --targets q_proj,down_proj --batch 2 --held-out 0.25";

/// A folder with the stored models and `chats.jsonl`.
struct Desk(Cache);

impl Desk {
    fn new() -> Self {
        as_child(|flags| {
            burn_tile::install().unwrap();
            let options =
                Options::try_parse_from(format!("finetune --data chats.jsonl --learning-rate 0.01 {flags}").split(' '));
            let outcome = options.map_err(Into::into).and_then(|it| finetune::run(&it));
            println!(
                "{} on tiles",
                ["attention-key-gradients", "cross-entropy-hidden-gradient", "gate"]
                    .map(calls_on_tiles)
                    .iter()
                    .min()
                    .unwrap()
            );
            outcome.err().map(|error| format!("{error:#}")).unwrap_or_default()
        });
        let desk = Self(Cache::new());
        unpack(desk.0.path());
        // Without its one merge, each letter is a token.
        for kind in KINDS {
            let file = desk.path(&format!("{kind}/tokenizer.json"));
            fs::write(&file, fs::read_to_string(&file).unwrap().replace(r#"["a b"]"#, "[]")).unwrap();
        }
        let lines = CHATS.map(|[prompt, completion]| json!({"prompt": prompt, "completion": completion}).to_string());
        fs::write(desk.path("chats.jsonl"), lines.join("\n")).unwrap();
        desk
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Gives what it printed.
    #[track_caller]
    fn train(&self, flags: &str, variables: Variables<'_>) -> String {
        let outcome = self.0.run(flags, variables);
        assert_eq!(outcome.answer, "", "{}", outcome.log);
        outcome.log
    }

    #[track_caller]
    fn assert_refused(&self, flags: &str, cause: &str) {
        let answer = self.0.run(flags, ON_HOST).answer;
        assert!(answer.contains(cause), "{answer}");
    }

    fn losses(&self, checkpoint: &str) -> Vec<f32> {
        let about: Value = read_json(&self.path(checkpoint).join("about.json")).unwrap();
        serde_json::from_value(about["history"]["losses"].clone()).unwrap()
    }

    /// Six steps from PEFT's own start.
    #[track_caller]
    fn assert_learns_as_peft(&self, kind: &str, flags: &str, variables: Variables<'_>, tolerance: f32) -> String {
        let out = format!("{kind}{}", flags.replace(' ', ""));
        let start = format!("--model {kind} --adapter {kind}/adapter --no-shuffle --held-out 0 --steps 6");
        let log = self.train(&format!("{start} --out {out} {flags}"), variables);
        assert_near(&self.losses(&format!("{out}/step-6")), &expected(kind, "losses"), tolerance);
        log
    }
}

#[test]
fn each_loss_is_that_of_peft() {
    let desk = Desk::new();
    for kind in KINDS {
        desk.assert_learns_as_peft(kind, "--batch 1 --accumulate 2", ON_HOST, 1e-3);
    }
}

#[test]
fn so_it_is_on_tile_kernels_with_a_window_and_with_experts() {
    let desk = Desk::new();
    for kind in ["qwen2", "granitemoe"] {
        let log = desk.assert_learns_as_peft(kind, "--batch 2", FORCED, 5e-3);
        assert!(log.contains(" on tiles") && !log.contains("\n0 on tiles"), "{log}");
    }
}

#[test]
fn a_quantized_base_in_mixed_precision_learns_nearly_the_same() {
    let desk = Desk::new();
    let flags = "--model qwen3 --no-shuffle --held-out 0 --batch 4 --steps 8";
    desk.train(&format!("{flags} --out exact"), ON_HOST);
    desk.train(&format!("{flags} --out small --quantize q8 --mixed f16"), FORCED);
    let [exact, small] = ["exact/step-8", "small/step-8"].map(|it| desk.losses(it));
    assert_near(&small[..1], &exact[..1], 0.05);
    assert!(small[7] < 0.9 * small[0], "{small:?} beside {exact:?}");
    desk.assert_refused("--model qwen3 --no-shuffle --held-out 0 --out small --quantize q8", "goes on only with it");
}

#[test]
fn a_run_that_goes_on_is_as_one_that_never_stopped() {
    let desk = Desk::new();
    fs::create_dir(desk.path("stored")).unwrap();
    FORMAT_1.extract(desk.path("stored")).unwrap();
    desk.train(&format!("{STORED_FLAGS} --out whole --steps 5"), ON_HOST);
    desk.train(&format!("{STORED_FLAGS} --out halves --steps 2"), ON_HOST);
    let device = Device::flex();
    let model = PretrainedLlama::find(desk.path("llama").to_str().unwrap(), None, None).unwrap();
    let adapted = |out: &str| {
        let adapter = Adapter::load(desk.path(out).to_str().unwrap(), &model.config, &device).unwrap();
        logits(&mut Runner::load_adapted(&model, Some(&adapter), Form::Plain, 16, &device).unwrap())
    };
    assert_near(&adapted("stored/step-2"), &adapted("halves"), 1e-4);
    for out in ["halves", "stored"] {
        assert!(
            desk.train(&format!("{STORED_FLAGS} --out {out} --steps 5"), ON_HOST).contains("step    5  held-out loss")
        );
        assert_near(&desk.losses(&format!("{out}/step-5")), &desk.losses("whole/step-5"), 1e-4);
        assert_near(&adapted(out), &adapted("whole"), 1e-4);
    }
    assert!(!desk.path("halves/step-2").exists() && desk.path("stored/step-2/about.json").exists());
    assert!(fs::read_to_string(desk.path("whole/loss.svg")).unwrap().contains("held out"));
}

#[test]
fn nothing_of_a_users_or_of_another_run_is_lost() {
    let desk = Desk::new();
    let read = |name: &str| fs::read(desk.path(name)).unwrap();
    let theirs = read("llama/adapter/adapter_model.safetensors");
    desk.assert_refused("--model llama --out llama/adapter", "adapter_config.json is in this run's way");
    assert_eq!(read("llama/adapter/adapter_model.safetensors"), theirs);

    desk.train("--model llama --out run --steps 1", ON_HOST);
    let first = read("run/adapter_model.safetensors");
    desk.assert_refused("--model llama --out run --rank 4 --alpha 16", "began with --rank 8, which differs from 4");
    desk.assert_refused("--model mistral --out run", "began with --model llama, which differs from mistral");
    desk.assert_refused("--model granitemoe --out other --targets up_proj", "has experts in place of up_proj");
    desk.assert_refused("--model llama --out llama", "holds a model");
    desk.train("--adapter run --out further --steps 1", ON_HOST);
    desk.assert_refused("--model llama/model.gguf --out other", "training takes a folder");
    assert_eq!(read("run/adapter_model.safetensors"), first);

    fs::remove_file(desk.path("run/adapter_model.safetensors")).unwrap();
    assert!(desk.train("--model llama --out run --steps 1", ON_HOST).contains("nothing was trained"));
    assert_eq!(read("run/adapter_model.safetensors"), first);
    fs::write(desk.path("run/loss.svg"), "edited").unwrap();
    desk.assert_refused("--model llama --out run --steps 2", "loss.svg is in this run's way");
    assert_eq!(read("run/loss.svg"), b"edited");
}

#[test]
fn a_run_goes_on_only_with_its_template_its_tokenizer_its_config_and_its_start() {
    let (desk, flags) = (Desk::new(), "--model llama --out run --steps 1");
    desk.train(&format!("{flags} --adapter llama/adapter"), ON_HOST);
    fs::rename(desk.path("llama/adapter"), desk.path("moved")).unwrap();
    let flags = format!("{flags} --adapter moved");
    assert!(desk.train(&flags, ON_HOST).contains("nothing was trained"));

    let edited = |name: &str, key: &str, value: Value| {
        let mut settings: Value = read_json(&desk.path(name)).unwrap();
        settings[key] = value;
        settings.to_string().into_bytes()
    };
    let template = json!("{% for it in messages %}{{ it.content }}</s>{% endfor %}");
    let lossy = json!({"type": "Replace", "pattern": {"String": "e"}, "content": "f"});
    let linear = json!({"rope_type": "linear", "factor": 2.0, "rope_theta": 10000.0});
    let (texts, tokenizer, config) = ("llama/tokenizer_config.json", "llama/tokenizer.json", "llama/config.json");
    for (name, content, cause) in [
        (texts, edited(texts, "chat_template", template), "the model's chat template, which has changed"),
        (tokenizer, edited(tokenizer, "normalizer", lossy), "spelling of the answers, which has changed"),
        (config, edited(config, "rope_parameters", linear), "rope_scaling, which has changed"),
        ("moved/adapter_model.safetensors", fs::read(desk.path("run/adapter_model.safetensors")).unwrap(), "--adapter"),
    ] {
        let before = fs::read(desk.path(name)).unwrap();
        fs::write(desk.path(name), content).unwrap();
        desk.assert_refused(&flags, cause);
        fs::write(desk.path(name), before).unwrap();
    }
}

#[test]
fn an_adapter_keeps_the_template_and_the_revision_that_it_was_trained_with() {
    let (desk, template) = (Desk::new(), "{% for it in messages %}z{{ it.content }}</s>{% endfor %}");
    fs::write(desk.path("mistral/chat_template.jinja"), template).unwrap();
    desk.train("--model llama --tokenizer mistral --out first --steps 1", ON_HOST);
    desk.train("--adapter first --out second --steps 1", ON_HOST);
    let [model, plain, second] = ["llama", "llama/adapter", "second"].map(|it| desk.path(it).display().to_string());
    let found = PretrainedLlama::find(&model, sources::tokenizer(None, Some(&second)).unwrap(), None).unwrap();
    assert_eq!(found.template().unwrap().source, template);
    assert_eq!(sources::tokenizer(None, Some(&plain)).unwrap(), None);
    assert_eq!(sources::tokenizer(Some(&model), Some(&second)).unwrap(), Some(&*model));

    fs::remove_file(desk.path("second/tokenizer.json")).unwrap();
    desk.assert_refused("--adapter second --out third", "name a whole tokenizer in --tokenizer");
    let file = desk.path("first/adapter_config.json");
    fs::write(&file, fs::read_to_string(&file).unwrap().replacen('{', r#"{"revision": "v1","#, 1)).unwrap();
    desk.assert_refused("--adapter first --out third", r#"its revision is "v1""#);
    desk.train("--adapter first --model llama --out third --steps 1", ON_HOST);
}
