//! The example's model, trained on tile kernels and on Burn's CPU backend from the same weights.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use burn::prelude::*;
use burn::store::ModuleRecord;
use burn_fusion::observer::{BlockOperations, FusionObservation, FusionObserver};
use burn_ir::{FloatOperationIr, OperationIr};
use burn_tile_examples::gpt::fused::FusedGpt;
use burn_tile_examples::gpt::{GptConfig, LanguageModel};
use burn_tile_examples::mixed::{Mixed, Optimizer};
use burn_tile_examples::{BOOK, corpus};

use crate::process::{FORCED, installed};
use crate::support::{calls_on_tiles, products_on_tiles};

pub const STEPS: usize = 12;
pub const CONTEXT: usize = 32;
pub const CONFIG: GptConfig = GptConfig { context: CONTEXT, width: 16, heads: 2, layers: 1 };
pub const TEXT: &[u8] = BOOK.as_bytes();

struct Products(AtomicUsize);

impl FusionObserver for Products {
    fn registered(&self, operation: &OperationIr) {
        self.0.fetch_add(
            usize::from(matches!(operation, OperationIr::Float(_, FloatOperationIr::Matmul(_)))),
            Ordering::Relaxed,
        );
    }

    fn block_starts(&self, _: BlockOperations<'_>) {}

    fn block_ran(&self) {}
}

/// A model of one block, and its weights.
pub fn small_gpt() -> (GptConfig, ModuleRecord) {
    let (config, host) = (CONFIG, Device::flex());
    host.seed(0);
    let weights = config.init(&host).into_record();
    (config, weights)
}

#[track_caller]
pub fn assert_same_curve(actual: &[f32], expected: &[f32]) {
    let is_near = actual.iter().zip(expected).all(|(a, b)| (a - b).abs() < 2e-3);
    assert!(is_near && actual.len() == expected.len(), "{actual:?} against {expected:?}");
}

pub fn losses(model: impl LanguageModel, device: &Device) -> Vec<f32> {
    losses_in(None, model, device)
}

pub fn losses_in(mixed: Option<Mixed>, mut model: impl LanguageModel, device: &Device) -> Vec<f32> {
    let mut optimizer = Optimizer::new(mixed, device);
    let mut random = fastrand::Rng::with_seed(0);
    let mut losses = Vec::new();
    for _ in 0..STEPS {
        let windows: Vec<&[u8]> = (0..32).map(|_| &TEXT[random.usize(..TEXT.len() - CONTEXT)..][..=CONTEXT]).collect();
        let loss;
        (model, loss) = burn_tile_examples::gpt::learn(model, &windows, &mut optimizer, 1e-2, device);
        losses.push(loss);
    }
    losses
}

#[test]
fn a_stock_model_trains_with_every_product_on_tiles() {
    installed(FORCED, || {
        let products = Arc::new(Products(AtomicUsize::new(0)));
        let _watching = FusionObservation::new(products.clone());
        let (host, device) = (Device::flex().autodiff(), Device::default().autodiff());
        let (config, weights) = small_gpt();
        let [actual, expected] = [&device, &host].map(|it| losses(config.init(it).load_record(weights.clone()), it));
        device.sync().unwrap();

        assert!(actual[STEPS - 1] < actual[0] - 1.0, "{actual:?}");
        assert_same_curve(&actual, &expected);
        // Seven linear layers and attention's two products, each once forward and twice backward.
        assert_eq!(products.0.load(Ordering::Relaxed), STEPS * 9 * 3);
        assert_eq!(products_on_tiles(), STEPS * 9 * 3);
        let report = burn_tile::report();
        assert!(report.rows().iter().any(|row| row.plan.unwrap().to_string().contains("atomic")), "{report}");
        assert!(calls_on_tiles("sum") > STEPS * 7, "{report}");
    });
}

#[test]
#[cfg(feature = "cuda")]
fn a_stock_model_trains_on_an_h100s_mainloop_with_atomic_split_k() {
    installed(crate::process::ON_CUDA, || {
        let (config, weights) = small_gpt();
        let [actual, expected] = [Device::default().autodiff(), Device::flex().autodiff()]
            .map(|it| losses(config.init(&it).load_record(weights.clone()), &it));
        assert_same_curve(&actual, &expected);
        assert_eq!(products_on_tiles(), STEPS * 9 * 3);
        assert!(
            crate::support::plans_of("matmul").iter().any(|it| it.contains("mma") && it.contains("atomic")),
            "{}",
            burn_tile::report()
        );
    });
}

#[test]
fn the_fused_model_follows_the_stock_loss_curve() {
    installed(FORCED, || {
        let (host, device) = (Device::flex().autodiff(), Device::default().autodiff());
        let config = GptConfig::new(CONTEXT, 16, 2, 2);
        host.seed(0);
        let weights = config.init(&host).into_record();
        let actual = losses(FusedGpt::from(config.init(&device)).load_record(weights.clone()), &device);
        let expected = losses(config.init(&host).load_record(weights), &host);
        assert_same_curve(&actual, &expected);
        assert_eq!(
            ["layer-norm", "attention", "cross-entropy-mean"].map(calls_on_tiles),
            [5 * STEPS, 2 * STEPS, STEPS]
        );
    });
}

#[test]
fn text_is_decoded_by_its_mark_or_taken_as_it_is_or_refused_in_a_line_that_names_it() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("plays.txt");
    let assert_refused = |cause: &str| {
        let message = format!("{:#}", corpus::read(Some(&path), 4).unwrap_err());
        assert!(message.contains("plays.txt") && message.contains(cause) && !message.contains('\n'), "{message}");
    };
    assert_refused("cannot read");
    for (text, cause) in [("", "is empty"), ("four", "has 4 bytes")] {
        std::fs::write(&path, text).unwrap();
        assert_refused(cause);
    }
    let marked = "\u{feff}café 🦀\r\n";
    let [little, big] =
        [u16::to_le_bytes, u16::to_be_bytes].map(|order| marked.encode_utf16().flat_map(order).collect::<Vec<u8>>());
    for bytes in [marked.as_bytes(), &little, &big] {
        std::fs::write(&path, bytes).unwrap();
        assert_eq!(corpus::read(Some(&path), 4).unwrap(), "café 🦀\r\n".as_bytes());
    }
    for (bytes, cause) in [(&little[2..], "no byte-order mark"), (&big[..big.len() - 1], "UTF-16BE")] {
        std::fs::write(&path, bytes).unwrap();
        assert_refused(cause);
    }
    std::fs::write(&path, b"caf\xe9\r\n").unwrap();
    assert_eq!(corpus::read(Some(&path), 4).unwrap(), b"caf\xe9\r\n");
    assert!(
        String::from_utf8(corpus::read(None, 4).unwrap()).unwrap().contains("Alice was beginning to get very tired")
    );
}
