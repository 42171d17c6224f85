//! What CubeCL's runtimes report of an H100 SXM and of a Radeon RX 7900 XTX, and how they compile for them.

use cubecl::cmma::MatrixLayout;
use cubecl::ir::features::{AtomicUsage, MmaConfig, Plane, Tma, TypeUsage};
use cubecl::ir::{
    ContiguousElements, DeviceIdentity, HardwareProperties, MemoryDeviceProperties, MmaProperties, OpaqueType,
    TargetProperties,
};
use cubecl::prelude::*;
use cubecl::{Compiler, VulkanCompilationOptions, WgpuCompilationOptions};
use cubecl_common::profile::TimingMethod;
use cubecl_cpp::cuda::arch::CudaArchitecture;
use cubecl_cpp::cuda::mma::CudaCmmaCompiler;
use cubecl_cpp::cuda::mma::manual::contiguous_elements_cuda;
use cubecl_cpp::shared::{CompilationOptions, CppCompiler, CppSupportedFeatures};
use serde::Deserialize;

use super::radv;
use crate::tile::Element;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Target {
    Cpp,
    #[cfg(cubecl_llvm)]
    Llvm,
    Radv,
}

pub fn properties(target: Target) -> DeviceProperties {
    let is_cuda = target != Target::Radv;
    let hardware = HardwareProperties {
        load_width: 128,
        vector_register_count: None,
        plane_size_min: 32,
        plane_size_max: if is_cuda { 32 } else { 64 },
        max_bindings: 1024,
        max_shared_memory_size: if is_cuda { 227 << 10 } else { 64 << 10 },
        max_cube_count: (i32::MAX as u32, 65_535, 65_535),
        max_units_per_cube: 1024,
        max_cube_dim: (1024, 1024, 64),
        num_streaming_multiprocessors: is_cuda.then_some(132),
        num_tensor_cores: None,
        min_tensor_cores_dim: None,
        num_cpu_cores: None,
        last_level_cache_size: None,
        max_vector_size: if is_cuda { usize::MAX } else { 4 },
        cube_mma_reserved_shared_memory: 0,
    };
    let name = if is_cuda { "a mock H100" } else { "a mock RX 7900 XTX" }.into();
    let fingerprint = if is_cuda { "ptx_sm90" } else { "spirv_4098_29772" }.into();
    let identity = DeviceIdentity { name, fingerprint, physical: Some(Default::default()) };
    let memory = MemoryDeviceProperties::new(20 << 30, 512);
    let mut properties = DeviceProperties::new(Default::default(), memory, hardware, TimingMethod::System, identity);
    cubecl_cpp::register_supported_types(&mut properties);
    properties.features.plane.extend([Plane::Ops, Plane::Sync]);
    properties.features.device_memory_scope = true;
    if is_cuda {
        add_hopper(&mut properties)
    } else {
        add_rdna3(&mut properties)
    }
    #[cfg(cubecl_llvm)]
    if target == Target::Llvm {
        super::llvm::restrict(&mut properties);
    }
    properties
}

fn add_hopper(properties: &mut DeviceProperties) {
    let architecture = CudaArchitecture { version: 90, tensor_cores: true };
    let fragments = CudaCmmaCompiler::Cpp.supported_cmma_combinations(&architecture);
    cubecl_cpp::shared::register_wmma_features(fragments, properties);
    cubecl_cpp::shared::register_mma_features(cubecl_cpp::cuda::supported_mma_combinations(&architecture), properties);
    properties.register_type_usage(Element::F32.in_fragments(), TypeUsage::Conversion);
    [OpaqueType::Barrier, OpaqueType::TensorMap].into_iter().for_each(|it| properties.register_opaque_type(it));
    for lanes in [2, 4] {
        let atomic = Type::atomic(Element::F32.stored().with_vector_size(lanes));
        properties.register_atomic_type_usage(atomic, AtomicUsage::Add);
    }
    let features = &mut properties.features;
    features.matmul.ldmatrix.extend([Element::F16, Element::Bf16].map(Element::stored));
    features.tma.insert(Tma::Base);
    (features.copy_async, features.memory_reinterpret, features.alignment) = (true, true, true);
}

/// RADV has no bf16 there, and no matrix instruction for f32.
fn add_rdna3(properties: &mut DeviceProperties) {
    let [half, single] = [Element::F16, Element::F32].map(Element::stored);
    let features = &mut properties.features;
    features.matmul.cmma.insert(MmaConfig { a_type: half, b_type: half, cd_type: single, m: 16, n: 16, k: 16 });
    features.types.elem.remove(&Element::Bf16.stored());
}

pub fn target_properties() -> TargetProperties {
    let mma = MmaProperties {
        register_size_bits: 32,
        const_plane_size: 32,
        register_layout_a: MatrixLayout::RowMajor,
        register_layout_b: MatrixLayout::ColMajor,
        register_layout_acc: MatrixLayout::RowMajor,
        register_duplication_a: 1,
        register_duplication_b: 1,
        register_duplication_acc: 1,
        contiguous_elements: ContiguousElements::new(contiguous_elements_cuda),
    };
    TargetProperties { mma }
}

/// CUDA C++, PTX or RADV's listing, and the bytes of dynamic shared memory.
pub fn compile(target: Target, kernel: KernelDefinition) -> (String, usize) {
    match target {
        Target::Cpp => {
            let supports_features = CppSupportedFeatures {
                grid_constants: true,
                fast_math: true,
                clusters: true,
                elect_sync: true,
                ..Default::default()
            };
            let options = CompilationOptions { supports_features, ..Default::default() };
            let source = CppCompiler::<cubecl_cpp::target::Cuda>::default().compile(kernel, &options).unwrap();
            (source.to_string(), source.shared_memory_size)
        }
        #[cfg(cubecl_llvm)]
        Target::Llvm => super::llvm::compile(kernel),
        Target::Radv => {
            let vulkan = VulkanCompilationOptions {
                supports_explicit_smem: true,
                supports_uniform_standard_layout: true,
                max_spirv_version: (1, 6),
                max_vector_size: 4,
                push_constant_size: radv::PUSH_CONSTANT_BYTES as usize,
                ..Default::default()
            };
            let options = WgpuCompilationOptions {
                supports_u64: true,
                supports_vulkan_compiler: true,
                vulkan,
                ..Default::default()
            };
            let entry = kernel.settings.kernel_name.clone();
            let module = cubecl_spirv::SpirvCompiler.compile(kernel, &options).unwrap();
            (radv::listing(&module.assembled_module, &entry).unwrap(), module.shared_size)
        }
    }
}
