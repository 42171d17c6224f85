//! Orders the work of threads that share memory.
//!
//! Each thread has a stream, which owns the memory that it allocates. CubeCL makes a reader wait for the owner's
//! stream alone, so it misses a write in place by any other stream, and a write in place waits for no reader.
//! Here a stream is settled where one of those could happen. Threads that only read the same tensors never wait.
//!
//! Under CUDA that is a wait for the device. So a result is kept out of another stream's memory where it can be, and a
//! model that was built on one thread comes to belong to the thread that trains it.
//!
//! Reading a tensor back is no block. It runs on the stream of whichever thread polls it, as on a server, and CubeCL has that
//! wait only for memory that is new to it. So between steps, a tensor's client is tied to the stream that owns its memory.

use std::cell::RefCell;

use burn_cubecl::CubeDevice;
use burn_fusion::stream::StreamId;
use burn_ir::BaseOperationIr::SliceAssign;
use burn_ir::{OperationIr, TensorId, TensorIr, TensorStatus};
use cubecl::RuntimeId;
use cubecl::client::Client;
use cubecl::future::block_on;

use super::context::{Context, handle};
use super::graph::as_append;
use super::{capture, transcript};

/// Past this many, the oldest is settled, since its thread may have ended.
const MAX_UNSETTLED: usize = 256;

/// What a stream did to some owner's memory.
#[derive(Clone, Copy, PartialEq)]
struct Access {
    stream: StreamId,
    owner: StreamId,
    overwrites: bool,
}

struct Streams {
    client: Client,
    /// Whether all streams feed one queue, which then keeps the order in which they are flushed.
    share_a_queue: bool,
    unsettled: Vec<Access>,
    first: Option<StreamId>,
    are_several: bool,
}

thread_local! {
    /// Each device runs its blocks on a thread of its own.
    static STREAMS: RefCell<Option<Streams>> = const { RefCell::new(None) };
}

/// Notes that this thread runs the blocks of `device`.
pub fn serve(device: &CubeDevice) {
    STREAMS.with_borrow_mut(|streams| {
        streams.get_or_insert_with(|| Streams {
            client: device.client(),
            share_a_queue: device.runtime() == RuntimeId::Wgpu,
            unsettled: Vec::new(),
            first: None,
            are_several: false,
        });
    });
}

/// The tensors that some operations take from others, each with whether they may overwrite it.
pub struct Inputs(Vec<(TensorId, bool)>);

impl Inputs {
    pub fn of(operations: &[OperationIr]) -> Self {
        // A write into a cache may be in place though the cache is read again or dropped only afterwards.
        let appends = matches!(operations, [it] if as_append(it).is_some())
            || matches!(operations, [OperationIr::BaseFloat(SliceAssign(_)), _]);
        let made: Vec<TensorId> = operations.iter().flat_map(OperationIr::outputs).map(|it| it.id).collect();
        let taken = inputs(operations).filter(|it| !made.contains(&it.id));
        let mut taken: Vec<_> = taken.map(|it| (it.id, appends || is_last_use(it))).collect();
        taken.sort_unstable_by_key(|&(id, may_overwrite)| (id, !may_overwrite));
        taken.dedup_by_key(|it| it.0);
        Self(taken)
    }
}

