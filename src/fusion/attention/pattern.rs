//! Follows the queue from where an attention may start, until it is whole or is something else.
//!
//! The chain is a product, any scaling, softcap, bias and masks, a softmax, and a second product. Other operations may lie
//! among its own. It is whole once none of its intermediates can be read again, which for the weights of Burn's module
//! is only after the output projection.

use burn::backend::DType;
use burn_ir::{
    AttentionOptionsIr, BaseOperationIr, FloatOperationIr, ModuleOperationIr, NumericOperationIr, OperationIr,
    ScalarIr, TensorId, TensorIr, TensorStatus,
};

use crate::bridge::element;
use crate::fusion::segment::Turn;
use crate::fusion::trace::ONE;

/// This many other operations in a row end the wait.
const PATIENCE: usize = 48;

/// A tensor, or the one whose heads were repeated to make it.
#[derive(Clone)]
pub struct Source {
    pub tensor: TensorIr,
    /// Which of that tensor's dimensions each of the operand's is.
    pub dimensions: Vec<usize>,
}

/// A scalar that the scores are multiplied by, or with `true` divided by.
pub type Factor = (ScalarIr, bool);

#[derive(Clone, Default)]
pub struct Found {
    /// The query, the key and the value.
    pub operands: Vec<Source>,
    /// If it is Burn's own operation.
    pub options: Option<AttentionOptionsIr>,
    pub factors: Vec<Factor>,
    /// Those after a `tanh`.
    pub cap: Option<Vec<Factor>>,
    pub bias: Option<TensorIr>,
    /// Each with its fill, and the type of the scores that it fills.
    pub masks: Vec<(TensorIr, Option<(ScalarIr, DType)>)>,
    pub result: Option<TensorIr>,
}

impl Found {
    /// Burn's own operation, with nothing before it.
    pub fn of_operation(operation: &OperationIr) -> Option<Self> {
        let mut pattern = Pattern::default();
        pattern.step(operation).map(|()| pattern.found)
    }
}

/// What the latest of its results is. A softmax reads an earlier one again.
#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    #[default]
    Nothing,
    Scores,
    Greatest(TensorId),
    Shifted,
    Exponentials,
    Total(TensorId),
    Weights,
    Output,
}

/// Heads that are repeated by giving each a dimension of 1, stretching that, and merging the two.
#[derive(Clone)]
struct Repeat {
    id: TensorId,
    source: Source,
    /// The dimension that was stretched.
    stretched: usize,
}

#[derive(Clone, Default)]
pub struct Pattern {
    /// For each operation since its start, whether it is one of its own.
    is_own: Vec<bool>,
    /// How many came up to the output.
    until_output: usize,
    stage: Stage,
    latest: Option<TensorId>,
    repeats: Vec<Repeat>,
    /// Its results that something may yet read, but for the output.
    alive: Vec<TensorId>,
    /// Other tensors that it reads.
    reads: Vec<TensorId>,
    found: Found,
}

impl Pattern {
    /// One that has yet to [take](Self::take) `operation`, if that could be the first of several.
    pub fn starting(operation: &OperationIr) -> Option<Self> {
        let mut trial = Self::default();
        trial.step(operation).filter(|()| trial.stage != Stage::Output).map(|()| Self::default())
    }

    pub fn is_whole(&self) -> bool {
        self.stage == Stage::Output && self.alive.is_empty()
    }

    fn len(&self) -> usize {
        self.is_own.len()
    }

    pub fn found(&self) -> Found {
        self.found.clone()
    }

    /// None until it is whole.
    pub fn turns(&self) -> Vec<Turn> {
        let turn = |(nth, is_own): (usize, &bool)| match (is_own, nth < self.until_output) {
            (true, _) => Turn::Own,
            (false, true) => Turn::Before,
            (false, false) => Turn::After,
        };
        self.is_own.iter().enumerate().filter(|_| self.is_whole()).map(turn).collect()
    }

    /// Whether it may still become an attention.
    pub fn take(&mut self, operation: &OperationIr) -> bool {
        let (is_pending, is_drop) = (self.stage != Stage::Output, matches!(operation, OperationIr::Drop(_)));
        let ends = |it: &TensorIr| is_drop || it.status == TensorStatus::ReadWrite;
        let reads_its_result = operation.inputs().any(|it| self.alive.contains(&it.id));
        // Other operations run first, so they must leave its operands as they are.
        let ends_its_operand = is_pending && operation.inputs().any(|it| ends(it) && self.reads.contains(&it.id));
        let is_step =
            !is_drop && is_pending && (reads_its_result || self.is_own.is_empty() || self.stretch(operation).is_some());
        if (is_step && self.step(operation).is_none())
            || (!is_step && !is_drop && (reads_its_result || ends_its_operand))
        {
            return false;
        }
        if is_step {
            self.reads.extend(operation.inputs().map(|it| it.id).filter(|id| !self.alive.contains(id)));
            self.alive.extend(operation.outputs().map(|it| it.id).filter(|_| self.stage != Stage::Output));
            self.until_output = self.len() + 1;
        }
        self.alive.retain(|id| !operation.inputs().any(|it| it.id == *id && ends(it)));
        self.is_own.push(is_step || reads_its_result || ends_its_operand);
        self.is_whole()
            || (!self.alive.is_empty() && self.len() - self.until_output <= PATIENCE && !self.keeps_scores())
    }

