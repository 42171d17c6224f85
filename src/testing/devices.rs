//! Devices to plan for, with none at hand.

use crate::tile::{CudaCompiler, Element, Hardware};

impl Hardware {
    /// A GPU with no more than WebGPU guarantees.
    pub fn webgpu() -> Self {
        Self {
            name: "WebGPU baseline".into(),
            processors: 96,
            max_units: 256,
            shared_bytes: 16 << 10,
            max_grid: [65_535; 3],
            max_buffer_bytes: 128 << 20,
            max_vector: 4,
            wide_addresses: false,
            atomic_lanes: 0,
            device_scope: false,
            elements: vec![Element::F32],
            fragments: Vec::new(),
            mma: Vec::new(),
            fixed_plane: false,
            ..Self::h100(CudaCompiler::Llvm)
        }
    }
}
