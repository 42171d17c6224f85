//! The encoding of tensor maps.

use std::slice;

use crate::finding::refusal;
use crate::machine::{Im2col, TensorMap, TensorMapRequest, Traversal};
use crate::settings::SETTINGS;
use crate::status::{Error, Status};

fn check_support(rank: usize, interleave: u32) -> Status {
    if SETTINGS.card.capability < 90 {
        Err(refusal(Error::NOT_SUPPORTED, "tensor maps need sm_90 or later"))
    } else if interleave != 0 {
        Err(refusal(Error::NOT_SUPPORTED, "interleaved tensor maps are not modelled"))
    } else if !TensorMap::RANKS.contains(&rank) {
        Err(refusal(Error::INVALID_VALUE, format!("a tensor map cannot have rank {rank}")))
    } else {
        Ok(())
    }
}

/// A list that is empty may be null.
unsafe fn list<'a, T>(start: *const T, length: usize) -> &'a [T] {
    // SAFETY: the caller of the entry point passes lists as long as the rank says.
    if length == 0 { &[] } else { unsafe { slice::from_raw_parts(start, length) } }
}

unsafe fn encode(target: *mut u8, request: &TensorMapRequest<'_>) -> Status {
    let refuse = |rule| refusal(Error::INVALID_VALUE, format!("in a tensor map, {rule}"));
    if target.is_null() || !target.addr().is_multiple_of(TensorMap::ALIGNMENT) {
        return Err(refuse("the map itself must be aligned to 64 bytes"));
    }
    let map = TensorMap::new(request).map_err(refuse)?;
    // SAFETY: the target is a `CUtensorMap`, which is large enough, and its alignment has been checked.
    unsafe {
        target.write_bytes(0, TensorMap::BYTES);
        target.cast::<TensorMap>().write(map);
    }
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuTensorMapEncodeTiled(
    map: *mut u8,
    element: u32,
    rank: u32,
    address: u64,
    extents: *const u64,
    strides: *const u64,
    box_extents: *const u32,
    steps: *const u32,
    interleave: u32,
    swizzle: u32,
    _l2_promotion: u32,
    fill: u32,
) -> Status {
    let (rank, fills_with_nan) = (rank as usize, fill != 0);
    check_support(rank, interleave)?;
    // SAFETY: the caller vouches for the map and the lists.
    unsafe {
        let (extents, strides, steps) = (list(extents, rank), list(strides, rank - 1), list(steps, rank));
        let traversal = Traversal::Tiled(list(box_extents, rank));
        encode(map, &TensorMapRequest { element, address, extents, strides, steps, traversal, swizzle, fills_with_nan })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuTensorMapEncodeIm2col(
    map: *mut u8,
    element: u32,
    rank: u32,
    address: u64,
    extents: *const u64,
    strides: *const u64,
    lower_corner: *const i32,
    upper_corner: *const i32,
    channels: u32,
    pixels: u32,
    steps: *const u32,
    interleave: u32,
    swizzle: u32,
    _l2_promotion: u32,
    fill: u32,
) -> Status {
    let (rank, fills_with_nan) = (rank as usize, fill != 0);
    check_support(rank, interleave)?;
    // SAFETY: the caller vouches for the map and the lists.
    unsafe {
        let (extents, strides, steps) = (list(extents, rank), list(strides, rank - 1), list(steps, rank));
        let [lower_corner, upper_corner] = [lower_corner, upper_corner].map(|it| list(it, rank.saturating_sub(2)));
        let traversal = Traversal::Im2col(Im2col { lower_corner, upper_corner, channels, pixels });
        encode(map, &TensorMapRequest { element, address, extents, strides, steps, traversal, swizzle, fills_with_nan })
    }
}
