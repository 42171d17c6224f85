//! Plans on their own, into memory that the test controls.

use burn_std::Metadata;
use cubecl::future::block_on;
use cubecl::prelude::*;
use cubecl::zspace::Tiling;

use super::ProductLaunch;
use super::self_check::self_check;
use crate::kernels::matmul::{Product, Strided};
use crate::testing::*;
use crate::tile::{Destination, Element, Executor, Grid, Hardware, Load, Merge, Path, Plan, Producer, Refusal, Rows};
use crate::tune::Tunable;

const MERGES: [Merge; 4] = [Merge::Whole, Merge::Atomic(3), Merge::Workspace(3), Merge::StreamK(5)];

/// The kernel with each merge that the device has.
fn with_merges(kernel: Plan, product: &Product, hardware: &Hardware) -> Vec<Plan> {
    let plans = MERGES.into_iter().map(|merge| Plan { merge, ..kernel });
    plans.filter(|plan| is_accepted(plan.check(&product.space, Element::F32, hardware))).collect()
}

#[test]
fn sampled_plans_write_every_cell_and_no_other() {
    for_each_sample(24, |executor @ Executor { client, hardware, .. }, _, random| {
        let (element, grain) = (random_element(random), random.choice([1, 1, 4, 8]).unwrap());
        let [m, n, k] = [70, 70, 700].map(|most| random.usize(1..most).next_multiple_of(grain));
        let batch = random.choice([1, 1, 3]).unwrap();
        let [lhs, rhs] = [[batch, m, k], [batch, k, n]].map(|shape| random_matrices(client, shape, element, random));
        let [left, right] = [&lhs, &rhs].map(|it| Strided::new(&it.buffer, &it.metadata));
        let product = Product::new(&left, &right, &[], [element; 2]);
        let pitch = n.next_multiple_of(random.choice([1, 8]).unwrap());
        let result = Rows { columns: n, ..executor.rows(batch * m, pitch, element) };
        let plan = random_plan(&*product.family(), &product.signature(), hardware, random);
        product.run(executor, plan, &result).unwrap();
        // A result that is its own accumulator is zeroed whole.
        let is_zeroed = matches!(Grid::new(&product.space, &plan).merge, Merge::Atomic(_)) && element == Element::F32;

        for (at, actual) in read_rows(client, &result, batch * m * pitch).into_iter().enumerate() {
            let (row, column) = (at / pitch, at % pitch);
            if column >= n {
                assert!(
                    if is_zeroed { actual == 0.0 } else { actual.is_nan() },
                    "the padding of row {row} holds {actual}"
                );
                continue;
            }
            let terms = (0..k).map(|term| lhs.values[row * k + term] * rhs.values[(row / m * k + term) * n + column]);
            assert_eq!(actual, rounded(terms.sum(), element), "row {row}, column {column}");
        }
    });
}

#[test]
fn sampled_plans_read_any_stored_tile() {
    for_each_sample(8, |executor @ Executor { client, hardware, .. }, _, random| {
        let [rows, columns] = [(); 2].map(|()| random.choice([1, 3, 4, 6, 8, 32]).unwrap());
        let (m, down, across) = (random.usize(1..20), random.usize(1..9), random.usize(1..5));
        let (n, k) = (across * columns, down * rows);
        let [left, right] = [m * k, k * n].map(|len| integers(len, random));
        let [lhs, rhs] = [&left, &right].map(|values| upload(client, values, Element::F32));
        let tiles = Metadata::new([down, across, rows, columns], [n * rows, rows * columns, columns, 1]);
        let tiles = tiles.with_tiling(Tiling::new(&[2, 2]).unwrap()).unwrap();
        let plain = Metadata::new([m, k], [k, 1]);
        let product = Product::new(&Strided::new(&lhs, &plain), &Strided::new(&rhs, &tiles), &[], [Element::F32; 2]);
        let stored = |term: usize, j: usize| {
            right[((term / rows * across + j / columns) * rows + term % rows) * columns + j % columns]
        };
        let cell = |at: usize| (0..k).map(|term| left[at / n * k + term] * stored(term, at % n)).sum();

        let result = executor.rows(m, n, Element::F32);
        product
            .run(executor, random_plan(&*product.family(), &product.signature(), hardware, random), &result)
            .unwrap();
        let expected: Vec<f32> = (0..m * n).map(cell).collect();
        assert_eq!(read_rows(client, &result, m * n), expected, "tiles of {rows}x{columns}");
    });
}

