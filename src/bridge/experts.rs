//! The gated MLPs of a mixture of experts, as grouped products over each token's choices.
//!
//! A *row* is one choice of one token, and rows are sorted by expert. A loader gathers each row's token, and a sink puts
//! each result back among its token's others. Those are then summed in their order, so no atomic is needed.

use burn::backend::DType;
use burn::backend::ops::{FloatTensorOps, IntTensorOps};
use burn_cubecl::CubeBackend;
use burn_cubecl::tensor::CubeTensor;

use super::formula::{Columns, RowFormula};
use super::grouped::{Gathered, Grouped, Permutation};
use super::layout::dense;
use super::{Choice, Matmul, Reduce, checked_element, dense_tensor, whole_buffer};
use crate::Reason;
use crate::kernels::activation::Activation;
use crate::kernels::formula::Binary::{ActivationBackward, Mul};
use crate::kernels::formula::{Node, Unary};
use crate::kernels::indexed::{ToRows, ToRowsLaunch};
use crate::kernels::reduce::Reducer;
use crate::tile::{Combiner, Producer, StoreLaunch};
use crate::tune::Tuner;

/// No extent is 0.
pub struct Experts<'a> {
    tuner: &'a Tuner,
    tokens: &'a CubeTensor,
    /// Those of each token's choices, dense and in f32.
    shares: CubeTensor,
    /// The gate, what it multiplies, and the layer after them.
    weights: [&'a CubeTensor; 3],
    activation: Activation,
    grouped: Grouped<'a>,
    permutation: Permutation,
    /// Each row's token.
    sources: CubeTensor,
}

