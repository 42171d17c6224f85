use std::path::Path;

use anyhow::{Result, ensure};
use burn::tensor::DType;
use burn_store::bridge;
use burn_store::burn_pack::Reader;

/// Refuses a record of Burn's, of a model or an optimizer, that holds a NaN or an infinity.
pub fn ensure_finite(record: &Path) -> Result<()> {
    for tensor in Reader::from_file(record)?.into_tensors()? {
        let (name, data) = (tensor.name.clone(), bridge::into_data(tensor)?);
        // Training never changes a quantized weight.
        if matches!(data.dtype(), DType::QFloat(_)) {
            continue;
        }
        let values = data.convert::<f32>();
        ensure!(values.as_slice::<f32>()?.iter().all(|value| value.is_finite()), "its {name} is no longer finite");
    }
    Ok(())
}
