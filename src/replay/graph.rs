//! A recorded graph: whether it still does what its closure would, and its replay.

use std::sync::Arc;

use burn_cubecl::tensor::CubeTensor;
use burn_fusion::observer::FusionObservation;

use super::captured::Captured;
use super::homes::Homes;
use super::memory::{Place, copy, overwrite};
use super::queue::Queue;
use super::script::Script;
use super::tensors::Tensors;

/// CubeCL's graph, with the memory that it reads its inputs from and writes its results to. The program never sees that.
pub struct Launch {
    pub graph: cubecl::client::Graph,
    pub inputs: Vec<CubeTensor>,
    pub results: Vec<CubeTensor>,
}

pub struct Graph<O> {
    launch: Arc<Launch>,
    /// The closure's result, with its tensors taken out.
    result: O,
    state: Arc<[Place]>,
    pub script: Script,
    captured: Arc<Captured>,
    _watch: Option<FusionObservation>,
    plan_changes: u64,
}

impl<O: Tensors> Graph<O> {
    pub fn new(
        launch: Launch,
        result: O,
        state: Vec<Place>,
        script: Script,
        captured: Arc<Captured>,
        plan_changes: u64,
    ) -> Self {
        Self {
            launch: launch.into(),
            result,
            state: state.into(),
            script,
            _watch: captured.watch(),
            captured,
            plan_changes,
        }
    }

    /// Brings the state home. Unless that is where the graph has it, and all else is as it was recorded, it tells why not.
    pub fn check(&self, queue: &Queue, homes: &Homes, state: &mut impl Tensors) -> Result<(), &'static str> {
        let (homes, places, captured) = (homes.clone(), self.state.clone(), self.captured.clone());
        // Burn frees what another thread dropped only once the queue is empty.
        queue.drained(|| ());
        let verdict = queue.update(state, move |tensors, handles| {
            let tensors = homes.settle(tensors, places.len());
            let verdict = if !captured.are_unchanged(handles) {
                Err("a tensor that it captured has changed")
            } else if !tensors.iter().map(Place::of).eq(places.iter().cloned()) {
                Err("its state has moved, or is shared")
            } else {
                Ok(())
            };
            (tensors, verdict)
        });
        verdict.unwrap_or(Err("its state holds an error"))?;
        if crate::tune::graphs::changes() == self.plan_changes { Ok(()) } else { Err("a plan has changed") }
    }

    /// Queues a replay. The state has just passed the [check](Self::check), or has just been recorded with.
    pub fn replay(&self, queue: &Queue, state: &mut impl Tensors, mut inputs: impl Tensors) -> O {
        let (launch, count, client) = (self.launch.clone(), self.state.len(), queue.client.clone());
        let mut tensors = queue.take(state);
        tensors.extend(queue.take(&mut inputs));
        let results = [&self.script.state.tensors[..], &self.script.result.tensors].concat();
        let tensors = queue.submit(tensors, &results, move |mut state, _| {
            launch.inputs.iter().zip(state.split_off(count)).for_each(|(slot, input)| overwrite(slot, input));
            // A launch passes on the failure of what it reads, and a replay does not.
            client.check(launch.inputs.iter().chain(&state).map(|it| &it.handle)).map_err(|it| it.to_string())?;
            // SAFETY: the graph guards the pages of all its memory, so none of that is freed or reused. Of that memory, it
            // writes only its own and the state's, which the check found unshared. This runs on the stream that recorded
            // it, as an operation that ends the state's tensors, so the drop-in orders other streams' work around it.
            unsafe { launch.graph.replay() }.map_err(|it| it.to_string())?;
            state.extend(launch.results.iter().cloned().map(copy));
            Ok(state)
        });
        let (mut tensors, mut result) = (tensors.into_iter(), self.result.clone());
        queue.put(state, &mut tensors);
        queue.put(&mut result, &mut tensors);
        result
    }
}
