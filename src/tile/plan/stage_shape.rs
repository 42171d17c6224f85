use super::{BANK_ROW_BYTES, Cut, Instruction, LINE_BYTES, Load, Plan, SWIZZLE_PERIOD_BYTES};
use crate::tile::layout::Element;

/// One step of one operand in shared memory. It keeps the operand's own order, so that lines are
/// stored as they were loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StageShape {
    pub element: Element,
    /// Whether rows, and so lines, run along `k`.
    pub along_k: bool,
    /// Elements in a line.
    pub width: usize,
    pub rows: usize,
    pub columns: usize,
    /// Columns are stored in panels of this many, each with all the rows.
    pub panel: usize,
    /// Elements from one row of a panel to the next.
    pub pitch: usize,
    /// An element's offset has the bits of `swizzle_mask` flipped by those `swizzle_shift` above them.
    pub swizzle_mask: usize,
    pub swizzle_shift: usize,
    /// The bytes that its address is a multiple of.
    pub alignment: usize,
    /// Whether its loader rounds f32 to tf32. `cp.async` cannot, and `mma.sync` has the same bits under every loader only
    /// if TMA does not.
    pub is_rounded: bool,
    /// Whether the kernel may move pointers, which only CUDA has and which bounds checks cannot follow.
    pub has_pointers: bool,
    /// Whether fragments are read from it and multiplied in inline PTX. CubeCL's own forms pass each register through an
    /// array, and NVRTC takes twenty times as long over those.
    pub inline_ptx: bool,
}

impl StageShape {
    pub fn new(free: Cut, plan: &Plan, element: Element, along_k: bool, width: usize) -> Self {
        let p = &plan.partitioning;
        let (rows, columns) = if along_k { (free.tile(), p.k.tile()) } else { (p.k.tile(), free.tile()) };
        let chunk = LINE_BYTES / element.bytes();
        let (panel, pitch, swizzle_mask, swizzle_shift) = match plan.instruction {
            // The layouts of TMA's swizzle modes. `ldmatrix` finds one chunk of each of eight rows in different banks.
            Instruction::Mma | Instruction::Wgmma => {
                let panel = columns.min(BANK_ROW_BYTES / element.bytes());
                // Word by word, a plane reads two chunks of each of four rows.
                let is_read_by_word = element == Element::F32 && !along_k && !matches!(plan.load, Load::Tma(_));
                if is_read_by_word { (panel, panel, panel - 2 * chunk, 2) } else { (panel, panel, panel - chunk, 3) }
            }
            // A fragment is loaded by address and stride, so its rows cannot be permuted; padding
            // them puts consecutive rows on different banks all the same. NVIDIA's fragments, which are 16 rows tall,
            // need a stride that is a multiple of 32 bytes.
            Instruction::Matrix => (columns, columns + if p.m.units < 16 { chunk } else { 2 * chunk }, 0, 0),
            // Neighbouring units read the same column a run of rows apart, which is one bank.
            Instruction::Fma if along_k => {
                let shift = (columns / width * free.run(p.width)).trailing_zeros();
                let bits = (BANK_ROW_BYTES / (width * element.bytes())).ilog2().min(shift);
                (columns, columns, ((1 << bits) - 1) * width, shift as usize)
            }
            Instruction::Fma => (columns, columns, 0, 0),
        };
        let is_wgmma = plan.instruction == Instruction::Wgmma;
        let is_rounded =
            plan.instruction.is_ptx() && element == Element::F32 && (is_wgmma || !plan.load.is_asynchronous());
        let is_swizzled_by_address = is_wgmma || matches!(plan.load, Load::Tma(_));
        Self {
            element,
            along_k,
            width,
            rows,
            columns,
            panel,
            pitch,
            swizzle_mask,
            swizzle_shift,
            alignment: if is_swizzled_by_address { SWIZZLE_PERIOD_BYTES } else { BANK_ROW_BYTES },
            is_rounded,
            has_pointers: false,
            inline_ptx: false,
        }
    }

    /// `ldmatrix` transposes only halves, so units load their own words of an f32 whose rows do not run along `k`.
    pub fn is_read_by_word(&self) -> bool {
        self.element == Element::F32 && !self.along_k
    }

    pub fn elements(&self) -> usize {
        self.columns / self.panel * self.rows * self.pitch
    }

    pub fn bytes(&self) -> usize {
        self.elements() * self.element.bytes()
    }

    pub fn panel_bytes(&self) -> usize {
        self.rows * self.pitch * self.element.bytes()
    }

    /// Lines that hold data.
    pub fn lines(&self) -> usize {
        self.rows * self.columns / self.width
    }
}
