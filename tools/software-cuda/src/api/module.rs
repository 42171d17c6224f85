//! Modules, functions and launches.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::slice;

use super::{Out, give};
use crate::driver::{Handle, lock};
use crate::finding::refusal;
use crate::kernel::Geometry;
use crate::status::{Error, Status};

const MAX_DYNAMIC_SHARED_SIZE_BYTES: u32 = 8;

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadData(module: Out<'_, Handle>, image: *const c_char) -> Status {
    // SAFETY: PTX ends with a terminator, and a binary's header has a zero too.
    let text = unsafe { CStr::from_ptr(image) }.to_string_lossy();
    give(module, lock().load_module(&text)?)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(function: Out<'_, Handle>, module: Handle, name: *const c_char) -> Status {
    // SAFETY: the name ends with a terminator.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    give(function, lock().function(module, &name)?)
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncSetAttribute(function: Handle, attribute: u32, value: c_int) -> Status {
    if attribute != MAX_DYNAMIC_SHARED_SIZE_BYTES {
        return Err(refusal(Error::NOT_SUPPORTED, format!("a function's attribute {attribute} is not modelled")));
    }
    lock().opt_in_to_shared(function, value.try_into().map_err(|_| Error::INVALID_VALUE)?)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernel(
    function: Handle,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    dynamic_shared_bytes: u32,
    stream: Handle,
    arguments: *const *const u8,
    extra: *const c_void,
) -> Status {
    let mut driver = lock();
    let places = driver.parameters(function)?;
    if !extra.is_null() || (arguments.is_null() && !places.is_empty()) {
        return Err(refusal(Error::INVALID_VALUE, "a launch must list its arguments one by one"));
    }
    let mut parameters = vec![0; places.last().map_or(0, |last| last.end)];
    for (nth, place) in places.iter().enumerate() {
        // SAFETY: the caller passes a pointer to each of the kernel's parameters.
        parameters[place.clone()].copy_from_slice(unsafe { slice::from_raw_parts(*arguments.add(nth), place.len()) });
    }
    let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
    let geometry = Geometry { grid, block, dynamic_shared_bytes: dynamic_shared_bytes as usize };
    driver.launch(function, geometry, stream, parameters)
}
