//! Each hard input on every family of kernels that it applies to.

use burn::prelude::*;
use burn::tensor::{DType, module, ops::ConvOptions};
use burn_std::Metadata;
use burn_tile::ops::{self, table::Terms};
use cubecl::launched::LaunchedKernels;

use crate::families;
use crate::process::{FORCED, TUNED, installed};
use crate::reference::Host;
use crate::support::{calls_on_tiles, client, peak_bytes, plans_of, reinterpret};
use crate::twin::{assert_agree, noise};

#[track_caller]
fn assert_all_tuned(least: usize) {
    let report = burn_tile::report();
    let sources: Vec<_> = report.rows().iter().filter_map(|row| row.source).collect();
    assert!(sources.len() >= least && sources.iter().all(|it| *it == burn_tile::Source::Tuned), "{report}");
}

#[test]
fn no_terms_give_the_bias_and_no_rows_give_nothing() {
    installed(FORCED, || {
        // Recycled memory holds NaN, which a missing write would show.
        drop(Host::from_fn([256], |_| f64::NAN).upload().into_data());
        for family in families::all() {
            let Terms::Sum(row) = family.terms else { continue };
            let result = (family.function)(Tensor::empty([4, 0], &Device::default()));
            Host::from_fn([4, row.len()], |at| row[at % row.len()]).assert_is(result);
        }
        // An empty weight is not packed.
        assert_eq!(["matmul", "conv", "weighted-gram", "sum"].map(calls_on_tiles), [3, 1, 1, 1]);
        for family in families::by_row() {
            let result = Host::read((family.function)(Tensor::empty([0, 5], &Device::default())));
            assert!(result.shape[0] == 0 && result.shape[1] > 0, "{}: {result:?}", family.name);
        }
    });
}

#[test]
fn pitched_and_transposed_rows_hide_their_padding() {
    installed(FORCED, || {
        let pitched = |host: &Host<2>| -> Tensor<2> {
            let [rows, columns] = host.shape;
            let cell = |at: usize| if at % 32 < columns { host.values[at / 32 * columns + at % 32] } else { f64::NAN };
            let stored = Host::from_fn([(rows + 8) * 32], |at| if at < rows * 32 { cell(at) } else { f64::NAN });
            reinterpret(stored.upload(), |it| *it.meta = Metadata::new([rows, columns], [32, 1]))
        };
        let x = Host::integers([7, 29], 1);
        for family in families::all() {
            family.assert_right(&x, pitched(&x));
            family.assert_right(&x, pitched(&x.transposed()).transpose());
        }
    });
}

#[test]
fn a_result_that_is_used_twice_stays_readable() {
    installed(FORCED, || {
        let x = Host::integers([4, 3], 1);
        for family in families::all() {
            let y = (family.function)(x.upload());
            family.assert_value(&x, (y.clone() + y.clone()) / 2.0);
            family.assert_value(&x, y);
            assert!(calls_on_tiles(family.name) > 0);
        }
    });
}

#[test]
fn a_bucket_serves_aligned_and_unaligned_lengths_and_compiles_nothing_new_as_they_drift() {
    installed(FORCED, || {
        for family in families::all() {
            let kernels = |lengths: std::ops::Range<usize>| {
                let launched = LaunchedKernels::new();
                for x in lengths.rev().map(|length| Host::integers([3, length], 1)) {
                    family.assert_right(&x, x.upload());
                }
                launched.finish()
            };
            // These nine lengths show every alignment of a row, and of half a row, in lines of up to 16.
            let (first, rest) = (kernels(56..65), kernels(49..56));
            assert!(!rest.is_empty() && rest.is_subset(&first), "{}", family.name);
        }
    });
}

#[test]
fn half_types_round_once_however_long_the_sum() {
    installed(FORCED, || {
        for dtype in crate::support::half_types() {
            let zero_mean = Host::noise([4, 14_336], dtype, 1);
            // Partial sums pass 65504 many times over, and the total does not.
            let swing = Host::from_fn([4, 14_336], |at| if at % 14_336 < 7170 { 100.0 } else { -100.0 });
            for x in [zero_mean, swing] {
                families::all().for_each(|family| family.assert_right(&x, x.upload_laid_out(false, dtype)));
            }
        }
        // So bias and ReLU met a split sum.
        for name in ["matmul", "packed-matmul", "conv", "weighted-gram", "sum"] {
            assert!(plans_of(name).iter().any(|plan| plan.contains("atomic")), "{name}: {}", burn_tile::report());
        }
    });
}

#[test]
fn nan_and_infinity_stay_in_their_own_rows() {
    installed(FORCED, || {
        // Masked loads repeat the first term, and clamped ones the last row.
        let x = Host::from_fn([7, 29], |at| match (at / 29, at % 29) {
            (0, 0) => f64::INFINITY,
            (3, 5) => f64::NAN,
            (6, 28) => f64::NEG_INFINITY,
            (_, column) => -1.0 - (column % 3) as f64,
        });
        families::all().for_each(|family| family.assert_right(&x, x.upload()));
    });
}

