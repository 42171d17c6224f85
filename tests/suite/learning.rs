//! Burn's `Learner`, as the training example sets it up.

use std::path::Path;

use burn::prelude::*;
use burn::train::{LearnerSummary, SupervisedTraining};
use burn_tile_examples::gpt::fused::FusedGpt;
use burn_tile_examples::learner::{Course, Strategy, Student};

use crate::process::{Cache, FORCED, as_child, installed};
use crate::support::{calls_on_tiles, products_on_tiles};
use crate::training::{CONFIG, TEXT, assert_same_curve, small_gpt};

const STEPS: usize = 4;
const COURSE: Course<'static> = Course {
    text: TEXT,
    text_name: "the text",
    config: &CONFIG,
    batch: 32,
    steps: STEPS,
    epochs: 1,
    learning_rate: 1e-2,
    seed: 0,
    strategy: Strategy::MainDevice,
};

/// Each epoch's mean loss in training, and then in validation, as Burn's logs have them.
pub fn fit<M: Student>(
    model: M,
    devices: &[Device],
    (folder, epochs): (&str, usize),
    adjust: impl FnOnce(SupervisedTraining<M>) -> SupervisedTraining<M>,
) -> Vec<f32> {
    Course { epochs, ..COURSE }.fit(model, devices.to_vec(), Path::new(folder), adjust).unwrap();
    let metrics = LearnerSummary::new(folder, &["Loss"]).unwrap().metrics;
    let losses: Vec<f32> =
        metrics.train.iter().chain(&metrics.valid).flat_map(|it| &it.entries).map(|it| it.value as f32).collect();
    assert_eq!(losses.len(), 2 * epochs);
    losses
}

#[test]
fn it_draws_its_dashboard_and_goes_on_from_its_checkpoint() {
    as_child(|_| {
        burn_tile::install().unwrap();
        let ((config, weights), [device, host]) =
            (small_gpt(), [Device::default(), Device::flex()].map(Device::autodiff));
        let model = |device| config.init(device).load_record(weights.clone());
        fit(model(&device), std::slice::from_ref(&device), ("tiles", 1), |it| it);
        let first_epoch = products_on_tiles();
        for part in ["model", "scheduler"] {
            std::fs::write(format!("tiles/checkpoint/{part}-7.bpk"), "of an epoch that was cut short").unwrap();
        }
        let actual = fit(config.init(&device), std::slice::from_ref(&device), ("tiles", 2), |it| it);
        assert_same_curve(&actual, &fit(model(&host), std::slice::from_ref(&host), ("host", 2), |it| it));
        assert!(first_epoch >= STEPS * 9 * 3 && products_on_tiles() == 2 * first_epoch, "{}", burn_tile::report());
        String::new()
    });
    let screen = Cache::new().run_in_terminal(FORCED).log;
    const ALTERNATE_SCREEN: &str = "\x1b[?1049h";
    assert!(screen.contains(ALTERNATE_SCREEN) && screen.contains("Metrics"), "{screen}");
}

#[test]
fn gradient_checkpointing_and_accumulation_pass_through_the_fused_ops() {
    installed(FORCED, || {
        let ((config, weights), [device, host]) =
            (small_gpt(), [Device::default(), Device::flex()].map(Device::autodiff));
        let device = device.gradient_checkpointing();
        let fused = FusedGpt::from(config.init(&device)).load_record(weights.clone());
        let actual = fit(fused, &[device], ("tiles", 2), |it| it.gradient_checkpointing().grads_accumulation(2));
        let expected =
            fit(config.init(&host).load_record(weights), &[host], ("host", 2), |it| it.grads_accumulation(2));
        assert_same_curve(&actual, &expected);
        assert_eq!(calls_on_tiles("attention-key-gradients"), 2 * STEPS);
    });
}

/// The software driver poses as two cards here. A real machine needs two.
#[test]
#[cfg(feature = "cuda")]
fn two_cards_under_ddp_reach_the_loss_of_one_with_twice_the_batch() {
    installed(&[crate::process::ON_CUDA, &[("SOFTWARE_CUDA_CARDS", "2")]].concat(), || {
        let cards = burn_tile_examples::devices::open(&["cuda#0".into(), "cuda#1".into()]).unwrap();
        let (cards, host) = (Vec::from_iter(cards.into_iter().map(Device::autodiff)), Device::flex().autodiff());
        let (config, weights) = small_gpt();
        let fused = FusedGpt::from(config.init(&cards[0])).load_record(weights.clone());
        let (shared, alone) = (Course { batch: 4, strategy: Strategy::Ddp, ..COURSE }, Course { batch: 8, ..COURSE });
        let fused = shared.fit(fused, cards, Path::new("cards"), |it| it).unwrap();
        let stock = alone
            .fit(config.init(&host).load_record(weights.clone()), vec![host.clone()], Path::new("host"), |it| it)
            .unwrap();
        // Burn may log a second card's last loss under the next epoch, so the weights are tried on the host instead.
        let first_loss =
            |weights| crate::training::losses(FusedGpt::from(config.init(&host)).load_record(weights), &host)[0];
        let [actual, expected, untrained] = [fused.into_record(), stock.into_record(), weights].map(first_loss);
        assert_same_curve(&[actual], &[expected]);
        assert!(actual < untrained - 0.5, "{actual} after {untrained}");
        assert_eq!(calls_on_tiles("attention-key-gradients"), 2 * STEPS);
    });
}

#[test]
fn ddp_names_the_devices_that_it_needs() {
    let (course, host, folder) =
        (Course { strategy: Strategy::Ddp, ..COURSE }, Device::flex().autodiff(), tempfile::tempdir().unwrap());
    let error = course.fit(CONFIG.init(&host), vec![host; 2], folder.path(), |it| it).err().unwrap();
    assert!(error.to_string().contains("different CUDA devices"), "{error}");
}
