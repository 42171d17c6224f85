use cubecl::prelude::*;

use crate::tile::layout::Element;

/// What a tensor of `element` would hold of `values`, overflow included.
///
/// It works on the bits, because shader compilers drop a conversion to a half type that is followed by one back.
#[cube]
pub fn rounded<N: Size>(values: Vector<f32, N>, #[comptime] element: Element) -> Vector<f32, N> {
    let mut result = values;
    if comptime![element != Element::F32] {
        #[unroll]
        for lane in 0..values.vector_size() {
            result.insert(lane, round_to_half(values.extract(lane), element));
        }
    }
    result
}

#[cube]
fn round_to_half(value: f32, #[comptime] element: Element) -> f32 {
    let infinity = comptime![f32::INFINITY.to_bits()];
    let dropped = comptime![if element == Element::F16 { 13u32 } else { 16u32 }];
    let bits = u32::reinterpret(value);
    let size = bits & 0x7fff_ffffu32;
    // Ties go to the even neighbour.
    let mut nearest =
        (size + comptime![(1u32 << (dropped - 1)) - 1] + ((size >> dropped) & 1u32)) >> dropped << dropped;
    if comptime![element == Element::F16] {
        // An f32 just above one half has the spacing of f16's subnormals, so the addition rounds to them.
        let steps = u32::reinterpret(f32::reinterpret(size) + 0.5f32) - comptime![0.5f32.to_bits()];
        let subnormal = f32::cast_from(steps) * comptime![half::f16::MIN_POSITIVE_SUBNORMAL.to_f32()];
        nearest =
            select(size < comptime![half::f16::MIN_POSITIVE.to_f32().to_bits()], u32::reinterpret(subnormal), nearest);
        nearest = select(nearest > comptime![half::f16::MAX.to_f32().to_bits()], infinity.runtime(), nearest);
    }
    f32::reinterpret(select(size > infinity, bits, nearest | (bits ^ size)))
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};

    use super::*;
    use crate::testing::{client, read};

    #[cube(launch)]
    fn round_each(values: &mut [f32], #[comptime] element: Element) {
        values[ABSOLUTE_POS] = round_to_half(values[ABSOLUTE_POS], element);
    }

    #[test]
    fn every_half_value_and_every_tie_rounds_as_on_the_host() {
        let client = client();
        type Rounding = fn(f32) -> f32;
        let on_host: [(Element, Rounding); 2] =
            [(Element::F16, |it| f16::from_f32(it).to_f32()), (Element::Bf16, |it| bf16::from_f32(it).to_f32())];
        // Every f32 whose last 12 bits are zero, and its two neighbours.
        let around = |high: u32| [0, 1, u32::MAX].map(|step| f32::from_bits((high << 12).wrapping_add(step)));
        let values: Vec<f32> = (0..1 << 20).flat_map(around).collect();
        for (element, expected) in on_host {
            let buffer = client.create_from_slice(f32::as_bytes(&values));
            // SAFETY: the length is the one just uploaded.
            let argument = unsafe { BufferArg::from_raw_parts(buffer.clone(), values.len()) };
            round_each::launch(
                &client,
                CubeCount::new_1d(values.len() as u32 / 256),
                CubeDim::new_1d(256),
                argument,
                element,
            );
            for (value, actual) in values.iter().zip(read(&client, &buffer)) {
                let is_right = actual.to_bits() == expected(*value).to_bits() || (actual.is_nan() && value.is_nan());
                assert!(is_right, "{value:e} in {element} became {actual:e}");
            }
        }
    }
}
