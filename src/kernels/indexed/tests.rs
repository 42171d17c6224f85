//! Sorts, scatters and grouped products under every kind of plan, between guards.

use cubecl::prelude::*;
use cubecl::server::Handle;

use super::{Indices, ScatterAdd, Sorted, starts_of_sizes};
use crate::kernels::matmul::Product;
use crate::testing::*;
use crate::tile::{Axis, Executor, Operand, Projection, Ragged, RaggedAxis};
use crate::tune::Tunable;

fn upload_words(client: &Client, words: &[i32]) -> Handle {
    guards::guarded(client, i32::as_bytes(words))
}

/// Some are out of range at either end.
fn random_indices(client: &Client, count: usize, extent: usize, random: &mut fastrand::Rng) -> (Indices, Vec<usize>) {
    let values: Vec<i32> = (0..count).map(|_| random.i32(-1..=extent as i32)).collect();
    let (buffer, entries) = (upload_words(client, &values), Axis::new([(count, 1)]));
    let indices = Indices {
        buffer,
        stored: i32::elem_type_native(),
        entries,
        extent,
        bases: Axis::default(),
        step: 1,
        end: extent,
    };
    (indices, values.iter().map(|it| usize::try_from(*it).unwrap_or(extent)).collect())
}

#[test]
fn a_sort_is_stable_and_finds_each_groups_start() {
    for_each_sample(5, |executor @ Executor { client, .. }, sample, random| {
        let (count, extent) = ([1, 32, 33, 1025, 700][sample % 5], random.usize(1..90));
        let (indices, keys) = random_indices(client, count, extent, random);
        let sorted = Sorted::new(executor, &indices).unwrap();
        let read = |buffer: &Handle, len: usize| -> Vec<usize> {
            u32::from_bytes(&client.read_one(buffer.clone()).unwrap())[..len].iter().map(|it| *it as usize).collect()
        };
        let mut order: Vec<usize> = (0..count).collect();
        order.sort_by_key(|entry| keys[*entry]);
        assert_eq!(read(&sorted.order, count), order);
        assert!(read(&sorted.places, count).iter().map(|place| order[*place]).eq(0..count));
        let starts: Vec<usize> = (0..extent + 2).map(|group| keys.iter().filter(|key| **key < group).count()).collect();
        assert_eq!(read(&sorted.starts(executor, extent).unwrap(), extent + 2), starts);
    });
}

#[test]
fn each_plan_of_a_scatter_adds_within_its_target() {
    for_each_sample(4, |executor @ Executor { client, hardware, .. }, _, random| {
        let (count, rows, width, element) =
            (random.usize(1..200), random.usize(1..9), random.choice([1, 3, 8]).unwrap(), random_element(random));
        let ((indices, keys), values) = (random_indices(client, count, rows, random), integers(count * width, random));
        let projection = Projection::new(Axis::default(), Axis::new([(count, width)]), Axis::new([(width, 1)]));
        let problem = ScatterAdd {
            indices: Indices { step: width, end: rows * width, ..indices },
            values: Operand::new(upload(client, &values, element), element, projection),
            cells: Axis::new([(width, 1)]),
        };
        let cell = |at: usize| {
            (0..count).filter(|entry| keys[*entry] == at / width).map(|entry| values[entry * width + at % width]).sum()
        };
        let (expected, family): (Vec<f32>, _) = ((0..rows * width).map(cell).collect(), problem.family());
        for (plan, _) in family
            .kernels(&problem.signature(), hardware)
            .into_iter()
            .filter(|it| family.check(&it.0, hardware).is_ok())
        {
            let result = executor.rows(1, rows * width, element);
            problem.run(executor, plan, &result).unwrap();
            assert_eq!(read_rows(client, &result, rows * width), expected, "{plan}");
        }
    });
}

#[test]
fn sampled_plans_of_grouped_products_write_every_cell() {
    for_each_sample(12, |executor @ Executor { client, hardware, .. }, sample, random| {
        let (element, grain, groups) = (random_element(random), random.choice([1, 8]).unwrap(), random.usize(1..6));
        let [rows, n, k] = [400, 40, 40].map(|most| random.usize(1..most).next_multiple_of(grain));
        let sizes: Vec<i32> = (0..groups).map(|_| random.i32(-60..200)).collect();
        let owners: Vec<usize> =
            (0..groups).flat_map(|group| (0..sizes[group]).map(move |_| group)).take(rows).collect();
        let sources: Vec<i32> =
            (0..rows as i32).map(|row| if sample % 4 < 2 { row } else { random.i32(0..rows as i32) }).collect();
        let gather = (sample % 4 >= 2).then(|| upload_words(client, &sources));

        let [x, weights, y] = [rows * k, groups * k * n, rows * n].map(|len| integers(len, random));
        let operand = |values: &[f32], axes: [(usize, usize); 3]| {
            let [batch, free, k] = axes.map(|it| Axis::new([it]));
            Operand::new(upload(client, values, element), element, Projection::new(batch, free, k))
        };
        let input = |row: usize, feature: usize| x[sources[row] as usize * k + feature];
        let (axis, lhs, rhs, expected): (_, _, _, Vec<f32>) = if sample % 2 == 0 {
            let term = |at: usize, term: usize| {
                Some(input(at / n, term) * weights[(owners.get(at / n)? * k + term) * n + at % n])
            };
            let cells = (0..rows * n).map(|at| (0..k).filter_map(|it| term(at, it)).sum());
            let (lhs, rhs) =
                (operand(&x, [(1, 0), (rows, k), (k, 1)]), operand(&weights, [(groups, k * n), (n, 1), (k, n)]));
            (RaggedAxis::Rows { fills_rest: true }, lhs, rhs, cells.collect())
        } else {
            let cell = |at: usize| {
                (0..owners.len())
                    .filter(|row| owners[*row] == at / (k * n))
                    .map(|row| input(row, at / n % k) * y[row * n + at % n])
                    .sum()
            };
            let (lhs, rhs) = (operand(&x, [(1, 0), (k, 1), (rows, k)]), operand(&y, [(1, 0), (n, 1), (rows, n)]));
            (RaggedAxis::Terms, lhs, rhs, (0..groups * k * n).map(cell).collect())
        };
        let starts = starts_of_sizes(executor, &upload_words(client, &sizes), groups, rows).unwrap();
        let product =
            Product::of_operands("", lhs, rhs).grouped(Ragged { starts, groups, axis }, rows, [gather, None], hardware);
        let result = executor.rows(expected.len() / n, n, element);
        product
            .run(executor, random_plan(&*product.family(), &product.signature(), hardware, random), &result)
            .unwrap();
        let expected: Vec<f32> = expected.into_iter().map(|sum| rounded(sum, element)).collect();
        assert_eq!(read_rows(client, &result, expected.len()), expected, "{sizes:?}");
    });
}
