//! Linear layers of one input on the device, as few matrices as their storage and the device's largest buffer allow.

use std::ops::Range;

use anyhow::Result;
use burn::backend::DispatchDevice;
use burn::prelude::*;
use burn::tensor::DType;
use burn_tile::Error;
use burn_tile::ops::{self, Activation, BlockWeight};

use super::matrix::Matrix;
use super::storage::Storage;

/// A server does not tell its largest buffer, and any device has one of this size.
const GUARANTEED_BUFFER: usize = 128 << 20;

/// Where weights go, and the type of the activations there.
pub struct Placement {
    pub device: Device,
    pub dtype: DType,
    largest_buffer: usize,
}

impl Placement {
    pub fn new(device: &Device, dtype: DType, most_bytes: usize) -> Self {
        let largest_buffer = match device.clone().without_autodiff().as_dispatch() {
            DispatchDevice::Cube(it) => it.client().properties().memory.max_page_size as usize,
            DispatchDevice::Remote(_) => GUARANTEED_BUFFER,
            _ => usize::MAX,
        };
        Self { device: device.clone(), dtype, largest_buffer: largest_buffer.min(most_bytes) }
    }

    pub fn vector(&self, values: &[f32]) -> Tensor<1> {
        Tensor::from_data(values, (&self.device, self.dtype))
    }

    /// Of a matrix like this in one buffer. An eighth is left for a runtime that pads each row.
    pub fn most_rows(&self, matrix: &Matrix) -> usize {
        self.largest_buffer / 8 * 7 / matrix.storage.bytes(matrix.shape[1])
    }
}

/// Their outputs lie end to end.
#[derive(Clone)]
pub struct Linears(Vec<Part>);

#[derive(Clone)]
struct Part {
    outputs: Range<usize>,
    weight: Weight,
    bias: Option<Tensor<1>>,
    /// A low-rank adapter's two factors, and their scale.
    adapter: Option<([Tensor<2>; 2], f64)>,
}

#[derive(Clone)]
enum Weight {
    /// `[inputs, outputs]`.
    Tensor(Box<Tensor<2>>),
    Blocks(BlockWeight),
}

/// Each part's result, with the outputs that it has.
pub struct Outputs(Vec<(Range<usize>, Tensor<3>)>);

impl Linears {
    /// `biases` are empty, or one for each row of the `matrices`.
    pub fn new(matrices: Vec<Matrix>, biases: &[f32], placement: &Placement) -> Result<Self> {
        let (mut parts, device) = (Vec::<Part>::new(), &placement.device);
        let cut = |matrix: Matrix| {
            let most = placement.most_rows(&matrix);
            matrix.cut(most)
        };
        for matrix in matrices.into_iter().flat_map(cut) {
            let (shape @ [rows, columns], first) = (matrix.shape, parts.last().map_or(0, |it| it.outputs.end));
            let weight = match matrix.storage {
                Storage::Blocks(format) => {
                    Weight::Blocks(BlockWeight::new(format, [columns, rows], &matrix.bytes, device)?)
                }
                _ => Weight::Tensor(Box::new(matrix.upload(shape, device).transpose())),
            };
            let bias = biases.get(first..first + rows).map(|it| placement.vector(it));
            parts.push(Part { outputs: first..first + rows, weight, bias, adapter: None });
        }
        Ok(Self(parts))
    }

    /// Adds `a @ b * scale` to the outputs from `first` on. The adapters of one part become one of their summed rank.
    pub fn adapt(&mut self, first: usize, [a, b]: [Tensor<2>; 2], scale: f64) {
        let [rank, count] = b.dims();
        for part in &mut self.0 {
            let Some(shared) = overlap(&(first..first + count), &part.outputs) else { continue };
            let mut b = columns(b.clone(), shared.start - first..shared.end - first);
            if shared != part.outputs {
                let zeros = Tensor::zeros([rank, part.outputs.len()], (&b.device(), b.dtype()));
                b = zeros
                    .slice_assign([0..rank, shared.start - part.outputs.start..shared.end - part.outputs.start], b);
            }
            let factors = match part.adapter.take() {
                Some(([its_a, its_b], _)) => [Tensor::cat(vec![its_a, a.clone()], 1), Tensor::cat(vec![its_b, b], 0)],
                None => [a.clone(), b],
            };
            part.adapter = Some((factors, scale));
        }
    }

