//! Attention's plans on their own, including those that only a GPU would pick.

use cubecl::ir::UIntKind;
use cubecl::prelude::*;
use fastrand::Rng;

use super::*;
use crate::testing::{self, for_each_sample, guards, random_element, random_plan, rounded};
use crate::tile::{Element, Executor, Hardware, Instruction, Rows};
use crate::tune::Family;

/// A tensor's values in row-major order, and its buffer, in which all else is NaN.
struct Tensor {
    shape: [usize; 4],
    values: Vec<f32>,
    heads: Heads,
}

fn indices(shape: [usize; 4]) -> impl Iterator<Item = [usize; 4]> {
    let [_, heads, rows, last] = shape;
    (0..shape.iter().product())
        .map(move |at: usize| [at / last / rows / heads, at / last / rows % heads, at / last % rows, at % last])
}

fn offset(index: [usize; 4], strides: [usize; 4]) -> usize {
    index.iter().zip(strides).map(|(at, stride)| at * stride).sum()
}

impl Tensor {
    /// In any of three layouts. Positions from `lengths[batch]` on hold NaN.
    fn random(client: &Client, shape: [usize; 4], lengths: &[usize], element: Element, random: &mut Rng) -> Self {
        let [_, heads, rows, last] = shape;
        let pitch = last.next_multiple_of(random.choice([1, 8]).unwrap());
        let strides = match random.usize(..5) {
            0 => [heads * rows * pitch, rows * pitch, 1, rows],
            1 | 2 => [heads * rows * pitch, pitch, heads * pitch, 1],
            _ => [heads * rows * pitch, rows * pitch, pitch, 1],
        };
        let values: Vec<f32> = indices(shape).map(|_| rounded(2.0 * random.f32() - 1.0, element)).collect();
        let mut stored = vec![f32::NAN; shape[0] * strides[0]];
        for (index, value) in
            indices(shape).zip(&values).filter(|(it, _)| lengths.get(it[0]).is_none_or(|end| it[2] < *end))
        {
            stored[offset(index, strides)] = *value;
        }
        let strides = std::array::from_fn(|dim| if shape[dim] == 1 { 0 } else { strides[dim] });
        Self {
            shape,
            values,
            heads: Heads { buffer: testing::upload(client, &stored, element), stored: element.stored(), strides },
        }
    }

    /// The last dimension at these coordinates, which broadcast.
    fn row(&self, index: [usize; 3]) -> std::ops::Range<usize> {
        let start = (0..3).fold(0, |at, dim| at * self.shape[dim] + index[dim] % self.shape[dim]) * self.shape[3];
        start..start + self.shape[3]
    }

    fn dot(&self, index: [usize; 3], other: &[f64]) -> f64 {
        self.values[self.row(index)].iter().zip(other).map(|(a, b)| f64::from(*a) * b).sum()
    }

    fn doubles(&self, index: [usize; 3]) -> Vec<f64> {
        self.values[self.row(index)].iter().copied().map(f64::from).collect()
    }
}

struct Sample {
    problem: Attention,
    /// The queries, keys, values and upstream gradient.
    tensors: [Tensor; 4],
    softcap: Option<f32>,
    bias: Option<Tensor>,
    /// For each query and key.
    hidden: Vec<bool>,
    lengths: Vec<usize>,
}

