//! An operand that is stored as small codes, each of which stands for its value times a scale.

use std::fmt;

use cubecl::ir::{ElemType, UIntKind};
use cubecl::quant::scheme::{QuantValue, ScaleDtype};
use cubecl::server::Handle;

use super::{Axis, BlockFormat, Element, Operand};

/// The most codes in one load, which are 16 bytes of 4-bit ones.
pub const MAX_CODES: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scheme {
    pub value: QuantValue,
    /// What shares a scale, on the free axis and on `k`. Without it there is one scale.
    pub block: Option<[usize; 2]>,
    pub scale: ScaleDtype,
    /// A format of GGUF's that has more than codes and scales. `value` then tells of the codes' low bits.
    pub format: Option<BlockFormat>,
}

impl Scheme {
    /// For a weight whose blocks run along `k`. A K-quant's scales are integers, which are stored as UE8M0's bytes are.
    pub fn of_blocks(format: BlockFormat) -> Self {
        Self {
            value: if format == BlockFormat::Q8_0 { QuantValue::Q8F } else { QuantValue::Q4F },
            block: Some([1, format.sharing()]),
            scale: if format.is_k_quant() { ScaleDtype::UE8M0 } else { ScaleDtype::F16 },
            format: Some(format).filter(|it| !matches!(it, BlockFormat::Q4_0 | BlockFormat::Q8_0)),
        }
    }

    pub fn high_bits(&self) -> usize {
        self.format.map_or(0, BlockFormat::high_bits)
    }

    pub fn has_minima(&self) -> bool {
        self.format.is_some_and(BlockFormat::has_minima)
    }

    pub fn is_k_quant(&self) -> bool {
        self.format.is_some_and(BlockFormat::is_k_quant)
    }

    /// The numbers that make a block's scale and its offset.
    pub fn scale_loads(&self) -> usize {
        (1 + usize::from(self.has_minima())) * (1 + usize::from(self.is_k_quant()))
    }

    pub fn bits(&self) -> usize {
        self.value.size_bits()
    }

    /// Codes in a word of 32 bits. The first is the lowest.
    pub fn per_word(&self) -> usize {
        32 / self.bits()
    }

    /// The most that one load takes.
    pub fn per_line(&self) -> usize {
        MAX_CODES.min(4 * self.per_word())
    }

    /// How many coordinates of an aligned `run`, on the free axis or with `along_k` on `k`, are sure to share a scale.
    pub fn sharing(&self, along_k: bool, run: usize) -> usize {
        self.block.map_or(run, |block| 1 << (block[usize::from(along_k)] | run).trailing_zeros())
    }

    pub fn scale_stored(&self) -> ElemType {
        match self.scale {
            ScaleDtype::F32 => Element::F32.stored(),
            ScaleDtype::F16 => Element::F16.stored(),
            ScaleDtype::BF16 => Element::Bf16.stored(),
            ScaleDtype::UE8M0 | ScaleDtype::UE4M3 => ElemType::UInt(UIntKind::U8),
        }
    }
}

impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(format) = self.format {
            return format.fmt(f);
        }
        match self.block {
            Some([free, k]) => write!(f, "{:?} in blocks of {k}x{free}", self.value),
            None => write!(f, "{:?} with one scale", self.value),
        }
    }
}

/// The schemes of two operands whose codes are E4M3 or E5M2, and which matrix instructions multiply as they are.
///
/// Both run along `k`. Two such codes lie where one f16 would, in memory, in a stage and in a fragment. So all but the
/// arithmetic takes the operands for f16, and counts `k` in *pairs*.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Fp8(pub [Scheme; 2]);

impl Fp8 {
    /// The hardware keeps about 14 bits of a sum, so this many terms at most are added there, and the rest in f32.
    const MAX_TERMS: usize = 128;
    /// One instruction takes this many.
    const MIN_TERMS: usize = 32;

    pub fn of(schemes: [Scheme; 2]) -> Option<Self> {
        let are_floats = schemes.iter().all(|it| matches!(it.value, QuantValue::E4M3 | QuantValue::E5M2));
        let fp8 = Self(schemes);
        (are_floats && schemes[0].scale == schemes[1].scale && 2 * fp8.longest_step() >= Self::MIN_TERMS).then_some(fp8)
    }

    /// In pairs. No step crosses the border of a block.
    pub fn longest_step(&self) -> usize {
        self.0.iter().fold(Self::MAX_TERMS, |terms, scheme| scheme.sharing(true, terms)) / 2
    }
}

/// What makes an [`Operand`] a quantized one. Its buffer then holds words of codes, and its projection counts codes.
/// They are packed along the axis that memory runs along, whose extent is whole words, as are all other strides.
#[derive(Clone, Debug)]
pub struct Quantization {
    pub scheme: Scheme,
    pub scales: Handle,
    pub scales_batch: Axis,
    /// From one block's scale to the next, on the free axis and on `k`.
    pub scale_strides: [usize; 2],
    /// One f32 that multiplies every scale, or the factors of a K-quant's blocks.
    pub global: Option<Handle>,
    /// The [plane](BlockFormat::planes) of the codes' high bits.
    pub high: Option<Handle>,
}

impl Quantization {
    /// The codes in the widest line of whole words that tiles `operand`, up to `most`.
    pub fn line(&self, operand: &Operand, most: usize) -> usize {
        let (inner, outer) = operand.projection.inner_and_outer();
        let strides = outer.carriers().chain(operand.projection.batch.carriers()).fold(0, |all, it| all | it.stride);
        let aligned = operand.aligned_bytes() * 8 / self.scheme.bits();
        1 << (inner.extent() | strides | aligned | self.scheme.per_line() | most).trailing_zeros()
    }
}
