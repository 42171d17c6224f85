use cubecl::server::Handle;
use cubecl::zspace::metadata::Metadata;

use crate::tile::{Axis, Element, Hardware, Indirection, Operand, Projection, Quantization, Ragged, RaggedAxis, Space};

/// The cells in a tile that keeps a processor busy.
const LARGE_TILE: usize = 128 * 128;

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
    /// The scales of both operands, if their elements are [pairs of FP8 codes](crate::tile::Fp8).
    pub fp8_scales: Option<Box<[Quantization; 2]>>,
    /// The type of a bare result.
    pub result: Element,
    pub grouping: Option<Grouping>,
}

/// The groups of a grouped product.
#[derive(Clone, Debug)]
pub struct Grouping {
    pub ragged: Ragged,
    /// Plans are chosen for this many of equal size.
    pub planned: usize,
}

impl Product {
    /// The name of one whose operands are neither packed nor windows.
    pub const PLAIN: &str = "matmul";

    /// The shapes have one rank, and [`result_shape`] accepts them.
    ///
    /// The batch dimensions `summed` become part of `k`. Trailing ones along which `rhs` does not
    /// change become part of `m`, so that a tile of weights is read once for many rows.
    pub fn new(lhs: &Strided<'_>, rhs: &Strided<'_>, summed: &[usize], stored: [Element; 2]) -> Self {
        let (rows, columns) = (lhs.axes.len() - 2, lhs.axes.len() - 1);
        let (summed, kept): (Vec<usize>, Vec<usize>) = (0..rows).partition(|dim| summed.contains(dim));
        let last_moving = kept.iter().rposition(|&dim| rhs.axes[dim].stride() != Some(0));
        let (batch, folded) = kept.split_at(last_moving.map_or(0, |it| it + 1));

        let operand = |tensor: &Strided<'_>, other: &Strided<'_>, element, folded, free, k| {
            let axis = |batch: &[usize], own: Option<usize>| {
                let outer = batch.iter().flat_map(|&dim| {
                    let broadcast = (tensor.axes[dim].extent() == 1).then(|| (other.axes[dim].extent(), 0).into());
                    tensor.axes[dim].carriers().chain(broadcast)
                });
                Axis::new(outer.chain(own.into_iter().flat_map(|dim| tensor.axes[dim].carriers())))
            };
            let projection = Projection::new(axis(batch, None), axis(folded, Some(free)), axis(&summed, Some(k)));
            Operand::new(tensor.buffer.clone(), element, projection)
        };
        Self::of_operands(
            Self::PLAIN,
            operand(lhs, rhs, stored[0], folded, rows, columns),
            operand(rhs, lhs, stored[1], &[], columns, rows),
        )
    }

    /// Past the `k` of `lhs`, `rhs` may go on with zeros. If one operand is in f32, it is multiplied in the other's type.
    pub fn of_operands(operation: &'static str, lhs: Operand, rhs: Operand) -> Self {
        let (left, right) = (&lhs.projection, &rhs.projection);
        let space =
            Space { batch: left.batch.extent(), m: left.free.extent(), n: right.free.extent(), k: left.k.extent() };
        let result = if lhs.element == Element::F32 { rhs.element } else { lhs.element };
        Self { operation, space, lhs, rhs, quantization: None, fp8_scales: None, result, grouping: None }
            .in_type(result)
    }

    /// Has the loaders cast both operands to `element`, which the result then has too.
    pub fn in_type(self, element: Element) -> Self {
        Self { lhs: self.lhs.staged_as(element), rhs: self.rhs.staged_as(element), result: element, ..self }
    }

    /// The type that it multiplies in.
    pub fn element(&self) -> Element {
        self.lhs.staged()
    }

    pub fn casts(&self) -> bool {
        self.lhs.cast.is_some() || self.rhs.cast.is_some()
    }

    /// Cuts its rows or its terms into groups. Each operand that has that axis reads it through its entry of `gathers`, if
    /// it has one, and then has `extent` coordinates there.
    ///
    /// Groups of rows take the batch entries of `rhs` in turn. Groups of terms make one result each, and there is no batch.
    pub fn grouped(mut self, ragged: Ragged, extent: usize, gathers: [Option<Handle>; 2], hardware: &Hardware) -> Self {
        let (along_k, Space { m, n, k, .. }) = (ragged.axis == RaggedAxis::Terms, self.space);
        for (operand, gather) in [&mut self.lhs, &mut self.rhs].into_iter().zip(gathers).take(1 + usize::from(along_k))
        {
            let axis = if along_k { &mut operand.projection.k } else { &mut operand.projection.free };
            *axis = Axis::new([(extent, axis.stride().expect("one dimension carries it"))]);
            operand.indirection = Some(Indirection { along_k, gather });
        }
        // Where one result leaves processors idle, so would one long group, unless it is split as if it were the only one.
        let fills_device = m.saturating_mul(n) >= hardware.processors * LARGE_TILE;
        let planned = if along_k && !fills_device { 1 } else { ragged.groups };
        let space =
            if along_k { Space { batch: ragged.groups, m, n, k: extent } } else { Space { batch: 1, m: extent, n, k } };
        let operation = if along_k { "grouped-weight-gradient" } else { "grouped-matmul" };
        Self { operation, space, grouping: Some(Grouping { ragged, planned }), ..self }
    }

    /// The buffers that it reads besides its operands' own.
    pub fn indices(&self) -> impl Iterator<Item = &Handle> {
        let gathers = [&self.lhs, &self.rhs].into_iter().filter_map(|it| it.indirection.as_ref()?.gather.as_ref());
        self.grouping.iter().map(|it| &it.ragged.starts).chain(gathers)
    }

    /// What plans are chosen for.
    pub fn planned_space(&self) -> Space {
        let (Some(Grouping { ragged, planned }), space) = (&self.grouping, self.space) else { return self.space };
        match ragged.axis {
            RaggedAxis::Terms => Space { batch: *planned, k: space.k.div_ceil(*planned), ..space },
            // With fewer rows than groups, most groups are empty.
            RaggedAxis::Rows { .. } => Space { batch: space.m.min(*planned), m: space.m.div_ceil(*planned), ..space },
        }
    }
}