impl Sample {
    fn random(Executor { client, hardware, .. }: &Executor, random: &mut Rng) -> Self {
        let element = Some(random_element(random)).filter(|it| hardware.elements.contains(it)).unwrap_or(Element::F32);
        let [key_size, value_size] = [(); 2].map(|()| random.choice([1, 6, 8, 16, 24, 32]).unwrap());
        let [batch, key_heads, group, queries, keys] = [2, 2, 3, 40, 150].map(|most| random.usize(1..=most));
        let extents = Extents { batch, key_heads, group, queries, keys, key_size, value_size };
        let lengths: Vec<usize> = (0..batch * random.usize(..2)).map(|_| random.usize(..=keys)).collect();
        let heads = key_heads * group;
        let tensors = [
            ([batch, heads, queries, key_size], &[][..]),
            ([batch, key_heads, keys, key_size], &lengths),
            ([batch, key_heads, keys, value_size], &lengths),
            ([batch, heads, queries, value_size], &[]),
        ]
        .map(|(shape, lengths)| Tensor::random(client, shape, lengths, element, random));
        let bias = (random.usize(..3) == 0)
            .then(|| Tensor::random(client, [batch, heads, queries, keys], &[], element, random));
        let hidden: Vec<bool> = (0..queries * keys * random.usize(..2)).map(|_| random.bool()).collect();
        let words = |words: Vec<u32>| guards::guarded(client, u32::as_bytes(&words));
        let mask = (!hidden.is_empty()).then(|| {
            let buffer = words(hidden.iter().copied().map(u32::from).collect());
            (Heads { buffer, stored: ElemType::UInt(UIntKind::U32), strides: [0, 0, keys, 1] }, f32::NEG_INFINITY)
        });
        let (scale, softcap) = (random.choice([0.5, 1.0, -0.5]).unwrap(), (random.usize(..4) == 0).then_some(1.5));
        let bias_cells = bias.as_ref().map(|it| it.heads.clone());
        let is_causal = random.bool();
        let scores = Scores {
            scale,
            formula: ScoreFormula::usual(&extents, softcap, bias_cells, mask.into_iter().collect()),
            is_causal,
            window: (is_causal && random.bool()).then(|| random.usize(1..=keys)),
            spans: (!lengths.is_empty()).then(|| words(lengths.iter().flat_map(|it| [*it as u32; 2]).collect())),
            is_quiet: random.usize(..4) == 0,
            ..Scores::default()
        };
        let [query, key, value] = [0, 1, 2].map(|nth| tensors[nth].heads.clone());
        Self {
            problem: Attention { extents, element, query, key, value, scores },
            tensors,
            softcap,
            bias,
            hidden,
            lengths,
        }
    }

    /// The output, and the gradients of the queries, keys, values and scores, in row-major order.
    fn on_host(&self) -> [Vec<f64>; 5] {
        let (Extents { group, queries, keys, .. }, scores) = (self.problem.extents, &self.problem.scores);
        let [query, key, value, upstream] = &self.tensors;
        let [mut output, mut for_query, mut for_key, mut for_value] =
            [upstream, query, key, value].map(|it| vec![0.0; it.values.len()]);
        let (mut for_scores, scale) = (Vec::new(), f64::from(scores.scale));
        let add = |sums: &mut [f64], factor: f64, terms: Vec<f64>| {
            sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += factor * term)
        };
        for [batch, head, position, _] in indices([query.shape[0], query.shape[1], queries, 1]) {
            let (own, length) = ([batch, head, position], self.lengths.get(batch).copied().unwrap_or(keys));
            let at = |nth: usize| [batch, head / group, nth];
            let weight_and_slope = |nth: usize| {
                let scaled = scale * key.dot(at(nth), &query.doubles(own));
                let cap = self.softcap.map(f64::from);
                let (capped, slope) =
                    cap.map_or((scaled, 1.0), |cap| (cap * (scaled / cap).tanh(), (scaled / cap).cosh().powi(-2)));
                let bias = self.bias.as_ref().map_or(0.0, |it| it.doubles(own)[nth]);
                let is_seen = nth < length && (!scores.is_causal || nth + queries <= position + length);
                let is_seen = is_seen && scores.window.is_none_or(|it| nth + queries + it > position + length);
                (
                    if is_seen && self.hidden.get(position * keys + nth) != Some(&true) {
                        (capped + bias).exp()
                    } else {
                        0.0
                    },
                    slope,
                )
            };
            let weights: Vec<(f64, f64)> = (0..keys).map(weight_and_slope).collect();
            let total =
                (weights.iter().map(|it| it.0).sum::<f64>() + f64::from(scores.is_quiet)).max(f64::MIN_POSITIVE);
            (0..keys)
                .for_each(|nth| add(&mut output[upstream.row(own)], weights[nth].0 / total, value.doubles(at(nth))));
            let usual = upstream.dot(own, &output[upstream.row(own)]);
            for (nth, (weight, slope)) in weights.into_iter().enumerate() {
                let gradient = weight / total * (value.dot(at(nth), &upstream.doubles(own)) - usual);
                add(&mut for_query[query.row(own)], gradient * slope * scale, key.doubles(at(nth)));
                add(&mut for_key[key.row(at(nth))], gradient * slope * scale, query.doubles(own));
                add(&mut for_value[value.row(at(nth))], weight / total, upstream.doubles(own));
                for_scores.push(gradient);
            }
        }
        [output, for_query, for_key, for_value, for_scores]
    }
}

