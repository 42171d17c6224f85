//! The operands that units read for themselves: the rows that a cube holds, and the inputs of the scores' formula.

use cubecl::prelude::*;

use super::Heads;
use super::sequences::Window;
use crate::tile::{Arena, AxisMap, Cells, Chain, Format, Optional, Projection, WordInput};

define_scalar!(pub Plain);
define_size!(pub HeldWidth);

/// Rows that are read in lines.
pub type Held = Matrices<Plain, HeldWidth>;

/// A matrix for each key head.
#[derive(CubeType, CubeLaunch)]
pub struct Matrices<E: Numeric, N: Size> {
    format: Format<E, N>,
    lines: Optional<Box<[Vector<E, N>]>>,
    /// In place of the lines, which are then single elements.
    copy: Optional<WordInput>,
    #[cube(comptime)]
    is_float: bool,
    places: Places,
    position_stride: usize,
}

#[derive(CubeType, CubeLaunch)]
pub struct Places {
    batch: AxisMap,
    rows: AxisMap,
    pub stride: usize,
}

pub fn places(Projection { batch, free, k, .. }: &Projection) -> PlacesLaunch {
    PlacesLaunch::new(batch.argument(), k.argument(), free.stride().expect("one dimension carries it"))
}

/// The widest line, up to `most`, that tiles the rows of all.
pub fn line_width(tensors: &[(&Heads, Projection)], most: usize) -> usize {
    tensors.iter().fold(most, |most, (tensor, projection)| {
        let start = tensor.buffer.offset_start.unwrap_or(0) as usize / tensor.stored.size();
        let strides = projection.batch.carriers().fold(start, |all, it| all | it.stride);
        1 << (projection.whole_lines(false, most) | strides).trailing_zeros()
    })
}

pub fn matrices<E: Numeric, N: Size>(
    (tensor, projection): &(&Heads, Projection),
    width: usize,
    arena: &Arena,
) -> MatricesLaunch<E, N> {
    let copy = arena.copy(&tensor.buffer);
    let lines = copy.is_none().then(|| tensor.argument());
    MatricesLaunch::new(
        (tensor.stored, width),
        lines.into(),
        copy.into(),
        tensor.stored.is_float(),
        places(projection),
        tensor.strides[2],
    )
}

#[cube]
impl Places {
    /// A row past the last repeats it.
    pub fn row_start(&self, batch: usize, row: usize) -> usize {
        self.batch.offset(batch) + self.rows.offset(min(row, self.rows.extent - 1))
    }
}

#[cube]
impl<E: Numeric, N: Size> Matrices<E, N> {
    pub fn row_start(&self, batch: usize, row: usize) -> usize {
        self.places.row_start(batch, row) / comptime![self.format.width]
    }

    /// A row past the window's last repeats it.
    pub fn row_in(&self, window: &Window, row: usize) -> usize {
        let start = self.places.row_start(window.batch, min(row, window.rows - 1));
        (start + window.start * self.position_stride) / comptime![self.format.width]
    }

    pub fn line(&self, row_start: usize, nth: usize) -> Vector<E, N> {
        let index = row_start + if comptime![self.format.width > 1] { nth } else { nth * self.places.stride };
        if comptime![self.lines.is_some] {
            self.lines.value.as_ref().unwrap()[index]
        } else if comptime![self.is_float] {
            Vector::new(E::cast_from(f32::reinterpret(self.copy.value.as_ref().unwrap().at(index))))
        } else {
            Vector::new(E::cast_from(self.copy.value.as_ref().unwrap().at(index)))
        }
    }

    /// A unit's features of its rows, in the tile from `top` on, with zeros past `size`.
    pub fn held(&self, cells: &Cells, window: &Window, top: usize, #[comptime] size: usize) -> Array<f32> {
        let (chain, width) = (comptime![cells.chain], comptime![self.format.width]);
        let features = comptime![chain.features(size)];
        let mut values = Array::<f32>::new(comptime![chain.rows() * features]);
        #[unroll]
        for i in 0..comptime![chain.rows()] {
            let start = self.row_in(window, top + cells.row + comptime![chain.row_offset(i)]);
            #[unroll]
            for nth in 0..comptime![features / width] {
                let at = cells.contracted(comptime![nth * width]) / width;
                let is_inside = if comptime![fills_units(&chain, size)] { true.runtime() } else { at < size / width };
                let line = Vector::<f32, N>::cast_from(self.line(start, select(is_inside, at, 0usize)));
                #[unroll]
                for lane in 0..width {
                    values[comptime![i * features + nth * width + lane]] =
                        select(is_inside, line.extract(lane), 0.0f32);
                }
            }
        }
        values
    }
}

fn fills_units(chain: &Chain, size: usize) -> bool {
    chain.feature_offset(chain.features(size)) == size && chain.features(size).is_multiple_of(chain.run())
}
