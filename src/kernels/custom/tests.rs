//! A user's arithmetic under every kind of plan that it may get.

use std::marker::PhantomData;

use cubecl::prelude::*;

use super::Contraction;
use crate::testing::{for_each_sample, random_element, random_matrices, random_plan, read_rows, rounded};
use crate::tile::{Executor, Kernel, Operand, Operands, Projection, Role, Space, Tile};
use crate::tune::Tunable;

/// Its terms are not zero on zeros, so one past the end would show.
struct Shifted;

#[cube]
impl Kernel for Shifted {
    fn add_terms(tile: &mut Tile, operands: &Operands) {
        #[unroll]
        for row in 0..tile.rows() {
            let scaled = operands.value(0usize, row) * operands.value(1usize, 0usize);
            #[unroll]
            for column in 0..tile.columns() {
                tile.add(row, column, scaled * operands.value(2usize, column) + 1.0);
            }
        }
    }
}

#[test]
fn sampled_plans_add_each_term_once() {
    for_each_sample(6, |executor @ Executor { client, hardware, .. }, _, random| {
        let (element, grain) = (random_element(random), random.choice([1, 4]).unwrap());
        let [m, n, k] = [30, 30, 500].map(|most| random.usize(1..most).next_multiple_of(grain));
        let matrices = [m, 1, n].map(|free| random_matrices(client, [1, free, k], element, random));
        let operands = matrices.iter().map(|it| {
            let projection = Projection::of_rows(it.metadata.shape(), it.metadata.strides(), &[1], &[2]);
            Operand::new(it.buffer.clone(), element, projection)
        });
        let problem = Contraction::<Shifted> {
            name: "shifted",
            roles: &[Role::Rows, Role::Terms, Role::Columns],
            operands: operands.collect(),
            space: Space { batch: 1, m, n, k },
            kernel: PhantomData,
        };
        let result = executor.rows(m, n, element);
        problem
            .run(executor, random_plan(&*problem.family(), &problem.signature(), hardware, random), &result)
            .unwrap();

        let [rows, scales, columns] = matrices.map(|it| it.values);
        let term = |cell: usize, at: usize| rows[cell / n * k + at] * scales[at] * columns[cell % n * k + at] + 1.0;
        let expected = (0..m * n).map(|cell| rounded((0..k).map(|at| term(cell, at)).sum(), element));
        assert_eq!(read_rows(client, &result, m * n), expected.collect::<Vec<_>>());
    });
}
