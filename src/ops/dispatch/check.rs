//! What an op verifies of its inputs before anything is queued, in a client and again in a server.

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::tensor::{DType, Device};
use serde::{Deserialize, Serialize};

use crate::bridge::common_type;
use crate::tile::Space;
use crate::{Error, Reason};

/// A tensor's shape and type.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    pub shape: Vec<usize>,
    pub dtype: DType,
}

impl Spec {
    pub fn new(shape: impl Into<Vec<usize>>, dtype: DType) -> Self {
        Self { shape: shape.into(), dtype }
    }

    pub fn of(tensor: &impl TensorMetadata) -> Self {
        Self::new(tensor.shape().to_vec(), tensor.dtype())
    }

    pub fn is_float(&self) -> bool {
        self.dtype.is_float() || matches!(self.dtype, DType::QFloat(_))
    }
}

/// What an op makes of its inputs.
#[derive(Clone, Debug)]
pub struct Outline {
    pub results: Vec<Spec>,
    /// What the forward pass makes for the backward pass alone.
    pub intermediates: Vec<Spec>,
    /// The largest product or reduction in it, for the device's limits.
    pub space: Space,
}

impl Outline {
    pub fn of_one(result: Spec, space: Space) -> Self {
        Self { results: vec![result], intermediates: Vec::new(), space }
    }
}

/// An input as messages describe it.
#[derive(Clone)]
pub struct Named<'a> {
    name: &'static str,
    pub shape: &'a [usize],
    pub dtype: DType,
    device: &'a Device,
}

impl Named<'_> {
    pub fn spec(&self) -> Spec {
        Spec::new(self.shape, self.dtype)
    }

    pub fn last_extent(&self) -> usize {
        self.shape[self.shape.len() - 1]
    }
}

pub fn describe(tensor: &DispatchTensor) -> (Spec, Device) {
    (Spec::of(tensor), Device::new(tensor.device()).without_autodiff())
}

/// The inputs that an op has yet to take. All are on one device, and all plain floats are of the first one's type, but for
/// f32 [parameters](Self::parameter) of half-precision activations.
pub struct Check<'a> {
    operation: &'static str,
    left: &'a [(Spec, Device)],
    first: Option<Named<'a>>,
    served: Result<(), Reason>,
}

impl<'a> Check<'a> {
    /// Has `check` take all of `inputs`. With the outline comes any reason that it gave to leave them to Burn's kernels.
    pub(super) fn all(
        operation: &'static str,
        inputs: &'a [(Spec, Device)],
        check: impl FnOnce(&mut Self) -> Result<Outline, Error>,
    ) -> Result<(Outline, Result<(), Reason>), Error> {
        let mut all = Self { operation, left: inputs, first: None, served: Ok(()) };
        let outline = check(&mut all)?;
        all.shape(all.left.is_empty(), || format!("{} of its inputs are too many", all.left.len()))?;
        Ok((outline, all.served))
    }

    /// Leaves the op to Burn's kernels, for inputs that go together but that no tile kernel takes.
    pub fn decline(&mut self, reason: Reason) {
        self.served = Err(reason);
    }

    /// How many float inputs come next.
    pub fn floats_left(&self) -> usize {
        self.left.iter().take_while(|(spec, _)| spec.is_float()).count()
    }

