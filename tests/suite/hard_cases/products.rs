//! Products under pinned plans and in odd layouts, against f64 on the host.

use burn::prelude::*;
use burn::tensor::DType;
use burn_std::Metadata;
use burn_tile::{Error, ops};
use cubecl::launched::LaunchedKernels;

use crate::process::{FORCED, TUNED, installed};
use crate::reference::Host;
use crate::support::{DIRECT, STAGED, assert_on_tiles, kernels, plan, reinterpret, with_every_merge};

fn check<const D: usize>(lhs: [usize; D], rhs: [usize; D]) {
    let (lhs, rhs) = (Host::integers(lhs, 1), Host::integers(rhs, 2));
    lhs.matmul(&rhs).assert_is(lhs.upload().matmul(rhs.upload()));
}

#[test]
fn an_empty_k_gives_zeros() {
    installed(FORCED, || {
        // Recycled memory holds sevens, which a missing write would show.
        Host::from_fn([4, 4], |_| 7.0).assert_is(Host::from_fn([4, 4], |_| 7.0).upload());
        check([4, 0], [0, 4]);
        let (lhs, rhs) = (Host::integers([4, 0], 1).upload(), Host::integers([0, 4], 1).upload());
        Host::from_fn([4, 4], |_| 1.0).assert_is(lhs.matmul(rhs) + 1.0);
        assert_on_tiles(2);
    });
}

#[test]
fn an_empty_m_n_or_batch_gives_an_empty_tensor() {
    installed(FORCED, || {
        check([0, 5], [5, 4]);
        check([4, 5], [5, 0]);
        check([0, 2, 3], [1, 3, 4]);
        check([0, 2, 3], [0, 3, 4]);
        Device::default().sync().unwrap();
        assert_on_tiles(4);
    });
}

#[test]
fn all_four_layouts_match_the_host() {
    installed(FORCED, || {
        for [m, n, k] in [[3, 2, 2], [37, 53, 71], [32, 64, 128]] {
            let (lhs, rhs) = (Host::integers([m, k], 1), Host::integers([k, n], 2));
            for layout in 0..4 {
                let product = lhs
                    .upload_laid_out(layout & 1 > 0, DType::F32)
                    .matmul(rhs.upload_laid_out(layout & 2 > 0, DType::F32));
                lhs.matmul(&rhs).assert_is(product);
            }
        }
        assert_on_tiles(12);
    });
}

#[test]
fn a_vector_on_the_right_stays_readable() {
    installed(FORCED, || {
        let (lhs, rhs) = (Host::integers([4, 3], 1), Host::integers([3, 1], 2));
        let y = lhs.upload().matmul(rhs.upload());
        lhs.matmul(&rhs).map(|_, value| 2.0 * value).assert_is(y.clone() + y.clone());
        lhs.matmul(&rhs).assert_is(y);
        assert_on_tiles(1);
    });
}

#[test]
fn an_odd_number_of_stages_reads_nothing_past_k() {
    installed(FORCED, || {
        let (lhs, rhs) = (Host::integers([4096, 104], 1), Host::integers([104, 208], 2));
        // Rows of NaN follow the operand in its buffer.
        let padded = Host::from_fn([128 * 208], |index| rhs.values.get(index).copied().unwrap_or(f64::NAN));
        let right: Tensor<2> = reinterpret(padded.upload(), |it| *it.meta = Metadata::new([104, 208], [208, 1]));
        let expected = lhs.matmul(&rhs);
        expected.assert_is(lhs.upload().matmul(right.clone()));
        for kernel in [STAGED, "m2x4x2 n1x2x4 k1x1x16 v4 fma staged:2"] {
            expected.assert_is(ops::matmul_with(lhs.upload(), right.clone(), plan(kernel, "whole")).unwrap());
        }
        assert_on_tiles(3);
    });
}

