//! Runs what a pattern found, now that sizes, strides and scalars are known.

use burn_cubecl::CubeDevice;
use burn_cubecl::tensor::CubeTensor;
use burn_ir::{OperationIr, TensorIr};
use derive_new::new;

use crate::fusion::context::register;
use crate::fusion::parts::Parts;
use crate::fusion::segment::{Context, Fallback, Segment};
use crate::tune::Tuner;

/// Each result of the operations that outlives them, unless they turn out to be something else.
pub type Compute = fn(&Tuner, &[OperationIr], &Context) -> Option<Vec<(TensorIr, CubeTensor)>>;

#[derive(new)]
pub struct Attempted {
    device: CubeDevice,
    operations: Vec<OperationIr>,
    compute: Compute,
    /// The same operations, for when that gives nothing.
    #[new(default)]
    apart: Option<Parts>,
}

impl Segment for Attempted {
    fn len(&self) -> usize {
        self.operations.len()
    }

    fn run(&mut self, context: &mut Context, fallback: Fallback<'_>) {
        match (self.compute)(&Tuner::of(&self.device.client()), &self.operations, context) {
            Some(results) => results.into_iter().for_each(|(name, tensor)| register(context, &name, tensor)),
            None => {
                self.apart.get_or_insert_with(|| Parts::by_bids(&self.device, &self.operations)).run(context, fallback)
            }
        }
    }
}
