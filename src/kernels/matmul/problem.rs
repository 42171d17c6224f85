use cubecl::server::Handle;
use cubecl::zspace::metadata::Metadata;

use crate::tile::{Axis, Element, Operand, Projection, Quantization, Space};

/// A tensor as a framework holds it, with an axis for each logical dimension.
#[derive(Clone)]
pub struct Strided<'a> {
    pub buffer: &'a Handle,
    pub axes: Vec<Axis>,
}

impl<'a> Strided<'a> {
    /// A storage-tiled tensor lists every dimension's coarsest fragment, then each one's next, and so on.
    pub fn new(buffer: &'a Handle, metadata: &Metadata) -> Self {
        let physical = || metadata.shape().iter().copied().zip(metadata.strides().iter().copied());
        if !metadata.is_tiled() {
            return Self { buffer, axes: physical().map(|dimension| Axis::new([dimension])).collect() };
        }
        let fragments = metadata.tiling.fragments(metadata.logical_rank().expect("a tiling fits its tensor"));
        let at_level = |level: usize| fragments.iter().enumerate().filter(move |(_, count)| level < **count);
        let axis = |dim: usize| {
            let owners = (0..metadata.rank()).flat_map(at_level);
            Axis::new(physical().zip(owners).filter(|(_, (owner, _))| *owner == dim).map(|it| it.0).collect::<Vec<_>>())
        };
        Self { buffer, axes: (0..fragments.len()).map(axis).collect() }
    }

    pub fn shape(&self) -> Vec<usize> {
        self.axes.iter().map(Axis::extent).collect()
    }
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
    Space { batch: batch.iter().fold(1, |all, extent| all.saturating_mul(*extent)), m: matrix[0], n: matrix[1], k }
}

/// `lhs @ rhs`, whose result is row-major `[batch, m, n]`.
#[derive(Clone, Debug)]
pub struct Product {
    /// Its name in the report.
    pub operation: &'static str,
    pub space: Space,
    pub lhs: Operand,
    pub rhs: Operand,
    /// That of `rhs`, if it has one.
    pub quantization: Option<Quantization>,
}

impl Product {
    /// The name of one whose operands are neither packed nor windows.
    pub const PLAIN: &str = "matmul";

    /// The shapes have one rank, and [`result_shape`] accepts them.
    ///
    /// The batch dimensions `summed` become part of `k`. Trailing ones along which `rhs` does not
    /// change become part of `m`, so that a tile of weights is read once for many rows.
    pub fn new(lhs: &Strided<'_>, rhs: &Strided<'_>, summed: &[usize], element: Element) -> Self {
        let (rows, columns) = (lhs.axes.len() - 2, lhs.axes.len() - 1);
        let (summed, kept): (Vec<usize>, Vec<usize>) = (0..rows).partition(|dim| summed.contains(dim));
        let last_moving = kept.iter().rposition(|&dim| rhs.axes[dim].stride() != Some(0));
        let (batch, folded) = kept.split_at(last_moving.map_or(0, |it| it + 1));

        let operand = |tensor: &Strided<'_>, other: &Strided<'_>, folded, free, k| {
            let axis = |batch: &[usize], own: Option<usize>| {
                let outer = batch.iter().flat_map(|&dim| {
                    let broadcast = (tensor.axes[dim].extent() == 1).then(|| (other.axes[dim].extent(), 0).into());
                    tensor.axes[dim].carriers().chain(broadcast)
                });
                Axis::new(outer.chain(own.into_iter().flat_map(|dim| tensor.axes[dim].carriers())))
            };
            let projection = Projection::new(axis(batch, None), axis(folded, Some(free)), axis(&summed, Some(k)));
            Operand { buffer: tensor.buffer.clone(), element, projection }
        };
        Self::of_operands(Self::PLAIN, operand(lhs, rhs, folded, rows, columns), operand(rhs, lhs, &[], columns, rows))
    }

    /// Past the `k` of `lhs`, `rhs` may go on with zeros.
    pub fn of_operands(operation: &'static str, lhs: Operand, rhs: Operand) -> Self {
        let (left, right) = (&lhs.projection, &rhs.projection);
        let space =
            Space { batch: left.batch.extent(), m: left.free.extent(), n: right.free.extent(), k: left.k.extent() };
        Self { operation, space, lhs, rhs, quantization: None }
    }

    pub fn element(&self) -> Element {
        self.lhs.element
    }
}
