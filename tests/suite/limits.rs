//! Past a limit, the answer is Burn's kernel or an error that names it.

use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::ops::ConvOptions;
use burn_tile::Error;
use burn_tile::ops::{self, Activation, LossOptions};
use burn_tile_examples::custom_kernel::WeightedGram;

use crate::families;
use crate::process::{FORCED, OPTIMISED, installed};
use crate::reference::Host;
use crate::support::{calls_on_tiles, largest_buffer_bytes};

/// A tensor of any shape that takes one element of memory.
fn ones<const D: usize>(shape: [usize; D]) -> Tensor<D> {
    Host::from_fn([1; D], |_| 1.0).upload().expand(Shape::new(shape))
}

/// What each custom op says of `rows` rows of `terms` terms, with `outputs` results a row where it has a weight.
fn refusals(rows: usize, terms: usize, outputs: usize) -> Vec<String> {
    let (x, weight, options) = (|| ones([rows, terms]), || ones([terms, outputs]), LossOptions::default());
    let labels = || Tensor::<1, Int>::from_data([0], &Device::default()).expand(Shape::new([rows]));
    let unit = ConvOptions::new([1], [0], [1], 1);
    let results = [
        ops::try_matmul(x(), weight()).map(drop),
        ops::matmul_accumulate(ones([rows, outputs]), x(), weight()).map(drop),
        ops::linear_with(x(), weight(), None, Activation::Relu).map(drop),
        ops::conv1d(ones([rows, terms, 1]), ones([outputs, terms, 1]), None, unit).map(drop),
        ops::custom::<WeightedGram>(&[x(), ones([terms, 1]), weight()]).map(drop),
        ops::add_rms_norm(x(), x(), ones([terms]), 1e-5).map(drop),
        ops::cross_entropy_with(x(), labels(), &options).map(drop),
    ];
    let errors = results.map(Result::unwrap_err);
    assert!(errors.iter().all(|it| matches!(it, Error::TooLarge { .. })), "{errors:?}");
    let panic = catch_unwind(AssertUnwindSafe(|| ops::softmax(x(), 1))).unwrap_err();
    errors.iter().map(Error::to_string).chain([*panic.downcast::<String>().unwrap()]).collect()
}

#[test]
fn custom_ops_name_the_limit_before_they_launch_a_tile_kernel() {
    installed(FORCED, || {
        let (limit, long) = (largest_buffer_bytes(), (1 << 32) + 8);
        let side = (limit / 4).isqrt() + 1;
        let too_large = format!("{} bytes in the result, and the limit is {limit}", 4 * side * side);
        let too_long = format!("{long} elements along K, and the limit is {}", i32::MAX);
        for (messages, cause) in [(refusals(side, side, side), too_large), (refusals(1, long, 1), too_long)] {
            assert!(messages.iter().all(|it| it.contains(&cause)), "{cause}: {messages:#?}");
        }
        Device::default().sync().unwrap();
        let report = burn_tile::report();
        assert!(report.rows().iter().all(|it| it.reason == Some(burn_tile::Reason::NoTileKernel)), "{report}");
    });
}

#[test]
fn the_drop_in_leaves_a_result_past_the_largest_buffer_to_burn_whose_error_reaches_the_reader() {
    installed(FORCED, || {
        let side = (largest_buffer_bytes() / 4).isqrt() + 1;
        assert!(ones([side, 1]).matmul(ones([1, side])).try_into_data().is_err());
        assert!(ones([side, 2, side]).sum_dim(1).try_into_data().is_err());
        let report = burn_tile::report();
        let is_named =
            |row: &burn_tile::Row| row.reason.as_ref().is_some_and(|it| it.to_string().contains("bytes in the result"));
        assert!(report.rows().len() == 2 && report.rows().iter().all(is_named), "{report}");

        let (x, layer) = (Host::integers([7, 29], 1), families::named("matmul"));
        layer.assert_value(&x, (layer.function)(x.upload()));
        assert_eq!(burn_tile::report().tile_launches(), 1);
    });
}

#[test]
fn a_reduction_of_more_than_two_to_the_32_elements_does_not_wrap_round() {
    installed(&[FORCED[0], FORCED[1], OPTIMISED], || {
        let row = Host::from_fn([1, 66_000], |at| (at % 2) as f64).upload();
        Host::from_fn([66_000, 1], |_| 33_000.0).assert_is(row.expand([66_000, 66_000]).sum_dim(1));
        assert_eq!(calls_on_tiles("sum"), 1);
    });
}

#[test]
fn every_rank_that_cubecl_holds_is_served() {
    installed(FORCED, || {
        // Reversed, no two dimensions continue each other in memory.
        let reversed = |device: &Device| {
            Host::integers([2, 3, 2, 2, 3, 2, 2, 3], 1).upload_as(DType::F32, device).permute([7, 6, 5, 4, 3, 2, 1, 0])
        };
        let functions: [fn(Tensor<8>) -> Tensor<8>; 3] =
            [|x| x.clone().matmul(x.transpose()) + 1.0, |x| x.abs().sum_dims(&[1, 4, 7]), |x| ops::softmax(x, 5)];
        for function in functions {
            Host::read(function(reversed(&Device::flex()))).assert_near(function(reversed(&Device::default())), 1e-6);
        }
        assert_eq!(["matmul", "sum", "softmax"].map(calls_on_tiles), [1; 3]);
    });
}
