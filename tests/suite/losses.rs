//! Cross-entropy, with and without the layer that makes its logits.

use burn::nn::loss::CrossEntropyLossConfig;
use burn::prelude::*;
use burn::tensor::{DType, module};
use burn_tile::Error;
use burn_tile::ops::{self, LossOptions};

use crate::process::{FORCED, isolated};
use crate::reference::Host;
use crate::support::{calls_on_tiles, peak_bytes};
use crate::twin::{assert_agree, assert_close, dtypes, flat, noise};

/// Targets that take in the first class, the last, and class 1, which some cases ignore.
fn targets(tokens: usize, classes: usize, device: &Device) -> Tensor<1, Int> {
    let each = (0..tokens).map(|token| [classes - 1, 0, 1, token * 7919 % classes][token % 4] as i32);
    Tensor::from_data(TensorData::new(each.collect(), [tokens]), device)
}

fn settings() -> [(LossOptions, CrossEntropyLossConfig); 2] {
    let config = CrossEntropyLossConfig::new().with_pad_tokens(Some(vec![1])).with_smoothing(Some(0.25));
    [
        (LossOptions::default(), CrossEntropyLossConfig::new()),
        (LossOptions::default().with_ignored(1).with_smoothing(0.25), config),
    ]
}

/// Burn's smoothed targets are of the device's default type.
fn stock_loss(config: &CrossEntropyLossConfig, logits: Tensor<2>) -> Tensor<1> {
    let ([tokens, classes], device) = (logits.dims(), logits.device());
    config.init(&device).forward(logits.cast(DType::F32), targets(tokens, classes, &device)).cast(DType::F64)
}

#[test]
fn cross_entropy_matches_burns() {
    isolated(FORCED, || {
        let mut cases: Vec<_> = dtypes().into_iter().map(|dtype| ([12, 64], dtype)).collect();
        cases.extend([[301, 7], [2, 200_003]].map(|shape| (shape, DType::F32)));
        for ([tokens, classes], dtype) in cases.iter().copied() {
            let leaves = [noise(tokens * classes, dtype, 1).map(|_, it| 4.0 * it)];
            let logits = |it: &[Tensor<1>]| it[0].clone().reshape([tokens, classes]);
            for (options, config) in settings() {
                let ours = |it: &[Tensor<1>]| {
                    ops::cross_entropy_with(logits(it), targets(tokens, classes, &it[0].device()), &options).unwrap()
                };
                assert_agree(&format!("{classes} {dtype:?}"), &leaves, dtype, &ours, &|it| {
                    stock_loss(&config, logits(it))
                });
            }
        }
        assert_eq!(["cross-entropy", "cross-entropy-backward"].map(calls_on_tiles), [2 * cases.len(); 2]);
    });
}

#[test]
fn a_fused_head_matches_the_stock_chain() {
    isolated(FORCED, || {
        let mut cases: Vec<_> = dtypes().into_iter().map(|dtype| ([12, 16, 384], false, dtype)).collect();
        cases.extend(
            [([9, 5, 3], false), ([13, 8, 5003], false), ([13, 8, 5003], true)].map(|(a, b)| (a, b, DType::F32)),
        );
        for ([tokens, features, classes], tied, dtype) in cases {
            let leaves = [tokens * features, features * classes, classes].map(|len| noise(len, dtype, len as u64));
            let operands = |it: &[Tensor<1>]| {
                let weight = it[1].clone();
                let weight = if tied {
                    weight.reshape([classes, features]).transpose()
                } else {
                    weight.reshape([features, classes])
                };
                (it[0].clone().reshape([tokens, features]), weight, it.get(2).cloned())
            };
            for ((options, config), count) in settings().into_iter().zip([2, 3]) {
                let ours = |it: &[Tensor<1>]| {
                    let ((hidden, weight, bias), targets) = (operands(it), targets(tokens, classes, &it[0].device()));
                    ops::linear_cross_entropy_with(hidden, weight, bias, targets, &options).unwrap()
                };
                let stock = |it: &[Tensor<1>]| {
                    let (hidden, weight, bias) = operands(it);
                    stock_loss(&config, module::linear(hidden, weight, bias))
                };
                assert_agree(&format!("{classes} {dtype:?} {count}"), &leaves[..count], dtype, &ours, &stock);
            }
        }
        assert!(calls_on_tiles("matmul") > 4 * calls_on_tiles("cross-entropy-mean"));
    });
}

