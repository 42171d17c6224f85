//! A product, with any conversion of its factors before it, any sum over its batch, and element-wise operations after it.

use burn::backend::ops::FloatTensorOps;
use burn::backend::{DType, TensorMetadata};
use burn_cubecl::CubeBackend;
use burn_cubecl::tensor::CubeTensor;
use burn_ir::OperationIr;
use burn_std::Metadata;

use crate::Reason;
use crate::bridge::quantized::{dequantized, is_quantized};
use crate::bridge::{Choice, Matmul, UnboundMatmul, record_unplanned};
use crate::fusion::bound::Bound;
use crate::fusion::context::guarded;
use crate::fusion::graph::{Function, ONE, Op, Set, Value, is_alias};
use crate::fusion::guards::densify_indices;
use crate::fusion::matching::Match;
use crate::fusion::schedule::{Kernel, Running, kernel};
use crate::fusion::trace::{Epilogue, Tracer};
use crate::kernels::reduce::Reducer;
use crate::tile::{Element, Producer};
use crate::tune::Tuner;

pub fn rule(m: &mut Match<'_>) -> Option<Kernel> {
    let (graph, choice) = match (&m.anchor.op, &m.anchor.ir) {
        (Op::Product, _) => (m.graph, Choice::Any),
        (_, OperationIr::Custom(custom)) => (m.graph, Choice::of_operation(&custom.id)?),
        _ => return None,
    };
    let (mut factors, mut result) = ([0, 1].map(|nth| Factor::plain(m.anchor.inputs[nth])), m.anchor.result());
    // A pinned plan was checked against the product as it was written.
    let is_pinned = matches!(choice, Choice::Pinned(_));
    let has_codes = |factors: &[Factor; 2]| factors.iter().any(|it| !graph.dtype(it.source).is_float());
    let are_alike = graph.dtype(factors[0].value) == graph.dtype(factors[1].value);
    for nth in [1, 0].into_iter().filter(|_| !is_pinned && m.anchor.inputs[0] != m.anchor.inputs[1]) {
        let suits =
            |it: &Factor| if graph.dtype(it.source).is_float() { are_alike && !has_codes(&factors) } else { nth == 1 };
        if let Some((factor, nodes)) =
            Factor::converted(m, factors[nth].value).filter(|it| suits(&it.0) && m.can_run(it.1))
        {
            (factors[nth], m.own) = (factor, nodes);
        }
    }
    // Burn takes the gradient of a broadcast weight as a sum over the batch, which is one product with a longer K.
    let mut summed = Vec::new();
    while let Some(sum) = m.sole_reader(result).filter(|_| !is_pinned && !has_codes(&factors)) {
        match &sum.op {
            Op::Reduce(Reducer::Sum, dims)
                if dims.iter().all(|it| it + 2 < graph.shape(result).len()) && m.take(sum) =>
            {
                summed.extend(dims)
            }
            _ if is_alias(&sum.ir) && m.take(sum) => {}
            _ => break,
        }
        result = sum.result();
    }
    // The kernel binds two operands, which a CPU may bind twice, and stream-K's two buffers where that can run. Where
    // scales make that too many, the epilogue gets a launch of its own.
    let hardware = &Tuner::of(&m.device.client()).hardware;
    let bindings =
        if hardware.loads_pairs(Element::F16, 2) { 4 } else { 2 } + if hardware.device_scope { 2 } else { 0 };
    let (epilogue, following) = Tracer::new(m.device, graph[result].ir.clone(), bindings).follow(m);
    let product = Product { factors, summed, result, choice, epilogue, following };
    let mut bound = Bound::new();
    kernel(move |run| product.run(run, &mut bound))
}

#[derive(Clone, Copy)]
struct Factor {
    value: Value,
    /// What the kernel reads in its place.
    source: Value,
    is_transposed: bool,
}

impl Factor {
    fn plain(value: Value) -> Self {
        Self { value, source: value, is_transposed: false }
    }

    /// A factor that was dequantized or cast for this product alone, with the rule's nodes and those that make it. It may
    /// since have been transposed, or given leading dimensions of 1.
    fn converted(m: &Match<'_>, value: Value) -> Option<(Self, Set)> {
        let (graph, mut factor, mut nodes) = (m.graph, Self::plain(value), m.own);
        loop {
            let node = m.maker(factor.source).filter(|_| graph.is_private(factor.source, nodes))?;
            (factor.source, nodes) = (*node.inputs.first()?, nodes | Set::of(node.position));
            let (from, to) = (graph.shape(factor.source), graph.shape(node.result()));
            let rank = Some(from.len()).filter(|it| *it >= 2)?;
            // A chain that ends in a cast does better to write the narrow type itself.
            let ends_a_chain = m.maker(factor.source).is_some_and(|it| it.function().is_some());
            let casts = node.is_served && graph.dtype(factor.source).is_float() && !ends_a_chain;
            match &node.op {
                Op::Permute(axes) if axes.iter().copied().eq((0..rank - 2).chain([rank - 1, rank - 2])) => {
                    factor.is_transposed ^= true
                }
                Op::Reshape if to.strip_suffix(from)?.iter().all(|it| *it == ONE) => {}
                Op::Dequantize => return Some((factor, nodes)),
                Op::ElementWise(Function::Same, _) if casts => return Some((factor, nodes)),
                _ => return None,
            }
        }
    }

