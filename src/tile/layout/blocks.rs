//! GGUF's blocks, and the planes in which a device holds them.
//!
//! A block's fields are neither aligned nor in the order of its values. So each kind of field gets a plane of its own, and
//! the codes can then be read as those of any other scheme.

use std::fmt;

use half::f16;
use serde::{Deserialize, Serialize};

/// The values in a block of a K-quant.
pub const SUPER_BLOCK: usize = 256;
/// What is added to a K-quant's scale in its plane, since those of Q6_K have a sign.
pub const SCALE_BIAS: u8 = 128;

/// One of the formats in which llama.cpp quantizes a row of weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum BlockFormat {
    /// 32 codes of 4 bits, with a scale.
    Q4_0,
    /// 32 codes of 4 bits, with a scale and a minimum.
    Q4_1,
    /// 32 codes of 5 bits, with a scale.
    Q5_0,
    /// 32 codes of 5 bits, with a scale and a minimum.
    Q5_1,
    /// 32 codes of 8 bits, with a scale.
    Q8_0,
    /// Q4_K: 256 codes of 4 bits, with a scale and a minimum for each 32.
    Q4K,
    /// Q5_K: the same in 5 bits.
    Q5K,
    /// Q6_K: 256 codes of 6 bits, with a scale for each 16.
    Q6K,
}

/// Values that share a scale. Each is `factors[0] * scale * code + factors[1] * minimum`.
struct Group {
    /// They count up from 0. A format without minima takes half their range off.
    codes: [u8; 32],
    scale: f32,
    minimum: f32,
    factors: [f32; 2],
}

impl BlockFormat {
    /// The values in a block.
    pub fn values(self) -> usize {
        if self.is_k_quant() { SUPER_BLOCK } else { 32 }
    }

    /// The bytes of a block.
    pub fn bytes(self) -> usize {
        match self {
            Self::Q4_0 => 18,
            Self::Q4_1 => 20,
            Self::Q5_0 => 22,
            Self::Q5_1 => 24,
            Self::Q8_0 => 34,
            Self::Q4K => 144,
            Self::Q5K => 176,
            Self::Q6K => 210,
        }
    }

    /// The values of each whole block, computed on the host.
    pub fn dequantize(self, blocks: &[u8]) -> Vec<f32> {
        let zero = if self.has_minima() { 0.0 } else { f32::from(1u8 << (self.bits() - 1)) };
        let mut values = Vec::with_capacity(blocks.len() / self.bytes() * self.values());
        for Group { codes, scale, minimum, factors } in self.groups(blocks) {
            let value = |code: &u8| factors[0] * scale * (f32::from(*code) - zero) + factors[1] * minimum;
            values.extend(codes[..self.sharing()].iter().map(value));
        }
        values
    }

    pub(crate) fn is_k_quant(self) -> bool {
        matches!(self, Self::Q4K | Self::Q5K | Self::Q6K)
    }

    pub(crate) fn has_minima(self) -> bool {
        matches!(self, Self::Q4_1 | Self::Q5_1 | Self::Q4K | Self::Q5K)
    }

    /// The bits of a code that lie apart from its lowest four.
    pub(crate) fn high_bits(self) -> usize {
        match self {
            Self::Q5_0 | Self::Q5_1 | Self::Q5K => 1,
            Self::Q6K => 2,
            _ => 0,
        }
    }

    fn bits(self) -> usize {
        if self == Self::Q8_0 { 8 } else { 4 + self.high_bits() }
    }

    /// The codes that share a scale.
    pub(crate) fn sharing(self) -> usize {
        if self == Self::Q6K { 16 } else { 32 }
    }

    /// The length of each of the [planes](Self::planes) for this many values.
    pub(crate) fn plane_words(self, values: usize) -> [usize; 4] {
        let (low_bits, each) = (self.bits() - self.high_bits(), 1 + usize::from(self.has_minima()));
        let scale_bytes = values / self.sharing() * each * if self.is_k_quant() { 1 } else { 2 };
        let factors = if self.is_k_quant() { values / SUPER_BLOCK * each } else { 0 };
        // No device binds an empty buffer.
        [values / 32 * low_bits, values / 32 * self.high_bits(), scale_bytes.div_ceil(4), factors].map(|it| it.max(1))
    }

