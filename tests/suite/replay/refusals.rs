//! Closures that no graph can stand for.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use burn::prelude::*;
use burn::tensor::Distribution;
use burn_tile::{Error, Replay, ops};

use super::{ramp, ramp_on_host, values};
use crate::process::{FORCED, installed};
use crate::support::client;

/// The closure is also told how often it has run. Beside it, a state counts the calls in place.
fn counting<'a>(
    closure: impl Fn(Tensor<1>, usize) -> Tensor<1> + Send + Sync + 'a,
) -> Replay<'a, Tensor<1>, Tensor<1>, Tensor<1>> {
    let runs = AtomicUsize::new(0);
    Replay::with_state(ramp(0), move |count: &mut Tensor<1>, x| {
        count.inplace(|it| it + 1);
        closure(x, runs.fetch_add(1, Ordering::Relaxed))
    })
}

#[track_caller]
fn assert_refused(cause: &str, closure: impl Fn(Tensor<1>, usize) -> Tensor<1> + Send + Sync) {
    let mut step = counting(closure);
    step.call(ramp(0)).unwrap();
    let error = step.call(ramp(0)).expect_err(cause);
    assert!(matches!(error, Error::Replay { .. }) && error.to_string().contains(cause), "{error}");
    assert!(!client().is_capturing());
    assert_eq!(values(step.into_state()), ramp_on_host(1, |it| it));
}

#[test]
fn a_closure_that_differs_between_runs_is_refused() {
    installed(FORCED, || {
        assert_refused("other scalars or ranges to `mul-scalar`", |x, run| x * run as f32);
        assert_refused("other scalars or ranges to `slice`", |x, run| x.narrow(0, run % 2, 2));
        assert_refused(
            "ran `exp` as its operation 3, and then `abs`",
            |x, run| if run == 1 { x.exp() } else { x.abs() },
        );
        // The recorded run is the only one that differs.
        assert_refused("other scalars or ranges to `add-scalar`", |x, run| x + f32::from(run == 4));
        assert_refused("other tensors", |x, run| [x.clone() + 1, x + 2][run % 2].clone());
        let gamma = ramp(1);
        assert_refused("called a custom op as", |x, run| ops::rms_norm(x, gamma.clone(), run as f64 + 1.0));
        let weights = [ramp(0), ramp(1)];
        assert_refused("reads a tensor that changes", |x, run| x + weights[run % 2].clone());
    });
}

#[test]
fn what_a_graph_would_freeze_or_skip_is_refused() {
    installed(FORCED, || {
        let device = Device::default();
        assert_refused("draws random numbers", |x, _| x.random_like(Distribution::Default) + x);
        assert_refused("draws random numbers", |x, _| {
            x + Tensor::<1, Int>::random([4], Distribution::Uniform(0.0, 9.0), &device).float()
        });
        assert_refused("uploads a tensor", |x, _| x + ramp(1));
        let kept = Mutex::new(Vec::new());
        assert_refused("keeps one outside its state", |x, _| {
            kept.lock().unwrap().push(x.clone());
            x
        });
        assert_refused("reads a tensor", |x, _| std::thread::scope(|it| it.spawn(|| x + 1).join().unwrap()));
    });
}

#[test]
fn a_read_on_the_host_is_refused() {
    installed(FORCED, || {
        let on_host = "reads a tensor on the host";
        assert_refused(on_host, |x, _| x.clone() / x.max().into_scalar::<f32>());
        // These leave no mark in Burn's queue, so they fail only in the recorded run.
        assert_refused(on_host, |x, _| x.clone() * x.to_data().iter::<f32>().sum::<f32>());
        assert_refused("waits for the device", |x, _| x.device().sync().map(|()| x).unwrap());

        let mut step =
            counting(|x, _| x.mask_fill(Tensor::<1, Int>::arange(0..4, &Device::default()).bool(), f32::NAN));
        (0..4).for_each(|n| assert_eq!(values(step.call(ramp(n)).unwrap())[0], n as f32));
        assert_eq!(step.replays(), 3);
    });
}

#[test]
fn a_panic_in_the_warm_up_leaves_the_state_and_the_stream_as_they_were() {
    installed(FORCED, || {
        let mut step = counting(|x, run| if run == 2 { panic!("on purpose") } else { x * 2 });
        step.call(ramp(0)).unwrap();
        let payload = catch_unwind(AssertUnwindSafe(|| step.call(ramp(0)))).unwrap_err();
        assert_eq!(payload.downcast_ref(), Some(&"on purpose"));
        (0..3).for_each(|n| assert_eq!(values(step.call(ramp(n)).unwrap()), ramp_on_host(n, |it| 2.0 * it)));
        assert_eq!(step.replays(), 3);
        assert_eq!(values(step.into_state()), ramp_on_host(4, |it| it));
    });
}

#[test]
fn a_recording_that_the_device_fails_leaves_the_call_right() {
    installed(FORCED, || {
        // An allocation that no rehearsal made is forbidden while a graph records.
        let mut step = counting(|x, run| {
            drop((run == 4).then(|| client().empty(48 << 20)));
            x * 2
        });
        (0..6).for_each(|n| assert_eq!(values(step.call(ramp(n)).unwrap()), ramp_on_host(n, |it| 2.0 * it)));
        assert_eq!((step.replays(), step.recordings()), (3, 1));
        assert_eq!(values(step.into_state()), ramp_on_host(6, |it| it));
    });
}

#[test]
fn a_scalar_that_changes_after_the_recording_gives_an_error_at_the_next_audit() {
    installed(FORCED, || {
        let mut step = counting(|x, run| x * f32::from(run > 4));
        let failed = (0..20).map(|_| step.call(ramp(0))).position(|it| it.is_err());
        assert_eq!((failed, step.graphs()), (Some(17), 0));
    });
}
