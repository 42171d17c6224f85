//! `topk`, `argtopk` and `topk_with_indices`, against a stable sort on the host.

use burn::prelude::*;
use burn::tensor::DType;

use crate::process::{TUNED, installed};
use crate::reference::Host;
use crate::support::{calls_on_tiles, launches};
use crate::twin::dtypes;

const INFINITY: f64 = f64::INFINITY;

/// The values and the indices.
fn sorted(x: &Host<3>, k: usize, dim: usize) -> [Host<3>; 2] {
    let (length, inner): (_, usize) = (x.shape[dim], x.shape[dim + 1..].iter().product());
    let term = |row: usize, nth: usize| x.values[(row / inner * length + nth) * inner + row % inner];
    let order = |row| {
        let mut all: Vec<usize> = (0..length).collect();
        all.sort_by(|&a, &b| term(row, b).total_cmp(&term(row, a)));
        all
    };
    let orders: Vec<_> = (0..x.values.len() / length).map(order).collect();
    let (mut shape, row) = (x.shape, |cell: usize| cell / (k * inner) * inner + cell % inner);
    shape[dim] = k;
    let indices = Host::from_fn(shape, |cell| orders[row(cell)][cell / inner % k] as f64);
    [indices.map(|cell, index| term(row(cell), index as usize)), indices]
}

#[track_caller]
fn assert_sorted(x: &Host<3>, tensor: Tensor<3>, k: usize, dim: usize) {
    let ([values, indices], (actual, places)) = (sorted(x, k, dim), tensor.topk_with_indices(k, dim));
    values.assert_is(actual);
    assert_eq!(places.into_data().iter().collect::<Vec<f64>>(), indices.values, "{k} of {:?} along {dim}", x.shape);
}

#[test]
fn short_rows_are_as_on_the_cpu() {
    installed(&[], || {
        let dense = Host::from_fn([3, 6, 8], |at| (at * 37 % 1009) as f64);
        assert_eq!(Host::read(dense.upload().topk(2, 0)).values[48], 525.0);
        let rows: [&[f64]; 4] = [
            &[-INFINITY, 2.0, -INFINITY],
            &[1.0, 3.0, f64::NAN, 5.0, 4.0],
            &[7.0; 4],
            &[-0.0, -f64::NAN, 0.0, INFINITY],
        ];
        let rows = rows.map(|row| (Host::from_fn([1, row.len(), 1], |at| row[at]), 1));
        for (x, dim) in rows.into_iter().chain([0, 1, 2].map(|dim| (dense.clone(), dim))) {
            for k in [1, x.shape[dim] - 1] {
                let all = |x: Tensor<3>| {
                    let (values, indices) = x.clone().topk_with_indices(k, dim);
                    let gathered = x.clone().gather(dim, indices.clone());
                    [values, indices.float(), gathered, x.clone().topk(k, dim), x.argtopk(k, dim).float()]
                };
                let expected = all(x.upload_as(DType::F32, &Device::flex())).map(Host::read);
                expected.iter().zip(all(x.upload())).for_each(|(expected, actual)| expected.assert_is(actual));
            }
        }
        let empty = Tensor::<2>::zeros([0, 100], &Device::default()).topk_with_indices(3, 1);
        assert_eq!([empty.0.into_data().num_elements(), empty.1.into_data().num_elements()], [0, 0]);
    });
}

#[test]
fn a_long_row_is_read_once_by_the_row_reduction() {
    installed(&[], || {
        let masked = |at: usize, it: f64| match at % 997 {
            500 if at > 40_000 => f64::NAN,
            700 => -f64::NAN,
            _ if it < 0.0 => -INFINITY,
            _ => it,
        };
        let mut calls = 0;
        for dtype in dtypes() {
            // The greatest lie in the part that fills no stretch, in one stretch, everywhere alike, and among masked ones.
            let rows = [
                (Host::from_fn([1, 1, 1031], |at| at as f64), 5, 2),
                (Host::from_fn([2, 1031, 1], |at| -(at as f64)), 40, 1),
                (Host::integers([300, 2, 4], 1), 3, 0),
                (Host::from_fn([1, 2, 500], |_| -INFINITY), 7, 2),
                (Host::noise([1, 1, 50_257], DType::F32, 2).map(masked), 50, 2),
            ];
            for (x, k, dim) in rows {
                let x = x.rounded(dtype);
                assert_sorted(&x, x.upload_laid_out(k % 2 == 1, dtype), k, dim);
                calls += 1;
            }
        }
        assert_eq!(calls_on_tiles("topk"), calls);
        let logits = Host::noise([4, 1, 32_000], DType::F32, 3).upload();
        assert_eq!(launches(|| logits.clone().topk_with_indices(40, 2)).1.len(), 3);
    });
}

#[test]
fn integers_and_a_large_k_are_right_too() {
    installed(&[], || {
        // In f32 these would be equal.
        let x = Host::from_fn([3, 700, 2], |at| f64::from(1 << 30) - (at * 37 % 101) as f64);
        let integers = Tensor::<3, Int>::from_data(TensorData::new(x.values.clone(), x.shape), &Device::default());
        for (k, dim) in [(2, 0), (6, 1), (600, 1)] {
            let (values, indices) = integers.clone().topk_with_indices(k, dim);
            let actual = [values, indices].map(|it| it.into_data().iter().collect::<Vec<f64>>());
            assert_eq!(actual, sorted(&x, k, dim).map(|it| it.values));
        }
        let noise = Host::noise([2, 1, 900], DType::F32, 1);
        assert_sorted(&noise, noise.upload(), 900, 2);
        let ties = Host::integers([2, 1, 1031], 1).map(|at, it| if at % 400 == 7 { f64::NAN } else { it });
        assert_sorted(&ties, ties.upload(), 100, 2);
    });
}

#[test]
fn it_has_a_gradient_and_is_right_while_it_is_tuned() {
    installed(TUNED, || {
        let x = Host::from_fn([1, 2, 200], |at| (at * 37 % 401) as f64);
        let leaf = x.upload().autodiff().require_grad();
        let gradient = leaf.grad(&leaf.clone().topk(4, 2).backward()).unwrap();
        let [greatest, _] = sorted(&x, 4, 2);
        x.map(|at, it| f64::from(it >= greatest.values[at / 200 * 4 + 3])).assert_is(gradient);
        assert_eq!(calls_on_tiles("topk"), 1);
    });
}
