//! NCCL's communicators. The nth calls of the ranks on one channel meet, and none ends before all have begun.

use std::collections::HashMap;

use super::handles::Handles;
use super::progress::Stalled;
use super::stream::{Mark, Work};
use super::{Driver, Handle};
use crate::finding::{Finding, Kind, refusal};
use crate::machine::{Reduction, from_bytes};
use crate::ptx::Type;
use crate::status::{Error, Status};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exchange {
    AllReduce { reduction: Reduction, averages: bool },
    Send { to: usize },
    Receive { from: usize },
}

/// One rank's call.
#[derive(Clone, Copy)]
pub struct Call {
    pub exchange: Exchange,
    pub source: Option<u64>,
    pub target: Option<u64>,
    pub count: usize,
    pub element: Type,
}

/// The calls that match each other by their order: a group's all-reduces, or what one rank sends to another.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Channel {
    group: usize,
    route: Option<(usize, usize)>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct MeetingKey(Channel, u64);

#[derive(Clone)]
struct Meeting {
    expected: usize,
    /// Each call, with the point in its stream just before it.
    calls: Vec<(Mark, Call)>,
}

struct Communicator {
    group: usize,
    ranks: usize,
    rank: usize,
    card: usize,
    calls: HashMap<Channel, u64>,
}

#[derive(Default)]
pub struct Collectives {
    communicators: Handles<Communicator>,
    /// A meeting is removed once it has taken place.
    meetings: HashMap<MeetingKey, Meeting>,
}

impl Driver {
    pub fn join_group(&mut self, group: usize, ranks: usize, rank: usize) -> Result<Handle, Error> {
        let (card, communicators) = (self.current_card()?, &mut self.collectives.communicators);
        let clashes =
            |it: &Communicator| it.group == group && (it.ranks != ranks || it.rank == rank || it.card == card);
        if rank >= ranks || communicators.iter().any(|(_, other)| clashes(other)) {
            return Err(refusal(Error::INVALID_VALUE, "each rank of a group needs a number and a card of its own"));
        }
        Ok(communicators.add(Communicator { group, ranks, rank, card, calls: HashMap::new() }))
    }

    pub fn members_of(&self, group: usize) -> usize {
        self.collectives.communicators.iter().filter(|(_, it)| it.group == group).count()
    }

    pub fn call_collective(&mut self, communicator: Handle, stream: Handle, call: Call) -> Status {
        let (stream, stream_card) = self.resolve(stream)?;
        let before = self.end_of(stream);
        let &mut Communicator { group, ranks, rank, card, ref mut calls } =
            self.collectives.communicators.get_mut(communicator)?;
        if card != stream_card {
            return Err(refusal(Error::INVALID_VALUE, "the communicator and the stream belong to different cards"));
        }
        if self.streams[stream].capture.is_some() {
            return Err(refusal(Error::NOT_SUPPORTED, "collectives in a graph are not modelled"));
        }
        let (route, expected) = match call.exchange {
            Exchange::AllReduce { .. } => (None, ranks),
            Exchange::Send { to } if to < ranks && to != rank => (Some((rank, to)), 2),
            Exchange::Receive { from } if from < ranks && from != rank => (Some((from, rank)), 2),
            _ => return Err(refusal(Error::INVALID_VALUE, "the peer is no other rank of the group")),
        };
        let channel = Channel { group, route };
        let key = MeetingKey(channel, *calls.entry(channel).and_modify(|nth| *nth += 1).or_default());
        let meeting = self.collectives.meetings.entry(key).or_insert(Meeting { expected, calls: Vec::new() });
        meeting.calls.push((before, call));
        self.submit(stream, Work::Collective(key))
    }

    /// The first stream to come here brings the others up to their calls, and does the work of all.
    pub(super) fn meet(&mut self, key: MeetingKey) -> Result<Result<(), Finding>, Stalled> {
        let Some(Meeting { expected, calls }) = self.collectives.meetings.get(&key).cloned() else { return Ok(Ok(())) };
        if calls.len() < expected {
            return Err(Stalled);
        }
        calls.iter().try_for_each(|&(before, _)| self.advance(before))?;
        self.collectives.meetings.remove(&key);
        Ok(self.exchange(&calls))
    }

    fn exchange(&mut self, calls: &[(Mark, Call)]) -> Result<(), Finding> {
        let (_, first) = calls[0];
        let reduces = matches!(first.exchange, Exchange::AllReduce { .. });
        let agrees = |it: &Call| {
            (it.count, it.element) == (first.count, first.element) && (!reduces || it.exchange == first.exchange)
        };
        if !calls.iter().all(|(_, call)| agrees(call)) {
            return Err(Finding::new(Kind::Deadlock, "the ranks differ in a collective's count, type or operation"));
        }

        let (length, mut result) = (first.count * first.element.bytes(), Vec::new());
        for (mark, source) in calls.iter().filter_map(|&(mark, call)| Some((mark, call.source?))) {
            let terms = self.buffer(mark, source, length)?;
            match first.exchange {
                Exchange::AllReduce { reduction, .. } if !result.is_empty() => {
                    reduction.apply(first.element, &mut result, terms);
                }
                _ => result = terms.to_vec(),
            }
        }
        if matches!(first.exchange, Exchange::AllReduce { averages: true, .. }) {
            divide(&mut result, first.element, calls.len());
        }
        let mut targets = calls.iter().filter_map(|&(mark, call)| Some((mark, call.target?)));
        targets.try_for_each(|(mark, target)| self.buffer(mark, target, length).map(|it| it.copy_from_slice(&result)))
    }

    fn buffer(&mut self, mark: Mark, address: u64, length: usize) -> Result<&mut [u8], Finding> {
        if length == 0 {
            return Ok(&mut []);
        }
        let bytes = self.global.bytes(self.streams[mark.stream].card, address, length);
        bytes.map_err(|fault| Finding::new(fault.kind, format!("a collective's {}", fault.detail)))
    }
}

fn divide(sums: &mut [u8], element: Type, ranks: usize) {
    for sum in sums.chunks_exact_mut(element.bytes()) {
        let mean = match element {
            Type::Float(format) => format.nearest(format.decode(from_bytes(sum)) / ranks as f64),
            _ => (element.integer(from_bytes(sum)) / ranks as i128) as u64,
        };
        sum.copy_from_slice(&mean.to_le_bytes()[..element.bytes()]);
    }
}
