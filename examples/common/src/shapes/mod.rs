//! Lists of products, as the tuning example and the benchmarks read them.

mod list;

use std::fmt;
use std::num::NonZeroUsize;
use std::str::FromStr;

use anyhow::{Result, bail, ensure};
use burn::prelude::*;
use burn::tensor::{DType, Distribution};
pub use list::read_csv;
use serde::{Deserialize, Serialize};

/// Whether each operand is stored as it is used (`N`) or transposed (`T`).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Layout {
    Nn,
    Nt,
    Tn,
    Tt,
}

impl FromStr for Layout {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(match text.to_uppercase().as_str() {
            "" | "NN" => Self::Nn,
            "NT" => Self::Nt,
            "TN" => Self::Tn,
            "TT" => Self::Tt,
            _ => bail!("the layout is `{text}`, which is none of NN, NT, TN and TT"),
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    F32,
    F16,
    Bf16,
}

impl Precision {
    pub fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::F16 => DType::F16,
            Self::Bf16 => DType::BF16,
        }
    }

    pub fn check(self, device: &Device) -> Result<()> {
        let name = device.identity().map(|it| it.name).unwrap_or_default();
        ensure!(device.supports_dtype(self.dtype()), "{name} has no {} support", self.dtype().name());
        Ok(())
    }
}

/// An `M x K` by `K x N` product.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Problem {
    pub suite: String,
    pub scale: String,
    pub m: NonZeroUsize,
    pub n: NonZeroUsize,
    pub k: NonZeroUsize,
    pub layout: Layout,
}

impl Problem {
    pub fn extents(&self) -> [usize; 3] {
        [self.m, self.n, self.k].map(usize::from)
    }

    /// Random operands in the problem's layout, scaled so that results are near 1.
    pub fn operands(&self, precision: Precision, device: &Device) -> (Tensor<2>, Tensor<2>) {
        let [m, n, k] = self.extents();
        let bound = 3f64.sqrt() / (k as f64).powf(0.25);
        let random =
            |shape| Tensor::<2>::random(shape, Distribution::Uniform(-bound, bound), (device, precision.dtype()));
        let operand = |[rows, columns]: [usize; 2], transposed| match transposed {
            true => random([columns, rows]).transpose(),
            false => random([rows, columns]),
        };
        (
            operand([m, k], matches!(self.layout, Layout::Tn | Layout::Tt)),
            operand([k, n], matches!(self.layout, Layout::Nt | Layout::Tt)),
        )
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}x{}x{} {}", self.m, self.n, self.k, format!("{:?}", self.layout).to_uppercase()))
    }
}

impl FromStr for Problem {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let extents: Result<Vec<NonZeroUsize>, _> = text.split(['x', 'X', '×']).map(str::parse).collect();
        let Ok(&[m, n, k]) = extents.as_deref() else {
            bail!("`{text}` is not three positive numbers as MxNxK");
        };
        Ok(Self { suite: String::new(), scale: String::new(), m, n, k, layout: Layout::Nn })
    }
}
