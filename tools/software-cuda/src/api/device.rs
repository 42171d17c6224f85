//! Devices, their contexts and their limits.

use std::ffi::{c_char, c_int};
use std::sync::Once;

use super::{Out, give};
use crate::card::{DEFAULT_SHARED_BYTES, DRIVER_VERSION, LARGEST_BLOCK, LARGEST_GRID, MOST_THREADS};
use crate::driver::{CURRENT, Handle, finish_at_exit, lock, wait_for};
use crate::finding::refusal;
use crate::machine::LANES;
use crate::settings::SETTINGS;
use crate::status::{Error, Status};

unsafe extern "C" {
    safe fn atexit(callback: extern "C" fn()) -> c_int;
}

fn card(device: c_int) -> Result<usize, Error> {
    usize::try_from(device).ok().filter(|&card| card < SETTINGS.cards).ok_or(Error::INVALID_DEVICE)
}

/// Cuts `text` short if it does not fit with its terminator.
unsafe fn give_text(buffer: *mut c_char, capacity: c_int, text: &str) -> Status {
    if buffer.is_null() || capacity <= 0 {
        return Err(Error::INVALID_VALUE);
    }
    let length = text.len().min(capacity as usize - 1);
    // SAFETY: the caller's buffer has `capacity` bytes.
    unsafe {
        buffer.copy_from_nonoverlapping(text.as_ptr().cast(), length);
        buffer.add(length).write(0);
    }
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(flags: u32) -> Status {
    static REGISTRATION: Once = Once::new();
    drop(lock());
    REGISTRATION.call_once(|| _ = atexit(finish_at_exit));
    if flags == 0 { Ok(()) } else { Err(Error::INVALID_VALUE) }
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: Out<'_, c_int>) -> Status {
    give(version, DRIVER_VERSION)
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(status: Status, text: Out<'_, *const c_char>) -> Status {
    let description = status.err().map_or(Some(c"no error"), Error::description);
    give(text, description.ok_or(Error::INVALID_VALUE)?.as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: Out<'_, c_int>) -> Status {
    give(count, SETTINGS.cards as c_int)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: Out<'_, c_int>, ordinal: c_int) -> Status {
    give(device, card(ordinal)? as c_int)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetName(name: *mut c_char, capacity: c_int, device: c_int) -> Status {
    card(device)?;
    // SAFETY: the caller vouches for the buffer.
    unsafe { give_text(name, capacity, SETTINGS.card.name) }
}

/// No real card is in this domain, so nothing takes a real card's counters for this one's.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetPCIBusId(id: *mut c_char, capacity: c_int, device: c_int) -> Status {
    // SAFETY: the caller vouches for the buffer.
    unsafe { give_text(id, capacity, &format!("ffff:{:02x}:00.0", card(device)?)) }
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem_v2(bytes: Out<'_, usize>, device: c_int) -> Status {
    card(device)?;
    give(bytes, SETTINGS.card.memory_bytes)
}

/// The numbers are those of `CUdevice_attribute`.
#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: Out<'_, u32>, attribute: u32, device: c_int) -> Status {
    card(device)?;
    let model = SETTINGS.card;
    let known = match attribute {
        1 => MOST_THREADS,
        2..=4 => LARGEST_BLOCK[attribute as usize - 2],
        5..=7 => LARGEST_GRID[attribute as usize - 5],
        8 => DEFAULT_SHARED_BYTES as u32,
        10 => LANES as u32,
        16 => model.multiprocessors,
        39 => model.threads_per_multiprocessor,
        75 => model.capability / 10,
        76 => model.capability % 10,
        97 => model.shared_bytes as u32,
        _ => return Err(refusal(Error::NOT_SUPPORTED, format!("the device's attribute {attribute} is not modelled"))),
    };
    give(value, known)
}

/// A context's handle is its card's number plus one, since null means no context.
#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: Out<'_, Handle>, device: c_int) -> Status {
    give(context, Handle(card(device)? + 1))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: Handle) -> Status {
    if context.0 > SETTINGS.cards {
        return Err(Error::INVALID_CONTEXT);
    }
    CURRENT.set(context.0.checked_sub(1));
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> Status {
    let mut driver = lock();
    driver.forbid_during_capture("cuCtxSynchronize")?;
    let marks = driver.card_marks(driver.current_card()?);
    wait_for(driver, &marks).map(drop)
}
