//! Layer, RMS, batch and group norm, as formulas.
//!
//! The forward pass keeps f32 statistics for each set of values that is normalised together: the inverse deviation, and
//! for a centred norm the mean. That is in two parts, since one f32 near 1e8 is good only to the nearest 8.

use std::ops::Range;

use burn::backend::DType;
use burn_cubecl::tensor::CubeTensor;
use burn_std::Metadata;
use burn_std::tensor::contiguous_strides;
use serde::{Deserialize, Serialize};

use super::checked_element;
use super::formula::{Columns, RowFormula};
use super::layout::{dense, like_image};
use crate::Reason;
use crate::kernels::dropout::Dropout;
use crate::kernels::formula::Binary::{Add, Div, Mul, Sub};
use crate::kernels::formula::{Node, Unary};
use crate::tile::Combiner;
use crate::tune::Tuner;

/// Which values are normalised together.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    /// A token's features.
    Layer,
    /// The same, with no mean taken off.
    Rms,
    /// All of one channel of `[batch, channels, ..]`.
    Batch,
    /// One sample's values in one of this many groups of channels.
    Groups(usize),
}

impl Kind {
    /// The forward pass's in the report, and the backward pass's.
    fn names(self) -> [&'static str; 2] {
        match self {
            Self::Layer => ["layer-norm", "layer-norm-backward"],
            Self::Rms => ["rms-norm", "rms-norm-backward"],
            Self::Batch => ["batch-norm", "batch-norm-backward"],
            Self::Groups(_) => ["group-norm", "group-norm-backward"],
        }
    }

    /// The shape of the statistics of an input of this shape.
    pub fn statistics(self, shape: &[usize]) -> [usize; 2] {
        let tokens = shape[..shape.len() - 1].iter().fold(1, |all: usize, it| all.saturating_mul(*it));
        match self {
            Self::Layer => [3, tokens],
            Self::Rms => [1, tokens],
            Self::Batch => [3, shape[1]],
            Self::Groups(groups) => [3, shape[0].saturating_mul(groups)],
        }
    }
}

/// A norm of a tensor that is not empty.
pub struct Norm<'a> {
    tuner: &'a Tuner,
    kind: Kind,
    input: &'a CubeTensor,
    gamma: Option<&'a CubeTensor>,
    /// Of each result that is shaped like the input.
    layout: Metadata,
    /// The input's, with the channels as groups and members if there are groups.
    shape: Vec<usize>,
    /// The dimensions of that shape along which the statistics vary, and the parameters.
    rows: Range<usize>,
    features: Range<usize>,
}

/// What comes before a layer norm or an RMS norm, in this order.
#[derive(Default)]
pub struct Prelude<'a> {
    pub dropout: Option<Dropout>,
    pub residual: Option<&'a CubeTensor>,
}

impl<'a> Norm<'a> {
    pub fn new(tuner: &'a Tuner, kind: Kind, input: &'a CubeTensor, gamma: Option<&'a CubeTensor>) -> Self {
        let (mut shape, last) = (input.meta.shape().to_vec(), input.meta.rank() - 1);
        let (layout, rows, features) = match kind {
            Kind::Layer | Kind::Rms => {
                (Metadata::new(shape.clone(), contiguous_strides(&shape)), 0..last, last..last + 1)
            }
            Kind::Batch => (like_image(input), 1..2, 1..2),
            Kind::Groups(groups) => {
                shape.splice(1..2, [groups, shape[1] / groups]);
                (like_image(input), 0..2, 1..3)
            }
        };
        Self { tuner, kind, input, gamma, layout, shape, rows, features }
    }

