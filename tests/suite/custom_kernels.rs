//! Kernels written on the public tile API alone.

use burn::tensor::{DType, Device, Tensor};
use burn_tile::ops::{self, Custom};
use burn_tile::tile::cubecl::{self, prelude::*};
use burn_tile::tile::{Kernel, Operands, Role, Tile};
use burn_tile_examples::custom_kernel::{self, WeightedGram, weighted_gram};

use crate::process::{Cache, FORCED, OPTIMISED, as_child, isolated};
use crate::reference::Host;
use crate::support::{calls_on_tiles, plans_of};
use crate::twin::{assert_agree, dtypes, flat, noise};

#[test]
fn the_example_has_the_values_and_gradients_of_its_composition() {
    isolated(FORCED, || {
        let mut cases: Vec<_> = dtypes().into_iter().map(|dtype| ([64, 8], dtype)).collect();
        cases.extend([[1, 1], [37, 13], [20_001, 6]].map(|shape| (shape, DType::F32)));
        for ([samples, features], dtype) in cases.iter().copied() {
            let leaves = [noise(samples * features, dtype, 1), noise(samples, dtype, 2)];
            let operands = |it: &[Tensor<1>]| [0, 1].map(|nth| it[nth].clone().reshape([samples as i32, -1]));
            let ours = |it: &[Tensor<1>]| {
                let [x, weights] = operands(it);
                flat(weighted_gram(x, weights).unwrap())
            };
            let stock = |it: &[Tensor<1>]| {
                let [x, weights] = operands(it);
                flat(x.clone().transpose().matmul(x * weights))
            };
            assert_agree(&format!("{samples}x{features} {dtype:?}"), &leaves, dtype, &ours, &stock);
        }
        assert_eq!(calls_on_tiles(WeightedGram::NAME), cases.len());
        assert!(plans_of(WeightedGram::NAME).iter().any(|plan| plan.contains("atomic")), "{}", burn_tile::report());
    });
}

#[test]
fn the_example_is_tuned_and_its_choice_is_stored() {
    as_child(|role| {
        if role == "example" {
            custom_kernel::main().unwrap();
        } else {
            let ones = |columns| Tensor::ones([100_000, columns], &Device::default());
            Host::from_fn([16, 16], |_| 1e5).assert_is(weighted_gram(ones(16), ones(1)).unwrap());
        }
        let report = burn_tile::report();
        format!("{:?}", report.rows().iter().find(|row| row.problem.starts_with(WeightedGram::NAME)).unwrap().source)
    });
    let cache = Cache::new();
    let tuned = cache.run("example", &[("BURN_TILE", "force"), OPTIMISED]);
    assert!(tuned.answer == "Some(Tuned)" && !tuned.log.contains("dropping"), "{}", tuned.log);
    assert_eq!(cache.run("again", FORCED).answer, "Some(Stored)");
}

/// Each term is one more than its operand, so a term past the end of K would show. It adds at column `COLUMN`.
struct Successors<const COLUMN: usize>;

#[cube]
impl<const COLUMN: usize> Kernel for Successors<COLUMN> {
    fn add_terms(tile: &mut Tile, operands: &Operands) {
        #[unroll]
        for row in 0..tile.rows() {
            tile.add(row, COLUMN, operands.value(0usize, row) + 1.0);
        }
    }
}

impl<const COLUMN: usize> Custom for Successors<COLUMN> {
    const NAME: &str = if COLUMN == 0 { "successors" } else { "misplaced" };
    const ROLES: &[Role] = &[Role::Rows];

    fn on_burn(operands: &[Tensor<2>]) -> Tensor<2> {
        (operands[0].clone() + 1.0).sum_dim(1)
    }

    fn gradient(_: usize, operands: &[Tensor<2>], output: Tensor<2>) -> Tensor<2> {
        output.cast(DType::F32).expand(operands[0].shape())
    }
}

#[test]
fn no_term_is_added_past_the_end_and_other_backends_compose() {
    isolated(FORCED, || {
        for (shape, transposed) in [([5, 0], false), ([3, 1], false), ([9, 1003], false), ([9, 1003], true)] {
            let x = Host::integers(shape, 1);
            let expected = x.map(|_, it| it + 1.0).matmul(&Host::from_fn([shape[1], 1], |_| 1.0));
            expected.assert_is(ops::custom::<Successors<0>>(&[x.upload_laid_out(transposed, DType::F32)]).unwrap());
        }
        assert_eq!(calls_on_tiles("successors"), 4);
        let on_cpu = ops::custom::<Successors<0>>(&[Tensor::ones([1, 3], &Device::flex())]).unwrap();
        assert_eq!((on_cpu.into_scalar::<f32>(), burn_tile::report().tile_launches()), (6.0, 4));
    });
}

#[test]
fn a_gradient_in_a_wider_type_is_cast_to_its_operands() {
    isolated(FORCED, || {
        let function = |it: &[Tensor<1>]| {
            flat(ops::custom::<Successors<0>>(&[ops::log_softmax(it[0].clone().reshape([3, 8]), 1)]).unwrap())
        };
        let stock = |it: &[Tensor<1>]| {
            flat((burn::tensor::activation::log_softmax(it[0].clone().reshape([3, 8]), 1) + 1.0).sum_dim(1))
        };
        assert_agree("f16", &[noise(24, DType::F16, 1)], DType::F16, &function, &stock);
        assert_eq!(["successors", "log-softmax-backward"].map(calls_on_tiles), [1, 1]);
    });
}

#[test]
fn a_kernel_that_cannot_compile_is_an_error_and_the_next_one_runs() {
    isolated(FORCED, || {
        let x = [Tensor::ones([4, 100], &Device::default())];
        let error = ops::custom::<Successors<99>>(&x).unwrap().try_into_data().unwrap_err().to_string();
        assert!(error.contains("misplaced") && error.contains("the tile has no column 99"), "{error}");
        Host::from_fn([4, 1], |_| 200.0).assert_is(ops::custom::<Successors<0>>(&x).unwrap());
    });
}

#[test]
fn operands_that_do_not_fit_their_roles_are_named() {
    isolated(FORCED, || {
        let refused = |shapes: &[[usize; 2]]| {
            let operands: Vec<_> = shapes.iter().map(|shape| Tensor::ones(*shape, &Device::default())).collect();
            ops::custom::<WeightedGram>(&operands).unwrap_err().to_string()
        };
        assert_eq!(refused(&[[2, 9]]), "weighted-gram: it takes 3 operands, and was given 1");
        assert!(refused(&[[2, 9], [9, 2], [9, 2]]).contains("operand 1 is [9, 2], and one for each term is [K, 1]"));
        let error = refused(&[[2, 9], [9, 1], [8, 2]]);
        assert!(error.contains("operand 0 is [2, 9]") && error.contains("operand 2 is [8, 2]"), "{error}");
    });
}