#[test]
fn loads_that_a_whole_plane_shares_stop_at_k() {
    installed(FORCED, || {
        // With rows this far apart, one step too many leaves the device's memory altogether.
        const PITCH: usize = 3 << 20;
        for k in [8, 5] {
            let lhs = Host::integers([32, k], 1);
            let spread = Tensor::<1>::ones([k * PITCH], &Device::default());
            let rhs: Tensor<2> = reinterpret(spread, |it| *it.meta = Metadata::new([k, 8], [PITCH, 1]));
            let product = ops::matmul_with(lhs.upload(), rhs, plan("m1x8x1 n1x1x8 k1x1x8 v4 fma direct", "whole"));
            lhs.matmul(&Host::from_fn([k, 8], |_| 1.0)).assert_is(product.unwrap());
        }
        assert_on_tiles(2);
    });
}

#[test]
fn a_plan_tuned_on_aligned_rows_serves_its_unaligned_neighbour() {
    installed(TUNED, || {
        check([256, 64], [64, 16]);
        check([256, 64], [64, 13]);
        assert_on_tiles(2);
        let report = burn_tile::report();
        assert_eq!(report.rows()[0].plan, report.rows()[1].plan);
    });
}

#[test]
fn more_batches_than_a_grid_side_launch() {
    installed(FORCED, || {
        check([300, 300, 4, 5], [300, 300, 5, 6]);
        assert_on_tiles(1);
    });
}

#[test]
fn broadcast_weights_are_read_once_for_all_rows() {
    installed(FORCED, || {
        let (lhs, rhs) = (Host::integers([16, 1, 40], 1), Host::integers([1, 40, 24], 2));
        lhs.matmul(&rhs).assert_is(lhs.upload().matmul(rhs.upload()));
        lhs.matmul(&rhs).assert_is(ops::matmul(lhs.upload(), rhs.upload()));
        assert_on_tiles(2);
        assert!(burn_tile::report().rows().iter().all(|row| row.problem == "matmul f32 16x24x40 NN"));
    });
}

#[test]
fn batches_broadcast_from_either_side() {
    installed(FORCED, || {
        check([2, 1, 5, 7], [1, 3, 7, 6]);
        check([1, 3, 5, 7], [2, 1, 7, 6]);
        check([1, 1, 5, 7], [2, 3, 7, 6]);
        // Heads that interleave in memory, as attention's do, against weights that ignore them.
        let (lhs, rhs) = (Host::integers([2, 5, 3, 8], 1), Host::integers([1, 1, 8, 6], 2));
        let heads = lhs.upload().swap_dims(1, 2);
        Host::read(heads.clone()).matmul(&rhs).assert_is(heads.matmul(rhs.upload()));
        assert_on_tiles(4);
    });
}

#[test]
fn a_large_square_fits_the_device() {
    installed(FORCED, || {
        check([512, 512], [512, 512]);
        assert_on_tiles(1);
    });
}

#[test]
fn the_padding_of_pitched_rows_is_not_summed() {
    installed(FORCED, || {
        let pitched = |host: &Host<2>| -> Tensor<2> {
            let rows = host.shape[0];
            let cell =
                |index: usize| if index % 32 < 29 { host.values[index / 32 * 29 + index % 32] } else { f64::NAN };
            reinterpret(Host::from_fn([rows * 32], cell).upload(), |it| *it.meta = Metadata::new([rows, 29], [32, 1]))
        };
        let square = Host::integers([29, 29], 1);
        let mut count = 0;
        for plan in kernels().iter().flat_map(|kernel| with_every_merge(kernel, 3)) {
            let (plain, swapped) = (pitched(&square), pitched(&square.transposed()).transpose());
            square.matmul(&square).assert_is(ops::matmul_with(plain.clone(), plain, plan).unwrap());
            square.matmul(&square).assert_is(ops::matmul_with(swapped.clone(), swapped, plan).unwrap());
            count += 2;
        }
        assert_on_tiles(count);
    });
}

#[test]
fn slices_and_expansions_are_read_in_place() {
    installed(FORCED, || {
        let (whole, rhs) = (Host::integers([80, 64], 1).upload(), Host::integers([29, 12], 2));
        let row = Host::integers([1, 29], 3).upload();
        for lhs in [whole.clone().slice(s![16..50, 0..29]), whole.slice(s![3..9, 5..34]), row.expand([6, 29])] {
            Host::read(lhs.clone() + 0.0).matmul(&rhs).assert_is(lhs.matmul(rhs.upload()));
        }
        assert_on_tiles(3);
    });
}

