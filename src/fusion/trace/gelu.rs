//! Burn's `gelu` is `x * (erf(x / √2) + 1) / 2`, whose product overflows where `x` is over half the type's largest number.

use burn_ir::{BinaryOpIr, FloatOperationIr, NumericOperationIr, OperationIr, ScalarOpIr, TensorIr, TensorStatus};

/// The same operations with each such product and its division changing places, if there is one. They give the same
/// results, so a trace of either list stands for the other.
pub fn halved_first(operations: &[OperationIr]) -> Option<Vec<OperationIr>> {
    let mut reordered: Option<Vec<OperationIr>> = None;
    for (start, steps) in operations.windows(4).enumerate() {
        if let Some(ending) = reordered_ending(steps) {
            reordered.get_or_insert_with(|| operations.to_vec()).splice(start + 2..start + 4, ending);
        }
    }
    reordered
}

fn reordered_ending(steps: &[OperationIr]) -> Option<[OperationIr; 2]> {
    use {NumericOperationIr::*, OperationIr::NumericFloat};
    let [
        OperationIr::Float(dtype, FloatOperationIr::Erf(erf)),
        NumericFloat(_, AddScalar(shifted)),
        NumericFloat(_, Mul(product)),
        NumericFloat(_, DivScalar(halved)),
    ] = steps
    else {
        return None;
    };
    let ends = |read: &TensorIr, made: &TensorIr| read.id == made.id && read.status == TensorStatus::ReadWrite;
    let is_gelu = ends(&shifted.lhs, &erf.out) && ends(&product.rhs, &shifted.out) && ends(&halved.lhs, &product.out);
    let half = ScalarOpIr { lhs: product.rhs.clone(), rhs: halved.rhs, out: product.out.clone() };
    let result = BinaryOpIr { lhs: product.lhs.clone(), rhs: halved.lhs.clone(), out: halved.out.clone() };
    (is_gelu && product.rhs.shape == product.out.shape)
        .then(|| [NumericFloat(*dtype, DivScalar(half)), NumericFloat(*dtype, Mul(result))])
}
