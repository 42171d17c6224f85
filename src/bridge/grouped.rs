//! Products over groups of rows whose sizes stay on the device.

use burn::backend::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::server::Handle;

use super::layout::dense;
use super::quantized::{Weight, is_quantized};
use super::scatter::keys;
use super::{Matmul, checked_element, dense_tensor, strided};
use crate::Reason;
use crate::kernels::indexed::{Sorted, starts_of_sizes};
use crate::kernels::matmul::Product;
use crate::tile::{Axis, Operand, Projection, Ragged, RaggedAxis};
use crate::tune::Tuner;

/// A matrix of `[rows, features]`, or one from which each row is gathered by its entry of the indices.
#[derive(Clone, Copy)]
pub struct Gathered<'a>(pub &'a CubeTensor, pub Option<&'a CubeTensor>);

impl<'a> From<&'a CubeTensor> for Gathered<'a> {
    fn from(matrix: &'a CubeTensor) -> Self {
        Self(matrix, None)
    }
}

/// Consecutive runs of rows. There is one group at least.
pub struct Grouped<'a> {
    tuner: &'a Tuner,
    pub starts: Handle,
    groups: usize,
    rows: usize,
    /// Otherwise the rows after the last group hold nothing that may be read.
    pub fills_rest: bool,
}

/// Entries that have been sorted into groups, as vectors of i32.
pub struct Permutation {
    /// The entry in each row, and the row of each entry.
    pub order: CubeTensor,
    pub places: CubeTensor,
}

impl<'a> Grouped<'a> {
    /// `sizes` is a vector of i32.
    pub fn of_sizes(tuner: &'a Tuner, sizes: &CubeTensor, rows: usize) -> Result<Self, Reason> {
        let groups = sizes.meta.num_elements();
        Ok(Self {
            tuner,
            starts: starts_of_sizes(tuner, &dense(sizes.clone()).handle, groups, rows)?,
            groups,
            rows,
            fills_rest: true,
        })
    }

    /// A row for each of the `choices`, of which there is one at least. Those outside the groups come last.
    pub fn of_choices(tuner: &'a Tuner, choices: &CubeTensor, groups: usize) -> Result<(Self, Permutation), Reason> {
        let sorted = Sorted::new(tuner, &keys(choices, groups))?;
        let grouped =
            Self { tuner, starts: sorted.starts(tuner, groups)?, groups, rows: sorted.count, fills_rest: true };
        let [order, places] =
            [sorted.order, sorted.places].map(|it| dense_tensor(choices, [sorted.count], it, DType::I32));
        Ok((grouped, Permutation { order, places }))
    }

    /// Each group's rows times its matrix of `weights`, or times that one's transpose. One matrix may be of rank 2, and
    /// quantized ones are [readable](super::quantized::readable_weight).
    pub fn times(&self, rows: Gathered<'a>, weights: &'a CubeTensor, transposed: bool) -> Result<Matmul<'a>, Reason> {
        let product = if is_quantized(weights) {
            let (weight, mut lhs) = (Weight::of(weights, &self.tuner.hardware)?.of_rank(3), strided(rows.0));
            lhs.axes.insert(0, Axis::default());
            if transposed { weight.transposed() } else { weight }.product(&lhs, checked_element(rows.0))
        } else {
            Product::of_operands("", matrices(rows.0, false), matrices(weights, !transposed))
        };
        let shape = [self.rows, product.space.n];
        self.matmul(product, RaggedAxis::Rows { fills_rest: self.fills_rest }, [rows, weights.into()], &shape)
    }

    /// For each group, the sum over its rows of the features in `lhs` times those in `rhs`: its weight's gradient.
    pub fn over_rows(&self, lhs: Gathered<'a>, rhs: Gathered<'a>) -> Result<Matmul<'a>, Reason> {
        let product = Product::of_operands("", matrices(lhs.0, true), matrices(rhs.0, true));
        let shape = [self.groups, product.space.m, product.space.n];
        self.matmul(product, RaggedAxis::Terms, [lhs, rhs], &shape)
    }

    fn matmul(
        &self,
        product: Product,
        axis: RaggedAxis,
        factors: [Gathered<'a>; 2],
        shape: &[usize],
    ) -> Result<Matmul<'a>, Reason> {
        let (ragged, hardware) =
            (Ragged { starts: self.starts.clone(), groups: self.groups, axis }, &self.tuner.hardware);
        let product = product.grouped(ragged, self.rows, factors.map(|it| it.1.map(|it| it.handle.clone())), hardware);
        hardware.check_space(&product.space, product.result)?;
        Ok(Matmul::of(self.tuner, product, factors.map(|it| it.0), &[], shape.to_vec().into()))
    }
}

/// Of rank 2 or 3, with `k` along each row, or else `down` the rows.
fn matrices(tensor: &CubeTensor, down: bool) -> Operand {
    let mut axes = strided(tensor).axes;
    let [k, free, batch] = [(); 3].map(|()| axes.pop().unwrap_or_default());
    let projection = Projection::new(batch, free, k);
    Operand::new(
        tensor.handle.clone(),
        checked_element(tensor),
        if down { projection.transposed() } else { projection },
    )
}
