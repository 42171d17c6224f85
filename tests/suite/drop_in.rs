//! Burn's own operations after `install`: what is taken over, and what is handed back.

use burn::nn::LinearConfig;
use burn::prelude::*;
use burn::tensor::DType;
use burn_std::Metadata;
use cubecl::zspace::Tiling;

use crate::process::{FORCED, installed};
use crate::reference::Host;
use crate::support::{assert_on_tiles, calls_on_tiles, launches, reinterpret};

#[track_caller]
fn assert_on_burn(reason: &str) {
    let report = burn_tile::report();
    let products: Vec<_> = report.rows().iter().filter(|row| row.problem.starts_with("matmul")).collect();
    assert!(
        matches!(products[..], [row] if row.reason.as_ref().is_some_and(|it| it.to_string() == reason)),
        "{report}"
    );
    assert!(report.to_string().contains(reason));
}

#[test]
fn linear_runs_on_tiles_forward_and_backward() {
    installed(FORCED, || {
        let (x, seed) = (Host::integers([3, 17, 29], 1), Host::integers([3, 17, 11], 2));
        let on_host = LinearConfig::new(29, 11).init(&Device::flex().autodiff());
        let [expected, actual] = [Device::flex().autodiff(), Device::default().autodiff()].map(|device| {
            let (layer, x) = (on_host.clone().fork(&device), x.upload_as(DType::F32, &device).require_grad());
            let y = layer.forward(x.clone());
            let grads = (y.clone() * seed.upload_as(DType::F32, &device)).sum().backward();
            (y.inner(), x.grad(&grads).unwrap(), layer.weight.grad(&grads).unwrap())
        });
        // The bound admits tf32, which rounds the weights.
        Host::read(expected.0).assert_near(actual.0, 3e-3);
        Host::read(expected.1).assert_near(actual.1, 3e-3);
        Host::read(expected.2).assert_is(actual.2);
        assert_on_tiles(3);
    });
}

#[test]
fn a_product_after_a_lone_operation_does_not_slip_past() {
    installed(FORCED, || {
        let (x, w) = (Host::integers([6, 9], 1), Host::integers([9, 9], 2));
        let (left, right) = (x.upload(), w.upload());
        x.map(|_, it| it.abs()).matmul(&w).assert_is(left.clone().abs().matmul(right.clone()));
        x.matmul(&w).matmul(&w).assert_is(left.matmul(right.clone()).matmul(right));
        assert_on_tiles(3);
    });
}

#[test]
fn a_sum_over_the_batch_becomes_a_longer_k() {
    installed(FORCED, || {
        let (x, grad) = (Host::integers([2, 3, 10, 5], 1), Host::integers([2, 3, 10, 6], 2));
        let programs: [fn(Tensor<4>, Tensor<4>) -> Tensor<4>; 5] = [
            |x, grad| x.transpose().matmul(grad).sum_dims(&[0, 1]),
            |x, grad| x.transpose().matmul(grad).sum_dim(0) * 2.0,
            |x, grad| x.transpose().matmul(grad.slice(s![..1, ..1])).sum_dim(1),
            // These two still need the batched product.
            |x, grad| x.transpose().matmul(grad).sum_dim(2),
            |x, grad| {
                let product = x.transpose().matmul(grad);
                product.clone().sum_dim(0) + product
            },
        ];
        for program in programs {
            let on = |device| program(x.upload_as(DType::F32, &device), grad.upload_as(DType::F32, &device));
            Host::read(on(Device::flex())).assert_is(on(Device::default()));
        }
        assert_on_tiles(5);
        let report = burn_tile::report();
        let problems: Vec<_> = report
            .rows()
            .iter()
            .filter_map(|row| Some((row.problem.strip_prefix("matmul f32 ")?, row.calls)))
            .collect();
        let expected = [("5x6x10 TN batch 6", 2), ("10x6x30 TN", 1), ("5x6x20 TN batch 3", 1), ("5x6x60 TN", 1)];
        assert_eq!((problems, ["sum", "sum-and-sweep"].map(calls_on_tiles)), (expected.into(), [1, 1]));
    });
}

