//! Inputs that are copied or held before a trace reads them.

use burn_cubecl::fusion::CubeFusionHandle;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use burn_fusion::stream::Context;
use burn_ir::{BaseOperationIr, OperationIr};
use burn_std::Metadata;
use burn_std::tensor::contiguous_strides;

use super::as_base;
use crate::fusion::context::peek;

/// A traced `select` takes its indices for dense, so those that are not are copied first.
pub fn densify_indices<'a>(
    operations: impl IntoIterator<Item = &'a OperationIr>,
    context: &mut Context<CubeFusionHandle>,
) {
    for operation in operations {
        let Some(BaseOperationIr::Select(select)) = as_base(operation) else { continue };
        if let Some(indices) = peek(context, &select.indices).filter(|it| it.meta.strides()[0] != 1) {
            context.handles.register_handle(context.tensors[&select.indices.id].id, into_contiguous(indices).into());
        }
    }
}

/// Has `launch` run one of Burn's own kernels, whose lines cannot be chosen from here, on inputs that it reads
/// correctly. Those that outlive it keep their own memory.
pub fn with_mended_inputs<'a>(
    operations: impl IntoIterator<Item = &'a OperationIr> + Clone,
    context: &mut Context<CubeFusionHandle>,
    launch: impl FnOnce(&mut Context<CubeFusionHandle>),
) {
    densify_indices(operations.clone(), context);
    let mut originals = Vec::new();
    let reading = operations.into_iter().filter(|it| !matches!(it, OperationIr::Drop(_)));
    for input in reading.flat_map(OperationIr::inputs) {
        let tensor = &context.tensors[&input.id];
        let handle = context.handles.get_handle_ref(&tensor.id).filter(|it| it.qparams.is_none() && it.tiles.is_none());
        let Some(smallest) = handle.and_then(|it| misaligning_stride(&tensor.shape, &it.strides)) else { continue };
        let (id, original) = (tensor.id, peek(context, input).expect("it has a handle"));
        // Under an odd stride it is read element by element, which is right unless the kernel also writes there.
        // Holding the original prevents that.
        if smallest.is_multiple_of(2) {
            context.handles.register_handle(id, dense_copy(original.clone()).into());
        }
        originals.push((id, original));
    }
    launch(context);
    for (id, original) in originals {
        if context.handles.get_handle_ref(&id).is_some() {
            context.handles.register_handle(id, original.into());
        }
    }
}

/// The smallest of the other strides, if any of them rules out a line that the innermost extent allows.
fn misaligning_stride(shape: &[usize], strides: &[usize]) -> Option<usize> {
    const WIDEST: usize = 16;
    let inner = (0..shape.len()).rfind(|&dim| strides[dim] == 1 && shape[dim] > 1)?;
    let line = 1 << (shape[inner] | WIDEST).trailing_zeros();
    let others = (0..shape.len()).filter(|&dim| dim != inner && strides[dim] != 0).map(|dim| strides[dim]);
    let misaligns = others.clone().any(|stride| stride % line != 0) && *strides != *contiguous_strides(shape);
    others.min().filter(|_| misaligns)
}

/// A dimension that is broadcast stays so.
fn dense_copy(mut tensor: CubeTensor) -> CubeTensor {
    let (shape, strides) = (tensor.meta.shape().clone(), tensor.meta.strides().clone());
    let stored: Vec<usize> =
        shape.iter().zip(strides.iter()).map(|(&extent, &stride)| if stride == 0 { 1 } else { extent }).collect();
    let dense = contiguous_strides(&stored);
    let dense: Vec<usize> =
        dense.iter().zip(strides.iter()).map(|(&new, &old)| if old == 0 { 0 } else { new }).collect();
    *tensor.meta = Metadata::new(stored, strides);
    let mut copy = into_contiguous(tensor);
    *copy.meta = Metadata::new(shape, dense);
    copy
}
