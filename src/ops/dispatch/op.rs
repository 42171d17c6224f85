use std::fmt::Debug;

use burn::backend::DispatchTensor;
use burn_cubecl::tensor::CubeTensor;
use serde::{Deserialize, Serialize};

use super::check::{Check, Outline, Spec};
use crate::tune::Tuner;
use crate::{Error, Reason};

/// For each input, its gradient if that is wanted.
pub type Gradients<T> = Vec<Option<T>>;

/// Queues [`Op::gradients`].
pub type OnKernels<'a> = &'a dyn Fn(Saved<DispatchTensor>) -> Gradients<DispatchTensor>;

/// A differentiable operation with any number of inputs and results. Its value holds its options.
pub trait Op: Wire + Debug + Send + Sync + 'static {
    /// The function that a user calls.
    fn name(&self) -> &'static str;

    /// Takes each input in turn, and tells what comes of them. Kernels rely on it: a server runs nothing else
    /// on what a client sends.
    fn check(&self, inputs: &mut Check<'_>) -> Result<Outline, Error>;

    /// The results, then the intermediates, which may be left out unless it is `training`.
    fn forward(&self, tuner: &Tuner, inputs: Vec<CubeTensor>, training: bool) -> Result<Vec<CubeTensor>, Reason>;

    /// The results from Burn's own operations, for where no tile kernel can run. The first input has rank `D`.
    fn compose<const D: usize>(&self, inputs: Vec<DispatchTensor>) -> Vec<DispatchTensor>
    where
        Self: Sized;

    /// Whether the backward pass needs this tensor, given which inputs' gradients are `wanted`.
    fn saves(&self, slot: Slot, _wanted: &[bool]) -> bool {
        !matches!(slot, Slot::Result(_))
    }

    /// The backward pass as kernels.
    fn gradients(&self, _tuner: &Tuner, _saved: Saved<CubeTensor>) -> Result<Gradients<CubeTensor>, Reason> {
        Err(Reason::Invalid("it has no backward kernel".into()))
    }

    /// The backward pass. An op may call tensor operations in place of `on_kernels`.
    fn backward(&self, saved: Saved<DispatchTensor>, on_kernels: OnKernels<'_>) -> Gradients<DispatchTensor> {
        on_kernels(saved)
    }

    /// Whether all its results and gradients are empty or zero, so that neither pass is called.
    fn is_trivial(&self, _outline: &Outline) -> bool {
        false
    }

    /// Whether it reads this input in stored tiles. Any other is laid out as rows first.
    fn reads_tiles(&self, _input: usize) -> bool {
        false
    }

    /// Whether it reads this input's codes, if that is quantized. Any other but the first is dequantized beforehand.
    fn reads_codes(&self, _input: usize) -> bool {
        false
    }

    /// Whether a server can run it.
    #[cfg_attr(not(feature = "remote"), allow(dead_code))]
    fn travels(&self) -> bool {
        true
    }

    /// Its name in Burn's queue, by which a fuser may know it.
    fn queue_name(&self) -> String {
        "burn_tile::op".into()
    }
}

/// An op as a server reads it. `#[serde(tag = "op")]` on the op tells the server which it is.
pub trait Wire {
    #[cfg_attr(not(feature = "remote"), allow(dead_code))]
    fn to_json(&self) -> serde_json::Value;
}

impl<T: Serialize> Wire for T {
    fn to_json(&self) -> serde_json::Value {
        serde_json::to_value(self).expect("an op is plain data")
    }
}

/// One of a forward pass's tensors, by its position among its kind.
#[derive(Clone, Copy, PartialEq)]
pub enum Slot {
    Input(usize),
    Result(usize),
    Intermediate(usize),
}

/// What a backward pass starts from. A tensor that the op does not [save](Op::saves) is `None`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Saved<T> {
    /// Every input, saved or not.
    pub specs: Vec<Spec>,
    pub wanted: Vec<bool>,
    pub inputs: Vec<Option<T>>,
    pub results: Vec<Option<T>>,
    pub intermediates: Vec<Option<T>>,
    /// Each result's gradient. Only a result after the first may have none.
    pub upstream: Vec<Option<T>>,
}

impl<T> Saved<T> {
    pub fn map<U>(self, mut each: impl FnMut(T) -> U) -> Saved<U> {
        let [inputs, results, intermediates, upstream] = [self.inputs, self.results, self.intermediates, self.upstream]
            .map(|tensors| tensors.into_iter().map(|it| it.map(&mut each)).collect());
        Saved { specs: self.specs, wanted: self.wanted, inputs, results, intermediates, upstream }
    }

    pub fn get(&self, slot: Slot) -> Result<&T, Reason> {
        present(match slot {
            Slot::Input(nth) => self.inputs.get(nth),
            Slot::Result(nth) => self.results.get(nth),
            Slot::Intermediate(nth) => self.intermediates.get(nth),
        })
    }

    /// The first result's gradient.
    pub fn gradient(&self) -> Result<&T, Reason> {
        present(self.upstream.first())
    }

    /// What `gradient` gives, if there is such an input and its gradient is wanted.
    pub fn if_wanted<U>(
        &self,
        input: usize,
        gradient: impl FnOnce() -> Result<U, Reason>,
    ) -> Result<Option<U>, Reason> {
        (self.wanted.get(input) == Some(&true)).then(gradient).transpose()
    }
}

fn present<T>(tensor: Option<&Option<T>>) -> Result<&T, Reason> {
    tensor.and_then(Option::as_ref).ok_or(Reason::MissingTensor)
}