/// Has `run` launch `operations` after whatever other streams have queued on their `inputs`.
pub fn in_order(operations: &[OperationIr], inputs: &Inputs, context: &mut Context, run: impl FnOnce(&mut Context)) {
    let (stream, mut may_overwrite_another, mut held) = (StreamId::current(), false, Vec::new());
    let (mut has_own_queue, mut borrowed) = (false, Vec::new());
    with(|streams| {
        has_own_queue = !streams.share_a_queue;
        for &(input, may_overwrite) in &inputs.0 {
            let Some(handle) = handle(context, input) else { continue };
            let (owner, mut overwrites) = (handle.handle.stream, may_overwrite && handle.handle.can_mut());
            // Nothing overwrites memory that is held here. A graph's has to be overwritten, since replays read only that.
            if overwrites && owner != stream && capture::is_untouched(&handle.handle) {
                held.push(handle.handle.clone());
                overwrites = false;
            }
            streams.begin(Access { stream, owner, overwrites });
            may_overwrite_another |= overwrites && owner != stream;
            borrowed.extend((has_own_queue && owner != stream).then_some(input));
        }
    });
    if !borrowed.is_empty() {
        transcript::note_borrowing();
    }
    // Burn launches through its operands' clients.
    borrowed.iter().for_each(|it| tie(context, *it, Some(stream)));
    run(context);
    let results = || operations.iter().flat_map(OperationIr::outputs).map(|it| it.id);
    if has_own_queue {
        results().chain(borrowed).for_each(|it| tie(context, it, None));
    }
    // The owner's stream knows nothing of this write, and a read back could not settle it.
    if may_overwrite_another && results().filter_map(|it| handle(context, it)).any(|it| it.handle.stream != stream) {
        with(|streams| streams.settle(stream));
    }
}

/// Has all work through this tensor's client go to `stream`, or with none to the stream that owns its memory.
fn tie(context: &mut Context, tensor: TensorId, stream: Option<StreamId>) {
    let Some(mut tied) = handle(context, tensor).cloned() else { return };
    // SAFETY: CubeCL still orders that stream after the owner of each buffer that the work names.
    unsafe { tied.client.set_stream(stream.unwrap_or(tied.handle.stream)) };
    context.handles.register_handle(context.tensors[&tensor].id, tied);
}

/// What can be done before any block, with no sight of its memory.
pub fn before_block<'a>(operations: impl IntoIterator<Item = &'a OperationIr>) {
    let stream = StreamId::current();
    let writing = Access { stream, owner: stream, overwrites: true };
    with(|streams| {
        // If another stream had touched this one's memory since that write, it would have settled this one.
        if !streams.unsettled.contains(&writing) {
            streams.begin(Access { overwrites: inputs(operations).any(is_last_use), ..writing });
        }
    });
}

/// Follows a block that did not run [in order](in_order). It may have touched anything, and its results are not tied.
pub fn after_unseen_block() {
    with(|streams| {
        if streams.are_several || !streams.share_a_queue {
            streams.settle(StreamId::current());
        }
    });
}

fn with(act: impl FnOnce(&mut Streams)) {
    STREAMS.with_borrow_mut(|streams| streams.as_mut().map(act));
}

fn inputs<'a>(operations: impl IntoIterator<Item = &'a OperationIr>) -> impl Iterator<Item = &'a TensorIr> {
    operations.into_iter().filter(|it| !matches!(it, OperationIr::Drop(_))).flat_map(OperationIr::inputs)
}

fn is_last_use(input: &TensorIr) -> bool {
    input.status == TensorStatus::ReadWrite
}

impl Streams {
    fn begin(&mut self, access: Access) {
        let first = *self.first.get_or_insert(access.stream);
        self.are_several |= access.stream != first || access.owner != first;
        let conflicts = |it: &&Access| {
            it.stream != access.stream && it.owner == access.owner && (it.overwrites || access.overwrites)
        };
        while let Some(other) = self.unsettled.iter().find(conflicts) {
            self.settle(other.stream);
        }
        if !self.unsettled.contains(&access) {
            if self.unsettled.len() == MAX_UNSETTLED {
                self.settle(self.unsettled[0].stream);
            }
            self.unsettled.push(access);
        }
    }

    /// Puts all that `stream` has queued before whatever any stream queues next.
    fn settle(&mut self, stream: StreamId) {
        self.unsettled.retain(|it| it.stream != stream);
        let outcome = stream.executes(|| match self.share_a_queue {
            // What it records runs only when the graph is replayed, and a sync would end the capture.
            _ if self.client.is_capturing() => Ok(()),
            true => self.client.flush(),
            false => block_on(self.client.sync()),
        });
        // Whoever reads what the failed work wrote gets the error.
        outcome.unwrap_or_else(|error| log::warn!("{stream} failed: {error}"));
    }
}
