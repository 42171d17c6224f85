//! The greatest pixel of each window. NaN beats every number, and the padding is never chosen.

use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::tile::{
    Axis, AxisMap, Executor, Format, Index, Optional, Refusal, Single, are_nan, flat_index, launch, whole,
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

/// `images` gives the start of its channel for each line of the results, which are dense. A line is `width` channels, which
/// must be neighbours in the source, at a multiple of that. An index counts the pixels of one
/// channel row by row, and is −1 for a window that holds only padding.
pub fn max_pool(
    executor: &Executor,
    (source, images, element): (&Handle, &Axis, ElemType),
    width: usize,
    sides: [Side; 2],
    values: &Handle,
    indices: Option<(&Handle, ElemType)>,
) -> Result<(), Refusal> {
    let address = executor
        .hardware
        .address_type((images.extent() * width).max(source.size_in_used() as usize / element.size()))?;
    let [down, across] =
        sides.map(|Side { windows: Windows { taps, stride, padding, dilation }, pixels, pixel_stride, numbers }| {
            SlidingLaunch::new(numbers.argument(), taps, stride, padding, dilation, pixels, pixel_stride)
        });
    let indices = indices.map(|(buffer, stored)| PlacesLaunch::new((stored, 1), whole(buffer, stored))).into();
    let (on, source, values) = (executor.flat(images.extent()), whole(source, element), whole(values, element));
    // SAFETY: the lengths are the buffers' own, a tap in the padding reads the last pixel, and each result has a line for
    // each unit.
    unsafe {
        launch!(on, pool_greatest(address, width, source, images.argument(), down, across, values, indices, element))
    };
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
fn pool_greatest<E: Float, N: Size>(
    source: &[Vector<E, N>],
    images: &AxisMap,
    down: &Sliding,
    across: &Sliding,
    values: &mut [Vector<E, N>],
    indices: &mut Optional<Places>,
    #[define(E)] _type: ElemType,
) {
    let line = flat_index();
    if line < images.extent {
        let image = images.offset(line);
        // A coordinate in the leading padding wraps round, and so lies past the last pixel too.
        let top = down.numbers.offset(line) * down.stride - down.padding;
        let left = across.numbers.offset(line) * across.stride - across.padding;
        let lowest = E::cast_from(f32::reinterpret(comptime![f32::NEG_INFINITY.to_bits()].runtime()));
        let mut greatest = Vector::<E, N>::new(lowest);
        let mut places = Vector::<i32, N>::new(-1i32);
        let width = greatest.vector_size();
        let mut row_tap = 0usize;
        let mut column_tap = 0usize;
        // One loop, which tests last, since lavapipe runs the rest of each body after its exit.
        loop {
            let (y, x) = (top + row_tap * down.dilation, left + column_tap * across.dilation);
            let offset = min(y, down.pixels - 1) * down.pixel_stride + min(x, across.pixels - 1) * across.pixel_stride;
            let pixels = source[(image + offset) / width];
            let mut beats = pixels.greater_than(&greatest).or(are_nan::<N>(Vector::cast_from(pixels)));
            if comptime![indices.is_some] {
                beats = beats.or(places.less_than(&Vector::new(0i32)));
            }
            let wins = beats.vec_and(Vector::new((y < down.pixels) & (x < across.pixels)));
            greatest = select_many(wins, pixels, greatest);
            places = select_many(wins, Vector::new((y * across.pixels + x) as i32), places);
            let ends_a_row = column_tap + 1 >= across.taps;
            column_tap = select(ends_a_row, 0usize, column_tap + 1);
            row_tap += usize::cast_from(ends_a_row);
            if row_tap >= down.taps {
                break;
            }
        }
        values[line] = greatest;
        #[comptime]
        if let ComptimeOption::Some(indices) = &mut indices.value {
            #[unroll]
            for lane in 0..width {
                indices.cells[line * width + lane] = Index::cast_from(places.extract(lane));
            }
        }
    }
}
