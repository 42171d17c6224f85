//! Tests on a number's bits. Metal compiles with fast math, which may take any other test for NaN to be false.

use cubecl::prelude::*;

const MAGNITUDE: u32 = 0x7fff_ffff;
const INFINITY: u32 = f32::INFINITY.to_bits();

#[cube]
pub fn is_finite(value: f32) -> bool {
    (u32::reinterpret(value) & MAGNITUDE) < INFINITY
}

#[cube]
pub fn is_nan(value: f32) -> bool {
    (u32::reinterpret(value) & MAGNITUDE) > INFINITY
}

#[cube]
pub fn are_nan<N: Size>(values: Vector<f32, N>) -> Vector<bool, N> {
    (Vector::<u32, N>::reinterpret(values) & Vector::new(MAGNITUDE)).greater_than(&Vector::new(INFINITY))
}