    /// The next input, a float tensor of any rank.
    pub fn tensor(&mut self, name: &'static str) -> Result<Named<'a>, Error> {
        let tensor = self.float(name, None)?;
        self.of_type(tensor, |first, own| first == own)
    }

    pub fn of_rank(&mut self, rank: usize, name: &'static str) -> Result<Named<'a>, Error> {
        let tensor = self.float(name, Some(rank))?;
        self.of_type(tensor, |first, own| first == own)
    }

    /// The same, or in f32 after a first input in half precision.
    pub fn parameter(&mut self, rank: usize, name: &'static str) -> Result<Named<'a>, Error> {
        let tensor = self.float(name, Some(rank))?;
        self.of_type(tensor, |first, own| common_type(first, own) == Some(first))
    }

    /// The same, where either of the two may be the one in f32.
    pub fn factor(&mut self, rank: usize, name: &'static str) -> Result<Named<'a>, Error> {
        let tensor = self.float(name, Some(rank))?;
        self.of_type(tensor, |first, own| common_type(first, own).is_some())
    }

    /// The next input, a parameter, if a float one is left.
    pub fn optional_vector(&mut self, name: &'static str) -> Result<Option<Named<'a>>, Error> {
        (self.floats_left() > 0).then(|| self.parameter(1, name)).transpose()
    }

    /// Of any float type.
    pub fn float(&mut self, name: &'static str, rank: Option<usize>) -> Result<Named<'a>, Error> {
        let tensor = self.next(name, "a float tensor", |spec| spec.is_float() && !spec.shape.is_empty())?;
        let rank = rank.unwrap_or(tensor.shape.len());
        self.shape(tensor.shape.len() == rank, || format!("{name} is {:?}, not of rank {rank}", tensor.shape))?;
        Ok(tensor)
    }

    fn of_type(&self, tensor: Named<'a>, agrees: impl Fn(DType, DType) -> bool) -> Result<Named<'a>, Error> {
        let first = self.first.as_ref().unwrap_or(&tensor);
        let differ = first.dtype.is_float() && tensor.dtype.is_float() && !agrees(first.dtype, tensor.dtype);
        self.require(!differ, "the types differ", first, &tensor)?;
        Ok(tensor)
    }

    pub fn indices(&mut self, name: &'static str) -> Result<Named<'a>, Error> {
        self.next(name, "a vector of i32", |spec| spec.dtype == DType::I32 && spec.shape.len() == 1)
    }

    pub fn indices_of_rank(&mut self, rank: usize, name: &'static str) -> Result<Named<'a>, Error> {
        self.next(name, &format!("a tensor of i32 of rank {rank}"), |spec| {
            spec.dtype == DType::I32 && spec.shape.len() == rank
        })
    }

    pub fn mask(&mut self, name: &'static str) -> Result<Named<'a>, Error> {
        self.next(name, "a boolean tensor", |spec| matches!(spec.dtype, DType::Bool(_)))
    }

    fn next(&mut self, name: &'static str, kind: &str, is_kind: impl Fn(&Spec) -> bool) -> Result<Named<'a>, Error> {
        let ((spec, device), rest) =
            self.left.split_first().ok_or_else(|| self.bad_shape(format!("{name} is missing")))?;
        self.shape(is_kind(spec), || format!("{name} is {:?} {}, not {kind}", spec.shape, spec.dtype.name()))?;
        self.left = rest;
        let named = Named { name, shape: &spec.shape, dtype: spec.dtype, device };
        let first = self.first.get_or_insert_with(|| named.clone()).clone();
        self.require(first.device == device, "the devices differ", &first, &named)?;
        Ok(named)
    }

    pub fn require(
        &self,
        holds: bool,
        cause: &'static str,
        first: &Named<'_>,
        second: &Named<'_>,
    ) -> Result<(), Error> {
        if holds { Ok(()) } else { Err(self.mismatch(cause, first, second)) }
    }

    pub fn mismatch(&self, cause: &'static str, first: &Named<'_>, second: &Named<'_>) -> Error {
        let describe = |Named { name, shape, dtype, device }: &Named<'_>| {
            format!("{name} is {shape:?} {} on {device:?}", dtype.name())
        };
        Error::Operands { operation: self.operation, cause, first: describe(first), second: describe(second) }
    }

    pub fn shape(&self, holds: bool, cause: impl FnOnce() -> String) -> Result<(), Error> {
        if holds { Ok(()) } else { Err(self.bad_shape(cause())) }
    }

    pub fn bad_shape(&self, cause: String) -> Error {
        Error::Shape { operation: self.operation, cause }
    }

    pub fn option(&self, holds: bool, cause: impl FnOnce() -> String) -> Result<(), Error> {
        if holds { Ok(()) } else { Err(Error::Option { operation: self.operation, cause: cause() }) }
    }
}

/// The space of a reduction along one dimension that gives a result for each term. `n` counts its rows.
pub fn swept(shape: &[usize], dim: usize) -> Space {
    let others = shape.iter().enumerate().filter(|(other, _)| *other != dim);
    let rows = others.fold(1, |rows: usize, (_, extent)| rows.saturating_mul(*extent));
    Space { batch: 1, m: shape[dim], n: rows, k: shape[dim] }
}
