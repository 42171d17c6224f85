//! How far an output is from its reference.

use anyhow::{Result, ensure};
use burn::tensor::TensorData;
use serde::Serialize;

#[derive(Serialize)]
pub struct Difference {
    pub output: String,
    /// It is infinite if only one side has a NaN or an infinity in some place.
    pub largest: f64,
    /// The reference's largest finite magnitude.
    pub magnitude: f64,
}

impl Difference {
    pub fn between(output: &str, found: &TensorData, reference: &TensorData) -> Result<Self> {
        let (shape, expected) = (found.shape(), reference.shape());
        ensure!(shape == expected, "its output {output} is {shape}, and not {expected}");
        let gap = |(a, b): (f64, f64)| match (a == b || a.is_nan() && b.is_nan(), (a - b).abs()) {
            (true, _) => 0.0,
            (false, gap) if gap.is_nan() => f64::INFINITY,
            (false, gap) => gap,
        };
        Ok(Self {
            output: output.into(),
            largest: found.iter().zip(reference.iter()).map(gap).fold(0.0, f64::max),
            magnitude: reference.iter().map(f64::abs).filter(|it| it.is_finite()).fold(0.0, f64::max),
        })
    }

    pub fn is_within(&self, tolerance: f64) -> bool {
        self.largest <= tolerance * self.magnitude
    }
}
