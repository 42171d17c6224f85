//! Names the Vulkan device that the tests would use, and fails if there is none. Plain `rustc` builds
//! it in a second, so a missing driver shows before Burn's long build and not after. With `--gpu`, a driver
//! that runs on the CPU does not count.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::process::ExitCode;
use std::ptr::{null, null_mut};

/// Older versions of lavapipe crash on Burn's kernels.
const OLDEST_MESA: (u32, u32) = (25, 3);
const DEVICE_TYPE_CPU: u32 = 4;
const RTLD_NOW: c_int = 2;

type Handle = *mut c_void;

/// `VkInstanceCreateInfo`, with every optional field zero.
#[repr(C)]
struct InstanceInfo(u32, [usize; 7]);

/// The start of `VkPhysicalDeviceProperties`, and room for the rest.
#[repr(C)]
struct Properties {
    api_version: u32,
    driver_version: u32,
    ids: [u32; 2],
    device_type: u32,
    name: [c_char; 256],
    rest: [u64; 128],
}

unsafe extern "C" {
    fn dlopen(name: *const c_char, flags: c_int) -> Handle;
    fn dlsym(library: Handle, name: *const c_char) -> Handle;
}

fn devices() -> Option<Vec<Properties>> {
    // SAFETY: the signatures and layouts are Vulkan 1.0's, whose functions every loader exports.
    unsafe {
        let loader = Some(dlopen(c"libvulkan.so.1".as_ptr(), RTLD_NOW)).filter(|it| !it.is_null())?;
        let create: extern "C" fn(&InstanceInfo, *const c_void, &mut Handle) -> c_int =
            std::mem::transmute(dlsym(loader, c"vkCreateInstance".as_ptr()));
        let enumerate: extern "C" fn(Handle, &mut u32, *mut Handle) -> c_int =
            std::mem::transmute(dlsym(loader, c"vkEnumeratePhysicalDevices".as_ptr()));
        let describe: extern "C" fn(Handle, &mut Properties) =
            std::mem::transmute(dlsym(loader, c"vkGetPhysicalDeviceProperties".as_ptr()));

        let (mut instance, mut count, mut found) = (null_mut(), 32, [null_mut(); 32]);
        (create(&InstanceInfo(1, [0; 7]), null(), &mut instance) == 0).then_some(())?;
        (enumerate(instance, &mut count, found.as_mut_ptr()) >= 0).then_some(())?;
        let properties = found[..count as usize].iter().map(|device| {
            let mut properties = std::mem::zeroed();
            describe(*device, &mut properties);
            properties
        });
        Some(properties.collect())
    }
}

fn main() -> ExitCode {
    let is_software = |device: &Properties| device.device_type == DEVICE_TYPE_CPU;
    let is_recent =
        |device: &Properties| (device.driver_version >> 22, device.driver_version >> 12 & 0x3ff) >= OLDEST_MESA;
    let (devices, takes_software) = (devices().unwrap_or_default(), std::env::args().all(|it| it != "--gpu"));
    match devices.iter().min_by_key(|device| is_software(device)) {
        Some(device) if !is_software(device) || (takes_software && devices.iter().all(is_recent)) => {
            // SAFETY: Vulkan ends the name with a zero.
            eprintln!("device: {}", unsafe { CStr::from_ptr(device.name.as_ptr()) }.to_string_lossy());
            ExitCode::SUCCESS
        }
        _ => ExitCode::FAILURE,
    }
}
