//! A job in the fusion queue of a CubeCL device.

use burn::backend::ExecutionError;
use burn::backend::tensor::FloatTensor;
use burn_cubecl::CubeBackend;
use burn_cubecl::fusion::FusionCubeRuntime;
use burn_cubecl::tensor::CubeTensor;
use burn_fusion::custom::OperationFn;
use burn_fusion::stream::StreamId;
use burn_fusion::{Client, Fusion};
use burn_ir::{CustomOpIr, HandleContainer, OperationIr, TensorIr};

use super::check::Spec;
use super::extension::{Extension, Input, Inputs};
use super::job::Job;
use crate::tune::Tuner;

type Queued = FloatTensor<Fusion<CubeBackend>>;

impl Extension for Fusion<CubeBackend> {
    fn run_job(job: Job, inputs: Inputs<Self>) -> Vec<Queued> {
        crate::replay::note_options(&job.op);
        let inputs: Vec<Queued> = inputs
            .0
            .into_iter()
            .map(|(Input::Float(it) | Input::Int(it) | Input::Bool(it) | Input::Quantized(it))| it)
            .collect();
        enqueue(&inputs[0].client.clone(), job.queue_name(), inputs, job.outputs(), move |tensors| {
            job.run(&Tuner::of(&tensors[0].client), tensors).map_err(|reason| format!("{}: {reason}", job.op.name()))
        })
    }
}

/// An error from `run` reaches whoever reads an output.
pub fn enqueue(
    client: &Client<FusionCubeRuntime>,
    id: String,
    inputs: Vec<Queued>,
    outputs: Vec<Spec>,
    run: impl Fn(Vec<CubeTensor>) -> Result<Vec<CubeTensor>, String> + Send + Sync + 'static,
) -> Vec<Queued> {
    let inputs: Vec<TensorIr> = inputs.into_iter().map(Queued::into_ir).collect();
    let outputs: Vec<TensorIr> = outputs
        .into_iter()
        .map(|it| TensorIr::uninit(client.create_empty_handle(), it.shape.into(), it.dtype))
        .collect();
    let description = CustomOpIr { id, inputs: inputs.clone(), outputs: outputs.clone(), scalars: Vec::new() };
    let operation = OperationFn(move |handles: &mut HandleContainer<_>| {
        // On CubeCL, integers are the same tensors as floats.
        let results = run(inputs.iter().map(|it| handles.get_float_tensor::<CubeBackend>(it)).collect());
        let results = results.map_err(ExecutionError::with_context)?;
        outputs.iter().zip(results).for_each(|(out, it)| handles.register_float_tensor::<CubeBackend>(&out.id, it));
        Ok(())
    });
    client.register(StreamId::current(), OperationIr::Custom(description), operation)
}
