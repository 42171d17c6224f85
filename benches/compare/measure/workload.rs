//! The worker's side of the benchmarks beyond bare products.

use std::fmt;

use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{LayerNormConfig, RmsNormConfig};
use burn::optim::AdamWConfig;
use burn::prelude::*;
use burn::tensor::ops::MaxPoolOptions;
use burn::tensor::{activation, module};
use burn_tile::{nn, ops};
use burn_tile_examples::BOOK;
use burn_tile_examples::bert::model::Form;
use burn_tile_examples::cnn::Cnn;
use burn_tile_examples::gpt::fused::FusedGpt;
use burn_tile_examples::gpt::{Gpt, GptConfig, LanguageModel, inputs_and_targets};
use burn_tile_examples::mixed::{Mixed, Optimizer, activations};
use serde::{Deserialize, Serialize};

use super::call::{Call, Held, noise};
use super::{adapters, attention, convolution, encoder, experts, layers, linear, mobilenet, recurrent, resnet};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Reduction {
    Sum,
    Mean,
    Max,
    Argmax,
    /// The square root of the sum of squares.
    Norm,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum RowOp {
    Softmax,
    LogSoftmax,
    LayerNorm,
    RmsNorm,
    CrossEntropy,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Workload {
    /// Batch, M, N and K.
    Product([usize; 4]),
    /// Along a dimension, or over everything.
    Reduce(Reduction, [usize; 2], Option<usize>),
    /// The greatest few of each row.
    TopK([usize; 2], usize),
    /// ResNet's, of an image with its channels last: the batch, the side and the channels.
    MaxPool([usize; 3]),
    /// Forward and backward.
    Rows(RowOp, [usize; 2]),
    /// A linear layer and its loss, forward and backward: tokens, features, classes.
    Head([usize; 3]),
    /// One step of the training example, with its default settings.
    GptStep,
    /// The same model's forward and backward pass, on the fused modules.
    GptGradients(Option<Mixed>),
    MiniLm(Form, usize),
    /// A head with most targets ignored, or if so told with only the others.
    SparseHead([usize; 3], bool),
    Experts(experts::Layer),
    EmbeddingGradient(layers::EmbeddingGradient),
    ChannelNorm(layers::ChannelNorm),
    OtherConvolution(layers::OtherConvolution, convolution::Pass),
    /// The images in a batch, and their side.
    ResNetStep([usize; 2]),
    /// Inference, with the same two.
    MobileNet([usize; 2]),
    /// The sequences in a batch, and the cell's width.
    Recurrent(recurrent::Cell, [usize; 2]),
    Adapted(adapters::Stack),
    Convolve(convolution::Layer, convolution::Pass),
    /// One step of the vision example's model, at its default batch and size.
    CnnStep,
    Linear(linear::Layer),
    Attend(attention::Problem),
}

impl Workload {
    /// With `fused`, it uses `burn-tile`'s own functions in place of Burn's.
    pub fn prepare(self, fused: bool, device: &Device) -> Call {
        let tracked = device.clone().autodiff();
        match self {
            Self::Product([batch, m, n, k]) => {
                let (lhs, rhs) = (noise([batch, m, k], 1, device), noise([batch, k, n], 2, device));
                Box::new(move || vec![lhs.clone().matmul(rhs.clone()).into()])
            }
            Self::Reduce(reduction, shape, dim) => {
                let x = noise(shape, 1, device) + 0.25;
                Box::new(move || vec![reduce(reduction, x.clone(), dim).into()])
            }
            Self::TopK(shape, k) => {
                let x = noise(shape, 1, device);
                Box::new(move || vec![x.clone().topk_with_indices(k, 1).0.into()])
            }
            Self::MaxPool([batch, side, channels]) => {
                let image = noise([batch, side, side, channels], 1, device).permute([0, 3, 1, 2]);
                let options = MaxPoolOptions::new([3; 2]).with_stride([2; 2]).with_padding([1; 2]);
                Box::new(move || vec![module::max_pool2d(image.clone(), options.clone()).into()])
            }
            Self::Rows(operation, shape) => rows(operation, shape, fused, &tracked),
            Self::Head([tokens, features, classes]) => {
                let hidden = noise([tokens, features], 1, &tracked).require_grad();
                let weight = (noise([features, classes], 2, &tracked) / (features as f32).sqrt()).require_grad();
                let (targets, stock) =
                    (targets(tokens, classes, &tracked), CrossEntropyLossConfig::new().init(&tracked));
                Box::new(move || {
                    let loss = match fused {
                        true => ops::linear_cross_entropy(hidden.clone(), weight.clone(), targets.clone()),
                        false => stock.forward(hidden.clone().matmul(weight.clone()), targets.clone()),
                    };
                    let gradients = loss.backward();
                    vec![loss.into(), hidden.grad(&gradients).unwrap().into(), weight.grad(&gradients).unwrap().into()]
                })
            }
            Self::GptStep if fused => steps(FusedGpt::from(gpt(&tracked)), tracked),
            Self::GptStep => steps(gpt(&tracked), tracked),
            Self::GptGradients(mixed) => {
                gradients(FusedGpt::from(gpt(&tracked)).with_activations(activations(mixed)), tracked)
            }
            Self::MiniLm(form, scale) => encoder::minilm(if fused { form } else { Form::Plain }, scale, device),
            Self::SparseHead(shape, only_live) => encoder::sparse_head(shape, only_live, &tracked),
            Self::Experts(layer) => layer.prepare(fused, &tracked),
            Self::EmbeddingGradient(it) => it.prepare(device),
            Self::ChannelNorm(it) => it.prepare(fused, &tracked),
            Self::OtherConvolution(layer, pass) => layer.prepare(pass, device),
            Self::ResNetStep(size) => resnet::steps(size, tracked),
            Self::MobileNet(size) => mobilenet::classify(size, device),
            Self::Recurrent(cell, size) => cell.prepare(size, device),
            Self::Adapted(stack) => stack.prepare(&tracked),
            Self::Convolve(layer, pass) => layer.prepare(pass, device),
            Self::CnnStep => cnn_steps(tracked),
            Self::Linear(layer) => layer.prepare(fused, device),
            Self::Attend(problem) => problem.prepare(fused, device),
        }
    }

    /// The least that a call must read and write, where that is what bounds it.
    pub fn bytes(self) -> Option<usize> {
        match self {
            Self::Reduce(_, [rows, columns], _) => Some(4 * rows * columns),
            Self::Rows(RowOp::CrossEntropy, [rows, columns]) => Some(3 * 4 * rows * columns),
            Self::Rows(_, [rows, columns]) => Some(5 * 4 * rows * columns),
            Self::Attend(problem) => problem.bytes(),
            _ => None,
        }
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Product([batch, m, n, k]) => write!(f, "Product {m}x{n}x{k} batch {batch}"),
            Self::Reduce(reduction, [rows, columns], None) => write!(f, "{reduction:?} {rows}x{columns}"),
            Self::Reduce(reduction, [rows, columns], Some(dim)) => {
                write!(f, "{reduction:?} {rows}x{columns} dim {dim}")
            }
            Self::TopK([rows, columns], k) => write!(f, "Top {k} of {rows}x{columns}"),
            Self::MaxPool([batch, side, channels]) => write!(f, "Max pooling {batch}x{channels}x{side}x{side}"),
            Self::Rows(operation, [rows, columns]) => write!(f, "{operation:?} {rows}x{columns}"),
            Self::Head([tokens, features, classes]) => write!(f, "Head {tokens}x{features}x{classes}"),
            Self::GptStep => write!(f, "GPT step"),
            Self::Convolve(layer, pass) => write!(f, "{pass:?} {layer}"),
            Self::GptGradients(mixed) => write!(f, "GPT gradients, {} activations", activations(*mixed).name()),
            Self::MiniLm(form, _) => write!(f, "MiniLM, {form:?}"),
            Self::SparseHead([tokens, features, classes], _) => {
                write!(f, "Head {tokens}x{features}x{classes}, 85% ignored")
            }
            Self::Experts(layer) => layer.fmt(f),
            Self::EmbeddingGradient(it) => write!(f, "{} tokens into {}x{}", it.tokens, it.rows, it.width),
            Self::ChannelNorm(it) => it.fmt(f),
            Self::OtherConvolution(layer, pass) => write!(f, "{pass:?} {layer}"),
            Self::ResNetStep([batch, side]) => write!(f, "ResNet-18 step, {batch}x{side}x{side}"),
            Self::MobileNet([batch, side]) => write!(f, "MobileNetV2, {batch}x{side}x{side}"),
            Self::Recurrent(cell, [batch, width]) => write!(f, "{cell:?} {batch}x{}x{width}", recurrent::STEPS),
            Self::Adapted(it) => write!(f, "{} layers of {} on {} tokens", it.layers, it.width, it.tokens),
            Self::CnnStep => write!(f, "CNN step"),
            Self::Linear(layer) => write!(f, "{layer:?}"),
            Self::Attend(problem) => problem.fmt(f),
        }
    }
}

fn reduce(reduction: Reduction, x: Tensor<2>, dim: Option<usize>) -> Tensor<1> {
    match (reduction, dim) {
        (Reduction::Sum, None) => x.sum(),
        (Reduction::Mean, None) => x.mean(),
        (Reduction::Max, None) => x.max(),
        (Reduction::Argmax, None) => flat(x).argmax(0).float(),
        (Reduction::Norm, None) => x.square().sum().sqrt(),
        (Reduction::Sum, Some(dim)) => flat(x.sum_dim(dim)),
        (Reduction::Mean, Some(dim)) => flat(x.mean_dim(dim)),
        (Reduction::Max, Some(dim)) => flat(x.max_dim(dim)),
        (Reduction::Argmax, Some(dim)) => flat(x.argmax(dim).float()),
        (Reduction::Norm, Some(dim)) => flat(x.square().sum_dim(dim).sqrt()),
    }
}

fn rows(operation: RowOp, shape: [usize; 2], fused: bool, device: &Device) -> Call {
    type Forward = Box<dyn Fn(Tensor<2>) -> Tensor<2>>;
    let (layer, rms) = (LayerNormConfig::new(shape[1]), RmsNormConfig::new(shape[1]));
    let (layer_norms, rms_norms) =
        ((layer.init(device), nn::LayerNorm::new(&layer, device)), (rms.init(device), nn::RmsNorm::new(&rms, device)));
    let (targets, loss) = (targets(shape[0], shape[1], device), CrossEntropyLossConfig::new().init(device));
    let (forward, parameters): (Forward, _) = match (operation, fused) {
        (RowOp::Softmax, false) => (Box::new(|x| activation::softmax(x, 1)), vec![]),
        (RowOp::Softmax, true) => (Box::new(|x| ops::softmax(x, 1)), vec![]),
        (RowOp::LogSoftmax, false) => (Box::new(|x| activation::log_softmax(x, 1)), vec![]),
        (RowOp::LogSoftmax, true) => (Box::new(|x| ops::log_softmax(x, 1)), vec![]),
        (RowOp::CrossEntropy, false) => (Box::new(move |x| loss.forward(x, targets.clone()).unsqueeze()), vec![]),
        (RowOp::CrossEntropy, true) => (Box::new(move |x| ops::cross_entropy(x, targets.clone()).unsqueeze()), vec![]),
        (RowOp::LayerNorm, false) => {
            let parameters = [Some(layer_norms.0.gamma.clone()), layer_norms.0.beta.clone()];
            (Box::new(move |x| layer_norms.0.forward(x)), parameters.into_iter().flatten().collect())
        }
        (RowOp::LayerNorm, true) => {
            let parameters = [Some(layer_norms.1.gamma.clone()), layer_norms.1.beta.clone()];
            (Box::new(move |x| layer_norms.1.forward(x)), parameters.into_iter().flatten().collect())
        }
        (RowOp::RmsNorm, false) => {
            let parameters = vec![rms_norms.0.gamma.clone()];
            (Box::new(move |x| rms_norms.0.forward(x)), parameters)
        }
        (RowOp::RmsNorm, true) => {
            let parameters = vec![rms_norms.1.gamma.clone()];
            (Box::new(move |x| rms_norms.1.forward(x)), parameters)
        }
    };
    let x = noise(shape, 1, device).require_grad();
    // What comes back to the operation must differ along a row, or its gradient would be zero.
    let upstream = noise(if matches!(operation, RowOp::CrossEntropy) { [1, 1] } else { shape }, 2, device);
    Box::new(move || {
        let y = forward(x.clone());
        let gradients = (y.clone() * upstream.clone()).backward();
        let parameters = parameters.iter().map(|it| it.grad(&gradients).unwrap().into());
        [y.into(), x.grad(&gradients).unwrap().into()].into_iter().chain(parameters).collect()
    })
}

const TEXT: &[u8] = BOOK.as_bytes();

fn gpt(device: &Device) -> Gpt {
    let (config, host) = (GptConfig::new(64, 64, 2, 2), Device::flex());
    host.seed(0);
    config.init(device).load_record(config.init(&host).into_record())
}

fn windows(random: &mut fastrand::Rng) -> Vec<&'static [u8]> {
    (0..32).map(|_| &TEXT[random.usize(..TEXT.len() - 64)..][..=64]).collect()
}

