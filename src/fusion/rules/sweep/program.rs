//! A rule's nodes as a formula over rows, which is lowered once for each set of sizes, strides and scalars.

use burn::backend::DType;
use burn_std::Metadata;
use burn_std::tensor::contiguous_strides;

use super::Region;
use super::assignment::Assignment;
use crate::bridge::cells::{Cells, broadcast};
use crate::bridge::layout::like_image;
use crate::fusion::bound::Bound;
use crate::fusion::graph::{Function, Op, Set, Value};
use crate::fusion::lowering::{Lowering, Unbound};
use crate::fusion::matching::Match;
use crate::fusion::schedule::{Kernel, Running, kernel};
use crate::fusion::variances;
use crate::kernels::formula::{Binary, Formula, Node, Unary};
use crate::kernels::reduce::Reducer;
use crate::tile::{Axis, Combiner};

/// Where the rows and the terms lie in a value. If a term is a pair of its cells, there are two.
type Place = Vec<Cells>;

pub struct Sweep {
    /// What the report calls it.
    pub name: &'static str,
    /// What its reductions come to, if it has any. Sums are counted as they are lowered.
    pub combiner: Option<Combiner>,
    /// Whether its results keep their channels last if its input has them so.
    pub is_image: bool,
    /// A value with a cell for each term, from whose `cells` those of all others follow.
    pub seed: Value,
    #[allow(clippy::type_complexity)]
    pub cells: Box<dyn Fn(&Running<'_>) -> Option<Place> + Send>,
}

struct Program {
    formula: Unbound,
    /// The result that is a variance in f16. Its f32 values then follow the last result.
    narrow_variance: Option<usize>,
}

impl Sweep {
    pub fn kernel(self, m: &Match<'_>) -> Option<Kernel> {
        let (assignment, leaves) = (Assignment::among(m.graph, m.own), m.graph.leaves(m.own));
        let assigned = assignment.as_ref().map(|it| it.result);
        let mut results = Vec::from_iter(m.graph.results(m.own).filter(|it| Some(*it) != assigned));
        // The tuner compares plans by a whole result, which a slice of the target is not.
        let spare = assignment.as_ref().map(|it| it.value).filter(|_| results.is_empty());
        results.extend(spare);
        (!leaves.is_empty() && !results.is_empty()).then_some(())?;
        let mut bound = Bound::new();
        kernel(move |run| {
            let target = assignment.as_ref().map_or(Some(None), |it| it.target(run).map(Some))?;
            let lower = || self.lower(run, &results, &leaves, assignment.as_ref());
            let Program { formula, narrow_variance } =
                bound.place(run, run.left)?.get_or_insert_with(lower).as_mut()?;
            let name = match self.combiner.filter(|_| !formula.rows.program.sweeps()) {
                None => self.name,
                Some(Combiner::Exponentials { .. }) => "logsumexp",
                Some(Combiner::Moments) => "moments",
                Some(_) => "sums",
            };
            if let Some((_, start)) = &target {
                formula.rows.program.writes.last_mut()?.0.start = *start;
            }
            let (setting, memory) = (run.setting, target.as_ref().map(|it| &it.0));
            let tensors =
                formula.with_memory(run, |it| it.run_into(setting.tuner, name, setting.device, memory).ok())?;
            narrow_variance.iter().for_each(|it| variances::keep(&tensors[*it], &tensors[results.len()]));
            run.give(results.iter().copied().chain(assigned).zip(tensors).filter(|it| Some(it.0) != spare))
        })
    }

