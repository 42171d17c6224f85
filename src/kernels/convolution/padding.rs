//! Keeps a window's padding from turning an infinity into NaN.
//!
//! The product reads padding as zeros, and zero times infinity is NaN. An infinity in the operand without windows
//! leaves no finite cell in its row or column of the result. So one cube looks at one cell of each, and only if that
//! is not finite does it sum the NaN cells again, without the padding.

use cubecl::prelude::*;

use crate::kernels::matmul::Product;
use crate::tile::{
    Axis, AxisMap, Cut, Element, Executor, Input, Instruction, Load, Merge, Optional, Partitioning, Plan, Refusal,
    Rows, is_finite, is_nan, launch,
};

const UNITS: usize = 32;
const ONE: Cut = Cut::new(1, 1, 1);
const TERM_BY_TERM: Plan = Plan {
    partitioning: Partitioning { m: ONE, n: ONE, k: ONE, width: 1 },
    instruction: Instruction::Fma,
    load: Load::Direct,
    merge: Merge::Whole,
};

/// `result` holds `product` and any `bias`. From `start`, `cells` tells where its row-major cells lie.
pub fn leave_out_padding(
    executor: &Executor,
    product: &Product,
    result: &Rows,
    (cells, start): (&Axis, usize),
    bias: Option<&Rows>,
) -> Result<(), Refusal> {
    let (space, is_padded) = (product.space, [&product.lhs, &product.rhs].map(|it| !it.projection.borders.is_empty()));
    let (windows, plain, steps) = match is_padded {
        _ if space.cells() == 0 || space.k == 0 => return Ok(()),
        [true, _] => (&product.lhs, &product.rhs, [space.n, 1]),
        [_, true] => (&product.rhs, &product.lhs, [1, space.n]),
        _ => return Ok(()),
    };
    let [count, across] = [windows, plain].map(|it| it.projection.free.extent());
    let address = executor.hardware.address_type(windows.index_range().max(plain.index_range()).max(result.len()))?;
    let types = [result.element, windows.element, plain.element, bias.map_or(result.element, |it| it.element)];
    let windows = windows.argument(ONE, &TERM_BY_TERM, 1, &executor.hardware);
    let plain = plain.argument(ONE, &TERM_BY_TERM, 1, &executor.hardware);
    let cells = CellsLaunch::new(cells.argument(), start, space.batch, count, across, steps[0], steps[1], space.k);
    let (bias, types) = (bias.map(Rows::argument).into(), types.map(Element::stored));
    let on = (executor, space.batch * across, UNITS.min(executor.hardware.max_units));
    // SAFETY: every coordinate is within the product's space, whose operands and cells lie within their buffers.
    unsafe { launch!(on, sum_without_padding(address, 1, result.argument(), windows, plain, bias, cells, types)) };
    Ok(())
}

#[derive(CubeType, CubeLaunch)]
struct Cells {
    offsets: AxisMap,
    start: usize,
    groups: usize,
    /// The free extents of the two operands, and the cells from one coordinate of each to the next.
    windows: usize,
    across: usize,
    window_step: usize,
    across_step: usize,
    terms: usize,
}

#[cube]
impl Cells {
    fn offset(&self, group: usize, window: usize, across: usize) -> usize {
        let cell = group * self.windows * self.across + window * self.window_step + across * self.across_step;
        self.start + self.offsets.offset(cell)
    }
}

/// The loops test last, since lavapipe runs the rest of a body after its exit, shared loads included.
#[cube(launch, launch_unchecked, address_type = "dynamic")]
fn sum_without_padding<E: Numeric, W: Numeric, P: Numeric, B: Numeric, V: Size>(
    result: &mut [E],
    windows: &Input<W, W, V>,
    plain: &Input<P, P, V>,
    bias: &Optional<Box<[B]>>,
    cells: &Cells,
    #[define(E, W, P, B)] _types: [ElemType; 4],
) {
    if CUBE_POS >= cells.groups * cells.across {
        terminate!();
    }
    let (group, across) = (CUBE_POS / cells.across, CUBE_POS % cells.across);
    let mut first = Shared::<[f32]>::new_slice(1usize);
    if UNIT_POS == 0 {
        first[0] = f32::cast_from(result[cells.offset(group, 0usize, across)]);
    }
    sync_cube();
    let mut window = UNIT_POS as usize;
    if !is_finite(first[0]) && window < cells.windows {
        loop {
            let cell = cells.offset(group, window, across);
            if is_nan(f32::cast_from(result[cell])) {
                let mut sum = sum_inside::<W, P, V>(windows, plain, (group, window, across), cells.terms);
                #[comptime]
                if let ComptimeOption::Some(bias) = &bias.value {
                    sum += f32::cast_from(bias[CUBE_POS]);
                }
                result[cell] = E::cast_from(sum);
            }
            window += CUBE_DIM as usize;
            if window >= cells.windows {
                break;
            }
        }
    }
}

/// It ends at the first true NaN, so a model that has diverged costs little.
#[cube]
fn sum_inside<W: Numeric, P: Numeric, V: Size>(
    windows: &Input<W, W, V>,
    plain: &Input<P, P, V>,
    at: (usize, usize, usize),
    terms: usize,
) -> f32 {
    let (group, window, across) = at;
    let (left, right) = (windows.origin(group, window), plain.origin(group, across));
    let mut sum = 0.0f32;
    let mut k = 0usize;
    loop {
        let depth = windows.depth(0usize, k, terms, false);
        let factor = plain.values(&right, &plain.depth(0usize, k, terms, false)).extract(0usize);
        let term = windows.values(&left, &depth).extract(0usize) * factor;
        sum += select(windows.is_inside(&left, &depth), term, 0.0f32);
        k += 1;
        if k == terms || is_nan(sum) {
            break;
        }
    }
    sum
}
