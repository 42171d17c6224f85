//! Copies of rows of bytes. One with pinned memory happens in its stream's order. One with pageable memory is done with
//! the host's bytes when its call returns.

use std::ptr;
use std::sync::Arc;

use super::stream::{Mark, Work};
use super::{Driver, Handle};
use crate::finding::{Finding, Kind, refusal};
use crate::status::Error;

pub enum Place {
    Device(u64),
    Host(usize),
    /// `submit_copy` makes this of a `Host` address that is pinned.
    Pinned(usize),
    /// `submit_copy` makes this of a pageable source.
    Staged(Vec<u8>),
}

pub struct Side {
    pub place: Place,
    pub pitch: usize,
}

pub struct Copy {
    pub target: Side,
    pub source: Side,
    pub width: usize,
    pub height: usize,
}

impl Copy {
    fn span(&self, side: &Side) -> usize {
        (self.height - 1).saturating_mul(side.pitch).saturating_add(self.width)
    }
}

impl Driver {
    /// Gives the mark that the caller must wait for, if there is one.
    ///
    /// # Safety
    /// A side on the host must be valid for its rows until the copy is done with it.
    pub unsafe fn submit_copy(&mut self, stream: Handle, mut copy: Copy) -> Result<Option<Mark>, Error> {
        let (stream, _) = self.resolve(stream)?;
        if copy.width == 0 || copy.height == 0 {
            return Ok(None);
        }
        if copy.height > 1 && copy.width > copy.source.pitch.min(copy.target.pitch) {
            return Err(refusal(Error::INVALID_VALUE, "a copy's rows are wider than their pitch"));
        }
        let spans = [copy.span(&copy.target), copy.span(&copy.source)];
        for (side, span) in [&mut copy.target, &mut copy.source].into_iter().zip(spans) {
            match side.place {
                Place::Host(address) if self.pinned.contains(address, 1) => side.place = Place::Pinned(address),
                _ => {}
            }
            self.start_of(&side.place, span).map_err(|finding| refusal(Error::INVALID_VALUE, finding.text))?;
        }

        // A graph keeps the address, and reads or writes it at each launch.
        let is_captured = self.streams[stream].capture.is_some();
        if let (Place::Host(address), false) = (&copy.source.place, is_captured) {
            // SAFETY: the caller vouches for the source.
            let bytes = unsafe { std::slice::from_raw_parts(ptr::with_exposed_provenance(*address), spans[1]) };
            copy.source.place = Place::Staged(bytes.to_vec());
        }
        let blocks = matches!(copy.target.place, Place::Host(_)) && !is_captured;
        self.submit(stream, Work::Copy(Arc::new(copy)))?;
        Ok(blocks.then(|| self.end_of(stream)))
    }

    fn start_of(&mut self, place: &Place, span: usize) -> Result<*mut u8, Finding> {
        match *place {
            Place::Device(address) => {
                // Addresses are unified, so a copy reaches any card.
                let card = self.global.card_of(address).unwrap_or(0);
                let bytes = self.global.bytes(card, address, span);
                bytes
                    .map(<[u8]>::as_mut_ptr)
                    .map_err(|fault| Finding::new(fault.kind, format!("a copy's {}", fault.detail)))
            }
            Place::Pinned(address) if !self.pinned.contains(address, span) => Err(Finding::new(
                Kind::OutOfBounds,
                format!("a copy's {span} bytes at {address:#x} are not all pinned"),
            )),
            Place::Host(address) | Place::Pinned(address) => Ok(ptr::with_exposed_provenance_mut(address)),
            Place::Staged(ref bytes) => Ok(bytes.as_ptr().cast_mut()),
        }
    }

    /// Gives the bytes that moved.
    pub(super) fn copy_now(&mut self, copy: &Copy) -> Result<usize, Finding> {
        let source = self.start_of(&copy.source.place, copy.span(&copy.source))?;
        let target = self.start_of(&copy.target.place, copy.span(&copy.target))?;
        for row in 0..copy.height {
            // SAFETY: `submit_copy`'s caller vouches for a pageable span, and `start_of` has checked any other.
            unsafe { ptr::copy(source.add(row * copy.source.pitch), target.add(row * copy.target.pitch), copy.width) };
        }
        Ok(copy.width * copy.height)
    }
}
