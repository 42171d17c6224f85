//! The page's Rust side. A worker holds one instance, which is either stock Burn or the plugin for its whole life.

#[cfg(feature = "checks")]
mod checks;

use burn::optim::{AdamWConfig, GradientsParams, ModuleOptimizer};
use burn::prelude::*;
use burn_tile_examples::gpt::{self, Gpt, GptConfig, LanguageModel};
use wasm_bindgen::prelude::*;

const BOOK: &[u8] = burn_tile_examples::BOOK.as_bytes();
/// The training example's defaults.
const MODEL: GptConfig = GptConfig { context: 64, width: 64, heads: 2, layers: 2 };
const BATCH: usize = 32;
const LEARNING_RATE: f64 = 5e-3;

#[wasm_bindgen(start)]
fn start() -> Result<(), JsError> {
    console_error_panic_hook::set_once();
    console_log::init_with_level(log::Level::Warn).map_err(|error| JsError::new(&error.to_string()))
}

/// The one line that a model needs.
#[cfg(feature = "plugin")]
#[wasm_bindgen]
pub fn install() -> Result<(), JsError> {
    Ok(burn_tile::install_with(burn_tile::Config::default())?)
}

#[cfg(feature = "plugin")]
#[wasm_bindgen]
pub fn report() -> String {
    burn_tile::report().to_string()
}

#[wasm_bindgen]
pub struct Trainer {
    device: Device,
    /// A step takes it out, since a second handle would keep the weights from being updated in place.
    model: Option<Gpt>,
    optimizer: ModuleOptimizer,
    random: fastrand::Rng,
    /// The window that the sample goes on from.
    window: Vec<u8>,
}

#[wasm_bindgen]
impl Trainer {
    /// Every trainer starts from the same weights, and meets the same batches.
    pub async fn open() -> Result<Self, JsError> {
        let device = Device::wgpu_options().init_async().await?.autodiff();
        device.seed(0);
        Ok(Self {
            model: Some(MODEL.init(&device)),
            device,
            optimizer: AdamWConfig::new().init(),
            random: fastrand::Rng::with_seed(0),
            window: BOOK[..MODEL.context].to_vec(),
        })
    }

    /// Gives the loss once the device has finished the whole step.
    pub async fn step(&mut self) -> Result<f32, JsError> {
        let window = |_| &BOOK[self.random.u32(..(BOOK.len() - MODEL.context) as u32) as usize..][..=MODEL.context];
        let windows: Vec<&[u8]> = (0..BATCH).map(window).collect();
        let (bytes, targets) = gpt::inputs_and_targets(&windows, &self.device);
        let model = self.model.take().ok_or_else(lost)?;
        let loss = model.loss(bytes, targets);
        let gradients = GradientsParams::from_grads(loss.backward(), &model);
        self.model = Some(self.optimizer.step(LEARNING_RATE, model, gradients));
        self.device.flush()?;
        Ok(loss.into_data_async().await?.iter::<f32>().sum())
    }

    /// Writes one more byte of the sample.
    pub async fn write(&mut self) -> Result<u8, JsError> {
        let bytes = gpt::byte_tensor([&self.window[..]].into_iter(), &self.device.clone().without_autodiff());
        let logits = self.model.as_ref().ok_or_else(lost)?.valid().logits(bytes);
        let byte = gpt::draw_next(&logits.into_data_async().await?, &mut self.random);
        self.window.remove(0);
        self.window.push(byte);
        Ok(byte)
    }
}

fn lost() -> JsError {
    JsError::new("an earlier step failed")
}
