//! Integer arithmetic on `arange`, and its comparisons, such as a causal mask. Each result is one launch that reads nothing.

use burn::backend::DType;
use burn::backend::cubecl::dtype_to_storage_type;
use burn_cubecl::tensor::CubeTensor;
use burn_ir::{BaseOperationIr, NumericOperationIr, OperationIr, ScalarIr};

use crate::bridge::cells::{Cells, broadcast};
use crate::bridge::flag_type;
use crate::fusion::graph::{Node, Op, Set, Value};
use crate::fusion::matching::Match;
use crate::fusion::schedule::{Kernel, Running, kernel};
use crate::kernels::positions::{Ramp, Test};

/// A value is worked out again for each use, so one that is used twice in each of many rounds would never end.
const MOST_STEPS: usize = 256;

/// What a node does with its inputs, and with the scalar that stands in for the last of them.
enum Step {
    Full,
    /// Burn's `arange` is the running sum of a vector of ones.
    RunningSum,
    /// The first operand, plus this many times the second.
    Add(i64),
    Scale,
    /// Of the first operand less the second.
    Compare(Test),
    Reshape,
}

fn step(node: &Node) -> Option<(Step, Option<ScalarIr>)> {
    use {BaseOperationIr as Base, NumericOperationIr::*, OperationIr as Ir};
    let within = |range, is_inverted| Step::Compare(Test { range, is_inverted });
    let (below, above) = (i32::MIN..=-1, 1..=i32::MAX);
    let is_served = |dtype: DType| matches!(dtype, DType::I32 | DType::I64) || dtype.is_bool();
    node.ir.nodes().iter().all(|it| is_served(it.dtype)).then_some(())?;
    Some(match &node.ir {
        Ir::NumericInt(_, numeric) => match numeric {
            Full(it) => (Step::Full, Some(it.value)),
            CumSum(it) if it.input.shape.rank() == 1 => (Step::RunningSum, None),
            Add(_) => (Step::Add(1), None),
            Sub(_) => (Step::Add(-1), None),
            AddScalar(it) => (Step::Add(1), Some(it.rhs)),
            SubScalar(it) => (Step::Add(-1), Some(it.rhs)),
            MulScalar(it) => (Step::Scale, Some(it.rhs)),
            Lower(_) => (within(below, false), None),
            GreaterEqual(_) => (within(below, true), None),
            Greater(_) => (within(above, false), None),
            LowerEqual(_) => (within(above, true), None),
            LowerElem(it) => (within(below, false), Some(it.rhs)),
            GreaterEqualElem(it) => (within(below, true), Some(it.rhs)),
            GreaterElem(it) => (within(above, false), Some(it.rhs)),
            LowerEqualElem(it) => (within(above, true), Some(it.rhs)),
            _ => return None,
        },
        Ir::BaseInt(Base::Equal(_)) => (within(0..=0, false), None),
        Ir::BaseInt(Base::EqualElem(it)) => (within(0..=0, false), Some(it.rhs)),
        Ir::BaseInt(_) if matches!(node.op, Op::Reshape) => (Step::Reshape, None),
        _ => return None,
    })
}

pub fn rule(m: &mut Match<'_>) -> Option<Kernel> {
    let (graph, (Step::Full, _)) = (m.graph, step(m.anchor)?) else { return None };
    let is_full =
        |value: Value| graph.maker(value, graph.all()).and_then(step).is_some_and(|it| matches!(it.0, Step::Full));
    let mut steps = [1; Set::CAPACITY];
    for node in m.later() {
        let follows = step(node).is_some_and(|(it, _)| !matches!(it, Step::RunningSum) || is_full(node.inputs[0]));
        let before = node.inputs.iter().map(|it| Some(steps[graph.maker(*it, m.own)?.position])).sum::<Option<usize>>();
        steps[node.position] += before.unwrap_or(MOST_STEPS);
        let is_taken = follows && steps[node.position] <= MOST_STEPS && m.take(node);
        if !is_taken && node.effort > 0 {
            break;
        }
    }
    m.wait(0);
    let sums = graph.those(m.own, |it| matches!(step(it), Some((Step::RunningSum, _))));
    // A view that is stored costs nothing if it is left.
    while let Some(view) = graph.each(m.own).rfind(|it| it.is_view() && !graph[it.result()].readers.meets(m.own)) {
        m.own = m.own - Set::of(view.position);
    }
    let results = Vec::from_iter(graph.results(m.own));
    (!sums.is_empty()).then_some(())?;
    kernel(move |run| {
        (!run.meets_an_empty_tensor()).then_some(())?;
        let tensors: Vec<_> = results.iter().map(|it| compute(run, *it)).collect::<Option<_>>()?;
        run.give(results.iter().copied().zip(tensors))
    })
}

fn compute(run: &Running<'_>, result: Value) -> Option<CubeTensor> {
    let (setting, shape, dtype) = (run.setting, run.shape(result), run.setting.graph.dtype(result));
    let dimensions = Vec::from_iter(0..shape.len());
    let ramp = ramp(run, result, &Cells::of(shape, &Vec::from_iter(dimensions.chunks(1))))?;
    let test =
        if let (Step::Compare(test), _) = step(setting.graph.maker(result, run.left)?)? { Some(test) } else { None };
    let bytes = shape.iter().try_fold(dtype.size(), |all, it| all.checked_mul(*it))?;
    let buffer = (bytes <= setting.tuner.hardware.max_buffer_bytes)
        .then(|| setting.tuner.client.empty(bytes.next_multiple_of(16)))?;
    let element = flag_type(dtype).unwrap_or_else(|| dtype_to_storage_type(dtype));
    ramp.fill(setting.tuner, shape, test.as_ref(), (&buffer, element)).ok()?;
    Some(CubeTensor::new_contiguous(
        setting.tuner.client.clone(),
        setting.device.clone(),
        shape.to_vec().into(),
        buffer,
        dtype,
    ))
}

/// These cells of `value`, along the dimensions of a result. Of a comparison, it is the difference of its sides.
fn ramp(run: &Running<'_>, value: Value, cells: &Cells) -> Option<Ramp> {
    let (node, out) = (run.setting.graph.maker(value, run.left)?, run.shape(value));
    let (step, scalar) = step(node)?;
    let flat = |first| Ramp { first, slopes: vec![0; cells.axes.len()] };
    let number = || run.scalar(scalar?).filter(|it| it.fract() == 0.0).map(|it| it as i64);
    let operand = |nth: usize| match node.inputs.get(nth) {
        Some(it) => ramp(run, *it, &cells.under(out, &broadcast(run.shape(*it), out.len()))?),
        None => number().map(flat),
    };
    let ramp = match step {
        Step::Full => flat(number()?),
        Step::RunningSum => {
            let slopes = cells.axes.iter().map(|it| it.stride().map(|it| it as i64)).collect::<Option<_>>()?;
            flat(0).plus(operand(0)?.first, &Ramp { first: cells.start as i64 + 1, slopes })?
        }
        Step::Add(sign) => operand(0)?.plus(sign, &operand(1)?)?,
        Step::Compare(_) => operand(0)?.plus(-1, &operand(1)?)?,
        Step::Scale => flat(0).plus(number()?, &operand(0)?)?,
        Step::Reshape => ramp(run, node.inputs[0], cells)?,
    };
    ramp.is_small(&Vec::from_iter(cells.axes.iter().map(|it| it.extent()))).then_some(ramp)
}
