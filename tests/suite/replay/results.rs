//! Inputs and results.

use std::sync::atomic::{AtomicUsize, Ordering};

use burn::prelude::*;
use burn::tensor::DType;
use burn_tile::Replay;
use burn_tile::ops::KvCache;
use burn_tile_examples::cnn::Cnn;

use super::{ramp, ramp_on_host, values};
use crate::faults::spoiled;
use crate::process::{FORCED, installed, isolated};

#[test]
fn a_replay_takes_new_inputs_and_leaves_earlier_results() {
    installed(&[], || {
        let (weight, runs) = (Tensor::<2>::eye(4, &Device::default()) * 3, AtomicUsize::new(0));
        let mut step = Replay::new(|x: Tensor<1>| {
            runs.fetch_add(1, Ordering::Relaxed);
            x.unsqueeze().matmul(weight.clone()) + 1
        });
        let mut results: Vec<_> = (0..2).map(|n| step.call(ramp(n)).unwrap()).collect();
        let recorded = runs.load(Ordering::Relaxed);
        results.extend((2..8).map(|n| step.call(ramp(n)).unwrap()));
        for (n, result) in results.into_iter().enumerate() {
            assert_eq!(values(result), ramp_on_host(n, |it| 3.0 * it + 1.0));
        }
        assert_eq!((runs.load(Ordering::Relaxed), step.replays(), step.recordings()), (recorded, 7, 1));
    });
}

#[test]
fn an_input_may_be_any_view_and_keeps_its_values() {
    installed(FORCED, || {
        let device = Device::default();
        let grid = |rows: usize, columns: usize| {
            Tensor::<1, Int>::arange(0..(rows * columns) as i64, &device).float().reshape([rows, columns])
        };
        let views = [
            grid(3, 4),
            grid(4, 3).transpose(),
            grid(5, 9).slice(s![1..4, 2..6]),
            grid(1, 4).expand([3, 4]),
            grid(1, 8).reshape([8]).unfold(0, 4, 2),
            grid(3, 4).flip([0]),
        ];
        let mut step = Replay::new(|(x, y): (Tensor<2>, Tensor<2>)| x * 2 + y);
        for view in views.iter().chain(&views) {
            let before = values(view.clone());
            let tripled: Vec<f32> = before.iter().map(|it| 3.0 * it).collect();
            assert_eq!(values(step.call((view.clone(), view.clone())).unwrap()), tripled);
            assert_eq!(values(view.clone()), before);
        }
        assert_eq!((step.replays(), step.recordings()), (11, 1));
    });
}

#[test]
fn a_result_may_be_an_input_a_view_of_one_or_a_captured_tensor() {
    installed(FORCED, || {
        let constant = ramp(100);
        let mut step = Replay::new(|x: Tensor<1>| {
            let doubled = x.clone() * 2;
            (x.clone(), x.reshape([2, 2]).transpose(), constant.clone(), [doubled.clone(), doubled])
        });
        let results: Vec<_> = (0..4).map(|n| step.call(ramp(n)).unwrap()).collect();
        for (n, (same, view, captured, [first, second])) in results.into_iter().enumerate() {
            assert_eq!(values(same), ramp_on_host(n, |it| it));
            assert_eq!(values(view), [0, 2, 1, 3].map(|it| (n + it) as f32));
            // Each of these writes in place if nothing else holds that memory.
            assert_eq!(values(captured + 1), ramp_on_host(101, |it| it));
            assert_eq!(values(first + 1), ramp_on_host(n, |it| 2.0 * it + 1.0));
            assert_eq!(values(second), ramp_on_host(n, |it| 2.0 * it));
        }
        assert_eq!(step.replays(), 3);
    });
}

#[test]
fn each_shape_type_and_constant_has_its_own_graph() {
    installed(FORCED, || {
        let mut step = Replay::new(|(x, keep, factor): (Tensor<1, Int>, Option<Tensor<1, Bool>>, i32)| {
            let scaled = keep.into_iter().fold(x * factor, |x, keep| x.mask_fill(keep.bool_not(), 0));
            (scaled.clone(), scaled.greater_scalar(3))
        });
        let cases = [(4, DType::I32, false, 2), (3, DType::I32, false, 2), (4, DType::U32, false, 2)];
        let cases = [&cases[..], &[(4, DType::I32, true, 2), (4, DType::I32, false, 3)]].concat();
        for n in 0..3 {
            for &(length, dtype, is_masked, factor) in &cases {
                let x = Tensor::<1, Int>::arange(n..n + length, &Device::default());
                let keep = is_masked.then(|| x.clone().greater_scalar(2));
                let (scaled, is_large) = step.call((x.cast(dtype), keep, factor)).unwrap();
                let expected = (n..n + length).map(|it| if is_masked && it <= 2 { 0 } else { it * i64::from(factor) });
                assert_eq!(scaled.dtype(), dtype);
                assert!(scaled.into_data().iter::<i64>().eq(expected.clone()));
                assert!(is_large.into_data().iter::<bool>().eq(expected.map(|it| it > 3)));
            }
        }
        assert_eq!((step.replays(), step.graphs()), (10, 5));
    });
}

