//! The C entry points. One library serves as `libcuda`, `libnccl` and `libnvrtc`, and each function has the contract
//! that NVIDIA documents for its name. A function that is missing here makes `cudarc` panic with its name.

mod device;
mod graph;
mod memory;
mod module;
mod nccl;
mod nvrtc;
mod stream;
mod tensor_map;

use std::mem::MaybeUninit;

use crate::status::{Error, Status};

/// A pointer through which a result is returned.
type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

fn give<T>(out: Out<'_, T>, value: T) -> Status {
    out.ok_or(Error::INVALID_VALUE)?.write(value);
    Ok(())
}
