//! How many graphs are kept, and when one is recorded again.

use burn::prelude::*;
use burn_tile::{Replay, Source, ops};

use super::{ramp, ramp_on_host, values};
use crate::process::{FORCED, TUNED, installed};
use crate::support::{bytes_in_use, client};

#[test]
fn the_least_recently_used_graph_makes_room() {
    installed(FORCED, || {
        let (device, mut bytes) = (Device::default(), Vec::new());
        let mut step = Replay::new(|x: Tensor<1>| x * 2).with_capacity(2);
        for length in 1..=8 {
            for length in [4, 4096 + 4 * length].repeat(10) {
                assert_eq!(values(step.call(Tensor::ones([length], &device)).unwrap()), vec![2.0; length]);
            }
            device.sync().unwrap();
            bytes.push(bytes_in_use(&client()));
        }
        assert_eq!((step.graphs(), step.recordings()), (2, 9));
        assert!(bytes[7] < bytes[1] + 4 * 4096, "{bytes:?}");
    });
}

#[test]
fn graphs_that_do_not_repay_are_recorded_ever_more_rarely() {
    installed(FORCED, || {
        let mut step = Replay::new(|x: Tensor<1>| x * 2).with_capacity(1);
        for length in [4, 8, 12].repeat(60) {
            assert_eq!(values(step.call(Tensor::ones([length], &Device::default())).unwrap()), vec![2.0; length]);
        }
        assert!((2..=12).contains(&step.recordings()), "{}", step.recordings());

        let mut never = Replay::new(|x: Tensor<1>| x * 2).with_capacity(0);
        (0..3).for_each(|n| assert_eq!(values(never.call(ramp(n)).unwrap()), ramp_on_host(n, |it| 2.0 * it)));
        assert_eq!(never.recordings(), 0);
    });
}

#[test]
fn a_graph_is_recorded_again_once_a_plan_has_changed() {
    installed(TUNED, || {
        let device = Device::default();
        let mut step = Replay::new(|x: Tensor<1>| x * 2);
        let mut calls = || {
            (0..10).for_each(|n| assert_eq!(values(step.call(ramp(n)).unwrap()), ramp_on_host(n, |it| 2.0 * it)));
            step.recordings()
        };
        assert_eq!(calls(), 1);
        let finds_a_better_plan = |[m, k, n]: [usize; 3]| {
            let (lhs, rhs) = (Tensor::<2>::ones([m, k], &device), Tensor::<2>::ones([k, n], &device));
            let first = ops::matmul_plans(&lhs, &rhs).unwrap().into_iter().find(|it| it.runs_untimed).unwrap().plan;
            drop(values(ops::matmul(lhs, rhs)));
            let is_this = |it: &&burn_tile::Row| it.problem.contains(&format!("{m}x{n}x{k}"));
            let report = burn_tile::report();
            report.rows().iter().filter(is_this).any(|it| it.source == Some(Source::Tuned) && it.plan != Some(first))
        };
        let shapes = [[64, 2048, 64], [4, 4096, 256], [256, 256, 256], [16, 16384, 16], [512, 64, 32], [1, 768, 3072]];
        assert!(shapes.into_iter().any(finds_a_better_plan), "{}", burn_tile::report());
        assert_eq!(calls(), 2);
    });
}

#[test]
fn a_timed_warm_up_sees_each_call() {
    installed(FORCED, || {
        let (mut step, mut calls) = (Replay::new(|x: Tensor<1>| x * 2), 0);
        let run = |_| {
            calls += 1;
            assert_eq!(step.replays(), 0);
            step.call(ramp(0)).unwrap()
        };
        burn_tile::warm_up_for(&Device::default(), 1..=1, std::time::Duration::MAX, run, |_, _| {}).unwrap();
        assert!(calls > 3);
        assert_eq!((values(step.call(ramp(1)).unwrap()), step.replays()), (ramp_on_host(1, |it| 2.0 * it), 1));
    });
}
