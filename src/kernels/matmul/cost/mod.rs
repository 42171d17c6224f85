//! What one step of a product asks of a processor.

mod cpu;
mod gpu;

pub use gpu::{Access, fits_registers};

use crate::signature::Signature;
use crate::tile::{Class, Element, Hardware, Plan};
use crate::tune::cost::Demand;

/// `None` for a kernel whose sums would not stay in registers. Each of a window's `borders` takes some of those.
pub fn product_step(bucket: &Signature, plan: &Plan, borders: usize, hardware: &Hardware) -> Option<Demand> {
    match hardware.class {
        Class::Gpu => gpu::product_step(bucket, plan, borders, hardware),
        Class::Cpu => cpu::product_step(bucket, plan),
        Class::Threads => Some(cpu::product_step(bucket, plan)?.shared_among(plan.partitioning.planes())),
    }
}

/// Whether matrix instructions are the fast way to multiply `element` here. A CPU only emulates them.
pub fn favours_fragments(element: Element, hardware: &Hardware) -> bool {
    hardware.class == Class::Gpu && hardware.matrix_instruction(element).is_some()
}
