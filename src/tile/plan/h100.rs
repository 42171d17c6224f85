//! An H100, for planning where there is none.

use super::hardware::{MATRIX_RATE, REGISTERS};
use super::{Class, Hardware};
use crate::tile::layout::Element;

/// CubeCL's two compilers for CUDA. Only the C++ one has asynchronous copies and vector atomics.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CudaCompiler {
    Llvm,
    Cpp,
}

impl Hardware {
    /// An H100 SXM as CubeCL's CUDA runtime reports it.
    pub fn h100(compiler: CudaCompiler) -> Self {
        let is_cpp = compiler == CudaCompiler::Cpp;
        Self {
            name: "NVIDIA H100".into(),
            class: Class::Gpu,
            processors: 132,
            counts_processors: true,
            registers: REGISTERS,
            matrix_rate: MATRIX_RATE,
            plane: 32,
            max_units: 1024,
            shared_bytes: 227 << 10,
            max_grid: [i32::MAX as usize, 65_535, 65_535],
            max_buffer_bytes: 20 << 30,
            max_bindings: 1024,
            max_vector: usize::MAX,
            narrow_range: i32::MAX as usize,
            wide_addresses: true,
            atomic_lanes: if is_cpp { 4 } else { 1 },
            ordered_atomics: false,
            device_scope: true,
            copy_async: is_cpp,
            tma: is_cpp,
            elements: Element::ALL.to_vec(),
            stores_bytes: true,
            fragments: vec![(Element::F32, [16, 16, 8]), (Element::F16, [16, 16, 16]), (Element::Bf16, [16, 16, 16])],
            tf32: true,
            mma: Element::ALL.to_vec(),
            fixed_plane: true,
            plane_sync: true,
            shuffle_width: 32,
            stand_ins: false,
        }
    }

    /// This device, planned for as an H100, whose instructions and shared memory it emulates. Buffers, vectors,
    /// atomics and the grid stay its own.
    pub fn emulating_h100(self, compiler: CudaCompiler) -> Self {
        let Self {
            name,
            max_units,
            max_grid,
            max_buffer_bytes,
            max_bindings,
            max_vector,
            wide_addresses,
            stores_bytes,
            ..
        } = self;
        let Self { atomic_lanes, device_scope, elements, fragments, fixed_plane, plane_sync, shuffle_width, .. } = self;
        Self {
            name: format!("an H100 emulated on {name}"),
            max_units,
            max_grid,
            max_buffer_bytes,
            max_bindings,
            max_vector,
            wide_addresses,
            atomic_lanes,
            device_scope,
            elements,
            stores_bytes,
            fragments,
            fixed_plane,
            plane_sync,
            shuffle_width,
            stand_ins: true,
            ..Self::h100(compiler)
        }
    }
}
