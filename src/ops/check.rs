//! What the custom ops verify on the caller's thread, before anything is queued.

use std::sync::Arc;

use burn::tensor::kind::Basic;
use burn::tensor::{DType, Device, Tensor};

use crate::bridge::{element, record_unplanned};
use crate::kernels::matmul::{result_shape, result_space};
use crate::tile::{Element, Space};
use crate::tune::Tuner;
use crate::{Config, Error, Mode};

/// An operand as messages describe it.
pub struct Named {
    name: &'static str,
    pub shape: Vec<usize>,
    dtype: DType,
    device: Device,
}

pub fn named<const D: usize, K: Basic>(name: &'static str, tensor: &Tensor<D, K>) -> Named {
    Named { name, shape: tensor.dims().to_vec(), dtype: tensor.dtype(), device: tensor.device() }
}

/// Where tile kernels run.
pub enum Place {
    Here(Arc<Tuner>),
    #[cfg(feature = "remote")]
    Server,
}

impl Place {
    /// Plans and users' kernels do not travel.
    pub fn here(self) -> Result<Arc<Tuner>, &'static str> {
        match self {
            Self::Here(tuner) => Ok(tuner),
            #[cfg(feature = "remote")]
            Self::Server => Err("the device is remote"),
        }
    }
}

/// The tile kernels' place and type, or why Burn's kernels must run.
pub type Served = Result<(Place, Element), &'static str>;

/// The checks of the function with this name.
#[derive(Clone, Copy)]
pub struct Check(pub &'static str);

impl Check {
    pub fn require(self, holds: bool, cause: &'static str, first: &Named, second: &Named) -> Result<(), Error> {
        if holds { Ok(()) } else { Err(self.mismatch(cause, first, second)) }
    }

    pub fn mismatch(self, cause: &'static str, first: &Named, second: &Named) -> Error {
        let describe = |Named { name, shape, dtype, device }: &Named| {
            format!("{name} is {shape:?} {} on {:?}", dtype.name(), device.clone().without_autodiff())
        };
        Error::Operands { operation: self.0, cause, first: describe(first), second: describe(second) }
    }

    /// Two operands are on one device and, if both are plain floats, of one type.
    pub fn alike(self, first: &Named, second: &Named) -> Result<(), Error> {
        self.require(first.device == second.device, "the devices differ", first, second)?;
        let differ = first.dtype != second.dtype && first.dtype.is_float() && second.dtype.is_float();
        self.require(!differ, "the types differ", first, second)
    }

    /// The shape of a product whose operands go together, and where it runs.
    pub fn product(self, lhs: &Named, rhs: &Named) -> Result<(Vec<usize>, Served), Error> {
        self.alike(lhs, rhs)?;
        let shape = result_shape(&lhs.shape, &rhs.shape).map_err(|cause| self.mismatch(cause, lhs, rhs))?;
        let served = served([lhs, rhs], result_space(&shape, lhs.shape[shape.len() - 1]))?;
        Ok((shape, served))
    }

    /// Whether tile kernels serve these float operands over `space`. If not, the report says why.
    pub fn serves<'a>(
        self,
        operands: impl IntoIterator<Item = &'a Named> + Clone,
        space: Space,
    ) -> Result<bool, Error> {
        let served = served(operands.clone(), space)?;
        if let Err(reason) = served {
            self.leave_to_burn(operands.into_iter().take(1), reason);
        }
        Ok(served.is_ok())
    }

    /// Like [`Self::serves`], for a kernel that only this process has.
    pub fn serves_here(self, operands: &[Named], space: Space) -> Result<bool, Error> {
        let tuner = served(operands, space)?.and_then(|(place, _)| place.here());
        Ok(tuner.inspect_err(|reason| self.leave_to_burn(&operands[..1], reason)).is_ok())
    }

    pub fn leave_to_burn<'a>(self, operands: impl IntoIterator<Item = &'a Named>, reason: &'static str) {
        let operands: Vec<&Named> = operands.into_iter().collect();
        let shapes: Vec<&[usize]> = operands.iter().map(|it| &it.shape[..]).collect();
        let device = format!("{:?}", operands[0].device.clone().without_autodiff());
        record_unplanned(&device.into(), self.0, operands[0].dtype, &shapes, reason);
    }
}

/// Reports that `operation` runs on Burn's kernels.
pub fn leave_to_burn<const D: usize>(operation: &'static str, input: &Tensor<D>, reason: &'static str) {
    Check(operation).leave_to_burn([&named("input", input)], reason);
}

/// The space of a fold along one dimension that gives a result for each term. `n` counts its rows.
pub fn swept(shape: &[usize], dim: usize) -> Space {
    let others = shape.iter().enumerate().filter(|(other, _)| *other != dim);
    Space { batch: 1, m: shape[dim], n: others.map(|(_, extent)| extent).product(), k: shape[dim] }
}

/// The panic of the functions that do not return their error.
#[track_caller]
pub fn or_panic<T>(result: Result<T, Error>) -> T {
    match result {
        Ok(value) => value,
        Err(error) => panic!("{error}"),
    }
}

fn served<'a>(operands: impl IntoIterator<Item = &'a Named>, space: Space) -> Result<Served, Error> {
    let mut operands = operands.into_iter();
    let first = operands.next().expect("an operation has an operand");
    let served = match Config::active()?.mode {
        Mode::Off => Err("burn-tile is off"),
        _ => place(first.device.clone()).and_then(|place| {
            operands.try_for_each(|other| element(first.dtype, other.dtype).map(drop))?;
            Ok((place, element(first.dtype, first.dtype)?))
        }),
    };
    if let Ok((Place::Here(tuner), element)) = &served {
        let device = || tuner.name.to_string();
        if !tuner.hardware.elements.contains(element) {
            return Err(Error::UnsupportedDtype { dtype: first.dtype.name(), device: device() });
        }
        tuner
            .hardware
            .check_space(&space, *element)
            .map_err(|refusal| Error::TooLarge { device: device(), refusal })?;
    }
    Ok(served)
}

fn place(device: Device) -> Result<Place, &'static str> {
    match device.without_autodiff().as_dispatch() {
        #[cfg(any(feature = "wgpu", feature = "cuda", feature = "rocm"))]
        burn::backend::DispatchDevice::Cube(device) => Ok(Place::Here(Tuner::of(&device.client()))),
        #[cfg(feature = "remote")]
        burn::backend::DispatchDevice::Remote(device) => {
            super::remote::is_attached(device).then_some(Place::Server).ok_or("the remote device is not attached")
        }
        // Which other backends exist depends on the features that the program gives Burn.
        #[allow(unreachable_patterns)]
        _ => Err("this backend is not one of burn-tile's features"),
    }
}
