use burn::prelude::*;
use burn::tensor::DType;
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
