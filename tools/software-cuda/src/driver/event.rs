//! Events, which order streams and time them.

use std::sync::{Arc, OnceLock};

use super::stream::{Mark, Work};
use super::{Driver, Handle};
use crate::finding::refusal;
use crate::status::{Error, Status};

/// A tick stands for about as long as the host takes over it. A tuner that repeats a launch until some time has passed
/// then stops soon, and its choices are the same in every run.
const MILLISECONDS_PER_TICK: f64 = 4e-6;

pub struct Event {
    card: usize,
    has_timing: bool,
    record: Record,
}

enum Record {
    Never,
    At(Mark, Arc<OnceLock<u64>>),
    /// The event was recorded while this stream was being captured.
    Captured(Handle),
}

impl Driver {
    pub fn create_event(&mut self, has_timing: bool) -> Result<Handle, Error> {
        Ok(self.events.add(Event { card: self.current_card()?, has_timing, record: Record::Never }))
    }

    pub fn destroy_event(&mut self, event: Handle) -> Status {
        self.events.remove(event).map(|_| ())
    }

    pub fn record_event(&mut self, event: Handle, stream: Handle) -> Status {
        let (stream, card) = self.resolve(stream)?;
        if self.events.get(event)?.card != card {
            return Err(refusal(Error::INVALID_HANDLE, "the event and the stream belong to different cards"));
        }
        self.events[event].record = if self.streams[stream].capture.is_some() {
            Record::Captured(stream)
        } else {
            let time = Arc::new(OnceLock::new());
            self.submit(stream, Work::Stamp(time.clone()))?;
            Record::At(self.end_of(stream), time)
        };
        Ok(())
    }

    pub fn make_stream_wait(&mut self, stream: Handle, event: Handle) -> Status {
        let (stream, _) = self.resolve(stream)?;
        match self.events.get(event)?.record {
            Record::Never => Ok(()),
            Record::At(..) if self.streams[stream].capture.is_some() => {
                Err(self.spoil_capture(stream, Error::CAPTURE_ISOLATION, "a capture cannot wait for work outside it"))
            }
            Record::At(mark, _) => self.submit(stream, Work::Wait(mark)),
            Record::Captured(origin) if origin == stream => Ok(()),
            Record::Captured(origin) => {
                Err(self.spoil_capture(origin, Error::NOT_SUPPORTED, "a capture of several streams is not modelled"))
            }
        }
    }

    /// What a thread that synchronises with an event must wait for.
    pub fn event_mark(&mut self, event: Handle) -> Result<Option<Mark>, Error> {
        match self.events.get(event)?.record {
            Record::Never => Ok(None),
            Record::At(mark, _) => Ok(Some(mark)),
            Record::Captured(origin) => {
                Err(self.spoil_capture(origin, Error::CAPTURED_EVENT, "the host cannot wait for a captured event"))
            }
        }
    }

    pub fn milliseconds_between(&self, start: Handle, end: Handle) -> Result<f32, Error> {
        let ticks = |event| match self.events.get(event)? {
            Event { card, has_timing: true, record: Record::At(_, time) } => {
                self.health(*card)?;
                time.get().map(|&ticks| ticks as f64).ok_or(Error::NOT_READY)
            }
            _ => Err(Error::INVALID_HANDLE),
        };
        Ok(((ticks(end)? - ticks(start)?) * MILLISECONDS_PER_TICK) as f32)
    }
}