fn assert_random_plans_are_right(executor: &Executor, _: usize, random: &mut Rng) {
    let (sample, Executor { client, hardware, .. }) = (Sample::random(executor, random), executor);
    let (problem, [query, key, value, upstream]) = (&sample.problem, &sample.tensors);
    println!("{:?}", problem.extents);
    let plans = [Pass::Forward, Pass::QueryGradient, Pass::KeyGradients].map(|pass| {
        let signature = problem.signature(pass);
        random_plan(&AttentionFamily::of(&signature, pass), &signature.bucket(), hardware, random)
    });
    let like = |it: &Tensor| executor.rows(it.values.len() / it.shape[3], it.shape[3], problem.element);
    let [output, for_query, for_key, for_value] = [upstream, query, key, value].map(like);
    let rows = query.values.len() / query.shape[3];
    let [statistics, for_scores] = [2, key.shape[2]].map(|columns| executor.rows(rows, columns, Element::F32));
    let heads = |rows: &Rows, shape| Heads {
        buffer: rows.buffer.clone(),
        stored: rows.element.stored(),
        strides: result_strides(shape),
    };
    let of_scores = [query.shape[0], query.shape[1], query.shape[2], key.shape[2]];

    AttentionLaunch::new(executor, problem, (Pass::Forward, None), plans[0])
        .unwrap()
        .forward(&output, &statistics)
        .unwrap();
    let saved = [&heads(&output, upstream.shape), &heads(&statistics, [1; 4])];
    let given = Upstream::new(executor, problem, saved, upstream.heads.clone()).unwrap();
    let bias =
        BiasGradient { cells: heads(&for_scores, of_scores), is_shared: hardware.atomic_lanes > 0 && random.bool() };
    let launch = |pass, plan| AttentionLaunch::new(executor, problem, (pass, Some(&given)), plan).unwrap();
    launch(Pass::QueryGradient, plans[1]).backward(&[&for_query], Some(&bias)).unwrap();
    launch(Pass::KeyGradients, plans[2]).backward(&[&for_key, &for_value], None).unwrap();

    let is_exact = problem.element == Element::F32 && plans.iter().all(|it| it.instruction != Instruction::Mma);
    let results = [
        (output, upstream.shape),
        (for_query, query.shape),
        (for_key, key.shape),
        (for_value, value.shape),
        (for_scores, of_scores),
    ];
    for (nth, ((rows, shape), expected)) in results.into_iter().zip(sample.on_host()).enumerate() {
        let actual = testing::read_rows(client, &rows, expected.len());
        let allowed =
            expected.iter().fold(1.0, |most: f64, it| most.max(it.abs())) * if is_exact { 4e-6 } else { 4e-3 };
        for (index, expected) in indices(shape).zip(expected) {
            let actual = f64::from(actual[offset(index, result_strides(shape))]);
            assert!((actual - expected).abs() <= allowed, "result {nth} has {actual} for {expected} at {index:?}");
        }
    }
}

#[test]
fn sampled_plans_attend_into_poisoned_memory() {
    for_each_sample(10, assert_random_plans_are_right);
}

#[test]
#[cfg(feature = "wgpu")]
fn wgsl_attends_within_the_limits_that_webgpu_guarantees() {
    let client = testing::wgsl_client();
    let executor = testing::guarded(&client, Hardware::webgpu());
    guards::watching(&client, || assert_random_plans_are_right(&executor, 0, &mut Rng::with_seed(2)));
}

#[test]
fn every_path_passes_its_self_check() {
    let client = testing::client();
    let hardware = Hardware { class: crate::tile::Class::Gpu, ..Hardware::of(client.properties()) };
    let (executor, family) = (testing::guarded(&client, hardware), AttentionFamily::ANY);
    assert!(!family.paths(&executor.hardware).is_empty());
    for path in family.paths(&executor.hardware) {
        assert_eq!(family.self_check(&executor, path).and_then(cubecl::future::block_on), Ok(()), "{path}");
    }
}
