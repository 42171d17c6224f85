//! What the browser check calls.

use burn::prelude::*;
use burn_tile::ops::table::{self, Noise};
use burn_tile::{Config, Determinism, Tune};
use wasm_bindgen::prelude::*;

#[wasm_bindgen]
pub struct Checks(Device);

#[wasm_bindgen]
impl Checks {
    /// `setting` is `tuned` for timing from the first call on, `repeatable`, or anything else for the defaults.
    pub async fn open(setting: String) -> Result<Self, JsError> {
        burn_tile::install_with(match setting.as_str() {
            "tuned" => Config::default().with_tune(Tune::Full),
            "repeatable" => Config::default().with_determinism(Determinism::Repeatable),
            _ => Config::default(),
        })?;
        Ok(Self(Device::wgpu_options().init_async().await?))
    }

    pub fn families() -> Vec<String> {
        table::large().iter().map(|it| it.name.into()).collect()
    }

    /// Fails unless tile kernels give the `expected` result and gradients, which are JSON.
    pub async fn run(&self, family: usize, expected: String) -> Result<(), JsError> {
        let expected: Vec<Vec<f32>> = serde_json::from_str(&expected)?;
        let sample = table::large()[family];
        sample.on_tiles(&self.0).await.and_then(|it| table::compare(&it, &expected)).map_err(|it| JsError::new(&it))
    }

    /// The rows of the report, as JSON.
    pub fn rows() -> Result<String, JsError> {
        Ok(serde_json::to_string(burn_tile::report().rows())?)
    }

    /// The kernels of the family's launches that the device timed.
    pub async fn timed(&self, family: usize) -> Vec<String> {
        let (_, profile) = burn_tile::profile_async(&self.0, || Noise::run(&self.0, table::large()[family].call)).await;
        profile.launches().iter().filter(|it| it.time.is_some()).map(|it| it.kernel.clone()).collect()
    }

    /// How many plans a product has, or why it has none. Its operands take no memory.
    pub fn plans(&self, m: usize, n: usize, k: usize) -> Result<usize, JsError> {
        let ones = |shape: [usize; 2]| Tensor::<2>::ones([1, 1], &self.0).expand::<2, _>(Shape::new(shape));
        Ok(burn_tile::ops::matmul_plans(&ones([m, k]), &ones([k, n]))?.len())
    }
}
