//! A LoRA adapter, as PEFT saves it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use burn::module::{Param, ParamId};
use burn::prelude::*;
use burn::tensor::DType;
use burn_store::{ModuleStore, SafetensorsStore, bridge};
use burn_tile::ops::Pairing;
use safetensors::tensor::TensorView;
use serde_json::json;

use super::config::LlamaConfig;
use super::projection::Projection;
pub use crate::hub::ADAPTER_WEIGHTS as WEIGHTS;
use crate::hub::fetch;
use crate::hub::settings::Settings;

pub const CONFIG: &str = "adapter_config.json";
/// The keys that are read, and then those that change no logit. The tensors themselves show which modules are adapted.
const KNOWN_KEYS: [&str; 21] = [
    "peft_type",
    "task_type",
    "bias",
    "init_lora_weights",
    "r",
    "lora_alpha",
    "use_rslora",
    "base_model_name_or_path",
    "revision",
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "auto_mapping",
    "peft_version",
    "inference_mode",
    "lora_dropout",
    "megatron_core",
    "qalora_group_size",
    "eva_config",
    "runtime_config",
];

#[derive(Module, Debug)]
pub struct Adapter {
    /// By layer, and then by projection.
    pub pairs: Vec<Pair>,
    #[module(skip)]
    pub size: Size,
}

#[derive(Clone, Copy, Debug)]
pub struct Size {
    pub rank: usize,
    pub alpha: f64,
    /// Whether `alpha` is divided by the rank's root, and not by the rank.
    pub is_rank_stabilized: bool,
}

#[derive(Module, Debug)]
pub struct Pair {
    /// `[inputs, rank]`.
    a: Param<Tensor<2>>,
    /// `[rank, outputs]`.
    b: Param<Tensor<2>>,
    pub layer: usize,
    #[module(skip)]
    pub projection: Projection,
}

impl Pair {
    /// An optimizer's record finds each parameter by its id, so those follow from the place alone.
    fn new(layer: usize, projection: Projection, factors: [TensorData; 2], device: &Device) -> Self {
        let mut ids = (16 * layer as u64 + 2 * projection as u64 + 1..).map(ParamId::from);
        let [a, b] = factors.map(|data| {
            let tensor = Tensor::from_data(data, (device, DType::F32));
            Param::initialized(
                ids.next().expect("they go on"),
                if device.is_autodiff() { tensor.require_grad() } else { tensor },
            )
        });
        Self { a, b, layer, projection }
    }

    pub fn factors(&self) -> [Tensor<2>; 2] {
        [self.a.val(), self.b.val()]
    }
}

impl Adapter {
    /// It changes nothing yet. `a` is drawn from the same range as PEFT's.
    pub fn new(config: &LlamaConfig, targets: &BTreeSet<Projection>, size: Size, seed: u64, device: &Device) -> Self {
        let (mut random, mut pairs, rank) = (fastrand::Rng::with_seed(seed), Vec::new(), size.rank);
        for (layer, projection) in (0..config.layers).flat_map(|layer| targets.iter().map(move |it| (layer, *it))) {
            let [outputs, inputs] = projection.shape(config);
            let a = (0..inputs * rank).map(|_| (2.0 * random.f32() - 1.0) / (inputs as f32).sqrt()).collect();
            let factors =
                [TensorData::new(a, [inputs, rank]), TensorData::new(vec![0f32; rank * outputs], [rank, outputs])];
            pairs.push(Pair::new(layer, projection, factors, device));
        }
        Self { pairs, size }
    }

    pub fn scale(&self) -> f64 {
        let Size { rank, alpha, is_rank_stabilized } = self.size;
        alpha / if is_rank_stabilized { (rank as f64).sqrt() } else { rank as f64 }
    }

    pub fn pair(&self, layer: usize, projection: Projection) -> Option<&Pair> {
        self.pairs.iter().find(|it| (it.layer, it.projection) == (layer, projection))
    }

    pub fn load(adapter: &str, config: &LlamaConfig, device: &Device) -> Result<Self> {
        let settings = Settings::open(&fetch(adapter, CONFIG)?)?;
        // The other ways to start an adapter also change the base model's weights.
        let starts = json!([true, false, "gaussian", "eva", "orthogonal"]);
        let fixed = [("peft_type", json!("LORA")), ("task_type", json!("CAUSAL_LM")), ("bias", json!("none"))];
        settings.allow_only(fixed.into_iter().chain([("init_lora_weights", starts)]))?;
        settings.allow_known(|key| KNOWN_KEYS.contains(&key) || settings.values[key] == false)?;
        let size = Size {
            rank: settings.get_valid("r", |it| *it > 0)?.unwrap_or(8),
            alpha: settings.get("lora_alpha")?.unwrap_or(8.0),
            is_rank_stabilized: settings.get("use_rslora")?.unwrap_or(false),
        };
        let path = fetch(adapter, WEIGHTS)?;
        let pairs =
            read_pairs(&path, config, size.rank, device).with_context(|| format!("cannot use {}", path.display()))?;
        Ok(Self { pairs, size })
    }

