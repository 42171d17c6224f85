//! Infinities, NaN, large values and long half-precision sums in single operations, under the default settings.

use burn::prelude::*;
use burn::tensor::activation::gelu;
use burn::tensor::ops::{AvgPoolOptions, MaxPoolOptions};
use burn::tensor::{DType, module};
use burn_tile::ops;

use crate::families;
use crate::process::installed;
use crate::reference::Host;
use crate::support::{calls_on_tiles, launches, stores};
use crate::twin::{dtypes, flat};

const INFINITY: f64 = f64::INFINITY;
const NAN: f64 = f64::NAN;

fn host<const D: usize>(shape: [usize; D], values: &[f64]) -> Host<D> {
    Host::from_fn(shape, |at| values[at % values.len()])
}

fn half<const D: usize>(shape: [usize; D], values: &[f64]) -> Tensor<D> {
    host(shape, values).upload_as(DType::F16, &Device::default())
}

#[track_caller]
fn assert_as_on_cpu(tolerance: f64, program: impl Fn(&Device) -> Vec<Tensor<1>>) {
    let expected = program(&Device::flex()).into_iter().map(Host::read);
    for (nth, (expected, actual)) in expected.zip(program(&Device::default()).into_iter().map(Host::read)).enumerate() {
        let [shown, right] = [&actual, &expected].map(|it| &it.values[..it.values.len().min(128)]);
        assert!(expected.distance(&actual) <= tolerance, "result {nth} is {shown:?}, and not {right:?}");
    }
}

#[test]
fn a_mean_beside_a_variance_keeps_its_infinity() {
    installed(&[], || {
        for terms in [4, 70_000] {
            let last = terms - 1;
            let rows = Host::from_fn([5, terms], |at| match (at / terms, at % terms) {
                (0, 0) | (2, 1) => INFINITY,
                (1 | 2, column) if column == last => -INFINITY,
                (3, 2) => NAN,
                (_, column) => (column % 4) as f64,
            });
            assert_as_on_cpu(1e-3, |device| {
                let (x, ones) = (rows.upload_as(DType::F32, device), Tensor::<1>::ones([5], device));
                let stock = module::batch_norm_train(x.clone().transpose(), ones.clone(), ones.clone(), 1e-5);
                let ours = ops::batch_norm(x.clone().transpose(), ones.clone(), ones, 1e-5).unwrap();
                let mean = x.clone().mean_dim(1);
                let centred = x - mean.clone();
                let variance = centred.clone().square().mean_dim(1);
                vec![stock.mean, stock.variance, ours.mean, flat(mean), flat(centred), flat(variance)]
            });
        }
        assert!(calls_on_tiles("batch-norm") >= 4 && calls_on_tiles("layer-norm") == 2, "{}", burn_tile::report());
    });
}

#[test]
fn max_pooling_takes_nan_and_a_window_of_minus_infinity() {
    installed(&[], || {
        let pool =
            |values: &[f64]| module::max_pool2d(host([1, 1, 2, 2], values).upload(), MaxPoolOptions::new([2; 2]));
        host([1; 4], &[NAN]).assert_is(pool(&[1.0, NAN, 5.0, 6.0]));
        host([1; 4], &[-INFINITY]).assert_is(pool(&[-INFINITY]));

        let image = Host::integers([2, 6, 7, 8], 1).map(|at, it| {
            if at % 29 == 3 {
                NAN
            } else if it < 2.0 {
                -INFINITY
            } else {
                it
            }
        });
        let dilated = MaxPoolOptions::new([2, 3]).with_stride([1, 2]).with_dilation([3, 1]).with_padding([1, 1]);
        let ragged = MaxPoolOptions::new([3, 2]).with_stride([2, 4]).with_ceil_mode(true);
        let orders = [[0, 1, 2, 3], [0, 3, 1, 2]];
        let cases = dtypes().into_iter().zip([dilated, ragged].into_iter().cycle());
        for ((dtype, options), order) in cases.flat_map(|case| orders.map(|order| (case.clone(), order))) {
            assert_as_on_cpu(0.0, |device| {
                let x = image.upload_as(dtype, device).permute(order).autodiff().require_grad();
                // The doubling must not draw the pooling into a kernel of Burn's.
                let (values, indices) = module::max_pool2d_with_indices(x.clone() * 2, options.clone());
                let along_rows =
                    module::max_pool1d(x.clone().flatten(2, 3), MaxPoolOptions::new([2]).with_padding([1]));
                let gradients =
                    [values.clone().backward(), along_rows.clone().backward()].map(|it| x.grad(&it).unwrap());
                [flat(values), flat(indices.float()), flat(along_rows)].into_iter().chain(gradients.map(flat)).collect()
            });
        }
    });
}

