//! Decides where an op runs.

use std::sync::Arc;

use burn::backend::ops::{FloatTensorOps, QTensorOps};
use burn::backend::{DType, Dispatch, DispatchDevice, DispatchTensor, TensorMetadata};
use burn::tensor::{Bool, Device, Tensor};

use super::check::{Check, Outline, Spec, describe};
use super::extension;
use super::job::{Job, Pass};
use super::op::Op;
use crate::bridge::{common_type, element, record_unplanned};
use crate::tile::{Element, Space};
use crate::tune::Tuner;
use crate::{Config, Error, Mode, Reason};

/// Where tile kernels run.
pub(super) enum Place {
    Here(Arc<Tuner>, Element),
    #[cfg(feature = "remote")]
    Server,
}

/// An op and inputs that go together.
pub struct Call<O> {
    op: O,
    inputs: Vec<DispatchTensor>,
    outline: Outline,
    /// Or why Burn's kernels must run.
    place: Result<Place, Reason>,
}

impl<O: Op> Call<O> {
    pub fn new(op: O, inputs: impl IntoIterator<Item = DispatchTensor>) -> Result<Self, Error> {
        let mut inputs: Vec<DispatchTensor> = inputs.into_iter().collect();
        // `quantize_weights` takes biases and the scales of norms too.
        let (dtype, is_quantized) = (inputs[0].dtype(), |it: &DispatchTensor| matches!(it.dtype(), DType::QFloat(_)));
        for (nth, input) in inputs.iter_mut().enumerate().filter(|(_, it)| dtype.is_float() && is_quantized(it)) {
            if !op.reads_codes(nth) {
                *input = Dispatch::dequantize(input.clone(), dtype.into());
            }
        }
        let (outline, place) = vet(&op, &inputs.iter().map(describe).collect::<Vec<_>>())?;
        Ok(Self { op, inputs, outline, place })
    }

    pub fn op(&self) -> &O {
        &self.op
    }

    pub fn inputs(&self) -> &[DispatchTensor] {
        &self.inputs
    }

    pub fn space(&self) -> Space {
        self.outline.space
    }

    pub fn is_served(&self) -> bool {
        self.place.is_ok()
    }

    /// The tuner and the type, if it runs on tile kernels in this process.
    pub fn here(&self) -> Result<(&Tuner, Element), Error> {
        match &self.place {
            Ok(Place::Here(tuner, element)) => Ok((tuner, *element)),
            #[cfg(feature = "remote")]
            Ok(Place::Server) => Err(Error::NotServed(Reason::Remote.to_string())),
            Err(reason) => Err(Error::NotServed(reason.to_string())),
        }
    }

    /// The first input has rank `D`.
    pub fn results<const D: usize>(self) -> Vec<DispatchTensor> {
        let Self { op, inputs, outline, place } = self;
        match place {
            Ok(_) => extension::run(Job { op: Arc::new(op), outline, pass: Pass::Forward { training: false } }, inputs),
            Err(reason) => {
                let sums_in_half = reason == Reason::OtherBackend;
                report(op.name(), &inputs.iter().take(2).map(describe).collect::<Vec<_>>(), reason);
                if (outline.results[0].shape.contains(&0) || op.is_trivial(&outline)) && inputs[0].dtype().is_float() {
                    zeros(&outline, inputs)
                } else {
                    composed::<D>(&op, &outline, inputs, sums_in_half)
                }
            }
        }
    }

    /// The first result, which has the first input's rank.
    pub fn result<const D: usize>(self) -> Tensor<D> {
        Tensor::from_dispatch(self.results::<D>().remove(0))
    }
}

/// Burn's operations take one type, so mixed precision is composed in f32. That leaves a weight's gradient unrounded too.
/// Half precision is also composed in f32 on a backend that `sums_in_half`, as Burn's CPU backend does.
fn composed<const D: usize>(
    op: &impl Op,
    outline: &Outline,
    inputs: Vec<DispatchTensor>,
    sums_in_half: bool,
) -> Vec<DispatchTensor> {
    let types = || inputs.iter().map(DispatchTensor::dtype).filter(DType::is_float);
    let has_half = types().any(|it| matches!(it, DType::F16 | DType::BF16));
    if !(has_half && (sums_in_half || types().any(|it| it == DType::F32))) {
        return op.compose::<D>(inputs);
    }
    let cast = |it: DispatchTensor, dtype: DType| {
        if it.dtype().is_float() { Dispatch::float_cast(it, dtype.into()) } else { it }
    };
    let results = op.compose::<D>(inputs.into_iter().map(|it| cast(it, DType::F32)).collect());
    results.into_iter().zip(&outline.results).map(|(it, spec)| cast(it, spec.dtype)).collect()
}

