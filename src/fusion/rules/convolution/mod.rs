//! Burn's convolutions and their gradients.

mod epilogue;

use burn_cubecl::kernel::untile;
use burn_ir::{ModuleOperationIr, OperationIr, TensorIr};

use self::epilogue::Epilogue;
use crate::bridge::bias_gradient;
use crate::bridge::convolution::Convolving;
use crate::fusion::context::conclude;
use crate::fusion::graph::Set;
use crate::fusion::matching::Match;
use crate::fusion::schedule::{Kernel, kernel};
use crate::kernels::convolution::{Geometry, Part, SIDES};

pub fn rule(m: &mut Match<'_>) -> Option<Kernel> {
    use {ModuleOperationIr::*, Part::*};
    macro_rules! windowed {
        ($part:expr, $it:ident, $third:expr) => {{
            let (options, padding) = (&$it.options, $it.options.padding.map(Padding::both_ends));
            let geometry = Geometry::new(options.stride, padding, options.dilation, options.groups);
            convolution(m, $part, geometry, [&$it.x, &$it.weight], $third)
        }};
    }
    let anchor = m.anchor;
    let OperationIr::Module(operation) = &anchor.ir else { return None };
    let result = *m.anchor.outputs.first()?;
    m.anchor.inputs.iter().all(|it| m.graph.dtype(*it) == m.graph.dtype(result)).then_some(())?;
    let sum = |gradient: &TensorIr| {
        let (gradient, dtype) = anchor.is_served.then_some((gradient.id, gradient.dtype))?;
        kernel(move |run| {
            run.give([(result, bias_gradient(run.setting.tuner, &untile(run.tensor(gradient)?), 1, dtype).ok()?)])
        })
    };
    match operation {
        Conv1d(it) => windowed!(Output, it, it.bias.as_ref()),
        Conv2d(it) => windowed!(Output, it, it.bias.as_ref()),
        Conv3d(it) => windowed!(Output, it, it.bias.as_ref()),
        Conv1dXBackward(it) => windowed!(InputGradient, it, Some(&it.output_grad)),
        Conv2dXBackward(it) => windowed!(InputGradient, it, Some(&it.output_grad)),
        Conv3dXBackward(it) => windowed!(InputGradient, it, Some(&it.output_grad)),
        Conv1dWeightBackward(it) => windowed!(WeightGradient, it, Some(&it.output_grad)),
        Conv2dWeightBackward(it) => windowed!(WeightGradient, it, Some(&it.output_grad)),
        Conv3dWeightBackward(it) => windowed!(WeightGradient, it, Some(&it.output_grad)),
        ConvTranspose1d(it) => windowed!(transposed(&it.options.padding_out), it, it.bias.as_ref()),
        ConvTranspose2d(it) => windowed!(transposed(&it.options.padding_out), it, it.bias.as_ref()),
        ConvTranspose3d(it) => windowed!(transposed(&it.options.padding_out), it, it.bias.as_ref()),
        Conv1dBiasBackward(it) => sum(&it.output_grad),
        Conv2dBiasBackward(it) => sum(&it.output_grad),
        Conv3dBiasBackward(it) => sum(&it.output_grad),
        _ => None,
    }
}

/// The `third` tensor is the bias, or the gradient of the output.
fn convolution(
    m: &mut Match<'_>,
    part: Part,
    geometry: Geometry,
    operands: [&TensorIr; 2],
    third: Option<&TensorIr>,
) -> Option<Kernel> {
    let (tensors, operation) = (Vec::from_iter(operands.into_iter().chain(third).map(|it| it.id)), m.anchor.ir.clone());
    let is_forward = matches!(part, Part::Output | Part::Transposed(_)) && m.anchor.is_served;
    let mut epilogue = is_forward.then(|| Epilogue::take(m, third.map(|it| it.id))).flatten();
    let anchor = m.anchor.position;
    kernel(move |run| {
        run.anchor_is_reported();
        let tensors: Vec<_> = tensors.iter().map(|it| run.tensor(*it)).collect::<Option<_>>()?;
        let convolving = Convolving::new(part, geometry, &tensors[0], &tensors[1], tensors.get(2));
        // Burn would meet these errors with an empty or an enormous result.
        let outcome = match convolving.check() {
            Err(cause) => Err(format!("{}: {cause}", part.name())),
            Ok(()) => match epilogue.as_mut().and_then(|it| it.run(run, &convolving)) {
                Some(outcome) => return outcome,
                None => Ok(vec![convolving.on_tiles(run.setting.tuner, true).ok()?]),
            },
        };
        conclude(run.context, &operation, outcome)?;
        run.apart(run.left - Set::of(anchor));
        Some(())
    })
}

/// Burn has two numbers for each side of a 1-D or 2-D convolution, and one for any other.
trait Padding {
    fn both_ends(self) -> (usize, usize);
}

impl Padding for usize {
    fn both_ends(self) -> (usize, usize) {
        (self, self)
    }
}

impl Padding for (usize, usize) {
    fn both_ends(self) -> Self {
        self
    }
}

fn transposed(padding_out: &[usize]) -> Part {
    let mut longer = [0; SIDES];
    longer[SIDES - padding_out.len()..].copy_from_slice(padding_out);
    Part::Transposed(longer)
}
