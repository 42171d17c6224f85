//! The sink of a group of products.

use cubecl::prelude::*;

use crate::kernels::activation::Bias;
use crate::kernels::formula::Evaluator;
use crate::tile::{Line, Optional, Sink, Store, Width};

/// Makes one result of two members, which the same unit must write in turn.
#[derive(CubeType, CubeLaunch)]
pub struct Gate {
    /// Where the first member's lines wait.
    first: Box<[Line]>,
    /// Its totals are the two members.
    formula: Evaluator,
}

/// Adds each member's bias. All counts are in lines.
#[derive(CubeType, CubeLaunch)]
pub struct Joined {
    result: Store,
    biases: Sequence<Bias>,
    bias_lines: Sequence<usize>,
    row: usize,
    member: usize,
    gate: Optional<Gate>,
}

#[cube]
impl Sink for Joined {
    fn write(sink: &mut Self, index: usize, line: Line) {
        let (member, column) = (index / sink.member, index % sink.row);
        let mut total = line;
        #[unroll]
        for nth in 0..sink.bias_lines.len() {
            let biased = sink.biases.index(nth).added(total, min(column, sink.bias_lines[nth] - 1));
            total = select(member == nth && column < sink.bias_lines[nth], biased, total);
        }
        #[comptime]
        match &mut sink.gate.value {
            ComptimeOption::Some(gate) => {
                let cell = index - member * sink.member;
                if member == 0 {
                    gate.first[cell] = total;
                } else {
                    let mut totals = Sequence::new();
                    totals.push(gate.first[cell]);
                    totals.push(total);
                    Store::write(&mut sink.result, cell, gate.formula.last::<Width>(&Sequence::new(), &totals));
                }
            }
            ComptimeOption::None => Store::write(&mut sink.result, index, total),
        }
    }
}
