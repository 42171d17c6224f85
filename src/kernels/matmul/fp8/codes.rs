//! FP8 codes as matrix instructions read them, which is along K.

use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::tile::{
    Axis, AxisMap, Element, Executor, LINE_BYTES, Operand, Projection, Quantization, Refusal, flat_index, launch, words,
};

/// Codes in a word.
const WORD: usize = 4;

/// Matrices of FP8 codes, packed in whole words along either axis. One dimension carries each of those axes.
pub struct Codes {
    pub buffer: Handle,
    /// It counts codes.
    pub projection: Projection,
    pub quantization: Quantization,
}

impl Codes {
    /// They become pairs where they lie, or in a transposed copy if they are packed across `k`.
    pub(super) fn pairs(&self, executor: &Executor) -> Result<Operand, Refusal> {
        let Projection { batch, free, k, .. } = &self.projection;
        let in_units = |axis: &Axis, codes: usize| Axis::new(axis.carriers().map(|it| (it.extent, it.stride / codes)));
        let pairs = Axis::new([(k.extent().div_ceil(2), 1)]);
        if k.stride() == Some(1) {
            let projection = Projection::new(in_units(batch, 2), in_units(free, 2), pairs);
            return Ok(Operand::new(self.buffer.clone(), Element::F16, projection));
        }
        // A broadcast matrix is copied once.
        let matrices = if batch.stride() == Some(0) { 1 } else { batch.extent() };
        let (rows, terms, lines) = (free.extent(), k.extent(), k.extent().div_ceil(LINE_BYTES));
        let pitch = lines * LINE_BYTES / 2;
        let copy = executor.rows(matrices * rows, pitch, Element::F16);
        let address = executor.hardware.address_type(copy.len().max(self.buffer.size_in_used() as usize))?;
        let (across, stride) = (rows / WORD, k.stride().expect("one dimension carries it") / WORD);
        let (source, target, count) = (words(&self.buffer), words(&copy.buffer), matrices * lines * across);
        let layout = TranspositionLaunch::new(in_units(batch, WORD).argument(), stride, across, terms, lines, count);
        // SAFETY: the projection lies within the source, the copy has `lines` for each row, and the kernel stops at `count`.
        unsafe { launch!(executor.flat(count), transpose_codes(address, source, target, layout)) };
        let batch = Axis::new([(batch.extent(), if matrices == 1 { 0 } else { rows * pitch })]);
        Ok(Operand::new(copy.buffer, Element::F16, Projection::new(batch, Axis::new([(rows, pitch)]), pairs)))
    }
}

#[derive(CubeType, CubeLaunch)]
struct Transposition {
    /// These three count the source's words: to a matrix, to the next term, and in one term.
    batch: AxisMap,
    stride: usize,
    across: usize,
    terms: usize,
    /// In a row of the target.
    lines: usize,
    count: usize,
}

/// Each unit reads one word of each of 16 terms, and writes a line of each of four rows. Terms past the end are zero.
#[cube(launch, launch_unchecked, address_type = "dynamic")]
fn transpose_codes(source: &[u32], target: &mut [Vector<u32, Const<4>>], layout: &Transposition) {
    let index = flat_index();
    if index < layout.count {
        let (word, line, matrix) =
            (index % layout.across, index / layout.across % layout.lines, index / layout.across / layout.lines);
        let (first, mut loaded) = (layout.batch.offset(matrix) + word, Sequence::<u32>::new());
        #[unroll]
        for nth in 0..LINE_BYTES {
            let term = line * LINE_BYTES + nth;
            loaded.push(select(term < layout.terms, source[first + min(term, layout.terms - 1) * layout.stride], 0u32));
        }
        #[unroll]
        for row in 0..WORD {
            let mut codes = Vector::<u32, Const<4>>::new(0u32);
            #[unroll]
            for nth in 0..LINE_BYTES {
                let code = (loaded[nth] >> comptime![8 * row as u32]) & 0xff;
                let at = comptime![nth / WORD];
                codes.insert(at, codes.extract(at) | (code << comptime![8 * (nth % WORD) as u32]));
            }
            target[((matrix * layout.across + word) * WORD + row) * layout.lines + line] = codes;
        }
    }
}
