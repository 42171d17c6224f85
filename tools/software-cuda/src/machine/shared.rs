//! A block's shared memory.

use std::ops::Range;

use super::shadow::Shadow;
use super::{Access, Accessor, Fallible, Fault, check_alignment};
use crate::finding::Kind;
use crate::ptx::SHARED_BASE;

/// The bytes that a swizzle moves together.
pub const CHUNK: usize = 16;

/// Where a chunk lies when chunks change places within each `span` bytes. A span of one chunk moves nothing.
#[inline]
pub fn swizzle(address: usize, span: usize) -> usize {
    address ^ ((address >> 7) * CHUNK) & (span - 1)
}

#[derive(Default)]
pub struct SharedMemory {
    bytes: Vec<u8>,
    pub shadow: Shadow,
}

impl SharedMemory {
    /// The bytes start as NaN in every format, so that a read of them shows even when the kernel goes on.
    pub fn reset(&mut self, bytes: usize) {
        self.bytes.clear();
        self.bytes.resize(bytes, 0xff);
        self.shadow.reset(bytes);
    }

    #[inline(always)]
    fn offset(&self, address: usize, length: usize) -> Fallible<usize> {
        check_alignment(address as u64, length)?;
        match address.checked_sub(SHARED_BASE) {
            Some(offset) if offset + length <= self.bytes.len() => Ok(offset),
            _ => Err(self.out_of_bounds(address, length)),
        }
    }

    #[cold]
    fn out_of_bounds(&self, address: usize, length: usize) -> Box<Fault> {
        let (offset, size) = (address as i64 - SHARED_BASE as i64, self.bytes.len());
        Fault::new(Kind::OutOfBounds, format!("{length} bytes of shared memory lie at byte {offset} of {size}"))
    }

    #[inline(always)]
    pub fn read<const N: usize>(&mut self, by: &Accessor<'_>, address: usize) -> Fallible<[u8; N]> {
        let offset = self.offset(address, N)?;
        self.shadow.read(by, offset, N);
        let mut bytes = [0; N];
        bytes.copy_from_slice(&self.bytes[offset..offset + N]);
        Ok(bytes)
    }

    #[inline(always)]
    pub fn write<const N: usize>(&mut self, by: &Accessor<'_>, address: usize, bytes: [u8; N]) -> Fallible<()> {
        let offset = self.offset(address, N)?;
        let target = &mut self.bytes[offset..offset + N];
        self.shadow.write(by, offset, N, *target == bytes);
        target.copy_from_slice(&bytes);
        Ok(())
    }

    #[inline]
    pub fn read_by_async_proxy(&mut self, by: &Accessor<'_>, address: usize) -> Fallible<[u8; CHUNK]> {
        let bytes = self.read(by, address)?;
        self.shadow.enter_async_proxy(by, address - SHARED_BASE, CHUNK);
        Ok(bytes)
    }

    pub fn write_by_async_proxy(&mut self, by: &Accessor<'_>, address: usize, bytes: [u8; CHUNK]) -> Fallible<()> {
        let offset = self.offset(address, CHUNK)?;
        self.shadow.enter_async_proxy(by, offset, CHUNK);
        self.write(by, address, bytes)
    }

    /// Completes a copy into `addresses`, which its write has already held to the bounds.
    pub fn land(&mut self, finisher: Access, addresses: &Range<usize>) {
        self.shadow.land(finisher, addresses.start - SHARED_BASE, addresses.len());
    }
}
