//! A weight on the host, with a row for each output.

use anyhow::{Result, ensure};
use burn::prelude::*;
use burn::tensor::quantization::{QuantScheme, QuantValue, ScaleDtype};
use burn::tensor::{DType, f16};

/// Terms that share a scale.
pub const BLOCK: usize = 32;

/// How weights are stored.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Precision {
    F32,
    F16,
    /// GGUF's Q8_0
    Q8,
    /// GGUF's Q4_0
    Q4,
}

impl Precision {
    /// The type of the activations beside such weights.
    pub fn activations(self) -> DType {
        if self == Self::F16 { DType::F16 } else { DType::F32 }
    }

    /// Those of a value, or of a code.
    pub fn bits(self) -> usize {
        match self {
            Self::F32 => 32,
            Self::F16 => 16,
            Self::Q8 => 8,
            Self::Q4 => 4,
        }
    }

    pub fn is_quantized(self) -> bool {
        matches!(self, Self::Q8 | Self::Q4)
    }
}

#[derive(Clone)]
pub struct Matrix {
    pub shape: [usize; 2],
    pub precision: Precision,
    /// Values, or signed codes with the first in a byte's low bits.
    pub cells: Vec<u8>,
    /// One for each block of codes.
    pub scales: Vec<f16>,
}

impl Matrix {
    pub fn from_values(shape: [usize; 2], values: &[f32], precision: Precision) -> Result<Self> {
        let (mut cells, mut scales) = (Vec::with_capacity(values.len() * precision.bits() / 8), Vec::new());
        let is_in_blocks = !precision.is_quantized() || shape[1].is_multiple_of(BLOCK);
        ensure!(is_in_blocks, "rows of {} cannot be quantized in blocks of {BLOCK}", shape[1]);
        for block in values.chunks(BLOCK) {
            let extreme = || block.iter().fold(0f32, |most, it| if it.abs() > most.abs() { *it } else { most });
            let codes = |scale: f32, most: f32| {
                block.iter().map(move |it| (it / scale + 0.5).floor().clamp(-most - 1.0, most) as i8 as u8)
            };
            match precision {
                Precision::F32 => cells.extend(block.iter().flat_map(|it| it.to_le_bytes())),
                Precision::F16 => cells.extend(block.iter().flat_map(|it| f16::from_f32(*it).to_le_bytes())),
                Precision::Q8 => {
                    scales.push(f16::from_f32(extreme().abs() / 127.0));
                    cells.extend(codes(extreme().abs() / 127.0, 127.0));
                }
                // The extreme takes the one code that has no opposite.
                Precision::Q4 => {
                    scales.push(f16::from_f32(extreme() / -8.0));
                    cells.extend(
                        codes(extreme() / -8.0, 7.0).collect::<Vec<_>>().chunks(2).map(|it| it[0] & 15 | it[1] << 4),
                    );
                }
            }
        }
        Ok(Self { shape, precision, cells, scales })
    }

    pub fn row(&self, row: usize) -> impl Iterator<Item = f32> {
        (row * self.shape[1]..(row + 1) * self.shape[1]).map(|at| match self.precision {
            Precision::F32 => f32::from_le_bytes(self.cells.as_chunks().0[at]),
            Precision::F16 => f16::from_le_bytes(self.cells.as_chunks().0[at]).to_f32(),
            Precision::Q8 => f32::from(self.cells[at] as i8) * self.scales[at / BLOCK].to_f32(),
            Precision::Q4 => {
                f32::from((self.cells[at / 2] << (4 - at % 2 * 4)) as i8 >> 4) * self.scales[at / BLOCK].to_f32()
            }
        })
    }

    pub fn converted(self, precision: Precision) -> Result<Self> {
        if self.precision == precision {
            return Ok(self);
        }
        Self::from_values(self.shape, &(0..self.shape[0]).flat_map(|row| self.row(row)).collect::<Vec<_>>(), precision)
    }

    /// One with the rows of all. If they differ, it is stored as the finest of them.
    pub fn stacked(parts: Vec<Self>) -> Result<Self> {
        let precision = parts.iter().map(|it| it.precision).max_by_key(|it| it.bits()).expect("there is a part");
        let mut all = Self { shape: [0, parts[0].shape[1]], precision, cells: Vec::new(), scales: Vec::new() };
        for part in parts {
            let part = part.converted(precision)?;
            all.shape[0] += part.shape[0];
            all.cells.extend(part.cells);
            all.scales.extend(part.scales);
        }
        Ok(all)
    }

    /// As a layer's weight, `[inputs, outputs]`.
    pub fn upload(self, device: &Device) -> Tensor<2> {
        let scheme =
            |value| DType::QFloat(QuantScheme::default().with_value(value).per_block([BLOCK as u8], ScaleDtype::F16));
        let dtype = match self.precision {
            Precision::Q8 => scheme(QuantValue::Q8F),
            Precision::Q4 => scheme(QuantValue::Q4F),
            float => float.activations(),
        };
        let mut bytes = self.cells;
        bytes.extend(self.scales.iter().flat_map(|it| it.to_le_bytes()));
        Tensor::from_data(TensorData::from_bytes_vec(bytes, self.shape, dtype), (device, dtype)).transpose()
    }
}
