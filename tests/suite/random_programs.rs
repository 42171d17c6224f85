//! Short random graphs of views, products, reductions and element-wise operations, with tensors reused and
//! dropped, against Burn's CPU backend. They exercise the fuser's choice of segments.

use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::activation::relu;

use crate::process::{FORCED, installed};
use crate::reference::Host;

const SIDE: usize = 4;

/// Every draw is independent of the device, so a seed is the same program on both.
fn run(seed: u64, device: &Device) -> Vec<Host<2>> {
    let mut random = fastrand::Rng::with_seed(seed);
    let input = |nth| Host::integers([SIDE, SIDE], seed * 8 + nth).upload_as(DType::F32, device);
    let (mut live, bias): (Vec<Tensor<2>>, _) =
        ((0..3).map(input).collect(), Host::integers([SIDE], seed).upload_as(DType::F32, device));
    // Clamping keeps values small enough to be exact, even in tf32.
    let tame = |tensor: Tensor<2>| tensor.clamp(-9.0, 9.0);
    for _ in 0..random.usize(2..9) {
        let mut operand = |random: &mut fastrand::Rng| match random.usize(..live.len()) {
            index if live.len() > 2 && random.bool() => live.swap_remove(index),
            index => live[index].clone(),
        };
        let x = operand(&mut random);
        let result = match random.u8(..13) {
            0 | 1 => tame(x.matmul(operand(&mut random))),
            2 => tame(burn_tile::ops::matmul(x, operand(&mut random))),
            3 => tame(x.matmul(operand(&mut random)) + bias.clone().unsqueeze()),
            4 => tame(
                relu((x.matmul(operand(&mut random)) + bias.clone().unsqueeze()).reshape([2, 2, SIDE]))
                    .reshape([SIDE, SIDE]),
            ),
            5 => x.transpose(),
            6 => x.reshape([SIDE * SIDE]).reshape([SIDE, SIDE]),
            7 => tame(x - operand(&mut random)),
            8 => x.abs(),
            9 => tame(x.sum_dim(random.usize(..2)) - operand(&mut random)),
            10 => tame(((x * operand(&mut random)).max_dim(random.usize(..2)) - 1.0).expand([SIDE, SIDE])),
            11 => tame(x.clone().abs().argmin(1).float() + x.sum().unsqueeze() + operand(&mut random)),
            _ => tame(x.clone().matmul(x.clone()) - x.transpose()),
        };
        match random.u8(..8) {
            0 => drop(result),
            1 => {
                drop(result.clone().sum() * 2.0);
                live.push(result);
            }
            _ => live.push(result),
        }
    }
    live.into_iter().map(Host::read).collect()
}

#[test]
fn random_graphs_match_the_cpu_backend() {
    installed(FORCED, || {
        let programs = std::env::var("BURN_TILE_TEST_PROGRAMS").map_or(150, |count| count.parse().unwrap());
        for seed in 0..programs {
            for (expected, actual) in run(seed, &Device::flex()).iter().zip(run(seed, &Device::default())) {
                assert_eq!(expected.values, actual.values, "seed {seed}");
            }
        }
        let report = burn_tile::report();
        println!("{report}");
        assert!(report.tile_launches() > programs, "{report}");
    });
}
