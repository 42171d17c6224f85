use cubecl::server::Handle;

use crate::tile::{Axis, Element, Load, Operand, Projection, Space};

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
    /// The batch dimensions `summed` become part of `k`. Trailing ones along which `rhs` does not
    /// change become part of `m`, so that a tile of weights is read once for many rows.
    pub fn new(lhs: Strided<'_>, rhs: Strided<'_>, summed: &[usize], element: Element) -> Self {
        let (rows, columns) = (lhs.shape.len() - 2, lhs.shape.len() - 1);
        let extent = |dim: usize| if lhs.shape[dim] == 1 { rhs.shape[dim] } else { lhs.shape[dim] };
        let stride = |tensor: Strided<'_>, dim: usize| if tensor.shape[dim] == 1 { 0 } else { tensor.strides[dim] };
        let (summed, kept): (Vec<usize>, Vec<usize>) = (0..rows).partition(|dim| summed.contains(dim));
        let (batch, folded) = kept.split_at(kept.iter().rposition(|&dim| stride(rhs, dim) != 0).map_or(0, |it| it + 1));

        let axis = |tensor: Strided<'_>, batch: &[usize], own: Option<usize>| {
            let outer = batch.iter().map(|&dim| (extent(dim), stride(tensor, dim)));
            Axis::new(outer.chain(own.map(|dim| (tensor.shape[dim], tensor.strides[dim]))))
        };
        let projection = |tensor, folded, free, k| Projection {
            batch: axis(tensor, batch, None),
            free: axis(tensor, folded, Some(free)),
            k: axis(tensor, &summed, Some(k)),
        };
        let (left, right) = (projection(lhs, folded, rows, columns), projection(rhs, &[], columns, rows));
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

    pub fn suits(&self, load: Load) -> bool {
        !matches!(load, Load::Tma(_)) || [&self.lhs, &self.rhs].iter().all(|it| it.tensor_map_layout().is_some())
    }
}
