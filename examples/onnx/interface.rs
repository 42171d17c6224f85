//! The inputs and outputs that an ONNX file declares.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use burn::tensor::DType;
use onnx_ir::{Argument, Message, ModelProto, ValueInfoProto};

/// Both lists are in the order of the generated `forward`.
pub struct Interface {
    pub inputs: Vec<Input>,
    pub outputs: Vec<String>,
}

pub struct Input {
    pub name: String,
    pub dtype: DType,
    pub extents: Vec<Extent>,
}

pub enum Extent {
    Fixed(usize),
    Named(String),
}

impl Interface {
    pub fn read(file: &Path) -> Result<Self> {
        let model = ModelProto::parse_from_bytes(&fs::read(file)?).context("it is not an ONNX file")?;
        let graph = model.graph.as_ref().context("it is not an ONNX file, since it has no graph")?;
        ensure!(!graph.output.is_empty(), "its graph has no output");
        // Older files list their weights among the inputs.
        let inputs = graph.input.iter().filter(|input| graph.initializer.iter().all(|it| it.name != input.name));
        Ok(Self {
            inputs: inputs.map(Input::new).collect::<Result<_>>()?,
            outputs: graph.output.iter().map(|it| it.name.clone()).collect(),
        })
    }

    pub fn has_dimension(&self, name: &str) -> bool {
        self.inputs.iter().flat_map(|it| &it.extents).any(|it| matches!(it, Extent::Named(own) if own == name))
    }
}

impl Input {
    fn new(declared: &ValueInfoProto) -> Result<Self> {
        let name = declared.name.clone();
        let tensor = declared.type_.tensor_type();
        let shape = tensor.shape.as_ref().with_context(|| format!("its input {name} is no tensor of a known rank"))?;
        let argument = Argument::try_from(declared.clone())
            .map_err(|cause| anyhow!("burn-onnx cannot take its input {name}: {cause:?}"))?;
        let extents = shape.dim.iter().enumerate().map(|(axis, it)| match (it.dim_value(), it.dim_param()) {
            (size @ 1.., _) => Extent::Fixed(size as usize),
            (_, "") => Extent::Named(format!("{name}.{axis}")),
            (_, dimension) => Extent::Named(dimension.into()),
        });
        Ok(Self { extents: extents.collect(), dtype: argument.ty.elem_type(), name })
    }
}
