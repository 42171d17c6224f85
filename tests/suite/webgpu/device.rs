//! A native device with no more than WebGPU guarantees. wgpu refuses whatever passes those limits.

use std::sync::Arc;

use cubecl::ir::features::{AtomicUsage, TypeUsage};
use cubecl::ir::{DeviceIdentity, FloatKind, HardwareProperties, IntKind, MemoryDeviceProperties, UIntKind};
use cubecl::prelude::*;
use cubecl::profile::TimingMethod;
use cubecl::wgpu::{AutoCompiler, WgpuDevice, WgpuRuntime, WgpuServer, wgpu};
use cubecl::{MemoryConfiguration, future};
use cubecl_common::device::{Device as _, ServiceId};
use cubecl_runtime::runtime::Runtime;
use cubecl_server::allocator::ContiguousMemoryLayoutPolicy;
use cubecl_server::logging::ServerLogger;
use cubecl_server::server::ServerUtilities;

/// Makes it the device that `BURN_DEVICE=wgpu` names. CubeCL's own setup would take all that the adapter has.
pub fn register() {
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle());
    let adapter = future::block_on(instance.request_adapter(&Default::default())).unwrap();
    let (device, queue) = future::block_on(adapter.request_device(&Default::default())).unwrap();
    let (id, properties) = (WgpuDevice::default().to_id(), properties(&device.limits()));
    let memory = properties.memory.clone();
    let (utilities, captures) = ServerUtilities::init(
        ServiceId::of::<WgpuServer<AutoCompiler>>(id),
        "wgpu<wgsl>",
        properties,
        WgpuRuntime::<AutoCompiler>::target_properties(),
        Arc::new(ServerLogger::default()),
        ContiguousMemoryLayoutPolicy::new(memory.alignment as usize),
    );
    let (pages, backend) = (MemoryConfiguration::ExclusivePages, wgpu::Backend::BrowserWebGpu);
    let server = WgpuServer::<AutoCompiler>::new(
        memory,
        pages,
        Default::default(),
        device,
        queue,
        32,
        backend,
        TimingMethod::System,
        utilities,
        captures,
    );
    Client::init(id, server);
}

/// As CubeCL reports them in a browser, for a GPU.
fn properties(limits: &wgpu::Limits) -> DeviceProperties {
    let cubes = limits.max_compute_workgroups_per_dimension;
    let hardware = HardwareProperties {
        load_width: 128,
        vector_register_count: None,
        plane_size_min: 4,
        plane_size_max: 128,
        // One binding holds the scalars.
        max_bindings: limits.max_storage_buffers_per_shader_stage - 1,
        max_shared_memory_size: limits.max_compute_workgroup_storage_size as usize,
        max_cube_count: (cubes, cubes, cubes),
        max_units_per_cube: limits.max_compute_invocations_per_workgroup,
        max_cube_dim: (
            limits.max_compute_workgroup_size_x,
            limits.max_compute_workgroup_size_y,
            limits.max_compute_workgroup_size_z,
        ),
        // A probe would count the host's cores, and little would be split.
        num_streaming_multiprocessors: Some(16),
        num_tensor_cores: None,
        min_tensor_cores_dim: None,
        num_cpu_cores: None,
        last_level_cache_size: None,
        max_vector_size: 4,
        cube_mma_reserved_shared_memory: 0,
    };
    let identity = DeviceIdentity {
        name: "WebGPU baseline".into(),
        fingerprint: "webgpu".into(),
        physical: Some(Default::default()),
    };
    let memory = MemoryDeviceProperties::new(
        limits.max_storage_buffer_binding_size,
        limits.min_storage_buffer_offset_alignment.into(),
    );
    let mut properties = DeviceProperties::new(Default::default(), memory, hardware, TimingMethod::System, identity);
    properties.register_address_type(AddressType::U32);
    let integers = [ElemType::UInt(UIntKind::U32), ElemType::Int(IntKind::I32)];
    for stored in integers.into_iter().chain([ElemType::Index, ElemType::Float(FloatKind::F32), ElemType::Bool]) {
        properties.register_type_usage(stored, TypeUsage::all());
    }
    for stored in integers {
        properties.register_atomic_type_usage(
            Type::atomic(stored),
            AtomicUsage::LoadStore | AtomicUsage::Exchange | AtomicUsage::Add,
        );
    }
    properties
}
