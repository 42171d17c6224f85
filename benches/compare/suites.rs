//! The rows of the `operations` benchmark.

use burn_tile_examples::bert::model::Form;
use burn_tile_examples::mixed::Mixed;

use crate::measure::adapters::Stack;
use crate::measure::attention::Problem;
use crate::measure::convolution::{Layer, Pass};
use crate::measure::experts;
use crate::measure::layers::{ChannelNorm, EmbeddingGradient, OtherConvolution};
use crate::measure::recurrent::Cell;
use crate::measure::workload::{Reduction, RowOp, Workload};

pub struct Suite {
    pub name: &'static str,
    /// Whether the plugin's side calls `burn-tile`'s own functions, or runs the stock code under `install`.
    pub fused: bool,
    pub workloads: Vec<Workload>,
    /// What the plugin runs beside each workload, in place of stock Burn.
    pub own_baseline: Option<fn(Workload) -> Workload>,
}

/// A GPU gets `scale` times the rows.
pub fn suites(scale: usize) -> Vec<Suite> {
    use Reduction::*;
    let reduce = |reduction, rows: usize, columns, dim| Workload::Reduce(reduction, [scale * rows, columns], dim);
    let tall = vec![
        reduce(Sum, 65_536, 64, Some(0)),
        reduce(Sum, 500_000, 8, Some(0)),
        reduce(Mean, 8192, 768, Some(0)),
        reduce(Max, 100_003, 30, Some(0)),
        reduce(Argmax, 65_536, 64, Some(0)),
        reduce(Sum, 2048, 2048, None),
        reduce(Max, 2048, 2048, None),
        reduce(Argmax, 2048, 2048, None),
        reduce(Norm, 2048, 2048, None),
    ];
    let other = vec![
        reduce(Sum, 4096, 1024, Some(1)),
        reduce(Max, 65_536, 64, Some(1)),
        reduce(Argmax, 64, 50_257, Some(1)),
        reduce(Norm, 4096, 768, Some(1)),
        Workload::Reduce(Sum, [4, scale << 20], Some(0)),
    ];
    let greatest = [(1, 50_257, 40), (16, 128_256, 5), (256, 1000, 5), (4096, 64, 2)];
    let rows: Vec<Workload> = [
        (RowOp::Softmax, 16_384, 64),
        (RowOp::Softmax, 1024, 1024),
        (RowOp::Softmax, 4, 250_001),
        (RowOp::LogSoftmax, 1024, 1024),
        (RowOp::LayerNorm, 16_384, 64),
        (RowOp::LayerNorm, 2048, 768),
        (RowOp::RmsNorm, 2048, 768),
        (RowOp::CrossEntropy, 32, 50_257),
    ]
    .map(|(operation, rows, columns)| Workload::Rows(operation, [scale * rows, columns]))
    .into();
    let heads = [64, 640].map(|tokens| Workload::Head([scale * tokens, if scale == 1 { 64 } else { 768 }, 50_257]));
    let (resnet, others) = (Layer::resnet(scale > 1), Layer::others(scale > 1));
    let passes = |layers: &[Layer], passes: &[Pass]| {
        passes.iter().flat_map(|pass| layers.iter().map(|layer| Workload::Convolve(*layer, *pass))).collect()
    };
    let attending =
        |problems: fn(bool) -> Vec<Problem>| problems(scale > 1).into_iter().map(Workload::Attend).collect();
    let suite = |name, fused, workloads| Suite { name, fused, workloads, own_baseline: None };
    let beside = |name, workloads| Suite { name, fused: true, workloads, own_baseline: Some(plainer) };
    let (mixtures, minilm) =
        (experts::Layer::all(scale > 1).map(Workload::Experts), Workload::MiniLm(Form::Varlen, scale));
    let tables = [(8192, 256, 64), (8192, 8192, 256), (32_768, 30_522, 384)].map(|(tokens, rows, width)| {
        Workload::EmbeddingGradient(EmbeddingGradient { tokens: scale * tokens, rows, width })
    });
    let all_passes = |layer| {
        [Pass::Forward, Pass::InputGradient, Pass::WeightGradient].map(|it| Workload::OtherConvolution(layer, it))
    };
    let cells =
        [Cell::Lstm, Cell::Gru].into_iter().flat_map(|it| [1, 16].map(|batch| Workload::Recurrent(it, [batch, 256])));
    let adapted =
        [1, 8].map(|layers| Workload::Adapted(Stack { layers, tokens: scale * 512, width: 768, is_op: false }));
    vec![
        suite("tall", false, tall),
        suite("short", false, other),
        suite("top-k", false, greatest.map(|(rows, columns, k)| Workload::TopK([scale * rows, columns], k)).into()),
        suite(
            "max-pool",
            false,
            vec![Workload::MaxPool([scale * 2, 112, 64]), Workload::MaxPool([scale * 32, 16, 32])],
        ),
        suite("rows-drop-in", false, rows.clone()),
        suite("rows-fused", true, rows),
        suite("head", true, heads.into()),
        suite("attn-decode", false, attending(Problem::decoding)),
        suite("attn-prompt", false, attending(Problem::prompts)),
        suite("attn-train", true, attending(Problem::training)),
        suite("step-drop-in", false, vec![Workload::GptStep]),
        suite("step-fused", true, vec![Workload::GptStep]),
        suite("conv-weight", false, passes(&resnet, &[Pass::WeightGradient])),
        suite("conv-forward", false, passes(&resnet, &[Pass::Forward])),
        suite("conv-input", false, passes(&resnet, &[Pass::InputGradient])),
        suite("conv-others", false, passes(&others, &[Pass::WeightGradient, Pass::Forward, Pass::InputGradient])),
        suite("conv-3d-transposed", false, OtherConvolution::all(scale).into_iter().flat_map(all_passes).collect()),
        suite("step-cnn", false, vec![Workload::CnnStep]),
        suite("step-resnet", false, vec![Workload::ResNetStep(if scale > 1 { [64, 224] } else { [8, 64] })]),
        suite("mobilenet", false, vec![Workload::MobileNet([scale, 224])]),
        suite("recurrent", false, cells.collect()),
        beside("lora", adapted.into()),
        suite("embedding", false, tables.into()),
        suite("channel-norms", true, ChannelNorm::all(scale).into_iter().map(Workload::ChannelNorm).collect()),
        suite("experts", true, mixtures.into()),
        beside("experts-dense", mixtures.into()),
        suite("minilm", true, vec![minilm]),
        beside("minilm-padded", vec![minilm]),
        beside("head-ignored", vec![Workload::SparseHead([scale * 1280, 384, 30_522], false)]),
        beside("mixed", vec![Workload::GptGradients(Some(Mixed::F16))]),
    ]
}

/// The same arithmetic with no groups, with padding, with no ignored targets, in f32, or by the custom op.
fn plainer(workload: Workload) -> Workload {
    match workload {
        Workload::Experts(layer) => Workload::Experts(layer.dense()),
        Workload::MiniLm(_, scale) => Workload::MiniLm(Form::Padded, scale),
        Workload::SparseHead(shape, _) => Workload::SparseHead(shape, true),
        Workload::GptGradients(_) => Workload::GptGradients(None),
        Workload::Adapted(stack) => Workload::Adapted(Stack { is_op: true, ..stack }),
        other => other,
    }
}
