//! Inputs that are copied or held before a trace reads them.

use burn_cubecl::tensor::CubeTensor;
use burn_ir::{BaseOperationIr, OperationIr};
use burn_std::tensor::contiguous_strides;

use crate::bridge::layout::{compact, dense, for_burns_product};
use crate::fusion::context::{Context, peek, replace, with_stand_ins};
use crate::fusion::graph::{as_base, is_product};

/// A traced `select` takes its indices for dense, so those that are not are copied first.
pub fn densify_indices<'a>(operations: impl IntoIterator<Item = &'a OperationIr>, context: &mut Context) {
    for operation in operations {
        let Some(BaseOperationIr::Select(select)) = as_base(operation) else { continue };
        if let Some(indices) = peek(context, &select.indices).filter(|it| it.meta.strides()[0] != 1) {
            replace(context, &select.indices, dense(indices));
        }
    }
}

/// Has `launch` run one of Burn's own kernels, whose lines cannot be chosen from here, on inputs that it reads
/// correctly.
pub fn with_mended_inputs<'a>(
    operations: impl IntoIterator<Item = &'a OperationIr> + Clone,
    context: &mut Context,
    launch: impl FnOnce(&mut Context),
) {
    densify_indices(operations.clone(), context);
    let factors = operations.clone().into_iter().filter(|it| is_product(it)).flat_map(OperationIr::inputs);
    let reading = operations.into_iter().filter(|it| !matches!(it, OperationIr::Drop(_)));
    let stand_in = |tensor: &CubeTensor| {
        // Under an odd stride it is read element by element, which is right unless the kernel also writes there.
        let smallest = misaligning_stride(tensor.meta.shape(), tensor.meta.strides())?;
        Some(if smallest.is_multiple_of(2) { compact(tensor, 1) } else { tensor.clone() })
    };
    with_stand_ins(factors, for_burns_product, context, |context| {
        with_stand_ins(reading.flat_map(OperationIr::inputs), stand_in, context, launch);
    });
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
