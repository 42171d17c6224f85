//! A product, bare or with an epilogue, checked against f64.

use std::cell::OnceCell;

use anyhow::Result;
use burn::prelude::*;
use burn::tensor::activation::gelu;
use burn::tensor::quantization::{QuantScheme, QuantValue, ScaleDtype};
use burn::tensor::{DType, Distribution};
use burn_tile::{Plan, Row, ops};
use burn_tile_examples::cells;
use burn_tile_examples::shapes::{Precision, Problem};
use cubecl::client::Client;
use serde::{Deserialize, Serialize};

use super::call::{time_batch, time_replays};
use super::memory::peak_bytes;

/// Copies of the operands take turns until they pass any GPU's last-level cache.
const ROTATION_BYTES: usize = 128 << 20;
const MAX_COPIES: usize = 8;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Case {
    pub problem: Problem,
    pub precision: Precision,
    /// Adds a bias and applies GELU.
    pub epilogue: bool,
    /// Quantizes both operands to E4M3. The precision is then that of the result.
    pub fp8: Option<Scaling>,
}

impl Case {
    pub fn bare(problem: Problem, precision: Precision) -> Self {
        Self { problem, precision, epilogue: false, fp8: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
pub enum Scaling {
    /// One scale for each operand
    Tensor,
    /// One for 128 terms of a row on the left, and for 128 by 128 on the right
    Blocks,
}

impl Scaling {
    /// The operands are packed along K, whatever the problem's layout.
    fn quantize(self, (lhs, rhs): (Tensor<2>, Tensor<2>)) -> (Tensor<2>, Tensor<2>) {
        let codes = |values: Tensor<2>, block: [u8; 2]| {
            let scheme = QuantScheme::default().with_value(QuantValue::E4M3);
            let scheme = if self == Self::Blocks { scheme.per_block(block, ScaleDtype::F32) } else { scheme };
            values.cast(DType::F32).quantize_dynamic(&scheme)
        };
        (codes(lhs, [1, 128]), codes(rhs.transpose(), [128, 128]).transpose())
    }
}

#[derive(Serialize, Deserialize)]
pub struct Prepared {
    /// The worst sampled cell against f64, where cells are near 1.
    pub error: f64,
    /// The most device memory in use during a call, beyond the operands and the result.
    pub extra_bytes: u64,
    /// `None` where Burn's kernel ran.
    pub plan: Option<Plan>,
}

pub struct Bench {
    pub case: Case,
    device: Device,
    pub operands: Vec<(Tensor<2>, Tensor<2>)>,
    bias: Tensor<2>,
    /// The sampled cells of the first call's result.
    expected: OnceCell<Vec<f64>>,
}

impl Bench {
    pub fn new(case: Case, device: &Device) -> Self {
        let [m, n, k] = case.problem.extents();
        let copies = ROTATION_BYTES.div_ceil((m + n) * k * case.precision.dtype().size()).min(MAX_COPIES);
        device.seed(1);
        let operands = (0..copies).map(|_| case.problem.operands(case.precision, device));
        let operands =
            operands.map(|it| if let Some(scaling) = case.fp8 { scaling.quantize(it) } else { it }).collect();
        let bias = Tensor::random([1, n], Distribution::Uniform(-1.0, 1.0), (device, case.precision.dtype()));
        Self { case, device: device.clone(), operands, bias, expected: OnceCell::new() }
    }

    fn call(&self, turn: usize, plan: Option<Plan>) -> Result<Tensor<2>> {
        let (lhs, rhs) = self.operands[turn % self.operands.len()].clone();
        let product = match plan {
            Some(plan) => ops::matmul_with(lhs, rhs, plan)?,
            None if self.case.fp8.is_some() => lhs.matmul(rhs).cast(self.case.precision.dtype()),
            None => lhs.matmul(rhs),
        };
        Ok(if self.case.epilogue { gelu(product + self.bias.clone()) } else { product })
    }

    fn result_bytes(&self) -> usize {
        let [m, n, _] = self.case.problem.extents();
        m * n * self.case.precision.dtype().size()
    }

    pub fn prepare(&self, client: &Client) -> Result<Prepared> {
        self.device.sync()?;
        let error = self.worst_error(self.call(0, None)?);
        self.device.sync()?;

        let before = burn_tile::report();
        let (_result, peak) = peak_bytes(client, &self.device, || self.call(0, None))?;
        let extra_bytes = peak.saturating_sub(self.result_bytes() as u64);
        let is_unchanged = |row: &Row| {
            before.rows().iter().any(|it| (&it.problem, it.plan, it.calls) == (&row.problem, row.plan, row.calls))
        };
        let plan = burn_tile::report().rows().iter().find(|row| !is_unchanged(row)).and_then(|row| row.plan);
        Ok(Prepared { error, extra_bytes, plan })
    }

    /// The worst sampled cell under a pinned plan.
    pub fn check(&self, plan: Plan) -> Result<f64> {
        Ok(self.worst_error(self.call(0, Some(plan))?))
    }

    fn worst_error(&self, result: Tensor<2>) -> f64 {
        cells::worst_error(result, self.expected.get_or_init(|| self.on_host()))
    }

    fn on_host(&self) -> Vec<f64> {
        let (lhs, rhs) = self.operands[0].clone();
        let mut expected = cells::expected(lhs.dequantize(), rhs.dequantize());
        if self.case.epilogue {
            let bias = cells::on_host(cells::sampled(self.bias.clone(), 1));
            let biased: Vec<f64> = expected.iter().zip(bias.iter().cycle()).map(|(sum, bias)| sum + bias).collect();
            let biased =
                Tensor::<2>::from_data(TensorData::new(biased, [cells::SAMPLES; 2]), (&Device::flex(), DType::F64));
            expected = gelu(biased).into_data().iter().collect();
        }
        expected
    }

    pub fn time(&self, plan: Option<Plan>) -> Result<f64> {
        time_batch(&self.device, self.result_bytes(), |turn| self.call(turn, plan))
    }

    pub fn replay(&self, plan: Option<Plan>, seconds: f64) -> Result<f64> {
        time_replays(&self.device, self.result_bytes(), seconds, |turn| self.call(turn, plan).expect("it ran before"))
    }
}
