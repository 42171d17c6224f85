//! Takes over Burn's products.

mod fuser;
mod segment;

use burn_cubecl::CubeDevice;
use burn_cubecl::fusion::{CubeFuser, OptimizationProvider};

pub struct Provider;

impl OptimizationProvider for Provider {
    type Operation = segment::Segment;

    fn fuser(&self, device: &CubeDevice) -> CubeFuser {
        super::watch::include_this_thread();
        CubeFuser::new(fuser::TileFuser::new(device.clone()))
    }
}
