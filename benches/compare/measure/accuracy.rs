//! One long sum's error against f64.

use anyhow::Result;
use burn::prelude::*;
use burn_tile::{Merge, ops};
use burn_tile_examples::shapes::Precision;
use serde::{Deserialize, Serialize};

/// A product's result is this many cells a side, and a reduction's this many cells.
const SIDE: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Sum {
    Product,
    /// A reduction whose terms are neighbours in memory.
    Rows,
    Columns,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Case {
    pub sum: Sum,
    pub precision: Precision,
    pub k: usize,
    /// Terms of one sign, whose roundings grow with the sum, in place of zero-mean ones.
    pub positive: bool,
}

impl Case {
    /// The worst cell's distance from f64, over the largest cell. With a `merge`, the model's best kernel is
    /// pinned to it. `None` where the device lacks the type or the merge, or the sum takes no pinned plan.
    pub fn error(self, merge: Option<Merge>, device: &Device) -> Result<Option<f64>> {
        let Self { sum, precision, k, .. } = self;
        if precision.check(device).is_err() || (merge.is_some() && sum != Sum::Product) {
            return Ok(None);
        }
        let (terms, x) = self.operand(1, device);
        // Term `at` of a cell lies at `at * along`, and the cell's first at `cell * across`.
        let line = |cell: usize| {
            let (along, across) = if sum == Sum::Columns { (SIDE, 1) } else { (1, k) };
            terms[cell * across..].iter().step_by(along).take(k)
        };
        let (exact, result): (Vec<f64>, _) = match sum {
            Sum::Rows => ((0..SIDE).map(|cell| line(cell).sum()).collect(), x.reshape([SIDE, k]).sum_dim(1)),
            Sum::Columns => ((0..SIDE).map(|cell| line(cell).sum()).collect(), x.reshape([k, SIDE]).sum_dim(0)),
            Sum::Product => {
                let (factors, y) = self.operand(2, device);
                let column = |cell: usize| factors[cell % SIDE..].iter().step_by(SIDE);
                let cell = |cell: usize| line(cell / SIDE).zip(column(cell)).map(|(a, b)| a * b).sum();
                let Some(product) = multiply(x.reshape([SIDE, k]), y.reshape([k, SIDE]), merge)? else {
                    return Ok(None);
                };
                ((0..SIDE * SIDE).map(cell).collect(), product)
            }
        };
        let actual = result.try_into_data()?;
        let distances = actual.iter::<f64>().zip(&exact).map(|(actual, exact)| (actual - exact).abs());
        let worst = distances.map(|it| if it.is_finite() { it } else { f64::from(f32::MAX) }).fold(0.0, f64::max);
        Ok(Some(worst / exact.iter().fold(0.0, |most: f64, it| most.max(it.abs()))))
    }

    /// The same values on the host and on the device, small enough for a sum of a million to fit f16.
    fn operand(self, seed: u64, device: &Device) -> (Vec<f64>, Tensor<1>) {
        let (mut random, least) = (fastrand::Rng::with_seed(seed), if self.positive { 0.0 } else { -1.0 });
        let values: Vec<f32> = (0..SIDE * self.k).map(|_| (least + (1.0 - least) * random.f32()) / 10.0).collect();
        let data = TensorData::new(values, [SIDE * self.k]).convert_dtype(self.precision.dtype());
        (data.iter().collect(), Tensor::from_data(data, (device, self.precision.dtype())))
    }
}

fn multiply(lhs: Tensor<2>, rhs: Tensor<2>, merge: Option<Merge>) -> Result<Option<Tensor<2>>> {
    let Some(merge) = merge else { return Ok(Some(lhs.matmul(rhs))) };
    let plans = ops::matmul_plans(&lhs, &rhs)?;
    let Some(best) = plans.iter().find(|it| it.runs_untimed) else { return Ok(None) };
    match ops::matmul_with(lhs, rhs, best.plan.with_merge(merge)) {
        Err(burn_tile::Error::Plan { .. }) => Ok(None),
        other => Ok(Some(other?)),
    }
}
