use burn::backend::ops::{FloatTensorOps, QTensorOps};
use burn::backend::{DType, Dispatch, DispatchTensor, TensorMetadata};
use burn::tensor::Tensor;
use burn_autodiff::ops::broadcast_shape;
use burn_cubecl::CubeBackend;
use burn_cubecl::tensor::CubeTensor;
use serde::{Deserialize, Serialize};

use super::dispatch::{
    Call, Check, Gradients, Named, OnKernels, Op, Outline, Saved, Slot, Spec, or_panic, run_unchecked,
};
use crate::bridge::layout::{compact, dense, readable};
use crate::bridge::quantized::dequantized;
use crate::bridge::{self, Choice, common_type};
use crate::kernels::matmul::{ProductFamily, result_shape, result_space};
use crate::tune::{Candidate, Tuner};
use crate::{Config, Error, Plan, Reason};

/// `lhs @ rhs` over the last two dimensions, on a tile kernel. Leading dimensions broadcast.
///
/// If one operand is f32 and the other f16 or bf16, it is multiplied in that type, which the result has too.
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
    Ok(Call::new(PRODUCT, [lhs, rhs].map(Tensor::into_dispatch))?.result())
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
    refuse_codes(&rhs)?;
    let call = Call::new(Matmul { plan: Some(plan), ..PRODUCT }, [lhs, rhs].map(Tensor::into_dispatch))?;
    let (tuner, element) = call.here()?;
    let refused = |refusal| Error::Plan { plan: Box::new(plan), device: tuner.name.to_string(), refusal };
    plan.check(&call.space(), element, &tuner.hardware).map_err(refused)?;
    tuner.vet(&ProductFamily::AnyLoad, &plan, element).map_err(refused)?;
    Ok(call.result())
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
    Ok(Call::new(Accumulate {}, [lhs, rhs, target].map(Tensor::into_dispatch))?.result())
}

/// Every plan that the tuner could choose for `lhs @ rhs`, in the cost model's order.
///
/// It runs the queued operations that make the operands, since plans depend on their strides.
///
/// # Errors
/// Those of [`try_matmul`], and [`Error::NotServed`] where no tile kernel can run.
pub fn matmul_plans<const D: usize>(lhs: &Tensor<D>, rhs: &Tensor<D>) -> Result<Vec<Candidate>, Error> {
    refuse_codes(rhs)?;
    let call = Call::new(PRODUCT, [lhs, rhs].map(|it| it.clone().into_dispatch()))?;
    let ((tuner, _), [lhs, rhs]) = (call.here()?, [resolve(lhs)?, resolve(rhs)?]);
    let matmul = bridge::Matmul::new(tuner, &lhs, &rhs).map_err(|reason| Error::NotServed(reason.to_string()))?;
    Ok(tuner.candidates(&matmul.product, Config::active()?))
}

fn resolve<const D: usize>(tensor: &Tensor<D>) -> Result<CubeTensor, Error> {
    match tensor.clone().without_autodiff().into_dispatch().kind {
        #[cfg(any(feature = "wgpu", feature = "cuda", feature = "rocm"))]
        burn::backend::DispatchTensorKind::Cube(tensor) => {
            let tensor = tensor.float();
            Ok(tensor.client.clone().resolve_tensor_float::<CubeBackend>(tensor))
        }
        _ => Err(Error::NotServed("the tensor is not on a CubeCL device".into())),
    }
}

/// Takes the two operands.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "op")]
pub(super) struct Matmul {
    #[serde(skip)]
    plan: Option<Plan>,
    /// As the gradient of an f32 factor does, whatever its own factors are.
    #[serde(default)]
    gives_f32: bool,
}

impl Op for Matmul {
    fn name(&self) -> &'static str {
        if self.plan.is_some() { "matmul_with" } else { "matmul" }
    }

    fn check(&self, inputs: &mut Check<'_>) -> Result<Outline, Error> {
        let (mut outline, _) = check_product(inputs)?;
        if self.gives_f32 {
            outline.results[0].dtype = DType::F32;
        }
        Ok(outline)
    }

    fn forward(&self, tuner: &Tuner, inputs: Vec<CubeTensor>, _: bool) -> Result<Vec<CubeTensor>, Reason> {
        let (lhs, rhs, choice) = (&inputs[0], &inputs[1], self.plan.map_or(Choice::Tile, Choice::Pinned));
        let dtype = if self.gives_f32 { DType::F32 } else { common_type(lhs.dtype, rhs.dtype).unwrap_or(lhs.dtype) };
        let product = bridge::Matmul::new(tuner, lhs, rhs).and_then(|it| it.giving(dtype)?.compute(choice));
        Ok(vec![product.unwrap_or_else(|_| on_burns_kernel(lhs, rhs, dtype))])
    }

    fn compose<const D: usize>(&self, mut inputs: Vec<DispatchTensor>) -> Vec<DispatchTensor> {
        let [lhs, rhs] = [inputs.remove(0), inputs.remove(0)].map(Tensor::<D>::from_dispatch);
        vec![lhs.matmul(rhs).into_dispatch()]
    }

    fn saves(&self, slot: Slot, wanted: &[bool]) -> bool {
        matches!(slot, Slot::Input(nth @ (0 | 1)) if wanted[1 - nth])
    }

    /// Each gradient is a product in the queue, so a fuser can take its sum over a broadcast batch, and what follows.
    fn backward(&self, saved: Saved<DispatchTensor>, _: OnKernels<'_>) -> Gradients<DispatchTensor> {
        let Saved { specs, inputs, mut upstream, .. } = saved;
        let (upstream, mut saved) = (upstream.remove(0).expect("the product has a gradient"), inputs.into_iter());
        let [lhs, rhs] = [saved.next(), saved.next()].map(|it| it.flatten().map(transposed));
        let gradient = |nth: usize, factors| {
            let product = Self { gives_f32: specs[nth].dtype == DType::F32, ..PRODUCT };
            broadcast_shape::<Dispatch>(run_unchecked(product, factors), &specs[nth].shape.clone().into())
        };
        vec![rhs.map(|rhs| gradient(0, vec![upstream.clone(), rhs])), lhs.map(|lhs| gradient(1, vec![lhs, upstream]))]
    }

    fn reads_tiles(&self, _: usize) -> bool {
        true
    }

    fn reads_codes(&self, input: usize) -> bool {
        input == 1
    }

    fn queue_name(&self) -> String {
        Choice::operation_id(self.plan)
    }
}