#[test]
fn more_groups_than_a_grid_side_launch() {
    installed(FORCED, || {
        const GROUPS: usize = 70_000;
        let (x, filters) = (Host::integers([1, GROUPS, 2], 1), Host::integers([GROUPS, 1, 2], 2));
        let term = |at: usize| x.values[at] * filters.values[at];
        let output = module::conv1d(x.upload(), filters.upload(), None, ConvOptions::new([1], [0], [1], GROUPS));
        Host::from_fn([1, GROUPS, 1], |at| term(2 * at) + term(2 * at + 1)).assert_is(output);
        assert_eq!(calls_on_tiles("conv"), 1);
    });
}

#[test]
fn the_call_that_is_tuned_is_right_and_holds_no_second_copy_of_its_result() {
    installed(TUNED, || {
        crate::support::pass_self_checks();
        // A single term cannot be split, so no plan has scratch. The smallest result is 400 KB, and the summary
        // that compares two plans is 131 KB.
        for family in families::by_row() {
            let x = Host::integers([100_000, if matches!(family.terms, Terms::Sum(_)) { 1 } else { 3 }], 1);
            let input = x.upload();
            let [(first, tuning), (_, usual)] = [(); 2].map(|()| peak_bytes(|| (family.function)(input.clone())));
            family.assert_value(&x, first);
            // Few queries are timed with their keys pushed out of the caches.
            let caches = if client().properties().hardware.num_streaming_multiprocessors.is_some() {
                128 << 20
            } else {
                32 << 20
            };
            let eviction = if family.name == "attention" { caches } else { 0 };
            assert!(tuning < usual + eviction + 200_000, "{}: {tuning} bytes against {usual}", family.name);
        }
        assert_all_tuned(11);
    });
}

/// A head adds each chunk's part to the gradient of its input, and a norm writes statistics beside its result.
#[test]
fn the_call_of_a_fused_op_that_is_tuned_counts_once() {
    installed(TUNED, || {
        let leaves = [2 * 2, 2 * 256].map(|len| noise(len, DType::F32, len as u64));
        let loss = |it: &[Tensor<1>]| {
            let gamma = Tensor::ones([2], (&it[0].device(), it[0].dtype()));
            let hidden = ops::rms_norm(it[0].clone().reshape([2, 2]), gamma, 1e-5);
            ops::linear_cross_entropy(
                hidden,
                it[1].clone().reshape([2, 256]),
                Tensor::from_data([3, 200], &it[0].device()),
            )
        };
        let stock = |it: &[Tensor<1>]| {
            let x = it[0].clone().reshape([2, 2]);
            let logits = (x.clone() / (x.square().mean_dim(1) + 1e-5).sqrt()).matmul(it[1].clone().reshape([2, 256]));
            -burn::tensor::activation::log_softmax(logits, 1)
                .gather(1, Tensor::from_data([[3], [200]], &it[0].device()))
                .mean()
        };
        assert_agree("tuned", &leaves, DType::F32, &loss, &stock);
        assert_all_tuned(7);
    });
}

#[test]
fn eight_threads_with_mixed_shapes_mix_no_results() {
    installed(FORCED, || {
        // Each thread has a length of its own, long enough to be split, and starts at another family.
        let work = |thread: usize| {
            for (turn, family) in families::all().cycle().skip(thread).take(3 * families::all().count()).enumerate() {
                let x = Host::integers([4, 12_400 + 8 * thread], (8 * turn + thread) as u64);
                family.assert_value(&x, (family.function)(x.upload()));
            }
        };
        std::thread::scope(|scope| (0..8).for_each(|thread| drop(scope.spawn(move || work(thread)))));
        let report = burn_tile::report();
        assert!(report.tile_launches() >= 8 * 3 * families::all().count() as u64, "{report}");
    });
}

#[test]
fn batch_invariant_gives_a_row_the_same_bits_alone_and_among_2048() {
    installed(&[("BURN_TILE_DETERMINISM", "batch-invariant")], || {
        let x = Host::noise([2048, 301], DType::F32, 1);
        let alone = Host::from_fn([1, 301], |at| x.values[700 * 301 + at]);
        for family in families::by_row() {
            let among = Host::read((family.function)(x.upload()));
            let row = &among.values[700 * among.shape[1]..][..among.shape[1]];
            assert_eq!(Host::read((family.function)(alone.upload())).values, row, "{}", family.name);
            assert!(calls_on_tiles(family.name) >= 2);
        }
    });
}

#[test]
fn padding_of_the_largest_unsigned_target_can_be_ignored() {
    installed(FORCED, || {
        let targets = Tensor::from_data([1, u32::MAX], (&Device::default(), DType::U32));
        let options = ops::LossOptions::default().with_ignored(u32::MAX.into());
        let loss = ops::cross_entropy_with(Tensor::zeros([2, 4], &Device::default()), targets, &options).unwrap();
        Host::from_fn([1], |_| 4f64.ln()).assert_near(loss, 1e-6);
        assert_eq!(calls_on_tiles("cross-entropy"), 1);
    });
}