    fn is_cast(&self, run: &Running<'_>) -> bool {
        self.source != self.value && run.setting.graph.dtype(self.source).is_float()
    }

    fn tensor(&self, run: &Running<'_>) -> Option<CubeTensor> {
        let source = if self.is_cast(run) { run.strided(self.source) } else { run.tensor(self.source) }?;
        let mut source = if self.is_transposed { CubeBackend::float_transpose(source) } else { source };
        if self.is_cast(run) {
            let (ones, meta) = (vec![1; run.shape(self.value).len() - source.meta.rank()], &source.meta);
            *source.meta = Metadata::new([&ones, &meta.shape()[..]].concat(), [&ones, &meta.strides()[..]].concat());
        }
        Some(source)
    }
}

struct Product {
    factors: [Factor; 2],
    /// The batch dimensions that `result` is summed over.
    summed: Vec<usize>,
    result: Value,
    choice: Choice,
    epilogue: Option<Epilogue>,
    following: Set,
}

impl Product {
    fn run(&self, run: &mut Running<'_>, bound: &mut Bound<UnboundMatmul>) -> Option<()> {
        let (graph, tuner, [lhs, rhs]) = (run.setting.graph, run.setting.tuner, self.factors.map(|it| it.tensor(run)));
        let (lhs, rhs, dtype, types) =
            (lhs?, rhs?, graph.dtype(self.result), self.factors.map(|it| graph.dtype(it.value)));
        run.anchor_is_reported();
        let is_mixed = self.choice == Choice::Any && types[0] != types[1] && types.iter().all(DType::is_float);
        if is_mixed || (!dtype.is_float() && is_quantized(&lhs) | is_quantized(&rhs)) {
            let reason = if is_mixed { Reason::MixedTypes } else { Reason::OtherScheme("the result is quantized too") };
            record_unplanned(&tuner.name, "matmul", lhs.dtype, &[&lhs.shape(), &rhs.shape()], reason);
            return None;
        }
        let fp8 = (is_quantized(&lhs) && is_quantized(&rhs)).then(|| Matmul::of_fp8(tuner, &lhs, &rhs)).flatten();
        if fp8.and_then(|matmul| self.multiply(run, &matmul.giving(dtype).ok()?, false)).is_some() {
            return Some(());
        }
        // Kernels read codes on the right. If both sides have some, the left ones are the activations.
        let is_mirrored = is_quantized(&lhs) && !is_quantized(&rhs);
        let [lhs, rhs] =
            if is_mirrored { [rhs, lhs].map(CubeBackend::float_transpose) } else { [dequantized(lhs, dtype), rhs] };
        let mut place = bound.place(run, run.left - self.following);
        let matmul = match place.as_deref_mut().and_then(Option::take) {
            Some(known) => known.bound(tuner, [&lhs, &rhs], &self.summed),
            None => {
                let mut matmul = Matmul::summed(tuner, &lhs, &rhs, &self.summed).ok()?;
                if self.factors.iter().any(|it| it.is_cast(run)) {
                    matmul = matmul.in_type(types[0]).ok()?;
                }
                matmul.giving(dtype).ok()?
            }
        };
        let outcome = self.multiply(run, &matmul, is_mirrored);
        if let Some(place) = place {
            *place = Some(matmul.unbound());
        }
        outcome
    }

    fn multiply(&self, run: &mut Running<'_>, matmul: &Matmul<'_>, is_mirrored: bool) -> Option<()> {
        let tuner = run.setting.tuner;
        // An empty product launches nothing, yet its epilogue may have results that are not empty.
        let space = matmul.product.space;
        let takes_an_epilogue =
            space.cells() > 0 && space.cells() == run.shape(self.result).iter().product::<usize>() && !is_mirrored;
        let Some(epilogue) = self.epilogue.as_ref().filter(|it| takes_an_epilogue && it.constants.hold(run.context))
        else {
            let product = matmul.compute(self.choice).ok()?;
            run.give([(self.result, if is_mirrored { CubeBackend::float_transpose(product) } else { product })])?;
            run.apart(self.following);
            return Some(());
        };
        densify_indices(run.operations, run.context);
        let ran = matmul.run(self.choice, |launch, attempt| {
            guarded(attempt, run.operations, run.context, |context| {
                let sink = epilogue.sink([space.n, launch.width()], (&tuner.client, run.setting.device), context)?;
                sink.map_or(Ok(()), |sink| launch.store(sink))
            })
        });
        ran.ok()
    }
}
