//! The state that a call owns.

use burn::prelude::*;
use burn_tile::Replay;
use burn_tile::ops::KvCache;

use super::{ramp, ramp_on_host, values};
use crate::process::{FORCED, installed};
use crate::support::launches;

/// Past the first two audits.
const CALLS: usize = 40;

#[test]
fn each_call_updates_the_state_once() {
    installed(FORCED, || {
        // The first is written in place, the second anew, the third never, and the last becomes the input.
        let mut step = Replay::with_state([0, 0, 9, 0].map(ramp), |state: &mut [Tensor<1>; 4], x: Tensor<1>| {
            let before = state[1].clone();
            state[0].inplace(|it| it + x.clone());
            state[1] = before.clone() + state[2].clone();
            (state[0].clone(), before, std::mem::replace(&mut state[3], x))
        });
        let results: Vec<_> = (0..CALLS).map(|n| step.call(ramp(n + 1)).unwrap()).collect();
        for (n, (total, before, last_input)) in results.into_iter().enumerate() {
            assert_eq!(values(total), ramp_on_host(0, |it| (0..=n + 1).map(|k| k as f32 + it).sum()));
            assert_eq!(values(before), ramp_on_host(0, |it| it + n as f32 * (it + 9.0)));
            assert_eq!(values(last_input), ramp_on_host(n, |it| it));
        }
        assert_eq!((step.replays(), step.recordings()), (CALLS as u64 - 3, 1));
    });
}

#[test]
fn tensors_of_the_state_may_trade_places_or_share_memory() {
    installed(FORCED, || {
        let shared = ramp(7);
        let state = vec![shared.clone(), shared.clone(), ramp(0), ramp(1), ramp(2)];
        let mut step = Replay::with_state(state, |state: &mut Vec<Tensor<1>>, x: Tensor<1>| {
            state[0].inplace(|it| it + x);
            state[1] = state[0].clone();
            state[2..].rotate_left(1);
        });
        for n in 1..=CALLS {
            step.call(Tensor::ones([4], &Device::default())).unwrap();
            let expected = [7 + n, 7 + n, n % 3, (n + 1) % 3, (n + 2) % 3].map(|it| ramp_on_host(it, |it| it));
            assert_eq!(step.state().iter().cloned().map(values).collect::<Vec<_>>(), expected);
        }
        assert_eq!((values(shared), step.recordings()), (ramp_on_host(7, |it| it), 1));
        assert!(step.replays() > 30);
    });
}

#[test]
fn a_tensor_cloned_from_the_state_keeps_its_values() {
    installed(FORCED, || {
        let mut step = Replay::with_state([ramp(0), ramp(0)], |[first, second]: &mut [Tensor<1>; 2], ()| {
            first.inplace(|it| it + 1);
            *second = first.clone() + 0;
        });
        let mut kept = Vec::new();
        for n in 1..=CALLS {
            step.call(()).unwrap();
            let state = step.state();
            // One is a clone, and the other a view that is still in the queue.
            kept.extend((n % 20 == 10).then(|| (n, state[0].clone().reshape([2, 2]))));
            kept.extend((n == 20).then(|| (n, state[1].clone().unsqueeze())));
        }
        kept.into_iter().for_each(|(n, tensor)| assert_eq!(values(tensor), ramp_on_host(n, |it| it)));
        assert!(step.replays() > 30);
        assert_eq!(step.into_state().map(values), [(); 2].map(|()| ramp_on_host(CALLS, |it| it)));
    });
}

#[test]
fn graphs_of_several_shapes_share_one_state() {
    installed(FORCED, || {
        let mut step = Replay::with_state(vec![ramp(0); 70], |state: &mut Vec<Tensor<1>>, x: Tensor<1>| {
            let (total, kept) = (x.sum(), state[1].clone());
            state[0].inplace(|it| it + total.clone());
            state[1] = kept.clone() + total;
            kept
        });
        let mut total = 0;
        for length in [2, 3].repeat(6).into_iter().chain([5, 2, 3]) {
            let before = step.call(Tensor::ones([length], &Device::default())).unwrap();
            assert_eq!(values(before), ramp_on_host(total, |it| it));
            total += length;
        }
        assert_eq!((step.replays(), step.recordings()), (12, 2));
        assert_eq!(values(step.into_state().remove(0)), ramp_on_host(total, |it| it));
    });
}

#[test]
fn the_program_may_change_the_state() {
    #[derive(Clone)]
    struct Scaled {
        total: Tensor<1>,
        /// It is not visited, so only a run of the closure shows that it has changed.
        factor: f32,
    }
    impl burn_tile::replay::Tensors for Scaled {
        fn visit_tensors(&mut self, visitor: &mut burn_tile::replay::Visitor<'_>) {
            self.total.visit_tensors(visitor);
        }
    }
    installed(FORCED, || {
        let mut step = Replay::with_state(Scaled { total: ramp(0), factor: 1.0 }, |state: &mut Scaled, ()| {
            let before = state.total.clone();
            state.total = before.clone() + state.factor;
            before
        });
        for (start, factor, recordings) in [(0, 1, 1), (50, 1, 1), (100, 2, 2)] {
            *step.state_mut() = Scaled { total: ramp(start), factor: factor as f32 };
            (0..12).for_each(|n| assert_eq!(values(step.call(()).unwrap()), ramp_on_host(start + n * factor, |it| it)));
            assert_eq!(step.recordings(), recordings);
        }
        assert!(step.replays() >= 30);
    });
}

#[test]
fn a_state_that_grows_or_counts_on_the_host_just_runs() {
    installed(FORCED, || {
        let mut grows =
            Replay::with_state(ramp(0), |all: &mut Tensor<1>, x| *all = Tensor::cat(vec![all.clone(), x], 0));
        let mut counts = Replay::with_state(0, |count: &mut i32, x: Tensor<1>| {
            *count += 1;
            x * *count
        });
        for n in 1..5 {
            grows.call(ramp(4 * n)).unwrap();
            assert_eq!(values(counts.call(ramp(0)).unwrap()), ramp_on_host(0, |it| it * n as f32));
        }
        assert!(values(grows.into_state()).into_iter().eq((0..20).map(|it| it as f32)));
    });
}

#[test]
fn a_cache_of_keys_and_values_is_written_in_place() {
    installed(FORCED, || {
        let device = Device::default();
        let token = |value: i32| Tensor::<4>::full([1, 1, 1, 8], value, &device);
        let mut cache = KvCache::new(32);
        cache.append(token(0), token(0)).unwrap();
        let mut step = Replay::with_state(cache, |cache: &mut KvCache, (position, value)| {
            cache.attend_at(position, [token(0), token(0), value], Default::default())
        });
        for position in 1..24 {
            let inputs = (Tensor::<1, Int>::from_data([position], &device), token(2 * position));
            let (mean, kernels) = launches(|| step.call(inputs).unwrap().unwrap());
            assert!(values(mean).iter().all(|it| (it - position as f32).abs() < 2e-2));
            // A replay launches only the copies of its two inputs and its result.
            assert!(!(3..17).contains(&position) || kernels.len() == 3, "{kernels:#?}");
        }
        assert_eq!((step.replays(), step.recordings()), (21, 1));
    });
}
