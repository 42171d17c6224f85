//! A weight on the host, with a row for each output.

use anyhow::{Result, ensure};
use burn::prelude::*;
use burn::tensor::{DType, f16};

use super::storage::Storage;
use crate::quantization::{BLOCK, Bits};

#[derive(Clone)]
pub struct Matrix {
    pub shape: [usize; 2],
    pub storage: Storage,
    /// Values, or signed codes with the first in a byte's low bits.
    pub cells: Vec<u8>,
    /// One for each block of codes.
    pub scales: Vec<f16>,
}

impl Matrix {
    pub fn from_values(shape: [usize; 2], values: &[f32], storage: Storage) -> Result<Self> {
        let (mut cells, mut scales) = (Vec::with_capacity(values.len() * storage.bits() / 8), Vec::new());
        let is_in_blocks = !storage.is_quantized() || shape[1].is_multiple_of(BLOCK);
        ensure!(is_in_blocks, "rows of {} cannot be quantized in blocks of {BLOCK}", shape[1]);
        for block in values.chunks(BLOCK) {
            let extreme = || block.iter().fold(0f32, |most, it| if it.abs() > most.abs() { *it } else { most });
            let codes = |scale: f32, most: f32| {
                block.iter().map(move |it| (it / scale + 0.5).floor().clamp(-most - 1.0, most) as i8 as u8)
            };
            match storage {
                Storage::F32 => cells.extend(block.iter().flat_map(|it| it.to_le_bytes())),
                Storage::F16 => cells.extend(block.iter().flat_map(|it| f16::from_f32(*it).to_le_bytes())),
                Storage::Quantized(Bits::Q8) => {
                    scales.push(f16::from_f32(extreme().abs() / 127.0));
                    cells.extend(codes(extreme().abs() / 127.0, 127.0));
                }
                // The extreme takes the one code that has no opposite.
                Storage::Quantized(Bits::Q4) => {
                    scales.push(f16::from_f32(extreme() / -8.0));
                    cells.extend(
                        codes(extreme() / -8.0, 7.0).collect::<Vec<_>>().chunks(2).map(|it| it[0] & 15 | it[1] << 4),
                    );
                }
            }
        }
        Ok(Self { shape, storage, cells, scales })
    }

    pub fn row(&self, row: usize) -> impl Iterator<Item = f32> {
        (row * self.shape[1]..(row + 1) * self.shape[1]).map(|at| match self.storage {
            Storage::F32 => f32::from_le_bytes(self.cells.as_chunks().0[at]),
            Storage::F16 => f16::from_le_bytes(self.cells.as_chunks().0[at]).to_f32(),
            Storage::Quantized(Bits::Q8) => f32::from(self.cells[at] as i8) * self.scales[at / BLOCK].to_f32(),
            Storage::Quantized(Bits::Q4) => {
                f32::from((self.cells[at / 2] << (4 - at % 2 * 4)) as i8 >> 4) * self.scales[at / BLOCK].to_f32()
            }
        })
    }

    pub fn converted(self, storage: Storage) -> Result<Self> {
        if self.storage == storage {
            return Ok(self);
        }
        Self::from_values(self.shape, &(0..self.shape[0]).flat_map(|row| self.row(row)).collect::<Vec<_>>(), storage)
    }

    /// One with the rows of all. If they differ, it is stored as the finest of them.
    pub fn stacked(parts: Vec<Self>) -> Result<Self> {
        let storage = parts.iter().map(|it| it.storage).max_by_key(|it| it.bits()).expect("there is a part");
        let mut all = Self { shape: [0, parts[0].shape[1]], storage, cells: Vec::new(), scales: Vec::new() };
        for part in parts {
            let part = part.converted(storage)?;
            all.shape[0] += part.shape[0];
            all.cells.extend(part.cells);
            all.scales.extend(part.scales);
        }
        Ok(all)
    }

    /// As a layer's weight, `[inputs, outputs]`.
    pub fn upload(self, device: &Device) -> Tensor<2> {
        let dtype = match self.storage {
            Storage::Quantized(bits) => DType::QFloat(bits.gguf_scheme()),
            float => float.activations(),
        };
        let mut bytes = self.cells;
        bytes.extend(self.scales.iter().flat_map(|it| it.to_le_bytes()));
        Tensor::from_data(TensorData::from_bytes_vec(bytes, self.shape, dtype), (device, dtype)).transpose()
    }
}
