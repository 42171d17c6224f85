use burn::nn::SwiGluConfig;
use burn::prelude::*;
use burn::tensor::activation::{gelu, relu, silu};
use burn::tensor::{DType, module};
use burn_tile::nn::{GatedMlp, SwiGlu};
use burn_tile::ops::{self, Activation};
use burn_tile_examples::quantization::Bits;

use super::{kernels_of, one};
use crate::process::{Cache, FORCED, Outcome, TUNED, as_child, installed, isolated};
use crate::reference::Host;
use crate::support::{calls_on_tiles, launches, plans_of};
use crate::twin::{assert_agree, dtypes, flat, noise};

fn layer(x: &Tensor<3>, weight: &Tensor<3>, bias: Option<&Tensor<3>>) -> Tensor<3> {
    module::linear(x.clone(), weight.clone().squeeze_dim(0), bias.cloned().map(flat))
}

/// The tokens, three weights and their biases.
fn shapes([batch, tokens]: [usize; 2], features: usize, outputs: [usize; 3]) -> Vec<[usize; 3]> {
    [[batch, tokens, features]]
        .into_iter()
        .chain(outputs.map(|it| [1, features, it]))
        .chain(outputs.map(|it| [1, 1, it]))
        .collect()
}

fn projections(it: &[Tensor<3>], has_biases: bool) -> Vec<Tensor<1>> {
    let heads = |nth: usize| layer(&it[0], &it[1 + nth], has_biases.then_some(&it[4 + nth])).swap_dims(0, 1);
    [0, 1, 2].map(heads).map(flat).into()
}

#[test]
fn three_small_projections_are_one_launch() {
    installed(FORCED, || {
        let cases = [
            ([1, 1], 64, [96, 32, 32], false),
            ([1, 1], 37, [5, 19, 7], true),
            ([1, 3], 64, [32; 3], true),
            ([2, 1], 16, [8; 3], true),
            ([2, 9], 16, [16; 3], true),
        ];
        for (dtype, (tokens, features, outputs, has_biases)) in
            dtypes().into_iter().flat_map(|it| cases.map(|case| (it, case)))
        {
            let before = calls_on_tiles("matmul-group");
            let kernels =
                kernels_of("projections", &shapes(tokens, features, outputs), dtype, &|it| projections(it, has_biases));
            assert_eq!(kernels.iter().filter(|it| it.contains("tile_product")).count(), 1, "{kernels:?}");
            assert_eq!(calls_on_tiles("matmul-group"), before + 2);
        }
        kernels_of("long", &shapes([1, 1], 40_000, [8, 4, 4]), DType::F32, &|it| projections(it, true));
        assert!(plans_of("matmul-group").iter().any(|it| !it.contains("whole")), "{}", burn_tile::report());
    });
}

#[test]
fn a_layer_with_a_bias_goes_with_one_that_has_none() {
    installed(FORCED, || {
        let kernels = kernels_of("Whisper", &shapes([1, 2], 32, [16; 3]), DType::F32, &|it| {
            [0, 1, 2].map(|nth| flat(layer(&it[0], &it[1 + nth], (nth != 1).then_some(&it[4 + nth])))).into()
        });
        assert_eq!((kernels.len(), calls_on_tiles("matmul-group")), (1, 2), "{kernels:?}");
    });
}

#[test]
fn a_gated_pair_of_few_tokens_is_one_launch() {
    type Gate = fn(Tensor<3>) -> Tensor<3>;
    installed(FORCED, || {
        let cases: [(_, _, Gate, _); 3] =
            [([1, 1], 64, silu, false), ([1, 4], 13, gelu, true), ([3, 1], 24, silu, true)];
        for (dtype, (tokens, outputs, gate, has_biases)) in
            dtypes().into_iter().flat_map(|it| cases.map(|case| (it, case)))
        {
            let before = calls_on_tiles("gated-matmul");
            let kernels = kernels_of("gated", &shapes(tokens, 48, [outputs; 3]), dtype, &|it| {
                let each = |nth: usize| layer(&it[0], &it[1 + nth], has_biases.then_some(&it[4 + nth]));
                one(gate(each(0)) * each(1))
            });
            assert_eq!((kernels.len(), calls_on_tiles("gated-matmul") - before), (1, 2), "{tokens:?}: {kernels:?}");
        }
    });
}

#[test]
fn the_plans_that_are_timed_agree_past_a_narrower_layers_end() {
    as_child(|_| {
        burn_tile::install().unwrap();
        kernels_of("tuned", &shapes([1, 1], 32, [200, 12, 44]), DType::F32, &|it| projections(it, true));
        burn_tile::report().to_string()
    });
    let Outcome { answer, log } = Cache::new().run("", TUNED);
    assert!(
        answer.contains("matmul-group") && answer.contains("(tuned)") && !log.contains("dropping"),
        "{answer}{log}"
    );
}

