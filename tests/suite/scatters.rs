//! Additions at indices, as an embedding's gradient makes them.

use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::IndexingUpdateOp::Add;
use burn_tile_examples::gpt::fused::FusedGpt;

use crate::process::{Cache, FORCED, as_child, installed};
use crate::reference::Host;
use crate::support::{calls_on_tiles, plans_of};
use crate::training::{STEPS, losses, small_gpt};

const NAME: &str = "scatter-add";

fn indices<const D: usize>(shape: [usize; D], end: usize, device: &Device) -> Tensor<D, Int> {
    let each = (0..shape.iter().product()).map(|nth: usize| (nth * nth / 3 % end) as i32);
    Tensor::from_data(TensorData::new(each.collect(), shape), device)
}

#[test]
fn repeated_indices_add_up_along_any_dimension_in_either_order() {
    for determinism in ["off", "repeatable"] {
        installed(&[FORCED[0], FORCED[1], ("BURN_TILE_DETERMINISM", determinism)], || {
            for (dim, count, dtype) in [(0, 1100, DType::F32), (1, 40, DType::F16), (2, 7, DType::F32)] {
                let (shape, mut given) = ([6, 3, 8], [6, 3, 8]);
                given[dim] = count;
                let results = |dtype, device: Device| {
                    let [target, values] = [shape, given].map(|it| Host::integers(it, 1).upload_as(dtype, &device));
                    let by_slice =
                        target.clone().select_assign(dim, indices([count], shape[dim], &device), values.clone(), Add);
                    let by_value =
                        (target.clone() + 1.0).scatter(dim, indices(given, shape[dim], &device), values, Add);
                    [by_slice, by_value, target].map(|it| Host::read(it).values)
                };
                assert_eq!(results(dtype, Device::default()), results(DType::F64, Device::flex()), "along {dim}");
            }
            let is_ordered = std::env::var("BURN_TILE_DETERMINISM").unwrap() != "off";
            assert_eq!(calls_on_tiles(NAME), 6);
            assert!(!is_ordered || plans_of(NAME).iter().all(|it| it.contains("whole")), "{}", burn_tile::report());
        });
    }
}

#[test]
fn an_index_out_of_range_adds_nothing_and_half_types_round_once() {
    installed(FORCED, || {
        let device = Device::default();
        for dtype in [DType::F32, DType::F16] {
            let mut each = vec![1i64; 3000];
            each.extend([-1, 2, 1 << 32, i64::MIN]);
            let (at, ones) =
                (Tensor::from_data(&each[..], (&device, DType::I64)), Tensor::ones([3004, 1], (&device, dtype)));
            let sums = Tensor::<2>::zeros([2, 1], (&device, dtype)).select_assign(0, at, ones, Add);
            assert_eq!(Host::read(sums).values, [0.0, 3000.0]);
        }
        assert_eq!(calls_on_tiles(NAME), 2);
    });
}

#[test]
fn under_repeatable_a_whole_gpts_training_repeats_bit_for_bit() {
    as_child(|_| {
        burn_tile::install().unwrap();
        let ((config, weights), device) = (small_gpt(), Device::default().autodiff());
        let stock = || config.init(&device).load_record(weights.clone());
        let curves = [losses(stock(), &device), losses(FusedGpt::from(stock()), &device)];
        assert!(calls_on_tiles(NAME) >= 4 * STEPS && !burn_tile::report().to_string().contains("atomic"));
        format!("{curves:?}")
    });
    let run = || Cache::new().run("", &[("BURN_TILE_DETERMINISM", "repeatable")]).answer;
    assert_eq!(run(), run());
}
