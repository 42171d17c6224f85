//! Runs a step of fixed shapes as a recorded graph, which spares the host the work of each launch.

mod cache;
mod captured;
mod graph;
mod homes;
mod memory;
mod options;
mod queue;
mod recording;
mod script;
mod tensors;

use std::panic::resume_unwind;
use std::sync::{Mutex, TryLockError};

use self::cache::Cache;
use self::graph::Graph;
use self::homes::Homes;
pub(crate) use self::options::note_options;
use self::queue::Queue;
use self::recording::Failure;
use self::script::{Closure, Run, Runner};
use self::tensors::Signature;
pub use self::tensors::{Tensors, Visitor};
use crate::Error;
use crate::tile::IS_NATIVE;
use crate::tune::graphs::stand_for;
use crate::tune::is_requested;

const DEFAULT_CAPACITY: usize = 8;

/// The signatures of the inputs and of the state.
type Key = [Signature; 2];

/// A closure from inputs `I` to a result `O`, with a state `S`, that is recorded once and then replayed.
///
/// The first [call](Self::call) with each set of shapes and types runs the closure. The second records it, and later ones
/// replay that graph on the new inputs. Each result has memory of its own, and the state is updated in place.
///
/// The closure must do the same whenever its shapes are the same. A replay does not run it, so whatever varies has to be
/// an input or a part of the state. It just runs where no graph can be recorded: without [`install`](crate::install), on a
/// device that records none, and with tensors that have autodiff.
///
/// ```
/// use burn::prelude::*;
/// use burn_tile::Replay;
///
/// burn_tile::install()?;
/// let device = Device::default();
/// let mut add = Replay::with_state(Tensor::<1>::zeros([4], &device), |total: &mut Tensor<1>, x: Tensor<1>| {
///     *total = total.clone() + x;
///     total.clone().sum()
/// });
/// for step in 1..=4 {
///     let sum = add.call(Tensor::ones([4], &device))?;
///     assert_eq!(sum.into_scalar::<f32>(), 4.0 * step as f32);
/// }
/// # Ok::<(), burn_tile::Error>(())
/// ```
pub struct Replay<'a, I, O, S = ()> {
    closure: Box<Closure<'a, I, O, S>>,
    state: S,
    homes: Homes,
    cache: Cache<Key, Graph<O>>,
    /// The stream and the device of all graphs.
    queue: Option<Queue>,
    replays: u64,
    recordings: u64,
}

impl<'a, I: Tensors, O: Tensors> Replay<'a, I, O> {
    /// For a closure with no state. It is `Fn` and `Sync` so that what it captures cannot change unnoticed in a cell.
    pub fn new(closure: impl Fn(I) -> O + Send + Sync + 'a) -> Self {
        Self::with_state((), move |(), inputs| closure(inputs))
    }
}

impl<'a, I: Tensors, O: Tensors, S: Tensors> Replay<'a, I, O, S> {
    /// For a closure that updates a state, such as a cache. A call that changes the state's shapes is never recorded.
    pub fn with_state(state: S, closure: impl Fn(&mut S, I) -> O + Send + Sync + 'a) -> Self {
        let (closure, homes, cache) = (Box::new(closure), Homes::default(), Cache::new(DEFAULT_CAPACITY));
        Self { closure, state, homes, cache, queue: None, replays: 0, recordings: 0 }
    }

    /// Keeps at most this many graphs, in place of 8. The least recently used makes room. With 0, the closure just runs.
    #[must_use]
    pub fn with_capacity(self, graphs: usize) -> Self {
        Self { cache: Cache::new(graphs), ..self }
    }

    /// The state after the latest call. A tensor that is cloned from it keeps its values.
    pub fn state(&self) -> &S {
        &self.state
    }

    /// The state, to change in any way. The next call with each set of shapes runs the closure, and its graph is kept if
    /// the closure still does the same.
    pub fn state_mut(&mut self) -> &mut S {
        self.cache.doubt_all();
        &mut self.state
    }

    /// The state after the latest call.
    pub fn into_state(self) -> S {
        self.state
    }

    /// How many calls a graph has served.
    pub fn replays(&self) -> u64 {
        self.replays
    }

    /// How many graphs have been recorded.
    pub fn recordings(&self) -> u64 {
        self.recordings
    }

    /// How many graphs are kept now.
    pub fn graphs(&self) -> usize {
        self.cache.len()
    }

