//! Global memory. The upper bits of an address number its allocation, and no number is used twice. So an access that
//! strays, or that follows a free, never reaches another allocation.

use std::alloc::{Layout, alloc_zeroed};
use std::ptr;

use super::{Fallible, Fault, Lanes, Mask, mask_of, per_lane};
use crate::finding::Kind;

const OFFSET_BITS: u32 = 37;

#[derive(Default)]
pub struct GlobalMemory {
    /// The first is number 1, since the addresses below it hold null and the windows onto the other state spaces.
    allocations: Vec<Allocation>,
}

struct Allocation {
    card: usize,
    /// This is empty once it has been freed.
    bytes: Box<[u8]>,
}

/// The host backs these bytes only when they are touched, so a large page of a pool costs little.
pub fn zeroed(bytes: usize) -> Option<Box<[u8]>> {
    let layout = Layout::array::<u8>(bytes).ok().filter(|_| bytes > 0)?;
    // SAFETY: the layout is not empty, and is the one with which a box of that many bytes is freed.
    unsafe {
        let start = alloc_zeroed(layout);
        (!start.is_null()).then(|| Box::from_raw(ptr::slice_from_raw_parts_mut(start, bytes)))
    }
}

#[inline(always)]
fn split(address: u64) -> (usize, usize) {
    (((address >> OFFSET_BITS) as usize).wrapping_sub(1), (address & ((1 << OFFSET_BITS) - 1)) as usize)
}

impl GlobalMemory {
    pub fn allocate(&mut self, card: usize, bytes: usize) -> Option<u64> {
        self.allocations.push(Allocation { card, bytes: zeroed(bytes)? });
        Some((self.allocations.len() as u64) << OFFSET_BITS)
    }

    /// Gives the card and the size of the allocation that started at `address`, if there was one.
    pub fn free(&mut self, address: u64) -> Option<(usize, usize)> {
        let (index, offset) = split(address);
        let allocation = self.allocations.get_mut(index).filter(|it| offset == 0 && !it.bytes.is_empty())?;
        Some((allocation.card, std::mem::take(&mut allocation.bytes).len()))
    }

    pub fn card_of(&self, address: u64) -> Option<usize> {
        self.allocations.get(split(address).0).map(|allocation| allocation.card)
    }

    /// The bytes at `address`, as `card` sees them.
    #[inline(always)]
    pub fn bytes(&mut self, card: usize, address: u64, length: usize) -> Fallible<&mut [u8]> {
        let (index, offset) = split(address);
        let is_valid = |it: &Allocation| it.card == card && offset.saturating_add(length) <= it.bytes.len();
        if self.allocations.get(index).is_some_and(is_valid) {
            Ok(&mut self.allocations[index].bytes[offset..offset + length])
        } else {
            Err(self.explain(card, address, length))
        }
    }

    /// The one allocation in which all `active` lanes have `N` aligned bytes, and each lane's offset in it. Nearly
    /// every access of a warp has one, and is then checked for all lanes at once.
    #[inline(always)]
    pub fn common_allocation<const N: usize>(
        &mut self,
        card: usize,
        active: Mask,
        addresses: &Lanes<u64>,
    ) -> Option<(&mut [u8], Lanes<u64>)> {
        let first = addresses[active.trailing_zeros() as usize];
        let (index, offset) = split(first);
        let bytes = &mut self.allocations.get_mut(index).filter(|it| it.card == card)?.bytes;
        let (start, last) = (first - offset as u64, bytes.len().checked_sub(N)? as u64);
        let offsets = per_lane(|lane| addresses[lane].wrapping_sub(start));
        let strays = mask_of(|lane| (offsets[lane] > last) | !offsets[lane].is_multiple_of(N as u64));
        (strays & active == 0).then_some((bytes, offsets))
    }

    #[cold]
    fn explain(&self, card: usize, address: u64, length: usize) -> Box<Fault> {
        let (index, offset) = split(address);
        let below_next = (1 << OFFSET_BITS) - offset;
        let place = match self.allocations.get(index) {
            _ if below_next < offset => format!("{below_next} bytes before an allocation"),
            None => "in no allocation".into(),
            Some(it) if it.bytes.is_empty() => "in an allocation that has been freed".into(),
            Some(it) if it.card != card => format!("on card {}, and not on card {card}", it.card),
            Some(it) => format!("at byte {offset} of an allocation of {}", it.bytes.len()),
        };
        Fault::new(Kind::OutOfBounds, format!("{length} bytes of global memory at {address:#x} lie {place}"))
    }
}
