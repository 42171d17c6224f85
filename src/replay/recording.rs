//! Records a closure as a graph, and leaves its state as it was.

use std::any::Any;
use std::sync::Arc;

use burn_cubecl::tensor::CubeTensor;
use cubecl::client::Client;

use super::captured::Captured;
use super::graph::{Graph, Launch};
use super::memory::{allocation, copy, overwrite};
use super::queue::{Queue, specs};
use super::script::{Run, Runner, Script, Settled};
use super::tensors::{Signature, Tensors};

/// Nothing may be allocated while a graph records, so this many runs first take the very memory that it will take.
const STEADY_RUNS: usize = 2;
/// The first run is never steady, nor is one that finds a further tensor of the state not to be written in place.
const MOST_RUNS: usize = 6;

pub enum Failure {
    /// A graph would not do what the closure does. The text ends a sentence about the closure.
    Refused(String),
    /// The device records no graphs.
    Unsupported,
    /// It may work another time.
    Failed(String),
    Panicked(Box<dyn Any + Send>),
}

impl<I: Tensors, O: Tensors, S: Tensors> Runner<'_, I, O, S> {
    pub fn record(&mut self, inputs: &I) -> Result<Graph<O>, Failure> {
        let (queue, plan_changes) = (self.queue, crate::tune::graphs::changes());
        let capture = Capture::prepare(queue)?;
        let (inputs, slots) = copied(queue, inputs)?;
        let (mut saved, _) = copied(queue, self.state)?;
        let (graph, Run { mut result, script, .. }, settled) = match self.rehearse_and_record(&inputs, capture) {
            Ok(recorded) => recorded,
            Err(failure) => {
                *self.state = saved;
                return Err(failure);
            }
        };

        let (mut tensors, count) = (queue.take(self.state), settled.state.len());
        let results = specs(&tensors);
        tensors.extend(queue.take(&mut saved));
        let restored = queue.submit(tensors, &results, move |mut state, _| {
            state.split_off(count).into_iter().zip(&state).for_each(|(saved, home)| overwrite(home, saved));
            Ok(state)
        });
        queue.put(&mut saved, &mut restored.into_iter());
        *self.state = saved;

        let read = script.transcript.captured().expect("the runs captured the same memory");
        let read = read.into_iter().map(|(id, memory)| (id, allocation(memory))).collect();
        let captured = queue.ask(Vec::new(), |none, handles| (none, Captured::find(read, handles))).1;
        drop(queue.take(&mut result));
        let launch = Launch { graph, inputs: slots, results: settled.results };
        let captured = Arc::new(captured.expect("work with no inputs always runs"));
        Ok(Graph::new(launch, result, settled.state, script, captured, plan_changes))
    }

    /// The state is carried from run to run, so that whatever the closure counts in it shows as a difference.
    fn rehearse_and_record(
        &mut self,
        inputs: &I,
        capture: Capture<'_>,
    ) -> Result<(cubecl::client::Graph, Run<O>, Settled), Failure> {
        let signature = Signature::of(self.state);
        let mut places = self.settle(&mut (), None).ok_or_else(holds_an_error)?.state;
        let (mut last, mut runs, mut steady) = (None::<Script>, 0, 0);
        while steady < STEADY_RUNS {
            if runs == MOST_RUNS {
                return Err(Failure::Failed("its state keeps moving in memory".into()));
            }
            let Run { script, settled, .. } =
                self.observe(inputs.clone(), Some(places.clone())).map_err(Failure::Panicked)?;
            // The first run may move a captured tensor out of memory that it shares.
            let difference = last.as_ref().and_then(|last| {
                last.difference(&script).or_else(|| last.difference_in_captured(&script).filter(|_| runs > 1))
            });
            if script.state != signature {
                return Err(Failure::Refused("changes the shapes or constants of its state in some runs".into()));
            }
            let now = settled.ok_or_else(holds_an_error)?.state;
            if let Some(cause) = script.transcript.unrepeatable().map(String::from).or(difference) {
                return Err(Failure::Refused(cause));
            }
            steady = if runs > 0 && now == places { steady + 1 } else { 0 };
            (last, runs, places) = (Some(script), runs + 1, now);
            self.queue.device.sync().map_err(failed)?;
        }

        let last = last.expect("there was a run");
        // CubeCL would draw the stream that releases such memory into the capture, which then cannot end.
        if last.transcript.borrows {
            return Err(Failure::Failed("it reads a tensor that another thread made, which no graph can here".into()));
        }
        capture.start()?;
        let outcome = self.observe(inputs.clone(), None);
        let graph = capture.stop();
        // The same closure has just run several times, and all that differs now is that the host cannot wait for it.
        let waits = "failed while it was recorded, as it does if it reads a tensor on the host or waits for the device";
        let mut run = outcome.map_err(|_| Failure::Refused(waits.into()))?;
        if let Some(cause) = last.difference(&run.script) {
            return Err(Failure::Refused(cause));
        }
        let (graph, settled) = (graph?, run.settled.take().ok_or_else(holds_an_error)?);
        match last.difference_in_captured(&run.script) {
            Some(cause) => Err(Failure::Refused(cause)),
            None if settled.state != places => Err(Failure::Failed("its state moved in the recorded run".into())),
            None if cubecl::dry_run::dry_run() => Err(Failure::Failed("a dry run began".into())),
            None => Ok((graph, run, settled)),
        }
    }
}

/// The value with a copy of each tensor, and those copies.
fn copied<T: Tensors>(queue: &Queue, value: &T) -> Result<(T, Vec<CubeTensor>), Failure> {
    let mut value = value.clone();
    let copy_all = |tensors: Vec<CubeTensor>, _: &_| {
        let copies: Vec<CubeTensor> = tensors.into_iter().map(copy).collect();
        (copies.clone(), copies)
    };
    let copies = queue.update(&mut value, copy_all).ok_or_else(holds_an_error)?;
    queue.client.check(copies.iter().map(|it| &it.handle)).map_err(failed)?;
    Ok((value, copies))
}

fn holds_an_error() -> Failure {
    Failure::Failed("a tensor holds an error, or is one that no graph can give".into())
}

fn failed(error: impl ToString) -> Failure {
    Failure::Failed(error.to_string())
}

/// A capture on the current stream. Dropping it ends it, since a stream that is left capturing runs nothing.
struct Capture<'a>(&'a Queue);

impl<'a> Capture<'a> {
    fn prepare(queue: &'a Queue) -> Result<Self, Failure> {
        Self::call(queue, Client::graph_prepare)?;
        if queue.client.is_capturing() { Ok(Self(queue)) } else { Err(Failure::Unsupported) }
    }

    fn start(&self) -> Result<(), Failure> {
        Self::call(self.0, Client::start_capture)
    }

    fn stop(self) -> Result<cubecl::client::Graph, Failure> {
        Self::call(self.0, Client::stop_capture)
    }

    fn call<R: Send + 'static>(
        queue: &Queue,
        step: fn(&Client) -> Result<R, cubecl::server::ServerError>,
    ) -> Result<R, Failure> {
        let client = queue.client.clone();
        queue.drained(move || step(&client)).map_err(failed)
    }
}

impl Drop for Capture<'_> {
    fn drop(&mut self) {
        if self.0.client.is_capturing() {
            // This ends a capture that was only prepared, and gives an error since there is no graph.
            drop(Self::call(self.0, Client::stop_capture));
        }
    }
}
