//! What the custom ops verify on the caller's thread, before anything is queued.

use std::sync::Arc;

use burn::tensor::{Device, Tensor};

use crate::bridge::element;
use crate::kernels::matmul::{result_shape, result_space};
use crate::tile::Element;
use crate::tune::Tuner;
use crate::{Config, Error, Mode};

/// An operand and its name in messages.
pub type Named<'a, const D: usize> = (&'static str, &'a Tensor<D>);

pub fn mismatch<const D: usize>(
    operation: &'static str,
    cause: &'static str,
    first: Named<'_, D>,
    second: Named<'_, D>,
) -> Error {
    let describe = |(name, tensor): Named<'_, D>| {
        format!("{name} is {:?} {} on {:?}", tensor.dims(), tensor.dtype().name(), tensor.device().without_autodiff())
    };
    Error::Operands { operation, cause, first: describe(first), second: describe(second) }
}

/// Two operands are on one device and, unless one is quantized, of one type.
pub fn alike<const D: usize>(operation: &'static str, first: Named<'_, D>, second: Named<'_, D>) -> Result<(), Error> {
    let types = [first.1.dtype(), second.1.dtype()];
    if first.1.device() != second.1.device() {
        Err(mismatch(operation, "the devices differ", first, second))
    } else if types[0] != types[1] && types.iter().all(|it| it.is_float()) {
        Err(mismatch(operation, "the types differ", first, second))
    } else {
        Ok(())
    }
}

/// A product whose operands go together.
pub struct Checked {
    pub shape: Vec<usize>,
    /// The tile kernels' device and type, or why Burn's kernel must run.
    pub served: Result<(Arc<Tuner>, Element), &'static str>,
}

pub fn product<const D: usize>(operation: &'static str, lhs: &Tensor<D>, rhs: &Tensor<D>) -> Result<Checked, Error> {
    let (left, right) = (("lhs", lhs), ("rhs", rhs));
    alike(operation, left, right)?;
    let shape = result_shape(&lhs.dims(), &rhs.dims()).map_err(|cause| mismatch(operation, cause, left, right))?;
    let served = match Config::active()?.mode {
        Mode::Off => Err("burn-tile is off"),
        _ => tuner(lhs.device()).and_then(|tuner| Ok((tuner, element(lhs.dtype(), rhs.dtype())?))),
    };
    if let Ok((tuner, element)) = &served {
        let device = || tuner.name.to_string();
        if !tuner.hardware.elements.contains(element) {
            return Err(Error::UnsupportedDtype { dtype: lhs.dtype().name(), device: device() });
        }
        let fits = tuner.hardware.check_space(&result_space(&shape, lhs.dims()[D - 1]), *element);
        fits.map_err(|refusal| Error::TooLarge { device: device(), refusal })?;
    }
    Ok(Checked { shape, served })
}

fn tuner(device: Device) -> Result<Arc<Tuner>, &'static str> {
    match device.without_autodiff().as_dispatch() {
        #[cfg(any(feature = "wgpu", feature = "cuda", feature = "rocm"))]
        burn::backend::DispatchDevice::Cube(device) => Ok(Tuner::of(&device.client())),
        // Which other backends exist depends on the features that the program gives Burn.
        #[allow(unreachable_patterns)]
        _ => Err("this backend is not one of burn-tile's features"),
    }
}