    /// The norm; with a residual, the sum that it is of; a batch's mean and variance; and in `training` the statistics.
    pub fn forward(
        &self,
        prelude: Prelude<'_>,
        beta: Option<&CubeTensor>,
        epsilon: f32,
        training: bool,
    ) -> Result<Vec<CubeTensor>, Reason> {
        let (mut rows, dtype) = (self.formula(&self.rows), self.input.dtype);
        let (input, residual) = (self.read(&mut rows, self.input), prelude.residual.map(|it| self.read(&mut rows, it)));
        let [gamma, beta] = [self.gamma, beta].map(|it| it.map(|it| self.read_parameter(&mut rows, it)));
        let (kept, count) = (prelude.dropout.map(|it| rows.dropout(it)), rows.terms() as f32);

        let formula = &mut rows.program.formula;
        let input = kept.map_or(input, |kept| formula.binary(Mul, input, kept));
        let sum = residual.map(|residual| formula.binary(Add, input, residual));
        let input = sum.map_or(input, |sum| formula.unary(Unary::Round(checked_element(self.input)), sum));
        let (reduced, squares, mean) = match self.kind {
            Kind::Rms => ((Combiner::Sums(1), vec![formula.binary(Mul, input, input)]), 0, &[][..]),
            _ => ((Combiner::Moments, vec![input]), 1, &[0, 3][..]),
        };
        let mean: Vec<usize> = mean.iter().map(|&field| formula.push(Node::Total(field))).collect();
        let squares = formula.push(Node::Total(squares));
        let variance = formula.with_scalar(Div, squares, count);
        let widened = formula.with_scalar(Add, variance, epsilon);
        let deviation = formula.unary(Unary::Sqrt, widened);
        let statistics = [&[formula.unary(Unary::Recip, deviation)], &mean[..]].concat();
        let normal = normalised(&mut rows, input, &statistics);
        let steps = gamma.map(|it| (Mul, it)).into_iter().chain(beta.map(|it| (Add, it)));
        let output = steps.fold(normal, |value, (function, by)| rows.program.formula.binary(function, value, by));

        rows.program.reduced = Some(reduced);
        [output].into_iter().chain(sum).try_for_each(|it| rows.write_terms(it, self.layout.clone(), dtype))?;
        if self.kind == Kind::Batch {
            let (mean, dtype) = (rows.program.formula.binary(Add, mean[0], mean[1]), self.parameter_type());
            [mean, variance].into_iter().try_for_each(|it| rows.write_rows(&[it], &[self.shape[1]], dtype))?;
        }
        if training {
            rows.write_rows(&statistics, &self.kind.statistics(self.input.meta.shape()), DType::F32)?;
        }
        rows.run(self.tuner, self.kind.names()[0], self.input)
    }

    /// The gradient of what was normalised, plus any `direct_gradient`; with `dropout`, that times the mask; and for
    /// a batch norm, those of gamma and beta, which are the same two sums.
    pub fn input_gradients(
        &self,
        from @ [statistics, upstream]: [&CubeTensor; 2],
        direct_gradient: Option<&CubeTensor>,
        dropout: Option<Dropout>,
    ) -> Result<Vec<CubeTensor>, Reason> {
        let mut rows = self.formula(&self.rows);
        let ([normal, inverse], upstream) =
            (self.normalised_again(&mut rows, statistics), self.read(&mut rows, upstream));
        let gamma = self.gamma.map(|it| self.read_parameter(&mut rows, it));
        let (directly, kept) =
            (direct_gradient.map(|it| self.read(&mut rows, it)), dropout.clone().map(|it| rows.dropout(it)));
        let (share, formula) = (1.0 / rows.terms() as f32, &mut rows.program.formula);

        let (scaled, factor) = match gamma {
            Some(gamma) if self.kind == Kind::Batch => (upstream, formula.binary(Mul, inverse, gamma)),
            Some(gamma) => (formula.binary(Mul, upstream, gamma), inverse),
            None => (upstream, inverse),
        };
        let terms =
            [formula.binary(Mul, scaled, normal), scaled][..if self.kind == Kind::Rms { 1 } else { 2 }].to_vec();
        let sums = [0, 1].map(|field| formula.push(Node::Total(field)));
        let [along, mean] = sums.map(|it| formula.with_scalar(Mul, it, share));
        let parts = [formula.binary(Mul, normal, along), mean];
        let rest = parts[..terms.len()].iter().fold(scaled, |rest, part| formula.binary(Sub, rest, *part));
        let gradient = formula.binary(Mul, rest, factor);
        let gradient = directly.map_or(gradient, |it| formula.binary(Add, gradient, it));
        let masked = kept.map(|it| formula.binary(Mul, gradient, it));

        rows.program.reduced = Some((Combiner::Sums(terms.len()), terms));
        [gradient]
            .into_iter()
            .chain(masked)
            .try_for_each(|it| rows.write_terms(it, self.layout.clone(), self.input.dtype))?;
        if self.kind == Kind::Batch {
            sums.into_iter().try_for_each(|it| rows.write_rows(&[it], &[self.shape[1]], self.parameter_type()))?;
        }
        let Some(dropout) = dropout.filter(|_| !rows.fits(self.tuner)) else {
            return rows.run(self.tuner, self.kind.names()[1], self.input);
        };
        // The seed is one buffer too many, so the mask gets a launch of its own.
        let mut gradients = self.input_gradients(from, direct_gradient, None)?;
        let mut rows = self.formula(&self.rows);
        let (gradient, kept) = (self.read(&mut rows, &gradients[0]), rows.dropout(dropout));
        let masked = rows.program.formula.binary(Mul, gradient, kept);
        rows.write_terms(masked, self.layout.clone(), self.input.dtype)?;
        gradients.extend(rows.run(self.tuner, "dropout", self.input)?);
        Ok(gradients)
    }