/// Takes the two operands, and the target that their product is added to.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "op")]
pub(super) struct Accumulate {}

const PRODUCT: Matmul = Matmul { plan: None, gives_f32: false };

impl Op for Accumulate {
    fn name(&self) -> &'static str {
        "matmul_accumulate"
    }

    fn check(&self, inputs: &mut Check<'_>) -> Result<Outline, Error> {
        let ((outline, [lhs, rhs]), target) = (check_product(inputs)?, inputs.float("target", None)?);
        inputs.require(
            target.dtype == outline.results[0].dtype || !lhs.dtype.is_float(),
            "the types differ",
            &lhs,
            &target,
        )?;
        let factor = if target.last_extent() == rhs.last_extent() { &lhs } else { &rhs };
        let fits = target.shape == outline.results[0].shape;
        inputs.require(fits, "the target is not shaped like the product", &target, factor)?;
        Ok(outline)
    }

    fn forward(&self, tuner: &Tuner, mut inputs: Vec<CubeTensor>, _: bool) -> Result<Vec<CubeTensor>, Reason> {
        let target = dense(inputs.remove(2));
        let (target, lhs, rhs) =
            (if target.handle.can_mut() { target } else { compact(&target, 1) }, &inputs[0], &inputs[1]);
        Ok(vec![match bridge::Matmul::new(tuner, lhs, rhs).and_then(|it| it.add_to(&target)) {
            Ok(()) => target,
            Err(_) => CubeBackend::float_add(target.clone(), on_burns_kernel(lhs, rhs, target.dtype)),
        }])
    }

    fn compose<const D: usize>(&self, mut inputs: Vec<DispatchTensor>) -> Vec<DispatchTensor> {
        let [target, product] =
            [inputs.remove(2), PRODUCT.compose::<D>(inputs).remove(0)].map(Tensor::<D>::from_dispatch);
        vec![(target + product).into_dispatch()]
    }

    fn saves(&self, slot: Slot, wanted: &[bool]) -> bool {
        PRODUCT.saves(slot, wanted)
    }

    fn backward(&self, saved: Saved<DispatchTensor>, on_kernels: OnKernels<'_>) -> Gradients<DispatchTensor> {
        let for_target = saved.upstream[0].clone().filter(|_| saved.wanted[2]);
        PRODUCT.backward(saved, on_kernels).into_iter().chain([for_target]).collect()
    }

    fn reads_codes(&self, input: usize) -> bool {
        input == 1
    }

    fn reads_tiles(&self, input: usize) -> bool {
        input < 2
    }
}

fn transposed(tensor: DispatchTensor) -> DispatchTensor {
    if tensor.dtype().is_float() { Dispatch::float_transpose(tensor) } else { Dispatch::q_transpose(tensor) }
}

/// A plan for floats may not suit codes.
fn refuse_codes<const D: usize>(rhs: &Tensor<D>) -> Result<(), Error> {
    rhs.dtype().is_float().then_some(()).ok_or_else(|| Error::NotServed(Reason::Quantized.to_string()))
}

fn check_product<'a>(inputs: &mut Check<'a>) -> Result<(Outline, [Named<'a>; 2]), Error> {
    let lhs = inputs.tensor("lhs")?;
    let rhs = inputs.factor(lhs.shape.len(), "rhs")?;
    let shape = result_shape(lhs.shape, rhs.shape).map_err(|cause| inputs.mismatch(cause, &lhs, &rhs))?;
    let space = result_space(&shape, lhs.last_extent());
    Ok((Outline::of_one(Spec::new(shape, common_type(lhs.dtype, rhs.dtype).unwrap_or(lhs.dtype)), space), [lhs, rhs]))
}

/// Mixed precision runs in f32.
fn on_burns_kernel(lhs: &CubeTensor, rhs: &CubeTensor, result: DType) -> CubeTensor {
    let factors = [lhs.clone(), dequantized(rhs.clone(), lhs.dtype)].map(readable);
    let common = if factors.iter().all(|it| it.dtype == result) { result } else { DType::F32 };
    let [lhs, rhs] = factors.map(|it| CubeBackend::float_cast(it, common.into()));
    CubeBackend::float_cast(CubeBackend::float_matmul(lhs, rhs), result.into())
}
