//! `train --learner` among a user's files, on Burn's CPU backend.

use std::fs;
use std::path::Path;

use anyhow::Result;
use burn::prelude::*;
use burn::train::checkpoint::KeepLastNCheckpoints;
use burn::train::{LearnerSummary, SupervisedTraining};
use burn_tile_examples::gpt::{Gpt, GptConfig};
use burn_tile_examples::learner::{Course, Strategy};
use burn_tile_examples::runs::RunFolder;
use include_dir::{Dir, include_dir};

use crate::finetune_runs::{ON_HOST, put, snapshot, spoil};
use crate::process::isolated;

/// What version 0.1.0 left after an epoch of [`COURSE`]: Burn's checkpoint and logs, and `model.json`.
const OLDER: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/tests/stored/learner");
/// The same from version 0.2.0, whose folders say what they began with.
const RELEASED: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/tests/stored/learner-0.2.0");
/// The training loss of the second epoch in both versions.
const SECOND_LOSS: f64 = 4.6941;

const CONFIG: GptConfig = GptConfig { context: 4, width: 4, heads: 2, layers: 1 };
const COURSE: Course<'static> = Course {
    text: b"the quick brown fox jumps over the lazy dog",
    text_name: "a.txt",
    config: &CONFIG,
    batch: 4,
    steps: 2,
    epochs: 1,
    learning_rate: 5e-2,
    seed: 0,
    strategy: Strategy::MainDevice,
};

fn fit(course: Course<'_>) -> Result<()> {
    fit_with(course, |it| it)
}

/// Burn's default also keeps the best epoch and those of earlier runs, which would hide some removals.
fn fit_keeping_two(course: Course<'_>) -> Result<()> {
    fit_with(course, |it| it.with_checkpointing_strategy(KeepLastNCheckpoints::new(2)))
}

fn fit_with(course: Course<'_>, adjust: fn(SupervisedTraining<Gpt>) -> SupervisedTraining<Gpt>) -> Result<()> {
    let device = Device::flex().autodiff();
    device.seed(course.seed);
    course.fit(course.config.init(&device), vec![device], Path::new("run"), adjust).map(drop)
}

#[track_caller]
fn assert_refused(course: Course<'_>, cause: &str) {
    let before = snapshot(Path::new("run"));
    let message = format!("{:#}", fit(course).unwrap_err());
    assert!(message.contains(cause), "{message}");
    assert!(snapshot(Path::new("run")) == before);
}

fn checkpoints() -> Vec<String> {
    snapshot(Path::new("run/checkpoint")).into_keys().collect()
}

#[test]
fn it_goes_on_only_with_the_data_and_weights_that_it_began_with() {
    isolated(ON_HOST, || {
        fit(COURSE).unwrap();
        for epochs in [1, 2] {
            let other = Course { text: b"pack my box with five dozen jugs", text_name: "b.txt", epochs, ..COURSE };
            assert_refused(other, "--data a.txt, which differs from b.txt");
        }
        assert_refused(Course { seed: 1, ..COURSE }, "--seed 0, which differs from 1");
        assert_refused(
            Course { config: &GptConfig { heads: 1, ..CONFIG }, ..COURSE },
            "--heads 2, which differs from 1",
        );
        let before = snapshot(Path::new("run"));
        fit(COURSE).unwrap();
        assert!(snapshot(Path::new("run")) == before);

        let _first = RunFolder::open(Path::new("run")).unwrap();
        assert_refused(Course { epochs: 2, ..COURSE }, "another run is using it");
    });
}

#[test]
fn it_replaces_and_removes_only_what_it_wrote() {
    isolated(ON_HOST, || {
        let theirs = ["model.json", "checkpoint/notes-1.txt", "train/epoch-1/notes.txt", "checkpoint/model-9.bpk"];
        theirs.iter().for_each(|name| put(&Path::new("run").join(name), name));
        fit(COURSE).unwrap();
        for name in ["run/checkpoint/optim-3.bpk", "run/checkpoint/origin-2.json", "run/valid/epoch-2/Loss.log"] {
            put(Path::new(name), "theirs");
            assert_refused(Course { epochs: 4, ..COURSE }, &format!("{name} is in this run's way"));
            fs::remove_file(name).unwrap();
        }
        fit(Course { epochs: 2, ..COURSE }).unwrap();
        fs::write("run/checkpoint/optim-1.bpk", "theirs").unwrap();
        fit_keeping_two(Course { epochs: 5, ..COURSE }).unwrap();

        let left = snapshot(Path::new("run"));
        theirs.iter().for_each(|name| assert_eq!(left[*name], name.as_bytes()));
        assert_eq!(left["checkpoint/optim-1.bpk"], b"theirs");
        let has_model = [1, 2, 3, 4, 5].map(|epoch| left.contains_key(&format!("checkpoint/model-{epoch}.bpk")));
        assert_eq!(has_model, [false, false, false, true, true]);
    });
}

#[test]
fn spoiled_weights_are_neither_saved_nor_used() {
    isolated(ON_HOST, || {
        let assert_diverges = |steps| {
            let before = checkpoints();
            let message = fit(Course { epochs: 6, steps, learning_rate: 1e30, ..COURSE }).unwrap_err().to_string();
            assert!(message.contains("try a lower --learning-rate"), "{message}");
            assert_eq!(checkpoints(), before);
        };
        // With one step, only validation sees it.
        for steps in [3, 1] {
            assert_diverges(steps);
        }
        fit(COURSE).unwrap();
        for steps in [3, 1] {
            assert_diverges(steps);
        }
        fit(Course { epochs: 2, ..COURSE }).unwrap();
        spoil(Path::new("run/checkpoint/model-2.bpk"));
        assert_refused(Course { epochs: 3, ..COURSE }, "is no longer finite");
        fs::write("run/checkpoint/model-2.bpk", "cut short").unwrap();
        assert_refused(Course { epochs: 3, ..COURSE }, "cannot use run/checkpoint/model-2.bpk");
    });
}

#[test]
fn a_folder_of_the_older_format_goes_on_and_loses_nothing() {
    isolated(ON_HOST, || {
        fs::create_dir("run").unwrap();
        OLDER.extract("run").unwrap();
        let before = snapshot(Path::new("run"));
        put(Path::new("run/train/epoch-2/Loss.log"), "cut short");
        assert_refused(Course { config: &GptConfig { heads: 1, ..CONFIG }, ..COURSE }, "its checkpoints are of");

        fit_keeping_two(Course { epochs: 4, ..COURSE }).unwrap();
        let second = LearnerSummary::new("run", &["Loss"]).unwrap().metrics.train[0].entries[1].value;
        assert!((second - SECOND_LOSS).abs() < 1e-3, "{second}");
        let after = snapshot(Path::new("run"));
        assert!(before.iter().all(|(name, bytes)| after[name] == *bytes));
        assert_eq!(after["train/epoch-2/Loss.log.earlier"], b"cut short");
        assert_refused(Course { epochs: 5, seed: 1, ..COURSE }, "--seed 0");
    });
}

#[test]
fn a_folder_of_the_second_release_goes_on() {
    isolated(ON_HOST, || {
        fs::create_dir("run").unwrap();
        RELEASED.extract("run").unwrap();
        assert_refused(Course { epochs: 2, seed: 1, ..COURSE }, "--seed 0");
        fit(Course { epochs: 2, ..COURSE }).unwrap();
        let losses = LearnerSummary::new("run", &["Loss"]).unwrap().metrics.train.remove(0).entries;
        assert!(losses.len() == 2 && (losses[1].value - SECOND_LOSS).abs() < 1e-3, "{}", losses[1].value);
    });
}
