//! A quantized operand's scales on the device.

use cubecl::ir::UIntKind;
use cubecl::prelude::*;

use super::scale_value;
use crate::tile::layout::{AxisMap, Optional, Quantization, SCALE_BIAS, SUPER_BLOCK, Scheme, whole, words};
use crate::tile::plan::Hardware;

define_scalar!(pub Scale);

impl Quantization {
    /// The type that a kernel must bind [`Scale`] to, before it takes the [argument](Self::scales_argument).
    pub fn scales_stored(&self, hardware: &Hardware) -> ElemType {
        if hardware.stores_scales(self.scheme.scale) {
            self.scheme.scale_stored()
        } else {
            ElemType::UInt(UIntKind::U32)
        }
    }

    /// The extents count codes.
    pub fn scales_argument(&self, [free, terms]: [usize; 2], hardware: &Hardware) -> ScalesLaunch {
        ScalesLaunch::new(
            free,
            terms,
            whole(&self.scales, self.scales_stored(hardware)),
            self.scales_batch.argument(),
            self.scale_strides[0],
            self.scale_strides[1],
            self.global.as_ref().map(words).into(),
            self.scheme.format.map_or(0, |it| free * terms / it.sharing()),
            self.scheme,
            !hardware.stores_scales(self.scheme.scale),
        )
    }
}

#[derive(CubeType, CubeLaunch)]
pub struct Scales {
    /// The operand's extents.
    pub free: usize,
    pub terms: usize,
    cells: Box<[Scale]>,
    batch: AxisMap,
    free_stride: usize,
    k_stride: usize,
    global: Optional<Box<[f32]>>,
    /// From a scale to its minimum, if it has one.
    to_minimum: usize,
    #[cube(comptime)]
    pub scheme: Scheme,
    /// Whether the device lacks their type, so that they are cut from words.
    #[cube(comptime)]
    in_words: bool,
}

#[cube]
impl Scales {
    /// Where the scales at a free coordinate start.
    pub fn origin(&self, batch: usize, free: usize) -> usize {
        if comptime![self.scheme.block.is_some()] {
            let block = min(free, self.free - 1) / comptime![self.scheme.block.unwrap()[0]];
            self.batch.offset(batch) + block * self.free_stride
        } else {
            0usize.runtime()
        }
    }

    /// Which scale the term `k` has.
    pub fn place(&self, origin: usize, k: usize, #[comptime] edge: bool) -> usize {
        if comptime![self.scheme.block.is_some()] {
            let within = if edge { min(k, self.terms - 1) } else { k };
            origin + within / comptime![self.scheme.block.unwrap()[1]] * self.k_stride
        } else {
            0usize.runtime()
        }
    }

    /// As it is stored, so that nothing waits for the load.
    pub fn stored(&self, origin: usize, k: usize, #[comptime] edge: bool) -> Scale {
        self.nth(self.place(origin, k, edge))
    }

    fn nth(&self, nth: usize) -> Scale {
        if comptime![self.in_words] {
            let bits = comptime![8 * self.scheme.scale_stored().size()];
            let word = u32::cast_from(self.cells[nth / comptime![32 / bits]]);
            Scale::cast_from((word >> (nth % comptime![32 / bits] * bits) as u32) & comptime![(1u32 << bits) - 1])
        } else {
            self.cells[nth]
        }
    }

    /// For any scheme but a K-quant's.
    pub fn value(&self, stored: Scale, k: usize, #[comptime] edge: bool) -> f32 {
        let mut scale = scale_value::<Scale>(stored, self.scheme.scale, self.in_words);
        #[comptime]
        if let ComptimeOption::Some(global) = &self.global.value {
            scale *= global[0];
        }
        if edge { select(k < self.terms, scale, 0.0f32) } else { scale }
    }

    /// What a signed code is multiplied by, and what is then added. `stored` is the scale at `place`.
    pub fn affine(&self, stored: Scale, place: usize, k: usize, #[comptime] edge: bool) -> (f32, f32) {
        let scale = self.field(stored, place, 0usize, k, edge);
        let mut offset = 0.0f32;
        if comptime![self.scheme.has_minima()] {
            let minimum = self.field(self.nth(place + self.to_minimum), place, 1usize, k, edge);
            offset = fma(scale, comptime![(8 << self.scheme.high_bits()) as f32], minimum);
        }
        (scale, offset)
    }

    /// The value of a scale, or with a `nth` of 1 that of a minimum.
    fn field(&self, stored: Scale, place: usize, #[comptime] nth: usize, k: usize, #[comptime] edge: bool) -> f32 {
        if comptime![self.scheme.is_k_quant()] {
            let block = place / comptime![SUPER_BLOCK / self.scheme.format.unwrap().sharing()];
            let factor = self.global.value.as_ref().unwrap()[block * comptime![self.scheme.scale_loads() / 2] + nth];
            // The byte is taken as the fraction of a float, since a conversion is slow.
            let zero = comptime![(1u32 << 23) as f32];
            let biased = f32::reinterpret(u32::cast_from(stored) | comptime![zero.to_bits()]);
            let value = factor * (biased - comptime![zero + f32::from(SCALE_BIAS)]);
            if edge { select(k < self.terms, value, 0.0f32) } else { value }
        } else {
            self.value(stored, k, edge)
        }
    }
}