    /// Writes its two files into `folder`.
    pub fn save(&self, folder: &Path, base_model: &str, layers: usize) -> Result<()> {
        let mut tensors = BTreeMap::new();
        for pair in &self.pairs {
            for (name, factor) in names(pair.layer, pair.projection).into_iter().zip(pair.factors()) {
                let data = factor.try_into_data()?;
                let values = data.as_slice::<f32>()?;
                ensure!(values.iter().all(|it| it.is_finite()), "its {name} is no longer finite");
                tensors.insert(name, transposed(values, data.shape().dims(), |column| column));
            }
        }
        let view = |data| TensorView::new(safetensors::Dtype::F32, TensorData::shape(data).to_vec(), data.as_bytes());
        let views = tensors.iter().map(|(name, data)| Ok((name, view(data)?))).collect::<Result<Vec<_>>>()?;
        fs::write(folder.join(WEIGHTS), safetensors::serialize(views, Some([("format".into(), "pt".into())].into()))?)?;

        let mut targets = BTreeSet::from_iter(self.pairs.iter().map(|it| it.projection.name()));
        if targets.len() * layers != self.pairs.len() {
            targets = self.pairs.iter().map(|it| it.projection.module(it.layer)).collect();
        }
        let Size { rank, alpha, is_rank_stabilized } = self.size;
        // A relative path would name another folder from elsewhere, or a model on the hub.
        let base_model = Path::new(base_model).canonicalize().map_or(base_model.into(), |it| it.display().to_string());
        let settings = json!({
            "peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base_model, "target_modules": targets,
            "r": rank, "lora_alpha": if alpha.fract() == 0.0 { json!(alpha as i64) } else { json!(alpha) },
            "use_rslora": is_rank_stabilized, "lora_dropout": 0.0, "bias": "none", "inference_mode": true,
        });
        Ok(fs::write(folder.join(CONFIG), format!("{settings:#}\n"))?)
    }
}

fn names(layer: usize, projection: Projection) -> [String; 2] {
    ["A", "B"].map(|it| format!("base_model.model.{}.lora_{it}.weight", projection.module(layer)))
}

fn read_pairs(path: &Path, config: &LlamaConfig, rank: usize, device: &Device) -> Result<Vec<Pair>> {
    let (mut tensors, mut pairs) = (SafetensorsStore::from_file(path).get_all_tensors()?.clone(), Vec::new());
    for (layer, &projection) in
        (0..config.layers).flat_map(|layer| Projection::all(config).iter().map(move |it| (layer, it)))
    {
        let ([a, b], [outputs, inputs]) = (names(layer, projection), projection.shape(config));
        if !tensors.contains_key(&a) && !tensors.contains_key(&b) {
            continue;
        }
        let mut take = |name: &str, shape: [usize; 2], source: &dyn Fn(usize) -> usize| {
            let tensor = tensors.remove(name).with_context(|| format!("it has no {name}"))?;
            ensure!(
                tensor.shape[..] == shape,
                "its {name} is {}, and this model with its r takes {shape:?}",
                tensor.shape
            );
            ensure!(tensor.dtype.is_float(), "its {name} is in {}, and not in floats", tensor.dtype.name());
            let data = bridge::into_data(tensor)?.convert::<f32>();
            let values = data.as_slice::<f32>()?;
            ensure!(values.iter().all(|it| it.is_finite()), "its {name} is not finite");
            Ok(transposed(values, shape, source))
        };
        // A GGUF file that pairs neighbours has reordered the features of each head's queries and keys.
        let (size, is_reordered) =
            (config.head_size, config.pairing == Pairing::Neighbours && projection <= Projection::Key);
        let source =
            |row: usize| if is_reordered { row / size * size + row % 2 * size / 2 + row % size / 2 } else { row };
        let factors = [take(&a, [rank, inputs], &|row| row)?, take(&b, [outputs, rank], &source)?];
        pairs.push(Pair::new(layer, projection, factors, device));
    }
    if let Some(name) = tensors.keys().next() {
        bail!("its {name} has no place among this model's projections");
    }
    ensure!(!pairs.is_empty(), "it has no tensor");
    Ok(pairs)
}

/// Each column of the result is the row that `source` names.
fn transposed(values: &[f32], [rows, columns]: [usize; 2], source: impl Fn(usize) -> usize) -> TensorData {
    TensorData::new(
        (0..values.len()).map(|at| values[source(at % rows) * columns + at / rows]).collect(),
        [columns, rows],
    )
}
