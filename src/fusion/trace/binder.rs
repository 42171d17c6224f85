//! Has Burn lay out a trace's arguments for a tile kernel, in lines that the kernel can use.

use std::cell::Cell;
use std::collections::BTreeMap;

use burn::backend::Shape;
use burn_cubecl::CubeDevice;
use burn_cubecl_fusion::engine::codegen::ir::{FuseBlockConfig, GlobalArgsLaunch};
use burn_cubecl_fusion::engine::launch::FuseTraceLauncher;
use burn_cubecl_fusion::engine::launch::runner::{TraceRunner, Vectorization, VectorizationAxis, VectorizationHandle};
use burn_cubecl_fusion::engine::launch::vectorization::Vect;
use burn_cubecl_fusion::engine::trace::FuseTrace;
use burn_cubecl_fusion::optim::elemwise::ElemwiseRunner;
use burn_ir::{TensorId, TensorIr};
use cubecl::prelude::*;

use crate::fusion::context::Context;
use crate::tile::Refusal;

/// A trace's arguments, and the index type that reaches them.
pub struct Bound {
    pub inputs: GlobalArgsLaunch,
    pub outputs: GlobalArgsLaunch,
    pub config: FuseBlockConfig,
    pub address: AddressType,
}

/// Takes the trace's inputs from `context` and registers its results. Lines are at most `widest` wide, and tensors of
/// the `shared` shape all get one width. It gives nothing if Burn finds that all results have been dropped.
pub fn bind(
    trace: &FuseTrace,
    widest: usize,
    shared: Option<Shape>,
    (client, device): (&Client, &CubeDevice),
    context: &mut Context,
) -> Result<Option<Bound>, Refusal> {
    // A traced `gather` or `select` steps along the last dimension for each element of a line, even where its result
    // is broadcast along it, or the line runs along another.
    let widest = if trace.resources.indexed.is_empty() { widest } else { 1 };
    let binder = Binder { widest, shared, bound: Cell::new(None) };
    let laid_out = FuseTraceLauncher::new(trace, &binder).launch(client, device, context);
    laid_out.map_err(|_| Refusal::Launch("a fused trace has no layout".into()))?;
    Ok(binder.bound.into_inner())
}

struct Binder {
    widest: usize,
    shared: Option<Shape>,
    bound: Cell<Option<Bound>>,
}

impl Vectorization for Binder {
    fn vectorization<'a>(
        &self,
        context: &Context,
        lines: &mut BTreeMap<TensorId, Vect>,
        inputs: impl Iterator<Item = VectorizationHandle<'a>>,
        outputs: impl Iterator<Item = &'a TensorIr>,
        _: impl Iterator<Item = (&'a TensorIr, &'a TensorIr, bool)>,
        _: impl Iterator<Item = (&'a TensorIr, &'a TensorIr, bool, &'a (usize, usize))>,
        widths: &[VectorSize],
        _: VectorSize,
        axis: VectorizationAxis,
    ) {
        let mut strides = Vec::new();
        let inputs = inputs.inspect(|input| {
            if let VectorizationHandle::NormalInput(handle, tensor) = input {
                let outer = tensor.shape.iter().zip(handle.strides.iter()).rev().skip(1).filter(|it| *it.0 > 1);
                strides.push((tensor.id, outer.fold(0, |all, (_, stride)| all | stride)));
            }
        });
        let widths: Vec<usize> = widths.iter().copied().filter(|width| *width <= self.widest).collect();
        let (reshaped, swapped) = (std::iter::empty(), std::iter::empty());
        ElemwiseRunner.vectorization(context, lines, inputs, outputs, reshaped, swapped, &widths, usize::MAX, axis);
        // Burn looks only at the smallest stride.
        for (id, strides) in strides {
            if let Some(Vect::Aligned(width)) = lines.get_mut(&id) {
                *width = 1 << (*width | strides).trailing_zeros();
            }
        }
        let width = match &self.shared {
            Some(shape) => {
                let full = context.tensors.values().filter(|it| it.shape == *shape);
                full.filter_map(|it| lines.get(&it.id)).map(Vect::vector_size).fold(self.widest, usize::min)
            }
            None => lines.values().map(Vect::vector_size).fold(1, usize::max),
        };
        // The engine reads a tensor in the kernel's lines or element by element, and misreads any width between.
        for own in lines.values_mut().filter(|it| !it.is_broadcast()) {
            *own = Vect::Aligned(if own.vector_size() >= width { width } else { 1 });
        }
    }
}

impl TraceRunner for Binder {
    type Error = ();

    fn run<'a>(
        &'a self,
        _: &'a Client,
        inputs: GlobalArgsLaunch,
        outputs: GlobalArgsLaunch,
        configs: &'a [FuseBlockConfig],
    ) -> Result<(), ()> {
        let address = inputs.required_address_type().max(outputs.required_address_type());
        self.bound.set(Some(Bound { inputs, outputs, config: configs[0].clone(), address }));
        Ok(())
    }
}
