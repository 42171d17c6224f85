//! FP8 plans on CUDA, for value.

use cubecl::future::block_on;
use cubecl::quant::scheme::QuantValue::{E4M3, E5M2};
use cubecl::quant::scheme::{QuantValue, ScaleDtype};

use super::{Codes, Fp8Family};
use crate::kernels::matmul::self_check::scrambled;
use crate::kernels::matmul::{Product, ProductLaunch};
use crate::testing::*;
use crate::tile::{Element, Executor, Fp8, Plan, Refusal, Scheme};
use crate::tune::{Family, Tunable};

fn scheme(value: QuantValue, block: Option<[usize; 2]>) -> Scheme {
    Scheme { value, block, scale: ScaleDtype::F32, format: None }
}

fn runs(executor: &Executor, plan: &Plan) -> bool {
    is_accepted(Fp8Family::ANY.check(plan, &executor.hardware).and(plan.check_tiles(Element::F16, &executor.hardware)))
}

fn sums(executor: &Executor, codes: [Codes; 2], plan: Plan) -> Vec<f32> {
    let product = Product::of_codes(executor, codes).unwrap();
    let result = executor.rows(product.space.m, product.space.n, Element::F32);
    assert!(product.exercises(&plan), "{plan}");
    product.run(executor, plan, &result).unwrap();
    read_rows(&executor.client, &result, product.space.cells())
}

#[test]
fn each_instruction_and_loader_scales_each_kind_of_block() {
    let executor = cuda();
    let cases = [
        (
            "m8x16x1 n1x8x16 k1x16x4 v8 wgmma tma:4 whole",
            [scheme(E4M3, Some([1, 128])), scheme(E4M3, Some([128, 128]))],
        ),
        (
            "m4x16x2 n1x8x4 k1x16x1 v8 wgmma tma:3 tma-atomic:3",
            [scheme(E5M2, Some([48, 32])), scheme(E4M3, Some([1, 96]))],
        ),
        ("m4x16x1 n1x8x8 k1x16x4 v8 wgmma async:3 workspace:2", [scheme(E4M3, None), scheme(E5M2, None)]),
        (
            "m8x16x1 n1x8x4 k1x16x2 v8 wgmma staged:2 atomic:2",
            [scheme(E5M2, Some([3, 64])), scheme(E5M2, Some([16, 64]))],
        ),
        ("m2x16x2 n2x8x4 k1x16x4 v8 mma async:3 whole", [scheme(E4M3, Some([1, 128])), scheme(E5M2, Some([6, 128]))]),
        ("m1x16x1 n4x8x2 k1x16x1 v8 mma staged:2 atomic:2", [scheme(E5M2, None), scheme(E4M3, Some([1, 32]))]),
    ];
    for (plan, schemes) in
        cases.map(|it| (it.0.parse::<Plan>().unwrap(), it.1)).into_iter().filter(|it| runs(&executor, &it.0))
    {
        let p = plan.partitioning;
        let ([m, n], k) = ([p.m.tile() + 11, p.n.tile() + 4], 12 * p.k.tile() + 20);
        let (integer, scale) = (
            |side: usize, free, term| scrambled(side * m + free, term, 3),
            |a: usize, b: usize| (1 + (a + 2 * b) % 3) as f32,
        );
        let factor = |side: usize, free: usize, term: usize| {
            integer(side, free, term) * schemes[side].block.map_or(1.0, |block| scale(free / block[0], term / block[1]))
        };
        let codes = [0, 1].map(|side| {
            Codes::of_integers(&executor, [[m, n][side], k], schemes[side], |a, b| integer(side, a, b), scale)
        });
        for (cell, actual) in
            guards::watching(&executor.client, || sums(&executor, codes, plan)).into_iter().enumerate()
        {
            let expected: f32 = (0..k).map(|term| factor(0, cell / n, term) * factor(1, cell % n, term)).sum();
            assert_eq!(actual, expected, "{plan}: row {}, column {}", cell / n, cell % n);
        }
    }
}

/// The hardware's own sum would stop taking ones at about 2^14.
#[test]
fn a_long_sum_keeps_its_small_terms() {
    let (executor, k) = (cuda(), 40_000);
    for plan in ["m4x16x1 n1x8x1 k1x16x4 v8 wgmma tma:3 whole", "m1x16x1 n1x8x1 k1x16x4 v8 mma async:3 whole"] {
        let plan: Plan = plan.parse().unwrap();
        let codes =
            [3, 4].map(|free| Codes::of_integers(&executor, [free, k], scheme(E4M3, None), |_, _| 1.0, |_, _| 1.0));
        if runs(&executor, &plan) {
            assert_eq!(sums(&executor, codes, plan), [k as f32; 12], "{plan}");
        }
    }
}

#[test]
fn no_step_crosses_a_block() {
    let (executor, blocks) = (cuda(), |terms| scheme(E4M3, Some([1, terms])));
    assert_eq!(
        [128, 96, 64, 16].map(|it| Fp8::of([scheme(E5M2, None), blocks(it)]).map(|it| it.longest_step())),
        [Some(64), Some(16), Some(32), None]
    );
    let codes = [(); 2].map(|()| Codes::of_integers(&executor, [8, 256], blocks(64), |_, _| 1.0, |_, _| 1.0));
    let (product, plan) =
        (Product::of_codes(&executor, codes).unwrap(), "m1x16x1 n1x8x1 k1x16x4 v8 mma staged:2 whole".parse().unwrap());
    if runs(&executor, &plan) {
        let refusal: Refusal = ProductLaunch::new(&executor, &product, plan).err().unwrap();
        assert!(refusal.to_string().contains("FP8 terms in a step"), "{refusal}");
    }
}

#[test]
fn every_fp8_path_passes_its_self_check() {
    let executor = cuda();
    let paths = Fp8Family::ANY.paths(&executor.hardware);
    assert_eq!(paths.is_empty(), !crate::ops::table::device_has("FP8 matrix instruction", executor.hardware.fp8));
    for path in paths {
        assert_eq!(Fp8Family::ANY.self_check(&executor, path).and_then(block_on), Ok(()), "{path}");
    }
}
