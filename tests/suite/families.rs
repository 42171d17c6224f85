//! Checks the `rows` samples of the table of ops, each of which is a function of one `[rows, terms]` matrix.

use burn::prelude::*;
use burn::tensor::DType;
use burn_tile::ops::table::{self, Terms};

use crate::reference::Host;
use crate::support::{calls_on_tiles, plans_of};

#[derive(Clone, Copy)]
pub struct Family {
    /// The operation that the report lists for it.
    pub name: &'static str,
    pub terms: Terms,
    pub function: fn(Tensor<2>) -> Tensor<2>,
    pub reference: fn(Tensor<2>) -> Tensor<2>,
}

pub fn all() -> impl Iterator<Item = Family> + Clone {
    let samples = table::entries().flat_map(|entry| entry.rows);
    samples.map(|it| Family { name: it.kernel, terms: it.terms, function: it.function, reference: it.reference })
}

/// Those in which each row of the result comes from one row of terms.
pub fn by_row() -> impl Iterator<Item = Family> {
    all().filter(|it| !matches!(it.terms, Terms::All))
}

pub fn named(name: &str) -> Family {
    all().find(|it| it.name == name).unwrap()
}

impl Family {
    /// `x` holds `values`. The result is within one rounding of the f64 one from Burn's CPU backend.
    #[track_caller]
    pub fn assert_right(&self, values: &Host<2>, x: Tensor<2>) {
        let before = calls_on_tiles(self.name);
        self.assert_value(values, (self.function)(x));
        assert!(calls_on_tiles(self.name) > before, "{}: {}", self.name, burn_tile::report());
    }

    #[track_caller]
    pub fn assert_value(&self, values: &Host<2>, result: Tensor<2>) {
        let expected = Host::read((self.reference)(values.upload_as(DType::F64, &Device::flex())));
        let largest = expected.values.iter().filter(|it| it.is_finite()).fold(1e-3, |most: f64, it| most.max(it.abs()));
        // The second part is the drift of a long f32 sum, and a device's approximate exponential.
        let (epsilon, result) = (result.dtype().finfo().unwrap().epsilon, Host::read(result));
        // A matrix instruction takes an attention's weights rounded to tf32 or a half type. Integers are exact there.
        let rounds_weights = self.name == "attention" && plans_of(self.name).iter().any(|it| it.contains("mma"));
        let rounding = if rounds_weights { 2.0 * epsilon.max(1e-3) } else { epsilon / 2.0 };
        let allowed = (rounding + 2e-5) * largest;
        let distance = expected.distance(&result);
        assert!(distance <= allowed, "{} of {:?} is off by {distance} of {largest}", self.name, values.shape);
    }
}