#[test]
fn adding_to_pitched_rows_leaves_their_padding() {
    let executor @ Executor { client, .. } = &Executor::of(&client());
    let (product, sums) = integer_product(client, [7, 29, 90], "NN", 1);
    let before: Vec<f32> = (0..7 * 32).map(|index| index as f32).collect();
    let added = |index: usize| if index % 32 < 29 { sums[index / 32 * 29 + index % 32] } else { 0.0 };
    let expected: Vec<f32> = before.iter().enumerate().map(|(index, value)| value + added(index)).collect();

    let kernel = "m1x1x4 n1x8x4 k1x1x4 v4 fma direct whole".parse().unwrap();
    for plan in with_merges(kernel, &product, &Hardware::of(client.properties())) {
        let buffer = client.create_from_slice(f32::as_bytes(&before));
        let rows = Rows { buffer, element: Element::F32, columns: 29, pitch: 32 };
        ProductLaunch::new(executor, &product, plan).unwrap().store_rows(&rows, Destination::AddTo).unwrap();
        assert_eq!(read(client, &rows.buffer), expected, "{plan}");
    }
}

/// A range of zero gives a small product the kernels of an operand past 2^31 elements.
#[test]
fn wide_indices_are_right_or_refused() {
    let executor @ Executor { client, .. } = &Executor::of(&client());
    let hardware = Hardware { narrow_range: 0, ..Hardware::of(client.properties()) };
    let (product, expected) = integer_product(client, [7, 28, 90], "TN", 1);
    for plan in with_merges("m1x1x4 n1x8x4 k1x1x4 v4 fma direct whole".parse().unwrap(), &product, &hardware) {
        let result = executor.rows(7, 28, Element::F32);
        executor.fill(&result.buffer, f32::NAN.to_bits()).unwrap();
        let outcome = product.run(&Executor { hardware: hardware.clone(), ..executor.clone() }, plan, &result);
        assert_eq!(outcome.is_ok(), hardware.wide_addresses, "{plan}: {outcome:?}");
        assert_eq!(read(client, &result.buffer) == expected, hardware.wide_addresses, "{plan}");
    }
}

/// Some drivers end a kernel's loops after a fixed number of turns.
#[test]
fn a_unit_may_walk_a_million_steps() {
    let executor @ Executor { client, .. } = &Executor::of(&client());
    let (product, expected) = integer_product(client, [1, 2, 1 << 20], "NT", 1);
    let result = executor.rows(1, 2, Element::F32);
    let plan = "m1x1x1 n1x2x1 k1x1x1 v1 fma direct whole".parse().unwrap();
    product.run(executor, plan, &result).unwrap();
    assert_eq!(read(client, &result.buffer)[..2], expected);
}

#[test]
#[cfg(feature = "wgpu")]
fn wgsl_splits_k_without_atomics() {
    let executor @ Executor { client, .. } = &Executor { hardware: Hardware::webgpu(), ..Executor::of(&wgsl_client()) };
    let (product, expected) = integer_product(client, [19, 36, 333], "NT", 1);
    for kernel in ["m1x1x4 n1x2x4 k1x4x4 v4 fma direct", "m2x4x2 n1x2x4 k1x1x8 v4 fma staged:2"] {
        let plan = format!("{kernel} workspace:3").parse().unwrap();
        let result = executor.rows(19, 36, Element::F32);
        product.run(executor, plan, &result).unwrap();
        assert_eq!(read(client, &result.buffer), expected, "{plan}");
    }
}

#[test]
fn every_path_passes_its_self_check() {
    let executor = Executor::of(&client());
    for path in executor.hardware.paths() {
        assert_eq!(self_check(&executor, path).and_then(block_on), Ok(()), "{path}");
    }
}

#[test]
fn a_self_check_fails_on_wrong_sums() {
    let executor = Executor { hardware: with_half_planes(), ..Executor::of(&client()) };
    let (instruction, _) = executor.hardware.matrix_instruction(Element::F16).unwrap();
    let path = Path { kernel: "", instruction, load: Load::FALLBACK, element: Element::F16 };
    let outcome = self_check(&executor, path).and_then(block_on);
    assert!(matches!(&outcome, Err(Refusal::FailedCheck { cause, .. }) if cause.contains("sums wrong")), "{outcome:?}");
}