impl<'a> Experts<'a> {
    pub fn new(
        tuner: &'a Tuner,
        [tokens, shares, choices]: [&'a CubeTensor; 3],
        weights: [&'a CubeTensor; 3],
        activation: Activation,
    ) -> Result<Self, Reason> {
        let (grouped, permutation) = Grouped::of_choices(tuner, choices, weights[0].meta.shape()[0])?;
        let sources = CubeBackend::int_div_scalar(permutation.order.clone(), (choices.meta.shape()[1] as i64).into());
        Ok(Self { tuner, tokens, shares: dense(shares.clone()), weights, activation, grouped, permutation, sources })
    }

    /// The mixture, and each row's two products before they are joined.
    pub fn forward(&self) -> Result<Vec<CubeTensor>, Reason> {
        let project = |weight| self.grouped.times(self.gathered(self.tokens), weight, false)?.compute(Choice::Tile);
        let before = [project(self.weights[0])?, project(self.weights[1])?];
        let (mut rows, [_, _, joined]) = self.joining(before.each_ref());
        rows.write(rows.terms(), self.tokens.dtype, &[(joined, Columns::ALL)])?;
        let joined = rows.run(self.tuner, "gate", self.tokens)?.remove(0);
        let mixture =
            self.combine(&[self.grouped.times((&joined).into(), self.weights[2], false)?], Some(&self.shares))?;
        Ok([mixture].into_iter().chain(before).collect())
    }

    /// Those that are `wanted` of the gradients of the tokens, the shares and the three weights.
    pub fn gradients(
        &self,
        before: [&CubeTensor; 2],
        upstream: &CubeTensor,
        wanted: &[bool],
    ) -> Result<Vec<Option<CubeTensor>>, Reason> {
        let (count, dtype) = (self.shares.meta.num_elements(), self.tokens.dtype);
        let unshared = self.grouped.times(self.gathered(upstream), self.weights[2], true)?.compute(Choice::Tile)?;
        let shares = dense_tensor(self.tokens, [count], self.shares.handle.clone(), DType::F32);
        let shares = CubeBackend::float_select(shares, 0, self.permutation.order.clone());

        let (mut rows, [gate, up, joined]) = self.joining(before);
        let (unshared, share) = (rows.read(&unshared, Columns::ALL), rows.read_strided(&shares, &[1, 0], 0));
        let formula = &mut rows.program.formula;
        let (of_joined, opened) =
            (formula.binary(Mul, unshared, share), formula.unary(Unary::Activate(self.activation), gate));
        let of_opened = formula.binary(Mul, of_joined, up);
        let for_each_term = [
            formula.binary(Mul, joined, share),
            formula.binary(Mul, of_joined, opened),
            formula.binary(ActivationBackward(self.activation), gate, of_opened),
        ];
        let (term, sum) = (formula.binary(Mul, unshared, joined), formula.push(Node::Total(0)));
        rows.program.reduced = Some((Combiner::Sums(1), vec![term]));
        rows.write_rows(&[sum], &[count], DType::F32)?;
        for_each_term.into_iter().try_for_each(|it| rows.write(rows.terms(), dtype, &[(it, Columns::ALL)]))?;
        let results = rows.run(self.tuner, "gate-backward", self.tokens)?;
        let [for_shares, shared, for_up, for_gate] = [0, 1, 2, 3].map(|nth| &results[nth]);

        let for_tokens = wanted[0].then(|| {
            let back = |gradient, weight| self.grouped.times(Gathered(gradient, None), weight, true);
            self.combine(&[back(for_gate, self.weights[0])?, back(for_up, self.weights[1])?], None)
        });
        let for_shares = wanted[1].then(|| {
            let unsorted = CubeBackend::float_select(for_shares.clone(), 0, self.permutation.places.clone());
            Ok(CubeBackend::float_reshape(unsorted, self.shares.meta.shape().clone()))
        });
        let (tokens, upstream) = (self.gathered(self.tokens), self.gathered(upstream));
        let factors = [(tokens, for_gate.into()), (tokens, for_up.into()), (shared.into(), upstream)];
        let for_weights =
            factors.into_iter().zip(self.weights).zip(&wanted[2..]).map(|(((lhs, rhs), weight), wanted)| {
                wanted.then(|| self.grouped.over_rows(lhs, rhs)?.giving(weight.dtype)?.compute(Choice::Tile))
            });
        [for_tokens, for_shares].into_iter().chain(for_weights).map(Option::transpose).collect()
    }

    fn gathered<'t>(&'t self, by_token: &'t CubeTensor) -> Gathered<'t> {
        Gathered(by_token, Some(&self.sources))
    }

    /// A formula over the rows, with the nodes of the two products and of their joined value.
    fn joining(&self, before: [&CubeTensor; 2]) -> (RowFormula, [usize; 3]) {
        let [count, inner] = before[0].meta.shape().dims();
        let mut rows = RowFormula::new(&[count], inner);
        let [gate, up] = before.map(|it| rows.read(it, Columns::ALL));
        let opened = rows.program.formula.unary(Unary::Activate(self.activation), gate);
        let joined = rows.program.formula.binary(Mul, opened, up);
        (rows, [gate, up, joined])
    }

    /// For each token, the sum of its rows of all `products`, each times any share.
    fn combine(&self, products: &[Matmul<'_>], shares: Option<&CubeTensor>) -> Result<CubeTensor, Reason> {
        let ([tokens, choices], width) = (self.shares.meta.shape().dims(), self.tokens.meta.shape()[1]);
        let (rows, order) =
            (self.tuner.rows(tokens * choices, width, checked_element(self.tokens)), &self.permutation.order);
        for (nth, product) in products.iter().enumerate() {
            product.run(Choice::Tile, |launch, attempt| {
                attempt.reads(shares.map(|it| &it.handle).into_iter().chain((nth > 0).then_some(&rows.buffer)));
                launch.store(rows.sink::<ToRows>(
                    launch.width(),
                    2 + shares.iter().len(),
                    &self.tuner.hardware,
                    |line| {
                        let result = StoreLaunch::new(rows.argument(), nth > 0);
                        ToRowsLaunch::new(result, whole_buffer(order), shares.map(whole_buffer).into(), width / line)
                    },
                )?)?;
                attempt.wrote([&rows.buffer])
            })?;
        }
        let each = dense_tensor(self.tokens, [tokens, choices, width], rows.buffer, self.tokens.dtype);
        let sums = if choices == 1 {
            each.handle.clone()
        } else {
            Reduce::of_tensor(self.tuner, Reducer::Sum, &each, &[1]).compute()?
        };
        Ok(dense_tensor(self.tokens, [tokens, width], sums, self.tokens.dtype))
    }
}