#[test]
fn more_splits_than_steps_add_nothing() {
    installed(FORCED, || {
        let (lhs, rhs) = (Host::integers([9, 21], 1), Host::integers([21, 35], 2));
        let plans: Vec<_> = kernels().iter().flat_map(|kernel| with_every_merge(kernel, 1000)).collect();
        for plan in &plans {
            lhs.matmul(&rhs).assert_is(ops::matmul_with(lhs.upload(), rhs.upload(), *plan).unwrap());
        }
        assert_on_tiles(plans.len());
    });
}

#[test]
fn the_call_that_is_tuned_adds_once() {
    installed(TUNED, || {
        let (lhs, rhs, target) =
            (Host::integers([4, 30_000], 1), Host::integers([30_000, 8], 2), Host::integers([4, 8], 3));
        let expected = lhs.matmul(&rhs).map(|index, value| value + target.values[index]);
        expected.assert_is(ops::matmul_accumulate(target.upload(), lhs.upload(), rhs.upload()).unwrap());
        check([6, 20_000], [20_000, 8]);
        assert_on_tiles(2);
        assert!(burn_tile::report().rows().iter().all(|row| row.source == Some(burn_tile::Source::Tuned)));
    });
}

#[test]
fn a_masked_edge_never_makes_nan_of_infinity() {
    installed(FORCED, || {
        let (mut lhs, mut rhs) = (Host::from_fn([7, 13], |_| 1.0), Host::from_fn([13, 9], |_| 2.0));
        // Masked loads repeat the first term, and clamped ones the last row and column.
        (lhs.values[0], lhs.values[6 * 13 + 12], lhs.values[3 * 13 + 5]) = (f64::INFINITY, f64::NEG_INFINITY, f64::NAN);
        rhs.values[8] = f64::INFINITY;
        let expected = lhs.matmul(&rhs);
        assert!(expected.values[0].is_infinite() && expected.values[9].is_finite());
        let plans: Vec<_> = kernels().iter().flat_map(|kernel| with_every_merge(kernel, 2)).collect();
        for plan in &plans {
            expected.assert_is(ops::matmul_with(lhs.upload(), rhs.upload(), *plan).unwrap());
        }
        assert_on_tiles(plans.len());
    });
}

#[test]
fn threads_share_no_scratch() {
    installed(FORCED, || {
        let plans = with_every_merge(DIRECT, 7);
        std::thread::scope(|scope| {
            for (seed, plans) in (0..8).zip(std::iter::repeat(&plans)) {
                scope.spawn(move || {
                    let (lhs, rhs) =
                        (Host::integers([5 + seed as usize, 800], seed), Host::integers([800, 40], 9 + seed));
                    let expected = lhs.matmul(&rhs);
                    for plan in plans.iter().cycle().take(40) {
                        expected.assert_is(ops::matmul_with(lhs.upload(), rhs.upload(), *plan).unwrap());
                    }
                });
            }
        });
        assert_on_tiles(8 * 40);
    });
}

#[test]
fn more_than_two_to_the_32_elements_are_right_or_refused() {
    installed(FORCED, || {
        let one = Host::from_fn([1, 1], |_| 1.0).upload();
        let product = ops::matmul(one.clone().expand([66_000, 66_000]), one.clone().expand([66_000, 1]));
        Host::from_fn([66_000, 1], |_| 66_000.0).assert_is(product);
        assert_on_tiles(1);

        let long = (1usize << 32) + 8;
        match ops::try_matmul(one.clone().expand([1, long]), one.expand([long, 1])) {
            Err(error @ Error::TooLarge { .. }) => {
                assert!(error.to_string().contains("4294967304 elements"), "{error}")
            }
            other => panic!("expected a refusal, and got {:?}", other.map(|it| it.dims())),
        }
    });
}

#[test]
fn drifting_lengths_compile_nothing_new() {
    installed(FORCED, || {
        let compiled = |lengths: std::ops::Range<usize>| {
            let launched = LaunchedKernels::new();
            for length in lengths {
                check([length, 64], [64, 32]);
                check([16, length], [length, 32]);
            }
            launched.finish()
        };
        // Four lengths show every alignment of a row.
        let (first, rest) = (compiled(97..101), compiled(101..129));
        assert!(!rest.is_empty() && rest.is_subset(&first));
        assert_on_tiles(64);
    });
}
