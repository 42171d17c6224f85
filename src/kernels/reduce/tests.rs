//! A row reduction's plans on their own, including those that only a GPU would pick.

use fastrand::Rng;

use super::{Reducer, RowFamily, Values, ValuesLaunch, Work};
use crate::testing::{for_each_sample, random_element, random_matrices, random_plan, read_rows, rounded};
use crate::tile::{
    Element, Executor, Hardware, MarksLaunch, Operand, Projection, ReductionLaunch, RowReduction, Totals, View,
};

fn assert_random_plan_is_right(
    executor @ Executor { client, hardware, .. }: &Executor,
    sample: usize,
    random: &mut Rng,
) {
    let reducer = [Reducer::Sum, Reducer::Max, Reducer::ArgMin, Reducer::TopK][sample % 4];
    let element = Some(random_element(random)).filter(|it| hardware.elements.contains(it)).unwrap_or(Element::F32);
    let grain = random.choice([1, 4, 8]).unwrap();
    let [rows, terms] = [40, 3000].map(|most| random.usize(1..most).next_multiple_of(grain));
    let x = random_matrices(client, [1, rows, terms], element, random);

    let projection = Projection::of_rows(x.metadata.shape(), x.metadata.strides(), &[1], &[2]);
    let operand = Operand::new(x.buffer, element, projection);
    let (combiner, along_k) = (reducer.combiner(), operand.projection.runs_along_k());
    let reduction = RowReduction::new(combiner, element, operand.projection.clone(), along_k).reading([&operand]);
    let family = RowFamily { combiner, work: Work::Read, sweeps: false, adds: reducer == Reducer::Sum };
    let signature = family.signature(reducer.name(), &reduction);

    let [result, indices] = [element, Element::F32].map(|element| executor.rows(1, rows, element));
    let marks = (reducer == Reducer::ArgMin).then(|| MarksLaunch::new((Element::F32.stored(), 1), indices.argument()));
    let launch =
        ReductionLaunch::new(executor, &reduction, random_plan(&family, &signature, hardware, random)).unwrap();
    let totals = Totals { marks, ..Totals::default() };
    launch.reduce_into_rows::<Values<View>>(ValuesLaunch::new(operand.view()), &result, totals).unwrap();

    let expected = x.values.chunks(terms).map(|row| match reducer {
        Reducer::Sum => rounded(row.iter().sum(), element),
        Reducer::Max | Reducer::TopK => row.iter().copied().fold(f32::MIN, f32::max),
        _ => row.iter().enumerate().min_by(|a, b| a.1.total_cmp(b.1)).unwrap().0 as f32,
    });
    let actual = read_rows(client, if reducer == Reducer::ArgMin { &indices } else { &result }, rows);
    assert_eq!(actual, expected.collect::<Vec<_>>());
}

#[test]
fn sampled_plans_reduce_into_poisoned_memory() {
    for_each_sample(30, assert_random_plan_is_right);
}

#[test]
#[cfg(feature = "wgpu")]
fn wgsl_reduces_without_atomics() {
    let client = crate::testing::wgsl_client();
    for sample in 0..6 {
        let test = || {
            assert_random_plan_is_right(
                &crate::testing::guarded(&client, Hardware::webgpu()),
                sample,
                &mut Rng::with_seed(sample as u64),
            )
        };
        crate::testing::guards::watching(&client, test);
    }
}
