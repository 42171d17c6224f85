use super::{Cut, Instruction, Plan};
use crate::tile::layout::Element;

/// Shared memory serves this many bytes at once, one word from each bank.
pub const BANK_ROW_BYTES: usize = 128;

/// One step of one operand in shared memory. It keeps the operand's own order, so that lines are
/// stored as they were loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StageShape {
    /// Whether rows, and so lines, run along `k`.
    pub along_k: bool,
    /// Elements in a line.
    pub width: usize,
    pub rows: usize,
    pub columns: usize,
    /// Elements from one row to the next.
    pub pitch: usize,
    /// A line's index has its low `swizzle_bits` flipped by the bits `swizzle_shift` above them.
    pub swizzle_bits: u32,
    pub swizzle_shift: u32,
}

impl StageShape {
    pub fn new(free: Cut, plan: &Plan, element: Element, along_k: bool, width: usize) -> Self {
        let p = &plan.partitioning;
        let (rows, columns) = if along_k { (free.tile(), p.k.tile()) } else { (p.k.tile(), free.tile()) };
        let mut shape = Self { along_k, width, rows, columns, pitch: columns, swizzle_bits: 0, swizzle_shift: 0 };
        match plan.instruction {
            // A fragment is loaded by address and stride, so its rows cannot be permuted; padding
            // them puts consecutive rows on different banks all the same.
            Instruction::Matrix => shape.pitch += Self::skew(element),
            // Neighbouring units read the same column a run of rows apart, which is one bank.
            Instruction::Fma if along_k => {
                shape.swizzle_shift = (columns / width * free.run(p.width)).trailing_zeros();
                let lines_across_banks = BANK_ROW_BYTES / (width * element.bytes());
                shape.swizzle_bits = lines_across_banks.ilog2().min(shape.swizzle_shift);
            }
            Instruction::Fma => {}
        }
        shape
    }

    /// Elements of padding after each row of a stage that feeds fragments.
    pub fn skew(element: Element) -> usize {
        16 / element.bytes()
    }

    pub fn elements(&self) -> usize {
        self.rows * self.pitch
    }

    /// Lines that hold data.
    pub fn lines(&self) -> usize {
        self.rows * self.columns / self.width
    }
}
