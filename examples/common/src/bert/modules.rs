//! The modules that `sentence-transformers` runs in turn, and the settings of each.

use std::path::{Component, Path};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use super::model::Pooling;
use crate::hub::settings::Settings;
use crate::hub::{fetch_if_any, read_json};

/// Early versions named the encoder's settings after its family.
const FAMILIES: [&str; 7] = ["bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"];

pub struct Modules {
    pub most_tokens: Option<usize>,
    pub lowers_case: bool,
    pub pooling: Pooling,
    pub pools_prompt: bool,
    pub normalizes: bool,
}

#[derive(Deserialize)]
struct Listed {
    #[serde(rename = "type")]
    class: String,
    #[serde(default)]
    path: String,
}

impl Modules {
    /// Without a `modules.json`, each file of settings counts where it usually lies.
    pub fn find(model: &str) -> Result<Self> {
        let Some(path) = fetch_if_any(model, "modules.json")? else {
            let encoder = Settings::read(model, "sentence_bert_config.json")?;
            return Self::new(&encoder, &Settings::read(model, "1_Pooling/config.json")?, false);
        };
        let listed: Vec<Listed> = read_json(&path)?;
        let (pooling, normalizing) = in_order(&listed).with_context(|| format!("cannot use {}", path.display()))?;
        for module in &normalizing {
            let names = ["module_input_name", "module_output_name"];
            Settings::read(model, &module.file())?.allow_only(names.map(|key| (key, json!("sentence_embedding"))))?;
        }
        let pooling = Settings::read_if_any(model, &pooling.file())?
            .with_context(|| format!("{model} has no {}, which its modules.json asks for", pooling.file()))?;
        let encoder = FAMILIES
            .iter()
            .find_map(|family| Settings::read_if_any(model, &format!("sentence_{family}_config.json")).transpose());
        Self::new(&encoder.transpose()?.unwrap_or_default(), &pooling, !normalizing.is_empty())
    }

    fn new(encoder: &Settings, pooling: &Settings, normalizes: bool) -> Result<Self> {
        let fixed = [
            ("transformer_task", json!("feature-extraction")),
            ("modality_config", json!({"text": {"method": "forward", "method_output_name": "last_hidden_state"}})),
            ("module_output_name", json!("token_embeddings")),
        ];
        let free = ["max_seq_length", "do_lower_case", "unpad_inputs", "backend"];
        encoder.allow_known(|key| free.contains(&key) || fixed.iter().any(|it| it.0 == key))?;
        encoder.allow_only(fixed)?;
        Ok(Self {
            most_tokens: encoder.get("max_seq_length")?,
            lowers_case: encoder.get("do_lower_case")?.unwrap_or(false),
            pooling: pooling_mode(pooling)?,
            pools_prompt: pooling.get("include_prompt")?.unwrap_or(true),
            normalizes,
        })
    }
}

impl Listed {
    /// Each version of the library keeps its classes in other submodules.
    fn is(&self, name: &str) -> bool {
        self.class.starts_with("sentence_transformers.") && self.class.rsplit('.').next() == Some(name)
    }

    fn file(&self) -> String {
        format!("{}/config.json", self.path.trim_end_matches('/')).trim_start_matches('/').into()
    }
}

/// The module that pools, and those that normalize after it.
fn in_order(listed: &[Listed]) -> Result<(&Listed, Vec<&Listed>)> {
    // Dropout does nothing outside training.
    let listed: Vec<&Listed> = listed.iter().filter(|it| !it.is("Dropout")).collect();
    for it @ Listed { class, path } in &listed {
        let is_built = ["Transformer", "Pooling", "Normalize"].iter().any(|name| it.is(name));
        ensure!(is_built, "it lists a {class}, which this example does not run");
        let is_inside = Path::new(path).components().all(|it| matches!(it, Component::Normal(_) | Component::CurDir));
        ensure!(is_inside, "it lists {path}, which is not in the model's folder");
    }
    match &listed[..] {
        [encoder, pooling, rest @ ..]
            if encoder.is("Transformer") && pooling.is("Pooling") && rest.iter().all(|it| it.is("Normalize")) =>
        {
            let path = &encoder.path;
            ensure!(
                matches!(&**path, "" | "."),
                "its Transformer is in {path}, and this example reads only the top folder"
            );
            Ok((pooling, rest.to_vec()))
        }
        _ => bail!(
            "it lists {:?}, and this example runs a Transformer, then a Pooling, then any Normalize",
            listed.iter().map(|it| &it.class).collect::<Vec<_>>()
        ),
    }
}

/// `pooling_mode` names one mode or several. Older files have a flag for each, which it overrules.
fn pooling_mode(settings: &Settings) -> Result<Pooling> {
    let mut modes = Vec::new();
    match settings.get::<Value>("pooling_mode")? {
        Some(Value::String(mode)) => modes.push(mode),
        Some(_) => modes = settings.require("pooling_mode")?,
        None => {
            for (key, mode) in settings.values.keys().filter_map(|it| Some((it, it.strip_prefix("pooling_mode_")?))) {
                modes.extend(settings.get(key)?.unwrap_or(false).then(|| mode.to_owned()));
            }
        }
    }
    match modes.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] | ["mean_tokens" | "mean"] => Ok(Pooling::Mean),
        ["cls_token" | "cls"] => Ok(Pooling::First),
        _ => Err(settings.refusal(format!("it pools by {modes:?}, and this example by the mean or the first token"))),
    }
}
