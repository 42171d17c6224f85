//! A fold's plans on their own, including those that only a GPU would pick.

use cubecl::prelude::*;

use super::{Reducer, Values, ValuesLaunch};
use crate::Determinism;
use crate::report::{Family, Signature, Work};
use crate::testing::{client, integers, plan_samples, poisoned, read_rows, upload};
use crate::tile::{Class, Element, FoldLaunch, Folding, Hardware, Merge, Operand, Plan, Projection, Totals, View};
use crate::tune::rank;

/// Reduces a matrix whose rows are pitched with NaN.
fn assert_random_plan_is_right(client: &Client, hardware: &Hardware, seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let (reducer, dim) = ([Reducer::Sum, Reducer::Max, Reducer::ArgMin][seed as usize % 3], seed as usize / 3 % 2);
    let mut shape = [random.usize(1..40); 2];
    shape[dim] = random.usize(1..3000);
    shape[1] *= random.choice([1, 4]).unwrap();
    let strides = [shape[1].next_multiple_of(8), 1];
    let mut values = integers(shape[0] * strides[0], &mut random);
    values.chunks_mut(strides[0]).for_each(|row| row[shape[1]..].fill(f32::NAN));

    let projection = Projection::of_fold(&shape, &strides, &[1 - dim], &[dim]);
    let operand = Operand { buffer: upload(client, &values, Element::F32), element: Element::F32, projection };
    let (fold, along_k) = (reducer.fold(), operand.projection.runs_along_k());
    let folding = Folding::new(fold, Element::F32, operand.projection.clone(), along_k).reading([&operand]);
    let family = Family::Fold { fold, terms: Work::Read, sweeps: false, adds: reducer == Reducer::Sum };
    let signature =
        Signature { operation: "", family, element: Element::F32, space: folding.space(), along_k: [along_k; 2] };
    let kernel = random.choice(rank(&signature, hardware, Determinism::Off)).unwrap().plan;
    let merge = match random.usize(..3) {
        0 => Merge::Whole,
        1 if reducer == Reducer::Sum && hardware.atomic_lanes > 0 => Merge::Atomic(random.usize(2..200)),
        _ => Merge::Workspace(random.usize(2..200)),
    };
    let (plan, rows) = (Plan { merge, ..kernel }, shape[1 - dim]);

    let [result, indices] = [(); 2].map(|()| poisoned(client, [1, rows], Element::F32));
    let marks = (reducer == Reducer::ArgMin).then(|| (indices.argument(), Element::F32.stored()));
    let launch = FoldLaunch::new(client, hardware, &folding, plan).unwrap();
    let totals = Totals { marks, ..Totals::default() };
    launch.reduce_into_rows::<Values<View>>(ValuesLaunch::new(operand.view()), &result, totals).unwrap();

    let expected = |row: usize| {
        let terms = (0..shape[dim]).map(|k| values[row * strides[1 - dim] + k * strides[dim]]);
        match reducer {
            Reducer::Sum => terms.sum(),
            Reducer::Max => terms.fold(f32::MIN, f32::max),
            _ => terms.enumerate().min_by(|a, b| a.1.total_cmp(&b.1)).unwrap().0 as f32,
        }
    };
    let actual = read_rows(client, if reducer == Reducer::ArgMin { &indices } else { &result }, rows);
    assert_eq!(actual, (0..rows).map(expected).collect::<Vec<_>>(), "{reducer:?} of {shape:?} along {dim}: {plan}");
}

#[test]
fn sampled_plans_reduce_into_poisoned_memory() {
    let client = client();
    let own = Hardware::of(client.properties());
    let as_gpu = Hardware { class: Class::Gpu, ..own.clone() };
    (0..plan_samples())
        .for_each(|seed| assert_random_plan_is_right(&client, [&own, &as_gpu][seed as usize / 6 % 2], seed));
}

#[test]
#[cfg(feature = "wgpu")]
fn wgsl_reduces_without_atomics() {
    let client = crate::testing::wgsl_client();
    (0..6).for_each(|seed| assert_random_plan_is_right(&client, &Hardware::webgpu(), seed));
}
