use burn::nn::RotaryEncodingConfig;
use burn::prelude::*;
use burn::tensor::DType;
use burn_tile::ops::{self, Pairing};

use super::{kernels_of, one};
use crate::process::{FORCED, installed, isolated};
use crate::reference::Host;
use crate::support::{calls_on_tiles, launches};
use crate::twin::{assert_agree, dtypes, flat, noise};

fn halves(x: &Tensor<4>, cut: usize) -> [Tensor<4>; 2] {
    [x.clone().slice_dim(3, ..cut), x.clone().slice_dim(3, cut..)]
}

fn by_halves(x: Tensor<4>, cos: Tensor<4>, sin: Tensor<4>) -> Tensor<4> {
    let [first, second] = halves(&x, x.dims()[3] / 2);
    drop(x);
    Tensor::cat(vec![first.clone() * cos.clone() - second.clone() * sin.clone(), second * cos + first * sin], 3)
}

#[test]
fn both_ways_to_write_rotate_half_are_one_launch() {
    installed(FORCED, || {
        for (dtype, size) in dtypes().into_iter().flat_map(|it| [(it, 32), (it, 6)]) {
            let shapes = |angles: usize| [[2, 5, 3, size], [1, 1, 5, angles], [1, 1, 5, angles]];
            let rotated = kernels_of("rotate-half", &shapes(size), dtype, &|it| {
                let x = it[0].clone().swap_dims(1, 2);
                let along = x.clone() * it[1].clone();
                let [first, second] = halves(&x, size / 2);
                one(along + Tensor::cat(vec![-second, first], 3) * it[2].clone())
            });
            let joined = kernels_of("halves", &shapes(size / 2), dtype, &|it| {
                one(by_halves(it[0].clone().swap_dims(1, 2), it[1].clone(), it[2].clone()))
            });
            assert_eq!([rotated.len(), joined.len()], [1, 1], "{rotated:?} {joined:?}");
        }
        assert_eq!(calls_on_tiles("rotary"), 8 * dtypes().len());
    });
}

#[test]
fn interleaved_pairs_are_one_launch() {
    installed(FORCED, || {
        let every_other = |x: &Tensor<4>| [s![..;2], s![1..;2]].map(|it| x.clone().slice_dim(3, it));
        for dtype in dtypes() {
            let stacked = kernels_of("stacked", &[[2, 3, 5, 8], [1, 1, 5, 4], [1, 1, 5, 4]], dtype, &|it| {
                let ([even, odd], cos, sin) = (every_other(&it[0]), it[1].clone(), it[2].clone());
                let parts = vec![even.clone() * cos.clone() - odd.clone() * sin.clone(), odd * cos + even * sin];
                one(Tensor::stack::<5>(parts, 4))
            });
            let rotated = kernels_of("GPT-J", &[[2, 3, 5, 8], [1, 1, 5, 8], [1, 1, 5, 8]], dtype, &|it| {
                let [even, odd] = every_other(&it[0]);
                let turned = Tensor::stack::<5>(vec![-odd, even], 4).flatten::<4>(3, 4);
                one(it[0].clone() * it[1].clone() + turned * it[2].clone())
            });
            assert_eq!([stacked.len(), rotated.len()], [1, 1], "{stacked:?} {rotated:?}");
        }
        assert_eq!(calls_on_tiles("rotary"), 4 * dtypes().len());
    });
}

#[test]
fn features_that_are_not_turned_are_copied_by_the_same_launch() {
    installed(FORCED, || {
        // The last size is no multiple of the four pairs, so Burn joins its two parts.
        for (size, is_interleaved, most) in [(32, false, 1), (20, false, 1), (16, true, 1), (11, false, 4)] {
            let kernels = kernels_of("partial", &[[2, 3, 5, size], [1, 1, 5, 4], [1, 1, 5, 4]], DType::F32, &|it| {
                let ([turning, rest], cos, sin) = (halves(&it[0], 8), it[1].clone(), it[2].clone());
                let turned = if is_interleaved {
                    let [even, odd] = [turning.clone().slice_dim(3, s![..;2]), turning.slice_dim(3, s![1..;2])];
                    let parts = vec![even.clone() * cos.clone() - odd.clone() * sin.clone(), odd * cos + even * sin];
                    Tensor::stack::<5>(parts, 4).flatten(3, 4)
                } else {
                    by_halves(turning, cos, sin)
                };
                one(Tensor::cat(vec![turned, rest], 3))
            });
            assert!(kernels.len() <= most, "{size}: {kernels:?}");
        }
        assert_eq!(calls_on_tiles("rotary"), 8);
    });
}

