//! What one step of a product asks of a processor.

mod cpu;
mod gpu;

use crate::signature::Signature;
use crate::tile::{Class, Element, Hardware, Plan};
use crate::tune::cost::Demand;

/// `None` for a kernel whose sums would not stay in registers.
pub fn product_step(bucket: &Signature, plan: &Plan, hardware: &Hardware) -> Option<Demand> {
    match hardware.class {
        Class::Gpu => gpu::product_step(bucket, plan, hardware),
        Class::Cpu => cpu::product_step(bucket, plan),
    }
}

/// Whether matrix instructions are the fast way to multiply `element` here. A CPU only emulates them.
pub fn favours_fragments(element: Element, hardware: &Hardware) -> bool {
    hardware.class == Class::Gpu && hardware.fragment(element).is_some()
}

/// Whether the device has matrix instructions for `element` that tile kernels cannot use.
pub fn forgoes_fragments(element: Element, hardware: &Hardware) -> bool {
    !hardware.fixed_plane && hardware.fragments.iter().any(|(input, _)| *input == element)
}