    /// As autodiff does, for the backward pass. Waiting for that to end would only hold the queue back.
    fn keeps_scores(&self) -> bool {
        let may_be_kept = |id: &TensorId| self.latest == Some(*id) || self.repeats.iter().any(|it| it.id == *id);
        self.stage == Stage::Output && !self.alive.iter().all(may_be_kept)
    }

    /// `None` if `operation` is no next step.
    fn step(&mut self, operation: &OperationIr) -> Option<()> {
        use {FloatOperationIr as Float, NumericOperationIr as Numeric, OperationIr as Ir, Stage::*};
        if self.repeat(operation).is_some() {
            return Some(());
        }
        let is_latest = |it: &TensorIr| self.latest == Some(it.id);
        let is_last = |axis: usize, it: &TensorIr| axis + 1 == it.shape.rank();
        let is_unmasked = self.found.bias.is_none() && self.found.masks.is_empty();
        self.stage = match (self.stage, operation) {
            (Nothing, Ir::Module(ModuleOperationIr::Attention(it))) => {
                self.found.operands = vec![self.whole(&it.query)?, self.source(&it.key)?, self.source(&it.value)?];
                it.attn_bias.iter().try_for_each(|bias| self.whole(bias).map(drop))?;
                self.found.masks.extend(it.mask.clone().map(|mask| (mask, None)));
                (self.found.options, self.found.bias) = (Some(it.options.clone()), it.attn_bias.clone());
                Output
            }
            (Nothing, Ir::Float(_, Float::Matmul(it))) if (3..=4).contains(&it.out.shape.rank()) => {
                element(it.lhs.dtype, it.rhs.dtype).ok()?;
                let mut key = self.source(&it.rhs)?;
                key.dimensions.swap(it.out.shape.rank() - 2, it.out.shape.rank() - 1);
                self.found.operands = vec![self.whole(&it.lhs)?, key];
                Scores
            }
            (Scores, Ir::NumericFloat(_, step @ (Numeric::MulScalar(it) | Numeric::DivScalar(it))))
                if is_latest(&it.lhs) && is_unmasked =>
            {
                let factors = self.found.cap.as_mut().unwrap_or(&mut self.found.factors);
                factors.push((it.rhs, matches!(step, Numeric::DivScalar(_))));
                Scores
            }
            (Scores, Ir::Float(_, Float::Tanh(it)))
                if is_latest(&it.input) && is_unmasked && self.found.cap.is_none() =>
            {
                self.found.cap = Some(Vec::new());
                Scores
            }
            (Scores, Ir::NumericFloat(_, Numeric::Add(it))) if is_unmasked => {
                let (scores, bias) = if is_latest(&it.lhs) { (&it.lhs, &it.rhs) } else { (&it.rhs, &it.lhs) };
                (is_latest(scores) && scores.shape == it.out.shape).then_some(())?;
                self.found.bias = Some(self.whole(bias)?.tensor);
                Scores
            }
            (Scores, Ir::BaseFloat(BaseOperationIr::MaskFill(it)))
                if is_latest(&it.tensor) && it.tensor.shape == it.out.shape =>
            {
                (self.found.masks.len() < 2).then_some(())?;
                self.found.masks.push((it.mask.clone(), Some((it.value, it.out.dtype))));
                Scores
            }
            // Models in half precision often take the softmax in f32.
            (Scores, Ir::BaseFloat(BaseOperationIr::Cast(it)))
                if is_latest(&it.input) && it.out.dtype == DType::F32 =>
            {
                Scores
            }
            (Weights, Ir::BaseFloat(BaseOperationIr::Cast(it)))
                if is_latest(&it.input) && it.out.dtype == self.found.operands[0].tensor.dtype =>
            {
                Weights
            }
            (Scores, Ir::NumericFloat(_, Numeric::MaxDim(it)))
                if is_latest(&it.input) && is_last(it.axis, &it.input) =>
            {
                Greatest(it.input.id)
            }
            (Greatest(scores), Ir::NumericFloat(_, Numeric::Sub(it))) if it.lhs.id == scores && is_latest(&it.rhs) => {
                Shifted
            }
            (Shifted, Ir::Float(_, Float::Exp(it))) if is_latest(&it.input) => Exponentials,
            (Exponentials, Ir::NumericFloat(_, Numeric::SumDim(it)))
                if is_latest(&it.input) && is_last(it.axis, &it.input) =>
            {
                Total(it.input.id)
            }
            // The sum over one key has become a view.
            (Exponentials, Ir::BaseFloat(BaseOperationIr::Reshape(it)))
                if is_latest(&it.input) && it.out.shape == it.input.shape && it.out.shape.last() == Some(&ONE) =>
            {
                Total(it.input.id)
            }
            (Total(terms), Ir::NumericFloat(_, Numeric::Div(it))) if it.lhs.id == terms && is_latest(&it.rhs) => {
                Weights
            }
            (Weights, Ir::Float(_, Float::Matmul(it))) if is_latest(&it.lhs) => {
                self.found.operands.push(self.source(&it.rhs)?);
                Output
            }
            _ => return None,
        };
        let result = operation.outputs().next()?;
        match self.stage {
            Output => self.found.result = Some(result.clone()),
            _ => self.latest = Some(result.id),
        }
        Some(())
    }

