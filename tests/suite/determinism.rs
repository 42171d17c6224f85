use burn::prelude::*;
use burn::tensor::DType;
use burn_tile::ops;

use crate::fused_ops::{block, block_leaves};
use crate::process::{Cache, OPTIMISED, TUNED, as_child, installed};
use crate::reference::Host;
use crate::support::{assert_on_tiles, calls_on_tiles, plans_of};
use crate::twin::evaluate;

#[test]
fn repeatable_gives_the_same_bits_in_every_call_and_process() {
    as_child(|role| {
        burn_tile::install().unwrap();
        let [lhs, rhs] = [1, 2].map(|seed| Host::noise([1 << 20, 1], DType::F32, seed).upload());
        let results: Vec<_> = (0..10).map(|_| Host::read(lhs.clone().transpose().matmul(rhs.clone())).values).collect();
        assert_on_tiles(10);
        if role == "repeatable" {
            let plan = burn_tile::report().rows()[0].plan.unwrap().to_string();
            assert!(plan.contains("workspace") || plan.contains("stream-k"), "K should still be split: {plan}");
            assert!(results.iter().all(|it| *it == results[0]));
        }
        format!("{:?}", results[0])
    });
    let repeatable = |cache: &Cache, tune| {
        cache.run("repeatable", &[("BURN_TILE_DETERMINISM", "repeatable"), ("BURN_TILE_TUNE", tune)]).answer
    };
    let tuned = Cache::new();
    tuned.run("tuning", TUNED);
    let first = repeatable(&Cache::new(), "off");
    assert_eq!(first, repeatable(&Cache::new(), "full"));
    assert_eq!(first, repeatable(&tuned, "lazy"));
}

#[test]
fn batch_invariant_gives_a_row_the_same_bits_in_any_batch() {
    installed(&[("BURN_TILE_DETERMINISM", "batch-invariant"), OPTIMISED], || {
        for dtype in [DType::F32, DType::F16] {
            let rows = Host::noise([2048, 1001], dtype, 1).upload_laid_out(false, dtype);
            let weights = Host::noise([1001, 24], dtype, 2).upload_laid_out(false, dtype);
            let row_700 = |batch: std::ops::Range<usize>| {
                let result = rows.clone().slice(s![batch.clone(), ..]).matmul(weights.clone());
                Host::read(result.slice(s![700 - batch.start..701 - batch.start, ..])).values
            };
            let alone = row_700(700..701);
            assert_eq!(alone, row_700(0..2048));
            assert_eq!(alone, row_700(697..702));
        }
        assert_on_tiles(6);
        let report = burn_tile::report();
        assert!(report.rows().iter().any(|row| row.plan != report.rows()[0].plan), "the tiles should follow the batch");
    });
}

#[test]
fn repeatable_covers_reductions_and_fused_ops() {
    as_child(|_| {
        burn_tile::install().unwrap();
        let (leaves, device) = (block_leaves(60_000), Device::default().autodiff());
        let tall = Host::noise([2_000_000, 2], DType::F32, 1).upload();
        let bits = || {
            let mut results = evaluate(&block, &leaves, DType::F32, &device);
            results.extend([tall.clone().sum(), tall.clone().abs().mean()].map(Host::read));
            format!("{:?}", results.iter().map(|it| &it.values[..it.values.len().min(64)]).collect::<Vec<_>>())
        };
        let (first, report) = (bits(), burn_tile::report());
        assert_eq!(first, bits());
        assert!(!report.to_string().contains("atomic") && plans_of("mean")[0].contains("workspace"), "{report}");
        first
    });
    let run = |tune| Cache::new().run("", &[("BURN_TILE_DETERMINISM", "repeatable"), ("BURN_TILE_TUNE", tune)]).answer;
    assert_eq!(run("off"), run("full"));
}

#[test]
fn batch_invariant_covers_reductions_and_fused_ops() {
    installed(&[("BURN_TILE_DETERMINISM", "batch-invariant")], || {
        let functions: [fn(Tensor<2>) -> Tensor<2>; 5] = [
            |x| x.sum_dim(1),
            |x| (x.transpose() * 3.0).mean_dim(0).transpose(),
            |x| ops::softmax(x, 1),
            |x| ops::layer_norm(x.clone(), Tensor::ones([x.dims()[1]], &x.device()), None, 1e-5),
            |x| ops::rms_norm(x.clone(), Tensor::ones([x.dims()[1]], &x.device()), 1e-5),
        ];
        for [rows, length] in [[2048, 1000], [12, 70_001]] {
            let x = Host::noise([rows, length], DType::F32, 1).upload();
            for function in functions {
                let row_7 = |batch: std::ops::Range<usize>| {
                    let result = function(x.clone().slice(s![batch.clone(), ..]));
                    Host::read(result.slice(s![7 - batch.start..8 - batch.start, ..])).values
                };
                assert!(row_7(7..8) == row_7(0..rows) && row_7(7..8) == row_7(5..10), "{}", burn_tile::report());
            }
        }
        assert_eq!(["sum", "mean", "softmax", "layer-norm", "rms-norm"].map(calls_on_tiles), [8; 5]);
        assert!(plans_of("softmax").iter().any(|plan| plan.contains("workspace")), "{}", burn_tile::report());
    });
}
