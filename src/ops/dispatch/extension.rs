//! The one backend extension, which runs any job.

use burn::backend::tensor::{BoolTensor, FloatTensor, IntTensor, QuantizedTensor};
use burn::backend::{
    Backend, BackendTensor, DType, Dispatch, DispatchAutodiffContext, DispatchTensor, DispatchTensorKind,
    ExtensionType, TensorMetadata, backend_extension,
};

use super::job::Job;

#[backend_extension(
    Cube: cfg(any(feature = "wgpu", feature = "cuda", feature = "rocm")),
    Remote: cfg(feature = "remote"),
    Autodiff,
)]
pub trait Extension: Backend {
    fn run_job(job: Job, #[extension_type] inputs: Inputs<Self>) -> Vec<FloatTensor<Self>>;
}

pub fn run(job: Job, inputs: Vec<DispatchTensor>) -> Vec<DispatchTensor> {
    let sort = |it: DispatchTensor| match it.dtype() {
        DType::Bool(_) => Input::Bool(it),
        DType::QFloat(_) => Input::Quantized(it),
        dtype if dtype.is_float() => Input::Float(it),
        _ => Input::Int(it),
    };
    Dispatch::run_job(job, Inputs(inputs.into_iter().map(sort).collect()))
}

/// A job's tensors across Burn's dispatch, whose derive takes no lists.
pub struct Inputs<B: Backend>(pub Vec<Input<B>>);

#[derive(Clone, Debug)]
pub enum Input<B: Backend> {
    Float(FloatTensor<B>),
    Int(IntTensor<B>),
    Bool(BoolTensor<B>),
    Quantized(QuantizedTensor<B>),
}

impl<B: Backend> From<Input<B>> for BackendTensor<B> {
    fn from(input: Input<B>) -> Self {
        match input {
            Input::Float(tensor) => Self::Float(tensor),
            Input::Int(tensor) => Self::Int(tensor),
            Input::Bool(tensor) => Self::Bool(tensor),
            Input::Quantized(tensor) => Self::Quantized(tensor),
        }
    }
}

impl<B: Backend> ExtensionType<B> for Inputs<B> {
    type Target = Inputs<Dispatch>;

    fn map_to_dispatch<F>(self, map_kind: F, autodiff: DispatchAutodiffContext) -> Self::Target
    where
        F: Fn(BackendTensor<B>) -> DispatchTensorKind,
    {
        let wrap = |input: Input<B>| {
            let sort = match input {
                Input::Float(_) => Input::Float,
                Input::Int(_) => Input::Int,
                Input::Bool(_) => Input::Bool,
                Input::Quantized(_) => Input::Quantized,
            };
            sort(DispatchTensor { kind: map_kind(input.into()), autodiff })
        };
        Inputs(self.0.into_iter().map(wrap).collect())
    }

    fn map_from_dispatch<F>(target: Self::Target, unwrap_kind: F) -> Self
    where
        F: Fn(DispatchTensor) -> BackendTensor<B>,
    {
        let unwrap = |input| match input {
            Input::<Dispatch>::Float(tensor) => Input::Float(unwrap_kind(tensor).float()),
            Input::Int(tensor) => Input::Int(unwrap_kind(tensor).int()),
            Input::Bool(tensor) => Input::Bool(unwrap_kind(tensor).bool()),
            Input::Quantized(tensor) => Input::Quantized(unwrap_kind(tensor).quantized()),
        };
        Self(target.0.into_iter().map(unwrap).collect())
    }

    fn routing_tensor(target: &Self::Target) -> Option<&DispatchTensor> {
        Self::routing_float_tensor(target)
    }

    fn routing_float_tensor(target: &Self::Target) -> Option<&DispatchTensor> {
        target.0.iter().find_map(|it| if let Input::Float(tensor) = it { Some(tensor) } else { None })
    }

    fn autodiff_context(target: &Self::Target) -> DispatchAutodiffContext {
        let contexts = target
            .0
            .iter()
            .map(|(Input::Float(it) | Input::Int(it) | Input::Bool(it) | Input::Quantized(it))| it.autodiff);
        contexts.fold(DispatchAutodiffContext::Disabled, DispatchAutodiffContext::merge)
    }
}
