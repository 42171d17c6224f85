//! What happens between a scaled product and its softmax, as a formula that every pass compiles in.

use cubecl::ir::ElemType;

use super::{Extents, Heads};
use crate::kernels::formula::{Binary, Formula, Node, Unary};
use crate::tile::Projection;

/// A tensor that the formula reads, with a value for each score. Its `k` is the rows, and its free axis the keys.
pub type ScoreInput = (Heads, Projection);

/// The formula's one total is the scaled product, and its reads are the `inputs` in their order.
#[derive(Clone, Debug)]
pub struct ScoreFormula {
    pub formula: Formula,
    pub inputs: Vec<ScoreInput>,
    pub roots: Roots,
}

/// The nodes that the kernels use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Roots {
    pub score: usize,
    /// A further score of each row, which has a weight and no value. It does not come of the product.
    pub sink: Option<usize>,
    /// For a backward pass, the score's derivative by the scaled product, unless that is 1.
    pub slope: Option<usize>,
    /// For a backward pass, whether a mask has replaced the score.
    pub is_filled: Option<usize>,
    /// Whether a row gets no weights if one of its scores is `f32::MAX`, which then stands for NaN and infinity.
    pub voids_rows: bool,
}

/// A mask that hides the same keys from all rows of a key head, as one for padding does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Padding {
    pub input: usize,
    /// The flag of a hidden key.
    pub hides: bool,
}

impl ScoreFormula {
    /// A softcap, then a bias, then masks that each replace the scores they mark. There is none if all are absent.
    pub fn usual(
        extents: &Extents,
        softcap: Option<f32>,
        bias: Option<Heads>,
        masks: Vec<(Heads, f32)>,
    ) -> Option<Self> {
        let (mut formula, mut inputs, mut roots) = (Formula::default(), Vec::new(), Roots::default());
        let mut read = |formula: &mut Formula, tensor: Heads| {
            let cells = extents.by_query(tensor.strides, extents.keys);
            inputs.push((tensor, cells));
            formula.push(Node::Read(inputs.len() - 1))
        };
        roots.score = formula.push(Node::Total(0));
        if let Some(cap) = softcap {
            let ratio = formula.with_scalar(Binary::Div, roots.score, cap);
            let (bounded, one) = (formula.unary(Unary::Tanh, ratio), formula.scalar(1.0));
            let square = formula.binary(Binary::Mul, bounded, bounded);
            roots.slope = Some(formula.binary(Binary::Sub, one, square));
            roots.score = formula.with_scalar(Binary::Mul, bounded, cap);
        }
        if let Some(bias) = bias {
            let bias = read(&mut formula, bias);
            roots.score = formula.binary(Binary::Add, roots.score, bias);
        }
        for (mask, fill) in masks {
            let (mask, fill) = (read(&mut formula, mask), formula.scalar(fill));
            roots.score = formula.push(Node::Select(mask, fill, roots.score));
            roots.is_filled = Some(roots.is_filled.map_or(mask, |it| formula.push(Node::Select(mask, mask, it))));
        }
        (roots.score > 0).then_some(Self { formula, inputs, roots })
    }

    /// Whether one kernel takes its inputs: masks of one type, and floats of the queries' type and of one other.
    pub fn suits(&self, queries: ElemType) -> bool {
        let others = || self.inputs.iter().map(|it| it.0.stored).filter(|it| *it != queries);
        others().all(|a| others().all(|b| a == b || a.is_float() != b.is_float()))
    }

    /// The first padding mask under which the whole formula gives known scores, with the greatest of those scores.
    pub(super) fn padding(&self) -> Option<(Padding, f32)> {
        let is_mask = |nth: usize| !self.inputs[nth].0.stored.is_float();
        let is_by_key =
            |nth: &usize| self.inputs[*nth].1.k.stride() == Some(0) && self.inputs[*nth].1.free.stride() != Some(0);
        let masks = (0..self.inputs.len()).filter(|nth| is_mask(*nth)).filter(is_by_key);
        masks.flat_map(|input| [true, false].map(|hides| Padding { input, hides })).find_map(|padding| {
            let flags = |nth| if nth == padding.input { vec![f32::from(padding.hides)] } else { vec![0.0, 1.0] };
            let scores = self.formula.outcomes(self.roots.score, |nth| is_mask(nth).then(|| flags(nth)))?;
            let highest = scores.iter().map(|it| if it.is_nan() { f32::INFINITY } else { *it }).reduce(f32::max)?;
            Some((padding, highest))
        })
    }
}

impl Roots {
    pub(super) fn last(&self) -> usize {
        [self.sink, self.slope, self.is_filled].into_iter().flatten().fold(self.score, usize::max)
    }
}