#[test]
fn a_sharded_head_matches_the_whole_one() {
    isolated(FORCED, || {
        let (tokens, features, classes) = (12, 16, 384);
        let leaves = [tokens * features, features * classes].map(|len| noise(len, DType::F32, len as u64));
        let operands =
            |it: &[Tensor<1>]| (it[0].clone().reshape([tokens, features]), it[1].clone().reshape([features, classes]));
        let [_, (options, config)] = settings();
        let ours = |it: &[Tensor<1>]| {
            let ((hidden, weight), targets) = (operands(it), targets(tokens, classes, &it[0].device()));
            let shards = weight.split_with_sizes(vec![1, 255, 128], 1);
            ops::sharded_linear_cross_entropy(hidden, &shards, targets, &options).unwrap()
        };
        assert_agree("three shards", &leaves, DType::F32, &ours, &|it| {
            let (hidden, weight) = operands(it);
            stock_loss(&config, hidden.matmul(weight))
        });
        assert_eq!(["cross-entropy", "cross-entropy-mean"].map(calls_on_tiles), [4, 1]);

        let device = Device::default();
        let refusal = |shapes: &[[usize; 2]]| {
            let shards: Vec<Tensor<2>> = shapes.iter().map(|shape| Tensor::empty(*shape, &device)).collect();
            let (hidden, targets) = (Tensor::empty([2, 4], &device), targets(2, 3, &device));
            ops::sharded_linear_cross_entropy(hidden, &shards, targets, &options).unwrap_err().to_string()
        };
        assert!(refusal(&[]).contains("no shards") && refusal(&[[4, 3], [4, 0]]).contains("a shard is empty"));
        assert!(refusal(&[[4, 3], [5, 3]]).contains("[5, 3]"));
    });
}

#[test]
fn the_logits_are_never_held() {
    isolated(FORCED, || {
        const CLASSES: usize = 50_257;
        let (tokens, features, device) = (96, 4, Device::default().autodiff());
        let hidden = Tensor::<2>::ones([tokens, features], &device).require_grad();
        let weight = Tensor::<2>::zeros([features, CLASSES], &device).require_grad();
        let targets = targets(tokens, CLASSES, &device);
        let ((loss, _gradients), peak) = peak_bytes(|| {
            let loss = ops::linear_cross_entropy(hidden.clone(), weight.clone(), targets);
            (loss.clone(), loss.backward())
        });
        assert!((loss.into_scalar::<f64>() - (CLASSES as f64).ln()).abs() < 1e-4);
        let beyond_gradients = peak - 4 * features * (tokens + CLASSES);
        assert!(beyond_gradients < 4 * tokens * CLASSES / 10, "{beyond_gradients} bytes");
    });
}

/// The loss and the first operand's gradient, through both functions, on the device and through the fallback.
fn each_way(targets: &[i64], options: &LossOptions, check: impl Fn(f64, Vec<f64>)) {
    for device in [Device::default().autodiff(), Device::flex().autodiff()] {
        for dtype in [DType::I32, DType::I64].into_iter().filter(|it| crate::support::stores(*it)) {
            if dtype == DType::I32 && targets.iter().any(|it| i32::try_from(*it).is_err()) {
                continue;
            }
            let labels =
                Tensor::<1, Int>::from_data(TensorData::new(targets.to_vec(), [targets.len()]), (&device, dtype));
            let x = Host::integers([targets.len(), 5], 1).upload_as(DType::F32, &device).require_grad();
            let losses = [
                ops::cross_entropy_with(x.clone(), labels.clone(), options),
                ops::linear_cross_entropy_with(x.clone(), Tensor::eye(5, &device), None, labels, options),
            ];
            for loss in losses.map(Result::unwrap) {
                let gradient = Host::read(x.grad(&loss.backward()).unwrap());
                check(loss.into_scalar(), gradient.values);
            }
        }
    }
}

#[test]
fn a_target_outside_the_vocabulary_gives_nan() {
    isolated(FORCED, || {
        for bad in [5, -1, -2, -100, i64::from(i32::MAX), i64::from(i32::MIN), (1 << 32) + 1] {
            each_way(&[0, bad], &LossOptions::default().with_ignored(3), |loss, gradient| {
                assert!(loss.is_nan() && gradient[5..].iter().any(|it| it.is_nan()), "{bad}: {loss} {gradient:?}");
            });
        }
        assert!(!crate::support::plans_of("cross-entropy").is_empty());
    });
}

