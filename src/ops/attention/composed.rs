//! Attention from Burn's own operations, which hold every score.

use burn::backend::DispatchTensor;
use burn::tensor::activation::{quiet_softmax, softmax};
use burn::tensor::{Bool, Int, Tensor};

use super::Attend;
use crate::ops::dropout;

impl Attend {
    pub(super) fn composed(&self, inputs: Vec<DispatchTensor>) -> Tensor<4> {
        match &self.offsets {
            Some(offsets) if offsets.last() != Some(&0) => {
                let alone = |pair: &[usize]| {
                    let own =
                        |it: &DispatchTensor| Tensor::<4>::from_dispatch(it.clone()).slice_dim(2, pair[0]..pair[1]);
                    self.of_all(inputs[..3].iter().map(|it| own(it).into_dispatch()).collect())
                };
                Tensor::cat(offsets.windows(2).filter(|pair| pair[0] < pair[1]).map(alone).collect(), 2)
            }
            _ => self.of_all(inputs),
        }
    }

    /// Takes no notice of offsets.
    fn of_all(&self, inputs: Vec<DispatchTensor>) -> Tensor<4> {
        let mut inputs = inputs.into_iter();
        let mut next = || inputs.next().expect("the inputs were checked");
        let [query, key, value] = [(); 3].map(|()| Tensor::<4>::from_dispatch(next()));
        let bias = self.has_bias.then(|| Tensor::<4>::from_dispatch(next()));
        let masks: Vec<_> =
            self.fills.iter().map(|fill| (Tensor::<4, Bool>::from_dispatch(next()), f32::from_bits(*fill))).collect();
        let ([batch, heads, queries, size], [_, key_heads, keys, value_size], device) =
            (query.dims(), value.dims(), query.device());
        if keys == 0 {
            // Zeros that depend on every input, which so gets a gradient.
            let total = bias.into_iter().chain([key, value]).fold(query.sum(), |total, it| total + it.sum());
            let zero = total.mask_fill(Tensor::<1, Bool>::from_data([true], &device), 0.0);
            return zero.unsqueeze::<4>().expand([batch, heads, queries, value_size]);
        }

        let count = |extent: usize| Tensor::<1, Int>::arange(0..extent as i64, &device);
        let spans = match self.has_spans {
            true => Tensor::<1, Int>::from_dispatch(next()).cast(count(1).dtype()).reshape([batch, 1, 1, 2]),
            false => Tensor::<4, Int>::full([1, 1, 1, 2], keys as i64, &device),
        };
        let [lengths, diagonals] = [0, 1].map(|nth| spans.clone().narrow(3, nth, 1));
        let (positions, later) = (
            count(keys).reshape([1, 1, 1, keys]),
            (count(queries).neg() + (queries as i64 - 1)).reshape([1, 1, queries, 1]),
        );
        let unused = self.has_spans.then(|| positions.clone().greater_equal(lengths));
        let ahead = positions - (diagonals - later);
        let past = self.window.map(|it| ahead.clone().lower_scalar(-(it.min(keys + queries) as i64)));
        let future = self.options.is_causal.then(|| ahead.greater_equal_scalar(0));
        let [key, value] = [key, value].map(|it| {
            let it = unused.iter().fold(it, |it, unused| it.mask_fill(unused.clone().transpose(), 0.0));
            match heads / key_heads {
                1 => it,
                _ => it.select(1, count(heads) / (heads / key_heads) as i64),
            }
        });

        let scores = query.matmul(key.transpose()) * self.scale(size);
        let scores = self.options.softcap.iter().fold(scores, |scores, cap| (scores / *cap).tanh() * *cap);
        let scores = bias.into_iter().fold(scores, Tensor::add);
        let hidden = unused.into_iter().chain(future).chain(past).map(|it| (it, f32::NEG_INFINITY));
        let scores = masks.into_iter().chain(hidden).fold(scores, |scores, (mask, fill)| scores.mask_fill(mask, fill));
        let weights = if self.is_quiet {
            quiet_softmax(scores, 3)
        } else if self.keeps_nan {
            softmax(scores, 3)
        } else {
            let sees_nothing = scores.clone().detach().max_dim(3).equal_scalar(f32::NEG_INFINITY);
            softmax(scores.mask_fill(sees_nothing.clone(), 0.0), 3).mask_fill(sees_nothing, 0.0)
        };
        dropout::on_burn(weights, self.dropout).matmul(value)
    }
}
