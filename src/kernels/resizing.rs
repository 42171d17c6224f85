//! The gradient of bilinear and bicubic resizing. Each pixel gathers from those that it went into, so nothing is atomic.

use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::tile::{Axis, AxisMap, Executor, Refusal, flat_index, launch, whole};

/// Past this, f32 would not find the pixels that one went into.
const LONGEST_SIDE: usize = 1 << 22;
/// The cubic's slope at a distance of one pixel, as Burn and PyTorch have it.
const SHARPNESS: f32 = -0.75;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Filter {
    Linear,
    Cubic,
}

/// One side of an image, which is not empty before or after.
pub struct Side {
    pub pixels: usize,
    pub resized: usize,
    /// Of the resized image's gradient.
    pub stride: usize,
    /// For each cell of the result, its coordinate along this side.
    pub coordinates: Axis,
}

/// `images` gives the start of its channel in the resized gradient, for each cell of the dense result.
pub fn resizing_gradient(
    executor: &Executor,
    (filter, aligns_corners): (Filter, bool),
    (upstream, images, element): (&Handle, &Axis, ElemType),
    sides: [Side; 2],
    result: &Handle,
) -> Result<(), Refusal> {
    sides
        .iter()
        .try_for_each(|it| Refusal::unless_within("pixels on a side", it.pixels.max(it.resized), LONGEST_SIDE))?;
    let address =
        executor.hardware.address_type(images.extent().max(upstream.size_in_used() as usize / element.size()))?;
    let reach = if filter == Filter::Linear { 1.0 } else { 2.0 };
    let [down, across] = sides.map(|Side { pixels, resized, stride, coordinates }| {
        let (from, to) = (pixels as i32, resized as i32);
        let (step, origin, unit) =
            if aligns_corners { (from - 1, 0, (to - 1).max(1)) } else { (2 * from, from - to, 2 * to) };
        let spread = if step == 0 { 0.0 } else { f64::from(unit) / f64::from(step) };
        let lead = reach * spread + f64::from(origin) / f64::from(step.max(1)) + 1.0;
        let count = if step == 0 { resized } else { ((2.0 * reach * spread) as usize + 4).min(resized) };
        let window = WindowLaunch::new(spread as f32, lead as f32, count, resized - count);
        ScaleLaunch::new(coordinates.argument(), window, step as u32, origin as u32, unit as u32, pixels, stride)
    });
    let (on, upstream, result) = (executor.flat(images.extent()), whole(upstream, element), whole(result, element));
    // SAFETY: the lengths are the buffers' own, a window stays within its side, and the result has a cell for each unit.
    unsafe { launch!(on, gather_resized(address, upstream, images.argument(), down, across, result, filter, element)) };
    Ok(())
}

/// A run of `count` resized pixels that holds all which one pixel went into. It starts at `pixel * spread - lead`.
#[derive(CubeType, CubeLaunch)]
struct Window {
    spread: f32,
    lead: f32,
    count: usize,
    last_start: usize,
}

/// The resized pixel `n` lies at `(n * step + origin) / unit` among the others. The integers may wrap round, since only small
/// differences of them are used.
#[derive(CubeType, CubeLaunch)]
struct Scale {
    coordinates: AxisMap,
    window: Window,
    step: u32,
    origin: u32,
    unit: u32,
    pixels: usize,
    stride: usize,
}

#[cube]
impl Scale {
    fn window_start(&self, pixel: usize) -> usize {
        min(max(pixel as f32 * self.window.spread - self.window.lead, 0.0f32) as usize, self.window.last_start)
    }

    /// How much of `pixel` went into `resized`. One at an edge also stands for those beyond it.
    fn weight(&self, pixel: usize, resized: usize, #[comptime] filter: Filter) -> f32 {
        let distance = i32::reinterpret(resized as u32 * self.step + self.origin - pixel as u32 * self.unit) as f32
            / self.unit as f32;
        let mut weight = tap(distance, filter);
        #[unroll]
        for beyond in 1..comptime![if filter == Filter::Linear { 2u32 } else { 3u32 }] {
            weight += select(pixel == 0, tap(distance + beyond as f32, filter), 0.0f32);
            weight += select(pixel + 1 == self.pixels, tap(distance - beyond as f32, filter), 0.0f32);
        }
        weight
    }
}

#[cube]
fn tap(distance: f32, #[comptime] filter: Filter) -> f32 {
    let x = distance.abs();
    if comptime![filter == Filter::Linear] {
        max(1.0f32 - x, 0.0f32)
    } else {
        let near = (x - 1.0f32) * (x * (x * comptime![SHARPNESS + 2.0] - 1.0f32) - 1.0f32);
        let far = (x - 1.0f32) * (x - 2.0f32) * (x - 2.0f32) * SHARPNESS;
        select(x < 1.0f32, near, select(x < 2.0f32, far, 0.0f32))
    }
}

#[cube(launch, launch_unchecked, address_type = "dynamic")]
fn gather_resized<E: Float>(
    upstream: &[E],
    images: &AxisMap,
    down: &Scale,
    across: &Scale,
    result: &mut [E],
    #[comptime] filter: Filter,
    #[define(E)] _type: ElemType,
) {
    let cell = flat_index();
    if cell < images.extent {
        let (image, y, x) = (images.offset(cell), down.coordinates.offset(cell), across.coordinates.offset(cell));
        let (top, left) = (down.window_start(y), across.window_start(x));
        let mut sum = 0.0f32;
        let mut row = 0usize;
        let mut column = 0usize;
        // One loop, which tests last, since lavapipe runs the rest of each body after its exit.
        loop {
            let weight = down.weight(y, top + row, filter) * across.weight(x, left + column, filter);
            let gradient =
                f32::cast_from(upstream[image + (top + row) * down.stride + (left + column) * across.stride]);
            // A window is wider than it has to be, and what else lies in it may be NaN.
            sum += select(weight == 0.0f32, 0.0f32, weight * gradient);
            let ends_a_row = column + 1 >= across.window.count;
            column = select(ends_a_row, 0usize, column + 1);
            row += usize::cast_from(ends_a_row);
            if row >= down.window.count {
                break;
            }
        }
        result[cell] = E::cast_from(sum);
    }
}
