use burn::nn::LstmConfig;
use burn::nn::gru::GruConfig;
use burn::prelude::*;
use burn::tensor::DType;

use super::kernels_of;
use crate::process::{FORCED, installed};
use crate::reference::Host;
use crate::support::{calls_on_tiles, launches};
use crate::twin::{assert_agree, assert_close, flat, noise};

type Cell = Box<dyn Fn(Tensor<3>) -> Tensor<3>>;

fn lstm(config: &LstmConfig) -> [Cell; 2] {
    let weights = config.init(&Device::flex()).into_record();
    [Device::default(), Device::flex()].map(|device| -> Cell {
        let model = config.init(&device).load_record(weights.clone());
        Box::new(move |x| model.forward(x, None).0)
    })
}

fn gru(config: &GruConfig) -> [Cell; 2] {
    let weights = config.init(&Device::flex()).into_record();
    [Device::default(), Device::flex()].map(|device| -> Cell {
        let model = config.init(&device).load_record(weights.clone());
        Box::new(move |x| model.forward(x, None))
    })
}

/// Compares both on sequences of two lengths, and gives the most launches that a step takes.
fn launches_a_step([ours, on_host]: [Cell; 2], [batch, features]: [usize; 2]) -> usize {
    let [_, short, long] = [2, 2, 5].map(|steps| {
        let x = Host::noise([batch, steps, features], DType::F32, 1);
        let (input, expected) = (x.upload(), Host::read(flat(on_host(x.upload_as(DType::F32, &Device::flex())))));
        let (output, kernels) = launches(|| ours(input.clone()));
        assert_close("a sequence", &[Host::read(flat(output))], &[expected], DType::F32);
        kernels.len()
    });
    // The last step, whose state nothing reads, is like the others. Beside the steps, zeros are made for the first state.
    (long - short).div_ceil(3).max((short - 2).div_ceil(2))
}

#[test]
fn a_step_of_burns_lstm_or_gru_is_three_launches() {
    installed(FORCED, || {
        let backwards = LstmConfig::new(16, 16, false).with_reverse(true).with_clip(Some(0.5)).with_input_forget(true);
        assert_eq!(launches_a_step(lstm(&LstmConfig::new(5, 12, true)), [1, 5]), 3);
        assert_eq!(launches_a_step(lstm(&backwards), [9, 16]), 3);
        assert_eq!(launches_a_step(gru(&GruConfig::new(8, 6, true)), [3, 8]), 3);
        assert_eq!(calls_on_tiles("gates"), 27, "{}", burn_tile::report());
    });
}

#[test]
fn a_reset_before_the_product_keeps_its_meaning() {
    installed(FORCED, || {
        launches_a_step(gru(&GruConfig::new(8, 8, true).with_reset_after(false)), [2, 8]);
        assert!(calls_on_tiles("matmul-group") > 0);
    });
}

/// Two gates over the rows of `it[0]`, from the state `it[1]`, with the four weights after those.
fn step(it: &[Tensor<2>], input: &Tensor<2>, state: &Tensor<2>) -> Tensor<2> {
    let gate = |nth: usize| input.clone().matmul(it[nth].clone()) + state.clone().matmul(it[nth + 1].clone());
    gate(2).tanh() * gate(4)
}

#[test]
fn near_misses_keep_their_own_meaning() {
    installed(FORCED, || {
        let check = |case, program: &dyn Fn(&[Tensor<2>]) -> Vec<Tensor<2>>| {
            kernels_of(case, &[[4; 2]; 6], DType::F32, &|it| program(it).into_iter().map(flat).collect());
        };
        let rows = |it: &[Tensor<2>]| step(it, &it[0].clone().slice(s![1..3]), &it[1].clone().slice(s![2..]));
        let assigned =
            |target: Tensor<2>, slice, value: Tensor<2>| vec![target.slice_assign(slice, value.clone()), value];
        check("in place", &|it| assigned(it[0].clone().flip([0]), s![1..3], rows(it)));
        assert_eq!(calls_on_tiles("gates"), 2);
        check("a target whose memory is shared", &|it| {
            let target = it[0].clone().transpose();
            [assigned(target, s![1..3], rows(it)), vec![it[0].clone()]].concat()
        });
        check("a target that is broadcast", &|it| {
            assigned(it[0].clone().sum_dim(0).expand([4, 4]), s![1..3], rows(it))
        });
        check("every other row", &|it| assigned(it[0].clone().flip([0]), s![0..4;2], rows(it)));
        check("an input that is read backwards", &|it| vec![step(it, &it[0].clone().slice(s![..;-1]), &it[1])]);
        check("a layer that is kept", &|it| {
            let layer = |of: usize, nth: usize| it[of].clone().matmul(it[nth].clone());
            let first = layer(0, 2);
            vec![(first.clone() + layer(1, 3)) * (layer(0, 4) - layer(1, 5).transpose()), first]
        });
    });
}

#[test]
fn gradients_pass_through_the_steps() {
    installed(FORCED, || {
        let sequence = |leaves: &[Tensor<1>]| {
            let it = Vec::from_iter(leaves.iter().map(|it| it.clone().reshape([4, 4])));
            let inputs = it[0].clone().iter_dim(0);
            flat(inputs.fold(it[1].clone().slice(s![..1]), |state, input| step(&it, &input, &state).tanh()))
        };
        assert_agree(
            "training",
            &[1, 2, 3, 4, 5, 6].map(|seed| noise(16, DType::F32, seed)),
            DType::F32,
            &sequence,
            &sequence,
        );
        assert_eq!(calls_on_tiles("gates"), 4);
    });
}
