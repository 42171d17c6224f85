//! The fused encoder beside Burn's, its dropout, and the example that embeds sentences with it.

mod folders;

use std::fs;
use std::path::Path;

use burn::nn::activation::ActivationConfig;
use burn::nn::transformer::{TransformerEncoderConfig, TransformerEncoderInput as StockInput};
use burn::prelude::*;
use burn::tensor::DType;
use burn_tile::nn::{TransformerEncoder, TransformerEncoderInput};
use burn_tile::ops;
use burn_tile_examples::bert::model::Form;
use burn_tile_examples::bert::pretrained::PretrainedBert;
use burn_tile_examples::hub::read_json;
use include_dir::{Dir, include_dir};

use crate::gpt2::rewrite_weights;
use crate::modules::assert_interchangeable;
use crate::process::{FORCED, installed, isolated};
use crate::reference::Host;
use crate::support::{calls_on_tiles, launches, multiplies_in_tf32};
use crate::twin::{assert_agree, flat, noise};

/// A BERT of two layers with random weights, and in `embeddings.json` what `transformers` makes of some lines.
const TINY: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/tests/stored/bert");
const FORMS: [Form; 3] = [Form::Plain, Form::Padded, Form::Varlen];

fn mask_pad(device: &Device) -> Tensor<2, Bool> {
    Tensor::from_data([[false, false, false], [false, false, true]], device)
}

#[test]
fn it_shares_checkpoints_values_and_gradients_with_burns() {
    isolated(FORCED, || {
        let plain = TransformerEncoderConfig::new(12, 20, 3, 2).with_dropout(0.0);
        let other =
            plain.clone().with_norm_first(true).with_layer_norm_eps(0.3).with_activation(ActivationConfig::Tanh);
        let on_stock = |it: &burn::nn::transformer::TransformerEncoder, x: Tensor<2>| {
            it.forward(StockInput::new(x.clone().reshape([2, 3, 12])).mask_pad(mask_pad(&x.device()))).flatten(0, 1)
        };
        let on_fused = |it: &TransformerEncoder, x: Tensor<2>| {
            it.forward(TransformerEncoderInput::new(x.clone().reshape([2, 3, 12])).mask_pad(mask_pad(&x.device())))
                .flatten(0, 1)
        };
        for config in [plain, other] {
            assert_interchangeable(
                (|it: &Device| config.init(it), on_stock),
                (|it: &Device| TransformerEncoder::new(&config, it), on_fused),
            );
            let record = config.init(&Device::flex()).into_record();
            let stock = |x: &Tensor<1>| config.init(&x.device()).load_record(record.clone());
            let ours = |it: &[Tensor<1>]| flat(on_fused(&stock(&it[0]).into(), it[0].clone().reshape([6, 12])));
            let theirs = |it: &[Tensor<1>]| {
                flat(on_stock(&stock(&it[0]), it[0].clone().cast(DType::F32).reshape([6, 12]))).cast(DType::F64)
            };
            let (encoder, x) = (
                TransformerEncoder::new(&config, &Device::flex()),
                Host::noise([1, 3, 12], DType::F32, 1).upload_as(DType::F32, &Device::flex()),
            );
            let by_layer =
                encoder.layers.iter().fold(x.clone(), |x, layer| layer.forward(TransformerEncoderInput::new(x)));
            Host::read(by_layer).assert_near(encoder.forward(TransformerEncoderInput::new(x)), 1e-6);
            assert_agree("the input's gradient", &[noise(72, DType::F32, 1)], DType::F32, &ours, &theirs);
        }
        assert_eq!(["attention", "layer-norm"].map(calls_on_tiles), [12, 24]);
    });
}

#[test]
fn dropout_before_a_norm_makes_its_mask_again_for_the_gradient() {
    installed(FORCED, || {
        let (device, shape) = (Device::default().autodiff(), [64, 100]);
        let [x, residual] =
            [1, 2].map(|seed| Host::noise(shape, DType::F32, seed).map(|_, it| it + 2.0).rounded(DType::F32));
        let upstream = Host::noise(shape, DType::F32, 3);
        let run = |device: &Device, norm: &dyn Fn(Tensor<2>, Tensor<2>, Tensor<1>) -> (Tensor<2>, Tensor<2>)| {
            let [x, residual] = [&x, &residual].map(|it| it.upload_as(DType::F32, device).require_grad());
            let (normed, sum) = norm(x.clone(), residual.clone(), Tensor::ones([100], device));
            let all = ((normed.clone() + sum.clone()) * upstream.upload_as(DType::F32, device)).backward();
            [sum, normed, x.grad(&all).unwrap(), residual.grad(&all).unwrap()].map(Host::read)
        };
        let dropping = |seed| {
            device.seed(seed);
            run(&device, &|x, residual, gamma| {
                ops::dropout_add_layer_norm(x, 0.25, residual, gamma, None, 1e-5).unwrap()
            })
        };
        let actual = dropping(1);
        let factors = actual[0].map(|at, sum| if sum == residual.values[at] { 0.0 } else { 1.0 / 0.75 });
        let mean = factors.values.iter().sum::<f64>() / 6400.0;
        assert!((mean - 1.0).abs() < 0.04 && factors.values[..100] != factors.values[100..200], "{mean}");
        let expected = run(&Device::flex().autodiff(), &|x, residual, gamma| {
            ops::add_layer_norm(x.clone() * factors.upload_as(DType::F32, &x.device()), residual, gamma, None, 1e-5)
                .unwrap()
        });
        assert!(actual.iter().zip(&expected).all(|(a, b)| a.distance(b) < 1e-4));
        assert!(dropping(1)[0].values == actual[0].values && dropping(2)[0].values != actual[0].values);
        assert_eq!(calls_on_tiles("layer-norm"), 3);
    });
}

