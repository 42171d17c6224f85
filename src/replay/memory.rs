//! Copies, and where a tensor lies.

use burn_cubecl::kernel::untile;
use burn_cubecl::tensor::CubeTensor;
use burn_std::Metadata;
use cubecl::server::Handle;

use crate::bridge::layout::copy_into;
use crate::bridge::new_like;

/// A tensor's memory and layout. Unlike a handle, it does not keep that memory from being written in place.
#[derive(Clone, PartialEq)]
pub struct Place {
    allocation: usize,
    offsets: [Option<u64>; 2],
    layout: Metadata,
}

impl Place {
    pub fn of(CubeTensor { handle, meta, .. }: &CubeTensor) -> Self {
        Self {
            allocation: allocation(handle),
            offsets: [handle.offset_start, handle.offset_end],
            layout: *meta.clone(),
        }
    }
}

/// CubeCL counts its allocations up, so it never gives a number twice.
pub fn allocation(memory: &Handle) -> usize {
    memory.memory.descriptor().id.value
}

/// A row-major copy in new memory.
pub fn copy(tensor: CubeTensor) -> CubeTensor {
    let tensor = untile(tensor);
    let copy = new_like(&tensor, tensor.meta.shape(), tensor.dtype);
    overwrite(&copy, tensor);
    copy
}

/// The two have one shape and one type, and share no memory.
pub fn overwrite(target: &CubeTensor, source: CubeTensor) {
    copy_into((target, 0), &untile(source), target.meta.shape());
}
