//! GGUF's blocks, as llama.cpp writes them and as its Python package reads them.

use std::collections::BTreeMap;
use std::fs;

use burn::prelude::*;
use burn_tile::Error;
use burn_tile::ops::BlockFormat::*;
use burn_tile::ops::{self, Activation, BlockWeight};
use burn_tile_examples::llama::adapter::{Adapter, Size};
use burn_tile_examples::llama::pretrained::PretrainedLlama;
use burn_tile_examples::llama::projection::Projection;
use burn_tile_examples::llama::runner::{Form, Runner};

use super::architectures::{STORED, assert_is_as_in_transformers};
use super::folder::assert_refused;
use super::{assert_near, logits};
use crate::process::{FORCED, installed};
use crate::support::calls_on_tiles;

fn part(nth: usize) -> String {
    format!("quants/model-0000{nth}-of-00003.gguf")
}

#[test]
fn each_format_has_llama_cpps_values_on_the_host_and_on_the_device() {
    installed(FORCED, || {
        let stored: BTreeMap<String, (Vec<u8>, Vec<f32>)> =
            serde_json::from_slice(STORED.get_file("blocks.json").unwrap().contents()).unwrap();
        let device = Device::default();
        for format in [Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q4K, Q5K, Q6K] {
            let ((blocks, expected), count) = (&stored[&format.to_string()], format.values());
            let largest = expected.iter().fold(0f32, |most, it| most.max(it.abs()));
            assert_near(&format.dequantize(blocks), expected, 1e-6 * largest);

            let weight = BlockWeight::new(format, [count, 2], blocks, &device).unwrap();
            let identity =
                TensorData::new((0..count * count).map(|at| f32::from(at / count == at % count)).collect(), [count; 2]);
            let read =
                ops::block_linear(Tensor::<2>::from_data(identity, &device), &weight, None, Activation::Identity);
            assert_near(&Vec::from_iter(read.unwrap().transpose().into_data().iter()), expected, 1e-3 * largest);
        }
        assert_eq!(calls_on_tiles("quantized-matmul"), 8);
    });
}

#[test]
fn bytes_that_are_not_a_weights_blocks_are_refused() {
    for (dims, bytes, cause) in [
        ([288, 1], 162, "288 inputs are not whole blocks of Q4_K, which have 256"),
        ([256, 2], 144, "[256, 2] in Q4_K takes 288 bytes, and there are 144"),
        ([256, usize::MAX], 0, "no weight can be"),
    ] {
        let error = BlockWeight::new(Q4K, dims, &vec![0; bytes], &Device::flex()).unwrap_err();
        assert!(matches!(error, Error::Shape { .. }) && error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn a_split_file_with_a_tensor_in_each_format_gives_what_its_values_give() {
    installed(FORCED, || {
        STORED.extract(".").unwrap();
        let model = PretrainedLlama::find(&part(2), None, None).unwrap();
        assert_is_as_in_transformers(&model, "quants", Form::Graph);
        let report = burn_tile::report().to_string();
        assert!([Q4_1, Q5_0, Q5_1, Q4K, Q5K, Q6K].iter().all(|it| report.contains(&format!(" {it} "))), "{report}");

        struct Filled;
        impl burn::module::ModuleMapper for Filled {
            fn map_float<const D: usize>(
                &mut self,
                it: burn::module::Param<Tensor<D>>,
            ) -> burn::module::Param<Tensor<D>> {
                it.map(|values| values + 0.02)
            }
        }
        let (device, targets) = (Device::default(), [Projection::Key, Projection::Up].into());
        let size = Size { rank: 2, alpha: 8.0, is_rank_stabilized: false };
        let adapter = Adapter::new(&model.config, &targets, size, 0, &device).map(&mut Filled);
        let [apart, merged] = [Form::Graph, Form::Plain]
            .map(|form| logits(&mut Runner::load_adapted(&model, Some(&adapter), form, 16, &device).unwrap()));
        assert_near(&apart, &merged, 2e-2);

        fs::rename(part(3), "third").unwrap();
        assert_refused(PretrainedLlama::find(&part(1), None, None), format!("its part {}", part(3)));
        fs::copy(part(2), part(3)).unwrap();
        assert_refused(PretrainedLlama::find(&part(1), None, None), "is another part than its name says");
    });
}
