use burn::nn::attention::generate_autoregressive_mask;
use burn::prelude::*;

use crate::process::{FORCED, installed};
use crate::support::launches;

/// Compares it with Burn's CPU backend, and gives its kernels.
#[track_caller]
fn kernels_of<const D: usize, K: burn::tensor::kind::Basic>(
    build: impl Fn(&Device) -> Tensor<D, K>,
) -> Vec<&'static str> {
    let (ours, kernels) = launches(|| build(&Device::default()));
    let [ours, expected] = [ours, build(&Device::flex())].map(|it| it.into_data());
    assert_eq!(ours.iter::<i64>().collect::<Vec<_>>(), expected.iter::<i64>().collect::<Vec<_>>());
    kernels
}

#[track_caller]
fn assert_is_one_launch<const D: usize, K: burn::tensor::kind::Basic>(build: impl Fn(&Device) -> Tensor<D, K>) {
    let kernels = kernels_of(build);
    assert!(matches!(kernels[..], [only] if only.contains("fill_by_position")), "{kernels:?}");
}

#[test]
fn a_causal_mask_is_one_launch() {
    installed(FORCED, || {
        for ([rows, columns], offset) in [([7, 7], 0), ([1, 9], 8), ([5, 3], -1), ([130, 67], 2), ([1, 1], 0)] {
            assert_is_one_launch(|it| Tensor::<2, Bool>::tril_mask([rows, columns], offset, it));
            assert_is_one_launch(|it| Tensor::<4, Bool>::triu_mask([1, 1, rows, columns], offset, it));
        }
        assert_is_one_launch(|it| generate_autoregressive_mask(3, 6, it));
        assert_is_one_launch(|it| {
            let keys = Tensor::<1, Int>::arange(0..9, it).unsqueeze_dim::<2>(0);
            keys.greater(Tensor::<1, Int>::arange(5..9, it).unsqueeze_dim(1))
        });
    });
}

fn joined<T, R>(join: fn(T, T) -> R, (first, second): (T, T)) -> R {
    join(first, second)
}

#[test]
fn each_comparison_and_sum_has_burns_values() {
    installed(FORCED, || {
        type Positions = Tensor<2, Int>;
        let sides = |it: &Device| -> (Positions, Positions) {
            (Tensor::arange_step(-4..9, 3, it).reshape([5, 1]), Tensor::arange(0..4, it).reshape([1, 4]) * -2 + 5)
        };
        let comparisons: [fn(Positions, Positions) -> Tensor<2, Bool>; 10] = [
            Tensor::lower,
            Tensor::lower_equal,
            Tensor::greater,
            Tensor::greater_equal,
            Tensor::equal,
            |a, b| (a + b).lower_scalar(4),
            |a, b| (a + b).lower_equal_scalar(4),
            |a, b| (a - b).greater_scalar(-2),
            |a, b| (a - b).greater_equal_scalar(-2),
            |a, b| (a - b).equal_scalar(1),
        ];
        for compare in comparisons {
            assert_is_one_launch(|it| joined(compare, sides(it)));
        }
        assert_is_one_launch(|it| joined(Tensor::sub, sides(it)));
    });
}

#[test]
fn near_misses_keep_their_own_meaning() {
    installed(FORCED, || {
        let count = |it: &Device| Tensor::<1, Int>::arange(0..12, it);
        kernels_of(|it| count(it).cumsum(0));
        kernels_of(|it| count(it) * count(it));
        kernels_of(|it| (0..50).fold(count(it), |x, _| x.clone() * 2 - x));
        kernels_of(|it| count(it) * 150_000_000 - 7);
        kernels_of(|it| count(it).reshape([3, 4]).transpose() + 1);
        kernels_of(|it| {
            (count(it).reshape([3, 4]) + Tensor::<1, Int>::arange(0..4, it).unsqueeze()).reshape([4, 3]) - 1
        });
        kernels_of(|it| Tensor::<2, Int>::full([2, 3], 4, it).cumsum(1));
        kernels_of(|it| Tensor::<1, Int>::arange(3..3, it) + 1);
        kernels_of(|it| Tensor::<2, Bool>::diag_mask([4, 5], 1, it));
    });
}