#[test]
fn a_product_in_the_tail_of_a_drained_queue_does_not_slip_past() {
    installed(FORCED, || {
        let (x, w) = (Host::integers([6, 9], 1), Host::integers([9, 9], 2));
        let (left, right) = (x.upload(), w.upload());
        // A chain that is still open keeps Burn searching until the read.
        let unrelated = w.upload().abs() + 1.0;
        x.map(|_, it| it.abs() + 1.0).matmul(&w).assert_is((left.abs() + 1.0).matmul(right));
        w.map(|_, it| it.abs() + 1.0).assert_is(unrelated);
        assert_on_tiles(1);
    });
}

#[test]
fn integers_run_on_burn() {
    installed(FORCED, || {
        let x = Tensor::<2, Int>::from_data([[1, 2], [3, 4]], &Device::default());
        assert_eq!(x.clone().matmul(x).into_data().iter::<i32>().collect::<Vec<_>>(), [7, 10, 15, 22]);
        assert_on_burn("the operands are integers");
    });
}

#[test]
fn burns_storage_tiled_weights_are_read_in_place() {
    installed(FORCED, || {
        let (x, w) = (Host::integers([16, 32], 1), Host::integers([32, 32], 2));
        let stored = w.upload().reshape([2, 16, 2, 16]).swap_dims(1, 2).reshape([1024]);
        let tiled: Tensor<2> = reinterpret(stored, |it| {
            *it.meta =
                Metadata::new([2, 2, 16, 16], [512, 256, 16, 1]).with_tiling(Tiling::new(&[2, 2]).unwrap()).unwrap();
        });
        x.matmul(&w).map(|_, sum| sum + 1.0).assert_is(x.upload().matmul(tiled) + 1.0);
        assert_eq!(calls_on_tiles("packed-matmul"), 1);
    });
}

#[test]
fn off_is_stock_burn() {
    installed(&[("BURN_TILE", "off")], || {
        let x = Host::integers([2, 2], 1);
        let (product, kernels) = launches(|| x.upload().matmul(x.upload()));
        x.matmul(&x).assert_is(product);
        assert!(!kernels.is_empty() && kernels.iter().all(|name| !name.contains("burn_tile")), "{kernels:?}");
        x.matmul(&x).assert_is(burn_tile::ops::matmul(x.upload(), x.upload()));
        assert_on_burn("burn-tile is off");
        assert_eq!(burn_tile::report().tile_launches(), 0);
    });
}

#[test]
fn the_report_has_a_row_for_each_of_burns_kernels() {
    installed(FORCED, || {
        let x = Host::integers([4, 6], 1).upload();
        let (_kept, kernels) = launches(|| {
            let view = x.clone().transpose().unsqueeze::<3>();
            let product = x.clone().matmul(x.clone().transpose()).flip([0]);
            (view, (product * 2.0).exp().cumsum(1), x.clone().transpose().reshape([24]))
        });
        let report = burn_tile::report();
        let rows: Vec<_> = report.rows().iter().map(|it| (&it.problem[..], it.calls, it.reason.is_some())).collect();
        let on_burn = ["cum-sum f32 [4, 4]", "flip f32 [4, 4]", "mul-scalar+exp f32 [4, 4]", "reshape f32 [24]"];
        assert_eq!(rows[1..], on_burn.map(|it| (it, 1, true)), "{report}");
        assert_eq!(kernels.iter().filter(|it| !it.contains("burn_tile")).count(), 4, "{kernels:?}");
        assert!(report.to_string().starts_with("burn-tile: 1 calls on tile kernels, 4 on Burn's"), "{report}");
    });
}

#[test]
fn the_report_counts_burns_kernels_only_if_it_sees_them() {
    crate::process::isolated(FORCED, || {
        let x = Host::integers([2, 2], 1);
        x.matmul(&x).assert_is(burn_tile::ops::matmul(x.upload(), x.upload()).flip([0]).flip([0]));
        assert!(burn_tile::report().to_string().starts_with("burn-tile: 1 calls on tile kernels\n"));
    });
}

#[test]
fn the_report_serialises() {
    installed(FORCED, || {
        let x = Host::integers([2, 2], 1);
        x.matmul(&x).assert_is(x.upload().matmul(x.upload()));
        let report = burn_tile::report();
        let json = serde_json::to_value(&report).unwrap();
        assert_eq!(json["tile_launches"], 1);
        let row = &json["rows"][0];
        assert_eq!(
            (&row["problem"], &row["calls"], &row["source"]),
            (&"matmul f32 2x2x2 NN".into(), &1.into(), &"model".into())
        );
        assert_eq!(row["plan"].as_str().unwrap().parse().ok(), report.rows()[0].plan);
    });
}
