use std::cell::RefCell;

use burn::prelude::*;
use burn::tensor::{DType, Graph, capture};
use burn_tile::ops::{self, KvCache};

use crate::process::{FORCED, installed};
use crate::reference::Host;
use crate::support::{launches, peak_bytes};
use crate::twin::dtypes;

const HELD: usize = 600;

fn position(nth: usize, dtype: DType, device: &Device) -> Tensor<4> {
    Host::integers([2, 3, 1, 8], nth as u64).upload_as(dtype, device)
}

#[test]
fn a_cat_copies_a_cache_only_now_and_then() {
    installed(FORCED, || {
        for dtype in dtypes() {
            let start = |device: &Device| Host::integers([2, 3, HELD, 8], 0).upload_as(dtype, device);
            let (mut cache, mut expected, mut copies) = (start(&Device::default()), start(&Device::flex()), 0);
            for nth in 1..=60 {
                let (new, kernels) = (position(nth, dtype, &Device::default()), &mut Vec::new());
                // A program either hands its cache over, or keeps it until the new one is there.
                (cache, *kernels) =
                    launches(|| Tensor::cat(vec![if nth % 2 == 0 { cache.clone() } else { cache }, new], 2));
                expected = Tensor::cat(vec![expected, position(nth, dtype, &Device::flex())], 2);
                copies += kernels.len() - 1;
            }
            assert_eq!(copies, 2);
            Host::read(expected.clone() * 2.0).assert_is(cache.clone() * 2.0);
            Host::read(expected.clone().flatten::<2>(1, 3)).assert_is(cache.clone().flatten(1, 3));
            Host::read(expected).assert_is(cache);
        }
    });
}

#[test]
fn two_continuations_of_one_cache_stay_apart() {
    installed(FORCED, || {
        let branches = |device: &Device| {
            let grow = |cache: Tensor<4>, nth| Tensor::cat(vec![cache, position(nth, DType::F32, device)], 2);
            let shared = (1..6).fold(position(0, DType::F32, device), grow);
            let (first, second) = (grow(shared.clone(), 7), grow(shared.clone(), 8));
            // A write in place must reach neither the other continuation nor their common part.
            [first + 1.0, grow(second, 9), grow(shared.clone().narrow(2, 0, 3), 10), shared]
                .map(Host::read)
                .map(|it| it.values)
        };
        assert_eq!(branches(&Device::default()), branches(&Device::flex()));
    });
}

#[test]
fn a_slice_assign_on_a_clone_and_its_filled_part_copy_nothing() {
    installed(FORCED, || {
        let step = |cache: &mut Tensor<4>, nth: usize| {
            let new = position(nth, DType::F32, &cache.device());
            *cache = cache.clone().slice_assign(s![.., .., nth..=nth], new);
            cache.clone().slice_dim(2, ..=nth)
        };
        let [mut cache, mut expected] =
            [Device::default(), Device::flex()].map(|it| Tensor::<4>::zeros([2, 3, HELD, 8], &it));
        for nth in 0..4 {
            let ((filled, kernels), bytes) = peak_bytes(|| launches(|| step(&mut cache, nth)));
            assert!(nth == 0 || (kernels.len() == 1 && bytes < 4 * 48 * HELD / 2), "{kernels:?} in {bytes} bytes");
            let whole = step(&mut expected, nth);
            Host::read(whole.clone().exp()).assert_near(filled.clone().exp(), 1e-3);
            Host::read(whole).assert_is(filled);
        }
        let kept = cache.clone();
        step(&mut cache, 4);
        Host::read(expected).assert_is(kept);
    });
}

#[test]
fn a_step_at_positions_on_the_device_attends_up_to_each() {
    installed(FORCED, || {
        for device in [Device::default(), Device::flex()] {
            let [keys, values, query, key, value] =
                [(6, 1), (6, 2), (1, 3), (1, 4), (1, 5)].map(|(positions, seed)| {
                    Host::noise([2, 1, positions, 8], DType::F32, seed).upload_as(DType::F32, &device)
                });
            let mut cache = KvCache::new(8);
            cache.append(keys.clone(), values.clone()).unwrap();
            let step = [query.clone(), key.clone(), value.clone()];
            for outside in [[-1, 8], [i32::MAX, i32::MIN]] {
                cache.attend_at(Tensor::from_data(outside, &device), step.clone(), Default::default()).unwrap();
            }
            let attended =
                cache.attend_at(Tensor::from_data([6, 2], &device), step.clone(), Default::default()).unwrap();
            for (nth, length) in [6, 2].into_iter().enumerate() {
                let own = |it: &Tensor<4>| it.clone().narrow(0, nth, 1);
                let [keys, values] = [(&keys, &key), (&values, &value)]
                    .map(|(old, new)| Tensor::cat(vec![own(old).narrow(2, 0, length), own(new)], 2));
                Host::read(ops::attention(own(&query), keys, values, None, None, Default::default()))
                    .assert_near(own(&attended), 1e-3);
            }
            assert!(cache.advance(3).is_err() && cache.advance(1).is_ok() && cache.lengths() == [7, 7]);
            let error = cache.attend_at(Tensor::from_data([1], &device), step, Default::default()).unwrap_err();
            assert!(error.to_string().contains("1 positions are given for 2 sequences"), "{error}");
        }
    });
}

