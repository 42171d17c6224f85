//! Tests on a number's bits. Metal compiles with fast math, which may take any other test for NaN to be false.

use cubecl::prelude::*;

const MAGNITUDE: u32 = 0x7fff_ffff;
const SIGN: u32 = !MAGNITUDE;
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

#[cube]
pub fn are_finite<N: Size>(values: Vector<f32, N>) -> Vector<bool, N> {
    (Vector::<u32, N>::reinterpret(values) & Vector::new(MAGNITUDE)).less_than(&Vector::new(INFINITY))
}

/// Numbers that compare as the values do under [`f32::total_cmp`].
#[cube]
pub fn places_in_total_order<N: Size>(values: Vector<f32, N>) -> Vector<u32, N> {
    let bits = Vector::<u32, N>::reinterpret(values);
    let is_negative = bits.greater_than(&Vector::new(MAGNITUDE));
    bits ^ select_many(is_negative, Vector::new(u32::MAX), Vector::new(SIGN))
}

#[cube]
pub fn place_in_total_order(value: f32) -> u32 {
    let bits = u32::reinterpret(value);
    bits ^ select(bits > MAGNITUDE, u32::MAX, SIGN)
}
