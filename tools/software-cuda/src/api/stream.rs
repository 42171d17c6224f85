//! Streams and events.

use std::ffi::c_int;

use super::{Out, give};
use crate::driver::{Handle, lock, wait_for};
use crate::finding::refusal;
use crate::status::{Error, Status};

const STREAM_NON_BLOCKING: u32 = 1;
const EVENT_DISABLE_TIMING: u32 = 2;

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(stream: Out<'_, Handle>, flags: u32) -> Status {
    if flags != STREAM_NON_BLOCKING {
        return Err(refusal(Error::NOT_SUPPORTED, "streams that wait for the default stream are not modelled"));
    }
    give(stream, lock().create_stream()?)
}

/// A priority is only a hint.
#[unsafe(no_mangle)]
extern "C" fn cuStreamCreateWithPriority(stream: Out<'_, Handle>, flags: u32, _priority: c_int) -> Status {
    cuStreamCreate(stream, flags)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetStreamPriorityRange(least: Out<'_, c_int>, greatest: Out<'_, c_int>) -> Status {
    give(least, 0)?;
    give(greatest, -5)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(stream: Handle) -> Status {
    lock().destroy_stream(stream)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: Handle) -> Status {
    let mut driver = lock();
    let mark = driver.stream_mark(stream)?;
    wait_for(driver, &[mark]).map(drop)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitEvent(stream: Handle, event: Handle, _flags: u32) -> Status {
    lock().make_stream_wait(stream, event)
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(event: Out<'_, Handle>, flags: u32) -> Status {
    give(event, lock().create_event(flags & EVENT_DISABLE_TIMING == 0)?)
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(event: Handle) -> Status {
    lock().destroy_event(event)
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(event: Handle, stream: Handle) -> Status {
    lock().record_event(event, stream)
}

#[unsafe(no_mangle)]
extern "C" fn cuEventSynchronize(event: Handle) -> Status {
    let mut driver = lock();
    let mark = driver.event_mark(event)?;
    wait_for(driver, mark.as_slice()).map(drop)
}

#[unsafe(no_mangle)]
extern "C" fn cuEventElapsedTime_v2(milliseconds: Out<'_, f32>, start: Handle, end: Handle) -> Status {
    give(milliseconds, lock().milliseconds_between(start, end)?)
}

/// `cudarc` calls this one when it is built for CUDA 12.
#[unsafe(no_mangle)]
extern "C" fn cuEventElapsedTime(milliseconds: Out<'_, f32>, start: Handle, end: Handle) -> Status {
    cuEventElapsedTime_v2(milliseconds, start, end)
}
