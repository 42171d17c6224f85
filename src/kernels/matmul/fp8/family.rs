//! The plans of an FP8 product, and their self-check.

use cubecl::quant::scheme::{QuantValue, ScaleDtype};

use super::Codes;
use crate::kernels::matmul::self_check::{EXTENTS, check_sums, scrambled};
use crate::kernels::matmul::{Product, ProductFamily};
use crate::signature::Signature;
use crate::tile::{
    Axis, Element, Executor, Hardware, Instruction, LINE_BYTES, Merge, Path, Plan, Projection, Quantization, Readback,
    Refusal, Scheme,
};
use crate::tune::Family;
use crate::tune::cost::Demand;

const KERNEL: &str = "fp8 ";

pub struct Fp8Family {
    /// See [`Fp8::longest_step`](crate::tile::Fp8::longest_step).
    pub longest_step: usize,
}

impl Fp8Family {
    pub const ANY: Self = Self { longest_step: 64 };
}

/// Hopper's `mma.sync` only emulates FP8.
fn instruction(hardware: &Hardware) -> Instruction {
    if hardware.wgmma { Instruction::Wgmma } else { Instruction::Mma }
}

impl Family for Fp8Family {
    fn kernels(&self, bucket: &Signature, hardware: &Hardware) -> Vec<(Plan, Demand)> {
        let mut kernels = ProductFamily::AnyLoad.kernels(bucket, hardware);
        kernels.retain(|(plan, _)| plan.instruction == instruction(hardware) && self.check(plan, hardware).is_ok());
        kernels
    }

    /// Its sums depend on the length of a step, which follows the batch.
    fn batch_invariant(&self, _: &Signature, _: &Hardware) -> Vec<(Plan, Demand)> {
        Vec::new()
    }

    fn check(&self, plan: &Plan, hardware: &Hardware) -> Result<(), Refusal> {
        Refusal::unless_present(hardware.fp8, "FP8 matrix instruction")?;
        Refusal::unless(plan.instruction.is_ptx(), "FP8 is multiplied by `mma` or `wgmma`")?;
        Refusal::unless(!matches!(plan.merge, Merge::StreamK(_)), "stream-K takes no FP8")?;
        Refusal::unless_within("FP8 terms in a step", 2 * plan.partitioning.k.tile(), 2 * self.longest_step)
    }

    fn runs_untimed(&self, plan: &Plan) -> bool {
        ProductFamily::AnyLoad.runs_untimed(plan)
    }

    fn checked_as(&self) -> &'static str {
        KERNEL
    }

    fn paths(&self, hardware: &Hardware) -> Vec<Path> {
        let is_own = |it: &Path| hardware.fp8 && (it.instruction, it.element) == (instruction(hardware), Element::F16);
        hardware.paths().into_iter().filter(is_own).map(|path| Path { kernel: KERNEL, ..path }).collect()
    }

    /// One operand of each type, with a scale of 1 or 2 for each block.
    fn self_check(&self, executor: &Executor, path: Path) -> Result<Readback<()>, Refusal> {
        let [m, n, k] = EXTENTS;
        let sides = [(0, m, QuantValue::E4M3, [1, 128]), (m, n, QuantValue::E5M2, [16, 128])];
        let scale = |down: usize, across: usize| (1 + (down + across) % 2) as f32;
        let product = |_| {
            let codes = sides.map(|(first, free, value, block)| {
                let scheme = Scheme { value, block: Some(block), scale: ScaleDtype::F32, format: None };
                Codes::of_integers(executor, [free, k], scheme, |row, term| scrambled(first + row, term, 3), scale)
            });
            Product::of_codes(executor, codes).expect("codes along K need no launch")
        };
        let factor = |side: usize, free: usize, term: usize| {
            let (first, _, _, block) = sides[side];
            scrambled(first + free, term, 3) * scale(free / block[0], term / block[1])
        };
        check_sums(executor, path, product, |row, column, term| factor(0, row, term) * factor(1, column, term))
    }
}

impl Codes {
    /// Integers from -3 to 3 along `k`, with an f32 `scale` for each block. A lone last code has a zero beside it, and the
    /// rest of its line is NaN.
    pub(super) fn of_integers(
        executor: &Executor,
        [free, terms]: [usize; 2],
        scheme: Scheme,
        integer: impl Fn(usize, usize) -> f32,
        scale: impl Fn(usize, usize) -> f32,
    ) -> Self {
        const NAN: u8 = 0x7f;
        let sizes: [u8; 4] =
            if scheme.value == QuantValue::E4M3 { [0, 0x38, 0x40, 0x44] } else { [0, 0x3c, 0x40, 0x42] };
        let code = |value: f32| sizes[value.abs() as usize] | u8::from(value < 0.0) << 7;
        let pitch = terms.next_multiple_of(LINE_BYTES);
        let codes = Vec::from_iter((0..free * pitch).map(|at| match at % pitch {
            term if term < terms => code(integer(at / pitch, term)),
            term if term < terms.next_multiple_of(2) => 0,
            _ => NAN,
        }));
        let [down, across] = scheme.block.map_or([1; 2], |block| [free.div_ceil(block[0]), terms.div_ceil(block[1])]);
        let scales = Element::F32.encode((0..down * across).map(|at| scale(at / across, at % across)));
        let [buffer, scales] = [codes, scales].map(|bytes| executor.client.create_from_slice(&bytes));
        Self {
            buffer,
            projection: Projection::new(Axis::default(), Axis::new([(free, pitch)]), Axis::new([(terms, 1)])),
            quantization: Quantization {
                high: None,
                scheme,
                scales,
                scales_batch: Axis::default(),
                scale_strides: [across, 1],
                global: None,
            },
        }
    }
}