    fn lower(
        &self,
        run: &Running<'_>,
        results: &[Value],
        leaves: &[Value],
        assignment: Option<&Assignment>,
    ) -> Option<Program> {
        let (graph, seed) = (run.setting.graph, (!run.meets_an_empty_tensor()).then(|| (self.cells)(run))??);
        let (mut lowering, [rows, terms]) = (Lowering::new(run), [0, 1].map(|nth| seed[0].axes[nth].extent()));
        let reductions = graph.those(run.left, |it| matches!(it.op, Op::Reduce(..)) && self.combiner.is_some());
        // A sum that comes before the reductions is a residual, which the model also holds as a tensor.
        let is_held = |it: &crate::fusion::graph::Node| {
            it.function() == Some(Function::Binary(Binary::Add)) || it.outputs.iter().any(|it| results.contains(it))
        };
        lowering.rounding = graph.those(run.left - reductions, |it| !it.sources.meets(reductions) && is_held(it));

        let (mut state, mut places) = (State::default(), vec![(self.seed, seed.clone())]);
        for node in graph.each(reductions) {
            let Op::Reduce(reducer, dims) = &node.op else { return None };
            let mut kept = run.shape(self.seed).to_vec();
            dims.iter().for_each(|it| kept[*it] = 1);
            let (by_row, term) = (
                seed[0].under(run.shape(self.seed), &broadcast(&kept, kept.len()))?,
                lowering.at(node.inputs[0], seed[0].clone())?,
            );
            let total = state.add(&mut lowering.formula, self.combiner?, *reducer, term, terms)?;
            lowering.define(node.result(), Some(by_row.clone()), total);
            places.insert(0, (node.result(), vec![by_row]));
        }
        spread(run, &mut places, reductions);

        let mut outputs = Vec::new();
        for &result in results {
            let (shape, place) = (run.shape(result), &places.iter().find(|it| it.0 == result)?.1);
            let is_by_row = place[0].axes[1].stride() == Some(0) && terms > 1;
            let count = if is_by_row { rows } else { place.len() * place[0].count() };
            let is_image = self.is_image && !is_by_row && shape.len() > 1;
            let image = leaves.iter().find(|it| is_image && run.shape(**it) == shape).and_then(|it| run.strided(*it));
            let layout =
                image.as_ref().map_or_else(|| Metadata::new(shape.to_vec(), contiguous_strides(shape)), like_image);
            let (mut parts, mut axes) = (Vec::new(), None);
            for cells in place.iter().filter(|_| count == shape.iter().product::<usize>()) {
                let (node, written) = (lowering.stored(result, cells.clone())?, cells.under(shape, layout.strides())?);
                parts.push((written.start, node));
                axes = <[Axis; 2]>::try_from(written.axes).ok();
            }
            outputs.push(((layout, graph.dtype(result)), axes?, parts, is_by_row));
        }
        if let Some(Assignment { old, value, .. }) = assignment {
            let (target, [cells]) = (run.strided(*old)?, &places.iter().find(|it| it.0 == *value)?.1[..]) else {
                return None;
            };
            let written = cells.under(run.shape(*value), target.meta.strides()).filter(|it| it.start == 0)?;
            (cells.count() == run.shape(*value).iter().product::<usize>()).then_some(())?;
            let parts = vec![(0, lowering.stored(*value, cells.clone())?)];
            outputs.push(((*target.meta, target.dtype), written.axes.try_into().ok()?, parts, false));
        }
        let walked = match (outputs.iter().find(|it| !it.3), &seed[..]) {
            (Some(output), [_]) => output.1.clone(),
            (None, [cells]) => cells.axes.clone().try_into().ok()?,
            _ => [Axis::new([(rows, terms)]), Axis::new([(terms, 1)])],
        };
        let is_narrow_variance = |it: &((_, DType), _, Vec<(_, usize)>, _)| {
            self.is_image && it.0.1 == DType::F16 && Some(it.2[0].1) == state.variance
        };
        let (mut formula, narrow_variance) = (lowering.over_rows(walked)?, outputs.iter().position(is_narrow_variance));
        formula.program.reduced = state.reduced;
        outputs.into_iter().try_for_each(|(result, axes, parts, _)| formula.add_result(result, axes, parts)).ok()?;
        narrow_variance
            .and(state.variance)
            .iter()
            .try_for_each(|it| formula.write_rows(&[*it], &[rows], DType::F32))
            .ok()?;
        formula.fits(run.setting.tuner).then_some(())?;
        Some(Program { formula: Unbound::new(run, formula)?, narrow_variance })
    }
}

/// Gives a place to each value that has as many cells as one of `places`, of which the last is the seed's.
///
/// A place is a guess where shapes are ambiguous. Lowering refuses one that would give a term another row's total.
fn spread(run: &Running<'_>, places: &mut Vec<(Value, Place)>, reductions: Set) {
    let graph = run.setting.graph;
    for (node, input) in Region::lineage(graph, places[places.len() - 1].0) {
        let pulled = |it: &Cells| if node.is_view() { run.pulled(node, it).map(|it| it.1) } else { Some(it.clone()) };
        let Some(place) = places[places.len() - 1].1.iter().map(pulled).collect() else { break };
        places.push((input, place));
    }
    for node in graph.each(run.left - reductions).filter(|it| it.is_view() || it.function().is_some()) {
        let (result, of) =
            (node.result(), |value: &Value| places.iter().find(|it| it.0 == *value).map(|it| it.1.clone()));
        let is_alike = |it: &Value| graph.shape(*it) == graph.shape(result);
        let place = match &node.op {
            Op::Reshape => of(&node.inputs[0]),
            Op::Permute(axes) => {
                let (dense, mut strides) = (contiguous_strides(run.shape(result)), vec![0; axes.len()]);
                axes.iter().zip(dense.iter()).for_each(|(axis, stride)| strides[*axis] = *stride);
                of(&node.inputs[0])
                    .and_then(|it| it.iter().map(|it| it.under(run.shape(node.inputs[0]), &strides)).collect())
            }
            _ => node
                .inputs
                .iter()
                .filter(|it| is_alike(it))
                .find_map(of)
                .or_else(|| of(&places.iter().rfind(|it| is_alike(&it.0))?.0)),
        };
        places.extend(place.filter(|_| of(&result).is_none()).map(|it| (result, it)));
    }
}

/// The reductions so far, as one partial state.
#[derive(Default)]
struct State {
    reduced: Option<(Combiner, Vec<usize>)>,
    /// The node of the mean of the squared distances from the mean.
    variance: Option<usize>,
}

impl State {
    /// The node of a further reduction's result. There is none if it needs a distance of other terms than the first's.
    fn add(
        &mut self,
        formula: &mut Formula,
        combiner: Combiner,
        reducer: Reducer,
        term: usize,
        count: usize,
    ) -> Option<usize> {
        let (is_first, is_moments) = (self.reduced.is_none(), combiner == Combiner::Moments);
        let (own, terms) = self.reduced.get_or_insert_with(|| (combiner, vec![term]));
        let field = if let Combiner::Sums(_) = combiner {
            terms.extend((!terms.contains(&term)).then_some(term));
            *own = Combiner::Sums(terms.len());
            terms.iter().position(|it| *it == term)?
        } else {
            // A mean is the sum of two fields.
            let parts = Vec::from_iter(
                [0, 3].into_iter().take(1 + usize::from(is_moments)).map(|it| formula.push(Node::Total(it))),
            );
            if is_first {
                return parts.into_iter().reduce(|first, offset| formula.binary(Binary::Add, first, offset));
            }
            let distance = parts.into_iter().fold(terms[0], |rest, part| formula.binary(Binary::Sub, rest, part));
            let expected = if is_moments {
                formula.binary(Binary::Mul, distance, distance)
            } else {
                formula.unary(Unary::Exp, distance)
            };
            (term == expected).then_some(1)?
        };
        let mut total = formula.push(Node::Total(field));
        if reducer == Reducer::Mean {
            total = formula.with_scalar(Binary::Div, total, count as f32);
            self.variance = is_moments.then_some(total);
        }
        Some(total)
    }
}
