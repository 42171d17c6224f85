//! What a model is run on, and what it should give.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use burn::tensor::TensorData;
use burn_store::{ModuleStore, SafetensorsStore, bridge};

use crate::interface::{Extent, Input, Interface};

/// Random inputs pass through a pipe as text, so a mistyped size should not get that far.
const MOST_RANDOM_VALUES: usize = 1 << 28;

pub type Dimensions = BTreeMap<String, usize>;

pub struct Sample {
    pub inputs: Vec<TensorData>,
    /// One for each output.
    pub expected: Vec<Option<TensorData>>,
}

impl Sample {
    pub fn random(interface: &Interface, dimensions: &Dimensions, seed: u64) -> Result<Self> {
        let mut random = fastrand::Rng::with_seed(seed);
        let inputs = interface.inputs.iter().map(|input| {
            let shape = shape(input, dimensions)?;
            let count = shape.iter().fold(1, |all: usize, it| all.saturating_mul(*it));
            ensure!(count <= MOST_RANDOM_VALUES, "its input {} would be {shape:?}, which is too large", input.name);
            // The file does not say what an integer indexes, and any table has rows 0 and 1.
            let draw = |_| match (input.name.to_lowercase().contains("mask"), input.dtype.is_float()) {
                (true, _) => 1.0,
                (false, true) => 2.0 * random.f32() - 1.0,
                (false, false) => f32::from(random.bool()),
            };
            Ok(TensorData::new((0..count).map(draw).collect(), shape).convert_dtype(input.dtype))
        });
        Ok(Self { inputs: inputs.collect::<Result<_>>()?, expected: vec![None; interface.outputs.len()] })
    }

    /// The file has every input, and any of the outputs, under their names in the model.
    pub fn read(interface: &Interface, file: &Path) -> Result<Self> {
        let mut tensors = BTreeMap::new();
        for (name, tensor) in SafetensorsStore::from_file(file).get_all_tensors()? {
            tensors.insert(name.clone(), bridge::to_data(tensor)?);
        }
        let mut dimensions = Dimensions::new();
        let inputs = interface.inputs.iter().map(|input| {
            let data = tensors.remove(&input.name).with_context(|| format!("it has no {}", input.name))?;
            ensure_fits(input, &data, &mut dimensions)?;
            Ok(data)
        });
        let inputs = inputs.collect::<Result<_>>()?;
        let expected = interface.outputs.iter().map(|name| tensors.remove(name)).collect();
        if let Some(name) = tensors.keys().next() {
            bail!("its {name} is no input of the model, and none of the outputs: {}", interface.outputs.join(", "));
        }
        Ok(Self { inputs, expected })
    }
}

fn shape(input: &Input, dimensions: &Dimensions) -> Result<Vec<usize>> {
    let size = |extent: &Extent| match extent {
        Extent::Fixed(size) => Ok(*size),
        Extent::Named(name) => dimensions.get(name).copied().ok_or_else(|| {
            anyhow!("the dimension {name} of its input {} is not set. Give --dim {name}=SIZE", input.name)
        }),
    };
    input.extents.iter().map(size).collect()
}

/// The first input that has a named dimension decides its size.
fn ensure_fits(input: &Input, data: &TensorData, dimensions: &mut Dimensions) -> Result<()> {
    let Input { name, dtype, extents } = input;
    let (found, rank) = (data.shape(), extents.len());
    ensure!(data.dtype() == *dtype, "its {name} is {}, and the model takes {}", data.dtype().name(), dtype.name());
    ensure!(data.rank() == rank, "its {name} is {found}, and the model takes {rank} dimensions");
    for (extent, size) in extents.iter().zip(found.iter()) {
        if let Extent::Named(dimension) = extent {
            dimensions.entry(dimension.clone()).or_insert(*size);
        }
    }
    let declared = shape(input, dimensions)?;
    ensure!(found[..] == declared, "its {name} is {found}, and the model takes {declared:?}");
    Ok(())
}
