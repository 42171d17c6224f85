//! Allocations on the cards, and pinned ones on the host.

use std::collections::BTreeMap;

use super::stream::Work;
use super::{Driver, Handle};
use crate::finding::refusal;
use crate::machine::zeroed;
use crate::status::{Error, Status};

const PAGE_BYTES: usize = 4096;

/// Each allocation's size and its backing, by the address of its first whole page.
#[derive(Default)]
pub struct PinnedMemory(BTreeMap<usize, (usize, Box<[u8]>)>);

impl PinnedMemory {
    pub fn contains(&self, address: usize, length: usize) -> bool {
        self.0.range(..=address).next_back().is_some_and(|(start, (size, _))| address - start + length <= *size)
    }
}

impl Driver {
    pub fn allocate(&mut self, card: usize, bytes: usize) -> Result<u64, Error> {
        if bytes == 0 {
            return Err(Error::INVALID_VALUE);
        }
        let fits = |driver: &Self| bytes <= driver.model.memory_bytes - driver.contexts[card].allocated_bytes;
        if !fits(self) {
            // Frees that still wait in a stream may make room.
            self.card_marks(card).into_iter().for_each(|mark| _ = self.advance(mark));
        }
        let address = fits(self).then(|| self.global.allocate(card, bytes)).flatten().ok_or(Error::OUT_OF_MEMORY)?;
        self.contexts[card].allocated_bytes += bytes;
        Ok(address)
    }

    pub fn free(&mut self, address: u64) -> Status {
        let (card, bytes) = self.global.free(address).ok_or_else(|| no_allocation(address))?;
        self.contexts[card].allocated_bytes -= bytes;
        Ok(())
    }

    pub fn allocate_in_stream(&mut self, stream: Handle, bytes: usize) -> Result<u64, Error> {
        let (stream, card) = self.resolve(stream)?;
        self.submit(stream, Work::Allocate)?;
        self.allocate(card, bytes)
    }

    pub fn free_in_stream(&mut self, stream: Handle, address: u64) -> Status {
        let (stream, _) = self.resolve(stream)?;
        self.card_of(address)?;
        self.submit(stream, Work::Free(address))
    }

    pub fn card_of(&self, address: u64) -> Result<usize, Error> {
        self.global.card_of(address).ok_or_else(|| no_allocation(address))
    }

    pub fn pin(&mut self, bytes: usize) -> Result<usize, Error> {
        let mut backing = bytes.checked_add(PAGE_BYTES).and_then(zeroed).ok_or(Error::OUT_OF_MEMORY)?;
        let start = backing.as_mut_ptr().expose_provenance().next_multiple_of(PAGE_BYTES);
        self.pinned.0.insert(start, (bytes, backing));
        Ok(start)
    }

    pub fn unpin(&mut self, address: usize) -> Status {
        self.pinned.0.remove(&address).map(|_| ()).ok_or_else(|| no_allocation(address as u64))
    }
}

fn no_allocation(address: u64) -> Error {
    refusal(Error::INVALID_VALUE, format!("no allocation lies at {address:#x}"))
}
