//! The patterns of today's models, as the drop-in finds them and as ops.

mod caches;
mod convolution;
mod layers;
mod low_rank;
mod positions;
mod recurrent;
mod reuse;
mod rotary;
mod rows;

use burn::prelude::*;
use burn::tensor::DType;

use crate::reference::Host;
use crate::support::launches;
use crate::twin::{assert_close, flat};

type Program<'a, const D: usize> = &'a dyn Fn(&[Tensor<D>]) -> Vec<Tensor<1>>;

/// Runs `program` on noise of these shapes, and compares each result with Burn's CPU backend in f64. It gives the
/// kernels of a second run.
#[track_caller]
fn kernels_of<const D: usize>(
    case: &str,
    shapes: &[[usize; D]],
    dtype: DType,
    program: Program<'_, D>,
) -> Vec<&'static str> {
    let inputs: Vec<Host<D>> = (1..).zip(shapes).map(|(seed, shape)| Host::noise(*shape, dtype, seed)).collect();
    let upload = |dtype, device: &Device| inputs.iter().map(|it| it.upload_as(dtype, device)).collect::<Vec<_>>();
    let read = |results: Vec<Tensor<1>>| results.into_iter().map(Host::read).collect::<Vec<_>>();
    let (expected, on_device) =
        (read(program(&upload(DType::F64, &Device::flex()))), upload(dtype, &Device::default()));
    assert_close(case, &read(program(&on_device)), &expected, dtype);
    let (results, kernels) = launches(|| program(&on_device));
    assert_close(case, &read(results), &expected, dtype);
    kernels
}

fn one<const D: usize>(result: Tensor<D>) -> Vec<Tensor<1>> {
    vec![flat(result)]
}