    /// A tensor that is none of its results.
    fn whole(&self, tensor: &TensorIr) -> Option<Source> {
        let source = Source { tensor: tensor.clone(), dimensions: (0..tensor.shape.rank()).collect() };
        (!self.alive.contains(&tensor.id)).then_some(source)
    }

    /// The same, or heads that it has repeated.
    fn source(&self, tensor: &TensorIr) -> Option<Source> {
        let rank = tensor.shape.rank();
        let holds_heads =
            |it: &&Repeat| it.source.dimensions.len() == rank && it.source.dimensions[rank - 3] == it.stretched - 1;
        let repeat = self
            .repeats
            .iter()
            .filter(|it| it.id == tensor.id && it.source.tensor.shape.rank() > rank)
            .find(holds_heads);
        repeat.map(|it| it.source.clone()).or_else(|| self.whole(tensor))
    }

    /// The first step of a repeat.
    fn stretch(&self, operation: &OperationIr) -> Option<Repeat> {
        let (input, out) = match operation {
            OperationIr::BaseFloat(BaseOperationIr::Expand(it)) => (&it.input, &it.out),
            OperationIr::BaseFloat(BaseOperationIr::RepeatDim(it)) => (&it.tensor, &it.out),
            _ => return None,
        };
        let of_operands = self.found.operands.first().map(|it| it.tensor.shape.rank() + 1);
        let rank =
            of_operands.or(self.repeats.first().map(|it| it.source.tensor.shape.rank())).unwrap_or(out.shape.rank());
        ((4..=5).contains(&rank) && input.shape.rank() == rank && out.shape.rank() == rank && self.repeats.len() < 2)
            .then_some(())?;
        let [stretched] = (0..rank).filter(|&dim| input.shape[dim] != out.shape[dim]).collect::<Vec<_>>()[..] else {
            return None;
        };
        (rank - 3..rank - 1).contains(&stretched).then_some(())?;
        (input.shape[stretched] == ONE).then_some(Repeat { id: out.id, source: self.whole(input)?, stretched })
    }

    /// Any step of one.
    fn repeat(&mut self, operation: &OperationIr) -> Option<()> {
        if let Some(repeat) = self.stretch(operation) {
            self.repeats.push(repeat);
            return Some(());
        }
        let (OperationIr::BaseFloat(base), input) = (operation, operation.inputs().next()?) else { return None };
        let Repeat { id, source: Source { tensor, dimensions }, stretched } =
            self.repeats.iter_mut().find(|it| it.id == input.id)?;
        let rank = tensor.shape.rank() - 1;
        match (base, dimensions.len() == rank) {
            (BaseOperationIr::Reshape(it), false) if it.out.shape.rank() == rank => {
                let is_kept = |dim: usize| it.out.shape[dim] == input.shape[dim + usize::from(dim >= *stretched)];
                (0..rank).filter(|dim| *dim != *stretched - 1).all(is_kept).then(|| dimensions.remove(*stretched))?;
            }
            (BaseOperationIr::SwapDims(it), true) => dimensions.swap(it.dim1, it.dim2),
            (BaseOperationIr::Permute(it), true) => {
                *dimensions = it.axes.iter().map(|&axis| dimensions[axis]).collect()
            }
            _ => return None,
        }
        *id = operation.outputs().next()?.id;
        Some(())
    }
}
