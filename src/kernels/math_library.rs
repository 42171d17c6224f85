//! Whether a device has `exp`, `log` and `erf`. CubeCL's LLVM compiler for CUDA takes them from the toolkit's libdevice,
//! so on a machine with only a driver every product works and the first softmax fails.

use cubecl::prelude::*;

use crate::tile::{Element, Executor, Readback, Refusal, launch};

/// `ln(exp(1)) + erf(1)`.
const EXPECTED: f32 = 1.8427008;

pub fn self_check(executor: &Executor) -> Result<Readback<()>, Refusal> {
    let result = executor.rows(1, 1, Element::F32);
    // SAFETY: one unit writes the one cell.
    unsafe { launch!((executor, 1, 1), call_library(result.argument(), 1.0)) };
    let result = executor.read(result.buffer);
    Ok(Box::pin(async move {
        match result.await?[0] {
            value if (value - EXPECTED).abs() < 1e-4 => Ok(()),
            value => {
                Err(Refusal::FailedCheck { path: "math library".into(), cause: format!("{value} is not {EXPECTED}") })
            }
        }
    }))
}

#[cube(launch, launch_unchecked)]
fn call_library(result: &mut [f32], one: f32) {
    result[0] = (one.exp() * one).ln() + Erf::erf(one);
}
