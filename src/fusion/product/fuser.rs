//! Finds the stretch of a queue that one product can run.

use std::slice;

use burn::backend::DType;
use burn_cubecl::CubeDevice;
use burn_ir::{BaseOperationIr, FloatOperationIr, MatmulOpIr, NumericOperationIr, OperationIr, TensorIr, TensorStatus};

use super::converted::Converted;
use super::segment::{Fused, Segment};
use crate::bridge::Choice;
use crate::fusion::epilogue::Tracer;
use crate::fusion::trace::{as_base, is_alias};
use crate::tile::Element;
use crate::tune::Tuner;

/// Views cost no bindings, so nothing else would end a run of them.
const MAX_VIEWS: usize = 64;

/// The operands of a float product, Burn's or our custom op, and who chooses its kernel.
pub fn as_product(operation: &OperationIr) -> Option<(MatmulOpIr, Choice)> {
    match operation {
        OperationIr::Float(_, FloatOperationIr::Matmul(product)) => Some((product.clone(), Choice::Any)),
        OperationIr::Custom(custom) => {
            let choice = Choice::of_operation(&custom.id)?;
            let ([lhs, rhs], [out]) = custom.as_fixed();
            Some((MatmulOpIr { lhs: lhs.clone(), rhs: rhs.clone(), out: out.clone() }, choice))
        }
        _ => None,
    }
}

/// The dimensions and the result, if `operation` sums `product` over batch dimensions and is its last
/// use. That is how Burn takes the gradient of a broadcast weight, and it is one product with a longer K.
fn as_batch_sum<'a>(operation: &'a OperationIr, product: &TensorIr) -> Option<(&'a [usize], &'a TensorIr)> {
    let (input, dimensions, out) = match operation {
        OperationIr::NumericFloat(_, NumericOperationIr::SumDim(it)) => (&it.input, slice::from_ref(&it.axis), &it.out),
        OperationIr::NumericFloat(_, NumericOperationIr::SumDims(it)) => (&it.input, &it.axes[..], &it.out),
        OperationIr::BaseFloat(BaseOperationIr::Reshape(it)) if is_alias(operation) => (&it.input, &[][..], &it.out),
        _ => return None,
    };
    let is_batch = |dimension: &usize| dimension + 2 < input.shape.rank();
    (input.id == product.id && input.status == TensorStatus::ReadWrite && dimensions.iter().all(is_batch))
        .then_some((dimensions, out))
}

/// Whether an operation only names memory anew, so that running it alone costs no fusion.
fn is_view(operation: &OperationIr) -> bool {
    use BaseOperationIr::{Expand, Permute, Reshape, SwapDims};
    matches!(as_base(operation), Some(Reshape(_) | SwapDims(_) | Permute(_) | Expand(_)))
        || matches!(operation, OperationIr::Init(_))
}

fn tracer(device: &CubeDevice, product: TensorIr) -> Tracer {
    // Two operands, which a CPU may bind twice, and stream-K's two buffers where it can run. Where scales make that too
    // many, the epilogue gets a launch of its own.
    let hardware = &Tuner::of(&device.client()).hardware;
    let operands = if hardware.loads_pairs(Element::F16, 2) { 4 } else { 2 };
    Tracer::new(device, product, operands + if hardware.device_scope { 2 } else { 0 })
}

#[derive(Clone)]
enum State {
    /// Nothing but views so far, and operands that are dequantized or cast.
    Waiting,
    /// Something else came first.
    Blocked,
    Fusing {
        product: usize,
        /// The position of the product's last sum, or its own.
        last_sum: usize,
        /// The batch dimensions that the next operation summed over.
        summed: Vec<usize>,
        tracer: Box<Tracer>,
        open: bool,
    },
}

/// A segment is views, one product, any sum over its batch, and then element-wise operations and views of other tensors.
/// The views run first, on Burn: that is how a bias, which `Linear` reshapes after its product,
/// still reaches the product's last pass.
#[derive(Clone)]
pub struct ProductFuser {
    device: CubeDevice,
    operations: Vec<OperationIr>,
    views: Vec<usize>,
    converted: Vec<Converted>,
    state: State,
}

impl ProductFuser {
    pub fn new(device: CubeDevice) -> Self {
        Self { device, operations: Vec::new(), views: Vec::new(), converted: Vec::new(), state: State::Waiting }
    }

    /// Waiting behind views need not hold the queue back: they run alone at no cost.
    pub fn is_open(&self) -> bool {
        matches!((&self.state, &self.converted[..]), (State::Fusing { open: true, .. }, _) | (State::Waiting, [_, ..]))
    }