fn grown(device: &Device) -> Tensor<4> {
    Tensor::cat(vec![Host::integers([2, 3, 4, 8], 0).upload_as(DType::F32, device), position(1, DType::F32, device)], 2)
}

fn grown_by(cache: &Tensor<4>, nth: usize) -> Tensor<4> {
    Tensor::cat(vec![cache.clone(), position(nth, DType::F32, &cache.device())], 2)
}

/// Replays after all that is queued, and reads the result.
fn replayed(graph: &mut Graph<Tensor<4>, impl FnMut() -> Tensor<4>>) -> Vec<f64> {
    let device = graph.output().device();
    assert_eq!(graph.is_hardware(), device != Device::flex());
    device.sync().unwrap();
    // SAFETY: what the closure reads outlives the graph, and only this thread uses it.
    Host::read(unsafe { graph.replay() }.clone()).values
}

#[test]
fn a_replay_writes_only_to_what_its_closure_made_or_changed() {
    type Program = fn(&Device) -> Vec<Vec<f64>>;
    let programs: [Program; 5] = [
        // An append in the graph, and another to the same cache.
        |device| {
            let (cache, new) = (grown(device), position(2, DType::F32, device));
            let mut graph = capture(device, || Tensor::cat(vec![cache.clone(), new.clone()], 2) * 2);
            let other = grown_by(&cache, 3);
            vec![replayed(&mut graph), Host::read(other).values]
        },
        // An append to the graph's result, which the next replay must leave as it is.
        |device| {
            let (cache, new) = (grown(device), RefCell::new(position(2, DType::F32, device)));
            let mut graph = capture(device, || Tensor::cat(vec![cache.clone(), new.borrow().clone()], 2));
            let (first, output) = (replayed(&mut graph), graph.output().clone());
            let longer = grown_by(&output, 3);
            new.borrow_mut().inplace(|it| it.slice_assign(s![..], position(4, DType::F32, device)));
            vec![first, replayed(&mut graph), Host::read(longer).values]
        },
        // A cache that the program refreshes in place, with continuations from before and after the capture.
        |device| {
            let cache = RefCell::new(grown(device));
            let earlier = grown_by(&cache.borrow(), 2);
            device.sync().unwrap();
            let mut graph = capture(device, || cache.borrow().clone() * 2);
            let later = grown_by(&cache.borrow(), 3);
            device.sync().unwrap();
            cache.borrow_mut().inplace(|it| it.slice_assign(s![.., .., ..1], position(4, DType::F32, device)));
            vec![replayed(&mut graph), Host::read(earlier).values, Host::read(later).values]
        },
        // A sum of single values and leading rows, which would otherwise lie in the graph's result.
        |device| {
            let values = |seed| Host::integers([1, 3, 1, 5], seed).upload_as(DType::F32, device);
            let input = RefCell::new(values(1));
            let mut graph = capture(device, || input.borrow().clone() * 2);
            let (first, output) = (replayed(&mut graph), graph.output().clone());
            let (sum, rows) = (output.clone().sum_dim(2), output.narrow(1, 0, 2));
            input.borrow_mut().inplace(|it| it.slice_assign(s![..], values(2)));
            vec![first, replayed(&mut graph), Host::read(sum).values, Host::read(rows).values]
        },
        // The same two of the graph's input, from before the capture.
        |device| {
            let values = |seed| Host::integers([1, 3, 1, 5], seed).upload_as(DType::F32, device);
            let input = RefCell::new(values(1));
            let (sum, rows) = (input.borrow().clone().sum_dim(2), input.borrow().clone().narrow(1, 0, 2));
            // Enough other views follow for the plugin to sort out which of them are still alive.
            (0..1100).for_each(|seed| drop(values(seed).sum_dim(2).into_data()));
            let mut graph = capture(device, || input.borrow().clone() * 2);
            input.borrow_mut().inplace(|it| it.slice_assign(s![..], values(2)));
            vec![replayed(&mut graph), Host::read(sum).values, Host::read(rows).values]
        },
    ];
    installed(&[], || {
        for (nth, program) in programs.iter().enumerate() {
            assert_eq!(program(&Device::default()), program(&Device::flex()), "program {nth}");
        }
    });
}

#[test]
fn data_that_was_read_from_one_continuation_outlasts_the_next() {
    installed(&[], || {
        let read_twice = |device: &Device| {
            let row = |nth| Host::integers([1, 8], nth).upload_as(DType::F32, device);
            let cache = Tensor::cat(vec![Host::integers([4, 8], 0).upload_as(DType::F32, device), row(1)], 0);
            let data = [2, 3].map(|nth| Tensor::cat(vec![cache.clone(), row(nth)], 0).into_data());
            data.map(|it| it.iter().collect::<Vec<f32>>())
        };
        assert_eq!(read_twice(&Device::default()), read_twice(&Device::flex()));
    });
}
