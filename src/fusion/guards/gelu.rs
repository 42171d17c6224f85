//! Burn's `gelu` is `x * (erf(x / √2) + 1) / 2`, whose product overflows where `x` is over half the type's largest number.

use burn_ir::{
    BinaryOpIr, FloatOperationIr, NumericOperationIr, OperationIr, ScalarIr, ScalarOpIr, TensorIr, TensorStatus,
};

use crate::fusion::context::{Context, scalar};

/// The last three steps of what may be a GELU.
struct Ending<'a> {
    position: usize,
    shifted: &'a ScalarOpIr,
    product: &'a BinaryOpIr,
    halved: &'a ScalarOpIr,
}

fn endings(operations: &[OperationIr]) -> impl Iterator<Item = Ending<'_>> {
    use {NumericOperationIr::*, OperationIr::NumericFloat};
    let ends = |read: &TensorIr, made: &TensorIr| read.id == made.id && read.status == TensorStatus::ReadWrite;
    operations.windows(4).enumerate().filter_map(move |(start, steps)| match steps {
        [
            OperationIr::Float(_, FloatOperationIr::Erf(erf)),
            NumericFloat(_, AddScalar(shifted)),
            NumericFloat(_, Mul(product)),
            NumericFloat(_, DivScalar(halved)),
        ] if ends(&shifted.lhs, &erf.out)
            && ends(&product.rhs, &shifted.out)
            && ends(&halved.lhs, &product.out)
            && product.rhs.shape == product.out.shape =>
        {
            Some(Ending { position: start + 1, shifted, product, halved })
        }
        _ => None,
    })
}

/// The same operations with each such product and its division changing places, if there is one. A trace of them stands for
/// the original ones while their [`Constants`] hold.
pub fn halved_first(operations: &[OperationIr]) -> Option<Vec<OperationIr>> {
    use NumericOperationIr::{DivScalar, Mul};
    let mut reordered: Option<Vec<OperationIr>> = None;
    for Ending { position, product, halved, .. } in endings(operations) {
        let half = ScalarOpIr { lhs: product.rhs.clone(), rhs: halved.rhs, out: product.out.clone() };
        let result = BinaryOpIr { lhs: product.lhs.clone(), rhs: halved.lhs.clone(), out: halved.out.clone() };
        let steps = [DivScalar(half), Mul(result)].map(|it| OperationIr::NumericFloat(halved.out.dtype, it));
        reordered.get_or_insert_with(|| operations.to_vec()).splice(position + 1..position + 3, steps);
    }
    reordered
}

/// The scalars that have to be GELU's 1 and 2, which the queue shows only when it runs.
pub struct Constants(Vec<[ScalarIr; 2]>);

impl Constants {
    pub fn of(operations: &[OperationIr]) -> Self {
        Self(endings(operations).map(|it| [it.shifted.rhs, it.halved.rhs]).collect())
    }

    pub fn hold(&self, context: &Context) -> bool {
        self.0.iter().all(|pair| pair.map(|it| scalar(context, it)) == [Some(1.0), Some(2.0)])
    }
}
