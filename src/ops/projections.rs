use burn::backend::DispatchTensor;
use burn::backend::ops::FloatTensorOps;
use burn::tensor::Tensor;
use burn_cubecl::CubeBackend;
use burn_cubecl::tensor::CubeTensor;
use serde::{Deserialize, Serialize};

use super::Activation;
use super::dispatch::{Call, Check, Gradients, Op, Outline, Saved, Slot};
use super::linear::{Linear, check_features};
use crate::bridge::group::Layers;
use crate::bridge::layout::dense;
use crate::bridge::{Choice, Matmul, bias_gradient};
use crate::tune::Tuner;
use crate::{Error, Reason};

const PLAIN: Linear = Linear { activation: Activation::Identity };

/// The queries, keys and values of one input, in one launch where their layers are alike.
pub(crate) fn projections<const D: usize>(
    input: Tensor<D>,
    weights: [Tensor<2>; 3],
    biases: Option<[Tensor<1>; 3]>,
) -> Result<[Tensor<D>; 3], Error> {
    let parameters =
        weights.map(Tensor::into_dispatch).into_iter().chain(biases.into_iter().flatten().map(Tensor::into_dispatch));
    let mut results = Call::new(Projections {}, [input.into_dispatch()].into_iter().chain(parameters))?.results::<D>();
    Ok([(); 3].map(|()| Tensor::from_dispatch(results.remove(0))))
}

/// Takes the input, three weights, and three biases or none.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "op")]
pub(super) struct Projections {}

/// The inputs of each layer alone.
fn layers<T: Clone>(inputs: &[T]) -> impl Iterator<Item = Vec<T>> {
    (1..4).map(|nth| [0, nth, nth + 3].into_iter().filter_map(|it| inputs.get(it).cloned()).collect())
}

impl Op for Projections {
    fn name(&self) -> &'static str {
        "linear"
    }

    fn check(&self, inputs: &mut Check<'_>) -> Result<Outline, Error> {
        let input = inputs.tensor("input")?;
        let weights = [(); 3].map(|()| inputs.parameter(2, "weight")).into_iter().collect::<Result<Vec<_>, _>>()?;
        let (has_biases, mut outlines) = (inputs.floats_left() > 0, Vec::new());
        for weight in &weights {
            let bias = has_biases.then(|| inputs.parameter(1, "bias")).transpose()?;
            outlines.push(PLAIN.outline(&input, check_features(inputs, &input, weight, bias)?));
        }
        let space = outlines.iter().map(|it| it.space).max_by_key(|it| it.n).expect("there are three");
        Ok(Outline {
            results: outlines.into_iter().flat_map(|it| it.results).collect(),
            intermediates: Vec::new(),
            space,
        })
    }

    fn forward(&self, tuner: &Tuner, inputs: Vec<CubeTensor>, _: bool) -> Result<Vec<CubeTensor>, Reason> {
        let biases: Vec<_> = inputs[4..].iter().cloned().map(Some).collect();
        match Layers::new(tuner, &inputs[0], &inputs[1..4], &biases, None).map(|it| it.compute()) {
            Some(Ok(results)) => Ok(results),
            _ => layers(&inputs).map(|own| Ok(PLAIN.forward(tuner, own, false)?.remove(0))).collect(),
        }
    }

    fn compose<const D: usize>(&self, inputs: Vec<DispatchTensor>) -> Vec<DispatchTensor> {
        layers(&inputs).flat_map(|own| PLAIN.compose::<D>(own)).collect()
    }

    fn reads_codes(&self, input: usize) -> bool {
        (1..4).contains(&input)
    }

    fn saves(&self, slot: Slot, wanted: &[bool]) -> bool {
        matches!(slot, Slot::Input(0) if wanted[1..4].contains(&true)) || matches!(slot, Slot::Input(1..4) if wanted[0])
    }

    /// The input's gradient is one buffer that each layer's product is added to.
    fn gradients(&self, tuner: &Tuner, saved: Saved<CubeTensor>) -> Result<Gradients<CubeTensor>, Reason> {
        let (mut gradients, like) = (vec![None; saved.specs.len()], saved.gradient()?);
        let (last, features) = (like.meta.rank() - 1, saved.specs[1].shape[0]);
        for nth in 1..4 {
            let upstream = &saved.upstream[nth - 1].clone().unwrap_or_else(|| {
                let shape = [&like.meta.shape()[..last], &saved.specs[nth].shape[1..]].concat();
                CubeBackend::float_zeros(shape.into(), &like.device, like.dtype.into())
            });
            gradients[nth] = saved.if_wanted(nth, || {
                Matmul::over_tokens(tuner, saved.get(Slot::Input(0))?, upstream)
                    .giving(saved.specs[nth].dtype)?
                    .compute(Choice::Tile)
            })?;
            if let Some(sums) =
                saved.if_wanted(nth + 3, || bias_gradient(tuner, upstream, last, saved.specs[nth + 3].dtype))?
            {
                gradients[nth + 3] = Some(sums);
            }
            gradients[0] = saved.if_wanted(0, || {
                let product = Matmul::layer(tuner, upstream, saved.get(Slot::Input(nth))?, true, features);
                match gradients[0].clone() {
                    Some(sum) => product.add_to(&sum).map(|()| sum),
                    None => product.compute(Choice::Tile).map(dense),
                }
            })?;
        }
        Ok(gradients)
    }
}
