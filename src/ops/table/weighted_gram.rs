//! The kernel that stands for a user's own. It is the tutorial's, whose example this crate cannot import.

use burn::tensor::Tensor;
use cubecl::prelude::*;

use crate::ops::{Custom, matmul};
use crate::tile::{Kernel, Operands, Role, Tile};

/// `left @ diag(weights) @ right`.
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
            0 => matmul(output, right.transpose()) * weights.transpose(),
            1 => (matmul(left.transpose(), output) * right).sum_dim(1),
            _ => matmul(left.transpose(), output) * weights,
        }
    }
}
