//! Runs what the fuser found, now that sizes and strides are known.

use std::sync::Arc;

use burn::backend::ops::FloatTensorOps;
use burn::backend::{DType, TensorMetadata};
use burn_cubecl::kernel::untile;
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeBackend, CubeDevice};
use burn_ir::{MatmulOpIr, OperationIr, TensorIr};
use burn_std::Metadata;
use derive_new::new;

use super::converted::Converted;
use crate::Reason;
use crate::bridge::quantized::{dequantized, is_quantized};
use crate::bridge::{Choice, Matmul, element, record_unplanned};
use crate::fusion::context::{guarded, peek, register, replace, shape};
use crate::fusion::epilogue::Epilogue;
use crate::fusion::replay::Replays;
use crate::fusion::segment::{self, Context, Fallback};
use crate::fusion::trace::densify_indices;
use crate::fusion::unfused;
use crate::tile::Producer;
use crate::tune::Tuner;

/// A product and what follows it in the same launch.
pub struct Fused {
    pub position: usize,
    /// The epilogue's operations come after this position.
    pub last_sum: usize,
    /// The operands, and their product after any sum over the batch dimensions `summed`.
    pub tensors: MatmulOpIr,
    pub summed: Vec<usize>,
    pub choice: Choice,
    pub epilogue: Option<Epilogue>,
    /// What each operand would have been made from.
    pub converted: [Option<Converted>; 2],
}

impl Fused {
    fn operands(&self, context: &Context) -> Option<[CubeTensor; 2]> {
        let operand = |nth: usize, own: &TensorIr| {
            let Some(converted) = &self.converted[nth] else { return peek(context, own) };
            let mut source = peek(context, &converted.source)?;
            if converted.is_transposed {
                source = transposed(source);
            }
            if !converted.has_codes() {
                let ones = vec![1; own.shape.rank() - converted.source.shape.rank()];
                source = Some(source).filter(|it| !it.meta.is_tiled())?;
                *source.meta = Metadata::new(
                    [&ones, &source.meta.shape()[..]].concat(),
                    [&ones, &source.meta.strides()[..]].concat(),
                );
            }
            Some(source)
        };
        Some([operand(0, &self.tensors.lhs)?, operand(1, &self.tensors.rhs)?])
    }
}

/// A quantized one too.
fn transposed(tensor: CubeTensor) -> CubeTensor {
    CubeBackend::float_transpose(tensor)
}

#[derive(new)]
pub struct Segment {
    #[new(value = "Tuner::of(&device.client())")]
    tuner: Arc<Tuner>,
    device: CubeDevice,
    operations: Vec<OperationIr>,
    /// Positions of the operations that run first, one by one.
    unfused: Vec<usize>,
    fused: Fused,
    #[new(default)]
    replays: Replays,
}

impl Segment {
    /// The position of the first operation that is left to run. It leaves the context as it was if it declines. Burn frees
    /// the operands after the segment.
    fn run_on_tiles(&self, fused: &Fused, context: &mut Context) -> Result<usize, Reason> {
        let ([lhs, rhs], out) = (fused.operands(context).ok_or(Reason::MissingTensor)?, &fused.tensors.out);
        if !out.dtype.is_float() && is_quantized(&lhs) | is_quantized(&rhs) {
            let reason = Reason::OtherScheme("the result is quantized too");
            record_unplanned(&self.tuner.name, "matmul", lhs.dtype, &[&lhs.shape(), &rhs.shape()], reason.clone());
            return Err(reason);
        }
        let types = [&fused.tensors.lhs, &fused.tensors.rhs].map(|it| it.dtype);
        if fused.choice == Choice::Any && types[0] != types[1] && types.iter().all(DType::is_float) {
            record_unplanned(&self.tuner.name, "matmul", lhs.dtype, &[&lhs.shape(), &rhs.shape()], Reason::MixedTypes);
            return Err(Reason::MixedTypes);
        }
        // Kernels read codes on the right. If both sides have some, the left ones are the activations.
        let is_mirrored = is_quantized(&lhs) && !is_quantized(&rhs);
        let [lhs, rhs] = if is_mirrored { [rhs, lhs].map(transposed) } else { [dequantized(lhs, out.dtype), rhs] };
        let mut matmul = Matmul::summed(&self.tuner, &lhs, &rhs, &fused.summed)?;
        if fused.converted.iter().flatten().any(|it| !it.has_codes()) {
            matmul = matmul.in_type(fused.tensors.lhs.dtype)?;
        }
        let matmul = matmul.giving(out.dtype)?;
        // An empty product launches nothing, yet its epilogue may have results that are not empty. One of another size than
        // Burn recorded is refused where it is registered.
        let cells = matmul.product.space.cells();
        let takes_an_epilogue = cells > 0 && cells == shape(context, out).num_elements() && !is_mirrored;
        let Some(epilogue) = fused.epilogue.as_ref().filter(|it| takes_an_epilogue && it.constants.hold(context))
        else {
            let result = matmul.compute(fused.choice)?;
            let result = if is_mirrored { transposed(result) } else { result };
            return register(context, [(out, result)]).map(|()| fused.last_sum + 1).ok_or(Reason::OtherResult);
        };
        matmul.run(fused.choice, |launch, attempt| {
            guarded(attempt, &self.operations, context, |context| {
                let sink = epilogue.sink(
                    [matmul.product.space.n, launch.width()],
                    (&self.tuner.client, &self.device),
                    context,
                )?;
                sink.map_or(Ok(()), |sink| launch.store(sink))
            })
        })?;
        Ok(self.operations.len())
    }

    fn fused_from(&self, first: usize) -> impl Iterator<Item = usize> {
        (first..self.operations.len()).filter(|position| !self.unfused.contains(position))
    }

    /// Burn reads a storage-tiled operand only with matrix instructions, so on a device without them
    /// it is laid out as rows again. Tells whether an operand is still tiled.
    fn untile_if_unreadable(&self, fused: &Fused, context: &mut Context) -> bool {
        let mut stays_tiled = false;
        for relative in [&fused.tensors.lhs, &fused.tensors.rhs] {
            let Some(operand) = peek(context, relative).filter(|it| it.meta.is_tiled()) else { continue };
            let has_fragments = |element| self.tuner.hardware.fragments.iter().any(|(input, _)| *input == element);
            if element(operand.dtype, operand.dtype).map_or(true, has_fragments) {
                stays_tiled = true;
            } else {
                replace(context, relative, untile(operand));
            }
        }
        stays_tiled
    }
}

impl segment::Segment for Segment {
    fn len(&self) -> usize {
        self.operations.len()
    }

    fn max_relative_shape_id(&self) -> Option<usize> {
        self.fused.epilogue.as_ref()?.trace.max_relative_shape_id()
    }

    fn run(&mut self, context: &mut Context, fallback: Fallback<'_>) {
        for &position in &self.unfused {
            unfused::run(&self.operations[position], context, &|_| fallback(position));
        }
        let fused = &self.fused;
        densify_indices(&self.operations, context);
        let first = self.run_on_tiles(fused, context).unwrap_or_else(|_| {
            for position in self.fused_from(0).take_while(|position| *position < fused.position) {
                unfused::run(&self.operations[position], context, &|_| fallback(position));
            }
            let stays_tiled = self.untile_if_unreadable(fused, context);
            if stays_tiled {
                // Burn's fused kernels panic on such an operand.
                fallback(fused.position).run(context);
            }
            fused.position + usize::from(stays_tiled)
        });
        if first < self.operations.len() {
            let rest = self.fused_from(first).collect();
            self.replays.run(&self.device, &self.operations, rest, context, fallback);
        }
    }
}
