//! A job on its way to a server. Burn caches graphs by an operation's name, so all that varies is in its scalars.

use std::sync::{PoisonError, RwLock};

use burn::backend::tensor::FloatTensor;
use burn::backend::{DType, DispatchDevice, Remote, RemoteDevice, TensorMetadata};
use burn::remote::CustomOpClient;
use burn::tensor::{Device, Tensor};
use burn_ir::{CustomOpIr, ScalarIr, TensorIr};
use serde::de::DeserializeOwned;

use super::extension::{Extension, Input, Inputs};
use super::job::{Job, Pass};
use crate::Error;

/// Takes nothing, and gives the server's [`VERSION`], or 0 where it runs no tile kernels.
pub const GREETING: &str = "burn_tile::greeting";
/// Its scalars are an op and a [`Pass`].
pub const REQUEST: &str = "burn_tile::request";
/// Raise it when a request or an op changes its meaning.
pub const VERSION: u16 = 6;

static ATTACHED: RwLock<Vec<RemoteDevice>> = RwLock::new(Vec::new());

/// Sends the custom ops on this remote device to its server's [`handlers`](crate::ops::remote::handlers). Until then
/// they are composed from Burn's operations, which any server runs.
///
/// Call it before making tensors there: Burn closes the session if the server has no handlers.
///
/// # Errors
/// [`Error::NotServed`] if the device is not remote, or its server has no handlers, runs no tile kernels, or has a
/// version of this crate with other requests.
pub fn attach(device: &Device) -> Result<(), Error> {
    let device = device.clone().without_autodiff();
    let refusal = |cause: String| Err(Error::NotServed(format!("{device:?} {cause}")));
    let DispatchDevice::Remote(remote) = device.as_dispatch() else { return refusal("is not a remote device".into()) };
    let client = CustomOpClient::new(remote);
    let answer = TensorIr::uninit(client.create_empty_handle(), [1].into(), DType::F32);
    let answer = client.register(CustomOpIr::new(GREETING, &[], &[answer])).remove(0);
    match Tensor::<1>::from_primitive::<Remote>(answer).try_into_scalar::<u16>() {
        Ok(VERSION) => {
            if !is_attached(remote) {
                ATTACHED.write().unwrap_or_else(PoisonError::into_inner).push(remote.clone());
            }
            Ok(())
        }
        Ok(0) => refusal("is on a server that has burn-tile off".into()),
        Ok(other) => refusal(format!("takes burn-tile's requests of version {other}, and this client sends {VERSION}")),
        Err(error) => {
            log::warn!("{device:?}: {error}");
            refusal("did not answer; its server must register `burn_tile::ops::remote::handlers()`".into())
        }
    }
}

pub fn is_attached(device: &RemoteDevice) -> bool {
    ATTACHED.read().unwrap_or_else(PoisonError::into_inner).contains(device)
}

impl Extension for Remote {
    fn run_job(job: Job, inputs: Inputs<Self>) -> Vec<FloatTensor<Self>> {
        let inputs: Vec<_> = inputs
            .0
            .into_iter()
            .map(|(Input::Float(it) | Input::Int(it) | Input::Bool(it) | Input::Quantized(it))| it)
            .collect();
        let client = CustomOpClient::new(&inputs[0].device());
        let inputs: Vec<TensorIr> = inputs.into_iter().map(|it| it.into_ir()).collect();
        let outputs = job.outputs().into_iter();
        let outputs: Vec<TensorIr> =
            outputs.map(|it| TensorIr::uninit(client.create_empty_handle(), it.shape.into(), it.dtype)).collect();
        client.register(CustomOpIr::with_scalars(REQUEST, &inputs, &outputs, encode(&job)))
    }
}

/// JSON, eight bytes a scalar, padded with spaces.
fn encode(job: &Job) -> Vec<ScalarIr> {
    let mut text = serde_json::to_vec(&(job.op.to_json(), &job.pass)).expect("a request is plain data");
    text.resize(text.len().next_multiple_of(8), b' ');
    text.as_chunks().0.iter().map(|word| ScalarIr::UInt(u64::from_le_bytes(*word))).collect()
}

pub fn decode<O: DeserializeOwned>(scalars: &[ScalarIr]) -> serde_json::Result<(O, Pass)> {
    let words = scalars.iter().map(|it| if let ScalarIr::UInt(word) = it { *word } else { 0 });
    serde_json::from_slice(&words.flat_map(u64::to_le_bytes).collect::<Vec<_>>())
}
