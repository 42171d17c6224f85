//! A `Dequantize` or a `Cast` whose result only feeds a product, which can read the source in its place.

use burn_ir::{BaseOperationIr, FloatOperationIr, OperationIr, TensorId, TensorIr, TensorStatus};

use crate::bridge::element;
use crate::fusion::trace::{ONE, as_base};

#[derive(Clone)]
pub struct Converted {
    pub source: TensorIr,
    pub is_transposed: bool,
    /// The result, or the latest view of it.
    values: TensorId,
}

impl Converted {
    pub fn of(operation: &OperationIr) -> Option<Self> {
        let is_served = |it: &TensorIr| element(it.dtype, it.dtype).is_ok();
        let (source, out) = match operation {
            OperationIr::Float(_, FloatOperationIr::Dequantize(it)) => (&it.input, &it.out),
            OperationIr::BaseFloat(BaseOperationIr::Cast(it)) if is_served(&it.input) && is_served(&it.out) => {
                (&it.input, &it.out)
            }
            _ => return None,
        };
        (out.shape.rank() >= 2).then(|| Self { source: source.clone(), is_transposed: false, values: out.id })
    }

    pub fn has_codes(&self) -> bool {
        !self.source.dtype.is_float()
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
