//! Operations along one dimension whose results depend on the order there: top-k and scans.

use burn::prelude::*;
use burn::tensor::DType;

use super::machine::{Machine, Value, cropped, is_reference};
use super::program::Op;
use crate::reference::Host;

/// Burn's scans take time that grows with the square of a lane's length.
const LONGEST_SCAN: usize = 520;
/// A longer running product has only factors of 1 and -1, so that it neither overflows nor soon becomes 0.
const MOST_FACTORS: usize = 8;

impl Machine<'_> {
    pub fn top_k(&mut self, op: Op, k: u8, mut x: Value, dim: usize) -> Value {
        let extent = x.0.dims()[dim];
        let k = extent.min(k.into());
        // Burn's `argtopk` refuses to take a whole lane.
        let takes_both = matches!(op, Op::TopKWithIndices(_)) || (matches!(op, Op::ArgTopK(_)) && k == extent);
        // Under autodiff, `topk_with_indices` is an unstable sort on every backend.
        if takes_both && self.backward {
            let Value(small, bound) = x.small();
            x = Value(without_ties(small, dim), (bound + 1) * extent);
        }
        // A top-k puts 0 before −0, and which of them a sum gives differs between devices. Any other `x` keeps its layout.
        let has_negative_zero = Host::read(x.0.clone()).values.iter().any(|it| *it == 0.0 && it.is_sign_negative());
        let (x, bound) = (if has_negative_zero { x.0 + 0.0 } else { x.0 }, x.1);
        let (values, indices) = match op {
            _ if is_reference(self.device) => earliest_top_k(x, k, dim),
            _ if takes_both => x.topk_with_indices(k, dim),
            Op::TopK(_) => return Value(x.topk(k, dim), bound),
            _ => return Value(x.argtopk(k, dim).float(), extent),
        };
        match op {
            Op::TopK(_) => {}
            Op::ArgTopK(_) => return Value(indices.float(), extent),
            _ => self.live.push(Value(indices.float(), extent)),
        }
        Value(values, bound)
    }
}

/// Of equal values, the plugin takes the earliest. The CPU backend takes any, so the reference breaks the ties.
fn earliest_top_k(x: Tensor<3>, k: usize, dim: usize) -> (Tensor<3>, Tensor<3, Int>) {
    let (_, indices) = without_ties(x.clone().detach().cast(DType::F64), dim).topk_with_indices(k, dim);
    (x.gather(dim, indices.clone()), indices)
}

/// Integers in the same order along `dim`, but with the earlier of two equal ones as the greater.
fn without_ties(x: Tensor<3>, dim: usize) -> Tensor<3> {
    let (extent, mut lane) = (x.dims()[dim], [1; 3]);
    lane[dim] = extent;
    let positions = Host::from_fn(lane, |at| at as f64).upload_as(x.dtype(), &x.device());
    x * extent as f64 - positions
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
