//! An entry, and the kinds of sample that it holds.

use burn::backend::DispatchTensor;
use burn::prelude::*;

use crate::Error;

pub struct Entry {
    pub op: &'static str,
    pub small: &'static [SmallSample],
    pub large: &'static [LargeSample],
    pub rows: &'static [RowSample],
    #[cfg(test)]
    pub(crate) bare: &'static [super::bare::BareSample],
}

/// The extents `b`, `m`, `k` and `n` of a small sample. They let lines of four be read.
pub const SMALL: [usize; 4] = [2, 3, 4, 8];

/// A call whose operands each test makes in its own way: as views, on a server, or from a random program's tensors.
pub struct SmallSample {
    /// The first word of the report's rows that show the op on a tile kernel. It is empty if the op has no such row.
    pub kernel: &'static str,
    pub door: Door,
    /// The letters of the extents that may be 0.
    pub may_be_empty: &'static str,
    /// The call as it is written in the table.
    pub text: &'static str,
    pub call: fn(&mut dyn Supplier, [usize; 4]) -> Result<DispatchTensor, Error>,
}

/// How a sample reaches its kernel.
#[derive(Clone, Copy, PartialEq)]
pub enum Door {
    /// It calls a custom op, and needs no `install`.
    Custom,
    /// It needs the drop-in.
    DropIn,
    /// It stays on Burn's kernels, whose faults the drop-in guards against.
    Burn,
}

/// A call on noise, at sizes that reach a kernel's splits or a device's limits. It runs at WebGPU's guaranteed limits.
pub struct LargeSample {
    pub kernel: &'static str,
    /// The browser check asks for a sample by this name.
    pub name: &'static str,
    pub text: &'static str,
    pub call: fn(&mut super::Noise) -> Result<DispatchTensor, Error>,
}

/// The op as a function of one `[rows, terms]` matrix, so that a test can try a hard input on every kernel.
pub struct RowSample {
    pub kernel: &'static str,
    pub terms: Terms,
    pub text: &'static str,
    pub function: fn(Tensor<2>) -> Tensor<2>,
    /// The same from Burn's operations. It is `function` itself, unless that calls this crate or breaks ties otherwise.
    pub reference: fn(Tensor<2>) -> Tensor<2>,
}

/// Which terms a [`RowSample`]'s result comes from.
#[derive(Clone, Copy)]
pub enum Terms {
    /// Each cell is a sum over a row. A row with no terms gives these cells.
    Sum(&'static [f64]),
    /// Each row of the result comes from one row of terms, which is not empty.
    Row,
    /// The result is a mean over all rows.
    All,
}

/// Makes a sample's operands, and keeps track of those that learn.
pub trait Supplier {
    fn floats(&mut self, shape: &[usize], learns: bool) -> DispatchTensor;

    fn indices(&mut self, count: usize, below: usize) -> Tensor<1, Int>;
}

/// A [`Supplier`]'s floats with their rank. These are apart from it because a `dyn` trait has no generic methods.
pub trait Operands: Supplier {
    fn fixed<const D: usize>(&mut self, shape: [usize; D]) -> Tensor<D> {
        Tensor::from_dispatch(self.floats(&shape, false))
    }

    /// The test compares this operand's gradient too.
    fn learnt<const D: usize>(&mut self, shape: [usize; D]) -> Tensor<D> {
        Tensor::from_dispatch(self.floats(&shape, true))
    }
}

impl<S: Supplier + ?Sized> Operands for S {}
