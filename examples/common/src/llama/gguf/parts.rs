//! The tensors of a GGUF file, or of all the files of a split one.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use burn_tile::ops::BlockFormat;
use gguf_rs_lib::prelude::{GGUFFileReader, GGUFTensorType, MetadataValue};
use gguf_rs_lib::reader::file_reader::GGUFReaderConfig;
use serde_json::Value;

use crate::hub::settings::Settings;
use crate::llama::storage::Storage;
use crate::quantization::Bits;

const TYPES: [(GGUFTensorType, Storage); 11] = [
    (GGUFTensorType::F32, Storage::F32),
    (GGUFTensorType::F16, Storage::F16),
    (GGUFTensorType::BF16, Storage::Bf16),
    (GGUFTensorType::Q4_0, Storage::Quantized(Bits::Q4)),
    (GGUFTensorType::Q4_1, Storage::Blocks(BlockFormat::Q4_1)),
    (GGUFTensorType::Q5_0, Storage::Blocks(BlockFormat::Q5_0)),
    (GGUFTensorType::Q5_1, Storage::Blocks(BlockFormat::Q5_1)),
    (GGUFTensorType::Q8_0, Storage::Quantized(Bits::Q8)),
    (GGUFTensorType::Q4_K, Storage::Blocks(BlockFormat::Q4K)),
    (GGUFTensorType::Q5_K, Storage::Blocks(BlockFormat::Q5K)),
    (GGUFTensorType::Q6_K, Storage::Blocks(BlockFormat::Q6K)),
];

pub type Tensors = BTreeMap<String, Stored>;

pub struct Stored {
    /// From the outermost extent.
    pub shape: Vec<usize>,
    pub storage: Storage,
    file: PathBuf,
    start: u64,
    length: usize,
}

impl Stored {
    pub fn read(&self) -> Result<Vec<u8>> {
        let (mut file, mut bytes) = (File::open(&self.file)?, vec![0; self.length]);
        file.seek(SeekFrom::Start(self.start))?;
        file.read_exact(&mut bytes)?;
        Ok(bytes)
    }
}

/// `path` may be any part of a split model. The first has the metadata.
pub fn open(path: &Path) -> Result<(Settings, Tensors)> {
    let (mut metadata, mut tensors) = open_part(path)?;
    let count: u64 = metadata.get("split.count")?.unwrap_or(1);
    if count <= 1 {
        return Ok((metadata, tensors));
    }
    let ending = |nth: u64| format!("-{:05}-of-{count:05}.gguf", nth.saturating_add(1));
    let (name, own) = (path.file_name().unwrap_or_default().to_string_lossy(), metadata.get("split.no")?.unwrap_or(0));
    let stem = name.strip_suffix(&ending(own));
    let stem = stem.with_context(|| format!("it is one of {count} parts, so its name must end in {}", ending(own)))?;
    for nth in (0..count).filter(|it| *it != own) {
        let other = path.with_file_name(format!("{stem}{}", ending(nth)));
        let refusal = || format!("its part {}", other.display());
        let (its_metadata, its_tensors) = open_part(&other).with_context(refusal)?;
        ensure!(its_metadata.get("split.no")? == Some(nth), "{} is another part than its name says", refusal());
        for (name, tensor) in its_tensors {
            ensure!(tensors.insert(name.clone(), tensor).is_none(), "its {name} is in two parts");
        }
        if nth == 0 {
            metadata = its_metadata;
        }
    }
    Ok((metadata, tensors))
}

fn open_part(path: &Path) -> Result<(Settings, Tensors)> {
    let file = File::open(path)?;
    let (size, checks) = (file.metadata()?.len(), GGUFReaderConfig { validate_integrity: false, ..Default::default() });
    let reader = GGUFFileReader::with_config(BufReader::new(file), checks)
        .context("it is no GGUF file, or is cut off in its header")?;
    let mut tensors = Tensors::new();
    for tensor in reader.tensor_infos() {
        let (name, start) = (tensor.name(), reader.tensor_data_offset().saturating_add(tensor.data_offset()));
        let (storage, length) = (storage(name, tensor.tensor_type())?, tensor.checked_expected_data_size()?);
        ensure!(start.saturating_add(length) <= size, "it is cut off: its {name} passes its {size} bytes");
        let shape = Vec::from_iter(tensor.shape().dims().iter().rev().map(|it| *it as usize));
        let is_whole =
            storage.format().is_none_or(|it| shape.last().is_some_and(|row| row.is_multiple_of(it.values())));
        ensure!(is_whole, "the rows of its {name} are not whole blocks");
        tensors.insert(name.into(), Stored { shape, storage, file: path.into(), start, length: length as usize });
    }
    let values = reader.metadata().iter().map(|(key, value)| (key.clone(), as_json(value))).collect();
    Ok((Settings { file: None, values }, tensors))
}

fn as_json(value: &MetadataValue) -> Value {
    if let MetadataValue::Array(list) = value {
        return list.iter().map(as_json).collect();
    }
    let whole = value.as_u64().map(Value::from).or(value.as_i64().map(Value::from));
    // JSON would make a null of a number that is not finite, and a null counts as unset.
    let number = whole.or(value.as_f64().filter(|it| it.is_finite()).map(Value::from));
    let text = || value.as_str().map_or_else(|| value.to_string(), String::from).into();
    number.or(value.as_bool().map(Value::from)).unwrap_or_else(text)
}

fn storage(name: &str, stored: GGUFTensorType) -> Result<Storage> {
    match TYPES.iter().find(|it| it.0 == stored) {
        Some((_, storage)) => Ok(*storage),
        None => bail!(
            "its {name} is in {stored:?}, and this example reads only {}",
            TYPES.map(|it| it.0.to_string()).join(", ")
        ),
    }
}
