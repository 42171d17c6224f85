use burn::backend::DispatchTensor;
use burn::tensor::{DType, Shape, Tensor, module};
use burn_cubecl::tensor::CubeTensor;
use serde::{Deserialize, Serialize};

use crate::bridge::norm::{Kind, Norm, Prelude};
use crate::ops::dispatch::{Check, Gradients, Op, Outline, Saved, Slot, Spec, swept};
use crate::ops::dropout;
use crate::tile::Space;
use crate::tune::Tuner;
use crate::{Error, Reason};

/// Takes the input, a residual if it `adds` one, any gamma and beta, and any seed. Gives the norm, and then the sum or a
/// batch's mean and variance.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "op")]
pub(in crate::ops) struct Normalise {
    pub kind: Kind,
    pub adds: bool,
    pub dropout: Option<f64>,
    pub epsilon: f64,
}

impl Normalise {
    pub fn new(kind: Kind, epsilon: f64) -> Self {
        Self { kind, adds: false, dropout: None, epsilon }
    }

    /// Where gamma is among the inputs, if there is one.
    fn gamma(&self) -> usize {
        1 + usize::from(self.adds)
    }

    /// Those of the `inputs` that are gamma and beta.
    fn parameters<'a, T>(&self, inputs: &'a [T]) -> &'a [T] {
        &inputs[self.gamma()..inputs.len() - usize::from(self.dropout.is_some())]
    }

    /// The tensor that is normalised.
    fn subject(&self) -> Slot {
        if self.adds { Slot::Result(1) } else { Slot::Input(0) }
    }

    fn on_burn<const D: usize>(&self, x: Tensor<D>, gamma: Option<Tensor<1>>, beta: Option<Tensor<1>>) -> Tensor<D> {
        let (shape, Some(gamma)) = (x.shape(), gamma) else { return self.grouped(x) };
        match self.kind {
            Kind::Layer => module::layer_norm(x, gamma, beta, self.epsilon),
            Kind::Rms => x.clone() / (x.square().mean_dim(D - 1) + self.epsilon).sqrt() * gamma.unsqueeze(),
            _ => {
                let spread = |it: Tensor<1>| {
                    it.reshape::<D, _>(Shape::from(
                        (0..D).map(|dim| if dim == 1 { shape[1] } else { 1 }).collect::<Vec<_>>(),
                    ))
                };
                beta.map(spread).into_iter().fold(self.grouped(x) * spread(gamma), Tensor::add)
            }
        }
    }

    /// A group norm without its parameters.
    fn grouped<const D: usize>(&self, x: Tensor<D>) -> Tensor<D> {
        let ([_, sets], shape) = (self.kind.statistics(&x.dims()), x.shape());
        let x: Tensor<2> = x.reshape([sets, shape.num_elements() / sets]);
        let centred = x.clone() - x.mean_dim(1);
        (centred.clone() / (centred.square().mean_dim(1) + self.epsilon).sqrt()).reshape(shape)
    }
}

