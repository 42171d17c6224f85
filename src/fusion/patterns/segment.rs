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
pub type Compute = Box<dyn Fn(&Tuner, &[OperationIr], &Context) -> Option<Vec<(TensorIr, CubeTensor)>> + Send>;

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
        let results = (self.compute)(&Tuner::of(&self.device.client()), &self.operations, context);
        let registered =
            results.and_then(|all| register(context, all.iter().map(|(name, tensor)| (name, tensor.clone()))));
        if registered.is_none() {
            self.apart.get_or_insert_with(|| Parts::by_bids(&self.device, &self.operations)).run(context, fallback);
        }
    }
}