#[test]
fn quantized_weights_are_read_in_place() {
    installed(FORCED, || {
        let x = Host::noise([1, 1, 64], DType::F32, 1);
        let weights = [1, 2].map(|seed| Bits::Q4.quantize(Host::noise([64, 96], DType::F32, seed).upload()));
        let exact = weights
            .clone()
            .map(|it| Host::read(it.transpose().dequantize().transpose()).upload_as(DType::F64, &Device::flex()));
        let both =
            |x: Tensor<3>, weights: &[Tensor<2>; 2]| weights.clone().map(|it| module::linear(x.clone(), it, None));
        let [gate, up] = both(x.upload_as(DType::F64, &Device::flex()), &exact);
        both(x.upload(), &weights)
            .into_iter()
            .zip([&gate, &up])
            .for_each(|(ours, exact)| Host::read(exact.clone()).assert_near(ours, 1e-4));
        let [ours, theirs] = both(x.upload(), &weights);
        let joined = silu(ours) * theirs;
        Host::read(silu(gate) * up).assert_near(joined, 1e-3);
        assert_eq!(["matmul-group", "gated-matmul"].map(calls_on_tiles), [1, 1], "{}", burn_tile::report());
    });
}

#[test]
fn near_misses_keep_their_own_meaning() {
    installed(FORCED, || {
        let few = shapes([1, 1], 16, [16; 3]);
        // Two inputs of one shape, a layer of the other's result, and an activation that suits an epilogue.
        kernels_of("inputs", &few, DType::F32, &|it| {
            one(silu(layer(&it[0], &it[1], None)) * layer(&it[4], &it[2], None))
        });
        kernels_of("apart", &few, DType::F32, &|it| [&it[0], &it[4]].map(|x| layer(x, &it[1], None)).map(flat).into());
        kernels_of("chained", &few, DType::F32, &|it| one(layer(&layer(&it[0], &it[1], None), &it[2], None)));
        let kernels = kernels_of("activated", &few, DType::F32, &|it| {
            [1, 2].map(|nth| flat(relu(layer(&it[0], &it[nth], None)))).into()
        });
        assert_eq!(kernels.len(), 2);
        kernels_of("before its bias", &few, DType::F32, &|it| {
            let product = layer(&it[0], &it[1], None);
            let (size, gate) = (product.clone().abs(), product + it[4].clone());
            one(layer(&it[0], &it[2], Some(&it[5])) * gate * size)
        });
        // The gate is read again, and many tokens meet layers of several widths.
        kernels_of("kept", &few, DType::F32, &|it| {
            let gate = layer(&it[0], &it[1], None);
            vec![flat(silu(gate.clone()) * layer(&it[0], &it[2], None)), flat(gate)]
        });
        let kernels = kernels_of("many", &shapes([1, 5], 16, [16, 8, 8]), DType::F32, &|it| projections(it, true));
        assert_eq!(kernels.iter().filter(|it| it.contains("tile_product")).count(), 3);
        assert_eq!(["matmul-group", "gated-matmul"].map(calls_on_tiles), [0, 0], "{}", burn_tile::report());
    });
}

#[test]
fn batch_invariant_groups_nothing() {
    installed(&[("BURN_TILE_DETERMINISM", "batch-invariant")], || {
        let weights = [2, 3].map(|seed| Host::noise([1, 301, 16], DType::F32, seed).upload());
        let x = Host::noise([1, 9, 301], DType::F32, 1).upload();
        let gated = |x: Tensor<3>| {
            Host::read((silu(layer(&x, &weights[0], None)) * layer(&x, &weights[1], None)).narrow(1, 0, 1))
        };
        assert_eq!(gated(x.clone().narrow(1, 0, 1)).values, gated(x).values);
        assert_eq!(["matmul", "gated-matmul"].map(calls_on_tiles), [4, 0]);
    });
}

#[test]
fn the_op_and_its_modules_match_burns_with_no_install() {
    isolated(FORCED, || {
        let (device, host) = (Device::default(), Device::flex());
        for (has_bias, tokens) in [(false, 1), (true, 4), (true, 9)] {
            let config = SwiGluConfig::new(32, 24).with_bias(has_bias);
            let (stock, x) = (config.init(&host), Host::noise([tokens, 32], DType::F32, 1));
            let (fused, input) = (SwiGlu::new(&config, &device).load_record(stock.clone().into_record()), x.upload());
            Host::read(stock.forward(x.upload_as(DType::F32, &host))).assert_near(fused.forward(input.clone()), 1e-3);
            assert!(tokens > 4 || launches(|| fused.forward(input.clone())).1.len() == 1);
            let mlp = GatedMlp::new(&config, &host);
            let expected = Host::read(mlp.forward(x.upload_as(DType::F32, &host)));
            expected.assert_near(GatedMlp::new(&config, &device).load_record(mlp.into_record()).forward(input), 1e-3);
        }
        assert_eq!(calls_on_tiles("gated-matmul"), 6);

        let parts =
            |it: &[Tensor<1>]| (it[0].clone().reshape([1, 8]), [1, 2].map(|nth| it[nth].clone().reshape([8, 4])));
        let ours = |it: &[Tensor<1>]| {
            let (x, [gate, up]) = parts(it);
            flat(ops::gated_linear(x, (gate, None), (up, None), Activation::Silu).unwrap())
        };
        let stock = |it: &[Tensor<1>]| {
            let (x, [gate, up]) = parts(it);
            flat(silu(x.clone().matmul(gate)) * x.matmul(up))
        };
        assert_agree(
            "gated",
            &[(8, 1), (32, 2), (32, 3)].map(|(len, seed)| noise(len, DType::F32, seed)),
            DType::F32,
            &ours,
            &stock,
        );
        let ones = |shape| Tensor::<2>::ones(shape, &device);
        let error =
            ops::gated_linear(ones([1, 8]), (ones([8, 4]), None), (ones([8, 5]), None), Activation::Silu).unwrap_err();
        assert!(error.to_string().contains("[8, 5]"), "{error}");
    });
}
