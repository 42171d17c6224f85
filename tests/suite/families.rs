//! One function of a `[rows, terms]` matrix for each family of kernels, so that a test can try an input on all.

use burn::prelude::*;
use burn::tensor::activation::{log_softmax, relu, softmax};
use burn::tensor::ops::ConvOptions;
use burn::tensor::{DType, module};
use burn_tile::ops::{self, Activation};
use burn_tile_examples::custom_kernel::WeightedGram;

use crate::reference::Host;
use crate::support::{calls_on_tiles, plans_of};

#[derive(Clone, Copy)]
pub struct Family {
    /// The operation that the report lists for it.
    pub name: &'static str,
    pub function: fn(Tensor<2>) -> Tensor<2>,
    /// The same from Burn's operations alone, where `function` calls this crate, or the CPU backend breaks ties otherwise.
    stock: Option<fn(Tensor<2>) -> Tensor<2>>,
}

const fn drop_in(name: &'static str, function: fn(Tensor<2>) -> Tensor<2>) -> Family {
    Family { name, function, stock: None }
}

const fn custom(name: &'static str, function: fn(Tensor<2>) -> Tensor<2>, stock: fn(Tensor<2>) -> Tensor<2>) -> Family {
    Family { name, function, stock: Some(stock) }
}

/// Each cell is a sum over a row, which may be empty.
pub const SUMS: [Family; 7] = [
    drop_in("matmul", layer),
    custom(
        "matmul",
        |x| ops::linear_with(x.clone(), weights(&x), Some(like(&x, [OUTPUTS])), Activation::Relu).unwrap(),
        layer,
    ),
    custom(
        "packed-matmul",
        |x| {
            let packed = ops::pack_with(weights(&x), [x.dims()[1].max(1), 2]).unwrap();
            ops::packed_linear(x.clone(), &packed, Some(like(&x, [OUTPUTS])), Activation::Relu).unwrap()
        },
        layer,
    ),
    drop_in("conv", |x| {
        let (filters, bias) = (weights(&x).transpose().unsqueeze_dim(2), like(&x, [OUTPUTS]));
        module::conv1d(x.unsqueeze_dim(2), filters, Some(bias), ConvOptions::new([1], [0], [1], 1)).squeeze_dim(2)
    }),
    custom(
        "weighted-gram",
        |x| ops::custom::<WeightedGram>(&[x.clone(), like(&x, [x.dims()[1], 1]), weights(&x)]).unwrap(),
        |x| (x.clone() * like(&x, [1, x.dims()[1]])).matmul(weights(&x)),
    ),
    custom(
        "grouped-matmul",
        |x| {
            let sizes = Tensor::from_data([0, x.dims()[0] as i32], &x.device());
            ops::grouped_matmul(x.clone(), like(&x, [2, x.dims()[1], 4]), sizes)
        },
        |x| x.clone().matmul(like(&x, [x.dims()[1], 4])),
    ),
    drop_in("sum", |x| relu((x * 2.0).sum_dim(1) + 1.0)),
];

/// Each row of the result comes from one row of terms, which is not empty.
pub const ROWS: [Family; 13] = [
    drop_in("softmax", |x| softmax(x / 4.0, 1)),
    drop_in("sum-and-sweep", |x| x.clone() * (x / 64.0).mean_dim(1)),
    custom(
        "rotary",
        |x| {
            let table = || like(&x, [1, x.dims()[1]]);
            ops::rotary(x.clone().repeat_dim(1, 2), table(), table() * 0.5, ops::Pairing::Halves).unwrap()
        },
        |x| Tensor::cat([-0.5, 0.5].map(|sin| (x.clone() + x.clone() * sin) * like(&x, [1, x.dims()[1]])).into(), 1),
    ),
    drop_in("mean", |x| x.mean_dim(1)),
    drop_in("max", |x| x.max_dim(1)),
    // Only a long row goes through the row reduction.
    custom(
        "topk",
        |x| Tensor::cat(vec![x.clone(), x.narrow(1, 0, 1).repeat_dim(1, 64)], 1).topk(1, 1),
        |x| x.max_dim(1),
    ),
    custom("log-softmax", |x| ops::log_softmax(x, 1), |x| log_softmax(x, 1)),
    custom(
        "layer-norm",
        |x| ops::layer_norm(x.clone(), like(&x, [x.dims()[1]]), None, 1e-5),
        |x| rms_norm(x.clone() - x.mean_dim(1)),
    ),
    custom("rms-norm", |x| ops::rms_norm(x.clone(), like(&x, [x.dims()[1]]), 1e-5), rms_norm),
    custom(
        "group-norm",
        |x| ops::group_norm(x, 1, None, 1e-5).unwrap(),
        |x| rms_norm(x.clone() - x.clone().mean_dim(1)) / like(&x, [1, x.dims()[1]]),
    ),
    custom(
        "masked-mean",
        |x| ops::masked_mean(x.clone().unsqueeze_dim(2), like(&x, x.dims()).lower_scalar(0)).unwrap(),
        |x| x.mean_dim(1),
    ),
    // A row's terms are both the bias and the values of its one query.
    custom(
        "attention",
        |x| {
            let ([rows, terms], values) = (x.dims(), x.clone().unsqueeze_dims::<4>(&[1, 3]));
            let (query, bias) = (like(&x, [rows, 1, 1, 1]) * 0.0, (x.clone() / 64.0).unsqueeze_dims(&[1, 2]));
            let output =
                ops::attention(query, like(&x, [rows, 1, terms, 1]), values, None, Some(bias), Default::default());
            output.flatten(1, 3)
        },
        |x| (softmax(x.clone() / 64.0, 1) * x).sum_dim(1),
    ),
    // Every other term meets no tap, so the input's gradient takes two launches, of which one reads nothing.
    drop_in("conv", |x| {
        let ([rows, terms], options) = (x.dims(), ConvOptions::new([2], [0], [1], 1));
        module::conv1d(x.clone().unsqueeze_dim(1), like(&x, [1, 1, 1]), None, options)
            .reshape(Shape::new([rows, terms.div_ceil(2)]))
    }),
];

