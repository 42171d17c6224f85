use burn::module::Lora;
use burn::nn::LinearConfig;
use burn::prelude::*;
use burn::tensor::DType;

use super::kernels_of;
use crate::process::{FORCED, installed};
use crate::reference::Host;
use crate::support::{calls_on_tiles, half_types};
use crate::twin::{dtypes, flat};

/// How often a product gave a matrix of 48 by 40 from these many terms.
fn large_products(terms: usize) -> u64 {
    let is_large = |it: &&burn_tile::Row| it.problem.contains(&format!(" 48x40x{terms} "));
    burn_tile::report().rows().iter().filter(is_large).map(|it| it.calls).sum()
}

const SHAPES: [[usize; 2]; 4] = [[9, 48], [9, 40], [48, 2], [2, 40]];

fn both_sides(large: Tensor<2>, it: &[Tensor<2>]) -> Vec<Tensor<1>> {
    [large.clone().matmul(it[3].clone().transpose()), it[2].clone().transpose().matmul(large)].map(flat).into()
}

fn gradient(it: &[Tensor<2>]) -> Tensor<2> {
    it[0].clone().transpose().matmul(it[1].clone())
}

#[test]
fn a_matrix_that_only_meets_thin_ones_is_never_formed() {
    installed(FORCED, || {
        for dtype in dtypes() {
            kernels_of("scaled", &SHAPES, dtype, &|it| both_sides(gradient(it) * 0.25, it));
        }
        kernels_of("bare", &SHAPES, DType::F32, &|it| both_sides(gradient(it), it));

        let device = Device::default().autodiff();
        let layer = LinearConfig::new(48, 40).init(&device).apply_lora(Lora::new(2, 4.0));
        let gradients =
            layer.forward(Host::noise([9, 48], DType::F32, 1).upload().autodiff()).square().sum().backward();
        assert!(
            Host::read(layer.weight.adapter().unwrap().b.grad(&gradients).unwrap()).values.iter().any(|it| *it != 0.0)
        );
        assert_eq!((large_products(9), large_products(2)), (0, 1), "{}", burn_tile::report());
    });
}

#[test]
fn the_other_order_does_not_overflow_in_f16() {
    installed(FORCED, || {
        for dtype in half_types() {
            let full = |shape, value: f64| Host::from_fn(shape, |_| value).upload_as(dtype, &Device::default());
            let factors =
                Vec::from_iter(SHAPES.into_iter().zip([1.0 / 1024.0, 64.0, 1.0, 64.0]).map(|it| full(it.0, it.1)));
            let [after, before] = both_sides(gradient(&factors), &factors).try_into().unwrap();
            Host::from_fn([96], |_| 1440.0).assert_is(after);
            Host::from_fn([80], |_| 27.0).assert_is(before);
            assert_eq!(large_products(9), 0, "{}", burn_tile::report());
        }
        assert_eq!(calls_on_tiles("matmul"), 4 * half_types().len(), "{}", burn_tile::report());
    });
}

#[test]
fn near_misses_keep_their_own_meaning() {
    installed(FORCED, || {
        kernels_of("kept", &SHAPES, DType::F32, &|it| {
            let large = gradient(it) * 0.25;
            [both_sides(large.clone(), it), vec![flat(large)]].concat()
        });
        kernels_of("shifted", &SHAPES, DType::F32, &|it| both_sides(gradient(it) + 0.25, it));
        kernels_of("not thin", &[[64, 48], [64, 40], [48, 72], [72, 40]], DType::F32, &|it| {
            both_sides(gradient(it), it)
        });
        assert_eq!([9, 64].map(large_products), [4, 2]);
    });
}