/// Zeros that depend on every input, which so gets a gradient of zeros. Burn's own operations take an extent
/// of 0 for "unchanged" in a reshape, and crash on it in a broadcast product.
fn zeros(outline: &Outline, inputs: Vec<DispatchTensor>) -> Vec<DispatchTensor> {
    let sum = |it: DispatchTensor| Dispatch::float_cast(Dispatch::float_sum(it), outline.results[0].dtype.into());
    let sums = inputs.into_iter().filter(|it| it.dtype().is_float()).map(sum);
    let total = sums.reduce(Dispatch::float_add).expect("an op has a float input");
    let total = Tensor::<1>::from_dispatch(total);
    let total = total.clone().mask_fill(Tensor::<1, Bool>::from_data([true], &total.device()), 0).into_dispatch();
    let spread = |Spec { shape, dtype }: &Spec| {
        let total = Dispatch::float_cast(total.clone(), (*dtype).into());
        Dispatch::float_expand(Dispatch::float_reshape(total, vec![1; shape.len()].into()), shape.clone().into())
    };
    outline.results.iter().map(spread).collect()
}

/// Runs an op of a backward pass, whose forward pass has shown that tile kernels serve these tensors. One that is past
/// the device's limits fails for whoever reads its result.
pub fn run_unchecked(op: impl Op, inputs: Vec<DispatchTensor>) -> DispatchTensor {
    let described: Vec<_> = inputs.iter().map(describe).collect();
    let (outline, _) = or_panic(Check::all(op.name(), &described, |check| op.check(check)));
    extension::run(Job { op: Arc::new(op), outline, pass: Pass::Forward { training: false } }, inputs).remove(0)
}

/// Reports that `operation` runs on Burn's kernels.
pub fn leave_to_burn<const D: usize>(operation: &'static str, input: &Tensor<D>, reason: Reason) {
    report(operation, &[(Spec::new(input.dims(), input.dtype()), input.device().without_autodiff())], reason);
}

fn report(operation: &'static str, inputs: &[(Spec, Device)], reason: Reason) {
    let (shapes, (first, device)): (Vec<&[usize]>, _) = (inputs.iter().map(|it| &it.0.shape[..]).collect(), &inputs[0]);
    record_unplanned(&format!("{device:?}").into(), operation, first.dtype, &shapes, reason);
}

/// The panic of the functions that do not return their error.
#[track_caller]
pub fn or_panic<T>(result: Result<T, Error>) -> T {
    match result {
        Ok(value) => value,
        Err(error) => panic!("{error}"),
    }
}

/// Checks the inputs against the op and against their device.
pub(super) fn vet(op: &dyn Op, inputs: &[(Spec, Device)]) -> Result<(Outline, Result<Place, Reason>), Error> {
    let (outline, served) = Check::all(op.name(), inputs, |check| op.check(check))?;
    let place = if Config::active()?.mode == Mode::Off { Err(Reason::Off) } else { place(op, inputs) };
    if let Ok(Place::Here(tuner, element)) = &place {
        let device = || tuner.name.to_string();
        if !tuner.hardware.elements.contains(element) {
            return Err(Error::UnsupportedDtype { dtype: crate::bridge::dtype(*element).name(), device: device() });
        }
        let fits = tuner.hardware.check_space(&outline.space, *element);
        fits.map_err(|refusal| Error::TooLarge { device: device(), refusal })?;
    }
    Ok((outline, place.and_then(|place| served.map(|()| place))))
}

#[cfg_attr(not(feature = "remote"), allow(unused_variables))]
fn place(op: &dyn Op, inputs: &[(Spec, Device)]) -> Result<Place, Reason> {
    let (first, device) = &inputs[0];
    let dtype = inputs.iter().fold(first.dtype, |all, (spec, _)| common_type(all, spec.dtype).unwrap_or(all));
    let element = || element(dtype, dtype);
    match device.as_dispatch() {
        #[cfg(any(feature = "wgpu", feature = "cuda", feature = "rocm"))]
        DispatchDevice::Cube(device) => Ok(Place::Here(crate::bridge::open(&device.client()), element()?)),
        #[cfg(feature = "remote")]
        DispatchDevice::Remote(device) if !super::remote::is_attached(device) => Err(Reason::NotAttached),
        #[cfg(feature = "remote")]
        DispatchDevice::Remote(_) if !op.travels() => Err(Reason::Remote),
        #[cfg(feature = "remote")]
        DispatchDevice::Remote(_) => element().map(|_| Place::Server),
        // Which other backends exist depends on the features that the program gives Burn.
        #[allow(unreachable_patterns)]
        _ => Err(Reason::OtherBackend),
    }
}
