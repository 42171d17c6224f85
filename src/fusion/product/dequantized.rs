//! A `Dequantize` whose result only feeds a product, which can read the codes in its place.

use burn_ir::{BaseOperationIr, FloatOperationIr, OperationIr, TensorId, TensorIr, TensorStatus};

use crate::fusion::trace::{ONE, as_base};

#[derive(Clone)]
pub struct Dequantized {
    pub codes: TensorIr,
    pub is_transposed: bool,
    /// The result, or the latest view of it.
    values: TensorId,
}

impl Dequantized {
    pub fn of(operation: &OperationIr) -> Option<Self> {
        let OperationIr::Float(_, FloatOperationIr::Dequantize(it)) = operation else { return None };
        (it.out.shape.rank() >= 2).then(|| Self { codes: it.input.clone(), is_transposed: false, values: it.out.id })
    }

    pub fn ends_in(&self, tensor: &TensorIr) -> bool {
        tensor.id == self.values && tensor.status == TensorStatus::ReadWrite
    }

    /// Follows a view that transposes its matrices, or puts dimensions of 1 before them.
    pub fn follow(&mut self, operation: &OperationIr) -> Option<()> {
        let (input, out) = (operation.inputs().next().filter(|it| self.ends_in(it))?, operation.outputs().next()?);
        match as_base(operation)? {
            BaseOperationIr::SwapDims(it) if it.dim1.min(it.dim2) + 2 == input.shape.rank() && it.dim1 != it.dim2 => {
                self.is_transposed = !self.is_transposed;
            }
            BaseOperationIr::Reshape(_) if out.shape.strip_suffix(&input.shape[..])?.iter().all(|it| *it == ONE) => {}
            _ => return None,
        }
        self.values = out.id;
        Some(())
    }
}
