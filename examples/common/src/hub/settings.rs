//! One file of a model's settings, whose refusals name the file and the key.

use std::fmt::Display;
use std::path::Path;

use anyhow::{Error, Result, anyhow};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::{fetch_if_any, read_json};

#[derive(Clone, Default)]
pub struct Settings {
    /// Without a file, the caller says where a refusal comes from.
    pub file: Option<String>,
    pub values: Map<String, Value>,
}

impl Settings {
    pub fn new(values: Value) -> Result<Self> {
        Ok(Self { file: None, values: serde_json::from_value(values)? })
    }

    pub fn open(path: &Path) -> Result<Self> {
        Ok(Self { values: read_json(path)?, file: Some(path.display().to_string()) })
    }

    pub fn read_if_any(model: &str, file: &str) -> Result<Option<Self>> {
        fetch_if_any(model, file)?.as_deref().map(Self::open).transpose()
    }

    /// A file that is absent sets nothing.
    pub fn read(model: &str, file: &str) -> Result<Self> {
        Ok(Self::read_if_any(model, file)?.unwrap_or_default())
    }

    /// A null counts as unset, and a value of the wrong type is refused.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let found = self.values.get(key).filter(|it| !it.is_null());
        found.map(T::deserialize).transpose().map_err(|cause| self.refusal(format!("its {key} is unusable: {cause}")))
    }

    pub fn get_valid<T: DeserializeOwned>(&self, key: &str, is_valid: impl Fn(&T) -> bool) -> Result<Option<T>> {
        match self.get(key)? {
            Some(it) if !is_valid(&it) => {
                Err(self.refusal(format!("its {key} is {}, which is out of range", self.values[key])))
            }
            found => Ok(found),
        }
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| self.refusal(format!("it has no {key}")))
    }

    /// Refuses each key that is set to anything but the value beside it, or one of the list of values beside it.
    /// A key whose own value is an empty list or map counts as unset.
    pub fn allow_only<K: AsRef<str>>(&self, allowed: impl IntoIterator<Item = (K, Value)>) -> Result<()> {
        allowed.into_iter().try_for_each(|(key, only)| self.allow(key.as_ref(), &only))
    }

    fn allow(&self, key: &str, only: &Value) -> Result<()> {
        let Some(found) = self.values.get(key).filter(|it| !is_empty(it)) else { return Ok(()) };
        let choices = only.as_array().map_or(std::slice::from_ref(only), Vec::as_slice);
        if choices.iter().any(|choice| found == choice || found.as_f64().is_some_and(|it| choice.as_f64() == Some(it)))
        {
            return Ok(());
        }
        let listed = choices.iter().map(Value::to_string).collect::<Vec<_>>().join(" or ");
        Err(self.refusal(match only {
            Value::Null => format!("it sets {key}, which this example does not run"),
            _ => format!("its {key} is {found}, and this example runs only {listed}"),
        }))
    }

    /// Fills the fields of a struct from the keys of their names.
    pub fn fields<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_value(self.values.clone().into()).map_err(|cause| self.refusal(cause))
    }

    /// Refuses each key that is set and not known.
    pub fn allow_known(&self, is_known: impl Fn(&str) -> bool) -> Result<()> {
        self.allow_only(self.values.keys().filter(|it| !is_known(it)).map(|it| (it, Value::Null)))
    }

    pub fn refusal(&self, cause: impl Display) -> Error {
        match &self.file {
            Some(file) => anyhow!("cannot use {file}: {cause}"),
            None => anyhow!("{cause}"),
        }
    }

    pub fn warn(&self, remark: impl Display) {
        eprintln!("warning: {}: {remark}", self.file.as_deref().unwrap_or("the model"));
    }

    /// `transformers` too runs its own code for a model or a tokenizer that it knows, unless it is told otherwise.
    pub fn warn_of_code(&self) {
        if self.values.get("auto_map").is_some_and(|it| !is_empty(it)) {
            self.warn("the Python code that its auto_map names is not run");
        }
    }
}

fn is_empty(value: &Value) -> bool {
    value.is_null() || value.as_array().is_some_and(Vec::is_empty) || value.as_object().is_some_and(Map::is_empty)
}
