//! Checks a model's config before anything is built from it.

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::hub::fetch;
use crate::hub::settings::Settings;

/// The config of one family of models.
pub trait Architecture: Sized {
    /// Patterns of the saved tensors' names, each with what replaces it to give the name of the family's parameter.
    const RENAMES: &[(&str, &str)] = &[];

    /// Keys of `config.json`, each with the value or the list of values that the family is written for. With any other
    /// value the weights would load, and give other numbers than the model was trained for.
    fn supported() -> Vec<(&'static str, Value)>;

    /// Takes the family's fields from a `config.json` whose values are supported.
    fn read(settings: &Settings) -> Result<Self>;

    fn outline(&self) -> Outline;

    /// Refuses what only this family cannot run.
    fn check_details(&self) -> Result<()> {
        Ok(())
    }

    /// Reads and checks the content of a `config.json`.
    fn parse(config: Value) -> Result<Self> {
        let settings = Settings::new(config)?;
        settings.allow_only(Self::supported())?;
        Self::read(&settings)?.checked()
    }

    fn checked(self) -> Result<Self> {
        self.outline().check()?;
        self.check_details()?;
        Ok(self)
    }
}

/// The numbers that every family's config has. Each comes with the name by which a refusal calls it.
pub struct Outline {
    pub vocabulary: (&'static str, usize),
    pub width: (&'static str, usize),
    pub heads: (&'static str, usize),
    pub epsilon: (&'static str, f64),
    /// The most tokens that the model takes.
    pub positions: usize,
    /// Whether each head takes an equal share of the width, and so has no size of its own.
    pub heads_share_width: bool,
}

impl Outline {
    fn check(&self) -> Result<()> {
        for (name, size) in [self.vocabulary, self.width, self.heads] {
            ensure!(size > 0, "its {name} is 0");
        }
        ensure!(self.positions > 0, "it has no positions");
        let Self { width: (width_name, width), heads: (heads_name, heads), epsilon: (name, epsilon), .. } = *self;
        ensure!(
            !self.heads_share_width || width.is_multiple_of(heads),
            "its {heads} heads do not divide its width ({heads_name} {heads}, {width_name} {width})"
        );
        ensure!(epsilon >= 0.0, "its {name} {epsilon} is negative");
        Ok(())
    }
}

/// Reads a model's `config.json`, and refuses a model whose weights are other than the floats in its safetensors files.
pub fn read_config(model: &str) -> Result<Settings> {
    if let Some(adapter) = Settings::read_if_any(model, "adapter_config.json")? {
        return Err(adapter
            .refusal("it is an adapter, and no whole model; merge it, or give it to the Llama example as --adapter"));
    }
    let config = Settings::open(&fetch(model, "config.json")?)?;
    let unbuilt = ["quantization_config", "transformers_weights", "pruned_heads", "per_layer_config"];
    config.allow_only(unbuilt.map(|key| (key, Value::Null)))?;
    config.warn_of_code();
    Ok(config)
}
