//! Burn's `RotaryEncoding`: each pair of features times a 2 × 4 matrix, then times a table, and summed in twos.
//!
//! The kernel reads the matrix like any operand, so its values need not be Burn's signs.

use burn::backend::DType;
use burn_cubecl::tensor::CubeTensor;
use burn_ir::{BaseOperationIr, FloatOperationIr, NumericOperationIr, OperationIr, TensorIr};

use super::arithmetic::has_served_types;
use super::trail::{Trail, survivors};
use crate::bridge::formula::{Columns, RowFormula};
use crate::bridge::layout::{broadcast_strides, reshaped};
use crate::fusion::context::{peek_strided, shape};
use crate::fusion::segment::Context;
use crate::fusion::trace::ONE;
use crate::kernels::formula::Binary;
use crate::tile::Axis;
use crate::tune::Tuner;

#[derive(Clone, Default)]
pub struct Pairs {
    pub trail: Trail,
    /// How many of the product, the multiplication and the sum have come. Reshapes may lie between.
    steps: usize,
    latest: Option<TensorIr>,
}

impl Pairs {
    pub fn starting(operation: &OperationIr) -> Option<Self> {
        let input = match operation {
            OperationIr::BaseFloat(BaseOperationIr::Reshape(it)) if it.out.shape.last() != it.input.shape.last() => {
                &it.input
            }
            // Burn's module computes in the device's default type.
            OperationIr::BaseFloat(BaseOperationIr::Cast(it)) if it.out.dtype == DType::F32 => &it.input,
            _ => return None,
        };
        has_served_types(operation).then(|| Self { latest: Some(input.clone()), ..Self::default() })
    }

    /// Whether it goes on.
    pub fn take(&mut self, operation: &OperationIr) -> bool {
        let is_latest = |it: &TensorIr| self.latest.as_ref().is_some_and(|latest| latest.id == it.id);
        let is_table = |it: &TensorIr| self.trail.maker(it).is_none();
        let pair = |it: &OperationIr| match it {
            OperationIr::Float(_, FloatOperationIr::Matmul(it)) => it.lhs.shape.last().copied(),
            _ => None,
        };
        let two = self.trail.own.iter().chain([operation]).find_map(pair);
        let takes_pairs =
            |it: &TensorIr| is_latest(it) && self.trail.maker(it).is_some() && it.shape.last() == two.as_ref();
        let is_at_an_end =
            self.trail.own.is_empty() || (self.steps == 3 && !self.trail.own.iter().skip(1).any(is_cast));
        let steps = match (self.steps, operation) {
            (_, OperationIr::BaseFloat(BaseOperationIr::Reshape(it))) if is_latest(&it.input) => self.steps,
            (_, OperationIr::BaseFloat(BaseOperationIr::Cast(it))) if is_latest(&it.input) && is_at_an_end => {
                self.steps
            }
            (0, OperationIr::Float(_, FloatOperationIr::Matmul(it)))
                if takes_pairs(&it.lhs)
                    && is_table(&it.rhs)
                    && it.rhs.shape.iter().rev().skip(2).all(|it| *it == ONE) =>
            {
                1
            }
            (1, OperationIr::NumericFloat(_, NumericOperationIr::Mul(it)))
                if takes_pairs(&it.lhs) && is_table(&it.rhs) && it.lhs.shape == it.out.shape =>
            {
                2
            }
            (2, OperationIr::NumericFloat(_, NumericOperationIr::SumDim(it)))
                if takes_pairs(&it.input) && it.axis + 1 == it.input.shape.rank() =>
            {
                3
            }
            _ => return self.steps < 3 && self.trail.pass(operation, false),
        };
        (self.steps, self.latest) = (steps, operation.outputs().next().cloned());
        let goes_on =
            has_served_types(operation) && self.trail.adopt(operation) && survivors(&self.trail.own).count() == 1;
        if goes_on && steps == 3 {
            self.trail.mark();
        }
        goes_on
    }
}

fn is_cast(operation: &OperationIr) -> bool {
    matches!(operation, OperationIr::BaseFloat(BaseOperationIr::Cast(_)))
}

pub fn compute(tuner: &Tuner, operations: &[OperationIr], context: &Context) -> Option<Vec<(TensorIr, CubeTensor)>> {
    let mut factors = operations.iter().filter_map(|it| match it {
        OperationIr::Float(_, FloatOperationIr::Matmul(it)) => Some((&it.rhs, &it.out)),
        OperationIr::NumericFloat(_, NumericOperationIr::Mul(it)) => Some((&it.rhs, &it.out)),
        _ => None,
    });
    let ((matrix, _), (table, terms), result) = (factors.next()?, factors.next()?, survivors(operations).next()?);
    let plain = |it: &TensorIr| peek_strided(context, it);
    let [input, matrix, table] = [plain(operations[0].inputs().next()?)?, plain(matrix)?, plain(table)?];
    let (terms, (&features, rows)) = (shape(context, terms), input.meta.shape().split_last()?);
    let is_rotary =
        matrix.meta.shape().ends_with(&[2, 4]) && terms.ends_with(&[features, 2]) && features.is_multiple_of(2);
    (is_rotary && !terms.contains(&0)).then_some(())?;

    let mut turned = RowFormula::new(rows, features / 2);
    let pair = [0, 1].map(|first| turned.read(&input, Columns { first, step: 2 }));
    let (of_matrix, of_table) = (broadcast_strides(&matrix), broadcast_strides(&table));
    let ([.., down, across], [of_rows @ .., feature, term]) = (&of_matrix[..], &of_table[..]) else { return None };
    let (everywhere, by_row) = (vec![0; rows.len() + 1], Axis::new(terms.iter().copied().zip(of_rows.iter().copied())));
    let of_table = [by_row, Axis::new([(features / 2, 2 * feature)])];
    let sum_of_products = |rows: &mut RowFormula, [a, b, c, d]: [usize; 4]| {
        let formula = &mut rows.program.formula;
        let [first, second] = [(a, b), (c, d)].map(|(lhs, rhs)| formula.binary(Binary::Mul, lhs, rhs));
        formula.binary(Binary::Add, first, second)
    };
    let parts = [0, 1].map(|first| {
        let [[a, b], [c, d]] = [0, 1].map(|nth| {
            let signs =
                [0, 1].map(|row| turned.read_strided(&matrix, &everywhere, row * down + (2 * first + nth) * across));
            let mixed = sum_of_products(&mut turned, [pair[0], signs[0], pair[1], signs[1]]);
            [mixed, turned.read_along(&table, of_table.clone(), first * feature + nth * term)]
        });
        (sum_of_products(&mut turned, [a, b, c, d]), Columns { first, step: 2 })
    });
    turned.write(features, result.dtype, &parts).ok().filter(|()| turned.fits(tuner))?;
    let output = turned.run(tuner, "rotary", &input).ok()?.remove(0);
    Some(vec![(result.clone(), reshaped(output, shape(context, result))?)])
}