    /// Gives what the closure would give for these inputs, and updates the state as it would.
    ///
    /// # Errors
    /// [`Error::Replay`] if a graph would do something else than the closure: its operations or scalars differ between
    /// runs, or it draws random numbers, uploads a tensor, or reads one on the host. The state is then as it was.
    ///
    /// Now and then the closure runs in place of its graph. If it differs only then, the state has taken that run.
    pub fn call(&mut self, mut inputs: I) -> Result<O, Error> {
        let key = [Signature::of(&mut inputs), Signature::of(&mut self.state)];
        if !self.open_queue(&key) {
            return Ok((self.closure)(&mut self.state, inputs));
        }
        let Self { closure, state, homes, cache, queue: Some(queue), .. } = self else { unreachable!("it is open") };
        let mut runner = Runner { closure: &**closure, state, homes, queue };

        if let Some(kept) = cache.find(&key) {
            if let Err(cause) = kept.graph.check(queue, homes, runner.state) {
                log::debug!("a graph is dropped, since {cause}");
                cache.discard_latest();
            } else if let Some(replays) = kept.take_audit() {
                let (result, difference) = runner.audit(&kept.graph, inputs, replays);
                let may_differ = std::mem::take(&mut kept.is_in_doubt);
                difference.iter().for_each(|_| cache.discard_latest());
                return difference.filter(|_| !may_differ).map_or(Ok(result), |cause| Err(Error::Replay { cause }));
            } else {
                return Ok(self.replay(inputs));
            }
        }

        match cache.is_due(&key).then(|| alone(|| runner.record(&inputs))).flatten() {
            Some(Ok(graph)) => {
                cache.insert(key, graph);
                self.recordings += 1;
                return Ok(self.replay(inputs));
            }
            Some(Err(Failure::Refused(cause))) => return Err(Error::Replay { cause }),
            Some(Err(Failure::Panicked(payload))) => resume_unwind(payload),
            Some(Err(Failure::Unsupported)) => *cache = Cache::new(0),
            Some(Err(Failure::Failed(cause))) => {
                log::warn!("a closure runs without a graph for now, since its recording failed: {cause}");
                cache.back_off();
            }
            None => {}
        }

        let mut result = (runner.closure)(runner.state, inputs);
        if Signature::of(&mut result).fits(&queue.device) && Signature::of(runner.state) == key[1] {
            // A result that shared the state's memory would drive the state from where the other graphs have it.
            if cache.len() > 0 && !key[1].tensors.is_empty() {
                runner.settle(&mut result, None);
            }
            cache.count_run(key);
        }
        Ok(result)
    }

    fn replay(&mut self, inputs: I) -> O {
        self.replays += 1;
        self.cache.count_replay().replay(self.queue.as_ref().expect("it is open"), &mut self.state, inputs)
    }

    /// Whether a graph could serve this call. One belongs to a stream, so all are dropped when another thread calls.
    fn open_queue(&mut self, key: &Key) -> bool {
        let Some(device) = key.iter().find_map(Signature::device) else { return false };
        // Inside another closure that is being observed, these operations are a part of that one's.
        let may_record = IS_NATIVE && crate::fusion::is_running() && !options::is_noting();
        // A search that the program has asked for needs to see each call.
        if !may_record || is_requested() || cubecl::dry_run::dry_run() || !key.iter().all(|it| it.fits(device)) {
            return false;
        }
        if !self.queue.as_ref().is_some_and(|it| it.serves(device)) {
            self.cache.clear();
            (self.homes, self.queue) = (Homes::default(), Queue::open(device));
        }
        self.queue.as_ref().is_some_and(|it| !it.client.is_capturing())
    }
}

impl<I: Tensors, O: Tensors, S: Tensors> Runner<'_, I, O, S> {
    /// Runs the closure in place of its graph, and tells how the two differ. It is all that the tuner sees of the graph's
    /// work, so it also counts for the `replays` since the last one.
    fn audit(&mut self, graph: &Graph<O>, inputs: I, replays: u64) -> (O, Option<String>) {
        self.queue.drained(move || stand_for(replays));
        let outcome = self.observe(inputs, None);
        self.queue.drained(|| stand_for(0));
        let Run { result, script, settled } = outcome.unwrap_or_else(|payload| resume_unwind(payload));
        // Operations that meet an error do not run, and then tell nothing of the memory that they read.
        let in_captured = || graph.script.difference_in_captured(&script).filter(|_| settled.is_some());
        (result, graph.script.difference(&script).or_else(in_captured))
    }
}

/// Runs `record` unless another thread is recording. Under CUDA, its waits for the device would end that one's capture.
fn alone<R>(record: impl FnOnce() -> R) -> Option<R> {
    static RECORDING: Mutex<()> = Mutex::new(());
    let turn = RECORDING.try_lock();
    (!matches!(turn, Err(TryLockError::WouldBlock))).then(record)
}
