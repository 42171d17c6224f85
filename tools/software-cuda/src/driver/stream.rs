//! Streams, and the work that waits in them.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use super::collective::MeetingKey;
use super::graph::Capture;
use super::{Copy, Driver, Handle};
use crate::kernel::Launch;
use crate::status::{Error, Status};

/// A card's queues are finite too. Beyond this length, the oldest work runs with nobody waiting for it.
const LONGEST_QUEUE: usize = 1024;

/// The point in a stream after its first `count` items of work.
#[derive(Clone, Copy)]
pub struct Mark {
    pub(super) stream: Handle,
    pub(super) count: u64,
}

#[derive(Clone)]
pub enum Work {
    Launch(Arc<Launch>),
    Copy(Arc<Copy>),
    /// Memory exists as soon as it is asked for, so this only tells a graph that it allocates.
    Allocate,
    Free(u64),
    /// Notes the stream's time for an event.
    Stamp(Arc<OnceLock<u64>>),
    Wait(Mark),
    Collective(MeetingKey),
}

pub struct Stream {
    pub card: usize,
    pub queue: VecDeque<Work>,
    pub finished: u64,
    /// The virtual time at which the finished work ended.
    pub ticks: u64,
    /// Whether a caller further up the stack is at the front of the queue.
    pub is_advancing: bool,
    pub capture: Option<Capture>,
    /// A stream that has been destroyed stays in the table, since its work still has to run.
    is_destroyed: bool,
}

impl Stream {
    pub fn new(card: usize) -> Self {
        let queue = VecDeque::new();
        Self { card, queue, finished: 0, ticks: 0, is_advancing: false, capture: None, is_destroyed: false }
    }
}

impl Driver {
    pub fn create_stream(&mut self) -> Result<Handle, Error> {
        Ok(self.streams.add(Stream::new(self.current_card()?)))
    }

    pub fn destroy_stream(&mut self, stream: Handle) -> Status {
        self.streams.get_mut(stream).map(|stream| stream.is_destroyed = true)
    }

    /// The stream that a caller's handle means, and its card, whose context must be alive.
    pub(super) fn resolve(&self, handle: Handle) -> Result<(Handle, usize), Error> {
        let handle = if handle == Handle::NULL { self.contexts[self.current_card()?].default_stream } else { handle };
        match self.streams.get(handle)? {
            Stream { is_destroyed: true, .. } => Err(Error::INVALID_HANDLE),
            &Stream { card, .. } => self.health(card).map(|()| (handle, card)),
        }
    }

    pub(super) fn end_of(&self, stream: Handle) -> Mark {
        let Stream { finished, queue, .. } = &self.streams[stream];
        Mark { stream, count: finished + queue.len() as u64 }
    }

    /// What a thread that synchronises with a stream must wait for.
    pub fn stream_mark(&mut self, stream: Handle) -> Result<Mark, Error> {
        let (stream, _) = self.resolve(stream)?;
        if self.streams[stream].capture.is_some() {
            return Err(self.spoil_capture(stream, Error::CAPTURE_UNSUPPORTED, "the host cannot wait for a capture"));
        }
        Ok(self.end_of(stream))
    }

    /// What a thread that synchronises with a whole card must wait for.
    pub fn card_marks(&self, card: usize) -> Vec<Mark> {
        self.streams.iter().filter(|(_, stream)| stream.card == card).map(|(handle, _)| self.end_of(handle)).collect()
    }

    pub(super) fn submit(&mut self, handle: Handle, work: Work) -> Status {
        let stream = &mut self.streams[handle];
        if let Some(capture) = &mut stream.capture {
            return capture.record(work);
        }
        stream.queue.push_back(work);
        if stream.queue.len() > LONGEST_QUEUE {
            let count = stream.finished + 1;
            // If a collective holds the stream up, the queue grows instead.
            _ = self.advance(Mark { stream: handle, count });
        }
        Ok(())
    }
}
