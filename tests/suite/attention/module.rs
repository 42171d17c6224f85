//! `nn::MultiHeadAttention` beside Burn's.

use burn::nn::attention::{self as stock, MultiHeadAttentionConfig};
use burn::prelude::*;
use burn::tensor::DType;
use burn_tile::nn::{MhaInput, MultiHeadAttention};
use burn_tile::ops::KvCache;

use super::{noise, random_mask};
use crate::process::{FORCED, isolated};
use crate::reference::Host;
use crate::support::calls_on_tiles;
use crate::twin::{self, assert_close, evaluate, flat};

#[test]
fn it_has_the_checkpoints_values_and_gradients_of_burns() {
    isolated(FORCED, || {
        let (plain, folder) = (MultiHeadAttentionConfig::new(8, 2).with_dropout(0.0), tempfile::tempdir().unwrap());
        for (nth, config) in
            [plain.clone(), plain.with_quiet_softmax(true).with_key_bias(false).with_min_float(-1.0)].iter().enumerate()
        {
            let paths = ["stock", "fused"].map(|name| folder.path().join(format!("{name}-{nth}.bpk")));
            config.init(&Device::flex()).save_file(&paths[0]).unwrap();
            let fused =
                MultiHeadAttention::new(config, &Device::default().autodiff()).try_load_file(&paths[0]).unwrap();
            fused.clone().save_file(&paths[1]).unwrap();
            let theirs = config.init(&Device::flex().autodiff()).try_load_file(&paths[1]).unwrap();
            // The second sequence is all padding.
            let padding = |device: &Device| Tensor::<1, Int>::arange(0..10, device).reshape([2, 5]).greater_scalar(3);
            let run = |it: &[Tensor<1>]| {
                let (query, key, device) =
                    (it[0].clone().reshape([2, 3, 8]), it[1].clone().reshape([2, 5, 8]), it[0].device());
                let (padding, mask) = (padding(&device), random_mask([2, 3, 5], &device));
                flat(match device.without_autodiff() == Device::flex() {
                    true => {
                        theirs
                            .forward(stock::MhaInput::new(query, key.clone(), key).mask_pad(padding).mask_attn(mask))
                            .context
                    }
                    false => fused.forward(MhaInput::new(query, key.clone(), key).mask_pad(padding).mask_attn(mask)),
                })
            };
            let leaves = [48, 80].map(|len| twin::noise(len, DType::F32, len as u64));
            let [actual, expected] =
                [Device::default(), Device::flex()].map(|it| evaluate(&run, &leaves, DType::F32, &it.autodiff()));
            assert_close("the module", &actual, &expected, DType::F32);
        }
        assert_eq!(calls_on_tiles("attention-key-gradients"), 2);
    });
}

#[test]
fn decoding_with_a_cache_is_the_causal_forward_pass() {
    isolated(FORCED, || {
        let (device, mut cache) = (Device::default(), KvCache::new(6));
        let (module, x) =
            (MultiHeadAttention::new(&MultiHeadAttentionConfig::new(8, 2), &device), noise([2, 6, 8], 1, &device));
        let steps =
            [0..4, 4..5, 5..6].map(|range| module.forward_cache(x.clone().slice_dim(1, range), &mut cache).unwrap());
        Host::read(module.forward(MhaInput::self_attn(x).causal())).assert_near(Tensor::cat(steps.into(), 1), 1e-3);
        assert_eq!(calls_on_tiles("attention"), 4);
    });
}

/// With equal scores and values that name their keys, the output is the matrix of weights after dropout.
#[test]
fn dropout_drops_its_share_of_the_weights_and_the_same_ones_backward() {
    isolated(FORCED, || {
        const KEYS: usize = 16;
        let device = Device::default().autodiff();
        let config =
            MultiHeadAttentionConfig::new(KEYS, 1).with_dropout(0.25).with_value_bias(false).with_output_bias(false);
        let mut module = MultiHeadAttention::new(&config, &device);
        let identity = || Tensor::<2>::eye(KEYS, &device);
        module.value.weight = module.value.weight.map(|_| identity());
        module.output.weight = module.output.weight.map(|_| identity());
        let run = |module: &MultiHeadAttention, value: Tensor<3>, key: Tensor<3>| {
            module.forward(MhaInput::new(noise([1, 500, KEYS], 1, &value.device()), key, value))
        };
        let (value, zeros) = (identity().unsqueeze().require_grad(), Tensor::zeros([1, KEYS, KEYS], &device));
        let seeded = |seed, key| {
            device.seed(seed);
            let output = run(&module, value.clone(), key);
            device.sync().unwrap();
            output
        };
        // The first call also draws the parameters.
        seeded(0, zeros.clone());
        let output = seeded(1, zeros.clone());
        let weights = Host::read(output.clone());
        assert!(weights.values.iter().all(|it| *it == 0.0 || (it * 0.75 * KEYS as f64 - 1.0).abs() < 1e-2));
        let dropped = weights.values.iter().filter(|it| **it == 0.0).count() as f64 / weights.values.len() as f64;
        assert!((dropped - 0.25).abs() < 0.02, "{dropped}");
        let gradient = value.grad(&output.clone().sum().backward()).unwrap();
        Host::read(output.sum_dim(1).transpose()).assert_near(gradient.narrow(2, 0, 1), 0.1);
        assert!(
            Host::read(seeded(1, zeros.clone())).values == weights.values
                && Host::read(seeded(2, zeros.clone())).values != weights.values
        );

        // The keys' gradient is the slope of the same dropped function.
        let (key, direction) = (noise([1, KEYS, KEYS], 2, &device).require_grad(), noise([1, KEYS, KEYS], 3, &device));
        let loss = |key| (seeded(1, key) * noise([1, 500, KEYS], 4, &device)).sum();
        let slope = (key.grad(&loss(key.clone()).backward()).unwrap() * direction.clone().without_autodiff())
            .sum()
            .into_scalar::<f32>();
        let [ahead, behind] =
            [0.25, -0.25].map(|step| loss(key.clone() + direction.clone() * step).into_scalar::<f32>());
        assert!(((ahead - behind) / 0.5 / slope - 1.0).abs() < 0.03, "{slope} for {ahead} and {behind}");

        let at_rest = run(&module.valid(), value.without_autodiff(), zeros.without_autodiff());
        Host::from_fn([1, 500, KEYS], |_| 1.0 / KEYS as f64).assert_near(at_rest, 1e-4);
        assert_eq!(calls_on_tiles("attention-key-gradients"), 2);
    });
}
