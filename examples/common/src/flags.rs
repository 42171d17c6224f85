//! Parsers for `clap`, which names the flag in a refusal. Tensors are f32, so a number must make sense as one.

use anyhow::{Result, ensure};

pub fn learning_rate(text: &str) -> Result<f64> {
    let rate: f64 = text.parse()?;
    ensure!((rate as f32).is_finite() && rate as f32 > 0.0, "it is not a positive number in f32's range");
    Ok(rate)
}

pub fn temperature(text: &str) -> Result<f32> {
    let temperature: f32 = text.parse()?;
    ensure!(temperature.is_finite() && temperature >= 0.0, "it is neither 0 nor a positive number in f32's range");
    Ok(temperature)
}
