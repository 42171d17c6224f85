use burn::prelude::*;
use burn::tensor::DType;

use crate::process::{Cache, as_child, installed};
use crate::reference::Host;
use crate::support::assert_on_tiles;

#[test]
fn repeatable_gives_the_same_bits_in_every_call_and_process() {
    as_child(|role| {
        burn_tile::install().unwrap();
        let [lhs, rhs] = [1, 2].map(|seed| Host::noise([100_000, 16], DType::F32, seed).upload());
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
    tuned.run("tuning", &[("BURN_TILE", "force"), ("BURN_TILE_TUNE", "full")]);
    let first = repeatable(&Cache::new(), "off");
    assert_eq!(first, repeatable(&Cache::new(), "full"));
    assert_eq!(first, repeatable(&tuned, "lazy"));
}

#[test]
fn batch_invariant_gives_a_row_the_same_bits_in_any_batch() {
    installed(&[("BURN_TILE_DETERMINISM", "batch-invariant")], || {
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
