use std::sync::Arc;

use burn::backend::Dispatch;
use burn::tensor::Tensor;

use super::backend::TileOps;
use super::check::{Check, Served, named, or_panic};
use crate::kernels::matmul::result_space;
use crate::tile::Element;
use crate::tune::{Candidate, Tuner};
use crate::{Error, Plan};

/// `lhs @ rhs` over the last two dimensions, on a tile kernel. Leading dimensions broadcast.
///
/// ```
/// use burn::prelude::*;
///
/// let device = Device::default().autodiff();
/// let x = Tensor::<2>::ones([4, 1000], &device);
/// let w = Tensor::<2>::ones([1000, 3], &device).require_grad();
/// let grads = burn_tile::ops::matmul(x, w.clone()).sum().backward();
/// assert_eq!(w.grad(&grads).unwrap().max().into_scalar::<f32>(), 4.0);
/// ```
///
/// # Panics
/// Where [`try_matmul`] gives an error.
#[track_caller]
pub fn matmul<const D: usize>(lhs: Tensor<D>, rhs: Tensor<D>) -> Tensor<D> {
    or_panic(try_matmul(lhs, rhs))
}

/// [`matmul`], with an error in place of a panic.
///
/// # Errors
/// [`Error::Operands`] if the shapes, types or devices do not go together,
/// [`Error::UnsupportedDtype`] if the device lacks the type, [`Error::TooLarge`] past its limits,
/// and [`Error::UnknownSetting`] for a bad environment variable.
pub fn try_matmul<const D: usize>(lhs: Tensor<D>, rhs: Tensor<D>) -> Result<Tensor<D>, Error> {
    let (check, operands) = (Check("matmul"), [named("lhs", &lhs), named("rhs", &rhs)]);
    if let Err(reason) = check.product(&operands[0], &operands[1])?.1 {
        check.leave_to_burn(&operands, reason);
        return Ok(lhs.matmul(rhs));
    }
    Ok(Tensor::from_dispatch(Dispatch::tile_matmul(lhs.into_dispatch(), rhs.into_dispatch(), None)))
}

/// [`matmul`] with a pinned plan, whatever the tuner or the determinism mode would choose. The
/// backward pass is tuned as usual.
///
/// ```
/// use burn::prelude::*;
///
/// let x = Tensor::<2>::ones([8, 4096], &Device::default());
/// let plan = "m1x1x8 n1x8x1 k1x1x4 v4 fma direct workspace:16".parse()?;
/// let gram = burn_tile::ops::matmul_with(x.clone(), x.transpose(), plan)?;
/// assert_eq!(gram.min().into_scalar::<f32>(), 4096.0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Errors
/// Those of [`try_matmul`]; [`Error::Plan`], which names the limit, if the device cannot run the
/// plan; and [`Error::NotServed`] where no tile kernel can run.
pub fn matmul_with<const D: usize>(lhs: Tensor<D>, rhs: Tensor<D>, plan: Plan) -> Result<Tensor<D>, Error> {
    let (shape, served) = Check("matmul_with").product(&named("lhs", &lhs), &named("rhs", &rhs))?;
    let (tuner, element) = here(served)?;
    plan.check(&result_space(&shape, lhs.dims()[D - 1]), element, &tuner.hardware).map_err(|refusal| Error::Plan {
        plan: Box::new(plan),
        device: tuner.name.to_string(),
        refusal,
    })?;
    Ok(Tensor::from_dispatch(Dispatch::tile_matmul(lhs.into_dispatch(), rhs.into_dispatch(), Some(plan))))
}

/// `target + lhs @ rhs`, in `target`'s own memory if nothing else holds it.
///
/// # Errors
/// Those of [`try_matmul`], and [`Error::Operands`] if `target` is not shaped like the product.
pub fn matmul_accumulate<const D: usize>(
    target: Tensor<D>,
    lhs: Tensor<D>,
    rhs: Tensor<D>,
) -> Result<Tensor<D>, Error> {
    let check = Check("matmul_accumulate");
    let [sum, left, right] = [named("target", &target), named("lhs", &lhs), named("rhs", &rhs)];
    let (shape, served) = check.product(&left, &right)?;
    check.alike(&sum, &left)?;
    let factor = if shape[D - 1] == sum.shape[D - 1] { &left } else { &right };
    check.require(shape == sum.shape, "the target is not shaped like the product", &sum, factor)?;
    Ok(match served {
        Ok(_) if target.dtype() == lhs.dtype() => {
            let [target, lhs, rhs] = [target, lhs, rhs].map(Tensor::into_dispatch);
            Tensor::from_dispatch(Dispatch::tile_matmul_accumulate(target, lhs, rhs))
        }
        _ => target + try_matmul(lhs, rhs)?,
    })
}

/// Every plan that the tuner could choose for `lhs @ rhs`, in the cost model's order.
///
/// It runs the queued operations that make the operands, since plans depend on their strides.
///
/// # Errors
/// Those of [`try_matmul`], and [`Error::NotServed`] where no tile kernel can run.
pub fn matmul_plans<const D: usize>(lhs: &Tensor<D>, rhs: &Tensor<D>) -> Result<Vec<Candidate>, Error> {
    let (_, served) = Check("matmul_plans").product(&named("lhs", lhs), &named("rhs", rhs))?;
    let (tuner, _) = here(served)?;
    let [lhs, rhs] = [resolve(lhs)?, resolve(rhs)?];
    let matmul =
        crate::bridge::Matmul::new(&tuner, &lhs, &rhs).map_err(|declined| Error::NotServed(declined.0.into()))?;
    Ok(tuner.candidates(&matmul.product, crate::Config::active()?))
}

fn here(served: Served) -> Result<(Arc<Tuner>, Element), Error> {
    served.and_then(|(place, element)| Ok((place.here()?, element))).map_err(|reason| Error::NotServed(reason.into()))
}

fn resolve<const D: usize>(tensor: &Tensor<D>) -> Result<burn_cubecl::tensor::CubeTensor, Error> {
    match tensor.clone().without_autodiff().into_dispatch().kind {
        #[cfg(any(feature = "wgpu", feature = "cuda", feature = "rocm"))]
        burn::backend::DispatchTensorKind::Cube(tensor) => {
            let tensor = tensor.float();
            Ok(tensor.client.clone().resolve_tensor_float::<burn_cubecl::CubeBackend>(tensor))
        }
        _ => Err(Error::NotServed("the tensor is not on a CubeCL device".into())),
    }
}
