use std::sync::{PoisonError, RwLock};

use burn::backend::tensor::FloatTensor;
use burn::backend::{DType, DispatchDevice, Remote, RemoteDevice, Shape, TensorMetadata};
use burn::remote::CustomOpClient;
use burn::tensor::{Device, Tensor};
use burn_ir::{CustomOpIr, TensorIr};

use super::wire::{GREETING, REQUEST, Request, VERSION};
use crate::kernels::matmul::result_shape;
use crate::ops::backend::TileOps;
use crate::ops::call::Call;
use crate::ops::call_backend::FusedOps;
use crate::ops::operands::Operands;
use crate::{Error, Plan};

static ATTACHED: RwLock<Vec<RemoteDevice>> = RwLock::new(Vec::new());

/// Sends the custom ops on this remote device to its server's [`handlers`](super::handlers). Until then they are
/// composed from Burn's operations, which any server runs.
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

fn send(request: Request, inputs: Vec<FloatTensor<Remote>>, outputs: Vec<(Shape, DType)>) -> Vec<FloatTensor<Remote>> {
    let client = CustomOpClient::new(&inputs[0].device());
    let inputs: Vec<TensorIr> = inputs.into_iter().map(|it| it.into_ir()).collect();
    let outputs: Vec<TensorIr> = outputs
        .into_iter()
        .map(|(shape, dtype)| TensorIr::uninit(client.create_empty_handle(), shape, dtype))
        .collect();
    client.register(CustomOpIr::with_scalars(REQUEST, &inputs, &outputs, request.to_scalars()))
}

impl TileOps for Remote {
    /// Callers pin no plan on a remote device.
    fn tile_matmul(lhs: FloatTensor<Self>, rhs: FloatTensor<Self>, _: Option<Plan>) -> FloatTensor<Self> {
        let output = (result_shape(&lhs.shape, &rhs.shape).expect("callers check the shapes").into(), lhs.dtype);
        send(Request::Matmul, vec![lhs, rhs], vec![output]).remove(0)
    }

    fn tile_matmul_accumulate(
        target: FloatTensor<Self>,
        lhs: FloatTensor<Self>,
        rhs: FloatTensor<Self>,
    ) -> FloatTensor<Self> {
        let output = (target.shape.clone(), target.dtype);
        send(Request::Accumulate, vec![target, lhs, rhs], vec![output]).remove(0)
    }
}

impl FusedOps for Remote {
    fn tile_call(call: Call, Operands { floats, labels }: Operands<Self>) -> Vec<FloatTensor<Self>> {
        let outputs = call.outputs(&floats.iter().map(|it| (it.shape.clone(), it.dtype)).collect::<Vec<_>>());
        send(Request::Call(call), floats.into_iter().chain(labels).collect(), outputs)
    }
}