    /// Adds each adapter to its weight if that is in floats. Quantizing the sum would lose most of the adapter.
    pub fn merge(&mut self) {
        for Part { weight, adapter, .. } in &mut self.0 {
            match (weight, adapter.take()) {
                (Weight::Tensor(weight), Some(([a, b], scale))) if weight.dtype().is_float() => {
                    let sum = b.transpose().matmul(a.transpose()) * scale + weight.clone().transpose().cast(DType::F32);
                    **weight = sum.cast(weight.dtype()).transpose();
                }
                (_, apart) => *adapter = apart.map(|([a, b], scale)| ([a, b * scale], 1.0)),
            }
        }
    }

    /// Each part's weight and bias, if none is in blocks or has an adapter.
    pub fn tensors(&self) -> Option<Vec<(Tensor<2>, Option<Tensor<1>>)>> {
        let plain = |it: &Part| match (&it.weight, &it.adapter) {
            (Weight::Tensor(weight), None) => Some((Tensor::clone(weight), it.bias.clone())),
            _ => None,
        };
        self.0.iter().map(plain).collect()
    }

    pub fn apply(&self, input: Tensor<3>) -> Result<Outputs, Error> {
        self.0
            .iter()
            .map(|it| Ok((it.outputs.clone(), it.apply(input.clone())?)))
            .collect::<Result<_, _>>()
            .map(Outputs)
    }

    /// All outputs as one tensor.
    pub fn forward(&self, input: Tensor<3>) -> Result<Tensor<3>, Error> {
        Ok(self.apply(input)?.columns(0..usize::MAX))
    }
}

impl Part {
    fn apply(&self, input: Tensor<3>) -> Result<Tensor<3>, Error> {
        let bias = self.bias.clone();
        match (&self.weight, self.adapter.clone()) {
            (Weight::Tensor(weight), None) => {
                ops::linear_with(input, Tensor::clone(weight), bias, Activation::Identity)
            }
            (Weight::Tensor(weight), Some((factors, scale))) => {
                ops::lora_linear(input, Tensor::clone(weight), bias, factors, scale)
            }
            (Weight::Blocks(weight), None) => ops::block_linear(input, weight, bias, Activation::Identity),
            (Weight::Blocks(weight), Some(([a, b], scale))) => {
                let b = if scale == 1.0 { b } else { b * scale };
                let narrow = ops::linear_with(input.clone(), a, None, Activation::Identity)?;
                ops::matmul_accumulate(
                    ops::block_linear(input, weight, bias, Activation::Identity)?,
                    narrow,
                    b.unsqueeze(),
                )
            }
        }
    }
}

impl Outputs {
    pub fn columns(&self, range: Range<usize>) -> Tensor<3> {
        let piece = |(own, result): &(Range<usize>, Tensor<3>)| {
            overlap(own, &range).map(|it| columns(result.clone(), it.start - own.start..it.end - own.start))
        };
        let mut pieces: Vec<_> = self.0.iter().filter_map(piece).collect();
        if pieces.len() == 1 { pieces.remove(0) } else { Tensor::cat(pieces, 2) }
    }

    /// Whether one result has all outputs up to `end`.
    pub fn are_joined_until(&self, end: usize) -> bool {
        self.0[0].0.end >= end
    }
}

fn overlap(first: &Range<usize>, second: &Range<usize>) -> Option<Range<usize>> {
    Some(first.start.max(second.start)..first.end.min(second.end)).filter(|it| !it.is_empty())
}

/// A slice of all columns would still cost a copy in the backward pass.
fn columns<const D: usize>(tensor: Tensor<D>, range: Range<usize>) -> Tensor<D> {
    if range.len() == tensor.dims()[D - 1] { tensor } else { tensor.narrow(D - 1, range.start, range.len()) }
}
