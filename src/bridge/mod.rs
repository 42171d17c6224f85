//! Turns Burn's tensors into kernel problems, for both the drop-in and the custom ops.

pub mod attention;
pub mod cells;
pub mod convolution;
pub mod element_wise;
pub mod experts;
pub mod formula;
pub mod group;
pub mod grouped;
pub mod growing;
pub mod layout;
pub mod linear;
pub mod loss;
mod matmul;
pub mod max_pool;
pub mod norm;
pub mod packing;
pub mod quantized;
mod reduce;
pub mod resizing;
pub mod rows;
pub mod scatter;
pub mod top_k;

use std::sync::Arc;

use burn::backend::cubecl::dtype_to_storage_type;
use burn::backend::{DType, Shape};
use burn_cubecl::tensor::CubeTensor;
use cubecl::ir::{ElemType, UIntKind};
use cubecl::prelude::{BufferArg, Client};
use cubecl::server::Handle;
pub use matmul::{Choice, Matmul, UnboundMatmul};
pub use reduce::{Reduce, bias_gradient};

use crate::kernels::CHECKED;
use crate::kernels::matmul::Strided;
use crate::report::{Route, Subject, record};
use crate::tile::{Element, Plan, Refusal, Rows, is_same_memory, whole};
use crate::tune::{Rival, Tunable, Tuner};
use crate::{Config, Reason};

/// A device's tuner, for either door.
pub fn open(client: &Client) -> Arc<Tuner> {
    let tuner = Tuner::of(client);
    if let Ok(config) = Config::active() {
        tuner.settle_checks(&CHECKED, config);
    }
    tuner
}

/// The tile kernels' type for operands of these types, or why they have none.
pub fn element(lhs: DType, rhs: DType) -> Result<Element, Reason> {
    match (lhs, rhs) {
        (DType::F32, DType::F32) => Ok(Element::F32),
        (DType::F16, DType::F16) => Ok(Element::F16),
        (DType::BF16, DType::BF16) => Ok(Element::Bf16),
        (DType::QFloat(_), _) | (_, DType::QFloat(_)) => Err(Reason::Quantized),
        _ if !lhs.is_float() => Err(Reason::Integers),
        _ if lhs != rhs => Err(Reason::MixedTypes),
        _ => Err(Reason::OtherFloat),
    }
}

pub fn dtype(element: Element) -> DType {
    match element {
        Element::F32 => DType::F32,
        Element::F16 => DType::F16,
        Element::Bf16 => DType::BF16,
    }
}

/// The type that two operands are multiplied in: their own, or under mixed precision the one that is not f32.
pub fn common_type(lhs: DType, rhs: DType) -> Option<DType> {
    match (lhs, rhs) {
        (half @ (DType::F16 | DType::BF16), DType::F32) | (DType::F32, half @ (DType::F16 | DType::BF16)) => Some(half),
        _ => (lhs == rhs).then_some(lhs),
    }
}

/// The type that tile kernels multiply operands of these types in, or why they do not.
pub fn mixed_element(lhs: DType, rhs: DType) -> Result<Element, Reason> {
    common_type(lhs, rhs).map_or_else(|| element(lhs, rhs), |it| element(it, it))
}

/// The type of a tensor that is known to have one that tile kernels take.
pub fn checked_element(tensor: &CubeTensor) -> Element {
    element(tensor.dtype, tensor.dtype).expect("callers check the type")
}

/// The unsigned type that a mask of this type is stored in, if it is a mask's.
pub fn flag_type(dtype: DType) -> Option<ElemType> {
    dtype.is_bool().then(|| ElemType::UInt(if dtype.size() == 1 { UIntKind::U8 } else { UIntKind::U32 }))
}

/// Reports an operation that never reached planning.
pub fn record_unplanned(device: &Arc<str>, operation: &'static str, dtype: DType, shapes: &[&[usize]], reason: Reason) {
    let subject = Subject::Unplanned(operation, dtype.name(), shapes.iter().map(|shape| shape.to_vec()).collect());
    record(device, subject, Route::Burn(reason));
}

pub fn strided(tensor: &CubeTensor) -> Strided<'_> {
    Strided::new(&tensor.handle, &tensor.meta)
}

/// Runs `problem` through the tuner into a new dense buffer, which `launch` fills from `inputs`.
pub fn compute(
    tuner: &Tuner,
    problem: &dyn Tunable,
    inputs: &[&Handle],
    rival: Option<Rival<'_>>,
    launch: impl Fn(Plan, &Rows) -> Result<(), Refusal>,
) -> Result<Handle, Reason> {
    tuner.run(problem, Config::active()?, rival, |attempt| {
        attempt.reads(inputs.iter().copied());
        let ([rows, columns], element) = problem.result();
        let result = tuner.rows(rows, columns, element);
        launch(attempt.plan, &result)?;
        attempt.wrote([&result.buffer])?;
        Ok(result.buffer)
    })
}

/// A tensor from another thread has a new id at each use, and so has each view.
pub fn is_same_tensor(first: &CubeTensor, other: &CubeTensor) -> bool {
    is_same_memory(&first.handle, &other.handle) && first.meta == other.meta && first.dtype == other.dtype
}

/// A row-major tensor over `buffer`, on the device of `like`.
pub fn dense_tensor(like: &CubeTensor, shape: impl Into<Shape>, buffer: Handle, dtype: DType) -> CubeTensor {
    CubeTensor::new_contiguous(like.client.clone(), like.device.clone(), shape.into(), buffer, dtype)
}

/// A row-major tensor that nothing has written yet, on the device of `like`.
pub fn new_like(like: &CubeTensor, shape: &[usize], dtype: DType) -> CubeTensor {
    let bytes = shape.iter().fold(dtype.size(), |all, it| all.saturating_mul(*it));
    dense_tensor(like, shape.to_vec(), like.client.empty(bytes.max(1).saturating_add(15) / 16 * 16), dtype)
}

/// A bias as one dense row.
fn bias_row(bias: &CubeTensor) -> Rows {
    let columns = bias.meta.num_elements();
    Rows { buffer: layout::dense(bias.clone()).handle, element: checked_element(bias), columns, pitch: columns }
}

/// The elements of a tensor that is known to be dense.
fn whole_buffer(tensor: &CubeTensor) -> BufferArg {
    whole(&tensor.handle, dtype_to_storage_type(tensor.dtype))
}