    /// The signed codes' low bits, their high bits, all scales and then all minima, and each K-quant block's factors in f32.
    ///
    /// The high bits of a word's even codes lie one in each byte, and those of its odd codes just above them. So one shift
    /// puts them beside four codes' low bits.
    pub(crate) fn planes(self, blocks: &[u8]) -> [Vec<u8>; 4] {
        let lengths = self.plane_words(blocks.len() / self.bytes() * self.values()).map(|words| 4 * words);
        let (mut low, mut high) = (Vec::with_capacity(lengths[0]), vec![0; lengths[1]]);
        let (mut scales, mut minima, mut factors) = (Vec::new(), Vec::new(), Vec::new());
        let (sign, high_bits, sharing) = (1u8 << (self.bits() - 1), self.high_bits(), self.sharing());
        for (nth, group) in self.groups(blocks).enumerate() {
            let codes = &group.codes.map(|code| code ^ sign)[..sharing];
            match self {
                Self::Q8_0 => low.extend(codes),
                _ => low.extend(codes.as_chunks().0.iter().map(|[even, odd]| even & 15 | odd << 4)),
            }
            for (at, code) in (nth * sharing..).zip(codes).filter(|_| high_bits > 0) {
                let field = (at / 8 * 2 + at % 2) * high_bits;
                high[field / 8 * 4 + at % 8 / 2] |= code >> 4 << (field % 8);
            }
            for (plane, value) in [(&mut scales, group.scale), (&mut minima, group.minimum)] {
                match self.is_k_quant() {
                    true => plane.push((value + f32::from(SCALE_BIAS)) as u8),
                    false => plane.extend(f16::from_f32(value).to_le_bytes()),
                }
            }
            if self.is_k_quant() && (nth * sharing).is_multiple_of(SUPER_BLOCK) {
                factors
                    .extend(group.factors[..1 + usize::from(self.has_minima())].iter().flat_map(|it| it.to_le_bytes()));
            }
        }
        scales.extend(minima.into_iter().filter(|_| self.has_minima()));
        let mut planes = [low, high, scales, factors];
        planes.iter_mut().zip(lengths).for_each(|(plane, length)| plane.resize(length, 0));
        planes
    }

    fn groups(self, blocks: &[u8]) -> impl Iterator<Item = Group> {
        let count = self.values() / self.sharing();
        blocks.chunks_exact(self.bytes()).flat_map(move |block| (0..count).map(move |nth| self.group(block, nth)))
    }

    fn group(self, block: &[u8], nth: usize) -> Group {
        let half = |at: usize| f16::from_le_bytes([block[at], block[at + 1]]).to_f32();
        let each = |code: &dyn Fn(usize) -> u8| std::array::from_fn(|at| code(at % self.sharing()));
        match self {
            Self::Q8_0 => {
                Group { codes: each(&|at| block[2 + at] ^ 128), scale: half(0), minimum: 0.0, factors: [1.0; 2] }
            }
            Self::Q4_0 | Self::Q4_1 | Self::Q5_0 | Self::Q5_1 => {
                let (head, nibbles) = block.split_at(block.len() - 16);
                let fifth =
                    |at: usize| if self.high_bits() > 0 { head[head.len() - 4 + at / 8] >> (at % 8) & 1 } else { 0 };
                let codes = each(&|at| nibbles[at % 16] >> (at / 16 * 4) & 15 | fifth(at) << 4);
                Group {
                    codes,
                    scale: half(0),
                    minimum: if self.has_minima() { half(2) } else { 0.0 },
                    factors: [1.0; 2],
                }
            }
            Self::Q4K | Self::Q5K => {
                let (packed, nibbles) = (&block[4..16], &block[block.len() - 128 + nth / 2 * 32..]);
                // The last four groups keep the top two bits of their six in the bytes of the first four.
                let [scale, minimum] = [0, 4].map(|of| match nth {
                    0..4 => packed[nth + of] & 63,
                    _ => packed[nth + 4] >> of & 15 | packed[nth - 4 + of] >> 6 << 4,
                });
                let fifth = |at: usize| if self == Self::Q5K { block[16 + at] >> nth & 1 } else { 0 };
                let codes = each(&|at| nibbles[at] >> (nth % 2 * 4) & 15 | fifth(at) << 4);
                Group { codes, scale: scale.into(), minimum: minimum.into(), factors: [half(0), -half(2)] }
            }
            Self::Q6K => {
                let (side, quarter, first) = (nth / 8, nth % 8 / 2, nth % 2 * 16);
                let (low, high) = (&block[64 * side + quarter % 2 * 32 + first..], &block[128 + 32 * side + first..]);
                let codes = each(&|at| low[at] >> (quarter / 2 * 4) & 15 | (high[at] >> (2 * quarter) & 3) << 4);
                Group { codes, scale: block[192 + nth].cast_signed().into(), minimum: 0.0, factors: [half(208), 0.0] }
            }
        }
    }
}

/// As llama.cpp spells it.
impl fmt::Display for BlockFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").replace('K', "_K"))
    }
}
