//! Graph capture, half precision, WGSL and threads, each under a small network on Burn's modules and on fused ones.

use burn::nn::loss::CrossEntropyLossConfig;
use burn::prelude::*;
use burn::tensor::activation::gelu;
use burn::tensor::{DType, module};
use burn_tile::ops::{self, Activation};

use crate::process::{FORCED, installed};
use crate::reference::Host;
use crate::support::calls_on_tiles;

const TOKENS: usize = 1024;
const STEPS: usize = 8;

/// A layer and a head, and a batch whose targets they can learn.
#[derive(Clone)]
struct Network {
    input: Tensor<2>,
    targets: Tensor<1, Int>,
    weights: [Tensor<2>; 2],
}

impl Network {
    fn new(seed: u64, dtype: DType, device: &Device) -> Self {
        let noise = |shape, nth| Host::noise(shape, DType::F16, 3 * seed + nth);
        let input = noise([TOKENS, 16], 0);
        let targets = input.values.chunks(16).map(|row| i32::from(row[0] > 0.0) + 2 * i32::from(row[1] > 0.0));
        Self {
            targets: Tensor::from_data(TensorData::new(targets.collect(), [TOKENS]), device),
            input: input.upload_as(dtype, device),
            weights: [noise([16, 32], 1), noise([32, 4], 2)]
                .map(|it| it.map(|_, it| it / 4.0).upload_as(dtype, device)),
        }
    }

    fn loss(self, fused: bool) -> Tensor<1> {
        let Self { input, targets, weights: [first, second] } = self;
        if fused {
            let hidden = ops::linear_with(input, first, None, Activation::Gelu).unwrap();
            return ops::linear_cross_entropy(hidden, second, targets);
        }
        let logits = module::linear(gelu(module::linear(input, first, None)), second, None);
        CrossEntropyLossConfig::new().init(&logits.device()).forward(logits, targets)
    }

    fn descend(mut self, fused: bool) -> Vec<f64> {
        let step = |_| {
            self.weights = self.weights.clone().map(|it| it.detach().require_grad());
            let loss = self.clone().loss(fused);
            let gradients = loss.backward();
            self.weights =
                self.weights.clone().map(|it| (it.clone().inner() - it.grad(&gradients).unwrap()).autodiff());
            loss.into_scalar()
        };
        (0..STEPS).map(step).collect()
    }
}

/// Both kinds of network follow Burn's CPU backend in f32.
fn assert_trains(seed: u64, dtype: DType, device: &Device, tolerance: f64) {
    let expected = Network::new(seed, DType::F32, &Device::flex().autodiff()).descend(false);
    assert!(expected[STEPS - 1] < 0.8 * expected[0], "{expected:?}");
    for fused in [false, true] {
        let actual = Network::new(seed, dtype, &device.clone().autodiff()).descend(fused);
        let is_near = |(a, b): (&f64, &f64)| (a - b).abs() < tolerance;
        assert!(actual.iter().zip(&expected).all(is_near), "fused {fused}: {actual:?} against {expected:?}");
    }
}

/// Five products in a stock step, and one more in a fused one, which makes its logits twice.
fn assert_steps_on_tiles(runs: usize) {
    assert_eq!(["matmul", "cross-entropy-mean"].map(calls_on_tiles), [11 * STEPS * runs, STEPS * runs]);
}

#[test]
fn half_precision_training_follows_f32() {
    installed(FORCED, || {
        let mut device = Device::default();
        device.configure(burn::tensor::DeviceConfig::default().float_dtype(burn::tensor::FloatDType::F16)).unwrap();
        assert_trains(0, DType::F16, &device, 1e-2);
        assert_steps_on_tiles(1);
        assert!(burn_tile::report().rows().iter().all(|row| !row.problem.starts_with("matmul f32")));
    });
}

#[test]
fn two_threads_train_on_one_device() {
    installed(FORCED, || {
        let device = &Device::default();
        std::thread::scope(|scope| {
            (0..2).for_each(|seed| drop(scope.spawn(move || assert_trains(seed, DType::F32, device, 2e-3))))
        });
        assert_steps_on_tiles(2);
    });
}

/// Burn takes WGSL only in a build without the `vulkan` feature.
#[cfg(feature = "wgpu")]
#[test]
fn a_wgpu_device_trains_in_the_builds_shader_language() {
    installed(FORCED, || {
        let device = Device::wgpu(Default::default());
        let burn::backend::DispatchDevice::Cube(cube) = device.as_dispatch() else { panic!("{device:?}") };
        assert_eq!(cube.client().name(), if cfg!(feature = "vulkan") { "wgpu<spirv>" } else { "wgpu<wgsl>" });
        assert_trains(0, DType::F32, &device, 2e-3);
        assert_steps_on_tiles(1);
    });
}

#[test]
fn a_captured_graph_replays_on_new_inputs() {
    installed(&[], || {
        let (device, host) = (Device::default(), Device::flex());
        let shared = std::cell::RefCell::new(Network::new(0, DType::F32, &device));
        let run = || {
            let network = shared.borrow().clone();
            let gram = network.input.clone().transpose().matmul(network.input.clone());
            (gram, network.loss(true))
        };
        // No self-check runs inside a capture.
        run().0.into_data();
        let mut graph = burn::tensor::capture(&device, run);
        assert!(graph.is_hardware());
        let captured = calls_on_tiles("matmul");
        for seed in 1..3 {
            let input = Host::noise([TOKENS, 16], DType::F16, 100 + seed);
            shared.borrow_mut().input.inplace(|old| old.slice_assign(s![.., ..], input.upload()));
            device.sync().unwrap();
            // SAFETY: the network outlives the graph, and only this thread uses it.
            let (gram, loss) = unsafe { graph.replay() }.clone();
            input.transposed().matmul(&input).assert_near(gram, 0.2);
            let expected = Network { input: input.upload_as(DType::F32, &host), ..Network::new(0, DType::F32, &host) };
            Host::read(expected.loss(false)).assert_near(loss, 2e-3);
        }
        assert!(captured > 0 && calls_on_tiles("matmul") == captured, "{}", burn_tile::report());
    });
}
