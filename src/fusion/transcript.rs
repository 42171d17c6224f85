//! Writes down the operations of one stream, in a form that is equal for two runs of the same computation.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use burn_fusion::observer::{BlockOperations, FusionObservation, FusionObserver};
use burn_fusion::stream::StreamId;
use burn_ir::{FloatOperationIr, IrVisitorMut, NumericOperationIr, OperationIr, TensorId, TensorIr, TensorStatus};
use cubecl::server::Handle;

use super::context::{Context, held};
use super::naming::name;

thread_local! {
    /// Each device runs its blocks on a thread of its own.
    static OPEN: RefCell<Vec<(StreamId, Transcript)>> = const { RefCell::new(Vec::new()) };
}

#[derive(Default)]
pub struct Transcript {
    /// Drops and statuses are left out, and tensors are numbered as they appear.
    operations: Vec<OperationIr>,
    numbers: HashMap<TensorId, u64>,
    /// The tensors that were given or made, and that no operation has ended.
    alive: HashSet<TensorId>,
    /// The tensors that were neither given nor made. One has no memory here if it is another device's.
    captured: Vec<(TensorId, Option<Handle>)>,
    positions_in_captured: HashMap<TensorId, usize>,
    /// Whether a launch had to be ordered after the queue of another stream, whose memory it took.
    pub borrows: bool,
}

/// Has Burn tell of each operation of the current stream, while the result lives.
pub fn listen() -> FusionObservation {
    FusionObservation::new(Arc::new(Listener(StreamId::current())))
}

/// Starts on the current stream, whose operations are `given` these tensors. It is called on the device's thread.
pub fn begin(given: Vec<TensorId>) {
    let numbers = given.iter().copied().zip(0..).collect();
    let transcript = Transcript { numbers, alive: given.into_iter().collect(), ..Transcript::default() };
    OPEN.with_borrow_mut(|open| open.push((StreamId::current(), transcript)));
}

/// Ends what [`begin`] started. The `results` are expected to be alive.
pub fn end(results: &[TensorId]) -> Transcript {
    OPEN.with_borrow_mut(|open| {
        let nth = open.iter().position(|it| it.0 == StreamId::current()).expect("a transcript was begun");
        let mut transcript = open.swap_remove(nth).1;
        results.iter().for_each(|id| _ = transcript.alive.remove(id));
        transcript
    })
}

/// Notes the memory of the captured tensors among a block's. A tensor from another thread has a new id at each use.
pub fn before_block(operations: &[OperationIr], context: &Context) {
    with_open(|transcript| {
        for (id, tensor) in held(context, operations.iter().flat_map(OperationIr::inputs)) {
            if let Some(nth) = transcript.positions_in_captured.get(&id) {
                transcript.captured[*nth].1.get_or_insert_with(|| tensor.handle.clone());
            }
        }
    });
}

pub fn note_borrowing() {
    with_open(|transcript| transcript.borrows = true);
}

fn with_open(act: impl FnOnce(&mut Transcript)) {
    OPEN.with_borrow_mut(|open| open.iter_mut().find(|it| it.0 == StreamId::current()).map(|it| act(&mut it.1)));
}

impl Transcript {
    /// The tensors that the operations read, and that were neither given nor made. It is `None` unless all have memory.
    pub fn captured(&self) -> Option<Vec<(TensorId, &Handle)>> {
        self.captured.iter().map(|(id, memory)| Some((*id, memory.as_ref()?))).collect()
    }

    /// What these operations do that a graph would not do again, as the end of a sentence.
    pub fn unrepeatable(&self) -> Option<&'static str> {
        use OperationIr::{Distributed, Float, Init, NumericFloat, NumericInt};
        let cause = self.operations.iter().find_map(|operation| match operation {
            Float(_, FloatOperationIr::Random(_))
            | NumericFloat(_, NumericOperationIr::IntRandom(_))
            | NumericInt(_, NumericOperationIr::IntRandom(_)) => {
                Some("draws random numbers, and every replay would repeat the same draws. Pass them as an input")
            }
            Init(_) => Some("uploads a tensor from the host. Make that tensor outside, or pass it as an input"),
            Distributed(_) => Some("runs a collective operation, which no graph holds"),
            _ => None,
        });
        let escapes = "reads a tensor on the host, or keeps one outside its state. Return that tensor";
        cause.or((!self.alive.is_empty()).then_some(escapes))
    }

    /// The first way in which the `later` operations differ, as the end of a sentence.
    pub fn difference(&self, later: &Self) -> Option<String> {
        // Unlike `==`, the debug form takes a NaN for equal to itself.
        let differs =
            |(own, other): (&OperationIr, &OperationIr)| own != other && format!("{own:?}") != format!("{other:?}");
        let Some(nth) = self.operations.iter().zip(&later.operations).position(differs) else {
            let counts = [self, later].map(|it| it.operations.len());
            return (counts[0] != counts[1]).then(|| format!("ran {} operations, and then {}", counts[0], counts[1]));
        };
        let [own, other] = [self, later].map(|it| &it.operations[nth..=nth]);
        let (number, own_name, other_name) = (nth + 1, name(own), name(other));
        Some(if own_name != other_name {
            format!("ran `{own_name}` as its operation {number}, and then `{other_name}`")
        } else if own[0].nodes() != other[0].nodes() {
            format!("gave other tensors to `{own_name}`, its operation {number}, in a later run")
        } else {
            format!("gave other scalars or ranges to `{own_name}`, its operation {number}, in a later run")
        })
    }

    fn push(&mut self, operation: &OperationIr) {
        let is_drop = matches!(operation, OperationIr::Drop(_));
        for input in operation.inputs() {
            if !is_drop && !self.numbers.contains_key(&input.id) {
                self.number(input.id);
                self.positions_in_captured.insert(input.id, self.captured.len());
                self.captured.push((input.id, None));
            }
            if input.status == TensorStatus::ReadWrite {
                self.alive.remove(&input.id);
            }
        }
        if !is_drop {
            self.alive.extend(operation.outputs().map(|it| it.id));
            let mut numbered = operation.clone();
            numbered.visit_mut(self);
            self.operations.push(numbered);
        }
    }

    fn number(&mut self, id: TensorId) -> u64 {
        let next = self.numbers.len() as u64;
        *self.numbers.entry(id).or_insert(next)
    }
}

impl IrVisitorMut for Transcript {
    fn visit_tensor_mut(&mut self, tensor: &mut TensorIr) {
        (tensor.id, tensor.status) = (TensorId::new(self.number(tensor.id)), TensorStatus::ReadOnly);
    }
}

struct Listener(StreamId);

impl FusionObserver for Listener {
    fn registered(&self, operation: &OperationIr) {
        if self.0 == StreamId::current() {
            with_open(|transcript| transcript.push(operation));
        }
    }

    fn block_starts(&self, _: BlockOperations<'_>) {}

    fn block_ran(&self) {}
}
