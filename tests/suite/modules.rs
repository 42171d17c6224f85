//! The fused modules beside Burn's: the same configs, the same checkpoints, the same values.

use burn::module::{ModuleMapper, Param};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{LayerNormConfig, LinearConfig, LinearLayout, RmsNormConfig};
use burn::prelude::*;
use burn::tensor::{DType, Distribution};
use burn_tile::nn::{LayerNorm, Linear, LossHead, PackedLinear, RmsNorm};

use crate::process::{FORCED, isolated};
use crate::reference::Host;
use crate::support::{calls_on_tiles, plans_of};

struct Scramble;

impl ModuleMapper for Scramble {
    fn map_float<const D: usize>(&mut self, parameter: Param<Tensor<D>>) -> Param<Tensor<D>> {
        parameter.map(|value| value.random_like(Distribution::Uniform(-1.0, 1.0)))
    }
}

/// A file of either module, loaded into the other on another device, gives the same values.
pub fn assert_interchangeable<S: Module, F: Module>(
    (stock, on_stock): (impl Fn(&Device) -> S, impl Fn(&S, Tensor<2>) -> Tensor<2>),
    (fused, on_fused): (impl Fn(&Device) -> F, impl Fn(&F, Tensor<2>) -> Tensor<2>),
) {
    let (cpu, device, folder) = (Device::flex(), Device::default(), tempfile::tempdir().unwrap());
    let x = Host::noise([6, 12], DType::F32, 1);
    let tolerance = if crate::support::multiplies_in_tf32() { 1e-2 } else { 1e-4 };
    let compare = |stock: &S, fused: &F| {
        Host::read(on_stock(stock, x.upload_as(DType::F32, &cpu))).assert_near(on_fused(fused, x.upload()), tolerance);
    };
    let (theirs, ours) = (stock(&cpu).map(&mut Scramble), fused(&device).map(&mut Scramble));
    let paths = ["stock.bpk", "fused.bpk"].map(|name| folder.path().join(name));
    theirs.clone().save_file(&paths[0]).unwrap();
    ours.clone().save_file(&paths[1]).unwrap();
    compare(&theirs, &fused(&device).try_load_file(&paths[0]).unwrap());
    compare(&stock(&cpu).try_load_file(&paths[1]).unwrap(), &ours);
}

#[test]
fn layers_share_checkpoints_with_burns() {
    isolated(FORCED, || {
        let plain = LinearConfig::new(12, 5);
        for config in [plain.clone(), plain.clone().with_bias(false), plain.with_layout(LinearLayout::Col)] {
            assert_interchangeable(
                (|device: &Device| config.init(device), burn::nn::Linear::forward),
                (|device: &Device| Linear::new(&config, device), Linear::forward),
            );
            assert_interchangeable(
                (|device: &Device| config.init(device), burn::nn::Linear::forward),
                (|device: &Device| PackedLinear::new(&config, device), PackedLinear::forward),
            );
        }
        for config in [LayerNormConfig::new(12).with_epsilon(0.5), LayerNormConfig::new(12).with_bias(false)] {
            assert_interchangeable(
                (|device: &Device| config.init(device), burn::nn::LayerNorm::forward),
                (|device: &Device| LayerNorm::new(&config, device), LayerNorm::forward),
            );
        }
        let config = RmsNormConfig::new(12).with_epsilon(0.5);
        assert_interchangeable(
            (|device: &Device| config.init(device), |it: &burn::nn::RmsNorm, x: Tensor<2>| it.forward(x * 2.0)),
            (
                |device: &Device| RmsNorm::new(&config, device),
                |it: &RmsNorm, x: Tensor<2>| it.forward_residual(x.clone(), x).0,
            ),
        );
        assert_eq!(["matmul", "packed-matmul", "layer-norm", "rms-norm"].map(calls_on_tiles), [6, 6, 4, 2]);
    });
}

#[test]
fn f32_parameters_keep_their_range_under_a_half_precision_input() {
    isolated(FORCED, || {
        let device = Device::default().autodiff();
        let norm = LayerNorm::new(&LayerNormConfig::new(8), &device);
        let output = norm.forward(Host::noise([70_000, 8], DType::F16, 1).upload_as(DType::F16, &device));
        assert_eq!(output.dtype(), DType::F16);
        let gradients = output.cast(DType::F32).sum().backward();
        Host::from_fn([8], |_| 70_000.0).assert_is(norm.beta.unwrap().grad(&gradients).unwrap());
        assert_eq!(calls_on_tiles("layer-norm"), 1);
    });
}

#[test]
fn a_loss_head_is_a_linear_layer_and_a_loss() {
    isolated(FORCED, || {
        let (linear, plain) = (LinearConfig::new(12, 5), CrossEntropyLossConfig::new());
        let padded = plain.clone().with_pad_tokens(Some(vec![0, 3])).with_smoothing(Some(0.1));
        let targets = |x: &Tensor<2>| Tensor::from_data([0, 1, 2, 3, 4, 4], &x.device());
        for loss in [plain.clone(), padded, plain.with_weights(Some(vec![1.0, 2.0, 3.0, 4.0, 5.0]))] {
            let on_stock = |it: &burn::nn::Linear, x: Tensor<2>| {
                loss.init(&x.device()).forward(it.forward(x.clone()), targets(&x)).unsqueeze()
            };
            let on_fused = |it: &LossHead, x: Tensor<2>| it.forward(x.clone(), targets(&x)).unsqueeze();
            assert_interchangeable(
                (|device: &Device| linear.init(device), on_stock),
                (|device: &Device| LossHead::new(&linear, &loss, device), on_fused),
            );
        }
        assert_eq!((calls_on_tiles("cross-entropy-mean"), plans_of("cross-entropy").len()), (4, 1));
        assert!(burn_tile::report().to_string().contains("class weights"));
    });
}
