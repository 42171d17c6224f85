//! Decoding as a recorded graph, which a GPU replays in one launch.

use std::cell::RefCell;
use std::rc::Rc;

use anyhow::{Result, anyhow};
use burn::prelude::*;
use burn::tensor::{Graph, capture};

use super::fused::Fused;
use super::model::Model;

/// Computes the logits of the token in [`Inputs`]. A graph records it.
type DecodeToken = Box<dyn FnMut() -> Result<Tensor<3>>>;

/// A graph reads the memory that it was recorded with, so these are only ever written in place.
struct Inputs {
    token: Tensor<3>,
    position: Tensor<1, Int>,
}

struct Recording {
    graph: Graph<Result<Tensor<3>>, DecodeToken>,
    inputs: Rc<RefCell<Inputs>>,
    position: usize,
}

/// It runs a prompt as usual, and single tokens by a graph. A device that records none runs their operations again.
pub struct Captured {
    model: Rc<RefCell<Fused>>,
    recording: Option<Recording>,
}

impl Captured {
    pub fn new(model: Fused) -> Self {
        Self { model: Rc::new(model.into()), recording: None }
    }

    /// The next step overwrites the logits that it gives.
    fn step(&mut self, token: Tensor<3>) -> Result<Tensor<3>> {
        let device = token.device();
        let at = |position: usize| Tensor::<1, Int>::from_data([position as i32], &device);
        let Recording { graph, inputs, position } = self.recording.get_or_insert_with(|| {
            let (model, position) = (self.model.clone(), self.model.borrow().length());
            let inputs = Rc::new(RefCell::new(Inputs { token: token.zeros_like(), position: at(position) }));
            let read = inputs.clone();
            let decode: DecodeToken =
                Box::new(move || model.borrow_mut().logits_at(read.borrow().token.clone(), &read.borrow().position));
            Recording { graph: capture(&device, decode), inputs, position }
        });
        inputs.borrow_mut().token.inplace(|old| old.slice_assign(s![.., .., ..], token));
        inputs.borrow_mut().position.inplace(|old| old.slice_assign(s![..], at(*position)));
        *position += 1;
        // The writes are still in Burn's queue, which a replay goes around.
        device.sync()?;
        // SAFETY: the graph's closure owns the model and the inputs, and only this thread uses them.
        let logits = unsafe { graph.replay() }.as_ref().map_err(|cause| anyhow!("{cause:#}"))?;
        Ok(logits.clone())
    }
}

impl Model for Captured {
    fn logits(&mut self, tokens: Tensor<3>, last: usize) -> Result<Tensor<3>> {
        if tokens.dims()[1] == 1 && self.model.borrow().length() > 0 {
            return self.step(tokens);
        }
        // The graph ends here, since the caches may move.
        if let Some(position) = self.recording.take().map(|it| it.position) {
            self.model.borrow_mut().catch_up(position)?;
        }
        self.model.borrow_mut().logits(tokens, last)
    }

    fn forget(&mut self) {
        self.recording = None;
        self.model.borrow_mut().forget();
    }
}
