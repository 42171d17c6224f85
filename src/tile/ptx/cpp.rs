//! Addresses that only CubeCL's C++ compiler can give. In a build without it, no device asks for them.

#[cfg(not(any(feature = "cuda", test)))]
use cubecl::prelude::*;
#[cfg(any(feature = "cuda", test))]
pub use cubecl_cpp::cuda::ptx::{generic_to_shared, tensor_map_address};

#[cfg(not(any(feature = "cuda", test)))]
#[cube]
pub fn generic_to_shared<T: CubePrimitive>(_pointer: *const T) -> u32 {
    0u32.runtime()
}

#[cfg(not(any(feature = "cuda", test)))]
#[cube]
pub fn tensor_map_address<S: Numeric, K: TensorMapKind>(_map: &TensorMap<S, K>) -> u64 {
    0u64.runtime()
}
