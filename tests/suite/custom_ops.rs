use burn::prelude::*;
use burn::tensor::DType;
use burn_tile::{Error, Plan, Refusal, ops};

use crate::process::{FORCED, isolated};
use crate::reference::Host;
use crate::support::{assert_on_tiles, plan, refusal};

fn message<const D: usize>(result: Result<Tensor<D>, Error>) -> String {
    result.map(drop).unwrap_err().to_string()
}

#[test]
fn gradients_match_the_cpu_backend_without_install() {
    isolated(FORCED, || {
        let hosts =
            [Host::integers([2, 1, 5, 19], 1), Host::integers([1, 3, 19, 7], 2), Host::integers([2, 3, 5, 7], 3)];
        let gradients = |device: Device, product: fn([Tensor<4>; 3]) -> Tensor<4>| {
            let leaves = hosts.each_ref().map(|it| it.upload_as(DType::F32, &device).require_grad());
            // Scaling the operands gives checkpointing something to compute again.
            let y = product(leaves.clone().map(|it| it * 2.0));
            let grads = (y * hosts[2].upload_as(DType::F32, &device)).sum().backward();
            leaves.map(|leaf| leaf.grad(&grads).unwrap())
        };
        let expected = gradients(Device::flex().autodiff(), |[a, b, c]| a.matmul(b) + c).map(Host::read);
        let products: [fn([Tensor<4>; 3]) -> Tensor<4>; 2] =
            [|[a, b, c]| ops::matmul(a, b) + c, |[a, b, c]| ops::matmul_accumulate(c, a, b).unwrap()];
        for device in [Device::default().autodiff(), Device::default().autodiff().gradient_checkpointing()] {
            for product in products {
                expected
                    .iter()
                    .zip(gradients(device.clone(), product))
                    .for_each(|(expected, actual)| expected.assert_is(actual));
            }
        }
        assert_on_tiles(4 * 3);
    });
}

#[test]
fn a_constant_operand_costs_no_backward_product() {
    isolated(FORCED, || {
        let device = Device::default().autodiff();
        let (x, w) = (Host::integers([5, 9], 1), Host::integers([9, 4], 2));
        let weights = w.upload_as(DType::F32, &device).require_grad();
        let grads = ops::matmul(x.upload_as(DType::F32, &device), weights.clone()).sum().backward();
        x.transposed().matmul(&Host::from_fn([5, 4], |_| 1.0)).assert_is(weights.grad(&grads).unwrap());
        assert_on_tiles(2);
    });
}

#[test]
fn accumulating_leaves_a_shared_target_alone() {
    isolated(FORCED, || {
        let (x, w, target) = (Host::integers([3, 9000], 1), Host::integers([9000, 5], 2), Host::integers([3, 5], 3));
        let expected = x.matmul(&w).map(|index, sum| sum + target.values[index]);
        for transposed in [false, true] {
            let shared = target.upload_laid_out(transposed, DType::F32);
            expected.assert_is(ops::matmul_accumulate(shared.clone(), x.upload(), w.upload()).unwrap());
            target.assert_is(shared);
        }
        assert_on_tiles(2);
    });
}

#[test]
fn another_backend_runs_burns_product_and_says_so() {
    isolated(FORCED, || {
        let x = Host::integers([3, 3], 1);
        let operand = x.upload_as(DType::F32, &Device::flex());
        x.matmul(&x).assert_is(ops::matmul(operand.clone(), operand.clone()));
        assert!(matches!(ops::matmul_plans(&operand, &operand), Err(Error::NotServed(_))));
        let report = burn_tile::report();
        assert_eq!(report.tile_launches(), 0);
        assert_eq!(report.rows()[0].reason, Some(burn_tile::Reason::OtherBackend), "{report}");
    });
}

#[test]
fn mismatches_name_both_operands() {
    isolated(FORCED, || {
        let tensor = |shape: [usize; 3]| Host::integers(shape, 1).upload();
        let on_host = Host::integers([1, 4, 5], 1).upload_as(DType::F32, &Device::flex());
        let cases = [
            (
                ops::try_matmul(tensor([1, 3, 4]), tensor([1, 6, 5])),
                ["inner dimensions", "lhs is [1, 3, 4]", "rhs is [1, 6, 5]"],
            ),
            (ops::try_matmul(tensor([2, 3, 4]), tensor([3, 4, 5])), ["do not broadcast", "[2, 3, 4]", "[3, 4, 5]"]),
            (ops::try_matmul(tensor([1, 3, 4]), on_host), ["devices differ", "Cube", "Flex"]),
            (ops::try_matmul(tensor([1, 3, 4]), tensor([1, 4, 5]).cast(DType::F64)), ["types differ", "f32", "f64"]),
            (
                ops::matmul_accumulate(tensor([1, 3, 6]), tensor([1, 3, 4]), tensor([1, 4, 5])),
                ["target is [1, 3, 6]", "rhs", "[1, 4, 5]"],
            ),
        ];
        for (result, parts) in cases {
            let message = message(result);
            assert!(parts.iter().all(|part| message.contains(part)), "{message}");
        }
        let vector = || Host::integers([4], 1).upload();
        assert!(message(ops::try_matmul(vector(), vector())).contains("two dimensions"));
    });
}

#[test]
fn a_pinned_plan_that_cannot_run_names_the_limit() {
    isolated(FORCED, || {
        let pin = |size: usize, kernel: &str, merge: &str| {
            let operand = || Host::integers([1, 1], 1).upload().expand([size, size]);
            refusal(ops::matmul_with(operand(), operand(), plan(kernel, merge)))
        };
        let limit = |refusal: Refusal| match refusal {
            Refusal::Limit { what, needed, limit, .. } if needed > limit => what,
            other => panic!("{other}"),
        };
        assert_eq!(limit(pin(8, "m8x32x1 n8x32x1 k1x1x1 v4 fma direct", "whole")), "units in a cube");
        assert_eq!(limit(pin(8, "m4x4x32 n4x4x4 k1x1x64 v4 fma staged:2", "whole")), "bytes of shared memory");
        assert_eq!(limit(pin(2048, "m1x1x1 n1x8x1 k1x1x1 v1 fma direct", "workspace:64")), "bytes of scratch memory");
        assert!(matches!(pin(8, "m1x5x1 n1x5x1 k1x4x1 v4 matrix staged:1", "whole"), Refusal::Missing(_)));
        assert!(matches!(pin(8, "m1x1x1 n1x8x1 k1x1x3 v4 fma staged:1", "whole"), Refusal::Malformed(_)));
        assert_on_tiles(0);
    });
}

#[test]
fn a_misspelt_plan_names_the_word() {
    for (text, word) in [
        ("m1x1x8 n1x8 k1x1x4 v4 fma direct whole", "`n1x8`"),
        ("m1x1x0 n1x8x1 k1x1x4 v4 fma direct whole", "`m1x1x0`"),
        ("m1x1x8 n1x8x1 k1x1x4 v4 fma direct atomic:0", "`atomic:0`"),
        ("fast", "seven words"),
    ] {
        let message = text.parse::<Plan>().unwrap_err().to_string();
        assert!(message.contains(word), "{message}");
    }
}