impl Op for Normalise {
    fn name(&self) -> &'static str {
        match (self.kind, self.adds) {
            (Kind::Layer, false) => "layer_norm",
            (Kind::Layer, true) if self.dropout.is_some() => "dropout_add_layer_norm",
            (Kind::Layer, true) => "add_layer_norm",
            (Kind::Rms, false) => "rms_norm",
            (Kind::Rms, true) => "add_rms_norm",
            (Kind::Batch, _) => "batch_norm",
            (Kind::Groups(_), _) => "group_norm",
        }
    }

    fn check(&self, inputs: &mut Check<'_>) -> Result<Outline, Error> {
        let (input, is_of_tokens) = (inputs.tensor("input")?, matches!(self.kind, Kind::Layer | Kind::Rms));
        let (shape, is_known) = (input.shape, if self.adds { is_of_tokens } else { self.dropout.is_none() });
        inputs.option(is_known, || format!("{self:?} is no norm"))?;
        inputs.shape(is_of_tokens || shape.len() > 1, || {
            format!("the input is {shape:?}, with no dimension of channels")
        })?;
        match self.kind {
            Kind::Batch => {
                inputs.shape(!shape.contains(&0), || format!("the input is {shape:?}, which has no mean"))?
            }
            Kind::Groups(groups) => inputs.shape(groups > 0 && shape[1].is_multiple_of(groups), || {
                format!("{groups} groups do not divide {} channels", shape[1])
            })?,
            Kind::Layer | Kind::Rms => {}
        }
        if self.adds {
            let residual = inputs.tensor("residual")?;
            inputs.require(residual.shape == shape, "the residual is not shaped like the input", &input, &residual)?;
        }
        let (gamma, beta) = match self.kind {
            Kind::Groups(_) => (inputs.optional_vector("gamma")?, inputs.optional_vector("beta")?),
            Kind::Batch => (Some(inputs.parameter(1, "gamma")?), Some(inputs.parameter(1, "beta")?)),
            Kind::Layer | Kind::Rms => (Some(inputs.parameter(1, "gamma")?), inputs.optional_vector("beta")?),
        };
        let (length, cause) = match is_of_tokens {
            true => (input.last_extent(), "a parameter is not as long as the last dimension"),
            false => (shape[1], "a parameter is not as long as the channels"),
        };
        gamma.iter().chain(&beta).try_for_each(|it| inputs.require(it.shape[0] == length, cause, &input, it))?;
        if let Some((gamma, beta)) = gamma.as_ref().zip(beta.as_ref()) {
            inputs.require(gamma.dtype == beta.dtype, "the types differ", gamma, beta)?;
        }
        dropout::check(inputs, self.dropout)?;
        inputs.option((self.epsilon as f32).is_finite(), || {
            format!("epsilon is {:?}, which is no finite f32", self.epsilon)
        })?;

        let (statistics @ [_, rows], all) = (self.kind.statistics(shape), swept(shape, 0));
        let terms = all.cells() / rows.max(1);
        let moments = gamma.iter().filter(|_| self.kind == Kind::Batch).flat_map(|it| [it.spec(), it.spec()]);
        Ok(Outline {
            results: vec![input.spec(); self.gamma()].into_iter().chain(moments).collect(),
            intermediates: vec![Spec::new(statistics, DType::F32)],
            space: Space { batch: 1, m: terms, n: rows, k: terms },
        })
    }

    fn forward(&self, tuner: &Tuner, inputs: Vec<CubeTensor>, training: bool) -> Result<Vec<CubeTensor>, Reason> {
        let (parameters, dropout) = (self.parameters(&inputs), dropout::on_tiles(self.dropout, inputs.last()));
        let prelude = Prelude { dropout, residual: inputs[1..self.gamma()].first() };
        let norm = Norm::new(tuner, self.kind, &inputs[0], parameters.first());
        norm.forward(prelude, parameters.get(1), self.epsilon as f32, training)
    }

    fn compose<const D: usize>(&self, inputs: Vec<DispatchTensor>) -> Vec<DispatchTensor> {
        let tensor = |nth: usize| Tensor::<D>::from_dispatch(inputs[nth].clone());
        let sum = (1..self.gamma()).map(tensor).fold(dropout::on_burn(tensor(0), self.dropout), Tensor::add);
        let (dtype, wide) = (sum.dtype(), if sum.dtype() == DType::F64 { DType::F64 } else { DType::F32 });
        let parameter =
            |nth: usize| Some(Tensor::<1>::from_dispatch(self.parameters(&inputs).get(nth)?.clone()).cast(wide));
        let x = sum.clone().cast(wide);
        match (self.kind, parameter(0), parameter(1)) {
            (Kind::Batch, Some(gamma), Some(beta)) => {
                let norm = module::batch_norm_train(x, gamma, beta, self.epsilon);
                let moments = [norm.mean, norm.variance].map(|it| it.cast(dtype).into_dispatch());
                [norm.output.cast(dtype).into_dispatch()].into_iter().chain(moments).collect()
            }
            (_, gamma, beta) => {
                let results = [self.on_burn(x, gamma, beta).cast(dtype), sum];
                results.into_iter().take(self.gamma()).map(Tensor::into_dispatch).collect()
            }
        }
    }

    fn saves(&self, slot: Slot, wanted: &[bool]) -> bool {
        let is_seed = self.dropout.is_some() && slot == Slot::Input(wanted.len() - 1);
        is_seed || [self.subject(), Slot::Input(self.gamma()), Slot::Intermediate(0)].contains(&slot)
    }

    fn gradients(&self, tuner: &Tuner, saved: Saved<CubeTensor>) -> Result<Gradients<CubeTensor>, Reason> {
        let (parameters, from) =
            (self.parameters(&saved.wanted), [saved.get(Slot::Intermediate(0))?, saved.gradient()?]);
        let gamma = parameters.first().map(|_| saved.get(Slot::Input(self.gamma()))).transpose()?;
        let norm = Norm::new(tuner, self.kind, saved.get(self.subject())?, gamma);
        if self.kind == Kind::Batch {
            return Ok(norm.input_gradients(from, None, None)?.into_iter().map(Some).collect());
        }
        let mut gradients = vec![None; self.gamma()];
        if saved.wanted[..self.gamma()].contains(&true) {
            let seed = self.dropout.map(|_| saved.get(Slot::Input(saved.wanted.len() - 1))).transpose()?;
            let directly = saved.upstream.get(1).and_then(Option::as_ref);
            let found = norm.input_gradients(from, directly, dropout::on_tiles(self.dropout, seed))?;
            gradients = [found.last(), found.first()][..self.gamma()].iter().map(|it| it.cloned()).collect();
        }
        if parameters.contains(&true) {
            gradients.extend(norm.parameter_gradients(from)?.into_iter().map(Some));
        }
        Ok(gradients)
    }

    fn is_trivial(&self, outline: &Outline) -> bool {
        outline.results[0].shape.contains(&0)
    }
}