#[test]
fn a_sum_over_one_term_launches_nothing() {
    installed(&[], || {
        let x = Host::integers([1, 5, 1], 1);
        let uploaded = x.upload();
        let (sums, kernels) = launches(|| [uploaded.clone().sum_dim(0), uploaded.clone().sum_dim(2).sum_dim(0)]);
        assert!(kernels.is_empty(), "{kernels:?}");
        // Each is its own tensor all the same.
        let [first, second] = sums;
        x.map(|_, it| it + 1.0).assert_is(first + 1.0);
        [second, uploaded].into_iter().for_each(|it| x.assert_is(it));
    });
}

fn find(folder: &Path) -> anyhow::Result<PretrainedBert> {
    PretrainedBert::find(folder.to_str().unwrap(), false)
}

#[test]
fn every_form_embeds_as_transformers_does() {
    installed(FORCED, || {
        TINY.extract(".").unwrap();
        let expected: Vec<(String, Vec<f64>)> = read_json(Path::new("embeddings.json")).unwrap();
        let pretrained = find(Path::new(".")).unwrap();
        let sentences: Vec<Vec<u32>> = expected.iter().map(|it| pretrained.encode(&it.0).unwrap()).collect();
        let expected = Host { shape: [expected.len(), 16], values: expected.into_iter().flat_map(|it| it.1).collect() };
        let embedder = pretrained.load(&Device::default()).unwrap();
        for form in FORMS {
            let actual = embedder.embed(&sentences.iter().map(Vec::as_slice).collect::<Vec<_>>(), form).unwrap();
            expected.assert_near(actual, if multiplies_in_tf32() { 2e-3 } else { 1e-5 });
        }
        assert_eq!(["attention", "layer-norm", "masked-mean"].map(calls_on_tiles), [6, 15, 2]);
    });
}

#[test]
fn under_batch_invariant_a_sentences_bits_do_not_depend_on_its_padding() {
    installed(&[("BURN_TILE_DETERMINISM", "batch-invariant")], || {
        TINY.extract(".").unwrap();
        let embedder = find(Path::new(".")).unwrap().load(&Device::default()).unwrap();
        let tokens: Vec<u32> = (0..150).map(|nth| nth * nth % 23).collect();
        for form in FORMS {
            let last = |batch: &[&[u32]]| {
                Host::read(embedder.embed(batch, form).unwrap()).values.split_off(16 * (batch.len() - 1))
            };
            let alone = last(&[&tokens[..12]]);
            for longer in [29, 150] {
                assert_eq!(
                    alone,
                    last(&[&tokens[..longer], &tokens[..12]]),
                    "{form:?} beside {longer}\n{}",
                    burn_tile::report()
                );
            }
        }
        assert_eq!(calls_on_tiles("attention"), 18);
    });
}

#[test]
fn what_the_example_cannot_run_is_named() {
    let refusal = |change: &dyn Fn(&Path)| {
        let folder = tempfile::tempdir().unwrap();
        TINY.extract(folder.path()).unwrap();
        change(folder.path());
        format!("{:#}", find(folder.path()).and_then(|it| it.load(&Device::flex())).err().unwrap())
    };
    let edited = |from: &str, to: &str| {
        refusal(&|folder| {
            fs::write(
                folder.join("config.json"),
                fs::read_to_string(folder.join("config.json")).unwrap().replace(from, to),
            )
            .unwrap()
        })
    };
    let pooled = |folder: &Path| {
        crate::finetune_runs::put(&folder.join("1_Pooling/config.json"), r#"{"pooling_mode_max_tokens": true}"#)
    };
    let messages = [
        (edited("\"bert\"", "\"mpnet\""), "its model_type is \"mpnet\""),
        (edited("\"num_attention_heads\": 2", "\"num_attention_heads\": 3"), "3 heads do not divide"),
        (edited("\"num_hidden_layers\": 2", "\"num_hidden_layers\": 9000000"), "it has no encoder.layers.8999999"),
        (edited("\"num_hidden_layers\": 2", "\"num_hidden_layers\": 1"), "encoder.layers.1"),
        (refusal(&|it| rewrite_weights(it, |all| drop(all.remove("embeddings.LayerNorm.bias")))), "norm.beta"),
        (refusal(&pooled), "max_tokens"),
    ];
    messages.iter().for_each(|(message, cause)| assert!(message.contains(cause), "{message}"));

    let folder = tempfile::tempdir().unwrap();
    TINY.extract(folder.path()).unwrap();
    let long = "the ".repeat(200);
    assert!(
        find(folder.path())
            .unwrap()
            .encode(&long)
            .unwrap_err()
            .to_string()
            .contains("202 tokens, and the model takes 160")
    );
    fs::write(folder.path().join("sentence_bert_config.json"), r#"{"max_seq_length": 100}"#).unwrap();
    assert_eq!(PretrainedBert::find(folder.path().to_str().unwrap(), true).unwrap().encode(&long).unwrap().len(), 100);
}