#[test]
fn ignored_tokens_count_for_nothing() {
    isolated(FORCED, || {
        let options = LossOptions::default().with_ignored(-100).with_ignored(2);
        each_way(&[-100, 2, -100], &options, |loss, gradient| assert_eq!((loss, gradient), (0.0, vec![0.0; 15])));
        each_way(&[-100, 4], &options, |loss, gradient| {
            assert!(loss > 0.0 && gradient[..5] == [0.0; 5] && gradient[9] < 0.0, "{loss} {gradient:?}");
        });

        // Neither a masked class nor a spoiled token that is ignored reaches the loss.
        let device = Device::default().autodiff();
        for device in [&device, &Device::flex().autodiff()] {
            let logits = Tensor::<2>::from_data([[0.0, f32::NEG_INFINITY, 0.0], [f32::NAN; 3]], device).require_grad();
            let loss = ops::cross_entropy_with(logits.clone(), Tensor::from_data([0, -100], device), &options).unwrap();
            let expected = Host { shape: [2, 3], values: vec![-0.5, 0.0, 0.5, 0.0, 0.0, 0.0] };
            expected.assert_near(logits.grad(&loss.backward()).unwrap(), 1e-6);
            Host::from_fn([1], |_| 2f64.ln()).assert_near(loss, 1e-6);
        }

        let weight = Tensor::<2>::ones([4, 300], &device).require_grad();
        let loss =
            ops::linear_cross_entropy(Tensor::empty([0, 4], &device), weight.clone(), Tensor::empty([0], &device));
        Host::from_fn([4, 300], |_| 0.0).assert_is(weight.grad(&loss.backward()).unwrap());
        assert_eq!(loss.into_scalar::<f32>(), 0.0);
    });
}

#[test]
fn wrong_shapes_and_options_are_named() {
    isolated(FORCED, || {
        let (device, plain) = (Device::default(), LossOptions::default());
        let (ones, labels) = (|shape: [usize; 2]| Tensor::<2>::ones(shape, &device), |len| targets(len, 2, &device));
        let errors: [(Result<_, Error>, [&str; 2]); 4] = [
            (ops::cross_entropy_with(ones([4, 3]), labels(5), &plain), ["logits is [4, 3]", "targets is [5]"]),
            (ops::cross_entropy_with(Tensor::empty([4, 0], &device), labels(4), &plain), ["no classes", "[4, 0]"]),
            (
                ops::cross_entropy_with(ones([4, 3]), labels(4), &plain.clone().with_smoothing(1.5)),
                ["smoothing", "1.5"],
            ),
            (
                ops::linear_cross_entropy_with(ones([4, 3]), ones([9, 3]), None, labels(4), &plain),
                ["hidden is [4, 3]", "weight is [9, 3]"],
            ),
        ];
        for (result, parts) in errors {
            let message = result.unwrap_err().to_string();
            assert!(parts.iter().all(|part| message.contains(part)), "{message}");
        }
    });
}

#[test]
fn a_head_never_reads_the_rows_of_ignored_targets() {
    isolated(FORCED, || {
        let options = LossOptions::default().with_ignored(-100);
        let (hidden, weight) = (Host::noise([300, 8], DType::F32, 1), Host::noise([8, 3001], DType::F32, 2));
        let results = |is_live: &dyn Fn(usize) -> bool, unread: f64, device: Device| {
            let hidden = hidden.map(|at, it| if is_live(at / 8) { it } else { unread });
            let [hidden, weight] =
                [&hidden, &weight].map(|it| it.upload_as(DType::F32, &device).autodiff().require_grad());
            let targets: Vec<i32> =
                (0..300).map(|token| if is_live(token) { 7 * token as i32 } else { -100 }).collect();
            let targets = Tensor::from_data(&targets[..], &hidden.device());
            let loss = ops::linear_cross_entropy_with(hidden.clone(), weight.clone(), None, targets, &options).unwrap();
            let all = loss.backward();
            [loss, flat(hidden.grad(&all).unwrap()), flat(weight.grad(&all).unwrap())].map(Host::read)
        };
        let choices: [&dyn Fn(usize) -> bool; 3] = [&|it| it % 7 == 3, &|it| it == 299, &|_| true];
        for is_live in choices {
            let expected = results(is_live, 0.0, Device::flex());
            assert_close("ignored", &results(is_live, f64::NAN, Device::default()), &expected, DType::F32);
        }
        assert!(calls_on_tiles("grouped-matmul") >= 9, "{}", burn_tile::report());
    });
}
