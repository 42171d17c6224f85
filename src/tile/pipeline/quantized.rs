//! A quantized operand on the device.

use cubecl::ir::UIntKind;
use cubecl::prelude::*;
use cubecl::server::Handle;

use super::{code_value, scale_value};
use crate::tile::layout::{Axis, AxisMap, Format, Operand, Optional, Quantization, Scheme};
use crate::tile::plan::{Hardware, StageShape};

define_scalar!(pub Scale);
define_size!(pub Words);

/// The codes of one load.
pub type CodeLine = Vector<u32, Words>;

impl Quantization {
    /// The kernel argument, in lines of [`Self::line`] codes.
    pub fn argument(&self, operand: &Operand, codes: usize, shape: StageShape, hardware: &Hardware) -> QuantizedLaunch {
        // SAFETY: each length is its buffer's own.
        let whole = |buffer: &Handle, bytes: usize| unsafe {
            BufferArg::from_raw_parts(buffer.clone(), buffer.size_in_used() as usize / bytes)
        };
        let (projection, in_words) = (&operand.projection, !hardware.stores_scales(self.scheme.scale));
        let stored = if in_words { ElemType::UInt(UIntKind::U32) } else { self.scheme.scale_stored() };
        QuantizedLaunch::new(
            (stored, codes / self.scheme.per_word()),
            whole(&operand.buffer, 4),
            Axis::new(projection.batch.carriers().map(|it| (it.extent, it.stride / codes))).argument(),
            projection.inner_and_outer().1.stride().expect("one dimension carries it") / codes,
            projection.free.extent(),
            projection.k.extent(),
            whole(&self.scales, stored.size()),
            self.scales_batch.argument(),
            self.scale_strides[0],
            self.scale_strides[1],
            self.global.as_ref().map(|it| whole(it, 4)).into(),
            (1 << self.scheme.bits()) - 1,
            self.scheme,
            shape,
            in_words,
        )
    }
}

/// Coordinates past an edge repeat the last ones. On the free axis those feed only cells that are never written, and on
/// `k` they get a scale of zero.
#[derive(CubeType, CubeLaunch)]
pub struct Quantized {
    format: Format<Scale, Words>,
    lines: Box<[CodeLine]>,
    /// These two count lines.
    batch: AxisMap,
    pitch: usize,
    free: usize,
    terms: usize,
    scales: Box<[Scale]>,
    scales_batch: AxisMap,
    scales_free_stride: usize,
    scales_k_stride: usize,
    global: Optional<Box<[f32]>>,
    /// The mask of a code. As a constant it would take an instruction of its own, since one has room for only one.
    ones: u32,
    #[cube(comptime)]
    pub scheme: Scheme,
    /// Its stage's, if it has one. Codes are packed along the axis that the stage's lines run along.
    #[cube(comptime)]
    pub shape: StageShape,
    /// Whether the device lacks the scales' type, so that they are cut from words.
    #[cube(comptime)]
    scales_in_words: bool,
}

#[cube]
impl Quantized {
    /// In a line.
    pub fn codes(&self) -> comptime_type!(usize) {
        comptime![self.format.width * self.scheme.per_word()]
    }

    /// Where the lines at a free coordinate start.
    pub fn origin(&self, batch: usize, free: usize) -> usize {
        let (within, codes) = (min(free, self.free - 1), self.codes());
        self.batch.offset(batch) + if comptime![self.shape.along_k] { within * self.pitch } else { within / codes }
    }

    /// At an `edge`, `k` may pass the end.
    pub fn line(&self, origin: usize, k: usize, #[comptime] edge: bool) -> CodeLine {
        let (within, codes) = (if edge { min(k, self.terms - 1) } else { k }, self.codes());
        self.lines[origin + if comptime![self.shape.along_k] { within / codes } else { within * self.pitch }]
    }

    pub fn value(&self, line: CodeLine, #[comptime] nth: usize) -> f32 {
        let per_word = comptime![self.scheme.per_word()];
        code_value(line.extract(comptime![nth / per_word]), self.ones, comptime![nth % per_word], self.scheme.value)
    }

    /// Where the scales at a free coordinate start.
    pub fn scales_origin(&self, batch: usize, free: usize) -> usize {
        if comptime![self.scheme.block.is_some()] {
            let block = min(free, self.free - 1) / comptime![self.scheme.block.unwrap()[0]];
            self.scales_batch.offset(batch) + block * self.scales_free_stride
        } else {
            0usize.runtime()
        }
    }

    /// As it is stored, so that nothing waits for the load.
    pub fn stored_scale(&self, origin: usize, k: usize, #[comptime] edge: bool) -> Scale {
        if comptime![self.scheme.block.is_some()] {
            let within = if edge { min(k, self.terms - 1) } else { k };
            self.nth_scale(origin + within / comptime![self.scheme.block.unwrap()[1]] * self.scales_k_stride)
        } else {
            self.nth_scale(0usize)
        }
    }

    fn nth_scale(&self, nth: usize) -> Scale {
        if comptime![self.scales_in_words] {
            let bits = comptime![8 * self.scheme.scale_stored().size()];
            let word = u32::cast_from(self.scales[nth / comptime![32 / bits]]);
            Scale::cast_from((word >> (nth % comptime![32 / bits] * bits) as u32) & comptime![(1u32 << bits) - 1])
        } else {
            self.scales[nth]
        }
    }

    pub fn scale(&self, stored: Scale, k: usize, #[comptime] edge: bool) -> f32 {
        let mut scale = scale_value::<Scale>(stored, self.scheme.scale, self.scales_in_words);
        #[comptime]
        if let ComptimeOption::Some(global) = &self.global.value {
            scale *= global[0];
        }
        if edge { select(k < self.terms, scale, 0.0f32) } else { scale }
    }
}
