//! Has Mesa's driver for AMD compile a kernel. The script points Vulkan at it, and at its null device.

use std::ffi::CString;

use ash::khr::pipeline_executable_properties;
use ash::vk;

pub const PUSH_CONSTANT_BYTES: u32 = 128;
const LISTING_BYTES: usize = 1 << 24;

/// A line for each of the driver's statistics, and then the kernel's instructions.
pub fn listing(spirv: &[u32], entry: &str) -> anyhow::Result<String> {
    let (entry, extensions) = (CString::new(entry)?, [pipeline_executable_properties::NAME.as_ptr()]);
    // SAFETY: every structure outlives the call that takes it, and no object is destroyed.
    unsafe {
        let loader = Box::leak(Box::new(ash::Entry::load()?));
        let application = vk::ApplicationInfo::default().api_version(vk::API_VERSION_1_3);
        let instance =
            loader.create_instance(&vk::InstanceCreateInfo::default().application_info(&application), None)?;
        let queues = [vk::DeviceQueueCreateInfo::default().queue_priorities(&[1.0])];
        let mut addresses = vk::PhysicalDeviceVulkan12Features::default().buffer_device_address(true);
        let settings = vk::DeviceCreateInfo::default().queue_create_infos(&queues).enabled_extension_names(&extensions);
        let adapter = instance.enumerate_physical_devices()?[0];
        let device = instance.create_device(adapter, &settings.push_next(&mut addresses), None)?;

        let compute = vk::ShaderStageFlags::COMPUTE;
        let constants = [vk::PushConstantRange::default().stage_flags(compute).size(PUSH_CONSTANT_BYTES)];
        let layout = vk::PipelineLayoutCreateInfo::default().push_constant_ranges(&constants);
        let module = device.create_shader_module(&vk::ShaderModuleCreateInfo::default().code(spirv), None)?;
        let capture = vk::PipelineCreateFlags::CAPTURE_STATISTICS_KHR
            | vk::PipelineCreateFlags::CAPTURE_INTERNAL_REPRESENTATIONS_KHR;
        let pipeline = vk::ComputePipelineCreateInfo::default()
            .flags(capture)
            .stage(vk::PipelineShaderStageCreateInfo::default().stage(compute).module(module).name(&entry))
            .layout(device.create_pipeline_layout(&layout, None)?);
        let pipelines = device.create_compute_pipelines(vk::PipelineCache::null(), &[pipeline], None);
        let executable = vk::PipelineExecutableInfoKHR::default().pipeline(pipelines.map_err(|it| it.1)?[0]);

        let inspector = pipeline_executable_properties::Device::new(&instance, &device);
        let mut listing = String::new();
        for statistic in inspector.get_pipeline_executable_statistics(&executable)? {
            listing += &format!("{}: {}\n", statistic.name_as_c_str()?.to_str()?, statistic.value.u64);
        }
        // The driver's own two forms come before the assembly.
        let mut texts = [(); 3].map(|()| vec![0u8; LISTING_BYTES]);
        let mut forms = texts.each_mut().map(|it| vk::PipelineExecutableInternalRepresentationKHR::default().data(it));
        let fetch = inspector.fp().get_pipeline_executable_internal_representations_khr;
        fetch(device.handle(), &executable, &mut 3, forms.as_mut_ptr()).result()?;
        Ok(listing + std::ffi::CStr::from_bytes_until_nul(&texts[2])?.to_str()?)
    }
}
