//! Operations along one dimension whose results depend on the order there: top-k and scans.

use burn::prelude::*;
use burn::tensor::DType;

use super::machine::{Machine, Value, cropped, is_reference};
use super::program::Op;

/// Burn's scans take time that grows with the square of a lane's length.
const LONGEST_SCAN: usize = 520;
/// A longer running product has only factors of 1 and -1, so that it neither overflows nor soon becomes 0.
const MOST_FACTORS: usize = 8;

impl Machine<'_> {
    pub fn top_k(&mut self, op: Op, k: u8, Value(x, bound): Value, dim: usize) -> Value {
        let extent = x.dims()[dim];
        let k = extent.min(k.into());
        let with_indices = |x: Tensor<3>| match is_reference(self.device) {
            true => earliest_top_k(x, k, dim),
            false => x.topk_with_indices(k, dim),
        };
        match op {
            Op::TopK(_) if !is_reference(self.device) => Value(x.topk(k, dim), bound),
            Op::TopK(_) => Value(with_indices(x).0, bound),
            // Burn's `argtopk` refuses to take a whole lane.
            Op::ArgTopK(_) if !is_reference(self.device) && k < extent => Value(x.argtopk(k, dim).float(), extent),
            Op::ArgTopK(_) => Value(with_indices(x).1.float(), extent),
            _ => {
                let (values, indices) = with_indices(x);
                self.live.push(Value(indices.float(), extent));
                Value(values, bound)
            }
        }
    }
}

/// Of equal values, Burn's GPU kernels take the earliest. The CPU backend takes any, so the reference breaks the ties.
fn earliest_top_k(x: Tensor<3>, k: usize, dim: usize) -> (Tensor<3>, Tensor<3, Int>) {
    let (extent, mut lane) = (x.dims()[dim], [1; 3]);
    lane[dim] = extent;
    let positions = Tensor::<1, Int>::arange(0..extent as i64, &x.device()).float().cast(DType::F64).reshape(lane);
    let distinct = x.clone().detach().cast(DType::F64) * extent as f64 - positions;
    let (_, indices) = distinct.topk_with_indices(k, dim);
    (x.gather(dim, indices.clone()), indices)
}

pub fn scan(op: Op, Value(x, bound): Value, dim: usize) -> Value {
    let mut most = x.dims();
    most[dim] = LONGEST_SCAN;
    let x = Value(cropped(x, most), bound);
    let terms = x.0.dims()[dim];
    match op {
        Op::CumSum => {
            let Value(x, bound) = x.small();
            Value(x.cumsum(dim), bound * terms)
        }
        Op::CumProd if terms <= MOST_FACTORS => Value(x.within(2).0.cumprod(dim), 1 << terms),
        Op::CumProd => {
            let signs = x.within(1).0;
            Value(signs.clone().mask_fill(signs.equal_scalar(0.0), 1.0).cumprod(dim), 1)
        }
        Op::CumMin => Value(x.0.cummin(dim), bound),
        _ => Value(x.0.cummax(dim), bound),
    }
}
