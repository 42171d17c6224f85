use std::fmt;

use burn::module::{Content, Devices, ModuleDisplay, ModuleDisplayDefault, ModuleMapper, ModuleVisitor, Param};
use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;

use crate::ops::{self, Activation, PackedWeight, or_panic};

/// Burn's `Linear` for inference, with its weight [packed](ops::pack) and frozen.
///
/// To whatever visits or maps it, it is that `Linear`: the weight is unpacked for the visit, and packed again
/// after a map. So it saves and loads the ordinary checkpoint, at the cost of a copy. An optimizer's step is
/// a map too, so keep it outside a module that is being trained.
#[derive(Clone, Debug)]
pub struct PackedLinear {
    weight: PackedWeight,
    /// Keeps the bias, and the weight's id and layout on disk around an empty value.
    shell: Linear,
    saved_shape: Shape,
    activation: Activation,
}

impl PackedLinear {
    /// Initialises the parameters as `config.init(device)` does.
    pub fn new(config: &LinearConfig, device: &Device) -> Self {
        config.init(device).into()
    }

    /// Applies `activation` to the output. It is no part of a checkpoint.
    #[must_use]
    pub fn with_activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// The packed weight.
    pub fn weight(&self) -> &PackedWeight {
        &self.weight
    }

    /// Burn's module with the same parameters. Its weight is still frozen.
    pub fn unpack(&self) -> Linear {
        let (id, empty, layout) = self.shell.weight.clone().consume();
        let (packed, on_disk) = (self.weight.clone(), layout.clone());
        // A checkpoint is checked against a lazy parameter's declared shape, which is the one on disk.
        let unpack = move |device: &Device, _| packed.unpack().to_device(device);
        let weight = Param::uninitialized(id, unpack, empty.device(), false, self.saved_shape.clone())
            .load_mapper(move |value| layout.on_load(value))
            .save_mapper(move |value| on_disk.on_save(value));
        Linear { weight, bias: self.shell.bias.clone() }
    }

    /// `[.., inputs]` to `[.., outputs]`.
    ///
    /// # Panics
    /// Where [`ops::packed_linear`] gives an error.
    #[track_caller]
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        or_panic(ops::packed_linear(input, &self.weight, self.shell.bias.as_ref().map(Param::val), self.activation))
    }

    fn repacked(self, change: impl FnOnce(Linear) -> Linear) -> Self {
        let Linear { weight: changed, bias } = change(self.unpack());
        let mut weight = self.shell.weight.map(|_| changed.val());
        weight.id = changed.id;
        Self::from(Linear { weight, bias }).with_activation(self.activation)
    }
}

impl From<Linear> for PackedLinear {
    fn from(Linear { weight, bias }: Linear) -> Self {
        let (packed, saved_shape) = (ops::pack(weight.val()), weight.transform_for_save().val().shape());
        let empty = weight.set_require_grad(false).map(|value| Tensor::empty([0, 0], &value.device()));
        Self { weight: packed, shell: Linear { weight: empty, bias }, saved_shape, activation: Activation::Identity }
    }
}

impl Module for PackedLinear {
    fn collect_devices(&self, devices: Devices) -> Devices {
        self.shell.collect_devices(devices)
    }

    fn fork(self, device: &Device) -> Self {
        self.repacked(|stock| stock.fork(device))
    }

    fn to_device(self, device: &Device) -> Self {
        self.repacked(|stock| stock.to_device(device))
    }

    fn train(self) -> Self {
        Self { shell: self.shell.train(), ..self }
    }

    fn valid(&self) -> Self {
        Self { shell: self.shell.valid(), ..self.clone() }
    }

    fn materialize(self) -> Self {
        Self { shell: self.shell.materialize(), ..self }
    }

    fn num_params(&self) -> usize {
        self.weight.dims().iter().product::<usize>() + Module::num_params(&self.shell)
    }

    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        self.unpack().visit(visitor);
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        self.repacked(|stock| stock.map(mapper))
    }
}

impl ModuleDisplayDefault for PackedLinear {
    fn content(&self, content: Content) -> Option<Content> {
        let [inputs, outputs] = self.weight.dims();
        content.add("d_input", &inputs).add("d_output", &outputs).add("bias", &self.shell.bias.is_some()).optional()
    }

    fn num_params(&self) -> usize {
        Module::num_params(self)
    }
}

impl ModuleDisplay for PackedLinear {}

impl fmt::Display for PackedLinear {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.format(Default::default()))
    }
}