fn gradients(model: impl LanguageModel + 'static, device: Device) -> Call {
    let (bytes, targets) = inputs_and_targets(&windows(&mut fastrand::Rng::with_seed(0)), &device);
    Box::new(move || {
        let loss = model.loss(bytes.clone(), targets.clone());
        vec![Held::keeping(loss.backward()), loss.into()]
    })
}

fn steps(model: impl LanguageModel + 'static, device: Device) -> Call {
    let (mut model, mut optimizer, mut random) =
        (Some(model), Optimizer::new(None, &device), fastrand::Rng::with_seed(0));
    Box::new(move || {
        let (learnt, loss) =
            burn_tile_examples::gpt::learn(model.take().unwrap(), &windows(&mut random), &mut optimizer, 5e-3, &device);
        model = Some(learnt);
        vec![Tensor::<1>::from_data([loss], &device).into()]
    })
}

fn cnn_steps(device: Device) -> Call {
    const CLASSES: usize = 4;
    Device::flex().seed(0);
    let weights = Cnn::new(CLASSES, &Device::flex()).into_record();
    let (mut model, mut optimizer) = (Some(Cnn::new(CLASSES, &device).load_record(weights)), AdamWConfig::new().init());
    let (images, labels) = (noise([32, 32, 32, 3], 1, &device).permute([0, 3, 1, 2]), targets(32, CLASSES, &device));
    Box::new(move || {
        let (learnt, loss) = model.take().unwrap().learn(images.clone(), labels.clone(), &mut optimizer, 1e-3);
        model = Some(learnt);
        vec![Tensor::<1>::from_data([loss], &device).into()]
    })
}

fn targets(tokens: usize, classes: usize, device: &Device) -> Tensor<1, Int> {
    Tensor::from_data(TensorData::new((0..tokens).map(|it| (it * 7919 % classes) as i32).collect(), [tokens]), device)
}

fn flat<const D: usize>(tensor: Tensor<D>) -> Tensor<1> {
    tensor.reshape([-1])
}
