//! The cache of keys and values.

use burn::prelude::*;
use burn_tile::ops::KvCache;
use cubecl::launched::LaunchedKernels;

use super::{CAUSAL, decomposed, noise};
use crate::process::{FORCED, installed, isolated};
use crate::reference::Host;
use crate::support::{calls_on_tiles, peak_bytes};

/// Two prompts of 9 and 4 tokens, and then three more tokens of each, beside each whole text alone.
pub fn assert_decodes_ragged_prompts(device: &Device) {
    let texts = |device: &Device| {
        [noise([2, 4, 12, 8], 1, device), noise([2, 2, 12, 8], 2, device), noise([2, 2, 12, 4], 3, device)]
    };
    let (whole, mut cache) = (decomposed(texts(&Device::flex()), None, None, CAUSAL), KvCache::new(12));
    let tolerance = if crate::support::multiplies_in_tf32() { 1e-2 } else { 1e-5 };
    let [query, key, value] = texts(device).map(|it| it.narrow(2, 0, 9));
    cache.append_ragged(key, value, &[9, 4]).unwrap();
    let prompts = cache.attend(query, CAUSAL).unwrap();
    for (nth, length) in [(0, 9), (1, 4)] {
        let own = |it: &Tensor<4>| it.clone().slice(s![nth..nth + 1, .., ..length]);
        Host::read(own(&whole)).assert_near(own(&prompts), tolerance);
    }
    for step in 0..3 {
        let next = |it: Tensor<4>| {
            Tensor::cat(
                [(0, 9), (1, 4)].map(|(nth, at)| it.clone().narrow(0, nth, 1).narrow(2, at + step, 1)).into(),
                0,
            )
        };
        let [query, key, value] = texts(device).map(next);
        cache.append(key, value).unwrap();
        Host::read(next(whole.clone())).assert_near(cache.attend(query, CAUSAL).unwrap(), tolerance);
    }
    assert_eq!(cache.lengths(), [12, 7]);
}

#[test]
fn each_sequence_has_its_own_length_on_any_backend() {
    isolated(FORCED, || {
        [Device::default(), Device::flex()].iter().for_each(assert_decodes_ragged_prompts);
        assert_eq!(calls_on_tiles("attention"), 4);
    });
}

#[test]
fn it_grows_in_place_and_compiles_nothing_and_a_clone_keeps_what_it_held() {
    installed(FORCED, || {
        let token = |value: usize| Host::from_fn([1, 2, 1, 8], |_| value as f64).upload();
        let mut cache = KvCache::new(4096);
        let mut kernels = |values: std::ops::Range<usize>| {
            let launched = LaunchedKernels::new();
            let ((), bytes) = peak_bytes(|| {
                for value in values {
                    cache.append(token(0), token(value)).unwrap();
                    Host::from_fn([1, 2, 1, 8], |_| value as f64 / 2.0)
                        .assert_near(cache.attend(token(1), CAUSAL).unwrap(), 0.1);
                }
            });
            (launched.finish(), bytes)
        };
        let ((first, whole), (rest, more)) = (kernels(0..1), kernels(1..300));
        assert!(!rest.is_empty() && rest.is_subset(&first) && more < whole / 8, "{more} bytes after {whole}");

        let fork = cache.clone();
        cache.truncate(&[0]).unwrap();
        cache.append(token(0), token(1000)).unwrap();
        for (cache, mean) in [(cache, 1000.0), (fork, 149.5)] {
            Host::from_fn([1, 2, 1, 8], |_| mean).assert_near(cache.attend(token(1), CAUSAL).unwrap(), 0.1);
        }
    });
}

#[test]
fn what_it_refuses_leaves_it_as_it_was() {
    isolated(FORCED, || {
        let (mut cache, ones) = (KvCache::new(3), |shape| Tensor::<4>::ones(shape, &Device::default()));
        assert!(
            cache.attend(ones([1, 1, 1, 4]), CAUSAL).unwrap_err().to_string().contains("nothing has been appended")
        );
        cache.append(ones([1, 1, 2, 4]), ones([1, 1, 2, 4])).unwrap();
        let refusals = [
            (cache.append(ones([1, 1, 2, 4]), ones([1, 1, 2, 4])), "no room for 2 more, in a cache of 3"),
            (cache.append(ones([1, 2, 1, 4]), ones([1, 2, 1, 4])), "[1, 2, 1, 4]"),
            (cache.append(ones([1, 1, 1, 4]).cast(burn::tensor::DType::F16), ones([1, 1, 1, 4])), "types differ"),
            (cache.append_ragged(ones([1, 1, 1, 4]), ones([1, 1, 1, 4]), &[2]), "the counts are [2]"),
            (cache.truncate(&[0, 0]), "for 1 sequences"),
        ];
        for (refusal, words) in refusals {
            assert!(refusal.clone().unwrap_err().to_string().contains(words), "{refusal:?}");
        }
        assert_eq!(cache.lengths(), [2]);
        Host::from_fn([1, 1, 1, 4], |_| 1.0).assert_near(cache.attend(ones([1, 1, 1, 4]), CAUSAL).unwrap(), 1e-3);
    });
}
