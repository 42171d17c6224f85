//! Any custom op from the table of ops, as a statement of a random program.

use burn::backend::ops::FloatTensorOps;
use burn::backend::{Dispatch, DispatchTensor, TensorMetadata};
use burn::prelude::*;
use burn_tile::ops::table::{self, Door, SMALL, Supplier};
use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::machine::{Machine, Value, cropped};
use super::program::{Fate, Op, Pick, Program, Statement};

pub fn with_a_sample(programs: impl Strategy<Value = Program>) -> impl Strategy<Value = Program> {
    let ops = table::entries().flat_map(|entry| {
        (0..entry.small.len()).filter(|nth| entry.small[*nth].door == Door::Custom).map(|nth| Op::Sample(entry.op, nth))
    });
    (select(Vec::from_iter(ops)), any::<Index>(), programs).prop_map(|(op, place, mut program)| {
        let statement = Statement(op, Pick::Take(0), Pick::New, 0, Fate::Keep);
        program.steps.insert(place.index(program.steps.len() + 1), statement);
        program
    })
}

impl Machine<'_> {
    pub fn sample(&mut self, op: &str, nth: usize, first: Value) -> Value {
        let sample = &table::entries().find(|entry| entry.op == op).unwrap().small[nth];
        let result = (sample.call)(&mut FromProgram { first: Some(first.clamped().0), machine: self }, SMALL).unwrap();
        let shape = folded(&result.shape());
        let result = Tensor::from_dispatch(Dispatch::float_reshape(result, shape.into()));
        self.rounded(if self.backward { result } else { result.without_autodiff() }, usize::MAX).clamped()
    }
}

/// The first float operand is the program's tensor, repeated or cropped to fit. The others are new.
struct FromProgram<'a, 'b> {
    first: Option<Tensor<3>>,
    machine: &'a mut Machine<'b>,
}

impl Supplier for FromProgram<'_, '_> {
    fn floats(&mut self, shape: &[usize], learns: bool) -> DispatchTensor {
        let wanted = folded(shape);
        let operand = match self.first.take().map(|first| cropped(first, wanted)) {
            Some(first) => {
                let times: [usize; 3] = std::array::from_fn(|dim| wanted[dim].div_ceil(first.dims()[dim]));
                cropped(first.repeat(&times), wanted)
            }
            None => self.machine.leaf(wanted).0,
        };
        let operand = if learns { operand } else { operand.detach().set_require_grad(false) };
        // Small operands keep exponentials mild, and eighths are exact in tf32.
        Dispatch::float_reshape((operand / 8.0).into_dispatch(), shape.to_vec().into())
    }

    fn indices(&mut self, count: usize, below: usize) -> Tensor<1, Int> {
        let indices = (1..=count).map(|at| (at % below) as i32).collect();
        Tensor::from_data(TensorData::new(indices, [count]), self.machine.device)
    }
}

/// A shape of any rank as one of rank 3, with the same last two extents.
fn folded(shape: &[usize]) -> [usize; 3] {
    let mut extents = shape.iter().rev().copied();
    let (columns, rows) = (extents.next().unwrap_or(1), extents.next().unwrap_or(1));
    [extents.product(), rows, columns]
}