#[test]
fn scans_and_average_pooling_keep_their_sums_in_f32() {
    installed(&[], || {
        Host::from_fn([4096], |at| (at + 1) as f64).rounded(DType::F16).assert_is(half([4096], &[1.0]).cumsum(0));
        host([3], &[512.0, INFINITY, 512.0]).assert_is(half([3], &[512.0, 512.0, 1.0 / 512.0]).cumprod(0));
        for (side, value) in [(64, 1.0), (7, 2000.0)] {
            let (image, line) = (|| half([1, 1, side, side], &[value]), || half([1, 1, side * side], &[value]));
            let means = [
                flat(module::avg_pool2d(image(), AvgPoolOptions::new([side; 2]))),
                flat(module::avg_pool2d(image().abs().abs(), AvgPoolOptions::new([side; 2]))),
                flat(module::avg_pool1d(line(), AvgPoolOptions::new([side * side]))),
                flat(module::adaptive_avg_pool1d(line(), 1)),
                flat(module::adaptive_avg_pool2d(half([1, 1, side, 2 * side], &[value]), [1, 2])),
            ];
            for mean in means {
                assert_eq!(mean.dtype(), DType::F16);
                host(mean.dims(), &[value]).assert_is(mean);
            }
        }
    });
}

#[test]
fn gelu_of_a_large_half_is_itself_wherever_it_is_fused() {
    installed(&[], || {
        let (terms, right) = ([40_000.0, -40_000.0, 65_504.0, 0.0], host([1, 4], &[40_000.0, 0.0, 65_504.0, 0.0]));
        let (x, identity) = (half([1, 4], &terms), half([4, 4], &[1.0, 0.0, 0.0, 0.0, 0.0]));
        right.assert_is(gelu(x.clone()));
        right.assert_is(gelu(x.clone().autodiff().require_grad()));
        right.assert_is(gelu(x.clone() + 0.0).abs());
        host([1, 1], &[65_504.0]).assert_is(gelu(x.clone()).max_dim(1));
        right.assert_is(gelu(half([2, 4], &terms).max_dim(0)));
        // The first call may set off a self-check.
        let [_, (after_a_product, kernels)] = [(); 2].map(|()| launches(|| gelu(x.clone().matmul(identity.clone()))));
        right.assert_is(after_a_product);
        assert_eq!((kernels.len(), calls_on_tiles("matmul")), (1, 2));
        host([1], &[3e38]).rounded(DType::F32).assert_is(gelu(host([1], &[3e38]).upload()));

        // With other scalars, dividing first would overflow.
        let scaled = |x: Tensor<2>| x.clone() * ((x * 0.0).erf() + 1024.0) / (1.0 / 128.0);
        let (small, one) = (half([2, 1], &[1.0 / 128.0]), half([1, 1], &[1.0]));
        host([2, 1], &[1024.0]).assert_is(scaled(small.clone()));
        host([2, 1], &[1024.0]).assert_is(scaled(small.clone().matmul(one)));
        host([1, 1], &[1024.0]).assert_is(scaled(small.clone()).max_dim(0));
        host([1, 1], &[1024.0]).assert_is(scaled(small.max_dim(0)));

        // The product of a near miss is read again, so it keeps its own value.
        let product = half([1], &[3.0]) * (half([1], &[100.0]).erf() + 1.0);
        let halved = product.clone() / 2.0;
        [(halved, 3.0), (product, 6.0)].into_iter().for_each(|(it, right)| host([1], &[right]).assert_is(it));
    });
}

#[test]
fn a_half_batch_norm_has_gradients_though_its_variance_overflows() {
    installed(&[], || {
        let gradients = |x: &Host<2>, weights: &Host<2>, dtype, device: Device| {
            let leaf = |it: &Host<1>| it.upload_as(dtype, &device).require_grad();
            let (gamma, input) = (leaf(&host([2], &[1.0])), x.upload_as(dtype, &device).require_grad());
            let norm = module::batch_norm_train(input.clone(), gamma.clone(), leaf(&host([2], &[0.0])), 1e-5);
            // Burn's module reads the variance for its running one before the backward pass.
            drop((norm.variance * 0.1).into_data());
            let all = (norm.output * weights.upload_as(dtype, &device)).sum().backward();
            (gamma.grad(&all).unwrap(), input.grad(&all).unwrap())
        };
        let on_device =
            |x: &Host<2>, weights: &Host<2>| gradients(x, weights, DType::F16, Device::default().autodiff());
        let (of_gamma, _) =
            on_device(&host([2, 2], &[-300.0, -300.0, 300.0, 300.0]), &host([2, 2], &[0.0, 0.0, 1.0, 1.0]));
        host([2], &[1.0]).assert_is(of_gamma);

        let (x, weights) = (Host::integers([6, 2], 1).map(|_, it| it * 400.0), Host::integers([6, 2], 2));
        let (expected, actual) =
            (gradients(&x, &weights, DType::F64, Device::flex().autodiff()), on_device(&x, &weights));
        Host::read(expected.0).assert_near(actual.0, 2e-2);
        Host::read(expected.1).assert_near(actual.1, 2e-5);
        assert_eq!(calls_on_tiles("inverse-deviation"), 2);

        // Any other infinite variance is one.
        host([2], &[0.0, 0.5]).assert_is((half([2], &[INFINITY, 3.0]) + 1.0).sqrt().recip());
    });
}