#[test]
fn a_model_with_lazy_weights_gives_what_it_gives_without() {
    installed(FORCED, || {
        let device = Device::default();
        let model = Cnn::new(3, &device);
        let mut step = Replay::new(|images| model.logits(images));
        for _ in 0..4 {
            let images = Tensor::<4>::random([2, 3, 8, 8], burn::tensor::Distribution::Default, &device);
            let replayed = step.call(images.clone()).unwrap().into_data();
            replayed.assert_approx_eq::<f32>(&model.logits(images).into_data(), Default::default());
        }
        assert_eq!(step.replays(), 3);
    });
}

#[test]
fn an_input_that_holds_an_error_is_never_read_as_numbers() {
    installed(FORCED, || {
        let device = Device::default();
        let failed = || spoiled([1, 4], &device).reshape([4]);
        let mut step = Replay::new(|x: Tensor<1>| x * 2);
        // The errors meet a recording, and later a replay.
        for n in 0..12 {
            match n {
                1 | 8 => assert!(step.call(failed()).unwrap().try_into_data().is_err()),
                _ => assert_eq!(values(step.call(ramp(n)).unwrap()), ramp_on_host(n, |it| 2.0 * it)),
            }
        }
        assert!(step.replays() >= 6 && step.recordings() == 1, "{} replays", step.replays());
    });
}

#[test]
fn gradients_flow_through_a_call() {
    installed(FORCED, || {
        let weight = ramp(1).autodiff().require_grad();
        let mut of_input = Replay::new(|x: Tensor<1>| x.clone() * x);
        let mut of_weight = Replay::new(|x: Tensor<1>| x.autodiff() * weight.clone());
        for n in 0..4 {
            let x = ramp(n).autodiff().require_grad();
            let gradients = of_input.call(x.clone()).unwrap().sum().backward();
            assert_eq!(values(x.grad(&gradients).unwrap()), ramp_on_host(n, |it| 2.0 * it));
            let gradients = of_weight.call(ramp(n)).unwrap().sum().backward();
            assert_eq!(values(weight.grad(&gradients).unwrap()), ramp_on_host(n, |it| it));
        }
        assert_eq!(of_input.recordings() + of_weight.recordings(), 0);
    });
}

#[test]
fn the_closure_just_runs_where_no_graph_is_recorded() {
    let just_runs = || {
        let runs = AtomicUsize::new(0);
        let mut step = Replay::with_state(ramp(0), |total: &mut Tensor<1>, x: Tensor<1>| {
            *total = total.clone() + x * runs.fetch_add(1, Ordering::Relaxed) as f32;
        });
        (0..4).for_each(|_| step.call(ramp(0)).unwrap());
        assert_eq!(values(step.into_state()), ramp_on_host(0, |it| 7.0 * it));
    };
    installed(&[("BURN_DEVICE", "flex")], just_runs);
    installed(&[("BURN_TILE", "off")], just_runs);
    isolated(&[], just_runs);
}

#[test]
fn a_cache_that_is_an_input_brings_its_own_lengths() {
    installed(FORCED, || {
        let token = |value: usize| Tensor::<4>::full([1, 1, 1, 8], value as f32, &Device::default());
        let caches = [1, 3].map(|length| {
            let mut cache = KvCache::new(4);
            (0..length).for_each(|nth| cache.append(token(0), token(2 * nth)).unwrap());
            cache
        });
        let mut step = Replay::new(|cache: KvCache| {
            cache.attend(token(0), Default::default()).unwrap() + 10.0 * cache.lengths()[0] as f32
        });
        for (nth, expected) in [[(0, 10.0); 4], [(1, 32.0); 4], [(0, 10.0); 4]].concat() {
            let result = values(step.call(caches[nth].clone()).unwrap());
            assert!(result.iter().all(|it| (it - expected).abs() < 2e-2), "{result:?}");
        }
        assert_eq!(step.replays(), 10);
    });
}
