//! Graphs, which are captured from one stream and so are plain lists of work.

use super::stream::Work;
use super::{Driver, Handle};
use crate::finding::refusal;
use crate::status::{Error, Status};

pub struct Capture {
    /// This is `None` once a call that a capture forbids has spoiled it.
    work: Option<Vec<Work>>,
    /// Whether the capture forbids allocations that are not ordered in a stream, on any thread.
    is_global: bool,
}

impl Capture {
    pub fn record(&mut self, work: Work) -> Status {
        self.work.as_mut().map(|list| list.push(work)).ok_or(Error::CAPTURE_INVALIDATED)
    }
}

pub struct Graph {
    card: usize,
    nodes: Vec<(Handle, Work)>,
}

pub struct Executable {
    card: usize,
    work: Vec<Work>,
}

impl Driver {
    pub fn begin_capture(&mut self, stream: Handle, is_global: bool) -> Status {
        if stream == Handle::NULL {
            return Err(refusal(Error::CAPTURE_UNSUPPORTED, "the default stream cannot be captured"));
        }
        let (stream, _) = self.resolve(stream)?;
        if self.streams[stream].capture.is_some() {
            return Err(refusal(Error::ILLEGAL_STATE, "the stream is being captured already"));
        }
        self.streams[stream].capture = Some(Capture { work: Some(Vec::new()), is_global });
        Ok(())
    }

    pub fn end_capture(&mut self, stream: Handle) -> Result<Handle, Error> {
        let (stream, card) = self.resolve(stream)?;
        let capture = self.streams[stream].capture.take().ok_or(Error::ILLEGAL_STATE)?;
        let work = capture.work.ok_or(Error::CAPTURE_INVALIDATED)?;
        Ok(self.graphs.add(Graph { card, nodes: work.into_iter().map(|work| (Handle::unique(), work)).collect() }))
    }

    pub(super) fn spoil_capture(&mut self, stream: Handle, error: Error, reason: &str) -> Error {
        if let Some(capture) = &mut self.streams[stream].capture {
            capture.work = None;
        }
        refusal(error, reason)
    }

    /// For the calls that a graph could not replay.
    pub fn forbid_during_capture(&mut self, call: &str) -> Status {
        let captures = self.streams.objects_mut().filter_map(|stream| stream.capture.as_mut());
        let mut status = Ok(());
        for capture in captures.filter(|capture| capture.is_global) {
            capture.work = None;
            status = Err(refusal(Error::CAPTURE_UNSUPPORTED, format!("{call} is forbidden during a capture")));
        }
        status
    }

    pub fn nodes(&self, graph: Handle) -> Result<Vec<Handle>, Error> {
        Ok(self.graphs.get(graph)?.nodes.iter().map(|&(node, _)| node).collect())
    }

    /// The node's `CUgraphNodeType`.
    pub fn node_type(&self, node: Handle) -> Result<u32, Error> {
        let find = |(_, graph): (_, &'_ Graph)| {
            let index = graph.nodes.binary_search_by_key(&node, |&(handle, _)| handle).ok()?;
            Some(match graph.nodes[index].1 {
                Work::Copy(_) => 1,
                Work::Allocate => 10,
                Work::Free(_) => 11,
                _ => 0,
            })
        };
        self.graphs.iter().find_map(find).ok_or(Error::INVALID_VALUE)
    }

    pub fn destroy_graph(&mut self, graph: Handle) -> Status {
        self.graphs.remove(graph).map(|_| ())
    }

    pub fn instantiate(&mut self, graph: Handle) -> Result<Handle, Error> {
        let Graph { card, nodes } = self.graphs.get(graph)?;
        let work: Vec<_> = nodes.iter().map(|(_, work)| work.clone()).collect();
        if work.iter().any(|work| matches!(work, Work::Allocate | Work::Free(_))) {
            return Err(refusal(Error::NOT_SUPPORTED, "graphs that allocate or free are not modelled"));
        }
        Ok(self.executables.add(Executable { card: *card, work }))
    }

    /// Checks that the graph can be launched on the stream, and gives the stream.
    pub fn upload(&self, executable: Handle, stream: Handle) -> Result<Handle, Error> {
        let (stream, card) = self.resolve(stream)?;
        if self.executables.get(executable)?.card != card {
            return Err(refusal(Error::NOT_SUPPORTED, "a graph's launch on another card's stream is not modelled"));
        }
        Ok(stream)
    }

    pub fn launch_graph(&mut self, executable: Handle, stream: Handle) -> Status {
        let stream = self.upload(executable, stream)?;
        self.executables[executable].work.clone().into_iter().try_for_each(|work| self.submit(stream, work))
    }

    pub fn destroy_executable(&mut self, executable: Handle) -> Status {
        self.executables.remove(executable).map(|_| ())
    }
}
