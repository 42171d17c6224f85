//! Burn's own reductions under `install`, against its CPU backend.

use burn::nn::LinearConfig;
use burn::prelude::*;
use burn::tensor::DType;

use crate::process::{Cache, FORCED, TUNED, as_child, installed};
use crate::reference::Host;
use crate::support::{calls_on_tiles, launches, plans_of, reinterpret};
use crate::twin::dtypes;

type Along = fn(Tensor<3>, usize) -> Tensor<3>;

const ALONG: [(&str, Along); 6] = [
    ("sum", |x, dim| x.sum_dim(dim)),
    ("mean", |x, dim| x.mean_dim(dim)),
    ("max", |x, dim| x.max_dim(dim)),
    ("min", |x, dim| x.min_dim(dim)),
    ("argmax", |x, dim| x.argmax(dim).float()),
    ("argmin", |x, dim| x.argmin(dim).float()),
];

#[track_caller]
fn assert_as_on_cpu<const D: usize, const R: usize>(x: &Host<D>, reduce: impl Fn(Tensor<D>) -> Tensor<R>) {
    let expected = Host::read(reduce(x.upload_as(DType::F32, &Device::flex())));
    // Sums of small integers are exact, and a device may divide them an ulp or two from the truth.
    expected.assert_near(reduce(x.upload()), 1e-6);
}

#[test]
fn every_reduction_along_every_axis() {
    installed(FORCED, || {
        // Small integers tie everywhere, so the first index must win across lanes, units and cubes.
        for shape in [[3, 5, 7], [2, 70, 8], [1, 2, 40_001]] {
            let x = Host::integers(shape, 1);
            for (_, reduce) in ALONG {
                (0..3).for_each(|dim| assert_as_on_cpu(&x, |x| reduce(x, dim)));
            }
        }
        // A sum or a mean of a single term launches nothing.
        ALONG.iter().for_each(|(name, _)| {
            assert_eq!(calls_on_tiles(name), 9 - usize::from(["sum", "mean"].contains(name)), "{name}")
        });
    });
}

#[test]
fn whole_tensors_and_several_axes_in_any_layout() {
    installed(FORCED, || {
        let x = Host::integers([6, 50, 12], 2);
        let views: [fn(Tensor<3>) -> Tensor<3>; 4] = [
            |x| x,
            |x| x.permute([2, 0, 1]),
            |x| x.slice(s![1..5, 3..40, ..]),
            |x| x.slice(s![.., 0..1, ..]).expand([6, 9, 12]),
        ];
        for view in views {
            for reduce in [Tensor::sum, Tensor::mean, Tensor::max, Tensor::min] {
                assert_as_on_cpu(&x, |x| reduce(view(x)));
            }
            assert_as_on_cpu(&x, |x| view(x).sum_dims(&[0, 2]));
            assert_as_on_cpu(&x, |x| view(x).max_dim_with_indices(1).0);
            assert_as_on_cpu(&x, |x| view(x).min_dim_with_indices(0).1.float());
        }
        let factors = Host::from_fn([4, 3001], |at| if at % 500 == 7 { 2.0 } else { [1.0, -1.0, 1.0][at % 3] });
        assert_as_on_cpu(&factors, |x| x.prod_dim(1));
        assert_as_on_cpu(&factors, |x| x.prod_dim(0));
        assert_as_on_cpu(&factors, Tensor::prod);
        let counts = ["sum", "mean", "max", "min", "argmax", "argmin", "prod"].map(calls_on_tiles);
        assert_eq!(counts, [8, 4, 4, 4, 4, 4, 3]);
    });
}

#[test]
fn nan_infinity_and_negative_rows() {
    installed(FORCED, || {
        const LENGTH: usize = 300_000;
        let x = Host::from_fn([1, 6, LENGTH], |at| match (at / LENGTH, at % LENGTH) {
            (0, 200_001 | 200_002 | 299_999) | (1, 0) => f64::NAN,
            (0 | 2, 17) => f64::INFINITY,
            (2, 250_000) | (3, _) => f64::NEG_INFINITY,
            (4, _) => f64::INFINITY,
            (_, column) => -1.0 - (column % 3) as f64,
        });
        for (name, reduce) in ALONG {
            assert_as_on_cpu(&x, |x| reduce(x, 2));
            assert_as_on_cpu(&x, |x| reduce(x.slice(s![.., .., 200_000..200_016]), 1));
            assert_eq!(calls_on_tiles(name), 2);
        }
        assert_as_on_cpu(&x, Tensor::max);
    });
}

