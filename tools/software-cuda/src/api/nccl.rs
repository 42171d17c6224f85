//! The calls to NCCL that Burn's collectives make. All ranks are threads of one process.

use std::ffi::c_int;

use super::{Out, give};
use crate::driver::{Call, Exchange, Handle, announce, lock, wait_until};
use crate::finding::refusal;
use crate::machine::Reduction;
use crate::ptx::Type;
use crate::status::{Error, Status};

/// The types of `ncclDataType_t`, in its order.
const ELEMENTS: [&str; 12] = ["s8", "u8", "s32", "u32", "s64", "u64", "f16", "f32", "f64", "bf16", "e4m3", "e5m2"];

/// `ncclUniqueId`, which is 128 bytes with no alignment.
#[repr(C, packed)]
struct UniqueId {
    group: usize,
    _unused: [u8; 120],
}

#[repr(C)]
enum NcclResult {
    Success = 0,
    UnhandledCudaError = 1,
    InvalidArgument = 4,
}

fn answer(call: impl FnOnce() -> Status) -> NcclResult {
    let status = call();
    announce();
    match status {
        Ok(()) => NcclResult::Success,
        Err(Error::INVALID_VALUE | Error::INVALID_HANDLE) => NcclResult::InvalidArgument,
        Err(_) => NcclResult::UnhandledCudaError,
    }
}

fn element(code: u32) -> Result<Type, Error> {
    ELEMENTS.get(code as usize).and_then(|name| Type::named(name)).ok_or(Error::INVALID_VALUE)
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetUniqueId(id: Out<'_, UniqueId>) -> NcclResult {
    answer(|| give(id, UniqueId { group: Handle::unique().0, _unused: [0; 120] }))
}

/// This returns only when every rank has called it.
#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRank(communicator: Out<'_, Handle>, ranks: c_int, id: UniqueId, rank: c_int) -> NcclResult {
    answer(|| {
        let (mut driver, group, ranks) = (lock(), id.group, ranks.max(0) as usize);
        give(communicator, driver.join_group(group, ranks, rank as usize)?)?;
        wait_until(driver, |driver| driver.members_of(group) == ranks).map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclAllReduce(
    source: u64,
    target: u64,
    count: usize,
    ty: u32,
    operation: u32,
    communicator: Handle,
    stream: Handle,
) -> NcclResult {
    answer(|| {
        let (reduction, averages) = match operation {
            0 => (Reduction::Add, false),
            2 => (Reduction::Max, false),
            3 => (Reduction::Min, false),
            4 => (Reduction::Add, true),
            _ => return Err(refusal(Error::NOT_SUPPORTED, format!("NCCL's operation {operation} is not modelled"))),
        };
        let exchange = Exchange::AllReduce { reduction, averages };
        let call = Call { exchange, source: Some(source), target: Some(target), count, element: element(ty)? };
        lock().call_collective(communicator, stream, call)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclSend(
    source: u64,
    count: usize,
    ty: u32,
    peer: c_int,
    communicator: Handle,
    stream: Handle,
) -> NcclResult {
    answer(|| {
        let exchange = Exchange::Send { to: peer as usize };
        let call = Call { exchange, source: Some(source), target: None, count, element: element(ty)? };
        lock().call_collective(communicator, stream, call)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclRecv(
    target: u64,
    count: usize,
    ty: u32,
    peer: c_int,
    communicator: Handle,
    stream: Handle,
) -> NcclResult {
    answer(|| {
        let exchange = Exchange::Receive { from: peer as usize };
        let call = Call { exchange, source: None, target: Some(target), count, element: element(ty)? };
        lock().call_collective(communicator, stream, call)
    })
}