#[test]
fn a_remainder_is_exact() {
    installed(&[], || {
        host([1], &[1.0]).assert_is(host([1], &[1e8]).upload().remainder_scalar(3));
        let dividends =
            host([12, 1], &[1e8, -1e8, 3e38, 60_000.0, -7.5, 6.0, 0.0, 0.1, -1e-3, INFINITY, -INFINITY, NAN]);
        let divisors = host([1, 9], &[3.0, -3.0, 0.1, 1e-3, 1e30, 0.0, INFINITY, -INFINITY, NAN]);
        for dtype in dtypes().into_iter().chain(stores(DType::F64).then_some(DType::F64)) {
            assert_as_on_cpu(0.0, |device| {
                let [x, y] = [&dividends, &divisors].map(|it| it.upload_as(dtype, device));
                let in_a_chain = (x.clone().abs().remainder_scalar(7) + 1).abs();
                let before_a_reduction = x.clone().remainder_scalar(0.3).narrow(0, 0, 9).max_dim(0);
                vec![flat(x.remainder(y)), flat(in_a_chain), flat(before_a_reduction)]
            });
        }
        let product = host([1, 1], &[1e4]).upload().matmul(host([1, 1], &[1e4]).upload());
        host([1, 1], &[1.0]).assert_is(product.remainder_scalar(3));
    });
}

#[test]
fn functions_are_right_where_a_shader_leaves_them_undefined() {
    installed(&[], || {
        let sides = [0.0, -0.0, 1.0, -1.0, 2.0, -3.0, 0.5, NAN];
        let (large, infinite) =
            ([300.0, -300.0, 60_000.0, -60_000.0, 1e30, -1e30, 1.0, 0.0], [INFINITY, -INFINITY, 3.0, 0.0]);
        for (dtype, tolerance) in [(DType::F32, 1e-4), (DType::F16, 8e-3)] {
            assert_as_on_cpu(tolerance, |device| {
                let crossed =
                    |it: &[f64]| [[it.len(), 1], [1, it.len()]].map(|shape| host(shape, it).upload_as(dtype, device));
                let ([x, y], [far, other], [z, _]) = (crossed(&sides), crossed(&infinite), crossed(&large));
                [x.clone().atan2(y.clone()), x.abs().powf(y.abs()), far.hypot(other), z.clone().asinh(), z.acosh()]
                    .map(flat)
                    .into()
            });
        }
    });
}

#[test]
fn a_chain_that_ends_empty_still_gives_its_other_results() {
    installed(&[], || {
        let (empty, row) = (Tensor::<2>::empty([0, 2], &Device::default()), host([1, 2], &[1.0, 2.0]).upload());
        let ((scale, _nothing), _) = launches(|| {
            let scale = row + 7.0;
            (scale.clone(), scale * empty)
        });
        host([1, 2], &[8.0, 9.0]).assert_is(scale);
    });
}

#[test]
fn data_keeps_the_values_that_its_tensor_had_when_it_was_read() {
    installed(&[], || {
        let x = host([2], &[1.0, 2.0]).upload();
        let before = x.to_data();
        host([2], &[2.0, 3.0]).assert_is(x + 1);
        assert_eq!(before.iter().collect::<Vec<f32>>(), [1.0, 2.0]);
    });
}

#[test]
fn half_ops_on_the_cpu_backend_sum_in_f32() {
    let ones = |shape| host(shape, &[1.0]).upload_as(DType::F16, &Device::flex());
    let (query, keys) = (ones([1, 1, 1, 4]).zeros_like(), ones([1, 1, 4096, 4]));
    let output = ops::attention(query, keys.clone(), keys, None, None, Default::default());
    assert_eq!(output.dtype(), DType::F16);
    host([1, 1, 1, 4], &[1.0]).assert_is(output);

    let long_rows = Host::from_fn([2, 4096], |at| (1 + at % 2) as f64);
    for name in ["log-softmax", "layer-norm", "rms-norm", "masked-mean", "attention", "packed-matmul", "grouped-matmul"]
    {
        let family = families::named(name);
        family.assert_value(&long_rows, (family.function)(long_rows.upload_as(DType::F16, &Device::flex())));
    }
}
