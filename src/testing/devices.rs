//! Devices to plan for, with none at hand.

use cubecl::ir::features::{AtomicUsage, MmaConfig, Plane, TypeUsage};
use cubecl::ir::{DeviceIdentity, HardwareProperties, MemoryDeviceProperties};
use cubecl::prelude::*;
use cubecl::profile::TimingMethod;

use super::CudaCompiler;
use crate::tile::{Element, Hardware};

impl Hardware {
    /// A GPU with no more than WebGPU guarantees.
    pub fn webgpu() -> Self {
        Self {
            name: "WebGPU baseline".into(),
            processors: 96,
            counts_processors: false,
            max_units: 256,
            shared_bytes: 16 << 10,
            max_grid: [65_535; 3],
            max_buffer_bytes: 128 << 20,
            max_bindings: 7,
            max_vector: 4,
            wide_addresses: false,
            atomic_lanes: 0,
            device_scope: false,
            elements: vec![Element::F32],
            stores_bytes: false,
            fragments: Vec::new(),
            mma: Vec::new(),
            fixed_plane: false,
            shuffle_width: 1,
            ..Self::h100(CudaCompiler::Llvm)
        }
    }
}

/// What a runtime reports of a GPU with no count of multiprocessors, before its own features are added.
fn reported(name: &str, fingerprint: &str, planes: [u32; 2], shared_bytes: usize) -> DeviceProperties {
    let hardware = HardwareProperties {
        load_width: 128,
        vector_register_count: None,
        plane_size_min: planes[0],
        plane_size_max: planes[1],
        max_bindings: 30,
        max_shared_memory_size: shared_bytes,
        max_cube_count: (65_535, 65_535, 65_535),
        max_units_per_cube: 1024,
        max_cube_dim: (1024, 1024, 64),
        num_streaming_multiprocessors: None,
        num_tensor_cores: None,
        min_tensor_cores_dim: None,
        num_cpu_cores: None,
        last_level_cache_size: None,
        max_vector_size: 4,
        cube_mma_reserved_shared_memory: 0,
    };
    let identity =
        DeviceIdentity { name: name.into(), fingerprint: fingerprint.into(), physical: Some(Default::default()) };
    let memory = MemoryDeviceProperties::new(2 << 30, 256);
    let mut properties = DeviceProperties::new(Default::default(), memory, hardware, TimingMethod::Device, identity);
    [Element::F32, Element::F16]
        .into_iter()
        .for_each(|it| properties.register_type_usage(it.stored(), TypeUsage::all()));
    properties.register_atomic_type_usage(Type::atomic(Element::F32.stored()), AtomicUsage::Add);
    properties.features.plane.extend([Plane::Ops, Plane::Sync]);
    properties.features.device_memory_scope = true;
    properties
}

fn with_fragments(mut properties: DeviceProperties, inputs: &[Element], [m, n, k]: [u32; 3]) -> Hardware {
    let config = |input: &Element| MmaConfig {
        a_type: input.stored(),
        b_type: input.stored(),
        cd_type: Element::F32.stored(),
        m,
        n,
        k,
    };
    properties.features.matmul.cmma.extend(inputs.iter().map(config));
    Hardware::of(&properties)
}

/// The facts are those of CubeCL 0.11's source: `cubecl-wgpu`'s `runtime.rs` and its `backend/` for the GPUs,
/// `cubecl-cpp`'s `metal/` for Apple's fragments, and `cubecl-cpu`'s `runtime.rs`.
impl Hardware {
    /// Through wgpu, which names SPIR-V on Metal too. It really has 8 processors.
    pub fn apple_m1() -> Self {
        with_fragments(reported("Apple M1", "spirv_0_0", [4, 64], 32 << 10), &[Element::F32, Element::F16], [8; 3])
    }

    pub fn rdna3() -> Self {
        with_fragments(
            reported("AMD Radeon RX 7900 XTX", "spirv_4098_29772", [32, 64], 64 << 10),
            &[Element::F16],
            [16; 3],
        )
    }

    pub fn intel_arc() -> Self {
        with_fragments(
            reported("Intel(R) Arc(tm) A770", "spirv_32902_22176", [8, 32], 32 << 10),
            &[Element::F16],
            [8, 8, 16],
        )
    }

    pub fn intel_xe2() -> Self {
        with_fragments(
            reported("Intel(R) Arc(tm) B580", "spirv_32902_57867", [16, 32], 48 << 10),
            &[Element::F16],
            [8, 16, 16],
        )
    }

    /// Under AMD's own driver, which emulates fragments.
    pub fn rdna2() -> Self {
        with_fragments(reported("AMD Radeon RX 6800", "spirv_4098_29631", [32, 64], 32 << 10), &[Element::F16], [16; 3])
    }

    pub fn nvidia_on_vulkan() -> Self {
        with_fragments(reported("NVIDIA H100", "spirv_4318_9008", [32, 32], 48 << 10), &[Element::F16], [16; 3])
    }

    pub fn cubecl_cpu(cores: u32) -> Self {
        let mut properties = reported("CPU", "cpu", [1, 1], 32 << 10);
        let hardware = &mut properties.hardware;
        (hardware.num_cpu_cores, hardware.max_units_per_cube, hardware.max_cube_dim) =
            (Some(cores), cores, (cores, cores, cores));
        properties.identity.physical = None;
        Self::of(&properties)
    }
}
