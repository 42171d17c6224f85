//! Decoding as a recorded graph, which a GPU replays in one launch.

use std::cell::RefCell;
use std::rc::Rc;

use anyhow::{Result, anyhow, ensure};
use burn::prelude::*;
use burn::tensor::{Graph, capture};

use super::fused::Fused;
use super::runner::Model;

type Step = Box<dyn FnMut() -> Result<Tensor<3>>>;

/// A graph reads the memory that it was recorded with, so these are only ever written in place.
struct Inputs {
    token: Tensor<3>,
    position: Tensor<1, Int>,
}

struct Recording {
    graph: Graph<Result<Tensor<3>>, Step>,
    inputs: Rc<RefCell<Inputs>>,
    position: usize,
}

/// It runs a first prompt as usual, and every later token by the graph.
pub struct Captured {
    model: Rc<RefCell<Fused>>,
    recording: Option<Recording>,
}

impl Captured {
    pub fn new(model: Fused) -> Self {
        Self { model: Rc::new(model.into()), recording: None }
    }

    fn step(&mut self, token: Tensor<3>) -> Result<Tensor<3>> {
        let device = token.device();
        let at = |position: usize| Tensor::<1, Int>::from_data([position as i32], &device);
        let Recording { graph, inputs, position } = self.recording.get_or_insert_with(|| {
            let (model, position) = (self.model.clone(), self.model.borrow().length());
            let inputs = Rc::new(RefCell::new(Inputs { token: token.zeros_like(), position: at(position) }));
            let read = inputs.clone();
            let step: Step =
                Box::new(move || model.borrow_mut().logits_at(read.borrow().token.clone(), &read.borrow().position));
            Recording { graph: capture(&device, step), inputs, position }
        });
        ensure!(graph.is_hardware(), "this device cannot record a graph");
        inputs.borrow_mut().token.inplace(|old| old.slice_assign(s![.., .., ..], token));
        inputs.borrow_mut().position.inplace(|old| old.slice_assign(s![..], at(*position)));
        *position += 1;
        // The writes are still in Burn's queue, which a replay goes around.
        device.sync()?;
        // SAFETY: the graph's closure owns the model and the inputs, and only this thread uses them.
        let logits = unsafe { graph.replay() }.as_ref().map_err(|cause| anyhow!("{cause:#}"))?;
        // The next replay overwrites them.
        Ok(logits.clone() + 0.0)
    }
}

impl Model for Captured {
    fn logits(&mut self, tokens: Tensor<3>, last: usize) -> Result<Tensor<3>> {
        if self.model.borrow().length() == 0 {
            return self.model.borrow_mut().logits(tokens, last);
        }
        let mut each = tokens.split(1, 1).into_iter().map(|it| self.step(it)).collect::<Result<Vec<_>>>()?;
        Ok(Tensor::cat(each.split_off(each.len() - last), 1))
    }

    fn forget(&mut self) {
        self.recording = None;
        self.model.borrow_mut().forget();
    }
}
