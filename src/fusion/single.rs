//! A segment of one operation that a tile kernel serves.

use std::sync::Arc;

use burn_ir::OperationIr;
use derive_new::new;

use super::context::{Outcome, conclude};
use super::segment::{Context, Fallback, Segment};
use super::unfused;
use crate::tune::Tuner;

/// `None` leaves the operation to Burn.
pub type Compute = fn(&Tuner, &OperationIr, &Context) -> Option<Outcome>;

#[derive(new)]
pub struct Single {
    tuner: Arc<Tuner>,
    operation: OperationIr,
    compute: Compute,
}

impl Segment for Single {
    fn len(&self) -> usize {
        1
    }

    fn run(&mut self, context: &mut Context, fallback: Fallback<'_>) {
        let outcome = (self.compute)(&self.tuner, &self.operation, context);
        if outcome.and_then(|it| conclude(context, &self.operation, it)).is_none() {
            unfused::run(&self.operation, context, fallback);
        }
    }
}
