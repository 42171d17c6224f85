//! Checks a product against f64 on the host, at a grid of cells that takes in all four edges.

use burn::prelude::*;
use burn::tensor::DType;

pub const SAMPLES: usize = 6;

/// The sampled entries of `tensor` along `dim`.
pub fn sampled(tensor: Tensor<2>, dim: usize) -> Tensor<2> {
    let last = tensor.dims()[dim] - 1;
    let positions: [i32; SAMPLES] = std::array::from_fn(|nth| (nth * last / (SAMPLES - 1)) as i32);
    let positions = Tensor::<1, Int>::from_data(positions, &tensor.device());
    tensor.select(dim, positions)
}

pub fn on_host(tensor: Tensor<2>) -> Vec<f64> {
    tensor.cast(DType::F32).into_data().iter().collect()
}

pub fn expected(lhs: Tensor<2>, rhs: Tensor<2>) -> Vec<f64> {
    let k = lhs.dims()[1];
    let (rows, columns) = (on_host(sampled(lhs, 0)), on_host(sampled(rhs, 1).transpose()));
    let sums = |row: &[f64]| {
        columns.chunks(k).map(|column| row.iter().zip(column).map(|(a, b)| a * b).sum()).collect::<Vec<f64>>()
    };
    rows.chunks(k).flat_map(sums).collect()
}

/// A cell that is not finite is as wrong as can be.
pub fn worst_error(result: Tensor<2>, expected: &[f64]) -> f64 {
    let actual = on_host(sampled(sampled(result, 0), 1));
    let errors = actual.iter().zip(expected).map(|(actual, expected)| (actual - expected).abs());
    errors.map(|error| if error.is_finite() { error } else { f64::MAX }).fold(0.0, f64::max)
}

/// Where cells are near 1. It admits tf32, and one rounding of each step of an epilogue.
pub fn allowed_error(dtype: DType) -> f64 {
    if dtype == DType::BF16 { 0.1 } else { 0.015 }
}
