//! A quantized operand on the device.

use cubecl::prelude::*;

use super::{Scale, Scales, code_value, wide_code_value};
use crate::tile::layout::{Axis, AxisMap, Format, Operand, Optional, Quantization, Scheme, words};
use crate::tile::plan::{Hardware, StageShape};

define_size!(pub Words);

/// The codes of one load.
pub type CodeLine = Vector<u32, Words>;
/// Their high bits, if they have any. Those of the first word start each byte.
pub type HighBits = Vector<u32, Const<2>>;

impl Quantization {
    /// The kernel argument, in lines of [`Self::line`] codes.
    pub fn argument(&self, operand: &Operand, codes: usize, shape: StageShape, hardware: &Hardware) -> QuantizedLaunch {
        let projection = &operand.projection;
        QuantizedLaunch::new(
            (self.scales_stored(hardware), codes / self.scheme.per_word()),
            words(&operand.buffer),
            self.high.as_ref().map(words).into(),
            Axis::new(projection.batch.carriers().map(|it| (it.extent, it.stride / codes))).argument(),
            projection.inner_and_outer().1.stride().expect("one dimension carries it") / codes,
            self.scales_argument([projection.free.extent(), projection.k.extent()], hardware),
            (1 << (self.scheme.bits() + self.scheme.high_bits())) - 1,
            self.scheme,
            shape,
        )
    }
}

/// Coordinates past an edge repeat the last ones. On the free axis those feed only cells that are never written, and on
/// `k` they get a scale of zero.
#[derive(CubeType, CubeLaunch)]
pub struct Quantized {
    format: Format<Scale, Words>,
    lines: Box<[CodeLine]>,
    high: Optional<Box<[u32]>>,
    /// These two count lines.
    batch: AxisMap,
    pitch: usize,
    pub scales: Scales,
    /// The mask of a code. As a constant it would take an instruction of its own, since one has room for only one.
    ones: u32,
    #[cube(comptime)]
    pub scheme: Scheme,
    /// Its stage's, if it has one. Codes are packed along the axis that the stage's lines run along.
    #[cube(comptime)]
    pub shape: StageShape,
}

#[cube]
impl Quantized {
    /// In a line.
    pub fn codes(&self) -> comptime_type!(usize) {
        comptime![self.format.width * self.scheme.per_word()]
    }

    /// Where the lines at a free coordinate start.
    pub fn origin(&self, batch: usize, free: usize) -> usize {
        let (within, codes) = (min(free, self.scales.free - 1), self.codes());
        self.batch.offset(batch) + if comptime![self.shape.along_k] { within * self.pitch } else { within / codes }
    }

    /// At an `edge`, `k` may pass the end.
    fn place(&self, origin: usize, k: usize, #[comptime] edge: bool) -> usize {
        let (within, codes) = (if edge { min(k, self.scales.terms - 1) } else { k }, self.codes());
        origin + if comptime![self.shape.along_k] { within / codes } else { within * self.pitch }
    }

    pub fn line(&self, origin: usize, k: usize, #[comptime] edge: bool) -> CodeLine {
        self.lines[self.place(origin, k, edge)]
    }

    pub fn high_bits(&self, origin: usize, k: usize, #[comptime] edge: bool) -> HighBits {
        let mut bits = HighBits::new(0u32);
        #[comptime]
        if let ComptimeOption::Some(plane) = &self.high.value {
            // The bits that a line has in each byte.
            let (place, each) =
                (self.place(origin, k, edge), comptime![2 * self.format.width * self.scheme.high_bits()]);
            if comptime![each < 8] {
                let lines = comptime![8 / each];
                bits.insert(0usize, plane[place / lines] >> (place % lines * each) as u32);
            } else {
                #[unroll]
                for nth in 0..comptime![each / 8] {
                    bits.insert(nth, plane[place * comptime![each / 8] + nth]);
                }
            }
        }
        bits
    }

    pub fn value(&self, line: CodeLine, high: HighBits, #[comptime] nth: usize) -> f32 {
        let (per_word, high_bits) = (comptime![self.scheme.per_word()], comptime![self.scheme.high_bits()]);
        let (word, field) = (line.extract(comptime![nth / per_word]), comptime![nth / per_word * 2 * high_bits]);
        if comptime![high_bits > 0] {
            let high = high.extract(comptime![field / 8]);
            wide_code_value(word, high, self.ones, comptime![nth % per_word], comptime![field % 8], high_bits)
        } else {
            code_value(word, self.ones, comptime![nth % per_word], self.scheme.value)
        }
    }
}