#[test]
fn empty_axes_and_pitched_rows() {
    installed(FORCED, || {
        let device = Device::default();
        drop(Tensor::<1>::full([64], f32::NAN, &device).into_data());
        let empty = || Tensor::<2>::empty([4, 0], &device);
        Host::from_fn([4, 1], |_| 1.0).assert_is(empty().exp().sum_dim(1) + 1.0);
        Host::from_fn([4, 1], |_| 1.0).assert_is(empty().prod_dim(1));
        Host::from_fn([4, 1], |_| f64::NAN).assert_is(empty().mean_dim(1));
        Host::from_fn([1], |_| 0.0).assert_is(empty().sum());
        assert_eq!(Host::read(empty().sum_dim(0)).shape, [1, 0]);

        let padded = Host::from_fn([5 * 32], |at| if at % 32 < 29 { 1.0 } else { f64::NAN });
        let pitched =
            || reinterpret::<2>(padded.upload(), |tensor| *tensor.meta = burn_std::Metadata::new([5, 29], [32, 1]));
        Host::from_fn([1], |_| 145.0).assert_is(pitched().sum());
        Host::from_fn([1, 29], |_| 5.0).assert_is(pitched().sum_dim(0));
        Host::from_fn([5, 1], |_| 58.0).assert_is((pitched() * 2.0).sum_dim(1));
        assert!(calls_on_tiles("sum") >= 5);
    });
}

#[test]
fn half_types_are_summed_in_f32() {
    installed(FORCED, || {
        for dtype in dtypes().into_iter().filter(|it| *it != DType::F32) {
            let upload = |host: &Host<2>| host.upload_as(dtype, &Device::default());
            Host::from_fn([1], |_| 100.0).assert_is(upload(&Host::from_fn([1, 1024], |_| 100.0)).mean());
            let swing = Host::from_fn([200_000, 4], |at| if at < 400_004 { 1024.0 } else { -1024.0 });
            Host::from_fn([1, 4], |_| 2048.0).assert_is(upload(&swing).sum_dim(0));

            let x = Host::noise([8, 14_336], dtype, 3);
            let exact = Host::read(x.upload_as(DType::F64, &Device::flex()).sum_dim(1));
            let largest = exact.values.iter().fold(0.0, |most: f64, it| most.max(it.abs()));
            exact.assert_near(upload(&x).sum_dim(1), largest * dtype.finfo().unwrap().epsilon);
            // An index that the type itself could not hold.
            let peak = Host::from_fn([1, 5000], |at| f64::from(at == 4099));
            assert_eq!(upload(&peak).argmax(1).into_scalar::<i64>(), 4099);
        }
        assert_eq!(calls_on_tiles("sum"), 2 * (dtypes().len() - 1));
        assert!(dtypes().len() > 1, "the device has no half type");
    });
}

#[test]
fn a_norm_reads_its_input_once_and_writes_nothing_else() {
    installed(&[("BURN_TILE_TUNE", "off")], || {
        let x = Host::from_fn([1000, 1000], |at| [2.0, -2.0][at % 2]).upload();
        let (norm, kernels) = launches(|| x.clone().square().sum().sqrt());
        assert_eq!(norm.into_scalar::<f32>(), 2000.0);
        assert!(kernels.iter().all(|name| name.contains("burn_tile")), "{kernels:?}");
        assert_eq!(kernels.iter().filter(|name| name.contains("Traced")).count(), 1, "{kernels:?}");
        assert!(kernels.last().unwrap().contains("Fused"), "{kernels:?}");
        assert!(!plans_of("sum")[0].ends_with("whole"), "{}", burn_tile::report());
    });
}

#[test]
fn operations_around_a_reduction_keep_their_results() {
    installed(FORCED, || {
        let (x, row) = (Host::integers([40, 24], 4), Host::integers([1, 24], 5));
        type Program = fn(Tensor<2>, Tensor<2>) -> Vec<Tensor<2>>;
        let programs: [Program; 8] = [
            |x, row| vec![(x * row.clone()).sum_dim(0) - row],
            |x, row| {
                let kept = x.abs() + row;
                vec![kept.clone().max_dim(1) * 2.0, kept]
            },
            |x, row| {
                let small = row * 3.0;
                vec![(x + small.clone()).sum_dim(0) + small]
            },
            |x, _| vec![(x.clone().transpose() + x.transpose().abs()).sum_dim(1)],
            |x, _| vec![x.clone().lower_scalar(0).float().sum_dim(0), (x * -1.0).argmax(0).float()],
            |x, row| vec![x.clone() + 1.0, row.sum_dim(1), x.min_dim(0)],
            |x, _| vec![(x.clone() - x.max_dim(1)).sum_dim(1)],
            |x, _| vec![x.cast(DType::F16).square().sum_dim(1).cast(DType::F32)],
        ];
        for program in programs {
            let cpu = |host: &Host<2>| host.upload_as(DType::F32, &Device::flex());
            for (expected, actual) in program(cpu(&x), cpu(&row)).into_iter().zip(program(x.upload(), row.upload())) {
                Host::read(expected).assert_is(actual);
            }
        }
        assert_eq!(["sum", "max", "min", "argmax"].map(calls_on_tiles), [7, 2, 1, 1]);
    });
}

