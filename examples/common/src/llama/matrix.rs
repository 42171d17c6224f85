//! A weight on the host, with a row for each output.

use std::ops::Range;

use anyhow::{Result, bail, ensure};
use burn::prelude::*;
use burn::tensor::{DType, f16};

use super::storage::Storage;
use crate::quantization::{BLOCK, Bits};

#[derive(Clone)]
pub struct Matrix {
    pub shape: [usize; 2],
    pub storage: Storage,
    /// As a GGUF file has them.
    pub bytes: Vec<u8>,
}

impl Matrix {
    pub fn from_values(shape: [usize; 2], values: Vec<f32>, storage: Storage) -> Result<Self> {
        let bytes = match storage {
            Storage::Quantized(bits) => {
                ensure!(
                    shape[1].is_multiple_of(BLOCK),
                    "rows of {} cannot be quantized in blocks of {BLOCK}",
                    shape[1]
                );
                let mut bytes = Vec::with_capacity(storage.bytes(values.len()));
                values.as_chunks().0.iter().for_each(|block| quantize(block, bits, &mut bytes));
                bytes
            }
            Storage::Blocks(format) => bail!("this example does not quantize to {format}"),
            float => TensorData::new(values, shape).convert_dtype(float.activations()).as_bytes().to_vec(),
        };
        Ok(Self { shape, storage, bytes })
    }

    pub fn values(&self) -> Vec<f32> {
        match self.storage.format() {
            Some(format) => format.dequantize(&self.bytes),
            None => {
                let data = TensorData::from_bytes_vec(self.bytes.clone(), self.shape, self.storage.activations());
                data.convert::<f32>().as_slice().expect("they have been converted").to_vec()
            }
        }
    }

    /// One with these ranges of its rows, in their order.
    pub fn rows(&self, ranges: impl IntoIterator<Item = Range<usize>>) -> Self {
        let (each, mut bytes) = (self.storage.bytes(self.shape[1]), Vec::new());
        ranges.into_iter().for_each(|it| bytes.extend_from_slice(&self.bytes[it.start * each..it.end * each]));
        Self { shape: [bytes.len() / each, self.shape[1]], storage: self.storage, bytes }
    }

    pub fn converted(self, storage: Storage) -> Result<Self> {
        if self.storage == storage { Ok(self) } else { Self::from_values(self.shape, self.values(), storage) }
    }

    /// Neighbours of one storage become one matrix.
    pub fn stacked(parts: Vec<Self>) -> Vec<Self> {
        parts.into_iter().fold(Vec::new(), |mut all: Vec<Self>, part| {
            match all.last_mut().filter(|it| it.storage == part.storage) {
                Some(last) => {
                    last.shape[0] += part.shape[0];
                    last.bytes.extend(part.bytes);
                }
                None => all.push(part),
            }
            all
        })
    }

    /// In shards of at most `most` rows. They are about equal, so that their products share plans.
    pub fn cut(self, most: usize) -> Vec<Self> {
        let rows = self.shape[0];
        if rows <= most {
            return vec![self];
        }
        let each = rows.div_ceil(rows.div_ceil(most.max(1)));
        (0..rows).step_by(each).map(|first| self.rows(Some(first..rows.min(first + each)))).collect()
    }

    /// As a tensor of this shape. Its storage is one that Burn has.
    pub fn upload<const D: usize>(self, shape: [usize; D], device: &Device) -> Tensor<D> {
        let (bytes, dtype) = match self.storage {
            Storage::Quantized(bits) => (self.in_burns_layout(bits), DType::QFloat(bits.gguf_scheme())),
            Storage::Blocks(format) => unreachable!("Burn has no tensor in {format}"),
            float => (self.bytes, float.activations()),
        };
        Tensor::from_data(TensorData::from_bytes_vec(bytes, shape, dtype), (device, dtype))
    }

    /// All signed codes, with the first in a byte's low bits, and then all scales.
    fn in_burns_layout(&self, bits: Bits) -> Vec<u8> {
        let (blocks, mut bytes) = (self.bytes.chunks(self.storage.bytes(BLOCK)), Vec::with_capacity(self.bytes.len()));
        for codes in blocks.clone().map(|it| &it[2..]) {
            match bits {
                Bits::Q8 => bytes.extend_from_slice(codes),
                Bits::Q4 => bytes.extend([0, 4].into_iter().flat_map(|shift| {
                    codes.chunks(2).map(move |it| (it[0] >> shift & 15 | it[1] >> shift << 4) ^ 0x88)
                })),
            }
        }
        blocks.for_each(|it| bytes.extend_from_slice(&it[..2]));
        bytes
    }
}

/// A block is its scale and then its codes. In Q4_0, byte `i` holds codes `i` and `i + 16`, each plus 8.
fn quantize(block: &[f32; BLOCK], bits: Bits, bytes: &mut Vec<u8>) {
    let extreme = block.iter().fold(0f32, |most, it| if it.abs() > most.abs() { *it } else { most });
    // In four bits, the extreme takes the one code that has no opposite.
    let (scale, most) = if bits == Bits::Q8 { (extreme.abs() / 127.0, 127.0) } else { (extreme / -8.0, 7.0) };
    let codes = block.map(|it| (it / scale + 0.5).floor().clamp(-most - 1.0, most) as i8 as u8);
    bytes.extend(f16::from_f32(scale).to_le_bytes());
    match bits {
        Bits::Q8 => bytes.extend(codes),
        Bits::Q4 => bytes.extend((0..BLOCK / 2).map(|at| (codes[at] & 15 | codes[at + BLOCK / 2] << 4) ^ 0x88)),
    }
}
