//! Allocations and copies.

use super::{Out, give};
use crate::driver::{Copy, Handle, Place, Side, lock, wait_for};
use crate::finding::refusal;
use crate::status::{Error, Status};

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(address: Out<'_, u64>, bytes: usize) -> Status {
    let mut driver = lock();
    driver.forbid_during_capture("cuMemAlloc")?;
    let card = driver.current_card()?;
    give(address, driver.allocate(card, bytes)?)
}

/// This waits for the whole card, as a real driver does.
#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> Status {
    let mut driver = lock();
    driver.forbid_during_capture("cuMemFree")?;
    let marks = driver.card_marks(driver.card_of(address)?);
    wait_for(driver, &marks)?.free(address)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocAsync(address: Out<'_, u64>, bytes: usize, stream: Handle) -> Status {
    give(address, lock().allocate_in_stream(stream, bytes)?)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeAsync(address: u64, stream: Handle) -> Status {
    lock().free_in_stream(stream, address)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocHost_v2(address: Out<'_, usize>, bytes: usize) -> Status {
    let mut driver = lock();
    driver.forbid_during_capture("cuMemAllocHost")?;
    driver.current_card()?;
    give(address, driver.pin(bytes)?)
}

/// This waits for the whole card, as a real driver does.
#[unsafe(no_mangle)]
extern "C" fn cuMemFreeHost(address: usize) -> Status {
    let mut driver = lock();
    driver.forbid_during_capture("cuMemFreeHost")?;
    let marks = driver.card_marks(driver.current_card()?);
    wait_for(driver, &marks)?.unpin(address)
}

unsafe fn submit(stream: Handle, copy: Copy) -> Status {
    let mut driver = lock();
    // SAFETY: the caller of the entry point vouches for the host's memory.
    let mark = unsafe { driver.submit_copy(stream, copy) }?;
    wait_for(driver, mark.as_slice()).map(drop)
}

fn one_row(target: Place, source: Place, bytes: usize) -> Copy {
    let side = |place| Side { place, pitch: bytes };
    Copy { target: side(target), source: side(source), width: bytes, height: 1 }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoDAsync_v2(target: u64, source: usize, bytes: usize, stream: Handle) -> Status {
    // SAFETY: the caller vouches for the source.
    unsafe { submit(stream, one_row(Place::Device(target), Place::Host(source), bytes)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoHAsync_v2(target: usize, source: u64, bytes: usize, stream: Handle) -> Status {
    // SAFETY: the caller vouches for the target.
    unsafe { submit(stream, one_row(Place::Host(target), Place::Device(source), bytes)) }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoDAsync_v2(target: u64, source: u64, bytes: usize, stream: Handle) -> Status {
    // SAFETY: neither side is on the host.
    unsafe { submit(stream, one_row(Place::Device(target), Place::Device(source), bytes)) }
}

/// An address knows its card, so the contexts add nothing.
#[unsafe(no_mangle)]
extern "C" fn cuMemcpyPeerAsync(
    target: u64,
    _: Handle,
    source: u64,
    _: Handle,
    bytes: usize,
    stream: Handle,
) -> Status {
    cuMemcpyDtoDAsync_v2(target, source, bytes, stream)
}

/// The fields that `CUDA_MEMCPY2D` has for each side.
#[repr(C)]
struct PitchedSide {
    x: usize,
    y: usize,
    memory_type: u32,
    host: usize,
    device: u64,
    array: usize,
    pitch: usize,
}

#[repr(C)]
struct PitchedCopy {
    source: PitchedSide,
    target: PitchedSide,
    width: usize,
    height: usize,
}

impl PitchedSide {
    fn side(&self) -> Result<Side, Error> {
        let offset = self.y * self.pitch + self.x;
        let place = match self.memory_type {
            1 => Place::Host(self.host + offset),
            2 => Place::Device(self.device + offset as u64),
            other => return Err(refusal(Error::NOT_SUPPORTED, format!("the memory type {other} is not modelled"))),
        };
        Ok(Side { place, pitch: self.pitch })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpy2DAsync_v2(copy: Option<&PitchedCopy>, stream: Handle) -> Status {
    let &PitchedCopy { ref source, ref target, width, height } = copy.ok_or(Error::INVALID_VALUE)?;
    // SAFETY: the caller vouches for a side on the host.
    unsafe { submit(stream, Copy { target: target.side()?, source: source.side()?, width, height }) }
}