#[test]
fn only_cheap_operations_on_one_tensor_are_lightly_fused() {
    installed(FORCED, || {
        let light_calls = || -> u64 {
            let report = burn_tile::report();
            let rows = report.rows().iter().filter(|row| row.problem.ends_with("lightly fused"));
            rows.filter(|row| row.plan.is_some()).map(|row| row.calls).sum()
        };
        for shape in [[600, 768], [131, 1001]] {
            let x = Host::integers(shape, 6);
            for dim in 0..2 {
                assert_as_on_cpu(&x, |x| x.square().sum_dim(dim));
                assert_as_on_cpu(&x, |x| (x - 1.0).abs().argmax(dim).float());
            }
        }
        assert_eq!(light_calls(), 8, "{}", burn_tile::report());

        let x = Host::integers([40, 24], 6);
        assert_as_on_cpu(&x, |x| x.clamp(-1.0, 2.0).sum_dim(1));
        assert_as_on_cpu(&x, |x| (x * 2.0 - 1.0).square().sum_dim(1));
        assert_eq!((light_calls(), calls_on_tiles("sum")), (8, 6), "{}", burn_tile::report());
    });
}

#[test]
fn what_feeds_a_dropped_reduction_is_still_written() {
    installed(FORCED, || {
        assert_as_on_cpu(&Host::integers([40, 24], 4), |x| {
            let kept = x * 2.0;
            drop(kept.clone().sum() * 2.0);
            kept
        });
        assert_eq!(calls_on_tiles("sum"), 1);
    });
}

#[test]
fn gathered_operands_are_read_at_their_own_rows() {
    installed(FORCED, || {
        type Program = fn(Tensor<2>, Tensor<2>, Tensor<2, Int>) -> Tensor<2>;
        let programs: [Program; 4] = [
            |x, column, picks| (x.gather(1, picks) * column).sum_dim(0),
            |_, column, picks| (column.clone().select(0, picks.reshape([32])) * column).sum_dim(0),
            |x, _, picks| (x.clone().abs() - x.gather(1, picks)).sum_dim(0),
            |x, _, picks| x.clone().matmul(x.clone()) - x.gather(1, picks),
        ];
        for program in programs {
            assert_as_on_cpu(&Host::integers([32, 32], 7), |x| {
                let device = x.device();
                let column = Host::integers([1, 32], 8).upload_as(DType::F32, &device).transpose();
                let picks = Tensor::from_data(std::array::from_fn::<_, 32, _>(|row| [row as i32 * 7 % 32]), &device);
                device.sync().unwrap();
                program(x, column, picks)
            });
        }
        assert_eq!(["sum", "matmul"].map(calls_on_tiles), [3, 1]);
    });
}

#[test]
fn a_bias_gradient_is_split_across_cubes() {
    installed(&[("BURN_TILE_TUNE", "off")], || {
        let device = Device::default().autodiff();
        let layer = LinearConfig::new(2, 16).init(&device);
        let gradients = layer.forward(Tensor::<2>::ones([200_000, 2], &device)).backward();
        Host::from_fn([16], |_| 200_000.0).assert_is(layer.bias.unwrap().grad(&gradients).unwrap());
        assert_eq!(calls_on_tiles("sum"), 1);
        assert!(!plans_of("sum")[0].ends_with("whole"), "{}", burn_tile::report());
    });
}

#[test]
fn tuning_changes_no_result_and_its_choice_is_stored() {
    as_child(|_| {
        burn_tile::install().unwrap();
        let x = Host::integers([50_000, 8], 6);
        assert_as_on_cpu(&x, |x| (x.abs() - 1.0).sum_dim(0) * 2.0);
        assert_as_on_cpu(&x, |x| x.argmin(0).float());
        burn_tile::report().to_string()
    });
    let cache = Cache::new();
    let tuned = cache.run("", TUNED);
    assert_eq!(tuned.answer.matches("(tuned)").count(), 2, "{}", tuned.answer);
    assert!(!tuned.log.contains("dropping"), "{}", tuned.log);
    assert_eq!(cache.run("", FORCED).answer.matches("(stored)").count(), 2);
}
