//! Burn's tensors as the kernels' problems: what the two doors share.

pub mod convolution;
pub mod custom;
pub mod layout;
pub mod linear;
pub mod loss;
mod matmul;
pub mod norm;
pub mod packing;
mod reduce;
mod rows;
pub mod softmax;

use std::borrow::Cow;
use std::sync::Arc;

use burn::backend::{DType, Shape};
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::BufferArg;
use cubecl::server::Handle;
pub use matmul::{Choice, Matmul};
pub use reduce::{Reduce, bias_gradient};

use crate::Config;
use crate::kernels::matmul::Strided;
use crate::report::{Route, Subject, record};
use crate::tile::{Element, Plan, Refusal, Rows};
use crate::tune::{Declined, Rival, Tunable, Tuner};

/// The tile kernels' type for operands of these types, or why they have none.
pub fn element(lhs: DType, rhs: DType) -> Result<Element, &'static str> {
    match (lhs, rhs) {
        (DType::F32, DType::F32) => Ok(Element::F32),
        (DType::F16, DType::F16) => Ok(Element::F16),
        (DType::BF16, DType::BF16) => Ok(Element::Bf16),
        (DType::QFloat(_), _) | (_, DType::QFloat(_)) => Err("an operand is quantized"),
        _ if !lhs.is_float() => Err("the operands are integers"),
        _ if lhs != rhs => Err("the operands differ in type"),
        _ => Err("tile kernels take f32, f16 and bf16"),
    }
}

/// The type of a tensor that is known to have one that tile kernels take.
fn checked_element(tensor: &CubeTensor) -> Element {
    element(tensor.dtype, tensor.dtype).expect("callers check the type")
}

/// Reports an operation that never reached planning.
pub fn record_unplanned(
    device: &Arc<str>,
    operation: &str,
    dtype: DType,
    shapes: &[&[usize]],
    reason: impl Into<Cow<'static, str>>,
) {
    let shapes: Vec<String> = shapes.iter().map(|shape| format!("{shape:?}")).collect();
    let problem = format!("{operation} {} {}", dtype.name(), shapes.join(" @ "));
    record(device, Subject::Described(problem.into()), Route::Burn(reason.into()));
}

fn strided(tensor: &CubeTensor) -> Strided<'_> {
    Strided::new(&tensor.handle, &tensor.meta)
}

/// Runs `problem` through the tuner into a new dense buffer, which `launch` fills from `inputs`.
fn compute<T: Tunable>(
    tuner: &Tuner,
    problem: &T,
    inputs: &[&CubeTensor],
    rival: Option<Rival<'_>>,
    launch: impl Fn(Plan, &Rows) -> Result<(), Refusal>,
) -> Result<Handle, Declined> {
    tuner.run(problem, Config::active()?, rival, |attempt| {
        attempt.reads(inputs.iter().map(|it| &it.handle));
        let ([rows, columns], element) = problem.result();
        let result = Rows::dense(&tuner.client, rows, columns, element);
        launch(attempt.plan, &result)?;
        attempt.wrote([&result.buffer])?;
        Ok(result.buffer)
    })
}

/// A row-major tensor over `buffer`, on the device of `like`.
fn dense_tensor(like: &CubeTensor, shape: impl Into<Shape>, buffer: Handle, dtype: DType) -> CubeTensor {
    CubeTensor::new_contiguous(like.client.clone(), like.device.clone(), shape.into(), buffer, dtype)
}

/// The elements of a tensor that is known to be dense.
fn whole_buffer(tensor: &CubeTensor) -> BufferArg {
    // SAFETY: the length is the buffer's own.
    unsafe {
        BufferArg::from_raw_parts(tensor.handle.clone(), tensor.handle.size_in_used() as usize / tensor.dtype.size())
    }
}
