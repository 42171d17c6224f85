//! Every layout that the plugin makes, as an operand of every operation in Burn's IR, against Burn's CPU backend.

mod consumers;
mod operations;
mod producers;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use burn::backend::{BackendTensor, DispatchTensor, DispatchTensorKind};
use burn::prelude::*;
use burn_cubecl::CubeBackend;
use burn_fusion::observer::{BlockOperations, FusionObservation, FusionObserver};
use burn_ir::OperationIr;

use self::consumers::{Consumer, ON_FLAGS, ON_FLOATS, ON_INTEGERS};
use self::producers::{FLAGS, FLOATS, INTEGERS, Producer};
use crate::process::installed;
use crate::reference::Host;
use crate::support::{client, multiplies_in_tf32};

#[derive(Default)]
struct Recorded(Mutex<BTreeSet<&'static str>>);

impl FusionObserver for Recorded {
    fn registered(&self, operation: &OperationIr) {
        self.0.lock().unwrap().extend(operations::name(operation));
    }

    fn block_starts(&self, _: BlockOperations<'_>) {}

    fn block_ran(&self) {}
}

fn strides(tensor: DispatchTensor) -> Vec<usize> {
    let DispatchTensorKind::Cube(
        BackendTensor::Float(queued) | BackendTensor::Int(queued) | BackendTensor::Bool(queued),
    ) = tensor.kind
    else {
        panic!("not a CubeCL tensor")
    };
    queued.client.clone().resolve_tensor_float::<CubeBackend>(queued).meta.strides().to_vec()
}

/// Each pair that gives other values than on the CPU.
fn wrong_pairs<T: Clone>(
    producers: &[Producer<T>],
    consumers: &[&[Consumer<T>]],
    erase: fn(T) -> DispatchTensor,
) -> Vec<String> {
    let (device, mut wrong) = (Device::default(), Vec::new());
    let host = |data: TensorData| Host { shape: [data.num_elements()], values: data.iter().collect() };
    let rounding = if multiplies_in_tf32() { 2e-3 } else { 1e-4 };
    for (nth, Producer { name, strides: own, make }) in producers.iter().enumerate() {
        let made = strides(erase(make(&device)));
        // CUDA pads rows, which keeps the order of the strides.
        let order = |it: &[usize]| it.iter().flat_map(|a| it.iter().map(move |b| a < b)).collect::<Vec<_>>();
        let is_as_listed = if client().name() == "cuda" { order(&made) == order(own) } else { made == own };
        wrong.extend((!is_as_listed).then(|| format!("{name} has the strides {made:?}")));
        let on_cpu = make(&Device::flex());
        for Consumer { text, axes, read } in consumers.iter().copied().flatten() {
            for axis in 0..*axes {
                println!("{name}, along {axis}: {text}");
                let x = make(&device);
                // A tensor that is used for the last time may be overwritten in place.
                let _kept = ((nth + axis) % 2 == 0).then(|| x.clone());
                device.sync().unwrap();
                let [actual, expected] = [x, on_cpu.clone()].map(|it| host(read(it, axis)));
                let allowed = rounding * expected.values.iter().fold(0.0, |most: f64, it| most.max(it.abs()));
                let distance = expected.distance(&actual);
                wrong
                    .extend((distance > allowed).then(|| format!("{name}, along {axis}: {text} is off by {distance}")));
            }
        }
    }
    wrong
}

#[test]
fn each_is_right_as_an_operand_of_each_operation() {
    installed(&[("BURN_TILE_TUNE", "off")], || {
        let recorded = Arc::new(Recorded::default());
        let _watching = FusionObservation::new(recorded.clone());
        let wrong = [
            wrong_pairs(FLOATS, &ON_FLOATS, Tensor::into_dispatch),
            wrong_pairs(INTEGERS, &ON_INTEGERS, Tensor::into_dispatch),
            wrong_pairs(FLAGS, &ON_FLAGS, Tensor::into_dispatch),
        ];
        assert!(wrong.concat().is_empty(), "{}", wrong.concat().join("\n"));
        let (recorded, listed) = (recorded.0.lock().unwrap(), operations::READERS.iter().copied().collect());
        let unmatched: Vec<_> = recorded.symmetric_difference(&listed).collect();
        assert!(unmatched.is_empty(), "{unmatched:?} are either listed or recorded, and not both");
    });
}
