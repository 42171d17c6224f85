//! The greatest pixel of each window. NaN beats every number, and the padding is never chosen.

use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::tile::{
    Axis, AxisMap, Executor, Format, Index, Optional, Refusal, Single, flat_index, is_nan, launch, whole,
};

/// How windows lie along one side of an image.
#[derive(Clone, Copy)]
pub struct Windows {
    pub taps: usize,
    pub stride: usize,
    pub padding: usize,
    pub dilation: usize,
}

impl Windows {
    /// The height of a one-dimensional image.
    pub const SINGLE: Self = Self { taps: 1, stride: 1, padding: 0, dilation: 1 };
}

/// One side of an image that is not empty.
pub struct Side {
    pub windows: Windows,
    pub pixels: usize,
    pub pixel_stride: usize,
    /// For each cell of the result, its window's number along this side.
    pub numbers: Axis,
}

/// `images` gives the start of its channel for each cell of the results, which are dense. An index counts the pixels of one
/// channel row by row, and is −1 for a window that holds only padding.
pub fn max_pool(
    executor: &Executor,
    (source, images, element): (&Handle, &Axis, ElemType),
    sides: [Side; 2],
    values: &Handle,
    indices: Option<(&Handle, ElemType)>,
) -> Result<(), Refusal> {
    let address =
        executor.hardware.address_type(images.extent().max(source.size_in_used() as usize / element.size()))?;
    let [down, across] =
        sides.map(|Side { windows: Windows { taps, stride, padding, dilation }, pixels, pixel_stride, numbers }| {
            SlidingLaunch::new(numbers.argument(), taps, stride, padding, dilation, pixels, pixel_stride)
        });
    let indices = indices.map(|(buffer, stored)| PlacesLaunch::new((stored, 1), whole(buffer, stored))).into();
    let (on, source, values) = (executor.flat(images.extent()), whole(source, element), whole(values, element));
    // SAFETY: the lengths are the buffers' own, a tap in the padding reads the last pixel, and each result has a cell for
    // each unit.
    unsafe { launch!(on, pool_greatest(address, source, images.argument(), down, across, values, indices, element)) };
    Ok(())
}

#[derive(CubeType, CubeLaunch)]
struct Sliding {
    numbers: AxisMap,
    taps: usize,
    stride: usize,
    padding: usize,
    dilation: usize,
    pixels: usize,
    pixel_stride: usize,
}

#[derive(CubeType, CubeLaunch)]
struct Places {
    _format: Format<Index, Single>,
    cells: Box<[Index]>,
}

#[cube(launch, launch_unchecked, address_type = "dynamic")]
fn pool_greatest<E: Float>(
    source: &[E],
    images: &AxisMap,
    down: &Sliding,
    across: &Sliding,
    values: &mut [E],
    indices: &mut Optional<Places>,
    #[define(E)] _type: ElemType,
) {
    let cell = flat_index();
    if cell < images.extent {
        let image = images.offset(cell);
        // A coordinate in the leading padding wraps round, and so lies past the last pixel too.
        let top = down.numbers.offset(cell) * down.stride - down.padding;
        let left = across.numbers.offset(cell) * across.stride - across.padding;
        let mut greatest = E::cast_from(f32::reinterpret(comptime![f32::NEG_INFINITY.to_bits()].runtime()));
        let mut place = i32::new(-1);
        for row_tap in 0..down.taps {
            let y = top + row_tap * down.dilation;
            let row = image + min(y, down.pixels - 1) * down.pixel_stride;
            for column_tap in 0..across.taps {
                let x = left + column_tap * across.dilation;
                let pixel = source[row + min(x, across.pixels - 1) * across.pixel_stride];
                let is_inside = (y < down.pixels) & (x < across.pixels);
                let wins = is_inside & ((place < 0) | (pixel > greatest) | is_nan(f32::cast_from(pixel)));
                greatest = select(wins, pixel, greatest);
                place = select(wins, (y * across.pixels + x) as i32, place);
            }
        }
        values[cell] = greatest;
        #[comptime]
        if let ComptimeOption::Some(places) = &mut indices.value {
            places.cells[cell] = Index::cast_from(place);
        }
    }
}
