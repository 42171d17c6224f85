//! Tensors that the closure captures, and other threads.

use std::sync::Mutex;
use std::thread;

use burn::prelude::*;
use burn_tile::Replay;

use super::{ramp, ramp_on_host, values};
use crate::process::{FORCED, installed};
use crate::support::client;

/// Under CUDA, a closure that reads another thread's tensor just runs.
fn records_across_threads() -> bool {
    client().name() != "cuda"
}

/// Calls `x + weight` often enough for a graph to repay, with a weight of `ramp(first)`.
#[track_caller]
fn assert_adds(step: &mut Replay<'_, Tensor<1>, Tensor<1>>, first: usize) {
    assert!(replays_in_adding(step, first) >= 10);
}

/// The same with a weight from another thread.
#[track_caller]
fn assert_adds_borrowed(step: &mut Replay<'_, Tensor<1>, Tensor<1>>, first: usize) {
    let replays = replays_in_adding(step, first);
    assert!(if records_across_threads() { replays >= 10 } else { replays == 0 }, "{replays}");
}

#[track_caller]
fn replays_in_adding(step: &mut Replay<'_, Tensor<1>, Tensor<1>>, first: usize) -> u64 {
    let before = step.replays();
    for n in 0..12 {
        assert_eq!(values(step.call(ramp(n)).unwrap()), ramp_on_host(0, |it| 2.0 * it + (n + first) as f32));
    }
    step.replays() - before
}

#[test]
fn a_weight_that_is_updated_or_dropped_is_recorded_again() {
    installed(FORCED, || {
        let weight = Mutex::new(ramp(0));
        let mut step = Replay::new(|x: Tensor<1>| x + weight.lock().unwrap().clone());
        assert_adds(&mut step, 0);
        weight.lock().unwrap().inplace(|it| it + 10);
        assert_adds(&mut step, 10);
        *weight.lock().unwrap() = ramp(20);
        assert_adds(&mut step, 20);
        thread::scope(|scope| drop(scope.spawn(|| *weight.lock().unwrap() = ramp(30))));
        assert_adds_borrowed(&mut step, 30);
        assert_eq!(step.recordings(), 3 + u64::from(records_across_threads()));
    });
}

#[test]
fn an_update_that_waits_in_another_threads_queue_is_seen() {
    installed(FORCED, || {
        let weight = Mutex::new(ramp(0));
        let (mut step, turn) =
            (Replay::new(|x: Tensor<1>| x + weight.lock().unwrap().clone()), std::sync::Barrier::new(2));
        thread::scope(|scope| {
            let worker = scope.spawn(|| {
                let first =
                    std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| assert_adds_borrowed(&mut step, 0)));
                (0..2).for_each(|_| _ = turn.wait());
                first.unwrap();
                assert_adds_borrowed(&mut step, 10);
            });
            turn.wait();
            weight.lock().unwrap().inplace(|it| it + 10);
            turn.wait();
            worker.join().unwrap();
        });
        assert_eq!(step.recordings(), if records_across_threads() { 2 } else { 0 });
    });
}

#[test]
fn a_weight_that_is_swapped_for_another_gives_an_error_at_the_next_audit() {
    installed(FORCED, || {
        let weights = Mutex::new([ramp(0), ramp(10)]);
        let mut step = Replay::new(|x: Tensor<1>| x + weights.lock().unwrap()[0].clone());
        assert_adds(&mut step, 0);
        weights.lock().unwrap().swap(0, 1);
        let error = (0..8).find_map(|_| step.call(ramp(0)).err()).unwrap().to_string();
        assert!(error.contains("reads a tensor that changes between runs"), "{error}");
        assert_adds(&mut step, 10);
    });
}

#[test]
fn threads_replay_on_shared_weights_while_others_record() {
    installed(FORCED, || {
        let weight = ramp(5);
        let work = || {
            let mut step = Replay::new(|x: Tensor<1>| x + weight.clone());
            // A thread that finds another one recording runs its closure meanwhile.
            let (calls, expected) = if records_across_threads() { (20_000, (40, 1)) } else { (100, (0, 0)) };
            for n in (0..calls).map(|it| it % 50) {
                assert_eq!(values(step.call(ramp(n)).unwrap()), ramp_on_host(0, |it| 2.0 * it + (n + 5) as f32));
                if step.replays() == 40 {
                    break;
                }
            }
            assert_eq!((step.replays(), step.recordings()), expected);
        };
        thread::scope(|scope| (0..3).for_each(|_| drop(scope.spawn(work))));
    });
}

#[test]
fn a_call_moves_to_another_thread_with_its_state() {
    installed(FORCED, || {
        let mut step = Replay::with_state(ramp(0), |total: &mut Tensor<1>, x: Tensor<1>| {
            total.inplace(|it| it + x);
            total.clone()
        });
        let mut results = Vec::new();
        for _ in 0..3 {
            let ones = Tensor::<1>::ones([4], &Device::default());
            let calls = || results.extend((0..10).map(|_| step.call(ones.clone()).unwrap()));
            thread::scope(|scope| drop(scope.spawn(calls)));
        }
        results.into_iter().zip(1..).for_each(|(total, n)| assert_eq!(values(total), ramp_on_host(n, |it| it)));
        assert_eq!((step.replays(), step.recordings(), step.graphs()), (27, 3, 1));
    });
}

#[test]
fn a_call_inside_another_becomes_a_part_of_its_graph() {
    installed(FORCED, || {
        let weight = ramp(3);
        let inner = Mutex::new(Replay::new(|x: Tensor<1>| x + weight.clone()));
        assert_adds(&mut inner.lock().unwrap(), 3);
        let mut outer = Replay::new(|x: Tensor<1>| inner.lock().unwrap().call(x).unwrap() + 1);
        (0..2).for_each(|_| assert_adds(&mut outer, 4));
        assert_eq!(outer.recordings(), 1);
    });
}