/// The result is a mean over all rows.
const LOSSES: [Family; 2] = [
    custom("cross-entropy", |x| ops::cross_entropy(x.clone(), labels(&x)).unsqueeze(), cross_entropy),
    custom(
        "cross-entropy",
        |x| ops::linear_cross_entropy(x.clone(), weights(&x), labels(&x)).unsqueeze(),
        |x| cross_entropy(x.clone().matmul(weights(&x))),
    ),
];

fn layer(x: Tensor<2>) -> Tensor<2> {
    relu(x.clone().matmul(weights(&x)) + like(&x, [1, OUTPUTS]))
}

fn rms_norm(x: Tensor<2>) -> Tensor<2> {
    x.clone() / (x.clone().square().mean_dim(1) + 1e-5).sqrt() * like(&x, [1, x.dims()[1]])
}

fn cross_entropy(logits: Tensor<2>) -> Tensor<2> {
    -log_softmax(logits.clone(), 1).gather(1, labels(&logits).unsqueeze_dim(1)).mean_dim(0)
}

const OUTPUTS: usize = 3;

pub fn all() -> impl Iterator<Item = Family> + Clone {
    SUMS.into_iter().chain(ROWS).chain(LOSSES)
}

/// Ones and twos in turn, with the type and device of `x`.
fn like<const D: usize>(x: &Tensor<2>, shape: [usize; D]) -> Tensor<D> {
    Host::from_fn(shape, |at| (1 + at % 2) as f64).upload_as(x.dtype(), &x.device())
}

fn weights(x: &Tensor<2>) -> Tensor<2> {
    like(x, [x.dims()[1], OUTPUTS])
}

fn labels(x: &Tensor<2>) -> Tensor<1, Int> {
    let rows = x.dims()[0];
    Tensor::from_data(TensorData::new((0..rows as i32).map(|row| row % 3).collect(), [rows]), &x.device())
}

impl Family {
    pub fn on_burn(&self, x: Tensor<2>) -> Tensor<2> {
        self.stock.unwrap_or(self.function)(x)
    }

    /// `x` holds `values`. The result is within one rounding of the f64 one from Burn's CPU backend.
    #[track_caller]
    pub fn assert_right(&self, values: &Host<2>, x: Tensor<2>) {
        let before = calls_on_tiles(self.name);
        self.assert_value(values, (self.function)(x));
        assert!(calls_on_tiles(self.name) > before, "{}: {}", self.name, burn_tile::report());
    }

    #[track_caller]
    pub fn assert_value(&self, values: &Host<2>, result: Tensor<2>) {
        let expected = Host::read(self.on_burn(values.upload_as(DType::F64, &Device::flex())));
        let largest = expected.values.iter().filter(|it| it.is_finite()).fold(1e-3, |most: f64, it| most.max(it.abs()));
        // The second part is the drift of a long f32 sum, and a device's approximate exponential.
        let (epsilon, result) = (result.dtype().finfo().unwrap().epsilon, Host::read(result));
        // Integers are exact in tf32, and an attention's weights are not.
        let in_tf32 = if plans_of(self.name).iter().any(|it| it.contains("mma")) && self.name == "attention" {
            5e-4
        } else {
            0.0
        };
        let allowed = (epsilon / 2.0 + 2e-5 + in_tf32) * largest;
        let distance = expected.distance(&result);
        assert!(distance <= allowed, "{} of {:?} is off by {distance} of {largest}", self.name, values.shape);
    }
}
