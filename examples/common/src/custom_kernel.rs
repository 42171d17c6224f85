//! A split-K kernel of your own: the weighted Gram matrix `Xᵀ diag(w) X`, tuned and differentiable.

use burn::tensor::{Device, Distribution, Tensor};
use burn_tile::ops::{self, Custom};
use burn_tile::tile::cubecl::{self, prelude::*};
use burn_tile::tile::{Kernel, Operands, Role, Tile};
use burn_tile::{Config, Error, Tune};

pub struct WeightedGram;

#[cube]
impl Kernel for WeightedGram {
    fn add_terms(tile: &mut Tile, operands: &Operands) {
        let weight = operands.value(1usize, 0usize);
        #[unroll]
        for row in 0..tile.rows() {
            let scaled = operands.value(0usize, row) * weight;
            #[unroll]
            for column in 0..tile.columns() {
                tile.add(row, column, scaled * operands.value(2usize, column));
            }
        }
    }
}

impl Custom for WeightedGram {
    const NAME: &str = "weighted-gram";
    const ROLES: &[Role] = &[Role::Rows, Role::Terms, Role::Columns];

    fn on_burn(operands: &[Tensor<2>]) -> Tensor<2> {
        operands[0].clone().matmul(operands[1].clone() * operands[2].clone())
    }

    fn gradient(nth: usize, operands: &[Tensor<2>], output: Tensor<2>) -> Tensor<2> {
        let [left, weights, right] = [0, 1, 2].map(|nth| operands[nth].clone());
        match nth {
            0 => ops::matmul(output, right.transpose()) * weights.transpose(),
            1 => (ops::matmul(left.transpose(), output) * right).sum_dim(1),
            _ => ops::matmul(left.transpose(), output) * weights,
        }
    }
}

/// Of `x [samples, features]` under `weights [samples, 1]`. Neither `Xᵀ` nor `diag(w) X` is ever stored.
pub fn weighted_gram(x: Tensor<2>, weights: Tensor<2>) -> Result<Tensor<2>, Error> {
    ops::custom::<WeightedGram>(&[x.clone().transpose(), weights, x])
}

pub fn main() -> Result<(), Error> {
    burn_tile::install_with(Config::from_env()?.with_tune(Tune::Full))?;
    let device = Device::default().autodiff();
    let x = Tensor::random([100_000, 16], Distribution::Normal(0.0, 1.0), &device);
    let weights = Tensor::random([100_000, 1], Distribution::Uniform(0.0, 2e-5), &device).require_grad();

    let covariance = weighted_gram(x.clone(), weights.clone())?;
    let loss = (covariance.clone() - Tensor::eye(16, &device)).square().sum();
    let gradient = weights.grad(&loss.backward()).expect("the weights are tracked");
    let composed = WeightedGram::on_burn(&[x.clone().transpose(), weights, x]);
    println!("difference from the composed product: {:.1e}", (covariance - composed).abs().max().into_scalar::<f32>());
    println!("largest gradient of a weight: {:.3}", gradient.abs().max().into_scalar::<f32>());
    println!("{}", burn_tile::report());
    Ok(())
}
