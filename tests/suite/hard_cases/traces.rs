//! Layouts that Burn's trace engine misreads, before a reduction, after a product, and in a chain by itself.

use burn::prelude::*;
use burn::tensor::DType;
use burn_tile::ops;

use crate::process::{FORCED, installed};
use crate::reference::Host;
use crate::support::{DIRECT, calls_on_tiles, plan};

fn input<const D: usize>(shape: [usize; D], seed: u64, device: &Device) -> Tensor<D> {
    Host::integers(shape, seed).upload_as(DType::F32, device)
}

/// On the device it writes lines of four.
fn wide_product<const D: usize>(lhs: Tensor<D>, rhs: Tensor<D>) -> Tensor<D> {
    match lhs.device() == Device::flex() {
        true => lhs.matmul(rhs),
        false => ops::matmul_with(lhs, rhs, plan(DIRECT, "whole")).unwrap(),
    }
}

/// `program` makes its inputs, and gives what is then queued as one segment.
#[track_caller]
fn assert_as_on_cpu<const D: usize, F: FnOnce() -> Tensor<D>>(operation: &str, program: impl Fn(&Device) -> F) {
    let before = calls_on_tiles(operation);
    assert_chain_as_on_cpu(program);
    assert_eq!(calls_on_tiles(operation), before + 1);
}

#[track_caller]
fn assert_chain_as_on_cpu<const D: usize, F: FnOnce() -> Tensor<D>>(program: impl Fn(&Device) -> F) {
    let [expected, actual] = [Device::flex(), Device::default()].map(|device| {
        let segment = program(&device);
        device.sync().unwrap();
        Host::read(segment())
    });
    assert_eq!(actual.values, expected.values);
}

#[test]
fn a_column_and_its_transpose_give_pairwise_distances() {
    installed(FORCED, || {
        assert_as_on_cpu("matmul", |device| {
            let (x, y, norms) = (input([8, 16], 1, device), input([16, 8], 2, device), input([8, 1], 3, device));
            || norms.clone() - wide_product(x, y) * 2.0 + norms.transpose()
        });
        assert_as_on_cpu("sum", |device| {
            let (x, norms) = (input([8, 8], 1, device), input([8, 1], 3, device));
            || (norms.clone() - x * 2.0 + norms.transpose()).sum_dim(0)
        });
        assert_chain_as_on_cpu(|device| {
            let (x, norms) = (input([8, 8], 1, device), input([8, 1], 3, device));
            || norms.clone() - x * 2.0 + norms.transpose()
        });
    });
}

#[test]
fn overlapping_windows_are_read_at_their_own_strides() {
    installed(FORCED, || {
        // Strides of 2 allow lines that are narrower than the kernel's, and wider than one.
        let halves = |device: &Device| input([22], 1, device).unfold::<2, _>(0, 8, 2);
        assert_as_on_cpu("matmul", |device| {
            let (x, y, windows) = (input([8, 5], 2, device), input([5, 8], 3, device), halves(device));
            || wide_product(x, y) + windows
        });
        assert_as_on_cpu("sum", |device| {
            let (x, windows) = (input([3, 8, 8], 2, device), halves(device).unsqueeze());
            || x.sum_dim(0) + windows
        });
        // The smallest outer stride is 4, and the other 18.
        let frames = |device: &Device| input([2, 18], 1, device).unfold::<3, _>(1, 8, 4);
        assert_as_on_cpu("matmul", |device| {
            let (x, y, frames) = (input([2, 3, 5], 2, device), input([2, 5, 8], 3, device), frames(device));
            || wide_product(x, y) + frames
        });
        assert_as_on_cpu("sum", |device| {
            let (x, frames) = (input([2, 3, 8], 2, device), frames(device));
            || (x * frames).sum_dim(1)
        });
        assert_chain_as_on_cpu(|device| {
            let (x, windows) = (input([8, 8], 2, device), halves(device));
            || x * 2.0 + windows
        });
        // These are broadcast, and are read again after the chain.
        assert_chain_as_on_cpu(|device| {
            let (x, windows) = (input([3, 8, 8], 2, device), halves(device).expand([3, 8, 8]));
            || (x * 2.0 + windows.clone()).flip([0]) * 2.0 + windows
        });
    });
}

#[test]
fn broadcast_indices_select_the_same_row_each_time() {
    installed(FORCED, || {
        let picks = |device: &Device| Tensor::<1, Int>::from_data([2], device).expand([4]);
        assert_as_on_cpu("sum", |device| {
            let (x, picks) = (input([5, 8], 1, device), picks(device));
            || x.select(0, picks).sum_dim(0)
        });
        assert_as_on_cpu("matmul", |device| {
            let (x, y, rows) = (input([4, 3], 1, device), input([3, 8], 2, device), input([5, 8], 3, device));
            let picks = picks(device);
            || wide_product(x, y) + rows.select(0, picks)
        });
        assert_chain_as_on_cpu(|device| {
            let (x, picks) = (input([5, 8], 1, device), picks(device));
            || x.select(0, picks) + 1.0
        });
    });
}

#[test]
fn a_transposed_column_may_be_overwritten() {
    installed(FORCED, || {
        assert_chain_as_on_cpu(|device| {
            let (x, y) = (input([3, 4, 1], 1, device).transpose(), input([3, 1, 4], 2, device));
            || x.clone().mask_where(x.lower(y.clone()), y)
        });
    });
}

#[test]
fn a_tensor_may_be_indexed_and_then_reduced() {
    for mode in ["force", "auto"] {
        installed(&[("BURN_TILE", mode), FORCED[1]], || {
            assert_as_on_cpu("max", |device| {
                let (x, picks) = (input([4, 8], 1, device), Tensor::from_data([3, 0, 1, 1], device));
                || x.clone().select(0, picks) + x.max_dim(1)
            });
        });
    }
}