    /// How many operations it takes, if it has found a product.
    pub fn len(&self) -> Option<usize> {
        matches!(self.state, State::Fusing { .. }).then_some(self.operations.len())
    }

    pub fn segment(&self) -> Segment {
        let State::Fusing { product, last_sum, summed, tracer, .. } = &self.state else {
            unreachable!("only a fuser that has found a product is finished")
        };
        let (mut tensors, choice) = as_product(&self.operations[*product]).expect("fusing starts at a product");
        tensors.out = tracer.product().clone();
        let (summed, epilogue) = (summed.clone(), tracer.finish());
        let fused = Fused {
            position: *product,
            last_sum: *last_sum,
            converted: [&tensors.lhs, &tensors.rhs]
                .map(|side| self.converted.iter().find(|it| it.ends_in(side)).cloned()),
            tensors,
            summed,
            choice,
            epilogue,
        };
        Segment::new(self.device.clone(), self.operations.clone(), self.views.clone(), fused)
    }

    /// Whether one of the operations that it would not run gives `tensor`.
    fn makes(&self, tensor: &TensorIr) -> bool {
        let fused = self.operations.iter().enumerate().filter(|(index, _)| !self.views.contains(index));
        fused.flat_map(|(_, operation)| operation.outputs()).any(|it| it.id == tensor.id)
    }

    /// A view can run before the product unless it touches a tensor that the fused part does.
    fn can_hoist(&self, view: &OperationIr) -> bool {
        let fused = self.operations.iter().enumerate().filter(|(index, _)| !self.views.contains(index));
        let mut touched = fused.flat_map(|(_, operation)| operation.nodes());
        // Under mixed precision, a layer casts its bias as it does its weight.
        let casts_bias = !self.converted.is_empty()
            && matches!(as_base(view), Some(BaseOperationIr::Cast(it)) if it.input.shape.rank() == 1);
        (is_view(view) || casts_bias)
            && self.views.len() < MAX_VIEWS
            && !touched.any(|tensor| view.inputs().any(|input| input.id == tensor.id))
    }

    pub fn fuse(&mut self, operation: &OperationIr) {
        let position = self.operations.len();
        let hoistable =
            matches!(self.state, State::Waiting | State::Fusing { open: true, .. }) && self.can_hoist(operation);
        let converts = Converted::of(operation).filter(|it| self.converted.len() < 2 && !self.makes(&it.source));
        match &mut self.state {
            _ if hoistable => self.views.push(position),
            State::Waiting if self.converted.iter_mut().any(|it| it.follow(operation).is_some()) => {}
            State::Waiting if converts.is_some() => self.converted.extend(converts),
            State::Waiting => {
                let takes_it = |(product, choice): &(MatmulOpIr, Choice), converted: &Converted| {
                    let is_taken = match converted.has_codes() {
                        true => converted.ends_in(&product.rhs) && self.converted.len() == 1,
                        false => {
                            [&product.lhs, &product.rhs].iter().any(|it| converted.ends_in(it))
                                && product.lhs.dtype == product.rhs.dtype
                        }
                    };
                    is_taken && product.lhs.id != product.rhs.id && !matches!(choice, Choice::Pinned(_))
                };
                self.state = match as_product(operation)
                    .filter(|it| self.converted.iter().all(|converted| takes_it(it, converted)))
                {
                    Some((product, _)) => {
                        let tracer = Box::new(tracer(&self.device, product.out));
                        State::Fusing { product: position, last_sum: position, summed: Vec::new(), tracer, open: true }
                    }
                    None => State::Blocked,
                }
            }
            State::Fusing { product, last_sum, summed, tracer, open: open @ true } => {
                // A pinned plan was checked against the product as it was written.
                let is_pinned = matches!(as_product(&self.operations[*product]), Some((_, Choice::Pinned(_))));
                let is_quantized = |it: &TensorIr| matches!(it.dtype, DType::QFloat(_));
                let has_codes = self.converted.iter().any(Converted::has_codes)
                    || self.operations[*product].inputs().any(is_quantized);
                match as_batch_sum(operation, tracer.product())
                    .filter(|_| tracer.is_empty() && !is_pinned && !has_codes)
                {
                    Some((dimensions, sum)) => {
                        summed.extend(dimensions);
                        *last_sum = position;
                        **tracer = self::tracer(&self.device, sum.clone());
                    }
                    None if tracer.take(operation) => {}
                    None => return *open = false,
                }
            }
            _ => return,
        }
        self.operations.push(operation.clone());
    }
}
