//! Heads that are repeated or broadcast on some operands and not on others.

use burn::prelude::*;
use burn::tensor::activation::softmax;
use burn::tensor::module::attention;

use super::{assert_as_on_host, noise, repeated};
use crate::process::installed;
use crate::support::calls_on_tiles;

type Change = fn(Tensor<4>) -> Tensor<4>;

fn turned(x: Tensor<4>) -> Tensor<4> {
    Tensor::cat(vec![-x.clone().narrow(3, 4, 4), x.clone().narrow(3, 0, 4)], 3) * 0.6 + x * 0.8
}

#[test]
fn a_step_on_one_repeated_operand_leaves_an_attention() {
    installed(&[], || {
        let changes: [(Change, Change); 4] =
            [(|it| it * 0.5, |it| it), (turned, |it| it), (|it| it, |it| it + 1.0), (|it| it, |it| it)];
        for (nth, (on_key, on_value)) in changes.into_iter().enumerate() {
            assert_as_on_host(|device| {
                let [query, key, value] =
                    [(4, 1), (2, 2), (2, 3)].map(|(heads, seed)| noise([2, heads, 5, 8], seed, device));
                let key = on_key(repeated(key, 2));
                let kept = (nth == 3).then(|| key.clone());
                let output = attention(query, key, on_value(repeated(value, 2)), None, None, Default::default());
                device.sync().unwrap();
                kept.into_iter().fold(output, Tensor::add)
            });
        }
        assert_eq!(calls_on_tiles("attention"), 4);
    });
}

#[test]
fn one_head_of_queries_meets_every_repeated_head() {
    fn by_hand<const D: usize>([query, key, value]: [Tensor<D>; 3]) -> Tensor<D> {
        softmax(query.matmul(key.transpose()), D - 1).matmul(value)
    }
    installed(&[], || {
        for [key_repeats, value_repeats] in [[3, 3], [3, 1], [1, 3]] {
            assert_as_on_host(|device| {
                let [query, key, value] =
                    [(4, 1), (5, 2), (5, 3)].map(|(rows, seed)| noise([2, 1, rows, 8], seed, device));
                by_hand([query, repeated(key, key_repeats), repeated(value, value_repeats)])
            });
            assert_as_on_host(|device| {
                let repeat =
                    |seed, times| noise([1, 1, 5, 8], seed, device).expand([1, times, 5, 8]).reshape([times, 5, 8]);
                by_hand([noise([1, 4, 8], 1, device), repeat(2, key_repeats), repeat(3, value_repeats)])
            });
        }
        assert!(burn_tile::report().tile_launches() >= 18);
    });
}

#[test]
fn sequences_with_no_tokens_give_an_empty_result() {
    installed(&[], || {
        for (device, offsets) in
            [(Device::default(), &[0][..]), (Device::default(), &[0, 0]), (Device::flex(), &[0, 0, 0])]
        {
            let x = Tensor::<3>::zeros([0, 2, 8], &device.autodiff()).require_grad();
            let output =
                burn_tile::ops::varlen_attention(x.clone(), x.clone(), x.clone(), offsets, Default::default()).unwrap();
            assert_eq!([output.dims(), x.grad(&output.backward()).unwrap().dims()], [[0, 2, 8]; 2]);
            assert_eq!(output.into_data().num_elements(), 0);
        }
    });
}
