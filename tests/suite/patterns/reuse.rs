//! A block keeps what it has lowered. Whatever differs in a later call has to be lowered anew.

use burn::prelude::*;
use burn::tensor::activation::{silu, softmax};

use crate::process::{FORCED, installed};
use crate::reference::Host;
use crate::support::{bytes_in_use, client};

/// It takes a row of tokens, two square weights, a scalar and the start of a slice.
type Layer = fn(Tensor<2>, [Tensor<2>; 2], f64, usize) -> Tensor<2>;

const LAYERS: [(&str, Layer); 5] = [
    ("product", |x, [w, _], scalar, _| x.matmul(w) * scalar),
    ("projections", |x, [w, v], _, _| Tensor::cat(vec![x.clone().matmul(w), x.matmul(v)], 0)),
    ("gated", |x, [w, v], scalar, _| silu(x.clone().matmul(w) * scalar) * x.matmul(v)),
    ("rows", |_, [w, v], scalar, start| softmax(w.narrow(0, start, 2) * v.narrow(0, 0, 2) * scalar, 1)),
    ("attention", |x, [k, v], scalar, start| {
        let bias = v.clone().narrow(0, start, 1);
        softmax(x.matmul(k.transpose()) * scalar + bias, 1).matmul(v)
    }),
];

#[derive(Clone, Copy, Debug)]
struct Call {
    width: usize,
    is_transposed: bool,
    /// The two weights are one tensor.
    is_tied: bool,
    scalar: f64,
    start: usize,
}

impl Call {
    fn on(self, layer: Layer, seed: u64, device: &Device) -> Tensor<2> {
        let upload = |rows: usize, seed: u64| {
            let mut random = fastrand::Rng::with_seed(seed);
            let values: Vec<f32> = (0..rows * self.width).map(|_| random.i8(-2..=2).into()).collect();
            Tensor::<2>::from_data(TensorData::new(values, [rows, self.width]), device)
        };
        let weight = |seed| match upload(self.width, seed) {
            weight if self.is_transposed => weight.transpose(),
            weight => weight,
        };
        let (x, first) = (upload(1, seed), weight(seed + 100));
        let second = if self.is_tied { first.clone() } else { weight(seed + 200) };
        // All calls then have the same operations in the queue.
        device.sync().unwrap();
        layer(x, [first, second], self.scalar, self.start)
    }
}

#[test]
fn a_block_serves_other_memory_sizes_strides_scalars_and_ranges() {
    installed(FORCED, || {
        let first = Call { width: 16, is_transposed: false, is_tied: false, scalar: 0.25, start: 0 };
        let others = [
            Call { width: 32, ..first },
            Call { is_transposed: true, ..first },
            Call { is_tied: true, ..first },
            Call { scalar: 0.125, ..first },
            Call { start: 1, ..first },
        ];
        for (name, layer) in LAYERS {
            for (call, seed) in others.into_iter().flat_map(|other| [first, other, other]).zip(0..) {
                println!("{name}: {call:?}");
                let expected = Host::read(call.on(layer, seed, &Device::flex()));
                expected.assert_near(call.on(layer, seed, &Device::default()), 1e-2);
            }
        }
    });
}

#[test]
fn a_block_holds_no_memory_of_its_last_call() {
    installed(FORCED, || {
        let (device, call) =
            (Device::default(), Call { width: 256, is_transposed: false, is_tied: false, scalar: 0.25, start: 0 });
        for (name, layer) in LAYERS {
            let before = bytes_in_use(&client());
            (0..2).for_each(|seed| drop(call.on(layer, seed, &device).into_data()));
            device.sync().unwrap();
            assert!(bytes_in_use(&client()) < before + 4 * 256 * 256, "{name}");
        }
    });
}
