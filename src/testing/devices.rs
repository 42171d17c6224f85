//! Devices to plan for, with none at hand.

use crate::tile::{Class, Element, Hardware};

impl Hardware {
    /// An H100 SXM as CubeCL's CUDA runtime reports it. Only the C++ compiler offers TMA and vector atomics.
    pub fn h100(tma: bool) -> Self {
        Self {
            name: "NVIDIA H100".into(),
            class: Class::Gpu,
            processors: 132,
            plane: 32,
            max_units: 1024,
            shared_bytes: 227 << 10,
            max_grid: [i32::MAX as usize, 65_535, 65_535],
            max_buffer_bytes: 20 << 30,
            max_vector: usize::MAX,
            narrow_range: i32::MAX as usize,
            wide_addresses: true,
            atomic_lanes: if tma { 4 } else { 1 },
            device_scope: true,
            tma,
            elements: Element::ALL.to_vec(),
            fragments: vec![(Element::F32, [16, 16, 8]), (Element::F16, [16, 16, 16]), (Element::Bf16, [16, 16, 16])],
            fixed_plane: true,
        }
    }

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
            fixed_plane: false,
            ..Self::h100(false)
        }
    }
}
