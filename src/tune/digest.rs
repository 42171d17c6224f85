//! A small summary of every cell of a result, so that two plans can be compared through one buffer.

use cubecl::prelude::*;

use crate::tile::{Element, Executor, Instruction, Plan, Readback, Refusal, Rows, flat_index, launch};

/// A prime, so that no tile or row length sends a fault's cells to the same few bins.
const BINS: usize = 16_381;

/// For each bin, the sum of its cells under scrambled signs, and the sum of their squares.
pub struct Digest(Vec<[f32; 2]>);

impl Digest {
    pub fn of(executor: &Executor, result: &Rows, cells: usize) -> Result<Readback<Self>, Refusal> {
        let (bins, address) = (cells.min(BINS), executor.hardware.address_type(cells)?);
        let (sums, element) = (executor.rows(bins, 2, Element::F32), result.element.stored());
        let on = executor.flat(bins);
        // SAFETY: the result has this many cells, and `sums` two words for each bin.
        unsafe { launch!(on, digest_cells(address, result.argument(), sums.argument(), cells, bins, element)) };
        let sums = executor.read(sums.buffer);
        Ok(Box::pin(async move { Ok(Self(sums.await?.as_chunks().0[..bins].to_vec())) }))
    }

    /// Zeros and NaN look the same whichever terms a kernel missed.
    pub fn can_judge(&self) -> bool {
        self.mean_square().is_normal()
    }

    /// Whether `other` differs from this trusted digest by rounding alone.
    pub fn matches(&self, other: &Self, tolerance: f64) -> bool {
        let typical = self.mean_square();
        self.0.iter().zip(&other.0).all(|([sum, squares], [other, _])| {
            f64::from((sum - other).abs()) <= tolerance * f64::from(*squares).max(typical).sqrt()
        })
    }

    fn mean_square(&self) -> f64 {
        self.0.iter().map(|[_, squares]| f64::from(*squares)).sum::<f64>() / self.0.len() as f64
    }
}

/// How far two right plans may differ, relative to a typical cell: the order of `k` f32 additions,
/// and one rounding of the result or, in tf32, of each operand.
pub fn tolerance(element: Element, k: usize, plans: [&Plan; 2]) -> f64 {
    let tf32 = plans.iter().any(|plan| plan.instruction != Instruction::Fma);
    let rounding = match element {
        Element::F32 if !tf32 => f64::from(f32::EPSILON),
        Element::F32 | Element::F16 => half::f16::EPSILON.to_f64(),
        Element::Bf16 => half::bf16::EPSILON.to_f64(),
    };
    4.0 * (rounding + f64::from(f32::EPSILON) * (k as f64).sqrt())
}

#[cube(launch, launch_unchecked, address_type = "dynamic")]
fn digest_cells<E: Numeric>(result: &[E], sums: &mut [f32], cells: usize, bins: usize, #[define(E)] _type: ElemType) {
    let bin = flat_index();
    if bin < bins {
        let mut signed = 0.0f32;
        let mut squares = 0.0f32;
        for cell in range_stepped(bin, cells, bins) {
            let value = f32::cast_from(result[cell]);
            signed += select((cell as u32 * 0x9E37_79B1u32) >> 31 == 0, value, -value);
            squares += value * value;
        }
        sums[2 * bin] = signed;
        sums[2 * bin + 1] = squares;
    }
}
