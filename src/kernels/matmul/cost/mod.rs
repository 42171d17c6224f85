//! What one step of a product asks of a processor.

mod cpu;
mod gpu;
mod quantized;

pub use gpu::{Access, fits_registers, resident};

use crate::signature::Signature;
use crate::tile::{Class, Element, Hardware, Load, Plan};
use crate::tune::cost::Demand;

/// `None` for a kernel whose sums would not stay in registers. Each of a window's `borders` takes some of those.
pub fn product_step(bucket: &Signature, plan: &Plan, borders: usize, hardware: &Hardware) -> Option<Demand> {
    let on_cpu =
        || bucket.scheme().map_or_else(|| cpu::product_step(bucket, plan), |it| quantized::on_cpu(bucket, plan, it));
    match (hardware.class, bucket.scheme()) {
        (Class::Gpu, Some(scheme)) if plan.load == Load::Direct => quantized::on_gpu(bucket, plan, scheme, hardware),
        (Class::Gpu, _) => gpu::product_step(bucket, plan, borders, hardware),
        (Class::Cpu, _) => on_cpu(),
        (Class::Threads, _) => Some(on_cpu()?.shared_among(plan.partitioning.planes())),
    }
}

/// Whether matrix instructions are the fast way to multiply `element` here. A CPU only emulates them.
pub fn favours_fragments(element: Element, hardware: &Hardware) -> bool {
    hardware.class == Class::Gpu && hardware.matrix_instruction(element).is_some()
}
