//! A formula over rows as a product's sink, whose sums are the formula's one total.

use cubecl::prelude::*;
use cubecl::server::Handle;
use cubecl::std::FastDivmod;

use super::RowProgram;
use super::rows::Results;
use crate::tile::{Element, Hardware, Line, Refusal, Sink, SinkArg, Spot, TermFormat, Terms};

impl RowProgram {
    /// Whether a kernel that binds `taken` buffers of its own can write all outputs.
    pub fn fits_a_sink(&self, taken: usize, hardware: &Hardware) -> bool {
        taken + self.inputs.len() + self.outputs.len() <= hardware.max_bindings
    }

    /// A sink for dense rows of `columns`, in lines of at most `most`. The program reduces nothing.
    pub fn sink(
        &self,
        outputs: &[Handle],
        [columns, most]: [usize; 2],
        hardware: &Hardware,
    ) -> Result<SinkArg<Evaluate>, Refusal> {
        let (width, all) = (self.width(true, 1 << (columns | most).trailing_zeros()), Vec::from_iter(0..outputs.len()));
        let sink = EvaluateLaunch::new((self.element().stored(), width), self.results(&all, outputs, true), columns);
        let (address, bindings) = (hardware.address_type(self.index_range(outputs))?, self.inputs.len() + all.len());
        Ok(SinkArg { sink, stored: Element::F32.stored(), width, pitch: columns, address, bindings })
    }
}

#[derive(CubeType, CubeLaunch)]
pub struct Evaluate {
    _format: TermFormat,
    results: Results,
    columns: FastDivmod<usize>,
}

#[cube]
impl Sink for Evaluate {
    fn write(sink: &mut Self, index: usize, line: Line) {
        let (row, k) = sink.columns.div_mod(index * line.vector_size());
        let mut spots = Sequence::new();
        spots.push(Spot { row, k, line: index, along_k: true });
        let mut totals = Sequence::new();
        totals.push(Terms::cast_from(line));
        sink.results.write(&spots, &totals);
    }
}
