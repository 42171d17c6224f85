use cubecl::server::Handle;

use crate::tile::{Axis, Element, Operand, Projection, Space};

/// A tensor as a framework holds it.
#[derive(Clone, Copy)]
pub struct Strided<'a> {
    pub buffer: &'a Handle,
    pub shape: &'a [usize],
    pub strides: &'a [usize],
}

/// The shape of `lhs @ rhs`, or what is wrong with the two.
pub fn result_shape(lhs: &[usize], rhs: &[usize]) -> Result<Vec<usize>, &'static str> {
    let ([left @ .., m, k], [right @ .., depth, n]) = (lhs, rhs) else {
        return Err("a product needs two dimensions or more");
    };
    if k != depth {
        return Err("the inner dimensions differ");
    }
    let batch = left.iter().zip(right).map(|pair| match pair {
        (1, other) | (other, 1) => Ok(*other),
        (left, right) if left == right => Ok(*left),
        _ => Err("the batch dimensions do not broadcast"),
    });
    batch.chain([Ok(*m), Ok(*n)]).collect()
}

/// The space of a product with this result, before any batch is folded into `m`. Folding only
/// lowers the number of tiles, so a plan that fits this space fits the folded one.
pub fn result_space(shape: &[usize], k: usize) -> Space {
    let (batch, matrix) = shape.split_at(shape.len() - 2);
    Space { batch: batch.iter().product(), m: matrix[0], n: matrix[1], k }
}

/// `lhs @ rhs`, whose result is row-major `[batch, m, n]`.
#[derive(Clone, Debug)]
pub struct Product {
    pub space: Space,
    pub lhs: Operand,
    pub rhs: Operand,
}

impl Product {
    /// The shapes have one rank, and [`result_shape`] accepts them.
    ///
    /// Trailing batch dimensions along which `rhs` does not change become part of `m`, so that a
    /// tile of weights is read once for many rows.
    pub fn new(lhs: Strided<'_>, rhs: Strided<'_>, element: Element) -> Self {
        let rows = lhs.shape.len() - 2;
        let extent = |dim: usize| if lhs.shape[dim] == 1 { rhs.shape[dim] } else { lhs.shape[dim] };
        let stride = |tensor: Strided<'_>, dim: usize| if tensor.shape[dim] == 1 { 0 } else { tensor.strides[dim] };
        let batches = (0..rows).rposition(|dim| stride(rhs, dim) != 0).map_or(0, |dim| dim + 1);

        let batch = |tensor| Axis::new((0..batches).map(|dim| (extent(dim), stride(tensor, dim))));
        let single =
            |tensor: Strided<'_>, dim: usize| Axis::new([(tensor.shape[dim], tensor.strides[dim])].into_iter());
        let folded = (batches..rows).map(|dim| (extent(dim), stride(lhs, dim)));
        let m = Axis::new(folded.chain([(lhs.shape[rows], lhs.strides[rows])]));

        let left = Projection { batch: batch(lhs), free: m, k: single(lhs, rows + 1) };
        let right = Projection { batch: batch(rhs), free: single(rhs, rows + 1), k: single(rhs, rows) };
        let operand = |tensor: Strided<'_>, projection| Operand { buffer: tensor.buffer.clone(), element, projection };
        Self {
            space: Space {
                batch: left.batch.extent(),
                m: left.free.extent(),
                n: right.free.extent(),
                k: left.k.extent(),
            },
            lhs: operand(lhs, left),
            rhs: operand(rhs, right),
        }
    }

    pub fn element(&self) -> Element {
        self.lhs.element
    }

    pub fn suits_tma(&self) -> bool {
        self.lhs.tensor_map_layout().is_some() && self.rhs.tensor_map_layout().is_some()
    }
}
