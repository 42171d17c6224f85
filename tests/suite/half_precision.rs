//! Half types: f32 sums and one rounding, on registers and on fragments.

use burn::prelude::*;
use burn::tensor::DType;
use burn_tile::{Plan, ops};

use crate::process::{FORCED, installed};
use crate::reference::Host;
use crate::support::{DIRECT, assert_on_tiles, fragment_kernel, half_types, with_every_merge};

/// Every merge on registers, and on fragments where the device has them.
fn plans(dtype: DType, splits: usize) -> Vec<Plan> {
    let kernels = [Some(DIRECT.into()), fragment_kernel(dtype, "staged:2")];
    kernels.iter().flatten().flat_map(|kernel| with_every_merge(kernel, splits)).collect()
}

#[test]
fn a_long_sum_has_the_error_of_one_rounding() {
    installed(FORCED, || {
        const K: usize = 14_336;
        let mut count = 0;
        for dtype in half_types() {
            let (lhs, rhs) = (Host::noise([12, K], dtype, 1), Host::noise([K, 20], dtype, 2));
            let exact = lhs.matmul(&rhs);
            // Half a unit in the last place of each cell, and the drift of an f32 sum of this length.
            let half_ulp = if dtype == DType::F16 { 2f64.powi(-11) } else { 2f64.powi(-8) };
            let drift = K as f64 * f64::from(f32::EPSILON);
            for plan in plans(dtype, 50) {
                let [lhs, rhs] = [&lhs, &rhs].map(|it| it.upload_laid_out(false, dtype));
                let actual = Host::read(ops::matmul_with(lhs, rhs, plan).unwrap());
                for (actual, exact) in actual.values.iter().zip(&exact.values) {
                    assert!((actual - exact).abs() <= half_ulp * exact.abs() + drift, "{plan}: {actual} for {exact}");
                }
                count += 1;
            }
        }
        assert_on_tiles(count);
    });
}

#[test]
fn partial_sums_may_pass_the_range_of_f16() {
    installed(FORCED, || {
        let lhs = Host::from_fn([12, 1024], |index| if index % 1024 <= 512 { 100.0 } else { -100.0 });
        let rhs = Host::from_fn([1024, 20], |_| 100.0);
        let plans = plans(DType::F16, 4);
        for plan in &plans {
            let [lhs, rhs] = [&lhs, &rhs].map(|it| it.upload_laid_out(false, DType::F16));
            Host::from_fn([12, 20], |_| 20_000.0).assert_is(ops::matmul_with(lhs, rhs, *plan).unwrap());
        }
        assert_on_tiles(plans.len());
    });
}

#[test]
fn fragments_serve_every_layout_and_ragged_edges() {
    installed(FORCED, || {
        let kernel = fragment_kernel(DType::F16, "staged:1").expect("this test needs f16 matrix instructions");
        let plan = crate::support::plan(&kernel, "whole");
        for (layout, [m, n, k]) in [[37, 21, 45], [40, 24, 52], [19, 44, 36], [36, 35, 33]].into_iter().enumerate() {
            let (lhs, rhs) = (Host::integers([2, m, k], 1), Host::integers([2, k, n], 2));
            let (left, right) =
                (lhs.upload_laid_out(layout & 1 > 0, DType::F16), rhs.upload_laid_out(layout & 2 > 0, DType::F16));
            lhs.matmul(&rhs).rounded(DType::F16).assert_is(ops::matmul_with(left, right, plan).unwrap());
        }
        assert_on_tiles(4);
    });
}

#[test]
fn the_drop_in_takes_half_types_or_names_the_device_that_lacks_one() {
    installed(FORCED, || {
        let (lhs, rhs) = (Host::integers([9, 70], 1), Host::integers([70, 11], 2));
        let stored = half_types();
        for &dtype in &stored {
            let product = lhs.upload_laid_out(false, dtype).matmul(rhs.upload_laid_out(true, dtype));
            assert_eq!(product.dtype(), dtype);
            lhs.matmul(&rhs).rounded(dtype).assert_is(product);
        }
        assert_on_tiles(stored.len());

        if !stored.contains(&DType::BF16) {
            let operand = || Tensor::<2>::empty([4, 4], (&Device::default(), DType::BF16));
            let message = ops::try_matmul(operand(), operand()).map(drop).unwrap_err().to_string();
            assert!(
                message.contains("bf16") && message.contains(&Device::default().identity().unwrap().name),
                "{message}"
            );
        }
    });
}
