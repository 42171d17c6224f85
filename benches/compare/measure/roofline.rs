//! The device's measured ceilings, from CubeCL's own probes.

use burn_tile_examples::shapes::Precision;
use cubecl::client::Client;
use cubecl::ir::{ElemType, FloatKind};
use cubecl::std::throughput::measure_peak_throughput;
use cubecl::throughput::{
    MemoryAccess, MemorySpec, ThroughputKey, ThroughputMode, compute_throughput_key, select_cmma_tile,
};
use serde::{Deserialize, Serialize};

use super::product::Case;

#[derive(Serialize, Deserialize)]
pub struct Ceilings {
    pub bytes_per_second: f64,
    /// The better of plain f32 arithmetic and the matrix instructions for the type.
    pub flops: f64,
}

/// `None` if a probe failed: a guess would read as a measurement.
pub fn measure(client: &Client, precision: Precision) -> Option<Ceilings> {
    let bytes = MemoryAccess::Read.default_working_set().min(client.properties().memory.max_page_size);
    let read = ThroughputKey { mode: ThroughputMode::Memory(MemorySpec::new(MemoryAccess::Read, bytes)) };
    let bytes_per_second = measure_peak_throughput(client, read).ok()?.bytes_per_s(&read);

    let sums = ElemType::Float(FloatKind::F32);
    let operands = ElemType::Float(match precision {
        Precision::F32 => FloatKind::TF32,
        Precision::F16 => FloatKind::F16,
        Precision::Bf16 => FloatKind::BF16,
    });
    let peak = |fragment| {
        Some(measure_peak_throughput(client, compute_throughput_key(fragment, operands, sums)).ok()?.ops_per_s())
    };
    let mut flops = peak(None)?;
    if let Some(fragment) = select_cmma_tile(client, operands, operands, sums, (4096, 4096, 4096)) {
        flops = flops.max(peak(Some(fragment))?);
    }
    Some(Ceilings { bytes_per_second, flops })
}

impl Ceilings {
    /// The least time in which a case could move its bytes and do its arithmetic.
    pub fn floor_seconds(&self, case: &Case) -> f64 {
        let [m, n, k] = case.problem.extents().map(|extent| extent as f64);
        let bytes = (m * k + k * n + m * n) * case.precision.dtype().size() as f64;
        (bytes / self.bytes_per_second).max(2.0 * m * n * k / self.flops)
    }
}