#[test]
fn burns_encoding_is_one_launch_with_no_product() {
    installed(FORCED, || {
        for (batch, positions, start) in [(2, 5, 0), (1, 1, 7), (2, 1, 3)] {
            let x = Host::noise([batch, positions, 3, 64], DType::F32, 1);
            let [stock, on_host] =
                [Device::default(), Device::flex()].map(|it| RotaryEncodingConfig::new(16, 64).init(&it));
            let expected = Host::read(on_host.apply(x.upload_as(DType::F32, &Device::flex()).swap_dims(1, 2), start));
            let (x, fused) = (x.upload().swap_dims(1, 2), burn_tile::nn::RotaryEncoding::from(stock.clone()));
            let (turned, kernels) = launches(|| stock.apply(x.clone(), start));
            expected.assert_near(turned, 1e-4);
            assert_eq!(kernels.len(), 1, "{kernels:?}");
            expected.assert_near(fused.apply(x, start), 1e-4);
        }
        assert_eq!(["rotary", "matmul", "sum"].map(calls_on_tiles), [6, 0, 0]);
    });
}

#[test]
fn near_misses_keep_their_own_meaning() {
    installed(FORCED, || {
        type Miss = fn(Tensor<4>) -> Vec<Tensor<4>>;
        let misses: [Miss; 4] = [
            |x| halves(&x, 3).into_iter().rev().collect(),
            |x| vec![x.clone().slice_dim(3, 2..6), x.slice_dim(3, ..4)],
            |x| vec![x.clone().slice_dim(3, s![1..;2]), x.slice_dim(3, s![..;2])],
            |x| vec![x.clone().slice(s![.., ..;-1, .., 4..]), x.slice_dim(3, ..4)],
        ];
        for miss in misses {
            kernels_of("miss", &[[2, 3, 5, 8]], DType::F32, &|it| {
                one(Tensor::cat(miss(it[0].clone()), 3) * it[0].clone())
            });
        }
        // Burn's chain, on groups of three.
        kernels_of("triples", &[[1, 1, 4, 6], [1, 1, 3, 6], [1, 4, 4, 3]], DType::F32, &|it| {
            one((it[0].clone().reshape([1, 4, 2, 3]).matmul(it[1].clone()).reshape([1, 4, 4, 3]) * it[2].clone())
                .sum_dim(3))
        });
        // The same on pairs, but summed in longer or shorter rows.
        for terms in [16, 1] {
            kernels_of("rows", &[[1, 4, 8], [1, 2, 4], [4, 8, 2]], DType::F32, &|it| {
                let mixed = it[0].clone().reshape([1, 16, 2]).matmul(it[1].clone()).reshape([4, 8, 2]);
                one((mixed * it[2].clone()).reshape([64 / terms, terms]).sum_dim(1))
            });
        }
        assert_eq!(calls_on_tiles("rotary"), 0, "{}", burn_tile::report());
    });
}

#[test]
fn the_op_has_its_gradient_and_names_tables_that_do_not_fit() {
    isolated(FORCED, || {
        for (dtype, pairing) in dtypes().into_iter().flat_map(|it| [(it, Pairing::Halves), (it, Pairing::Neighbours)]) {
            let tables = |x: &Tensor<1>| {
                [2, 3].map(|seed| Host::noise([1, 1, 5, 8], dtype, seed).upload_as(x.dtype(), &x.device()))
            };
            let ours = |it: &[Tensor<1>]| {
                let [cos, sin] = tables(&it[0]);
                flat(ops::rotary(it[0].clone().reshape([2, 3, 5, 16]), cos, sin, pairing).unwrap())
            };
            let stock = |it: &[Tensor<1>]| {
                let ([cos, sin], x) = (tables(&it[0]), it[0].clone());
                match pairing {
                    Pairing::Halves => flat(by_halves(x.reshape([2, 3, 5, 16]), cos, sin)),
                    Pairing::Neighbours => {
                        let apart = x.reshape([30, 8, 2]).transpose().reshape([2, 3, 5, 16]);
                        flat(by_halves(apart, cos, sin).reshape([30, 2, 8]).transpose())
                    }
                }
            };
            let leaves = [noise(480, dtype, 1)];
            assert_agree("rotary", &leaves, dtype, &ours, &stock);
            assert_agree("composed", &leaves, dtype, &stock, &ours);
        }
        assert_eq!(["rotary", "rotary-backward"].map(calls_on_tiles), [2 * dtypes().len(); 2]);
        let ones = |shape| Tensor::<2>::ones(shape, &Device::default());
        for (table, cause) in [([3, 8], "an angle for each two"), ([2, 4], "does not broadcast")] {
            let error = ops::rotary(ones([3, 8]), ones(table), ones(table), Pairing::Halves).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
        assert_eq!(
            ops::rotary(ones([0, 8]), ones([1, 4]), ones([1, 4]), Pairing::Halves).unwrap().into_data().num_elements(),
            0
        );
    });
}
