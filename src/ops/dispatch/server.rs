//! A server's side of a request. It trusts nothing in it.

use std::sync::Arc;

use burn::backend::ops::FloatTensorOps;
use burn::backend::tensor::FloatTensor;
use burn::backend::{DType, DispatchDevice, FloatDType, Scalar};
use burn::tensor::Device;
use burn_cubecl::{Cube, CubeBackend, CubeDevice};
use burn_ir::{CustomOpIr, TensorStatus};
use burn_router::CustomOpRegistry;
use serde::de::DeserializeOwned;

use super::call::{Place, vet};
use super::check::{Outline, Spec};
use super::extension::{Extension, Input, Inputs};
use super::job::{Job, Pass};
use super::op::{Op, Saved};
use super::queue::enqueue;
use super::remote::{GREETING, REQUEST, VERSION, decode};
use crate::{Config, Mode};

/// Handlers for the ops that `Known` can hold. A bad request gives an error to whoever reads one of its outputs.
pub fn handlers<Known: DeserializeOwned + Into<Arc<dyn Op>>>() -> CustomOpRegistry<Cube> {
    let mut registry = CustomOpRegistry::<Cube>::new();
    registry.register(GREETING, |handles, greeting, device| {
        let version = if Config::active().is_ok_and(|config| config.mode != Mode::Off) { VERSION } else { 0 };
        for output in &greeting.outputs {
            let answer = Cube::float_full([1].into(), Scalar::Float(version.into()), device, FloatDType::F32);
            handles.register_float_tensor::<Cube>(&output.id, answer);
        }
    });
    registry.register(REQUEST, |handles, request, device| {
        let take = |input: &burn_ir::TensorIr| {
            let exists = handles.has_handle(&input.id) && input.status != TensorStatus::NotInit;
            exists.then(|| handles.get_float_tensor::<Cube>(input))
        };
        let inputs: Vec<Option<FloatTensor<Cube>>> = request.inputs.iter().map(take).collect();
        let inputs =
            inputs.into_iter().collect::<Option<Vec<_>>>().ok_or_else(|| "an input does not exist".to_string());
        let results = match inputs.and_then(|inputs| Ok((admit::<Known>(request, &inputs, device)?, inputs))) {
            // On CubeCL, integers are the same tensors as floats.
            Ok((job, inputs)) => Cube::run_job(job, Inputs(inputs.into_iter().map(Input::Float).collect())),
            Err(cause) => {
                log::warn!("a request was refused: {cause}");
                let refuse = move |_| Err(format!("the server refused the request: {cause}"));
                let client = burn_fusion::get_client::<CubeBackend>(device);
                enqueue(&client, "burn_tile::refusal".into(), Vec::new(), outputs(request), refuse)
            }
        };
        request
            .outputs
            .iter()
            .zip(results)
            .for_each(|(output, it)| handles.register_float_tensor::<Cube>(&output.id, it));
    });
    registry
}

fn outputs(request: &CustomOpIr) -> Vec<Spec> {
    request.outputs.iter().map(|it| Spec::new(it.shape.to_vec(), it.dtype)).collect()
}

/// The job that a request asks for, if the checks that a client runs accept the tensors that the server really holds.
fn admit<Known: DeserializeOwned + Into<Arc<dyn Op>>>(
    request: &CustomOpIr,
    inputs: &[FloatTensor<Cube>],
    device: &CubeDevice,
) -> Result<Job, String> {
    let (op, pass) = decode::<Known>(&request.scalars).map_err(|error| format!("it cannot be read: {error}"))?;
    let (op, held): (Arc<dyn Op>, Vec<Spec>) = (op.into(), inputs.iter().map(Spec::of).collect());
    let of_forward = match &pass {
        Pass::Forward { .. } => &held,
        Pass::Backward(saved) => &saved.specs,
    };
    let bytes = |spec: &Spec| {
        spec.shape.iter().try_fold(8, |bytes: isize, extent| bytes.checked_mul((*extent).max(1).try_into().ok()?))
    };
    if let Some(spec) = of_forward.iter().find(|it| bytes(it).is_none()) {
        return Err(format!("no tensor can be {:?}", spec.shape));
    }
    let device = Device::new(DispatchDevice::Cube(device.clone()));
    let described: Vec<_> = of_forward.iter().map(|it| (it.clone(), device.clone())).collect();
    let (outline, place) = vet(&*op, &described).map_err(|error| error.to_string())?;
    let Place::Here(tuner, _) = place.map_err(|reason| reason.to_string())? else {
        unreachable!("the device is CubeCL's")
    };
    if let Some(nth) =
        of_forward.iter().enumerate().position(|(nth, it)| matches!(it.dtype, DType::QFloat(_)) && !op.reads_codes(nth))
    {
        return Err(format!("{}: its input {nth} cannot be quantized", op.name()));
    }
    if matches!(&pass, Pass::Backward(saved) if !is_of_that_forward(saved, &outline, &held)) {
        return Err(format!("{}: the backward pass's tensors are not those of its forward pass", op.name()));
    }
    let job = Job { op, outline, pass };
    if job.outputs() != outputs(request) {
        return Err(format!("{}: its outputs are {:?}", job.op.name(), job.outputs()));
    }
    // A backward pass names inputs that the server does not hold.
    let is_too_large =
        |it: &&Spec| it.shape.iter().product::<usize>() * it.dtype.size() > tuner.hardware.max_buffer_bytes;
    match job.outputs().iter().find(is_too_large).filter(|_| matches!(job.pass, Pass::Backward(_))) {
        Some(gradient) => {
            Err(format!("{}: a gradient of {:?} passes the device's largest buffer", job.op.name(), gradient.shape))
        }
        None => Ok(job),
    }
}

fn is_of_that_forward(saved: &Saved<Spec>, outline: &Outline, held: &[Spec]) -> bool {
    let kinds = [
        (&saved.inputs, &saved.specs),
        (&saved.results, &outline.results),
        (&saved.intermediates, &outline.intermediates),
        (&saved.upstream, &outline.results),
    ];
    let agrees = |(given, right): &(&Vec<Option<Spec>>, &Vec<Spec>)| {
        given.len() == right.len()
            && given.iter().zip(*right).all(|(given, right)| given.as_ref().is_none_or(|it| it == right))
    };
    kinds.iter().all(agrees)
        && kinds.iter().flat_map(|(given, _)| given.iter().flatten()).eq(held)
        && saved.wanted.len() == saved.specs.len()
        && saved.specs.iter().zip(&saved.wanted).all(|(spec, wanted)| !wanted || spec.dtype.is_float())
        && saved.gradient().is_ok()
}
