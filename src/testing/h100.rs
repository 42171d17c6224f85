//! An H100, for planning where there is none.

use crate::tile::{Class, Element, Hardware, Vendor};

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
            registers: Vendor::Other.registers(),
            repeats_fragments: false,
            matrix_rate: Vendor::Other.matrix_rate(),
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
            cuda_cpp: is_cpp,
            copy_async: is_cpp,
            tma: is_cpp,
            elements: Element::ALL.to_vec(),
            stores_bytes: true,
            fragments: vec![(Element::F32, [16, 16, 8]), (Element::F16, [16, 16, 16]), (Element::Bf16, [16, 16, 16])],
            tf32: true,
            mma: Element::ALL.to_vec(),
            wgmma: is_cpp,
            fp8: is_cpp,
            fixed_plane: true,
            plane_sync: true,
            shuffle_width: 32,
        }
    }
}
