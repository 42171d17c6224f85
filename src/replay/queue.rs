//! One stream of Burn's queue, and work on the memory of its tensors.
//!
//! That work is queued as custom operations, so it keeps its order among other threads' and passes errors on.

use std::sync::{Arc, Mutex};

use burn::backend::{DispatchTensor, ExecutionError};
use burn::tensor::{DType, Device, Shape, Tensor};
use burn_cubecl::CubeBackend;
use burn_cubecl::fusion::{CubeFusionHandle, FusionCubeRuntime};
use burn_cubecl::tensor::CubeTensor;
use burn_fusion::FusionTensor;
use burn_fusion::custom::OperationFn;
use burn_fusion::stream::StreamId;
use burn_ir::{CustomOpIr, HandleContainer, OperationIr, TensorIr};
use cubecl::client::Client;

use super::tensors::{Tensors, exchange};
use crate::lock::locked;

pub type Queued = FusionTensor<FusionCubeRuntime>;

/// The memory of all tensors of a device.
pub type Handles = HandleContainer<CubeFusionHandle>;

pub struct Queue {
    pub device: Device,
    pub client: Client,
    /// It stands in a value for each tensor that is taken out, and no operation reads it.
    blank: Queued,
}

impl Queue {
    /// That of the current stream, if the device is one of CubeCL's.
    pub fn open(device: &Device) -> Option<Self> {
        let blank = queued(Tensor::<1>::empty([1], device).into_dispatch())?;
        Some(Self { device: device.clone(), client: blank.client.device().client(), blank })
    }

    pub fn serves(&self, device: &Device) -> bool {
        self.blank.stream == StreamId::current() && self.device == *device
    }

    /// Moves the tensors out of `value`. A clone would leave them shared, so that nothing could write them in place.
    pub fn take(&self, value: &mut impl Tensors) -> Vec<Queued> {
        let blank = |dtype| {
            let mut blank = self.blank.clone();
            blank.dtype = dtype;
            dispatched(blank)
        };
        let mut taken = Vec::new();
        exchange(value, blank, |it| taken.push(queued(it).expect("the value's signature fits the device")));
        taken
    }

    /// Fills a value whose tensors were [taken](Self::take) with the next of `tensors`.
    pub fn put(&self, value: &mut impl Tensors, tensors: &mut impl Iterator<Item = Queued>) {
        exchange(value, |_| dispatched(tensors.next().expect("a value visits the same tensors every time")), drop);
    }

    /// Queues `work`, which makes tensors of the shapes and types of `results`. If it fails, or an input holds an error so
    /// that it does not run, all results hold that error.
    pub fn submit(
        &self,
        inputs: Vec<Queued>,
        results: &[(Shape, DType)],
        work: impl FnOnce(Vec<CubeTensor>, &Handles) -> Result<Vec<CubeTensor>, String> + Send + 'static,
    ) -> Vec<Queued> {
        let client = &self.blank.client;
        let inputs: Vec<TensorIr> = inputs.into_iter().map(Queued::into_ir).collect();
        let new =
            |(shape, dtype): &(Shape, DType)| TensorIr::uninit(client.create_empty_handle(), shape.clone(), *dtype);
        let outputs: Vec<TensorIr> = results.iter().map(new).collect();
        let (description, work) = (CustomOpIr::new("burn_tile::replay", &inputs, &outputs), Mutex::new(Some(work)));
        let operation = OperationFn(move |handles: &mut Handles| {
            // On CubeCL, integers and booleans are the same tensors as floats.
            let tensors = inputs.iter().map(|it| handles.get_float_tensor::<CubeBackend>(it)).collect();
            let work = locked(&work).take().expect("a queued operation runs once");
            let results = work(tensors, handles).map_err(ExecutionError::with_context)?;
            outputs.iter().zip(results).for_each(|(out, it)| handles.register_float_tensor::<CubeBackend>(&out.id, it));
            Ok(())
        });
        client.register(StreamId::current(), OperationIr::Custom(description), operation)
    }

    /// Has `work` replace each of the `tensors`, and waits for its answer. There is none if a tensor holds an error.
    pub fn ask<R: Send + 'static>(
        &self,
        tensors: Vec<Queued>,
        work: impl FnOnce(Vec<CubeTensor>, &Handles) -> (Vec<CubeTensor>, R) + Send + 'static,
    ) -> (Vec<Queued>, Option<R>) {
        let answer = Arc::new(Mutex::new(None));
        let (results, answered) = (specs(&tensors), answer.clone());
        let tensors = self.submit(tensors, &results, move |tensors, handles| {
            let (tensors, answer) = work(tensors, handles);
            *locked(&answered) = Some(answer);
            Ok(tensors)
        });
        (tensors, self.drained(move || locked(&answer).take()))
    }

    /// The same for the tensors of `value`.
    pub fn update<R: Send + 'static>(
        &self,
        value: &mut impl Tensors,
        work: impl FnOnce(Vec<CubeTensor>, &Handles) -> (Vec<CubeTensor>, R) + Send + 'static,
    ) -> Option<R> {
        let (tensors, answer) = self.ask(self.take(value), work);
        self.put(value, &mut tensors.into_iter());
        answer
    }

    /// Runs `task` on the device's thread, after all that this stream has queued. It does not wait for the device.
    pub fn drained<R: Send + 'static>(&self, task: impl FnOnce() -> R + Send + 'static) -> R {
        self.blank.client.sync(task)
    }
}

pub fn specs(tensors: &[Queued]) -> Vec<(Shape, DType)> {
    tensors.iter().map(|it| (it.shape.clone(), it.dtype)).collect()
}

#[cfg(any(feature = "wgpu", feature = "cuda", feature = "rocm"))]
fn queued(tensor: DispatchTensor) -> Option<Queued> {
    use burn::backend::BackendTensor::{Bool, Float, Int};
    match tensor.kind {
        burn::backend::DispatchTensorKind::Cube(Float(it) | Int(it) | Bool(it)) => Some(it),
        _ => None,
    }
}

#[cfg(any(feature = "wgpu", feature = "cuda", feature = "rocm"))]
fn dispatched(tensor: Queued) -> DispatchTensor {
    use burn::backend::{BackendTensor, DispatchAutodiffContext, DispatchTensorKind};
    let tensor = match tensor.dtype {
        DType::Bool(_) => BackendTensor::Bool(tensor),
        dtype if dtype.is_float() => BackendTensor::Float(tensor),
        _ => BackendTensor::Int(tensor),
    };
    DispatchTensor { kind: DispatchTensorKind::Cube(tensor), autodiff: DispatchAutodiffContext::Disabled }
}

#[cfg(not(any(feature = "wgpu", feature = "cuda", feature = "rocm")))]
fn queued(_: DispatchTensor) -> Option<Queued> {
    None
}

#[cfg(not(any(feature = "wgpu", feature = "cuda", feature = "rocm")))]
fn dispatched(_: Queued) -> DispatchTensor {
    unreachable!("no queue opens without one of CubeCL's backends")
}
