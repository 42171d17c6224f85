//! Element-wise functions that shading languages leave inexact or undefined for some arguments.

use std::f32::consts::{LN_2, PI};

use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::tile::{Axis, AxisMap, Element, Executor, Refusal, flat_index, is_nan, launch, whole};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Function {
    /// With the divisor's sign. `x - y * floor(x / y)` would lose every digit once the quotient is large.
    Remainder,
    /// It is 1 for an exponent of 0, at any base.
    Power,
    /// It is defined at the origin too.
    ArcTan2,
    /// It is infinite if either side is.
    Hypot,
    /// These two ignore the second operand, and do not square a large first one.
    ArcSinh,
    ArcCosh,
}

/// Each operand has an axis with a coordinate for each cell of the dense result, which is not empty.
pub fn apply(
    executor: &Executor,
    function: Function,
    operands @ [(_, cells), _]: [(&Handle, &Axis); 2],
    (result, element): (&Handle, ElemType),
) -> Result<(), Refusal> {
    let lengths = operands.map(|it| it.0.size_in_used() as usize / element.size());
    let address = executor.hardware.address_type(lengths.into_iter().fold(cells.extent(), usize::max))?;
    let [(lhs, of_lhs), (rhs, of_rhs)] = operands.map(|(buffer, axis)| (whole(buffer, element), axis.argument()));
    let types = [element, if element.size() > 4 { element } else { Element::F32.stored() }];
    let (on, result) = (executor.flat(cells.extent()), whole(result, element));
    // SAFETY: the lengths are the buffers' own, and the kernel stops at the axes' extent.
    unsafe { launch!(on, apply_to_each(address, lhs, of_lhs, rhs, of_rhs, result, function, types)) };
    Ok(())
}

#[cube(launch, launch_unchecked, address_type = "dynamic")]
fn apply_to_each<E: Float, F: Float>(
    lhs: &[E],
    of_lhs: &AxisMap,
    rhs: &[E],
    of_rhs: &AxisMap,
    result: &mut [E],
    #[comptime] function: Function,
    #[define(E, F)] _types: [ElemType; 2],
) {
    let cell = flat_index();
    if cell < of_lhs.extent {
        let (x, y) = (F::cast_from(lhs[of_lhs.offset(cell)]), F::cast_from(rhs[of_rhs.offset(cell)]));
        result[cell] = E::cast_from(value::<F>(x, y, function));
    }
}

#[cube]
pub fn value<F: Float>(x: F, y: F, #[comptime] function: Function) -> F {
    let (zero, one) = (F::new(0.0f32), F::new(1.0f32));
    // From here on, 1 is lost beside a square even in f64.
    let is_large = x.abs() > F::new(1e9f32);
    match function {
        Function::Remainder => remainder::<F>(x, y),
        Function::Power => select((y == zero) | (x == one), one, select(is_nan(f32::cast_from(y)), y, x.powf(y))),
        Function::ArcTan2 => {
            let is_left = u32::reinterpret(f32::cast_from(y)) >> 31 == 1;
            let is_below = u32::reinterpret(f32::cast_from(x)) >> 31 == 1;
            let half_turn = select(is_below, F::new(-PI), F::new(PI));
            select((x == zero) & (y == zero), select(is_left, half_turn, zero), x.atan2(y))
        }
        Function::Hypot => {
            let infinity = constant::<F>(comptime![f32::INFINITY.to_bits()]);
            select((x.abs() == infinity) | (y.abs() == infinity), infinity, x.hypot(y))
        }
        Function::ArcSinh => {
            let size = select(is_large, x.abs().ln() + F::new(LN_2), x.abs().asinh());
            select(x < zero, zero - size, size)
        }
        Function::ArcCosh => {
            let value = select(is_large, x.ln() + F::new(LN_2), x.acosh());
            select(x < one, constant::<F>(comptime![f32::NAN.to_bits()]), value)
        }
    }
}

/// WGSL has no literal for infinity or NaN.
#[cube]
fn constant<F: Float>(#[comptime] bits: u32) -> F {
    F::cast_from(f32::reinterpret(bits.runtime()))
}

/// From the least f64 to the greatest. It ends the loops where a divisor is 0 or a dividend infinite.
const MOST_DOUBLINGS: u32 = 2100;

/// Long division in binary. Each subtraction is of numbers within a factor of two, so none rounds.
#[cube]
fn remainder<F: Float>(dividend: F, divisor: F) -> F {
    let zero = F::new(0.0f32);
    let mut rest = dividend.abs();
    let mut multiple = divisor.abs();
    let mut digits = 0u32;
    while multiple + multiple <= rest && digits < MOST_DOUBLINGS {
        multiple += multiple;
        digits += 1;
    }
    for _ in 0..digits + 1 {
        rest = select(rest >= multiple, rest - multiple, rest);
        multiple *= F::new(0.5f32);
    }
    let truncated = select(dividend < zero, zero - rest, rest);
    let signs_differ = ((truncated < zero) & (divisor > zero)) | ((truncated > zero) & (divisor < zero));
    let floored = select(signs_differ, truncated + divisor, truncated);
    let has_none = (divisor == zero) | is_nan(f32::cast_from(divisor));
    select(has_none, constant::<F>(comptime![f32::NAN.to_bits()]), floored)
}
