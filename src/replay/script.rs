//! Runs the closure once, and writes down all that a graph would fix of that run.

use std::panic::{AssertUnwindSafe, catch_unwind};

use burn_cubecl::tensor::CubeTensor;
use burn_ir::TensorId;

use super::homes::Homes;
use super::memory::{Place, allocation};
use super::options::noting;
use super::queue::{Queue, specs};
use super::tensors::{Signature, Tensors};
use crate::fusion::transcript::{self, Transcript};

pub type Closure<'a, I, O, S> = dyn Fn(&mut S, I) -> O + Send + Sync + 'a;

/// A closure with what it runs on.
pub struct Runner<'a, I, O, S> {
    pub closure: &'a Closure<'a, I, O, S>,
    pub state: &'a mut S,
    pub homes: &'a Homes,
    pub queue: &'a Queue,
}

pub struct Script {
    pub transcript: Transcript,
    options: Vec<String>,
    pub result: Signature,
    pub state: Signature,
}

pub struct Run<O> {
    pub result: O,
    pub script: Script,
    /// It is `None` if a tensor holds an error, or is one that no graph can give.
    pub settled: Option<Settled>,
}

pub struct Settled {
    pub state: Vec<Place>,
    pub results: Vec<CubeTensor>,
}

impl<I: Tensors, O: Tensors, S: Tensors> Runner<'_, I, O, S> {
    /// The state is settled. Those of its tensors that move from where they were `before` get a held home.
    pub fn observe(&mut self, mut inputs: I, before: Option<Vec<Place>>) -> std::thread::Result<Run<O>> {
        // Each input gets an id of its own, which shows when it ends and is the same kind of id in every run.
        let taken = self.queue.take(&mut inputs);
        let results = specs(&taken);
        self.queue.put(&mut inputs, &mut self.queue.submit(taken, &results, |it, _| Ok(it)).into_iter());
        let given = [ids(self.queue, &mut inputs), ids(self.queue, self.state)].concat();
        let _listening = transcript::listen();
        self.queue.drained(move || transcript::begin(given));

        let (outcome, options) = noting(|| catch_unwind(AssertUnwindSafe(|| (self.closure)(self.state, inputs))));
        let mut result = outcome.inspect_err(|_| drop(self.queue.drained(|| transcript::end(&[]))))?;
        let (of_result, of_state) = (Signature::of(&mut result), Signature::of(self.state));
        let (mut settled, mut alive) = (None, Vec::new());
        if of_result.fits(&self.queue.device) && of_state.fits(&self.queue.device) {
            settled = self.settle(&mut result, before);
            alive = [ids(self.queue, &mut result), ids(self.queue, self.state)].concat();
        }
        let transcript = self.queue.drained(move || transcript::end(&alive));
        Ok(Run { result, script: Script { transcript, options, result: of_result, state: of_state }, settled })
    }

    /// Brings the state [home](Homes::settle), and moves any `result` out of its memory.
    pub fn settle(&mut self, result: &mut impl Tensors, before: Option<Vec<Place>>) -> Option<Settled> {
        let (homes, mut tensors) = (self.homes.clone(), self.queue.take(self.state));
        let count = tensors.len();
        tensors.extend(self.queue.take(result));
        let (tensors, settled) = self.queue.ask(tensors, move |tensors, _| {
            let tensors = homes.settle(tensors, count);
            let (state, results) = tensors.split_at(count);
            if let Some(before) = before {
                homes.hold_moved(state, &before);
            }
            let settled = Settled { state: state.iter().map(Place::of).collect(), results: results.to_vec() };
            (tensors, settled)
        });
        let mut tensors = tensors.into_iter();
        self.queue.put(self.state, &mut tensors);
        self.queue.put(result, &mut tensors);
        settled
    }
}

fn ids(queue: &Queue, value: &mut impl Tensors) -> Vec<TensorId> {
    let tensors = queue.take(value);
    let ids = tensors.iter().map(|it| it.id).collect();
    queue.put(value, &mut tensors.into_iter());
    ids
}

impl Script {
    /// The first way in which the `later` run's operations differ, as the end of a sentence.
    pub fn difference(&self, later: &Self) -> Option<String> {
        let options = || {
            let (own, other) = self.options.iter().zip(&later.options).find(|(own, other)| own != other)?;
            Some(format!("called a custom op as `{own}`, and then as `{other}`"))
        };
        let gives_another = self.result != later.result || self.state != later.state;
        let values = || gives_another.then(|| "gave other shapes or constants in a later run".into());
        self.transcript.difference(&later.transcript).or_else(options).or_else(values)
    }

    /// The same for the tensors that it captures.
    pub fn difference_in_captured(&self, later: &Self) -> Option<String> {
        let memory = |it: &Self| {
            let place = |it: &cubecl::server::Handle| (allocation(it), it.offset_start, it.offset_end);
            Some(it.transcript.captured()?.into_iter().map(|it| place(it.1)).collect::<Vec<_>>())
        };
        let cause = "reads a tensor that changes between runs, or comes from another thread or device each time. \
                     Pass that tensor as an input, or keep it in the state";
        memory(self).is_none_or(|own| Some(own) != memory(later)).then(|| cause.into())
    }
}