    /// Those of gamma and beta.
    pub fn parameter_gradients(&self, [statistics, upstream]: [&CubeTensor; 2]) -> Result<Vec<CubeTensor>, Reason> {
        let mut rows = self.formula(&self.features);
        let ([normal, _], upstream) = (self.normalised_again(&mut rows, statistics), self.read(&mut rows, upstream));
        rows.program.reduced =
            Some((Combiner::Sums(2), vec![rows.program.formula.binary(Mul, upstream, normal), upstream]));
        for field in 0..2 {
            let sum = rows.program.formula.push(Node::Total(field));
            rows.write_rows(&[sum], &[rows.rows()], self.parameter_type())?;
        }
        rows.run(self.tuner, "norm-parameters", self.input)
    }

    fn parameter_type(&self) -> DType {
        self.gamma.unwrap_or(self.input).dtype
    }

    fn formula(&self, kept: &Range<usize>) -> RowFormula {
        RowFormula::over(&self.shape, &self.strides(&self.layout), |dim| !kept.contains(&dim))
    }

    /// Those of a tensor that is shaped like the input, for each dimension of [`Self::shape`].
    fn strides(&self, tensor: &Metadata) -> Vec<usize> {
        let mut strides = tensor.strides().to_vec();
        if let Kind::Groups(_) = self.kind {
            strides.insert(1, strides[1] * self.shape[2]);
        }
        strides
    }

    /// Those of a vector that varies along these dimensions alone.
    fn spread(&self, along: &Range<usize>, stride: usize) -> Vec<usize> {
        let mut strides = vec![0; self.shape.len()];
        strides.splice(along.clone(), contiguous_strides(&self.shape[along.clone()]).iter().map(|it| it * stride));
        strides
    }

    fn read(&self, rows: &mut RowFormula, tensor: &CubeTensor) -> usize {
        rows.read_strided(tensor, &self.strides(&tensor.meta), 0)
    }

    fn read_parameter(&self, rows: &mut RowFormula, parameter: &CubeTensor) -> usize {
        rows.read_strided(parameter, &self.spread(&self.features, parameter.meta.strides()[0]), 0)
    }

    /// The normalised input, and the inverse deviation.
    fn normalised_again(&self, rows: &mut RowFormula, statistics: &CubeTensor) -> [usize; 2] {
        let ([fields, count], statistics) = (statistics.meta.shape().dims(), dense(statistics.clone()));
        let read = |field: usize| rows.read_strided(&statistics, &self.spread(&self.rows, 1), field * count);
        let (statistics, input): (Vec<usize>, _) = ((0..fields).map(read).collect(), self.read(rows, self.input));
        [normalised(rows, input, &statistics), statistics[0]]
    }
}

/// `1 / √(variance + epsilon)` of a vector, as `dtype`.
pub fn inverse_deviation(
    tuner: &Tuner,
    variance: &CubeTensor,
    epsilon: f32,
    dtype: DType,
) -> Result<CubeTensor, Reason> {
    let channels = variance.meta.num_elements();
    let mut rows = RowFormula::new(&[], channels);
    let (read, formula) = (rows.read(variance, Columns::ALL), &mut rows.program.formula);
    let widened = formula.with_scalar(Add, read, epsilon);
    let inverse = [Unary::Sqrt, Unary::Recip].into_iter().fold(widened, |it, function| formula.unary(function, it));
    rows.write(channels, dtype, &[(inverse, Columns::ALL)])?;
    Ok(rows.run(tuner, "inverse-deviation", variance)?.remove(0))
}

fn normalised(rows: &mut RowFormula, input: usize, statistics: &[usize]) -> usize {
    let formula = &mut rows.program.formula;
    let centred = statistics[1..].iter().fold(input, |rest, part| formula.binary(Sub, rest, *part));
    formula.binary(Mul, centred, statistics[0])
}
